"""Writing an output of a run without losing an earlier one."""

import filecmp
import logging
from collections.abc import Iterable
from pathlib import Path

from batchwell.files import keep_copy, write_whole

log = logging.getLogger(__name__)


def write_output(path: Path, texts: Iterable[str], name: str, *, is_trial: bool) -> Path:
    """Writes `path`, and keeps earlier contents that differ as `NAME.previous`. A trial goes beside them instead.

    Returns:
        The file that was written.
    """
    if is_trial and path.exists():
        path = path.with_suffix(f".trial{path.suffix}")
    with write_whole(path) as partial:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(texts)
        if not is_trial and path.exists() and not filecmp.cmp(path, partial, shallow=False):
            log.warning("These %s differ from the earlier ones, which are now in %s.", name, keep_copy(path))
    return path
