"""Finds the run that a user means by a run's folder, a sweep's folder or an address in MLflow."""

import importlib
import statistics
from typing import Any

from cbm_core.errors import UserError
from cbm_core.evaluation.metrics import cost
from cbm_core.storage.files import Location, PathLike, locate, read_json

MLFLOW_SCHEMES = ("models:/", "runs:/")
MLFLOW_LOOKUP = "cbm_distributed.tracking.model_registry"  # imported by name: this package works without MLflow


def find_run(address: PathLike) -> PathLike:
    """Return the folder of the run that `address` stands for.

    Args:
        address: A run's folder, which is returned as it is; a sweep's folder, which stands for its winner; or a
            model in MLflow, such as `models:/birds/1`, `models:/birds@champion` or `runs:/RUN_ID/model`.

    Raises:
        UserError: If a sweep has no winner, or MLflow does not have the model.
    """
    if is_mlflow_address(address):
        return str(importlib.import_module(MLFLOW_LOOKUP).folder_of_model(str(address)))
    folder = locate(address)
    if (folder / "sweep.json").is_file():
        return f"{str(address).rstrip('/')}/trials/{_winning_trial(folder)}"
    return address


def is_mlflow_address(address: PathLike) -> bool:
    """Return whether `address` names a model in MLflow, and not a folder."""
    return str(address).startswith(MLFLOW_SCHEMES)


def _winning_trial(sweep: Location) -> str:
    """Return the name of the first seed of the point that the sweep chose.

    A sweep of several recipes chooses a point for each. Of those, the best mean on val wins.
    """
    index = read_json(sweep / "sweep.json")
    seeds_by_point: dict[str, list[str]] = {}
    for trial in index["trials"]:
        if trial.get("chosen"):
            seeds_by_point.setdefault(trial["label"], []).append(trial["name"])
    if not seeds_by_point:
        raise UserError(
            f"The sweep in {sweep} has chosen no winner: it is unfinished, or it had nothing to choose by. "
            "Repeat its command, or name one of the runs in its trials/ folder."
        )
    points = list(seeds_by_point.values())
    if len(points) > 1:
        points.sort(key=lambda seeds: _mean_val_cost(sweep, seeds, index["metric"]))
    return points[0][0]


def _mean_val_cost(sweep: Location, trials: list[str], metric: str) -> float:
    """Return the trials' mean of a val metric, with its sign set so that lower is better."""
    scores: list[dict[str, Any]] = [read_json(sweep / "trials" / name / "metrics.json") for name in trials]
    if not all(metric in score.get("val", {}) for score in scores):
        raise UserError(
            f"The sweep in {sweep} chose a point for each recipe, and they cannot be ranked by val {metric}. "
            "Name one of the runs in its trials/ folder."
        )
    return statistics.fmean(cost(metric, score["val"][metric]) for score in scores)
