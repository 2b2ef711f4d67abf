"""The record of the configs that the user trusts. It lies outside any run, where a download cannot bring its own."""

import hashlib
import logging
from pathlib import Path

from platformdirs import user_state_path

log = logging.getLogger(__name__)


def is_trusted(contents: bytes) -> bool:
    """Whether a config with just these contents may build any class."""
    return _marker(contents).is_file()


def grant_trust(contents: bytes) -> None:
    """Records that it may."""
    marker = _marker(contents)
    try:
        marker.parent.mkdir(0o700, parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        log.warning("Trust in the config cannot be recorded (%s), so later commands may need --trust.", error)


def _marker(contents: bytes) -> Path:
    digest = hashlib.sha256(contents.replace(b"\r\n", b"\n")).hexdigest()
    return user_state_path("batchwell") / "trusted" / digest
