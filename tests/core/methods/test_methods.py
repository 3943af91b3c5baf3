"""The losses of the baseline and the concept methods, against their formulas in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.autograd.functional import jacobian

import toy
from cbm_core import UserError
from cbm_core.models.heads import LabelHead, label_loss
from cbm_core.saved.model import create_method
from cbm_core.schema import Label, Schema
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from formulas import build_method, cross_entropy, linear, row_features, sigmoid, total


def test_baseline_averages_over_annotation_rows(data, batch):
    method = build_method(data, "baseline")
    assert len(batch.label) > len(batch)
    expected = cross_entropy(linear(method.predictor.head.layers[0], row_features(method, batch)), batch.label)
    assert total(method(batch)).item() == pytest.approx(expected.mean(), rel=1e-5)


def probabilities(units):
    """Return the probabilities of the toy data's five units: is_red, the three tones, and the real level."""
    tones = np.exp(units[:, 1:4])
    return np.column_stack([sigmoid(units[:, 0]), tones / tones.sum(1)[:, None], units[:, 4]])


def true_units(batch):
    """Return the true value of each of the five units, with NaN where it is missing."""
    is_red, tone, level = batch.concepts.numpy().T
    return np.column_stack([is_red, np.where(np.isnan(tone)[:, None], np.nan, tone[:, None] == np.arange(3)), level])


def summed_concept_loss(units, batch, imbalance="none"):
    """Return Σ_j L_j for the logits `units`."""
    is_red, tone, level = batch.concepts.numpy().T
    reds = [row["is_red"] for row in toy.rich_rows() if row["split"] == "train"]
    ratio = reds.count(0) / reds.count(1)
    positive, negative = {"none": (1, 1), "positives": (ratio, 1), "whole": (ratio, ratio)}[imbalance]
    p = sigmoid(units[:, 0])
    has_tone = ~np.isnan(tone)
    return (
        np.nanmean(-positive * is_red * np.log(p) - negative * (1 - is_red) * np.log(1 - p))
        + cross_entropy(units[has_tone, 1:4], tone[has_tone]).mean()
        + np.nanmean((units[:, 4] - level) ** 2)
    )


def label_loss_on(method, inputs, batch):
    """Return the mean cross-entropy of the method's linear label head on `inputs`."""
    return cross_entropy(linear(method.predictor.head.layers[0], inputs), batch.label).mean()


@pytest.mark.parametrize("connection", ["logits", "probabilities"])
@pytest.mark.parametrize("imbalance", ["none", "positives", "whole"])
def test_joint_follows_its_formula(data, batch, connection, imbalance):
    method = build_method(
        data, "joint", {"method": {"concept_weight": 0.7, "connection": connection, "imbalance": imbalance}}
    )
    method.prepare(Dataset(data).samples("train").annotations, {})
    units = linear(method.predictor.concept_head, row_features(method, batch))
    label = label_loss_on(method, units if connection == "logits" else probabilities(units), batch)
    expected = (label + 0.7 * summed_concept_loss(units, batch, imbalance)) / (1 + 0.7 * 3)
    assert total(method(batch)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["standard", "sequential", "multitask", "concepts"])
def test_other_methods_with_a_linear_concept_head(data, batch, name):
    method = build_method(data, name)
    features = row_features(method, batch)
    units = linear(method.predictor.concept_head, features)
    if name == "concepts":
        expected = summed_concept_loss(units, batch) / 3
    elif name == "multitask":
        expected = (label_loss_on(method, features, batch) + 0.1 * summed_concept_loss(units, batch)) / 1.3
    else:
        expected = label_loss_on(method, units, batch)
    assert total(method(batch)).item() == pytest.approx(expected, rel=1e-5)


def test_independent_trains_on_the_truth_and_predicts_from_probabilities(data, batch):
    method = build_method(data, "independent")
    truth = true_units(batch)
    inputs = np.where(np.isnan(truth), [1 / 2, 1 / 3, 1 / 3, 1 / 3, 0], truth)  # the prior, before any counting
    blind = replace(batch, image=batch.image * 0)
    assert total(method(blind)).item() == pytest.approx(label_loss_on(method, inputs, batch), rel=1e-5)
    predicted = probabilities(linear(method.predictor.concept_head, row_features(method, batch)))
    output = method.predictor(batch.image).label[batch.owner].detach()
    np.testing.assert_allclose(output, linear(method.predictor.head.layers[0], predicted), atol=1e-5)


@pytest.mark.parametrize("rate", [0, 1])
def test_cem_follows_its_formula(data, batch, rate):
    method = build_method(data, "cem", {"method.intervention_rate": rate})
    pairs = linear(method.predictor.embed, row_features(method, batch)).reshape(-1, 5, 32)
    pairs = np.maximum(pairs, 0.01 * pairs)
    units = linear(method.predictor.score, pairs)[..., 0]
    p = np.where(np.isnan(true_units(batch)) | (rate == 0), probabilities(units), true_units(batch))[..., None]
    mixed = (p * pairs[..., :16] + (1 - p) * pairs[..., 16:]).reshape(-1, 5 * 16)
    expected = (label_loss_on(method, mixed, batch) + 0.1 * summed_concept_loss(units, batch)) / 1.3
    assert total(method(batch)).item() == pytest.approx(expected, rel=1e-5)


def test_intcem_with_its_questions_fixed(data, batch, monkeypatch):
    """The policy is set to ask for the tone, and then for is_red."""
    method = build_method(data, "intcem", {"method": {"intervention_rate": 0, "questions": 2, "discount": 1.5}})
    model = method.predictor
    order = np.array([30.0, 60, 0])
    model.policy_scores.weight.data.zero_()
    model.policy_scores.bias.data = torch.tensor(order).float()
    monkeypatch.setattr(torch, "randint", lambda low, high, size, device: torch.full(size, 2))
    state = model.concepts(batch.per_row(model.encoder(batch.image)))

    def losses(*asked):
        inputs = batch.concepts.where(torch.tensor([j in asked for j in range(3)]), torch.nan)
        return cross_entropy(model.label(state, inputs).detach().double().numpy(), batch.label)

    first = np.argmin([losses(j) for j in range(3)], 0)  # each row's best first question
    second = 2 * np.argmin([losses(1, 0), losses(1, 2)], 0)  # and its best question after the tone
    found = method(batch)
    assert found["label"].value.item() == pytest.approx(np.mean(losses() + 2.25 * losses(1, 0)) / 3.25, rel=1e-5)
    assert found["policy"].value.item() == pytest.approx(np.mean(60 - order[first] + 30 - order[second]) / 2, rel=1e-4)


@pytest.mark.parametrize("frozen", [False, True])
def test_senn_against_explicit_jacobians(data, batch, frozen):
    method = build_method(data, "senn", {"method.concepts": 4, "backbone.frozen": frozen})
    model = method.predictor
    batch = batch.slice(0, 3)
    inputs = model.encoder(batch.image) if frozen else batch.image / 255
    per_image = []
    for x in inputs.detach().split(1):
        h = model.concept_layer(x if frozen else model.encoder(x))
        theta = model.relevance_layer(x if frozen else model.relevance_encoder(x)).view(3, 4)
        logits = theta @ h[0]
        j_h, _, j_f = jacobian(model.explain, x)
        gap = j_f[0, logits.argmax()].flatten() - theta[logits.argmax()] @ j_h[0].flatten(1)
        rebuilt = method.decoder(h) if frozen else method.decoder(h, 16)
        per_image.append([*logits.tolist(), ((rebuilt - x) ** 2).mean().item(), gap.norm().item()])
    rows = np.array(per_image)[batch.owner]
    weight = batch.row_weight.numpy()
    expected = [cross_entropy(rows[:, :3], batch.label) @ weight, rows[:, 3] @ weight, rows[:, 4] @ weight]
    assert [loss.value.item() for loss in method(batch).values()] == pytest.approx(expected, rel=1e-3)


@pytest.mark.full
def test_inceptions_tower_has_its_own_concept_head_and_shares_the_label_head(data):
    backbone = {"name": "inception_v3", "pretrained": False, "auxiliary_weight": 0.4}
    method = build_method(data, "joint", {"backbone": backbone, "image_size": 299})
    method.train()  # random weights overflow without batch statistics
    method.predictor.encoder.network.head_drop.eval()
    batch = next(iter(Loader(data, batch_size=4, image_size=299)))
    with torch.no_grad():
        towers = method.predictor.encoder.with_auxiliary(batch.image)
        loss = total(method(batch)).item()
    heads = method.predictor.concept_head, method.auxiliary
    units = [linear(head, tower.double().numpy()[batch.owner]) for head, tower in zip(heads, towers, strict=True)]
    assert [tower.shape[1] for tower in towers] == [2048, 768]
    main, auxiliary = ((label_loss_on(method, u, batch) + 0.1 * summed_concept_loss(u, batch)) / 1.3 for u in units)
    assert loss == pytest.approx(main + 0.4 * auxiliary, rel=1e-4)


def test_a_batch_with_only_blank_concepts_gives_no_nan(data, batch):
    method = build_method(data, "joint").train()
    blank = replace(batch, concepts=batch.concepts * torch.nan, concept_weight=batch.concept_weight * 0)
    losses = method(blank)
    total(losses).backward()
    assert losses["concept"].value == 0
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters())


@pytest.mark.parametrize(
    "name",
    [
        "baseline",
        "joint",
        "tram",
        "multitask",
        "concepts",
        "sequential",
        "independent",
        "senn",
        "het-tram",
        "pi-dual",
        "miml-fcn",
        "tram-plus-plus",
        "tower",
    ],
)
def test_the_parts_of_a_batch_add_up_to_the_whole(data, batch, name):
    method = build_method(data, name)
    batch = batch.slice(0, 8)
    assert len(batch.label) > len(batch)
    parts = batch.split(10)
    assert min(map(len, parts)) == 0
    assert sum(total(method(part)) for part in parts).item() == pytest.approx(total(method(batch)).item(), rel=1e-5)


def test_concept_biases_start_at_the_training_frequencies(data):
    method = build_method(data, "joint")
    known = [row for row in toy.rich_rows() if row["split"] == "train"]
    method.prepare(Dataset(data).samples("train").annotations, {})
    red = np.array([sum(row["is_red"] == value for row in known) + 1 for value in (0, 1)])
    tones = np.array([sum(row["tone"] == tone for row in known) + 1 for tone in ("cold", "fresh", "warm")])
    start = method.predictor.layout.probabilities(method.predictor.concept_head.bias.detach()[None])[0]
    np.testing.assert_allclose(start, [red[1] / red.sum(), *tones / tones.sum(), 0], rtol=1e-5)


def test_a_real_label_is_predicted_in_its_units_and_scored_in_standard_deviations(batch):
    head = LabelHead(1, Label(name="price", mean=100, std=20))
    torch.nn.init.ones_(head.layers[0].weight)
    torch.nn.init.zeros_(head.layers[0].bias)
    output = head(torch.tensor([[0.5]]))
    assert output.item() == 110
    one_row = replace(batch, label=torch.tensor([150.0]), row_weight=torch.ones(1))
    assert label_loss(head.label, output, one_row).item() == 4


@pytest.mark.parametrize(("name", "flag"), [("joint", "--concepts"), ("tram", "--privileged")])
def test_missing_side_information_is_named(name, flag):
    with pytest.raises(UserError, match=flag):
        create_method(toy.config(name), Schema(label=Label(name="y", classes=("a", "b"))))
