"""The models that relabel images: timm's pretrained models or trained runs, each with its own preprocessing."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cbm_core.config import Precision
from cbm_core.errors import UserError, short_list, suggest
from cbm_core.images.decoding import Pixels
from cbm_core.images.resizing import model_view
from cbm_core.models.precision import autocast
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run, is_mlflow_address
from cbm_core.storage.files import Location, json_digest, to_location
from cbm_core.storage.tensor_files import is_intact_tensor_file, load_tensors, save_tensors, tensors_checksum
from cbm_shards.format.imagenet_classes import timm_classes
from cbm_shards.problems import bullet_list
from cbm_shards.relabel.draws import RANDOM_LABELLER

# The closest models in timm to those in Table 4 of the TRAM paper (Collier et al.). Most have retrained weights, so
# their accuracies differ from the paper's. resnet152 and mnasnet stand in for ResNet152V2 and NASNetMobile.
DEFAULT_MODELS = (
    *("resnetv2_50.a1h_in1k", "resnetv2_101.a1h_in1k", "resnet152.tv_in1k"),
    *("densenet121.tv_in1k", "densenet169.tv_in1k", "densenet201.tv_in1k"),
    *("inception_resnet_v2.tf_in1k", "inception_v3.tf_in1k"),
    *("mobilenetv1_100.ra4_e3600_r224_in1k", "mobilenetv2_100.ra_in1k"),
    *("tf_mobilenetv3_large_100.in1k", "tf_mobilenetv3_small_100.in1k", "mnasnet_100.rmsp_in1k"),
    *("vgg16.tv_in1k", "vgg19.tv_in1k", "legacy_xception.tf_in1k"),
)
IMAGENET_CLASSES = 1000
IMAGENET_ADVICE = "`cbm pack imagenet` gives data all of ImageNet's classes, even if only some occur."
DOWNLOAD_ADVICE = "--random-weights tries the job with no download."


class UnusableModel(UserError):
    """A model cannot label the data. `advice` is shown once, however many models have the same problem."""

    def __init__(self, reason: str, advice: str | None = None) -> None:
        super().__init__(reason)
        self.advice = advice


@dataclass(frozen=True)
class ModelSource:
    """Where a labelling model comes from: a run's folder, or else timm."""

    name: str  # its name as an annotator, which is also timm's name for a model of timm
    run: Location | None = None
    random_weights: bool = False
    staged: Location | None = None  # a copy of its pretrained weights, for workers that cannot reach a model hub


def model_sources(texts: Sequence[str], random_weights: bool) -> list[ModelSource]:
    """Return a source for each of `texts`: a run if it is a folder, a URL or an MLflow address, or else a timm model.

    A sweep's folder stands for its winner. Folders are named by as many of their last parts as it takes to tell them
    apart. With `random_weights`, timm's models are not pretrained.
    """
    folders = {text: to_location(text) for text in texts if "://" in text or Path(text).expanduser().is_dir()}
    depth = 1
    while len({folder.parts[-depth:] for folder in folders.values()}) < len(set(folders.values())):
        depth += 1
    sources = []
    for text in texts:
        if text in folders:
            sources.append(ModelSource("/".join(folders[text].parts[-depth:]), to_location(find_run(text))))
        elif is_mlflow_address(text):
            sources.append(ModelSource(text, to_location(find_run(text))))
        else:
            sources.append(ModelSource(text, None, random_weights))
    return sources


@dataclass(frozen=True)
class CheckedModel:
    """A model that has been loaded once and found usable, with its number of parameters and its weights' checksum."""

    source: ModelSource
    parameters: int
    checksum: str


class LabellingModel(nn.Module):
    """A model that acts as an annotator: it gives log-probabilities in the data's order of classes.

    Classes are matched by name, or by index if the data's classes are named 0, 1, 2 and so on.

    Args:
        source: The model to load.
        classes: The data's classes.
        precision: The precision of its backbone.

    Raises:
        UserError: The model cannot be loaded, or has other classes than the data.
    """

    view_key: Hashable  # equal for models with the same preprocessing, which then share its result
    view: Callable[[Pixels], Pixels]  # resizes and crops a whole image for this model
    order: Tensor  # the model's output for each of the data's classes
    mean: Tensor
    std: Tensor

    def __init__(self, source: ModelSource, classes: Sequence[str], precision: Precision = "fp32") -> None:
        super().__init__()
        self.is_run = source.run is not None
        self.precision = precision
        outputs = self._open_run(source.run) if source.run else self._open_timm(source, classes)
        if set(outputs) == set(classes):
            position = {name: number for number, name in enumerate(outputs)}
            order = [position[name] for name in classes]
        elif list(classes) == [str(number) for number in range(len(outputs))]:
            order = list(range(len(outputs)))
        else:
            unshared = sorted(set(outputs) ^ set(classes))
            raise UnusableModel(
                f"its {len(outputs):,} classes are not the data's {len(classes):,}. "
                f"Only one has {short_list(unshared, 3)}",
                IMAGENET_ADVICE if len(outputs) == IMAGENET_CLASSES else None,
            )
        self.register_buffer("order", torch.tensor(order), persistent=False)
        self.eval().requires_grad_(False)

    def forward(self, views: Tensor) -> Tensor:
        """Return float64 log-probabilities, (B, classes), for a batch of results of `view`, (B, H, W, 3)."""
        image = views.permute(0, 3, 1, 2)
        with autocast(views.device, "fp32" if self.is_run else self.precision):
            logits = self.network(image).label if self.is_run else self.network((image / 255 - self.mean) / self.std)
        log_p: Tensor = logits[:, self.order].double().log_softmax(1)
        return log_p

    def _open_run(self, run: Location) -> Sequence[str]:
        """Load a trained run's network and preprocessing, and return its classes."""
        model = load_model(run)
        if model.schema.label.is_real or not model.predictor.predicts_label:
            raise UserError("it predicts no classes")
        model.predictor.encoder.precision = self.precision
        self.network: nn.Module = model.predictor
        self.view_key = model.config.image_size, model.config.crop_fraction
        self.view = partial(model_view, size=model.config.image_size, crop_fraction=model.config.crop_fraction)
        return model.schema.label.classes

    def _open_timm(self, source: ModelSource, classes: Sequence[str]) -> Sequence[str]:
        """Load a timm model's network and preprocessing, and return its classes."""
        import timm

        data: Any = timm.data
        if ":" not in source.name and not timm.is_model(source.name):
            raise UserError(f"it is neither a run's folder nor in timm. {suggest(source.name, timm.list_pretrained())}")
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(json_digest(source.name), 16))
                options: dict[str, Any] = {"num_classes": len(classes)} if source.random_weights else {}
                fetches = not (source.random_weights or source.staged)
                self.network = timm.create_model(source.name, pretrained=fetches, **options)
        except Exception as error:  # the hubs' clients raise a dozen unrelated types
            cause = str(error).strip().splitlines()[0][:200]
            raise UnusableModel(f"its weights cannot be loaded: {cause}", DOWNLOAD_ADVICE) from None
        if source.staged:
            self.network.load_state_dict(load_tensors(source.staged))
        settings = data.resolve_model_data_config(self.network)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(settings.pop(name)).view(-1, 1, 1))
        self.view_key = str(settings)
        self.view = partial(_timm_view, data.create_transform(**settings, normalize=False))
        return classes if source.random_weights else timm_classes(self.network)


def _timm_view(transform: Callable[[Image.Image], Tensor], pixels: Pixels) -> Pixels:
    """Apply timm's evaluation `transform` to `pixels`, which are first cut to 8 bits."""
    eight_bit = pixels if pixels.dtype == np.uint8 else (pixels >> 8).astype(np.uint8)
    return transform(Image.fromarray(eight_bit)).permute(1, 2, 0).numpy()


def stage_model_weights(folder: Location, card: CheckedModel, classes: Sequence[str]) -> CheckedModel:
    """Save the pretrained weights of the model `card` in `folder`, and return a card that loads them from there.

    A run, or a model with random weights, is returned unchanged. `classes` are the data's.
    """
    if card.source.run or card.source.random_weights:
        return card
    if not is_intact_tensor_file(path := folder / f"{card.checksum}.safetensors"):
        save_tensors(path, LabellingModel(card.source, classes).network.state_dict())
    return replace(card, source=replace(card.source, staged=path))


def check_models(
    sources: Sequence[ModelSource], classes: Sequence[str], report: Callable[[int], None]
) -> list[CheckedModel]:
    """Load each model once, which also downloads it, and return its size and checksum.

    Args:
        sources: The models.
        classes: The data's classes.
        report: Called after each model, with the number checked so far.

    Raises:
        UserError: Some models cannot label the data. The message names all of them.
    """
    names = [RANDOM_LABELLER, *(source.name for source in sources)]
    faults = [f"{name}: two annotators have this name" for name in dict.fromkeys(names) if names.count(name) > 1]
    cards = []
    advice = []
    for done, source in enumerate(sources, start=1):
        try:
            network = LabellingModel(source, classes).network
            size = sum(parameter.numel() for parameter in network.parameters())
            cards.append(CheckedModel(source, size, tensors_checksum(network.state_dict())))
        except UserError as error:
            faults.append(f"{source.name}: {error}")
            if isinstance(error, UnusableModel) and error.advice and error.advice not in advice:
                advice.append(error.advice)
        report(done)
    if faults:
        raise UserError("\n".join([bullet_list("These models cannot label the data", faults), *advice]))
    return cards
