"""Works out what kind of values a column of text holds, and parses them."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Literal

import numpy as np
import pandas as pd

from cbm_core.answers.concept_values import CANNOT_TELL
from cbm_core.schema import ConceptKind, PrivilegedKind
from cbm_shards.format.source import is_identifier
from cbm_shards.problems import EXAMPLES, Problems

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
TRUTH = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}
TRUTH |= {"+": 1.0, "✓": 1.0, "✔": 1.0, "✗": 0.0, "✘": 0.0}
DASHES = frozenset({"-", "−", "–"})  # no, in a column that has a plus sign
DOUBTS = {re.sub("[ ']", "", text) for text in CANNOT_TELL} | {"notsure", "donotknow", "uncertain"}
USUAL_CODE = re.compile(r"-1|-9+|99+")  # for a missing number
DECIMAL = re.compile(r"\+?(-?)0*([0-9]+)(?:\.([0-9]*?)0*)?")
# Spaces, hyphens and underscores inside a name, except between two digits or as a number's sign.
WORD_GAP = re.compile(r"(?<=[^\W_])[ _-]+(?=[^\W\d_])|(?<=[^\W\d_])([ _]+|-)(?=\d)")
NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
MEANT_AS_NUMBER = re.compile(r"[-+−($€£\s]*[0-9.,][0-9.,'’\s]*([eE][+-]?[0-9]+)?[-)%$€£\s]*")
WITH_UNIT = re.compile(r"[+-]?[0-9][0-9.,]*\s*[^\W\d]{1,7}")
FILLERS = frozenset({"-", "--", "–", "—", ".", "none", "unknown", "missing"})  # may mean missing, or a category
SHEET_ERRORS = ("#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!")
NESTED = "[…]"  # stands for a JSON list or object
MOST_PAIRS, MANY_NUMBERS = 20, 6
LONGEST_CELL = 32_767  # as in a spreadsheet
LARGEST = 1e30  # leaves float32 room for a square root of the variance


def number(text: str) -> float | None:
    return float(text) if NUMBER.fullmatch(text) and abs(float(text)) < LARGEST else None


def truth(text: str) -> float | None:
    value = TRUTH.get(text.lower(), number(text))
    return value if value in (0, 1) else None


def is_missing(text: str) -> bool:
    return text.lower() in MISSING


def says_cannot_tell(text: str) -> bool:
    """In any spelling, such as `Can’t tell` or `cant_tell`."""
    return re.sub(r"[\s_'’-]", "", text.lower()) in DOUBTS


def code_matcher(codes: Iterable[str]) -> Callable[[str], bool]:
    """A test of whether a cell is one of the `codes`: in any case, and as a number, so that -1 is also -1.0."""

    def key(text: str) -> object:
        value = number(re.sub(r",(?![0-9]{3}$)", ".", text))  # 1,000 may be a thousand
        return text.lower() if value is None else value

    keys = {key(code.strip()) for code in codes}
    return lambda text: key(text) in keys


def is_usual_code(value: float | None) -> bool:
    """Whether it is a number that often stands for a missing value, such as -1 or 999."""
    return value is not None and bool(USUAL_CODE.fullmatch(f"{value:.15g}"))


def possible_codes(column: pd.Series) -> list[str]:
    """The cells with a usual code that stands apart from the column's other numbers."""
    numbers = {text: value for text in column.unique() if (value := number(text)) is not None}
    values = sorted(set(numbers.values()))
    if len(values) < 3:
        return []
    is_apart = {values[0]: values[0] < min(0, 5 * values[1]), values[-1]: values[-1] > max(0, 5 * values[-2])}
    return [text for text, value in numbers.items() if is_apart.get(value) and is_usual_code(value)]


def concept_kind(column: pd.Series) -> ConceptKind:
    """A column that is nearly of one kind is given that kind, so that its odd cells get reported."""
    counts = _known_counts(column)
    if counts.empty or _share(counts, lambda text: truth(text) is not None or number(text) == -1) >= 0.98:
        return "binary"
    if _has_yes_and_no(column, counts):
        return "binary"
    if _share(counts, MEANT_AS_NUMBER.fullmatch) < 1 and _share(counts, lambda text: truth(text) is not None) >= 0.8:
        return "binary"
    return "real" if _is_meant_as_numbers(counts) or _holds_measurements(counts) else "categorical"


def privileged_kind(column: pd.Series, spellings: Iterable[str] = ()) -> PrivilegedKind:
    if any(map(is_identifier, (str(column.name), *spellings))):
        return "categorical"
    return "numeric" if _is_meant_as_numbers(_known_counts(column)) else "categorical"


def check_cells(column: pd.Series, problems: Problems) -> None:
    too_long = [text for text in column.cat.categories if len(text) > LONGEST_CELL]
    report(column, column.isin(too_long), f"{column.name} has over {LONGEST_CELL:,} characters", "", problems)
    report(column, column.isin(SHEET_ERRORS), f"{column.name} has a formula's error", "Mend the formula.", problems)
    remedy = "A cell must hold one text or number, such as an image's path."
    report(column, column == NESTED, f"{column.name} has a list or an object", remedy, problems)


def parse(column: pd.Series, kind: ConceptKind | PrivilegedKind, problems: Problems) -> pd.Series:
    """A concept or privileged column, with NaN where it is missing. Among categories, that is a blank."""
    if kind == "categorical":
        known = column.cat.remove_categories([text for text in column.cat.categories if not text])
        return with_one_spelling(known, problems)
    words = (truth(text) is None and number(text) is None and not is_missing(text) for text in column.unique())
    other = "real" if kind == "binary" and not any(words) else "categorical"
    remedy = (
        f"Correct them, leave unknown ones blank, or state the column's kind, as in --kind '{column.name}={other}'."
    )
    if kind != "binary":
        return parse_numbers(column, remedy, problems)
    return parse_truths(column, remedy, problems).astype("Int8")


def parse_numbers(column: pd.Series, remedy: str, problems: Problems) -> pd.Series:
    return parse_reals(column, number, "a plain number, such as 1234.5", remedy, problems)


def parse_truths(column: pd.Series, remedy: str, problems: Problems) -> pd.Series:
    minus_one_is_no, has_plus = is_signed(column), "+" in column.cat.categories

    def read(text: str) -> float | None:
        is_no = (minus_one_is_no and number(text) == -1) or (has_plus and text in DASHES)
        return 0.0 if is_no else truth(text)

    return parse_reals(column, read, "0/1, yes/no or true/false", remedy, problems)


def is_signed(column: pd.Series) -> bool:
    """Whether -1 is its no, as in CelebA. Beside a 0 it more often means uncertain."""
    numbers = {number(text) for text in column.cat.categories if not is_missing(text)}
    return -1 in numbers and numbers <= {-1, 1}


def unclear_minus_ones(columns: Iterable[pd.Series]) -> list[pd.Series]:
    """Those of a table's yes-or-no `columns` in which -1 may be no, as in CelebA, or uncertain, as in CheXpert.

    It is plainly no only if none of the columns has a blank or another way to say no.
    """
    columns = list(columns)
    if any(is_missing(text) or truth(text) == 0 for column in columns for text in column.unique()):
        return list(filter(is_signed, columns))
    return []


def parse_reals(
    column: pd.Series, read: Callable[[str], float | None], expected: str, remedy: str, problems: Problems
) -> pd.Series:
    by_code = {text: math.nan if is_missing(text) else read(text) for text in column.cat.categories}
    unreadable = [text for text, value in by_code.items() if value is None]
    report(column, column.isin(unreadable), f"{column.name} is not {expected}", remedy, problems)
    return pd.Series(np.array(list(by_code.values()), np.float64)[column.cat.codes], index=column.index)


def with_one_spelling(column: pd.Series, problems: Problems, key: Callable[[str], str] | None = None) -> pd.Series:
    """Merge the values that no reader could tell apart, and report the others that `check_spellings` finds."""
    alike = defaultdict(list)
    for text in column.cat.categories:
        alike[_visible(text, "NFC")].append(text)
    if len(alike) < len(column.cat.categories):
        kept = {text: plain if plain in texts else min(texts) for plain, texts in alike.items() for text in texts}
        column = rename_values(column, kept.__getitem__).where(column.notna())
    check_spellings(column, problems, key)
    return column


def check_spellings(column: pd.Series, problems: Problems, key: Callable[[str], str] | None = None) -> None:
    """Report values that would become two categories, though they have one `key`: by default `spelling_key`."""
    for _, case in pairs_alike(column, key or spelling_key):
        problems.add(f"{column.name} has both {case}. Spell them alike, or make them plainly different.")


def pairs_alike(column: pd.Series, key: Callable[[str], str]) -> list[tuple[tuple[str, str], str]]:
    """The first few pairs of different values with one `key`, each with a phrase that gives their rows."""

    def pairs() -> Iterator[tuple[str, str]]:
        first: dict[str, str] = {}
        for text in column.dropna().unique():
            if (other := first.setdefault(key(text), text)) != text:
                yield other, text

    return [
        (pair, " and ".join(f"{text!a} (row {(column == text).idxmax()})" for text in pair))
        for pair in islice(pairs(), MOST_PAIRS)
    ]


def report(column: pd.Series, is_wrong: pd.Series, fault: str, remedy: str, problems: Problems) -> None:
    wrong = column[is_wrong]
    cases = [f"row {row} ({text[:120]!r})" if text else f"row {row}" for row, text in wrong[:EXAMPLES].items()]
    problems.add_cases(fault, cases, len(wrong), remedy)


def rename_values(column: pd.Series, rename: Callable[[str], str]) -> pd.Series:
    """Apply `rename` once per distinct value. Values may merge."""
    codes, names = pd.factorize(pd.Index([rename(text) for text in column.cat.categories]))
    return pd.Series(pd.Categorical.from_codes(codes[column.cat.codes], names), column.index, name=column.name)


def as_it_looks(text: str) -> str:
    return re.sub(r"(?<=[0-9])\.0+$", "", _visible(text, "NFKC").casefold())


def spelling_key(text: str) -> str:
    """Equal for names that differ only in case, Unicode form, the gaps between words, or how a number is written."""
    looks = as_it_looks(text).replace("’", "'").replace("–", "-").removesuffix(".")
    if decimal := DECIMAL.fullmatch(looks):
        return f"{decimal[1]}{decimal[2]}.{decimal[3] or ''}".removesuffix(".")
    return WORD_GAP.sub("", looks)


def _visible(text: str, form: Literal["NFC", "NFKC"]) -> str:
    """In one Unicode form, with plain spaces, and without the characters that do not show."""
    spaced = " ".join(unicodedata.normalize(form, text).split())
    if spaced.isprintable():
        return spaced
    return " ".join("".join(c for c in spaced if unicodedata.category(c) not in ("Cf", "Cc")).split())


def _holds_measurements(counts: pd.Series) -> bool:
    """Whether most cells are numbers, perhaps with a unit, that are too fine or too many to be grades."""
    numbers = [text for text in counts.index if NUMBER.fullmatch(text) or WITH_UNIT.fullmatch(text)]
    are_many = sum(map(bool, map(NUMBER.fullmatch, numbers))) >= MANY_NUMBERS
    have_fractions = any(re.search(r"\.[0-9]*[1-9]", text) for text in numbers)
    return (are_many or have_fractions) and bool(2 * counts[numbers].sum() > counts.sum())


def _has_yes_and_no(column: pd.Series, counts: pd.Series) -> bool:
    """Then its other words, such as `yes?`, are doubts and no categories. Grades such as `++` or `2` are none."""
    texts = {text.lower() for text in column.unique()}
    if "+" in texts:
        return bool(texts & DASHES) and "++" not in texts
    if texts >= {"yes", "no"} or texts >= {"true", "false"}:
        return True
    others = [text for text in counts.index if truth(text) is None]
    if any(MEANT_AS_NUMBER.fullmatch(text) or re.search("[2-9]", text) for text in others):
        return False
    return {0, 1} <= set(map(truth, texts)) and _share(counts, lambda text: truth(text) is not None) > 0.5


def _known_counts(column: pd.Series) -> pd.Series:
    """The values that say something of the column's kind."""
    counts = column.value_counts()
    return counts[_flags(counts.index, lambda text: text.lower() not in MISSING | FILLERS) & (counts > 0)]


def _is_meant_as_numbers(counts: pd.Series) -> bool:
    has_units = len(counts) > 10 and _share(counts, WITH_UNIT.fullmatch) >= 0.8
    return counts.empty or has_units or _share(counts, MEANT_AS_NUMBER.fullmatch) >= 0.8


def _share(counts: pd.Series, holds: Callable[[str], object]) -> float:
    return float(counts[_flags(counts.index, holds)].sum() / counts.sum())


def _flags(texts: Iterable[str], holds: Callable[[str], object]) -> np.ndarray:
    return np.array([bool(holds(text)) for text in texts], bool)
