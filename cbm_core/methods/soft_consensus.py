"""The method `soft-consensus`."""

import torch.nn.functional as F

from cbm_core.batch import Batch
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor
from cbm_core.models.image_targets import ConsensusConfig, ConsensusMethod, ImageTargets
from cbm_core.models.method import Loss
from cbm_core.schema import Schema


class SoftConsensus(ConsensusMethod[ConsensusConfig]):
    """Trains on each image's consensus probabilities in place of its given labels.

    The consensus combines the image's labels, their annotators and held-out predictions, as the audit does. The loss is
    the cross-entropy to its 8 likeliest classes.
    """

    version = 2

    def __init__(self, config: ConsensusConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = DirectPredictor(encoder, schema.label)
        self.targets = ImageTargets(len(schema.label.classes))

    def forward(self, batch: Batch) -> dict[str, Loss]:
        """Return the cross-entropy to the consensus."""
        logits = self.predictor(batch.image).label
        targets = self.targets(batch.sample)
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=batch.label_smoothing)
        return {"label": Loss(batch.mean(batch.per_row(losses)))}


METHOD = SoftConsensus
