"""`cbm relabel`: have models label the training images, to make noisy labels with privileged information."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypedDict, cast, get_args

import numpy as np
import pandas as pd
from pydantic import ValidationError

from cbm_core.config import Precision
from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice, Progress
from cbm_core.storage.files import Location, PathLike, as_name_list, atomic_write, read_json, remove_tree, to_location
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import Resources, is_on_cluster, resolve_resources
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import DataPath, Seed, Shown
from cbm_jobs.common.terminal import terminal
from cbm_jobs.runs import run_records
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import MANIFEST, RELABELLING
from cbm_shards.packing.destination import check_destination
from cbm_shards.packing.layers import MODEL_PRIVILEGED, layer_can_keep_concepts, path_from_layer, write_layer
from cbm_shards.relabel.annotator_models import (
    DEFAULT_MODELS,
    CheckedModel,
    check_models,
    model_sources,
    stage_model_weights,
)
from cbm_shards.relabel.draws import Draws
from cbm_shards.relabel.labeller import Labeller
from cbm_shards.relabel.parts import AnnotatorScores, RelabellingParts, annotator_table, model_groups

DEFAULT_RANDOM_SHARE = 0.1
DEFAULT_BETA = 0.5
SHARE_FOR_WEIGHTS = 0.5  # of a worker's free memory; the rest is for images and activations


class RelabelResult(TypedDict):
    """The result of `relabel`."""

    rows: int  # the number of new labels
    agreement: float  # the share of them that equal the data's original labels
    annotators: list[AnnotatorScores]  # the scores of each model, and of the random labeller


def relabel(
    data: DataPath,
    out: Annotated[PathLike, Shown("DATA2", path="written")],
    models: Annotated[PathLike, Shown("NAME")] | Sequence[PathLike] | None = None,
    *,
    all_annotators: bool = False,
    beta: Annotated[float, Shown("B")] | None = None,
    random_share: Annotated[float, Shown("F")] | None = None,
    random_weights: bool = False,
    weights_gb: Annotated[float, Shown("GB")] | None = None,
    seed: Seed = 0,
    precision: Literal["fastest", "auto", "bf16", "fp16", "fp32"] | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> RelabelResult:
    """Have models label the train split, and write their labels as a layer over the same images.

    Each label is sampled from a model's probabilities. The model's name and the label's probability become privileged
    columns. Labels are saved in parts of at most 2,048 images (256 with `all_annotators`), so after a crash the same
    call does only the remaining work. Other data, models, weights, sampling settings or precision in the same `out` are
    refused.

    Args:
        data: A packed data set.
        out: A folder for the new labels. It refers to the images of the data set, and does not copy them.
        models: A timm model's name, a finished run's folder, a sweep's folder for its winner, or an MLflow address such
            as models:/birds/1. Each model needs the data's classes, and uses its own preprocessing. By default, the 16
            timm models closest to those of the TRAM paper.
        all_annotators: Have every model label every image, as in ImageNet-PI. By default each image gets one label,
            from a model chosen at random.
        beta: With `all_annotators`, the rate of the random sampling temperature. Lower gives noisier labels. By default
            0.5.
        random_share: Without `all_annotators`, the share of images that get a uniformly random label. By default 0.1.
        random_weights: Give timm's models random weights, to try the job without downloads.
        weights_gb: The most gigabytes of weights that a worker holds. Models that do not fit together take turns. By
            default, half of the worker's free memory.
        seed: Fixes which model labels each image, and the sampled labels.
        precision: The models' precision. By default, the fastest on each worker, so name one if the workers' hardware
            differs.
        workers: The number of workers. More than one runs on Ray, which restarts a dead worker up to three times.
        cpus_per_worker: The CPU cores of each worker. By default, chosen from those available.
        gpus_per_worker: The GPUs of each worker. By default, one if there are any.
        quiet: Show only warnings.

    Returns:
        The number of new labels, and how well they and each annotator agree with the original labels.

    Raises:
        UserError: The label is a real number, a model cannot be used, or `out` holds something else.
    """
    dataset = Dataset(data)
    folder = to_location(out)
    draws = _draws(all_annotators, beta, random_share, seed)
    path_from_layer(dataset.location(dataset.split("train").index), folder)  # raises now if `out` cannot refer to them
    dataset.verify(checksums=False)
    dataset.schema.require_images("Relabelling")
    dataset.schema.label.require_classes("Relabelling")
    if not (sources := model_sources(as_name_list(DEFAULT_MODELS if models is None else models), random_weights)):
        raise UserError("Name at least one model.")
    if weights_gb is not None and not weights_gb > 0:
        raise UserError(f"--weights-gb must be above 0, not {weights_gb}.")
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker, are_ranks=False)
    run = RunFolder(folder / RELABELLING)
    settings = {**draws.model_dump(), "models": sorted(source.name for source in sources)}
    settings |= {"random_weights": random_weights, "data.fingerprint": dataset.manifest.fingerprint}
    record = run.record()
    earlier = record.settings if record else {}
    settings["precision"] = precision = precision or earlier.get("precision", "fastest")
    check_choice("--precision", precision, get_args(Precision))
    if record is not None:
        run_records.refuse_changes(run, earlier, settings)
    elif not run.path.is_dir() or (folder / MANIFEST).exists():
        check_destination(folder)

    with terminal(quiet) as emit:
        is_finished = record is not None and (folder / MANIFEST).is_file()
        checked = [source for source in sources if source.run or not is_finished]  # a run may have been trained anew
        classes = dataset.schema.label.classes
        cards = check_models(checked, classes, lambda done: emit(Progress("checking models", done, len(checked))))
        settings |= {f"checksum.{_metric_name(card.source.name)}": card.checksum for card in cards}
        if dataset.base is not None:
            emit(Notice(f"{data} is a layer, so accuracy is measured against its labels, not the original ones.", True))

        def begin() -> None:
            nonlocal is_finished
            is_finished = run.record() is not None and (folder / MANIFEST).is_file()  # perhaps just now, by another
            if (record := run.record()) is None:
                remove_tree(run.path / "unfinished")  # without a record, the settings of these parts are unknown
                record = run_records.new_record(run, dataset.folder.name, settings)
            run_records.refuse_changes(run, record.settings, settings)
            if not is_finished:
                run_records.mark_started(run, record.model_copy(update={"name": folder.name}), settings)

        with run_records.opened_run(run, begin, emit):
            if is_finished:
                emit(Notice(f"{out} is already finished."))
            else:
                parts = RelabellingParts(run.path / "unfinished", dataset, draws)
                _label_what_is_left(parts, cards, resources, weights_gb, cast(Precision, precision), emit)
                _write_results(parts, cards, folder, run, emit)
    return _result(run)


def _draws(all_annotators: bool, beta: float | None, random_share: float | None, seed: int) -> Draws:
    """Check the sampling options, fill in their defaults, and return them together."""
    if all_annotators and random_share is not None:
        raise UserError("--all-annotators has no random labeller. Drop --random-share.")
    if beta is not None and not all_annotators:
        raise UserError("--beta needs --all-annotators.")
    try:
        if all_annotators:
            return Draws(seed=seed, beta=DEFAULT_BETA if beta is None else beta)
        return Draws(seed=seed, random_share=DEFAULT_RANDOM_SHARE if random_share is None else random_share)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"--{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}.") from None


def _label_what_is_left(
    parts: RelabellingParts,
    cards: list[CheckedModel],
    resources: Resources,
    weights_gb: float | None,
    precision: Precision,
    emit: Emit,
) -> None:
    """Start the labellers, run every unfinished task, and save each task's labels as it ends."""
    dataset = parts.dataset
    names = [card.source.name for card in cards]
    images = dataset.split("train").images
    total = images * len(cards)
    left = sum(len(task.part) * len(task.models) for task in parts.tasks_left([cards]))
    done = f", {1 - left / total:.0%} of it done before" if left < total else ""
    models = "1 model" if len(cards) == 1 else f"{len(cards)} models"
    emit(Notice(f"Relabelling {images:,} images with {models}{done}: {resources}."))
    if not left:
        return
    if is_on_cluster():
        cards = [stage_model_weights(parts.folder / "weights", card, dataset.schema.label.classes) for card in cards]
    create = partial(Labeller, dataset.folder, parts.draws, names, precision=precision)
    with launcher_for(resources).labellers(create, emit) as pool:
        groups = model_groups(cards, weights_gb * 1e9 if weights_gb else SHARE_FOR_WEIGHTS * pool.free_bytes)
        if len(groups) > 1:
            emit(Notice(f"The models do not fit in memory together, so they take turns in {len(groups)} groups."))
        emit(Progress("relabelling", total - left, total))
        for task, rows in pool.label(list(parts.tasks_left(groups))):
            parts.commit(task, rows)
            left -= len(task.part) * len(task.models)
            emit(Progress("relabelling", total - left, total))


def _write_results(
    parts: RelabellingParts, cards: list[CheckedModel], folder: Location, run: RunFolder, emit: Emit
) -> None:
    """Join the parts, save the predictions and the annotators' scores, write the layer, and delete the parts."""
    dataset = parts.dataset
    classes = dataset.schema.label.classes
    rows = parts.assemble([card.source.name for card in cards])
    table: list[dict[str, Any]] = [dict(scores) for scores in annotator_table(rows, dataset, cards)]
    named = {"image": pd.Categorical.from_codes(rows["sample"], dataset.image_names("train").to_pylist())}
    named |= {column: pd.Categorical.from_codes(rows[column], classes) for column in ("label", "top1")}
    with atomic_write(run.path / "predictions.parquet") as scratch:
        rows.assign(**named)[["image", "annotator", "label", "probability", "top1"]].to_parquet(scratch, index=False)

    agreement = float(np.average([row["agreement"] for row in table], weights=[row["images"] for row in table]))
    metrics = {f"{_metric_name(row['annotator'])}/{key}": value for row in table for key, value in row.items()}
    plot = partial(plots.bar_chart, table, "annotator", ["top1_accuracy", "agreement"], f"{folder.name}: annotators")
    result = {"rows": len(rows), "agreement": agreement, "annotators": table}
    Analysis("annotators", result, table, [{**metrics, "agreement": agreement}], plot).save(run)

    if parts.draws.beta:
        of_model = pd.DataFrame(table).iloc[rows["annotator"].cat.codes]
        rows["model_accuracy"] = of_model["top1_accuracy"].to_numpy(np.float32)
        rows["log_parameters"] = np.log(of_model["parameters"].to_numpy(np.float32))
    if dataset.schema.concepts and not layer_can_keep_concepts(dataset):
        emit(Notice("Images have several rows of concepts, so the new rows have none.", warning=True))
    if dataset.unlabelled:
        emit(Notice("The images that have concepts and no label are not in the layer.", warning=True))
    write_layer(dataset, folder, rows, {name: kind for name, kind in MODEL_PRIVILEGED.items() if name in rows})
    remove_tree(parts.folder)


def _metric_name(annotator: str) -> str:
    """Return the `annotator`'s name with every character that MLflow might refuse replaced by an underscore."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", annotator)


def _result(run: RunFolder) -> RelabelResult:
    """Read the result that a finished relabelling has saved."""
    stored = read_json(run.analyses / "annotators.json")
    return RelabelResult(rows=stored["rows"], agreement=stored["agreement"], annotators=stored["annotators"])
