"""Answers as evidence, against Bayes' rule worked out by hand and simulated people whose mistakes are known."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import entropy

import toy
from cbm_core.answers import intervention_curves as interventions
from cbm_core.answers.answer_model import AnswerLevels, AnswerModel, AnswerSettings, ConceptAnswers, predict_prior
from cbm_core.answers.evidence import create_evidence
from cbm_core.answers.fitting import PairedAnswers, RecordedRows, fit_answer_model
from cbm_core.answers.intervention_curves import AnsweredRows, Interventions
from cbm_core.saved.model import create_method
from cbm_core.schema import Concept, Label, Schema

NAN = float("nan")
CLASSES = Label(name="y", classes=("a", "b", "c"))
MIXED = (
    Concept(name="p0", kind="binary", group="p"),
    Concept(name="q", kind="categorical", group="q", categories=("u", "v", "w")),
    Concept(name="p1", kind="binary", group="p"),
    Concept(name="r", kind="real", group="r"),
)


def binary_concepts(count):
    return tuple(Concept(name=f"c{j}", kind="binary", group=f"c{j}") for j in range(count))


def bottleneck(schema, name="joint", settings=None):
    """Return a model with a random label head. A joint model takes its concept logits as its features."""
    settings = {"method.connection": "probabilities", **(settings or {})} if name == "joint" else settings
    predictor = create_method(toy.config(name, settings), schema).predictor.requires_grad_(False)
    if name == "joint":
        predictor.concept_head = torch.nn.Identity()
    torch.manual_seed(0)
    for tensor in predictor.head.parameters():
        tensor.normal_()
    return predictor


def answer_model(schema, **settings):
    """Return an answer model with random tables."""
    model = AnswerModel(schema, AnswerSettings(**settings))
    for j, span in enumerate(model.spans):
        model.log_likelihood[span] = (2 * torch.randn_like(model.log_likelihood[span])).log_softmax(0)
        model.guess[span] = 0.1 if schema.concepts[j].kind == "real" else 0.1 * torch.rand(model.sizes[j])
        model.known[j] = 0.3 if schema.concepts[j].kind == "real" else 1 - model.guess[span].sum()
    return model


def test_through_the_classes_it_is_bayes_rule_with_a_weight():
    schema = Schema(label=CLASSES, concepts=MIXED)
    predictor = bottleneck(schema)
    model = answer_model(schema, weight=0.5, temperature=2, trust={"annotator": {"ana": 0.5}})
    view = predict_prior(predictor, torch.randn(2, 6))
    table = model.log_likelihood.exp().numpy()
    who = AnswerLevels(("ana", "new"), torch.tensor([[0] * 4, [1] * 4]))
    found = model.posterior_label(
        predictor, view, ConceptAnswers(torch.tensor([[1, 2, NAN, 0.5]] * 2), {"annotator": who})
    ).softmax(1)
    likelihood = table[1] * table[2 + 2] * table[7 + 5]  # 0.5 lies in the sixth bin
    expected = view.output.softmax(1).numpy() ** 0.5 * likelihood ** np.array([[0.25], [0.5]])
    np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), rtol=1e-4)


def test_through_the_concepts_each_becomes_its_posterior():
    schema = Schema(label=CLASSES, concepts=MIXED)
    predictor = bottleneck(schema)
    model = answer_model(schema, route="concepts")
    logits = torch.randn(1, 6)
    answers = ConceptAnswers(torch.tensor([[0, 1, NAN, 2.0]]))

    def posterior(prior, j, said):
        likelihood = model.known[j] * (torch.arange(len(prior)) == said) + model.guess[model.spans[j]][said]
        return prior * likelihood / (prior @ likelihood)

    p0, p1 = logits[0, [0, 4]].sigmoid()
    real = (logits[0, 5] / 0.3 + 2 / 0.1) / (1 / 0.3 + 1 / 0.1)  # each by its precision
    first = posterior(torch.stack([1 - p0, p0]), 0, 0)[1]
    units = torch.tensor([[first, *posterior(logits[0, 1:4].softmax(0), 1, 1), p1, real]])
    torch.testing.assert_close(model.posterior_concepts(logits, answers), units)
    torch.testing.assert_close(
        model.posterior_label(predictor, predict_prior(predictor, logits), answers), predictor.head(units)
    )


@pytest.mark.parametrize("route", ["classes", "concepts"])
@pytest.mark.parametrize(("name", "settings"), [("joint", {"method.hidden": [5]}), ("cem", {})])
def test_a_curve_is_what_the_whole_model_gives_at_each_point(monkeypatch, route, name, settings):
    monkeypatch.setattr(interventions, "NUMBERS_AT_ONCE", 400)
    schema = Schema(label=CLASSES, concepts=MIXED)
    predictor = bottleneck(schema, name, settings)
    model = answer_model(schema, route=route, weight=0.7, temperature=1.5, trust={"certainty": {"low": 0.2}})
    features = torch.randn(23, 6 if name == "joint" else predictor.encoder.width)
    label = torch.randint(3, (23,))
    levels = {"certainty": AnswerLevels(("low", "high"), torch.randint(2, (23, 4)))}
    answers = ConceptAnswers(torch.randint(2, (23, 4)).float(), levels).only(torch.rand(23, 4) < 0.8)
    study = Interventions(
        predictor, schema, AnsweredRows(features, label, answers), create_evidence(model, predictor, schema)
    )
    turns = study.most_informative_first()
    assert turns.sort(1).values.tolist() == [[0, 1, 2]] * 23
    for count, point in enumerate(study.curve(iter([turns]))):
        output = model.posterior_label(
            predictor, predict_prior(predictor, features), answers.only(turns[:, [0, 1, 0, 2]] < count)
        )
        assert point["nll"] == pytest.approx(F.cross_entropy(output, label).item(), rel=1e-5)


def test_a_questions_worth_is_its_mutual_information_with_the_label_over_its_cost():
    schema = Schema(label=CLASSES, concepts=MIXED)
    predictor = bottleneck(schema)
    model = answer_model(schema, costs={"q": 4})
    model.answer_rate[3] = 0.5
    use = create_evidence(model, predictor, schema)
    view = predict_prior(predictor, torch.randn(1, 6))
    belief = view.output.softmax(1)[0].numpy()
    table = model.log_likelihood.exp().numpy()
    expected = []
    for members, factor in (([0, 2], 1), ([1], 1 / 4), ([3], 0.5)):
        joint = np.array([belief * np.prod(rows, 0) for rows in product(*(table[model.spans[j]] for j in members))])
        expected.append(factor * (entropy(belief) + entropy(joint.sum(1)) - entropy(joint.flatten())))
    values = use.question_values(view, use.initial_sum(view), torch.tensor([[False] * 3]))
    np.testing.assert_allclose(values[0], expected, atol=1e-5)


@pytest.mark.parametrize("route", ["classes", "concepts"])
def test_twenty_questions(monkeypatch, route):
    """c0 parts a from b and c. c1 parts b from c, and c2 says nothing."""
    monkeypatch.setattr(interventions, "QUESTIONS_CHOSEN_IN_TURN", 1)
    schema = Schema(label=CLASSES, concepts=binary_concepts(3))
    predictor = bottleneck(schema)
    model = answer_model(schema, route=route, costs={"c1": 3})
    predictor.head.layers[0].weight.data = torch.tensor([[40.0, 0, 0], [0, 10, 0], [0, -10, 0]])
    predictor.head.layers[0].bias.data = torch.tensor([-20.0, -5, 5])
    yes = torch.tensor([[0.999, 0.001, 0.001], [0.5, 0.999, 0.001], [0.5] * 3])
    model.log_likelihood.copy_(torch.stack([1 - yes, yes], 1).flatten(0, 1).log())
    model.guess.fill_(0.001)
    answers = ConceptAnswers(torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 0], [0, NAN, 0]]))
    cases = AnsweredRows(torch.zeros(4, 3), torch.tensor([0, 1, 2, 1]), answers)
    study = Interventions(predictor, schema, cases, create_evidence(model, predictor, schema))
    turns = study.most_informative_first()
    assert turns[1:].tolist() == [[0, 1, 2]] * 3
    stop = study.early_stopping(turns)
    assert stop["questions"] == (1 + 2 + 2 + 3) / 4
    assert stop["cost"] == (1 + 4 + 4 + 5) / 4
    assert stop["share_sure"] == 0.75
    assert stop["accuracy_when_sure"] == 1


def fitted(truth, said, label, schema, predictor, features, levels=None):
    """Return the answer model for the answers `said`. The last 1,000 rows are val."""
    answered = PairedAnswers(torch.arange(len(label)), ConceptAnswers(said, levels or {}))
    return fit_answer_model(predictor, schema, RecordedRows(label, truth), answered, features[-1000:]).model


def with_class_concepts(copies, mistakes):
    """Return the arguments of `fitted`: three concepts that each name a class, and a model that sees nothing."""
    torch.manual_seed(0)
    schema = Schema(label=CLASSES, concepts=binary_concepts(3 * copies))
    label = torch.randint(3, (6000,))
    truth = F.one_hot(label).float()
    said = truth.where(torch.rand(6000, 3) >= mistakes, 1 - truth)
    predictor = bottleneck(schema)
    predictor.head.layers[0].weight.data.zero_()
    predictor.head.layers[0].bias.data.zero_()
    return truth.repeat(1, copies), said.repeat(1, copies), label, schema, predictor, torch.zeros(6000, 3 * copies)


@pytest.mark.parametrize(("copies", "weight"), [(1, 1), (4, 0.25)])
def test_it_finds_how_often_people_err_and_counts_a_repeated_answer_once(copies, weight):
    model = fitted(*with_class_concepts(copies, 0.2))
    assert model.settings.route == "classes"
    assert model.settings.weight == pytest.approx(weight, rel=0.42)
    np.testing.assert_allclose(model.log_likelihood[1:6:2].exp(), 0.2 + 0.6 * np.eye(3), atol=0.03)
    np.testing.assert_allclose(model.known, 0.6, atol=0.04)


def test_someone_who_guesses_is_not_believed():
    who = torch.arange(6000)[:, None].expand(-1, 3) % 2
    case = with_class_concepts(1, torch.tensor([0.0, 0.5])[who])
    trust = fitted(*case, {"annotator": AnswerLevels(("careful", "guessing"), who)}).settings.trust["annotator"]
    assert trust == pytest.approx({"careful": 2, "guessing": 0}, abs=0.08)


def test_a_real_label_goes_through_the_concepts_by_each_sides_error():
    schema = Schema(label=Label(name="y"), concepts=MIXED[3:])
    predictor = bottleneck(schema)
    truth = 5 * torch.randn(4000, 1)
    label = predictor.head(truth)
    seen = truth + 0.3 * torch.randn(4000, 1)
    said = truth + 0.6 * torch.randn(4000, 1)
    model = fitted(truth, said, label, schema, predictor, seen)
    assert model.settings.route == "concepts"
    assert model.shifts(seen[:1], ConceptAnswers(said[:1])).item() == pytest.approx(0.09 / (0.09 + 0.36), abs=0.03)
