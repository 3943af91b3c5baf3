"""The defaults that depend on which other keys a user has set. `RunConfig` adds them before it checks the keys."""

import re
from collections.abc import Collection, Mapping
from typing import Any

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
PATCH_SIDE = 14  # of DINOv2, which would not see the edge of an image whose size is no multiple of it
# Names of networks that have no batch norm, and forget their pretraining at the learning rate of a ResNet.
NEEDS_LOW_RATE = re.compile(
    r"vit|deit|beit|swin|eva0?2?_|dino|clip|siglip|xcit|cait|convnext|^transformers:(?!.*resnet)"
)
GENTLE_FINE_TUNING = {"optimizer.backbone_lr": 1e-5, "optimizer.clip_norm": 1.0, "schedule.warmup_epochs": 0.5}
LR_OF_SOLVED_HEADS = 1e-4  # for training them further. They only have to follow the backbone
KEYS_OF_TRAINING_STEPS = (
    "epochs",
    "optimizer.",
    "schedule.",
    "select",
    "patience",
    "retrain",
    "ema_decay",
    "init_from",
    "label_smoothing",
    "class_weights",
    "method.head_epochs",
    "method.head_weight_decay",
)
KEYS_OF_A_RESNET = ("backbone.train_from", "backbone.norm", "backbone.auxiliary_weight", "train_sizes", "init_from")


def computed_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return values for keys that `given` lacks. Both have dotted keys, and the given values may still be text."""
    stated = {key: value for key, value in given.items() if value is not None}
    defaults: dict[str, Any] = {"head_fit": "steps" if asks_for_steps(stated) else "solved"}
    if "backbone.name" not in stated and _suits_dinov2(stated):
        defaults |= {"backbone.name": DINOV2_SMALL, "backbone.frozen": True}
    settings = defaults | stated
    is_fine_tuned = is_true(settings.get("backbone.pretrained", True)) and not is_true(settings.get("backbone.frozen"))
    has_chosen_rate = stated.keys() & {"optimizer.name", "optimizer.lr"}
    if is_fine_tuned and not has_chosen_rate and NEEDS_LOW_RATE.search(str(settings.get("backbone.name")).lower()):
        defaults |= GENTLE_FINE_TUNING
    return {key: value for key, value in defaults.items() if key not in given}


def asks_for_steps(keys: Collection[str]) -> bool:
    """Return whether any of the dotted `keys` has an effect only if heads are trained step by step."""
    return any(key.startswith(KEYS_OF_TRAINING_STEPS) for key in keys)


def is_true(value: object) -> bool:
    """Return whether pydantic would read the value of a switch as true."""
    return str(value).lower() in ("true", "1", "yes", "on", "t", "y")


def _suits_dinov2(stated: Mapping[str, Any]) -> bool:
    """Return False if a setting needs the other default backbone, ResNet-18."""
    size = str(stated.get("image_size", 0))
    return (
        not stated.keys() & KEYS_OF_A_RESNET
        and is_true(stated.get("backbone.pretrained", True))
        and size.isdecimal()
        and int(size) % PATCH_SIDE == 0
    )
