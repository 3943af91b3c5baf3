"""Audits the training labels, and solves the label's head so that it resists the wrong ones if there are many."""

import math

import torch
from torch import Tensor

from cbm_core.events import Emit, Notice
from cbm_core.label_noise.annotations import Annotators, Question
from cbm_core.label_noise.scoring import score_annotations
from cbm_core.models.method import EncodedRows, HeadFitting, LinearHeadsMethod
from cbm_core.storage.tensor_files import Tensors, snapshot

SHARE_THAT_MATTERS = 0.03  # of labels that are surely wrong
PSEUDO_COUNT = 5  # pulls an annotator's reliability towards the crowd's
CLEARLY = 1.645  # standard errors: a one-sided test at 5%


def solve_after_audit(
    method: LinearHeadsMethod,
    train: EncodedRows,
    val: EncodedRows | None,
    fitting: HeadFitting,
    held_out_logits: Tensor,
    annotators: Annotators,
    emit: Emit,
) -> bool:
    """Solve a method's heads, with a robust loss if the audit finds many wrong labels.

    The robust fit is dropped if val shows that it is clearly worse, for all images or for one class. Rows are
    weighted by their annotators' reliability only if that is clearly better on val than with shuffled names.

    Args:
        method: The method, on the device of the rows.
        train: The training rows.
        val: The val rows, if there are enough to choose by.
        fitting: How to fit without wrong labels.
        held_out_logits: (images, classes) for the training images, from heads that were not fitted on them.
        annotators: Who gave each training row.
        emit: Gets a sentence on each decision.

    Returns:
        Whether the audit finds many wrong labels.
    """
    anonymous = annotators._replace(name=torch.zeros_like(annotators.name))
    with torch.enable_grad():
        scores = score_annotations([Question(held_out_logits, train.label.cpu())], anonymous)
    surely_wrong = scores.least_score.mean().item()
    if surely_wrong < SHARE_THAT_MATTERS:
        emit(Notice("The audit finds no sign that many labels are wrong, so they are used as they are."))
        method.solve_heads(train, fitting)
        return False

    emit(Notice(f"The audit finds at least {surely_wrong:.0%} of the labels wrong. `cbm audit` lists the suspects."))
    robust = fitting._replace(has_wrong_labels=True)
    if val is None:
        emit(Notice("The head is fitted with a loss that resists wrong labels."))
        method.solve_heads(train, robust)
        return True

    def solve(rows: EncodedRows, how: HeadFitting) -> tuple[Tensors, Tensor]:
        """Return the fitted heads, and for each val row whether they are right."""
        method.solve_heads(rows, how)
        logits = method.predictor.from_features(val.features).label
        assert logits is not None
        heads = {name: tensor for name, tensor in method.state_dict().items() if ".encoder." not in name}
        return snapshot(heads), logits.argmax(1) == val.label

    plain_heads, plain_right = solve(train, fitting)
    heads, is_right = solve(train, robust)
    if _is_clearly_better(plain_right, is_right) or _loses_a_class(plain_right, is_right, val.label):
        emit(Notice("A loss that resists wrong labels did worse on val, so the usual loss is kept."))
        heads = plain_heads
    else:
        emit(Notice("The head is fitted with a loss that resists wrong labels."))
        if len(annotators.name.unique()) > 1:
            shuffle = torch.randperm(len(annotators.name), generator=torch.Generator().manual_seed(0))
            named_heads, named_right = solve(_weighted(train, 1 - scores.score[:, 0], annotators.name), robust)
            _, shuffled_right = solve(_weighted(train, 1 - scores.score[:, 0], annotators.name[shuffle]), robust)
            helps = _is_clearly_better(named_right, shuffled_right) and named_right.sum() > is_right.sum()
            heads = named_heads if helps else heads
            figures = f"{named_right.float().mean():.1%} on val, and shuffled names {shuffled_right.float().mean():.1%}"
            emit(Notice(f"Annotators' names give {figures}, so they are {'used' if helps else 'not used'}."))
    method.load_state_dict(heads, strict=False)
    return True


def _weighted(train: EncodedRows, chance_right: Tensor, annotator: Tensor) -> EncodedRows:
    """Weight each row of `train` by the square of the mean `chance_right` of its `annotator`'s other rows."""
    others = annotator.bincount(chance_right)[annotator] - chance_right
    reliability = (others + PSEUDO_COUNT * chance_right.mean()) / (annotator.bincount()[annotator] - 1 + PSEUDO_COUNT)
    weight = reliability.square().to(train.features)
    return train._replace(weight=weight if train.weight is None else weight * train.weight)


def _is_clearly_better(first_is_right: Tensor, second_is_right: Tensor) -> bool:
    """Return whether the first model is right on more rows than chance would explain (McNemar's test)."""
    wins, losses = int((first_is_right & ~second_is_right).sum()), int((second_is_right & ~first_is_right).sum())
    return wins - losses > CLEARLY * math.sqrt(wins + losses)


def _loses_a_class(plain_right: Tensor, robust_right: Tensor, label: Tensor) -> bool:
    """Return whether the robust fit loses over half of some class, of which the plain fit finds 5 rows or more.

    A robust loss can mistake a rare, hard class for noise.
    """
    plain, robust = label.bincount(plain_right.float()), label.bincount(robust_right.float())
    return bool(((plain >= 5) & (robust < plain / 2)).any())
