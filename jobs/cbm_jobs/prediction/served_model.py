"""A model that answers batches of images, each with its own corrections, as `cbm predict` would."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from cbm_core.answers.answer_file import check_use, has_answer_model
from cbm_core.answers.answer_model import Answers
from cbm_core.answers.concept_values import encode_corrections, named_corrections, parse_corrections
from cbm_core.answers.uses import USES, as_evidence
from cbm_core.errors import UserError, check_choice
from cbm_core.gpus import explaining_memory
from cbm_core.images.inputs import model_input, pixels_of
from cbm_core.images.uploads import checked_upload
from cbm_core.images.viewing import UnusableImage
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import load_model
from cbm_core.storage.files import PathLike, locate
from cbm_jobs.prediction.image_batches import place_for_images
from cbm_jobs.prediction.results import Reader, Result, Said


class Case(NamedTuple):
    pixels: NDArray[Any]
    said: Said
    explains: bool


class ServedModel:
    def __init__(self, run: PathLike, use: str | None = None) -> None:
        """`use` is how corrections count in a request that does not say. By default they are evidence."""
        model = load_model(run)
        self.name, self.model, self.use = locate(run).name, model, use or "evidence"
        self.evidence = None
        if use == "evidence" or has_answer_model(model, run):
            self.evidence = as_evidence(model.answer_model, model.predictor, model.schema)
        self.takes_corrections = self.evidence is not None or isinstance(model.predictor, Correctable)
        self._reader = Reader(model, self.evidence, lists_answers=False, maps=False)
        place_for_images(model, with_heads=not self._reader.has_heads_on_cpu)
        self.device = model.predictor.encoder.pixel_mean.device
        blank = np.zeros((3, model.config.image_size, model.config.image_size), np.float32)
        self.answer([Case(blank, self.said("", 1)[0], True)])  # so that a server that is up can answer

    def pixels(self, name: str, content: bytes) -> NDArray[Any]:
        try:
            whole = pixels_of(checked_upload(name, content), self.model.image_reading, self.model.bit_depth)
        except (UnusableImage, OSError, ValueError) as error:
            raise UserError(f"{name} cannot be read: {error}.") from None
        return model_input(whole, self.model.config.image_size, self.model.config.crop_fraction)

    def said(self, corrections: str, images: int, use: str | None = None) -> list[Said]:
        """What is said of each image, from a JSON object for all of them, or a list with one for each."""
        check_choice("use", use := use or self.use, USES)
        given = parse_corrections(corrections)
        each = given if isinstance(given, list) else [given] * images
        if len(each) != images or not all(isinstance(values, dict | None) for values in each):
            raise UserError(f"corrections must be an object of concepts and values, or a list of {images} of those.")
        if any(each):
            check_use(self.model, use)
            if use == "evidence" and self.evidence is None:
                raise UserError("The run has no model of how people answer. `cbm intervene RUN` writes one.")
        coded = (encode_corrections(named_corrections(values), self.model.schema.concepts) for values in each)
        return [Said(Answers(codes), is_asked, is_what_if=use == "override") for codes, is_asked in coded]

    @explaining_memory("Lower --batch-size.")
    @torch.no_grad()
    def answer(self, cases: Sequence[Case]) -> list[Result]:
        pixels = torch.from_numpy(np.stack([case.pixels for case in cases])).to(self.device)
        return [
            result_given(case.said, case.explains)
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
