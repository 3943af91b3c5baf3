"""Tells whether a concept is seen in the image, or recited from the class that the model has recognised.

Where a concept is the same for a whole class, a model can name the class and recite its row. Such a reader fails on
classes that it has never seen, and does not react when the concept's part is covered.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from cbm_core.events import Emit, Progress
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.method import EncodedRows
from cbm_core.parts.readers import fit_concept_layer
from cbm_core.schema import Concept

Sight = Literal["seen", "partly", "recited", "cannot tell"]
WORST_FIRST = ("recited", "partly", "seen", "cannot tell")
CLASS_FOLDS = 5
FEWEST_CLASSES = 4  # with a concept, and without it
FEWEST_PAIRS = 16  # of such classes that are held out together. With fewer, the luck of the folds would decide
FEWEST_ROWS_INSIDE_CLASSES = 20  # that differ from most of their class. They can stand in for those classes
LEAST_AUC = 0.65
# Shares of the AUC above 0.5 that remain on unseen classes, and of the evidence that goes when the part is covered.
SEEN_FROM = 0.8
RECITED_BELOW = 0.4
LOST_WHEN_COVERED = 0.5
UNMOVED_BELOW = 0.1
FEWEST_COVERED = 4


class ConceptSight(TypedDict):
    """Whether one concept is seen. A figure is None if it cannot be measured."""

    concept: str  # Its name.
    verdict: Sight  # "seen", "partly", "recited" from the class, or "cannot tell".
    reason: str  # The verdict's ground, in a few words.
    auc: float | None  # The model's own AUC. For a real concept, of lying above the median.
    # The AUC of a reader that never saw the images' classes. If the backbone was trained, the model's own AUC among
    # images of one class.
    unseen_auc: float | None
    part: str | None  # The part at which the model reads it.
    lost_when_covered: float | None  # How much of the evidence for it goes when that part is covered, and not another.


class CoveredParts(NamedTuple):
    """A model's concepts for some images, with each part covered in turn."""

    units: Tensor  # (images, parts, units) probabilities
    is_apart: Tensor  # (images, parts, parts) whether both parts are visible, and one's cover leaves the other free
    concepts: Tensor  # (images, k) the true values


def as_yes_or_no(layout: ConceptLayout, concepts: Tensor) -> Tensor:
    """Return (rows, units) 1, 0 or NaN for the (rows, k) `concepts`. A real one is 1 above its median."""
    units = layout.as_units(concepts)
    is_above = (units > units.nanmedian(0).values).to(units).where(~units.isnan(), torch.nan)
    return is_above.where(layout.is_real[layout.concept_of_unit], units)


def grouped_auc(layout: ConceptLayout, scores: Tensor, truth: Tensor, group: Tensor) -> Tensor:
    """Return each concept's AUC over the pairs of a yes and a no that lie in one group, or NaN if there are none.

    Args:
        layout: The concepts' units. The pairs of a concept's units are pooled.
        scores: (rows, units).
        truth: (rows, units), from `as_yes_or_no`.
        group: (rows,) such as folds, whose scores come from different readers and cannot be compared.
    """
    wins, pairs = torch.zeros(2, layout.width, dtype=torch.float64)
    for number in group.unique():
        of_group, is_yes, is_no = (values[group == number].T for values in (scores, truth == 1, truth == 0))
        of_group = of_group.contiguous()
        negatives = of_group.masked_fill(~is_no, torch.inf).sort(1).values.contiguous()
        below = torch.searchsorted(negatives, of_group) + torch.searchsorted(negatives, of_group, right=True)
        wins += (below * is_yes).sum(1) / 2
        pairs += is_yes.sum(1) * is_no.sum(1)
    unit = layout.concept_of_unit
    return unit.bincount(wins) / unit.bincount(pairs)


def fold_of_classes(classes: int) -> Tensor:
    """Return a fold for each of so many `classes`. It is random, but always the same."""
    return torch.randperm(classes, generator=torch.Generator().manual_seed(0)) % CLASS_FOLDS


def read_without_their_class(
    reader: nn.Linear, train: EncodedRows, scored: EncodedRows, fold_of_class: Tensor, layout: ConceptLayout, emit: Emit
) -> Tensor:
    """Return the logits for `scored`, each from a copy of `reader` that is fitted on the other folds' classes.

    `layout` has the reader's units, and `emit` gets the progress. Rows that no reader can be fitted for get 0.
    """
    fold = fold_of_class[scored.label]
    logits = torch.zeros(len(fold), layout.width)
    for done, number in enumerate(numbers := fold.unique(), start=1):
        others = train.take(fold_of_class[train.label] != number)
        if not others.concepts.isnan().all():
            fit_concept_layer(refitted := copy.deepcopy(reader), layout, others)
            logits[fold == number] = refitted(scored.features[fold == number]).detach()
        emit(Progress("reading unseen classes", done, len(numbers)))
    return logits


def has_enough_cases(layout: ConceptLayout, truth: Tensor, label: Tensor, fold_of_class: Tensor | None) -> Tensor:
    """Return (k,) whether each concept varies enough inside the classes or, given `fold_of_class`, inside the folds.

    `truth` is from `as_yes_or_no`, and `label` has its rows' classes.
    """

    def sum_by(group: Tensor, flags: Tensor) -> Tensor:
        return torch.zeros(int(group.max()) + 1, layout.width).index_add_(0, group, flags.float())

    yes, no = sum_by(label, truth == 1), sum_by(label, truth == 0)
    is_enough = yes.minimum(no).sum(0) >= FEWEST_ROWS_INSIDE_CLASSES
    if fold_of_class is not None:
        having, lacking = (sum_by(fold_of_class[: len(yes)], flags) for flags in (yes > no, no > yes))
        has_classes = having.sum(0).minimum(lacking.sum(0)) >= FEWEST_CLASSES
        is_enough |= has_classes & ((having * lacking).sum(0) >= FEWEST_PAIRS)
    return layout.concept_of_unit.bincount(is_enough.float()) > 0


def share_lost_when_covered(
    layout: ConceptLayout, concepts: Sequence[Concept], parts: Sequence[str], covered: CoveredParts
) -> dict[str, float]:
    """Return for each of the `concepts` how much of its evidence goes when its part is `covered`, and not another.

    The evidence is how far the images that have the concept lie above those that lack it. A concept is left out if it
    has none of the `parts`, if too few images have or lack it, or if the model does not tell them from the others.
    """
    truth = as_yes_or_no(layout, covered.concepts)
    shares = {}
    for concept, units in zip(concepts, layout.units, strict=True):
        if concept.part is None:
            continue
        part = parts.index(concept.part)
        others = covered.is_apart[:, part, :, None]
        is_usable = others.any(1)
        elsewhere = (covered.units[:, :, units] * others).sum(1) / others.sum(1).clamp(min=1)
        is_yes, is_no = ((truth[:, units] == value) & is_usable for value in (1, 0))
        has_both = is_yes.any(0) & is_no.any(0)
        signs = is_yes.float() - is_no * is_yes.sum(0) / is_no.sum(0).clamp(
            min=1
        )  # each yes counts against the mean no
        evidence, left = ((values * signs * has_both).sum() for values in (elsewhere, covered.units[:, part, units]))
        if min(is_yes[:, has_both].sum(), is_no[:, has_both].sum()) >= FEWEST_COVERED and evidence > 0:
            shares[concept.name] = 1 - (left / evidence).item()
    return {name: min(max(share, 0), 1) for name, share in shares.items()}


def judge_concepts(
    concepts: Sequence[Concept],
    logits: Tensor,
    reader: nn.Linear | None,
    train: EncodedRows,
    scored: EncodedRows,
    lost: Mapping[str, float],
    emit: Emit,
) -> list[ConceptSight]:
    """Give each concept its verdict.

    Args:
        concepts: The model's concepts. One has a part only if the model reads it there.
        logits: (rows, units) the model's own for `scored`.
        reader: A layer from the features to the concepts, to fit again. None if the backbone has been trained, since
            its features then know every class. Only images of one class are then compared.
        train: The training rows, with classes.
        scored: The rows to judge by.
        lost: The result of `share_lost_when_covered`.
        emit: Gets the progress.
    """
    layout = ConceptLayout(concepts)
    truth = as_yes_or_no(layout, scored.concepts)

    def aucs(logits: Tensor, group: Tensor) -> Tensor:
        return grouped_auc(layout, layout.probabilities(logits.double()), truth, group)

    overall = aucs(logits, torch.zeros_like(scored.label))
    fold_of_class = fold_of_classes(int(max(train.label.max(), scored.label.max())) + 1)
    is_testable = has_enough_cases(layout, truth, scored.label, None if reader is None else fold_of_class)
    if reader is not None and is_testable.any():
        refitted = read_without_their_class(reader, train, scored, fold_of_class, layout, emit)
        unseen = aucs(refitted, fold_of_class[scored.label])
    else:
        unseen = aucs(logits, scored.label)
    unseen = unseen.where(is_testable, torch.nan)
    sights = []
    for concept, *figures in zip(concepts, overall, unseen, strict=True):
        auc, unseen_auc = (None if figure.isnan() else figure.item() for figure in figures)
        verdict, reason = _verdict(auc, unseen_auc, lost.get(concept.name), is_trained=reader is None)
        sights.append(
            ConceptSight(
                concept=concept.name,
                verdict=verdict,
                reason=reason,
                auc=auc,
                unseen_auc=unseen_auc,
                part=concept.part,
                lost_when_covered=lost.get(concept.name),
            )
        )
    return sights


def _verdict(auc: float | None, unseen_auc: float | None, lost: float | None, is_trained: bool) -> tuple[Sight, str]:
    """Return a concept's verdict and its reason, from the figures of `ConceptSight`."""
    if auc is None:
        return "cannot tell", "it does not vary in these images"
    if auc < LEAST_AUC:
        return "cannot tell", "the model hardly predicts it"
    if unseen_auc is None and lost is not None and lost < UNMOVED_BELOW:
        return "recited", "it stays when its part is covered"
    if unseen_auc is None and is_trained:
        return "cannot tell", "it follows the class, and the backbone has learnt every class"
    if unseen_auc is None:
        return "cannot tell", "too few classes have it, or lack it"
    where = "among images of one class" if is_trained else "on unseen classes"
    kept = (unseen_auc - 0.5) / (auc - 0.5)
    if kept < RECITED_BELOW:
        return "recited", f"it fails {where}"
    if kept < SEEN_FROM:
        return "partly", f"it is much weaker {where}"
    if lost is not None and lost < LOST_WHEN_COVERED:
        return "partly", "it stays when its part is covered"
    return "seen", f"it holds {where}" + ("" if lost is None else ", and disappears when its part is covered")


def overall_sight(sights: Sequence[ConceptSight]) -> Sight:
    """Return one verdict for a model: "seen" if at least three quarters of its concepts are, and so on."""
    seen, partly, recited = (
        sum(sight["verdict"] == name for sight in sights) for name in ("seen", "partly", "recited")
    )
    judged = seen + partly + recited
    if 2 * recited >= len(sights):
        return "recited"
    if 2 * judged < len(sights):
        return "partly" if recited else "cannot tell"
    return "seen" if 4 * seen >= 3 * len(sights) and not recited else "partly"


def describe_sights(sights: Sequence[ConceptSight]) -> str:
    """Return a sentence that says whether the concepts are seen, with the number of each verdict."""
    opening = {
        "seen": "The concepts are seen in the image",
        "partly": "Not every concept is seen in the image, so some of the model's reasons may be untrue",
        "recited": "The concepts are largely recited from the class, so they are not the model's reasons",
        "cannot tell": "There is too little evidence to say whether the concepts are seen, or recited from the class",
    }[overall_sight(sights)]
    words = {"seen": "seen", "partly": "partly seen", "recited": "recited", "cannot tell": "that cannot be judged"}
    counts = {word: sum(sight["verdict"] == name for sight in sights) for name, word in words.items()}
    return f"{opening}: {', '.join(f'{count:,} {word}' for word, count in counts.items() if count)}."
