"""What the workers run for an audit: they predict each image with a model that did not train on it, and score it."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cbm_core.config import RunConfig, SubsetConfig
from cbm_core.label_noise.annotations import Question, fit_label_shift
from cbm_core.label_noise.scoring import score_annotations
from cbm_core.models.row_blocks import likeliest
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel, read_card
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import Location, json_digest, remove_tree
from cbm_core.storage.saved_steps import SavedSteps
from cbm_core.storage.tensor_files import tensors_checksum
from cbm_distributed.worker.evaluation import opened_model
from cbm_distributed.worker.judges import SplitPrediction, fold_config, predict_out_of_fold, predict_samples
from cbm_distributed.worker.stage_data import StageData
from cbm_distributed.worker.stage_runner import StageRunner
from cbm_distributed.worker.torch_settings import torch_settings
from cbm_jobs.label_noise.concept_scores import (
    ScoredValues,
    count_concept_values,
    score_concept_values,
    with_findings_as_concepts,
)
from cbm_shards.format.annotators import split_annotators
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import Fold


@dataclass(frozen=True)
class AuditOptions:
    """What to audit, and how."""

    splits: tuple[str, ...]
    annotator: str | None  # the privileged column that names the annotators
    folds: int | None  # the number of networks that judge train. None leaves the choice to `judge_for`
    concepts: bool  # whether to audit the concepts too


class JudgedSplit(NamedTuple):
    """The judge's predictions and the answers' scores for one split. What the model does not predict is None."""

    schema: Schema  # gives the meaning of the codes. Real concepts are left out of it
    predicted_label: Tensor | None  # (rows,) by the judge alone
    label_scores: ScoredValues | None  # for every row, in order. Also None for a real label
    concept_scores: ScoredValues | None
    concept_counts: dict[str, int]  # the number of values that were scored, by the concept's name
    findings: "JudgedSplit | None" = None  # the label's findings, each of which is scored as a binary concept


def config_for_whole_train_split(config: RunConfig) -> RunConfig:
    """Return `config` set to train on exactly the train split: on no subset of it, and not on val as well."""
    return config.model_copy(update={"subset": SubsetConfig(), "retrain": False})


def train_fold(run: Location, data: Location, store: Location, fold: Fold, worker: Worker) -> None:
    """Train a network like the run's on all folds but one, unless it is stored already. Every rank must call this.

    Args:
        run: The finished run, whose config is used.
        data: The packed data set.
        store: The folder that keeps the network.
        fold: The fold to leave out.
        worker: This rank.
    """
    config = fold_config(config_for_whole_train_split(read_card(run).config))
    with torch_settings(config, worker):
        StageRunner(Dataset(data), store, worker).train_without_fold(config, fold)


def judge_splits(
    run: Location, data: Location, store: Location, options: AuditOptions, worker: Worker
) -> list[JudgedSplit]:
    """Score the answers of each split by itself, so that val and test do not affect train. Every rank must call this.

    The slow steps are kept in `store` until all is done, so the same call goes on after an interruption.

    Args:
        run: The finished run.
        data: The packed data set.
        store: The folder that keeps the features and the folds' networks.
        options: The splits, and how to judge them.
        worker: This rank.

    Returns:
        On the leading rank, a result for each split of `options`. On the others, an empty list.
    """
    judged = []
    dataset = Dataset(data)
    with opened_model(run, worker) as model:
        weights = tensors_checksum(model.predictor.state_dict())
        inputs = [weights, model.config.stage_inputs(), dataset.manifest.fingerprint, asdict(options)]
        folder = store / f".unfinished-audit-{json_digest(inputs)}"
        steps = SavedSteps(folder, worker.emit)
        for split in options.splits:
            dataset, prediction = _held_out_predictions(model, data, store, split, options, worker, steps)
            judged.append(score_split(dataset, split, prediction, options, worker, steps))
    if not worker.ranks.is_leader:
        return []
    remove_tree(folder)
    return judged


def _held_out_predictions(
    model: SavedModel,
    data: Location,
    store: Location,
    split: str,
    options: AuditOptions,
    worker: Worker,
    steps: SavedSteps,
) -> tuple[Dataset, SplitPrediction]:
    """Predict each image of `split`: out of fold for train, and with the run's model for val and test.

    Returns:
        The data set, with its classes and concepts coded as in the predictions, and the predictions.
    """
    dataset = Dataset(data)
    predictor = model.predictor
    with_concepts = options.concepts and predictor.predicts_concepts and bool(dataset.schema.concepts)
    if split == "train":
        stage_data = StageData(predictor.encoder, config_for_whole_train_split(model.config), dataset, store, worker)
        runner = StageRunner(dataset, store, worker)
        prediction = predict_out_of_fold(stage_data, runner.train_without_fold, options.folds, with_concepts, steps)
    else:
        schema = schema_for_scoring(model.schema, dataset.schema, with_concepts)
        dataset = Dataset(data, schema.model_copy(update={"privileged": dataset.schema.privileged}))
        stage_data = StageData(predictor.encoder, model.config, dataset, store, worker)
        samples = stage_data.all_samples(split, as_features=predictor.encoder.is_frozen)
        prediction = predict_samples(predictor, samples, model.schema, model.config, worker, f"reading {split}")
    label = prediction.label if predictor.predicts_label else None
    return dataset, SplitPrediction(label, prediction.concept_logits if with_concepts else None)


def score_split(
    dataset: Dataset, split: str, prediction: SplitPrediction, options: AuditOptions, worker: Worker, steps: SavedSteps
) -> JudgedSplit:
    """Score the labels and the concept values of a split. Every rank must call this.

    Args:
        dataset: The data, coded as in the predictions.
        split: The split to score.
        prediction: The judge's output for each image, which is the prior.
        options: Has the annotators' column, and all splits that are audited.
        worker: This rank.
        steps: Shows the progress, and keeps each block's result.
    """
    if dataset.schema.label.findings and prediction.label is not None:
        as_concepts = with_findings_as_concepts(dataset)
        findings = score_split(as_concepts, split, SplitPrediction(None, prediction.label), options, worker, steps)
        concepts = score_split(dataset, split, prediction._replace(label=None), options, worker, steps)
        return concepts._replace(findings=findings)
    schema = dataset.schema
    rows = dataset.samples(split).annotations
    annotators = split_annotators(dataset, split, options.annotator)
    predicted_label = label_scores = concept_scores = None
    if prediction.label is not None and schema.label.is_real:
        predicted_label = prediction.label[annotators.image]
    elif prediction.label is not None:
        predicted_label = likeliest(prediction.label)[annotators.image]
        question = Question(prediction.label, torch.from_numpy(rows.label).long(), schema.label.is_ordinal)
        if split != "train":
            question = fit_label_shift(question, annotators.image)(question)
        scores = score_annotations([question], annotators, worker.ranks, steps, f"scoring {split} labels")
        agrees = (predicted_label == question.given)[:, None]
        label_scores = ScoredValues.of(scores, torch.ones_like(agrees), agrees, torch.ones_like(agrees))

    audited = {position: concept for position, concept in enumerate(schema.concepts) if concept.kind != "real"}
    counts = {}
    if (logits := prediction.concept_logits) is not None:
        value_count = count_concept_values(dataset, options.splits)
        concept_scores = score_concept_values(dataset, split, logits, annotators, value_count, worker.ranks, steps)
        known = (~np.isnan(rows.concepts)).sum(0)
        counts = {concept.name: int(known[position]) for position, concept in audited.items()}
    schema = schema.model_copy(update={"concepts": tuple(audited.values())})
    return JudgedSplit(schema, predicted_label, label_scores, concept_scores, counts)
