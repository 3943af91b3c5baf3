"""`cbm intervene`."""

from functools import partial
from typing import Any, cast, get_args

from cbm_core.bottleneck import Correctable
from cbm_core.errors import UserError, suggest
from cbm_core.events import Notice
from cbm_core.files import PathLike, local_path
from cbm_core.interventions import Invisible, Policy, harm
from cbm_core.saved_model import load_model
from cbm_core.schema import schema_for_scoring
from cbm_distributed.analysis_workers import InterventionOptions, intervene_run
from cbm_distributed.resources import resolve_resources, run_on_workers
from cbm_distributed.run_folder import RunFolder
from cbm_jobs import plots
from cbm_jobs.analyses import Analysis, data_of, record
from cbm_jobs.terminal import terminal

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
    for flag, value, choices in (("policy", policy, get_args(Policy)), ("invisible", invisible, get_args(Invisible))):
        if value not in choices:
            raise UserError(f"Unknown --{flag} {value!r}. {suggest(value, choices)}")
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
    if policy == "fixed" and "val" not in dataset.manifest.splits:
        raise UserError("--policy fixed orders the groups on the val split, and the data has none.")
    schema = schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    options = InterventionOptions(cast(Policy, policy), split, cast(Invisible, invisible), orders, seed)
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)

    with terminal(quiet) as emit:
        if policy == "fixed" and model.config.retrain:
            emit(Notice("This model was retrained on val, so the fixed order comes from images it has seen.", True))
        folder = RunFolder(local_path(run))
        job = partial(intervene_run, folder.path, dataset.folder, schema, folder.store(), options)
        result = {"policy": policy, **run_on_workers(job, resources, emit)}
        result["warning"] = harm(curve := result["curve"])
        name = _name(options) + suffix
        plot = partial(plots.intervention_curve, curve, f"{folder.path.name}: {name}")
        record(Analysis(name, result, curve, curve, plot), run, emit)
        if result["warning"]:
            emit(Notice(result["warning"], warning=True))
    return result


def _name(options: InterventionOptions) -> str:
    parts = ["intervene", options.policy, options.split]
    if options.invisible != "zero":
        parts.append(f"invisible-{options.invisible}")
    if options.policy == "random" and (options.orders, options.seed) != (ORDERS, 0):
        parts.append(f"{options.orders}-orders-seed-{options.seed}")
    return "-".join(parts)
