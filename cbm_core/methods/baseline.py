"""A backbone and one linear output: the papers' "no bottleneck" and "no PI"."""

from cbm_core.batch import Batch
from cbm_core.encoder import Encoder
from cbm_core.heads import DirectPredictor
from cbm_core.method import Loss, Method
from cbm_core.methods import MethodConfig
from cbm_core.schema import Schema


class Baseline(Method[MethodConfig]):
    predictor: DirectPredictor

    def __init__(self, config: MethodConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = DirectPredictor(encoder, schema.label)

    def forward(self, batch: Batch) -> dict[str, Loss]:
        output = batch.per_row(self.predictor(batch.image).label)
        return {"label": Loss(batch.mean(self.predictor.head.loss(output, batch.label)))}


METHOD = Baseline
