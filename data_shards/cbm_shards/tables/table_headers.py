"""Finds a table's header row below any title rows, and finds its columns whatever their case and spacing."""

import fnmatch
import re
from collections.abc import Sequence

from cbm_shards.format.source import ANNOTATOR_COLUMN_NAME

HEADER_WITHIN_ROWS = 50
# The usual headers of the columns that say something about a row, and are not concepts.
ROLE_HEADERS = {
    "image": re.compile(r"(image|img|photo|file|picture)[\W_]?(name|path|file|url|id)?|path", re.IGNORECASE),
    "annotator": ANNOTATOR_COLUMN_NAME,
    "certainty": re.compile(r"certainty|confidence", re.IGNORECASE),
}
TYPO_SIMILARITY = 0.8  # from this score of difflib on, one name is probably a misspelling of another


def fold_header(name: str) -> str:
    """Return `name` in lower case with underscores for spaces, so that `Has Tail` equals `has_tail`."""
    return "_".join(name.casefold().split())


def snake_case(name: str) -> str:
    """Return `name` in snake case: `PatientID`, `Patient ID` and `patient-id` all give `patient_id`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()))


def header_score(row: Sequence[str], wanted: Sequence[str]) -> tuple[int, int]:
    """Score how much `row` looks like the header: by how many `wanted` names it has, and then by its filled cells.

    All rows that have every wanted name score the same. If no names are wanted, so do all rows that are not empty.
    """
    filled = [cell for cell in row if cell.strip()]
    if not wanted:
        return 0, 1 if filled else 0
    names_found = len(set(map(fold_header, wanted)) & set(map(fold_header, filled)))
    if names_found == len(wanted):
        return names_found, 1
    has_index_column = len(filled) > 1 and not row[0].strip()  # pandas leaves the header of an index blank
    return names_found, len(filled) + 1 if has_index_column else len(filled)


def header_position(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """Return the position of the header in `rows`: the first of the top 50 with the best `header_score`."""
    top = rows[:HEADER_WITHIN_ROWS]
    return max(range(len(top)), key=lambda position: header_score(top[position], wanted))


def match_headers(headers: Sequence[str], pattern: str) -> list[str]:
    """Return the one of `headers` that equals `pattern`, or else all that match it as a glob."""
    if pattern in headers:
        return [pattern]
    return [header for header in headers if header and fnmatch.fnmatchcase(header, pattern)]


def match_headers_loosely(headers: Sequence[str], pattern: str) -> list[str]:
    """Return the `headers` that match the name or glob `pattern` if case and spacing are ignored."""
    near = set(match_headers([fold_header(header) for header in headers], fold_header(pattern)))
    return [header for header in headers if fold_header(header) in near]


def respell_headers(headers: Sequence[str], patterns: Sequence[str]) -> tuple[list[str], list[str]]:
    """Respell the `headers` that match one of the names or globs in `patterns` only if case and spacing are ignored.

    Such a header gets the spelling of the name, or lower case for a glob. It keeps its spelling if the pattern matches
    other headers exactly, and is then a near miss.

    Returns:
        All headers after the change, and the near misses.
    """
    respelt = list(headers)
    near_misses = []
    for pattern in patterns:
        exact = match_headers(respelt, pattern)
        near = match_headers_loosely(respelt, pattern)
        for position, header in enumerate(respelt):
            if header not in near or header in exact or header in patterns:
                continue
            if exact:
                near_misses.append(header)
            elif fold_header(header) == fold_header(pattern):
                respelt[position] = pattern
            elif fnmatch.fnmatchcase(fold_header(header), pattern):
                respelt[position] = fold_header(header)
    matched = {header for pattern in patterns for header in match_headers(respelt, pattern)}
    return respelt, [header for header in near_misses if header not in matched]
