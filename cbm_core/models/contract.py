"""Checks a plug-in's method for mistakes that would otherwise give a wrong result or an obscure error."""

import torch
from torch import Tensor

from cbm_core.errors import UserError
from cbm_core.models.bottleneck import Correctable
from cbm_core.models.heads import LabelHead
from cbm_core.models.method import Loss, Prediction, Predictor


def check_losses(losses: object, method: str) -> None:
    """Raise UserError unless `losses`, from the `forward` of the named `method`, is a dict of scalar `Loss`."""
    if not (isinstance(losses, dict) and losses and all(isinstance(loss, Loss) for loss in losses.values())):
        raise UserError(f"The forward of {method} must return a dict of Loss, such as {{'label': Loss(value)}}.")
    for name, loss in losses.items():
        if not isinstance(loss.value, Tensor) or loss.value.ndim:
            raise UserError(f"The loss {name} of {method} must be a tensor of one number. Reduce it with batch.mean.")


@torch.no_grad()
def check_predictor(predictor: Predictor, method: str) -> None:
    """Run `predictor` on dummy features, and raise UserError if it breaks its base class's rules.

    `method` is the method's name, for the message.
    """
    features = torch.ones(2, predictor.encoder.width)
    if not isinstance(prediction := predictor.eval().from_features(features), Prediction):
        raise UserError(f"from_features of {method} must return a Prediction, not a {type(prediction).__name__}.")
    for flag, output in (("predicts_label", prediction.label), ("predicts_concepts", prediction.concept_logits)):
        if getattr(predictor, flag) != (is_given := output is not None):
            raise UserError(f"Set {flag} = {is_given} on {type(predictor).__name__}, to match what it returns.")
    if isinstance(predictor, Correctable):
        _check_correctable(predictor, features, method)


def _check_correctable(predictor: Correctable, features: Tensor, method: str) -> None:
    """Check that the label comes from a LabelHead, and that each unit's inputs depend only on that unit's truth.

    Interventions, explanations and the report rely on both, because they recompute the label head themselves.
    """
    if type(predictor.head).forward is not LabelHead.forward or type(predictor).label is not Correctable.label:
        raise UserError(f"{method} must get its label from a LabelHead on head_inputs, to be a Correctable.")
    state = predictor.concepts(features)
    width = predictor.layout.width
    absent, present = (predictor.head_inputs(state, torch.full_like(state.logits, value)) for value in (0, 1))
    if torch.equal(absent, present) and not predictor.needs_calibration:
        raise UserError(f"head_inputs of {method} ignores `truth`, so corrections would change nothing.")
    inputs_per_unit, left_over = divmod(absent.shape[1], width)
    is_present = torch.arange(width) % 2 == 0
    mixed = predictor.head_inputs(state, is_present.float().expand_as(state.logits))
    if left_over or not torch.allclose(mixed, present.where(is_present.repeat_interleave(inputs_per_unit), absent)):
        raise UserError(
            f"head_inputs of {method} must give each unit equally many inputs, in turn, from its own truth."
        )
