"""Decides which of a table's columns are concepts and privileged information, and what kind each one is."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import pandas as pd

from cbm_core.answers.spellings import says_cannot_tell
from cbm_core.errors import short_list, suggest
from cbm_core.schema import ConceptKind, PrivilegedKind
from cbm_core.storage.files import Location
from cbm_shards.packing.work import PackingWork
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, label_studio
from cbm_shards.tables.decimal_marks import with_decimal_points
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import fold_header

MAY_BE_CATEGORIES = frozenset({"unknown", "not visible"})  # in a categorical column, these are not "can't tell"


@dataclass(frozen=True)
class TableOptions:
    """How to read a table of annotations. `cbm_jobs.pack_table` explains the fields that have no comment here."""

    image: str
    label: str  # empty for a table that holds only concepts
    root: Location | None = None
    split: str | None = None
    group: str | None = None
    concepts: Sequence[str] = ()
    privileged: Sequence[str] = ()
    metadata: Sequence[str] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    regression: bool = False
    more_labels: Sequence[str] = ()  # further names or globs of --label, until `join_label_columns` has found them
    label_columns: str | None = None
    multi_label: bool = False
    blank: str | None = None
    findings: Sequence[str] = ()  # the header of each finding, if they have a column each
    ordinal: bool = False
    grades: Sequence[str] = ()
    features: Sequence[str] = ()
    feature_array: Any = None  # an array or a .npy file, in place of `features`
    groups_patients: bool = True  # keep the DICOM files of one patient in one split
    val_fraction: float | None = None
    test_fraction: float | None = None
    seed: int = 0
    test_only: bool = False
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    missing: Sequence[str] | None = None
    skip_bad_images: bool = False
    class_concepts: Location | pd.DataFrame | None = None
    image_concepts: Sequence[Location | pd.DataFrame] = ()
    parts: Location | pd.DataFrame | None = None
    concept_parts: Mapping[str, str] = field(default_factory=dict)
    sheet_of_concepts: str | None = None  # the sheet to read from `class_concepts` and `image_concepts`
    skip_unlabelled: bool = False  # leave out the rows with neither a label nor a concept, instead of refusing them
    labels_as_written: bool = False  # never read a label as a list, or as a code for "no label"
    verb: str = "pack"  # what a message says cannot be done with the table
    work: PackingWork = field(default_factory=PackingWork)  # runs the tasks that read every image

    @property
    def has_features(self) -> bool:
        """True if the rows have embeddings in place of images."""
        return bool(self.features) or self.feature_array is not None

    @property
    def side_columns(self) -> list[str]:
        """The names and globs of the concepts, the privileged information and the metadata."""
        return [*self.privileged, *self.concepts, *self.metadata]

    @property
    def named_columns(self) -> list[str]:
        """All names and globs of columns, except those of the features."""
        return list(
            filter(None, [self.image, self.label, *self.more_labels, self.split, self.group, *self.side_columns])
        )

    @property
    def has_concept_tables(self) -> bool:
        """True if concepts also come from a table other than the main one."""
        return self.class_concepts is not None or bool(self.image_concepts)


def prepare_columns(
    table: TextTable, options: TableOptions, problems: Problems
) -> tuple[TextTable, dict[str, ConceptKind], dict[str, PrivilegedKind]]:
    """Choose the columns of concepts and of privileged information, guess their kinds, and clean their text.

    Args:
        table: The table as it was read.
        options: The user's names and globs for the columns, and the options `kinds`, `missing` and `decimal`.
        problems: Collects what is wrong or ambiguous.

    Returns:
        The table with missing values blank, decimal points in numbers, and lists of choices expanded. Then the kind of
        each concept, and the kind of each privileged column, by header.

    Raises:
        UserError: If a column does not exist or has two roles.
    """
    table = label_studio.simplify_json_cells(table)
    concepts, privileged = _select_columns(table, options, problems)
    problems.raise_if_any()
    is_code = cells.missing_code_matcher(options.missing or ())
    keeps_missing_words = "" in (options.missing or ())  # the user gave --missing ''
    blanked = _with_blanks(table, [*concepts, *privileged], is_code) if options.missing else table
    if not keeps_missing_words:
        blanked = _blank_cannot_tell(blanked, concepts)
    if blanked is not table:
        table = blanked
        concepts, privileged = _select_columns(table, options, problems)  # a column of 0, 1 and -999 is now binary

    numeric = [name for name, kind in (*concepts.items(), *privileged.items()) if kind != "categorical"]
    metadata = select_metadata(table, options.metadata, problems)
    numeric += [name for name in metadata if cells.guess_concept_kind(table.column(name)) == "real"]
    if options.regression or (options.ordinal and not options.grades):
        numeric.append(options.label)
    if (rewritten := with_decimal_points(table, numeric, options.decimal, problems)) is not table:
        table = _with_blanks(rewritten, [*concepts, *privileged], is_code)
        concepts, privileged = _select_columns(table, options, problems)  # a column of 1,0 and 0,0 is now binary

    if not keeps_missing_words:
        categorical = [name for name, kind in (*concepts.items(), *privileged.items()) if kind == "categorical"]
        table = _blank_missing_words(table, categorical)
    if options.label:
        label_studio.check_json_cells(table.column(options.label), problems, may_be_several=options.multi_label)
    stated = stated_kinds(table, options, problems)
    table = _check_missing_codes(table, concepts, stated, problems)
    table, concepts = label_studio.expand_choice_lists(table, concepts, stated, problems)
    return table, concepts, privileged


def select_metadata(table: TextTable, patterns: Sequence[str], problems: Problems) -> list[str]:
    """Return the headers of `table` that these names or globs select. Add any that is absent to `problems`."""
    headers = []
    for header in dict.fromkeys(found for pattern in patterns for found in table.find_headers(pattern) or [pattern]):
        if fault := table.header_fault(header):
            problems.add(f"--metadata: {fault}")
        else:
            headers.append(header)
    return headers


def parse_columns(
    table: TextTable, kinds: Mapping[str, ConceptKind | PrivilegedKind], problems: Problems
) -> dict[str, pd.Series]:
    """Parse each column of `table` that `kinds` names, as its kind, and add any wrong cells to `problems`."""
    return {header: cells.parse_column(table.column(header), kind, problems) for header, kind in kinds.items()}


def stated_kinds(table: TextTable, options: TableOptions, problems: Problems) -> dict[str, str]:
    """Return the kind that --kind gives each column. A column's exact name wins over a glob.

    Args:
        table: The table.
        options: Holds the `kinds`, by name or glob.
        problems: Collects the columns to which two globs give different kinds.
    """
    by_name: dict[str, str] = {}
    by_glob: dict[str, set[str]] = {}
    for pattern, kind in options.kinds.items():
        for header in table.find_headers(pattern):
            if fold_header(header) == fold_header(pattern):
                by_name[header] = kind
            else:
                by_glob.setdefault(header, set()).add(kind)
    if unclear := [header for header, kinds in by_glob.items() if len(kinds) > 1 and header not in by_name]:
        problems.add(
            f"--kind gives two kinds to {short_list(unclear)}. Narrow the globs, or name each of these columns."
        )
    return {header: min(kinds) for header, kinds in by_glob.items()} | by_name


def _check_missing_codes(
    table: TextTable, concepts: Mapping[str, ConceptKind], stated: Collection[str], problems: Problems
) -> TextTable:
    """Report the numbers, such as -1, that may be codes for a missing value, unless their column's kind is `stated`.

    Returns the table, with a remark if -1 is read as no.
    """
    for name in [name for name, kind in concepts.items() if kind == "real" and name not in stated]:
        column = table.column(name)
        if codes := cells.possible_missing_codes(column):
            remedy = f"If so, add --missing {codes[0]}. If it is a measurement, add --kind '{name}=real'."
            cells.report_rows(column, column.isin(codes), f"{name} may be a code for a missing value", remedy, problems)
    binary = [table.column(name) for name, kind in concepts.items() if kind == "binary"]
    ambiguous = cells.columns_with_ambiguous_minus_one(binary)
    if unclear := [str(column.name) for column in ambiguous if column.name not in stated]:
        problems.add(
            f"-1 may mean no or uncertain in {short_list(unclear, 3)}, since the concepts also have blanks or zeros. "
            f"If it means uncertain, add --missing -1. If it means no, add --kind '{unclear[0]}=binary' (or a glob)."
        )
    signed = [str(column.name) for column in binary if cells.has_only_signed_ones(column)]
    return table.with_remarks(f"-1 is read as no in {short_list(signed, 3)}.") if signed else table


def _with_blanks(table: TextTable, headers: Sequence[str], is_missing: Callable[[str], bool]) -> TextTable:
    """Return the table with those cells emptied, in the given columns, whose text `is_missing`."""

    def blank_if_missing(text: str) -> str:
        return "" if is_missing(text) else text

    return table.with_columns(
        {header: cells.rename_values(table.column(header), blank_if_missing) for header in headers}
    )


def _blank_cannot_tell(table: TextTable, concepts: Mapping[str, ConceptKind]) -> TextTable:
    """Return the table with "can't tell" and the like emptied in the concepts, and with a remark that counts them."""
    for name, kind in concepts.items():
        column = table.column(name)
        doubts = {text for text in column.cat.categories if says_cannot_tell(text) and not cells.is_missing(text)}
        if doubts and kind == "categorical":
            others = column[~column.isin(doubts)]
            if cells.guess_concept_kind(others) == "categorical":
                doubts = {text for text in doubts if text.lower() not in MAY_BE_CATEGORIES}
        if doubts:
            spellings = short_list(sorted(doubts))
            remark = f"Cells of {name} taken as missing: {column.isin(doubts).sum():,}, spelled {spellings}."
            table = _with_blanks(table, [name], doubts.__contains__).with_remarks(remark)
    return table


def _blank_missing_words(table: TextTable, categorical: Sequence[str]) -> TextTable:
    """Empty cells such as NA in the `categorical` columns, with a warning, since NA may be North America."""
    found = {}
    for column in map(table.column, categorical):
        if spellings := [text for text in column.cat.categories if text and cells.is_missing(text)]:
            found[str(column.name)] = (
                f"{column.isin(spellings).sum():,} in {column.name}, spelled {' or '.join(spellings)}"
            )
    if not found:
        return table
    note = (
        f"These cells are taken as missing: {short_list(found.values(), 4)}. To keep them as values, add --missing ''."
    )
    return _with_blanks(table, list(found), cells.is_missing).with_warnings(note)


def _select_columns(
    table: TextTable, options: TableOptions, problems: Problems
) -> tuple[dict[str, ConceptKind], dict[str, PrivilegedKind]]:
    """Return the kinds of the concepts and of the privileged columns, by header. Also check the other named columns."""
    roles = {
        "--image": options.image,
        "--label": options.label or None,
        "--split": options.split,
        "--group": options.group,
    }
    for flag, header in roles.items():
        if header is not None and (fault := table.header_fault(header)):
            problems.add(f"{flag}: {fault}")
        elif header is not None:
            cells.check_cells(table.column(header), problems)
    if options.image == options.label:
        problems.add(f"--image and --label both name {options.image!r}.")

    stated = stated_kinds(table, options, problems)
    roles.update({header: header for header in options.findings})

    def kinds_of(flag: str, patterns: Sequence[str], allowed: tuple[str, ...], guess: Any) -> dict[str, Any]:
        """Return the kind of each column that one flag selects."""
        kinds = {}
        for pattern in patterns:
            # A glob skips the columns that already have a role, so that '*' means all the others.
            free = [header for header in table.find_headers(pattern) if header not in roles.values()]
            for header in free or [pattern]:
                if fault := table.header_fault(header):
                    problems.add(f"{flag}: {fault}")
                elif header in (options.image, options.label, options.split, *options.findings):
                    problems.add(f"{flag}: {header!r} is already the image, label or split column.")
                else:
                    cells.check_cells(table.column(header), problems)
                    kinds[header] = stated.get(header) or guess(header)
                    if kinds[header] not in allowed:
                        problems.add(f"--kind {header}={kinds[header]}: choose from {', '.join(allowed)}.")
        return kinds

    def concept_kind(header: str) -> ConceptKind:
        return cells.guess_concept_kind(table.column(header))

    def privileged_kind(header: str) -> PrivilegedKind:
        return cells.guess_privileged_kind(table.column(header), table.header_spellings(header))

    privileged = kinds_of("--privileged", options.privileged, get_args(PrivilegedKind), privileged_kind)
    roles.update({header: header for header in (*privileged, *select_metadata(table, options.metadata, problems))})
    concepts = kinds_of("--concepts", options.concepts, get_args(ConceptKind), concept_kind)
    for pattern in options.kinds:
        if not {*concepts, *privileged}.intersection(table.find_headers(pattern)):
            hint = suggest(pattern, [*concepts, *privileged]) if concepts or privileged else ""
            problems.add(f"--kind: {pattern!r} is not among the concepts or privileged columns. {hint}")
    if "image" in concepts:
        problems.add(
            "A concept cannot be named 'image', since tables of answers use that name for the image. Rename it."
        )
    return concepts, privileged
