"""The names of ImageNet's classes, and of a timm model's, from the lists that timm ships."""

from collections.abc import Sequence
from functools import cache
from typing import Any


@cache
def synsets(subset: str = "imagenet-1k") -> tuple[str, ...]:
    """In the standard order, which is that of pretrained models' outputs."""
    from timm.data.imagenet_info import ImageNetInfo

    return tuple(ImageNetInfo(subset).label_names())


def timm_classes(model: Any) -> Sequence[str]:
    """A model that does not name its classes has them numbered."""
    from timm.data.imagenet_info import infer_imagenet_subset

    if isinstance(names := model.pretrained_cfg.get("label_names"), list):
        return names
    subset = infer_imagenet_subset(model)
    return synsets(subset) if subset else list(map(str, range(model.num_classes)))
