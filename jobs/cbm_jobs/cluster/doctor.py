"""`cbm doctor`: runs the checks on this machine, or as a job on a cluster."""

import json
import re
import sys
from contextlib import suppress
from typing import Annotated

from cbm_core.errors import CbmError
from cbm_core.storage.files import PathLike, to_location
from cbm_distributed.launch.ray_jobs import NoAccess, RayJobs
from cbm_jobs.cluster.doctor_checks import run_all_checks
from cbm_jobs.cluster.doctor_findings import CheckResult, DoctorResult, Finding
from cbm_jobs.cluster.remote_command import remote_command
from cbm_jobs.cluster.submit import start_job
from cbm_jobs.common.parameter_types import DataPath, OutputFolder, Shown
from cbm_jobs.common.terminal import terminal

# The Jobs API returns only a job's log. In it, the result of `--json` begins with a line that holds one brace.
JSON_START = re.compile(r"^\{$", re.MULTILINE)


def doctor(
    address: Annotated[str, Shown("URL")] | None = None,
    *,
    data: DataPath | None = None,
    out: OutputFolder | None = None,
    quiet: bool = False,
) -> DoctorResult:
    """Find what would stop or slow a run, on this machine or on every node of a cluster.

    An idle cluster that scales is first asked for two workers. GPUs that other jobs are using are left alone.
    These are the checks:

    - Ray, workers, Python: reach the cluster, find workers, and run our code on each node.
    - versions: compare Python and the main libraries with the head's.
    - GPU: run a kernel on each.
    - cores: time the loader on `data` and a ResNet-50 on the GPU, and warn if a GPU has too few cores.
    - shared memory: look for 1 GiB in /dev/shm.
    - cache: write there, and compare its room with the data's shards.
    - data: check the sizes of the files, and read a sample of each split. The shards stay in the cache.
    - out: refuse what training would refuse, then write, read, list and lock. Each node must see the head's folder.
    - all-reduce: add up 100 MB over all free GPUs, or over the nodes of a CPU cluster, and give the rate.
    - MLflow: ask the server for an experiment, and say what runs share with it.
    - weights: load the default backbone. A failure here is only a warning.

    Args:
        address: The URL of Ray's dashboard, to check every node of that cluster. By default, only this machine is
            checked.
        data: A packed data set. The check reads some of its images, and measures how fast they load.
        out: The place where a run is to go. The check writes there, and leaves nothing behind.
        quiet: Show only warnings.

    Returns:
        Whether all checks passed, and the finding of each check on each node.
    """
    if address:
        findings = _check_cluster(address, data, out, quiet)
    else:
        with terminal(quiet) as emit:
            findings = run_all_checks(to_location(data) if data else None, to_location(out) if out else None, emit)
    return {"passed": all(finding["status"] != "failed" for finding in findings), "findings": findings}


def _check_cluster(address: str, data: PathLike | None, out: PathLike | None, quiet: bool) -> list[Finding]:
    """Submit `cbm doctor --json` to the cluster at `address`, show its progress, and return its findings."""
    flags = [f"--{name}={place}" for name, place in (("data", data), ("out", out)) if place]
    command = remote_command(["doctor", "--json", *flags], folder=".")
    shown_address = address.rpartition("@")[2]
    log = ""

    def show_progress(text: str) -> None:
        nonlocal log
        shown = len(log)
        log += text
        if not quiet:
            print(JSON_START.split(log, maxsplit=1)[0][shown:], end="", file=sys.stderr, flush=True)

    try:
        jobs = RayJobs(address)
        state = jobs.follow(start_job(jobs, command), show_progress)
    except NoAccess as error:
        return [CheckResult("failed", error.cause, error.remedy).as_finding("Ray", shown_address)]
    except CbmError as error:
        return [CheckResult("failed", str(error), "Check --address.").as_finding("Ray", shown_address)]
    for start in JSON_START.finditer(log):
        with suppress(ValueError, KeyError):  # something else has printed that brace
            return list(json.JSONDecoder().raw_decode(log, start.start())[0]["findings"])
    last_line = (log.strip() or state["message"] or "").strip().rpartition("\n")[2]
    remedy = "If a library is missing, rebuild the cluster's image."
    return [CheckResult("failed", last_line, remedy).as_finding("Python", "head")]
