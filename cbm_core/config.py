"""The typed config of a run. docs/config.md describes each key."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cbm_core.augmentations import step_names
from cbm_core.migrations import stage_key_settings
from cbm_core.plugins.registry import Registration, find, find_method
from cbm_core.schema import Record

SMALL_CNN = "small-cnn"
PLUGIN_PREFIX = "plugin."  # of the checksums among a run's settings
LUMA = (0.299, 0.587, 0.114)  # the grey that colour jitter moves towards
FEWEST_VAL_IMAGES = 50
DENSE_WIDTH_ON_FROZEN_FEATURES = 256
Antialias = bool | Literal["fast"]
Precision = Literal["fastest", "auto", "bf16", "fp16", "fp32"]
ImageSize = Annotated[int, Field(ge=8, le=4096)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

LABEL_METRICS = ("accuracy", "top5_accuracy", "nll", "calibration_error", "rmse", "mae")
BUILT_IN_METRICS = (*LABEL_METRICS, "concept_error", "concept_f1", "concept_macro_f1", "concept_auc", "concept_rmse")

# These change how a run is carried out and watched, not what it learns, so a resume may alter them.
OPERATIONAL_KEYS = frozenset({"checkpoint_seconds", "log_every", "compile"})


def centre_crop_fraction(augment: str) -> float:
    """The number that `crop_fraction=centre` stands for. Random crops enlarge objects, so it then enlarges them too."""
    return 0.875 if "crop" in step_names(augment) else 1.0


def _default_fewest_val_images(known: Mapping[str, Any]) -> int:
    """A small val split chooses nothing, unless the user has asked for a choice with `select` or `patience`."""
    is_asked_for = known["select"] not in ("auto", "last") or known["patience"] is not None
    return 0 if is_asked_for else FEWEST_VAL_IMAGES


ConfigT = TypeVar("ConfigT", bound="MethodConfig")


class MethodConfig(Record):
    """The `method.*` keys. A method with keys of its own declares them in a subclass."""

    reads_head_start: ClassVar[bool] = False
    name: str

    def as_config(self, kind: type[ConfigT], name: str) -> ConfigT:
        """The keys that another method shares with this one."""
        return kind.model_validate({**self.model_dump(include=set(kind.model_fields)), "name": name})


def _has_pretrained_weights(backbone: str) -> bool:
    plugin = find("backbone", backbone)
    return bool(plugin.options["is_pretrained"]) if plugin else backbone != SMALL_CNN


class BackboneConfig(Record):
    name: str = "resnet18.a1_in1k"
    pretrained: bool = Field(default_factory=lambda known: _has_pretrained_weights(known["name"]))
    frozen: bool = False
    train_from: str | None = None
    norm: Literal["batch", "sync", "group"] = "batch"
    dense: PositiveInt | None = None
    auxiliary_weight: float = Field(default=0, ge=0)
    pixel_statistics: Literal["weights", "data"] = "weights"

    @property
    def has_tower(self) -> bool:
        """Whether an auxiliary tower is trained, in a network that has one."""
        return self.auxiliary_weight > 0 and not self.frozen

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.pretrained and not _has_pretrained_weights(self.name):
            raise ValueError(f"{self.name} has no pretrained weights; set backbone.pretrained=false")
        if not self.pretrained and (plugin := find("backbone", self.name)) and plugin.options["is_built"]:
            raise ValueError(f"{self.name} always starts from the weights that it was registered with")
        if self.frozen and self.train_from:
            raise ValueError("frozen=true trains none of the backbone and train_from part of it; set only one")
        if self.frozen and self.pretrained and self.norm == "group":
            raise ValueError("norm=group changes what pretrained weights compute, so they cannot stay frozen")
        return self


class OptimizerConfig(Record):
    name: Literal["sgd", "adam", "adamw"] = "adamw"
    lr: PositiveFloat = 1e-3
    weight_decay: float = Field(ge=0, default_factory=lambda known: 0.01 if known["name"] == "adamw" else 0.0)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    nesterov: bool = False
    eps: PositiveFloat = 1e-8
    backbone_lr: PositiveFloat | None = None
    decay_norms_and_biases: bool = True
    clip_norm: PositiveFloat | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.nesterov and (self.name != "sgd" or self.momentum == 0):
            raise ValueError("nesterov needs optimizer.name=sgd and a momentum above 0")
        return self


class ScheduleConfig(Record):
    name: Literal["cosine", "constant", "step"] = "cosine"
    warmup_epochs: float = Field(default=0, ge=0)
    every: PositiveInt | None = None
    milestones: tuple[PositiveInt, ...] = ()
    factor: float = Field(default=0.1, gt=0, le=1)
    min_lr: float = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name == "step" and bool(self.every) == bool(self.milestones):
            raise ValueError("a step schedule needs either schedule.every or schedule.milestones")
        if self.name != "step" and (self.every or self.milestones):
            raise ValueError("every and milestones need schedule.name=step")
        return self


class SubsetConfig(Record):
    fraction: float = Field(default=1, gt=0, le=1)
    per_class: PositiveInt | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.fraction < 1 and self.per_class:
            raise ValueError("set only one of subset.fraction and subset.per_class")
        return self


class PrivilegedConfig(Record):
    columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    control: Literal["none", "shuffle", "zero"] = "none"

    @field_validator("columns", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class RunConfig(Record):
    method: SerializeAsAny[MethodConfig]
    # Not built on import: that would load the installed plug-ins, which import this module.
    backbone: BackboneConfig = Field(default_factory=BackboneConfig)
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    head_schedule: Literal["same", "cosine", "constant"] = "cosine"
    head_start: Literal["random", "fitted"] = "fitted"
    subset: SubsetConfig = SubsetConfig()
    privileged: PrivilegedConfig = PrivilegedConfig()
    init_from: str | None = Field(default=None, min_length=1)
    seed: Seed = 0
    epochs: PositiveInt = 30
    patience: PositiveInt | None = None
    select: str = "auto"
    fewest_val_images: NonNegativeInt = Field(default_factory=_default_fewest_val_images)
    metrics: tuple[str, ...] = Field(default=(), validate_default=True)  # those of plug-ins
    retrain: bool = False
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    label_smoothing: float = Field(default=0, ge=0, lt=1)
    class_weights: Literal["balanced"] | tuple[tuple[str, PositiveFloat], ...] | None = None
    batch_size: PositiveInt = 64
    micro_batch_size: PositiveInt | None = None
    drop_last: bool = False
    streams: PositiveInt = 64
    image_size: ImageSize = 224
    train_sizes: tuple[ImageSize, ...] = ()
    augment: str = "none"  # any flip, crop or change of colour can make some concept untrue
    crop_fraction: float | None = Field(default=None, gt=0, le=1)  # None for the whole image
    antialias: Antialias = "fast"
    loader: Literal["webdataset", "ffcv"] = "webdataset"
    precision: Precision = "fastest"
    deterministic: bool = False
    compile: bool = False
    checkpoint_seconds: float = Field(default=60, ge=0)
    log_every: PositiveInt = 50

    @field_validator("method", mode="before")
    @classmethod
    def _as_its_own_type(cls, value: Any) -> Any:
        if isinstance(value, Mapping) and isinstance(value.get("name"), str):
            return find_method(value["name"]).Config.model_validate(value)
        return value

    @field_validator("backbone")
    @classmethod
    def _with_a_layer_to_shape(cls, backbone: BackboneConfig, info: ValidationInfo) -> BackboneConfig:
        """Add a dense layer to a frozen backbone, if the method works only by changing the features, as TRAM does."""
        method = info.data.get("method")
        is_left_open = backbone.frozen and "dense" not in backbone.model_fields_set
        if method and is_left_open and find_method(method.name).acts_through_features:
            return backbone.model_copy(update={"dense": DENSE_WIDTH_ON_FROZEN_FEATURES})
        return backbone

    @field_validator("crop_fraction", mode="before")
    @classmethod
    def _centre_as_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        return centre_crop_fraction(info.data.get("augment", "none")) if value in ("centre", "center") else value

    @field_validator("metrics", mode="before")
    @classmethod
    def _with_the_selected(cls, value: Any, info: ValidationInfo) -> Any:
        names = [value] if isinstance(value, str) else value or []
        if not isinstance(names, list | tuple):
            return value
        names = [*names, info.data.get("select", "auto")]
        return list(dict.fromkeys(name for name in names if name not in (*BUILT_IN_METRICS, "auto", "last")))

    @field_validator("augment", mode="before")
    @classmethod
    def _steps_are_joined(cls, value: Any) -> Any:
        return "-".join(map(str, value)) or "none" if isinstance(value, list | tuple) else value

    @field_validator("class_weights", mode="wrap")
    @classmethod
    def _as_pairs(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        """A mapping would be flattened into keys, and a class's name may hold dots."""
        try:
            return check(sorted(value.items()) if isinstance(value, Mapping) else value)
        except ValidationError:
            raise ValueError("give balanced, or positive weights by class, such as '{cat: 2, dog: 0.5}'") from None

    @field_validator("antialias", mode="wrap")
    @classmethod
    def _with_one_message(cls, value: Any, check: Callable[[Any], Antialias]) -> Antialias:
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"choose fast, true or false, not {value}") from None

    @field_validator("train_sizes", mode="before")
    @classmethod
    def _one_size_is_a_list(cls, value: Any) -> Any:
        is_one = isinstance(value, int | str) and str(value).isdecimal()
        return () if value is None else [value] if is_one else value

    def identity(self) -> dict[str, Any]:
        """The keys that determine the result, flattened to dotted names."""
        return flatten(self.model_dump(mode="json", exclude=set(OPERATIONAL_KEYS)))

    def stage_inputs(self) -> dict[str, Any]:
        """The settings and the plug-ins' checksums that a stage's key is made from."""
        unused = {*OPERATIONAL_KEYS, "head_schedule"}  # a head stage has that as its `schedule`
        unused |= set() if self.method.reads_head_start else {"head_start"}
        settings = flatten(self.model_dump(mode="json", exclude=unused))
        not_default = flatten(self.model_dump(mode="json", exclude=unused, exclude_defaults=True))
        return {**stage_key_settings(settings, not_default), **self.plugin_checksums()}

    def plugins(self) -> list[Registration]:
        """Those of the loaded plug-ins that this run uses."""
        found = [find("method", self.method.name), find("backbone", self.backbone.name)]
        found += [find("augmentation", name) for name in step_names(self.augment)]
        return list(filter(None, [*found, *(find("metric", name) for name in self.metrics)]))

    def plugin_checksums(self) -> dict[str, str]:
        return {f"{PLUGIN_PREFIX}{each.kind}.{each.name}": each.checksum for each in self.plugins()}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value})
    return flat
