"""Converts between values of concepts as people give them, by name, and the codes that a bottleneck takes."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbm_core.answers.spellings import parse_number, parse_yes_or_no, says_cannot_tell, spelling_key
from cbm_core.errors import UserError, suggest
from cbm_core.schema import Concept

SUSPICIOUS_Z_SCORE = 5  # a real concept's value this many standard deviations from its mean is probably in other units
LARGEST_Z_SCORE = 1e6
LIST_SEPARATOR = re.compile(r"\s*[,;]\s*")


class EncodedValues(NamedTuple):
    """One image's values of concepts, as tensors."""

    codes: Tensor  # (1, k) coded as in `Batch.concepts`, with NaN for no value
    is_asked: Tensor  # (1, k) true where there is a value, or the answer "can't tell"


def unique_pairs(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Return (name, value) `pairs` as a dict. Raises a `UserError` if a name has two different values."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.get(name) is None:
            values[name] = value
        elif value is not None and str(values[name]) != str(value):
            raise UserError(f"{name} is given two values, {values[name]!r} and {value!r}. Give each name once.")
    return values


def parse_corrections(text: str) -> Any:
    """Parse the JSON `text` of a request's field `corrections`. A blank text means an empty object."""
    try:
        return json.loads(text.strip() or "{}", object_pairs_hook=unique_pairs)
    except (ValueError, RecursionError) as error:
        raise UserError(f"corrections is not JSON: {error}.") from None


def parse_assignments(assignments: Iterable[str], concepts: Sequence[Concept]) -> dict[str, str]:
    """Split `assignments` such as "size=large" into a dict of names and values.

    A name or a value may itself hold an equals sign, so each text is split where that is valid for the `concepts`.
    """
    names = {concept.name for concept in concepts} | {concept.group for concept in concepts}

    def is_valid(name: str, value: str) -> bool:
        try:
            encode_values({name: value}, concepts)
        except UserError:
            return False
        return True

    pairs = []
    for text in assignments:
        splits = [(text[:at].strip(), text[at + 1 :].strip()) for at, sign in enumerate(text) if sign == "="]
        if not splits:
            raise UserError(f"--set takes CONCEPT=VALUE, such as '{text}=1', not {text!r}.")
        valid = [split for split in splits if is_valid(*split)]
        if len(valid) > 1:
            raise UserError(f"--set {text!r} may be about {valid[0][0]} or {valid[1][0]}. Give it with --answers.")
        # If no split is valid, keep the one that will give the most helpful error.
        pairs.append(valid[0] if valid else max(splits, key=lambda split: (split[0] in names, len(split[0]))))
    return unique_pairs(pairs)


def values_as_dict(values: Any) -> dict[str, object]:
    """Return one image's `values` as a dict without empty entries. They may be None, a mapping or a pandas Series."""
    if getattr(values, "ndim", None) == 1 and hasattr(values, "dropna"):
        return unique_pairs(values.dropna().items())
    if not isinstance(values, Mapping | None):
        raise UserError(f"Corrections must be a dict or a Series of concepts, not a {type(values).__name__}.")
    return {name: value for name, value in (values or {}).items() if value is not None}


def encode_values(values: Mapping[str, object], concepts: Sequence[Concept]) -> EncodedValues:
    """Convert one image's values of concepts to codes.

    Args:
        values: By the name of a concept or of a group. A group's value is the choices that hold, as a list or as text
            with commas, or "none". Any value may be "can't tell".
        concepts: The model's concepts.

    Returns:
        The codes, and which concepts were asked about.

    Raises:
        UserError: With a line for each name or value that the model does not have.
    """
    positions = {concept.name: position for position, concept in enumerate(concepts)}
    codes = [math.nan] * len(concepts)
    is_asked = [False] * len(concepts)
    errors = []
    for name, value in values.items():
        try:
            if name in positions:
                new_codes = {positions[name]: _encode_concept(concepts[positions[name]], value)}
            else:
                new_codes = _encode_group(str(name), value, concepts)
        except UserError as error:
            errors.append(str(error))
            continue
        for position, code in new_codes.items():
            is_asked[position] = True
            if math.isnan(codes[position]):
                codes[position] = code
            elif not math.isnan(code) and code != codes[position]:
                errors.append(f"{concepts[position].name} is given one value by name, and another through its group.")
    if errors:
        raise UserError("\n".join(errors))
    return EncodedValues(torch.tensor([codes], dtype=torch.float32), torch.tensor([is_asked], dtype=torch.bool))


def decode_values(codes: Sequence[float], concepts: Sequence[Concept]) -> dict[str, Any]:
    """Return the values that one image's `codes` stand for, by the names of the `concepts`. NaN is left out."""
    values: dict[str, Any] = {}
    for concept, code in zip(concepts, codes, strict=True):
        if math.isnan(code):
            continue
        if concept.kind == "real":
            values[concept.name] = float(f"{code * concept.std + concept.mean:.6g}")
        else:
            values[concept.name] = concept.categories[int(code)] if concept.categories else int(code)
    return values


def _encode_concept(concept: Concept, value: object) -> float:
    """Return the code of one concept's value. "Can't tell" is NaN, unless a category has that name."""
    text = str(value).strip()
    if text in concept.categories:
        return concept.categories.index(text)
    categories = {spelling_key(category): position for position, category in enumerate(concept.categories)}
    if categories and spelling_key(text) in categories:
        return categories[spelling_key(text)]
    if says_cannot_tell(text):
        return math.nan
    if concept.kind == "binary":
        if (yes_or_no := parse_yes_or_no(text)) is not None:
            return yes_or_no
        advice = 'Give 1 or 0, yes or no, or "can\'t tell".'
    elif concept.kind == "categorical":
        advice = suggest(text, concept.categories)
    else:
        number = parse_number(text)
        if number is not None and abs(z_score := (number - concept.mean) / concept.std) < LARGEST_Z_SCORE:
            return z_score
        advice = f"Give a number in its own units, such as {concept.mean:.3g}."
    raise UserError(f"{concept.name} cannot be {value!r}. {advice}")


def _encode_group(group: str, value: object, concepts: Sequence[Concept]) -> dict[int, float]:
    """Return the codes of a group's concepts by position: 1 for the choices that `value` names, and 0 for the rest."""
    members = {position: concept for position, concept in enumerate(concepts) if concept.group == group}
    if not members:
        raise UserError(_unknown_name_message(group, concepts))
    choices = {concept.name.removeprefix(f"{group}::"): position for position, concept in members.items()}
    text = str(value).strip()
    if text not in choices and says_cannot_tell(text):
        return dict.fromkeys(members, math.nan)
    if any(concept.kind != "binary" for concept in members.values()):
        example = next(iter(members.values())).name
        raise UserError(f"Not all concepts of {group} are yes or no, so give each by its name, such as {example!r}.")
    if isinstance(value, list | tuple | set):
        chosen = [str(choice).strip() for choice in value]
    elif text in choices:
        chosen = [text]
    else:
        chosen = [] if text.lower() == "none" else LIST_SEPARATOR.split(text)
    for choice in chosen:
        if choice not in choices:
            raise UserError(
                f"The group {group} has no choice {choice!r}. {suggest(choice, choices)} "
                'Give the choices that hold, "none" or "can\'t tell".'
            )
    return {position: float(choice in chosen) for choice, position in choices.items()}


def _unknown_name_message(name: str, concepts: Sequence[Concept]) -> str:
    """Return the error message for a name that is neither a concept nor a group."""
    concept_name, _, category = name.rpartition("=")
    if any(concept.name == concept_name and concept.categories for concept in concepts):
        return f"{name} is one category. Did you mean to set {concept_name!r} to {category!r}?"
    names = dict.fromkeys([*(concept.name for concept in concepts), *(concept.group for concept in concepts)])
    return f"The model has no concept {name!r}. {suggest(name, names)}"
