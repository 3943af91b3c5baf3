"""`cbm submit`."""

import json
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cbm_core.errors import UserError, some
from cbm_core.events import Notice
from cbm_core.plugins.loading import SUBMITTED, installed_modules
from cbm_distributed.launch.ray_jobs import RayJobs
from cbm_distributed.tracking.session import LINK_VARIABLE, without_password
from cbm_distributed.tracking.sharing import SHARE_VARIABLE, share_setting
from cbm_jobs.cluster.remote_command import JOB_ENVIRONMENT, RemoteCommand, remote_command
from cbm_jobs.common.parameter_types import RayAddress
from cbm_jobs.common.terminal import terminal

LOOK_FOR_PATHS = "import json, os, sys; print(json.dumps([p for p in sys.argv[1:] if not os.path.exists(p)]))"


def submit(address: RayAddress, command: Sequence[str], *, detach: bool = False, quiet: bool = False) -> dict[str, Any]:
    """Run a `cbm` command on a Ray cluster, with the code that is running here, and return the job's state."""
    remote = remote_command(command, folder=".")
    is_simulation = remote.words[0] == "reproduce" and not remote.options["data"]
    if remote.options.get("gpus_per_worker", 0) is None and not is_simulation:
        raise UserError("On a cluster, state --gpus-per-worker (1, or 0 for CPUs): its GPU nodes may not be up yet.")
    remote.check_counts()
    jobs = RayJobs(address)
    _check_paths(remote, jobs)
    job = start_job(jobs, remote)
    with terminal(quiet) as emit:
        emit(Notice(f"Submitted {job}."))
        later = f"`cbm jobs logs {job} --address {address} --follow` shows it, and `cbm jobs stop` stops it."
        if detach:
            link = _variables().get(LINK_VARIABLE)
            emit(Notice(later + (f" MLflow is at {link}" if link else "")))
            return jobs.describe(job)
        try:
            ending = jobs.follow(job, lambda text: quiet or print(text, end="", file=sys.stderr, flush=True))
        except KeyboardInterrupt:
            emit(Notice(f"The job goes on. {later}"))
            raise
        is_unexplained = ending["status"] == "failed" and "Job entrypoint command failed" not in ending["message"]
        emit(Notice(f"{job} {ending['status']}." + f" {ending['message']}" * is_unexplained))
    return ending


def start_job(jobs: RayJobs, remote: RemoteCommand) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in remote.files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        files, plugins = Path(folder) if remote.files else None, [*remote.modules, *installed_modules()]
        return jobs.submit(remote.entrypoint, f"cbm-{remote.words[0]}", _variables(), files, plugins)


def _variables() -> dict[str, str]:
    """Anyone who lists the jobs can read these. Credentials are the cluster's own."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    link = os.environ.get(LINK_VARIABLE) or (uri if uri.startswith("http") else "")
    own = {LINK_VARIABLE: without_password(link), "MLFLOW_EXPERIMENT_NAME": os.environ.get("MLFLOW_EXPERIMENT_NAME")}
    own |= {name: os.environ.get(name) for name in ("NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "CBM_PENDING_MINUTES")}
    own["CBM_IMAGES_ARE_NEW"] = os.environ.get("CBM_IMAGES_ARE_NEW")
    own[SHARE_VARIABLE] = share_setting()
    own[SUBMITTED] = ",".join(installed_modules())  # their code goes along, but not their entry points
    return {**JOB_ENVIRONMENT, **{name: value for name, value in own.items() if value}}


def _check_paths(remote: RemoteCommand, jobs: RayJobs) -> None:
    """What is written need not exist yet, so its nearest folder that exists here stands for it."""
    needed = {re.split(r"[^/]*[{*?]", path)[0]: path for path in remote.read}
    needed |= {str(next(p for p in (Path(path), *Path(path).parents) if p.exists())): path for path in remote.written}
    needed.pop("/", None)
    if needed:
        answer = jobs.output_of(shlex.join(["python", "-c", LOOK_FOR_PATHS, *needed])).splitlines()
        if missing := json.loads(next(line for line in reversed(answer) if line.startswith("["))):
            where = "only on this machine" if Path(missing[0]).exists() else "neither here nor on the cluster"
            raise UserError(
                f"{some(missing)} exists {where}. Use an s3:// or gs:// URL, or a folder that all the nodes mount."
            )
