"""Reads a vector for each row of a table: from a column for each number, one column of vectors, or an array."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbm_core.answers.spellings import parse_number, parse_yes_or_no
from cbm_core.errors import UserError
from cbm_core.images.vectors import LARGEST_VALUE
from cbm_core.storage.files import Location
from cbm_shards.problems import EXAMPLES, Problems
from cbm_shards.tables import cells
from cbm_shards.tables.decimal_marks import WITH_THOUSANDS, with_decimal_points
from cbm_shards.tables.table_files import TextTable, to_text_column

Vectors = NDArray[np.float32]  # (rows, numbers)
BETWEEN_NUMBERS = re.compile(r"[\s,]+")
UNREADABLE_REMEDY = "Leave out a column that is no feature, and turn one of categories into a 0/1 column for each."


def read_vectors(
    table: TextTable, headers: Sequence[str], decimal: str | None, problems: Problems, remedy: str = UNREADABLE_REMEDY
) -> Vectors:
    """Return a vector for each row of `table`.

    Args:
        table: A table that was read with these columns kept raw.
        headers: A column for each number, or the one column of vectors.
        decimal: The decimal mark that the user gave, if any.
        problems: Collects the cells that are not finite numbers, and the vectors of another length.
        remedy: What to do about a cell that is no number.
    """
    raw = table.raw.columns.take(np.asarray(table.cells.index) - table.raw.first_row)
    if len(headers) == 1 and _holds_lists(column := raw[headers[0]]):
        vectors = _from_lists(column, headers[0], table.cells.index, problems)
    else:
        vectors = _from_columns(raw.select(list(headers)), table, decimal, problems, remedy)
    if not problems:
        check_finite(vectors, table.cells.index, headers, problems)
    return vectors


def check_finite(vectors: Vectors, rows: Sequence[Any], headers: Sequence[str], problems: Problems) -> None:
    """Report the `vectors` that have a missing or an infinite number, by their `rows` and any `headers`."""
    is_wrong = ~((vectors.max(1) < LARGEST_VALUE) & (vectors.min(1) > -LARGEST_VALUE))
    cases = []
    for position in np.flatnonzero(is_wrong)[:EXAMPLES]:
        place = int((np.abs(vectors[position]) < LARGEST_VALUE).argmin())
        cases.append(f"row {rows[position]} ({headers[place] if len(headers) > 1 else f'number {place + 1}'})")
    remedy = "Fill them in, or remove these rows."
    problems.add_cases("A number is blank, NaN or infinite", cases, int(is_wrong.sum()), remedy)


def as_vectors(given: Any, name: str, may_be_one: bool = False) -> Vectors:
    """Return an array, a tensor, a list of lists or the .npy file `given` as a table. A message calls it `name`.

    With `may_be_one`, a single vector becomes a table of one row.
    """
    try:
        if isinstance(given, Location):
            with given.open("rb") as file:
                given = np.load(file)
        with np.errstate(over="ignore"):
            vectors = np.asarray(given.numpy(force=True) if hasattr(given, "permute") else given, np.float32)
    except (OSError, EOFError, TypeError, ValueError) as error:
        raise UserError(f"{name} must be numbers, with equally many in each row: {str(error)[:200]}") from None
    vectors = np.atleast_2d(vectors) if may_be_one else vectors
    if vectors.ndim != 2 or not vectors.size:
        raise UserError(f"{name} must have the shape (rows, numbers), and has {vectors.shape}.")
    return vectors


def _holds_lists(column: pa.ChunkedArray) -> bool:
    """Return True for a column of lists, or of their text, such as `[0.1, 0.2]`."""
    if pa.types.is_nested(column.type):
        return True
    return any(str(cell).lstrip().startswith("[") for cell in column[:EXAMPLES].to_pylist())


def _from_lists(column: pa.ChunkedArray, header: str, rows: pd.Index, problems: Problems) -> Vectors:
    """Return the vectors in one column. Report those whose length is not the usual one."""
    try:
        if pa.types.is_list(column.type) and pa.types.is_string(column.type.value_type):  # JSON with text in a list
            column = pa.chunked_array([[json.dumps(items) for items in column.to_pylist()]])
        if not pa.types.is_nested(column.type):
            column = pa.chunked_array([list(map(_parse_list, column.to_pylist()))], pa.list_(pa.float64()))
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        numbers = pc.list_flatten(column).cast(pa.float32(), safe=False).to_numpy()
    except (pa.ArrowException, TypeError) as error:
        raise UserError(f"The column {header} must hold lists of numbers: {str(error)[:200]}") from None
    width = Counter(lengths[lengths > 0].tolist() or [1]).most_common(1)[0][0]
    odd = np.flatnonzero(lengths != width)
    cases = [f"row {rows[position]} has {lengths[position]:,}" for position in odd[:EXAMPLES]]
    problems.add_cases(f"Most vectors in {header} have {width:,} numbers, but", cases, len(odd))
    return np.zeros((len(rows), width), np.float32) if len(odd) else np.array(numbers).reshape(len(rows), width)


def _parse_list(text: object) -> list[float | None]:
    """Return the numbers in the text of a list, as JSON or NumPy prints it. Anything else in it becomes None."""
    try:
        return [float(number) for number in json.loads(str(text))]
    except (ValueError, TypeError, RecursionError):
        return [parse_number(item) for item in BETWEEN_NUMBERS.split(str(text or "").strip("[] \n")) if item]


def _from_columns(raw: pa.Table, table: TextTable, decimal: str | None, problems: Problems, remedy: str) -> Vectors:
    """Return the numbers in all columns of `raw`. Arrow parses plain ones, and the others are read as text."""
    vectors = np.empty((len(raw), raw.num_columns), np.float32, order="F")
    others = {}
    for position, column in enumerate(raw.columns):
        if (numbers := _plain_numbers(column, may_have_commas=decimal == "," or table.delimiter == ";")) is None:
            others[position] = to_text_column(column).set_axis(table.cells.index)
        else:
            vectors[:, position] = numbers
    if others:
        if table.delimiter == ";":  # the plain columns show which decimal mark the table has
            others = {n: to_text_column(column).set_axis(table.cells.index) for n, column in enumerate(raw.columns)}
        headers = [raw.column_names[position] for position in others]
        text = TextTable(pd.DataFrame(dict(enumerate(others.values()))), headers, delimiter=table.delimiter)
        text = with_decimal_points(text, headers, decimal, problems)
        for position, header in zip(others, headers, strict=True):
            column = cells.rename_values(text.column(header), _yes_or_no_as_number)
            vectors[:, position] = cells.parse_numbers(column, remedy, problems, expected="a number")
    return np.ascontiguousarray(vectors)


def _plain_numbers(column: pa.ChunkedArray, may_have_commas: bool) -> NDArray[Any] | None:
    """Return `column` as numbers, or None if a cell is no plain number. With `may_have_commas`, 1.250 is not plain."""
    with_thousands = f"^{WITH_THOUSANDS[','].pattern}$"
    if (
        may_have_commas
        and pa.types.is_string(column.type)
        and pc.any(pc.match_substring_regex(column, with_thousands)).as_py()
    ):
        return None
    try:
        return np.asarray(column.cast(pa.float32(), safe=False).to_numpy())
    except pa.ArrowException:
        return None


def _yes_or_no_as_number(text: str) -> str:
    value = parse_yes_or_no(text)
    return text if value is None else f"{value:.0f}"
