"""Reads images in batches, as a model sees them, and puts the model where it runs fastest."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice, Progress
from cbm_core.gpus import usable_gpus
from cbm_core.images.decoding import Pixels
from cbm_core.images.inputs import model_input
from cbm_core.images.viewing import UnusableImage
from cbm_core.machine import usable_cores
from cbm_core.ranks import Ranks
from cbm_core.saved.model import SavedModel, for_inference, place
from cbm_jobs.prediction.image_sources import ImageSource
from cbm_shards.parallel import run_ahead
from cbm_shards.problems import listing

BATCH_SIZE = 16
ON_THE_CPU = "With CUDA_VISIBLE_DEVICES set to nothing, it runs on the CPU."


def place_for_images(model: SavedModel, with_heads: bool) -> None:
    """Heads that take answers stay on the CPU."""
    ranks = Ranks(device=torch.device("cuda", 0) if usable_gpus() else torch.device("cpu"))
    place(model.predictor if with_heads else model.predictor.encoder, for_inference(model.config, ranks), ranks)


def image_batches(
    model: SavedModel, sources: list[ImageSource], skips: bool, emit: Emit
) -> Iterator[tuple[list[ImageSource], Tensor]]:
    def view(source: ImageSource) -> Pixels | str:
        try:
            return model_input(source.read(), model.config.image_size, model.config.crop_fraction)
        except (UnusableImage, OSError, ValueError) as error:
            return f"{source.name if isinstance(source.name, str) else f'image {source.name}'}: {error}"

    faults, done, device = [], 0, model.predictor.encoder.pixel_mean.device
    parts = (sources[start : start + BATCH_SIZE] for start in range(0, len(sources), BATCH_SIZE))
    for part, views in run_ahead(((part, [partial(view, own) for own in part]) for part in parts), usable_cores(), 1):
        faults += [own for own in views if isinstance(own, str)]
        good = [(source, own) for source, own in zip(part, views, strict=True) if not isinstance(own, str)]
        if good and (skips or not faults):
            yield [source for source, _ in good], torch.from_numpy(np.stack([own for _, own in good])).to(device)
        if len(sources) > BATCH_SIZE:
            emit(Progress("predicting", done := done + len(part), len(sources)))
    if faults:
        text = listing(f"{len(faults):,} of {len(sources):,} images cannot be read", faults, whole=skips)
        if len(faults) == len(sources):
            raise UserError(text)
        if not skips:
            raise UserError(f"{text}\nMend them, or leave them out with --skip-bad-images.")
        emit(Notice(text, warning=True))
