"""Finds the answer model for `cbm intervene`: fits one, or takes the run's own."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from cbm_core.answers.answer_file import FILE, load_answer_model, save_answer_model, stored_answer_model
from cbm_core.answers.answer_model import AnswerModel
from cbm_core.errors import UserError, suggest
from cbm_core.events import Emit, Notice
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import is_writable
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import feature_store
from cbm_jobs.answers.worker import FITTED_ON, InterventionOptions, assume_answers_run, fit_answers_run
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.concept_cells import AnswerTable

FEWEST_VAL_IMAGES = 20  # with people's answers, on which to choose how far to believe them


def asking_settings(schema: Schema, costs: Mapping[str, float] | None, sure: float | None) -> dict[str, Any]:
    """Those that were given."""
    groups, settings = dict.fromkeys(concept.group for concept in schema.concepts), dict[str, Any]()
    for group, cost in (costs or {}).items():
        if group not in groups:
            raise UserError(f"--cost: the model has no group of concepts {group!r}. {suggest(group, groups)}")
        if not (isinstance(cost, int | float) and 0 < cost < math.inf):
            raise UserError(f"--cost: {group} must cost a number above 0, not {cost!r}.")
        settings.setdefault("costs", {})[group] = float(cost)
    if sure is not None and not 0 < sure <= 1:
        raise UserError(f"--sure is a probability, such as 0.95, so it cannot be {sure:g}.")
    return settings | ({} if sure is None else {"sure": sure})


def answered_images(people: AnswerTable, dataset: Dataset, split: str) -> int:
    is_there = split in dataset.manifest.splits
    return len(set(people.images).intersection(dataset.image_names(split).to_pylist())) if is_there else 0


def with_answer_model(
    run: RunFolder,
    model: SavedModel,
    dataset: Dataset,
    schema: Schema,
    options: InterventionOptions,
    asking: Mapping[str, Any],
    launch: Launch,
    emit: Emit,
) -> InterventionOptions:
    """Add to `options` the answer model with which to score `dataset`, and bring the run's own up to date.

    The run's is replaced only by one that was fitted on people's answers. The data's own concepts are never wrong, so
    a model that was fitted on those is scored, and not saved.
    """
    stored = stored_answer_model(model, run.path)
    changes = {**(stored.settings.model_dump(include={"costs", "sure"}) if stored else {}), **asking}
    obstacle = _obstacle(options)
    with feature_store(run) as store:
        fitted = None if obstacle else launch(partial(fit_answers_run, run.path, schema, store, options), emit)
        kept = stored if stored and stored.settings.rows else None
        if fitted and options.people:
            if kept and kept.settings.is_of_people and kept.settings.rows > fitted.model.settings.rows:
                fitted = None
                emit(
                    Notice(f"{run.path / FILE} was fitted on more answers, so it is used. To fit on these, remove it.")
                )
            else:
                kept = fitted.model
        if kept is None and (source := _with_recorded_concepts(dataset, options)):
            kept = launch(partial(assume_answers_run, run.path, source.folder, schema, store), emit)
    if kept is None:
        kept = load_answer_model(model, run.path)
    scored = kept if fitted is None else fitted.from_train if options.split == "val" else fitted.model
    for each in (kept, scored):
        each.update(**changes)

    if obstacle:
        emit(Notice(f"{obstacle} So evidence is scored with the run's answer model as it is."))
    elif not options.people:
        emit(
            Notice(
                "These figures are for answers that are never wrong, and the run does not keep that trust. "
                "Give real people's with --answers."
            )
        )
    counted_on = FITTED_ON if fitted is None and kept.settings.is_of_people else ("train",)
    if options.split in counted_on:
        emit(Notice(f"How people answer was counted on {options.split} too, which flatters evidence here.", True))
    if asking or (kept is not stored and kept.settings.rows):
        _save(kept, stored, model, run, emit)
    return replace(options, answer_model=scored)


def _with_recorded_concepts(scored: Dataset, options: InterventionOptions) -> Dataset | None:
    """The data from whose training split ordinary people can be assumed."""
    dataset = Dataset(options.val_data) if options.val_data else scored
    return dataset if dataset.schema.concepts and "train" in dataset.manifest.splits else None


def _save(kept: AnswerModel, stored: AnswerModel | None, model: SavedModel, run: RunFolder, emit: Emit) -> None:
    if not is_writable(run.path):
        emit(Notice(f"{run.path} is read-only, so the answer model is not saved.", warning=True))
        return
    save_answer_model(kept, model, run.path)
    people = "these people" if kept.settings.is_of_people else "ordinary people"
    news = "the new --cost and --sure" if kept is stored else f"a model of how {people} answer"
    emit(Notice(f"{run.path / FILE} has {news}, for `predict`, `serve`, `report` and `export`."))


def _obstacle(options: InterventionOptions) -> str | None:
    """Why no answer model can be fitted, or None."""
    if options.val_data is None:
        return "How far to believe answers is chosen on a val split, and the data has none."
    dataset = Dataset(options.val_data)
    if options.people is None:
        return None if dataset.schema.concepts else f"{dataset.folder} has no concepts to fit the answers on."
    if (count := answered_images(options.people, dataset, "val")) < FEWEST_VAL_IMAGES:
        return (
            f"How far to believe people is chosen on their answers for at least {FEWEST_VAL_IMAGES} val images, "
            f"and the table has them for {count}."
        )
    return None
