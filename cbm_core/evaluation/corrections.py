"""Converts between concept values as people give them, by name, and the codes that a bottleneck takes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cbm_core.errors import UserError, suggest
from cbm_core.models.concepts import ConceptLayout
from cbm_core.schema import Concept

TRUTH = {"1": 1, "1.0": 1, "yes": 1, "y": 1, "true": 1, "0": 0, "0.0": 0, "no": 0, "n": 0, "false": 0}
FAR_OUT = 5  # standard deviations, beyond which a real concept's value is likely in other units


def named_corrections(corrections: Any) -> dict[str, object]:
    """From None, a dict, or a Series such as a row of a table, whose empty cells correct nothing."""
    if getattr(corrections, "ndim", None) == 1 and hasattr(corrections, "dropna"):
        return dict(corrections.dropna())
    if not isinstance(corrections, Mapping | None):
        raise UserError(f"Corrections must be a dict or a Series of concepts, not a {type(corrections).__name__}.")
    return dict(corrections or {})


def encode_corrections(corrections: Mapping[str, object], concepts: Sequence[Concept]) -> Tensor:
    """(1, k), coded as in `Batch.concepts`, with NaN for those left alone."""
    positions = {concept.name: position for position, concept in enumerate(concepts)}
    codes, faults = torch.full((1, len(concepts)), torch.nan), []
    for name, value in corrections.items():
        if name not in positions and (meant := f"{name}::{value}") in positions:
            faults.append(f"{name} is a group of concepts. Did you mean to set {meant!r} to 1?")
        elif name not in positions and (parts := str(name).rpartition("="))[0] in positions:
            faults.append(f"{name} is one category. Did you mean to set {parts[0]!r} to {parts[2]!r}?")
        elif name not in positions:
            faults.append(f"The model has no concept {name!r}. {suggest(name, positions)}")
        elif isinstance(code := _code(concepts[positions[name]], str(value).strip()), str):
            faults.append(f"{name} cannot be {value!r}. {code}")
        else:
            codes[0, positions[name]] = code
    if faults:
        raise UserError("\n".join(faults))
    return codes


def _code(concept: Concept, text: str) -> float | str:
    """The code, or else advice."""
    if concept.kind == "binary":
        return TRUTH.get(text.lower(), "Give 1 or 0, or yes or no.")
    if concept.kind == "categorical":
        return concept.categories.index(text) if text in concept.categories else suggest(text, concept.categories)
    try:
        z_score = (float(text) - concept.mean) / concept.std
    except ValueError:
        z_score = math.nan
    return z_score if abs(z_score) < 1e6 else f"Give a number in its own units, such as {concept.mean:.3g}."


def as_given(codes: Sequence[float], concepts: Sequence[Concept]) -> dict[str, Any]:
    """Undoes `encode_corrections`."""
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
    for concept, own in zip(concepts, layout.units, strict=True):
        if concept.kind == "categorical":
            named[concept.name] = dict(zip(concept.categories, units[own], strict=True))
        else:
            named[concept.name] = units[own.start] * concept.std + concept.mean
    return named
