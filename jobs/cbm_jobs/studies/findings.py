"""Builds a study's table and figure from its finished runs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from cbm_core.storage.files import read_versioned_json
from cbm_distributed.run_folder import FORMAT_VERSION, RunFolder
from cbm_jobs.analyses.analysis import Analysis
from cbm_jobs.answers.intervene import DEFAULT_ORDERS, intervention_name
from cbm_jobs.answers.worker import InterventionOptions
from cbm_jobs.comparisons.intervals import mean_and_std
from cbm_jobs.studies.catalogue import BEST_LAYER, PaperModel, Study
from cbm_jobs.studies.plots import plot_beside_published, plot_curves
from cbm_jobs.studies.results import ExperimentResult

CONCEPT_METRICS = ("concept_error", "concept_rmse")


class _RunOutputs(NamedTuple):
    """What a study reads from one finished run."""

    test_scores: Mapping[str, float]
    analysis: dict[str, Any]  # the result of its probe or its interventions. Empty if it needs neither


def intervention_options(study: Study) -> InterventionOptions:
    """Return how a study of interventions corrects concepts."""
    return InterventionOptions(study.policy, "test", "zero", DEFAULT_ORDERS, seed=0)


def analysis_name(study: Study, model: PaperModel) -> str:
    """Return the name of the analysis that each run of `model` needs in this `study`, or "" if it needs none."""
    if study.kind == "interventions":
        return intervention_name(intervention_options(study))
    if model.probe is None:
        return ""
    return "probe" if model.probe == BEST_LAYER else f"probe-{model.probe}"


def summarise_study(
    study: Study, runs: Sequence[tuple[PaperModel, Sequence[RunFolder]]], departures: Sequence[str]
) -> ExperimentResult:
    """Return the study's table, with each model's mean test scores beside the published ones.

    Args:
        study: The study.
        runs: Each model, with the folders of its seeds. Unfinished runs are left out.
        departures: How the settings and the data differ from the paper's.
    """
    benchmark = study.benchmark
    label_metric = benchmark.metrics[0]
    rows: list[dict[str, Any]] = []
    curves: dict[str, list[dict[str, Any]]] = {}
    for model, seed_runs in runs:
        finished = [outputs for run in seed_runs if (outputs := _read_outputs(run, analysis_name(study, model)))]
        if not finished:
            continue
        row: dict[str, Any] = {"model": f"{model.name} (concepts by probe)" if model.probe else model.name}
        by_seed = [_with_error(outputs.test_scores) for outputs in finished]
        if model.probe:
            by_seed = [scores | _probe_scores(run.analysis) for scores, run in zip(by_seed, finished, strict=True)]
        if study.kind == "data-efficiency":
            ((key, size),) = model.point.items()
            size_text = "all" if size is None else f"{size:g}"
            row[key.removeprefix("subset.")] = size_text
            point = {"x": size_text, **mean_and_std([scores[label_metric] for scores in by_seed])}
            curves.setdefault(model.name, []).append(point)
        row["seeds"] = len(finished)
        for metric in benchmark.metrics if study.kind == "table" else [label_metric]:
            row |= _mean_and_std_cells(metric, [scores[metric] for scores in by_seed if metric in scores])
            row[f"published_{metric}"] = model.published.get(metric)
        if study.kind == "interventions":
            steps = zip(*(outputs.analysis["curve"] for outputs in finished), strict=True)
            values = [[_with_error(scores)[label_metric] for scores in step] for step in steps]  # [groups][seed]
            curves[model.name] = [{"x": groups, **mean_and_std(step)} for groups, step in enumerate(values)]
            for groups in sorted({max(1, len(values) // 4), len(values) // 2, len(values) - 1}):
                row |= _mean_and_std_cells(f"after_{groups}", values[groups])
        rows.append(row)

    lines = [f"The mean ± standard deviation over seeds, on test. The published figures are from {benchmark.source}."]
    if study.kind == "interventions":
        lines.append(f"The last columns are the {label_metric} after that many groups of concepts are corrected.")
    if departures:
        lines.append(f"This is not the paper's setting, so the figures are not comparable: {'; '.join(departures)}.")
    return {"rows": rows, "curves": curves, "departures": list(departures), "summary": "\n".join(lines)}


def save_study(folder: RunFolder, name: str, study: Study, result: ExperimentResult) -> None:
    """Write a study's table and figure.

    Args:
        folder: They go to its analyses/.
        name: The name of the study, and of the files.
        study: Decides which kind of figure is drawn.
        result: The result of `summarise_study`.
    """
    metrics = study.benchmark.metrics
    title = f"{study.description}\n(not the paper's setting)" if result["departures"] else study.description
    if study.kind == "table":
        plot = partial(plot_beside_published, result["rows"], metrics, title)
    else:
        plot = partial(plot_curves, result["curves"], _x_label(study), metrics[0], title)
    Analysis(name, result, result["rows"], [], plot).save(folder)


def _x_label(study: Study) -> str:
    """Return what varies along the curves of a study."""
    if study.kind == "interventions":
        return "groups of concepts corrected"
    return "images per class" if "subset.per_class" in study.models[0].point else "share of the data"


def _read_outputs(run: RunFolder, analysis: str) -> _RunOutputs | None:
    """Return a run's test scores and the named analysis, or None if either is missing."""
    metrics = run.metrics()
    path = run.analyses / f"{analysis}.json"
    if metrics is None or (analysis and not path.is_file()):
        return None
    return _RunOutputs(metrics["test"], read_versioned_json(path, FORMAT_VERSION) if analysis else {})


def _with_error(scores: Mapping[str, float]) -> dict[str, float]:
    """Return the scores with `error`, which is 1 − accuracy, as Koh et al. report it."""
    return {**scores, "error": 1 - scores["accuracy"]} if "accuracy" in scores else dict(scores)


def _probe_scores(probes: Mapping[str, Any]) -> dict[str, float]:
    """Return the concept metrics on test of the best probed layer, or of the only one."""
    layer = next(layer for layer in probes["layers"] if probes["best"] in (None, layer["layer"]))
    return {name: layer["test"][name] for name in CONCEPT_METRICS if name in layer["test"]}


def _mean_and_std_cells(column: str, values: Sequence[float]) -> dict[str, float | None]:
    """Return the cells `COLUMN` and `COLUMN_std` of a row. They are empty if there are no values."""
    if not values:
        return {column: None, f"{column}_std": None}
    summary = mean_and_std(values)
    return {column: summary["mean"], f"{column}_std": summary["std"]}
