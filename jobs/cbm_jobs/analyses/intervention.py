"""`cbm intervene`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

from cbm_core.config import MethodConfig
from cbm_core.errors import UserError, check_choice
from cbm_core.evaluation.interventions import Invisible, Policy, harm
from cbm_core.events import Emit, Notice
from cbm_core.methods._shared.concept_methods import WeightedConfig
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import load_model
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import Location, PathLike, is_writable, locate
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.analyses import InterventionOptions, intervene_run
from cbm_jobs.analyses.analysis import Analysis, data_of, launch_for, record, warn_if_trained_on
from cbm_jobs.output import plots
from cbm_jobs.output.terminal import terminal
from cbm_shards.format.dataset import Dataset

ORDERS = 10


def intervene(
    run: PathLike,
    policy: str = "random",
    *,
    data: PathLike | None = None,
    split: str = "test",
    invisible: str = "zero",
    orders: int = ORDERS,
    seed: int = 0,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """The label's metrics after 0, 1, 2, ... groups of concepts are replaced by their true values."""
    check_choice("--policy", policy, get_args(Policy))
    check_choice("--invisible", invisible, get_args(Invisible))
    if orders < 1:
        raise UserError(f"--orders must be at least 1, not {orders}.")
    model = load_model(run)
    if not isinstance(model.predictor, Correctable):
        raise UserError(
            f"A {model.config.method.name} model does not predict its label from concepts, so there is nothing to "
            "correct. Train joint, sequential, independent or cem."
        )
    dataset, suffix = data_of(run, data)
    dataset.split(split)
    if not dataset.schema.concepts:
        raise UserError(f"{dataset.folder} has no concepts to take corrections from.")
    with_val = dataset if policy != "fixed" or "val" in dataset.manifest.splits else data_of(run, None)[0]
    if policy == "fixed" and "val" not in with_val.manifest.splits:
        raise UserError("--policy fixed orders the groups on the val split, and the data has none.")
    schema = schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    options = InterventionOptions(
        cast(Policy, policy), split, cast(Invisible, invisible), orders, seed, with_val.folder
    )
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)

    with terminal(quiet) as emit:
        warn_if_trained_on(run, model.config, dataset, split, emit)
        if policy == "fixed" and split != "val":
            warn_if_trained_on(run, model.config, with_val, "val", emit)
        folder, launch = RunFolder(locate(run)), launch_for(run, dataset, resources)
        analysis = intervention_analysis(folder, model.config.method, dataset, schema, options, launch, emit, suffix)
        record(analysis, run, emit)
        if warning := analysis.result["warning"]:
            emit(Notice(warning, warning=True))
    return dict(analysis.result)


def intervention_analysis(
    run: RunFolder,
    method: MethodConfig,
    dataset: Dataset,
    schema: Schema,
    options: InterventionOptions,
    launch: Launch,
    emit: Emit,
    suffix: str = "",
) -> Analysis:
    with feature_store(run) as store:
        job = partial(intervene_run, run.path, dataset.folder, schema, store, options)
        result = {"policy": options.policy, **launch(job, emit)}
    warning = harm(curve := result["curve"], dataset.split(options.split).rows)
    result["warning"] = warning and f"{warning} {_advice(method)}"
    name = intervention_name(options) + suffix
    return Analysis(name, result, curve, curve, partial(plots.intervention_curve, curve, f"{run.path.name}: {name}"))


@contextmanager
def feature_store(run: RunFolder) -> Iterator[Location]:
    """A finished run may have been moved away from its shared stages, or be read-only."""
    if run.store().is_dir() and is_writable(run.store()):
        yield run.store()
    elif is_writable(run.path):
        yield run.path / "stages"
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)


def _advice(method: MethodConfig) -> str:
    if isinstance(method, WeightedConfig):
        remedy = "a larger method.concept_weight" if method.concept_weight else "joint"
        return (
            f"Its label head does not read the bottleneck as these concepts. Try {remedy}, sequential or independent."
        )
    return (
        "Check that these concept values mean what training's did and, if some are not visible, try --invisible skip."
    )


def intervention_name(options: InterventionOptions) -> str:
    parts = ["intervene", options.policy, options.split]
    if options.invisible != "zero":
        parts.append(f"invisible-{options.invisible}")
    if options.policy == "random" and (options.orders, options.seed) != (ORDERS, 0):
        parts.append(f"{options.orders}-orders-seed-{options.seed}")
    return "-".join(parts)
