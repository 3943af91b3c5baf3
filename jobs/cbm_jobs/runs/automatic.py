"""Chooses the settings of a run that names no recipe, and says why."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from cbm_core.config import EMBEDDINGS, RunConfig, flatten
from cbm_core.default_rules import DINOV2_SMALL, PATCH_SIDE
from cbm_core.errors import UserError
from cbm_core.events import ignore_event
from cbm_core.methods import method_type
from cbm_core.parts.fitting import FEWEST_PARTS_TO_OUTLINE
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import Resources
from cbm_distributed.run_folder import RunRecord
from cbm_distributed.worker.solved_heads import FEWEST_IMAGES_TO_AUDIT
from cbm_distributed.worker.stage_data import apply_subset
from cbm_distributed.worker.timing import describe_duration, measure_speed
from cbm_distributed.worker.training import why_fine_tuning_is_impossible
from cbm_jobs.runs.recipe_files import defaults_for, load_config
from cbm_shards.format.concept_coverage import has_concepts
from cbm_shards.format.dataset import Dataset

HEADING = "No recipe is named, so these settings are chosen:"
FEWEST_IMAGES_WITH_CONCEPTS = 20
IMAGES_TO_FINE_TUNE = 2000  # on a GPU, without a time budget
EPOCHS_ON_A_GPU = 10
MOST_EPOCHS = 30
PLAIN_TRANSFORMER = re.compile(r"(vit|deit3?)_(?!relpos|srelpos|.*(distilled|_r\d|resnet))|test_vit")  # timm's names
SHARE_OF_BUDGET = 0.8  # the rest is left for reading images, fitting heads and saving


class Choice(NamedTuple):
    """The config that was chosen, and the sentences that explain it."""

    config: RunConfig
    reasons: list[str]


def choose_config(
    dataset: Dataset,
    overrides: Mapping[str, Any],
    resources: Resources,
    minutes: float | None,
    earlier: RunRecord | None,
) -> Choice:
    """Return the config of the best model that the data allows.

    Args:
        dataset: The data.
        overrides: The user's config keys, which win over every choice.
        resources: The workers.
        minutes: The time that the user allows, if they have said.
        earlier: The record of the run that is being resumed. It keeps its number of epochs, whatever the hardware.
    """
    given = defaults_for(dataset.schema) | flatten(overrides)
    recipe, purpose = (given["method.name"], "as you have set") if "method.name" in given else _choose_method(dataset)
    config = load_config(recipe, given)
    chosen: dict[str, Any] = {}
    is_partly_trained = config.backbone.train_from or config.backbone.norm != "batch" or config.train_sizes
    if config.backbone.pretrained and not (is_partly_trained or config.init_from):
        chosen["backbone.frozen"] = True
    if dataset.schema.label.classes and config.head_fit == "solved":
        chosen["wrong_labels"] = "audit"
    config = load_config(recipe, chosen | given)
    obstacle_to_parts = _why_parts_are_not_used(config, given) if dataset.schema.parts else None
    if dataset.schema.parts and not obstacle_to_parts:
        config = load_config(recipe, chosen | {"backbone.parts": True} | given)

    if "fine_tune_epochs" in given:
        epochs, reason = config.fine_tune_epochs, "as you have set"
    elif earlier and earlier.status != "FAILED":
        epochs, reason = earlier.settings.get("fine_tune_epochs", 0), "as when the run began"
    else:
        epochs, reason = _choose_fine_tuning(config, dataset, resources, minutes)
    config = config.model_copy(update={"fine_tune_epochs": epochs})
    lines = {"Method": f"{recipe}, {purpose}", "Backbone": _describe_backbone(config, given)}
    if dataset.schema.parts:
        lines["Parts"] = f"not used, {obstacle_to_parts}" if obstacle_to_parts else _describe_parts(config, dataset)
    if config.backbone.frozen and dataset.schema.label.classes:
        lines["Labels"] = _describe_labels(config, dataset)
    if config.backbone.frozen and not dataset.schema.embedding:
        lines["Fine-tuning"] = f"{ {0: 'none', 1: '1 epoch'}.get(epochs, f'{epochs} epochs') }, {reason}"
    return Choice(config, [HEADING, *(f"  {part}: {text}." for part, text in lines.items())])


def _choose_fine_tuning(
    config: RunConfig, dataset: Dataset, resources: Resources, minutes: float | None
) -> tuple[int, str]:
    """Return the number of epochs for which to fine-tune, which may be 0, and the reason."""
    if obstacle := why_fine_tuning_is_impossible(config, dataset):
        return 0, f"since {obstacle}"
    train = len(apply_subset(dataset.samples("train"), "train", config))
    if minutes is None and not resources.gpus_per_worker:
        return 0, "since there is no GPU. A new run with --minutes allows it anyway"
    if minutes is None and train < IMAGES_TO_FINE_TUNE:
        return 0, f"since there are under {IMAGES_TO_FINE_TUNE:,} training images. --minutes allows it anyway"
    if minutes is None:
        return EPOCHS_ON_A_GPU, "since there is a GPU and enough data"

    speed = launcher_for(resources).run(partial(measure_speed, config), ignore_event)
    images = sum(split.images for split in dataset.manifest.splits.values())
    passes = images * (speed.frozen + 2 * speed.evaluation)  # the fine-tuned model needs about two for its scores
    epoch = train * speed.training + dataset.split("val").images * speed.evaluation
    epochs = min(MOST_EPOCHS, math.floor((60 * minutes * SHARE_OF_BUDGET - passes) / epoch))
    if epochs < 1:
        return 0, f"since one epoch would need --minutes {math.ceil((passes + epoch) / SHARE_OF_BUDGET / 60):,}"
    return epochs, f"which fits --minutes. The whole run should take {describe_duration(passes + epochs * epoch)}"


def _choose_method(dataset: Dataset) -> tuple[str, str]:
    """Return the recipe that suits `dataset`, and the reason."""
    if not (concepts := len(dataset.schema.concepts)):
        return "baseline", "which predicts the label from the image, since the data has no concepts"
    parts = [part.samples("train") for part in (dataset, dataset.unlabelled) if part]
    images = sum(int(has_concepts(samples.annotations).sum()) for samples in parts)
    if images < min(FEWEST_IMAGES_WITH_CONCEPTS, len(parts[0]) / 2):
        return (
            "baseline",
            f"since only {images} training images have concepts. Give them to {FEWEST_IMAGES_WITH_CONCEPTS}",
        )
    return "sequential", f"which predicts the data's {concepts:,} concepts, and the label from those alone"


def _describe_backbone(config: RunConfig, given: Mapping[str, Any]) -> str:
    """Say which backbone `config` has, and why if the `given` keys have ruled out the usual one."""
    if config.backbone.name == EMBEDDINGS:
        return "none, since the data has embeddings"
    name = "DINOv2-small" if config.backbone.name == DINOV2_SMALL else config.backbone.name
    text = f"{name}, {'frozen, so each image passes through it once' if config.backbone.frozen else 'trained'}"
    if config.backbone.name == DINOV2_SMALL or config.init_from or "backbone.name" in given:
        return text
    if config.image_size % PATCH_SIDE:
        return f"{text}. DINOv2-small is better, but needs an image_size that is a multiple of {PATCH_SIDE}"
    return f"{text}. DINOv2-small is better, but your other settings suit only a ResNet"


def _why_parts_are_not_used(config: RunConfig, given: Mapping[str, Any]) -> str | None:
    """Return why a run with this `config` leaves the data's parts out, or None if it uses them."""
    if "backbone.parts" in given or config.init_from:
        reason = "as you have set" if "backbone.parts" in given else "as in the run that it starts from"
        return None if config.backbone.parts else reason
    method = method_type(config.method.name)
    if method.needs_concepts and not method.reads_parts:
        return f"since {config.method.name} cannot read concepts at them"
    if not config.backbone.frozen or given.get("fine_tune_epochs") not in (None, 0, "0"):
        return "since they need a backbone that stays frozen"
    if not PLAIN_TRANSFORMER.match(config.backbone.name):
        return "since they need one of timm's plain vision transformers"
    return None


def _describe_parts(config: RunConfig, dataset: Dataset) -> str:
    """Say what a run with this `config` does with the parts of `dataset`."""
    schema = dataset.schema
    text = f"{len(schema.parts)}, learnt from {len(dataset.manifest.clicked)} clicked images"
    if len(schema.parts) >= FEWEST_PARTS_TO_OUTLINE:
        text += ". The model sees the object without its surroundings"
    if method_type(config.method.name).reads_parts:
        count = sum(concept.part is not None for concept in schema.concepts)
        text += f". It reads {count:,} of the {len(schema.concepts):,} concepts at their parts"
    return text


def _describe_labels(config: RunConfig, dataset: Dataset) -> str:
    """Say whether a run with this `config` audits the labels of `dataset`, or why not."""
    if config.head_fit == "steps":
        return "not audited, since your settings train the heads in steps and do not solve them"
    if config.wrong_labels == "trust":
        return "not audited, as you have set"
    if dataset.unlabelled or len(apply_subset(dataset.samples("train"), "train", config)) < FEWEST_IMAGES_TO_AUDIT:
        return f"not audited, since that needs {FEWEST_IMAGES_TO_AUDIT} training images, and none without a label"
    return "audited first, in case many are wrong"


def check_budget(minutes: float | None, has_recipe: bool) -> None:
    """Raise a UserError unless `minutes` is None, or a time that a run without a recipe can use."""
    if minutes is not None and has_recipe:
        raise UserError("--minutes is for a run without a recipe. With one, set fine_tune_epochs or epochs.")
    if minutes is not None and not 0 < minutes < math.inf:
        raise UserError(f"--minutes must be above 0, not {minutes:g}.")
