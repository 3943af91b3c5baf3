"""A cluster's Jobs API, with its failures explained."""

import asyncio
import importlib.util
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cbm_core.errors import CbmError, UserError
from cbm_distributed.launch.cluster import ANY_CLUSTER
from cbm_distributed.launch.ray_patches import environment

PACKAGES = ("cbm_core", "cbm_shards", "cbm_distributed", "cbm_jobs")
CHECK = "cbm-check"
TOKEN_FILE = "~/.ray/auth_token"
SECONDS_WITHOUT_CONTACT = 120


class RayJobs:
    def __init__(self, address: str) -> None:
        if "@" in address:
            raise UserError("--address takes no password. Put the cluster's token in RAY_AUTH_TOKEN.")
        if not address.startswith(("http://", "https://")):
            raise UserError(f"--address is the URL of Ray's dashboard, such as http://127.0.0.1:8265, not {address}.")
        self.address, self._token = address.rstrip("/"), _token()
        unset = dict.fromkeys(("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"))  # either would win over the address
        with environment({**ANY_CLUSTER, **unset}), self._explained():
            from ray.job_submission import JobSubmissionClient

            for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
                logging.getLogger(name).setLevel(logging.ERROR)
            headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
            self._client = JobSubmissionClient(self.address, headers=headers)

    def submit(
        self, entrypoint: str, name: str, variables: Mapping[str, str], folder: Path | None, plugins: Sequence[str] = ()
    ) -> str:
        """With the code that this process runs. As a working_dir it would be mixed with the installed code."""
        packages = dict.fromkeys([*PACKAGES, *(module.partition(".")[0] for module in plugins)])
        specs = filter(None, map(importlib.util.find_spec, packages))
        code = [path for spec in specs for path in spec.submodule_search_locations or [str(spec.origin)]]
        runtime = {"py_modules": code, "env_vars": dict(variables), "excludes": ["__pycache__"]}
        return self.submit_as_it_is(entrypoint, name, {**runtime, **({"working_dir": str(folder)} if folder else {})})

    def submit_as_it_is(self, entrypoint: str, name: str, runtime: dict[str, Any]) -> str:
        job = f"{name}-{uuid.uuid4().hex[:6]}"
        with self._explained():
            self._client.submit_job(entrypoint=entrypoint, submission_id=job, runtime_env=runtime)
        return job

    def output_of(self, entrypoint: str) -> str:
        """Run a short command on the head node. It stays out of our list of jobs."""
        job = self.submit_as_it_is(entrypoint, CHECK, {})
        while (ending := self.describe(job))["exit_status"] is None:
            time.sleep(0.25)
        if ending["exit_status"]:
            raise CbmError(f"The cluster cannot run a job: {ending['message']}")
        return self.logs(job)

    def describe(self, job: str) -> dict[str, Any]:
        with self._explained(job):
            return _described(self._client.get_job_info(job))

    def all(self) -> list[dict[str, Any]]:
        with self._explained():
            found = [job for job in self._client.list_jobs() if not (job.submission_id or CHECK).startswith(CHECK)]
        return [_described(job) for job in sorted(found, key=lambda job: job.start_time or 0)]

    def logs(self, job: str) -> str:
        with self._explained(job):
            return str(self._client.get_job_logs(job))

    def follow(self, job: str, write: Callable[[str], object]) -> dict[str, Any]:
        """Until the job ends, through any break in the connection, such as a port-forward that is started again."""
        shown, last_contact = 0, time.monotonic()
        self.describe(job)

        async def tail() -> None:
            nonlocal shown, last_contact
            position = 0
            async for text in self._client.tail_job_logs(job):  # it begins at the start each time
                write(text[max(0, shown - position) :])
                position += len(text)
                shown, last_contact = max(shown, position), time.monotonic()

        while True:
            with suppress(Exception):  # the next request says what is wrong
                asyncio.run(tail())
            try:
                if (ending := self.describe(job))["exit_status"] is not None:
                    write(self.logs(job)[shown:])
                    return ending
                last_contact = time.monotonic()
            except Unreachable:
                if time.monotonic() - last_contact > SECONDS_WITHOUT_CONTACT:
                    raise CbmError(f"Lost contact with {self.address}. The job {job} goes on.") from None
            time.sleep(2)

    def stop(self, job: str) -> dict[str, Any]:
        with self._explained(job):
            self._client.stop_job(job)
        while (ending := self.describe(job))["exit_status"] is None:
            time.sleep(0.5)
        return ending

    @contextmanager
    def _explained(self, job: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Ray's client has no types for these
            text = str(error)
            if "authentication" in f"{type(error).__name__} {text}".lower():
                fault = "refuses the token" if self._token else "needs a token"
                raise UserError(f"The Ray cluster at {self.address} {fault}. Set RAY_AUTH_TOKEN to its own.") from None
            if isinstance(error, OSError):
                raise Unreachable(f"No Ray dashboard answers at {self.address}. Is the port forwarded?") from None
            if job and "code 404" in text:
                raise UserError(f"The cluster has no job {job}. `cbm jobs list` shows those that it has.") from None
            raise CbmError(f"The Ray cluster at {self.address} answers: {text.strip()[-1000:]}") from None


class Unreachable(UserError):
    pass


def _token() -> str | None:
    """From where Ray's own client takes it."""
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or TOKEN_FILE).expanduser()
    token = os.environ.get("RAY_AUTH_TOKEN") or (path.read_text() if path.is_file() else "")
    if not (token := token.strip()).isprintable() or not token.isascii():  # the error would show it
        raise UserError("The Ray token holds a line break or another odd character.")
    return token or None


def _described(job: Any) -> dict[str, Any]:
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
