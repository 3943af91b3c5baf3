"""Asynchronous successive halving, or ASHA (Li et al. 2020), with the rule of Ray Tune's scheduler.

That scheduler forgets its rungs when a sweep resumes, and stops a DDP trial by ending its driver. Here the rungs are
files, and the ranks of a trial stop together.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cbm_core.checkpoints import Cursor
from cbm_core.errors import Stopped
from cbm_core.files import read_versioned, write_json
from cbm_core.metrics import cost
from cbm_core.ranks import Ranks

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Halving:
    rungs: Path  # shared by the trials that compete
    trial: str
    role: str  # of the stage that is judged
    metric: str
    keeps_last: bool
    grace_epochs: int
    reduction: int

    def __call__(self, role: str, ranks: Ranks, cursor: Cursor) -> None:
        name = f"val_curve/{self.metric}"
        costs = [cost(self.metric, point.values[name]) for point in cursor.history if name in point.values]
        epoch = len(costs)
        if role != self.role or epoch not in (self.grace_epochs * self.reduction**rung for rung in range(epoch)):
            return
        if not ranks.from_leader(ranks.leads and self._goes_on(epoch, costs[-1] if self.keeps_last else min(costs))):
            raise Stopped(f"After epoch {epoch}, its val {self.metric} was not among the best 1 in {self.reduction}.")

    def _goes_on(self, epoch: int, own: float) -> bool:
        rung = self.rungs / f"epoch-{epoch}"
        if not (path := rung / f"{self.trial}.json").exists():  # else a resume has come by again
            others = [read_versioned(other, FORMAT_VERSION)["cost"] for other in rung.glob("*.json")]
            goes_on = not others or bool(own <= np.quantile(others, 1 / self.reduction))
            write_json(path, {"format_version": FORMAT_VERSION, "cost": own, "goes_on": goes_on})
        return bool(read_versioned(path, FORMAT_VERSION)["goes_on"])
