"""Read the vectors that a model of embeddings takes in place of images: arrays, DataFrames, and small files."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cbm_core.errors import UserError, short_list
from cbm_core.images.inputs import is_path
from cbm_core.images.viewing import UnusableImage
from cbm_core.schema import Embedding
from cbm_core.storage.files import to_location

NPY_MARK = b"\x93NUMPY"
LARGEST_VALUE = 1e18  # its square still fits in float32
MOST_BYTES_PER_NUMBER = 200  # of a file with one vector. A JSON object also spells each column's name


def vector_list(vectors: Any, embedding: Embedding) -> list[Any]:
    """Return `vectors` as a list of single vectors, whether it is one, an array, a DataFrame, a list or a Series."""
    if hasattr(vectors, "columns"):
        return _rows_of_frame(vectors, embedding)
    if is_path(vectors) or isinstance(vectors, bytes | bytearray | Mapping) or not isinstance(vectors, Iterable):
        return [vectors]
    if hasattr(vectors, "keys") and embedding.columns and embedding.columns[0] in vectors:  # a DataFrame's row
        return [vectors]
    rows = list(vectors.numpy(force=True) if isinstance(vectors, torch.Tensor) else vectors)
    return [vectors] if rows and isinstance(rows[0], int | float | np.number) else rows


def _rows_of_frame(frame: Any, embedding: Embedding) -> list[Any]:
    """Return the vectors in a DataFrame, whose columns are found by their names if the model knows any."""
    frame = frame.rename(columns=str)
    if lacking := [name for name in embedding.columns if name not in frame.columns]:
        raise UserError(f"The DataFrame lacks these columns that the model reads: {short_list(lacking, 4)}.")
    if len(embedding.columns) == 1:
        return list(frame[embedding.columns[0]])
    return list(frame[list(embedding.columns) or frame.columns].to_numpy())


def read_vector(given: Any, embedding: Embedding) -> NDArray[np.float32]:
    """Return one vector as (embedding.width,) float32.

    Args:
        given: A sequence of numbers, a dict or a Series by column, or a .npy or JSON file of one, as a path or bytes.
        embedding: What the model was trained on.

    Raises:
        UnusableImage: It is not such a vector. The message says why.
    """
    if is_path(given):
        given = to_location(given).read_bytes()
    if isinstance(given, bytes | bytearray):
        given = _parse_file(bytes(given), embedding)
    if hasattr(given, "keys") and embedding.columns:
        by_name = {str(name): value for name, value in given.items()}
        if lacking := [name for name in embedding.columns if name not in by_name]:
            raise UnusableImage(f"it lacks the columns {short_list(lacking, 4)}")
        given = [by_name[name] for name in embedding.columns]
    try:
        vector = np.atleast_1d(np.asarray(given, np.float64).squeeze())
    except (TypeError, ValueError, OverflowError):
        raise UnusableImage(f"it is not a vector of {embedding.width:,} numbers") from None
    if vector.shape != (embedding.width,):
        found = " × ".join(f"{side:,}" for side in vector.shape)
        raise UnusableImage(f"it has {found} numbers, and the model reads a vector of {embedding.width:,}")
    if not (np.abs(vector) < LARGEST_VALUE).all():
        raise UnusableImage("it has a number that is NaN, missing or infinite")
    return vector.astype(np.float32)


def _parse_file(content: bytes, embedding: Embedding) -> Any:
    """Return the numbers in a .npy file or in JSON."""
    fault = f"the model reads embeddings, so it must be a .npy or JSON file of {embedding.width:,} numbers"
    if len(content) > MOST_BYTES_PER_NUMBER * (embedding.width + 1):
        raise UnusableImage(fault)
    try:
        return np.load(io.BytesIO(content)) if content.startswith(NPY_MARK) else json.loads(content)
    except (ValueError, EOFError, MemoryError, RecursionError):
        raise UnusableImage(fault) from None
