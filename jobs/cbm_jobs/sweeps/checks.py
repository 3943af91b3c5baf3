"""Finds mistakes in the trials' configs before any trial starts."""

from collections.abc import Sequence

from cbm_core.config import RunConfig
from cbm_core.events import Emit, Event, Notice
from cbm_core.storage.files import Location, json_digest
from cbm_distributed.worker.training import PreflightResult, preflight
from cbm_jobs.sweeps.trials import Trial
from cbm_shards.format.dataset import Dataset

KEYS_THAT_NEED_NO_CHECK = ("seed", "optimizer", "schedule", "epochs")  # any value that the config accepts passes


class TrialChecks:
    """Checks all trials when it is created, and remembers what the checks found.

    A check builds a network, which is slow. So trials that differ only in seeds, rates and loss weights share one.
    """

    def __init__(self, trials: Sequence[Trial], dataset: Dataset, store: Location, emit: Emit) -> None:
        """Check the trials, and raise a `UserError` at the first mistake.

        Args:
            trials: The trials to check.
            dataset: The data that they will train on.
            store: The folder of stages, where pretrained weights may be stored.
            emit: Gets each distinct warning once.
        """
        self.dataset = dataset
        self._store = store
        self._emit = emit
        self._checked: dict[str, PreflightResult] = {}  # by the hash of the settings that matter to a check
        self._emitted: set[Event] = set()
        for trial in trials:
            self.check(trial.config)
            if trial.config.backbone.frozen and trial.config.augment != "none":
                text = "With augmentation, a frozen backbone runs in every epoch of every trial."
                self._emit_once(Notice(f"{text} augment=none passes each image through it once.", warning=True))

    def check(self, config: RunConfig) -> PreflightResult:
        """Return the metrics and the initial weights' checksum for `config`, after checking it if it is new."""
        relevant = {
            key: value
            for key, value in config.identity().items()
            if key.partition(".")[0] not in KEYS_THAT_NEED_NO_CHECK
            and not (key.startswith("method.") and isinstance(value, float))
        }
        if (settings_hash := json_digest(relevant)) not in self._checked:
            self._checked[settings_hash] = preflight(config, self.dataset, self._store, self._emit_once)
        return self._checked[settings_hash]

    def _emit_once(self, event: Event) -> None:
        if event not in self._emitted:
            self._emitted.add(event)
            self._emit(event)
