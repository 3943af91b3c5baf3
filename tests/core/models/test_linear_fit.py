"""Solved heads, against scikit-learn and against data whose truth is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from torch import nn

from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead
from cbm_core.models.linear_fit import PENALTY_WITHOUT_FOLDS
from cbm_core.models.linear_heads import fit_concept_head, fit_label_head
from cbm_core.models.method import EncodedRows, HeadFitting
from cbm_core.models.temperature import calibrating_factor
from cbm_core.schema import Concept, Label

CLEAN = HeadFitting(is_calibrated_later=False)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def rows(features, label, concepts=None, folds=True):
    concepts = torch.zeros(len(label), 0) if concepts is None else concepts
    return EncodedRows(features, label, concepts, fold=torch.arange(len(label)) % 5 if folds else None)


def test_without_folds_a_classifier_is_scikit_learns():
    features = torch.randn(200, 6) @ torch.randn(6, 6) * 5 + 3
    label = (features[:, :3] + 5 * torch.randn(200, 3)).argmax(1)
    fit_label_head(
        head := LabelHead(6, Label(name="y", classes=tuple("abc"))), rows(features, label, folds=False), CLEAN
    )
    scaled = StandardScaler().fit_transform(features)
    peer = LogisticRegression(C=1 / (2 * 200 * PENALTY_WITHOUT_FOLDS), tol=1e-8).fit(scaled, label)
    assert head(features).softmax(1).detach().numpy() == pytest.approx(peer.predict_proba(scaled), abs=2e-3)


def test_without_folds_a_regressor_is_ridge():
    features = torch.randn(50, 8)
    label = 100 + 20 * features[:, 0] + 10 * torch.randn(50)
    head = LabelHead(8, Label(name="y", mean=100, std=22))
    fit_label_head(head, rows(features, label, folds=False), CLEAN)
    scaled = StandardScaler().fit_transform(features)
    expected = Ridge(alpha=50 * PENALTY_WITHOUT_FOLDS).fit(scaled, label).predict(scaled)
    assert head(features).detach().numpy() == pytest.approx(expected, abs=0.05)


def test_with_more_features_than_rows_the_folds_keep_a_regression_from_overfitting():
    features = torch.randn(1100, 1) + torch.randn(1100, 300)  # all are noisy copies of one cause
    label = features.mean(1) + torch.randn(1100)
    fit_label_head(head := LabelHead(300, Label(name="y", std=1.4)), rows(features[:100], label[:100]), CLEAN)
    assert (head(features[100:]) - label[100:]).square().mean().sqrt() < 1.1  # the noise alone gives 1


def test_each_concept_gets_its_own_penalty():
    features = torch.randn(2200, 40)
    concepts = torch.stack([features[:, 0] > 0, torch.rand(2200) < 0.5], 1).float()
    concepts[::7, 0] = torch.nan
    layout = ConceptLayout([Concept(name=name, kind="binary", group=name) for name in ("seen", "random")])
    fit_concept_head(layer := nn.Linear(40, 2), layout, rows(features[:200], torch.zeros(200), concepts[:200]))
    seen, random = layout.mean_losses(layer(features[200:]), concepts[200:])
    assert seen < 0.3
    assert random < np.log(2) + 0.02


def test_the_robust_loss_resists_labels_that_are_wrong_in_one_direction():
    truth = torch.arange(3000) % 2
    features = torch.randn(3000, 5) + 1.5 * F.one_hot(truth, 5) * 1.5
    given = truth.where(torch.rand(3000) > 0.35, 0)
    accuracies = []
    for fitting in (CLEAN, CLEAN._replace(has_wrong_labels=True)):
        fit_label_head(head := LabelHead(5, Label(name="y", classes=("a", "b"))), rows(features, given), fitting)
        accuracies.append((head(features).argmax(1) == truth).float().mean())
    assert accuracies[1] > accuracies[0] + 0.02


def test_the_factor_undoes_a_known_temperature_also_through_guessed_labels():
    logits = 3 * torch.randn(20000, 10)
    label = torch.distributions.Categorical(logits=logits).sample()
    assert calibrating_factor(logits * 4, label) == pytest.approx(0.25, rel=0.03)
    guessed = label.where(torch.rand(20000) > 0.3, torch.randint(10, (20000,)))
    assert calibrating_factor(logits, guessed) < 0.6
    assert calibrating_factor(logits, guessed, has_wrong_labels=True) == pytest.approx(1, rel=0.06)


def test_rows_without_a_mistake_do_not_make_a_model_certain():
    logits = F.one_hot(label := torch.arange(98) % 2).float()
    assert (logits * calibrating_factor(logits, label)).softmax(1).max() == pytest.approx(0.99, abs=1e-3)
