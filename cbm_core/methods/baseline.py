"""The method `baseline`."""

from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.config import MethodConfig
from cbm_core.models.encoder import Encoder
from cbm_core.models.heads import DirectPredictor, LabelHead, label_loss
from cbm_core.models.linear_heads import fit_label_head
from cbm_core.models.method import EncodedRows, HeadFitting, LinearHeadsMethod, Loss, Prediction, SupervisedMethod
from cbm_core.schema import Schema


class Baseline(SupervisedMethod[MethodConfig], LinearHeadsMethod):
    """An ordinary classifier or regressor: a backbone and one linear layer, with no side information.

    The papers call it "no bottleneck" or "no PI". Its loss is L(head(φ)).
    """

    takes_findings = True

    def __init__(self, config: MethodConfig, schema: Schema, encoder: Encoder) -> None:
        super().__init__(config, schema, encoder)
        self.label = schema.label
        self.predictor = DirectPredictor(encoder, schema.label)
        if encoder.auxiliary_width:
            self.auxiliary = LabelHead(encoder.auxiliary_width, schema.label)

    def losses(self, rows: Prediction, batch: Batch) -> dict[str, Loss]:
        """Return the label's loss L."""
        return {"label": Loss(label_loss(self.label, rows.label, batch))}

    def solve_heads(self, train: EncodedRows, fitting: HeadFitting) -> None:
        """Fit the label's head."""
        fit_label_head(self.predictor.get_submodule("head"), train, fitting)

    def from_auxiliary(self, features: Tensor) -> Prediction:
        """Predict the label from the auxiliary tower's features, with a separate head."""
        return Prediction(self.auxiliary(features))


METHOD = Baseline
