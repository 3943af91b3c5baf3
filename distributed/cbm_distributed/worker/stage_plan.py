"""The graph of a run's stages, worked out from its config alone. A run trains it, and a sweep shares parts of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from cbm_core.config import RunConfig, SubsetConfig
from cbm_core.methods import method_type
from cbm_core.storage.files import json_digest

FEATURES = "features"


@dataclass(frozen=True)
class PlannedFeatures:
    """A pass of the images through a backbone that is not being trained. Equal keys mean the same features."""

    key: str
    config: RunConfig = field(compare=False)
    trained_by: "PlannedTraining | None" = field(compare=False)  # None for `backbone.frozen`
    splits: frozenset[str] = field(compare=False)  # the splits whose features are read
    name = FEATURES

    @property
    def needs(self) -> list["PlannedStage"]:
        """The stages that must be built before this one."""
        return [self.trained_by] if self.trained_by else []


@dataclass(frozen=True)
class PlannedTraining:
    """A training that a run needs. On one data set, equal keys mean the same stage in the store."""

    key: str
    config: RunConfig = field(compare=False)  # what this stage trains with
    first_pass: "PlannedTraining | None" = field(compare=False)  # with `retrain`, the stage that chooses the epochs
    parents: Mapping[str, "PlannedTraining"] = field(compare=False)
    features: PlannedFeatures | None = field(compare=False)

    @property
    def name(self) -> str:
        """The name of the stage's method."""
        return self.config.method.name

    @property
    def needs(self) -> list["PlannedStage"]:
        """The stages that must be built before this one, in order."""
        trainings: list[PlannedStage] = [*filter(None, [self.first_pass]), *self.parents.values()]
        if self.features is None:
            return trainings
        return [*trainings, self.features] if self.features.trained_by else [self.features, *trainings]


PlannedStage = PlannedFeatures | PlannedTraining


def plan_stages(run: RunConfig, is_tested: bool = False) -> PlannedTraining:
    """Return the last stage of a run with the config `run`. Its `needs` lead to the other stages.

    With `is_tested`, its features also cover the test split.
    """
    method_class = method_type(run.method.name)
    config = method_class.stage_config(run)
    first_pass = plan_stages(run.model_copy(update={"retrain": False})) if run.retrain else None
    parents = {role: plan_stages(parent) for role, parent in method_class.parents(run).items()}
    key = json_digest([config.stage_inputs(), [stage.key for stage in (first_pass, *parents.values()) if stage]])

    reads_train = method_class.trains or config.backbone.frozen or is_tested  # a final model learns what is familiar
    reads = {"train": reads_train, "val": reads_train or not run.retrain, "test": is_tested}
    splits = frozenset(split for split, is_read in reads.items() if is_read)
    features = None
    if config.backbone.frozen:
        features = PlannedFeatures(_frozen_key(config), config, None, splits)
    elif method_class.freezes_parent:
        (parent,) = parents.values()
        features = PlannedFeatures(f"{FEATURES} of {parent.key}", parent.config, parent, splits)
    return PlannedTraining(key, config, first_pass, parents, features)


def in_build_order(stage: PlannedStage) -> Iterator[PlannedStage]:
    """Yield all stages that `stage` needs, each after its own needs, and then `stage`. Some may come twice."""
    for need in stage.needs:
        yield from in_build_order(need)
    yield stage


def _frozen_key(config: RunConfig) -> str:
    """Return a hash of all settings that determine a frozen backbone's features."""
    backbone = config.backbone
    is_fitted = config.backbone.pixel_statistics == "data"
    is_seeded = not backbone.pretrained or (is_fitted and config.subset != SubsetConfig())
    network = backbone.model_dump(
        include={"name", "pretrained", "norm", "pixel_statistics"} | ({"parts"} if backbone.parts else set())
    )
    fitted_on = [config.subset.model_dump(), config.retrain] if is_fitted else None
    view = [config.image_size, config.crop_fraction, config.precision, config.init_from]
    return json_digest([network, view, fitted_on, config.seed if is_seeded else None])
