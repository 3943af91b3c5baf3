"""Copies trained weights into a method for other data, matching classes, concepts and privileged values by name."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbm_core.models.method import Method
from cbm_core.schema import Concept, Privileged, Schema


class Axis(NamedTuple):
    """A dimension of a tensor that has so many entries for each class, concept unit or privileged value."""

    kind: str
    each: int


def names_in(schema: Schema) -> dict[str, list[Hashable]]:
    return {
        "classes": list(schema.label.classes),
        "concepts": [(c.name, c.kind, category) for c in schema.concepts for category in c.categories or [""]],
        "privileged": [(p.name, p.edges, value) for p in schema.privileged for value in p.categories or range(p.width)],
    }


@torch.no_grad()
def transfer(
    source: Method[Any], old: Schema, weights: Mapping[str, Tensor], target: Method[Any], new: Schema
) -> list[str]:
    """Set the target's trainable parameters from the source's `weights`, and name those that have no match."""
    old_axes, new_axes, old_names, new_names, left = (
        _axes(source, old),
        _axes(target, new),
        names_in(old),
        names_in(new),
        [],
    )
    for name, parameter in target.named_parameters():
        if not parameter.requires_grad:
            continue
        trained, axes = weights.get(name), new_axes[name]
        if trained is None or old_axes.get(name) != axes:
            left.append(name)
        elif not any(axes) and trained.shape == parameter.shape:
            parameter.copy_(trained)
        else:
            sizes = zip(axes, trained.shape, parameter.shape, strict=True)
            matches = [_match(axis, before, after, old_names, new_names) for axis, before, after in sizes]
            if not (pairs := list(filter(None, matches))) or len(pairs) < len(matches):
                left.append(name)
                continue
            if len(axes) > 1 and axes[1]:  # a new input starts with no effect, so the old outputs stay as they were
                parameter[pairs[0][1]] = 0
            taken, given = (torch.meshgrid(*side, indexing="ij") for side in zip(*pairs, strict=True))
            parameter[given] = trained[taken].to(parameter)
    return left


def _match(
    axis: Axis | None, before: int, after: int, old: Mapping[str, list[Hashable]], new: Mapping[str, list[Hashable]]
) -> tuple[Tensor, Tensor] | None:
    """The positions along one dimension that mean the same, before and after."""
    if axis is None or old[axis.kind] == new[axis.kind]:
        return (torch.arange(before), torch.arange(after)) if before == after else None
    positions = {name: position for position, name in enumerate(old[axis.kind])}
    shared = [(positions[name], position) for position, name in enumerate(new[axis.kind]) if name in positions]
    if not shared or (before, after) != (axis.each * len(old[axis.kind]), axis.each * len(new[axis.kind])):
        return None
    taken, given = (torch.tensor(shared).T[..., None] * axis.each + torch.arange(axis.each)).flatten(1)
    return taken, given


def _axes(method: Method[Any], schema: Schema) -> dict[str, list[Axis | None]]:
    """Found by building the method with one more name of each kind, so that no method has to declare them."""
    shapes = {name: parameter.shape for name, parameter in method.named_parameters()}
    axes: dict[str, list[Axis | None]] = {name: [None] * len(shape) for name, shape in shapes.items()}
    larger: dict[str, dict[str, Any]] = {
        "classes": {"label": schema.label.model_copy(update={"classes": (*schema.label.classes, "")})},
        "concepts": {"concepts": (*schema.concepts, Concept(name="", kind="binary", group=""))},
        "privileged": {"privileged": (*schema.privileged, Privileged(name="", kind="numeric"))},
    }
    for kind in (kind for kind, names in names_in(schema).items() if names):
        with torch.random.fork_rng(devices=[]):
            grown = type(method)(method.config, schema.model_copy(update=larger[kind]), method.predictor.encoder)
        for name, parameter in grown.named_parameters():
            for dimension, (before, after) in enumerate(zip(shapes.get(name, ()), parameter.shape, strict=False)):
                if after != before:
                    axes[name][dimension] = Axis(kind, after - before)
    return axes
