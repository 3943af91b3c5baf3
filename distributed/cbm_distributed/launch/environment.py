"""Sets environment variables for a while. Ray takes many of its settings only from there."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def temporary_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set `variables` in this block, where None unsets one. Afterwards undo all changes, including Ray's."""
    with patch.dict(os.environ, {name: value for name, value in variables.items() if value is not None}):
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
        yield
