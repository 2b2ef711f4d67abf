"""Writing a file so that it is whole or absent, and keeping the one that it replaces."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path


@contextmanager
def write_whole(path: str | Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`, and renames it to `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, since writers such as Pillow choose the format by it.
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def keep_copy(path: Path) -> Path:
    """Copies a file that is about to be replaced to `NAME.previous`, or `NAME.previous-2` and so on."""
    endings = chain([".previous"], (f".previous-{number}" for number in count(2)))
    names = (path.with_suffix(ending + path.suffix) for ending in endings)
    kept = next(name for name in names if not name.exists())
    with write_whole(kept) as partial:
        shutil.copyfile(path, partial)
    return kept
