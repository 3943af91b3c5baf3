"""The models that relabel images: timm's or trained runs, each with its own view of an image."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cbm_core.config import Precision
from cbm_core.errors import UserError, some, suggest
from cbm_core.images.decoding import Pixels
from cbm_core.images.resizing import model_view
from cbm_core.models.precision import autocast
from cbm_core.saved.model import load_model
from cbm_core.storage.files import Location, digest, locate
from cbm_core.storage.tensor_files import is_whole, load_tensors, save_tensors, tensors_checksum
from cbm_shards.format.imagenet_classes import timm_classes
from cbm_shards.problems import listing
from cbm_shards.relabel.draws import RANDOM_LABELLER

# Table 4 of Collier et al., as near as timm comes. resnet152 and mnasnet stand in for ResNet152V2 and NASNetMobile.
TABLE_4 = (
    *("resnetv2_50.a1h_in1k", "resnetv2_101.a1h_in1k", "resnet152.tv_in1k"),
    *("densenet121.tv_in1k", "densenet169.tv_in1k", "densenet201.tv_in1k"),
    *("inception_resnet_v2.tf_in1k", "inception_v3.tf_in1k"),
    *("mobilenetv1_100.ra4_e3600_r224_in1k", "mobilenetv2_100.ra_in1k"),
    *("tf_mobilenetv3_large_100.in1k", "tf_mobilenetv3_small_100.in1k", "mnasnet_100.rmsp_in1k"),
    *("vgg16.tv_in1k", "vgg19.tv_in1k", "legacy_xception.tf_in1k"),
)
ADVICE = {
    "its 1,000 classes": "`cbm pack imagenet` gives data all of ImageNet's classes, even if only some occur.",
    "its weights": "--random-weights tries the job with no download.",
}


@dataclass(frozen=True)
class ModelSource:
    name: str  # as an annotator
    run: Location | None = None
    random_weights: bool = False
    staged: Location | None = None  # its pretrained weights, for workers that have no route to a model hub


def model_sources(texts: Sequence[str], random_weights: bool) -> list[ModelSource]:
    """Runs are named by as many of their last folders as it takes to tell them apart."""
    runs = {text: locate(text) for text in texts if "://" in text or Path(text).expanduser().is_dir()}
    depth = next(d for d in count(1) if len({run.parts[-d:] for run in runs.values()}) == len({*runs.values()}))
    return [
        ModelSource("/".join(runs[text].parts[-depth:]), runs[text])
        if text in runs
        else ModelSource(text, None, random_weights)
        for text in texts
    ]


@dataclass(frozen=True)
class ModelCard:
    source: ModelSource
    parameters: int
    checksum: str


class AnnotatorModel(nn.Module):
    """From a batch of its views to log-probabilities, in the data's order of classes."""

    view_key: Hashable  # models with the same one share a view
    view: Callable[[Pixels], Pixels]
    order: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, source: ModelSource, classes: Sequence[str], precision: Precision = "fp32") -> None:
        super().__init__()
        self.is_run, self.precision = source.run is not None, precision
        own = self._open_run(source.run) if source.run else self._open_timm(source, classes)
        if set(own) != set(classes) and list(classes) != list(map(str, range(len(own)))):  # numbers are its indices
            lone = sorted(set(own) ^ set(classes))
            raise UserError(
                f"its {len(own):,} classes are not the data's {len(classes):,}. Only one has {some(lone, 3)}"
            )
        position = {name: number for number, name in enumerate(own)}
        order = [position[name] for name in classes] if set(own) == set(classes) else range(len(own))
        self.register_buffer("order", torch.tensor(order), persistent=False)
        self.eval().requires_grad_(False)

    def forward(self, views: Tensor) -> Tensor:
        image = views.permute(0, 3, 1, 2)
        with autocast(views.device, "fp32" if self.is_run else self.precision):
            logits = self.network(image).label if self.is_run else self.network((image / 255 - self.mean) / self.std)
        log_p: Tensor = logits[:, self.order].double().log_softmax(1)
        return log_p

    def _open_run(self, run: Location) -> Sequence[str]:
        model = load_model(run)
        if model.schema.label.is_real or not model.predictor.predicts_label:
            raise UserError("it predicts no classes")
        model.predictor.encoder.precision = self.precision
        self.network: nn.Module = model.predictor
        self.view_key = model.config.image_size, model.config.crop_fraction
        self.view = partial(model_view, size=model.config.image_size, crop_fraction=model.config.crop_fraction)
        return model.schema.label.classes

    def _open_timm(self, source: ModelSource, classes: Sequence[str]) -> Sequence[str]:
        import timm

        data: Any = timm.data
        if ":" not in source.name and not timm.is_model(source.name):
            raise UserError(f"it is neither a run's folder nor in timm. {suggest(source.name, timm.list_pretrained())}")
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(digest(source.name), 16))
                options: dict[str, Any] = {"num_classes": len(classes)} if source.random_weights else {}
                fetches = not (source.random_weights or source.staged)
                self.network = timm.create_model(source.name, pretrained=fetches, **options)
        except Exception as error:  # the hubs' clients raise a dozen unrelated types
            raise UserError(f"its weights cannot be loaded: {str(error).strip().splitlines()[0][:200]}") from None
        if source.staged:
            self.network.load_state_dict(load_tensors(source.staged))
        settings = data.resolve_model_data_config(self.network)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(settings.pop(name)).view(-1, 1, 1))
        self.view_key = str(settings)
        self.view = partial(_timm_view, data.create_transform(**settings, normalize=False))
        return classes if source.random_weights else timm_classes(self.network)


def _timm_view(transform: Callable[[Image.Image], Tensor], pixels: Pixels) -> Pixels:
    eight_bit = pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)
    return transform(Image.fromarray(eight_bit)).permute(1, 2, 0).numpy()


def staged_in(folder: Location, card: ModelCard, classes: Sequence[str]) -> ModelCard:
    if card.source.run or card.source.random_weights:
        return card
    if not is_whole(path := folder / f"{card.checksum}.safetensors"):
        save_tensors(path, AnnotatorModel(card.source, classes).network.state_dict())
    return replace(card, source=replace(card.source, staged=path))


def check_models(
    sources: Sequence[ModelSource], classes: Sequence[str], report: Callable[[int], None]
) -> list[ModelCard]:
    """Open each model once, which also downloads it, and name every one that will not do."""
    names = [RANDOM_LABELLER, *(source.name for source in sources)]
    faults = [f"{name}: two annotators have this name" for name in dict.fromkeys(names) if names.count(name) > 1]
    cards = []
    for done, source in enumerate(sources, start=1):
        try:
            network = AnnotatorModel(source, classes).network
            size = sum(parameter.numel() for parameter in network.parameters())
            cards.append(ModelCard(source, size, tensors_checksum(network.state_dict())))
        except UserError as error:
            faults.append(f"{source.name}: {error}")
        report(done)
    if faults:
        advice = [text for sign, text in ADVICE.items() if any(sign in fault for fault in faults)]
        raise UserError("\n".join([listing("These models cannot label the data", faults), *advice]))
    return cards
