"""Reads images in batches for a model, and moves the model to the GPU if there is one."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice, Progress
from cbm_core.gpus import count_usable_gpus
from cbm_core.images.viewing import UnusableImage
from cbm_core.inference.engine import ModelInput
from cbm_core.machine import usable_cores
from cbm_core.ranks import Ranks
from cbm_core.saved.model import SavedModel, move_to_device, with_inference_precision
from cbm_jobs.prediction.image_sources import ImageSource
from cbm_shards.parallel import run_ahead
from cbm_shards.problems import bullet_list

BATCH_SIZE = 16
OUT_OF_MEMORY_ADVICE = "With CUDA_VISIBLE_DEVICES set to nothing, it runs on the CPU."


def move_to_fastest_device(model: SavedModel, with_heads: bool) -> None:
    """Move the encoder of `model` to the first GPU if there is one, and set its precision for predicting.

    The heads move too if `with_heads` is true. Heads that take answers or give maps must stay on the CPU.
    """
    ranks = Ranks(device=torch.device("cuda", 0) if count_usable_gpus() else torch.device("cpu"))
    move_to_device(
        model.predictor if with_heads else model.predictor.encoder, with_inference_precision(model.config, ranks), ranks
    )


def image_batches(
    model: SavedModel, sources: list[ImageSource], skip_bad_images: bool, emit: Emit
) -> Iterator[tuple[list[ImageSource], Tensor]]:
    """Read and resize images on threads, one batch ahead of the caller.

    Args:
        model: The model that will take the images.
        sources: The images.
        skip_bad_images: Whether to leave out images that cannot be read, with a warning.
        emit: Gets the progress and the warning.

    Yields:
        A batch's sources, and their pixels as (images, 3, size, size) on the model's device.

    Raises:
        UserError: After all images were tried, if any cannot be read and is not to be skipped, or if none can be read.
    """

    def prepare(source: ImageSource) -> ModelInput | str:
        """Return the model's input, or else the reason why the image cannot be read."""
        try:
            return model.resize_image(source.read())
        except (UnusableImage, OSError, ValueError) as error:
            name = source.name if isinstance(source.name, str) else f"image {source.name}"
            return f"{name}: {error}"

    errors = []
    done = 0
    batches = (sources[start : start + BATCH_SIZE] for start in range(0, len(sources), BATCH_SIZE))
    work = ((batch, [partial(prepare, source) for source in batch]) for batch in batches)
    for batch, outcomes in run_ahead(work, usable_cores(), 1):
        readable = []
        inputs = []
        for source, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, str):
                errors.append(outcome)
            else:
                readable.append(source)
                inputs.append(outcome)
        if readable and (skip_bad_images or not errors):
            yield readable, torch.from_numpy(np.stack(inputs)).to(model.device)
        done += len(batch)
        if len(sources) > BATCH_SIZE:
            emit(Progress("predicting", done, len(sources)))
    if errors:
        text = bullet_list(f"{len(errors):,} of {len(sources):,} images cannot be read", errors, whole=skip_bad_images)
        if len(errors) == len(sources):
            raise UserError(text)
        if not skip_bad_images:
            raise UserError(f"{text}\nFix or remove them, or leave them out with --skip-bad-images.")
        emit(Notice(text, warning=True))
