"""Finds a sweep's mistakes before any trial starts."""

from collections.abc import Sequence

from cbm_core.config import RunConfig
from cbm_core.events import Emit, Event, Notice
from cbm_core.storage.files import Location, digest
from cbm_distributed.worker.training import Checked, preflight
from cbm_jobs.sweeps.trials import Trial
from cbm_shards.format.dataset import Dataset

HARMLESS = ("seed", "optimizer", "schedule", "epochs")  # no value that the config accepts fails a check


class Checks:
    """Each check builds a network, so trials that differ only in rates and weights are checked once."""

    def __init__(self, trials: Sequence[Trial], dataset: Dataset, store: Location, emit: Emit) -> None:
        self.dataset, self.store, self.emit = dataset, store, emit
        self._checked: dict[str, Checked] = {}
        self._said: set[Event] = set()
        for trial in trials:
            self.of(trial.config)
            if trial.config.backbone.frozen and trial.config.augment != "none":
                text = "With augmentation, a frozen backbone runs in every epoch of every trial."
                self._say_once(Notice(f"{text} augment=none passes each image through it once.", warning=True))

    def of(self, config: RunConfig) -> Checked:
        telling = {
            key: value
            for key, value in config.identity().items()
            if key.partition(".")[0] not in HARMLESS and not (key.startswith("method.") and isinstance(value, float))
        }
        if (key := digest(telling)) not in self._checked:
            self._checked[key] = preflight(config, self.dataset, self.store, self._say_once)
        return self._checked[key]

    def _say_once(self, event: Event) -> None:
        if event not in self._said:
            self._said.add(event)
            self.emit(event)
