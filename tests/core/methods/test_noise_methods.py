"""The methods for noisy labels against their formulas, worked out in NumPy from the weights."""

import numpy as np
import pytest
import torch

import toy
from cbm_core import UserError
from cbm_core.ranks import Ranks
from cbm_shards.format.dataset import Dataset
from formulas import (
    build_method,
    cross_entropy,
    head_logits,
    linear,
    privileged_one_hot,
    relu,
    row_features,
    softmax,
    total,
)
from local_ranks import Crash, CrashAt


def test_elr_remembers_each_images_earlier_predictions(data, batch):
    method = build_method(data, "elr", {"method.elr_weight": 2, "method.momentum": 0.6})
    method.prepare(Dataset(data).samples("train").annotations, {})
    t = 0
    for _ in range(3):
        logits = head_logits(method, batch)
        t = 0.6 * t + 0.4 * softmax(logits)
        expected = cross_entropy(logits, batch.label) + 2 * np.log(1 - (softmax(logits) * t).sum(1))
        assert total(method(batch)).item() == pytest.approx(expected.mean(), abs=1e-5)
        method.after_step(Ranks())
        torch.nn.init.normal_(method.predictor.head.layers[0].weight, std=5)


def test_the_confusion_model_sums_over_the_true_class(data, batch):
    method = build_method(data, "annotator-confusion", {"method.trace_weight": 0.3})
    for parameter in (method.annotator.weight, method.matrices):
        torch.nn.init.normal_(parameter, std=0.1)
    annotator_logits = 10 * linear(method.annotator, privileged_one_hot(batch.privileged))
    shared = softmax(10 * method.matrices.detach().numpy())
    w = softmax(annotator_logits[:, :4])
    habit = softmax(annotator_logits[:, 4:])
    known = w[:, 0, None, None] * np.eye(3) + np.einsum("rf,fzy->rzy", w[:, 1:3], shared)
    p = np.einsum("rz,rzy->ry", softmax(head_logits(method, batch)), known + (w[:, 3:] * habit)[:, None])
    expected = -np.log(p[np.arange(len(p)), batch.label]) + 0.3 * np.trace(known, axis1=1, axis2=2) / 3
    assert total(method(batch)).item() == pytest.approx(expected.mean(), rel=1e-5)


def test_soft_consensus_is_the_cross_entropy_to_its_targets(data, batch):
    method = build_method(data, "soft-consensus")
    targets = np.random.default_rng(0).dirichlet([1, 1], 49)
    classes = (np.arange(49)[:, None] + [0, 1]) % 3
    method.take_consensus(torch.tensor(classes), torch.tensor(targets / 2).float())
    log_p = np.log(softmax(head_logits(method, batch)))
    images = batch.sample[batch.owner]
    expected = -(np.take_along_axis(log_p, classes[images], 1) * targets[images]).sum(1)
    assert total(method(batch)).item() == pytest.approx(expected.mean(), rel=1e-5)


def test_tram_cbm_passes_both_losses_through_towers_and_only_those_shape_the_features(data, batch):
    method = build_method(data, "tram-cbm", {"method.concept_weight": 0.5, "method.head_weight": 0.7})

    def through(tower, inputs):
        a = privileged_one_hot(batch.privileged)
        hidden = relu(linear(tower.second, np.hstack([inputs, relu(linear(tower.first, a))])))
        return np.hstack([inputs, hidden])

    concepts = linear(method.concept_tower.head, through(method.concept_tower, row_features(method, batch)))
    label = linear(method.label_tower.head.layers[0], through(method.label_tower, concepts))
    losses = method(batch)
    assert losses["tower_label"].value.item() == pytest.approx(cross_entropy(label, batch.label).mean(), rel=1e-5)
    assert losses["tower_concept"].value.item() == pytest.approx(
        method.concept_loss(torch.tensor(concepts).float(), batch).item(), rel=1e-5
    )
    assert [loss.weight for loss in losses.values()] == pytest.approx(np.array([1, 1.5, 0.7, 1.05]) / 2.5)
    (losses["label"].value + losses["concept"].value).backward()
    assert {parameter.grad is None for parameter in method.predictor.encoder.parameters()} == {True}


@pytest.mark.parametrize("name", ["elr", "soft-consensus"])
def test_the_images_targets_survive_a_resume(data, tmp_path, name):
    config = toy.config(
        name, {**toy.RANDOM_VIEWS, "select": "last", "backbone.frozen": name != "elr", "ema_decay": 0.9}
    )
    toy.train_here(config, data, tmp_path / "whole")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "run", CrashAt(name, 7))
    toy.train_here(config, data, tmp_path / "run")
    torch.testing.assert_close(toy.weights(tmp_path / "run"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)


def test_the_methods_for_noisy_labels_refuse_a_real_label(tmp_path):
    rows = [{**row, "label": toy.CLASSES.index(row["label"])} for row in toy.rich_rows(9, 3, 3)]
    data = toy.packed(tmp_path, rows, **toy.ROLES, regression=True)
    for name in ("elr", "soft-consensus", "annotator-confusion"):
        with pytest.raises(UserError, match="needs class labels"):
            build_method(data, name)
