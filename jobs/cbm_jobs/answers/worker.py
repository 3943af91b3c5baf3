"""What every rank runs for `cbm intervene`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbm_core.answers.answer_model import AnswerModel, Answers
from cbm_core.answers.assumed_people import val_rows_to_simulate
from cbm_core.answers.fitting import Answered, Fitted, Recorded, fit_answer_model
from cbm_core.answers.intervention_curves import Cases, Interventions, Invisible, Policy, expert_answers
from cbm_core.answers.uses import Override, Use, UseName, as_evidence
from cbm_core.events import Progress
from cbm_core.models.bottleneck import Correctable
from cbm_core.ranks import Worker
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import Location
from cbm_distributed.worker.final_model import assumed_for
from cbm_distributed.worker.training import opened_model, torch_threads
from cbm_jobs.analyses.worker import encoded_rows
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.concept_cells import AnswerTable

FITTED_ON = ("train", "val")


@dataclass(frozen=True)
class InterventionOptions:
    policy: Policy
    split: str
    invisible: Invisible
    orders: int
    seed: int
    val_data: Location | None = None  # where choices are made, if not in the data that is scored
    use: UseName = "override"
    people: AnswerTable | None = None  # or else the data's own concepts answer
    answer_model: AnswerModel | None = None  # without it, only overrides are scored


def fit_answers_run(
    run: Location, schema: Schema, store: Location, options: InterventionOptions, worker: Worker
) -> Fitted:
    """Fit an answer model to the people in `options`, or else to the data's own concepts."""
    assert options.val_data is not None
    dataset = Dataset(options.val_data, schema)
    splits = [split for split in FITTED_ON if split in dataset.manifest.splits]
    with opened_model(run, worker) as model:
        val = encoded_rows(model, dataset, "val", store, worker)
    with torch_threads(worker.threads):
        rows = [dataset.samples(split).annotations for split in splits]
        label = torch.from_numpy(np.concatenate([own.label for own in rows])).to(val.label.dtype)
        recorded = Recorded(label, torch.from_numpy(np.concatenate([own.concepts for own in rows])))
        answered = _answered(dataset, splits, options)
        return fit_answer_model(
            model.predictor.cpu(), schema, recorded, answered, val.features, options.people is not None
        )


def assume_answers_run(run: Location, data: Location, schema: Schema, store: Location, worker: Worker) -> AnswerModel:
    """The answer model that training writes, for a run that lacks it."""
    dataset, val = Dataset(data, schema), None
    with opened_model(run, worker) as model:
        if "val" in dataset.manifest.splits and not model.config.retrain:
            val = encoded_rows(model, dataset, "val", store, worker, val_rows_to_simulate(schema))
    with torch_threads(worker.threads):
        return assumed_for(model, dataset.samples("train"), val)


def _answered(dataset: Dataset, splits: list[str], options: InterventionOptions) -> Answered:
    """The rows are numbered through the splits. Each person's answers go with each annotation row of the image."""
    annotations = [dataset.samples(split).annotations for split in splits]
    if options.people is None:
        truth = torch.from_numpy(np.concatenate([own.concepts for own in annotations]))
        is_invisible = torch.from_numpy(np.concatenate([dataset.is_invisible(split) for split in splits]))
        return Answered(torch.arange(len(truth)), Answers(expert_answers(truth, is_invisible, options.invisible)))
    wanted, spans, start = set(options.people.images), {}, 0
    for split, own in zip(splits, annotations, strict=True):
        for sample, name in enumerate(dataset.image_names(split).to_pylist()):
            if name in wanted:
                spans[name] = range(start + own.first_row[sample], start + own.first_row[sample + 1])
        start += len(own.label)
    pairs = sorted((row, n) for n, name in enumerate(options.people.images) for row in spans.get(name, ()))
    rows, people = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    return Answered(rows, options.people.answers[people], options.people.presumably_asked()[people])


def intervene_run(
    run: Location, data: Location, schema: Schema, store: Location, options: InterventionOptions, worker: Worker
) -> dict[str, Any]:
    """The backbone's output is a stored stage, so it is computed once for all points, orders, policies and uses."""
    with opened_model(run, worker) as model:
        places = [(data, options.split), *([(options.val_data or data, "val")] if options.policy == "fixed" else [])]
        cases = [_cases(model, Dataset(path, schema), split, store, options, worker) for path, split in places]
    with torch_threads(worker.threads):  # the rest is the CPU's work, also beside a GPU
        predictor, uses = model.predictor.cpu(), dict[UseName, Use]()
        if isinstance(predictor, Correctable):
            uses["override"] = Override(predictor, schema)
        if options.answer_model:
            uses["evidence"] = as_evidence(options.answer_model, predictor, schema)
        tested = {name: Interventions(predictor, schema, cases[0], use) for name, use in uses.items()}
        result: dict[str, Any] = {"count": len(cases[0].label)}
        if options.policy == "fixed":
            turns = Interventions(predictor, schema, cases[1], uses[options.use]).most_helpful_first()
            result["order"] = [uses[options.use].groups[group] for group in turns.argsort()]
        else:
            turns = _own_order(tested, options)
        curves = {
            name: own.curve(_random_orders(own, options, worker) if options.policy == "random" else iter([turns]))
            for name, own in tested.items()
        }
        if "evidence" in tested and schema.label.classes:
            result["stopping"] = tested["evidence"].stopping(turns)
        return {"curve": curves[options.use], "curves": curves, **result}


def _own_order(tested: Mapping[UseName, Interventions], options: InterventionOptions) -> Tensor:
    """Both uses get the same questions."""
    if options.policy == "informative":
        return tested["evidence"].most_informative_first()
    chosen = tested[options.use]
    if options.policy == "random":
        return next(chosen.random_orders(1, options.seed))
    return chosen.most_uncertain_first() if options.policy == "uncertain" else chosen.as_learnt()


def _cases(
    model: SavedModel, dataset: Dataset, split: str, store: Location, options: InterventionOptions, worker: Worker
) -> Cases:
    rows, answered = encoded_rows(model, dataset, split, store, worker), _answered(dataset, [split], options)
    chosen = slice(None) if options.people is None else answered.rows
    return Cases(rows.features[chosen], rows.label[chosen], answered.answers)


def _random_orders(tested: Interventions, options: InterventionOptions, worker: Worker) -> Iterator[Tensor]:
    for done, order in enumerate(tested.random_orders(options.orders, options.seed), start=1):
        yield order
        worker.emit(Progress("random orders", done, options.orders))
