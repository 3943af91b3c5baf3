"""`cbm predict`. It needs the run's two model files, and neither Ray nor MLflow."""

import math
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbm_core.errors import UserError, some
from cbm_core.evaluation.corrections import by_name, encode_corrections, named_corrections
from cbm_core.evaluation.explanations import explain as explain_one
from cbm_core.events import Emit, Notice, Progress
from cbm_core.gpus import explaining_memory, usable_gpus
from cbm_core.images.decoding import Pixels
from cbm_core.images.inputs import Images, model_input
from cbm_core.images.viewing import UnusableImage
from cbm_core.machine import usable_cores
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.ranks import Ranks
from cbm_core.saved.model import SavedModel, for_inference, load_model, place
from cbm_core.storage.files import PathLike
from cbm_jobs.analyses.analysis import data_of
from cbm_jobs.inference.image_sources import ImageSource, given_images, packed_images
from cbm_jobs.output.prediction_tables import frame_row
from cbm_jobs.output.terminal import terminal
from cbm_shards.parallel import run_ahead
from cbm_shards.problems import listing

BATCH_SIZE = 16
FAR_OUT = 5
Result = dict[str, Any]


@explaining_memory("With CUDA_VISIBLE_DEVICES set to nothing, it runs on the CPU.")
def predict(
    run: PathLike,
    images: Images = None,
    corrections: Mapping[str, object] | None = None,
    *,
    split: str | None = None,
    data: PathLike | None = None,
    as_frame: bool = False,
    explain: bool = False,
    skip_bad_images: bool = False,
    quiet: bool = False,
) -> Any:
    """A result for each of the `images`, or for each image of a `split` with its truth and loss.

    `corrections` give concepts' true values, for all the images. The results are a list, or a DataFrame if `as_frame`.
    """
    if (images is None) == (split is None and data is None):
        raise UserError("Give either images, or a split of a packed data set.")
    model = load_model(run)
    corrections = named_corrections(corrections)
    if (corrections or explain) and not isinstance(model.predictor, Correctable):
        raise UserError(
            f"A {model.config.method.name} model does not predict its label from concepts, so there is nothing to "
            "correct or explain. Train joint, sequential, independent or cem."
        )
    codes = encode_corrections(corrections, model.schema.concepts)
    if images is None:
        sources, others = packed_images(data_of(run, data)[0], split or "test", model.schema.label), list[str]()
    else:
        sources, others = given_images(images, model.as_viewed)
    device = torch.device("cuda", 0) if usable_gpus() else torch.device("cpu")
    config = for_inference(model.config, Ranks(device=device))
    place(model.predictor.encoder, config, Ranks(device=device))
    if not isinstance(model.predictor, Correctable):  # whose heads stay on the CPU, where they are explained
        place(model.predictor, config, Ranks(device=device))

    results: list[tuple[ImageSource, Result]] = []
    with terminal(quiet) as emit, torch.no_grad():
        for concept, code in zip(model.schema.concepts, codes[0].tolist(), strict=True):
            if concept.kind == "real" and abs(code) > FAR_OUT:
                text = f"{concept.name} is set {abs(code):,.0f} standard deviations from its training mean."
                emit(Notice(f"{text} Is it in the same units?", warning=True))
        if others:
            emit(Notice(f"These files are not images: {some(others, 3)}."))
        for part, pixels in _batches(model, sources, skip_bad_images, emit):
            for source, result in zip(part, _results(model, pixels.to(device), codes, explain), strict=True):
                results.append((source, {"image": source.name, **_scored(source, result), **result}))
    if images is None:
        results.sort(key=lambda pair: pair[0].index)
    if not as_frame:
        return [result for _, result in results]
    index = None if sources[0].index is None else [source.index for source, _ in results]
    return pd.DataFrame([frame_row(result) for _, result in results], index)


def _scored(source: ImageSource, result: Result) -> Result:
    """The loss is the mean over the image's annotations. It is None where the model does not know the class."""
    if not (source.labels and "label" in result):
        return {"truth": source.truth} if source.labels else {}
    if "probabilities" not in result:
        return {"truth": source.truth, "loss": fmean((result["label"] - value) ** 2 for value in source.labels)}
    chances = [result["probabilities"].get(label) for label in source.labels]
    loss = None if None in chances else fmean(-math.log(max(chance, sys.float_info.min)) for chance in chances)
    return {"truth": source.truth, "loss": loss}


def _batches(
    model: SavedModel, sources: list[ImageSource], skips: bool, emit: Emit
) -> Iterator[tuple[list[ImageSource], Tensor]]:
    def view(source: ImageSource) -> Pixels | str:
        try:
            return model_input(source.read(), model.config.image_size, model.config.crop_fraction)
        except (UnusableImage, OSError, ValueError) as error:
            return f"{source.name if isinstance(source.name, str) else f'image {source.name}'}: {error}"

    faults, done = [], 0
    parts = (sources[start : start + BATCH_SIZE] for start in range(0, len(sources), BATCH_SIZE))
    for part, views in run_ahead(((part, [partial(view, own) for own in part]) for part in parts), usable_cores(), 1):
        faults += [own for own in views if isinstance(own, str)]
        good = [(source, own) for source, own in zip(part, views, strict=True) if not isinstance(own, str)]
        if good and (skips or not faults):
            yield [source for source, _ in good], torch.from_numpy(np.stack([own for _, own in good]))
        if len(sources) > BATCH_SIZE:
            emit(Progress("predicting", done := done + len(part), len(sources)))
    if faults:
        text = listing(f"{len(faults):,} of {len(sources):,} images cannot be read", faults, whole=skips)
        if len(faults) == len(sources):
            raise UserError(text)
        if not skips:
            raise UserError(f"{text}\nMend them, or leave them out with --skip-bad-images.")
        emit(Notice(text, warning=True))


def _results(model: SavedModel, pixels: Tensor, codes: Tensor, explain: bool) -> Iterator[Result]:
    predictor, concepts = model.predictor, model.schema.concepts
    if not isinstance(predictor, Correctable):
        labels, logits = (None if output is None else output.cpu() for output in predictor(pixels))
        for n in range(len(pixels)):
            result = {} if labels is None else _label(model, labels[n])
            if logits is not None:
                layout = ConceptLayout(concepts)
                result["concepts"] = by_name(layout.probabilities(logits[n, None])[0].tolist(), concepts, layout)
            yield result
        return
    states = predictor.concepts(predictor.encoder(pixels).cpu())
    for n in range(len(pixels)):
        state = ConceptState(states.logits[n, None], None if states.embeddings is None else states.embeddings[n, None])

        def under(corrections: Tensor | None, state: ConceptState = state) -> Result:
            units = predictor.probabilities(state.logits, corrections)[0].tolist()
            named = by_name(units, concepts, predictor.layout)
            return {**_label(model, predictor.label(state, corrections)[0]), "concepts": named}

        result = under(codes)
        if not codes.isnan().all():
            result["uncorrected"] = under(None)
        if explain:
            result |= explain_one(predictor, model.schema, state, codes)._asdict()
        yield result


def _label(model: SavedModel, output: Tensor) -> Result:
    if model.schema.label.is_real:
        return {"label": output.item()}
    classes, probabilities = model.schema.label.classes, output.double().softmax(0)
    ranked = {
        classes[n]: p
        for p, n in zip(*(x.tolist() for x in probabilities.sort(stable=True, descending=True)), strict=True)
    }
    return {"label": next(iter(ranked)), "probabilities": ranked}
