"""Measures how fast a worker runs a backbone, to say how long a run will take."""

import time
from typing import NamedTuple

import torch

from cbm_core.config import RunConfig
from cbm_core.models.encoder import Encoder
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import move_to_device
from cbm_distributed.worker.torch_settings import torch_settings

IMAGES_TO_TIME = {"cpu": 8, "cuda": 32}


class BackboneSpeed(NamedTuple):
    """The seconds that all workers together need for one image. Reading the images is not counted."""

    frozen: float  # to compute its features
    evaluation: float  # the same, once the backbone is no longer frozen
    training: float  # for a training step of the whole backbone


def measure_speed(config: RunConfig, worker: Worker) -> BackboneSpeed:
    """Time the backbone of `config` on blank images, with random weights, as this `worker` runs it."""
    device = worker.ranks.device
    pixels = torch.zeros(IMAGES_TO_TIME[device.type], 3, config.image_size, config.image_size, device=device)

    def seconds_for_an_image(encoder: Encoder, trains: bool) -> float:
        for _ in range(2):  # the first call prepares the kernels
            start = time.perf_counter()
            with torch.set_grad_enabled(trains):
                total = encoder.backbone_output(pixels).sum()
            if trains:
                total.backward()
            total.item()  # waits for a GPU
        return (time.perf_counter() - start) / len(pixels) / worker.ranks.size

    with torch_settings(config, worker):
        trainable = config.backbone.model_copy(update={"frozen": False})
        encoder = Encoder(trainable, config.image_size, fetch_weights=False)
        move_to_device(encoder, config, Ranks(device=device))
        training = seconds_for_an_image(encoder, trains=True)
        evaluation = seconds_for_an_image(encoder.eval(), trains=False)
        encoder.freeze()
        return BackboneSpeed(seconds_for_an_image(encoder.eval(), trains=False), evaluation, training)


def describe_duration(seconds: float) -> str:
    """Return an estimate of `seconds` in words, such as "about 3 minutes"."""
    if seconds < 90:
        return "about a minute" if seconds > 40 else "under a minute"
    return f"about {seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"about {seconds / 3600:,.0f} hours"
