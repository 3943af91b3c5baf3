"""Runs the judge on a data set, and turns the workers' tensors into tables with the data's names."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.errors import CbmError, UserError
from cbm_core.events import Emit, Event, Notice, Progress
from cbm_core.label_noise.votes import is_vote
from cbm_core.models.image_targets import MOST_FOLDS
from cbm_core.models.pretrained import store_pretrained_weights
from cbm_core.ranks import Ranks, Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import Location
from cbm_core.storage.saved_steps import SavedSteps
from cbm_distributed.launch.launcher import run_tasks
from cbm_distributed.launch.resources import is_on_cluster, resolve_resources, resolve_slots
from cbm_distributed.launch.tasks import Launch, Task, TaskResult
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.judges import FOLDS_FROM_SCRATCH, SplitPrediction, fold_config, judge_for
from cbm_jobs.analyses.run_data import make_launch, open_feature_store, warn_if_trained_on
from cbm_jobs.label_noise.concept_scores import ScoredValues, item_draws
from cbm_jobs.label_noise.results import JudgeKind
from cbm_jobs.label_noise.worker import AuditOptions, JudgedSplit, judge_splits, score_split, train_fold
from cbm_shards.format.annotations import is_reviewed
from cbm_shards.format.annotators import annotator_names
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import Fold
from cbm_shards.format.source import value_column


@dataclass(frozen=True)
class Hardware:
    """The hardware that the user asks for. None stands for the default."""

    parallel: int | None = None  # the number of folds that train at a time
    workers: int = 1
    cpus_per_worker: int | None = None
    gpus_per_worker: float | None = None


class AuditTables(NamedTuple):
    """A row for each audited answer, the most suspect first. A table is None if it would be empty.

    Both tables have these columns:

    - `image`, `sample` (the image's number), `split`, `annotator` and `source_row` identify the row.
    - `group` is the image's patient or other group, or else its sample.
    - `suggested`, `score` and `confidence` (the cautious one) are as in `AnnotationScores`.
    - `agrees` says whether the judge alone would give this answer.

    Except for a real label, they also have these:

    - `least_score` and `contradicted` are as in `AnnotationScores`.
    - `is_vote` is false where the row only repeats a person's vote.
    - `is_settled` is true where a cleaning has applied a person's verdict.
    - `random` is a uniform number for the item, by which the random sample is drawn.
    - `is_sampled` is false only in the rows of `scored_concepts` that `concepts` does not have.
    """

    labels: pd.DataFrame | None  # also has the column `label`
    concepts: pd.DataFrame | None  # also has `concept` and `value`. In a large audit, it is a random sample
    judge: JudgeKind  # what judged train, or "model" if train is not among the splits
    folds: int | None  # the number of networks, if `judge` is "folds"
    concept_counts: dict[str, int]  # the number of values that were scored, by the concept's name
    scored_concepts: pd.DataFrame | None  # the rows of `concepts`, and the most suspect of the other values
    findings: "AuditTables | None" = None  # the audit of the label's findings, which has them as its concepts


def resolve_splits(dataset: Dataset, split: str) -> tuple[str, ...]:
    """Return the splits of `dataset` that `split` means, which is one name or "all". Raise if the data lacks it."""
    if split == "all":
        return tuple(dataset.manifest.splits)
    dataset.split(split)
    return tuple(name for name in dataset.manifest.splits if name == split)


def compute_audit_tables(
    run: RunFolder,
    model: SavedModel,
    dataset: Dataset,
    options: AuditOptions,
    hardware: Hardware,
    emit: Emit,
    trains_folds: bool = True,
) -> AuditTables:
    """Score every label and concept value in some splits, each with a judge that did not train on its image.

    Args:
        run: The finished run, whose store keeps the features and the folds' networks.
        model: That run's model.
        dataset: The data to audit.
        options: The splits, and how to judge them.
        hardware: What the work runs on.
        emit: Receives progress and notices.
        trains_folds: False if the caller knows that the folds' networks are stored already.

    Returns:
        The scored rows.

    Raises:
        UserError: If the options are invalid, or the data does not fit the model.
    """
    if options.folds is not None and not 2 <= options.folds <= MOST_FOLDS:
        raise UserError(f"--folds must be from 2 to {MOST_FOLDS}, not {options.folds}.")
    if options.folds and "train" not in options.splits:
        raise UserError("--folds is for the train split. The run's own model judges the others.")
    with_concepts = options.concepts and model.predictor.predicts_concepts
    schema_for_scoring(model.schema, dataset.schema, with_concepts)  # raises if the data does not fit the model
    judge: JudgeKind = judge_for(model.config, options.folds) if "train" in options.splits else "model"
    folds = (options.folds or FOLDS_FROM_SCRATCH) if judge == "folds" else None
    resources = resolve_resources(hardware.workers, hardware.cpus_per_worker, hardware.gpus_per_worker)
    for split in options.splits:
        warn_if_trained_on(run.path, model.config, dataset, split, emit)

    with open_feature_store(run) as store:
        if is_on_cluster() and judge in ("pretrained", "folds"):
            store_pretrained_weights(model.config, store)
        if folds and trains_folds:
            _train_folds(run, model, dataset, store, folds, hardware, emit)
        job = partial(judge_splits, run.path, dataset.folder, store, replace(options, folds=folds))
        # The folds were announced when they trained, so the notices about reusing them are not shown.
        emit_of_job = partial(_emit_unless_plain_notice, emit) if folds else emit
        judged_splits = make_launch(run.path, dataset, resources)(job, emit_of_job)

    return _tables_of(dataset, options, judged_splits, judge, folds)


def tables_from_probabilities(
    dataset: Dataset, logits: Mapping[str, Tensor], annotator: str | None, emit: Emit
) -> AuditTables:
    """Score the labels of `dataset` with another model's `logits`, by split, as the judge.

    `annotator` is the column that names the annotators, and `emit` receives the progress.
    """
    options = AuditOptions(tuple(logits), annotator, folds=None, concepts=False)
    worker = Worker(Ranks(), torch.get_num_threads(), emit)
    judged = [
        score_split(dataset, split, SplitPrediction(of_split), options, worker, SavedSteps(emit=emit))
        for split, of_split in logits.items()
    ]
    return _tables_of(dataset, options, judged, "probabilities", None)


def _tables_of(
    dataset: Dataset, options: AuditOptions, judged_splits: Sequence[JudgedSplit], judge: JudgeKind, folds: int | None
) -> AuditTables:
    """Join the results for the splits of `options` into tables."""
    labels, concepts = [], []
    counts = Counter[str]()
    for split, judged in zip(options.splits, judged_splits, strict=True):
        builder = _TableBuilder(dataset, split, options.annotator)
        if judged.predicted_label is not None:
            labels.append(builder.label_table(judged))
        if judged.concept_scores is not None:
            concepts.append(builder.concept_table(judged))
            counts.update(judged.concept_counts)
    scored = _join_most_suspect_first(concepts)
    sample = scored if scored is None or scored["is_sampled"].all() else scored[scored["is_sampled"]]
    of_findings = [judged.findings for judged in judged_splits if judged.findings]
    findings = _tables_of(dataset, options, of_findings, judge, folds) if of_findings else None
    return AuditTables(_join_most_suspect_first(labels), sample, judge, folds, counts, scored, findings)


def _emit_unless_plain_notice(emit: Emit, event: Event) -> None:
    """Pass on every event, except for notices that are not warnings."""
    if not isinstance(event, Notice) or event.warning:
        emit(event)


class _FoldProgress:
    """Shows the training of all folds as one progress bar."""

    def __init__(self, count: int, emit: Emit) -> None:
        self._count = count
        self._emit = emit
        self._share_done: dict[str, float] = {}

    def started(self, task: str) -> None:
        """Note that a fold has begun."""
        self._share_done[task] = 0

    def on_event(self, task: str, event: Event) -> None:
        """Move the bar, if `event` reports a fold's progress."""
        if isinstance(event, Progress):
            self._share_done[task] = max(self._share_done.get(task, 0), 0.99 * event.done / event.total)
            self._emit(Progress("folds", int(1000 * sum(self._share_done.values())), 1000 * self._count))

    def ended(self, task: str, task_result: TaskResult) -> None:
        """Announce that a fold has finished or failed."""
        self._share_done[task] = 1
        self._emit(Notice(f"{task.capitalize()} of {self._count} has {task_result.status.lower()}."))


def _train_folds(
    run: RunFolder, model: SavedModel, dataset: Dataset, store: Location, count: int, hardware: Hardware, emit: Emit
) -> None:
    """Train `count` networks like the run's, each without one fold, and keep them in `store`."""
    emit(Notice(f"Training {count} networks, each without one fold. The same command again resumes or reuses them."))
    if fold_config(model.config).init_from:
        text = f"The folds start from {model.config.init_from}. If that trained on these labels, they look too good."
        emit(Notice(text, warning=True))
    slots = resolve_slots(
        count, hardware.parallel, hardware.workers, hardware.cpus_per_worker, hardware.gpus_per_worker
    )
    jobs = [partial(train_fold, run.path, dataset.folder, store, Fold(number, count)) for number in range(count)]
    tasks = [Task(f"fold {number}", partial(_launch_job, job)) for number, job in enumerate(jobs, start=1)]
    for name, result in run_tasks(tasks, slots, _FoldProgress(count, emit), emit).items():
        if result.status != "FINISHED":
            raise CbmError(f"{name.capitalize()} failed. {result.reason}")


def _launch_job(job: Callable[[Worker], None], launch: Launch, emit: Emit) -> None:
    launch(job, emit)


class _TableBuilder:
    """Builds one split's part of `AuditTables`. `annotator` is the column that names the annotators."""

    def __init__(self, dataset: Dataset, split: str, annotator: str | None) -> None:
        self._draws = item_draws(dataset, split)
        self._stored = dataset.rows(split)
        samples = dataset.samples(split)
        sample = samples.annotations.images
        columns = {
            "image": pd.Categorical.from_codes(sample, dataset.image_names(split).to_pylist()),
            "sample": sample,
            "group": sample if samples.groups is None else samples.groups[sample],
            "split": pd.Categorical.from_codes(np.zeros(len(sample), np.int8), [split]),
            "annotator": annotator_names(dataset, split, annotator),
            "source_row": self._stored["source_row"].to_numpy(),
        }
        self._rows = pd.DataFrame(columns)

    def label_table(self, judged: JudgedSplit) -> pd.DataFrame:
        """Return a row for each label. A real label's score is its distance from the prediction."""
        assert judged.predicted_label is not None
        predicted = judged.predicted_label.numpy()
        given = self._stored["label"].to_pandas()
        if judged.label_scores is None:
            score = np.abs(given.to_numpy() - predicted) / judged.schema.label.std
            return self._rows.assign(label=given, suggested=predicted, score=score, confidence=np.nan, agrees=False)
        given = given.cat.set_categories(judged.schema.label.classes)
        return self._rows_with_scores(None, given.array, judged.label_scores).assign(label=given.array)

    def concept_table(self, judged: JudgedSplit) -> pd.DataFrame:
        """Return a row for each concept value that the workers have kept, concept by concept."""
        assert judged.concept_scores is not None
        concepts = judged.schema.concepts
        names = pd.CategoricalDtype([concept.name for concept in concepts])
        question = judged.concept_scores.question
        by_concept = question.argsort(stable=True).split(question.bincount(minlength=len(concepts)).tolist())
        tables = []
        for position, (concept, answers) in enumerate(zip(concepts, by_concept, strict=True)):
            scores = ScoredValues._make(field[answers] for field in judged.concept_scores)
            if (column := value_column(judged.schema.label, concept.name)) not in self._stored.column_names:
                continue  # the model has a finding that the data lacks
            stored = self._stored[column].take(scores.row.numpy()).to_pandas()
            if concept.categories:
                given = stored.cat.set_categories(concept.categories).array
            else:
                given = pd.Categorical.from_codes(stored.astype(int), ("0", "1"))
            name = pd.Categorical.from_codes(np.full(len(given), position), dtype=names)
            tables.append(self._rows_with_scores(concept.name, given, scores).assign(concept=name, value=given))
        return pd.concat(_with_shared_categories(tables, ["value", "suggested"]), ignore_index=True)

    def _rows_with_scores(self, concept: str | None, given: pd.Categorical, scores: ScoredValues) -> pd.DataFrame:
        """Return the rows of some answers with their scores. A value that a person has reviewed counts as surely right.

        Args:
            concept: The concept's name, or None for the label.
            given: Each answer's value.
            scores: The answers, all to this one question.
        """
        rows = self._rows.iloc[scores.row.numpy()]
        is_settled = is_reviewed(self._stored, concept)[scores.row.numpy()]
        sample = rows["sample"].to_numpy()
        person = rows["annotator"].cat.codes.to_numpy(np.int64) + 1

        def column(figures: Tensor, if_settled: Any) -> NDArray[Any]:
            return np.where(is_settled, if_settled, figures.numpy())

        return rows.assign(
            suggested=pd.Categorical.from_codes(column(scores.suggested, given.codes), given.categories),
            score=column(scores.score, np.float32(0)),
            confidence=column(scores.cautious_confidence, np.float32(1)),
            least_score=column(scores.least_score, np.float32(0)),
            contradicted=column(scores.contradicted, np.float32(0)),
            is_vote=is_vote(sample, person, given.codes),
            is_settled=is_settled,
            random=self._draws(concept, sample),
            agrees=scores.agrees.numpy(),
            is_sampled=scores.is_sampled.numpy(),
        )


def _join_most_suspect_first(parts: list[pd.DataFrame]) -> pd.DataFrame | None:
    """Join the tables and sort the rows by score. Return None if there is no row.

    Text stays in categories, to save memory. Given and suggested values share theirs, so that they can be compared.
    """
    if not sum(map(len, parts)):
        return None
    text_columns = list(parts[0].select_dtypes("category"))
    value_columns = [name for name in text_columns if name in ("label", "value", "suggested")]
    parts = _with_shared_categories(parts, value_columns)
    for name in text_columns:
        if name not in value_columns and len(parts) > 1:
            parts = _with_shared_categories(parts, [name])
    return pd.concat(parts, ignore_index=True).sort_values(["score", "source_row"], ascending=[False, True])


def _with_shared_categories(parts: list[pd.DataFrame], columns: list[str]) -> list[pd.DataFrame]:
    """Give these `columns` of all `parts` the same categories."""
    names = list(dict.fromkeys(name for part in parts for column in columns for name in part[column].cat.categories))
    return [part.assign(**{column: part[column].cat.set_categories(names) for column in columns}) for part in parts]
