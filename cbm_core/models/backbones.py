"""Builds a backbone from its name: a network of timm, torchvision, a hub or a plug-in, or `small-cnn`."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from cbm_core.config import EMBEDDINGS, SMALL_CNN, BackboneConfig
from cbm_core.errors import UserError, short_list, suggest
from cbm_core.models import transformers_backbone
from cbm_core.models.transformers_backbone import Architecture
from cbm_core.plugins.registry import Registration, find_plugin, unknown_name_error
from cbm_core.storage.tensor_files import Tensors

TORCHVISION_PREFIX = "torchvision/"
HUB_PREFIX = "hf-hub:"
TRANSFORMERS_PREFIX = "transformers:"
INCEPTION_TOWER_WIDTH = 768


class Backbone(NamedTuple):
    """A network that gives one vector for each image, and the pixel statistics that it expects."""

    network: nn.Module  # normalised images to (B, D) features
    mean: tuple[float, ...]
    std: tuple[float, ...]
    auxiliary_width: int = 0  # while `network.aux_logits` is set, it also returns features of this width
    architecture: Architecture | None = None  # a hub's description of the network, to build it again offline


def create_backbone(
    config: BackboneConfig,
    image_size: int,
    fetch_weights: bool = True,
    weights: Tensors | None = None,
    architecture: Architecture | None = None,
) -> Backbone:
    """Build the backbone that a config names, without its classifier.

    Given `weights` and `architecture`, it needs no download, and draws the same random numbers as with one.

    Args:
        config: The keys `backbone.*`.
        image_size: The side of the images. Vision transformers are built for it.
        fetch_weights: Whether to download pretrained weights, if the config asks for them. Use False if the weights are
            about to be replaced, as when a saved model is opened.
        weights: A state dict to load, in place of a download.
        architecture: A hub's description of the network, from an earlier `Backbone`.

    Returns:
        The network, and the pixel statistics that it expects.

    Raises:
        UserError: The name is unknown, or the pretrained weights cannot be loaded.
    """
    name = config.name
    pretrained = config.pretrained and fetch_weights
    download_weights = pretrained and weights is None
    if name == SMALL_CNN:
        backbone = Backbone(_small_cnn(), (0.5,) * 3, (0.25,) * 3)
    elif name == EMBEDDINGS:
        backbone = Backbone(nn.Identity(), (0.0,) * 3, (1.0,) * 3)
    elif plugin := find_plugin("backbone", name):
        backbone = _from_plugin(plugin, download_weights)
    elif name.startswith(TRANSFORMERS_PREFIX):
        backbone = _from_transformers(name, download_weights, image_size, architecture)
    elif name.startswith(HUB_PREFIX):
        backbone = _from_timm_hub(name, download_weights, image_size, architecture)
    else:
        backbone = _from_library(name, pretrained, download_weights, image_size, config.has_auxiliary_head)
    if weights is not None:
        backbone.network.load_state_dict(weights)
    return backbone


def _from_library(name: str, pretrained: bool, download_weights: bool, image_size: int, auxiliary: bool) -> Backbone:
    """Build a model of timm or else of torchvision. If neither has `name`, raise a UserError with suggestions."""
    # Imported here because they take seconds, and a config check needs neither.
    import timm
    import torchvision

    if timm.is_model(name):
        return _from_timm(name, download_weights, image_size, auxiliary)
    torchvision_names = torchvision.models.list_models(torchvision.models)
    if name.removeprefix(TORCHVISION_PREFIX) in torchvision_names:
        return _from_torchvision(name.removeprefix(TORCHVISION_PREFIX), pretrained, download_weights, image_size)
    if "/" in name and not name.startswith(TORCHVISION_PREFIX):
        hint = f"{HUB_PREFIX}{name}"
        if not _is_timm_repository(name):
            hint = f"{TRANSFORMERS_PREFIX}{name}, or for a model in timm's format {hint}"
        raise UserError(f"Unknown backbone {name!r}. Did you mean {hint}?")
    words = re.findall(r"[a-z]+|[0-9]+", name.lower())
    pattern = f"(^|[_.]){'_?'.join(words)}"
    if words and (similar := [model for model in timm.list_pretrained() if re.search(pattern, model)]):
        small_first = sorted(similar, key=lambda model: (not re.search("tiny|small", model), len(model)))
        raise UserError(f"Unknown backbone {name!r}. These have it in their names: {short_list(small_first, 5)}.")
    known = [SMALL_CNN, *timm.list_models(), *(TORCHVISION_PREFIX + other for other in torchvision_names)]
    raise unknown_name_error("backbone", name, known)


def _is_timm_repository(repository: str) -> bool:
    return repository.startswith("timm/")


def _from_plugin(plugin: Registration, pretrained: bool) -> Backbone:
    """Copy the module that `plugin` registered, or build one with the class or function that it registered."""
    import timm

    if timm.is_model(plugin.name):
        raise UserError(f"{plugin.origin} registers the backbone {plugin.name}, a name that timm has. Choose another.")
    if isinstance(plugin.value, nn.Module):
        network = copy.deepcopy(plugin.value).cpu()
    elif plugin.options["is_pretrained"]:
        network = plugin.value(pretrained=pretrained)
    else:
        network = plugin.value()
    if not isinstance(network, nn.Module):
        raise UserError(f"The backbone {plugin.name} must be an nn.Module, not a {type(network).__name__}.")
    return Backbone(network, plugin.options["mean"], plugin.options["std"])


def _from_transformers(
    name: str, download_weights: bool, image_size: int, architecture: Architecture | None
) -> Backbone:
    """Build the backbone `transformers:REPOSITORY`. Without an `architecture`, that is downloaded first."""
    weights = None
    if _is_timm_repository(repository := name.removeprefix(TRANSFORMERS_PREFIX)):
        raise UserError(f"{repository} is in timm's format. Name it {HUB_PREFIX}{repository}.")
    if download_weights or architecture is None:
        with _explain_failure(name, True):
            architecture, weights = transformers_backbone.download(repository)
    with _explain_failure(name, False):
        network = transformers_backbone.TransformersNetwork(architecture, image_size)
    if download_weights and weights:
        network.load_state_dict(weights)
    if weights and not network.is_deterministic(image_size):
        raise UserError(f"{repository} gives an image other features each time, even in evaluation. Choose another.")
    return Backbone(network, tuple(architecture["mean"]), tuple(architecture["std"]), architecture=architecture)


def _from_timm_hub(name: str, download_weights: bool, image_size: int, architecture: Architecture | None) -> Backbone:
    """Build the backbone `hf-hub:REPOSITORY`. Without an `architecture`, that is downloaded first."""
    import timm

    with _explain_failure(name, download_weights or architecture is None):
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
        if architecture["card"].get("fixed_input_size"):
            options["img_size"] = image_size
        network = timm.create_model(architecture["model"], download_weights, dict(architecture["card"]), **options)
    statistics = timm.data.resolve_model_data_config(network)  # type: ignore[attr-defined, no-untyped-call]
    return Backbone(network, tuple(statistics["mean"]), tuple(statistics["std"]), architecture=architecture)


class _PoolTo4x4(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling to a 4×4 map."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Average-pool to 4×4, unless the map has that size already, as it has at 32 px.

        Skipping the pooling matters, because CUDA has no deterministic kernel for it.
        """
        return inputs if inputs.shape[-2:] == (4, 4) else super().forward(inputs)


def _small_cnn() -> nn.Module:
    """Build `small-cnn`: three convolutions and 64 features, for CPUs and tests."""
    network = nn.Sequential()
    for number, (inputs, outputs) in enumerate([(3, 32), (32, 64), (64, 128)], start=1):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        network.add_module(f"block{number}", nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU()))
    network.add_module("pool", nn.Sequential(_PoolTo4x4(4), nn.Flatten()))
    network.add_module("dense", nn.Sequential(nn.Linear(128 * 4 * 4, 64), nn.ReLU()))
    return network


def _from_timm(name: str, pretrained: bool, image_size: int, auxiliary: bool) -> Backbone:
    """Build one of timm's models. With `auxiliary`, Inception v3 keeps its auxiliary tower."""
    import timm

    try:
        card = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(f"{name}_*") or timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise UserError(f"timm has no weights named {name!r}. {suggest(name, tags)}") from None
    options: dict[str, Any] = {"img_size": image_size} if card and card.fixed_input_size else {}
    if has_auxiliary_head := auxiliary and name.partition(".")[0] == "inception_v3":
        options["aux_logits"] = True
    with _explain_failure(name, pretrained), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Initializing zero-element")  # the tower's classifier has no classes
        network = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    statistics = timm.data.resolve_model_data_config(network)  # type: ignore[attr-defined, no-untyped-call]
    if has_auxiliary_head:
        network.set_submodule("AuxLogits.fc", nn.Identity())
    return Backbone(network, statistics["mean"], statistics["std"], INCEPTION_TOWER_WIDTH if has_auxiliary_head else 0)


def _from_torchvision(name: str, pretrained: bool, download_weights: bool, image_size: int) -> Backbone:
    """Build one of torchvision's classifiers, without its last layer and any auxiliary outputs."""
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    has_side_outputs = name in ("inception_v3", "googlenet")
    options: dict[str, Any] = {}
    if has_side_outputs and not download_weights:
        # With downloaded weights, these models rescale their input. They must do so without a download too, since
        # that is how a saved model is rebuilt.
        options = {"transform_input": True, "init_weights": not pretrained}
    elif name.startswith("vit_"):
        options = {"image_size": image_size}
    with _explain_failure(name, download_weights):
        network = models.get_model(name, weights=weights if download_weights else None, **options)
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
def _explain_failure(name: str, is_download: bool) -> Iterator[None]:
    """Turn any error in this block into a UserError about the backbone `name`, and its download if `is_download`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hubs' clients raise a dozen unrelated types
        if not is_download:
            raise UserError(f"Could not build the backbone {name}: {error}") from None
        raise UserError(
            f"Could not load pretrained weights for {name}: {error}\n"
            "Check the network. Without one, train once with this backbone on a machine that has one. Then copy that "
            "machine's ~/.cache/huggingface here, and set HF_HUB_OFFLINE=1. To start from random weights, which need "
            "far more images, set backbone.pretrained=false."
        ) from None
