"""Recognises a column whose cells are lists, such as `rust|mould` or `['rust', 'mould']`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from cbm_core.answers.spellings import normalise_text, parse_number, spelling_key
from cbm_shards.problems import Problems
from cbm_shards.tables import cells

QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
BRACKETED = re.compile(r"[\[{(](.*)[\]})]", re.DOTALL)
LIST_MARKS = re.compile(r"\s*[|;,\n]\s*")
JOINING_MARKS = re.compile(r"\s*(?:[/&+]|\band\b)\s*")  # these also occur inside one name, as in T-shirt/top
SPACES = re.compile(r"\s+")
BETWEEN_WORDS = re.compile(r"[\s,;|/&_]+|(?<=\w)[-+](?=\w)")


def parse_quoted_list(text: str) -> list[str] | None:
    """Return the items of a list of strings as Python, NumPy or JSON prints it, or None for any other `text`."""
    if not (inside := BRACKETED.fullmatch(text)) or QUOTED.sub("", inside[1]).strip(", \n"):
        return None
    return [(single or double).strip() for single, double in QUOTED.findall(inside[1])]


def parse_lists(column: pd.Series) -> dict[str, list[str]]:
    """Return the items for each text in `column` if it clearly holds lists, and otherwise an empty dict.

    A separator alone does not prove it, as the class name `tench, Tinca tinca` shows. The items must also occur in
    other cells.
    """
    texts = _distinct_texts(column)
    quoted = {text: found for text in texts if (found := parse_quoted_list(text)) is not None}
    if any(quoted.values()):
        return {text: quoted.get(text, [text]) for text in texts}
    items = {text: _split(LIST_MARKS, text) for text in texts}
    if all(map(BRACKETED.fullmatch, texts)):  # lists of numbers vary in length, and intervals such as (0, 10] do not
        items = {text: _split(LIST_MARKS, text[1:-1]) for text in texts}
        return items if len(set(map(len, items.values()))) > 1 else {}
    return items if _cells_made_of_other_cells(items) or _mostly_share_items(items) else {}


def cells_with_several_names(column: pd.Series) -> list[str]:
    """Return the texts in a `column` of labels that name several classes.

    Beyond the lists of `parse_lists`, this finds `cat/dog` or `cat and dog` if `cat` and `dog` are labels too, and tags
    that are separated by spaces.
    """
    texts = _distinct_texts(column)
    if items := parse_lists(column):
        return [text for text in texts if len(items[text]) > 1]
    if joined := _cells_made_of_other_cells({text: _split(JOINING_MARKS, text) for text in texts}):
        return joined
    words = {text: _split(SPACES, text) for text in texts}
    vocabulary = {word for cell_words in words.values() for word in cell_words}
    are_tags = len(texts) >= 2 * len(vocabulary) and len(set(map(len, words.values()))) >= 3
    is_list = are_tags or len(_cells_made_of_other_cells(words)) > 1  # one such text may be a name: `orange juice`
    return [text for text in texts if len(words[text]) > 1] if is_list else []


def check_word_order(column: pd.Series, problems: Problems) -> None:
    """Add to `problems` the values of `column` that differ only in word order, as `grey brown` and `brown grey` do."""

    def sorted_words(text: str) -> str:
        words = _split(BETWEEN_WORDS, normalise_text(text))
        has_numbers = any(parse_number(word) is not None for word in words)  # the grades 3+4 and 4+3 differ
        return text if has_numbers else " ".join(sorted(words))

    pairs = cells.similar_pairs(column, sorted_words)
    cases = [case for texts, case in pairs if len(set(map(spelling_key, texts))) > 1]
    remedy = f"Write them alike. If the order matters, add --kind '{column.name}=categorical'."
    problems.add_cases(f"{column.name} has values that differ only in the order of their words", cases, remedy=remedy)


def _distinct_texts(column: pd.Series) -> list[str]:
    return [text for text in column.dropna().unique() if text]


def _split(marks: re.Pattern[str], text: str) -> list[str]:
    """Return the parts of `text` between the `marks`, without empty ones."""
    return [part for part in marks.split(text.strip()) if part]


def _cells_made_of_other_cells(items: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the texts with several items, each of which also stands alone in some cell."""
    alone = {parts[0].casefold() for parts in items.values() if len(parts) == 1}
    return [text for text, parts in items.items() if len(parts) > 1 and alone.issuperset(map(str.casefold, parts))]


def _mostly_share_items(items: Mapping[str, Sequence[str]]) -> bool:
    """Return True if most lists have an item that stands alone, or at another position, in another cell.

    In a hierarchy such as `animal|cat`, each item keeps its position.
    """
    places = {
        (item, position if len(parts) > 1 else -1) for parts in items.values() for position, item in enumerate(parts)
    }
    place_counts = Counter(item for item, _ in places)
    lists = [parts for parts in items.values() if len(set(parts)) > 1]
    return 2 * sum(any(place_counts[item] > 1 for item in parts) for parts in lists) > len(lists)
