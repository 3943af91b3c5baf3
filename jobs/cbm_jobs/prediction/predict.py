"""`cbm predict`. It needs the run's model files, and neither Ray nor MLflow."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from cbm_core.answers.answer_file import check_use, weak_answer_model_warning
from cbm_core.answers.concept_values import SUSPICIOUS_Z_SCORE, values_as_dict
from cbm_core.answers.evidence import USES
from cbm_core.errors import UserError, check_choice, short_list
from cbm_core.events import Emit, Notice
from cbm_core.gpus import explain_out_of_memory
from cbm_core.images.inputs import Images
from cbm_core.images.resizing import model_view
from cbm_core.inference.concept_maps import ConceptMaps
from cbm_core.inference.engine import NO_PROMISE_FOR_OVERRIDES, InferenceEngine, Query
from cbm_core.inference.results import ImageResult, LabelAndConcepts
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import Location, PathLike, atomic_write, json_digest, to_location
from cbm_jobs.analyses.run_data import open_run_data
from cbm_jobs.answers.answer_tables import read_answers
from cbm_jobs.common.parameter_types import AnswerUse, DataPath, DecimalMark, InputFile, Name, RunPath, Share, SplitName
from cbm_jobs.common.terminal import terminal
from cbm_jobs.prediction.display import format_concept, frame_row
from cbm_jobs.prediction.image_batches import OUT_OF_MEMORY_ADVICE, image_batches, move_to_fastest_device
from cbm_jobs.prediction.image_sources import ImageSource, list_given_images, list_packed_images
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile


class PredictResult(ImageResult, total=False):
    """What `predict` returns for one image, or for one person's answers about it."""

    image: Any  # The path, the name in the data set, or the position of an image that was given in memory.
    annotator: str  # With a table of answers: who gave them, if the table says.
    truth: Any  # For a split: the commonest class among the image's annotations, or their mean value.
    # For a split: the mean cross-entropy or squared error over the image's annotations. It is None if the model does
    # not know the class.
    loss: float | None
    maps: Any  # With maps: the picture's path, or by concept an array from 0 to 1.


class _PersonsQuery(NamedTuple):
    """What one person says about an image."""

    annotator: str | None
    query: Query


@explain_out_of_memory(OUT_OF_MEMORY_ADVICE)
def predict(
    run: RunPath,
    images: Images = None,
    corrections: Mapping[str, object] | None = None,
    *,
    answers: InputFile | pd.DataFrame | pd.Series | Mapping[str, object] | None = None,
    use: AnswerUse | None = None,
    split: SplitName | None = None,
    data: DataPath | None = None,
    as_frame: bool = False,
    explain: bool = False,
    min_accuracy: Share | None = None,
    maps: bool | PathLike = False,
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    skip_bad_images: bool = False,
    quiet: bool = False,
) -> list[PredictResult] | Any:
    """Predict the label and the concepts of new images, or of a split of a packed data set.

    Images are read as in packing, and resized as in evaluation. A GPU is used if there is one. In Python, `answers` may
    also be a DataFrame, or one dict for all the images.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        images: One image, a list or a Series of images, or a batch with four dimensions. An image is a path, a file
            or its bytes, a PIL image, an RGB array (height, width, channels) or a tensor (channels, height, width). Its
            pixels are uint8, uint16, or floats from 0 to 1. A folder is searched to any depth.
        corrections: Values for all the images, by concept or group. They replace the predicted concepts, to ask "what
            if".
        answers: A table of images, and people's answers about their concepts. The answers are weighed against the
            image, and each person who answers about an image gets a result.
        use: How the values count. By default `answers` are evidence, and `corrections` override the concepts.
        split: In place of images, a split of a packed data set: train, val or test. Each result then has the true label
            and the loss.
        data: The packed data set that has the split. By default, the run's own data. Without `split`, its test split is
            predicted.
        as_frame: Return a DataFrame in place of a list of dicts.
        explain: Add each concept's contribution, and the concept to check next.
        min_accuracy: Give a label only where the model is sure enough that at least this share of its labels is right,
            such as 0.98. Elsewhere it abstains.
        maps: True for an array of where each concept is seen, or a folder for those maps as pictures.
        sheet: The sheet of a workbook that has the answers, if several have the columns.
        encoding: The encoding of the table of answers, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark in the table of answers, a point or a comma, if it is in doubt.
        skip_bad_images: List and leave out images that cannot be read.
        quiet: Print only warnings.

    Returns:
        A `PredictResult` for each image, or with `as_frame` a row for each. The DataFrame has the index of a Series of
        images, or for a split each image's first row in the packed table. Its columns are `image`, `prediction`,
        `probability`, `class: NAME` and `concept: NAME` (or `model-labelled concept: NAME`). Where they apply, it also
        has `unfamiliar`, `unfamiliarity`, `abstains`, `annotator`, `truth`, `loss`, `uncorrected`, `ask_next`,
        `sure_enough`, `check_next`, `contribution: NAME` and `maps`.

    Raises:
        UserError: If an image cannot be read, or the model cannot take the values or give what is asked for.
    """
    run = find_run(run)
    if (images is None) == (split is None and data is None):
        raise UserError("Give either images, or a split of a packed data set.")
    model = load_model(run)
    values = values_as_dict(corrections)
    use = use or ("override" if answers is None else "evidence")
    check_choice("--use", use, USES)
    if values and answers is not None:
        raise UserError("Give either --set, which holds for all images, or --answers.")
    if values or explain or answers is not None or use == "evidence":
        check_use(model, use)
    if min_accuracy is not None and use == "override" and answers is not None:
        raise UserError(NO_PROMISE_FOR_OVERRIDES)
    _check_maps(model, maps)
    table = None
    if isinstance(answers, Mapping | pd.Series):
        values = values_as_dict(answers)
    elif answers is not None:
        table = TableFile(answers, sheet, encoding, decimal)

    answer_model = model.answer_model if use == "evidence" else None
    move_to_fastest_device(model, with_heads=False)
    engine = InferenceEngine(model, answer_model)
    default_query = engine.create_query(values, use, explain, min_accuracy)
    dataset = None
    other_files: list[str] = []
    if images is None:
        dataset = open_run_data(run, data)[0]
        sources = list_packed_images(dataset, split or "test", model.schema.label)
    else:
        sources, other_files = list_given_images(images, model)
    concept_maps = ConceptMaps(model.predictor, model.schema, model.config.image_size) if maps else None

    results: list[tuple[ImageSource, PredictResult]] = []
    with terminal(quiet) as emit, torch.no_grad():
        _emit_notices(run, engine, default_query, other_files, emit)
        queries = {} if table is None else _read_queries(table, default_query, model, dataset, sources, emit)
        for batch, pixels in image_batches(model, sources, skip_bad_images, emit):
            batch_maps = concept_maps(pixels) if concept_maps else None
            outputs = engine.run_network(pixels)
            for position, source in enumerate(batch):
                output = outputs.for_image(position)
                image_maps = None
                for annotator, query in queries.get(str(source.name)) or [_PersonsQuery(None, default_query)]:
                    prediction = engine.answer_query(output, query, list_answers=table is not None)
                    result = _with_source(prediction, source, annotator)
                    if batch_maps is not None:
                        uncorrected = prediction.get("uncorrected", prediction)
                        image_maps = image_maps or _output_maps(model, maps, source, batch_maps[position], uncorrected)
                        result["maps"] = image_maps
                    results.append((source, result))
        _summarise_doubts([result for _, result in results], emit)
    if images is None:
        results.sort(key=lambda pair: pair[0].index)
    if not as_frame:
        return [result for _, result in results]
    index = None if sources[0].index is None else [source.index for source, _ in results]
    return pd.DataFrame([frame_row(result, model.schema.concepts) for _, result in results], index)


def _check_maps(model: SavedModel, maps: bool | PathLike) -> None:
    """Raise if maps are wanted, and the model has none or they cannot be written."""
    if maps and not model.predictor.predicts_concepts:
        raise UserError(f"A {model.config.method.name} model predicts no concepts, so it has no maps of them.")
    if not isinstance(maps, bool) and to_location(maps).is_file():
        raise UserError(f"{maps} is a file. --maps names a folder for the pictures.")


def _emit_notices(run: PathLike, engine: InferenceEngine, query: Query, other_files: list[str], emit: Emit) -> None:
    """Tell the user of unlikely values, model-labelled concepts, a weak answer model and files that are not images."""
    for concept, code in zip(engine.schema.concepts, query.answers.codes[0].tolist(), strict=True):
        if concept.kind == "real" and abs(code) > SUSPICIOUS_Z_SCORE:
            text = f"{concept.name} is set {abs(code):,.0f} standard deviations from its training mean."
            emit(Notice(f"{text} Is it in the same units?", warning=True))
    if (note := engine.schema.labelling_note) and (engine.predictor.predicts_concepts or engine.evidence):
        emit(Notice(note))
    if engine.evidence and (notice := weak_answer_model_warning(engine.evidence.model, run)):
        emit(Notice(notice, warning=True))
    if query.promise:
        emit(Notice(query.promise.sentence))
    if other_files:
        emit(Notice(f"These files are not images: {short_list(other_files, 3)}."))


def _summarise_doubts(results: list[PredictResult], emit: Emit) -> None:
    """Say for how many of several `results` the model abstains, and how many are unfamiliar."""
    if len(results) < 2:
        return
    if "abstains" in results[0]:
        labelled = [result for result in results if not result["abstains"]]
        text = f"Here it gives a label for {len(labelled):,} of {len(results):,}"
        if labelled and "truth" in labelled[0]:
            right = sum(result["label"] == result["truth"] for result in labelled)
            text += f", and {right:,} of those are right ({right / len(labelled):.1%})"
        emit(Notice(f"{text}."))
    if count := sum(result.get("unfamiliar", False) for result in results):
        emit(Notice(f"{count:,} of {len(results):,} images are unlike the training images, and are marked unfamiliar."))


def _read_queries(
    file: TableFile, default: Query, model: SavedModel, dataset: Dataset | None, sources: list[ImageSource], emit: Emit
) -> dict[str, list[_PersonsQuery]]:
    """Read a table of answers, and return by image a copy of the `default` query with each person's answers."""
    names = dataset.all_image_names() if dataset else [str(source.name) for source in sources]
    table = read_answers(file, model.schema.concepts, names, emit, dataset is None)
    queries = defaultdict(list)
    for row, image in enumerate(table.images):
        query = default._replace(answers=table.answers[row : row + 1], is_asked=table.is_asked[row : row + 1])
        queries[image].append(_PersonsQuery(table.annotators[row] if table.annotators else None, query))
    count = sum(str(source.name) in queries for source in sources)
    emit(Notice(f"{file.name} has answers for {count:,} of these {len(sources):,} images.", warning=not count))
    return queries


def _with_source(prediction: ImageResult, source: ImageSource, annotator: str | None) -> PredictResult:
    """Return the prediction with the image's name, the annotator, and for a split the truth and the loss."""
    result: PredictResult = {"image": source.name}
    if annotator is not None:
        result["annotator"] = annotator
    if source.labels:
        result["truth"] = source.truth
        if "label" in prediction:
            result["loss"] = _mean_loss(prediction, source.labels)
    return {**result, **prediction}


def _mean_loss(prediction: LabelAndConcepts, labels: list[Any]) -> float | None:
    """Return the mean loss over an image's `labels`, or None if one of them is a class that the model does not know."""
    if "probabilities" not in prediction:
        return fmean((prediction["label"] - label) ** 2 for label in labels)
    probabilities = prediction["probabilities"]
    if any(label not in probabilities for label in labels):
        return None
    return fmean(-math.log(max(probabilities[label], sys.float_info.min)) for label in labels)


def _output_maps(
    model: SavedModel, folder: bool | PathLike, source: ImageSource, maps: Tensor, prediction: LabelAndConcepts
) -> Any:
    """Write one image's maps as a picture in `folder` and return its path. If `folder` is True, return the arrays."""
    concepts = model.schema.concepts
    if isinstance(folder, bool):
        return {concept.name: concept_map for concept, concept_map in zip(concepts, maps.numpy(), strict=True)}
    from cbm_jobs.prediction.map_sheets import TILE_SIDE, draw_map_sheet  # matplotlib is slow to import

    captions = [
        (concept.name, format_concept(prediction["concepts"][concept.name], concept.kind == "binary"))
        for concept in concepts
    ]
    view = model_view(source.read(), TILE_SIDE, model.config.crop_fraction)
    path = _sheet_path(to_location(folder), str(source.name))
    with atomic_write(path) as scratch:
        scratch.write_bytes(draw_map_sheet(view, maps.numpy(), captions))
    return str(path)


def _sheet_path(folder: Location, image: str) -> Location:
    """Return the file for an image's maps. A digest in its name keeps apart images of one name in several folders."""
    stem = re.sub(r"[^\w.-]", "_", PurePosixPath(image).stem)[:50]
    return folder / f"{stem}-{json_digest(image)[:8]}.jpg"
