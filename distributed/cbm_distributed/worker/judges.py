"""Out-of-fold predictions for the training images: each comes from a model that never trained on that image.

A "judge" is the way to get them. It is linear heads on the run's "frozen" backbone, linear heads on the "pretrained"
backbone, or whole networks trained on "folds".
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig, RunConfig
from cbm_core.evaluation.collecting import Columns, collect_rows
from cbm_core.events import Notice
from cbm_core.label_noise.out_of_fold import FOLDS, HeadLoss, cross_validate_linear_heads
from cbm_core.methods import method_type
from cbm_core.methods._shared.privileged_methods import baseline_stage
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.image_targets import ConsensusConfig, ConsensusMethod
from cbm_core.models.method import Prediction, Predictor
from cbm_core.ranks import Worker
from cbm_core.saved.model import move_to_device
from cbm_core.schema import Schema
from cbm_core.storage.files import to_location
from cbm_distributed.worker.initial_weights import initial_method
from cbm_distributed.worker.stage_data import StageData, open_loader
from cbm_shards.format.folds import Fold, fold_numbers
from cbm_shards.format.samples import Samples

# Trains a config without the images of one fold.
FoldTrainer = Callable[[RunConfig, Fold], tuple[Predictor, StageData]]
Judge = Literal["frozen", "pretrained", "folds"]
FOLDS_FROM_SCRATCH = 3


def judge_for(config: RunConfig, folds: int | None = None) -> Judge:
    """Return the cheapest valid judge for a run with this `config`. A number of `folds` asks for whole networks.

    Heads on features are valid only if no label has shaped the features. A run that `init_from` names may have trained
    on these very labels.
    """
    starts_from_a_file = _starts_from_a_file(config)
    if folds is None and config.backbone.frozen and (starts_from_a_file or not config.init_from):
        return "frozen"
    return "pretrained" if folds is None and (config.backbone.pretrained or starts_from_a_file) else "folds"


def fold_config(config: RunConfig) -> RunConfig:
    """Return the config with which the folds' networks train, for a run with this `config`.

    They never start from another run, which may have learnt these very labels.
    """
    if issubclass(method_type(config.method.name), ConsensusMethod):  # which would need folds of its own
        config = baseline_stage(config)
    if not config.init_from or _starts_from_a_file(config):
        return config
    backbone = config.backbone
    if not backbone.pretrained:  # it is now random, so all of it has to learn
        backbone = backbone.model_copy(update={"frozen": False, "train_from": None})
    return config.model_copy(update={"init_from": None, "backbone": backbone})


def folds_to_train(config: RunConfig) -> int:
    """Return how many networks a stage with this `config` trains for its consensus. Most stages train none."""
    if not isinstance(config.method, ConsensusConfig) or judge_for(config, config.method.folds) != "folds":
        return 0
    return config.method.folds or FOLDS_FROM_SCRATCH


def predict_out_of_fold(data: StageData, train_fold: FoldTrainer, folds: int | None, concepts: bool) -> Prediction:
    """Predict each training image with a model that never trained on it. Every rank must call this.

    Args:
        data: The stage's data.
        train_fold: Trains one fold's network, if whole networks are needed.
        folds: The number of networks to train. If None, `judge_for` decides whether any are needed.
        concepts: Whether linear heads are also fitted for the concepts.

    Returns:
        On the leader, CPU tensors with one row for each training image, in order. Other ranks must not use the result.
    """
    judge = judge_for(data.config, folds)
    worker = data.worker
    if judge == "folds":
        return _predict_with_networks(data, train_fold, folds or FOLDS_FROM_SCRATCH)
    samples = (data if judge == "frozen" else _as_pretrained(data)).training_samples(as_features=True)
    worker.emit(Notice(f"Fitting {FOLDS} linear heads on the {judge} backbone's features."))
    schema = data.dataset.schema if concepts else Schema(label=data.dataset.schema.label)
    return (
        _predict_with_heads(samples, schema, data.config.seed, worker) if worker.ranks.is_leader else Prediction(None)
    )


def predict_samples(predictor: Predictor, samples: Samples, config: RunConfig, worker: Worker, task: str) -> Prediction:
    """Run a predictor over images. Every rank must call this.

    Args:
        predictor: The network, on the worker's device.
        samples: The images, or their stored features.
        config: Gives the batch size, and the size and crop of the images.
        worker: This rank.
        task: The name of the progress bar.

    Returns:
        The label's outputs and the concepts' logits, on the CPU, with one row for each image.
    """

    def per_row(batch: Batch) -> Columns:
        return {
            name: batch.per_row(output)
            for name, output in predictor(batch.image)._asdict().items()
            if output is not None
        }

    predictor.eval()
    loader = open_loader(samples.with_one_row_each(), config, worker)
    columns = collect_rows(per_row, loader, worker.ranks, worker.emit, task)
    return Prediction(columns.get("label"), columns.get("concept_logits"))


def _starts_from_a_file(config: RunConfig) -> bool:
    """Return whether `init_from` names a file of weights, and not a run."""
    return bool(config.init_from and to_location(config.init_from).is_file())


def _as_pretrained(data: StageData) -> StageData:
    """Return the same data behind a frozen backbone that has its pretrained weights."""
    config = data.config
    is_a_file = _starts_from_a_file(data.config)
    unchanged = {"frozen": True, "train_from": None, "auxiliary_weight": 0.0, "pixel_statistics": "weights"}
    backbone = config.backbone.model_copy(update=unchanged | ({} if is_a_file else {"norm": "batch"}))
    changes = {"backbone": backbone, "method": MethodConfig(name="baseline")}
    config = config.model_copy(update=changes | ({} if is_a_file else {"init_from": None}))
    method = initial_method(config, data.dataset.schema, data.store).method
    move_to_device(method, config, data.worker.ranks)
    return StageData(method.predictor.encoder, config, data.dataset, data.store, data.worker)


def _predict_with_heads(samples: Samples, schema: Schema, seed: int, worker: Worker) -> Prediction:
    """Return out-of-fold predictions from linear heads on the stored features of `samples`."""
    assert samples.features is not None
    rows = samples.annotations
    device = worker.ranks.device
    label = torch.from_numpy(rows.label).to(device)
    fold = torch.from_numpy(fold_numbers(samples, FOLDS, seed))

    def fit_heads(bias: Tensor, loss: HeadLoss) -> Tensor:
        assert samples.features is not None
        return cross_validate_linear_heads(samples.features, torch.from_numpy(rows.images), fold, bias.to(device), loss)

    if schema.label.is_real:
        scores = (label - schema.label.mean) / schema.label.std
        label_outputs = fit_heads(torch.zeros(1), lambda output, indices: F.mse_loss(output[:, 0], scores[indices]))
        label_outputs = label_outputs[:, 0] * schema.label.std + schema.label.mean
    else:
        label = label.long()
        bias = (label.bincount(minlength=len(schema.label.classes)) + 1.0).log()
        label_outputs = fit_heads(bias, lambda output, indices: F.cross_entropy(output, label[indices]))
    if not schema.concepts:
        return Prediction(label_outputs)
    layout = ConceptLayout(schema.concepts).to(device)
    values = torch.from_numpy(rows.concepts).to(device)

    def concept_loss(output: Tensor, indices: Tensor) -> Tensor:
        return layout.mean_losses(output, values[indices]).sum()

    return Prediction(label_outputs, fit_heads(layout.prior_logits(values), concept_loss))


def _predict_with_networks(data: StageData, train_fold: FoldTrainer, count: int) -> Prediction:
    """Train `count` networks, each without one fold, and return their predictions for the folds that they left out."""
    config = fold_config(data.config)
    parts = []
    held_out = []
    for number in range(count):
        data.worker.emit(Notice(f"Fold {number + 1} of {count}:"))
        fold = Fold(number, count)
        predictor, fold_data = train_fold(config, fold)
        samples = fold_data.samples_of_all_folds(as_features=fold_data.encoder.is_frozen)
        held_out.append(np.flatnonzero(fold.holds(samples, config.seed)))
        parts.append(predict_samples(predictor, samples.take(held_out[-1]), config, data.worker, f"fold {number + 1}"))
    order = np.concatenate(held_out).argsort()
    fields = zip(*parts, strict=True)
    return Prediction(*(None if tensors[0] is None else torch.cat(tensors)[order] for tensors in fields))
