"""Gathers what the page's scripts need to run a bottleneck's label head: its weights, and each image's inputs to it."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cbm_core.answers.answer_model import BIN_EDGES, TINY, AnswerModel
from cbm_core.answers.evidence import ThroughClasses
from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_core.gpus import explain_out_of_memory
from cbm_core.inference.concept_maps import concept_maps
from cbm_core.inference.engine import InferenceEngine, stacked_pixels
from cbm_core.inference.explanations import REAL_CONCEPT_ERROR, unit_degrees
from cbm_core.inference.rules import rules_are_centred
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import json_digest
from cbm_core.storage.spreadsheets import FORMULA
from cbm_core.storage.tensor_files import tensors_checksum
from cbm_jobs.common.pictures import data_url
from cbm_jobs.prediction.image_batches import OUT_OF_MEMORY_ADVICE, image_batches, move_to_fastest_device
from cbm_jobs.prediction.image_sources import ImageSource
from cbm_jobs.reports.page import score_decimals

LONGEST_SIDE = 512


@explain_out_of_memory(OUT_OF_MEMORY_ADVICE)
@torch.no_grad()
def explorer_data(
    model: SavedModel, sources: list[ImageSource], answers: AnswerModel, use: str, skip_bad_images: bool, emit: Emit
) -> dict[str, Any]:
    """Run the model on the images, and return the JSON document that the page's scripts call `model`.

    Args:
        model: A model whose concepts can be corrected.
        sources: The images to show.
        answers: The model of how people answer, for weighing answers as evidence.
        use: How answers count when the page opens: "evidence" or "override".
        skip_bad_images: Leave out the images that cannot be read.
        emit: Gets progress and notices.
    """
    predictor = model.predictor
    schema = model.schema
    assert isinstance(predictor, Correctable)
    checksum = tensors_checksum(predictor.state_dict())
    move_to_fastest_device(model, with_heads=False)
    try:
        maps_of = None if schema.embedding else concept_maps(predictor, schema, model.config.image_size)
    except UserError as refusal:
        maps_of = None
        emit(Notice(str(refusal)))
    images = []
    unrecorded = [math.nan] * len(schema.concepts)
    engine = InferenceEngine(model)
    for batch, inputs in image_batches(model, sources, skip_bad_images, emit):
        output = engine.run_network(inputs)
        state = output.state
        assert state is not None
        unit_values = {"predicted": math.nan, "absent": 0.0, "present": 1.0}
        arrays = {
            name: predictor.head_inputs(state, torch.full_like(state.logits, unit))
            for name, unit in unit_values.items()
        }
        arrays["units"] = predictor.probabilities(state.logits, None)
        arrays["degrees"] = unit_degrees(predictor, state)
        arrays["beliefs"] = answers.beliefs(state.logits)
        maps = (255 * maps_of(stacked_pixels(inputs).to(model.device))).round().byte() if maps_of else None
        for position, source in enumerate(batch):
            picture = data_url(source.read(), LONGEST_SIDE)
            images.append(
                {
                    "name": str(source.name),
                    "key": json_digest(
                        [checksum, str(source.name), picture]
                    ),  # of its answers, in the browser's storage
                    "picture": picture,
                    "unfamiliar": output.unfamiliarity is not None and output.unfamiliarity[position].item() > 0,
                    "label": _recorded_label(source.labels, schema.label.classes),
                    "recorded": [None if math.isnan(code) else code for code in source.concepts or unrecorded],
                    "maps": None if maps is None else base64.b64encode(maps[position].numpy().tobytes()).decode(),
                    "spots": None
                    if output.spots is None
                    else output.spots[position].double().round(decimals=4).tolist(),
                    **{name: _encode_floats(values[position]) for name, values in arrays.items()},
                }
            )
    layers = [layer for layer in predictor.head.layers if isinstance(layer, nn.Linear)]
    return {
        "label": schema.label.model_dump(mode="json"),
        "concepts": [
            {**concept.model_dump(mode="json"), "varies": varies}
            for concept, varies in zip(schema.concepts, predictor.varies.tolist(), strict=True)
        ],
        "layers": [{"weight": _encode_floats(layer.weight), "bias": _encode_floats(layer.bias)} for layer in layers],
        "parts": engine.parts,
        "evidence": _answer_model_data(answers, model),
        "use": use,
        "sure": answers.settings.sure,
        "rulesAreCentred": rules_are_centred(predictor),
        "decimals": score_decimals(schema.label),
        "realDoubt": REAL_CONCEPT_ERROR,
        "cropFraction": model.config.crop_fraction,
        "formula": FORMULA.pattern.replace(r"\Z", "$"),
        "images": images,
    }


def _recorded_label(labels: Sequence[Any], classes: Sequence[str]) -> Any:
    """Return the label of an image's first annotation, as a class's position or a number. None if it has no label."""
    if not labels:
        return None
    return classes.index(labels[0]) if classes else labels[0]


def _answer_model_data(answers: AnswerModel, model: SavedModel) -> dict[str, Any]:
    """Return the answer model's settings and tensors, for evidence.js."""
    settings = answers.settings
    through_classes = settings.route == "classes"
    return {
        **settings.model_dump(mode="json", include={"route", "weight", "temperature", "is_of_people"}),
        "costs": list(settings.costs.items()),
        "sizes": answers.sizes,
        "edges": BIN_EDGES,
        "tiny": TINY,
        "parts": ThroughClasses(answers, model.schema).parts,
        "logLikelihood": _encode_floats(answers.log_likelihood if through_classes else torch.zeros(0)),
        "guess": _encode_floats(answers.guess),
        "known": _encode_floats(answers.known),
        "answerRate": _encode_floats(answers.answer_rate),
    }


def _encode_floats(values: Tensor) -> str:
    """Return a tensor as base64 of its little-endian 32-bit floats, row by row."""
    return base64.b64encode(values.detach().numpy().astype("<f4").tobytes()).decode()
