"""Converts between values of concepts as people give them, by name, and the codes that a bottleneck takes."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbm_core.errors import UserError, suggest
from cbm_core.models.concepts import ConceptLayout
from cbm_core.schema import Concept

TRUTH = {"1": 1, "1.0": 1, "yes": 1, "y": 1, "true": 1, "0": 0, "0.0": 0, "no": 0, "n": 0, "false": 0}
CANNOT_TELL = frozenset({"not visible", "can't tell", "cannot tell", "don't know", "unknown", "unsure", "?"})
FAR_OUT = 5  # standard deviations, beyond which a real concept's value is likely in other units
LIST_SEPARATOR = re.compile(r"\s*[,;]\s*")


class Given(NamedTuple):
    """What someone says of one image's concepts."""

    codes: Tensor  # (1, k) as in `Batch.concepts`, with NaN for no value
    is_asked: Tensor  # (1, k), also where they could not tell


def unique_pairs(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """The pairs as a dict. Raises if a name has two different values."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.get(name) is None:
            values[name] = value
        elif value is not None and str(values[name]) != str(value):
            raise UserError(f"{name} is given two values, {values[name]!r} and {value!r}. Give each name once.")
    return values


def parse_corrections(text: str) -> Any:
    """The JSON in a request's `corrections`. A blank text is an empty object."""
    try:
        return json.loads(text.strip() or "{}", object_pairs_hook=unique_pairs)
    except (ValueError, RecursionError) as error:
        raise UserError(f"corrections is not JSON: {error}.") from None


def parse_assignments(assignments: Iterable[str], concepts: Sequence[Concept]) -> dict[str, str]:
    """The values in texts such as "size=large". A name or a value may itself hold an equals sign."""
    names = {concept.name for concept in concepts} | {concept.group for concept in concepts}

    def is_valid(name: str, value: str) -> bool:
        try:
            encode_corrections({name: value}, concepts)
        except UserError:
            return False
        return True

    pairs = []
    for text in assignments:
        readings = [(text[:at].strip(), text[at + 1 :].strip()) for at, sign in enumerate(text) if sign == "="]
        if not readings:
            raise UserError(f"--set takes CONCEPT=VALUE, such as '{text}=1', not {text!r}.")
        valid = [reading for reading in readings if is_valid(*reading)]
        if len(valid) > 1:
            raise UserError(f"--set {text!r} may be about {valid[0][0]} or {valid[1][0]}. Give it with --answers.")
        pairs.append(valid[0] if valid else max(readings, key=lambda pair: (pair[0] in names, len(pair[0]))))
    return unique_pairs(pairs)


def named_corrections(corrections: Any) -> dict[str, object]:
    """From None, a dict, or a Series such as a row of a table, whose empty cells say nothing."""
    if getattr(corrections, "ndim", None) == 1 and hasattr(corrections, "dropna"):
        return unique_pairs(corrections.dropna().items())
    if not isinstance(corrections, Mapping | None):
        raise UserError(f"Corrections must be a dict or a Series of concepts, not a {type(corrections).__name__}.")
    return {name: value for name, value in (corrections or {}).items() if value is not None}


def encode_corrections(corrections: Mapping[str, object], concepts: Sequence[Concept]) -> Given:
    """Code one image's values, which are by the name of a concept or of a group.

    A group's value is the choices that hold, as a list or as text with commas, or "none". Any may be "can't tell".
    """
    positions = {concept.name: position for position, concept in enumerate(concepts)}
    codes, is_asked, faults = [math.nan] * len(concepts), [False] * len(concepts), []
    for name, value in corrections.items():
        try:
            if name in positions:
                coded = {positions[name]: _code(concepts[positions[name]], value)}
            else:
                coded = _group_codes(str(name), value, concepts)
        except UserError as fault:
            faults.append(str(fault))
            continue
        for position, code in coded.items():
            is_asked[position] = True
            if math.isnan(codes[position]):
                codes[position] = code
            elif not math.isnan(code) and code != codes[position]:
                faults.append(f"{concepts[position].name} is given one value by name, and another through its group.")
    if faults:
        raise UserError("\n".join(faults))
    return Given(torch.tensor([codes], dtype=torch.float32), torch.tensor([is_asked], dtype=torch.bool))


def _cannot_tell(text: str) -> bool:
    return text.lower().replace("’", "'") in CANNOT_TELL


def _code(concept: Concept, value: object) -> float:
    """NaN for "can't tell", unless a category has that name."""
    text = str(value).strip()
    if text in concept.categories:
        return concept.categories.index(text)
    if _cannot_tell(text) and text.lower() not in map(str.lower, concept.categories):
        return math.nan
    if concept.kind == "binary":
        if text.lower() in TRUTH:
            return TRUTH[text.lower()]
        advice = 'Give 1 or 0, yes or no, or "can\'t tell".'
    elif concept.kind == "categorical":
        advice = suggest(text, concept.categories)
    else:
        try:
            z_score = (float(text) - concept.mean) / concept.std
        except ValueError:
            z_score = math.nan
        if abs(z_score) < 1e6:
            return z_score
        advice = f"Give a number in its own units, such as {concept.mean:.3g}."
    raise UserError(f"{concept.name} cannot be {value!r}. {advice}")


def _group_codes(group: str, value: object, concepts: Sequence[Concept]) -> dict[int, float]:
    """The codes of a group's concepts, by position: 1 for the choices that `value` names, and 0 for the others."""
    members = {position: concept for position, concept in enumerate(concepts) if concept.group == group}
    if not members:
        raise UserError(_no_such_name(group, concepts))
    choices = {concept.name.removeprefix(f"{group}::"): position for position, concept in members.items()}
    text = str(value).strip()
    if text not in choices and _cannot_tell(text):
        return dict.fromkeys(members, math.nan)
    if any(concept.kind != "binary" for concept in members.values()):
        example = next(iter(members.values())).name
        raise UserError(f"Not all concepts of {group} are yes or no, so give each by its name, such as {example!r}.")
    if isinstance(value, list | tuple | set):
        named = [str(choice).strip() for choice in value]
    elif text in choices:
        named = [text]
    else:
        named = [] if text.lower() == "none" else LIST_SEPARATOR.split(text)
    for choice in named:
        if choice not in choices:
            raise UserError(
                f"The group {group} has no choice {choice!r}. {suggest(choice, choices)} "
                'Give the choices that hold, "none" or "can\'t tell".'
            )
    return {position: float(choice in named) for choice, position in choices.items()}


def _no_such_name(name: str, concepts: Sequence[Concept]) -> str:
    concept, _, category = name.rpartition("=")
    if any(each.name == concept and each.categories for each in concepts):
        return f"{name} is one category. Did you mean to set {concept!r} to {category!r}?"
    names = dict.fromkeys([*(each.name for each in concepts), *(each.group for each in concepts)])
    return f"The model has no concept {name!r}. {suggest(name, names)}"


def as_given(codes: Sequence[float], concepts: Sequence[Concept]) -> dict[str, Any]:
    """The values that these codes stand for, by the concepts' names."""
    named: dict[str, Any] = {}
    for concept, code in zip(concepts, codes, strict=True):
        if concept.kind == "real" and not math.isnan(code):
            named[concept.name] = float(f"{code * concept.std + concept.mean:.6g}")
        elif not math.isnan(code):
            named[concept.name] = concept.categories[int(code)] if concept.categories else int(code)
    return named


def by_name(units: Sequence[float], concepts: Sequence[Concept], layout: ConceptLayout) -> dict[str, Any]:
    """A binary concept's probability, a categorical one's probabilities, and a real one's value in its own units."""
    named: dict[str, Any] = {}
    for concept, span in zip(concepts, layout.units, strict=True):
        if concept.kind == "categorical":
            named[concept.name] = dict(zip(concept.categories, units[span], strict=True))
        else:
            named[concept.name] = units[span.start] * concept.std + concept.mean
    return named
