"""The solvers against scikit-learn's, and the methods that use them."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import ElasticNet, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import toy
from cbm_core import load_model
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead
from cbm_core.models.solving import Examples, solve_concept_head, solve_label_head, solve_sparse_head
from cbm_core.schema import Concept, Label
from cbm_jobs.runs.recipe_files import load_config


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(200, 6) * torch.tensor([1, 5, 0.2, 1, 1, 1]) + 3


def logistic(inputs, target, penalty):
    """Return the probabilities of scikit-learn's logistic regression with the same L2 `penalty`."""
    model = make_pipeline(StandardScaler(), LogisticRegression(C=1 / (2 * penalty * len(target)), tol=1e-8))
    return model.fit(inputs.double(), target).predict_proba(inputs.double())


def test_a_label_head_is_penalised_logistic_regression(inputs):
    label = (inputs[:, 3:] + torch.randn(200, 3)).argmax(1)
    head = LabelHead(6, Label(name="y", classes=("a", "b", "c")))
    solve_label_head(head, Examples(inputs, label), None)
    np.testing.assert_allclose(head(inputs).softmax(1).detach(), logistic(inputs, label, 1e-3), atol=1e-3)
    wrong_val = Examples(inputs, (label + 1) % 3)  # on which the strongest penalty does best
    solve_label_head(head, Examples(inputs, label), wrong_val)
    np.testing.assert_allclose(head(inputs).softmax(1).detach(), logistic(inputs, label, 1e-1), atol=1e-3)


def test_a_sparse_head_is_the_elastic_net(inputs):
    label = 2 * inputs[:, 0] - 0.2 * inputs[:, 1] + 0.3 * torch.randn(200)
    head = LabelHead(6, Label(name="y"))
    solve_sparse_head(head, Examples(inputs, label), None, 0.2)
    peer = make_pipeline(StandardScaler(), ElasticNet(0.1 + 1e-4, l1_ratio=0.1 / (0.1 + 1e-4))).fit(inputs, label)
    np.testing.assert_allclose(head(inputs).detach(), peer.predict(inputs), atol=5e-3)
    assert (head.layers[0].weight[0] != 0).tolist() == [True, True, False, False, False, False]


def test_each_concept_gets_its_own_penalty_and_only_its_known_rows(inputs):
    truth = (inputs[:, 3:5] > 3).float()
    val = Examples(inputs, torch.stack([truth[:, 0], 1 - truth[:, 1]], 1))
    layer = torch.nn.Linear(6, 2)
    layout = ConceptLayout([Concept(name=name, kind="binary", group=name) for name in "ab"])
    doubled = Examples(inputs.repeat(2, 1), torch.cat([truth, truth * torch.nan]))
    solve_concept_head(layer, layout, doubled, val)
    for j, penalty in enumerate((1e-4, 1e-1)):
        np.testing.assert_allclose(
            layer(inputs)[:, j].sigmoid().detach(), logistic(inputs, truth[:, j], penalty)[:, 1], atol=0.02
        )


@pytest.mark.parametrize("name", ["sequential", "independent"])
def test_a_head_needs_no_steps_to_be_good(data, tmp_path, name):
    settings = {**toy.FP32, **toy.CHOOSING_ON_VAL, "backbone.frozen": True, "epochs": 15, "checkpoint_seconds": 60}
    settings |= {"method.head_lr": 1e-9, "method.head_epochs": 1}
    scores = {
        start: toy.train_here(
            toy.config(name, {**settings, "head_start": start}), data, tmp_path / start, store=tmp_path
        )
        for start in ("random", "fitted")
    }
    assert scores["random"]["test"]["accuracy"] < 0.6 < 0.8 < scores["fitted"]["test"]["accuracy"]
    assert len(list(tmp_path.glob("concepts-*"))) == 1


def test_post_hoc_keeps_a_finished_runs_features_and_its_view_of_the_images(data, tmp_path):
    toy.train_here(
        toy.config("baseline", {**toy.FP32, "crop_fraction": 0.7, "backbone.dense": 12}), data, tmp_path / "box"
    )
    config = load_config("post-hoc", {**toy.FP32, "init_from": str(tmp_path / "box")})
    test = toy.train_here(config, data, tmp_path / "open")["test"]
    box = toy.weights(tmp_path / "box")
    opened = toy.weights(tmp_path / "open")
    assert all(opened[name].equal(tensor) for name, tensor in box.items() if name.startswith("encoder."))
    assert test["accuracy"] == 1
    assert test["concept_error"] == 0
    assert load_model(tmp_path / "open").config.crop_fraction == 0.7
