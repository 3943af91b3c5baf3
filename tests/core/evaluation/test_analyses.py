"""Interventions, concept metrics, probes and the theory, against values known in advance."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, roc_auc_score

import toy
from cbm_core import UserError
from cbm_core.answers import intervention_curves as interventions
from cbm_core.answers.answer_model import ConceptAnswers
from cbm_core.answers.intervention_curves import AnsweredRows, Interventions, expert_answers, warning_if_answers_harm
from cbm_core.evaluation.concept_metrics import score_concepts
from cbm_core.evaluation.probes import TRUE_CONCEPTS, layer_activations, probe_layer
from cbm_core.inference.explanations import explain
from cbm_core.models.concepts import ConceptLayout
from cbm_core.saved.model import create_method
from cbm_core.schema import Concept, Label, Schema
from cbm_jobs.studies.cbm_theory import LinearSetting
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

NAN = float("nan")


def concepts(*kinds, groups=None):
    """Return concepts c0, c1, ... of these kinds. `groups` has a letter for each concept's group."""
    categories = {"categorical": ("a", "b", "c")}
    return tuple(
        Concept(name=f"c{j}", kind=kind, group=(groups or "pqrs")[j], categories=categories.get(kind, ()))
        for j, kind in enumerate(kinds)
    )


def summing_model(schema, weights, connection):
    """Its first features are its concept logits, and its real label a weighted sum of the bottleneck."""
    model = create_method(toy.config("joint", {"method.connection": connection}), schema).predictor
    model.concept_head = torch.nn.Identity()
    model.head.layers[0].weight.data, model.head.layers[0].bias.data = torch.tensor([weights]), torch.zeros(1)
    return model


def test_what_a_corrected_concept_gives_the_label_head():
    schema = Schema(label=Label(name="y"), concepts=concepts("binary", "categorical", "real"))
    corrections = torch.tensor([[1, NAN, NAN], [0, NAN, NAN], [NAN, 2, NAN], [NAN, NAN, -1.5]])
    inputs = {}
    for connection in ("logits", "probabilities"):
        model = summing_model(schema, [1.0] * 5, connection)
        model.head = torch.nn.Identity()
        model.calibrate(torch.linspace(-10, 10, 101)[:, None].expand(-1, 5), torch.full((101, 3), torch.nan))
        inputs[connection] = model.label(model.concepts(torch.zeros(4, 5)), corrections)
    by_logits = [[9, 0, 0, 0, 0], [-9, 0, 0, 0, 0], [0, -9, -9, 9, 0], [0, 0, 0, 0, -1.5]]
    t = 1 / 3
    by_probabilities = [[1, t, t, t, 0], [0, t, t, t, 0], [0.5, 0, 0, 1, 0], [0.5, t, t, t, -1.5]]
    np.testing.assert_allclose(inputs["logits"], by_logits, atol=1e-5)
    np.testing.assert_allclose(inputs["probabilities"], by_probabilities, atol=1e-5)


def test_a_value_rarer_than_the_percentile_gets_its_median():
    model = summing_model(Schema(label=Label(name="y"), concepts=concepts("binary", "binary")), [1.0, 1.0], "logits")
    logits = torch.cat([torch.linspace(-10, -9, 97), torch.tensor([2.0, 3, 8])])[:, None] * torch.tensor([1, -1])
    model.calibrate(logits, (logits > 0).float())
    assert model.present_logit[0] == 3
    assert model.absent_logit[1] == -3
    assert model.absent_logit[0] == pytest.approx(np.percentile(logits[:, 0], 5))


def test_policies_on_a_model_whose_curve_is_known():
    schema = Schema(label=Label(name="y"), concepts=concepts(*["binary"] * 4, groups="ppqr"))
    model = summing_model(schema, [1.0, 1.0, 8.0, 4.0], "probabilities")
    predicted = torch.tensor([[0.99, 0.6, 0.9, 0.2]]).expand(400, -1)  # all are true: errors of 0.41, 0.8 and 3.2
    study = Interventions(
        model, schema, AnsweredRows(predicted.logit(), torch.full((400,), 14.0), ConceptAnswers(torch.ones(400, 4)))
    )

    def errors(orders):
        return [point["mae"] for point in study.curve(iter(orders))]

    assert errors([study.most_helpful_first()]) == pytest.approx([4.41, 1.21, 0.41, 0], abs=1e-4)
    assert errors([study.most_uncertain_first()]) == pytest.approx([4.41, 4.0, 0.8, 0], abs=1e-4)
    assert errors(study.random_orders(10, seed=0)) == pytest.approx([4.41, 2.94, 1.47, 0], abs=0.07)


MIXED = (
    *concepts("categorical", "binary", "real", "categorical", groups="pqpr"),
    Concept(name="two", kind="categorical", group="q", categories=("a", "b")),
)
HEADS = [("joint", {}), ("joint", {"method.connection": "probabilities", "method.hidden": [5]}), ("cem", {})]


def mixed_model(name, settings):
    """Return the schema of `MIXED`, a model for it with a random label head, and features for 23 images."""
    schema = Schema(label=Label(name="y", classes=("a", "b", "c")), concepts=MIXED)
    model = create_method(toy.config(name, settings), schema).predictor.requires_grad_(False)
    torch.manual_seed(0)
    for tensor in [
        *model.head.parameters(),
        *(buffer for key, buffer in model.named_buffers() if key.endswith("_logit")),
    ]:
        tensor.normal_()
    return schema, model, torch.randn(23, model.encoder.width)


@pytest.mark.parametrize(("name", "settings"), HEADS)
def test_a_curve_is_what_running_the_whole_head_at_each_point_gives(monkeypatch, name, settings):
    monkeypatch.setattr(interventions, "NUMBERS_AT_ONCE", 400)
    schema, model, features = mixed_model(name, settings)
    answers, label = torch.randint(2, (23, 5)).float().where(torch.rand(23, 5) < 0.8, NAN), torch.randint(3, (23,))
    study = Interventions(model, schema, AnsweredRows(features, label, ConceptAnswers(answers)))
    (turns,) = study.random_orders(1, seed=0)
    for count, point in enumerate(study.curve(iter([turns]))):
        output = model.label(model.concepts(features), answers.where(turns[:, [0, 1, 0, 2, 1]] < count, NAN))
        assert point["nll"] == pytest.approx(F.cross_entropy(output, label).item(), rel=1e-5)
        assert point["accuracy"] == pytest.approx((output.argmax(1) == label).double().mean().item())


@pytest.mark.parametrize(("name", "settings"), HEADS)
def test_an_explanation_is_what_running_the_whole_head_for_each_value_gives(name, settings):
    schema, model, features = mixed_model(name, settings)
    state, given = model.concepts(features[:1]), torch.tensor([[NAN, 1, NAN, 2, NAN]])
    actual, found = model.label(state, given)[0], explain(model, schema, state, given).contributions
    for position, count in enumerate([3, 2, 1, 3, 2]):
        tried = [given.index_fill(1, torch.tensor([position]), value) for value in range(count)]
        change = actual - torch.cat([model.label(state, corrections) for corrections in tried]).mean(0)
        assert found[MIXED[position].name] == pytest.approx((change[actual.argmax()] - change.mean()).item(), abs=1e-4)


def test_categorical_concepts_of_several_widths():
    layout, logits, values = ConceptLayout(MIXED), torch.randn(1, 10), torch.tensor([[2, 1, 0.5, NAN, 0]])
    first, binary, real, second, two = logits[0].split([3, 1, 1, 3, 2])
    chances = torch.cat([first.softmax(0), binary.sigmoid(), real, second.softmax(0), two.softmax(0)])
    torch.testing.assert_close(layout.probabilities(logits)[0], chances)
    torch.testing.assert_close(layout.loss(logits, values)[0, [0, 1, 4]], -chances[[2, 3, 8]].log())
    np.testing.assert_array_equal(layout.as_units(values)[0], [0, 0, 1, 1, 0.5, NAN, NAN, NAN, 1, 0])


def test_real_concepts_have_no_uncertain_order():
    schema = Schema(label=Label(name="y"), concepts=concepts("real"))
    study = Interventions(summing_model(schema, [1.0], "logits"), schema, AnsweredRows(*[torch.zeros(1, 1)] * 3))
    with pytest.raises(UserError, match="--policy fixed"):
        study.most_uncertain_first()


@pytest.mark.parametrize(("invisible", "expected"), [("zero", [0, 1]), ("skip", [NAN, 1]), ("truth", [1, 1])])
def test_invisible_concepts(invisible, expected):
    np.testing.assert_array_equal(expert_answers(torch.ones(2), torch.tensor([True, False]), invisible), expected)


@pytest.mark.parametrize(
    ("metric", "values", "warns"),
    [
        ("accuracy", [0.8, 0.6, 0.1], True),
        ("accuracy", [0.8, 0.7, 0.9], True),
        ("accuracy", [0.8, 0.799, 0.9], False),
        ("accuracy", [0.8, 0.78, 0.9], False),
        ("accuracy", [0.8, 0.8, 0.79], True),
        ("rmse", [0.5, 0.4, 0.6], True),
        ("rmse", [0.5, 0.4, 0.2], False),
    ],
)
def test_a_curve_that_falls_draws_a_warning(metric, values, warns):
    assert (
        bool(warning_if_answers_harm([{"groups": n, metric: value} for n, value in enumerate(values)], rows=1000))
        == warns
    )


def test_f1_and_auc_are_scikit_learns():
    random = np.random.default_rng(0)
    truth = np.column_stack([random.integers(0, 2, 90), random.integers(0, 3, 90), np.zeros(90)]).astype(np.float32)
    logits = random.normal(size=(90, 5)) + np.column_stack(
        [truth[:, 0], np.eye(3)[truth[:, 1].astype(int)], truth[:, 2] - 9]
    )
    logits[:, 0] = logits[:, 0].round()  # ties
    truth[80:] = NAN
    scores = score_concepts(torch.tensor(logits), torch.tensor(truth), concepts("binary", "categorical", "binary"))
    (binary, category, _), logits = truth[:80].T, logits[:80]
    softmax = torch.tensor(logits[:, 1:4]).softmax(1).numpy()
    assert [scores["c0"]["f1"], scores["c0"]["auc"], scores["c1"]["f1"], scores["c1"]["auc"]] == pytest.approx(
        [
            f1_score(binary, logits[:, 0] > 0),
            roc_auc_score(binary, logits[:, 0]),
            f1_score(category, softmax.argmax(1), average="macro"),
            roc_auc_score(category, softmax, multi_class="ovr"),
        ]
    )
    assert scores["c0"]["macro_f1"] == pytest.approx(f1_score(binary, logits[:, 0] > 0, average="macro"))
    assert scores["c1"]["macro_f1"] == scores["c1"]["f1"]
    assert scores["c2"] == {"count": 80, "error": 0, "macro_f1": 1}  # never true and never predicted: no F1, no AUC


def test_macro_f1_does_not_depend_on_how_a_concept_is_spelled():
    logits, truth = torch.tensor([[2.0], [1], [-1], [-1], [-3]]), torch.tensor([[1.0], [0], [0], [0], [0]])
    worded = Concept(name="c0", kind="categorical", group="p", categories=("big", "small"))
    as_binary = score_concepts(logits, truth, concepts("binary"))["c0"]
    as_words = score_concepts(torch.cat([logits, 0 * logits], 1), 1 - truth, [worded])["c0"]
    assert as_binary["macro_f1"] == as_words["macro_f1"] == pytest.approx((2 / 3 + 6 / 7) / 2)


def test_a_probe_finds_what_a_layer_holds_and_nothing_where_it_holds_nothing():
    def split(count, seed):
        informative, noise = torch.randn(2, count, 6, generator=torch.Generator().manual_seed(seed))
        truth = torch.stack([(informative[:, 0] > informative[:, 1]).float(), informative[:, 2]], 1)
        truth[::7] = NAN
        return {"informative": 100 * informative + 5, "noise": noise, TRUE_CONCEPTS: truth}

    splits = {"train": split(600, 0), "val": split(200, 1), "test": split(600, 2)}
    good, bad = (probe_layer(name, splits, concepts("binary", "real"))["test"] for name in ("informative", "noise"))
    assert good["concept_error"] == pytest.approx(0, abs=0.03)
    assert good["concept_rmse"] == pytest.approx(0, abs=0.03)
    assert bad["concept_error"] == pytest.approx(0.5, abs=0.08)
    assert bad["concept_rmse"] == pytest.approx(1, abs=0.08)


RESNET_BLOCKS = {f"backbone.layer{n}.{block}": 32 * 2**n for n in (1, 2, 3, 4) for block in (0, 1)}


@pytest.mark.parametrize(
    ("name", "settings", "heads"),
    [
        ("standard", {"method.hidden": [7]}, {"concept_head": 5, "head.layers.0": 7, "head.layers.2": 3}),
        ("senn", {}, {"concept_layer": 10, "relevance_layer": 30}),
        ("baseline", {}, {"head.layers.0": 3}),
    ],
)
def test_probes_follow_each_block_and_each_fully_connected_layer(data, name, settings, heads):
    config = toy.config(name, {"backbone.name": "resnet18", "backbone.pretrained": False, **settings})
    batch = next(iter(Loader(data, batch_size=6, image_size=16)))
    found = layer_activations(create_method(config, Dataset(data).schema).predictor.eval(), batch)
    widths = {**RESNET_BLOCKS, "features": 512, **heads, TRUE_CONCEPTS: 3}
    assert {layer: tuple(x.shape) for layer, x in found.items()} == {
        k: (len(batch.label), v) for k, v in widths.items()
    }


def test_the_simulation_matches_lemmas_1_and_2_and_not_the_misprint():
    independent, standard = LinearSetting().simulate(30, 14)
    assert independent["closed_form"] == pytest.approx(17.53, abs=0.005)
    assert independent["as_printed"] == pytest.approx(11.31, abs=0.005)
    assert standard["closed_form"] == pytest.approx(5 + 20 * 5 / 9)
    other = LinearSetting(d=6, k=2, sigma_x=2, sigma_c=0.5, sigma_y=1.5).simulate(25, 12)
    for row in (independent, standard, *other):
        assert abs(row["simulated"] - row["closed_form"]) < 2 * row["standard_error"] < 0.02 * row["closed_form"]
