"""`cbm train`: checks a run, opens its folder, and starts its workers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from cbm_core.errors import UserError
from cbm_core.evaluation.metrics import Metrics
from cbm_core.events import Emit, Notice
from cbm_core.models.pretrained import store_pretrained_weights
from cbm_core.storage.files import to_location
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import (
    DEFAULT_MAX_RESTARTS,
    is_on_cluster,
    resolve_resources,
    with_fault_tolerance,
)
from cbm_distributed.launch.shared_storage import run_after_checking_markers, storage_markers
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.split_scores import warn_of_missed_classes
from cbm_distributed.worker.stage_data import apply_subset
from cbm_distributed.worker.training import preflight, train_run
from cbm_jobs.common.parameter_types import DataPath, OutputFolder
from cbm_jobs.common.terminal import terminal
from cbm_jobs.runs.attempts import (
    begin_attempt,
    damage_to_results,
    is_finished,
    record_to_resume,
    recording_history,
    reopen_if_damaged,
    run_settings,
)
from cbm_jobs.runs.automatic import check_budget, choose_config
from cbm_jobs.runs.constant_guess import warn_if_no_better_than_constant
from cbm_jobs.runs.recipe_files import RecipeLike, defaults_for, load_config, recipe_name
from cbm_jobs.runs.run_records import opened_run
from cbm_jobs.runs.seen_images import (
    inherited_training_images,
    refuse_untraced,
    save_training_images,
    without_training_images,
)
from cbm_shards.format.dataset import Dataset

RESUMING = "The same command resumes from the last checkpoint."


def train(
    recipe: RecipeLike | None = None,
    data: DataPath | None = None,
    out: OutputFolder | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    minutes: float | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    min_workers: int | None = None,
    max_restarts: int = DEFAULT_MAX_RESTARTS,
    stages: OutputFolder | None = None,
    quiet: bool = False,
) -> dict[str, Metrics]:
    """Train a model, or resume its training, and score it.

    Args:
        recipe: A built-in recipe, such as baseline, sequential, tram or cub/joint; a plug-in's method; or a YAML file
            of config keys. Without one, the best model that the data allows is chosen. In Python, also a dict of config
            keys.
        data: A packed data set. It is required.
        out: The run's folder. It is required. An unfinished run in it is resumed, if it has the same settings.
        overrides: Config keys that replace the recipe's, such as `{"epochs": 10, "seed": 1}`.
        minutes: Without a recipe: the time that the run may take. Any that is left over goes into fine-tuning.
        workers: The number of data-parallel workers. More than one runs on Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        min_workers: On a cluster that has no room for all the workers, go on with as few as this.
        max_restarts: How often to start again after a worker or its node fails. By default 3.
        stages: A folder in which runs share finished stages, such as frozen features. By default each run has its own.
        quiet: Show only warnings.

    Returns:
        The metrics by split, such as `result["test"]["accuracy"]`. A split that the data lacks is absent.

    Raises:
        UserError: If the settings do not fit the data, or `out` holds a run with other settings.
        Diverged: If a loss stops being finite.
    """
    if data is None or out is None:
        raise UserError('Name the data and the folder for the run, as in train(data="packed", out="runs/first").')
    check_budget(minutes, has_recipe=recipe is not None)
    run = RunFolder(to_location(out))
    if recipe is not None:
        config = load_config(recipe, overrides, run.defaults())
    dataset = Dataset(data)
    data_defaults = defaults_for(dataset.schema)
    if recipe is not None and data_defaults:
        config = load_config(recipe, overrides, data_defaults | run.defaults())
    resources = with_fault_tolerance(
        resolve_resources(workers, cpus_per_worker, gpus_per_worker), min_workers, max_restarts
    )
    store = None if stages is None else to_location(stages)
    reasons: list[str] = []
    if recipe is None:
        config, reasons = choose_config(dataset, overrides or {}, resources, minutes, run.record())
    # Changed settings are refused here, before the slower checks, and again in `begin`, under the lock.
    if record_to_resume(run, run_settings(config, dataset)) is None and recipe is not None:
        config = load_config(recipe, overrides, data_defaults)  # a failed run that is replaced passes on no defaults
    with terminal(quiet) as emit:
        weights = preflight(config, dataset, store or run.store(), emit).weights
    inherited = inherited_training_images(config, dataset)
    if inherited.unknown and (damage_to_results(run) or not is_finished(run)):
        refuse_untraced(inherited)

    def begin() -> None:
        record_to_resume(run, run_settings(config, dataset, weights))
        reopen_if_damaged(run, emit)
        if not is_finished(run):
            begin_attempt(
                run,
                config.method.name if recipe is None else recipe_name(recipe),
                config,
                dataset,
                weights,
                store,
                resources,
            )

    with terminal(quiet) as emit, opened_run(run, begin, emit, resuming=RESUMING):
        if is_finished(run):
            emit(Notice(f"{out} is already finished."))
            if minutes is not None and not config.fine_tune_epochs:
                emit(Notice("--minutes does not change a run that has begun. Choose another --out.", warning=True))
            _warn_of_weaknesses(run, dataset, emit)
            return run.metrics() or {}
        for reason in reasons:
            emit(Notice(reason))
        if recipe is not None and dataset.schema.parts and not config.backbone.parts:
            emit(Notice("The data has clicked parts, which this recipe does not use. backbone.parts=true uses them."))
        images = len(apply_subset(dataset.samples("train"), "train", config))
        inputs = f"with {config.backbone.name} on {images:,} images"
        if dataset.schema.embedding:
            inputs = f"on {images:,} embeddings"
        emit(Notice(f"Training {config.method.name} {inputs}: {resources}."))
        if config.patience and "val" not in dataset.manifest.splits:
            emit(Notice("patience has no effect: the data has no val split.", warning=True))
        if is_on_cluster():
            store_pretrained_weights(config, run.store())
        unseen = without_training_images(dataset, inherited, run.store(), emit)
        save_training_images(run, config, unseen, inherited)
        job = partial(train_run, config, unseen.folder, run.path, run.store())
        with storage_markers(unseen.folder, run.path, run.store()) as marks, recording_history(run, emit) as recording:
            metrics = launcher_for(resources).run(partial(run_after_checking_markers, marks, job), recording)
        _warn_of_weaknesses(run, unseen, emit)
        return metrics


def _warn_of_weaknesses(run: RunFolder, dataset: Dataset, emit: Emit) -> None:
    """Warn if the finished `run` on `dataset` is no better than a constant, or misses whole classes."""
    metrics = run.metrics() or {}
    if split := next((name for name in ("test", "val") if name in metrics and name in dataset.manifest.splits), None):
        warn_if_no_better_than_constant(dataset, split, metrics[split], emit)
    warn_of_missed_classes(run.path, emit)
