"""An experiment's table and figure, from its finished runs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from cbm_core.storage.files import read_versioned
from cbm_distributed.run_folder import FORMAT_VERSION, RunFolder
from cbm_jobs.analyses.analysis import Analysis
from cbm_jobs.answers.intervene import ORDERS, intervention_name
from cbm_jobs.answers.worker import InterventionOptions
from cbm_jobs.comparisons.seed_statistics import spread
from cbm_jobs.studies import plots
from cbm_jobs.studies.catalogue import BEST_LAYER, Model, Study

Scores = Mapping[str, float]
CONCEPT_METRICS = ("concept_error", "concept_rmse")


def intervention_options(study: Study) -> InterventionOptions:
    return InterventionOptions(study.policy, "test", "zero", ORDERS, seed=0)


def analysis_name(study: Study, model: Model) -> str:
    """Of the one that the model's runs need, if any."""
    if study.kind == "interventions":
        return intervention_name(intervention_options(study))
    return "" if model.probe is None else "probe" if model.probe == BEST_LAYER else f"probe-{model.probe}"


def findings(
    name: str, study: Study, runs: Sequence[tuple[Model, Sequence[RunFolder]]], departures: Sequence[str]
) -> Analysis:
    benchmark, task = study.benchmark, study.benchmark.metrics[0]
    rows: list[dict[str, Any]] = []
    curves: dict[str, list[dict[str, Any]]] = {}
    for model, seeds in runs:
        finished = [found for run in seeds if (found := _outputs(run, analysis_name(study, model)))]
        if not finished:
            continue
        row: dict[str, Any] = {"model": model.name + " (concepts by probe)" * bool(model.probe)}
        scores = [_scores(test, analysis if model.probe else None) for test, analysis in finished]
        if study.kind == "data-efficiency":
            ((key, size),) = model.point.items()
            row[key.partition(".")[2]] = text = "all" if size is None else f"{size:g}"
            curves.setdefault(model.name, []).append({"x": text, **spread([each[task] for each in scores])})
        row["seeds"] = len(finished)
        for metric in benchmark.metrics if study.kind == "table" else [task]:
            row |= _cells(metric, [each[metric] for each in scores if metric in each])
            row[f"published_{metric}"] = model.published.get(metric)
        if study.kind == "interventions":
            points = list(zip(*(analysis["curve"] for _, analysis in finished), strict=True))
            values = [[_scores(seed, None)[task] for seed in point] for point in points]
            curves[model.name] = [{"x": groups, **spread(each)} for groups, each in enumerate(values)]
            for groups in sorted({max(1, len(values) // 4), len(values) // 2, len(values) - 1}):
                row |= _cells(f"after_{groups}", values[groups])
        rows.append(row)

    lines = [f"The mean ± standard deviation over seeds, on test. The published figures are from {benchmark.source}."]
    if study.kind == "interventions":
        lines.append(f"The last columns are the {task} after that many groups of concepts are corrected.")
    if departures:
        lines.append(f"This is not the paper's setting, so the figures are not comparable: {'; '.join(departures)}.")
    result = {"rows": rows, "curves": curves, "departures": list(departures), "summary": "\n".join(lines)}
    title = study.what + "\n(not the paper's setting)" * bool(departures)
    if study.kind == "table":
        return Analysis(name, result, rows, [], partial(plots.beside_published, rows, benchmark.metrics, title))
    across = "groups of concepts corrected" if study.kind == "interventions" else _size_name(study)
    return Analysis(name, result, rows, [], partial(plots.curves, curves, across, task, title))


def _size_name(study: Study) -> str:
    return "images per class" if "subset.per_class" in study.models[0].point else "share of the data"


def _outputs(run: RunFolder, analysis: str) -> tuple[Scores, dict[str, Any]] | None:
    metrics, path = run.metrics(), run.analyses / f"{analysis}.json"
    if metrics is None or (analysis and not path.is_file()):
        return None
    return metrics["test"], read_versioned(path, FORMAT_VERSION) if analysis else {}


def _scores(test: Scores, probes: Mapping[str, Any] | None) -> Scores:
    scores = {**test, **({"error": 1 - test["accuracy"]} if "accuracy" in test else {})}
    if probes is None:
        return scores
    layer = next(layer for layer in probes["layers"] if probes["best"] in (None, layer["layer"]))
    return {**scores, **{name: layer["test"][name] for name in CONCEPT_METRICS if name in layer["test"]}}


def _cells(name: str, values: Sequence[float]) -> dict[str, float | None]:
    found = spread(values) if values else None
    return {name: found["mean"] if found else None, f"{name}_std": found["std"] if found else None}
