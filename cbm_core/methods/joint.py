"""The joint concept bottleneck model (Koh et al. 2020): both halves are trained at once."""

from torch import Tensor, nn

from cbm_core.methods._shared.concept_methods import LabelAndConcepts, WeightedConfig, auxiliary_head
from cbm_core.models.bottleneck import Bottleneck, ConceptState, Connection, Hidden
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Prediction
from cbm_core.schema import Schema


class JointConfig(WeightedConfig):
    connection: Connection = "logits"
    hidden: Hidden = ()


class Joint(LabelAndConcepts[JointConfig]):
    Config = JointConfig
    predictor: Bottleneck

    def __init__(self, config: JointConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = Bottleneck(encoder, schema, config.connection, config.hidden)
        self.auxiliary = auxiliary_head(encoder, self.predictor.layout.width)

    def concept_heads(self) -> list[nn.Linear | None]:
        return [self.predictor.concept_head, self.auxiliary]

    def from_auxiliary(self, features: Tensor) -> Prediction:
        """The tower has its own concept head, and shares the label head."""
        logits = self.get_submodule("auxiliary")(features)
        return Prediction(self.predictor.label(ConceptState(logits)), logits)


METHOD = Joint
