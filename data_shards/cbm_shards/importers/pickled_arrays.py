"""Reads the pickled dictionaries of arrays that some data sets ship, and runs nothing that they name."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbm_core.errors import UserError

TORCH_MAGIC = 0x1950A86A20F9469CFC6C


class _Call:
    """Stands in for NumPy's constructors, and only notes what the pickle asked of them."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Call
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is code and not data")


def read_arrays(path: Path, keys: list[str]) -> list[NDArray[Any]]:
    """The integer arrays or lists under these keys, from a plain pickle or one written by `torch.save`."""
    if not path.is_file():
        raise UserError(f"{path} is missing.")
    try:
        entries = {_text(key): value for key, value in _load(path).items()}
        if absent := [key for key in keys if key not in entries]:
            raise ValueError(f"it has no {', '.join(absent)}")
        return [_as_array(entries[key]) for key in keys]
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is not the expected dictionary of arrays: {error}.") from None


def _load(path: Path) -> Any:
    stream = io.BytesIO(path.read_bytes())
    if not stream.getvalue():
        raise ValueError("the file is empty. Download it again")
    if stream.getvalue().startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(stream) as archive:
            stream = io.BytesIO(archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl"))))

    def following() -> Any:
        return _InertUnpickler(stream, encoding="bytes").load()

    first = following()
    return [following() for _ in range(3)][-1] if first == TORCH_MAGIC else first  # the old format has a preamble


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, list) and all(type(item) is int for item in value):
        return np.array(value, np.int64)
    if not isinstance(value, _Call):
        raise ValueError("an entry is not an array")
    if value.state is None:
        content, kind, shape, order = value.arguments
    else:
        _, shape, kind, is_fortran, content = value.state
        order = "F" if is_fortran else "C"
    dtype = np.dtype(_text(kind.arguments[0])).newbyteorder(_text(kind.state[1]))
    if dtype.kind not in "iu":
        raise ValueError("an array does not hold integers")
    return np.frombuffer(content, dtype).reshape(shape, order=order)


def _text(value: Any) -> Any:
    return value.decode("latin1") if isinstance(value, bytes) else value
