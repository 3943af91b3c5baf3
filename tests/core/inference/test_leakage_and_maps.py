"""Leakage, confusion and maps, on models whose workings are known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix

import toy
from cbm_core import UserError
from cbm_core.evaluation.leakage import leakage_verdict, measure_leakage
from cbm_core.inference.concept_maps import ConceptMaps
from cbm_core.models.method import EncodedRows
from cbm_core.saved.model import create_method
from cbm_core.schema import Concept, Label, Schema
from cbm_jobs import evaluate, leakage, predict
from cbm_shards.format.dataset import Dataset

SCHEMA = Schema(
    label=Label(name="y", classes=("a", "b")),
    concepts=(Concept(name="cause", kind="binary", group="cause"), Concept(name="other", kind="binary", group="other")),
)


@pytest.mark.parametrize(
    ("weights", "bias", "verdict", "rounded", "swapped"),
    [([10, 0], -5, "yes", 1, 1), ([0, 10], -8, "no", 0.5, 0.5)],
)
def test_the_verdict_says_whether_the_label_follows_its_concept(weights, bias, verdict, rounded, swapped):
    """The label equals the first concept. The second is read as present in all images, a little more surely in b."""
    torch.manual_seed(0)
    predictor = create_method(toy.config("joint", {"method.connection": "probabilities"}), SCHEMA).predictor
    predictor.concept_head = torch.nn.Identity()
    predictor.head.layers[0].weight.data = torch.tensor([[0.0, 0], weights])
    predictor.head.layers[0].bias.data = torch.tensor([0.0, bias])
    label = torch.arange(2000) % 2
    features = torch.stack([0.01 + 0.98 * label, 0.7 + 0.2 * label], 1).logit()
    rows = EncodedRows(features, label, torch.stack([label, torch.randint(2, (2000,))], 1).float())
    found = measure_leakage(predictor, rows, rows, rows, seed=0)
    expected = {"as_predicted": 1, "rounded": rounded, "true": swapped, "swapped": swapped, "chance": 0.5}
    assert found["figures"] == pytest.approx({**expected, "new_head_on_true": 1, "new_head_on_random": 1}, abs=0.04)
    assert found["verdict"] == verdict


def test_embeddings_that_carry_the_label_pass_every_test_but_the_swap():
    predictor = create_method(toy.config("cem", {"method.embedding_size": 1}), SCHEMA).predictor
    predictor.embed = torch.nn.Identity()  # so all four embeddings are the label
    predictor.head.layers[0].weight.data = torch.tensor([[0.0, 0], [5, 5]])
    predictor.head.layers[0].bias.data = torch.tensor([0.0, -5])
    label = torch.arange(2000) % 2
    rows = EncodedRows(label[:, None].expand(-1, 4).float(), label, label[:, None].expand(-1, 2).float())
    found = measure_leakage(predictor, rows, None, rows, seed=0)
    assert [found["figures"][name] for name in ("rounded", "true", "swapped")] == pytest.approx([1, 1, 0.5], abs=0.04)
    assert found["verdict"] == "no"


def test_what_counts_as_partly():
    figures = {"as_predicted": 0.9, "rounded": 0.9, "swapped": 1.0, "new_head_on_true": 1.0, "chance": 0.5}
    figures["new_head_on_random"] = 0.7
    assert leakage_verdict(figures, False)["verdict"] == "yes"
    assert leakage_verdict(figures | {"rounded": 0.7}, False) == {
        "verdict": "partly",
        "reason": "rounding",
        "follows": 1,
        "kept": pytest.approx(0.5),
        "random": pytest.approx(0.5),
    }
    assert leakage_verdict(figures | {"swapped": 0.85}, False)["verdict"] == "partly"
    assert leakage_verdict(figures | {"swapped": 0.6, "new_head_on_true": 0.6}, False)["verdict"] == "no"
    errors = {
        "as_predicted": 1.0,
        "rounded": 1.0,
        "swapped": 1.5,
        "new_head_on_true": 1.0,
        "chance": 2.0,
        "new_head_on_random": 2.0,
    }
    assert leakage_verdict(errors, True)["follows"] == pytest.approx((4 - 2.25) / (4 - 1))


def test_leakage_and_confusion_agree_with_predict_on_a_trained_model(data, tmp_path):
    test = toy.train_here(toy.config("independent", {"epochs": 1, **toy.FP32}), data, tmp_path)["test"]
    found = leakage(tmp_path, data=data, quiet=True)
    assert found["figures"]["as_predicted"] == pytest.approx(test["accuracy"])
    assert f"{test['accuracy']:.1%}" in found["sentence"]

    per_class = evaluate(tmp_path, data, per_class=True, quiet=True)["per_class"]
    results = predict(tmp_path, data=data)
    rows = [row for row in toy.rich_rows() if row["split"] == "test"]
    tones = [max(result["concepts"]["tone"], key=result["concepts"]["tone"].get) for result in results]
    reds = [["no", "yes"][result["concepts"]["is_red"] > 0.5] for result in results]
    assert list(per_class["concepts"]) == ["is_red", "tone"]
    for matrix, truth, predicted in [
        (per_class["label"], [row["label"] for row in rows], [result["label"] for result in results]),
        (per_class["concepts"]["tone"], [row["tone"] for row in rows], tones),
        (per_class["concepts"]["is_red"], [{0: "no", 1: "yes"}.get(row["is_red"], "") for row in rows], reds),
    ]:
        expected = confusion_matrix(truth, predicted, labels=list(matrix))
        assert [[row["predicted"].get(name, 0) for name in matrix] for row in matrix.values()] == expected.tolist()
        assert [row["recall"] for row in matrix.values()] == pytest.approx(expected.diagonal() / expected.sum(1))
    assert len(list(tmp_path.glob("analyses/confusion-test*"))) == 3


def concept_network(data, backbone, size):
    settings = {"backbone.name": backbone, "backbone.pretrained": False, "image_size": size}
    schema = Dataset(data).schema
    return create_method(toy.config("concepts", settings), schema).predictor.eval(), schema


def test_after_average_pooling_a_map_is_the_class_activation_map(data):
    (predictor, schema) = concept_network(data, "resnet10t", 96)
    pixels = torch.rand(5, 3, 96, 96)
    maps = ConceptMaps(predictor, schema, 96)(pixels)
    encoder = predictor.encoder
    activations = encoder.network.forward_features((pixels - encoder.pixel_mean) / encoder.pixel_std)
    units = F.conv2d(activations, predictor.concept_head.weight[..., None, None])
    likeliest = predictor(pixels).concept_logits[:, 1:4].argmax(1)
    raw = torch.stack([units[:, 0], units[torch.arange(5), 1 + likeliest] - units[:, 1:4].mean(1), units[:, 4]], 1)
    above = (raw - raw.mean((2, 3), keepdim=True)).relu()
    np.testing.assert_allclose(maps, above / above.amax((2, 3), keepdim=True), atol=2e-3)


@pytest.mark.parametrize(
    ("backbone", "size", "side"),
    [
        ("small-cnn", 32, 4),
        ("test_vit", 64, 4),
        ("test_vit3", 80, 5),
        ("test_convnext", 64, 2),
        pytest.param("swin_tiny_patch4_window7_224", 96, 3, marks=pytest.mark.full),
    ],
)
def test_each_kind_of_backbone_has_a_layer_to_map(data, backbone, size, side):
    predictor, schema = concept_network(data, backbone, size)
    pixels = torch.rand(2, 3, size, size)
    mapper = ConceptMaps(predictor, schema, size)
    before = predictor(pixels).concept_logits
    maps = mapper(pixels)
    assert maps.shape == (2, 3, side, side)
    assert (maps.amax((2, 3)) == 1).all()
    torch.testing.assert_close(mapper(pixels[1:]), maps[1:], atol=1e-3, rtol=0)
    assert predictor(pixels).concept_logits.equal(before)


def test_a_backbone_without_positions_says_so(data):
    predictor, schema = concept_network(data, "small-cnn", 16)
    predictor.encoder.network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 64))
    with pytest.raises(UserError, match="no layer with positions"):
        ConceptMaps(predictor, schema, 16)
