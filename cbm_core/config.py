"""The typed config of a run. The manual's config reference is generated from the fields' descriptions."""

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
from cbm_core.default_rules import computed_defaults
from cbm_core.migrations import stage_key_settings
from cbm_core.plugins.registry import Registration, find_method, find_plugin
from cbm_core.schema import Record

SMALL_CNN = "small-cnn"
EMBEDDINGS = "embeddings"  # the backbone of data that has vectors in place of images
PLUGIN_PREFIX = "plugin."  # among a run's settings, the keys of the plug-ins' checksums start with this
LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in the grey that colour jitter moves towards
FEWEST_VAL_IMAGES = 50
DENSE_WIDTH_ON_FROZEN_FEATURES = 256
COMPUTED: dict[str, Any] = {"computed": True}  # marks a field whose default `computed_defaults` may replace
Antialias = bool | Literal["fast"]
Precision = Literal["fastest", "auto", "bf16", "fp16", "fp32"]
ImageSize = Annotated[int, Field(ge=8, le=4096)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

# These are measured only for some kinds of label. A plug-in may take one of these names, and then replaces the metric.
REPLACEABLE_METRICS = ("auc", "balanced_accuracy", "average_precision", "f1", "quadratic_kappa")
LABEL_METRICS = ("accuracy", "top5_accuracy", "nll", "calibration_error", "rmse", "mae", *REPLACEABLE_METRICS)
BUILT_IN_METRICS = (*LABEL_METRICS, "concept_error", "concept_f1", "concept_macro_f1", "concept_auc", "concept_rmse")

# These keys do not change what a run learns, so a run may be resumed with other values for them.
OPERATIONAL_KEYS = frozenset({"checkpoint_seconds", "log_every", "compile"})


def centre_crop_fraction(augment: str) -> float:
    """Return the number that `crop_fraction=centre` stands for, given the config key `augment`.

    Random crops enlarge objects in training, so the central crop then enlarges them too.
    """
    return 0.875 if "crop" in step_names(augment) else 1.0


def _default_fewest_val_images(fields: Mapping[str, Any]) -> int:
    """Return the default of `fewest_val_images`: 0 if the user has set `select` or `patience`, and otherwise 50."""
    wants_best_epoch = fields["select"] not in ("auto", "last") or fields["patience"] is not None
    return 0 if wants_best_epoch else FEWEST_VAL_IMAGES


ConfigT = TypeVar("ConfigT", bound="MethodConfig")


class MethodConfig(Record):
    """The config keys `method.*`, as a pydantic model.

    To give a method its own keys, declare them as fields of a subclass, and set the method's `Config` to that subclass.
    A config is immutable, and refuses unknown keys.

    Attributes:
        name: The name that the method is registered under.
        reads_head_start: Whether the method uses the config key `head_start`. Only then is that key part of its stage's
            key.
    """

    reads_head_start: ClassVar[bool] = False
    name: str = Field(description="The method to train: a built-in method, or one that a plug-in has registered.")

    def as_config(self, kind: type[ConfigT], name: str) -> ConfigT:
        """Convert this config to that of another method, keeping the keys that both methods have.

        Args:
            kind: The other method's config class.
            name: The other method's name.

        Returns:
            An instance of `kind`. Keys that this config lacks have their defaults.
        """
        return kind.model_validate({**self.model_dump(include=set(kind.model_fields)), "name": name})


def _has_pretrained_weights(backbone: str) -> bool:
    plugin = find_plugin("backbone", backbone)
    return bool(plugin.options["is_pretrained"]) if plugin else backbone not in (SMALL_CNN, EMBEDDINGS)


class BackboneConfig(Record):
    """The config keys `backbone.*`: the network that turns an image into a vector of features."""

    name: str = Field(
        default="resnet18.a1_in1k",
        json_schema_extra=COMPUTED,
        description="The network: a timm model's name, `torchvision/NAME`, `hf-hub:REPOSITORY` (a timm model on the "
        "Hugging Face hub), `transformers:REPOSITORY_OR_FOLDER`, `small-cnn`, or a plug-in's name. By default it is "
        "DINOv2-small, `vit_small_patch14_dinov2.lvd142m`. The default is `resnet18.a1_in1k` if you set "
        "`backbone.train_from`, `backbone.norm`, `backbone.pretrained=false`, `train_sizes`, a weights file, or an "
        "`image_size` that is no multiple of 14. Data that is packed with `--features` has the backbone `embeddings`.",
    )
    pretrained: bool = Field(
        default_factory=lambda fields: _has_pretrained_weights(fields["name"]),
        description="Start from pretrained weights. By default this is true if the backbone has any.",
    )
    frozen: bool = Field(
        default=False,
        json_schema_extra=COMPUTED,
        description="Keep the backbone fixed, and train only the heads. Its features are standardised over the train "
        "split. By default this is true for the default backbone, DINOv2-small, and false for one that you name.",
    )
    train_from: str | None = Field(
        default=None,
        description="The first module to train, such as `layer3`. The modules before it stay fixed, and so do their "
        "batch-norm statistics. By default the whole backbone is trained.",
    )
    norm: Literal["batch", "sync", "group"] = Field(
        default="batch",
        description="What the batch-norm layers do. `batch` uses the statistics of one worker's images, and `sync` "
        "those of all workers' images. `group` replaces the layers with group norm.",
    )
    dense: PositiveInt | None = Field(
        default=None,
        description="The width of a trained ReLU layer between the backbone and the heads. By default there is none, "
        "except that the TRAM methods get one of width 256 on a frozen backbone.",
    )
    auxiliary_weight: float = Field(
        default=0,
        ge=0,
        description="The weight of the loss of Inception v3's auxiliary tower. Other networks have no such tower.",
    )
    pixel_statistics: Literal["weights", "data"] = Field(
        default="weights",
        description="The mean and standard deviation that normalise the pixels. `weights` takes those that the "
        "pretrained weights expect. `data` measures them on the first 1,024 training images.",
    )
    parts: bool = Field(
        default=False,
        description="Find the object and the parts that were clicked for `cbm pack --parts`. The model then sees only "
        "the object, and reads each concept at its part. It needs a frozen vision transformer of timm. `cbm train` "
        "without a recipe sets it if the data has parts.",
    )

    @property
    def has_auxiliary_head(self) -> bool:
        """Whether an auxiliary tower is trained, in a network that has one."""
        return self.auxiliary_weight > 0 and not self.frozen

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.pretrained and not _has_pretrained_weights(self.name):
            raise ValueError(f"{self.name} has no pretrained weights; set backbone.pretrained=false")
        if not self.pretrained and (plugin := find_plugin("backbone", self.name)) and plugin.options["is_built"]:
            raise ValueError(f"{self.name} always starts from the weights that it was registered with")
        if self.frozen and self.train_from:
            raise ValueError("frozen=true trains none of the backbone, and train_from trains part of it; set only one")
        if self.parts and not self.frozen:
            raise ValueError("parts=true needs backbone.frozen=true, since training would move what the finder reads")
        if self.frozen and self.pretrained and self.norm == "group":
            raise ValueError("norm=group changes what pretrained weights compute, so they cannot stay frozen")
        return self


class OptimizerConfig(Record):
    """The config keys `optimizer.*`."""

    name: Literal["sgd", "adam", "adamw"] = Field(default="adamw", description="The optimizer.")
    lr: PositiveFloat = Field(default=1e-3, description="The learning rate, at the peak of the schedule.")
    weight_decay: float = Field(
        ge=0,
        default_factory=lambda fields: 0.01 if fields["name"] == "adamw" else 0.0,
        description="Weight decay, as PyTorch defines it. By default it is 0.01 for `adamw`, and otherwise 0.",
    )
    momentum: float = Field(default=0.9, ge=0, lt=1, description="SGD's momentum, or Adam's β₁.")
    nesterov: bool = Field(default=False, description="Use Nesterov momentum. This needs `optimizer.name=sgd`.")
    eps: PositiveFloat = Field(default=1e-8, description="Adam's ε.")
    backbone_lr: PositiveFloat | None = Field(
        default=None,
        description="A separate learning rate for the backbone, which follows the same schedule. By default it is "
        "`optimizer.lr`. A pretrained transformer or ConvNeXt gets 0.00001, with `optimizer.clip_norm=1` and "
        "`schedule.warmup_epochs=0.5`, unless you set `optimizer.lr` or `optimizer.name`.",
    )
    decay_norms_and_biases: bool = Field(
        default=True,
        description="Apply weight decay to norm layers and biases too. If false, they have no weight decay, and "
        "neither have timm's position embeddings and class tokens.",
    )
    clip_norm: PositiveFloat | None = Field(
        default=None,
        description="If the norm of the whole gradient is larger than this, scale the gradient down to it.",
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.nesterov and (self.name != "sgd" or self.momentum == 0):
            raise ValueError("nesterov needs optimizer.name=sgd and a momentum above 0")
        return self


class ScheduleConfig(Record):
    """The config keys `schedule.*`: how the learning rate changes during training."""

    name: Literal["cosine", "constant", "step"] = Field(
        default="cosine",
        description="The shape of the schedule. `step` also needs `schedule.every` or `schedule.milestones`.",
    )
    warmup_epochs: float = Field(
        default=0, ge=0, description="The learning rate first rises linearly for this many epochs."
    )
    every: PositiveInt | None = Field(
        default=None, description="For `step`: lower the learning rate each time that this many epochs have passed."
    )
    milestones: tuple[PositiveInt, ...] = Field(
        default=(), description="For `step`: lower the learning rate after each of these epochs, such as `[30,60]`."
    )
    factor: float = Field(
        default=0.1, gt=0, le=1, description="For `step`: the factor that multiplies the learning rate each time."
    )
    min_lr: float = Field(default=0, ge=0, description="The schedule does not lower the learning rate below this.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.name == "step" and bool(self.every) == bool(self.milestones):
            raise ValueError("a step schedule needs either schedule.every or schedule.milestones")
        if self.name != "step" and (self.every or self.milestones):
            raise ValueError("every and milestones need schedule.name=step")
        return self


class SubsetConfig(Record):
    """The config keys `subset.*`, which select part of the train split and of the val split.

    The test split stays whole. With the same seed, a smaller subset is contained in a larger one.
    """

    fraction: float = Field(
        default=1,
        gt=0,
        le=1,
        description="Use only this share of the train and val images. The test split stays whole.",
    )
    per_class: PositiveInt | None = Field(
        default=None,
        description="Use only this many images of each class, in train and in val. The test split stays whole.",
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.fraction < 1 and self.per_class:
            raise ValueError("set only one of subset.fraction and subset.per_class")
        return self


class PrivilegedConfig(Record):
    """The config keys `privileged.*`: which privileged information a method sees."""

    columns: tuple[str, ...] | None = Field(
        default=None,
        min_length=1,
        description="The columns of privileged information to use. The other columns are treated as missing. By "
        "default all are used.",
    )
    control: Literal["none", "shuffle", "zero"] = Field(
        default="none",
        description="For control runs. `shuffle` permutes the privileged information among the rows once, and `zero` "
        "hides it.",
    )

    @field_validator("columns", mode="before")
    @classmethod
    def _accept_single_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class RunConfig(Record):
    """All the settings of one training run. Build one from a user's settings with `config_parsing.build_config`."""

    method: SerializeAsAny[MethodConfig] = Field(description="The method and its own keys.")
    # A factory, because building the default would load the installed plug-ins, which import this module.
    backbone: BackboneConfig = Field(
        default_factory=BackboneConfig, description="The network that turns an image into features."
    )
    optimizer: OptimizerConfig = Field(default=OptimizerConfig(), description="The optimizer and its learning rate.")
    schedule: ScheduleConfig = Field(
        default=ScheduleConfig(), description="How the learning rate changes during training."
    )
    head_schedule: Literal["same", "cosine", "constant"] = Field(
        default="cosine",
        description="The learning-rate schedule of a second stage that trains only a head, as in `sequential` and the "
        "two-step methods. `cosine` and `constant` span the head's own epochs, with no warm-up. `same` uses the keys "
        "`schedule.*`, as the papers' recipes do.",
    )
    head_start: Literal["random", "fitted"] = Field(
        default="fitted",
        description="How the label head of `sequential` and `independent` starts. `fitted` starts it from a converged "
        "fit, so that it needs no tuning for the amount of data. `random` starts it from random weights, as the "
        "papers' recipes do.",
    )
    head_fit: Literal["solved", "steps"] = Field(
        default="solved",
        json_schema_extra=COMPUTED,
        description="How linear heads on a fixed backbone are fitted. `solved` fits them to convergence, with a "
        "penalty that is chosen by cross-validation. `steps` trains them with the optimizer. By default it is `steps` "
        "if you set a key that only the optimizer uses, such as `epochs` or `optimizer.lr`, and otherwise `solved`.",
    )
    wrong_labels: Literal["trust", "audit"] = Field(
        default="trust",
        description="With `audit`, the training labels are audited before a head is solved. If many seem wrong, the "
        "head is fitted with a loss that resists them. `cbm train` without a recipe sets it.",
    )
    fine_tune_epochs: NonNegativeInt = Field(
        default=0,
        description="After the heads are fitted on a frozen backbone, train the whole network for this many epochs, "
        "and keep whichever model is better on val.",
    )
    calibrate: bool = Field(
        default=True,
        description="Scale the final model's logits so that its probabilities are calibrated on val, if val has at "
        "least 50 images.",
    )
    subset: SubsetConfig = Field(default=SubsetConfig(), description="Which part of the train and val splits to use.")
    privileged: PrivilegedConfig = Field(
        default=PrivilegedConfig(), description="Which privileged information the method sees."
    )
    init_from: str | None = Field(
        default=None,
        min_length=1,
        description="A finished run whose weights to start from, or a `.safetensors`, `.pt` or `.pth` file with the "
        "backbone's weights.",
    )
    revisions: tuple[str, ...] = Field(
        default=(), description="What `cbm revise` has changed since the model was trained. You cannot set it."
    )
    seed: Seed = Field(
        default=0, description="The seed of the initial weights, the order of images, augmentation and dropout."
    )
    epochs: PositiveInt = Field(default=30, description="The number of passes over the train split.")
    patience: PositiveInt | None = Field(
        default=None, description="Stop after this many epochs with no gain in the `select` metric."
    )
    select: str = Field(
        default="auto",
        description="The val metric that chooses the epoch to keep: any built-in metric except `count`, or a "
        "plug-in's. In a tie the later epoch is kept. `auto` is `accuracy` for classes, `quadratic_kappa` for grades, "
        "`auc` for findings and `rmse` for a real label. `last` keeps the last epoch.",
    )
    fewest_val_images: NonNegativeInt = Field(
        default_factory=_default_fewest_val_images,
        description="If val has fewer images than this, the last epoch is kept, because the best score on a few "
        "images is mostly luck. For a concept metric, only images with concepts count. By default it is 50, or 0 if "
        "you set `select` or `patience`.",
    )
    metrics: tuple[str, ...] = Field(
        default=(), validate_default=True, description="Plug-ins' metrics to measure, in addition to the built-in ones."
    )
    retrain: bool = Field(
        default=False,
        description="Afterwards train a second model on train and val together, for the number of epochs that val "
        "chose.",
    )
    ema_decay: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="Validate and save an exponential moving average of the weights, with this decay, such as 0.999. "
        "Step t uses a decay of at most (1 + t) / (10 + t).",
    )
    label_smoothing: float = Field(
        default=0,
        ge=0,
        lt=1,
        description="Label smoothing, as PyTorch defines it. It applies to the training loss, and not to the metrics.",
    )
    class_weights: Literal["balanced"] | tuple[tuple[str, PositiveFloat], ...] | None = Field(
        default=None,
        description="Weights of the classes in the label's loss: `balanced`, or weights by class such as `{cat: 2, "
        "dog: 0.5}`, with 1 for the other classes. They are scaled to a mean of 1 over the training rows.",
    )
    batch_size: PositiveInt = Field(
        default=64, description="The number of images in a step, over all workers together."
    )
    micro_batch_size: PositiveInt | None = Field(
        default=None,
        description="The most images that a worker passes through the network at once. The gradients of a step's "
        "micro-batches are added up. Set it if memory runs out.",
    )
    drop_last: bool = Field(default=False, description="Leave out an epoch's last batch if it is short.")
    streams: PositiveInt = Field(
        default=64,
        description="Up to this many nodes read separate parts of the data. The number of shards and the batch size "
        "limit it.",
    )
    image_size: ImageSize = Field(
        default=224, description="The side, in pixels, of the square image that the model sees."
    )
    train_sizes: tuple[ImageSize, ...] = Field(
        default=(),
        description="Progressive resizing: training uses these image sizes in turn, each for an equal share of the "
        "steps. Evaluation and the saved model use `image_size`.",
    )
    augment: str = Field(
        default="none",
        description="Augmentation steps joined by hyphens, such as `crop-flip`. The built-in steps are `crop`, "
        "`flip`, `vflip`, `rot90`, `rotate`, `shift`, `jitter` and `randaugment`. Numbers follow colons, as in "
        "`rotate:30`. By default there are none, because each step can make some concept untrue.",
    )
    crop_fraction: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="Show the model only a central square, whose side is this share of the image's shorter side. "
        "`centre` means 0.875 if `augment` has `crop`, and otherwise 1. By default the model sees the whole image.",
    )
    antialias: Antialias = Field(
        default="fast",
        description="How a random crop is shrunk. `fast` halves it by averaging until it is less than twice the "
        "target size, and then resizes it bilinearly. `true` resizes it by area averaging, which is slower. `false` "
        "only resizes it bilinearly, which skips pixels when it shrinks by more than half.",
    )
    loader: Literal["webdataset", "ffcv"] = Field(
        default="webdataset",
        description="The library that reads the training images. `ffcv` must be installed separately.",
    )
    precision: Precision = Field(
        default="fastest",
        description="The number format of the backbone. Heads and losses always use fp32. `fastest` is bf16 on a GPU "
        "or CPU that has instructions for it, or else fp16 on a GPU, or else fp32. `auto` is bf16 on a GPU that has "
        "instructions for it, and otherwise fp32.",
    )
    deterministic: bool = Field(default=False, description="Use deterministic GPU kernels.")
    compile: bool = Field(
        default=False,
        description="Compile the training step with `torch.compile`. On a GPU it then runs as CUDA graphs.",
    )
    checkpoint_seconds: float = Field(
        default=60,
        ge=0,
        description="The time between checkpoints, in seconds. With 0, a checkpoint is saved after every step, and "
        "training waits for the write.",
    )
    log_every: PositiveInt = Field(
        default=50, description="The number of steps between two points of the training curves."
    )

    @model_validator(mode="before")
    @classmethod
    def _add_computed_defaults(cls, given: Any) -> Any:
        """Add the defaults that depend on which other keys are set."""
        if not isinstance(given, Mapping):
            return given
        tree = {key: value.model_dump() if isinstance(value, BackboneConfig) else value for key, value in given.items()}
        for key, value in computed_defaults(flatten(tree)).items():
            section, _, name = key.rpartition(".")
            if not section:
                tree[name] = value
            elif isinstance(keys := tree.get(section, {}), Mapping):
                tree[section] = {**keys, name: value}
        return tree

    @field_validator("method", mode="before")
    @classmethod
    def _parse_method_config(cls, value: Any) -> Any:
        """Validate the keys `method.*` with the config class of the method that they name."""
        if isinstance(value, Mapping) and isinstance(value.get("name"), str):
            return find_method(value["name"]).Config.model_validate(value)
        return value

    @field_validator("backbone")
    @classmethod
    def _add_default_dense_layer(cls, backbone: BackboneConfig, info: ValidationInfo) -> BackboneConfig:
        """Add a dense layer to a frozen backbone, if the method works only by changing the features, as TRAM does."""
        method = info.data.get("method")
        may_add_layer = backbone.frozen and "dense" not in backbone.model_fields_set
        if method and may_add_layer and find_method(method.name).acts_through_features:
            return backbone.model_copy(update={"dense": DENSE_WIDTH_ON_FROZEN_FEATURES})
        return backbone

    @field_validator("crop_fraction", mode="before")
    @classmethod
    def _resolve_centre_crop(cls, value: Any, info: ValidationInfo) -> Any:
        return centre_crop_fraction(info.data.get("augment", "none")) if value in ("centre", "center") else value

    @field_validator("metrics", mode="before")
    @classmethod
    def _list_plugin_metrics(cls, value: Any, info: ValidationInfo) -> Any:
        """Keep only the names of plug-ins' metrics, and add the `select` metric if it is one of them."""
        names = [value] if isinstance(value, str) else (value or [])
        if not isinstance(names, list | tuple):
            return value
        built_in = [name for name in BUILT_IN_METRICS if not find_plugin("metric", name)]
        names = [*names, info.data.get("select", "auto")]
        return list(dict.fromkeys(name for name in names if name not in (*built_in, "auto", "last")))

    @field_validator("augment", mode="before")
    @classmethod
    def _join_augment_steps(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return "-".join(map(str, value)) or "none"
        return value

    @field_validator("class_weights", mode="wrap")
    @classmethod
    def _store_weights_as_pairs(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        """Turn a mapping into (class, weight) pairs. `flatten` would turn it into config keys, one for each class."""
        try:
            return check(sorted(value.items()) if isinstance(value, Mapping) else value)
        except ValidationError:
            raise ValueError("give balanced, or positive weights by class, such as '{cat: 2, dog: 0.5}'") from None

    @field_validator("antialias", mode="wrap")
    @classmethod
    def _check_antialias(cls, value: Any, check: Callable[[Any], Antialias]) -> Antialias:
        """Give one error message, where pydantic would give one for each type of the union."""
        try:
            return check(value)
        except ValidationError:
            raise ValueError(f"choose fast, true or false, not {value}") from None

    @field_validator("train_sizes", mode="before")
    @classmethod
    def _accept_single_size(cls, value: Any) -> Any:
        if value is None:
            return ()
        is_single_size = isinstance(value, int | str) and str(value).isdecimal()
        return [value] if is_single_size else value

    def identity(self) -> dict[str, Any]:
        """Return the settings that determine the run's result, by dotted key. A resumed run must have the same."""
        return flatten(self.model_dump(mode="json", exclude=set(OPERATIONAL_KEYS)))

    def stage_inputs(self) -> dict[str, Any]:
        """Return the settings and the plug-ins' checksums that a stage's key is made from, by dotted key."""
        # `head_stage` copies `head_schedule` into `schedule`. The last three take effect after the last stage.
        unused = {*OPERATIONAL_KEYS, "head_schedule", "calibrate", "fine_tune_epochs", "revisions"}
        if not self.method.reads_head_start:
            unused.add("head_start")
        settings = flatten(self.model_dump(mode="json", exclude=unused))
        not_default = flatten(self.model_dump(mode="json", exclude=unused, exclude_defaults=True))
        return {**stage_key_settings(settings, not_default), **self.plugin_checksums()}

    def plugins(self) -> list[Registration]:
        """Return the loaded plug-ins that this run uses: its method, backbone, augmentations and metrics."""
        found = [find_plugin("method", self.method.name), find_plugin("backbone", self.backbone.name)]
        found += [find_plugin("augmentation", name) for name in step_names(self.augment)]
        found += [find_plugin("metric", name) for name in self.metrics]
        return [plugin for plugin in found if plugin]

    def plugin_checksums(self) -> dict[str, str]:
        """Return the checksum of each plug-in that this run uses, under the key `plugin.KIND.NAME`."""
        return {f"{PLUGIN_PREFIX}{plugin.kind}.{plugin.name}": plugin.checksum for plugin in self.plugins()}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn the nested mappings of `tree` into one dict with dotted keys, each of which starts with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
