"""What of a run's folder may go to MLflow, which has no login.

By default that is settings, aggregates and the model. Pictures, rows about single images and people's names stay in the
folder. This is an allow-list: a new analysis or file stays private until it is added here.
"""

import os
import re
from dataclasses import dataclass
from typing import Self

from cbm_core.errors import LOWER_LR_HINT, UserError
from cbm_distributed.run_folder import RunRecord

SHARE_VARIABLE = "CBM_MLFLOW_SHARE"
SPLIT = "(train|val|test|all)"
OTHER_DATA = "(-.*-[0-9a-f]{6})?"  # the ending of an analysis on data other than the run's own
TABLE_AND_PLOT = ("csv", "md", "png")
PLOT = ("png",)
# An analysis that is named here shares its metrics and these files. Its JSON file, which holds all details, never goes.
SHARED_ANALYSES = {
    f"(evaluate|confusion|leakage)-{SPLIT}{OTHER_DATA}": TABLE_AND_PLOT,
    f"intervene-[a-z-]+-{SPLIT}(-.*)?": TABLE_AND_PLOT,
    f"probe{OTHER_DATA}": TABLE_AND_PLOT,
    f"audit-{SPLIT}{OTHER_DATA}": PLOT,  # its table names annotators or images
    f"summary-{SPLIT}{OTHER_DATA}": ("html",),  # the part of a report that has neither pictures nor names
    f"(comparison|trade-off)-{SPLIT}|learning-curves|heat-map-.+|summary": TABLE_AND_PLOT,
    "phrases": TABLE_AND_PLOT,
    "annotators": TABLE_AND_PLOT,  # of `cbm relabel`, where they are the models that the command names
}
# A failure's message can name an image or a person, so MLflow gets one of these texts in its place. The keys are words
# of the messages, because run.json stores only the message. Runs of earlier releases need these very words.
KINDS_OF_FAILURE = {
    "Training diverged": f"Training diverged. {LOWER_LR_HINT}",
    "predictions are not finite": f"Training diverged. {LOWER_LR_HINT}",
    "ran out of memory": "It ran out of memory.",
}
WHERE_THE_MESSAGE_IS = "The whole message is in run.json, in the run's folder."


def share_setting() -> str | None:
    """Return the value of CBM_MLFLOW_SHARE: "all", "nothing", or None if unset. Raise UserError for any other."""
    value = os.environ.get(SHARE_VARIABLE) or None
    if value not in (None, "all", "nothing"):
        raise UserError(
            f"{SHARE_VARIABLE} is {value!r}. Set it to all or to nothing, or unset it to give MLflow only aggregates."
        )
    return value


@dataclass(frozen=True)
class Sharing:
    """Decides what MLflow gets of one run."""

    everything: bool = False
    experiment: str | None = None  # the one that `cbm reproduce` ran. Its table of results has the same name

    @classmethod
    def for_run(cls, record: RunRecord) -> Self:
        """Return the rules for the run of this `record`, under the user's setting of CBM_MLFLOW_SHARE."""
        # An experiment that trains runs has its name in `job`, and a simulation has it in `experiment`.
        job = str(record.settings.get("job"))
        study = job.removeprefix("reproduce ") if job.startswith("reproduce ") else None
        return cls(share_setting() == "all", record.settings.get("experiment", study))

    def allows_file(self, name: str) -> bool:
        """Return whether the file called `name` in `analyses/` may be shared."""
        analysis, _, suffix = name.rpartition(".")
        return self.everything or suffix in self._suffixes(analysis)

    def allows_metric(self, key: str) -> bool:
        """Return whether an analysis's metric may be shared. Its `key` has the form `ANALYSIS/NAME`."""
        return self.everything or bool(self._suffixes(key.partition("/")[0]))

    def failure_text(self, message: str) -> str:
        """Return the text that MLflow gets for a failure with this `message`."""
        if self.everything:
            return message
        kind = next((text for mark, text in KINDS_OF_FAILURE.items() if mark in message), "It failed.")
        return f"{kind} {WHERE_THE_MESSAGE_IS}"

    def _suffixes(self, analysis: str) -> tuple[str, ...]:
        """Return the suffixes of those files of `analysis` that may be shared. A private analysis has none."""
        if analysis == self.experiment:
            return TABLE_AND_PLOT
        return next((suffixes for name, suffixes in SHARED_ANALYSES.items() if re.fullmatch(name, analysis)), ())
