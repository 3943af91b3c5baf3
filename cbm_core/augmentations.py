"""The `augment` key: steps joined by hyphens, each with any numbers after colons, as in `crop-flip-rotate:30`."""

import inspect
from typing import NamedTuple

from cbm_core.errors import UserError
from cbm_core.plugins.registry import Registration, find, unknown


class Number(NamedTuple):
    name: str
    default: float
    most: float


BUILT_IN_STEPS: dict[str, list[Number]] = {
    "crop": [],
    "flip": [],
    "vflip": [],
    "rot90": [],
    "rotate": [Number("degrees", 180, 180)],
    "shift": [Number("share of the side", 1 / 8, 1)],
    "jitter": [],
    "randaugment": [Number("operations", 2, 14), Number("magnitude", 9, 30)],
}
PRESETS = {"none": "", "shift": "shift:0.05"}


class Step(NamedTuple):
    name: str
    numbers: tuple[float, ...]
    plugin: Registration | None = None


def step_names(augment: str) -> list[str]:
    return [word.partition(":")[0] for word in _words(augment)]


def parse_steps(augment: str) -> list[Step]:
    if len(set(names := step_names(augment))) < len(names):
        raise UserError(f"augment={augment} has a step twice.")
    if {"rotate", "randaugment", "shift"} & set(names[: names.index("crop") if "crop" in names else 0]):
        raise UserError(f"augment={augment}: the crop is taken while decoding, so put it first.")
    return [_step(word) for word in _words(augment)]


def _words(augment: str) -> list[str]:
    return [] if not (text := PRESETS.get(augment, augment)) else text.split("-")


def _step(word: str) -> Step:
    name, *texts = word.split(":")
    plugin = None if name in BUILT_IN_STEPS else find("augmentation", name)
    if name not in BUILT_IN_STEPS and not plugin:
        raise unknown("augmentation", name, [*BUILT_IN_STEPS, "crop-flip"])
    try:
        numbers = tuple(int(text) if text.isdecimal() else float(text) for text in texts)
        if plugin:
            inspect.signature(plugin.value).bind("image", "rng", *numbers)
            return Step(name, numbers, plugin)
    except (ValueError, TypeError) as error:
        raise UserError(f"augment: {name} cannot be called as {word}: {error}.") from None
    known = BUILT_IN_STEPS[name]
    if len(numbers) > len(known) or not all(0 <= own <= each.most for own, each in zip(numbers, known, strict=False)):
        takes = ", then ".join(f"{each.name} from 0 to {each.most:g}" for each in known) or "no number"
        raise UserError(f"augment: {name} takes {takes}, so it cannot be {word}.")
    return Step(name, (*numbers, *(each.default for each in known[len(numbers) :])))
