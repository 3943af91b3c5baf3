"""Which of a table's columns are concepts and privileged information, and of what kind."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from cbm_core.errors import some, suggest
from cbm_core.events import Emit, ignore
from cbm_core.schema import ConceptKind, PrivilegedKind
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, label_studio
from cbm_shards.tables.decimal_marks import with_points
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import folded

MAY_BE_CATEGORIES = frozenset({"unknown", "not visible"})


@dataclass(frozen=True)
class TableOptions:
    """How to read a table of annotations. `cbm_jobs.pack_table` explains the fields that have no comment here."""

    image: str
    label: str  # empty for a table that holds only concepts
    root: Path | None = None
    split: str | None = None
    group: str | None = None
    concepts: Sequence[str] = ()
    privileged: Sequence[str] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    regression: bool = False
    val_fraction: float | None = None
    test_fraction: float | None = None
    seed: int = 0
    test_only: bool = False
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    missing: Sequence[str] | None = None
    skip_bad_images: bool = False
    class_concepts: Path | pd.DataFrame | None = None
    image_concepts: Sequence[Path | pd.DataFrame] = ()
    sheet_of_concepts: str | None = None  # the sheet to read from `class_concepts` and `image_concepts`
    skip_unlabelled: bool = False  # leave out the rows with neither a label nor a concept, instead of refusing them
    labels_as_written: bool = False  # never read a label as a list, or as a code for "no label"
    emit: Emit = ignore  # receives the progress of the search for copies

    @property
    def has_concept_tables(self) -> bool:
        """True if concepts also come from a table other than the main one."""
        return self.class_concepts is not None or bool(self.image_concepts)


def understood_columns(
    table: TextTable, options: TableOptions, problems: Problems
) -> tuple[TextTable, dict[str, ConceptKind], dict[str, PrivilegedKind]]:
    """The table with its missing values blank and its numbers plain, and the kinds of its concepts and its PI."""
    table = label_studio.with_plain_cells(table)
    concepts, privileged = _assigned(table, options, problems)
    problems.raise_if_any()
    is_code = cells.code_matcher(options.missing or ())
    blanked = _blanked(table, [*concepts, *privileged], is_code) if options.missing else table
    if "" not in (options.missing or ()):
        blanked = _without_cannot_tell(blanked, concepts)
    if blanked is not table:
        table = blanked
        concepts, privileged = _assigned(table, options, problems)  # 0, 1 and -999 turn out to be binary

    numeric = [name for name, kind in (*concepts.items(), *privileged.items()) if kind != "categorical"]
    numeric += [options.label] if options.regression else []
    if (rewritten := with_points(table, numeric, options.decimal, problems)) is not table:
        table = _blanked(rewritten, [*concepts, *privileged], is_code)
        concepts, privileged = _assigned(table, options, problems)  # and so do 1,0 and 0,0

    if "" not in (options.missing or ()):
        texts = [name for name, kind in (*concepts.items(), *privileged.items()) if kind == "categorical"]
        table = _without_usual_missing(table, texts)
    if options.label:
        label_studio.check_one_value(table.column(options.label), problems)
    stated = stated_kinds(table, options, problems)
    table = _with_codes_checked(table, concepts, stated, problems)
    table, concepts = label_studio.with_choices_as_concepts(table, concepts, stated, problems)
    return table, concepts, privileged


def stated_kinds(table: TextTable, options: TableOptions, problems: Problems) -> dict[str, str]:
    """The kind that --kind gives each column. A column's own name wins over a glob."""
    by_name: dict[str, str] = {}
    by_glob: dict[str, set[str]] = {}
    for pattern, kind in options.kinds.items():
        for header in table.matching_loosely(pattern):
            if folded(header) == folded(pattern):
                by_name[header] = kind
            else:
                by_glob.setdefault(header, set()).add(kind)
    if unclear := [header for header, kinds in by_glob.items() if len(kinds) > 1 and header not in by_name]:
        problems.add(f"--kind gives two kinds to {some(unclear)}. Narrow the globs, or name each of these columns.")
    return {header: min(kinds) for header, kinds in by_glob.items()} | by_name


def _with_codes_checked(
    table: TextTable, concepts: Mapping[str, ConceptKind], stated: Collection[str], problems: Problems
) -> TextTable:
    """Report the numbers that may be codes for a missing value, unless their column's kind is `stated`."""
    for name in [name for name, kind in concepts.items() if kind == "real" and name not in stated]:
        if codes := cells.possible_codes(column := table.column(name)):
            remedy = f"If so, add --missing {codes[0]}. If it is a measurement, add --kind '{name}=real'."
            cells.report(column, column.isin(codes), f"{name} may be a code for a missing value", remedy, problems)
    binary = [table.column(name) for name, kind in concepts.items() if kind == "binary"]
    if unclear := [str(column.name) for column in cells.unclear_minus_ones(binary) if column.name not in stated]:
        problems.add(
            f"-1 may mean no or uncertain in {some(unclear, 3)}, since the concepts also have blanks or zeros. If it "
            f"means uncertain, add --missing -1. If it means no, add --kind '{unclear[0]}=binary' (or a glob)."
        )
    signed = [str(column.name) for column in binary if cells.is_signed(column)]
    return table.remarking(f"-1 is read as no in {some(signed, 3)}.") if signed else table


def _blanked(table: TextTable, headers: Sequence[str], is_missing: Callable[[str], bool]) -> TextTable:
    return table.with_columns(
        {h: cells.rename_values(table.column(h), lambda text: "" if is_missing(text) else text) for h in headers}
    )


def _without_cannot_tell(table: TextTable, concepts: Mapping[str, ConceptKind]) -> TextTable:
    """A person who cannot tell leaves a concept unknown. Among categories, `unknown` may be one of them."""
    for name, kind in concepts.items():
        column = table.column(name)
        doubts = {text for text in column.cat.categories if cells.says_cannot_tell(text) and not cells.is_missing(text)}
        if doubts and kind == "categorical":
            others = column[~column.isin(doubts)]
            if cells.concept_kind(others) == "categorical":
                doubts = {text for text in doubts if text.lower() not in MAY_BE_CATEGORIES}
        if doubts:
            remark = f"Cells of {name} taken as missing: {column.isin(doubts).sum():,}, spelled {some(sorted(doubts))}."
            table = _blanked(table, [name], doubts.__contains__).remarking(remark)
    return table


def _without_usual_missing(table: TextTable, categorical: Sequence[str]) -> TextTable:
    """Among categories, NA may be North America."""
    found = {}
    for column in map(table.column, categorical):
        if spellings := [text for text in column.cat.categories if text and cells.is_missing(text)]:
            found[str(column.name)] = (
                f"{column.isin(spellings).sum():,} in {column.name}, spelled {' or '.join(spellings)}"
            )
    if not found:
        return table
    note = f"These cells are taken as missing: {some(found.values(), 4)}. To keep them as values, add --missing ''."
    return _blanked(table, list(found), cells.is_missing).warning(note)


def _assigned(
    table: TextTable, options: TableOptions, problems: Problems
) -> tuple[dict[str, ConceptKind], dict[str, PrivilegedKind]]:
    roles = {
        "--image": options.image,
        "--label": options.label or None,
        "--split": options.split,
        "--group": options.group,
    }
    for flag, header in roles.items():
        if header is not None and (fault := table.fault(header)):
            problems.add(f"{flag}: {fault}")
        elif header is not None:
            cells.check_cells(table.column(header), problems)
    if options.image == options.label:
        problems.add(f"--image and --label both name {options.image!r}.")

    stated = stated_kinds(table, options, problems)

    def kinds_of(flag: str, patterns: Sequence[str], allowed: tuple[str, ...], guess: Any) -> dict[str, Any]:
        kinds = {}
        for pattern in patterns:
            # A glob passes over the columns that already have a role, so that '*' means all the others.
            for header in [h for h in table.matching_loosely(pattern) if h not in roles.values()] or [pattern]:
                if fault := table.fault(header):
                    problems.add(f"{flag}: {fault}")
                elif header in (options.image, options.label, options.split):
                    problems.add(f"{flag}: {header!r} is already the image, label or split column.")
                else:
                    cells.check_cells(table.column(header), problems)
                    kinds[header] = stated.get(header) or guess(header)
                    if kinds[header] not in allowed:
                        problems.add(f"--kind {header}={kinds[header]}: choose from {', '.join(allowed)}.")
        return kinds

    def privileged_kind(header: str) -> PrivilegedKind:
        return cells.privileged_kind(table.column(header), table.spellings(header))

    privileged = kinds_of("--privileged", options.privileged, get_args(PrivilegedKind), privileged_kind)
    roles.update({header: header for header in privileged})
    concepts = kinds_of(
        "--concepts", options.concepts, get_args(ConceptKind), lambda h: cells.concept_kind(table.column(h))
    )
    for pattern in options.kinds:
        if not {*concepts, *privileged}.intersection(table.matching_loosely(pattern)):
            hint = suggest(pattern, [*concepts, *privileged]) if concepts or privileged else ""
            problems.add(f"--kind: {pattern!r} is not among the concepts or privileged columns. {hint}")
    if "image" in concepts:
        problems.add("A concept cannot be named 'image', which in tables of answers names the image. Rename it.")
    return concepts, privileged
