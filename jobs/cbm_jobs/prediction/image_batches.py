"""Reads images in batches for a model, and moves the model to the GPU if there is one."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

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


class ReadBatch(NamedTuple):
    """A batch of images that have been read and resized."""

    sources: list[ImageSource]  # of the images that could be read
    inputs: list[ModelInput]  # one for each of those
    unreadable: list[str]  # for each of the others, its name and the reason


def read_batches(
    model: SavedModel, batches: Iterable[list[ImageSource]], threads: int
) -> Generator[ReadBatch, None, None]:
    """Read and resize the images of `batches` for `model`, on this many `threads`, ahead of the caller."""

    def prepare(source: ImageSource) -> ModelInput | str:
        """Return the model's input, or else the reason why the image cannot be read."""
        try:
            return model.resize_image(source.read())
        except (UnusableImage, OSError, ValueError) as error:
            name = source.name if isinstance(source.name, str) else f"image {source.name}"
            return f"{name}: {error}"

    def prepare_all(sources: list[ImageSource]) -> list[ModelInput | str]:
        return list(map(prepare, sources))

    def tasks_of(batch: list[ImageSource]) -> list[Callable[[], list[ModelInput | str]]]:
        """Return at most one task for each thread, since handing over a task takes as long as a small image."""
        size = math.ceil(len(batch) / threads)
        return [partial(prepare_all, batch[start : start + size]) for start in range(0, len(batch), size)]

    work = ((batch, tasks_of(batch)) for batch in batches)
    for sources, outcomes in run_ahead(work, threads, 1 + threads // BATCH_SIZE):
        batch = ReadBatch([], [], [])
        for source, outcome in zip(sources, chain.from_iterable(outcomes), strict=True):
            if isinstance(outcome, str):
                batch.unreadable.append(outcome)
            else:
                batch.sources.append(source)
                batch.inputs.append(outcome)
        yield batch


def image_batches(
    model: SavedModel, sources: list[ImageSource], skip_bad_images: bool, emit: Emit
) -> Iterator[tuple[list[ImageSource], list[ModelInput]]]:
    """Read and resize images on threads, ahead of the caller.

    Args:
        model: The model that will take the images.
        sources: The images.
        skip_bad_images: Whether to leave out images that cannot be read, with a warning.
        emit: Gets the progress and the warning.

    Yields:
        A batch's sources, and the model's input for each.

    Raises:
        UserError: After all images were tried, as `report_unreadable` does.
    """
    unreadable = []
    done = 0
    batches = (sources[start : start + BATCH_SIZE] for start in range(0, len(sources), BATCH_SIZE))
    for batch in read_batches(model, batches, usable_cores()):
        unreadable += batch.unreadable
        if batch.sources and (skip_bad_images or not unreadable):
            yield batch.sources, batch.inputs
        done += len(batch.sources) + len(batch.unreadable)
        emit(Progress("predicting", done, len(sources)))
    report_unreadable(unreadable, len(sources), skip_bad_images, emit)


def report_unreadable(unreadable: list[str], images: int, skip_bad_images: bool, emit: Emit) -> None:
    """Warn of those of all `images` that are `unreadable`. Raise if they are not to be skipped, or are all there is."""
    if not unreadable:
        return
    text = bullet_list(f"{len(unreadable):,} of {images:,} images cannot be read", unreadable, whole=skip_bad_images)
    if len(unreadable) == images:
        raise UserError(text)
    if not skip_bad_images:
        raise UserError(f"{text}\nFix or remove them, or leave them out with --skip-bad-images.")
    emit(Notice(text, warning=True))
