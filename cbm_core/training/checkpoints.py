"""Checkpoints: one atomic safetensors file each, of which the newest two are kept."""

import json
from dataclasses import dataclass

from pydantic import BaseModel

from cbm_core.errors import Damaged
from cbm_core.events import Emit, Notice, Point
from cbm_core.storage.files import Location, check_version, files_in
from cbm_core.storage.tensor_files import Tensors, load_with_metadata, save_snapshot

FORMAT_VERSION = 1
SECTIONS = ("model", "optimizer", "best")


class Cursor(BaseModel):
    """All the state of the loop that is not a tensor. Epochs count from 1 here."""

    format_version: int = FORMAT_VERSION
    step: int = 0  # optimizer steps taken; with the config it fixes the order, the rate and the dropout
    best_score: float | None = None
    improved_epoch: int = 0
    kept_epoch: int = 0
    history: list[Point] = []


@dataclass(frozen=True)
class Checkpoint:
    cursor: Cursor
    model: Tensors
    optimizer: Tensors
    best: Tensors


class Checkpoints:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def save(self, checkpoint: Checkpoint) -> None:
        """Its tensors must be a snapshot."""
        tensors = {
            f"{section}/{name}": tensor for section in SECTIONS for name, tensor in getattr(checkpoint, section).items()
        }
        path = self.folder / f"step-{checkpoint.cursor.step:09d}.safetensors"
        save_snapshot(path, tensors, {"cursor": checkpoint.cursor.model_dump_json()})
        earlier = [other for other in self._paths() if other.name < path.name]
        for stale in [*earlier[:-1], *self.folder.glob(".*.partial")]:
            stale.unlink()

    def newest(self, emit: Emit) -> Checkpoint | None:
        for path in reversed(self._paths()):
            try:
                tensors, metadata = load_with_metadata(path)
            except Damaged as damage:
                emit(Notice(f"Going back to before the last checkpoint: {damage}", warning=True))
                continue
            cursor = json.loads(metadata["cursor"])
            check_version(path, cursor, FORMAT_VERSION)
            sections: dict[str, Tensors] = {section: {} for section in SECTIONS}
            for key, tensor in tensors.items():
                section, name = key.split("/", 1)
                sections[section][name] = tensor
            return Checkpoint(Cursor.model_validate(cursor), **sections)
        return None

    def _paths(self) -> list[Location]:
        return files_in(self.folder, "step-*.safetensors")
