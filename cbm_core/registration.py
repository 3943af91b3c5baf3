"""The functions with which a plug-in registers its methods, backbones, augmentations and metrics."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

from cbm_core.augmentations import BUILT_IN_STEPS
from cbm_core.config import BUILT_IN_METRICS, EMBEDDINGS, REPLACEABLE_METRICS, SMALL_CNN
from cbm_core.errors import UserError
from cbm_core.plugins.registry import Kind, built_in_methods, register

T = TypeVar("T")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def register_method(name: str) -> Callable[[T], T]:
    """Register a subclass of `Method`, as in `@register_method("focal")`.

    The name then works as `method.name`, and as a recipe in `cbm train` and in a grid.

    Args:
        name: Lower-case letters, digits, `_` and `-`, starting with a letter.

    Returns:
        A decorator, which registers the class and returns it unchanged.

    Raises:
        UserError: The name is malformed, or a built-in method or another plug-in has it.
    """
    return _make_decorator("method", name, built_in_methods())


def register_backbone(
    name: str, network: Any = None, *, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
) -> Callable[[T], T]:
    """Register a network for use as `backbone.name`.

    The network takes (B, 3, H, W) normalised images, and returns (B, D) features. There are two ways to give it:

    - Pass an `nn.Module` as `network`. Each run trains a copy, which starts from the weights that the module has.
    - Decorate a class or a function that builds the network, so that `seed` sets its initial weights. If it loads
    weights, give it a parameter `pretrained`, which is false when a saved model is opened.

    Args:
        name: Lower-case letters, digits, `_` and `-`, starting with a letter. It must not be the name of a timm model.
        network: The module. Leave it out when you use this function as a decorator.
        mean: The means of red, green and blue that the network's input is normalised with, for pixels from 0 to 1. The
            default is ImageNet's.
        std: Their standard deviations. The default is ImageNet's.

    Returns:
        A decorator, which registers the class or function and returns it unchanged.

    Raises:
        UserError: The name is malformed or taken, or `mean` or `std` is not three valid numbers.
    """
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise UserError(f"The backbone {name} needs three means and three positive standard deviations.")
    module = sys._getframe(1).f_globals["__name__"]

    def decorator(value: Any) -> Any:
        is_built = hasattr(type(value), "state_dict")  # an nn.Module, recognised without importing PyTorch
        is_pretrained = is_built or (callable(value) and "pretrained" in inspect.signature(value).parameters)
        options = {"mean": tuple(mean), "std": tuple(std), "is_built": is_built, "is_pretrained": is_pretrained}
        return _check_and_register("backbone", name, module, options, value)

    _check_name("backbone", name, [SMALL_CNN, EMBEDDINGS])
    if network is not None:
        decorator(network)
    return decorator


def register_augmentation(name: str) -> Callable[[T], T]:
    """Register a function `(image, rng, *numbers)` as a step of the config key `augment`.

    `image` is a NumPy array of shape (size, size, 3), in uint8, or in uint16 for 16-bit data. The function returns an
    array of the same shape and type. `numbers` are those after the step's colons, as in `augment=flip-cutout:8`.

    Draw random numbers only from `rng`, a NumPy generator that is seeded by the run's seed, the epoch and the sample. A
    resumed run then sees the same images.

    Args:
        name: Lower-case letters, digits and `_`, starting with a letter.

    Returns:
        A decorator, which registers the function and returns it unchanged.

    Raises:
        UserError: The name is malformed, or a built-in step or another plug-in has it.
    """
    return _make_decorator("augmentation", name, [*BUILT_IN_STEPS, "none"])


def register_metric(name: str, *, higher_is_better: bool = True) -> Callable[[T], T]:
    """Register a function `(prediction, truth)` as a metric, for the config keys `metrics` and `select`.

    The function gets a whole split at once, on the CPU, with one entry for each annotation row, and returns one number.
    `prediction.label` holds the logits or real values, and `truth.label` the class indices or real values.

    A metric whose name starts with `concept` should read `prediction.concept_logits` and `truth.concepts` instead. It
    is measured only for models that predict concepts.

    A metric named `auc`, `balanced_accuracy`, `average_precision`, `f1` or `quadratic_kappa` replaces the built-in one.

    Args:
        name: Lower-case letters, digits, `_` and `-`, starting with a letter.
        higher_is_better: Set this to false for an error or a loss.

    Returns:
        A decorator, which registers the function and returns it unchanged.

    Raises:
        UserError: The name is malformed, or a built-in metric or another plug-in has it.
    """
    taken = {*BUILT_IN_METRICS, "count", "auto", "last"} - {*REPLACEABLE_METRICS}
    return _make_decorator("metric", name, taken, higher_is_better=higher_is_better)


def _make_decorator(kind: Kind, name: str, taken: Collection[str], **options: Any) -> Callable[[T], T]:
    """Check `name`, and return a decorator that registers a value for the module that called `register_*`."""
    _check_name(kind, name, taken)
    return partial(_check_and_register, kind, name, sys._getframe(2).f_globals["__name__"], options)


def _check_name(kind: Kind, name: str, taken: Collection[str]) -> None:
    """Raise UserError if `name` is malformed, or is one of the built-in names in `taken`."""
    if not isinstance(name, str):
        raise UserError(f'Give the {kind} a name, as in @register_{kind}("mine").')
    punctuation = "_" if kind == "augmentation" else "_-"  # hyphens join augmentations
    if not re.fullmatch(f"[a-z][a-z0-9{punctuation}]*", name):
        allowed = " and ".join(punctuation)
        raise UserError(f"The {kind}'s name {name!r} must be of lower-case letters, digits and {allowed}.")
    if name in taken:
        raise UserError(f"There is a built-in {kind} named {name!r}. Choose another name.")


def _check_and_register(kind: Kind, name: str, module: str, options: dict[str, Any], value: T) -> T:
    """Check that `value` suits its `kind`, register it, and return it."""
    if kind == "method" and not (inspect.isclass(value) and hasattr(value, "Config")):
        raise UserError(f"The method {name} must be a subclass of cbm_core.Method.")
    if not callable(value):
        raise UserError(f"The {kind} {name} must be callable.")
    register(kind, name, value, module, **options)
    return value
