"""A client of a Ray cluster's Jobs API, with error messages that say what to do."""

import asyncio
import importlib.util
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from cbm_core.errors import CbmError, UserError
from cbm_distributed.launch.cluster import ANY_CLUSTER
from cbm_distributed.launch.environment import temporary_environment

PACKAGES = ("cbm_core", "cbm_shards", "cbm_distributed", "cbm_jobs")
CHECK_JOB_NAME = "cbm-check"  # of the short jobs that `output_of` runs
TOKEN_FILE = "~/.ray/auth_token"
SECONDS_WITHOUT_CONTACT = 120


class JobState(TypedDict):
    """What a Ray cluster says about one job."""

    id: str  # as `cbm jobs logs` and `cbm jobs stop` take it
    status: str  # pending, running, succeeded, failed or stopped
    exit_status: int | None  # None until the job ends
    started: float | None  # in seconds since 1970
    ended: float | None  # likewise
    command: str  # the command line that the job runs
    message: str | None  # Ray's explanation of the status


class NoAccess(UserError):
    """The Jobs API cannot be used. `cause` is a sentence that says why, and `remedy` says what to do."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


class Unreachable(NoAccess):
    """Nothing answers at the dashboard's address."""


class RayJobs:
    """Submits, follows and stops jobs, through the Ray dashboard whose URL is `address`."""

    def __init__(self, address: str) -> None:
        if "@" in address:
            raise NoAccess("--address takes no password.", "Put the cluster's token in RAY_AUTH_TOKEN.")
        if not address.startswith(("http://", "https://")):
            raise UserError(f"--address is the URL of Ray's dashboard, such as http://127.0.0.1:8265, not {address}.")
        self.address = address.rstrip("/")
        self._token = _read_token()
        unset = dict.fromkeys(("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"))  # Ray would prefer either to `address`
        with temporary_environment({**ANY_CLUSTER, **unset}), self._explaining_errors():
            from ray.job_submission import JobSubmissionClient

            for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
                logging.getLogger(name).setLevel(logging.ERROR)
            headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
            self._client = JobSubmissionClient(self.address, headers=headers)

    def submit(
        self, entrypoint: str, name: str, variables: Mapping[str, str], folder: Path | None, plugins: Sequence[str] = ()
    ) -> str:
        """Submit a job that runs the same code as this process, and return the job's id.

        Args:
            entrypoint: The shell command to run.
            name: The start of the job's id.
            variables: The job's environment variables.
            folder: A folder to upload as the job's working directory, if any.
            plugins: The names of further modules whose packages are uploaded.
        """
        packages = dict.fromkeys([*PACKAGES, *(module.partition(".")[0] for module in plugins)])
        specs = filter(None, map(importlib.util.find_spec, packages))
        code = [path for spec in specs for path in spec.submodule_search_locations or [str(spec.origin)]]
        # The code goes as py_modules. In the working directory it would be mixed with the installed code.
        runtime: dict[str, Any] = {"py_modules": code, "env_vars": dict(variables), "excludes": ["__pycache__"]}
        if folder:
            runtime["working_dir"] = str(folder)
        return self.submit_with_runtime(entrypoint, name, runtime)

    def submit_with_runtime(self, entrypoint: str, name: str, runtime: dict[str, Any]) -> str:
        """Submit the command `entrypoint` with Ray's runtime_env `runtime`. Return an id that starts with `name`."""
        job = f"{name}-{uuid.uuid4().hex[:6]}"
        with self._explaining_errors():
            self._client.submit_job(entrypoint=entrypoint, submission_id=job, runtime_env=runtime)
        return job

    def output_of(self, entrypoint: str) -> str:
        """Run the short shell command `entrypoint` on the head node, and return what it prints."""
        job = self.submit_with_runtime(entrypoint, CHECK_JOB_NAME, {})
        while (state := self.describe(job))["exit_status"] is None:
            time.sleep(0.25)
        if state["exit_status"]:
            raise CbmError(f"The cluster cannot run a job: {state['message']}")
        return self.logs(job)

    def has_command_failed(self, job: str) -> bool:
        """Return whether the job's command ran and exited with an error. A job can also fail because of the cluster."""
        with self._explaining_errors(job):
            return bool(self._client.get_job_info(job).error_type == "JOB_ENTRYPOINT_COMMAND_ERROR")

    def describe(self, job: str) -> JobState:
        """Return the state of the job whose id is `job`."""
        with self._explaining_errors(job):
            return _job_state(self._client.get_job_info(job))

    def list_jobs(self) -> list[JobState]:
        """Return the state of every submitted job, the oldest first. Those of `output_of` are left out."""
        with self._explaining_errors():
            jobs = [job for job in self._client.list_jobs() if job.submission_id]
        jobs.sort(key=lambda job: job.start_time or 0)
        return [_job_state(job) for job in jobs if not str(job.submission_id).startswith(CHECK_JOB_NAME)]

    def logs(self, job: str) -> str:
        """Return all that the job has printed so far."""
        with self._explaining_errors(job):
            return str(self._client.get_job_logs(job))

    def follow(self, job: str, write: Callable[[str], object]) -> JobState:
        """Pass the job's output to `write` as it comes, and return the job's state once it has ended.

        A short break in the connection, such as a restarted port-forward, loses nothing and repeats nothing.
        """
        shown = 0  # characters
        last_contact = time.monotonic()
        self.describe(job)  # raises if there is no such job

        async def tail() -> None:
            nonlocal shown, last_contact
            position = 0
            async for text in self._client.tail_job_logs(job):  # it begins at the start each time
                write(text[max(0, shown - position) :])
                position += len(text)
                shown = max(shown, position)
                last_contact = time.monotonic()

        while True:
            with suppress(Exception):  # the next request says what is wrong
                asyncio.run(tail())
            try:
                if (state := self.describe(job))["exit_status"] is not None:
                    write(self.logs(job)[shown:])
                    return state
                last_contact = time.monotonic()
            except Unreachable:
                if time.monotonic() - last_contact > SECONDS_WITHOUT_CONTACT:
                    raise CbmError(f"Lost contact with {self.address}. The job {job} goes on.") from None
            time.sleep(2)

    def stop(self, job: str) -> JobState:
        """Ask the job to stop, wait until it has ended, and return its state."""
        with self._explaining_errors(job):
            self._client.stop_job(job)
        while (state := self.describe(job))["exit_status"] is None:
            time.sleep(0.5)
        return state

    @contextmanager
    def _explaining_errors(self, job: str | None = None) -> Iterator[None]:
        """Turn the errors of Ray's client into errors with a clear message. `job` is the id that was asked for."""
        try:
            yield
        except Exception as error:  # Ray's client has no types for these
            text = str(error)
            if "authentication" in f"{type(error).__name__} {text}".lower():
                fault = "refuses the token" if self._token else "needs a token"
                raise NoAccess(
                    f"The Ray cluster at {self.address} {fault}.", "Set RAY_AUTH_TOKEN to its token."
                ) from None
            if isinstance(error, OSError):
                raise Unreachable(f"No Ray dashboard answers at {self.address}.", "Is the port forwarded?") from None
            if job and "code 404" in text:
                raise UserError(f"The cluster has no job {job}. `cbm jobs list` shows its jobs.") from None
            raise CbmError(f"The Ray cluster at {self.address} answers: {text.strip()[-1000:]}") from None


def _read_token() -> str | None:
    """Return the cluster's token, from the variable or file where Ray's own client finds it."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or TOKEN_FILE).expanduser()
    token = os.environ.get("RAY_AUTH_TOKEN") or (path.read_text() if path.is_file() else "")
    if not (token := token.strip()).isprintable() or not token.isascii():  # an HTTP error would print the token
        raise UserError("The Ray token holds a line break or another odd character.")
    return token or None


def _job_state(job: Any) -> JobState:
    """Convert Ray's `JobDetails` to a `JobState`."""
    status = str(job.status.value).lower()
    code = job.driver_exit_code if job.driver_exit_code in range(1, 256) else 1
    return {
        "id": job.submission_id,
        "status": status,
        "exit_status": {"succeeded": 0, "failed": code, "stopped": 1}.get(status),
        "started": job.start_time and job.start_time / 1000,
        "ended": job.end_time and job.end_time / 1000,
        "command": job.entrypoint.replace("python -m cbm_jobs", "cbm", 1),
        "message": job.message,
    }
