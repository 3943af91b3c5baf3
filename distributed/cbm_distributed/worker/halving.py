"""Asynchronous successive halving, or ASHA (Li et al. 2020), with the rule of Ray Tune's scheduler.

That scheduler forgets its rungs when a sweep resumes, and stops a DDP trial by ending its driver. Here the rungs are
files, and the ranks of a trial stop together.
"""

from dataclasses import dataclass
from itertools import accumulate, count, takewhile

import numpy as np

from cbm_core.errors import Stopped
from cbm_core.evaluation.metrics import cost
from cbm_core.ranks import Ranks
from cbm_core.storage.files import Location, read_versioned, write_json
from cbm_core.training.checkpoints import Cursor

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Halving:
    rungs: Location  # shared by the trials that compete
    trial: str
    role: str  # of the stage that is judged
    metric: str
    keeps_last: bool
    grace_epochs: int
    reduction: int

    def judge(self, role: str, ranks: Ranks, cursor: Cursor) -> None:
        """Before each epoch."""
        epoch = len(costs := self._costs(role, cursor))
        if epoch in self.rungs_until(epoch) and not ranks.from_leader(ranks.leads and self._goes_on(epoch, costs[-1])):
            raise Stopped(f"After epoch {epoch}, its val {self.metric} was not among the best 1 in {self.reduction}.")

    def note(self, role: str, cursor: Cursor) -> None:
        """A stage that was reused still sets the mark for the others."""
        costs = self._costs(role, cursor)
        for epoch in self.rungs_until(len(costs) - 1):
            self._goes_on(epoch, costs[epoch - 1])

    def _costs(self, role: str, cursor: Cursor) -> list[float]:
        """After each epoch, of the weights that would be kept."""
        name = f"val_curve/{self.metric}"
        costs = [cost(self.metric, p.values[name]) for p in cursor.history if role == self.role and name in p.values]
        return costs if self.keeps_last else list(accumulate(costs, min))

    def rungs_until(self, last: int) -> list[int]:
        return list(takewhile(lambda epoch: epoch <= last, (self.grace_epochs * self.reduction**n for n in count())))

    def _goes_on(self, epoch: int, own: float) -> bool:
        rung = self.rungs / f"epoch-{epoch}"
        if not (path := rung / f"{self.trial}.json").is_file():  # else a resume has come by again
            others = [read_versioned(other, FORMAT_VERSION)["cost"] for other in rung.glob("*.json")]
            goes_on = not others or bool(own <= np.quantile(others, 1 / self.reduction))
            write_json(path, {"format_version": FORMAT_VERSION, "cost": own, "goes_on": goes_on})
        return bool(read_versioned(path, FORMAT_VERSION)["goes_on"])
