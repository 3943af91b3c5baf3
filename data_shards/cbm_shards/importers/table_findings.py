"""Reads several findings for each image: from a 0/1 column for each finding, or from lists such as `rust|mould`."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from cbm_core.answers.spellings import says_cannot_tell, spelling_key
from cbm_core.errors import short_list
from cbm_shards.format.source import MOST_CATEGORIES, natural_sorted
from cbm_shards.importers.repeated_rows import annotator_columns
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_labels import ParsedLabels, is_placeholder
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, label_studio, listed_cells
from cbm_shards.tables.table_files import TextTable

NO_FINDING = frozenset(map(spelling_key, ["none", "no finding", "no findings"]))
SEPARATORS = "|;\n,"  # the first of these that any cell has separates the findings. The others may be part of a name
ONE_IN_EACH_CELL = "No cell lists two findings. If some do, separate them with |."
ROWS_AS_LISTS = "No cell lists two findings, so the rows of one image and annotator are read as one list."


def read_findings(table: TextTable, options: TableOptions, problems: Problems) -> ParsedLabels:
    """Parse the findings.

    Args:
        table: The table.
        options: Names the column of lists as `label`, or a column for each finding as `findings`.
        problems: Collects the cells that cannot be read.

    Returns:
        The `findings`, and as `values` each row's rarest finding, by which the splits are stratified. A row in which
        every finding is unknown has no label.
    """
    is_code = cells.missing_code_matcher(options.missing or ())

    for_blank = "" if options.blank != "no" else "0" if options.findings else "none"

    def cleaned(text: str) -> str:
        if not text:
            return for_blank
        return "" if is_code(text) or cells.is_missing(text) or says_cannot_tell(text) else text

    def known_cells(header: str) -> pd.Series:
        cells.check_cells(table.column(header), problems)
        return cells.rename_values(table.column(header), cleaned)

    warnings: list[str] = []
    merged = None
    if options.findings:
        findings = _from_columns([known_cells(header) for header in options.findings], problems)
        if not (problems or options.blank):
            _report_blanks_that_may_mean_no(findings, table, problems)
    else:
        findings = _from_lists(known_cells(options.label), problems, warnings)
        if (findings.sum(axis=1) <= 1).all():
            merged = _merge_rows_of_one_finding(findings, table, options, problems)
            findings = findings if merged is None else merged
            warnings.append(ONE_IN_EACH_CELL if merged is None else ROWS_AS_LISTS)
    is_missing = findings.isna().all(axis=1)
    if is_missing.any():
        rows = "; ".join(f"row {row}" for row in findings.index[is_missing][:3])
        advice = "" if options.blank or options.label_columns else " If a blank means no, add --blank no."
        warnings.append(
            f"Rows without a label, since all their findings are unknown: {is_missing.sum():,} ({rows}).{advice}"
        )
    rarest_first = findings[(findings == 1).sum().sort_values(kind="stable").index] == 1
    rarest = rarest_first.idxmax(axis=1).where(rarest_first.any(axis=1), "") if findings.shape[1] else ""
    strata = pd.Series(rarest, findings.index).where(~is_missing).astype("category")
    return ParsedLabels(strata, is_missing, is_missing, warnings, findings.astype("Int8"), merged is not None)


def _from_columns(columns: list[pd.Series], problems: Problems) -> pd.DataFrame:
    """Return the findings of a 0/1 column for each."""
    if unclear := [str(column.name) for column in _with_unclear_minus_one(columns)]:
        problems.add(
            f"-1 may mean no or uncertain in {short_list(unclear, 3)}, since the findings also have blanks or zeros. "
            "If it means uncertain, add --missing -1. If it means no, write 0."
        )
        problems.raise_if_any()
    remedy = "Correct them, leave unknown ones blank, or name a code for unknown with --missing."
    return pd.DataFrame({column.name: cells.parse_binary(column, remedy, problems) for column in columns})


def _with_unclear_minus_one(columns: list[pd.Series]) -> list[pd.Series]:
    """Return the `columns` that have -1, unless all have only -1 and 1, in which case -1 means no."""
    is_minus_one = cells.missing_code_matcher(["-1"])
    with_minus_one = [column for column in columns if any(map(is_minus_one, column.unique()))]
    is_clear = all(map(cells.has_only_signed_ones, with_minus_one)) and not cells.columns_with_ambiguous_minus_one(
        columns
    )
    return [] if is_clear else with_minus_one


def _from_lists(column: pd.Series, problems: Problems, warnings: list[str]) -> pd.DataFrame:
    """Return the findings of a column of lists. A cell says no to every finding that it does not name."""
    items = _items_by_text(column.cat.remove_unused_categories(), warnings)
    _report_unclear_items(column, items, problems)
    mixed = [text for text, names in items.items() if len({spelling_key(name) in NO_FINDING for name in names}) > 1]
    cells.report_rows(column, column.isin(mixed), f"{column.name} has both a finding and none", "", problems)
    first_rows = column.drop_duplicates()
    listed = pd.Series([items.get(text, []) for text in first_rows], first_rows.index, name=column.name).explode()
    listed = listed[[isinstance(name, str) and spelling_key(name) not in NO_FINDING for name in listed]]
    names = natural_sorted(set(listed))
    if not 0 < len(names) <= MOST_CATEGORIES:
        problems.add(f"{column.name} names {len(names):,} findings, and there must be 1 to {MOST_CATEGORIES:,}.")
        problems.raise_if_any()
    cells.check_spellings(listed, problems)
    by_text = np.full((len(column.cat.categories), len(names)), np.nan, np.float32)
    for position, text in enumerate(column.cat.categories):
        if text in items:
            by_text[position] = pd.Index(names).isin(items[text])
    return pd.DataFrame(by_text[column.cat.codes], column.index, names)


def _report_unclear_items(column: pd.Series, items: Mapping[str, list[str]], problems: Problems) -> None:
    """Report the cells with an item that is itself a list of other findings, or that stands for an unknown."""
    names = {name for listed in items.values() for name in listed}

    def report(wrong: set[str], fault: str, remedy: str) -> None:
        texts = [text for text, listed in items.items() if wrong.intersection(listed)]
        cells.report_rows(column, column.isin(texts), f"{column.name} {fault}", remedy, problems)

    parts = {name: listed_cells.LIST_MARKS.split(name) for name in names}
    lists = {name for name, found in parts.items() if len(found) > 1 and names.issuperset(found)}
    report(lists, "separates findings in two ways", "Use one separator, such as |.")
    unknowns = {name for name in names if is_placeholder(name) and spelling_key(name) not in NO_FINDING}
    report(unknowns, "lists an unknown as a finding", "Leave the cell blank, or name its whole text with --missing.")


def _items_by_text(column: pd.Series, warnings: list[str]) -> dict[str, list[str]]:
    """Return the names in each cell of `column` that is not blank. Add to `warnings` if the separator is a guess."""
    texts = [text for text in column.cat.categories if text]
    quoted: dict[str, list[str]] = {}
    for text in texts:
        if (names := label_studio.listed_choices(text) or listed_cells.parse_quoted_list(text)) is not None:
            quoted[text] = names
    typed = {text: text[1:-1] if re.fullmatch(r"\[.*\]", text) else text for text in texts if text not in quoted}
    separator = next((re.escape(mark) for mark in SEPARATORS if any(mark in text for text in typed.values())), None)
    if quoted:  # a tool wrote them, and writes a single name plainly
        separator = None
    elif separator is None and all(re.fullmatch(r"[0-9 ]+", text) for text in typed.values()):
        separator = " "
    elif separator is None and (several := listed_cells.cells_with_several_names(column)):
        is_joined = all(map(listed_cells.JOINING_MARKS.search, several))
        separator = (listed_cells.JOINING_MARKS if is_joined else listed_cells.SPACES).pattern
        warnings.append(f"A cell such as {several[0]!r} is read as several findings. Separate them with | to be sure.")

    def split(text: str) -> list[str]:
        parts = [text] if separator is None or spelling_key(text) in NO_FINDING else re.split(separator, text)
        return [" ".join(part.split()) for part in parts if part.strip()]

    return quoted | {text: split(inside) for text, inside in typed.items()}


def _merge_rows_of_one_finding(
    findings: pd.DataFrame, table: TextTable, options: TableOptions, problems: Problems
) -> pd.DataFrame | None:
    """Give each row all findings of its image and annotator. Return None if no such pair has several rows.

    Rows that contradict each other, or differ in a privileged column, may be different people's, and are reported.
    """
    keys = annotator_columns(table, options).assign(image=table.column(options.image))
    if not keys.duplicated().any():
        return None
    reading = keys.groupby(list(keys), observed=True, dropna=False).ngroup()
    privileged = {header: table.column(header) for glob in options.privileged for header in table.find_headers(glob)}
    remedy = "If several people labelled it, name their column annotator."
    for what, column in {"whether it has a finding": findings.max(axis=1), **privileged}.items():
        differs = column.groupby(reading).transform("nunique") > 1
        cells.report_rows(keys["image"], differs, f"The rows of one image differ in {what}", remedy, problems)
    return findings.groupby(reading).transform("max")


def _report_blanks_that_may_mean_no(findings: pd.DataFrame, table: TextTable, problems: Problems) -> None:
    """Report the findings that are blank more often than they are absent, as when only a yes is written down."""
    is_blank = pd.DataFrame({name: table.column(name) == "" for name in findings})
    zeros = (findings == 0).sum()
    blanks = is_blank[findings.notna().any(axis=1)].sum().where(zeros > 0, is_blank.sum())  # other rows are unlabelled
    if unclear := list(findings.columns[blanks > zeros]):
        problems.add(
            f"These findings have more blanks than zeros: {short_list(unclear)}. "
            "Say what a blank means, with --blank no or --blank unknown."
        )


def warnings_on_rare_findings(rows: Mapping[str, pd.Series], splits: pd.Series) -> Iterator[str]:
    """Yield a warning for each of the `splits` in which some findings never vary. `rows` has their values."""
    consequences = {"train": "learnt", "val": "scored on it", "test": "scored on it"}
    for split, consequence in consequences.items():
        is_in_split = splits == split
        constant = [name for name, values in rows.items() if values[is_in_split].nunique() < 2]
        if constant and is_in_split.any():
            fault = f"These findings are always present or always absent in {split}, so they cannot be {consequence}"
            yield f"{fault}: {short_list(constant)}."
