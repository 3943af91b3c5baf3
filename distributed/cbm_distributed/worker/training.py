"""Checks, trains and scores a run. Every rank runs this, in the calling process or under Ray Train."""

from dataclasses import replace
from typing import NamedTuple

from cbm_core.config import PrivilegedConfig, RunConfig
from cbm_core.errors import UserError
from cbm_core.evaluation.metrics import (
    Metrics,
    main_metrics,
    measured_metrics,
    selection_metric,
)
from cbm_core.events import Emit, Notice
from cbm_core.models.contract import check_predictor
from cbm_core.models.embedding_encoder import check_input_settings
from cbm_core.models.image_targets import ConsensusMethod
from cbm_core.plugins.registry import find_plugin
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import SavedModel
from cbm_core.storage.files import Location, write_json
from cbm_core.training.class_weights import class_weights
from cbm_distributed.worker.confidence import measure_confidence
from cbm_distributed.worker.final_model import required_bit_depth, write_answer_model
from cbm_distributed.worker.fine_tuning import fine_tune
from cbm_distributed.worker.halving import Halving
from cbm_distributed.worker.initial_weights import initial_method
from cbm_distributed.worker.split_scores import score_run
from cbm_distributed.worker.stage_data import apply_subset, open_loader
from cbm_distributed.worker.stage_plan import plan_stages
from cbm_distributed.worker.stage_runner import StageRunner
from cbm_distributed.worker.torch_settings import torch_settings
from cbm_distributed.worker.val_size import why_val_is_too_small
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.concept_coverage import concept_coverage, coverage_sentence, warn_of_classes_without_concepts
from cbm_shards.format.dataset import Dataset
from cbm_shards.loading.controls import used_columns
from cbm_shards.loading.ffcv_library import check_ffcv
from cbm_shards.loading.privileged_checks import check_privileged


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
    check_input_settings(config, dataset.schema)
    if config.loader == "ffcv":
        check_ffcv(dataset)
    train = apply_subset(dataset.samples("train"), "train", config)
    open_loader(train, config, Worker(Ranks(), threads=1), training=True)
    if config.retrain and "val" not in dataset.manifest.splits:
        raise UserError("retrain=true needs a val split to choose the number of epochs, and the data has none.")
    if config.fine_tune_epochs and (obstacle := why_fine_tuning_is_impossible(config, dataset)):
        raise UserError(f"fine_tune_epochs cannot be used: {obstacle}.")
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


def why_fine_tuning_is_impossible(config: RunConfig, dataset: Dataset) -> str | None:
    """Return why a run with this `config` on `dataset` cannot go on to fine-tune, or None if it can."""
    if dataset.schema.embedding:
        return "the data has embeddings, and no backbone to train"
    if not config.backbone.frozen:
        return "the backbone is not frozen, so `epochs` trains it already"
    if config.backbone.parts:
        return "the part finder needs the backbone as it is"
    if config.retrain or "val" not in dataset.manifest.splits:
        return "no val split is held out to say whether it helps"
    if why_val_is_too_small(dataset, config, "label"):
        return f"it takes {config.fewest_val_images} val images to say whether it helps"
    return None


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
        runner = StageRunner(dataset, store, worker, halving)
        trained = runner.train(plan_stages(config))
        if config.fine_tune_epochs:
            trained, config = fine_tune(runner, trained, config)
        confidence = measure_confidence(trained, config.calibrate)
        metrics = score_run(replace(trained, val=None) if confidence.has_changed else trained, run, worker)
        bit_depth = required_bit_depth(dataset.samples("train")) if worker.ranks.is_leader else None
        model = SavedModel(
            trained.method.predictor,
            dataset.schema,
            config,
            trained.epoch,
            dataset.manifest.image_reading,
            bit_depth,
            familiarity=confidence.familiarity,
            track_record=confidence.track_record,
        )
        write_answer_model(model, trained.stage_data, run)
    if worker.ranks.is_leader:
        model.save(run)
        write_json(run / "metrics.json", metrics)
    return metrics
