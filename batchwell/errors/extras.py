"""Importing the packages that only an extra installs."""

from importlib import import_module
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says which of batchwell's extras brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. It comes with the extra batchwell[{extra}]: "
            f'run pip install ".[{extra}]" in a checkout of batchwell.'
        ) from error
