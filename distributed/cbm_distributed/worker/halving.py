"""Asynchronous successive halving, or ASHA (Li et al. 2020), with the rule of Ray Tune's scheduler.

That scheduler forgets its rungs when a sweep resumes, and stops a DDP trial by ending its driver. Here the rungs are
files, and the ranks of a trial stop together.
"""

from dataclasses import dataclass
from itertools import accumulate, count, takewhile

import numpy as np

from cbm_core.errors import Stopped
from cbm_core.evaluation.metrics import metric_as_cost
from cbm_core.ranks import Ranks
from cbm_core.storage.files import Location, read_versioned_json, write_json
from cbm_core.training.checkpoints import Cursor

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Halving:
    """Stops one trial early if it does worse than most others.

    A rung is an epoch after which trials are compared: `grace_epochs`, and then `reduction` times as many each time.
    """

    rungs: Location  # the folder of scores, shared by the trials that compete
    trial: str  # this trial's name
    role: str  # of the stage that is judged
    metric: str  # on val
    keeps_last: bool  # whether the run keeps its last epoch, and not its best
    grace_epochs: int
    reduction: int  # at each rung, one trial in so many goes on

    def judge(self, role: str, ranks: Ranks, cursor: Cursor) -> None:
        """Raise Stopped if the trial has reached a rung and is not among the best there.

        Every one of the `ranks` calls this before each epoch, with the stage's `role` and the loop's `cursor`.
        """
        costs = self._costs(role, cursor)
        epoch = len(costs)
        if epoch in self.rungs_until(epoch) and not ranks.from_leader(
            ranks.is_leader and self._passes_rung(epoch, costs[-1])
        ):
            raise Stopped(f"After epoch {epoch}, its val {self.metric} was not among the best 1 in {self.reduction}.")

    def record_finished(self, role: str, cursor: Cursor) -> None:
        """Record a finished stage's scores at every rung, so that a reused stage still competes with others."""
        costs = self._costs(role, cursor)
        for epoch in self.rungs_until(len(costs) - 1):
            self._passes_rung(epoch, costs[epoch - 1])

    def _costs(self, role: str, cursor: Cursor) -> list[float]:
        """Return the val cost, where lower is better, of the weights that would be kept after each epoch.

        The list is empty if `role` is not the stage that is judged.
        """
        name = f"val_curve/{self.metric}"
        costs = [
            metric_as_cost(self.metric, p.values[name])
            for p in cursor.history
            if role == self.role and name in p.values
        ]
        return costs if self.keeps_last else list(accumulate(costs, min))

    def rungs_until(self, last: int) -> list[int]:
        """Return the epochs, up to and including `last`, after which trials are compared."""
        return list(takewhile(lambda epoch: epoch <= last, (self.grace_epochs * self.reduction**n for n in count())))

    def _passes_rung(self, epoch: int, trial_cost: float) -> bool:
        """Record the trial's cost at the rung `epoch`, and return whether the trial may go on."""
        rung = self.rungs / f"epoch-{epoch}"
        if not (path := rung / f"{self.trial}.json").is_file():  # a resumed trial keeps its first decision
            others = [read_versioned_json(other, FORMAT_VERSION)["cost"] for other in rung.glob("*.json")]
            goes_on = not others or bool(trial_cost <= np.quantile(others, 1 / self.reduction))
            write_json(path, {"format_version": FORMAT_VERSION, "cost": trial_cost, "goes_on": goes_on})
        return bool(read_versioned_json(path, FORMAT_VERSION)["goes_on"])
