"""Copies trained weights into a method for other data, matching classes, concepts and privileged values by name."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbm_core.models.method import Method
from cbm_core.schema import Concept, Privileged, Schema


class NamedAxis(NamedTuple):
    """A dimension of a tensor that has a fixed number of entries for each class, concept unit or privileged value."""

    kind: str  # "classes", "concepts" or "privileged"
    entries_per_name: int


def names_by_kind(schema: Schema) -> dict[str, list[Hashable]]:
    """Return a key for each class, each concept unit and each privileged value of `schema`, by their kind."""
    return {
        "classes": list(schema.label.names),
        "concepts": [
            (concept.name, concept.kind, category)
            for concept in schema.concepts
            for category in concept.categories or [""]
        ],
        "privileged": [
            (column.name, column.edges, value)
            for column in schema.privileged
            for value in column.categories or range(column.width)
        ],
    }


@torch.no_grad()
def transfer_weights(
    source: Method[Any], old: Schema, weights: Mapping[str, Tensor], target: Method[Any], new: Schema
) -> list[str]:
    """Copy trained weights into the trainable parameters of another method.

    Args:
        source: The method that the weights were trained in. Only its shapes are used.
        old: The schema of the source.
        weights: The trained weights, by the names of the source's parameters.
        target: The method to change.
        new: The schema of the target.

    Returns:
        The names of the target's trainable parameters that have no match, and so keep their initial values.
    """
    old_axes = _find_named_axes(source, old)
    new_axes = _find_named_axes(target, new)
    old_names = names_by_kind(old)
    new_names = names_by_kind(new)
    unmatched = []
    for name, parameter in target.named_parameters():
        if not parameter.requires_grad:
            continue
        trained = weights.get(name)
        axes = new_axes[name]
        if trained is None or old_axes.get(name) != axes:
            unmatched.append(name)
        elif not any(axes) and trained.shape == parameter.shape:
            parameter.copy_(trained)
        else:
            matches = [
                _matching_positions(axis, old_size, new_size, old_names, new_names)
                for axis, old_size, new_size in zip(axes, trained.shape, parameter.shape, strict=True)
            ]
            pairs = [match for match in matches if match is not None]
            if not pairs or len(pairs) < len(matches):
                unmatched.append(name)
                continue
            old_positions, new_positions = zip(*pairs, strict=True)
            if len(axes) > 1 and axes[1]:  # a new input starts with no effect, so the old outputs stay as they were
                parameter[new_positions[0]] = 0
            shared = trained[torch.meshgrid(*old_positions, indexing="ij")]
            parameter[torch.meshgrid(*new_positions, indexing="ij")] = shared.to(parameter)
    return unmatched


def _matching_positions(
    axis: NamedAxis | None,
    old_size: int,
    new_size: int,
    old_names: Mapping[str, list[Hashable]],
    new_names: Mapping[str, list[Hashable]],
) -> tuple[Tensor, Tensor] | None:
    """Return the old and the new positions along one dimension that mean the same, or None if there are none."""
    if axis is None or old_names[axis.kind] == new_names[axis.kind]:
        return (torch.arange(old_size), torch.arange(new_size)) if old_size == new_size else None
    old = old_names[axis.kind]
    new = new_names[axis.kind]
    entries = axis.entries_per_name
    position_in_old = {name: position for position, name in enumerate(old)}
    shared = [(position_in_old[name], position) for position, name in enumerate(new) if name in position_in_old]
    if not shared or old_size != entries * len(old) or new_size != entries * len(new):
        return None
    old_positions, new_positions = (torch.tensor(shared).T[..., None] * entries + torch.arange(entries)).flatten(1)
    return old_positions, new_positions


def _find_named_axes(method: Method[Any], schema: Schema) -> dict[str, list[NamedAxis | None]]:
    """Return, for each dimension of each parameter, the kind of name that it grows with, or None.

    They are found by building the method with one more name of each kind, so that no method has to declare them.
    """
    shapes = {name: parameter.shape for name, parameter in method.named_parameters()}
    axes: dict[str, list[NamedAxis | None]] = {name: [None] * len(shape) for name, shape in shapes.items()}
    field = "findings" if schema.label.findings else "classes"
    larger: dict[str, dict[str, Any]] = {
        "classes": {"label": schema.label.model_copy(update={field: (*schema.label.names, "")})},
        "concepts": {"concepts": (*schema.concepts, Concept(name="", kind="binary", group=""))},
        "privileged": {"privileged": (*schema.privileged, Privileged(name="", kind="numeric"))},
    }
    for kind in (kind for kind, names in names_by_kind(schema).items() if names):
        with torch.random.fork_rng(devices=[]):
            grown = type(method)(method.config, schema.model_copy(update=larger[kind]), method.predictor.encoder)
        for name, parameter in grown.named_parameters():
            for dimension, (before, after) in enumerate(zip(shapes.get(name, ()), parameter.shape, strict=False)):
                if after != before:
                    axes[name][dimension] = NamedAxis(kind, after - before)
    return axes
