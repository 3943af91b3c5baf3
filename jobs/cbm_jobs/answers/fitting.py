"""Chooses the answer model for `cbm intervene`: fits a new one or takes the run's, and saves the one to keep."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from cbm_core.answers.answer_file import FILE_NAME, load_answer_model, save_answer_model, stored_answer_model
from cbm_core.answers.answer_model import AnswerModel
from cbm_core.errors import UserError, suggest
from cbm_core.events import Emit, Notice
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema
from cbm_core.storage.files import is_writable
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.run_data import open_feature_store
from cbm_jobs.answers.answer_tables import AnswerTable
from cbm_jobs.answers.worker import FITTED_SPLITS, InterventionOptions, assume_on_worker, fit_on_worker
from cbm_shards.format.dataset import Dataset

FEWEST_VAL_IMAGES = 20  # with people's answers. How far to believe people is chosen on those images
NEVER_WRONG = (
    "These figures are for answers that are never wrong, and the run does not keep that trust. "
    "Give real people's with --answers."
)


def question_settings(schema: Schema, costs: Mapping[str, float] | None, sure: float | None) -> dict[str, Any]:
    """Check the user's settings for asking questions, and return those that were given as fields of `AnswerSettings`.

    Args:
        schema: The model's concepts.
        costs: The cost of asking about each group, by its name.
        sure: The probability at which asking stops.
    """
    groups = dict.fromkeys(concept.group for concept in schema.concepts)
    settings: dict[str, Any] = {}
    for group, cost in (costs or {}).items():
        if group not in groups:
            raise UserError(f"--cost: the model has no group of concepts {group!r}. {suggest(group, groups)}")
        if not (isinstance(cost, int | float) and 0 < cost < math.inf):
            raise UserError(f"--cost: {group} must cost a number above 0, not {cost!r}.")
        settings.setdefault("costs", {})[group] = float(cost)
    if sure is not None:
        if not 0 < sure <= 1:
            raise UserError(f"--sure is a probability, such as 0.95, so it cannot be {sure:g}.")
        settings["sure"] = sure
    return settings


def count_answered_images(people: AnswerTable, dataset: Dataset, split: str) -> int:
    """Return how many images in a `split` of `dataset` have answers in `people`. A split that is absent has 0."""
    if split not in dataset.manifest.splits:
        return 0
    return len(set(people.images).intersection(dataset.image_names(split).to_pylist()))


def with_answer_model(
    run: RunFolder,
    model: SavedModel,
    dataset: Dataset,
    schema: Schema,
    options: InterventionOptions,
    new_settings: Mapping[str, Any],
    launch: Launch,
    emit: Emit,
) -> InterventionOptions:
    """Return `options` with the answer model to score, and update the run's stored answer model.

    The stored one is replaced only by one that was fitted on people's answers, and on at least as many. The data's
    recorded concepts are never wrong, so an answer model that was fitted on those is scored but not saved.

    Args:
        run: The run's folder.
        model: The run's model.
        dataset: The data to score.
        schema: The model's label and concepts.
        options: What to score, with any answers of people.
        new_settings: The result of `question_settings`, which is saved too.
        launch: Runs a job on the workers.
        emit: Gets the notices.
    """
    stored = stored_answer_model(model, run.path)
    obstacle = _why_fitting_is_impossible(options)
    kept = stored if stored and stored.settings.rows else None
    with open_feature_store(run) as store:
        fitted = None if obstacle else launch(partial(fit_on_worker, run.path, schema, store, options), emit)
        if fitted and options.people:
            if kept and kept.settings.is_of_people and kept.settings.rows > fitted.model.settings.rows:
                fitted = None
                path = run.path / FILE_NAME
                emit(Notice(f"{path} was fitted on more answers, so it is used. To fit on these, remove it."))
            else:
                kept = fitted.model
        if kept is None and (source := _data_with_training_concepts(dataset, options)):
            kept = launch(partial(assume_on_worker, run.path, source.folder, schema, store), emit)
    if kept is None:
        kept = load_answer_model(model, run.path)

    scored = kept
    if fitted:
        scored = fitted.from_train if options.split == "val" else fitted.model
    stored_settings = stored.settings.model_dump(include={"costs", "sure"}) if stored else {}
    for answer_model in (kept, scored):
        answer_model.update(**{**stored_settings, **new_settings})

    if obstacle:
        emit(Notice(f"{obstacle} So evidence is scored with the run's answer model as it is."))
    elif not options.people:
        emit(Notice(NEVER_WRONG))
    counted_splits = FITTED_SPLITS if fitted is None and kept.settings.is_of_people else ("train",)
    if options.split in counted_splits:
        text = f"How people answer was counted on {options.split} too, so evidence looks better here than it is."
        emit(Notice(text, warning=True))
    if new_settings or (kept is not stored and kept.settings.rows):
        _save_and_notify(kept, kept is not stored, model, run, emit)
    return replace(options, answer_model=scored)


def _data_with_training_concepts(scored: Dataset, options: InterventionOptions) -> Dataset | None:
    """Return the data from which to build an answer model of ordinary people, if it has concepts and a train split."""
    dataset = Dataset(options.val_data) if options.val_data else scored
    return dataset if dataset.schema.concepts and "train" in dataset.manifest.splits else None


def _save_and_notify(answer_model: AnswerModel, is_new: bool, model: SavedModel, run: RunFolder, emit: Emit) -> None:
    """Save the answer model in the run's folder and say what changed, or warn that the folder is read-only."""
    if not is_writable(run.path):
        emit(Notice(f"{run.path} is read-only, so the answer model is not saved.", warning=True))
        return
    save_answer_model(answer_model, model, run.path)
    people = "these people" if answer_model.settings.is_of_people else "ordinary people"
    change = f"a model of how {people} answer" if is_new else "the new --cost and --sure"
    emit(Notice(f"{run.path / FILE_NAME} has {change}, for `predict`, `serve`, `report` and `export`."))


def _why_fitting_is_impossible(options: InterventionOptions) -> str | None:
    """Return a sentence on why no answer model can be fitted, or None if one can."""
    if options.val_data is None:
        return "How far to believe answers is chosen on a val split, and the data has none."
    dataset = Dataset(options.val_data)
    if options.people is None:
        return None if dataset.schema.concepts else f"{dataset.folder} has no concepts to fit the answers on."
    if (count := count_answered_images(options.people, dataset, "val")) < FEWEST_VAL_IMAGES:
        return (
            f"How far to believe people is chosen on their answers for at least {FEWEST_VAL_IMAGES} val images, "
            f"and the table has them for {count}."
        )
    return None
