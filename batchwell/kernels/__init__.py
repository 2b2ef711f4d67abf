"""The compiled kernels. They are optional: each has a twin in protobuf or NumPy that gives the same results.

Attributes:
    enabled: Whether they are built, and not turned off by `BATCHWELL_COMPILED=0`.
"""

import os

try:
    from batchwell.kernels import compiled
except ImportError:
    is_built = False
else:
    is_built = True

enabled = is_built and os.environ.get("BATCHWELL_COMPILED") != "0"

__all__ = ["compiled", "describe_reader", "enabled", "is_built"]


def describe_reader() -> str:
    """Which code reads records and gathers rows."""
    if enabled:
        return f"compiled, with {compiled.instructions()}"
    return f"protobuf and NumPy, as {'BATCHWELL_COMPILED is 0' if is_built else 'no C compiler built the kernels'}"
