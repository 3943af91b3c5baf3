"""Reads a table as text, so that no cell is converted before the role of its column is known."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cbm_core.errors import UserError, short_list, suggest
from cbm_core.images.folders import has_image_extension
from cbm_core.storage.files import Location, PathLike, to_location
from cbm_shards.problems import Problems
from cbm_shards.tables import table_headers
from cbm_shards.tables.cells import NESTED
from cbm_shards.tables.delimited_text import read_delimited
from cbm_shards.tables.embedded_images import HUGGING_FACE_IMAGE, EmbeddedImages, extract_images, holds_images
from cbm_shards.tables.label_studio_tasks import COLUMN_NAMES, is_full_export, rows_of_annotations
from cbm_shards.tables.parquet_files import read_parquet
from cbm_shards.tables.text_files import text_and_encoding
from cbm_shards.tables.workbooks import read_workbook

# How the files of each format begin.
PARQUET = b"PAR1"
ZIP = b"PK\x03\x04"
OLD_OFFICE = b"\xd0\xcf\x11\xe0"
JSON = re.compile(r'\s*(\[\s*)?\{\s*"')

KEY_POINTS = r'^\[\{.*"keypointlabels"'
LABEL_STUDIO_ANSWER = re.compile(rf'\{{"choices": \["|\[\{{"(rating|number)"|{KEY_POINTS}')


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read_table` and `parse_table`."""

    wanted: Sequence[str] = ()  # column names that help to find the header row and the sheet
    sheet: str | None = None  # of a workbook; by default the one that has the wanted columns
    encoding: str | None = None  # by default it is detected
    label_column: str | None = None  # its numbers become class names, if a Hugging Face Parquet file has those
    raw_headers: Callable[[Sequence[str]], Sequence[str]] | None = None  # chooses the columns that stay as they are
    takes_lists: bool = False  # whether a cell that holds a list becomes its JSON


class RawColumns(NamedTuple):
    """The columns of a table that are not turned into text, since that would be slow for thousands of numbers."""

    columns: pa.Table
    first_row: int  # the number of its first row. It also has the empty rows


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are all text, with the messages that reading it has produced. Changes return a new table.

    Columns are stored by position, because headers may be empty or repeated in columns that nobody asks for.
    """

    cells: pd.DataFrame  # categorical columns of trimmed text; the index is the row number that a spreadsheet shows
    headers: list[str]  # one for each column of `cells`
    notes: tuple[str, ...] = ()  # warnings about guesses that the user should check
    delimiter: str | None = None  # None for a format with typed numbers, such as xlsx
    original_headers: tuple[str, ...] = ()  # set by `with_headers_matching`
    remarks: tuple[str, ...] = ()  # information on how the table was read, which needs no warning
    embedded: Mapping[int, EmbeddedImages] = field(default_factory=dict)  # by the position of a column of images
    raw: RawColumns = field(default_factory=lambda: RawColumns(pa.table({}), 0))

    def column(self, header: str) -> pd.Series:
        """Return the first column with this header."""
        return self.cells[self.headers.index(header)].rename(header)

    def find_headers(self, pattern: str) -> list[str]:
        """Return the headers that match a name or glob. If none does, case and spacing are ignored."""
        exact = table_headers.match_headers(self.headers, pattern)
        return exact or table_headers.match_headers_loosely(self.headers, pattern)

    def positions_among(self, count: int) -> NDArray[np.int64] | None:
        """Return where each row lies in an array of `count` rows, or None if the array does not fit the table.

        The array may or may not have a row for each of the table's empty rows.
        """
        if count == len(self.cells):
            return np.arange(count)
        return np.asarray(self.cells.index) - self.raw.first_row if count == len(self.raw.columns) else None

    def unused_header(self, wish: str) -> str:
        """Return `wish`, with underscores added until no column has that header."""
        return self.unused_header(f"{wish}_") if wish in self.headers else wish

    def header_spellings(self, header: str) -> list[str]:
        """Return `header`, and the spelling that it had in the file."""
        return [header, *self.original_headers[self.headers.index(header) :][:1]]

    def header_fault(self, header: str) -> str | None:
        """Return a message if no column or several columns have this header, and None if exactly one has."""
        count = self.headers.count(header)
        if count == 0 and len(self.headers) == 1 and header in self.headers[0].split():
            return f"there is no column {header!r}, since spaces do not separate columns. Use commas or tabs."
        if count == 0:
            return f"there is no column {header!r}. {suggest(header, filter(None, self.headers))}"
        return f"{count} columns are named {header!r}. Rename all but one." if count > 1 else None

    def require(self, headers: Iterable[str], problems: Problems) -> None:
        """Check that each of `headers` names exactly one column, and then raise all `problems` found so far."""
        for fault in filter(None, map(self.header_fault, headers)):
            problems.add(fault)
        problems.raise_if_any()

    def with_headers_matching(self, patterns: Sequence[str]) -> Self:
        """Return the table with headers respelt to match the names or globs in `patterns`, as `Label` to `label`."""
        headers, near_misses = table_headers.respell_headers(self.headers, patterns)
        table = replace(self, headers=headers, original_headers=tuple(self.headers))
        if not near_misses:
            return table
        return table.with_warnings(
            "These columns are left out, though they would match if case and spaces were ignored: "
            f"{short_list(near_misses)}."
        )

    def with_columns(self, columns: Mapping[str, pd.Series]) -> Self:
        """Return the table with existing columns replaced by `columns`, which are given by header."""
        cells = self.cells.copy(deep=False)
        for header, column in columns.items():
            cells[self.headers.index(header)] = column
        return replace(self, cells=cells)

    def with_new_columns(self, columns: Mapping[str, pd.Series]) -> Self:
        """Return the table with `columns` added at the end."""
        added = pd.DataFrame(dict(enumerate(columns.values(), start=len(self.headers))))
        return replace(self, cells=pd.concat([self.cells, added], axis=1), headers=[*self.headers, *columns])

    def without_columns(self, headers: Sequence[str]) -> Self:
        """Return the table with these columns hidden. They only lose their headers, so no position changes."""
        return replace(self, headers=["" if header in headers else header for header in self.headers])

    def without_rows(self, is_dropped: pd.Series) -> Self:
        """Return the table without the rows that `is_dropped` marks. The other rows keep their numbers."""
        kept = {position: column[~is_dropped].cat.remove_unused_categories() for position, column in self.cells.items()}
        return replace(self, cells=pd.DataFrame(kept))

    def with_warnings(self, *warnings: str) -> Self:
        """Return the table with `warnings` added to its notes."""
        return replace(self, notes=(*self.notes, *warnings))

    def with_remarks(self, *remarks: str) -> Self:
        """Return the table with `remarks` added."""
        return replace(self, remarks=(*self.remarks, *remarks))


@dataclass(frozen=True)
class TableFile:
    """A table that the user names, with the options that say how to read it."""

    source: PathLike | pd.DataFrame  # a local file, a file in a bucket, or a DataFrame
    sheet: str | None = None  # of a workbook; by default the one that has the wanted columns
    encoding: str | None = None  # by default it is detected
    decimal: str | None = None  # "." or ","; pass it to `with_decimal_points` once the numeric columns are known

    @property
    def name(self) -> str:
        """How messages refer to the table."""
        return "the DataFrame" if isinstance(self.source, pd.DataFrame) else str(self.source)

    def read(self, wanted: Sequence[str] = (), **options: Any) -> TextTable:
        """Read the table as text. `wanted` and any further `options` are fields of `ReadOptions`."""
        reading = ReadOptions(wanted, self.sheet, self.encoding, **options)
        if isinstance(self.source, pd.DataFrame):
            return table_from_frame(self.source, reading)
        if not (path := to_location(self.source)).is_file():
            raise UserError(f"{self.source} is not a file.")
        return parse_table(path.read_bytes(), path, reading)


def is_workbook(table: PathLike | pd.DataFrame) -> bool:
    """Return True if `table` names an xlsx file, whatever its ending."""
    if isinstance(table, pd.DataFrame) or not (path := to_location(table)).is_file():
        return False
    return path.read_bytes().startswith(ZIP)


def read_table(path: Location, reading: ReadOptions | None = None) -> TextTable:
    """Read the file `path` as a table of text, with the options in `reading`. See `parse_table`."""
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    return parse_table(path.read_bytes(), path, reading)


def parse_table(content: bytes, path: Location, reading: ReadOptions | None = None) -> TextTable:
    """Parse a CSV, TSV, xlsx, Parquet or JSON file. The content decides the format, and the file's ending does not.

    Args:
        content: The file's bytes.
        path: The file's name, for messages.
        reading: The wanted columns, and any sheet or encoding that the user gave.

    Returns:
        The table, without title rows and empty rows.

    Raises:
        UserError: If the file is not a table, has no header or no rows, or is too large.
    """
    reading = reading or ReadOptions()
    if content.startswith(OLD_OFFICE):
        raise UserError(f"{path} is an old or a password-protected workbook. Save it as xlsx or CSV.")
    if reading.sheet is not None and not content.startswith(ZIP):
        raise UserError(f"--sheet is only for workbooks, and {path} is not one.")
    try:
        if content.startswith(PARQUET):
            return _to_text_table(read_parquet(path, content, reading.label_column), 1, path, reading)
        if content.startswith(ZIP):
            table, first_row = read_workbook(path, content, reading.wanted, reading.sheet)
            _refuse_data_as_header(path, table, first_row)
            return _to_text_table(table, first_row, path, reading)
        return _parse_text_file(content, path, reading)
    except MemoryError:
        raise UserError(f"{path} does not fit in memory. Leave out columns, or pack it on a larger machine.") from None
    except (pa.ArrowException, UnicodeError) as error:
        raise UserError(f"{path} is not a regular table: {str(error)[:200]}") from None


def _parse_text_file(content: bytes, path: Location, reading: ReadOptions) -> TextTable:
    """Parse delimited text or JSON, and say in which encoding it was read."""
    text, encoding = text_and_encoding(content, path, reading.encoding)
    if JSON.match(text):
        table = _to_text_table(_read_json(path, text), 1, path, reading)
    else:
        rows, first_row, delimiter = read_delimited(path, text, reading.wanted)
        _refuse_data_as_header(path, rows, first_row)
        table = replace(_to_text_table(rows, first_row, path, reading), delimiter=delimiter)
    if reading.encoding or encoding.startswith("utf"):
        return table.with_remarks(f"{path} is read as {encoding}.")
    # Any other encoding is a guess, and a poor one if the text has few letters outside ASCII.
    return table.with_warnings(
        f"{path} is read as {encoding}. If {_quote_non_ascii_words(text)} looks wrong, state --encoding."
    )


def _refuse_data_as_header(path: Location, table: pa.Table, first_row: int) -> None:
    """Raise if a header is the name of an image like the cells below it, so that the file has no header row."""

    def names_an_image(text: str) -> bool:
        return "." in text and any(map(has_image_extension, text.split()))

    for header, column in zip(table.column_names, table.columns, strict=True):
        if names_an_image(header) and all(map(names_an_image, filter(None, column[:3].to_pylist()))):
            raise UserError(no_header_message(path, first_row - 1, header))


def no_header_message(path: Location, row: int, image: str) -> str:
    """Return the message for a table that has no header.

    Args:
        path: The table's file.
        row: The number of the row that was taken for the header.
        image: The image that this row names.
    """
    return (
        f"{path} has no header: row {row} is data, since it names the image {image!r}. Add a first row that names "
        "the columns, such as image,label. Commas, semicolons or tabs must separate the cells, and not spaces."
    )


def _quote_non_ascii_words(text: str) -> str:
    """Return a phrase that quotes the first three words of `text` with letters outside ASCII."""
    words = islice(re.finditer(r"[A-Za-z]{0,20}[^\0-\x7f][^\0-@]{0,20}", text), 1000)
    return " or ".join(list(dict.fromkeys(repr(word[0]) for word in words))[:3]) or "any text"


def table_from_frame(frame: pd.DataFrame, reading: ReadOptions | None = None) -> TextTable:
    """Convert a DataFrame as `reading` says. Rows are numbered from 0, and a named index becomes a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    columns = [_to_arrow_column(column) for _, column in frame.items()]
    return _to_text_table(pa.table(columns, [str(name) for name in frame.columns]), 0, None, reading or ReadOptions())


def _to_arrow_column(column: pd.Series) -> pa.Array:
    """Convert a DataFrame's column. Python objects become text here, since Arrow refuses paths and mixed types."""
    if column.dtype.kind in "biufM":  # booleans, numbers and dates
        return pa.array(column, from_pandas=True)
    first = next(iter(column.dropna()), None)
    if isinstance(first, bytes):
        return pa.array(column, pa.large_binary(), from_pandas=True)
    if isinstance(first, dict) and "bytes" in first:
        return pa.array(column, HUGGING_FACE_IMAGE, from_pandas=True)
    if isinstance(first, list | tuple | set | np.ndarray):
        with suppress(pa.ArrowException):
            return pa.array([cell if pd.api.types.is_list_like(cell) else _as_list(cell) for cell in column])

    def to_text(value: Any) -> str | None:
        if not (pd.api.types.is_scalar(value) or isinstance(value, os.PathLike)):
            return NESTED
        if pd.isna(value):
            return None
        if pd.api.types.is_bool(value):
            return str(value).lower()
        return str(value).removesuffix(".0") if isinstance(value, float) else str(value)

    return pa.array(map(to_text, column), pa.string())


def _as_list(cell: Any) -> list[Any] | None:
    """Return a single value in a column of lists as a list of one, and a missing value as None."""
    return None if pd.isna(cell) or cell == "" else [cell]


def _to_text_table(table: pa.Table, first_row: int, path: Location | None, reading: ReadOptions) -> TextTable:
    """Convert an Arrow table to text, number its rows from `first_row`, and drop the empty ones.

    `path` is None for a DataFrame.
    """
    headers = [header.strip() for header in table.column_names]
    if COLUMN_NAMES in headers:
        raise UserError(f"{path} is Label Studio's CSV or JSON-MIN export of cbm's tasks. Export them as JSON.")
    wanted_raw = reading.raw_headers(headers) if reading.raw_headers else []
    raw_positions = [position for header in wanted_raw for position in _positions_of(header, headers)]
    raw = table.rename_columns(headers).select(raw_positions)
    other_positions = sorted(set(range(len(headers))).difference(raw_positions))
    columns = dict(enumerate(table.select(other_positions).columns))
    embedded = {}
    for position in [position for position, column in columns.items() if holds_images(column)]:
        columns[position], embedded[position] = extract_images(columns[position], first_row)
    texts = {position: to_text_column(column, reading.takes_lists) for position, column in columns.items()}
    cells = pd.DataFrame(texts, pd.RangeIndex(len(table)))
    is_filled = (cells != "").any(axis=1)
    for column in raw.columns if not is_filled.all() else ():
        is_filled |= (
            (pc.not_equal(column, "") if pa.types.is_string(column.type) else column.is_valid())
            .fill_null(False)
            .to_numpy()
        )
    cells = cells[is_filled].set_axis(cells.index[is_filled] + first_row)
    if not len(cells):
        raise UserError(f"{path} has no rows below its header." if path else "The DataFrame has no rows.")
    return TextTable(
        cells, [headers[position] for position in other_positions], embedded=embedded, raw=RawColumns(raw, first_row)
    )


def _positions_of(header: str, headers: Sequence[str]) -> list[int]:
    return [position for position, other in enumerate(headers) if other == header]


def _read_json(path: Location, text: str) -> pa.Table:
    """Parse JSON Lines, or one JSON list of objects. Numbers keep the spelling that they have in the file."""
    decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
    is_list = text.lstrip().startswith("[")
    rows: list[Any] = []
    for number, line in enumerate([text] if is_list else re.split(r"\r\n?|\n", text)):
        try:
            value = decode(line) if line.strip() else {}
        except (json.JSONDecodeError, RecursionError) as error:
            line_number = number + getattr(error, "lineno", 1)
            reason = getattr(error, "msg", "it is nested too deeply")
            raise UserError(f"{path}, line {line_number}, is not JSON: {reason}.") from None
        rows += value if is_list else [value]
    if not_objects := [str(number) for number, row in enumerate(rows, start=1) if not isinstance(row, dict)]:
        raise UserError(f"Each row of {path} must be a JSON object, and these are not: {short_list(not_objects)}.")

    if is_full_export(rows):
        rows = rows_of_annotations(rows, path)
    keys = dict.fromkeys(key for row in rows for key in row)
    return pa.table({key: _json_column([row.get(key) for row in rows]) for key in keys})


def _json_column(values: list[Any]) -> pa.Array:
    """Return the `values` of one JSON key as text, or as lists of text if some are plain lists."""
    if any(isinstance(value, list) for value in values):
        with suppress(pa.ArrowException):
            lists = [value if isinstance(value, list) else _as_list(value) for value in values]
            return pa.array(lists, pa.list_(pa.string()))

    def to_text(value: Any) -> str | None:
        if isinstance(value, list | dict):  # label_studio.py parses these answers later
            return json.dumps(value) if LABEL_STUDIO_ANSWER.match(json.dumps(value)) else NESTED
        return value if value is None or isinstance(value, str) else json.dumps(value)

    return pa.array(map(to_text, values), pa.string())


def to_text_column(column: pa.ChunkedArray, takes_lists: bool = False) -> pd.Series:
    """Convert an Arrow column of any type to a categorical Series of trimmed text, with "" for null.

    With `takes_lists`, a list of names or numbers becomes its JSON.
    """
    if takes_lists and hasattr(column.type, "value_field") and not pa.types.is_nested(column.type.value_type):
        lists = column.cast(pa.list_(pa.string())).to_pylist()
        column = pa.chunked_array([["" if items is None else json.dumps(items, ensure_ascii=False) for items in lists]])
    if pa.types.is_dictionary(column.type) and len(column):  # each text is handled once, however often it occurs
        whole = column.combine_chunks()
        names = to_text_column(pa.chunked_array([whole.dictionary, pa.nulls(1, whole.dictionary.type)]))
        codes, used = pd.factorize(names.cat.codes.to_numpy()[whole.indices.cast(pa.int32()).fill_null(-1)])
        return pd.Series(pd.Categorical.from_codes(codes, names.cat.categories[used]))
    try:
        text = column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # a column of lists or objects
        text = pc.if_else(column.is_valid(), NESTED, "")
    return pc.utf8_trim_whitespace(text.fill_null("")).dictionary_encode().to_pandas()
