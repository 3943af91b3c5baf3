"""Recognises a column whose cells are lists, such as `rust|mould` or `['rust', 'mould']`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from cbm_shards.problems import Problems
from cbm_shards.tables import cells

QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
BRACKETED = re.compile(r"[\[{(](.*)[\]})]", re.DOTALL)
LIST_MARKS = re.compile(r"\s*[|;,\n]\s*")
JOINING_MARKS = re.compile(r"\s*(?:[/&+]|\band\b)\s*")  # these also occur inside one name, as in T-shirt/top
SPACES = re.compile(r"\s+")
BETWEEN_WORDS = re.compile(r"[\s,;|/&_]+|(?<=\w)[-+](?=\w)")
Items = dict[str, list[str]]  # by the cell's text


def quoted_items(text: str) -> list[str] | None:
    """The items of a list of texts as Python, NumPy or JSON prints it. None for any other text."""
    if not (inside := BRACKETED.fullmatch(text)) or QUOTED.sub("", inside[1]).strip(", \n"):
        return None
    return [(single or double).strip() for single, double in QUOTED.findall(inside[1])]


def listed_items(column: pd.Series) -> Items:
    """Each cell's items if the column plainly holds lists, and otherwise nothing.

    A mark alone is no proof, as `tench, Tinca tinca` shows. The items must also occur in other cells.
    """
    texts = _texts(column)
    quoted = {text: found for text in texts if (found := quoted_items(text)) is not None}
    if any(quoted.values()):
        return {text: quoted.get(text, [text]) for text in texts}
    items = {text: _split(LIST_MARKS, text) for text in texts}
    if all(map(BRACKETED.fullmatch, texts)):  # lists of numbers vary in length, and intervals such as (0, 10] do not
        items = {text: _split(LIST_MARKS, text[1:-1]) for text in texts}
        return items if len(set(map(len, items.values()))) > 1 else {}
    return items if _made_of_other_cells(items) or _mostly_share_items(items) else {}


def cells_with_several_names(column: pd.Series) -> list[str]:
    """The texts that join several of the column's names, also with weaker marks than those of `listed_items`."""
    texts = _texts(column)
    if items := listed_items(column):
        return [text for text in texts if len(items[text]) > 1]
    if joined := _made_of_other_cells({text: _split(JOINING_MARKS, text) for text in texts}):
        return joined
    words = {text: _split(SPACES, text) for text in texts}
    vocabulary = {word for each in words.values() for word in each}
    are_tags = len(texts) >= 2 * len(vocabulary) and len(set(map(len, words.values()))) >= 3
    is_list = are_tags or len(_made_of_other_cells(words)) > 1  # one may be a name, as `orange juice` is
    return [text for text in texts if len(words[text]) > 1] if is_list else []


def check_word_order(column: pd.Series, problems: Problems) -> None:
    """Report values such as `grey brown` and `brown grey`, which would become two categories."""

    def sorted_words(text: str) -> str:
        words = _split(BETWEEN_WORDS, cells.as_it_looks(text))
        return text if any(cells.number(word) is not None for word in words) else " ".join(sorted(words))  # 3+4, 4+3

    pairs = cells.pairs_alike(column, sorted_words)
    cases = [case for texts, case in pairs if len(set(map(cells.spelling_key, texts))) > 1]
    remedy = f"Write them alike. If the order matters, add --kind '{column.name}=categorical'."
    problems.add_cases(f"{column.name} has values that differ only in the order of their words", cases, remedy=remedy)


def _texts(column: pd.Series) -> list[str]:
    return [text for text in column.dropna().unique() if text]


def _split(marks: re.Pattern[str], text: str) -> list[str]:
    return [part for part in marks.split(text.strip()) if part]


def _made_of_other_cells(items: Mapping[str, Sequence[str]]) -> list[str]:
    """The cells of several items, each of which is also some cell's only item."""
    alone = {each[0].casefold() for each in items.values() if len(each) == 1}
    return [text for text, each in items.items() if len(each) > 1 and alone.issuperset(map(str.casefold, each))]


def _mostly_share_items(items: Mapping[str, Sequence[str]]) -> bool:
    """Whether most lists have an item that stands alone, or at another position, in another cell.

    In a hierarchy such as `animal|cat`, each item keeps its position.
    """
    places = {
        (item, position if len(each) > 1 else -1) for each in items.values() for position, item in enumerate(each)
    }
    place_counts = Counter(item for item, _ in places)
    lists = [each for each in items.values() if len(set(each)) > 1]
    return 2 * sum(any(place_counts[item] > 1 for item in each) for each in lists) > len(lists)
