"""The functions with which a plug-in registers what it defines. docs/extending.md describes them."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

from cbm_core.augmentations import BUILT_IN_STEPS
from cbm_core.config import BUILT_IN_METRICS, SMALL_CNN
from cbm_core.errors import UserError
from cbm_core.plugins.registry import Kind, built_in_methods, register

T = TypeVar("T")
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def register_method(name: str) -> Callable[[T], T]:
    """Decorate a subclass of `Method`."""
    return _registering("method", name, built_in_methods())


def register_backbone(
    name: str, network: Any = None, *, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Callable[[T], T]:
    """Give an `nn.Module`, or decorate a class or a function that builds one. That may take `pretrained`.

    The network takes images that are normalised with `mean` and `std`, and returns one vector for each.
    """
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise UserError(f"The backbone {name} needs three means and three positive standard deviations.")
    module = sys._getframe(1).f_globals["__name__"]

    def decorator(value: Any) -> Any:
        is_built = hasattr(type(value), "state_dict")
        is_pretrained = is_built or (callable(value) and "pretrained" in inspect.signature(value).parameters)
        options = {"mean": tuple(mean), "std": tuple(std), "is_built": is_built, "is_pretrained": is_pretrained}
        return _register("backbone", name, module, options, value)

    _check_name("backbone", name, [SMALL_CNN])
    if network is not None:
        decorator(network)
    return decorator


def register_augmentation(name: str) -> Callable[[T], T]:
    """Decorate a function `(image, rng, *numbers)` that returns an array of the image's shape and type."""
    return _registering("augmentation", name, [*BUILT_IN_STEPS, "none"])


def register_metric(name: str, *, higher_is_better: bool = True) -> Callable[[T], T]:
    """Decorate a function `(prediction, truth)` that returns a number for a whole split."""
    return _registering("metric", name, [*BUILT_IN_METRICS, "count", "auto", "last"], higher_is_better=higher_is_better)


def _registering(kind: Kind, name: str, taken: Collection[str], **options: Any) -> Callable[[T], T]:
    _check_name(kind, name, taken)
    return partial(_register, kind, name, sys._getframe(2).f_globals["__name__"], options)


def _check_name(kind: Kind, name: str, taken: Collection[str]) -> None:
    if not isinstance(name, str):
        raise UserError(f'Give the {kind} a name, as in @register_{kind}("mine").')
    marks = "_" if kind == "augmentation" else "_-"  # hyphens join augmentations
    if not re.fullmatch(f"[a-z][a-z0-9{marks}]*", name):
        allowed = " and ".join(marks)
        raise UserError(f"The {kind}'s name {name!r} must be of lower-case letters, digits and {allowed}.")
    if name in taken:
        raise UserError(f"There is a built-in {kind} named {name!r}. Choose another name.")


def _register(kind: Kind, name: str, module: str, options: dict[str, Any], value: T) -> T:
    if not callable(value) or (kind == "method" and not (inspect.isclass(value) and hasattr(value, "Config"))):
        raise UserError(
            f"The {kind} {name} must be {'a subclass of cbm_core.Method' if kind == 'method' else 'callable'}."
        )
    register(kind, name, value, module, **options)
    return value
