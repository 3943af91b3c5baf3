"""The model behind `cbm serve`: a `PredictionService` on the fastest device, with the server's form of requests."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cbm_core.answers.concept_values import parse_corrections
from cbm_core.answers.evidence import UseName
from cbm_core.errors import UserError
from cbm_core.gpus import explain_out_of_memory
from cbm_core.inference.engine import ModelInput, Query
from cbm_core.inference.results import ImageResult
from cbm_core.inference.service import PredictionService
from cbm_core.saved.model import load_model
from cbm_core.storage.files import PathLike, to_location
from cbm_jobs.prediction.image_batches import move_to_fastest_device

DESCRIBED_FIELDS = {"name", "kind", "group", "categories", "labelled_by"}  # of a concept


class ImageRequest(NamedTuple):
    """One image of a request, ready for a batch."""

    image: ModelInput
    query: Query


class ServedModel(PredictionService):
    """A run's model that has been loaded, moved to the GPU if there is one, and tried once."""

    def __init__(self, run: PathLike, use: UseName | None = None, min_accuracy: float | None = None) -> None:
        """`serve` explains the arguments."""
        model = load_model(run)
        move_to_fastest_device(model, with_heads=False)
        super().__init__(model, use)
        self.name = to_location(run).name
        self.min_accuracy = min_accuracy
        first_query = self.create_query(None, min_accuracy=min_accuracy)
        self.promise = first_query.promise
        embedding = model.schema.embedding
        blank = model.resize_image(
            np.zeros(embedding.width, np.float32) if embedding else np.zeros((1, 1, 3), np.uint8)
        )
        self.predict([ImageRequest(blank, first_query)])  # so that a server that has started can answer

    def parse_queries(self, corrections: str, count: int, use: str | None = None, explain: bool = True) -> list[Query]:
        """Return a query for each image of a request.

        Args:
            corrections: JSON: one object of values for all the images, or a list with one for each.
            count: The number of images.
            use: "evidence" or "override", if the request says.
            explain: Whether the results should have explanations.
        """
        parsed = parse_corrections(corrections)
        rows = parsed if isinstance(parsed, list) else [parsed] * count
        if len(rows) != count or not all(isinstance(row, dict | None) for row in rows):
            raise UserError(f"corrections must be an object of concepts and values, or a list of {count} of those.")
        return [self.create_query(row, use, explain, self.min_accuracy) for row in rows]

    @explain_out_of_memory("Lower --batch-size.")
    def predict(self, batch: Sequence[ImageRequest], full_batch: int | None = None) -> list[ImageResult]:
        """Return the result for each image of a `batch`, which may come from several requests."""
        return self.engine.predict([one.image for one in batch], [one.query for one in batch], full_batch)

    def describe(self) -> dict[str, Any]:
        """Return the model's name, method, classes and concepts, and how corrections count by default."""
        schema = self.model.schema
        concepts = schema.concepts if self.takes_corrections or self.model.predictor.predicts_concepts else ()
        fields = DESCRIBED_FIELDS | ({"part"} if self.engine.parts else set())
        return {
            "name": self.name,
            "method": self.model.config.method.name,
            "label": schema.label.name,
            "classes": list(schema.label.classes),
            "concepts": [concept.model_dump(mode="json", include=fields) for concept in concepts],
            "use": (self.use or "evidence") if self.takes_corrections else None,
            **({"findings": self.model.thresholds} if schema.label.findings else {}),
            **({"features": schema.embedding.model_dump(include={"width", "columns"})} if schema.embedding else {}),
            **({"parts": list(self.engine.parts)} if self.engine.parts else {}),
            **({"promise": self.promise.sentence} if self.promise else {}),
        }
