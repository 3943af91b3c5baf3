"""The figures and the verdicts that tell a seen concept from a recited one."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from cbm_core.evaluation.recitation import CoveredParts, describe_sights, grouped_auc, share_lost_when_covered
from cbm_core.models.concepts import ConceptLayout
from cbm_core.schema import Concept

CONCEPTS = [Concept(name=name, kind="binary", group=name, part="wing") for name in ("seen", "recited", "half")]


def test_the_auc_weighs_scikit_learns_of_each_group_by_its_pairs():
    random = np.random.default_rng(0)
    truth, group = random.integers(2, size=(200, 3)).astype(float), random.integers(3, size=200)
    scores = (truth + random.normal(size=truth.shape) + 5 * group[:, None]).round(1)  # with ties
    truth[::7] = np.nan
    found = grouped_auc(ConceptLayout(CONCEPTS), *map(torch.tensor, (scores, truth, group)))
    for concept in range(3):
        rows = [(group == number) & ~np.isnan(truth[:, concept]) for number in range(3)]
        aucs = [roc_auc_score(truth[part, concept], scores[part, concept]) for part in rows]
        pairs = [truth[part, concept].sum() * (1 - truth[part, concept]).sum() for part in rows]
        assert found[concept] == pytest.approx(np.average(aucs, weights=pairs))


def test_what_a_cover_takes_is_measured_against_covering_another_part():
    truth = (torch.arange(12) < 4).float()[:, None].expand(-1, 3)
    elsewhere = 0.1 + 0.8 * truth
    on_the_wing = torch.stack([torch.full((12,), 0.3), elsewhere[:, 1], 0.2 + 0.4 * truth[:, 2]], 1)
    too_near = torch.zeros_like(truth)  # this cover hides the wing too, so it is no control
    is_apart = torch.tensor([[0, 1, 0], [1, 0, 1], [0, 1, 0]]).bool().expand(12, -1, -1)
    covered = CoveredParts(torch.stack([on_the_wing, elsewhere, too_near], 1), is_apart, truth)
    found = share_lost_when_covered(ConceptLayout(CONCEPTS), CONCEPTS, ["wing", "tail", "back"], covered)
    assert found == pytest.approx({"seen": 1, "recited": 0, "half": 0.5}, abs=1e-5)


@pytest.mark.parametrize(
    ("verdicts", "start"),
    [
        (["seen"] * 3 + ["partly"], "The concepts are seen in the image: 3 seen, 1 partly seen."),
        (["seen"] * 9 + ["recited"], "Not every concept is seen"),
        (["seen", "recited"], "The concepts are largely recited"),
        (["recited", "cannot tell", "cannot tell"], "Not every concept is seen"),
        (["seen", "cannot tell", "cannot tell"], "There is too little evidence"),
    ],
)
def test_one_recited_concept_denies_a_clean_bill(verdicts, start):
    assert describe_sights([{"verdict": verdict} for verdict in verdicts]).startswith(start)
