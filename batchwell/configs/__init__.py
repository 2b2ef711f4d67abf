"""The shipped configs. Each file's first line is a comment that says what it is."""

from pathlib import Path

__all__ = ["shipped_configs"]


def shipped_configs() -> dict[str, Path]:
    """Each shipped config's path, by its name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
