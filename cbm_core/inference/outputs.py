"""Calling a loaded model: takes images and values of concepts as Python has them, and returns tables."""

import warnings
from typing import Any, NamedTuple

import pandas as pd

from cbm_core.answers.answer_file import check_use, weak_answer_model_warning
from cbm_core.answers.concept_values import values_as_dict
from cbm_core.answers.evidence import UseName
from cbm_core.errors import UserError
from cbm_core.images.inputs import Images, image_list, is_path
from cbm_core.images.vectors import vector_list
from cbm_core.inference.engine import InferenceEngine, LoadedModel
from cbm_core.inference.results import ImageResult, concept_units
from cbm_core.schema import Schema, unit_names

BATCH_SIZE = 16


class _OutputTables(NamedTuple):
    labels: list[Any] | None
    probabilities: pd.DataFrame | None
    concepts: pd.DataFrame | None


class Outputs(_OutputTables):
    """What calling a loaded model returns. It unpacks as `labels, probabilities, concepts`.

    Each attribute has a row for each image. Each of the first three is None if the model has no such output.

    Attributes:
        labels: A list of class names, of lists of findings, or of real values. It has None where the model abstains.
        probabilities: A DataFrame with a column for each class or finding.
        concepts: A DataFrame of probabilities, with a column `NAME=CATEGORY` for each category. Real concepts are in
            their own units.
        results: A list of the dicts that `cbm serve` gives. They also hold `unfamiliar`, the next question and any
            explanation.
    """

    results: list[ImageResult]


def call_model(
    model: LoadedModel, images: Images, corrections: Any, answers: Any, explain: bool, min_accuracy: float | None
) -> Outputs:
    """Predict for `images`. `SavedModel.__call__` explains the parameters and the result."""
    if corrections is not None and answers is not None:
        raise UserError("Give either corrections, which replace the concepts, or people's answers.")
    embedding = model.schema.embedding
    index = images.index if isinstance(images, pd.Series | pd.DataFrame) else None
    images = vector_list(images, embedding) if embedding else image_list(images)
    index = index if index is not None and len(index) == len(images) else None  # a Series of numbers is one vector
    if not images:
        raise UserError("There are no images in an empty list.")
    rows = _rows_of_values(corrections if answers is None else answers, len(images), index)
    if answers is None:
        if explain or any(rows):
            check_use(model, "override")
        engine = InferenceEngine(model)
    else:
        engine = InferenceEngine(model, model.answer_model)
        if notice := weak_answer_model_warning(model.answer_model, model.folder):
            warnings.warn(notice, stacklevel=3)
    use: UseName = "override" if answers is None else "evidence"
    queries = [engine.create_query(row, use, explain, min_accuracy) for row in rows]
    if len(queries) == 1:
        queries *= len(images)

    results = []
    noun = "Row" if embedding else "Image"
    for start in range(0, len(images), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        inputs = [
            model.prepare_image(image, str(image) if is_path(image) else f"{noun} {position}")
            for position, image in enumerate(images[batch], start)
        ]
        results += engine.predict(inputs, queries[batch])
    return _as_outputs(results, model.schema, index)


def _rows_of_values(values: Any, count: int, index: Any) -> list[dict[str, object]]:
    """Return one dict of values for all of the `count` images, or one for each. `index` is that of the images."""
    if isinstance(values, pd.DataFrame):
        if index is not None and not values.index.equals(index):
            raise UserError("The Series of images and the DataFrame of values must have the same index.")
        values = [row for _, row in values.astype(object).iterrows()]
    if not isinstance(values, list) or any(isinstance(row, str) for row in values):
        return [values_as_dict(values)]
    if len(values) != count:
        raise UserError(f"There are {count:,} images, and values of concepts for {len(values):,}. Give a row for each.")
    return [values_as_dict(row) for row in values]


def _as_outputs(results: list[ImageResult], schema: Schema, index: Any) -> Outputs:
    """Return the results together with their tables, whose rows get `index`."""
    labels = probabilities = concepts = None
    if "label" in results[0]:
        labels = [result["label"] for result in results]
    if "probabilities" in results[0]:
        probabilities = pd.DataFrame([result["probabilities"] for result in results], index, list(schema.label.names))
    if "concepts" in results[0]:
        concepts = pd.DataFrame([concept_units(result) for result in results], index, unit_names(schema.concepts))
    outputs = Outputs(labels, probabilities, concepts)
    outputs.results = results
    return outputs
