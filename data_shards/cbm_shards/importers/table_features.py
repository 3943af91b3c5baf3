"""Reads the embeddings of `--features`, which stand in for a table's images."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, short_list, suggest
from cbm_core.schema import Embedding
from cbm_shards.format.source import NamedVectors
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.table_roles import GROUP_HEADER, SPLIT_FLAG_HEADER, SPLIT_HEADER
from cbm_shards.problems import EXAMPLES, Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.table_headers import fold_header, match_headers, match_headers_loosely, snake_case
from cbm_shards.tables.vector_columns import Vectors, as_vectors, check_finite, read_vectors

ROW_NUMBER = "row"  # the id of a table without --image
ROWS_TO_COMPARE = 2000  # with the label
ID_HEADER = re.compile(r"(.*_)?(id|idx)|((row|image|sample)_)?index|unnamed_[0-9]+")


def feature_headers(options: TableOptions, headers: Sequence[str]) -> list[str]:
    """Return the `headers` that --features selects in `options`.

    A glob leaves out the columns that have another role, and those that are named like an id, a split or a group.
    """

    def matching(patterns: Sequence[str]) -> list[str]:
        found = (match_headers(headers, glob) or match_headers_loosely(headers, glob) for glob in patterns)
        return list(dict.fromkeys(header for matches in found for header in matches))

    def is_about_the_row(header: str) -> bool:
        rules = ID_HEADER, SPLIT_HEADER, SPLIT_FLAG_HEADER, GROUP_HEADER
        return any(rule.fullmatch(snake_case(header)) for rule in rules)

    taken = set(matching(options.named_columns))
    named = set(map(fold_header, options.features))
    return [
        header
        for header in matching(options.features)
        if fold_header(header) in named or not (header in taken or is_about_the_row(header))
    ]


def read_features(
    table: TextTable, options: TableOptions, problems: Problems
) -> tuple[TextTable, TableOptions, NamedVectors]:
    """Read each row's vector and its id.

    Args:
        table: The table, with the columns of `feature_headers` kept raw.
        options: Has `features`, or else `feature_array`.
        problems: Collects the mistakes, which are raised together.

    Returns:
        The table and options, which have a column of ids even if the user named none, and the vector of each id.
    """
    headers = table.raw.columns.column_names
    if options.feature_array is not None:
        vectors = as_vectors(options.feature_array, "The array of features")
        if (positions := table.positions_among(len(vectors))) is None:
            raise UserError(f"The array of features has {len(vectors):,} rows, and the table {len(table.cells):,}.")
        vectors = vectors if len(positions) == len(vectors) else vectors[positions]
        check_finite(vectors, table.cells.index, (), problems)
    else:
        _check_headers(table, options, problems)
        vectors = read_vectors(table, headers, options.decimal, problems)
        table = table.with_remarks(f"Features in each row: {vectors.shape[1]:,}, from {short_list(headers, 6)}.")
        table = table.with_warnings(*_warnings_on_columns(table, options, vectors))
    embedding = Embedding(width=vectors.shape[1], columns=tuple(headers), id_column=options.image or None)
    if not options.image:
        options = replace(options, image=table.unused_header(ROW_NUMBER))
        table = table.with_new_columns({options.image: table.cells.index.to_series().astype(str).astype("category")})
    if fault := table.header_fault(options.image):
        problems.add(f"--image: {fault}")
    problems.raise_if_any()

    ids = table.column(options.image)
    cells.report_rows(ids, ids == "", f"{options.image} is blank", "Every row needs an id.", problems)
    problems.raise_if_any()
    number, names = pd.factorize(ids.astype(object))
    first = np.unique(number, return_index=True)[1]
    if len(first) < len(ids):
        differing = np.flatnonzero((vectors != vectors[first[number]]).any(1))
        cases = [
            f"{ids.iloc[n]!r} in rows {ids.index[first[number[n]]]} and {ids.index[n]}" for n in differing[:EXAMPLES]
        ]
        remedy = "Give each vector an id of its own. For a patient's id, use --group."
        problems.add_cases("One id has different features", cases, len(differing), remedy)
        vectors = vectors[first]
    problems.raise_if_any()
    return table, options, NamedVectors(pd.Index(names), vectors, embedding)


def _warnings_on_columns(table: TextTable, options: TableOptions, vectors: Vectors) -> Iterator[str]:
    """Yield warnings on the columns that a glob has left out for their names, and on features that equal the label."""
    with_role = {header for glob in options.named_columns for header in table.find_headers(glob)}
    matching = {header: None for glob in options.features for header in match_headers(table.headers, glob)}
    if left_out := [header for header in matching if header and header not in with_role]:
        yield f"Columns left out of the features, as they are named like an id, split or group: {short_list(left_out)}."
    headers = table.raw.columns.column_names
    if len(headers) == vectors.shape[1] and not table.header_fault(options.label):
        label = pd.factorize(table.column(options.label))[0]
        rows = np.arange(len(label))[:: 1 + len(label) // ROWS_TO_COMPARE]
        label = pd.factorize(label[rows])[0]
        if 0 < label.max() < len(rows) / 5:  # with nearly as many labels as rows, any column would pair up with them
            pairs = zip(headers, vectors[rows].T, strict=True)
            if copies := [header for header, values in pairs if (pd.factorize(values)[0] == label).all()]:
                yield f"These features are a copy of the label, so scores will mean nothing: {short_list(copies)}."


def _check_headers(table: TextTable, options: TableOptions, problems: Problems) -> None:
    """Raise unless each name or glob of --features has found a column, and none of those has another role."""
    headers = table.raw.columns.column_names
    for pattern in options.features:
        if not (match_headers(headers, pattern) or match_headers_loosely(headers, pattern)):
            hint = suggest(pattern, filter(None, [*table.headers, *headers]))
            problems.add(f"--features: there is no column {pattern!r} that has no other role. {hint}")
    if repeated := [header for header, count in pd.Series(headers).value_counts().items() if count > 1]:
        problems.add(f"--features: several columns are named {short_list(repeated)}. Rename all but one.")
    roles = set(map(fold_header, options.named_columns))
    if taken := [header for header in headers if fold_header(header) in roles]:
        problems.add(f"--features names a column that has another role: {short_list(taken)}.")
    problems.raise_if_any()
