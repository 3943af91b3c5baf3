"""The jobs that every rank runs for `cbm intervene`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbm_core.answers.answer_model import AnswerModel, ConceptAnswers, predict_prior
from cbm_core.answers.assumed_people import val_rows_to_simulate
from cbm_core.answers.evidence import UseName, create_evidence
from cbm_core.answers.fitting import FittedAnswerModels, PairedAnswers, RecordedRows, fit_answer_model, val_rows_needed
from cbm_core.answers.intervention_curves import AnsweredRows, Interventions, Invisible, Policy, expert_answers
from cbm_core.answers.overrides import AdditiveAnswers, Override
from cbm_core.answers.questioning import replay_questions
from cbm_core.events import Progress
from cbm_core.models.bottleneck import Correctable
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_distributed.worker.confidence import independent_rows
from cbm_distributed.worker.evaluation import opened_model
from cbm_distributed.worker.final_model import assumed_answer_model_for
from cbm_distributed.worker.torch_settings import torch_threads
from cbm_jobs.analyses.worker import encode_split
from cbm_jobs.answers.answer_tables import AnswerTable
from cbm_shards.format.dataset import Dataset

FITTED_SPLITS = ("train", "val")


@dataclass(frozen=True)
class InterventionOptions:
    """What `intervene` scores. Its docstring explains the first five fields."""

    policy: Policy
    split: str
    invisible: Invisible
    orders: int
    seed: int
    val_data: Location | None = None  # the data set whose val split is used for choices
    use: UseName = "override"  # the use of the main curve
    people: AnswerTable | None = None  # without people, the data's recorded concepts are the answers
    answer_model: AnswerModel | None = None  # without one, only overrides are scored
    most_rows: int | None = None  # without people, score only about so many rows: the first, which are random


def fit_on_worker(
    run: Location, schema: Schema, store: Location, options: InterventionOptions, worker: Worker
) -> FittedAnswerModels:
    """Fit an answer model on the train and val splits.

    Args:
        run: The run's folder.
        schema: The model's label and concepts.
        store: The folder of stages, where the backbone's output is kept.
        options: Has the data, and people's answers if there are any. Otherwise the recorded concepts are the answers.
        worker: This rank.
    """
    assert options.val_data is not None
    dataset = Dataset(options.val_data, schema)
    splits = [split for split in FITTED_SPLITS if split in dataset.manifest.splits]
    with opened_model(run, worker) as model:
        val = encode_split(model, dataset, "val", store, worker)
    with torch_threads(worker.threads):
        annotations = [dataset.samples(split).annotations for split in splits]
        label = torch.from_numpy(np.concatenate([rows.label for rows in annotations])).to(val.label.dtype)
        recorded = RecordedRows(label, torch.from_numpy(np.concatenate([rows.concepts for rows in annotations])))
        paired = _pair_answers(dataset, splits, options)
        is_of_people = options.people is not None
        fitted = fit_answer_model(model.predictor.cpu(), schema, recorded, paired, val.features, is_of_people)
        if is_of_people and schema.label.classes:
            of_val = _pair_answers(dataset, ["val"], options)
            rows, first_person = np.unique(of_val.rows.numpy(), return_index=True)
            chosen = first_person[np.isin(rows, independent_rows(dataset.samples("val")))][: val_rows_needed(schema)]
            of_val = of_val.select(torch.from_numpy(chosen))
            with torch.no_grad():
                prior = predict_prior(model.predictor, val.features[of_val.rows])
            evidence = create_evidence(fitted.from_train, model.predictor, schema)
            if len(chosen):
                fitted.model.track_record = replay_questions(evidence, prior, of_val.answers, val.label[of_val.rows])
        return fitted


def assume_on_worker(run: Location, data: Location, schema: Schema, store: Location, worker: Worker) -> AnswerModel:
    """Build the answer model of ordinary people, as training does, for a run that lacks it.

    Args:
        run: The run's folder.
        data: A data set with concepts and a train split.
        schema: The model's label and concepts.
        store: The folder of stages, where the backbone's output is kept.
        worker: This rank.
    """
    dataset = Dataset(data, schema)
    val = None
    with opened_model(run, worker) as model:
        if "val" in dataset.manifest.splits and not model.config.retrain:
            val = encode_split(model, dataset, "val", store, worker, val_rows_to_simulate(schema))
    with torch_threads(worker.threads):
        return assumed_answer_model_for(model, dataset.samples("train"), val)


def intervene_on_worker(
    run: Location, data: Location, schema: Schema, store: Location, options: InterventionOptions, worker: Worker
) -> dict[str, Any]:
    """Compute a run's intervention curve for each possible use of the answers.

    Args:
        run: The run's folder.
        data: The data set to score.
        schema: The model's label and concepts.
        store: The folder of stages. The backbone's output is kept there, so it is computed once for all policies.
        options: The split, the answers and the order of the questions.
        worker: This rank.

    Returns:
        The keys `curve`, `curves` and `count` of an `InterventionResult`, and where they apply `order` and `stopping`.
    """
    val_cases = None
    with opened_model(run, worker) as model:
        cases = _encode_cases(model, Dataset(data, schema), options.split, store, options, worker)
        if options.policy == "fixed":
            val_cases = _encode_cases(model, Dataset(options.val_data or data, schema), "val", store, options, worker)
    with torch_threads(worker.threads):  # the rest runs on the CPU, even if the worker has a GPU
        predictor = model.predictor.cpu()
        uses: dict[UseName, AdditiveAnswers] = {}
        if isinstance(predictor, Correctable):
            uses["override"] = Override(predictor, schema)
        if options.answer_model:
            uses["evidence"] = create_evidence(options.answer_model, predictor, schema)
        by_use = {name: Interventions(predictor, schema, cases, use) for name, use in uses.items()}
        result: dict[str, Any] = {"count": len(cases.label)}
        if val_cases is None:
            turns = _order_for_each_row(by_use, options)
        else:
            turns = Interventions(predictor, schema, val_cases, uses[options.use]).most_helpful_first()
            result["order"] = [uses[options.use].groups[group] for group in turns.argsort()]
        curves = {}
        for name, interventions in by_use.items():
            orders = _random_orders(interventions, options, worker) if options.policy == "random" else iter([turns])
            curves[name] = interventions.curve(orders)
        if "evidence" in by_use and schema.label.classes:
            result["stopping"] = by_use["evidence"].early_stopping(turns)
        return {"curve": curves[options.use], "curves": curves, **result}


def _pair_answers(dataset: Dataset, splits: list[str], options: InterventionOptions) -> PairedAnswers:
    """Pair each person's answers with each annotation row of their image. Rows are numbered through all `splits`."""
    annotations = [dataset.samples(split).annotations for split in splits]
    people = options.people
    if people is None:
        truth = torch.from_numpy(np.concatenate([rows.concepts for rows in annotations]))
        is_invisible = torch.from_numpy(np.concatenate([dataset.is_invisible(split) for split in splits]))
        return PairedAnswers(
            torch.arange(len(truth)), ConceptAnswers(expert_answers(truth, is_invisible, options.invisible))
        )
    answered_images = set(people.images)
    rows_of_image = {}
    start = 0
    for split, rows in zip(splits, annotations, strict=True):
        for sample, name in enumerate(dataset.image_names(split).to_pylist()):
            if name in answered_images:
                rows_of_image[name] = range(start + rows.first_row[sample], start + rows.first_row[sample + 1])
        start += len(rows.label)
    pairs = sorted(
        (row, answer_row) for answer_row, name in enumerate(people.images) for row in rows_of_image.get(name, ())
    )
    annotation_rows, answer_rows = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    return PairedAnswers(annotation_rows, people.answers[answer_rows], people.presumably_asked()[answer_rows])


def _encode_cases(
    model: SavedModel, dataset: Dataset, split: str, store: Location, options: InterventionOptions, worker: Worker
) -> AnsweredRows:
    """Return the rows of a split that have answers, each with the encoder's output for its image."""
    paired = _pair_answers(dataset, [split], options)
    if options.people is None:
        encoded = encode_split(model, dataset, split, store, worker, options.most_rows)
        return AnsweredRows(encoded.features, encoded.label, paired.answers[: len(encoded.label)])
    encoded = encode_split(model, dataset, split, store, worker)
    return AnsweredRows(encoded.features[paired.rows], encoded.label[paired.rows], paired.answers)


def _order_for_each_row(by_use: Mapping[UseName, Interventions], options: InterventionOptions) -> Tensor:
    """Return the (rows, groups) order of questions for any policy but "fixed". Both uses get the same questions."""
    if options.policy == "informative":
        return by_use["evidence"].most_informative_first()
    interventions = by_use[options.use]
    if options.policy == "random":
        return next(interventions.random_orders(1, options.seed))
    if options.policy == "uncertain":
        return interventions.most_uncertain_first()
    return interventions.learnt_order()


def _random_orders(interventions: Interventions, options: InterventionOptions, worker: Worker) -> Iterator[Tensor]:
    """Yield the random orders, and report the progress after each."""
    for done, order in enumerate(interventions.random_orders(options.orders, options.seed), start=1):
        yield order
        worker.emit(Progress("random orders", done, options.orders))
