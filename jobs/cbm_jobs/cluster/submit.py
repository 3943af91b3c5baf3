"""`cbm submit`: runs a command on a Ray cluster, through its Jobs API."""

import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cbm_core.errors import UserError, short_list
from cbm_core.events import Notice
from cbm_core.plugins.loading import SUBMITTED_PLUGINS_VARIABLE, installed_plugin_modules
from cbm_distributed.launch.ray_jobs import JobState, RayJobs
from cbm_distributed.launch.resources import GPUS_NOT_STATED
from cbm_distributed.tracking.session import LINK_VARIABLE, without_password
from cbm_distributed.tracking.sharing import SHARE_VARIABLE, share_setting
from cbm_jobs.cluster.remote_command import JOB_ENVIRONMENT, RemoteCommand, remote_command
from cbm_jobs.common.parameter_types import RayAddress
from cbm_jobs.common.terminal import terminal

FORWARDED_VARIABLES = (
    "MLFLOW_EXPERIMENT_NAME",
    "NCCL_DEBUG",
    "NCCL_DEBUG_SUBSYS",
    "CBM_PENDING_MINUTES",
    "CBM_IMAGES_ARE_NEW",
)
PRINT_MISSING_PATHS = "import json, os, sys; print(json.dumps([p for p in sys.argv[1:] if not os.path.exists(p)]))"


def submit(address: RayAddress, command: Sequence[str], *, detach: bool = False, quiet: bool = False) -> JobState:
    """Run a `cbm` command on a Ray cluster, with the code that is running here.

    Recipes, grids and plug-ins are sent along. Dependencies are not, so rebuild the cluster's image after an upgrade.
    The command and its config are checked first. Data and results must be in a bucket, or at an absolute path that all
    nodes mount.

    No secret is sent: the job uses the cluster's credentials and its MLFLOW_TRACKING_URI. From your environment it gets
    only MLFLOW_EXPERIMENT_NAME, CBM_MLFLOW_SHARE, CBM_PENDING_MINUTES, CBM_IMAGES_ARE_NEW, NCCL_DEBUG,
    NCCL_DEBUG_SUBSYS, and your MLflow address for the printed link.

    If the cluster cannot supply the workers, the job ends after about 10 seconds. If they are busy, or the autoscaler
    is adding them, it waits. Version 1 of Ray's autoscaler does not report that, so with it set
    CBM_CLUSTER_AUTOSCALES=true on the cluster. If Kubernetes cannot start a worker's pod, the job prints the reason,
    and ends after 20 minutes or CBM_PENDING_MINUTES.

    Args:
        address: The URL of Ray's dashboard. Its token is read from RAY_AUTH_TOKEN.
        command: The words of the command, such as train tram --data s3://lab/data --out s3://lab/tram.
        detach: Return as soon as the job is sent. By default, its output is shown until it ends.
        quiet: Show only warnings.

    Returns:
        The job's state, with its id and its exit status. A job that fails raises no error.

    Raises:
        UserError: If the command has a mistake or names a path that the cluster lacks, or the cluster cannot be
            reached.
    """
    remote = remote_command(command, folder=".")
    is_simulation = remote.words[0] == "reproduce" and not remote.options["data"]
    if remote.has_workers and remote.options.get("gpus_per_worker", 0) is None and not is_simulation:
        raise UserError(GPUS_NOT_STATED)
    remote.check_counts()
    jobs = RayJobs(address)
    _check_paths(remote, jobs)
    job = start_job(jobs, remote)

    def show(text: str) -> None:
        if not quiet:
            print(text, end="", file=sys.stderr, flush=True)

    with terminal(quiet) as emit:
        emit(Notice(f"Submitted {job}."))
        how_to_follow = f"`cbm jobs logs {job} --address {address} --follow` shows it, and `cbm jobs stop` stops it."
        if detach:
            link = _job_variables().get(LINK_VARIABLE)
            emit(Notice(how_to_follow + (f" MLflow is at {link}" if link else "")))
            return jobs.describe(job)
        try:
            state = jobs.follow(job, show)
        except KeyboardInterrupt:
            emit(Notice(f"The job goes on. {how_to_follow}"))
            raise
        summary = f"{job} {state['status']}."
        if state["status"] == "failed" and not jobs.has_command_failed(job):  # a command prints its own error
            summary += f" {state['message']}"
        emit(Notice(summary))
    return state


def start_job(jobs: RayJobs, remote: RemoteCommand) -> str:
    """Submit the command `remote` through `jobs`, with its files and plug-ins. Return the job's id."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in remote.files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        files = Path(folder) if remote.files else None
        plugins = [*remote.modules, *installed_plugin_modules()]
        return jobs.submit(remote.entrypoint, f"cbm-{remote.words[0]}", _job_variables(), files, plugins)


def _job_variables() -> dict[str, str]:
    """Return the environment variables for a job. They hold no credentials: anyone who lists the jobs can read them."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    link = os.environ.get(LINK_VARIABLE) or (uri if uri.startswith("http") else "")
    variables = {name: os.environ.get(name) for name in FORWARDED_VARIABLES}
    variables[LINK_VARIABLE] = without_password(link)
    variables[SHARE_VARIABLE] = share_setting()
    variables[SUBMITTED_PLUGINS_VARIABLE] = ",".join(
        installed_plugin_modules()
    )  # their code is sent along, but not their entry points
    return {**JOB_ENVIRONMENT, **{name: value for name, value in variables.items() if value}}


def _check_paths(remote: RemoteCommand, jobs: RayJobs) -> None:
    """Raise UserError if the cluster's head node lacks a path that the command reads or writes."""
    # A pattern is represented by its folder, and an output by its nearest folder that exists on this machine.
    needed = [re.split(r"[^/]*[{*?]", path)[0] for path in remote.read]
    for path in map(Path, remote.written):
        needed.append(str(next(folder for folder in (path, *path.parents) if folder.exists())))
    needed = [path for path in dict.fromkeys(needed) if path != "/"]
    if not needed:
        return
    lines = jobs.output_of(shlex.join(["python", "-c", PRINT_MISSING_PATHS, *needed])).splitlines()
    if missing := json.loads(next(line for line in reversed(lines) if line.startswith("["))):
        where = "only on this machine" if Path(missing[0]).exists() else "neither here nor on the cluster"
        raise UserError(
            f"{short_list(missing)} exists {where}. Use an s3:// or gs:// URL, or a folder that all the nodes mount."
        )
