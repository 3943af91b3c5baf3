"""A model that answers batches of images, each with its own corrections, as `cbm predict` would."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.evaluation.corrections import encode_corrections
from cbm_core.evaluation.uses import as_evidence
from cbm_core.gpus import explaining_memory
from cbm_core.images.inputs import model_input, pixels_of
from cbm_core.images.uploads import checked_upload
from cbm_core.images.viewing import UnusableImage
from cbm_core.models.answers import Answers
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.answers import check_use, load_answer_model
from cbm_core.saved.model import load_model
from cbm_core.storage.files import PathLike, locate
from cbm_jobs.inference.image_batches import place_for_images
from cbm_jobs.inference.results import Reader, Result, Said


class Case(NamedTuple):
    pixels: NDArray[Any]
    codes: Tensor
    explains: bool


class ServedModel:
    def __init__(self, run: PathLike, use: str) -> None:
        self.name, self.use, self.model = locate(run).name, use, load_model(run)
        model, evidence = self.model, None
        if use != "override":
            check_use(model, use)
            evidence = as_evidence(load_answer_model(model, run), model.predictor, model.schema)
        self.takes_corrections = evidence is not None or isinstance(model.predictor, Correctable)
        self._reader = Reader(model, evidence, lists_answers=evidence is not None, maps=False)
        place_for_images(model, with_heads=not self._reader.has_heads_on_cpu)
        self.device = model.predictor.encoder.pixel_mean.device
        blank = np.zeros((3, model.config.image_size, model.config.image_size), np.float32)
        self.answer([Case(blank, self.codes("", 1)[0], True)])  # so that a server that is up can answer

    def pixels(self, name: str, content: bytes) -> NDArray[Any]:
        try:
            whole = pixels_of(checked_upload(name, content), self.model.as_viewed)
        except (UnusableImage, OSError, ValueError) as error:
            raise UserError(f"{name} cannot be read: {error}.") from None
        return model_input(whole, self.model.config.image_size, self.model.config.crop_fraction)

    def codes(self, corrections: str, images: int) -> list[Tensor]:
        """From a JSON object for all the images, or a list with one for each."""
        try:
            given = json.loads(corrections.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise UserError(f"corrections is not JSON: {error}.") from None
        each = given if isinstance(given, list) else [given] * images
        if len(each) != images or not all(isinstance(own, dict | None) for own in each):
            raise UserError(f"corrections must be an object of concepts and values, or a list of {images} of those.")
        if any(each):
            check_use(self.model, self.use)
        known = ({name: value for name, value in (own or {}).items() if value is not None} for own in each)
        return [encode_corrections(own, self.model.schema.concepts) for own in known]

    @explaining_memory("Lower --batch-size.")
    @torch.no_grad()
    def answer(self, cases: Sequence[Case]) -> list[Result]:
        pixels = torch.from_numpy(np.stack([case.pixels for case in cases])).to(self.device)
        return [
            result_given(Said(Answers(case.codes), ~case.codes.isnan()), case.explains)
            for case, result_given in zip(cases, self._reader.read(pixels), strict=True)
        ]

    def description(self) -> dict[str, Any]:
        schema, shown = self.model.schema, {"name", "kind", "group", "categories", "labelled_by"}
        concepts = schema.concepts if self.takes_corrections or self.model.predictor.predicts_concepts else ()
        return {
            "name": self.name,
            "method": self.model.config.method.name,
            "label": schema.label.name,
            "classes": list(schema.label.classes),
            "concepts": [concept.model_dump(mode="json", include=shown) for concept in concepts],
            "use": self.use if self.takes_corrections else None,
        }
