"""The method `multitask`."""

from torch import Tensor, nn

from cbm_core.methods._shared.concept_methods import JointLossConfig, JointLossMethod, auxiliary_head
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, LabelHead
from cbm_core.models.linear_heads import fit_concept_head, fit_label_head
from cbm_core.models.method import EncodedRows, HeadFitting, LinearHeadsMethod, Prediction
from cbm_core.schema import Schema


class MultitaskPredictor(DirectPredictor):
    """Predicts the label and the concepts from the features, each with its own linear layer."""

    predicts_concepts = True

    def __init__(self, encoder: Encoder, schema: Schema, width: int) -> None:
        super().__init__(encoder, schema.label)
        self.concept_head = nn.Linear(encoder.width, width)

    def from_features(self, features: Tensor) -> Prediction:
        """Return the label's output and the concepts' logits."""
        return Prediction(self.head(features), self.concept_head(features))


class Multitask(JointLossMethod[JointLossConfig], LinearHeadsMethod):
    """Predicts the label and the concepts as separate outputs, so correcting a concept does not change the label.

    The loss is that of `joint`.
    """

    Config = JointLossConfig
    predictor: MultitaskPredictor

    def __init__(self, config: JointLossConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.predictor = MultitaskPredictor(encoder, schema, self.concept_loss.layout.width)
        self.auxiliary = auxiliary_head(encoder, self.concept_loss.layout.width)
        if encoder.auxiliary_width:
            self.auxiliary_label = LabelHead(encoder.auxiliary_width, schema.label)

    def concept_heads(self) -> list[nn.Linear | None]:
        """Return the predictor's concept head, and the auxiliary tower's."""
        return [self.predictor.concept_head, self.auxiliary]

    def has_linear_heads(self) -> bool:
        """Return False if the concepts' loss is weighted or switched off, which the solver does not do."""
        return self.config.imbalance == "none" and self.config.concept_weight > 0

    def solve_heads(self, train: EncodedRows, fitting: HeadFitting) -> None:
        """Fit the two heads. On fixed features they do not affect each other, so λ does not matter."""
        fit_label_head(self.predictor.head, train, fitting)
        fit_concept_head(self.predictor.concept_head, self.concept_loss.layout, train)

    def from_auxiliary(self, features: Tensor) -> Prediction:
        """Predict the label and the concepts from the auxiliary tower's features, with separate heads."""
        return Prediction(self.auxiliary_label(features), self.get_submodule("auxiliary")(features))


METHOD = Multitask
