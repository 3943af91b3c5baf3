"""Checks, trains and evaluates a run. Every rank runs this, in the calling process or under Ray Train."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from cbm_core.config import PrivilegedConfig, RunConfig
from cbm_core.errors import Diverged, UserError
from cbm_core.evaluation.metrics import (
    Evaluation,
    Metrics,
    evaluate_predictor,
    main_metrics,
    measured_metrics,
    selection_metric,
)
from cbm_core.events import Emit, Notice
from cbm_core.gpus import check_device, explain_out_of_memory
from cbm_core.models.contract import check_predictor
from cbm_core.models.image_targets import ConsensusMethod
from cbm_core.models.precision import resolved_precision
from cbm_core.plugins.registry import find_plugin
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import SavedModel, load_model, move_to_device, with_inference_precision
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, write_json
from cbm_core.training.class_weights import class_weights
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.final_model import required_bit_depth, write_answer_model
from cbm_distributed.worker.halving import Halving
from cbm_distributed.worker.initial_weights import initial_method
from cbm_distributed.worker.split_scores import score_run
from cbm_distributed.worker.stage_data import apply_subset, open_loader
from cbm_distributed.worker.stage_plan import plan_stages
from cbm_distributed.worker.stage_runner import StageRunner
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.concept_coverage import concept_coverage, coverage_sentence, warn_of_classes_without_concepts
from cbm_shards.format.dataset import Dataset
from cbm_shards.loading.controls import used_columns
from cbm_shards.loading.ffcv_library import check_ffcv
from cbm_shards.loading.privileged_checks import check_privileged

INFERENCE_MEMORY_ADVICE = "Use a GPU with more free memory, or --gpus-per-worker 0."


class PreflightResult(NamedTuple):
    """What `preflight` has found out about a run."""

    weights: str | None  # the checksum of the initial weights, or None if they are random
    metrics: list[str]  # the names of the main metrics
    measured: list[str]  # the names of all metrics by which models can be chosen


def preflight(config: RunConfig, dataset: Dataset, store: Location, emit: Emit) -> PreflightResult:
    """Check a config against the data, and download any weights, once and before any worker starts.

    Args:
        config: The run's config.
        dataset: The data.
        store: The folder of stages.
        emit: Receives notes about the data, and warnings about settings that have no effect.

    Returns:
        The checksum of the initial weights, and the names of the run's metrics.

    Raises:
        UserError: If the run could not train.
    """
    dataset.verify(checksums=False)
    if config.loader == "ffcv":
        check_ffcv(dataset)
    train = apply_subset(dataset.samples("train"), "train", config)
    open_loader(train, config, Worker(Ranks(), threads=1), training=True)
    if config.retrain and "val" not in dataset.manifest.splits:
        raise UserError("retrain=true needs a val split to choose the number of epochs, and the data has none.")
    if dataset.schema.label.is_real and (config.label_smoothing or config.class_weights):
        raise UserError(
            f"label_smoothing and class_weights need class labels, and {dataset.schema.label.name} is real."
        )
    class_weights(config, dataset.schema.label, train.annotations)
    initial = initial_method(config, dataset.schema, store)
    method = initial.method
    if find_plugin("method", config.method.name):
        check_predictor(method.predictor, config.method.name)
    selection_metric(config, dataset.schema, method.predictor)
    for size in set(config.train_sizes):
        method.predictor.encoder.output_width_at(size, "train_sizes")
    if config.compile and not method.can_compile:
        emit(Notice(f"{config.method.name} cannot be compiled, so compile=true changes nothing.", warning=True))
    if config.optimizer.backbone_lr and config.backbone.frozen:
        emit(Notice("The backbone is frozen, so optimizer.backbone_lr changes nothing.", warning=True))
    if isinstance(method, ConsensusMethod):
        annotator_column(dataset.schema, method.config.annotator, "method.annotator")
    if method.needs_concepts:
        for sentence in filter(None, [coverage_sentence(concept_coverage(dataset)), dataset.schema.labelling_note]):
            emit(Notice(sentence))
        for warning in warn_of_classes_without_concepts(dataset):
            emit(Notice(warning, warning=True))
    elif dataset.manifest.unlabelled:
        emit(Notice(f"{config.method.name} learns no concepts, so it does not use the images without a label."))
    used = used_columns(dataset.schema, config)
    if method.needs_privileged and config.privileged.control == "none":
        for check in check_privileged(train.annotations, dataset.schema):
            if check["warning"] and check["column"] in used:
                emit(Notice(check["warning"], warning=True))
    if not (method.needs_privileged or method.reads_privileged) and config.privileged != PrivilegedConfig():
        text = f"{config.method.name} reads no privileged information, so privileged.* changes nothing."
        emit(Notice(text, warning=True))
    if method.acts_through_features and config.backbone.frozen and not config.backbone.dense:
        text = f"{config.method.name} helps by shaping the features, so with backbone.dense=null on frozen ones"
        emit(Notice(f"{text} it is no more than the baseline.", warning=True))
    main = main_metrics(dataset.schema, method.predictor)
    measured = measured_metrics(config, dataset.schema, method.predictor)
    return PreflightResult(initial.checksum, main, measured)


def train_run(
    config: RunConfig, data: Location, run: Location, store: Location, worker: Worker, halving: Halving | None = None
) -> dict[str, Metrics]:
    """Train a run, score it, and write its model and metrics. Every rank must call this.

    Finished stages are reused. `metrics.json` is written last, because it marks the run as finished.

    Args:
        config: The run's config.
        data: The folder of the packed data.
        run: The run's folder.
        store: The folder of stages.
        worker: This rank.
        halving: Stops a sweep's trial early, if given.

    Returns:
        The metrics, by split.
    """
    dataset = Dataset(data)
    with torch_settings(config, worker):
        trained = StageRunner(dataset, store, worker, halving).train(plan_stages(config))
        metrics = score_run(trained, run, worker)
        bit_depth = required_bit_depth(dataset.samples("train")) if worker.ranks.is_leader else None
        model = SavedModel(
            trained.method.predictor, dataset.schema, config, trained.epoch, dataset.manifest.image_reading, bit_depth
        )
        write_answer_model(model, trained.stage_data, run)
    if worker.ranks.is_leader:
        model.save(run)
        write_json(run / "metrics.json", metrics)
    return metrics


def evaluate_run(
    run: Location,
    data: Location,
    schema: Schema,
    split: str,
    worker: Worker,
    store: Location | None = None,
    per_class: bool = False,
) -> Evaluation:
    """Score a finished run on one split. Every rank must call this.

    Args:
        run: The run's folder.
        data: The folder of the packed data.
        schema: The classes and concepts as which the data is read.
        split: The split to score. Images of classes that the model does not know are left out.
        worker: This rank.
        store: If given, the backbone's output is stored in this folder of stages, where other analyses reuse it.
        per_class: Whether to add the scores of each class.

    Returns:
        The metrics and their details.
    """
    with opened_model(run, worker) as model:
        dataset = Dataset(data, schema)
        samples = dataset.samples(split)
        if store:
            stage = FeatureStage(model.predictor.encoder, model.config, dataset, split, store, worker)
            samples = replace(samples, features=stage.features())
        if not (is_known := samples.annotations.has_known_labels()).all():  # `cbm evaluate --shared` reports them
            samples = samples.take(np.flatnonzero(is_known))
        loader = open_loader(samples, model.config, worker)
        plugin_metrics = [name for name in model.config.metrics if find_plugin("metric", name)]
        return evaluate_predictor(
            model.predictor, schema, loader, worker.ranks, worker.emit, split, plugin_metrics, per_class
        )


@contextmanager
def opened_model(run: Location, worker: Worker) -> Iterator[SavedModel]:
    """Load the model in the folder `run` onto the worker's device, and yield it under `torch_settings`."""
    model = load_model(run)
    with torch_settings(model.config, worker, trains=False):
        move_to_device(
            model.predictor, with_inference_precision(model.config, worker.ranks), Ranks(device=worker.ranks.device)
        )
        yield model


@contextmanager
def torch_settings(config: RunConfig, worker: Worker, trains: bool = True) -> Iterator[None]:
    """Apply a config's settings to PyTorch during the block, and add advice to memory and fp16 errors.

    Threads, determinism and random states are restored afterwards, because a single worker is the user's own process.

    Args:
        config: The run's config.
        worker: This rank, which gives the device and the number of threads.
        trains: Whether the block trains. That changes only the advice.
    """
    device = worker.ranks.device
    check_device(device)
    benchmark = torch.backends.cudnn.benchmark
    turns_deterministic = config.deterministic and not torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = not config.deterministic
    if turns_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)  # some layers have no such kernel
    try:
        with (
            torch_threads(worker.training_threads),
            explain_out_of_memory(_memory_advice(config, worker) if trains else INFERENCE_MEMORY_ADVICE),
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        ):
            yield
    except Diverged as error:
        if trains and resolved_precision(config.precision, device) == "fp16":
            raise Diverged(f"{error} It ran in fp16, whose range is small, so precision=fp32 may help.") from None
        raise
    finally:
        torch.backends.cudnn.benchmark = benchmark
        if turns_deterministic:
            torch.use_deterministic_algorithms(False)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Let PyTorch compute on `count` threads during the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _memory_advice(config: RunConfig, worker: Worker) -> str:
    """Return advice on which setting to change when training runs out of memory."""
    at_once = min(math.ceil(config.batch_size / worker.ranks.size), config.micro_batch_size or config.batch_size)
    if at_once == 1 or config.backbone.frozen:  # frozen features are computed in batches of a fixed size
        return "Lower image_size, or take a smaller backbone."
    return (
        f"A worker takes {at_once} images at once. Set micro_batch_size={math.ceil(at_once / 2)} or less, "
        "which splits each batch and adds up the gradients."
    )
