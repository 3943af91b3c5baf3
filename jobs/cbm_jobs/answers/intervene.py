"""`cbm intervene`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast, get_args

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cbm_core.answers.answer_file import check_use
from cbm_core.answers.intervention_curves import (
    Curve,
    Invisible,
    Policy,
    Stopping,
    curve_metric,
    warning_if_answers_harm,
)
from cbm_core.config import MethodConfig
from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice
from cbm_core.methods._shared.concept_methods import JointLossConfig
from cbm_core.models.bottleneck import Correctable, CorrectableWithPolicy
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import Schema, schema_for_scoring
from cbm_core.storage.files import PathLike, to_location
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis, store_analyses
from cbm_jobs.analyses.run_data import (
    make_launch,
    open_data_to_score,
    open_feature_store,
    warn_if_model_labelled,
    warn_if_trained_on,
)
from cbm_jobs.answers.answer_tables import read_answers
from cbm_jobs.answers.fitting import count_answered_images, question_settings, with_answer_model
from cbm_jobs.answers.worker import InterventionOptions, intervene_on_worker
from cbm_jobs.common.parameter_types import (
    AnswerUse,
    DataPath,
    DecimalMark,
    InputFile,
    Name,
    RunPath,
    Seed,
    Shown,
    SplitName,
)
from cbm_jobs.common.plots import new_figure
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.concept_coverage import describe_low_coverage
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile

DEFAULT_ORDERS = 10


class InterventionResult(TypedDict):
    """What `intervene` returns."""

    policy: str  # The order of the questions.
    use: str  # The use of the answers in `curve`: "evidence" or "override".
    # A point for 0, 1, 2, ... groups answered. Each has that number under "groups", and the label's metrics.
    curve: Curve
    curves: dict[str, Curve]  # Such a curve for each use that the model can take.
    count: int  # How many rows were scored.
    order: NotRequired[list[str]]  # With the policy "fixed": the groups, in the order in which they are asked.
    stopping: NotRequired[Stopping]  # For classes: the questions and the accuracy if asking stops once a class is sure.
    answer_model: dict[str, Any]  # The answer model's settings, such as its route, its weight and its trust in people.
    # A warning if `curve` ends 0.5 points of accuracy (or 0.5% of the RMSE) worse than it starts, or if any point is
    # two standard errors worse than the start. A change of one row does not count. Otherwise None.
    warning: str | None


def intervene(
    run: RunPath,
    policy: Literal["random", "fixed", "uncertain", "informative", "learnt"] = "random",
    *,
    answers: InputFile | pd.DataFrame | None = None,
    use: AnswerUse | None = None,
    costs: Mapping[str, float] | None = None,
    sure: Annotated[float, Shown("P")] | None = None,
    data: DataPath | None = None,
    split: SplitName = "test",
    invisible: Literal["zero", "skip", "truth"] = "zero",
    orders: int = DEFAULT_ORDERS,
    seed: Seed = 0,
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> InterventionResult:
    """Score the label after 0, 1, 2, ... groups of concepts are answered, both as evidence and as overrides.

    A group counts as one question. A question that is not answered takes its turn and changes nothing.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        policy: The order of the questions. "random" is a random order for each image, "informative" asks what should
            tell most about the label for its cost, and "uncertain" starts with the least certain concept. "fixed" is
            one order for all images, by how much each group alone helps on val, and "learnt" is the order that an
            intcem model has learnt.
        answers: A table of images, and people's answers about their concepts. Answers about train and val images fit
            the run's answer model, if there are at least 20 val images. By default, the data's own concepts answer.
        use: How answers count in the main curve. By default evidence with `answers`, and otherwise override.
        costs: What it costs to ask about each group, if that is not 1. It is saved for later commands.
        sure: The probability of the likeliest class at which to stop asking. It is saved for later commands. By
            default the saved one, or 0.95.
        data: The packed data set to score. By default, the run's own data.
        split: The split to score: train, val or test. With `answers`, only its answered images are scored, and val
            takes the place of a test split that has none.
        invisible: The answer for a concept that the data marks as not visible: 0 for "zero", none for "skip", or its
            true value for "truth".
        orders: How many random orders to average. By default 10.
        seed: The seed of the random orders.
        sheet: The sheet of a workbook that has the answers, if several have the columns.
        encoding: The encoding of the table of answers, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark in the table of answers, a point or a comma, if it is in doubt.
        workers: The number of data-parallel workers. More than one runs on Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Print only warnings.

    Returns:
        The curves, the figures on stopping, and the answer model's settings. They are also saved in the run's analyses.

    Raises:
        UserError: If the model cannot take answers in this way, or there are no answers to score.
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
    dataset, suffix = open_data_to_score(run, data, split, quiet)
    if answers is None and not dataset.schema.concepts:
        raise UserError(f"{dataset.folder} has no concepts to take corrections from. Give people's with --answers.")
    val_data = _data_with_val(run, dataset, quiet)
    if policy == "fixed" and val_data is None:
        raise UserError("--policy fixed orders the groups on the val split, and the data has none.")
    schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    schema = Schema(label=model.schema.label, concepts=model.schema.concepts)
    new_settings = question_settings(schema, costs, sure)
    options = InterventionOptions(policy, split, invisible, orders, seed, val_data.folder if val_data else None, use)
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)

    with terminal(quiet) as emit:
        if answers is not None:
            file = TableFile(answers, sheet, encoding, decimal)
            options = _with_peoples_answers(file, schema, dataset, val_data, options, emit)
        warn_if_trained_on(run, model.config, dataset, options.split, emit)
        warn_if_model_labelled(model.schema, dataset.schema, emit)
        folder = RunFolder(to_location(run))
        launch = make_launch(run, dataset, resources)
        options = with_answer_model(folder, model, dataset, schema, options, new_settings, launch, emit)
        if val_data and options.split != "val":
            warn_if_trained_on(run, model.config, val_data, "val", emit)
        analysis = intervention_analysis(folder, model.config.method, dataset, schema, options, launch, emit, suffix)
        store_analyses(analysis, run, emit)
        if warning := analysis.result["warning"]:
            emit(Notice(warning, warning=True))
    return cast(InterventionResult, dict(analysis.result))


def _check_policy(model: SavedModel, policy: str) -> None:
    """Raise if the model cannot order its questions by this policy."""
    if policy == "learnt" and not isinstance(model.predictor, CorrectableWithPolicy):
        raise UserError(
            f"Only intcem learns what to ask, and this is {model.config.method.name}. Use --policy informative."
        )
    if policy == "uncertain" and not isinstance(model.predictor, Correctable):
        raise UserError(
            f"A {model.config.method.name} model has no bottleneck to be uncertain of. Use --policy informative."
        )


def _data_with_val(run: PathLike, scored: Dataset, quiet: bool) -> Dataset | None:
    """Return the scored data if it has a val split, or else the run's own data if that has one, or else None."""
    try:
        dataset = scored if "val" in scored.manifest.splits else open_data_to_score(run, None, None, quiet)[0]
    except UserError:  # the run's own data is gone
        return None
    return dataset if "val" in dataset.manifest.splits else None


def _with_peoples_answers(
    file: TableFile,
    schema: Schema,
    scored: Dataset,
    val_data: Dataset | None,
    options: InterventionOptions,
    emit: Emit,
) -> InterventionOptions:
    """Read a table of answers into `options`. If it answers no test image, the split to score becomes val."""
    datasets = {dataset.folder: dataset for dataset in (scored, val_data) if dataset}.values()
    names = [name for dataset in datasets for name in dataset.all_image_names()]
    people = read_answers(file, schema.concepts, names, emit)
    if ambiguous := {name for name, count in Counter(names).items() if count > 1}.intersection(people.images):
        raise UserError(f"{min(ambiguous)} names an image of --data and one of the run's own data. Pack them together.")
    counts = {split: count_answered_images(people, scored, split) for split in scored.manifest.splits}
    found = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    if options.split == "test" and not counts["test"] and counts.get("val"):
        options = replace(options, split="val")
    if not counts[options.split]:
        raise UserError(f"{file.name} answers no {options.split} image: it has {found} images. Choose with --split.")
    if options.policy == "fixed" and val_data and not count_answered_images(people, val_data, "val"):
        raise UserError(f"--policy fixed orders the groups on val images, and {file.name} answers none.")
    emit(Notice(f"{file.name} answers {found} images. Its {options.split} images are scored."))
    if people.is_full.float().mean() < 0.5:
        text = "Most of its rows answer few questions. An unanswered question still takes a turn"
        emit(Notice(f"{text}, so the curves rise late."))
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
    """Compute the intervention curves, and return them as an analysis that has not been saved yet.

    Args:
        run: The run's folder.
        method: The config of the run's method, which a warning's advice depends on.
        dataset: The data to score.
        schema: The model's label and concepts.
        options: The split, the answers and the order of the questions.
        launch: Runs a job on the workers.
        emit: Gets the progress.
        suffix: Is added to the name of the analysis, to tell other data from the run's own.
    """
    with open_feature_store(run) as store:
        job = partial(intervene_on_worker, run.path, dataset.folder, schema, store, options)
        result = {"policy": options.policy, "use": options.use, **launch(job, emit)}
    if options.answer_model:
        result["answer_model"] = options.answer_model.settings.model_dump(mode="json")
    warning = warning_if_answers_harm(result["curve"], result["count"])
    result["warning"] = warning and f"{warning} {_advice_after_harm(method, options, dataset.schema)}"
    if not options.people and (few := describe_low_coverage(dataset, options.split)):
        result["warning"] = f"{few}, and the others are never corrected, so the curve says little."
    name = intervention_name(options) + suffix
    table = _curves_as_table(result)
    plot = partial(_plot_curves, result["curves"], f"{run.path.name}: {name}")
    return Analysis(name, result, table, table, plot)


def _plot_curves(curves: Mapping[str, Curve], title: str) -> Figure:
    """Draw accuracy, AUC or RMSE against the number of answered groups, with a line for each use."""
    figure, (axes,) = new_figure(1, 6.5, 4, title)
    for use, curve in curves.items():
        metric = curve_metric(curve)
        values = [point[metric] for point in curve]
        spreads = [point.get(f"{metric}_std", 0) for point in curve]
        axes.errorbar(range(len(curve)), values, spreads, marker="o", ms=4, label=f"answers as {use}")
    axes.axhline(values[0], color="grey", linestyle=":", label="no answers")
    axes.set(xlabel="groups of concepts answered", ylabel=metric)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def _curves_as_table(result: Mapping[str, Any]) -> Curve:
    """Return a row for each point: the main curve's metrics, then those of the other use with its name as a prefix."""
    table = [dict(point) for point in result["curve"]]
    for use in result["curves"].keys() - {result["use"]}:
        for row, point in zip(table, result["curves"][use], strict=True):
            row |= {f"{use}_{name}": value for name, value in point.items() if name != "groups"}
    return table


def _advice_after_harm(method: MethodConfig, options: InterventionOptions, schema: Schema) -> str:
    """Return the likely cause and remedy when answers make a model worse."""
    if options.use == "evidence":
        if options.answer_model and not options.answer_model.settings.is_of_people and options.people:
            return "These people are less reliable than is assumed. Fit on their answers for train and val images."
        return "Those who answered these images may be less reliable than those who answered train and val."
    if options.people:
        return "People make mistakes, and an override believes them all. Leave out --use override."
    if schema.model_labelled:
        return "Model-labelled values are often wrong, and an override believes them all. Try --use evidence."
    if isinstance(method, JointLossConfig):
        remedy = "a larger method.concept_weight" if method.concept_weight else "joint"
        return (
            f"Its label head does not read the bottleneck as these concepts. Try {remedy}, sequential or independent."
        )
    return (
        "Check that these concept values mean the same as in training. "
        "If some are not visible, try `cbm intervene` with --invisible skip."
    )


def intervention_name(options: InterventionOptions) -> str:
    """Return the name of the analysis for these `options`, such as "intervene-random-test-answers-evidence"."""
    parts = ["intervene", options.policy, options.split]
    if options.people is not None:
        parts.append("answers")
    if options.use == "evidence":
        parts.append("evidence")
    if options.invisible != "zero":
        parts.append(f"invisible-{options.invisible}")
    if options.policy == "random" and (options.orders, options.seed) != (DEFAULT_ORDERS, 0):
        parts.append(f"{options.orders}-orders-seed-{options.seed}")
    return "-".join(parts)
