"""The method `mean-imputation`."""

import numpy as np
import torch

from cbm_core.batch import Rows
from cbm_core.methods._shared.privileged_methods import FromTower
from cbm_core.models.method import Parents
from cbm_core.models.privileged import TowerConfig


class MeanImputation(FromTower[TowerConfig]):
    """Trains a tower, and at test time replaces the privileged information with its mean over the train split."""

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Copy the trained tower, and store the mean of a."""
        super().prepare(train, parents)
        counts = [
            np.bincount(codes[codes >= 0], minlength=column.width)
            for codes, column in zip(train.privileged.T, self.predictor.tower.vector.columns, strict=True)
        ]
        self.predictor.vectors.copy_(torch.from_numpy(np.concatenate(counts) / len(train.privileged)))


METHOD = MeanImputation
