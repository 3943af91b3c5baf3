"""The job behind `cbm leakage`, which tests whether a prediction rests on the concepts."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from cbm_core.errors import UserError
from cbm_core.evaluation.recitation import Sight, describe_sights, overall_sight
from cbm_core.events import Notice
from cbm_core.models.bottleneck import Correctable
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import to_location
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis, store_analyses
from cbm_jobs.analyses.display import leakage_table
from cbm_jobs.analyses.results import LeakageResult
from cbm_jobs.analyses.run_data import (
    make_launch,
    open_data_to_score,
    open_feature_store,
    warn_if_model_labelled,
    warn_if_trained_on,
)
from cbm_jobs.analyses.sights import judge_run_concepts
from cbm_jobs.analyses.worker import measure_run_leakage
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import DataPath, RunPath, Seed, SplitName
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.concept_coverage import describe_low_coverage, has_concepts

FEWEST_IMAGES = 30  # with concepts, for a verdict
STRONG_RANDOM_CONCEPTS = 0.75  # if they reach this share of the model's skill, its score alone proves nothing
VERDICT_TEXTS = {
    "yes": "Yes, the prediction rests on the concepts",
    "partly": "The prediction rests only partly on the concepts",
    "no": "No, the prediction does not rest on the concepts",
}
YES_BUT = {
    "partly": "The label follows the concepts, but the concepts only partly follow the image",
    "recited": "The label follows the concepts, but the concepts are recited from the class",
    "cannot tell": "The label follows the concepts, but it is unclear whether the concepts follow the image",
}


def leakage(
    run: RunPath,
    *,
    data: DataPath | None = None,
    split: SplitName = "test",
    seed: Seed = 0,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> LeakageResult:
    """Test whether a concept model's prediction rests on its concepts, and whether those are seen in the image.

    The label head is given rounded concepts, the true concepts and another image's concepts. New heads on the true
    concepts and on random ones are the controls. Of a split with over 32,768 rows, a stratified sample is used.
    Each concept is then read on classes that its reader never saw, and with its part covered if the model has parts.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        data: A packed data set with concepts and a train split. By default, the one that the run was trained on.
        split: The split to score.
        seed: The seed for swapping the concepts and for drawing the random ones.
        workers: The number of data-parallel workers. More than one runs on Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Show only warnings.

    Returns:
        A verdict of yes, partly or no, each concept's verdict, sentences that explain them, and the figures.

    Raises:
        UserError: If the model has no bottleneck, or too few images have concepts.
    """
    run = find_run(run)
    model = load_model(run)
    if not isinstance(model.predictor, Correctable):
        raise UserError(
            f"A {model.config.method.name} model has no bottleneck, so its prediction rests on no concepts."
        )
    dataset, suffix = open_data_to_score(run, data, split, quiet)
    if not dataset.schema.concepts or "train" not in dataset.manifest.splits:
        raise UserError(f"The controls are fitted on a train split with concepts, and {dataset.folder} has none.")
    shortage = describe_low_coverage(dataset, split)  # a sentence, if few images have concepts
    if shortage and has_concepts(dataset.samples(split).annotations).sum() < FEWEST_IMAGES:
        raise UserError(f"{shortage}, and a verdict takes {FEWEST_IMAGES}. Label more, or try --split train.")
    schema = schema_for_scoring(model.schema, dataset.schema, with_concepts=True)
    folder = RunFolder(to_location(run))
    launch = make_launch(run, dataset, resolve_resources(workers, cpus_per_worker, gpus_per_worker))
    with terminal(quiet) as emit, open_feature_store(folder) as store:
        warn_if_trained_on(run, model.config, dataset, split, emit)
        warn_if_model_labelled(model.schema, dataset.schema, emit)
        if shortage:
            emit(Notice(f"{shortage}, so only those are scored.", warning=True))
        measured = launch(partial(measure_run_leakage, folder.path, dataset.folder, schema, store, split, seed), emit)
        sights = []
        if schema.label.classes:  # without classes there is nothing to recite from
            sights = launch(partial(judge_run_concepts, folder.path, dataset.folder, schema, store, split), emit)
        sight = overall_sight(sights) if sights else "cannot tell"
        heading = _heading(measured["verdict"], sight)
        sentences = [_explain_verdict(measured, heading), *([describe_sights(sights)] if sights else [])]
        result = cast(LeakageResult, {**measured, "sight": sight, "concepts": sights, "sentence": " ".join(sentences)})
        table = leakage_table(result)
        title = f"{folder.path.name}: {heading}"
        plot = partial(plots.bar_chart, table, "with", [result["metric"]], title)
        store_analyses(Analysis(f"leakage-{split}{suffix}", result, table, [result["figures"]], plot), run, emit)
    return result


def _heading(verdict: str, sight: Sight) -> str:
    """Return the verdict of `measure_leakage` in words. It is a plain yes only if the concepts are also seen."""
    return YES_BUT[sight] if verdict == "yes" and sight != "seen" else VERDICT_TEXTS[verdict]


def _explain_verdict(measured: Mapping[str, Any], heading: str) -> str:
    """Return the `heading`, followed by the figures of `measure_leakage` that lie behind it."""
    metric = {"rmse": "RMSE", "auc": "AUC"}.get(measured["metric"], "accuracy")
    is_share = metric == "accuracy"
    shown = {name: f"{value:.1%}" if is_share else f"{value:.3g}" for name, value in measured["figures"].items()}
    if measured["reason"] == "no_skill":
        return f"No: its {metric} of {shown['as_predicted']} is hardly better than a fixed guess's {shown['chance']}."
    swapped = f"{shown['swapped']} of the time" if is_share else f"with an {metric} of {shown['swapped']}"
    if measured["random"] >= STRONG_RANDOM_CONCEPTS:
        control = f"{shown['new_head_on_random']} too, so its {metric} alone proves nothing"
    else:
        control = f"only {shown['new_head_on_random']}"
    return (
        f"{heading}. Given another image's concepts it gives that image's label {swapped}, "
        f"where the concepts allow {shown['new_head_on_true']}; and its {metric} of {shown['as_predicted']} becomes "
        f"{shown['rounded']} once its concepts are rounded. {measured['units']:,} random concepts reach {control}."
    )
