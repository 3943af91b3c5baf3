"""What calling a loaded model returns."""

import warnings
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbm_core.answers.answer_file import TrainedModel, answer_model_notice, check_use
from cbm_core.answers.answer_model import AnswerModel, Answers
from cbm_core.answers.concept_values import encode_corrections, named_corrections
from cbm_core.errors import UserError
from cbm_core.images.inputs import Images, image_list, is_path, model_input, pixels_of
from cbm_core.images.viewing import UnusableImage
from cbm_core.inference.forward import conclude, see
from cbm_core.models.concepts import ConceptLayout
from cbm_core.schema import ImageReading, Schema, unit_names
from cbm_core.storage.files import Location

BATCH_SIZE = 16


class LoadedModel(TrainedModel, Protocol):
    """What is needed here of a `SavedModel`, which imports this module."""

    @property
    def image_reading(self) -> ImageReading: ...
    @property
    def bit_depth(self) -> int | None: ...
    @property
    def folder(self) -> Location | None: ...
    @property
    def answer_model(self) -> AnswerModel: ...


class Outputs(NamedTuple):
    """Each has a row for each image, or is None if the model has no such output."""

    labels: list[Any] | None  # class names, or values in the label's own units
    probabilities: pd.DataFrame | None  # a column for each class
    concepts: pd.DataFrame | None  # probabilities, and real concepts in their own units


@torch.no_grad()
def outputs_for(model: LoadedModel, images: Images, corrections: Any, answers: Any) -> Outputs:
    """The model's predictions for `images`, with `corrections` as overrides or `answers` as evidence."""
    predictor, schema = model.predictor, model.schema
    if corrections is not None and answers is not None:
        raise UserError("Give either corrections, which replace the concepts, or people's answers.")
    if not (each := image_list(images)):
        raise UserError("There are no images in an empty list.")
    index = images.index if isinstance(images, pd.Series) else None
    rows = _rows_of_values(corrections if answers is None else answers, len(each), index)
    device, answer_model = predictor.encoder.pixel_mean.device, None
    if answers is not None:
        answer_model = model.answer_model.to(device)
        if notice := answer_model_notice(answer_model, model.folder):
            warnings.warn(notice, stacklevel=4)
    elif any(rows):
        check_use(model, "override")
    codes = torch.cat([encode_corrections(row, schema.concepts).codes for row in rows]).expand(len(each), -1)
    layout = ConceptLayout(schema.concepts).to(device) if predictor.predicts_concepts else None

    labels, units = [], []
    for start in range(0, len(each), BATCH_SIZE):
        views = [_view(image, start + n, model) for n, image in enumerate(each[start : start + BATCH_SIZE])]
        seen = see(predictor, torch.from_numpy(np.stack(views)).to(device))
        found = conclude(predictor, layout, seen, Answers(codes[start : start + BATCH_SIZE].to(device)), answer_model)
        if found.label is not None:
            labels.append(found.label.cpu())
        if found.units is not None:
            units.append(found.units.cpu())

    concepts = _concept_table(torch.cat(units), schema, index) if units else None
    if not labels or schema.label.is_real:
        return Outputs(torch.cat(labels).tolist() if labels else None, None, concepts)
    probabilities = pd.DataFrame(torch.cat(labels).double().softmax(1).numpy(), index, list(schema.label.classes))
    return Outputs(probabilities.idxmax(axis=1).tolist(), probabilities, concepts)


def _rows_of_values(values: Any, count: int, index: Any) -> list[dict[str, object]]:
    """One dict for all of the `count` images, or one for each. `index` is that of a Series of images."""
    if isinstance(values, pd.DataFrame):
        if index is not None and not values.index.equals(index):
            raise UserError("The Series of images and the DataFrame of values must have the same index.")
        values = [row for _, row in values.astype(object).iterrows()]
    if not isinstance(values, list) or any(isinstance(row, str) for row in values):
        return [named_corrections(values)]
    if len(values) != count:
        raise UserError(f"There are {count:,} images, and values of concepts for {len(values):,}. Give a row for each.")
    return [named_corrections(row) for row in values]


def _view(image: Any, position: int, model: LoadedModel) -> Any:
    try:
        pixels = pixels_of(image, model.image_reading, model.bit_depth)
        return model_input(pixels, model.config.image_size, model.config.crop_fraction)
    except (UnusableImage, OSError, ValueError) as error:
        raise UserError(f"{image if is_path(image) else f'Image {position}'} cannot be read: {error}.") from None


def _concept_table(units: Tensor, schema: Schema, index: Any) -> pd.DataFrame:
    owners = [concept for concept in schema.concepts for _ in range(concept.width)]
    names = unit_names(schema.concepts)
    return pd.DataFrame(units.double().numpy() * [c.std for c in owners] + [c.mean for c in owners], index, names)
