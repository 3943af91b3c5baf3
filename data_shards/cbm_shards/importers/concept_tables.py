"""Concepts that come in tables of their own: with a row for each class, or for some of the images."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_core.schema import ConceptKind
from cbm_core.storage.spreadsheets import revived
from cbm_shards.format.source import is_identifier
from cbm_shards.importers.table_columns import TableOptions, stated_kinds, understood_columns
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.concept_cells import NEARLY_ALIKE, ROLES
from cbm_shards.tables.name_matching import match_names, plain_path
from cbm_shards.tables.rejected_rows import without_rejected
from cbm_shards.tables.table_files import Reading, TextTable, frame_table, read_table
from cbm_shards.tables.table_headers import folded

OF_NOTES = re.compile(r"(.*[\W_])?(names?|notes?|remarks?|comments?|descriptions?)", re.IGNORECASE)
OF_LABELS = ("class", "label")
FEWEST_CLASSES_TO_TELL_NAMES = 6  # among fewer, each may well have its own colour
BLANKS = "A blank means unknown, so write 1 for yes and 0 for no."
TICKS = (1, "x", "X")
TYPES = {"binary": "Int8", "real": "float64", "categorical": "category"}


@dataclass
class Concepts:
    """Each column has a value for each row that is being packed."""

    kinds: dict[str, ConceptKind] = field(default_factory=dict)
    columns: dict[str, pd.Series] = field(default_factory=dict)

    def fill_in(self, other: "Concepts", problems: Problems) -> None:
        """What is known already stays, and so does the first spelling of a concept or a category."""
        spelt = {folded(name): name for name in self.kinds}
        for given, column in other.columns.items():
            name, kind = given if given in self.kinds else spelt.get(folded(given), given), other.kinds[given]
            if name not in self.kinds or self.columns[name].isna().all():
                self.kinds[name], self.columns[name] = kind, column
            elif self.kinds[name] == kind:
                if kind == "categorical":
                    known = {cells.spelling_key(text): text for text in self.columns[name].cat.categories}
                    column = column.map({own: known.get(cells.spelling_key(own), own) for own in column.cat.categories})
                own = self.columns[name].astype(object)
                self.columns[name] = own.where(own.notna(), column.astype(object)).astype(TYPES[self.kinds[name]])
            elif column.notna().any():
                problems.add(
                    f"{name} is {self.kinds[name]} in one table and {kind} in another. "
                    "Write it alike, or state its kind with --kind."
                )

    def is_known(self, index: pd.Index) -> pd.Series:
        """Whether a row has any value."""
        return pd.DataFrame({name: column.notna() for name, column in self.columns.items()}, index).any(axis=1)


class ConceptTable:
    def __init__(self, given: Path | pd.DataFrame, options: TableOptions, wanted: Sequence[str]) -> None:
        if isinstance(given, Path):
            table, self.name = (
                read_table(given, Reading(wanted, options.sheet_of_concepts, options.encoding)),
                str(given),
            )
        else:
            table, self.name = frame_table(given), "the DataFrame of concepts"
        headers = [revived(header) for header in table.headers]
        headers[0] = headers[0] or "first column"  # as pandas leaves an index
        self.table = replace(table, headers=headers).spelt_as(options.concepts)
        self.options, self.problems = options, Problems(self.name, table.notes, "read")

    def has(self, pattern: str) -> bool:
        return bool(self.table.matching_loosely(pattern))

    def keys(self, header: str) -> pd.Series:
        self.table.require([header], self.problems)
        keys = cells.rename_values(self.table.column(header), revived)
        cells.report(keys, keys == "", f"{header} is blank", "", self.problems)
        return keys

    def parsed(self, key: str, is_other: Callable[[str], bool]) -> Concepts:
        """By this table's own rows. Globs of --concepts that match here choose the columns, and else all count."""
        table, options = self.table, self.options
        if not (names := [pattern for pattern in options.concepts if self.has(pattern)]):
            others = [
                header
                for header in table.headers
                if header not in ("", key) and (is_identifier(header) or OF_NOTES.fullmatch(header) or is_other(header))
            ]
            names = [header for header in table.headers if header not in ("", key, *others)]
            text = f"These columns of {self.name} are not taken for concepts, unless --concepts names them"
            table = table.warning(*[f"{text}: {some(others)}."] * bool(others))
        stated = {pattern: kind for pattern, kind in options.kinds.items() if self.has(pattern)}
        own = TableOptions(key, "", concepts=names, kinds=stated, missing=options.missing, decimal=options.decimal)
        self.table, kinds, _ = understood_columns(table, own, self.problems)
        if not kinds:
            self.problems.add(f"It has no column of concepts beside {key!r}.")
        return Concepts(kinds, {n: cells.parse(self.table.column(n), k, self.problems) for n, k in kinds.items()})

    def spread(self, concepts: Concepts, keys: pd.Series, onto: pd.Series) -> Concepts:
        """Each of the packed rows gets the values of this table's rows that have its key."""
        self._refuse_long_form(concepts, keys)
        self.problems.raise_if_any()
        columns = {}
        for name, column in concepts.columns.items():
            known = pd.DataFrame({"key": keys, "value": column.astype(object)}).dropna().drop_duplicates()
            twice = known[known["key"].duplicated(keep=False)].groupby("key", observed=True)
            cases = [f"{key!r} in rows {some(map(str, own.index))}" for key, own in twice]
            remedy = "Keep one. Several people's answers go in the table of `cbm pack table`, a row for each."
            self.problems.add_cases(f"{name} has different values for", cases, remedy=remedy)
            by_key = dict(zip(known["key"], known["value"], strict=True))
            columns[name] = onto.astype(object).map(by_key).astype(TYPES[concepts.kinds[name]])
        self.problems.raise_if_any()
        return Concepts(concepts.kinds, columns)

    def _refuse_long_form(self, concepts: Concepts, keys: pd.Series) -> None:
        """Such a table has a row for each key and concept, and a column of the concepts' names."""
        if len(concepts.columns) < 2 or keys.dropna().duplicated(keep=False).mean() <= 0.5:
            return
        name, column = next(iter(concepts.columns.items()))
        is_each_once = not pd.DataFrame({"key": keys, "name": column}).dropna().duplicated().any()
        if concepts.kinds[name] == "categorical" and is_each_once and 2 * column.nunique() <= len(column):
            raise UserError(
                f"{self.name} has a row for each {keys.name} and {name}. Each {name} needs a column of its own: "
                f"{some(column.dropna().unique(), 3)}. Pivot the table, so that each {keys.name} has one row."
            )


class ImageConcepts(ConceptTable):
    def __init__(self, given: Path | pd.DataFrame, options: TableOptions) -> None:
        super().__init__(given, options, ["image"])
        self.table = without_rejected(self.table, options.concepts, self.problems)

    def of(self, images: pd.Series, labels: pd.Series) -> Concepts:
        options, headers = self.options, self.table.headers
        named = [h for h in headers if folded(h) == folded(options.image) or ROLES["image"].fullmatch(h)]
        key = next(iter(named), headers[0])
        names = cells.rename_values(self.keys(key), plain_path)
        matches = match_names(filter(None, names.unique()), list(images.unique()), self.problems, are_files=False)
        self.problems.raise_if_any()
        if not matches:
            raise UserError(
                f"No image of {self.name} is among those to pack. Its column {key!r} has {names.iloc[0]!r}, "
                f"and they are named like {images.iloc[0]!r}."
            )
        if unmatched := [name for name in names.unique() if name not in matches]:
            text = f"{len(unmatched):,} of the {names.nunique():,} images in {self.name} are not among those to pack"
            self.table = self.table.warning(f"{text}, and their concepts are left out: {some(unmatched, 3)}.")
        roles = {*OF_LABELS, "split", *map(folded, filter(None, [options.label, options.split, options.group]))}

        def is_other(header: str) -> bool:
            is_role = folded(header) in roles or any(role.fullmatch(header) for role in ROLES.values())
            return is_role or _names_classes(self.table.column(header), labels)

        concepts = self.parsed(key, is_other)
        if not concepts.is_known(names.index).any():
            self.table = self.table.warning(f"{self.name} adds nothing: every concept's cell is blank.")
        return self.spread(concepts, names.astype(object).map(matches), images)


class ClassConcepts(ConceptTable):
    def __init__(self, given: Path | pd.DataFrame, options: TableOptions) -> None:
        if options.regression:
            raise UserError("--class-concepts needs classes, and --regression has none.")
        super().__init__(given, options, [*OF_LABELS, "name", options.label])

    def of(self, labels: pd.Series) -> Concepts:
        classes, table = [str(name) for name in labels.dropna().unique()], self.table
        found = {h: _class_matches(map(revived, table.column(h).unique()), classes) for h in table.headers if h}
        key = max(found, key=lambda header: len(set(found[header].values())))
        if not (matches := found[key]) or len(_class_matches(table.headers, classes)) > len(matches):
            is_turned = _class_matches(table.headers, classes)
            fault = "has a column for each class. Transpose it" if is_turned else "has no column of the classes' names"
            raise UserError(f"{self.name} {fault}. It needs a row for each class: {some(classes, 3)}.")
        names = self.keys(key)
        unknown = [name for name in names.unique() if name and name not in matches]
        lacking = [name for name in classes if name not in matches.values()]
        slips = ((name, get_close_matches(name, lacking, 1, NEARLY_ALIKE)) for name in unknown)
        cases = [f"{name!r}, beside the class {near[0]!r}, which has no row" for name, near in slips if near]
        self.problems.add_cases(f"{key} has", cases, remedy="Spell it alike, or add a row for that class.")
        if unknown and lacking and not cases:  # they are probably the same classes, by other names
            self.problems.add(
                f"{key} has {some(map(repr, unknown), 3)}, of no class, and has no row for "
                f"{some(map(repr, lacking), 3)}. Name the classes as the images do, or add a blank row for each."
            )
        if unknown:
            self.table = table.warning(f"These rows of {self.name} are of no class in the images: {some(unknown)}.")

        def is_other(header: str) -> bool:
            column = table.column(header)
            is_each_different = column.nunique() == len(column) >= FEWEST_CLASSES_TO_TELL_NAMES
            return is_each_different and cells.concept_kind(column) == "categorical"

        concepts = self.parsed(key, is_other)
        if concepts.columns and all(own.nunique() <= 1 for own in concepts.columns.values()):
            self.problems.add(f"No concept has two values. {BLANKS}")
        elif ticks := self._columns_of_ticks(table, concepts):
            self.problems.add(f"These columns have only ticks and blanks: {some(ticks)}. {BLANKS}")
        self.table = self.table.warning(*self._doubts(concepts, names[names.isin(list(matches))], lacking))
        return self.spread(concepts, names.astype(object).map(matches), labels)

    def _columns_of_ticks(self, table: TextTable, concepts: Concepts) -> list[str]:
        """Read as they are, these would say that every class has the concept or is unknown."""
        stated = stated_kinds(table, self.options, self.problems)
        return [
            name
            for name, column in concepts.columns.items()
            if name in table.headers and name not in stated and (table.column(name) == "").any()
            if column.nunique() == 1 and column.dropna().iloc[0] in TICKS
        ]

    def _doubts(self, concepts: Concepts, names: pd.Series, lacking: Sequence[str]) -> Iterator[str]:
        if lacking:
            yield f"{self.name} has no row for these classes: {some(lacking)}."
        alike = defaultdict(set)
        for name, row in zip(names, pd.DataFrame(concepts.columns, names.index).astype(str).to_numpy(), strict=True):
            alike[tuple(map(str, row))].add(name)
        if twins := [" and ".join(sorted(own)) for own in alike.values() if len(own) > 1]:
            yield f"The concepts cannot tell these classes apart, since their rows are the same: {some(twins, 5)}."


def _names_classes(column: pd.Series, labels: pd.Series) -> bool:
    values = [text for text in column.unique() if text]
    if not isinstance(labels.dtype, pd.CategoricalDtype) or cells.concept_kind(column) != "categorical":
        return False
    return len(_class_matches(values, list(labels.cat.categories))) == len(values)


def _class_matches(given: Iterable[str], classes: Sequence[str]) -> Mapping[str, str]:
    """As written, or else as it reads, or else without the number in front, as in `001.Sooty_Albatross`."""

    def read(name: str) -> str:
        plain = " ".join(re.sub(r"[_-](?=\D)", " ", cells.as_it_looks(name)).split())
        return plain.lstrip("0") or "0" if plain.isdecimal() else plain

    def unnumbered(name: str) -> str:
        return re.sub(r"^[0-9]+[. ]+(?=\D)", "", read(name))

    matches: dict[str, str] = {}
    names = [name for name in given if name]
    for form in (str, read, unnumbered):
        by_form, taken = defaultdict(list), set(matches.values())
        for name in classes:
            by_form[form(name)].append(name)
        for name in names:
            if name not in matches and len(fits := by_form[form(name)]) == 1 and fits[0] not in taken:
                matches[name] = fits[0]
    return matches


def with_own_patterns(table: TextTable, options: TableOptions, others: Sequence[ConceptTable]) -> TableOptions:
    """A pattern that names only columns of the other tables is none of the main table's business."""

    def is_own(pattern: str) -> bool:
        roles = (options.image, options.label, options.split)
        return any(h not in roles for h in table.matching_loosely(pattern)) or not any(o.has(pattern) for o in others)

    kinds = {pattern: kind for pattern, kind in options.kinds.items() if is_own(pattern)}
    return replace(options, concepts=list(filter(is_own, options.concepts)), kinds=kinds)
