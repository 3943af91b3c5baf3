"""The method `concepts`."""

from torch import Tensor

from cbm_core.batch import Batch, Rows
from cbm_core.methods._shared.concept_methods import auxiliary_head
from cbm_core.models.concepts import ConceptConfig, ConceptLoss
from cbm_core.models.encoder import Encoder
from cbm_core.models.method import (
    EncodedRows,
    HeadFitting,
    LinearHeadsMethod,
    Loss,
    Parents,
    Prediction,
    Predictor,
    SupervisedMethod,
)
from cbm_core.parts.readers import concept_layer, fit_concept_layer
from cbm_core.schema import Schema


class ConceptPredictor(Predictor):
    """Predicts the concepts with one linear layer, and no label."""

    predicts_label = False
    predicts_concepts = True

    def __init__(self, encoder: Encoder, schema: Schema) -> None:
        super().__init__(encoder)
        self.concept_head = concept_layer(encoder, schema)

    def from_features(self, features: Tensor) -> Prediction:
        """Return the concepts' logits."""
        return Prediction(None, self.concept_head(features))


class ConceptsOnly(SupervisedMethod[ConceptConfig], LinearHeadsMethod):
    """Predicts only the concepts, and no label. It is also the first stage of `sequential` and `independent`.

    The loss is Σ_j L_j / k.
    """

    Config = ConceptConfig
    needs_concepts = reads_parts = True
    takes_findings = True
    predictor: ConceptPredictor

    def __init__(self, config: ConceptConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.concept_loss = ConceptLoss(schema.concepts, config.imbalance)
        self.predictor = ConceptPredictor(encoder, schema)
        self.auxiliary = auxiliary_head(encoder, self.concept_loss.layout.width)

    def prepare(self, train: Rows, parents: Parents) -> None:
        """Start the concept heads at the concepts' frequencies."""
        self.concept_loss.prepare(train, self.predictor.concept_head, self.auxiliary)

    def losses(self, rows: Prediction, batch: Batch) -> dict[str, Loss]:
        """Return the mean of the concepts' losses."""
        return {"concept": Loss(self.concept_loss(rows.concept_logits, batch))}

    def has_linear_heads(self) -> bool:
        """Return False if the loss has weights, which the solver does not apply."""
        return self.config.imbalance == "none"

    def solve_heads(self, train: EncodedRows, fitting: HeadFitting) -> None:
        """Fit the concepts' head."""
        fit_concept_layer(self.predictor.concept_head, self.concept_loss.layout, train)

    def from_auxiliary(self, features: Tensor) -> Prediction:
        """Predict the concepts from the auxiliary tower's features, with a separate head."""
        return Prediction(None, self.get_submodule("auxiliary")(features))


METHOD = ConceptsOnly
