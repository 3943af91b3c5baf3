"""Which of a table's columns are concepts and privileged information, and of what kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import pandas as pd

from cbm_core.errors import some, suggest
from cbm_core.schema import ConceptKind, PrivilegedKind
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, label_studio
from cbm_shards.tables.decimal_marks import with_points
from cbm_shards.tables.table_files import TextTable


@dataclass(frozen=True)
class TableOptions:
    image: str
    label: str  # blank for a table of concepts alone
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
    sheet_of_concepts: str | None = None
    leaves_out_unlabelled: bool = False  # those without concepts too, in place of refusing them


def understood_columns(
    table: TextTable, options: TableOptions, problems: Problems
) -> tuple[TextTable, dict[str, ConceptKind], dict[str, PrivilegedKind]]:
    """The table with its missing values blank and its numbers plain, and the kinds of its concepts and its PI."""
    table = label_studio.with_plain_cells(table)
    concepts, privileged = _assigned(table, options, problems)
    problems.raise_if_any()
    if options.missing:
        table = _blanked(table, [*concepts, *privileged], options.missing)
        concepts, privileged = _assigned(table, options, problems)  # 0, 1 and -999 turn out to be binary

    numeric = [name for name, kind in (*concepts.items(), *privileged.items()) if kind != "categorical"]
    numeric += [options.label] if options.regression else []
    if (rewritten := with_points(table, numeric, options.decimal, problems)) is not table:
        table = rewritten
        concepts, privileged = _assigned(table, options, problems)  # and so do 1,0 and 0,0

    if "" not in (options.missing or ()):
        texts = [name for name, kind in (*concepts.items(), *privileged.items()) if kind == "categorical"]
        table = _without_usual_missing(table, texts)
    if options.label:
        label_studio.check_one_value(table.column(options.label), problems)
    table, concepts = label_studio.with_choices_as_concepts(table, concepts, problems)
    return (
        _telling_of_minus_one(table, [name for name, kind in concepts.items() if kind == "binary"]),
        concepts,
        privileged,
    )


def _telling_of_minus_one(table: TextTable, binary: Sequence[str]) -> TextTable:
    """In CelebA it is no. In CheXpert, which has blanks and zeros too, it is uncertain."""
    if not (signed := [name for name in binary if cells.is_signed(table.column(name))]):
        return table
    text = f"-1 is read as no in {some(signed, 3)}."
    if any(cells.is_missing(own) or cells.truth(own) == 0 for name in binary for own in table.column(name).unique()):
        return table.warning(f"{text} If it means uncertain, add --missing -1.")
    return table.remarking(text)


def _blanked(table: TextTable, headers: Sequence[str], spellings: Sequence[str]) -> TextTable:
    missing = {text.strip().lower() for text in spellings}
    return table.with_columns(
        {h: cells.rename_values(table.column(h), lambda text: "" if text.lower() in missing else text) for h in headers}
    )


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
    return _blanked(table, list(found), list(cells.MISSING)).warning(note)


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

    stated = {
        header: kind
        for pattern, kind in options.kinds.items()
        for header in table.matching_loosely(pattern) or [pattern]
    }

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
    for header in stated.keys() - concepts.keys() - privileged.keys():
        hint = suggest(header, [*concepts, *privileged]) if concepts or privileged else ""
        problems.add(f"--kind: {header!r} is not among the concepts or privileged columns. {hint}")
    return concepts, privileged
