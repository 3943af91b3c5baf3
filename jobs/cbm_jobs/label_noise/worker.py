"""Judges a data set's labels and concepts, each by a model that never trained on its image."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.config import RunConfig, SubsetConfig
from cbm_core.label_noise.annotations import Question, at_own_frequencies
from cbm_core.label_noise.verdicts import Verdicts, judge_answers
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import Prediction
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel, read_card
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import Location
from cbm_distributed.worker.judges import fold_config, out_of_fold, predictions
from cbm_distributed.worker.stage_data import StageData
from cbm_distributed.worker.stage_runner import StageRunner
from cbm_distributed.worker.training import opened_model, torch_settings
from cbm_shards.format.annotators import split_annotators
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import Fold


@dataclass(frozen=True)
class AuditOptions:
    splits: tuple[str, ...]
    annotator: str | None  # the column
    folds: int | None
    concepts: bool


class Judged(NamedTuple):
    """One split. What the model does not predict is None."""

    schema: Schema  # by which the values are coded. It has no real concepts
    predicted: Tensor | None  # each row's label, by the judge alone
    label: Verdicts | None  # also None for a real label
    concepts: Verdicts | None
    is_as_predicted: Tensor | None  # (rows, concepts)


def on_all_of_train(config: RunConfig) -> RunConfig:
    return config.model_copy(update={"subset": SubsetConfig(), "retrain": False})


def train_fold(run: Location, data: Location, store: Location, fold: Fold, worker: Worker) -> None:
    config = fold_config(on_all_of_train(read_card(run).config))
    with torch_settings(config, worker):
        StageRunner(Dataset(data), store, worker).without_fold(config, fold)


def audit_run(run: Location, data: Location, store: Location, options: AuditOptions, worker: Worker) -> list[Judged]:
    """Each split is judged by itself, so that no val or test label is weighed with those of train."""
    judged = []
    with opened_model(run, worker) as model:
        for split in options.splits:
            dataset, found = _opinions(model, data, store, split, options, worker)
            if worker.ranks.leads:
                judged.append(_judged(dataset, split, found, options.annotator))
    return judged


def _opinions(
    model: SavedModel, data: Location, store: Location, split: str, options: AuditOptions, worker: Worker
) -> tuple[Dataset, Prediction]:
    dataset, predictor = Dataset(data), model.predictor
    concepts = options.concepts and predictor.predicts_concepts and bool(dataset.schema.concepts)
    if split == "train":
        own = StageData(predictor.encoder, on_all_of_train(model.config), dataset, store, worker)
        found = out_of_fold(own, StageRunner(dataset, store, worker).without_fold, options.folds, concepts)
    else:
        schema = schema_for_scoring(model.schema, dataset.schema, concepts)
        dataset = Dataset(data, schema.model_copy(update={"privileged": dataset.schema.privileged}))
        own = StageData(predictor.encoder, model.config, dataset, store, worker)
        samples = own.all_samples(split, as_features=predictor.encoder.is_frozen)
        found = predictions(predictor, samples, model.config, worker, f"reading {split}")
    return dataset, Prediction(found.label if predictor.predicts_label else None, found[1] if concepts else None)


def _judged(dataset: Dataset, split: str, found: Prediction, column: str | None) -> Judged:
    schema, rows, who = dataset.schema, dataset.samples(split).annotations, split_annotators(dataset, split, column)

    def verdicts(questions: list[Question]) -> Verdicts:
        return judge_answers(
            [own if split == "train" else at_own_frequencies(own, who.image) for own in questions], who
        )

    predicted = label = concepts = is_as_predicted = None
    if found.label is not None:
        predicted = (found.label if schema.label.is_real else found.label.argmax(1))[who.image]
        if not schema.label.is_real:
            label = verdicts([Question(found.label, torch.from_numpy(rows.label).long())])
    places = [place for place, concept in enumerate(schema.concepts) if concept.kind != "real"]
    if found.concept_logits is not None and places:
        units, given = ConceptLayout(schema.concepts).units, torch.from_numpy(np.nan_to_num(rows.concepts, nan=-1))
        pads = [(int(concept.kind == "binary"), 0) for concept in schema.concepts]  # no has a logit of 0
        questions = [Question(F.pad(found.concept_logits[:, units[j]], pads[j]), given[:, j].long()) for j in places]
        concepts = verdicts(questions)
        is_as_predicted = torch.stack([logits.argmax(1)[who.image] == own for logits, own in questions], 1)
    kept = tuple(schema.concepts[place] for place in places)
    return Judged(schema.model_copy(update={"concepts": kept}), predicted, label, concepts, is_as_predicted)
