"""Audits the training labels, and solves the label's head so that it resists the wrong ones if there are many."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cbm_core.events import Emit, Notice
from cbm_core.label_noise.annotations import Annotators, Question
from cbm_core.label_noise.scoring import score_annotations
from cbm_core.models.method import EncodedRows, HeadFitting, LinearHeadsMethod
from cbm_core.models.row_blocks import RowTable, likeliest
from cbm_core.storage.tensor_files import Tensors, snapshot

SURELY_WRONG = 0.03  # a share of the labels. From here on, the robust loss is used unless val speaks against it
PERHAPS_WRONG = 0.1  # if so many may be wrong, it is tried, and used if val speaks for it
PSEUDO_COUNT = 10  # pulls an annotator's reliability towards the crowd's
LEAST_WEIGHT = 0.01
CLEARLY = 1.645  # standard errors: a one-sided test at 5%


class _Candidate(NamedTuple):
    """One way to fit the heads, and how it does on val."""

    heads: Tensors
    is_right: Tensor  # (val rows,)

    def clearly_beats(self, other: "_Candidate") -> bool:
        """Return whether it is right on more rows than chance would explain (McNemar's test)."""
        wins, losses = int((self.is_right & ~other.is_right).sum()), int((other.is_right & ~self.is_right).sum())
        return wins - losses > CLEARLY * math.sqrt(wins + losses)

    def loses_a_class(self, other: "_Candidate", label: Tensor) -> bool:
        """Return whether it finds under half as many rows of some class as `other`, which finds at least five.

        A robust loss can mistake a rare, hard class for noise.
        """
        here, there = label.bincount(self.is_right.float()), label.bincount(other.is_right.float())
        return bool(((there >= 5) & (here < there / 2)).any())


def solve_after_audit(
    method: LinearHeadsMethod,
    train: EncodedRows,
    val: EncodedRows | None,
    fitting: HeadFitting,
    held_out_logits: RowTable,
    annotators: Annotators,
    emit: Emit,
) -> bool:
    """Solve a method's heads, with a robust loss if the audit finds many wrong labels.

    Rows are also weighted by their annotators' reliability, but only if that is clearly better on val than the same
    with shuffled names.

    Args:
        method: The method, on the device of the rows.
        train: The training rows.
        val: The val rows, if there are enough to choose by.
        fitting: How to fit without wrong labels.
        held_out_logits: (images, classes) for the training images, from heads that were not fitted on them.
        annotators: Who gave each training row.
        emit: Gets a sentence on each decision.

    Returns:
        Whether many labels are surely wrong.
    """
    with torch.enable_grad():
        scores = score_annotations([Question(held_out_logits, train.label.cpu())], annotators)
    least, most = scores.least_score.mean().item(), scores.contradicted.mean().item()
    is_sure = least >= SURELY_WRONG
    if is_sure:
        emit(Notice("The audit finds many wrong labels. `cbm audit` counts them and lists the suspects."))
    elif most >= PERHAPS_WRONG and val:
        emit(Notice("The audit cannot tell whether many labels are wrong or the images are hard, so val decides."))
    else:
        emit(Notice("The audit finds no clear sign that many labels are wrong, so they are used as they are."))
        method.solve_heads(train, fitting)
        return False

    robust_fitting = fitting._replace(has_wrong_labels=True)
    if val is None:
        emit(Notice("The head is fitted with a loss that resists wrong labels."))
        method.solve_heads(train, robust_fitting)
        return True
    solve = partial(_solve_and_score, method, val)
    plain, robust = solve(train, fitting), solve(train, robust_fitting)
    is_supported = not plain.clearly_beats(robust) if is_sure else robust.clearly_beats(plain)
    if is_supported and not robust.loses_a_class(plain, val.label):
        emit(Notice("The head is fitted with a loss that resists wrong labels."))
        best, fitting = robust, robust_fitting
    else:
        emit(Notice("A loss that resists wrong labels does not help on val, so the usual loss is kept."))
        best = plain

    if len(annotators.name.unique()) > 1:
        shuffle = torch.randperm(len(annotators.name), generator=torch.Generator().manual_seed(0))
        predicted = likeliest(held_out_logits)[annotators.image]
        named = solve(_weighted(train, predicted, annotators.name), fitting)
        shuffled = solve(_weighted(train, predicted, annotators.name[shuffle]), fitting)
        helps = named.clearly_beats(shuffled) and named.is_right.sum() > best.is_right.sum()
        best = named if helps else best
        with_names, with_shuffled = (f"{candidate.is_right.float().mean():.1%}" for candidate in (named, shuffled))
        verdict = "so they are used" if helps else "which is no clear gain, so they are not used"
        emit(Notice(f"On val, annotators' names give {with_names} and shuffled names {with_shuffled}, {verdict}."))
    method.load_state_dict(best.heads, strict=False)
    return is_sure


def _solve_and_score(
    method: LinearHeadsMethod, val: EncodedRows, train: EncodedRows, fitting: HeadFitting
) -> _Candidate:
    """Solve the heads of `method` on `train`, and return a copy of them with their results on `val`."""
    method.solve_heads(train, fitting)
    logits = method.predictor.from_features(val.features).label
    assert logits is not None
    heads = {name: tensor for name, tensor in method.state_dict().items() if ".encoder." not in name}
    return _Candidate(snapshot(heads), logits.argmax(1) == val.label)


def _weighted(train: EncodedRows, predicted: Tensor, annotator: Tensor) -> EncodedRows:
    """Return `train` with each row weighted by how well its `annotator` agrees with the `predicted` classes.

    The measure is Cohen's kappa on that annotator's other rows, so someone who guesses gets almost no weight.
    """
    label = train.label.cpu()
    chance = predicted.bincount(minlength=int(label.max()) + 1)[label] / len(label)

    def shrunk_sum(values: Tensor) -> Tensor:
        return annotator.bincount(values)[annotator] - values + PSEUDO_COUNT * values.mean()

    kappa = shrunk_sum((predicted == label).float() - chance) / shrunk_sum(1 - chance)
    weight = kappa.clamp(min=LEAST_WEIGHT).to(train.features)
    return train._replace(weight=weight if train.weight is None else weight * train.weight)
