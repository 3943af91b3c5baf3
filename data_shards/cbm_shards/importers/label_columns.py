"""Turns a label that has several columns into one column: a column for each class, or a column for each rater."""

from dataclasses import replace

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_roles import SPLIT_FLAG_HEADER
from cbm_shards.problems import Problems
from cbm_shards.tables import cells, label_studio
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import ROLE_HEADERS, snake_case

ANNOTATOR = "annotator"
WHICH_IT_IS = (
    "Say what they are: --label-columns raters for a column for each rater, --label-columns classes for a 0/1 column "
    "for each class, or --multi-label for a 0/1 column for each finding."
)


def join_label_columns(table: TextTable, options: TableOptions, problems: Problems) -> tuple[TextTable, TableOptions]:
    """Find the columns that --label names, and leave one column of labels or the columns of findings.

    Args:
        table: The table.
        options: Its options. `label` and `more_labels` are names or globs.
        problems: Collects the rows in which several classes are marked.

    Returns:
        The new table, and options whose `label` is a header. With a column for each finding, `findings` names those.

    Raises:
        UserError: If several columns are named, and it is unclear what they are.
    """
    patterns = [options.label, *options.more_labels]
    if len(patterns) == 1 and options.label in table.headers:
        if options.label_columns:
            raise UserError(f"--label-columns is for several columns, and --label names only {options.label}.")
        return table, options
    taken = {options.image, options.split, options.group}
    taken.update(header for glob in options.side_columns for header in table.find_headers(glob) if glob != "*")
    free = [header for header in table.headers if header and header not in taken]
    binary = [header for header in free if cells.guess_concept_kind(table.column(header)) == "binary"]
    flags = [header for header in binary if SPLIT_FLAG_HEADER.fullmatch(snake_case(header))]
    binary = [header for header in binary if header not in flags or header in patterns]
    candidates = free if options.label_columns == "raters" or patterns != ["*"] else binary
    if options.multi_label and (others := [header for header in free if header not in candidates]):
        table = table.with_warnings(f"--label '*' takes only 0/1 columns, and leaves out {short_list(others, 8)}.")
    headers = []
    for pattern in patterns:
        found = [header for header in table.find_headers(pattern) if header in candidates or header == pattern]
        headers += found
        if not found:
            problems.add(f"--label: {table.header_fault(pattern)}")
    if not headers and len(binary) > 1 and (_parse_one_hot(table, binary, Problems("")).sum(axis=1) == 1).all():
        problems.add(
            f"Its classes seem to have a column each: {short_list(binary, 4)}. Name them all with --label '*'."
        )
    headers = list(dict.fromkeys(headers))
    if problems and (fault := table.header_fault(options.image)):
        problems.add(f"--image: {fault}")
    table.require(headers, problems)

    options = replace(options, more_labels=())
    if options.label_columns == "raters":
        return _a_row_for_each_rater(table, headers, options)
    if options.multi_label and (len(headers) > 1 or headers[0] in binary):
        return _as_findings(table, headers, options)
    if len(headers) == 1:
        return table, replace(options, label=headers[0])
    if options.label_columns is None and patterns != ["*"] and len(patterns) == 1:
        headers = [header for header in headers if header in binary] if len({*headers} & {*binary}) > 1 else headers
    if options.regression or (options.label_columns is None and not set(headers) <= set(binary)):
        raise UserError(f"--label names {len(headers):,} columns: {short_list(headers, 4)}. {WHICH_IT_IS}")
    return _merge_one_hot(table, headers, options, problems)


def _as_findings(table: TextTable, headers: list[str], options: TableOptions) -> tuple[TextTable, TableOptions]:
    """Return the table with a column of labels that is blank, since the findings have the `headers` for themselves."""
    name = table.unused_header("findings")
    blank = pd.Series("", table.cells.index, "category")
    return table.with_new_columns({name: blank}), replace(options, label=name, findings=headers)


def _merge_one_hot(
    table: TextTable, headers: list[str], options: TableOptions, problems: Problems
) -> tuple[TextTable, TableOptions]:
    """Replace a 0/1 column for each class with one column of the classes' names."""
    one_hot = _parse_one_hot(table, headers, problems)
    several = one_hot[one_hot.sum(axis=1) > 1]
    cases = [f"row {row} ({short_list(one_hot.columns[is_marked], 4)})" for row, is_marked in several.head().iterrows()]
    remedy = "For several findings for an image, add --multi-label. For raters, add --label-columns raters."
    problems.add_cases("Several classes are marked", cases, len(several), remedy)
    problems.raise_if_any()
    name = table.unused_header("label")
    labels = one_hot.idxmax(axis=1).where(one_hot.any(axis=1), "").astype("category")
    table = table.without_columns(headers).with_new_columns({name: labels})
    table = table.with_remarks(f"Each of these columns is a class: {short_list(one_hot.columns[one_hot.any()])}.")
    return table, replace(options, label=name, labels_as_written=True)


def _parse_one_hot(table: TextTable, headers: list[str], problems: Problems) -> pd.DataFrame:
    """Return the given 0/1 columns as booleans."""
    return pd.DataFrame({header: cells.parse_binary(table.column(header), "", problems) == 1 for header in headers})


def _a_row_for_each_rater(table: TextTable, raters: list[str], options: TableOptions) -> tuple[TextTable, TableOptions]:
    """Give each answer in the `raters`' columns a row, whose number names the rater too, as in "row 5, ada".

    A blank cell, or one with a code of --missing, is no answer. A row without any answer stays, with a blank label.
    """
    if named := [header for header in options.privileged if ROLE_HEADERS[ANNOTATOR].fullmatch(header)]:
        raise UserError(f"With --label-columns raters, the columns name the annotators. Leave out {named[0]}.")
    table = label_studio.simplify_json_cells(table)
    is_code = cells.missing_code_matcher(options.missing or ())
    answers = np.stack(
        [cells.rename_values(table.column(name), lambda text: "" if is_code(text) else text) for name in raters], 1
    )
    is_answer = answers != ""
    nobody = ~is_answer.any(1)  # such a row is given to a further rater, who has no name and no answer
    answers = np.column_stack([answers, np.full(len(answers), "")])
    row, rater = np.nonzero(np.column_stack([is_answer, nobody]))
    names = np.array([*raters, ""], object)[rater]
    index = pd.Index(table.cells.index.astype(str).to_numpy(object)[row] + ", " + names).str.removesuffix(", ")
    table = table.without_columns([*raters, ANNOTATOR])
    label = table.unused_header("label")
    added = {label: pd.Series(answers[row, rater], index, "category"), ANNOTATOR: pd.Series(names, index, "category")}
    table = replace(table, cells=table.cells.iloc[row].set_axis(index)).with_new_columns(added)
    remark = f"Each of these columns is a rater, and a blank cell in it is no answer: {short_list(raters)}."
    privileged = [*options.privileged, ANNOTATOR]
    return table.with_remarks(remark), replace(options, label=label, privileged=privileged, skip_unlabelled=True)
