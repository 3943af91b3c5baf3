"""Checkpoints: one atomic safetensors file each, of which the newest two are kept."""

import json
from dataclasses import dataclass

from pydantic import BaseModel

from cbm_core.errors import Damaged
from cbm_core.events import Emit, Notice, Point
from cbm_core.storage.files import Location, check_format_version, sorted_glob
from cbm_core.storage.tensor_files import Tensors, load_with_metadata, save_snapshot

FORMAT_VERSION = 1
SECTIONS = ("model", "optimizer", "best")


class Cursor(BaseModel):
    """The part of the training state that is not a tensor. Its epochs count from 1."""

    format_version: int = FORMAT_VERSION
    step: int = 0  # the steps taken. With the config, it determines the next images, learning rate and dropout
    best_score: float | None = None  # of the `select` metric, with a sign that makes higher better
    improved_epoch: int = 0  # the first epoch that reached `best_score`. `patience` counts from it
    kept_epoch: int = 0  # the epoch whose weights the run keeps
    history: list[Point] = []  # the learning curves


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to resume training."""

    cursor: Cursor
    model: Tensors
    optimizer: Tensors
    best: Tensors  # the model's weights at the kept epoch, or nothing if no metric has chosen one


class Checkpoints:
    """A folder with the checkpoints of one stage."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def save(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` atomically, and delete all earlier checkpoints but the last.

        Its tensors must not change during the write.
        """
        tensors = {
            f"{section}/{name}": tensor for section in SECTIONS for name, tensor in getattr(checkpoint, section).items()
        }
        path = self.folder / f"step-{checkpoint.cursor.step:09d}.safetensors"
        save_snapshot(path, tensors, {"cursor": checkpoint.cursor.model_dump_json()})
        earlier = [other for other in self._paths_oldest_first() if other.name < path.name]
        for stale in [*earlier[:-1], *self.folder.glob(".*.partial")]:
            stale.unlink()

    def newest(self, emit: Emit) -> Checkpoint | None:
        """Load the newest undamaged checkpoint, or return None. `emit` gets a warning for each damaged one."""
        for path in reversed(self._paths_oldest_first()):
            try:
                tensors, metadata = load_with_metadata(path)
            except Damaged as damage:
                emit(Notice(f"Going back to before the last checkpoint: {damage}", warning=True))
                continue
            cursor = json.loads(metadata["cursor"])
            check_format_version(path, cursor, FORMAT_VERSION)
            sections: dict[str, Tensors] = {section: {} for section in SECTIONS}
            for key, tensor in tensors.items():
                section, name = key.split("/", 1)
                sections[section][name] = tensor
            return Checkpoint(Cursor.model_validate(cursor), **sections)
        return None

    def _paths_oldest_first(self) -> list[Location]:
        return sorted_glob(self.folder, "step-*.safetensors")
