"""The class names of ImageNet and of timm's models, from the lists that come with timm."""

from collections.abc import Sequence
from functools import cache
from typing import Any


@cache
def synsets(subset: str = "imagenet-1k") -> tuple[str, ...]:
    """Return the WordNet ids of an ImageNet `subset`'s classes, in the order of pretrained models' outputs."""
    from timm.data.imagenet_info import ImageNetInfo

    return tuple(ImageNetInfo(subset).label_names())


def timm_classes(model: Any) -> Sequence[str]:
    """Return the class name of each output of a timm `model`, or "0", "1", ... if the names are unknown."""
    from timm.data.imagenet_info import infer_imagenet_subset

    if isinstance(names := model.pretrained_cfg.get("label_names"), list):
        return names
    subset = infer_imagenet_subset(model)
    return synsets(subset) if subset else list(map(str, range(model.num_classes)))
