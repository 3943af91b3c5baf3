"""Feature extractors by name: timm's, torchvision's and `small-cnn`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from cbm_core.config import SMALL_CNN
from cbm_core.errors import UserError, suggest
from cbm_core.storage.tensor_files import Tensors

TORCHVISION_PREFIX = "torchvision/"
INCEPTION_TOWER_WIDTH = 768


class Backbone(NamedTuple):
    network: nn.Module  # normalised images to (B, D) features
    mean: tuple[float, ...]
    std: tuple[float, ...]
    auxiliary_width: int = 0  # while `network.aux_logits` is set, it also returns features of this width


def create_backbone(
    name: str, pretrained: bool, image_size: int, auxiliary: bool, weights: Tensors | None = None
) -> Backbone:
    """Given the pretrained `weights`, it is the same backbone with no download, and draws as many random numbers."""
    backbone = _create(name, pretrained, image_size, auxiliary, fetches=pretrained and weights is None)
    if weights is not None:
        backbone.network.load_state_dict(weights)
    return backbone


def _create(name: str, pretrained: bool, image_size: int, auxiliary: bool, fetches: bool) -> Backbone:
    if name == SMALL_CNN:
        return Backbone(_small_cnn(), (0.5,) * 3, (0.25,) * 3)
    # Imported here because they take seconds, and a config check needs neither.
    import timm
    import torchvision

    if timm.is_model(name):
        return _from_timm(name, fetches, image_size, auxiliary)
    torchvision_names = torchvision.models.list_models(torchvision.models)
    if name.removeprefix(TORCHVISION_PREFIX) in torchvision_names:
        return _from_torchvision(name.removeprefix(TORCHVISION_PREFIX), pretrained, fetches, image_size)
    known = [SMALL_CNN, *timm.list_models(), *(TORCHVISION_PREFIX + other for other in torchvision_names)]
    raise UserError(f"Unknown backbone {name!r}. {suggest(name.partition('.')[0], known)}")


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
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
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
    except Exception as error:  # the hubs' clients raise a dozen unrelated types
        if not pretrained:
            raise UserError(f"Could not build the backbone {name}: {error}") from None
        raise UserError(
            f"Could not load pretrained weights for {name}: {error}\n"
            "Check the network, or set backbone.pretrained=false to start from random weights."
        ) from None
