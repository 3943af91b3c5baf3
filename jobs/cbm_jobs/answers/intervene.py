"""`cbm intervene`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast, get_args

import pandas as pd

from cbm_core.answers.answer_file import check_use
from cbm_core.answers.intervention_curves import Curve, Invisible, Policy, harm
from cbm_core.answers.uses import UseName
from cbm_core.config import MethodConfig
from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice
from cbm_core.methods._shared.concept_methods import WeightedConfig
from cbm_core.models.bottleneck import Asking, Correctable
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import PathLike, locate
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import (
    Analysis,
    data_to_score,
    feature_store,
    launch_for,
    record,
    warn_if_model_labelled,
    warn_if_trained_on,
)
from cbm_jobs.answers.fitting import answered_images, asking_settings, with_answer_model
from cbm_jobs.answers.worker import InterventionOptions, intervene_run
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import DataPath, InputFile, RunPath, Seed
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.concept_coverage import is_mostly_unknown
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.concept_cells import AnswerFile, read_answers

ORDERS = 10


def intervene(
    run: RunPath,
    policy: str = "random",
    *,
    answers: InputFile | pd.DataFrame | None = None,
    use: str | None = None,
    costs: Mapping[str, float] | None = None,
    sure: float | None = None,
    data: DataPath | None = None,
    split: str = "test",
    invisible: str = "zero",
    orders: int = ORDERS,
    seed: Seed = 0,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """The label's metrics after 0, 1, 2, ... groups of concepts are answered, by people or by the data's own values.

    `answers` is a table of people's answers. Those about train and val images also refine the run's answer model.
    In the result, `curves` has a curve for each use of the answers, and `curve` is that of `use`: by default
    "evidence" for people's answers, and "override" for the data's own values. `policy` orders the questions, `costs`
    has what a group costs to ask, and asking stops at the probability `sure`.
    """
    run = find_run(run)
    check_choice("--policy", policy, get_args(Policy))
    check_choice("--invisible", invisible, get_args(Invisible))
    if orders < 1:
        raise UserError(f"--orders must be at least 1, not {orders}.")
    model = load_model(run)
    use = use or ("override" if answers is None else "evidence")
    check_use(model, use)
    _check_policy(model, policy)
    dataset, suffix = data_to_score(run, data, split, quiet)
    if answers is None and not dataset.schema.concepts:
        raise UserError(f"{dataset.folder} has no concepts to take corrections from. Give people's with --answers.")
    with_val = _with_val(run, dataset, quiet)
    if policy == "fixed" and with_val is None:
        raise UserError("--policy fixed orders the groups on the val split, and the data has none.")
    schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    schema = Schema(label=model.schema.label, concepts=model.schema.concepts)
    asking = asking_settings(schema, costs, sure)
    options = InterventionOptions(
        cast(Policy, policy),
        split,
        cast(Invisible, invisible),
        orders,
        seed,
        with_val.folder if with_val else None,
        cast(UseName, use),
    )
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)

    with terminal(quiet) as emit:
        if answers is not None:
            file = AnswerFile(answers, sheet, encoding, decimal)
            options = _with_people(file, schema, dataset, with_val, options, emit)
            split = options.split
        warn_if_trained_on(run, model.config, dataset, split, emit)
        warn_if_model_labelled(model.schema, dataset.schema, emit)
        folder, launch = RunFolder(locate(run)), launch_for(run, dataset, resources)
        options = with_answer_model(folder, model, dataset, schema, options, asking, launch, emit)
        if with_val and split != "val":
            warn_if_trained_on(run, model.config, with_val, "val", emit)
        analysis = intervention_analysis(folder, model.config.method, dataset, schema, options, launch, emit, suffix)
        record(analysis, run, emit)
        if warning := analysis.result["warning"]:
            emit(Notice(warning, warning=True))
    return dict(analysis.result)


def _check_policy(model: SavedModel, policy: str) -> None:
    if policy == "learnt" and not isinstance(model.predictor, Asking):
        raise UserError(
            f"Only intcem learns what to ask, and this is {model.config.method.name}. Use --policy informative."
        )
    if policy == "uncertain" and not isinstance(model.predictor, Correctable):
        raise UserError(
            f"A {model.config.method.name} model has no bottleneck to be uncertain of. Use --policy informative."
        )


def _with_val(run: PathLike, scored: Dataset, quiet: bool) -> Dataset | None:
    """The scored data if it has a val split, or else the run's own."""
    try:
        dataset = scored if "val" in scored.manifest.splits else data_to_score(run, None, None, quiet)[0]
    except UserError:  # the run's own data is gone
        return None
    return dataset if "val" in dataset.manifest.splits else None


def _with_people(
    file: AnswerFile,
    schema: Schema,
    scored: Dataset,
    with_val: Dataset | None,
    options: InterventionOptions,
    emit: Emit,
) -> InterventionOptions:
    datasets = {own.folder: own for own in (scored, with_val) if own}.values()
    names = [name for own in datasets for name in own.all_image_names()]
    people = read_answers(file, schema.concepts, names, emit)
    if twice := {name for name, count in Counter(names).items() if count > 1}.intersection(people.images):
        raise UserError(f"{min(twice)} names an image of --data and one of the run's own data. Pack them together.")
    counts = {split: answered_images(people, scored, split) for split in scored.manifest.splits}
    found = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    if options.split == "test" and not counts["test"] and counts.get("val"):
        options = replace(options, split="val")
    if not counts[options.split]:
        raise UserError(f"{file.name} answers no {options.split} image: it has {found} images. Choose with --split.")
    if options.policy == "fixed" and with_val and not answered_images(people, with_val, "val"):
        raise UserError(f"--policy fixed orders the groups on val images, and {file.name} answers none.")
    emit(Notice(f"{file.name} answers {found} images. Its {options.split} images are scored."))
    if people.is_full.float().mean() < 0.5:
        emit(
            Notice("Most of its rows answer few questions. The others count as asked in vain, so the curves rise late.")
        )
    return replace(options, people=people)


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
        result = {"policy": options.policy, "use": options.use, **launch(job, emit)}
    if options.answer_model:
        result["answer_model"] = options.answer_model.settings.model_dump(mode="json")
    warning = harm(result["curve"], result["count"])
    result["warning"] = warning and f"{warning} {_advice(method, options, dataset.schema)}"
    if not options.people and (few := is_mostly_unknown(dataset, options.split)):
        result["warning"] = f"{few}, and the others are never corrected, so the curve says little."
    name, table = intervention_name(options) + suffix, intervention_table(result)
    plot = partial(plots.intervention_curves, result["curves"], f"{run.path.name}: {name}")
    return Analysis(name, result, table, table, plot)


def intervention_table(result: Mapping[str, Any]) -> Curve:
    """The chosen use's curve, and beside it the other use's under that use's name."""
    table = [dict(point) for point in result["curve"]]
    for use in result["curves"].keys() - {result["use"]}:
        for row, point in zip(table, result["curves"][use], strict=True):
            row |= {f"{use}_{name}": value for name, value in point.items() if name != "groups"}
    return table


def _advice(method: MethodConfig, options: InterventionOptions, schema: Schema) -> str:
    if options.use == "evidence":
        if options.answer_model and not options.answer_model.settings.is_of_people and options.people:
            return "These people are less reliable than is assumed. Fit on their answers for train and val images."
        return "Those who answered these images may be less reliable than those who answered train and val."
    if options.people:
        return "People make mistakes, and an override believes them all. Leave out --use override."
    if schema.model_labelled:
        return "Model-labelled values are often wrong, and an override believes them all. Try --use evidence."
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
    parts += ["answers"] * (options.people is not None) + ["evidence"] * (options.use == "evidence")
    if options.invisible != "zero":
        parts.append(f"invisible-{options.invisible}")
    if options.policy == "random" and (options.orders, options.seed) != (ORDERS, 0):
        parts.append(f"{options.orders}-orders-seed-{options.seed}")
    return "-".join(parts)
