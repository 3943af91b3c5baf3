"""The result of `sweep`, as typed dicts."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from cbm_core.errors import CbmError
from cbm_jobs.comparisons.results import Comparison, Difference

MAX_FAILURES_SHOWN = 20


class TrialSummary(TypedDict):
    """One trial, with its state and its scores."""

    name: str  # the name of its folder and of its MLflow run
    recipe: str  # the recipe's name
    point: dict[str, str]  # its value on each axis of the grid, as text
    seed: int  # the config's seed
    run: str  # its folder
    status: str  # "new", "running", "finished", "failed", "killed", or "stopped" by ASHA
    reason: str | None  # why it failed or was stopped
    val: NotRequired[dict[str, float]]  # its val metrics, once it has finished
    test: NotRequired[dict[str, float]]  # its test metrics, once it has finished


class StoredStages(TypedDict):
    """A folder of stages that is shared with other sweeps and runs."""

    folder: str  # as given by `stages`
    stages: int  # how many finished stages it holds


class TrialResources(TypedDict):
    """The hardware for the trials."""

    parallel: int | None  # how many trials run at a time. None if all are queued on a cluster
    workers: int  # for each trial
    cpus_per_worker: int  # cores
    gpus_per_worker: float  # a fraction if trials share a GPU


class TrainingPlan(TypedDict):
    """The work that a sweep or an experiment will do."""

    trials: list[TrialSummary]  # in the order in which they start
    shared_stages: dict[str, list[str]]  # for each stage that several trials need, the names of those trials
    trainings: dict[str, int]  # how many trainings of each method there are. A shared stage counts once
    stored: StoredStages | None  # None unless `stages` was given
    resources: TrialResources  # the hardware for the trials


class SweepPlan(TrainingPlan):
    """The work that a sweep will do, and how it will choose."""

    selection: dict[str, list[str]]  # for each recipe with several points, the val metrics that choose, in order
    retrains: list[str]  # the recipes whose best point is trained again, on train and val
    asha: dict[str, list[int]]  # for each recipe, the epochs after which ASHA may stop a trial


class BestPoint(TypedDict):
    """The point that a sweep chose for one recipe."""

    point: dict[str, str]  # its value on each axis of the grid, as text
    runs: list[str]  # the folder of each seed


class SweepVerdict(TypedDict):
    """Whether any method beat the baseline, and whether privileged information (PI) was the reason."""

    split: str  # "test", or "val" if the data has no test split
    metric: str  # the metric that was compared
    rows: dict[str, str]  # the names of the comparison's rows for "baseline", "without_pi", "with_pi" and "control"
    differences: dict[str, Difference | None]  # "without_pi" and "with_pi" from the baseline, and "pi" from the control
    sentence: str  # the answer, in words


class SweepResult(SweepPlan, total=False):
    """The plan of a sweep, and what it found. A dry run has only the keys of the plan."""

    best: dict[str, BestPoint]  # by recipe, for the recipes with several points
    winner: str | None  # the run that the sweep's folder stands for: the first seed of the best point of all recipes
    comparisons: dict[str, Comparison]  # the table of all finished points, for "val" and for "test"
    verdict: SweepVerdict  # only for a grid with `verdict: true`, such as did-it-help


class TrialsFailed(CbmError):
    """Some trials failed. It is raised after all other trials have ended, and `result` has what they found."""

    def __init__(self, failures: Mapping[str, str], result: Mapping[str, Any]) -> None:
        lines = [f"  {name}: {reason}" for name, reason in failures.items()]
        if len(lines) > MAX_FAILURES_SHOWN:
            lines[MAX_FAILURES_SHOWN:] = [f"  and {len(lines) - MAX_FAILURES_SHOWN:,} more"]
        heading = (
            f"{len(failures):,} failed, and the rest have ended. The same command retries any that did not diverge:"
        )
        super().__init__("\n".join([heading, *lines]))
        self.result = result
