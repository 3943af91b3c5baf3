"""`cbm doctor`: here, or as a job on a cluster."""

import json
import re
import sys
from typing import Any

from cbm_core.errors import CbmError
from cbm_core.storage.files import PathLike, locate
from cbm_distributed.launch.ray_jobs import RayJobs, Unreachable
from cbm_jobs.cluster.doctor_checks import examine
from cbm_jobs.cluster.doctor_findings import Finding
from cbm_jobs.cluster.remote_command import remote_command
from cbm_jobs.cluster.submit import start_job
from cbm_jobs.common.parameter_types import DataPath, OutputFolder
from cbm_jobs.common.terminal import terminal

REPORT = re.compile(r'^\{\n  "passed".*?^\}$', re.DOTALL | re.MULTILINE)


def doctor(
    address: str | None = None, *, data: DataPath | None = None, out: OutputFolder | None = None, quiet: bool = False
) -> dict[str, Any]:
    """Check this machine, or every node of a cluster. Return whether it `passed`, and the `findings`."""
    if address:
        findings = _as_a_job(address, data, out, quiet)
    else:
        with terminal(quiet) as emit:
            findings = examine(locate(data) if data else None, locate(out) if out else None, emit)
    passed = all(finding.status != "failed" for finding in findings)
    return {"passed": passed, "findings": [finding._asdict() for finding in findings]}


def _as_a_job(address: str, data: PathLike | None, out: PathLike | None, quiet: bool) -> list[Finding]:
    flags = [f"--{name}={place}" for name, place in (("data", data), ("out", out)) if place]
    command, log = remote_command(["doctor", "--json", *flags], folder="."), ""

    def show(text: str) -> None:
        nonlocal log
        start, log = len(log), log + text
        if not quiet:
            print(log.partition('{\n  "passed"')[0][start:], end="", file=sys.stderr, flush=True)

    try:
        jobs = RayJobs(address)
        ending = jobs.follow(start_job(jobs, command), show)
    except CbmError as error:
        cause, _, remedy = str(error).partition(". ")
        fallback = "Check that the head is running." if isinstance(error, Unreachable) else "Check --address."
        return [Finding("Ray", address.rpartition("@")[2], "failed", f"{cause.rstrip('.')}.", remedy or fallback)]
    if report := REPORT.search(log):
        return [Finding(**finding) for finding in json.loads(report[0])["findings"]]
    last_line = (log.strip() or ending["message"] or "").strip().rpartition("\n")[2]
    return [Finding("Python", "head", "failed", last_line, "If a library is missing, rebuild the cluster's image.")]
