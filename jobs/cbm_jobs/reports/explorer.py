"""What the page needs to redo a bottleneck's label head: its weights, and each image's inputs to it."""

import base64
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cbm_core.evaluation.explanations import REAL_DOUBT
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import SavedModel
from cbm_jobs.reports.pictures import data_url
from cbm_shards.format.dataset import Dataset
from cbm_shards.images.image_reader import ImageReader
from cbm_shards.loading.loader import Loader

LONGEST_SIDE = 512
BATCH_SIZE = 8


@torch.no_grad()
def explorer(model: SavedModel, dataset: Dataset, split: str, count: int) -> dict[str, Any]:
    """The split's first images, which packing drew at random. `dataset` is coded by the model's schema."""
    predictor, config = model.predictor, model.config
    assert isinstance(predictor, Correctable)
    samples = dataset.samples(split)
    samples = samples.take(np.arange(min(count, len(samples))))
    reader, names, images = ImageReader(samples, 1), dataset.image_names(split), []
    options: dict[str, Any] = {"image_size": config.image_size, "crop_fraction": config.crop_fraction}
    for batch in Loader(samples, split, batch_size=BATCH_SIZE, shuffle=False, **options):
        state = predictor.concepts(predictor.encoder(batch.image))
        stated = {"predicted": math.nan, "absent": 0.0, "present": 1.0}
        inputs = {k: predictor.head_inputs(state, torch.full_like(state.logits, unit)) for k, unit in stated.items()}
        units = predictor.probabilities(state.logits, None)
        for n, sample in enumerate(batch.sample.tolist()):
            row = int(torch.searchsorted(batch.owner, n))  # the first, of an image with several
            recorded = batch.concepts[row].tolist() or [math.nan] * len(model.schema.concepts)
            images.append(
                {
                    "name": names[sample].as_py(),
                    "picture": data_url(reader.whole(sample), LONGEST_SIDE),
                    "label": batch.label[row].item(),
                    "recorded": [None if math.isnan(value) else value for value in recorded],
                    "units": _packed(units[n]),
                    **{name: _packed(values[n]) for name, values in inputs.items()},
                }
            )
    layers = [layer for layer in predictor.head.layers if isinstance(layer, nn.Linear)]
    return {
        "label": model.schema.label.model_dump(mode="json"),
        "concepts": [concept.model_dump(mode="json") for concept in model.schema.concepts],
        "layers": [{"weight": _packed(layer.weight), "bias": _packed(layer.bias)} for layer in layers],
        "realDoubt": REAL_DOUBT,
        "images": images,
    }


def _packed(values: Tensor) -> str:
    return base64.b64encode(values.detach().numpy().astype("<f4").tobytes()).decode()
