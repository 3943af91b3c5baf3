"""The two things that Ray has no option for, and that we therefore patch while it runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Ray takes many settings only from the environment, and adds variables of its own. None unsets a variable."""
    with patch.dict(os.environ, {name: value for name, value in variables.items() if value is not None}):
        for name in (name for name, value in variables.items() if value is None):
            os.environ.pop(name, None)
        yield


@contextmanager
def without_cloud_probe() -> Iterator[None]:
    """Even with usage statistics off, Ray's API server loads a module that contacts the clouds' metadata addresses.

    Ray Train needs only the server's StateHead module, so we have it load no other.
    """
    from ray._private import ray_constants, services

    start_process = services.start_ray_process

    def start(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, "--modules-to-load=StateHead"]
        return start_process(command, process_type, *args, **kwargs)

    with patch.object(services, "start_ray_process", start):
        yield
