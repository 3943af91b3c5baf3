"""`cbm predict`. It needs the run's two model files, and neither Ray nor MLflow."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbm_core.errors import UserError, some
from cbm_core.evaluation.corrections import by_name, encode_corrections
from cbm_core.evaluation.explanations import explain as explain_one
from cbm_core.events import Emit, Notice, Progress
from cbm_core.machine import usable_cores
from cbm_core.models.bottleneck import ConceptState, Correctable
from cbm_core.models.concepts import ConceptLayout
from cbm_core.ranks import Ranks
from cbm_core.saved.model import SavedModel, load_model, place
from cbm_core.storage.files import PathLike, listed, locate
from cbm_jobs.inference.image_files import find_images
from cbm_jobs.output.terminal import terminal
from cbm_shards.images.decoding import Pixels, decode
from cbm_shards.images.image_checks import image_or_fault
from cbm_shards.images.resizing import centre_view
from cbm_shards.parallel import run_ahead
from cbm_shards.problems import listing

BATCH_SIZE = 16
FAR_OUT = 5
Result = dict[str, Any]


def predict(
    run: PathLike,
    images: PathLike | Sequence[PathLike],
    corrections: Mapping[str, object] | None = None,
    *,
    explain: bool = False,
    skip_bad_images: bool = False,
    quiet: bool = False,
) -> list[Result]:
    """A result for each image in the files and folders. `corrections` give concepts' true values, for all of them."""
    model = load_model(run)
    if (corrections or explain) and not isinstance(model.predictor, Correctable):
        raise UserError(
            f"A {model.config.method.name} model does not predict its label from concepts, so there is nothing to "
            "correct or explain. Train joint, sequential, independent or cem."
        )
    codes = encode_corrections(corrections or {}, model.schema.concepts)
    files, others = find_images(listed(images))
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    place(model.predictor.encoder, model.config, Ranks(device=device))
    if not isinstance(model.predictor, Correctable):  # whose heads stay on the CPU, where they are explained
        place(model.predictor, model.config, Ranks(device=device))

    results: list[Result] = []
    with terminal(quiet) as emit, torch.no_grad():
        for concept, code in zip(model.schema.concepts, codes[0].tolist(), strict=True):
            if concept.kind == "real" and abs(code) > FAR_OUT:
                text = f"{concept.name} is set {abs(code):,.0f} standard deviations from its training mean."
                emit(Notice(f"{text} Is it in the same units?", warning=True))
        if others:
            emit(Notice(f"These files are not images: {some(others, 3)}."))
        for names, pixels in _batches(model, files, skip_bad_images, emit):
            found = _results(model, pixels.to(device), codes, explain)
            results += [{"image": name, **result} for name, result in zip(names, found, strict=True)]
    return results


def _batches(model: SavedModel, names: list[str], skips: bool, emit: Emit) -> Iterator[tuple[list[str], Tensor]]:
    """Each image passes through what packing and evaluation do to it."""

    def view(name: str) -> Pixels | str:
        image = image_or_fault(name, lambda name: locate(name).read_bytes())
        if isinstance(image, str):
            return image
        whole = decode(image.content, image.height_offset, image.orientation)
        pixels = centre_view(whole, model.config.image_size, model.config.crop_fraction)
        return pixels.astype(np.float32) / np.iinfo(pixels.dtype).max

    faults, done = [], 0
    parts = (names[start : start + BATCH_SIZE] for start in range(0, len(names), BATCH_SIZE))
    for part, views in run_ahead(((part, [partial(view, name) for name in part]) for part in parts), usable_cores(), 1):
        faults += [f"{name}: {own}" for name, own in zip(part, views, strict=True) if isinstance(own, str)]
        good = [(name, own) for name, own in zip(part, views, strict=True) if not isinstance(own, str)]
        if good and (skips or not faults):
            yield [name for name, _ in good], torch.from_numpy(np.stack([own for _, own in good])).permute(0, 3, 1, 2)
        if len(names) > BATCH_SIZE:
            emit(Progress("predicting", done := done + len(part), len(names)))
    if faults:
        text = listing(f"{len(faults):,} of {len(names):,} images cannot be read", faults, whole=skips)
        if len(faults) == len(names):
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
