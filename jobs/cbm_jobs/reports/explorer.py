"""What the page needs to redo a bottleneck's label head: its weights, and each image's inputs to it."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cbm_core.answers.answer_model import BIN_EDGES, TINY, AnswerModel
from cbm_core.answers.uses import ThroughClasses
from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_core.gpus import explaining_memory
from cbm_core.inference.concept_maps import ConceptMaps
from cbm_core.inference.explanations import REAL_DOUBT, unit_degrees
from cbm_core.inference.rules import are_centred
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import digest
from cbm_core.storage.spreadsheets import FORMULA
from cbm_core.storage.tensor_files import tensors_checksum
from cbm_jobs.prediction.image_batches import ON_THE_CPU, image_batches, place_for_images
from cbm_jobs.prediction.image_sources import ImageSource
from cbm_jobs.reports.page import decimals_for
from cbm_jobs.reports.pictures import data_url

LONGEST_SIDE = 512


@explaining_memory(ON_THE_CPU)
@torch.no_grad()
def explorer(
    model: SavedModel, sources: list[ImageSource], answers: AnswerModel, use: str, skips: bool, emit: Emit
) -> dict[str, Any]:
    """The data for the page's scripts. `use` is how answers count at first, and `skips` leaves out bad images."""
    predictor, schema, images = model.predictor, model.schema, []
    assert isinstance(predictor, Correctable)
    checksum = tensors_checksum(predictor.state_dict())
    place_for_images(model, with_heads=False)
    try:
        mapper = ConceptMaps(predictor, schema, model.config.image_size)
    except UserError as refusal:
        mapper = None
        emit(Notice(str(refusal)))
    unrecorded = [math.nan] * len(schema.concepts)
    for part, pixels in image_batches(model, sources, skips, emit):
        state = predictor.concepts(predictor.encoder(pixels).cpu())
        stated = {"predicted": math.nan, "absent": 0.0, "present": 1.0}
        arrays = {k: predictor.head_inputs(state, torch.full_like(state.logits, unit)) for k, unit in stated.items()}
        arrays["units"] = predictor.probabilities(state.logits, None)
        arrays["degrees"] = unit_degrees(predictor, state)
        arrays["beliefs"] = answers.beliefs(state.logits)
        maps = (255 * mapper(pixels)).round().byte() if mapper else None
        for n, source in enumerate(part):
            picture = data_url(source.read(), LONGEST_SIDE)
            images.append(
                {
                    "name": str(source.name),
                    "key": digest([checksum, str(source.name), picture]),  # of its answers, in the browser's storage
                    "picture": picture,
                    "label": _label(source.labels, schema.label.classes),
                    "recorded": [None if math.isnan(code) else code for code in source.concepts or unrecorded],
                    "maps": None if maps is None else base64.b64encode(maps[n].numpy().tobytes()).decode(),
                    **{name: _packed(values[n]) for name, values in arrays.items()},
                }
            )
    layers = [layer for layer in predictor.head.layers if isinstance(layer, nn.Linear)]
    return {
        "label": schema.label.model_dump(mode="json"),
        "concepts": [
            {**concept.model_dump(mode="json"), "varies": varies}
            for concept, varies in zip(schema.concepts, predictor.varies.tolist(), strict=True)
        ],
        "layers": [{"weight": _packed(layer.weight), "bias": _packed(layer.bias)} for layer in layers],
        "evidence": _evidence(answers, model),
        "use": use,
        "sure": answers.settings.sure,
        "rulesAreCentred": are_centred(predictor),
        "decimals": decimals_for(schema.label),
        "realDoubt": REAL_DOUBT,
        "cropFraction": model.config.crop_fraction,
        "formula": FORMULA.pattern.replace(r"\Z", "$"),
        "images": images,
    }


def _label(labels: Sequence[Any], classes: Sequence[str]) -> Any:
    """That of the first annotation, as are the recorded concepts."""
    return None if not labels else classes.index(labels[0]) if classes else labels[0]


def _evidence(answers: AnswerModel, model: SavedModel) -> dict[str, Any]:
    settings, through_classes = answers.settings, answers.settings.route == "classes"
    return {
        **settings.model_dump(mode="json", include={"route", "weight", "temperature", "is_of_people"}),
        "costs": list(settings.costs.items()),
        "sizes": answers.sizes,
        "edges": BIN_EDGES,
        "tiny": TINY,
        "parts": ThroughClasses(answers, model.schema).parts,
        "logLikelihood": _packed(answers.log_likelihood if through_classes else torch.zeros(0)),
        "guess": _packed(answers.guess),
        "known": _packed(answers.known),
        "answerRate": _packed(answers.answer_rate),
    }


def _packed(values: Tensor) -> str:
    return base64.b64encode(values.detach().numpy().astype("<f4").tobytes()).decode()
