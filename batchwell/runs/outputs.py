"""Writing an output of a run without losing an earlier one."""

import filecmp
import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from batchwell.saving.whole_files import keep_copy, write_whole

log = logging.getLogger(__name__)

RECORD_OF_OUTPUTS = ".outputs"  # in a run's folder: a line with the digest of each file that the run wrote


def write_output(
    path: Path, texts: Iterable[str], name: str, *, is_trial: bool = False, run: str | Path | None = None
) -> Path:
    """Writes `path`, and keeps earlier contents that differ as `NAME.previous`. A trial goes beside them instead.

    Returns:
        The file that was written. It is noted as an output of the folder `run`.
    """
    if is_trial and path.exists():
        path = path.with_suffix(f".trial{path.suffix}")
    with write_whole(path) as partial:
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(texts)
        if not is_trial and path.exists() and not filecmp.cmp(path, partial, shallow=False):
            log.warning("These %s differ from the earlier ones, which are now in %s.", name, keep_copy(path))
    if run is not None:
        note_output(path, run)
    return path


def note_output(path: Path, run: str | Path) -> None:
    """Lets `--overwrite` tell this file from one of the user's with the same name."""
    if Path(run, "config.yaml").exists() and path.resolve().is_relative_to(Path(run).resolve()):
        with Path(run, RECORD_OF_OUTPUTS).open("a", encoding="ascii") as record:
            record.write(f"{_digest(path)}\n")


def is_output(path: Path, run: Path) -> bool:
    """Whether the run wrote this file, and nobody has edited it since."""
    record = run / RECORD_OF_OUTPUTS
    return record.is_file() and _digest(path).encode() in record.read_bytes()


@contextmanager
def optional_output(name: str) -> Iterator[None]:
    """A folder that is read-only or full must not cost the user their scores."""
    try:
        yield
    except OSError as error:
        log.warning("The %s are not saved: %s", name, error)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
