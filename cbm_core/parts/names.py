"""Works out from a concept's name which part it belongs to, and which concepts say the same of different parts."""

import re
from collections.abc import Sequence

from cbm_core.schema import GROUP_SEPARATOR, Concept

IRREGULAR_PLURALS = {"feet": "foot", "teeth": "tooth", "leaves": "leaf", "nuclei": "nucleus"}


def words_of(name: str) -> list[str]:
    """Return the words of `name` in lower case and in the singular: `hasLongLegs` gives has, long and leg."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return [IRREGULAR_PLURALS.get(word, word).removesuffix("s") for word in words]


def part_in_name(concept: str, parts: Sequence[str]) -> str | None:
    """Return the one of `parts` that the name of a `concept` mentions, or None if it mentions none or several.

    A group's name comes first, so `bill_length::longer_than_head` belongs to the bill. A longer name wins over one that
    it contains, as `left wing` does over `wing`.
    """
    for text in concept.split(GROUP_SEPARATOR):
        if found := [part for part in parts if _mentions(text, part)]:
            longest = [part for part in found if not any(other != part and _mentions(other, part) for other in found)]
            return longest[0] if len(longest) == 1 else None
    return None


def meaning_without_part(concept: Concept) -> tuple[object, ...]:
    """Return a key that is equal for concepts such as `wing_colour::black` and `crown_colour::black`."""
    of_part = words_of(concept.part or "")
    words = [word for word in words_of(concept.name.rpartition(GROUP_SEPARATOR)[2]) if word not in of_part]
    return (concept.kind, concept.categories, *words)


def names_a_side(part: str) -> bool:
    """Return whether the name of `part` says left or right, so that a mirror would make it wrong."""
    return bool({"left", "right", "l", "r"} & set(words_of(part)))


def _mentions(text: str, part: str) -> bool:
    return f" {' '.join(words_of(part))} " in f" {' '.join(words_of(text))} "
