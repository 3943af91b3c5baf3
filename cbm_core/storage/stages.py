"""The store of stages. A stage is one step of a run, such as computing features or training a teacher.

Its folder is named by a hash of its inputs, so runs with the same inputs build the stage once and share it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from cbm_core.errors import Damaged
from cbm_core.events import Emit, Notice
from cbm_core.ranks import Ranks
from cbm_core.storage.files import Location, json_digest, read_record, remove_tree, write_json
from cbm_core.storage.locks import lock_at

FORMAT_VERSION = 1
BUILT_AGAIN = "Its stage is built again."
Result = dict[str, Any]
T = TypeVar("T")


class _StageRecord(BaseModel):
    """The part of `stage.json` that is read back."""

    result: Result


@dataclass(frozen=True)
class Stage:
    """One stage in a store: where its files are, whether it is finished, and how to build it only once."""

    store: Location  # the folder that holds all stages
    name: str
    inputs: Mapping[str, Any]  # everything that determines the result

    @property
    def key(self) -> str:
        """The hash of the stage's inputs."""
        return json_digest(self.inputs)

    @property
    def folder(self) -> Location:
        """The folder for the stage's files."""
        return self.store / f"{self.name}-{self.key}"

    @property
    def scratch(self) -> Location:
        """The folder for work in progress. It survives a crash, and is deleted when the stage is finished."""
        return self.folder / "unfinished"

    @property
    def is_finished(self) -> bool:
        """True if the stage has been built completely."""
        return self._record.is_file()

    def ensure(self, build: Callable[[], Result], read: Callable[[Result], T], ranks: Ranks, emit: Emit) -> T:
        """Build the stage unless it is already finished, and then load it. Every rank must call this.

        A stage that was finished earlier but turns out to be damaged is built again.

        Args:
            build: Writes the stage's files, and returns a JSON summary. It runs on all ranks.
            read: Loads the stage, given the leader's summary. It raises `Damaged` if a file is damaged.
            ranks: The workers of this run.
            emit: Receives notices about waiting, reuse and damage.

        Returns:
            What `read` returns.
        """
        result, is_new = self._build_or_reuse(build, ranks, emit)
        if is_new:
            return read(result)
        damage = None
        try:
            value = read(result)
        except Damaged as error:
            damage = str(error)
        damage_on_any_rank = next(filter(None, ranks.gather(damage)), None)
        if not damage_on_any_rank:
            return value
        emit(Notice(f"{damage_on_any_rank} {BUILT_AGAIN}", warning=True))
        result, _ = self._build_or_reuse(build, ranks, emit, is_damaged=True)
        return read(result)

    def _build_or_reuse(
        self, build: Callable[[], Result], ranks: Ranks, emit: Emit, is_damaged: bool = False
    ) -> tuple[Result, bool]:
        """Take the stage's lock, and build the stage if needed. Return its summary, and whether it was built now."""
        lock = lock_at(self.store / f".{self.folder.name}.lock")
        or_dead = ", or for the lock of one that died to lapse" if lock.expiry_seconds else ""
        try:
            # Wait in short turns. During one long wait, the other ranks' collective operation would time out.
            if not ranks.from_leader(ranks.is_leader and lock.try_acquire(seconds=0)):
                emit(Notice(f"Waiting for another process that is building {self.folder}{or_dead}."))
                while not ranks.from_leader(ranks.is_leader and lock.try_acquire(seconds=10)):
                    pass
            if ranks.is_leader and is_damaged:
                self._record.unlink(missing_ok=True)
            if (result := ranks.from_leader(self._stored_result(emit) if ranks.is_leader else None)) is not None:
                emit(Notice(f"Reusing the finished stage {self.folder.name}."))
                return result, False
            result = build()
            if ranks.is_leader:
                write_json(self._record, {"format_version": FORMAT_VERSION, "inputs": self.inputs, "result": result})
                remove_tree(self.scratch)
            return ranks.from_leader(result), True
        finally:
            lock.release()

    def _stored_result(self, emit: Emit) -> Result | None:
        """Return the summary in `stage.json`, or None if the stage is unfinished. A damaged record is deleted."""
        try:
            return read_record(self._record, _StageRecord, FORMAT_VERSION).result if self.is_finished else None
        except Damaged as damage:
            emit(Notice(f"{damage}. {BUILT_AGAIN}", warning=True))
            self._record.unlink()
            return None

    @property
    def _record(self) -> Location:
        return self.folder / "stage.json"
