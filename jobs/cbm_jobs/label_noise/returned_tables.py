"""Reads back a table that an audit or a consensus wrote, after a person may have edited it in a spreadsheet."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from cbm_core.answers.spellings import normalise_text, parse_number, parse_yes_or_no
from cbm_core.errors import short_list
from cbm_core.events import Emit, Notice
from cbm_core.schema import Concept
from cbm_core.storage.spreadsheets import unescape_formula
from cbm_shards.format.dataset import Dataset
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.decimal_marks import with_decimal_points
from cbm_shards.tables.name_matching import match_image_names, normalise_path
from cbm_shards.tables.table_files import TableFile

KNOWN_COLUMNS = ("image", "label", "concept", "value", "suggested", "annotator", "reviewed", "score", "confidence")


class ReturnedTable:
    """A table of labels, findings or concept values, whose cells are read as a data set's images and values.

    Each column comes as a Series, indexed by the row number that a spreadsheet shows. A cell that cannot be read does
    not raise at once. It is added to `problems`, and `check` reports all of them together.

    Args:
        file: The table.
        required: The columns that it must have, beside `image`.
        dataset: The data set that its rows are about.
        emit: Receives warnings about how the file was read.
    """

    def __init__(self, file: TableFile, required: Sequence[str], dataset: Dataset, emit: Emit) -> None:
        required = ["image", *required]
        self._table = file.read(required).with_headers_matching(KNOWN_COLUMNS)
        self.problems = Problems(file.name, self._table.notes, "apply")
        self.schema = dataset.schema
        self._noun = "concept"
        if dataset.schema.label.findings and not self.has("concept"):  # each finding is read as a binary concept
            self._table = self._table.with_headers_matching(["finding"])
            self._table.require(["finding"], self.problems)
            self._table = self._table.with_new_columns({"concept": self._table.column("finding")})
            self.schema = dataset.schema.with_findings_as_concepts()
            self._noun = "finding"
        optional = [name for name in KNOWN_COLUMNS if self.has(name) and name not in required]
        self._table.require([*required, *optional], self.problems)
        self._decimal = file.decimal
        self._image_names = dataset.all_image_names()
        self._emit = emit
        self.other_data_hint = "Is it a table of other data?"
        if dataset.base:
            self.other_data_hint = f"If this layer changed those rows, apply the table to its base, {dataset.base}."

    @property
    def given_column(self) -> str:
        """The name of the column with the values that the annotators gave."""
        return "value" if self.has("concept") else "label"

    @property
    def has_real_labels(self) -> bool:
        """True if the table is about the label, and that is a real number."""
        return self.schema.label.is_real and not self.has("concept")

    def has(self, name: str) -> bool:
        """Return True if the table has the column `name`."""
        return name in self._table.headers

    def keep_rows(self, is_kept: pd.Series) -> None:
        """Remove the rows in which `is_kept` is false."""
        self._table = replace(self._table, cells=self._table.cells[is_kept])

    def report(self, column: pd.Series, is_wrong: pd.Series, fault: str, remedy: str = "") -> None:
        """Add a problem that states `fault` and `remedy`, and quotes the cells of `column` where `is_wrong` is true."""
        cells.report_rows(column, is_wrong, fault, remedy, self.problems)

    def check(self) -> None:
        """Raise a `UserError` with all problems so far. If there are none, warn of any guess in reading the file."""
        self.problems.raise_if_any()
        for note in self._table.notes:
            self._emit(Notice(note, warning=True))

    def text(self, name: str) -> pd.Series:
        """Return the column `name` as text, without the escapes that protect spreadsheets from formulas."""
        return cells.rename_values(self._table.column(name).cat.remove_unused_categories(), unescape_formula)

    def images(self) -> pd.Series:
        """Return each row's image, by the name that it has in the data set."""
        names = cells.rename_values(self.text("image"), normalise_path)
        matches = match_image_names(filter(None, names.unique()), self._image_names, self.problems, are_files=False)
        remedy = f"{self.other_data_hint} The images here are named like {self._image_names[0]!r}."
        self.report(names, ~names.isin(list(matches)), "The data has no such image", remedy)
        return names.map(matches).astype(object)

    def concepts(self) -> pd.Series:
        """Return each row's concept or finding, by the name that it has in the data set."""
        names = [concept.name for concept in self.schema.concepts]
        return self._match(
            self.text(self._noun), names, f"a {self._noun} of the data", f"It can be {short_list(names, 5)}."
        )

    def numbers(self, name: str, skip: pd.Series | None = None) -> pd.Series:
        """Return the column `name` as numbers. Every row needs one, except where `skip` is true, which gives NaN."""
        column = self._table.column(name)
        if skip is not None:
            column = column.astype(object).mask(skip, "").astype("category")
        column = column.cat.remove_unused_categories()
        table = with_decimal_points(self._table.with_columns({name: column}), [name], self._decimal, self.problems)
        values = cells.parse_numbers(table.column(name), "", self.problems)
        if not self.problems:
            self.report(column, values.isna() if skip is None else values.isna() & ~skip, f"{name} has no number")
        return values

    def probabilities(self, name: str) -> pd.Series:
        """Return the column `name` as numbers, which must be from 0 to 1."""
        values = self.numbers(name)
        if not self.problems:
            self.report(self.text(name), ~values.between(0, 1), f"{name} is not from 0 to 1")
        return values

    def values(self, name: str, concepts: pd.Series) -> pd.Series:
        """Return the column `name` as real labels, as classes, or as values of each row's concept in `concepts`."""
        return self.numbers(name) if self.has_real_labels else self.categories(name, concepts)

    def categories(self, name: str, concepts: pd.Series, keywords: Sequence[str] = ()) -> pd.Series:
        """Return a column as the data's classes, or as values of its concepts. Yes and no become the texts 1 and 0.

        Args:
            name: The column.
            concepts: Each row's concept. A table of labels does not use it.
            keywords: Further words that a cell may hold. A class or value with the same spelling wins over a keyword.
        """
        column = self.text(name)
        if not self.has("concept"):
            return self._match_with_keywords(column, self.schema.label.classes, "a class", keywords)
        concept_named = {concept.name: concept for concept in self.schema.concepts}
        values = pd.Series(None, column.index, object)
        for concept, part in column.groupby(concepts):
            values[part.index] = self._match_concept_values(part, concept_named[concept], keywords)
        return values

    def is_category(self, values: pd.Series, concepts: pd.Series) -> pd.Series:
        """Return True for each of `values` that is the name of a class, or of a category of its row's concept."""
        names: dict[str | None, Sequence[str]] = {concept.name: concept.categories for concept in self.schema.concepts}
        names[None] = self.schema.label.classes
        found = [value in names[concept] for value, concept in zip(values, concepts, strict=True)]
        return pd.Series(found, concepts.index, bool)

    def _match_concept_values(self, column: pd.Series, concept: Concept, keywords: Sequence[str]) -> pd.Series:
        if concept.kind == "binary":
            column = cells.rename_values(column, _yes_or_no_as_digit)
        names = () if concept.kind == "real" else concept.categories or ("0", "1")
        return self._match_with_keywords(column, names, f"a value of {concept.name}", keywords)

    def _match_with_keywords(
        self, column: pd.Series, names: Sequence[str], what: str, keywords: Sequence[str]
    ) -> pd.Series:
        """As `_match`, but a cell may also hold any of the `keywords` that is not spelt like one of the `names`."""
        taken = set(map(_loose_spelling, names))
        usable = [keyword for keyword in keywords if _loose_spelling(keyword) not in taken]
        choices = " or ".join(filter(None, [", ".join(usable), short_list(names, 4)]))
        return self._match(column, [*names, *usable], what, f"It can be {choices}.")

    def _match(self, column: pd.Series, names: Sequence[str], what: str, remedy: str) -> pd.Series:
        """Replace each cell by the one of `names` that it means. Report any other cell as not being `what`.

        A spreadsheet turns 007 into 7, and a person types Cat for cat. Either is accepted if only one name fits.
        """
        by_spelling: dict[object, list[str]] = {}
        for name in names:
            by_spelling.setdefault(_loose_spelling(name), []).append(name)
        exact_names = set(names)
        meaning: dict[str, str | None] = {}
        for text in column.unique():
            fitting = [text] if text in exact_names else by_spelling.get(_loose_spelling(text), [])
            meaning[text] = fitting[0] if len(fitting) == 1 else None
        is_unknown = column.isin([text for text, name in meaning.items() if name is None])
        self.report(column, is_unknown, f"{column.name} is not {what}", remedy)
        return column.astype(object).map(meaning)


def _yes_or_no_as_digit(text: str) -> str:
    """Return "1" for any spelling of yes, "0" for any spelling of no, and other text as it is."""
    value = parse_yes_or_no(text)
    return text if value is None else f"{value:.0f}"


def _loose_spelling(text: str) -> object:
    """Return a key that is the same for spellings that differ only in case, in underscores or in a number's form."""
    number = parse_number(text)
    return normalise_text(text.replace("_", " ")) if number is None else number
