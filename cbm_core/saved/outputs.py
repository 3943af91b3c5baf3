"""What calling a loaded model returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbm_core.config import RunConfig
from cbm_core.errors import UserError
from cbm_core.evaluation.corrections import encode_corrections
from cbm_core.images.inputs import Images, image_list, is_path, model_input, pixels_of
from cbm_core.images.viewing import UnusableImage
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Predictor
from cbm_core.schema import Schema, unit_names

BATCH_SIZE = 16


class Outputs(NamedTuple):
    """Each has a row for each image, or is None if the model has no such output."""

    labels: list[Any] | None  # class names, or values in the label's own units
    probabilities: pd.DataFrame | None  # a column for each class
    concepts: pd.DataFrame | None  # probabilities, and real concepts in their own units


@torch.no_grad()
def outputs_for(
    predictor: Predictor,
    schema: Schema,
    config: RunConfig,
    as_viewed: bool,
    images: Images,
    corrections: Mapping[str, object],
) -> Outputs:
    if corrections and not isinstance(predictor, Correctable):
        raise UserError(
            f"A {config.method.name} model does not predict its label from concepts, so it takes no corrections."
        )
    if not (each := image_list(images)):
        raise UserError("There are no images in an empty list.")
    device = predictor.encoder.pixel_mean.device
    codes, labels, units = encode_corrections(corrections, schema.concepts).to(device), [], []
    for start in range(0, len(each), BATCH_SIZE):
        views = [_view(image, start + n, config, as_viewed) for n, image in enumerate(each[start : start + BATCH_SIZE])]
        pixels = torch.from_numpy(np.stack(views)).to(device)
        if isinstance(predictor, Correctable):
            state, own = predictor.concepts(predictor.encoder(pixels)), codes.expand(len(views), -1)
            labels.append(predictor.label(state, own).cpu())
            units.append(predictor.probabilities(state.logits, own).cpu())
        else:
            label, logits = predictor(pixels)
            labels += [] if label is None else [label.cpu()]
            units += [] if logits is None else [ConceptLayout(schema.concepts).probabilities(logits.cpu())]

    index = images.index if isinstance(images, pd.Series) else None
    concepts = _concept_table(torch.cat(units), schema, index) if units else None
    if not labels or schema.label.is_real:
        return Outputs(torch.cat(labels).tolist() if labels else None, None, concepts)
    probabilities = pd.DataFrame(torch.cat(labels).double().softmax(1).numpy(), index, list(schema.label.classes))
    return Outputs(probabilities.idxmax(axis=1).tolist(), probabilities, concepts)


def _view(image: Any, position: int, config: RunConfig, as_viewed: bool) -> Any:
    try:
        return model_input(pixels_of(image, as_viewed), config.image_size, config.crop_fraction)
    except (UnusableImage, OSError, ValueError) as error:
        raise UserError(f"{image if is_path(image) else f'Image {position}'} cannot be read: {error}.") from None


def _concept_table(units: Tensor, schema: Schema, index: Any) -> pd.DataFrame:
    owners = [concept for concept in schema.concepts for _ in range(concept.width)]
    names = unit_names(schema.concepts)
    return pd.DataFrame(units.double().numpy() * [c.std for c in owners] + [c.mean for c in owners], index, names)
