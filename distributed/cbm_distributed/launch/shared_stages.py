"""Works out from their configs which stages runs share, so that each is built once, before the runs that need it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from cbm_core.config import RunConfig
from cbm_core.events import Emit
from cbm_core.methods import method_type
from cbm_core.ranks import Worker
from cbm_core.storage.files import Location, digest
from cbm_distributed.launch.tasks import Launch, Task
from cbm_distributed.worker.stage_runner import StageRunner
from cbm_distributed.worker.training import torch_settings
from cbm_shards.format.dataset import Dataset

FEATURES = "features"


@dataclass(frozen=True)
class PlannedStage:
    """On one data set, those with equal keys are the same stage in the store."""

    key: str
    name: str = field(compare=False)  # of its method, or FEATURES
    run: RunConfig = field(compare=False)  # one that builds it
    needs: tuple["PlannedStage", ...] = field(compare=False)
    splits: frozenset[str] = field(default=frozenset(), compare=False)  # of features, those that are read

    def with_earlier(self) -> Iterator["PlannedStage"]:
        """Each comes after those that it needs, and some come twice."""
        for stage in self.needs:
            yield from stage.with_earlier()
        yield self


def last_stage(run: RunConfig, is_tested: bool = False) -> PlannedStage:
    """This follows `StageRunner.train`, without loading anything."""
    kind = method_type(run.method.name)
    config, parents = kind.own_stage(run), [last_stage(parent) for parent in kind.parents(run).values()]
    needs = [*([last_stage(run.model_copy(update={"retrain": False}))] if run.retrain else []), *parents]
    key = digest([config.stage_inputs(), [stage.key for stage in needs]])
    fits = kind.trains or config.backbone.frozen
    reads = {"train": fits, "val": fits or not run.retrain, "test": is_tested}
    splits = frozenset(split for split, is_read in reads.items() if is_read)
    if config.backbone.frozen:
        needs.insert(0, PlannedStage(_frozen_key(config), FEATURES, config, (), splits))
    elif kind.freezes_parent:
        needs.append(PlannedStage(f"{FEATURES} of {parents[0].key}", FEATURES, parents[0].run, (parents[0],), splits))
    return PlannedStage(key, config.method.name, run, tuple(needs))


def _frozen_key(config: RunConfig) -> str:
    backbone, is_fitted = config.backbone, config.backbone.pixel_statistics == "data"
    is_seeded = not backbone.pretrained or (is_fitted and config.subset != type(config.subset)())
    network = backbone.model_dump(include={"name", "pretrained", "norm", "pixel_statistics"})
    fitted_on = [config.subset.model_dump(), config.retrain] if is_fitted else None
    view = [config.image_size, config.crop_fraction, config.precision]
    return digest([network, view, fitted_on, config.seed if is_seeded else None])


class StagePlan:
    def __init__(self, runs: Mapping[str, RunConfig]) -> None:
        self.users: dict[PlannedStage, list[str]] = {}  # each stage after those that it needs
        self._splits: dict[PlannedStage, set[str]] = {}
        self._stages_of = {name: list(last_stage(run, is_tested=True).with_earlier()) for name, run in runs.items()}
        for name, stages in self._stages_of.items():
            for stage in dict.fromkeys(stages):
                self.users.setdefault(stage, []).append(name)
            for stage in stages:
                self._splits.setdefault(stage, set()).update(stage.splits)
        shared = [stage for stage, users in self.users.items() if len(users) > 1]
        totals, seen = Counter(stage.name for stage in shared), Counter[str]()
        self.shared: dict[PlannedStage, str] = {}
        for stage in shared:
            seen[stage.name] += 1
            self.shared[stage] = f"stage {stage.name}" + f" #{seen[stage.name]}" * (totals[stage.name] > 1)

    def trainings(self) -> dict[str, int]:
        """How many stages of each method there are."""
        return dict(Counter(stage.name for stage in self.users if stage.name != FEATURES))

    def needed_by(self, run: str) -> tuple[str, ...]:
        return self._tasks_for(self._stages_of[run])

    def tasks(self, dataset: Dataset, store: Location, parallel: int) -> list[Task]:
        """Where there are more places than sets of features, several tasks share the pass over the images."""
        shares = parallel // max(1, sum(stage.name == FEATURES for stage in self.shared))
        tasks = []
        for stage, name in self.shared.items():
            needs = self._tasks_for(list(stage.with_earlier())[:-1])
            splits = [split for split in dataset.manifest.splits if split in self._splits[stage]]
            build = partial(_launch_build, replace(stage, needs=()), splits, dataset.folder, store)
            if stage.name == FEATURES and shares > 1:
                parts = [
                    Task(f"{name}, part {n + 1} of {shares}", partial(build, slice(n, None, shares)), needs)
                    for n in range(shares)
                ]
                tasks += parts
                needs = tuple(part.name for part in parts)
            tasks.append(Task(name, partial(build, None), needs))
        return tasks

    def _tasks_for(self, stages: Collection[PlannedStage]) -> tuple[str, ...]:
        return tuple(self.shared[stage] for stage in dict.fromkeys(stages) if stage in self.shared)


def _launch_build(
    stage: PlannedStage,
    splits: list[str],
    data: Location,
    store: Location,
    share: slice | None,
    launch: Launch,
    emit: Emit,
) -> None:
    launch(partial(_build, stage, splits, data, store, share), emit)


def _build(
    stage: PlannedStage, splits: list[str], data: Location, store: Location, share: slice | None, worker: Worker
) -> None:
    runner = StageRunner(Dataset(data), store, worker)
    with torch_settings(stage.run, worker):
        if stage.name == FEATURES:
            runner.store_features(stage.run, splits, share)
        else:
            runner.train(stage.run)
