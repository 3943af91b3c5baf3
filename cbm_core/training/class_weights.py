"""The weight of each class in the label's losses."""

import numpy as np
import torch
from torch import Tensor

from cbm_core.batch import Rows
from cbm_core.config import RunConfig
from cbm_core.errors import UserError, suggest
from cbm_core.schema import Label


def class_weights(config: RunConfig, label: Label, train: Rows) -> Tensor | None:
    """Return the weight of each class, as the config key `class_weights` asks for.

    The weights are scaled to a mean of 1 over the training rows, so that the learning rate keeps its meaning.

    Args:
        config: The run's config.
        label: The data's label.
        train: The annotation rows of the train split.

    Returns:
        A (classes,) tensor, or None if the key is unset.

    Raises:
        UserError: The key names a class that the data does not have.
    """
    if config.class_weights is None:
        return None
    label.require_classes("class_weights")
    counts = np.bincount(train.label, minlength=len(label.classes))
    if config.class_weights == "balanced":
        weights = 1 / np.maximum(counts, 1)
    else:
        given = dict(config.class_weights)
        for name in given:
            if name not in label.classes:
                raise UserError(f"class_weights: the data has no class {name!r}. {suggest(name, label.classes)}")
        weights = np.array([given.get(name, 1.0) for name in label.classes])
    return torch.from_numpy(weights * counts.sum() / (weights @ counts)).float()
