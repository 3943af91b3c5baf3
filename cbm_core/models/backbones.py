"""Feature extractors by name: timm's, torchvision's, a hub's, a plug-in's and `small-cnn`."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from cbm_core.config import SMALL_CNN, BackboneConfig
from cbm_core.errors import UserError, some, suggest
from cbm_core.models import transformers_backbone
from cbm_core.models.transformers_backbone import Architecture
from cbm_core.plugins.registry import Registration, find, unknown
from cbm_core.storage.tensor_files import Tensors

TORCHVISION_PREFIX, HUB_PREFIX, TRANSFORMERS_PREFIX = "torchvision/", "hf-hub:", "transformers:"
INCEPTION_TOWER_WIDTH = 768


class Backbone(NamedTuple):
    network: nn.Module  # normalised images to (B, D) features
    mean: tuple[float, ...]
    std: tuple[float, ...]
    auxiliary_width: int = 0  # while `network.aux_logits` is set, it also returns features of this width
    architecture: Architecture | None = None  # what a hub said of it, kept so that it can be built again offline


def create_backbone(
    config: BackboneConfig,
    image_size: int,
    fetch_weights: bool = True,
    weights: Tensors | None = None,
    architecture: Architecture | None = None,
) -> Backbone:
    """With `weights` and `architecture` it needs no download, and draws the same random numbers as with one."""
    name, pretrained = config.name, config.pretrained and fetch_weights
    fetches = pretrained and weights is None
    if name == SMALL_CNN:
        backbone = Backbone(_small_cnn(), (0.5,) * 3, (0.25,) * 3)
    elif plugin := find("backbone", name):
        backbone = _from_plugin(plugin, fetches)
    elif name.startswith(TRANSFORMERS_PREFIX):
        backbone = _from_transformers(name, fetches, image_size, architecture)
    elif name.startswith(HUB_PREFIX):
        backbone = _from_timm_hub(name, fetches, image_size, architecture)
    else:
        backbone = _from_library(name, pretrained, fetches, image_size, config.has_tower)
    if weights is not None:
        backbone.network.load_state_dict(weights)
    return backbone


def _from_library(name: str, pretrained: bool, fetches: bool, image_size: int, auxiliary: bool) -> Backbone:
    # Imported here because they take seconds, and a config check needs neither.
    import timm
    import torchvision

    if timm.is_model(name):
        return _from_timm(name, fetches, image_size, auxiliary)
    torchvision_names = torchvision.models.list_models(torchvision.models)
    if name.removeprefix(TORCHVISION_PREFIX) in torchvision_names:
        return _from_torchvision(name.removeprefix(TORCHVISION_PREFIX), pretrained, fetches, image_size)
    if "/" in name and not name.startswith(TORCHVISION_PREFIX):
        hint = f"{TRANSFORMERS_PREFIX}{name}, or for a model in timm's format {HUB_PREFIX}{name}"
        raise UserError(f"Unknown backbone {name!r}. Did you mean {HUB_PREFIX + name if _is_timms(name) else hint}?")
    words = re.findall(r"[a-z]+|[0-9]+", name.lower())
    if words and (alike := [full for full in timm.list_pretrained() if re.search(f"(^|[_.]){'_?'.join(words)}", full)]):
        by_size = sorted(alike, key=lambda full: (not re.search("tiny|small", full), len(full)))
        raise UserError(f"Unknown backbone {name!r}. These have it in their names: {some(by_size, 5)}.")
    known = [SMALL_CNN, *timm.list_models(), *(TORCHVISION_PREFIX + other for other in torchvision_names)]
    raise unknown("backbone", name, known)


def _is_timms(repository: str) -> bool:
    return repository.startswith("timm/")


def _from_plugin(plugin: Registration, pretrained: bool) -> Backbone:
    import timm

    if timm.is_model(plugin.name):
        raise UserError(f"{plugin.origin} registers the backbone {plugin.name}, a name that timm has. Choose another.")
    if isinstance(plugin.value, nn.Module):
        network = copy.deepcopy(plugin.value).cpu()
    else:
        network = plugin.value(pretrained=pretrained) if plugin.options["is_pretrained"] else plugin.value()
    if not isinstance(network, nn.Module):
        raise UserError(f"The backbone {plugin.name} must be an nn.Module, not a {type(network).__name__}.")
    return Backbone(network, plugin.options["mean"], plugin.options["std"])


def _from_transformers(name: str, fetches: bool, image_size: int, architecture: Architecture | None) -> Backbone:
    weights = None
    if _is_timms(repository := name.removeprefix(TRANSFORMERS_PREFIX)):
        raise UserError(f"{repository} is in timm's format. Name it {HUB_PREFIX}{repository}.")
    if fetches or architecture is None:
        with _fetching_weights(name, True):
            architecture, weights = transformers_backbone.download(repository)
    with _fetching_weights(name, False):
        network = transformers_backbone.TransformersNetwork(architecture, image_size)
    if fetches and weights:
        network.load_state_dict(weights)
    if weights and not network.is_deterministic(image_size):
        raise UserError(f"{repository} gives an image other features each time, even in evaluation. Choose another.")
    return Backbone(network, tuple(architecture["mean"]), tuple(architecture["std"]), architecture=architecture)


def _from_timm_hub(name: str, fetches: bool, image_size: int, architecture: Architecture | None) -> Backbone:
    import timm

    with _fetching_weights(name, fetches or architecture is None):
        if architecture is None:
            repository = name.removeprefix(HUB_PREFIX)
            try:
                card, model, arguments = timm.models.load_model_config_from_hf(repository)
            except KeyError:
                raise UserError(
                    f"{repository} is not in timm's format. Try {TRANSFORMERS_PREFIX}{repository}."
                ) from None
            card = {key: value for key, value in card.items() if not key.startswith("label_")}
            architecture = {"model": model, "card": card, "arguments": arguments}
        options = {**architecture["arguments"], "num_classes": 0}
        options |= {"img_size": image_size} if architecture["card"].get("fixed_input_size") else {}
        network = timm.create_model(architecture["model"], fetches, dict(architecture["card"]), **options)
    statistics = timm.data.resolve_model_data_config(network)  # type: ignore[attr-defined, no-untyped-call]
    return Backbone(network, tuple(statistics["mean"]), tuple(statistics["std"]), architecture=architecture)


class _PoolTo4x4(nn.AdaptiveAvgPool2d):
    def forward(self, inputs: Tensor) -> Tensor:
        """At 32 px there is nothing to pool, and CUDA has no deterministic kernel for doing so."""
        return inputs if inputs.shape[-2:] == (4, 4) else super().forward(inputs)


def _small_cnn() -> nn.Module:
    network = nn.Sequential()
    for number, (inputs, outputs) in enumerate([(3, 32), (32, 64), (64, 128)], start=1):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        network.add_module(f"block{number}", nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU()))
    network.add_module("pool", nn.Sequential(_PoolTo4x4(4), nn.Flatten()))
    network.add_module("dense", nn.Sequential(nn.Linear(128 * 4 * 4, 64), nn.ReLU()))
    return network


def _from_timm(name: str, pretrained: bool, image_size: int, auxiliary: bool) -> Backbone:
    import timm

    try:
        card = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(f"{name}_*") or timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise UserError(f"timm has no weights named {name!r}. {suggest(name, tags)}") from None
    options: dict[str, Any] = {"img_size": image_size} if card and card.fixed_input_size else {}
    if has_tower := auxiliary and name.partition(".")[0] == "inception_v3":
        options["aux_logits"] = True
    with _fetching_weights(name, pretrained), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element")  # the tower's classifier of no classes
        network = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    statistics = timm.data.resolve_model_data_config(network)  # type: ignore[attr-defined, no-untyped-call]
    if has_tower:
        network.set_submodule("AuxLogits.fc", nn.Identity())
    return Backbone(network, statistics["mean"], statistics["std"], INCEPTION_TOWER_WIDTH if has_tower else 0)


def _from_torchvision(name: str, pretrained: bool, fetches: bool, image_size: int) -> Backbone:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    has_side_outputs = name in ("inception_v3", "googlenet")
    options: dict[str, Any] = {}
    if has_side_outputs and not fetches:
        # Pretrained copies rescale their input, and a saved model is rebuilt without the weights.
        options = {"transform_input": True, "init_weights": not pretrained}
    elif name.startswith("vit_"):
        options = {"image_size": image_size}
    with _fetching_weights(name, fetches):
        network = models.get_model(name, weights=weights if fetches else None, **options)
    if has_side_outputs:
        network.aux_logits = False
        network.AuxLogits = network.aux1 = network.aux2 = None
    if name.startswith("squeezenet"):  # the one family whose classifier is a convolution
        network.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        classifier = [path for path, module in network.named_modules() if isinstance(module, nn.Linear)][-1]
        network.set_submodule(classifier, nn.Identity())
    preset = weights.transforms()
    return Backbone(network, tuple(preset.mean), tuple(preset.std))


@contextmanager
def _fetching_weights(name: str, pretrained: bool) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hubs' clients raise a dozen unrelated types
        if not pretrained:
            raise UserError(f"Could not build the backbone {name}: {error}") from None
        raise UserError(
            f"Could not load pretrained weights for {name}: {error}\n"
            "Check the network, or set backbone.pretrained=false to start from random weights."
        ) from None
