"""`cbm deliver`: uploads runs to MLflow after they have ended."""

from collections.abc import Sequence

from cbm_core.errors import CbmError, Damaged, UserError, short_list
from cbm_core.events import Notice
from cbm_core.storage.files import as_name_list, to_location
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.tracking.session import tracked, tracking_uri, without_password
from cbm_distributed.tracking.sharing import SHARE_VARIABLE, share_setting
from cbm_jobs.common.parameter_types import InputFolder
from cbm_jobs.common.terminal import terminal
from cbm_jobs.runs import run_records
from cbm_jobs.runs.attempts import damage_to_results
from cbm_shards.format.manifest import PHRASES, RELABELLING


def deliver(runs: InputFolder | Sequence[InputFolder], *, quiet: bool = False) -> None:
    """Upload runs that MLflow does not have yet, or has only in part.

    Unless CBM_MLFLOW_SHARE is `all`, this also removes MLflow's copies of the private files that those runs hold.

    Args:
        runs: The folders of runs or sweeps.
        quiet: Show only warnings.

    Raises:
        CbmError: If MLflow did not take all of them.
    """
    if share_setting() == "nothing":
        raise UserError(f"{SHARE_VARIABLE} is nothing, so no run may go to MLflow. Unset it to deliver runs.")
    folders = [_run_in(name) for name in as_name_list(runs)]
    missed = []
    with terminal(quiet) as emit:
        for folder in folders:
            _refuse_damaged_results(folder)
            with (
                run_records.lock_run(folder.path),
                tracked(folder.path, tracking_uri(), emit, removes_private=True) as faults,
            ):
                pass
            if faults:
                missed.append(str(folder.path))
            else:
                emit(Notice(f"{without_password(tracking_uri())} is up to date with {folder.path}."))
    if missed:
        raise CbmError(f"Not delivered: {short_list(missed)}")


def _refuse_damaged_results(folder: RunFolder) -> None:
    """Raise if a run's or a trial's model is damaged. Uploading it could replace MLflow's intact copy."""
    for run in [folder, *folder.trials()]:
        if damage := damage_to_results(run):
            raise Damaged(f"{damage} Repeat the command that made {folder.path}, which writes it again.")


def _run_in(name: str) -> RunFolder:
    """Return the run in the folder `name`. The run of `cbm relabel` or `cbm concepts` lies inside its data set."""
    for folder in (
        RunFolder(to_location(name)),
        *(RunFolder(to_location(name) / job) for job in (RELABELLING, PHRASES)),
    ):
        if folder.record() is not None:
            return folder
    raise UserError(f"{name} holds no run: there is no run.json.")
