"""`cbm predict`. On one worker it needs the run's model files, and neither Ray nor MLflow."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TextIO, cast

import pandas as pd
import torch

from cbm_core.answers import answer_file
from cbm_core.answers.answer_file import check_use, weak_answer_model_warning
from cbm_core.answers.concept_values import SUSPICIOUS_Z_SCORE, values_as_dict
from cbm_core.answers.evidence import USES
from cbm_core.errors import UserError, check_choice, short_list
from cbm_core.events import Emit, Notice, Progress
from cbm_core.gpus import count_usable_gpus, explain_out_of_memory
from cbm_core.images.inputs import Images, is_path
from cbm_core.inference.engine import NO_PROMISE_FOR_OVERRIDES, InferenceEngine, Query
from cbm_core.machine import compute_threads, usable_cores
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import Location, PathLike, file_checksum, json_digest, to_location
from cbm_core.storage.tensor_files import tensors_checksum
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import (
    DEFAULT_MAX_RESTARTS,
    Resources,
    is_on_cluster,
    resolve_resources,
    with_fault_tolerance,
)
from cbm_distributed.launch.shared_storage import run_after_checking_markers, storage_markers
from cbm_jobs.analyses.run_data import open_run_data
from cbm_jobs.answers.answer_tables import AnswerTable, read_answers
from cbm_jobs.common.parameter_types import (
    AnswerUse,
    DataPath,
    DecimalMark,
    InputFile,
    Name,
    OutputFile,
    RunPath,
    Share,
    SplitName,
)
from cbm_jobs.common.terminal import terminal
from cbm_jobs.prediction.display import frame_row
from cbm_jobs.prediction.given_vectors import GivenVectors
from cbm_jobs.prediction.image_batches import OUT_OF_MEMORY_ADVICE, report_unreadable
from cbm_jobs.prediction.image_sources import GivenImages, PackedImages
from cbm_jobs.prediction.result_files import ResultFile, store_parts
from cbm_jobs.prediction.result_tables import csv_header, csv_lines
from cbm_jobs.prediction.tally import Tally
from cbm_jobs.prediction.worker import (
    ImageList,
    PartPredictor,
    PredictedPart,
    PredictionTask,
    PredictResult,
    cut_into_parts,
)
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile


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
    out: OutputFile | TextIO | None = None,
    as_frame: bool = False,
    on_result: Callable[[PredictResult], object] | None = None,
    explain: bool = False,
    min_accuracy: Share | None = None,
    maps: bool | PathLike = False,
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    skip_bad_images: bool = False,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    min_workers: int | None = None,
    max_restarts: int = DEFAULT_MAX_RESTARTS,
    quiet: bool = False,
) -> list[PredictResult] | Any:
    """Predict the label and the concepts of new images, or of a split of a packed data set.

    Images are read as in packing, and resized as in evaluation. A GPU is used if there is one. In Python, `answers` may
    also be a DataFrame, or one dict for all the images.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        images: One image, a list or a Series of images, or a batch with four dimensions. An image is a path, a file
            or its bytes, a PIL image, an RGB array (height, width, channels) or a tensor (channels, height, width). Its
            pixels are uint8, uint16, or floats from 0 to 1. A folder is searched to any depth. A model of embeddings
            takes tables with its columns, .npy files, a DataFrame or an array.
        corrections: Values for all the images, by concept or group. They replace the predicted concepts, to ask "what
            if".
        answers: A table of images, and people's answers about their concepts. The answers are weighed against the
            image, and each person who answers about an image gets a result.
        use: How the values count. By default `answers` are evidence, and `corrections` override the concepts.
        split: In place of images, a split of a packed data set: train, val or test. Each result then has the true label
            and the loss.
        data: The packed data set that has the split. By default, the run's own data. Without `split`, its test split is
            predicted.
        out: A .csv or .parquet file for the results, which may be in a bucket. The same command resumes an interrupted
            one. In Python, it may also be an open text file, which gets CSV and cannot be resumed.
        as_frame: Return a DataFrame in place of a list of dicts.
        on_result: A function that gets each result as soon as it is ready, so that they need not all fit in memory.
        explain: Add each concept's contribution, and the concept to check next.
        min_accuracy: Give a label only where the model is sure enough that at least this share of its labels is right,
            such as 0.98. Elsewhere it abstains.
        maps: True for an array of where each concept is seen, or a folder for those maps as pictures.
        sheet: The sheet of a workbook that has the answers, if several have the columns.
        encoding: The encoding of the table of answers, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark in the table of answers, a point or a comma, if it is in doubt.
        skip_bad_images: List and leave out images that cannot be read.
        workers: The number of workers that share the images. More than one runs on Ray Train, and needs `out`.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        min_workers: On a cluster that has no room for all the workers, go on with as few as this.
        max_restarts: How often to start again after a worker or its node fails. By default 3.
        quiet: Print only warnings.

    Returns:
        A `PredictResult` for each image, or with `as_frame` a row for each. The DataFrame has the index of a Series of
        images, or for a split each image's first row in the packed table. Its columns are `image`, `prediction`,
        `probability`, `class: NAME` and `concept: NAME` (or `model-labelled concept: NAME`). Where they apply, it also
        has `unfamiliar`, `unfamiliarity`, `abstains`, `annotator`, `truth`, `loss`, `uncorrected`, `ask_next`,
        `sure_enough`, `check_next`, `contribution: NAME` and `maps`. Findings have `finding: NAME` in place of
        `probability` and `class: NAME`, and `contribution to FINDING: NAME`. With `out` or `on_result`, only the number
        of results is returned.

    Raises:
        UserError: If an image cannot be read, or the model cannot take the values or give what is asked for.
            Also if `out` is another file, or was begun with another model or other settings.
    """
    run = find_run(run)
    if (images is None) == (split is None and data is None):
        raise UserError("Give either images, or a split of a packed data set.")
    if (out is not None) + as_frame + (on_result is not None) > 1:
        raise UserError("Choose one of out, as_frame and on_result.")
    if out is not None and maps is True:
        raise UserError("A table cannot hold the arrays of maps. Give `maps` a folder for pictures.")
    file = ResultFile(to_location(cast(PathLike, out))) if is_path(out) else None
    if file:
        file.check()
        resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    else:
        resources = _resources_here(workers, cpus_per_worker, gpus_per_worker)
    resources = with_fault_tolerance(resources, min_workers, max_restarts)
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

    engine = InferenceEngine(model, model.answer_model if use == "evidence" else None)
    query = engine.create_query(values, use, explain, min_accuracy)
    dataset = None
    listed: ImageList
    if images is None:
        dataset = open_run_data(run, data)[0]
        listed = PackedImages(dataset, split or "test", model.schema, in_table_order=file is None)
    elif model.schema.embedding:
        listed = GivenVectors(images, model.schema.embedding, TableFile("", sheet, encoding, decimal))
    else:
        listed = GivenImages(images)
        if file and listed.in_memory:
            raise UserError("A file for `out` needs images that are files. For images in memory, use as_frame=True.")

    kept: list[tuple[Any, PredictResult]] = []  # each with its index
    with terminal(quiet) as emit:
        _emit_notices(run, engine, query, listed.other_files if isinstance(listed, GivenImages) else [], emit)
        answer_table = None if table is None else _read_answers(table, model, dataset, listed, emit)
        task = PredictionTask(listed, use, query, answer_table, maps if isinstance(maps, bool) else to_location(maps))
        if file:
            tally = _write_file(task, to_location(run), file, resources, skip_bad_images, emit)
        else:
            device = torch.device("cuda", 0) if resources.gpus_per_worker else torch.device("cpu")
            predictor = PartPredictor(task, model, Worker(Ranks(device=device), resources.cpus_per_worker, emit))
            if out is not None:
                deliver = partial(_print_csv, predictor, cast(TextIO, out))
            elif on_result:
                deliver = partial(_pass_on_results, predictor, lambda _, result: on_result(result))
            else:
                deliver = partial(_pass_on_results, predictor, lambda index, result: kept.append((index, result)))
            tally = _predict_here(predictor, deliver, skip_bad_images, emit)
        tally.summarise_doubts(query.promise is not None, dataset is not None, emit)
    if out is not None or on_result:
        return tally.results
    if not as_frame:
        return [result for _, result in kept]
    index = None if kept[0][0] is None else [index for index, _ in kept]
    return pd.DataFrame([frame_row(result, model.schema.concepts) for _, result in kept], index)


def _resources_here(workers: int, cpus: int | None, gpus: float | None) -> Resources:
    """Return the resources for predicting in this process, which is where results go that have no file."""
    if workers > 1:
        raise UserError("Several workers need --out, a .csv or .parquet file that they all can reach.")
    if not is_on_cluster():
        return resolve_resources(workers, cpus, gpus)
    return Resources(1, cpus or compute_threads(usable_cores()), float(gpus != 0 and count_usable_gpus() > 0))


def _predict_here(
    predictor: PartPredictor, deliver: Callable[[PredictedPart], Tally], skip_bad_images: bool, emit: Emit
) -> Tally:
    """Predict in this process, and `deliver` each part. That ends at a bad image, unless those are to be skipped."""
    total = len(predictor.task.images)
    parts = cut_into_parts(total, predictor.model)
    tally = Tally()
    predicted = predictor.predict(parts, lambda done: emit(Progress("predicting", done, total)), not skip_bad_images)
    with closing(predicted):
        for part in predicted:
            is_wanted = skip_bad_images or not (tally.unreadable or part.unreadable)
            tally += deliver(part) if is_wanted else Tally(unreadable=part.unreadable)
    report_unreadable(tally.unreadable, total, skip_bad_images, emit)
    return tally


def _print_csv(predictor: PartPredictor, out: TextIO, part: PredictedPart) -> Tally:
    """Write the rows of a `part` to `out`, and before the first part the header."""
    table, tally = predictor.table(part)
    out.write(("" if part.positions.start else csv_header(table.schema)) + csv_lines(table))
    out.flush()
    return tally


def _pass_on_results(
    predictor: PartPredictor, receive: Callable[[Any, PredictResult], object], part: PredictedPart
) -> Tally:
    """Call `receive` with the index and the result of each image of a `part`."""
    tally = Tally(unreadable=part.unreadable)
    for source, result in predictor.results(part):
        tally.count([result])
        receive(source.index, result)
    return tally


def _write_file(
    task: PredictionTask, run: Location, file: ResultFile, resources: Resources, skip_bad_images: bool, emit: Emit
) -> Tally:
    """Let the workers store the parts that are missing, and join all parts into the `file`."""
    settings = _settings_of(task, run)
    with file.opened(settings, emit):
        written = [file.parts_folder]
        if isinstance(task.maps, Path):
            task.maps.mkdir(parents=True, exist_ok=True)
            written.append(task.maps)
        with storage_markers(None, *written) as marks:
            marks += [path for path in (run / "model.json", *task.images.local_files) if isinstance(path, Path)]
            job = partial(store_parts, task, run, file, settings, skip_bad_images)
            if is_on_cluster():
                job = partial(run_after_checking_markers, marks, job)
            parts = launcher_for(resources).run(job, emit)
        report_unreadable(parts.tally.unreadable, len(task.images), skip_bad_images, emit)
        file.join(parts, emit)
    return parts.tally


def _settings_of(task: PredictionTask, run: Location) -> dict[str, Any]:
    """Return what the results of a `task` depend on, under the names that a message gives to the user."""
    model_files = [run / "model.json", run / "model.safetensors"]
    if task.use == "evidence" and (run / answer_file.FILE_NAME).is_file():
        model_files.append(run / answer_file.FILE_NAME)
    answers = None
    if table := task.answers:
        levels = table.answers.levels
        tensors = {kind: level.codes for kind, level in levels.items()}
        checksum = tensors_checksum({"codes": table.answers.codes, "is_asked": table.is_asked, **tensors})
        answers = json_digest([table.images, table.annotators, [level.names for level in levels.values()], checksum])
    return {
        "the model": json_digest([file_checksum(path) for path in model_files]),
        "the images": task.images.origin,
        "--set": tensors_checksum({"codes": task.query.answers.codes, "is_asked": task.query.is_asked}),
        "--answers": answers,
        "--use": task.use,
        "--explain": task.query.explain,
        "--min-accuracy": task.query.promise and task.query.promise.accuracy,
        "--maps": str(task.maps),
    }


def _check_maps(model: SavedModel, maps: bool | PathLike) -> None:
    """Raise if maps are wanted, and the model has none or they cannot be written."""
    if maps:
        model.schema.require_images("--maps")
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


def _read_answers(
    file: TableFile, model: SavedModel, dataset: Dataset | None, images: ImageList, emit: Emit
) -> AnswerTable:
    """Read a table of answers, and say for how many of the `images` it has any."""
    names = list(map(str, images.names))
    table = read_answers(
        file,
        model.schema.concepts,
        dataset.all_image_names() if dataset else names,
        emit,
        isinstance(images, GivenImages),
    )
    answered = set(table.images)
    count = sum(name in answered for name in names)
    emit(Notice(f"{file.name} has answers for {count:,} of these {len(names):,} images.", warning=not count))
    return table
