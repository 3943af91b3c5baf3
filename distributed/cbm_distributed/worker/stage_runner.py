"""Trains a planned stage after the stages that it needs, reusing any that are finished."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from cbm_core.batch import Batch
from cbm_core.config import RunConfig
from cbm_core.errors import CbmError, Damaged
from cbm_core.evaluation.collecting import Columns, collect_rows
from cbm_core.evaluation.metrics import Metrics, evaluate_predictor, selection_metric
from cbm_core.events import Emit, Event, Notice, Point
from cbm_core.label_noise.annotations import Question
from cbm_core.label_noise.scoring import score_annotations
from cbm_core.models.encoder import Encoder
from cbm_core.models.image_targets import ConsensusMethod
from cbm_core.models.method import EncodedRows, LinearHeadsMethod, Method, Parents, Predictor, SolvedMethod
from cbm_core.models.solving import MOST_ROWS_TO_FIT, MOST_ROWS_TO_SOLVE
from cbm_core.parts.encoder import PartEncoder
from cbm_core.ranks import Worker
from cbm_core.saved.model import move_to_device
from cbm_core.storage.files import Location
from cbm_core.storage.saved_steps import SavedSteps
from cbm_core.storage.stages import Stage
from cbm_core.storage.tensor_files import Tensors, load_tensors, save_tensors
from cbm_core.training.checkpoints import Checkpoints, Cursor
from cbm_core.training.class_weights import class_weights
from cbm_core.training.loop import Loop, TrainingData
from cbm_distributed.worker.features import fit_feature_statistics
from cbm_distributed.worker.halving import Halving
from cbm_distributed.worker.initial_weights import InitialMethod, initial_method
from cbm_distributed.worker.judges import FoldTrainer, predict_out_of_fold
from cbm_distributed.worker.part_finder import set_part_finder
from cbm_distributed.worker.sampling import sample_for_both, take_sample
from cbm_distributed.worker.solved_heads import can_solve_heads, share_heads, solve_heads
from cbm_distributed.worker.stage_data import StageData, encode_samples
from cbm_distributed.worker.stage_plan import PlannedFeatures, PlannedTraining, plan_stages
from cbm_distributed.worker.val_size import why_val_is_too_small
from cbm_shards.format.annotators import annotators_of
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import Fold
from cbm_shards.format.samples import Samples


@dataclass(frozen=True)
class TrainedStage:
    """A finished stage, with its weights loaded."""

    method: Method[Any]
    stage_data: StageData
    key: str  # the stage's key in the store
    epoch: int  # the epoch whose weights were kept
    val: Metrics | None  # for a retrained model, the metrics of the first pass, which chose the epochs
    has_wrong_labels: bool = False  # whether an audit of its training labels has found many wrong ones


class StageNotStored(CbmError):
    """A runner that may only reuse stages would have had to train one."""


class StageRunner:
    """Builds stages, or reuses them from the store. Every rank must make the same calls.

    Args:
        dataset: The data.
        store: The folder of stages.
        worker: This rank.
        halving: Stops a sweep's trial early, if given.
        fold: A fold of the training images that every stage leaves out, if any.
        reuses_only: Whether to raise StageNotStored in place of training a stage.
    """

    def __init__(
        self,
        dataset: Dataset,
        store: Location,
        worker: Worker,
        halving: Halving | None = None,
        fold: Fold | None = None,
        reuses_only: bool = False,
    ) -> None:
        self.dataset = dataset
        self.store = store
        self.worker = worker
        self.halving = halving
        self.fold = fold
        self.reuses_only = reuses_only

    def train(self, planned: PlannedTraining, role: str = "") -> TrainedStage:
        """Train or reuse the stage `planned` and all that it needs, and return it.

        `role`, such as "teacher/", is put before the names of the stage's curves.
        """
        first_pass = self.train(planned.first_pass, role) if planned.first_pass else None
        parents = {name: self.train(parent, f"{role}{name}/") for name, parent in planned.parents.items()}
        config = planned.config
        initial = initial_method(config, self.dataset.schema, self.store)
        method = initial.method
        inputs = {
            "config": config.stage_inputs(),
            "data": self.dataset.manifest.fingerprint,
            "method_version": method.version,
            "weights": initial.checksum,
            "parents": {name: parent.key for name, parent in parents.items()},
            "stop_after": first_pass.epoch if first_pass else None,
            **({"fold": self.fold} if self.fold else {}),
        }
        stage = Stage(self.store, config.method.name, inputs)
        worker = replace(self.worker, emit=_prefixed(self.worker.emit, f"{role}retrain/" if first_pass else role))
        move_to_device(method, config, worker.ranks)
        stage_data = StageData(method.predictor.encoder, config, self.dataset, self.store, worker, self.fold)

        def build() -> dict[str, Any]:
            if self.reuses_only:
                raise StageNotStored(f"The stage {stage.folder} is not finished.")
            is_solved = method.trains and isinstance(method, LinearHeadsMethod) and can_solve_heads(method, stage_data)
            if (role or parents or first_pass) and method.trains and not is_solved:
                worker.emit(Notice(f"Stage {config.method.name}{', again with val' if first_pass else ''}:"))
            _prepare(initial, stage_data, {name: parent.method for name, parent in parents.items()})
            has_wrong_labels = False
            if is_solved:
                assert isinstance(method, LinearHeadsMethod)
                has_wrong_labels = solve_heads(method, stage_data, self.train_without_fold)
            elif isinstance(method, SolvedMethod) and not (
                method.trains and (config.head_start == "random" or initial.source)
            ):
                _solve(method, stage_data, stage)
            if isinstance(method, ConsensusMethod):
                _take_consensus(method, stage_data, self.train_without_fold)
            if method.trains and not is_solved:
                before_epoch = partial(self.halving.judge, role, worker.ranks) if self.halving else None
                cursor = _fit(method, stage_data, stage, first_pass.epoch if first_pass else None, before_epoch)
            else:
                cursor = Cursor(kept_epoch=max((parent.epoch for parent in parents.values()), default=0))
            val = _finish(method, stage_data, stage)
            return {"cursor": cursor.model_dump(mode="json"), "val": val, "has_wrong_labels": has_wrong_labels}

        cursor, val, has_wrong_labels, weights = stage.ensure(
            build, partial(_read_stage, stage), worker.ranks, worker.emit
        )
        method.load_state_dict(weights)
        if self.halving and worker.ranks.is_leader:
            self.halving.record_finished(role, cursor)
        for point in cursor.history:  # the run's history may lack some, or all if another run built the stage
            worker.emit(point)
        val = first_pass.val if first_pass else val
        return TrainedStage(method, stage_data, stage.key, cursor.kept_epoch, val, has_wrong_labels)

    def train_without_fold(self, config: RunConfig, fold: Fold) -> tuple[Predictor, StageData]:
        """Train or reuse a run of `config` that leaves out the images of `fold`. Return its predictor and data."""
        runner = StageRunner(self.dataset, self.store, self.worker, fold=fold, reuses_only=self.reuses_only)
        trained = runner.train(plan_stages(config), f"fold{fold.number + 1}/")
        return trained.method.predictor, trained.stage_data

    def store_features(self, planned: PlannedFeatures, splits: Sequence[str], share: tuple[int, int] | None) -> None:
        """Compute and store features.

        Args:
            planned: The stage of features.
            splits: The splits to compute.
            share: With (n, m), only the nth of m shares is computed, from 0. A later call without it finishes them.
        """
        if planned.trained_by:
            stage_data = self.train(planned.trained_by).stage_data
        else:
            initial = initial_method(planned.config, self.dataset.schema, self.store)
            method = initial.method
            move_to_device(method, planned.config, self.worker.ranks)
            stage_data = StageData(method.predictor.encoder, planned.config, self.dataset, self.store, self.worker)
            if not initial.source:
                _fit_encoders(method, stage_data)
        stages = [stage_data.feature_stage(split) for split in splits]
        blocks = [(stage, start) for stage in stages for start in stage.blocks]
        if share:
            number, shares = share
            blocks = blocks[len(blocks) * number // shares : len(blocks) * (number + 1) // shares]
        for stage in stages:
            if share:
                stage.compute([start for owner, start in blocks if owner is stage])
            else:
                stage.features()


def _read_stage(stage: Stage, result: dict[str, Any]) -> tuple[Cursor, Metrics | None, bool, Tensors]:
    """Return a finished stage's cursor, val metrics, `has_wrong_labels` and weights. `result` is from `stage.json`."""
    try:
        cursor = Cursor.model_validate(result["cursor"])
        val = result["val"]
    except (KeyError, ValueError):
        raise Damaged(f"{stage.folder / 'stage.json'} is damaged.") from None
    return cursor, val, result.get("has_wrong_labels", False), load_tensors(stage.folder / "weights.safetensors")


def _fit_encoders(method: Method[Any], stage_data: StageData) -> None:
    """Give the encoders the statistics of the training pixels and a part finder, as far as the config asks."""
    encoders = [module for module in method.modules() if isinstance(module, Encoder)]
    if stage_data.config.backbone.pixel_statistics == "data":
        mean, std = stage_data.pixel_statistics()
        for encoder in encoders:
            encoder.pixel_mean.fill_(mean)
            encoder.pixel_std.fill_(std)
    for encoder in encoders:
        if isinstance(encoder, PartEncoder):
            set_part_finder(encoder, stage_data)


def _prepare(initial: InitialMethod, stage_data: StageData, parents: Parents) -> None:
    """Set up a method before training: its statistics of pixels and features, and its parents' or source's weights.

    A run that starts from another keeps that run's statistics, because the heads were trained with them.
    """
    method = initial.method
    if not initial.source:
        _fit_encoders(method, stage_data)
    method.prepare(stage_data.with_unlabelled(as_features=False, or_parent=True).annotations, parents)
    if initial.source and (method.trains or not isinstance(method, SolvedMethod)):
        initial.source.copy_heads(method, stage_data.dataset.schema, stage_data.worker.emit)
    if not initial.source and stage_data.config.backbone.frozen:
        features = stage_data.training_samples(as_features=True).features
        assert features is not None
        fit_feature_statistics(stage_data.encoder, features)


def _solve(method: SolvedMethod[Any], stage_data: StageData, stage: Stage) -> None:
    """Fit the method's heads directly on stored features, with its solver.

    Only the leader solves, so that all ranks start from the same numbers. `stage` keeps the slow steps.
    """
    worker = stage_data.worker
    row_limit = method.rows_to_solve_on()
    encoder = stage_data.encoder.eval()

    def on_device(samples: Samples, most: int) -> EncodedRows:
        sample = take_sample(samples, sample_for_both(samples.annotations, most))
        return encode_samples(encoder, sample, stage_data.config, worker, None).to(worker.ranks.device)

    samples = stage_data.with_unlabelled(as_features=True)
    train = on_device(samples, row_limit)
    if not method.trains and len(train.label) < (rows := len(samples.annotations.label)):
        worker.emit(Notice(f"The fit uses a stratified sample of {len(train.label):,} of the {rows:,} training rows."))
    val = None
    if stage_data.validation_loader() and not why_val_is_too_small(stage_data.dataset, stage_data.config, "label"):
        val = on_device(stage_data.samples("val", as_features=True), min(row_limit, MOST_ROWS_TO_SOLVE))
        if why_val_is_too_small(stage_data.dataset, stage_data.config, "concepts"):
            val = val._replace(concepts=torch.full_like(val.concepts, torch.nan))
    if worker.ranks.is_leader and (
        sentence := method.solve(train, val, SavedSteps(stage.scratch / "solved", worker.emit))
    ):
        worker.emit(Notice(sentence))
    share_heads(method, stage_data)


def _take_consensus(method: ConsensusMethod[Any], stage_data: StageData, train_fold: FoldTrainer) -> None:
    """Give `method` its targets: the consensus of the annotators' labels and of out-of-fold predictions."""
    ranks = stage_data.worker.ranks
    rows = stage_data.training_samples(as_features=False).annotations
    logits = predict_out_of_fold(stage_data, train_fold, method.config.folds, concepts=False).label
    targets = torch.empty(0), torch.empty(0)
    if ranks.is_leader and logits is not None:
        annotators = annotators_of(rows, stage_data.dataset.schema, method.config.annotator)
        is_ordinal = stage_data.dataset.schema.label.is_ordinal
        consensus = score_annotations([Question(logits, torch.from_numpy(rows.label).long(), is_ordinal)], annotators)
        targets = consensus.likeliest, consensus.chances
    method.take_consensus(*ranks.from_leader(targets))


def _fit(
    method: Method[Any],
    stage_data: StageData,
    stage: Stage,
    stop_after: int | None,
    before_epoch: Callable[[Cursor], None] | None,
) -> Cursor:
    """Run the training loop, or resume it from the stage's checkpoints, and return its final cursor.

    `stop_after` ends it after that epoch. `before_epoch` may stop it by raising an error.
    """
    train = stage_data.training_loader()
    val = stage_data.validation_loader()
    worker = stage_data.worker
    schema = stage_data.dataset.schema
    rows = stage_data.training_samples(as_features=False).annotations
    splits = TrainingData(
        schema, train, val, train.has_fixed_rows, class_weights(stage_data.config, schema.label, rows)
    )
    config = stage_data.config
    if val and (
        reason := why_val_is_too_small(stage_data.dataset, config, selection_metric(config, schema, method.predictor))
    ):
        worker.emit(Notice(f"The last epoch will be kept: {reason}.", warning=True))
        config = config.model_copy(update={"select": "last", "patience": None})
    loop = Loop(method, config, splits, Checkpoints(stage.scratch), worker.ranks, worker.emit, worker.stop_request)
    with train.keep_decoders_running(), val.keep_decoders_running() if val else nullcontext():
        cursor = loop.run(stop_after, before_epoch)
    worker.emit(Notice(f"Kept epoch {cursor.kept_epoch}."))
    return cursor


def _finish(method: Method[Any], stage_data: StageData, stage: Stage) -> Metrics | None:
    """Calibrate and save the weights. Return their val metrics, or None without a val split."""
    predictor = method.predictor
    ranks = stage_data.worker.ranks
    emit = stage_data.worker.emit
    predictor.eval()
    if predictor.needs_calibration:

        def per_row(batch: Batch) -> Columns:
            logits = batch.per_row(predictor(batch.image).concept_logits)
            return {"logits": logits, "concepts": batch.concepts, "sample": batch.per_row(batch.sample)}

        rows = collect_rows(
            per_row, stage_data.unaugmented_training_loader(MOST_ROWS_TO_FIT), ranks, emit, "intervention values"
        )
        one_per_image = np.unique(rows["sample"].numpy(), return_index=True)[1]
        predictor.calibrate(rows["logits"][one_per_image], rows["concepts"][one_per_image])
    if ranks.is_leader:
        save_tensors(stage.folder / "weights.safetensors", method.state_dict())
    val = stage_data.validation_loader()
    schema = stage_data.dataset.schema
    return (
        evaluate_predictor(predictor, schema, val, ranks, emit, "val", stage_data.config.metrics).metrics
        if val
        else None
    )


def _prefixed(emit: Emit, prefix: str) -> Emit:
    """Return an `emit` that puts `prefix` before the names of the curves."""

    def forward(event: Event) -> None:
        if isinstance(event, Point):
            event = replace(event, values={prefix + name: value for name, value in event.values.items()})
        emit(event)

    return forward
