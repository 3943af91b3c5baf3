"""Reads a table as text, so that nothing is reinterpreted before its column's role is known."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cbm_core.errors import UserError, some, suggest
from cbm_core.images.folders import has_image_ending
from cbm_core.storage.files import PathLike, locate
from cbm_shards.problems import Problems
from cbm_shards.tables import table_headers
from cbm_shards.tables.cells import NESTED
from cbm_shards.tables.delimited_text import read_delimited
from cbm_shards.tables.embedded_images import PAIR, Embedded, holds_images, named_images
from cbm_shards.tables.layouts import from_celeba
from cbm_shards.tables.parquet_files import read_parquet
from cbm_shards.tables.text_files import text_and_encoding
from cbm_shards.tables.workbooks import read_workbook

PARQUET, ZIP, OLD_OFFICE = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
ANSWER = re.compile(r'\{"choices": \["|\[\{"(rating|number)"')


@dataclass(frozen=True)
class Reading:
    wanted: Sequence[str] = ()  # names that the header holds, by which it is found
    sheet: str | None = None
    encoding: str | None = None
    classes: str | None = None  # the column whose numbers get the class names that the file holds


@dataclass(frozen=True)
class TextTable:
    cells: pd.DataFrame  # trimmed text, as categories; the index is the row number that a spreadsheet shows
    headers: list[str]  # by position, as `cells` is: headers may repeat in columns that nobody asks for
    notes: tuple[str, ...] = ()  # the guesses that the user should know of
    delimiter: str | None = None  # None where the format has numbers of its own
    as_written: tuple[str, ...] = ()  # the headers, if `spelt_as` may have changed them
    remarks: tuple[str, ...] = ()  # how it was read, where that is no cause for a warning
    embedded: Mapping[int, Embedded] = field(default_factory=dict)  # by the position of a column that holds images

    def matching(self, pattern: str) -> list[str]:
        return table_headers.matching(self.headers, pattern)

    def matching_loosely(self, pattern: str) -> list[str]:
        return self.matching(pattern) or table_headers.nearly_matching(self.headers, pattern)

    def spellings(self, header: str) -> list[str]:
        return [header, (self.as_written or self.headers)[self.headers.index(header)]]

    def spelt_as(self, patterns: Sequence[str]) -> Self:
        headers, near_misses = table_headers.spelt_as(self.headers, patterns)
        note = f"These columns are left out, though only case or spaces set them apart: {some(near_misses)}."
        notes = (*self.notes, note) if near_misses else self.notes
        return replace(self, headers=headers, as_written=tuple(self.headers), notes=notes)

    def with_columns(self, columns: Mapping[str, pd.Series], *notes: str) -> Self:
        cells = self.cells.copy(deep=False)
        for header, column in columns.items():
            cells[self.headers.index(header)] = column
        return replace(self, cells=cells, notes=(*self.notes, *notes))

    def with_new_columns(self, columns: Mapping[str, pd.Series]) -> Self:
        added = pd.DataFrame(dict(enumerate(columns.values(), start=len(self.headers))))
        return replace(self, cells=pd.concat([self.cells, added], axis=1), headers=[*self.headers, *columns])

    def without_columns(self, headers: Sequence[str]) -> Self:
        """They lose their names, so that the other columns keep their positions."""
        return replace(self, headers=["" if header in headers else header for header in self.headers])

    def without_rows(self, is_dropped: pd.Series) -> Self:
        kept = {position: column[~is_dropped].cat.remove_unused_categories() for position, column in self.cells.items()}
        return replace(self, cells=pd.DataFrame(kept))

    def warning(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def remarking(self, *remarks: str) -> Self:
        return replace(self, remarks=(*self.remarks, *remarks))

    def fault(self, header: str) -> str | None:
        count = self.headers.count(header)
        if count == 0 and {"annotations", "data", "total_annotations"} <= set(self.headers):
            return f"there is no column {header!r} in Label Studio's full JSON. Export CSV or JSON-MIN from it instead."
        if count == 0 and len(self.headers) == 1 and header in self.headers[0].split():
            return f"there is no column {header!r}, since spaces do not separate columns. Use commas or tabs."
        if count == 0:
            return f"there is no column {header!r}. {suggest(header, filter(None, self.headers))}"
        return f"{count} columns are named {header!r}. Rename all but one." if count > 1 else None

    def require(self, headers: Iterable[str], problems: Problems) -> None:
        for fault in filter(None, map(self.fault, headers)):
            problems.add(fault)
        problems.raise_if_any()

    def column(self, header: str) -> pd.Series:
        return self.cells[self.headers.index(header)].rename(header)


@dataclass(frozen=True)
class TableFile:
    """A table that the user names, with the options that say how to read it."""

    source: PathLike | pd.DataFrame  # a local file, a file in a bucket, or a DataFrame
    sheet: str | None = None  # of a workbook; by default the one that has the wanted columns
    encoding: str | None = None  # by default it is detected
    decimal: str | None = None  # "." or ","; pass it to `with_points` once the numeric columns are known

    @property
    def name(self) -> str:
        """How messages refer to the table."""
        return "the DataFrame" if isinstance(self.source, pd.DataFrame) else str(self.source)

    def read(self, wanted: Sequence[str] = ()) -> TextTable:
        """Read the table as text. The `wanted` column names help to find its header row and its sheet."""
        if isinstance(self.source, pd.DataFrame):
            return frame_table(self.source)
        if not (path := locate(self.source)).is_file():
            raise UserError(f"{self.source} is not a file.")
        return parse_table(path.read_bytes(), Path(str(path)), Reading(wanted, self.sheet, self.encoding))


def is_workbook(table: PathLike | pd.DataFrame) -> bool:
    """True if `table` names an xlsx file, whatever its ending."""
    if isinstance(table, pd.DataFrame) or not (path := locate(table)).is_file():
        return False
    return path.read_bytes().startswith(ZIP)


def read_table(path: Path, reading: Reading | None = None) -> TextTable:
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    return parse_table(path.read_bytes(), path, reading)


def parse_table(content: bytes, path: Path, reading: Reading | None = None) -> TextTable:
    """The format is found from the content."""
    reading, notes, remarks, delimiter = reading or Reading(), [], [], None
    if content.startswith(OLD_OFFICE):
        raise UserError(f"{path} is an old or a password-protected workbook. Save it as xlsx or CSV.")
    if reading.sheet is not None and not content.startswith(ZIP):
        raise UserError(f"--sheet is for workbooks, and {path} is none.")
    try:
        if content.startswith(PARQUET):
            table, first_row = read_parquet(path, content, reading.classes), 1
        elif content.startswith(ZIP):
            table, first_row = read_workbook(path, content, reading.wanted, reading.sheet)
            _refuse_data_as_header(path, table, first_row)
        else:
            text, encoding = text_and_encoding(content, path, reading.encoding)
            if reading.encoding or encoding.lower().startswith("utf"):
                remarks.append(f"{path} is read as {encoding}.")
            else:  # a guess, and a poor one where few letters are not ASCII
                notes.append(f"{path} is read as {encoding}. If {_odd_words(text)} looks wrong, state --encoding.")
            if re.match(r'\s*(\[\s*)?\{\s*"', text):
                table, first_row = _read_json(path, text), 1
            else:
                table, first_row, delimiter = read_delimited(path, from_celeba(path, text), reading.wanted)
                _refuse_data_as_header(path, table, first_row)
        return _text_table(table, first_row, f"{path} has no rows below its header.", notes, delimiter).remarking(
            *remarks
        )
    except MemoryError:
        raise UserError(f"{path} does not fit in memory. Leave out columns, or pack it on a larger machine.") from None
    except (pa.ArrowException, UnicodeError) as error:
        raise UserError(f"{path} is not a regular table: {str(error)[:200]}") from None


def _refuse_data_as_header(path: Path, table: pa.Table, first_row: int) -> None:
    def names_an_image(text: str) -> bool:
        return "." in text and any(map(has_image_ending, text.split()))

    for header, column in zip(table.column_names, table.columns, strict=True):
        if names_an_image(header) and all(map(names_an_image, filter(None, column[:3].to_pylist()))):
            raise UserError(no_header(path, first_row - 1, header))


def no_header(path: Path, row: int, image: str) -> str:
    """The message for a table whose first row, which names `image`, is data."""
    return (
        f"{path} has no header: row {row} is data, since it names the image {image!r}. Add a first row that names "
        "the columns, such as image,label. Commas, semicolons or tabs must separate the cells, and not spaces."
    )


def _odd_words(text: str) -> str:
    words = islice(re.finditer(r"[A-Za-z]{0,20}[^\0-\x7f][^\0-@]{0,20}", text), 1000)
    return " or ".join(list(dict.fromkeys(repr(word[0]) for word in words))[:3]) or "any text"


def frame_table(frame: pd.DataFrame) -> TextTable:
    """Rows are numbered by position, from 0. A named index counts as a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    columns = [_frame_column(column) for _, column in frame.items()]
    return _text_table(pa.table(columns, [str(name) for name in frame.columns]), 0, "The DataFrame has no rows.")


def _frame_column(column: pd.Series) -> pa.Array:
    """Arrow refuses a column of mixed types, or of Path objects."""
    if column.dtype.kind in "biufM":
        return pa.array(column, from_pandas=True)
    if isinstance(first := next(iter(column.dropna()), None), bytes) or (isinstance(first, dict) and "bytes" in first):
        return pa.array(column, PAIR if isinstance(first, dict) else pa.large_binary(), from_pandas=True)

    def text(value: Any) -> str | None:
        if not (pd.api.types.is_scalar(value) or isinstance(value, os.PathLike)):
            return NESTED
        if pd.isna(value):
            return None
        return (
            str(value).lower()
            if pd.api.types.is_bool(value)
            else str(value).removesuffix(".0" * isinstance(value, float))
        )

    return pa.array(map(text, column), pa.string())


def _text_table(
    table: pa.Table, first_row: int, if_empty: str, notes: Sequence[str] = (), delimiter: str | None = None
) -> TextTable:
    columns, embedded = dict(enumerate(table.columns)), {}
    for position in [position for position, column in columns.items() if holds_images(column)]:
        columns[position], embedded[position] = named_images(columns[position], first_row)
    cells = pd.DataFrame({position: _as_text(column) for position, column in columns.items()})
    cells.index += first_row
    cells = cells[(cells != "").any(axis=1)]
    if cells.empty:
        raise UserError(if_empty)
    return TextTable(
        cells, [header.strip() for header in table.column_names], tuple(notes), delimiter, embedded=embedded
    )


def _read_json(path: Path, text: str) -> pa.Table:
    """An object on each line, or a list of them. Numbers stay as they are written."""
    decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode
    is_list = text.lstrip().startswith("[")
    rows: list[Any] = []
    for number, line in enumerate([text] if is_list else re.split(r"\r\n?|\n", text)):
        try:
            rows += decode(line) if is_list else [decode(line) if line.strip() else {}]
        except (json.JSONDecodeError, RecursionError) as error:
            where = f"line {number + getattr(error, 'lineno', 1)}"
            raise UserError(
                f"{path}, {where}, is not JSON: {getattr(error, 'msg', 'it is nested too deeply')}."
            ) from None
    if odd := [str(number) for number, row in enumerate(rows, start=1) if not isinstance(row, dict)]:
        raise UserError(f"Each row of {path} must be a JSON object, and these are not: {some(odd)}.")

    def cell(value: Any) -> str | None:
        if isinstance(value, list | dict):  # Label Studio's answers are understood later
            return json.dumps(value) if ANSWER.match(json.dumps(value)) else NESTED
        return value if value is None or isinstance(value, str) else json.dumps(value)

    keys = dict.fromkeys(key for row in rows for key in row)
    return pa.table({key: pa.array([cell(row.get(key)) for row in rows], pa.string()) for key in keys})


def _as_text(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_dictionary(column.type) and len(column):  # each text is handled once, however often it occurs
        whole = column.combine_chunks()
        names = _as_text(pa.chunked_array([whole.dictionary, pa.nulls(1, whole.dictionary.type)]))
        codes, used = pd.factorize(names.cat.codes.to_numpy()[whole.indices.cast(pa.int32()).fill_null(-1)])
        return pd.Series(pd.Categorical.from_codes(codes, names.cat.categories[used]))
    try:
        text = column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # lists and objects, which can have no role
        text = pc.if_else(column.is_valid(), NESTED, "")
    return pc.utf8_trim_whitespace(text.fill_null("")).dictionary_encode().to_pandas()
