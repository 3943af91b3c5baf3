"""Lets the leader of a job hand calls to the other ranks, which do nothing else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import torch.distributed as dist

from cbm_core.errors import CbmError
from cbm_core.ranks import Ranks

T = TypeVar("T")
DISMISSED = b""


@dataclass(frozen=True)
class RankTeam:
    """The `ranks` of a job. The leader calls `run` and at last `dismiss`, while the others are in `follow`."""

    ranks: Ranks

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.ranks.size

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Make the first of `calls` here and one on each other rank. Return their results, or raise the first error."""
        sent = [cloudpickle.dumps(call) for call in calls[1:]]
        self._scatter([None, *sent, *[None] * (self.size - len(calls))])
        outcomes = self._gather(_attempt(calls[0]))[: len(calls)]
        for _, error in outcomes:
            if error:
                raise error
        return [result for result, _ in outcomes]

    def dismiss(self) -> None:
        """Make the other ranks return from `follow`."""
        self._scatter([DISMISSED] * self.size)

    def follow(self) -> None:
        """Make the calls that the leader sends, until it dismisses this rank."""
        while (call := self._scatter(None)) != DISMISSED:
            self._gather(_attempt(cloudpickle.loads(call)) if call else None)

    def _scatter(self, messages: list[bytes | None] | None) -> bytes | None:
        """Send each rank one of the leader's `messages`, and return this rank's."""
        received: list[bytes | None] = [None]
        if self.ranks.communicates:
            dist.scatter_object_list(received, messages, src=0, group=self.ranks.object_group)
        return received[0]

    def _gather(self, outcome: object) -> list[Any]:
        """Send `outcome` to the leader. There, return those of all ranks."""
        outcomes = [outcome] * self.size
        if self.ranks.communicates:
            dist.gather_object(outcome, outcomes if self.ranks.is_leader else None, 0, self.ranks.object_group)
        return outcomes


def _attempt(call: Callable[[], T]) -> tuple[T | None, Exception | None]:
    """Return the result of `call`, or the error that it raised on purpose. Any other error ends the worker."""
    try:
        return call(), None
    except (CbmError, OSError) as error:
        return None, error
