"""The store of stages: results named by a hash of what determines them, and built only once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from cbm_core.errors import Damaged
from cbm_core.events import Emit, Notice
from cbm_core.ranks import Ranks
from cbm_core.storage.files import Location, digest, read_record, remove_tree, write_json
from cbm_core.storage.locks import lock_at

FORMAT_VERSION = 1
BUILT_AGAIN = "Its stage is built again."
Result = dict[str, Any]
T = TypeVar("T")


class _StageRecord(BaseModel):
    result: Result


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
        return self._record.is_file()

    def ensure(self, build: Callable[[], Result], read: Callable[[Result], T], ranks: Ranks, emit: Emit) -> T:
        """`build` the stage on all ranks, unless that was done before, and `read` it with the leader's result.

        One that was finished before, and turns out to be damaged, is built again.
        """
        (result, is_new), damage = self._built(build, ranks, emit), None
        if is_new:
            return read(result)
        try:
            value = read(result)
        except Damaged as error:
            damage = str(error)
        if not (damage := next(filter(None, ranks.gather(damage)), None)):
            return value
        emit(Notice(f"{damage} {BUILT_AGAIN}", warning=True))
        return read(self._built(build, ranks, emit, is_damaged=True)[0])

    def _built(
        self, build: Callable[[], Result], ranks: Ranks, emit: Emit, is_damaged: bool = False
    ) -> tuple[Result, bool]:
        lock = lock_at(self.store / f".{self.folder.name}.lock")
        or_dead = ", or for the lock of one that died to lapse" if lock.doubt_seconds else ""
        try:
            # In short waits, since the other ranks' collective would time out during a long build.
            if not ranks.from_leader(ranks.leads and lock.acquires(seconds=0)):
                emit(Notice(f"Waiting for another process that is building {self.folder}{or_dead}."))
                while not ranks.from_leader(ranks.leads and lock.acquires(seconds=10)):
                    pass
            if ranks.leads and is_damaged:
                self._record.unlink(missing_ok=True)
            if (result := ranks.from_leader(self._stored_result(emit) if ranks.leads else None)) is not None:
                emit(Notice(f"Reusing the finished stage {self.folder.name}."))
                return result, False
            result = build()
            if ranks.leads:
                write_json(self._record, {"format_version": FORMAT_VERSION, "inputs": self.inputs, "result": result})
                remove_tree(self.scratch)
            return ranks.from_leader(result), True
        finally:
            lock.release()

    def _stored_result(self, emit: Emit) -> Result | None:
        try:
            return read_record(self._record, _StageRecord, FORMAT_VERSION).result if self.is_finished else None
        except Damaged as damage:
            emit(Notice(f"{damage}. {BUILT_AGAIN}", warning=True))
            self._record.unlink()
            return None

    @property
    def _record(self) -> Location:
        return self.folder / "stage.json"
