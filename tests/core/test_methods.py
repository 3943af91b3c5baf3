"""Each loss against the formula, worked out in NumPy from the weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import toy
from cbm_core import UserError
from cbm_core.heads import LabelHead
from cbm_core.saved_model import create_method
from cbm_core.schema import Label, Schema
from cbm_shards import Loader
from cbm_shards.dataset import Dataset


@pytest.fixture
def batch(data):
    return next(iter(Loader(data, batch_size=24, image_size=16)))


def built(data, name, settings=None):
    return create_method(toy.config(name, settings), Dataset(data).schema).eval()


def total(losses):
    return sum(loss.weight * loss.value for loss in losses.values())


def linear(layer, inputs):
    return inputs @ layer.weight.detach().double().numpy().T + layer.bias.detach().double().numpy()


def cross_entropy(logits, labels):
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), np.asarray(labels, int)]


def row_features(method, batch):
    return method.predictor.encoder(batch.image).detach().double().numpy()[batch.owner]


def test_baseline_averages_over_annotation_rows(data, batch):
    method = built(data, "baseline")
    assert len(batch.label) > len(batch)
    expected = cross_entropy(linear(method.predictor.head.layers[0], row_features(method, batch)), batch.label)
    assert total(method(batch)).item() == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.parametrize("connection", ["logits", "probabilities"])
def test_joint(data, batch, connection):
    method = built(data, "joint", {"method.concept_weight": 0.7, "method.connection": connection})
    units = linear(method.predictor.concept_head, row_features(method, batch))
    is_red, tone, level = batch.concepts.numpy().T
    p = 1 / (1 + np.exp(-units[:, 0]))
    has_tone = ~np.isnan(tone)
    concept_sum = (
        np.nanmean(-is_red * np.log(p) - (1 - is_red) * np.log(1 - p))
        + cross_entropy(units[has_tone, 1:4], tone[has_tone]).mean()
        + np.nanmean((units[:, 4] - level) ** 2)
    )
    if connection == "probabilities":
        units = np.column_stack([p, np.exp(units[:, 1:4]) / np.exp(units[:, 1:4]).sum(1)[:, None], units[:, 4]])
    label_loss = cross_entropy(linear(method.predictor.head.layers[0], units), batch.label).mean()
    assert total(method(batch)).item() == pytest.approx((label_loss + 0.7 * concept_sum) / (1 + 0.7 * 3), rel=1e-5)


@pytest.mark.parametrize("skip", [True, False])
def test_tram(data, batch, skip):
    method = built(data, "tram", {"method.tower_skip": skip, "method.head_weight": 0.5})
    batch.privileged[0, 0] = -1
    features, tower = row_features(method, batch), method.tower
    annotator, seconds = batch.privileged.numpy().T
    a = np.hstack([annotator[:, None] == np.arange(4), seconds[:, None] == np.arange(10)])
    h1 = np.maximum(linear(tower.first, a), 0)
    h2 = np.maximum(linear(tower.second, np.hstack([features, h1])), 0)
    with_pi = linear(tower.head.layers[0], np.hstack([features, h2]) if skip else h2)
    without = linear(method.predictor.head.layers[0], features)
    expected = cross_entropy(with_pi, batch.label).mean() + 0.5 * cross_entropy(without, batch.label).mean()
    assert total(method(batch)).item() == pytest.approx(expected, rel=1e-5)


def test_trams_test_head_sends_no_gradient_into_the_backbone(data, batch):
    method = built(data, "tram").train()
    backbone, head = method.predictor.encoder, method.predictor.head
    losses = method(batch)
    losses["label"].value.backward()
    assert all(parameter.grad is None for parameter in backbone.parameters())
    assert all(parameter.grad.any() for parameter in head.parameters())
    losses["tower"].value.backward()
    assert all(parameter.grad.any() for parameter in backbone.parameters())


def test_a_batch_with_only_blank_concepts_gives_no_nan(data, batch):
    method = built(data, "joint").train()
    blank = replace(batch, concepts=batch.concepts * torch.nan, concept_weight=batch.concept_weight * 0)
    losses = method(blank)
    total(losses).backward()
    assert losses["concept"].value == 0
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())


@pytest.mark.parametrize("name", ["baseline", "joint", "tram"])
def test_the_parts_of_a_batch_add_up_to_the_whole(data, batch, name):
    method = built(data, name)
    parts = batch.split(30)
    assert min(map(len, parts)) == 0
    assert sum(total(method(part)) for part in parts).item() == pytest.approx(total(method(batch)).item(), rel=1e-5)


def test_concept_biases_start_at_the_training_frequencies(data):
    method, known = built(data, "joint"), [row for row in toy.rich_rows() if row["split"] == "train"]
    method.prepare(Dataset(data).samples("train").annotations)
    red = np.array([sum(row["is_red"] == value for row in known) + 1 for value in (0, 1)])
    tones = np.array([sum(row["tone"] == tone for row in known) + 1 for tone in ("cold", "fresh", "warm")])
    start = method.predictor.layout.probabilities(method.predictor.concept_head.bias.detach()[None])[0]
    np.testing.assert_allclose(start, [red[1] / red.sum(), *tones / tones.sum(), 0], rtol=1e-5)


def test_a_real_label_is_predicted_in_its_units_and_scored_in_standard_deviations():
    head = LabelHead(1, Label(name="price", mean=100, std=20))
    torch.nn.init.ones_(head.layers[0].weight)
    torch.nn.init.zeros_(head.layers[0].bias)
    output = head(torch.tensor([[0.5]]))
    assert (output.item(), head.loss(output, torch.tensor([150.0])).item()) == (110, 4)


@pytest.mark.parametrize(("name", "flag"), [("joint", "--concepts"), ("tram", "--privileged")])
def test_missing_side_information_is_named(name, flag):
    with pytest.raises(UserError, match=flag):
        create_method(toy.config(name), Schema(label=Label(name="y", classes=("a", "b"))))
