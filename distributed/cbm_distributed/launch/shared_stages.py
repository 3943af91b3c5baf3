"""The stages that several of a sweep's runs need, as tasks that build each one once, before those runs."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial

from cbm_core.config import RunConfig
from cbm_core.events import Emit
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location
from cbm_distributed.launch.tasks import Launch, Task
from cbm_distributed.worker.judges import fold_config, folds_to_train
from cbm_distributed.worker.stage_plan import FEATURES, PlannedFeatures, PlannedStage, in_build_order, plan_stages
from cbm_distributed.worker.stage_runner import StageRunner
from cbm_distributed.worker.torch_settings import torch_settings
from cbm_shards.format.dataset import Dataset


class SharedStages:
    """Finds the stages that more than one of `runs` needs. `runs` holds each run's config by its name."""

    def __init__(self, runs: Mapping[str, RunConfig]) -> None:
        self.users: dict[PlannedStage, list[str]] = {}  # the runs that need each stage, in the order of building
        self._splits: dict[PlannedStage, set[str]] = {}
        self._stages_of = {name: list(in_build_order(plan_stages(run, is_tested=True))) for name, run in runs.items()}
        for name, stages in self._stages_of.items():
            for stage in dict.fromkeys(stages):
                self.users.setdefault(stage, []).append(name)
            for stage in stages:
                self._splits.setdefault(stage, set()).update(stage.splits if isinstance(stage, PlannedFeatures) else ())
        shared = [stage for stage, users in self.users.items() if len(users) > 1]
        totals = Counter(stage.name for stage in shared)
        seen = Counter[str]()
        self.shared: dict[PlannedStage, str] = {}  # the name of the task that builds each shared stage
        for stage in shared:
            seen[stage.name] += 1
            number = f" #{seen[stage.name]}" if totals[stage.name] > 1 else ""
            self.shared[stage] = f"stage {stage.name}{number}"

    def trainings(self) -> dict[str, int]:
        """Return how many stages of each method the runs train. The key "fold" counts out-of-fold networks."""
        stages = [stage for stage in self.users if stage.name != FEATURES]
        folds = {
            fold_config(stage.config).model_dump_json(): folds_to_train(stage.config)
            for stage in stages
            if folds_to_train(stage.config)
        }
        return dict(Counter(stage.name for stage in stages) + Counter(fold=sum(folds.values())))

    def needed_by(self, run: str) -> tuple[str, ...]:
        """Return the names of the tasks that must finish before the run named `run` starts."""
        return self._tasks_for(self._stages_of[run])

    def tasks(self, data_for: Callable[[RunConfig], Dataset], store: Location, parallel: int) -> list[Task]:
        """Return the tasks that build the shared stages.

        Args:
            data_for: Returns the data set that a config trains on.
            store: The folder of stages.
            parallel: How many tasks can run at a time. If that is more than the number of feature stages, several tasks
                divide each pass over the images.
        """
        shares = parallel // max(1, sum(stage.name == FEATURES for stage in self.shared))
        tasks = []
        for stage, name in self.shared.items():
            dataset = data_for(stage.config)
            needs = self._tasks_for(list(in_build_order(stage))[:-1])
            splits = [split for split in dataset.manifest.splits if split in self._splits[stage]]
            build = partial(_launch_build, stage, splits, dataset.folder, store)
            if stage.name == FEATURES and shares > 1:
                parts = [
                    Task(f"{name}, part {n + 1} of {shares}", partial(build, (n, shares)), needs) for n in range(shares)
                ]
                tasks += parts
                needs = tuple(part.name for part in parts)
            tasks.append(Task(name, partial(build, None), needs))
        return tasks

    def _tasks_for(self, stages: Collection[PlannedStage]) -> tuple[str, ...]:
        """Return the task names of those `stages` that are shared."""
        return tuple(self.shared[stage] for stage in dict.fromkeys(stages) if stage in self.shared)


def _launch_build(
    stage: PlannedStage,
    splits: list[str],
    data: Location,
    store: Location,
    share: tuple[int, int] | None,
    launch: Launch,
    emit: Emit,
) -> None:
    """Run `_build` on the task's workers."""
    launch(partial(_build, stage, splits, data, store, share), emit)


def _build(
    stage: PlannedStage,
    splits: list[str],
    data: Location,
    store: Location,
    share: tuple[int, int] | None,
    worker: Worker,
) -> None:
    """Train a stage, or store its features for `splits`. With `share`, store only the nth of m shares."""
    runner = StageRunner(Dataset(data), store, worker)
    with torch_settings(stage.config, worker):
        if isinstance(stage, PlannedFeatures):
            runner.store_features(stage, splits, share)
        else:
            runner.train(stage)
