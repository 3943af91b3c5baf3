"""The method `joint`."""

from pydantic import Field
from torch import Tensor, nn

from cbm_core.methods._shared.concept_methods import JointLossConfig, JointLossMethod, auxiliary_head
from cbm_core.models.bottleneck import Bottleneck, ConceptState, Connection, Hidden
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import Prediction
from cbm_core.schema import Schema


class JointConfig(JointLossConfig):
    """The keys of `joint`."""

    connection: Connection = Field(
        default="logits", description="What the label head reads of the concepts: their logits or their probabilities."
    )
    hidden: Hidden = Field(
        default=(), description="The widths of the label head's hidden layers. With none, the head is linear."
    )


class Joint(JointLossMethod[JointConfig]):
    """A concept bottleneck whose concept network and label head are trained together (Koh et al. 2020).

    The loss is (L + λ Σ_j L_j) / (1 + λk).
    """

    Config = JointConfig
    predictor: Bottleneck

    def __init__(self, config: JointConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = Bottleneck(encoder, schema, config.connection, config.hidden)
        self.auxiliary = auxiliary_head(encoder, self.predictor.layout.width)

    def concept_heads(self) -> list[nn.Linear | None]:
        """Return the bottleneck's concept head, and the auxiliary tower's."""
        return [self.predictor.concept_head, self.auxiliary]

    def from_auxiliary(self, features: Tensor) -> Prediction:
        """Predict from the auxiliary tower's features, with a separate concept head and the same label head."""
        logits = self.get_submodule("auxiliary")(features)
        return Prediction(self.predictor.label(ConceptState(logits)), logits)


METHOD = Joint
