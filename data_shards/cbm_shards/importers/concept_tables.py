"""Reads separate tables of concepts, with a row for each class or for some of the images.

A value in the main table comes first, then those of the image tables in their order, and then the class's.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

import pandas as pd

from cbm_core.answers.spellings import normalise_text, spelling_key
from cbm_core.errors import UserError, short_list
from cbm_core.schema import ConceptKind
from cbm_core.storage.files import Location
from cbm_core.storage.spreadsheets import unescape_formula
from cbm_shards.format.source import is_identifier
from cbm_shards.importers.table_columns import TableOptions, parse_columns, prepare_columns, stated_kinds
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.name_matching import match_image_names, normalise_path
from cbm_shards.tables.rejected_rows import without_rejected
from cbm_shards.tables.table_files import ReadOptions, TextTable, read_table, table_from_frame
from cbm_shards.tables.table_headers import ROLE_HEADERS, TYPO_SIMILARITY, fold_header

NOTES_HEADER = re.compile(r"(.*[\W_])?(names?|notes?|remarks?|comments?|descriptions?)", re.IGNORECASE)
LABEL_HEADERS = ("class", "label")
# Text that differs for every class is a name, not a concept. But a few classes may well have a colour each.
FEWEST_CLASSES_TO_SPOT_NAMES = 6
EMPTY_CELL_ADVICE = "An empty cell means unknown, so write 1 for yes and 0 for no."
TICKS = (1, "x", "X")
DTYPES = {"binary": "Int8", "real": "float64", "categorical": "category"}


@dataclass
class ConceptColumns:
    """The kind and the parsed values of each concept, by name. All columns have the same rows."""

    kinds: dict[str, ConceptKind] = field(default_factory=dict)
    columns: dict[str, pd.Series] = field(default_factory=dict)

    def fill_in(self, other: "ConceptColumns", problems: Problems) -> None:
        """Add the concepts of `other`, and fill in missing values. A concept of two kinds goes to `problems`.

        Known values stay. Names of concepts and categories may differ in case and spacing: the first spelling stays.
        """
        by_folded_name = {fold_header(name): name for name in self.kinds}
        for given, column in other.columns.items():
            name = given if given in self.kinds else by_folded_name.get(fold_header(given), given)
            kind = other.kinds[given]
            if name not in self.kinds or self.columns[name].isna().all():
                self.kinds[name] = kind
                self.columns[name] = column
            elif self.kinds[name] == kind:
                if kind == "categorical":
                    known = {spelling_key(text): text for text in self.columns[name].cat.categories}
                    column = column.map({text: known.get(spelling_key(text), text) for text in column.cat.categories})
                current = self.columns[name].astype(object)
                self.columns[name] = current.where(current.notna(), column.astype(object)).astype(
                    DTYPES[self.kinds[name]]
                )
            elif column.notna().any():
                problems.add(
                    f"{name} is {self.kinds[name]} in one table and {kind} in another. "
                    "Write it alike, or state its kind with --kind."
                )

    def has_any_value(self, index: pd.Index) -> pd.Series:
        """Return a mask, with this `index`, of the rows in which any concept is known."""
        return pd.DataFrame({name: column.notna() for name, column in self.columns.items()}, index).any(axis=1)


class ConceptTable:
    """A separate table of concepts. One column, the key, says which image or class a row is about.

    Args:
        given: The file or DataFrame.
        options: The options of the main table. Those about concepts and file formats apply here too.
        wanted: Likely headers of the key, which help to find the header row.
    """

    def __init__(self, given: Location | pd.DataFrame, options: TableOptions, wanted: Sequence[str]) -> None:
        if isinstance(given, Location):
            table = read_table(given, ReadOptions(wanted, options.sheet_of_concepts, options.encoding))
            self.name = str(given)
        else:
            table = table_from_frame(given)
            self.name = "the DataFrame of concepts"
        headers = [unescape_formula(header) for header in table.headers]
        headers[0] = headers[0] or "first column"  # pandas leaves the header of an index blank
        self.table = replace(table, headers=headers).with_headers_matching(options.concepts)
        self.options = options
        self.problems = Problems(self.name, table.notes, "read")

    def has_column(self, pattern: str) -> bool:
        """Return True if the name or glob `pattern` matches a column."""
        return bool(self.table.find_headers(pattern))

    def key_column(self, header: str) -> pd.Series:
        """Return the column `header` as the key, and report its blank cells."""
        self.table.require([header], self.problems)
        keys = cells.rename_values(self.table.column(header), unescape_formula)
        cells.report_rows(keys, keys == "", f"{header} is blank", "", self.problems)
        return keys

    def parse_concepts(self, key: str, is_not_a_concept: Callable[[str], bool]) -> ConceptColumns:
        """Parse the concepts, with one value for each of this table's rows.

        If --concepts matches any column here, it chooses the columns. Otherwise all are concepts except the `key`, ids,
        names, notes, and those for whose header `is_not_a_concept` is true.
        """
        table = self.table
        options = self.options
        if not (names := [pattern for pattern in options.concepts if self.has_column(pattern)]):
            others = [
                header
                for header in table.headers
                if header not in ("", key)
                and (is_identifier(header) or NOTES_HEADER.fullmatch(header) or is_not_a_concept(header))
            ]
            names = [header for header in table.headers if header not in ("", key, *others)]
            if others:
                text = f"These columns of {self.name} are not taken for concepts, unless --concepts names them"
                table = table.with_warnings(f"{text}: {short_list(others)}.")
        stated = {pattern: kind for pattern, kind in options.kinds.items() if self.has_column(pattern)}
        options_here = TableOptions(
            key, "", concepts=names, kinds=stated, missing=options.missing, decimal=options.decimal
        )
        self.table, kinds, _ = prepare_columns(table, options_here, self.problems)
        if not kinds:
            self.problems.add(f"It has no column of concepts beside {key!r}.")
        return ConceptColumns(kinds, parse_columns(self.table, kinds, self.problems))

    def join(self, concepts: ConceptColumns, keys: pd.Series, main_keys: pd.Series) -> ConceptColumns:
        """Give each row of the main table the values that this table has for its key.

        Args:
            concepts: This table's parsed concepts.
            keys: The image or class of each of this table's rows, or NaN if it matches none.
            main_keys: The image or class of each of the main table's rows.

        Raises:
            UserError: If one key has two different values, or for any problem found earlier in this table.
        """
        self._refuse_long_form(concepts, keys)
        self.problems.raise_if_any()
        columns = {}
        for name, column in concepts.columns.items():
            known = pd.DataFrame({"key": keys, "value": column.astype(object)}).dropna().drop_duplicates()
            conflicts = known[known["key"].duplicated(keep=False)].groupby("key", observed=True)
            cases = [f"{key!r} in rows {short_list(map(str, rows.index))}" for key, rows in conflicts]
            remedy = "Keep one. Several people's answers go in the table of `cbm pack table`, a row for each."
            self.problems.add_cases(f"{name} has different values for", cases, remedy=remedy)
            by_key = dict(zip(known["key"], known["value"], strict=True))
            columns[name] = main_keys.astype(object).map(by_key).astype(DTYPES[concepts.kinds[name]])
        self.problems.raise_if_any()
        return ConceptColumns(concepts.kinds, columns)

    def _refuse_long_form(self, concepts: ConceptColumns, keys: pd.Series) -> None:
        """Raise if the table has a row for each key and concept, with the concepts' names in a column."""
        if len(concepts.columns) < 2 or keys.dropna().duplicated(keep=False).mean() <= 0.5:
            return
        name, column = next(iter(concepts.columns.items()))
        is_each_once = not pd.DataFrame({"key": keys, "name": column}).dropna().duplicated().any()
        if concepts.kinds[name] == "categorical" and is_each_once and 2 * column.nunique() <= len(column):
            raise UserError(
                f"{self.name} has a row for each {keys.name} and {name}. Each {name} needs a column of its own: "
                f"{short_list(column.dropna().unique(), 3)}. Pivot the table, so that each {keys.name} has one row."
            )


class ImageConceptTable(ConceptTable):
    """A table of `--image-concepts`, with a row for some of the images."""

    def __init__(self, given: Location | pd.DataFrame, options: TableOptions) -> None:
        super().__init__(given, options, ["image"])
        self.table = without_rejected(self.table, options.concepts, self.problems)

    def concepts_for(self, images: pd.Series, labels: pd.Series) -> ConceptColumns:
        """Return the concepts for the rows of the main table, whose `images` and `labels` are given.

        The key is the column with a header such as `image`, or else the first. Columns of labels, splits and annotators
        are not concepts.
        """
        options = self.options
        image_headers = [
            header
            for header in self.table.headers
            if fold_header(header) == fold_header(options.image) or ROLE_HEADERS["image"].fullmatch(header)
        ]
        key = (image_headers or self.table.headers)[0]
        names = cells.rename_values(self.key_column(key), normalise_path)
        matches = match_image_names(filter(None, names.unique()), list(images.unique()), self.problems, are_files=False)
        self.problems.raise_if_any()
        if not matches:
            raise UserError(
                f"No image of {self.name} is among those to pack. Its column {key!r} has {names.iloc[0]!r}, "
                f"and they are named like {images.iloc[0]!r}."
            )
        if unmatched := [name for name in names.unique() if name not in matches]:
            text = f"{len(unmatched):,} of the {names.nunique():,} images in {self.name} are not among those to pack"
            self.table = self.table.with_warnings(
                f"{text}, and their concepts are left out: {short_list(unmatched, 3)}."
            )
        roles = {
            *LABEL_HEADERS,
            "split",
            *map(fold_header, filter(None, [options.label, options.split, options.group])),
        }

        def is_not_a_concept(header: str) -> bool:
            is_role = fold_header(header) in roles or any(role.fullmatch(header) for role in ROLE_HEADERS.values())
            return is_role or _holds_class_names(self.table.column(header), labels)

        concepts = self.parse_concepts(key, is_not_a_concept)
        if not concepts.has_any_value(names.index).any():
            self.table = self.table.with_warnings(f"{self.name} adds nothing: every concept's cell is blank.")
        return self.join(concepts, names.astype(object).map(matches), images)


class ClassConceptTable(ConceptTable):
    """The table of `--class-concepts`, with a row for each class."""

    def __init__(self, given: Location | pd.DataFrame, options: TableOptions) -> None:
        if options.regression:
            raise UserError("--class-concepts needs classes, and --regression has none.")
        super().__init__(given, options, [*LABEL_HEADERS, "name", options.label])

    def concepts_for(self, labels: pd.Series) -> ConceptColumns:
        """Return the concepts for the rows of the main table, whose `labels` are given.

        The key is the column that names the most classes. A row that names no class is left out with a warning. If a
        class also has no row, that is an error, since the two are probably one class under two names.
        """
        table = self.table
        classes = [str(name) for name in labels.dropna().unique()]
        matches_by_header = {
            header: match_classes(map(unescape_formula, table.column(header).unique()), classes)
            for header in table.headers
            if header
        }
        key = max(matches_by_header, key=lambda header: len(set(matches_by_header[header].values())))
        if not (matches := matches_by_header[key]) or len(match_classes(table.headers, classes)) > len(matches):
            is_transposed = match_classes(table.headers, classes)
            fault = "has no column of the classes' names"
            if is_transposed:
                fault = "has a column for each class. Transpose it"
            raise UserError(f"{self.name} {fault}. It needs a row for each class: {short_list(classes, 3)}.")
        names = self.key_column(key)
        unknown = [name for name in names.unique() if name and name not in matches]
        lacking = [name for name in classes if name not in matches.values()]
        similar = ((name, get_close_matches(name, lacking, 1, TYPO_SIMILARITY)) for name in unknown)
        cases = [f"{name!r}, beside the class {near[0]!r}, which has no row" for name, near in similar if near]
        self.problems.add_cases(f"{key} has", cases, remedy="Spell it alike, or add a row for that class.")
        if unknown and lacking and not cases:  # they are probably the same classes, by other names
            self.problems.add(
                f"{key} has {short_list(map(repr, unknown), 3)}, of no class, and has no row for "
                f"{short_list(map(repr, lacking), 3)}. Name the classes as the images do, or add a blank row for each."
            )
        if unknown:
            self.table = table.with_warnings(
                f"These rows of {self.name} are of no class in the images: {short_list(unknown)}."
            )

        def is_not_a_concept(header: str) -> bool:
            column = table.column(header)
            is_each_different = column.nunique() == len(column) >= FEWEST_CLASSES_TO_SPOT_NAMES
            return is_each_different and cells.guess_concept_kind(column) == "categorical"

        concepts = self.parse_concepts(key, is_not_a_concept)
        if concepts.columns and all(values.nunique() <= 1 for values in concepts.columns.values()):
            self.problems.add(f"No concept has two values. {EMPTY_CELL_ADVICE}")
        elif ticks := self._columns_of_ticks(table, concepts):
            self.problems.add(f"These columns have only ticks and blanks: {short_list(ticks)}. {EMPTY_CELL_ADVICE}")
        self.table = self.table.with_warnings(*self._warnings(concepts, names[names.isin(list(matches))], lacking))
        return self.join(concepts, names.astype(object).map(matches), labels)

    def _columns_of_ticks(self, table: TextTable, concepts: ConceptColumns) -> list[str]:
        """Return the concepts that have only ticks and empty cells. The empty ones were probably meant as no."""
        stated = stated_kinds(table, self.options, self.problems)
        return [
            name
            for name, column in concepts.columns.items()
            if name in table.headers and name not in stated and (table.column(name) == "").any()
            if column.nunique() == 1 and column.dropna().iloc[0] in TICKS
        ]

    def _warnings(self, concepts: ConceptColumns, names: pd.Series, lacking: Sequence[str]) -> Iterator[str]:
        """Yield warnings on the classes that have no row, and on classes whose concepts are all the same."""
        if lacking:
            yield f"{self.name} has no row for these classes: {short_list(lacking)}."
        classes_by_row = defaultdict(set)
        for name, row in zip(names, pd.DataFrame(concepts.columns, names.index).astype(str).to_numpy(), strict=True):
            classes_by_row[tuple(map(str, row))].add(name)
        if twins := [" and ".join(sorted(classes)) for classes in classes_by_row.values() if len(classes) > 1]:
            yield f"The concepts cannot tell these classes apart, since their rows are equal: {short_list(twins, 5)}."


def _holds_class_names(column: pd.Series, labels: pd.Series) -> bool:
    """Return True if every text in `column` is the name of a class in `labels`."""
    values = [text for text in column.unique() if text]
    if not isinstance(labels.dtype, pd.CategoricalDtype) or cells.guess_concept_kind(column) != "categorical":
        return False
    return len(match_classes(values, list(labels.cat.categories))) == len(values)


def match_classes(given: Iterable[str], classes: Sequence[str]) -> Mapping[str, str]:
    """Return the one of `classes` that each `given` name means, for the names that have one.

    An exact match comes first. Then case, underscores and hyphens are ignored, and then also a number in front, so that
    `Sooty albatross` matches `001.Sooty_Albatross`.
    """

    def simplified(name: str) -> str:
        plain = " ".join(re.sub(r"[_-](?=\D)", " ", normalise_text(name)).split())
        return (plain.lstrip("0") or "0") if plain.isdecimal() else plain

    def unnumbered(name: str) -> str:
        return re.sub(r"^[0-9]+[. ]+(?=\D)", "", simplified(name))

    matches: dict[str, str] = {}
    names = [name for name in given if name]
    for form in (str, simplified, unnumbered):
        taken = set(matches.values())
        by_form = defaultdict(list)
        for name in classes:
            by_form[form(name)].append(name)
        for name in names:
            if name not in matches and len(fits := by_form[form(name)]) == 1 and fits[0] not in taken:
                matches[name] = fits[0]
    return matches


def without_patterns_of_other_tables(
    table: TextTable, options: TableOptions, others: Sequence[ConceptTable]
) -> TableOptions:
    """Return `options` without the patterns of --concepts and --kind that match only in the separate tables.

    Args:
        table: The main table.
        options: Its options.
        others: The separate tables of concepts.
    """

    def is_for_main_table(pattern: str) -> bool:
        roles = (options.image, options.label, options.split)
        matches_here = any(header not in roles for header in table.find_headers(pattern))
        return matches_here or not any(other.has_column(pattern) for other in others)

    kinds = {pattern: kind for pattern, kind in options.kinds.items() if is_for_main_table(pattern)}
    return replace(options, concepts=list(filter(is_for_main_table, options.concepts)), kinds=kinds)
