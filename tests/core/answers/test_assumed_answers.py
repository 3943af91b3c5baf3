"""The answer model that needs no answers, against values worked out by hand and simulated people who err."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import toy
from cbm_core.answers.answer_file import upgrade_answer_model
from cbm_core.answers.answer_model import ConceptAnswers, predict_prior
from cbm_core.answers.assumed_people import answer_model_without_data, assume_answer_model
from cbm_core.answers.fitting import PairedAnswers, RecordedRows, fit_answer_model
from cbm_core.models.method import EncodedRows
from cbm_core.saved.model import create_method
from cbm_core.schema import Concept, Label, Schema


def bottleneck(schema, weight, bias):
    """Return a model that takes its concept logits as features, and whose head is linear in their probabilities."""
    config = toy.config("joint", {"method.connection": "probabilities"})
    predictor = create_method(config, schema).predictor.requires_grad_(False)
    predictor.concept_head = torch.nn.Identity()
    predictor.head.layers[0].weight.copy_(weight)
    predictor.head.layers[0].bias.copy_(bias)
    return predictor


@pytest.mark.parametrize(("labelled_by", "agreement"), [(None, 0.8), ("a model", 0.65)])
def test_a_person_knows_or_guesses(labelled_by, agreement):
    """Half of the images have the concept, so half of the guesses are right: 0.6 + 0.4 / 2, or 0.3 + 0.7 / 2."""
    concept = Concept(name="c", kind="binary", group="c", labelled_by=labelled_by)
    schema = Schema(label=Label(name="y", classes=("a", "b")), concepts=(concept,))
    label = torch.arange(2000) % 2
    predictor = bottleneck(schema, torch.zeros(2, 1), torch.zeros(2))
    train = RecordedRows(label, label[:, None].float())
    model = assume_answer_model(predictor, schema, train, EncodedRows(torch.zeros(2000, 1), *train))
    assert model.settings.temperature == 1
    said_yes = model.posterior_label(
        predictor, predict_prior(predictor, torch.zeros(1, 1)), ConceptAnswers(torch.ones(1, 1))
    )
    assert said_yes.softmax(1)[0, 1].item() == pytest.approx(agreement, abs=0.002)


def test_people_whose_mistakes_go_together_do_not_lower_the_accuracy():
    """Each simulated person mixes up the image with one of another class, in up to 70% of the answers."""
    torch.manual_seed(0)
    classes = 20
    count = 64
    rows = 3000
    concepts = tuple(Concept(name=f"c{j}", kind="binary", group=f"c{j}") for j in range(count))
    schema = Schema(label=Label(name="y", classes=tuple(map(str, range(classes)))), concepts=concepts)
    table = (torch.rand(classes, count) < 0.3).float()
    label = torch.randint(classes, (rows,))
    truth = table[label]
    weight = 1.2 * (2 * table - 1)
    predictor = bottleneck(schema, weight, -1.2 * table.sum(1))
    logits = (2 * truth - 1) + 2.5 * torch.randn(rows, count) - 1
    mistaken_for = table[torch.randint(classes, (rows,))]
    answers = ConceptAnswers(truth.where(torch.rand(rows, count) > 0.7 * torch.rand(rows, 1), mistaken_for))[2000:]
    view = predict_prior(predictor, logits[2000:])
    test_label = label[2000:]

    def accuracy(output):
        return (output.argmax(1) == test_label).float().mean().item()

    val = EncodedRows(logits[1000:2000], label[1000:2000], truth[1000:2000])
    train = RecordedRows(label[:1000], truth[:1000])
    known = RecordedRows(label[:2000], truth[:2000])
    perfect = fit_answer_model(
        predictor, schema, known, PairedAnswers(torch.arange(2000), ConceptAnswers(known.concepts)), val.features, False
    ).model
    alone = accuracy(view.output)
    assert accuracy(predictor.label(view.state, answers.codes)) < alone
    assert accuracy(perfect.posterior_label(predictor, view, answers)) < alone
    for model in (
        assume_answer_model(predictor, schema, train, val),
        assume_answer_model(predictor, schema, train, None),
        answer_model_without_data(schema),
        upgrade_answer_model(perfect, schema),
    ):
        assert accuracy(model.posterior_label(predictor, view, answers)) >= alone


def test_an_answer_about_a_real_concept_moves_it_by_the_models_share_of_the_errors():
    torch.manual_seed(0)
    schema = Schema(label=Label(name="y"), concepts=(Concept(name="r", kind="real", group="r"),))
    predictor = bottleneck(schema, torch.ones(1, 1), torch.zeros(1))
    truth = torch.randn(1000, 1)
    seen = truth + 0.5 * torch.randn(1000, 1)
    label = truth[:, 0]
    model = assume_answer_model(predictor, schema, RecordedRows(label, truth), EncodedRows(seen, label, truth))
    said = ConceptAnswers(truth + 0.8 * torch.randn(1000, 1))
    np.testing.assert_allclose(model.shifts(seen, said), 0.25 / (0.25 + 0.4 / 0.6), atol=0.03)
    assert F.mse_loss(model.posterior_label(predictor, predict_prior(predictor, seen), said), label) < 0.8 * F.mse_loss(
        seen, truth
    )
