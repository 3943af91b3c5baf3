"""Finds the run that a user means by a run's folder, a sweep's folder or an address in MLflow."""

import importlib

from cbm_core.errors import UserError
from cbm_core.migrations import SWEEP_VERSION, upgrade_sweep_index
from cbm_core.storage.files import Location, PathLike, read_versioned_json, to_location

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
    folder = to_location(address)
    if (folder / "sweep.json").is_file():
        return f"{str(address).rstrip('/')}/trials/{_winning_trial(folder)}"
    return address


def is_mlflow_address(address: PathLike) -> bool:
    """Return whether `address` names a model in MLflow, and not a folder."""
    return str(address).startswith(MLFLOW_SCHEMES)


def _winning_trial(sweep: Location) -> str:
    """Return the name of the trial that won the sweep in this folder."""
    index = upgrade_sweep_index(read_versioned_json(sweep / "sweep.json", SWEEP_VERSION))
    if winner := index["winner"]:
        return str(winner)
    raise UserError(
        f"The sweep in {sweep} has recorded no winner. Repeat its command, which trains only what is unfinished "
        "and chooses on val. Or name one of the runs in its trials/ folder."
    )
