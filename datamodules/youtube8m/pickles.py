"""Reads pickles of plain values and NumPy arrays without running anything that they name.

NumPy's own constructors are not safe to hand to a file: they allocate any shape, and read bytes as pointers if the
dtype says so. Their names resolve to stand-ins here, which view bytes that the file really holds, as numbers only.
"""

import io
import pickle
import re
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

_NUMBER_TYPE = re.compile(r"b1|[iu][1248]|f[248]")
_ADMITTED_OPCODES = """
    PROTO FRAME STOP MARK POP GLOBAL STACK_GLOBAL REDUCE NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1
    FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES
    SHORT_BINBYTES BINBYTES8 READONLY_BUFFER EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST LIST APPEND APPENDS
    EMPTY_DICT GET BINGET LONG_BINGET PUT BINPUT LONG_BINPUT MEMOIZE
"""
_MALFORMED = (
    pickle.UnpicklingError,
    struct.error,
    ArithmeticError,
    AssertionError,
    AttributeError,
    DeprecationWarning,
    LookupError,
    TypeError,
    ValueError,
)


class _Dtype:
    __slots__ = ("dtype",)

    def __init__(self, code: str | bytes, *_flags: object) -> None:
        code = code.decode() if isinstance(code, bytes) else code
        if not _NUMBER_TYPE.fullmatch(code):
            raise pickle.UnpicklingError(f"it holds an array of type {code[:20]!r}, and only numbers are admitted")
        self.dtype = np.dtype(code)

    def restore(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] in (">", b">") else "<")


class PickledArray:
    """Stands where the pickle has a NumPy array; `array` is a read-only view of the file's bytes."""

    __slots__ = ("array",)

    def __init__(self, *_placeholders: object) -> None:
        self.array: NDArray[Any] = np.empty(0)

    def restore(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran_order, data = state[-4:]
        self.array = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if fortran_order else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> PickledArray:
    array = PickledArray()
    array.restore((shape, dtype, order == "F", data))
    return array


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.dtype).item()


# The Python implementation, since its opcodes can be chosen and it never allocates what a damaged length claims.
class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, data: bytes) -> None:
        self.stream = io.BytesIO(data)
        super().__init__(self.stream, encoding="bytes")
        self.encode = cache(str.encode)  # one copy, however often the file refers to a text
        self.stand_ins: dict[str, Callable[..., Any]] = {
            "numpy.dtype": _Dtype,
            "numpy.ndarray": PickledArray,
            "numpy.core.multiarray._reconstruct": PickledArray,
            "numpy.core.multiarray.scalar": _scalar,
            "numpy.core.numeric._frombuffer": _from_buffer,
            # How Python 3 writes bytes under protocol 2.
            "_codecs.encode": self._latin1,
            "__builtin__.bytes": lambda: b"",
        }

    def find_class(self, module: str, name: str) -> Any:
        stand_in = self.stand_ins.get(f"{module.replace('._core.', '.core.')}.{name}")
        if stand_in is None:
            raise pickle.UnpicklingError(f"it names {f'{module}.{name}'[:80]!r}, and only NumPy arrays are admitted")
        return stand_in

    def _latin1(self, text: object, _encoding: object) -> bytes:
        if not isinstance(text, str):
            raise pickle.UnpicklingError("it encodes something other than text")
        return self.encode(text, "latin-1")

    def _build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].restore(state)

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))

    def _fill(self, items: list[Any]) -> None:
        # Hashing nested tuples can take exponential time.
        if not all(isinstance(key, str | bytes) for key in items[::2]):
            raise pickle.UnpicklingError("it holds a dict whose keys are not text")
        dict.update(self.stack[-1], zip(items[::2], items[1::2], strict=True))

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._fill(items)

    def _set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._fill([key, value])

    def _set_items(self) -> None:
        self._fill(self.pop_mark())

    def _refuse(self) -> None:
        raise pickle.UnpicklingError("it is damaged, or holds more than lists, dicts, text, numbers and arrays")

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {
        **dict.fromkeys(range(256), _refuse),
        **{
            code: pickle._Unpickler.dispatch[code]
            for code in b"".join(getattr(pickle, name) for name in _ADMITTED_OPCODES.split())
        },
        pickle.BUILD[0]: _build,
        pickle.BYTEARRAY8[0]: _bytearray,
        pickle.DICT[0]: _dict,
        pickle.SETITEM[0]: _set_item,
        pickle.SETITEMS[0]: _set_items,
    }


def load_plain(data: bytes) -> Any:
    """The value in a pickle. Python 2's strings come as bytes, and arrays as `PickledArray`.

    Raises:
        ValueError: The pickle is damaged or holds anything else. The message starts with the offset.
    """
    unpickler = _Unpickler(data)
    try:
        return unpickler.load()
    except EOFError:
        raise ValueError(f"byte {len(data):,}: the pickle is truncated") from None
    except _MALFORMED as error:
        raise ValueError(f"byte {unpickler.stream.tell():,}: cannot read the pickle: {str(error)[:200]}") from None
    finally:
        vars(unpickler).clear()  # it refers to itself, and would keep a whole shard alive until a collection
