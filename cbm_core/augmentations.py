"""Parses the config key `augment`: steps joined by hyphens, with numbers after colons, as in `crop-rotate:30`."""

import inspect
from typing import NamedTuple

from cbm_core.errors import UserError
from cbm_core.plugins.registry import Registration, find_plugin, unknown_name_error


class StepParameter(NamedTuple):
    """A number that a built-in step takes. It may be from 0 to `maximum`."""

    name: str
    default: float
    maximum: float


BUILT_IN_STEPS: dict[str, list[StepParameter]] = {
    "crop": [],
    "flip": [],
    "vflip": [],
    "rot90": [],
    "rotate": [StepParameter("degrees", 180, 180)],
    "shift": [StepParameter("share of the side", 1 / 8, 1)],
    "jitter": [],
    "randaugment": [StepParameter("operations", 2, 14), StepParameter("magnitude", 9, 30)],
}
PRESETS = {"none": "", "shift": "shift:0.05"}  # whole values of `augment` that stand for other values


class AugmentStep(NamedTuple):
    """One parsed step of `augment`."""

    name: str
    numbers: tuple[float, ...]  # for a built-in step, with defaults for those that were left out
    plugin: Registration | None = None  # None for a built-in step


def step_names(augment: str) -> list[str]:
    """Return the names of the steps in `augment`, without checking that they exist."""
    return [text.partition(":")[0] for text in _step_texts(augment)]


def parse_steps(augment: str) -> list[AugmentStep]:
    """Return the steps of `augment` in order. Raises UserError if one is unknown, repeated or misplaced."""
    names = step_names(augment)
    if len(set(names)) < len(names):
        raise UserError(f"augment={augment} has a step twice.")
    if "crop" in names and {"rotate", "randaugment", "shift"} & set(names[: names.index("crop")]):
        raise UserError(f"augment={augment}: the crop is taken while decoding, so put it first.")
    return [_parse_step(text) for text in _step_texts(augment)]


def _step_texts(augment: str) -> list[str]:
    augment = PRESETS.get(augment, augment)
    return augment.split("-") if augment else []


def _parse_step(text: str) -> AugmentStep:
    """Parse one step, such as `rotate:30`, and check its numbers."""
    name, *arguments = text.split(":")
    plugin = None if name in BUILT_IN_STEPS else find_plugin("augmentation", name)
    if name not in BUILT_IN_STEPS and not plugin:
        raise unknown_name_error("augmentation", name, [*BUILT_IN_STEPS, "crop-flip"])
    try:
        numbers = tuple(int(argument) if argument.isdecimal() else float(argument) for argument in arguments)
        if plugin:
            inspect.signature(plugin.value).bind("image", "rng", *numbers)
            return AugmentStep(name, numbers, plugin)
    except (ValueError, TypeError) as error:
        raise UserError(f"augment: {name} cannot be called as {text}: {error}.") from None
    parameters = BUILT_IN_STEPS[name]
    in_range = all(0 <= number <= parameter.maximum for number, parameter in zip(numbers, parameters, strict=False))
    if len(numbers) > len(parameters) or not in_range:
        ranges = ", then ".join(f"{parameter.name} from 0 to {parameter.maximum:g}" for parameter in parameters)
        raise UserError(f"augment: {name} takes {ranges or 'no number'}, so it cannot be {text}.")
    defaults = [parameter.default for parameter in parameters[len(numbers) :]]
    return AugmentStep(name, (*numbers, *defaults))
