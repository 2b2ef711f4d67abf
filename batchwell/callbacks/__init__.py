"""Finds a name in whichever module of this package defines it."""

import pkgutil
import re
from importlib import import_module
from pathlib import Path
from typing import Any


def __getattr__(name: str) -> Any:
    for module in pkgutil.iter_modules(__path__):
        source = Path(__path__[0], f"{module.name}.py")
        if source.exists() and re.search(rf"^(class|def) {name}\b", source.read_text(), re.MULTILINE):
            return getattr(import_module(f"{__name__}.{module.name}"), name)
    raise AttributeError(name)
