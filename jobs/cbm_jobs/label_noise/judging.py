"""Has a run judge a data set, and lays the verdicts out as tables with the data's own names."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.errors import CbmError, UserError
from cbm_core.events import Emit, Event, Notice, Progress
from cbm_core.label_noise.verdicts import Verdicts
from cbm_core.label_noise.voices import is_voice
from cbm_core.models.image_targets import MOST_FOLDS
from cbm_core.models.pretrained import stage_weights
from cbm_core.saved.model import SavedModel
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import Location
from cbm_distributed.launch.launcher import run_tasks
from cbm_distributed.launch.resources import is_on_cluster, resolve_resources, resolve_slots
from cbm_distributed.launch.tasks import Launch, Task, TaskResult
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.judges import FOLDS_FROM_SCRATCH, fold_config, judge_for
from cbm_jobs.analyses.analysis import feature_store, launch_for, warn_if_trained_on
from cbm_jobs.label_noise.worker import AuditOptions, Judged, audit_run, train_fold
from cbm_shards.format.annotations import is_reviewed
from cbm_shards.format.annotators import annotator_names
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import Fold
from cbm_shards.format.source import concept_column
from cbm_shards.hashed_rng import uniform


@dataclass(frozen=True)
class Hardware:
    parallel: int | None = None  # folds at a time
    workers: int = 1
    cpus_per_worker: int | None = None
    gpus_per_worker: float | None = None


class Tables(NamedTuple):
    """The most suspect first. Both tables have these columns, and class labels and concepts all of them:

    - image, sample, split and annotator name the row, and `group` its patient or else its image;
    - suggested, score, confidence (the cautious one), least_score and contradicted are as in `Verdicts`;
    - `agrees` says whether the judge alone would give that answer;
    - `is_voice` is false where the row only repeats a person's vote;
    - `is_settled` is true where a cleaning has applied a person's verdict;
    - `random` is a number for the image, or its concept, by which the random sample is drawn.
    """

    labels: pd.DataFrame | None  # with label
    concepts: pd.DataFrame | None  # with concept and value
    judge: str  # frozen, pretrained or folds; or model, if train is not among the splits
    folds: int | None


def splits_named(dataset: Dataset, split: str) -> tuple[str, ...]:
    if split != "all":
        dataset.split(split)
    return tuple(name for name in dataset.manifest.splits if split in (name, "all"))


def judged_tables(
    run: RunFolder,
    model: SavedModel,
    dataset: Dataset,
    options: AuditOptions,
    hardware: Hardware,
    emit: Emit,
    trains_folds: bool = True,
) -> Tables:
    """Judge the splits that `options` names. `trains_folds` is false where the folds' networks are already stored."""
    if options.folds is not None and not 2 <= options.folds <= MOST_FOLDS:
        raise UserError(f"--folds must be from 2 to {MOST_FOLDS}, not {options.folds}.")
    if options.folds and "train" not in options.splits:
        raise UserError("--folds is for the train split. The run's own model judges the others.")
    schema_for_scoring(model.schema, dataset.schema, options.concepts and model.predictor.predicts_concepts)
    judge = judge_for(model.config, options.folds) if "train" in options.splits else "model"
    folds = (options.folds or FOLDS_FROM_SCRATCH) if judge == "folds" else None
    resources = resolve_resources(hardware.workers, hardware.cpus_per_worker, hardware.gpus_per_worker)
    for split in options.splits:
        warn_if_trained_on(run.path, model.config, dataset, split, emit)
    with feature_store(run) as store:
        if is_on_cluster() and judge in ("pretrained", "folds"):
            stage_weights(model.config, store)
        if folds and trains_folds:
            _train_folds(run, model, dataset, store, folds, hardware, emit)
        job = partial(audit_run, run.path, dataset.folder, store, replace(options, folds=folds))
        judged = launch_for(run.path, dataset, resources)(job, partial(_without_reuse, emit) if folds else emit)
    labels, concepts = [], []
    for split, own in zip(options.splits, judged, strict=True):
        rows = _rows(dataset, split, options.annotator)
        labels += [] if own.predicted is None else [_of_labels(rows, dataset, split, own)]
        concepts += [] if own.concepts is None else _of_concepts(rows, dataset, split, own)
    return Tables(_ranked(labels), _ranked(concepts), judge, folds)


def _without_reuse(emit: Emit, event: Event) -> None:
    """The folds were announced as they trained."""
    if not isinstance(event, Notice) or event.warning:
        emit(event)


class _FoldWatcher:
    def __init__(self, count: int, emit: Emit) -> None:
        self.count, self.emit, self.shares = count, emit, dict[str, float]()

    def started(self, task: str) -> None:
        self.shares[task] = 0

    def heard(self, task: str, event: Event) -> None:
        if isinstance(event, Progress):
            self.shares[task] = max(self.shares.get(task, 0), 0.99 * event.done / event.total)
            self.emit(Progress("folds", int(1000 * sum(self.shares.values())), 1000 * self.count))

    def ended(self, task: str, task_result: TaskResult) -> None:
        self.shares[task] = 1
        self.emit(Notice(f"{task.capitalize()} of {self.count} has {task_result.status.lower()}."))


def _train_folds(
    run: RunFolder, model: SavedModel, dataset: Dataset, store: Location, count: int, hardware: Hardware, emit: Emit
) -> None:
    emit(Notice(f"Training {count} networks, each without one fold. The same command again resumes or reuses them."))
    if fold_config(model.config).init_from:
        text = f"The folds start from {model.config.init_from}. If that trained on these labels, they look too good."
        emit(Notice(text, warning=True))
    slots = resolve_slots(
        count, hardware.parallel, hardware.workers, hardware.cpus_per_worker, hardware.gpus_per_worker
    )
    jobs = [partial(train_fold, run.path, dataset.folder, store, Fold(number, count)) for number in range(count)]
    tasks = [Task(f"fold {number}", partial(_launched, job)) for number, job in enumerate(jobs, start=1)]
    for name, result in run_tasks(tasks, slots, _FoldWatcher(count, emit), emit).items():
        if result.status != "FINISHED":
            raise CbmError(f"{name.capitalize()} failed. {result.reason}")


def _launched(job: Any, launch: Launch, emit: Emit) -> None:
    launch(job, emit)


def _rows(dataset: Dataset, split: str, column: str | None) -> pd.DataFrame:
    sample, groups = dataset.samples(split).annotations.images, dataset.samples(split).groups
    columns = {
        "image": pd.Categorical.from_codes(sample, dataset.image_names(split).to_pylist()),
        "sample": sample,
        "group": sample if groups is None else groups[sample],
        "split": pd.Categorical.from_codes(np.zeros(len(sample), np.int8), [split]),
        "annotator": annotator_names(dataset, split, column),
        "source_row": dataset.rows(split, ["source_row"])[0].to_numpy(),
    }
    return pd.DataFrame(columns)


def _of_labels(rows: pd.DataFrame, dataset: Dataset, split: str, judged: Judged) -> pd.DataFrame:
    assert judged.predicted is not None
    label, given, predicted = (
        judged.schema.label,
        dataset.rows(split, ["label"])[0].to_pandas(),
        judged.predicted.numpy(),
    )
    if judged.label is None:
        score = np.abs(given.to_numpy() - predicted) / label.std
        return rows.assign(label=given, suggested=predicted, score=score, confidence=np.nan, agrees=False)
    given = given.cat.set_categories(label.classes)
    rows = _with_figures(rows, dataset, split, None, given, judged.label, 0, dataset.rows(split))
    return rows.assign(label=given, agrees=given.cat.codes == predicted)


def _of_concepts(rows: pd.DataFrame, dataset: Dataset, split: str, judged: Judged) -> list[pd.DataFrame]:
    assert judged.concepts is not None
    assert judged.is_as_predicted is not None
    stored, parts = dataset.rows(split), []
    for place, concept in enumerate(judged.schema.concepts):
        given = stored[concept_column(concept.name)].to_pandas()
        if concept.categories:
            given = given.cat.set_categories(concept.categories)
        else:
            given = pd.Series(pd.Categorical.from_codes(given.fillna(-1).astype(int), ("0", "1")))
        part = _with_figures(rows, dataset, split, concept.name, given, judged.concepts, place, stored).assign(
            concept=pd.Categorical.from_codes(np.zeros(len(rows), np.int8), [concept.name]),
            value=given,
            agrees=judged.is_as_predicted[:, place].numpy(),
        )
        parts.append(part[given.notna()])
    return parts


def _with_figures(
    rows: pd.DataFrame,
    dataset: Dataset,
    split: str,
    concept: str | None,
    given: pd.Series,
    verdicts: Verdicts,
    place: int,
    stored: pa.Table,
) -> pd.DataFrame:
    """Add the columns for one question, whose `place` in the verdicts is given. A person's verdict outranks them."""
    is_settled, codes, sample = is_reviewed(stored, concept), given.cat.codes.to_numpy(), rows["sample"].to_numpy()

    def unless_settled(figures: Tensor, settled: Any) -> NDArray[Any]:
        return np.where(is_settled, settled, figures[:, place].numpy())

    # With the fingerprint, labels that were corrected after a review get a new sample.
    purpose = f"spot check {dataset.manifest.part_of or dataset.manifest.fingerprint} {split} {concept or ''}"
    return rows.assign(
        suggested=pd.Categorical.from_codes(unless_settled(verdicts.suggested, codes), given.cat.categories),
        score=unless_settled(verdicts.score, np.float32(0)),
        confidence=unless_settled(verdicts.cautious_confidence, np.float32(1)),
        least_score=unless_settled(verdicts.least_score, np.float32(0)),
        contradicted=unless_settled(verdicts.contradicted, np.float32(0)),
        is_voice=is_voice(sample, rows["annotator"].cat.codes.to_numpy(np.int64) + 1, codes),
        is_settled=is_settled,
        random=uniform(purpose, sample if (kept := dataset.kept(split)) is None else kept[sample]),
    )


def _ranked(parts: list[pd.DataFrame]) -> pd.DataFrame | None:
    """Text stays in categories, which given and suggested values share so that they can be compared."""
    if not sum(map(len, parts)):
        return None
    texts = list(parts[0].select_dtypes("category"))
    values = [name for name in texts if name in ("label", "value", "suggested")]
    for columns in (values, *([name] for name in texts if name not in values)):
        parts = _with_shared_categories(parts, columns)
    return pd.concat(parts, ignore_index=True).sort_values(["score", "source_row"], ascending=[False, True])


def _with_shared_categories(parts: list[pd.DataFrame], columns: list[str]) -> list[pd.DataFrame]:
    names = list(dict.fromkeys(name for part in parts for column in columns for name in part[column].cat.categories))
    return [part.assign(**{column: part[column].cat.set_categories(names) for column in columns}) for part in parts]
