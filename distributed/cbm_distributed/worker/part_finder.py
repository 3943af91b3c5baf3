"""The stage that fits an encoder's part finder to the data's clicked images."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbm_core.events import Notice
from cbm_core.images.resizing import view_in_image
from cbm_core.models.encoder import Encoder
from cbm_core.parts.encoder import PartEncoder
from cbm_core.parts.fitting import fit_finder
from cbm_core.parts.names import names_a_side
from cbm_core.storage.files import json_digest
from cbm_core.storage.stages import Stage
from cbm_core.storage.tensor_files import load_tensors, save_tensors
from cbm_distributed.worker.stage_data import StageData
from cbm_shards.loading.loader import JobLoader

VERSION = 1
FEW_FOUND = 0.7  # a share of the clicked parts


def set_part_finder(encoder: PartEncoder, data: StageData) -> None:
    """Give `encoder` the finder of the stage's `data`, after fitting it if it is not stored. Every rank must call this.

    Only the leader fits it, so that all ranks find the same spots.
    """
    dataset, worker = data.dataset, data.worker
    inputs = {
        "version": VERSION,
        "images": dataset.split("train").images_fingerprint,
        "parts": dataset.schema.parts,
        "clicks": json_digest([image.model_dump(mode="json") for image in dataset.manifest.clicked]),
        "weights": Encoder.checksum(encoder),
        "pixels": [encoder.pixel_mean.tolist(), encoder.pixel_std.tolist()],
        "image_size": data.config.image_size,
        "crop_fraction": data.config.crop_fraction,
    }
    stage = Stage(data.store, "part-finder", inputs)
    path = stage.folder / "weights.safetensors"

    def build() -> dict[str, Any]:
        if not worker.ranks.is_leader:
            return {}
        may_mirror = not any(map(names_a_side, dataset.schema.parts))
        share_found = fit_finder(encoder.eval(), *_clicked_images(data), may_mirror, worker.emit)
        save_tensors(path, encoder.finder.state_dict())
        text = f"In clicked images that it has not learnt from, the model finds {share_found:.0%} of the parts."
        advice = " Click more images, and click each part at the same place." if share_found < FEW_FOUND else ""
        worker.emit(Notice(text + advice, warning=bool(advice)))
        return {"share_found": share_found}

    encoder.finder.load_state_dict(stage.ensure(build, lambda _: load_tensors(path), worker.ranks, worker.emit))


def _clicked_images(data: StageData) -> tuple[Tensor, Tensor]:
    """Return the clicked images as the model sees them, and the clicks in that view, as `fit_finder` takes them."""
    config, parts, clicked = data.config, data.dataset.schema.parts, data.dataset.manifest.clicked
    samples = data.dataset.stored_samples("train")
    positions = np.array([image.sample for image in clicked])
    view = {"image_size": config.image_size, "crop_fraction": config.crop_fraction}
    loader = JobLoader(samples, torch.device("cpu"), None, None, batch_size=len(clicked), threads=1, **view)
    (pixels,) = (batch.image.clone() for batch in loader.read([positions]))
    most = max(len(points) for image in clicked for points in image.clicks.values())
    clicks = torch.full((len(clicked), len(parts), most, 2), torch.nan)
    for of_image, image, width, height in zip(clicks, clicked, *samples.upright_sizes(positions), strict=True):
        corner, size = torch.tensor(view_in_image(int(width), int(height), config.crop_fraction)).chunk(2)
        for part, points in image.clicks.items():
            of_image[parts.index(part), : len(points)] = (torch.tensor(points) - corner) / size
    return pixels, clicks
