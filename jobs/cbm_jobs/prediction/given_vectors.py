"""Lists the vectors that `predict` gives to a model of embeddings: a table, a .npy file, an array or a DataFrame."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_core.images.inputs import is_path
from cbm_core.images.vectors import vector_list
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Embedding
from cbm_core.storage.files import to_location
from cbm_jobs.prediction.image_sources import ImageSource
from cbm_shards.problems import Problems
from cbm_shards.tables.table_files import TableFile
from cbm_shards.tables.table_headers import fold_header
from cbm_shards.tables.vector_columns import Vectors, as_vectors, check_finite, read_vectors


class GivenVectors:
    """The vectors that a user gives, in memory. It has the members of `GivenImages` that `predict` uses.

    Args:
        given: Paths of tables or of .npy files, a DataFrame, an array, or a list of vectors.
        embedding: What the model was trained on.
        reading: Has the sheet, the encoding and the decimal mark of the tables.

    Attributes:
        names: Each vector's id, or else its row's number.
    """

    are_remote = False

    def __init__(self, given: Any, embedding: Embedding, reading: TableFile) -> None:
        is_list_of_paths = isinstance(given, list | tuple) and bool(given) and all(map(is_path, given))
        sources = given if is_list_of_paths else [given]
        parts = [_read(source, embedding, reading) for source in sources]
        self.names = [name for names, _ in parts for name in names]
        self.local_files: list[Path] = []
        self.origin = " ".join(str(source) for source in sources if is_path(source))
        self._vectors = np.concatenate([vectors for _, vectors in parts])
        has_index = isinstance(given, pd.DataFrame | pd.Series) and len(given) == len(self.names)
        self._index = given.index if has_index else None

    def __len__(self) -> int:
        return len(self.names)

    def source(self, position: int, model: SavedModel | None = None) -> ImageSource:
        """Return the vector at `position`."""
        index = None if self._index is None else self._index[position]
        return ImageSource(self.names[position], lambda: self._vectors[position], index)

    def digest(self, positions: range) -> str:
        """Return a hash of the names and the vectors at `positions`."""
        rows = slice(positions.start, positions.stop)
        return hashlib.sha256(repr(self.names[rows]).encode() + self._vectors[rows].tobytes()).hexdigest()[:16]


def _read(source: Any, embedding: Embedding, reading: TableFile) -> tuple[Sequence[Any], Vectors]:
    """Return the names and the vectors of one file or object."""
    name = str(source) if is_path(source) else "the vectors"
    problems = Problems(name, verb="read")
    is_table = isinstance(source, pd.DataFrame) or (is_path(source) and not name.lower().endswith(".npy"))
    names: Sequence[Any]
    if is_table and embedding.columns:
        names, vectors = _read_table(replace(reading, source=source), embedding, problems)
    elif is_table and is_path(source):
        raise UserError(f"The model was trained on an array without names of columns, so {name} must be a .npy file.")
    else:
        array = to_location(source) if is_path(source) else vector_list(source, embedding)
        vectors = as_vectors(array, name.capitalize() if not is_path(source) else name, may_be_one=True)
        names = range(len(vectors))
        check_finite(vectors, names, (), problems)
    problems.raise_if_any()
    if vectors.shape[1] != embedding.width:
        raise UserError(f"The model reads {embedding.width:,} numbers, and a row of {name} has {vectors.shape[1]:,}.")
    return names, vectors


def _read_table(file: TableFile, embedding: Embedding, problems: Problems) -> tuple[Sequence[Any], Vectors]:
    """Return the ids and the vectors of a table, whose columns are found by their names."""

    def choose_columns(headers: Sequence[str]) -> list[str]:
        by_folded = {fold_header(header): header for header in headers}
        found = [name if name in headers else by_folded.get(fold_header(name)) for name in embedding.columns]
        if lacking := [name for name, header in zip(embedding.columns, found, strict=True) if header is None]:
            raise UserError(f"The model reads embeddings, and {file.name} lacks the columns {short_list(lacking, 4)}.")
        return list(filter(None, found))

    key = list(filter(None, [embedding.id_column]))
    table = file.read(embedding.columns[:3], raw_headers=choose_columns).with_headers_matching(key)
    headers = table.raw.columns.column_names
    if len(headers) > len(embedding.columns):
        raise UserError(f"{file.name} has several columns with the name of one feature. Rename all but one.")
    vectors = read_vectors(table, headers, file.decimal, problems)
    return list(table.column(key[0]) if key and key[0] in table.headers else table.cells.index), vectors
