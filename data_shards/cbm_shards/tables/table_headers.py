"""Finds a table's header below any title rows, and its columns whatever their case and spacing."""

import fnmatch
import re
from collections.abc import Sequence

HEADER_WITHIN_ROWS = 50


def folded(name: str) -> str:
    return "_".join(name.casefold().split())


def snake_case(name: str) -> str:
    """`PatientID`, `Patient ID` and `patient-id` all give `patient_id`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()))


def header_score(row: Sequence[str], wanted: Sequence[str]) -> tuple[int, int]:
    """The header is the first row with the best score. With no names wanted, that is the first that is not empty."""
    filled = [cell for cell in row if cell.strip()]
    if not wanted:
        return 0, bool(filled)
    named = len(set(map(folded, wanted)) & set(map(folded, filled)))
    has_blank_corner = len(filled) > 1 and not row[0].strip()  # as above an index
    return named, 1 if named == len(wanted) else len(filled) + has_blank_corner


def header_position(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    top = rows[:HEADER_WITHIN_ROWS]
    return max(range(len(top)), key=lambda position: header_score(top[position], wanted))


def matching(headers: Sequence[str], pattern: str) -> list[str]:
    """The header that equals `pattern`, or else all that match it as a glob."""
    if pattern in headers:
        return [pattern]
    return [header for header in headers if header and fnmatch.fnmatchcase(header, pattern)]


def nearly_matching(headers: Sequence[str], pattern: str) -> list[str]:
    near = set(matching([folded(header) for header in headers], folded(pattern)))
    return [header for header in headers if folded(header) in near]


def spelt_as(headers: Sequence[str], patterns: Sequence[str]) -> tuple[list[str], list[str]]:
    """The headers, respelt to match a pattern that matches none as they are; and those that narrowly miss one."""
    respelt, near_misses = list(headers), []
    for pattern in patterns:
        exact, near = matching(respelt, pattern), nearly_matching(respelt, pattern)
        for position, header in enumerate(respelt):
            if header not in near or header in exact or header in patterns:
                continue
            if exact:
                near_misses.append(header)
            elif folded(header) == folded(pattern):
                respelt[position] = pattern
            elif fnmatch.fnmatchcase(folded(header), pattern):
                respelt[position] = folded(header)
    return respelt, [header for header in near_misses if not any(header in matching(respelt, p) for p in patterns)]
