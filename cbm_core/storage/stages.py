"""The store of stages: results named by a hash of what determines them, and built only once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cbm_core.events import Emit, Notice
from cbm_core.ranks import Ranks
from cbm_core.storage.files import Location, digest, read_versioned, remove_tree, write_json
from cbm_core.storage.locks import lock_at

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Stage:
    store: Location
    name: str
    inputs: Mapping[str, Any]  # everything that determines the result

    @property
    def key(self) -> str:
        return digest(self.inputs)

    @property
    def folder(self) -> Location:
        return self.store / f"{self.name}-{self.key}"

    @property
    def scratch(self) -> Location:
        """Work in progress: it outlives a crash, and goes when the stage is finished."""
        return self.folder / "unfinished"

    @property
    def is_finished(self) -> bool:
        return (self.folder / "stage.json").is_file()

    def ensure(self, build: Callable[[], dict[str, Any]], ranks: Ranks, emit: Emit) -> dict[str, Any]:
        """Return what `build` returned on the leader, calling it on all ranks unless that was done before."""
        record = self.folder / "stage.json"
        lock = lock_at(self.store / f".{self.folder.name}.lock")
        or_dead = ", or for the lock of one that died to lapse" if lock.doubt_seconds else ""
        try:
            # In short waits, since the other ranks' collective would time out during a long build.
            if not ranks.from_leader(ranks.leads and lock.acquires(seconds=0)):
                emit(Notice(f"Waiting for another process that is building {self.folder}{or_dead}."))
                while not ranks.from_leader(ranks.leads and lock.acquires(seconds=10)):
                    pass
            if ranks.from_leader(self.is_finished):
                emit(Notice(f"Reusing the finished stage {self.folder.name}."))
            else:
                result = build()
                if ranks.leads:
                    write_json(record, {"format_version": FORMAT_VERSION, "inputs": self.inputs, "result": result})
                    remove_tree(self.scratch)
            stored: dict[str, Any] = read_versioned(record, FORMAT_VERSION)["result"] if ranks.leads else {}
            return ranks.from_leader(stored)
        finally:
            lock.release()
