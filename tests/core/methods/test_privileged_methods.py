"""The losses and predictions of the methods with privileged information, against their formulas in NumPy."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

import toy
from cbm_core import UserError, load_model
from cbm_core.evaluation.probes import TRUE_CONCEPTS, layer_activations
from cbm_core.methods import method_type
from cbm_core.models.heteroscedastic import NUMBERS_AT_ONCE, HeteroscedasticHead, NoiseConfig
from cbm_core.models.privileged import PrivilegedVector
from cbm_core.plugins.registry import method_names
from cbm_core.schema import Label
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from formulas import (
    build_method,
    cross_entropy,
    head_logits,
    linear,
    privileged_one_hot,
    relu,
    row_features,
    sigmoid,
    softmax,
    total,
)

PRIVILEGED_METHODS = [name for name in method_names() if method_type(name).needs_privileged]


def tower_input(tower, features, a):
    """Return what the tower's output layer reads: [φ, h₂], or h₂ without the skip connection."""
    h2 = relu(linear(tower.second, np.hstack([features, relu(linear(tower.first, a))])))
    return np.hstack([features, h2]) if tower.skip else h2


def tower_logits(tower, features, a):
    return linear(tower.head.layers[0], tower_input(tower, features, a))


def two_layers(network, inputs):
    return linear(network[2], relu(linear(network[0], inputs)))


def assert_loss(method, batch, per_row):
    """Check that the method's total loss is the mean of the losses `per_row`."""
    assert total(method(batch)).item() == pytest.approx(per_row.mean(), rel=1e-5)


@pytest.mark.parametrize("skip", [True, False])
def test_tram(data, batch, skip):
    method = build_method(data, "tram", {"method.tower_skip": skip, "method.head_weight": 0.7})
    batch.privileged[0, 0] = -1
    with_pi = tower_logits(method.tower, row_features(method, batch), privileged_one_hot(batch.privileged))
    without = head_logits(method, batch)
    assert_loss(method, batch, cross_entropy(with_pi, batch.label) + 0.7 * cross_entropy(without, batch.label))


@pytest.mark.parametrize("name", ["tram", "het-tram", "tram-plus-plus"])
def test_trams_test_head_sends_no_gradient_into_the_backbone(data, batch, name):
    method = build_method(data, name, {"backbone.dense": 8}).train()
    backbone = method.predictor.encoder
    head = method.predictor.head
    losses = method(batch)
    losses["label"].value.backward()
    assert all(parameter.grad is None for parameter in backbone.parameters())
    assert all(parameter.grad.any() for parameter in head.parameters())
    losses["tower"].value.backward()
    assert all(parameter.grad.any() for parameter in backbone.parameters())


def test_tram_plus_plus(data, batch):
    method = build_method(data, "tram-plus-plus")
    a = np.hstack([privileged_one_hot(batch.privileged), method.tower.vector.random_part(batch.row)])
    assert a.shape[1] == 14 + 14
    with_pi = tower_logits(method.tower, row_features(method, batch), a)
    without = head_logits(method, batch)
    assert_loss(method, batch, cross_entropy(with_pi, batch.label) + 0.5 * cross_entropy(without, batch.label))


def test_random_vectors_are_fixed_normal_and_independent():
    torch.manual_seed(0)
    vector = PrivilegedVector([], 8)
    rows = torch.arange(20_000) + 10**7
    draws = vector.random_part(rows)
    assert torch.equal(vector.random_part(rows[[7, 3]]), draws[[7, 3]])
    assert stats.kstest(draws.flatten(), "norm").pvalue > 0.01
    neighbours = np.hstack([draws[1:], draws[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(16)).max() < 0.03


def test_two_step_heads_train_alone(data, batch):
    for name in ("two-step-tram", "two-step-no-pi"):
        method = build_method(data, name, {"backbone.dense": 8})
        assert_loss(method, batch, cross_entropy(head_logits(method, batch), batch.label))
        assert [p.shape for p in method.parameters() if p.requires_grad] == [(3, 8), (3,)]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("name", ["zero-imputation", "mean-imputation", "marginalisation"])
def test_imputation_and_marginalisation_replace_the_privileged_information(data, batch, name, skip):
    train = Dataset(data).samples("train").annotations
    settings = {"method.tower_skip": skip}
    trained = build_method(data, "tower", {**settings, "seed": 5})
    method = build_method(data, name, settings)
    tower = trained.predictor.tower
    features = row_features(trained, batch)
    known = privileged_one_hot(train.privileged)
    assert_loss(
        trained, batch, cross_entropy(tower_logits(tower, features, privileged_one_hot(batch.privileged)), batch.label)
    )

    method.prepare(train, {"tower": trained})
    drawn = method.predictor.vectors.numpy()
    vectors = {"zero-imputation": [np.zeros(14)], "mean-imputation": [known.mean(0)], "marginalisation": drawn}[name]
    if name == "marginalisation":
        assert len(drawn) == 1000
        assert {tuple(row) for row in drawn} == {tuple(row) for row in known}
    by_vector = [softmax(tower_logits(tower, features, np.tile(a, (len(features), 1)))) for a in vectors]
    np.testing.assert_allclose(method.row_outputs(batch).exp(), np.mean(by_vector, 0), rtol=1e-4)


@pytest.mark.parametrize("name", ["distill", "distill-no-pi", "distilled-tram"])
@pytest.mark.parametrize("weight", [0, 0.25])
def test_distillation(data, batch, name, weight):
    teacher = build_method(data, "baseline" if name == "distill-no-pi" else "tower", {"seed": 5})
    for parameter in teacher.parameters():
        parameter.data *= 3  # a more confident teacher, so that the temperature makes a difference
    method = build_method(data, name, {"method.distill_weight": weight, "method.temperature": 2})
    a = privileged_one_hot(batch.privileged)
    method.prepare(None, {"teacher": teacher})
    if name == "distill-no-pi":
        teacher_logits = head_logits(teacher, batch)
    else:
        teacher_logits = tower_logits(teacher.predictor.tower, row_features(teacher, batch), a)
    if name == "distilled-tram":
        student = tower_logits(method.tower, row_features(method, batch), a)
        head_loss = cross_entropy(head_logits(method, batch), batch.label)
    else:
        student = head_logits(method, batch)
        head_loss = 0
    soft = -(softmax(teacher_logits / 2) * np.log(softmax(student))).sum(1)
    assert_loss(method.eval(), batch, (1 - weight) * cross_entropy(student, batch.label) + weight * soft + head_loss)
    if weight == 0:
        assert total(method(batch)) == total(
            build_method(data, "tram" if name == "distilled-tram" else "baseline")(batch)
        )
    method.train()
    assert not teacher.training


def test_heteroscedastic_dropout(data, batch):
    method = build_method(data, "het-dropout", {"method.noise_penalty": 0.3})
    sigma = np.log1p(np.exp(two_layers(method.noise_scale, privileged_one_hot(batch.privileged))))
    torch.manual_seed(1)
    noisy = row_features(method, batch) * (1 + sigma * torch.randn(sigma.shape).numpy())
    torch.manual_seed(1)
    label = cross_entropy(linear(method.predictor.head.layers[0], noisy), batch.label)
    assert_loss(method, batch, label + 0.3 * (sigma**2).mean(1))
    np.testing.assert_allclose(method.row_outputs(batch).detach(), head_logits(method, batch), atol=1e-5)


def test_miml_fcn(data, batch):
    method = build_method(data, "miml-fcn", {"method.slack_weight": 0.3})
    loss = cross_entropy(head_logits(method, batch), batch.label)
    assert_loss(
        method, batch, loss + 0.3 * (loss - two_layers(method.slack, privileged_one_hot(batch.privileged))[:, 0]) ** 2
    )


def test_pi_dual(data, batch):
    method = build_method(data, "pi-dual")
    hidden = relu(linear(method.first, privileged_one_hot(batch.privileged)))
    gate = sigmoid(two_layers(method.gate, hidden))
    mixed = (1 - gate) * head_logits(method, batch) + gate * two_layers(method.noise.layers, hidden)
    assert_loss(method, batch, cross_entropy(mixed, batch.label))


def mean_probabilities(head, features):
    """Return the heteroscedastic head's softmax, averaged over its stored noise samples."""
    factors = head.config.factors
    classes = head.classes
    e, z = np.split(head.test_noise.double().numpy().T, [factors], axis=1)
    loadings = linear(head.loadings, features)
    d = np.log1p(np.exp(linear(head.scale, features))) + 1e-3
    if head.shared is None:
        correlated = np.einsum("bkr,sr->bsk", loadings.reshape(-1, classes, factors), e)
    else:
        correlated = loadings[:, None] * (e @ head.shared.weight.detach().numpy().T)
    utilities = linear(head.mean, features)[:, None] + correlated + d[:, None] * z
    return softmax(utilities / head.config.temperature).mean(1)


@pytest.mark.parametrize("shared", [False, True])
def test_heteroscedastic_losses_are_the_log_of_the_mean(data, batch, shared):
    settings = {"method.shared_factors": shared, "method.temperature": 0.5}
    alone = build_method(data, "heteroscedastic", settings)
    tram = build_method(data, "het-tram", settings)

    def loss(head, inputs):
        return -np.log(mean_probabilities(head, inputs)[np.arange(len(inputs)), batch.label])

    assert_loss(alone, batch, loss(alone.predictor.head, row_features(alone, batch)))
    features = row_features(tram, batch)
    with_pi = loss(tram.tower.head, tower_input(tram.tower, features, privileged_one_hot(batch.privileged)))
    assert_loss(tram, batch, with_pi + loss(tram.predictor.head, features))


def noisy_head(**settings):
    torch.manual_seed(0)
    return HeteroscedasticHead(6, Label(name="y", classes=tuple("abcde")), NoiseConfig(name="", **settings))


def test_the_heteroscedastic_head_with_no_noise_is_a_tempered_softmax():
    head = noisy_head(temperature=1.5)
    features = torch.randn(4, 6)
    for layer, bias in ((head.loadings, 0), (head.scale, -50)):
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.constant_(layer.bias, bias)
    np.testing.assert_allclose(
        head(features).exp().detach(), softmax(linear(head.mean, features.numpy()) / 1.5), atol=1e-4
    )


def test_the_heteroscedastic_head_is_seeded_at_test_and_not_in_training():
    head = noisy_head()
    features = torch.randn(4, 6)
    assert not torch.equal(head(features), head(features))
    torch.testing.assert_close(head.eval()(features)[2:3], head(features[2:3]))


@pytest.mark.parametrize("shared", [False, True])
def test_computing_in_chunks_changes_no_gradient(monkeypatch, shared):
    def gradients():
        head = noisy_head(shared_factors=shared)
        (head(torch.randn(7, 6)) * torch.randn(7, 5)).sum().backward()
        return [parameter.grad for parameter in head.parameters()]

    whole = gradients()
    monkeypatch.setitem(NUMBERS_AT_ONCE, "cpu", 10_000)
    torch.testing.assert_close(gradients(), whole)


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_heteroscedastic_head_takes_under_a_gigabyte_at_imagenets_size():
    program = """
import re, torch
from cbm_core.models.heteroscedastic import HeteroscedasticHead, NoiseConfig
from cbm_core.schema import Label
def kilobytes(name): return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
label = Label(name="y", classes=tuple(map(str, range(1000))))
head = HeteroscedasticHead(2048, label, NoiseConfig(name="", factors=15))
head(torch.randn(256, 2048, requires_grad=True))[:, 0].sum().backward()
print(kilobytes("VmHWM") - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) * 1024 < 1e9


@pytest.mark.parametrize("name", [*PRIVILEGED_METHODS, "heteroscedastic", "distill-no-pi", "two-step-no-pi"])
def test_a_saved_model_predicts_from_the_image_alone(data, tmp_path, name):
    metrics = toy.train_here(toy.config(name, {**toy.FP32, "epochs": 1, "checkpoint_seconds": 60}), data, tmp_path)
    (test,) = Loader(data, "test", image_size=16)
    logits = load_model(tmp_path).predictor(test.image).label.detach().numpy()
    assert cross_entropy(logits, test.label).mean() == pytest.approx(metrics["test"]["nll"], rel=1e-4)


@pytest.fixture(scope="module")
def measurements(tmp_path_factory):
    """One annotator reads far too high. Val and test have annotators whom training never saw."""
    folder = tmp_path_factory.mktemp("real")
    rows = toy.rich_rows(train=96)
    toy.write_table(folder / "source", rows)
    for row in rows:
        row["label"] = 100 + 10 * toy.CLASSES.index(row["label"]) + 8 * (row["annotator"] == 3)
        row["annotator"] = row["annotator"] if row["split"] == "train" else "newcomer"
    return toy.packed(folder, rows, split="split", privileged=["annotator"], regression=True)


@pytest.mark.full
@pytest.mark.parametrize("name", ["baseline", "tram", "pi-dual", "marginalisation"])
def test_each_method_learns_a_real_label_from_a_biased_annotator(measurements, tmp_path, name):
    settings = {"epochs": 15, "augment": "flip", "optimizer.lr": 0.003, "checkpoint_seconds": 60}
    config = toy.config(name, {**toy.FP32, **toy.CHOOSING_ON_VAL, **settings})
    assert toy.train_here(config, measurements, tmp_path)["test"]["rmse"] < 4.5  # the mean alone errs by 8


@pytest.mark.parametrize("name", ["het-tram", "heteroscedastic", "distill", "distilled-tram"])
def test_methods_of_probabilities_refuse_a_real_label(measurements, name):
    with pytest.raises(UserError, match="needs class labels"):
        build_method(measurements, name)


@pytest.mark.parametrize("name", ["zero-imputation", "marginalisation"])
def test_probes_leave_out_the_layers_that_read_privileged_information(data, batch, name):
    assert [*layer_activations(build_method(data, name).predictor, batch)][-2:] == ["features", TRUE_CONCEPTS]


@pytest.mark.parametrize("name", ["tram-plus-plus", "pi-dual", "het-dropout", "miml-fcn"])
def test_looking_up_a_wide_column_is_multiplying_its_one_hot(data, batch, monkeypatch, name):
    method = build_method(data, name, {"method.random_size": 3} if name == "pi-dual" else {})
    results = []
    batch.privileged[::3, 0] = -1
    for widest in (1024, 0):
        monkeypatch.setattr("cbm_core.models.privileged.WIDEST_ONE_HOT", widest)
        torch.manual_seed(0)
        loss = sum(term.value for term in method(batch).values())
        results.append([loss, *torch.autograd.grad(loss, [p for p in method.parameters() if p.requires_grad])])
    torch.testing.assert_close(*results)
