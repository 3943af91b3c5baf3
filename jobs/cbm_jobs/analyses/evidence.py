"""Finds the answer model for `cbm intervene`: fits one, takes the run's own, or says why there is none."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from cbm_core.errors import UserError, suggest
from cbm_core.events import Emit, Notice
from cbm_core.saved.answers import FILE, save_answer_model, stored_answer_model
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import is_writable
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.interventions import InterventionOptions, fit_answers_run
from cbm_jobs.analyses.analysis import feature_store
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.answer_tables import AnswerTable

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
    schema: Schema,
    options: InterventionOptions,
    asking: Mapping[str, Any],
    launch: Launch,
    emit: Emit,
) -> InterventionOptions:
    """It is saved if the command asks for evidence in any way, unless the run has one of people from more rows."""
    is_needed = options.use == "evidence" or options.policy == "informative" or bool(asking)
    is_kept, path = is_needed or options.people is not None, run.path / FILE
    stored = stored_answer_model(model, run.path) if is_kept else None
    of_people = stored if stored and stored.settings.is_of_people else None
    changes = {**(stored.settings.model_dump(include={"costs", "sure"}) if stored else {}), **asking}
    if (obstacle := _obstacle(options)) is None:
        with feature_store(run) as store:
            kept, from_train = launch(partial(fit_answers_run, run.path, schema, store, options), emit)
        scored = from_train if options.split == "val" else kept
        for own in (kept, from_train):
            own.settings = own.settings.model_copy(update={**changes, "is_of_people": options.people is not None})
        if of_people and not options.people:
            kept = of_people
            emit(Notice(f"These figures are of the data's own concepts. {path} remains the model of people."))
        elif of_people and of_people.settings.rows > kept.settings.rows:
            scored = kept = of_people
            emit(Notice(f"{path} was fitted on more answers, so it is used. To fit on these instead, remove it."))
    elif options.people and of_people:
        scored = kept = of_people
        emit(Notice(f"{obstacle} So the run's own model of how people answer is used."))
    elif is_needed:
        raise UserError(obstacle)
    else:
        emit(Notice(f"{obstacle} So only overrides are scored."))
        return options
    if options.split == "train" or (options.split == "val" and scored is of_people):
        emit(Notice(f"How people answer was counted on {options.split} too, which flatters evidence here.", True))
    kept.settings = kept.settings.model_copy(update=changes)
    if is_kept and (asking or kept is not stored) and is_writable(run.path):
        save_answer_model(kept, model, run.path)
        verb = "is saved as" if stored is None else "has the new --cost and --sure in" if kept is stored else "replaces"
        emit(Notice(f"The model of the answers {verb} {path}. `predict`, `report` and `export` can use it."))
    elif is_kept and not is_writable(run.path):
        emit(Notice(f"{run.path} is read-only, so the model of the answers is not saved.", warning=True))
    return replace(options, answer_model=scored)


def _obstacle(options: InterventionOptions) -> str | None:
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
