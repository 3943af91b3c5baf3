"""Guesses what kind of values a column of text holds, parses them, and reports the cells that are wrong.

A `column` here is a categorical Series of trimmed text, as `TextTable.column` returns it. Its name is the header, and
its index is the row number that a spreadsheet shows. Most work is done once for each distinct text, not for each row.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
import pandas as pd

from cbm_core.answers.spellings import NUMBER, parse_number, parse_yes_or_no, spelling_key, visible_text
from cbm_core.schema import ConceptKind, PrivilegedKind
from cbm_shards.format.source import is_identifier
from cbm_shards.problems import EXAMPLES, Problems

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
MAYBE_MISSING = frozenset({"-", "--", "–", "—", ".", "none", "unknown", "missing"})  # each may also be a category
DASHES = frozenset({"-", "−", "–"})  # these mean no, in a column that has a plus sign
SHEET_ERRORS = ("#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!")
NESTED = "[…]"  # replaces a cell that held a list or an object

USUAL_MISSING_CODE = re.compile(r"-1|-9+|99+")
LOOKS_NUMERIC = re.compile(r"[-+−($€£\s]*[0-9.,][0-9.,'’\s]*([eE][+-]?[0-9]+)?[-)%$€£\s]*")  # such as ($1,200)
NUMBER_WITH_UNIT = re.compile(r"[+-]?[0-9][0-9.,]*\s*[^\W\d]{1,7}")

MOST_REPORTED_PAIRS = 20
FEWEST_MEASUREMENTS = 6  # fewer different whole numbers may be grades
LONGEST_CELL = 32_767  # characters, as in a spreadsheet


def is_missing(text: str) -> bool:
    """Return True if `text` is empty or is a usual word for a missing value, such as NA."""
    return text.lower() in MISSING


def missing_code_matcher(codes: Iterable[str]) -> Callable[[str], bool]:
    """Return a test of whether a cell is one of the `codes`. It ignores case, and -1 also matches -1.0."""

    def comparable(text: str) -> object:
        value = parse_number(re.sub(r",(?![0-9]{3}$)", ".", text))  # 1,000 may be a thousand
        return text.lower() if value is None else value

    known = {comparable(code.strip()) for code in codes}
    return lambda text: comparable(text) in known


def is_usual_missing_code(value: float | None) -> bool:
    """Return True if `value` is a number that often stands for a missing value, such as -1 or 999."""
    return value is not None and bool(USUAL_MISSING_CODE.fullmatch(f"{value:.15g}"))


def possible_missing_codes(column: pd.Series) -> list[str]:
    """Return the texts such as -1 or 999 that lie far from the other numbers of `column`."""
    numbers = {text: value for text in column.unique() if (value := parse_number(text)) is not None}
    values = sorted(set(numbers.values()))
    if len(values) < 3:
        return []
    is_outlier = {values[0]: values[0] < min(0, 5 * values[1]), values[-1]: values[-1] > max(0, 5 * values[-2])}
    return [text for text, value in numbers.items() if is_outlier.get(value) and is_usual_missing_code(value)]


def guess_concept_kind(column: pd.Series) -> ConceptKind:
    """Guess whether a concept's `column` is binary, real or categorical.

    A column that is nearly of one kind gets that kind, so that parsing it reports the few cells that do not fit.
    """
    counts = _count_known_values(column)
    if counts.empty or _share(counts, lambda text: _is_yes_or_no(text) or parse_number(text) == -1) >= 0.98:
        return "binary"
    if _has_yes_and_no(column, counts):
        return "binary"
    if _share(counts, LOOKS_NUMERIC.fullmatch) < 1 and _share(counts, _is_yes_or_no) >= 0.8:
        return "binary"
    return "real" if _is_mostly_numeric(counts) or _holds_measurements(counts) else "categorical"


def guess_privileged_kind(column: pd.Series, header_spellings: Iterable[str] = ()) -> PrivilegedKind:
    """Guess whether a `column` of privileged information is numeric or categorical.

    It is categorical if its name, or any of `header_spellings`, is that of an id, such as `worker` or `DoctorID`.
    """
    if any(map(is_identifier, (str(column.name), *header_spellings))):
        return "categorical"
    return "numeric" if _is_mostly_numeric(_count_known_values(column)) else "categorical"


def check_cells(column: pd.Series, problems: Problems) -> None:
    """Add to `problems` the cells of `column` that are too long, or hold a formula's error, a list or an object."""
    too_long = [text for text in column.cat.categories if len(text) > LONGEST_CELL]
    report_rows(column, column.isin(too_long), f"{column.name} has over {LONGEST_CELL:,} characters", "", problems)
    report_rows(column, column.isin(SHEET_ERRORS), f"{column.name} has a formula's error", "Fix the formula.", problems)
    remedy = "A cell must hold one text or number, such as an image's path."
    report_rows(column, column == NESTED, f"{column.name} has a list or an object", remedy, problems)


def parse_column(column: pd.Series, kind: ConceptKind | PrivilegedKind, problems: Problems) -> pd.Series:
    """Parse the column of a concept or of privileged information.

    Args:
        column: The text. In a categorical column, only an empty cell is missing.
        kind: How to read it.
        problems: Collects the cells that cannot be read.

    Returns:
        Categories, 0 and 1, or floats, with NaN for a missing value.
    """
    if kind == "categorical":
        known = column.cat.remove_categories([text for text in column.cat.categories if not text])
        return with_one_spelling(known, problems)
    has_words = any(
        not _is_yes_or_no(text) and parse_number(text) is None and not is_missing(text) for text in column.unique()
    )
    other_kind = "real" if kind == "binary" and not has_words else "categorical"
    example = f"--kind '{column.name}={other_kind}'"
    remedy = f"Correct them, leave unknown ones blank, or state the column's kind, as in {example}."
    if kind == "binary":
        return parse_binary(column, remedy, problems).astype("Int8")
    return parse_numbers(column, remedy, problems)


def parse_numbers(
    column: pd.Series, remedy: str, problems: Problems, expected: str = "a plain number, such as 1234.5"
) -> pd.Series:
    """Parse a column of numbers.

    Args:
        column: The text, with decimal points.
        remedy: A sentence that tells the user how to fix a wrong cell.
        problems: Collects the cells that are not numbers.
        expected: What a cell should be, for the message.

    Returns:
        Floats, with NaN for a missing or wrong cell.
    """
    return _parse_floats(column, parse_number, expected, remedy, problems)


def parse_binary(column: pd.Series, remedy: str, problems: Problems) -> pd.Series:
    """Parse a column of yes and no.

    Args:
        column: The text. It may also consist of -1 and 1, or of dashes and plus signs.
        remedy: A sentence that tells the user how to fix a wrong cell.
        problems: Collects the cells that are neither yes nor no.

    Returns:
        1.0 and 0.0, with NaN for a missing or wrong cell.
    """
    minus_one_is_no = has_only_signed_ones(column)
    dash_is_no = "+" in column.cat.categories

    def parse(text: str) -> float | None:
        is_no = (minus_one_is_no and parse_number(text) == -1) or (dash_is_no and text in DASHES)
        return 0.0 if is_no else parse_yes_or_no(text)

    return _parse_floats(column, parse, "0/1, yes/no or true/false", remedy, problems)


def has_only_signed_ones(column: pd.Series) -> bool:
    """Return True if `column` has -1, and no other value except 1. Then -1 can mean no, as in CelebA."""
    numbers = {parse_number(text) for text in column.cat.categories if not is_missing(text)}
    return -1 in numbers and numbers <= {-1, 1}


def columns_with_ambiguous_minus_one(columns: Iterable[pd.Series]) -> list[pd.Series]:
    """Return those of a table's binary `columns` in which -1 may mean no (CelebA) or uncertain (CheXpert).

    -1 clearly means no only if none of the columns has a missing value or another way to say no.
    """
    columns = list(columns)
    if any(is_missing(text) or parse_yes_or_no(text) == 0 for column in columns for text in column.unique()):
        return list(filter(has_only_signed_ones, columns))
    return []


def with_one_spelling(column: pd.Series, problems: Problems, key: Callable[[str], str] | None = None) -> pd.Series:
    """Merge the values that look identical on a screen, and report those that are only similar.

    Args:
        column: Names of classes, categories or people.
        problems: Collects the similar values, such as `Cat` and `cat`.
        key: Gives equal results for similar values. By default `spelling_key`.

    Returns:
        The column, in which values that differ only in Unicode form or invisible characters have one spelling.
    """
    spellings = defaultdict(list)
    for text in column.cat.categories:
        spellings[visible_text(text, "NFC")].append(text)
    if len(spellings) < len(column.cat.categories):
        kept = {text: plain if plain in texts else min(texts) for plain, texts in spellings.items() for text in texts}
        column = rename_values(column, kept.__getitem__).where(column.notna())
    check_spellings(column, problems, key)
    return column


def check_spellings(column: pd.Series, problems: Problems, key: Callable[[str], str] | None = None) -> None:
    """Report the values that would become two categories, although they probably mean the same.

    Args:
        column: Names of classes, categories or people.
        problems: Collects a message for each pair.
        key: Gives equal results for values that probably mean the same. By default `spelling_key`.
    """
    for _, phrase in similar_pairs(column, key or spelling_key):
        problems.add(f"{column.name} has both {phrase}. Spell them alike, or make them clearly different.")


def similar_pairs(column: pd.Series, key: Callable[[str], str]) -> list[tuple[tuple[str, str], str]]:
    """Return the first few pairs of values in `column` with an equal `key`, each with a phrase that gives its rows."""

    def all_pairs() -> Iterator[tuple[str, str]]:
        first_by_key: dict[str, str] = {}
        for text in column.dropna().unique():
            if (first := first_by_key.setdefault(key(text), text)) != text:
                yield first, text

    return [
        (pair, " and ".join(f"{text!a} (row {(column == text).idxmax()})" for text in pair))
        for pair in islice(all_pairs(), MOST_REPORTED_PAIRS)
    ]


def report_rows(column: pd.Series, is_wrong: pd.Series, fault: str, remedy: str, problems: Problems) -> None:
    """Add one problem that quotes the first few wrong cells with their row numbers. Do nothing if none is wrong.

    Args:
        column: The text to quote.
        is_wrong: Marks the wrong rows.
        fault: What is wrong, such as "age is not a number".
        remedy: A sentence that tells the user what to do. It may be empty.
        problems: Collects the message.
    """
    wrong = column[is_wrong]
    cases = [f"row {row} ({text[:120]!r})" if text else f"row {row}" for row, text in wrong[:EXAMPLES].items()]
    problems.add_cases(fault, cases, len(wrong), remedy)


def rename_values(column: pd.Series, rename: Callable[[str], str]) -> pd.Series:
    """Return `column` with `rename` applied to its values, once for each distinct one. Values may merge."""
    codes, names = pd.factorize(pd.Index([rename(text) for text in column.cat.categories]))
    return pd.Series(pd.Categorical.from_codes(codes[column.cat.codes], names), column.index, name=column.name)


def _parse_floats(
    column: pd.Series, parse: Callable[[str], float | None], expected: str, remedy: str, problems: Problems
) -> pd.Series:
    """Apply `parse` to the cells that are not missing, and report those for which it returns None."""
    values = {text: math.nan if is_missing(text) else parse(text) for text in column.cat.categories}
    unreadable = [text for text, value in values.items() if value is None]
    report_rows(column, column.isin(unreadable), f"{column.name} is not {expected}", remedy, problems)
    return pd.Series(np.array(list(values.values()), np.float64)[column.cat.codes], index=column.index)


def _is_yes_or_no(text: str) -> bool:
    return parse_yes_or_no(text) is not None


def _holds_measurements(counts: pd.Series) -> bool:
    """Return True if most cells are numbers, perhaps with a unit, that are too fine or too many to be grades."""
    numbers = [text for text in counts.index if NUMBER.fullmatch(text) or NUMBER_WITH_UNIT.fullmatch(text)]
    are_many = sum(1 for text in numbers if NUMBER.fullmatch(text)) >= FEWEST_MEASUREMENTS
    have_fractions = any(re.search(r"\.[0-9]*[1-9]", text) for text in numbers)
    return (are_many or have_fractions) and bool(2 * counts[numbers].sum() > counts.sum())


def _has_yes_and_no(column: pd.Series, counts: pd.Series) -> bool:
    """Return True if the column has both a yes and a no, and is not a scale of grades such as `+`, `++` or 0, 1, 2.

    Any other words in such a column, such as `yes?`, are doubtful answers and not categories.
    """
    texts = {text.lower() for text in column.unique()}
    if "+" in texts:
        return bool(texts & DASHES) and "++" not in texts
    if texts >= {"yes", "no"} or texts >= {"true", "false"}:
        return True
    others = [text for text in counts.index if not _is_yes_or_no(text)]
    if any(LOOKS_NUMERIC.fullmatch(text) or re.search("[2-9]", text) for text in others):
        return False
    return {0, 1} <= set(map(parse_yes_or_no, texts)) and _share(counts, _is_yes_or_no) > 0.5


def _count_known_values(column: pd.Series) -> pd.Series:
    """Return how often each text occurs, without the texts that may mean a missing value."""
    counts = column.value_counts()
    return counts[_mask(counts.index, lambda text: text.lower() not in MISSING | MAYBE_MISSING) & (counts > 0)]


def _is_mostly_numeric(counts: pd.Series) -> bool:
    has_units = len(counts) > 10 and _share(counts, NUMBER_WITH_UNIT.fullmatch) >= 0.8
    return counts.empty or has_units or _share(counts, LOOKS_NUMERIC.fullmatch) >= 0.8


def _share(counts: pd.Series, test: Callable[[str], object]) -> float:
    """Return the share of the counted cells whose text passes `test`."""
    return float(counts[_mask(counts.index, test)].sum() / counts.sum())


def _mask(texts: Iterable[str], test: Callable[[str], object]) -> np.ndarray:
    """Return a boolean array that marks the texts that pass `test`."""
    return np.array([bool(test(text)) for text in texts], bool)
