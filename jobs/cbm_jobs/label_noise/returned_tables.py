"""Reads an audit's or a consensus's table back, after any spreadsheet and any reviewer have had it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_core.events import Emit, Notice
from cbm_core.schema import Concept
from cbm_core.storage.files import PathLike, locate
from cbm_core.storage.spreadsheets import revived
from cbm_shards.format.dataset import Dataset
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.decimal_marks import with_points
from cbm_shards.tables.name_matching import match_names, plain_path
from cbm_shards.tables.table_files import Reading, parse_table

NAMES = ("image", "label", "concept", "value", "suggested", "annotator", "reviewed", "score", "confidence")


@dataclass(frozen=True)
class TableFile:
    path: PathLike
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None


class ReturnedTable:
    """Its index is the row number that a spreadsheet shows. Problems are collected until `check`."""

    def __init__(self, file: TableFile, needed: Sequence[str], dataset: Dataset, emit: Emit) -> None:
        if not (path := locate(file.path)).is_file():
            raise UserError(f"{file.path} is not a file.")
        reading = Reading(["image", *needed], file.sheet, file.encoding)
        self._table = parse_table(path.read_bytes(), Path(str(path)), reading).spelt_as(NAMES)
        self.problems, self._file, self._schema = (
            Problems(str(file.path), self._table.notes, "apply"),
            file,
            dataset.schema,
        )
        self._table.require(
            ["image", *needed, *(name for name in NAMES if self.has(name) and name not in ("image", *needed))],
            self.problems,
        )
        self._emit, self._images = emit, dataset.all_image_names()
        self.other_data = "Is it a table of other data?"
        if dataset.base:
            self.other_data = f"If this layer changed those rows, apply the table to its base, {dataset.base}."

    def has(self, name: str) -> bool:
        return name in self._table.headers

    def keep(self, is_kept: pd.Series) -> None:
        self._table = replace(self._table, cells=self._table.cells[is_kept])

    def text(self, name: str) -> pd.Series:
        return cells.rename_values(self._table.column(name).cat.remove_unused_categories(), revived)

    def images(self) -> pd.Series:
        """As the data set names them."""
        names = cells.rename_values(self.text("image"), plain_path)
        matches = match_names(filter(None, names.unique()), self._images, self.problems, are_files=False)
        remedy = f"{self.other_data} The images here are named like {self._images[0]!r}."
        cells.report(names, ~names.isin(list(matches)), "The data has no such image", remedy, self.problems)
        return names.map(matches).astype(object)

    def numbers(self, name: str, but: pd.Series | None = None) -> pd.Series:
        """NaN in the rows that `but` marks."""
        column = self._table.column(name)
        column = (
            column if but is None else column.astype(object).mask(but, "").astype("category")
        ).cat.remove_unused_categories()
        table = with_points(self._table.with_columns({name: column}), [name], self._file.decimal, self.problems)
        values = cells.parse_numbers(table.column(name), "", self.problems)
        is_lacking = values.isna() & (not self.problems) & (True if but is None else ~but)
        cells.report(column, is_lacking, f"{name} has no number", "", self.problems)
        return values

    def shares(self, name: str) -> pd.Series:
        values = self.numbers(name)
        is_odd = ~values.between(0, 1) & (not self.problems)
        cells.report(self.text(name), is_odd, f"{name} is not from 0 to 1", "", self.problems)
        return values

    def one_of(self, column: pd.Series, names: Sequence[str], what: str, remedy: str = "") -> pd.Series:
        """A spreadsheet turns 007 into 7, and a person types Cat for cat. Either fits if only one name looks so."""
        looks: dict[object, list[str]] = {}
        for name in names:
            looks.setdefault(_look(name), []).append(name)
        exact, texts = set(names), column.unique()
        fits = {text: [text] if text in exact else looks.get(_look(text), []) for text in texts}
        is_unknown = column.isin([text for text, own in fits.items() if len(own) != 1])
        remedy = remedy or f"It can be {some(names, 5)}."
        cells.report(column, is_unknown, f"{column.name} is not {what}", remedy, self.problems)
        return column.astype(object).map({text: own[0] if len(own) == 1 else None for text, own in fits.items()})

    def concepts(self) -> pd.Series:
        return self.one_of(self.text("concept"), [own.name for own in self._schema.concepts], "a concept of the data")

    def values(self, column: pd.Series, concepts: pd.Series | None, words: Sequence[str] = ()) -> pd.Series:
        """Classes, or the values of each row's concept. Each of `words` stands for itself, unless it is such a name."""
        if concepts is None:
            return self._choice(column, self._schema.label.classes, "a class", words)
        by_name, found = {own.name: own for own in self._schema.concepts}, pd.Series(None, column.index, object)
        for name, own in column.groupby(concepts):
            found[own.index] = self._of_concept(own, by_name[name], words)
        return found

    def check(self) -> None:
        self.problems.raise_if_any()
        for note in self._table.notes:
            self._emit(Notice(note, warning=True))

    def _of_concept(self, column: pd.Series, concept: Concept, words: Sequence[str]) -> pd.Series:
        if concept.kind == "binary":
            column = cells.rename_values(
                column, lambda text: text if (own := cells.truth(text)) is None else f"{own:.0f}"
            )
        names = () if concept.kind == "real" else concept.categories or ("0", "1")
        return self._choice(column, names, f"a value of {concept.name}", words)

    def _choice(self, column: pd.Series, names: Sequence[str], what: str, words: Sequence[str]) -> pd.Series:
        free = [word for word in words if _look(word) not in set(map(_look, names))]
        remedy = f"It can be {' or '.join(filter(None, [', '.join(free), some(names, 4)]))}."
        return self.one_of(column, [*names, *free], what, remedy)


def _look(text: str) -> object:
    number = cells.number(text)
    return cells.as_it_looks(text.replace("_", " ")) if number is None else number
