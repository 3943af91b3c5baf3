"""Reads the pickled dictionaries of arrays that some data sets come in, without running any code from them."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbm_core.errors import UserError

TORCH_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle in a file of `torch.save`'s old format


class _RecordedCall:
    """Replaces NumPy's constructors while unpickling, and only records their arguments and state."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataOnlyUnpickler(pickle.Unpickler):
    """An unpickler that refuses everything except plain values and NumPy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        """Return a harmless replacement for the function or class that the pickle names, or raise."""
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _RecordedCall
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is code and not data")


def read_arrays(path: Path, keys: list[str]) -> list[NDArray[Any]]:
    """Return the integer arrays under `keys` in the file `path`, a plain pickle or one from `torch.save`."""
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    try:
        entries = {_decode_if_bytes(key): value for key, value in _load(path).items()}
        if absent := [key for key in keys if key not in entries]:
            raise ValueError(f"it has no {', '.join(absent)}")
        return [_as_array(entries[key]) for key in keys]
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is not the expected dictionary of arrays: {error}.") from None


def _load(path: Path) -> Any:
    """Return the object in a pickle, with a `_RecordedCall` for each array."""
    stream = io.BytesIO(path.read_bytes())
    if not stream.getvalue():
        raise ValueError("the file is empty. Download it again")
    if stream.getvalue().startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(stream) as archive:
            stream = io.BytesIO(archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl"))))

    def load_next() -> Any:
        return _DataOnlyUnpickler(stream, encoding="bytes").load()

    first = load_next()
    if first != TORCH_MAGIC:
        return first
    load_next()  # the protocol's version
    load_next()  # information on the system
    return load_next()


def _as_array(value: Any) -> NDArray[Any]:
    """Build an integer array from a list of integers, or from the `_RecordedCall` that would have made it."""
    if isinstance(value, list) and all(type(item) is int for item in value):
        return np.array(value, np.int64)
    if not isinstance(value, _RecordedCall):
        raise ValueError("an entry is not an array")
    if value.state is None:
        content, kind, shape, order = value.arguments
    else:
        _, shape, kind, is_fortran, content = value.state
        order = "F" if is_fortran else "C"
    dtype = np.dtype(_decode_if_bytes(kind.arguments[0])).newbyteorder(_decode_if_bytes(kind.state[1]))
    if dtype.kind not in "iu":
        raise ValueError("an array does not hold integers")
    return np.frombuffer(content, dtype).reshape(shape, order=order)


def _decode_if_bytes(value: Any) -> Any:
    return value.decode("latin1") if isinstance(value, bytes) else value
