"""Keeps the results of the slow steps of a computation, so that it goes on from there after an interruption."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from cbm_core.errors import Damaged
from cbm_core.events import Emit, Progress, ignore_event
from cbm_core.storage.files import Location
from cbm_core.storage.tensor_files import Tensors, load_tensors, save_tensors

VERSION = 1  # is in the files' names. A step that was saved with another version is computed again
SECONDS_WORTH_SAVING = 1.0
T = TypeVar("T")


@dataclass(frozen=True)
class SavedSteps:
    """Runs the steps of one computation, shows their progress, and saves those that are slow."""

    # Its name must follow from all the computation's inputs, and its owner deletes it. With None, nothing is saved.
    folder: Location | None = None
    emit: Emit = ignore_event

    def result(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return the saved result of the step `name`, on the CPU, or else that of `compute`."""
        if self.folder is None:
            return compute()
        path = self.folder / f"{name}.v{VERSION}.safetensors"
        with suppress(Damaged):  # which a missing file is too
            return load_tensors(path)
        started = time.monotonic()
        tensors = compute()
        if time.monotonic() - started >= SECONDS_WORTH_SAVING:
            with suppress(FileNotFoundError):  # another process has finished the same work, and deleted the folder
                save_tensors(path, tensors)
        return tensors

    def fit(self, name: str, parameters: Sequence[Tensor], change: Callable[[], None]) -> None:
        """Load the `parameters` from the saved step `name`. If there is none, call `change` to fit them in place."""

        def compute() -> Tensors:
            change()
            return {str(number): parameter for number, parameter in enumerate(parameters)}

        values = self.result(name, compute)
        with torch.no_grad():
            for number, parameter in enumerate(parameters):
                parameter.copy_(values[str(number)])

    def with_progress(self, task: str, items: Sequence[T]) -> Iterator[T]:
        """Yield the `items`, and show how many are done under the name `task`. The loop may be left early."""
        try:
            for done, item in enumerate(items):
                self.emit(Progress(task, done, len(items)))
                yield item
        finally:
            self.emit(Progress(task, len(items), len(items)))


UNSAVED = SavedSteps()
