"""Predictions for the training images, each from a model that never trained on that image."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig, RunConfig
from cbm_core.evaluation.collecting import Columns, collect
from cbm_core.events import Notice
from cbm_core.label_noise.out_of_fold import FOLDS, HeadLoss, by_linear_heads
from cbm_core.methods import method_type
from cbm_core.methods._shared.privileged_methods import baseline_stage
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.image_targets import ConsensusConfig, OnConsensus
from cbm_core.models.method import Prediction, Predictor
from cbm_core.ranks import Worker
from cbm_core.saved.model import place
from cbm_core.schema import Schema
from cbm_core.storage.files import locate
from cbm_distributed.worker.initial_weights import initial_method
from cbm_distributed.worker.stage_data import StageData, open_loader
from cbm_shards.format.folds import Fold, fold_numbers
from cbm_shards.format.samples import Samples

FoldTrainer = Callable[[RunConfig, Fold], tuple[Predictor, StageData]]
Judge = Literal["frozen", "pretrained", "folds"]
FOLDS_FROM_SCRATCH = 3


def judge_for(config: RunConfig, folds: int | None = None) -> Judge:
    """Features will do only if no label has shaped them, and the run that `init_from` names may have seen these."""
    starts_from_a_file = _starts_from_a_file(config)
    if folds is None and config.backbone.frozen and (starts_from_a_file or not config.init_from):
        return "frozen"
    return "pretrained" if folds is None and (config.backbone.pretrained or starts_from_a_file) else "folds"


def fold_config(config: RunConfig) -> RunConfig:
    """What the folds' networks train with. They never start from a run, which may have learnt these very labels."""
    if issubclass(method_type(config.method.name), OnConsensus):  # which would need folds of its own
        config = baseline_stage(config)
    if not config.init_from or _starts_from_a_file(config):
        return config
    backbone = config.backbone
    if not backbone.pretrained:  # it is now random, so all of it has to learn
        backbone = backbone.model_copy(update={"frozen": False, "train_from": None})
    return config.model_copy(update={"init_from": None, "backbone": backbone})


def folds_to_train(config: RunConfig) -> int:
    """For the consensus that this stage trains on, if it has one."""
    if not isinstance(config.method, ConsensusConfig) or judge_for(config, config.method.folds) != "folds":
        return 0
    return config.method.folds or FOLDS_FROM_SCRATCH


def out_of_fold(data: StageData, without_fold: FoldTrainer, folds: int | None, concepts: bool) -> Prediction:
    """On the leader's CPU, for each of the training samples. Heads for the concepts are fitted only if asked for."""
    judge, worker = judge_for(data.config, folds), data.worker
    if judge == "folds":
        return _by_networks(data, without_fold, folds or FOLDS_FROM_SCRATCH)
    samples = (data if judge == "frozen" else _as_pretrained(data)).training_samples(as_features=True)
    worker.emit(Notice(f"Fitting {FOLDS} linear heads on the {judge} backbone's features."))
    schema = data.dataset.schema if concepts else Schema(label=data.dataset.schema.label)
    return _by_heads(samples, schema, data.config.seed, worker) if worker.ranks.leads else Prediction(None)


def predictions(predictor: Predictor, samples: Samples, config: RunConfig, worker: Worker, task: str) -> Prediction:
    """For each image."""

    def per_row(batch: Batch) -> Columns:
        return {name: batch.per_row(own) for name, own in predictor(batch.image)._asdict().items() if own is not None}

    predictor.eval()
    loader = open_loader(samples.with_one_row_each(), config, worker)
    columns = collect(per_row, loader, worker.ranks, worker.emit, task)
    return Prediction(columns.get("label"), columns.get("concept_logits"))


def _starts_from_a_file(config: RunConfig) -> bool:
    return bool(config.init_from and locate(config.init_from).is_file())


def _as_pretrained(data: StageData) -> StageData:
    config, is_a_file = data.config, _starts_from_a_file(data.config)
    unchanged = {"frozen": True, "train_from": None, "auxiliary_weight": 0.0, "pixel_statistics": "weights"}
    backbone = config.backbone.model_copy(update=unchanged | ({} if is_a_file else {"norm": "batch"}))
    changes = {"backbone": backbone, "method": MethodConfig(name="baseline")}
    config = config.model_copy(update=changes | ({} if is_a_file else {"init_from": None}))
    method = initial_method(config, data.dataset.schema, data.store).method
    place(method, config, data.worker.ranks)
    return StageData(method.predictor.encoder, config, data.dataset, data.store, data.worker)


def _by_heads(samples: Samples, schema: Schema, seed: int, worker: Worker) -> Prediction:
    assert samples.features is not None
    rows, device = samples.annotations, worker.ranks.device
    label, fold = torch.from_numpy(rows.label).to(device), torch.from_numpy(fold_numbers(samples, FOLDS, seed))

    def outputs(start: Tensor, loss: HeadLoss) -> Tensor:
        assert samples.features is not None
        return by_linear_heads(samples.features, torch.from_numpy(rows.images), fold, start.to(device), loss)

    if schema.label.is_real:
        scores = (label - schema.label.mean) / schema.label.std
        of_label = outputs(torch.zeros(1), lambda output, own: F.mse_loss(output[:, 0], scores[own]))
        of_label = of_label[:, 0] * schema.label.std + schema.label.mean
    else:
        label = label.long()
        start = (label.bincount(minlength=len(schema.label.classes)) + 1.0).log()
        of_label = outputs(start, lambda output, own: F.cross_entropy(output, label[own]))
    if not schema.concepts:
        return Prediction(of_label)
    layout, values = ConceptLayout(schema.concepts).to(device), torch.from_numpy(rows.concepts).to(device)

    def concept_loss(output: Tensor, own: Tensor) -> Tensor:
        return layout.mean_losses(output, values[own]).sum()

    return Prediction(of_label, outputs(layout.prior_logits(values), concept_loss))


def _by_networks(data: StageData, without_fold: FoldTrainer, count: int) -> Prediction:
    config, parts, places = fold_config(data.config), [], []
    for number in range(count):
        data.worker.emit(Notice(f"Fold {number + 1} of {count}:"))
        predictor, own = without_fold(config, fold := Fold(number, count))
        samples = own.samples_of_all_folds(as_features=own.encoder.is_frozen)
        places.append(np.flatnonzero(fold.holds(samples, config.seed)))
        parts.append(predictions(predictor, samples.take(places[-1]), config, data.worker, f"fold {number + 1}"))
    order = np.concatenate(places).argsort()
    return Prediction(*(None if own[0] is None else torch.cat(own)[order] for own in zip(*parts, strict=True)))
