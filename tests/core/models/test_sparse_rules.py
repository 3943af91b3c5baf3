"""Heads that read a few concepts for each class."""

import pytest
import torch

import toy
from cbm_core import UserError, load_model
from cbm_core.inference.rules import class_rules
from cbm_core.models.bottleneck import ConceptState
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead
from cbm_core.models.solving import Examples
from cbm_core.models.sparse_rules import solve_rules
from cbm_core.schema import Concept, Label

LAYOUT = ConceptLayout([Concept(name=str(n), kind="real", group=str(n)) for n in range(12)])


def test_the_search_finds_the_concepts_that_define_each_class():
    truth = torch.zeros(4, 12)
    for label, units in enumerate([(0, 5), (1, 6), (2, 9), (3, 11)]):
        truth[label, units] = torch.tensor([3.0, -3.0])
    inputs = torch.randn(800, 12, generator=torch.manual_seed(0))
    head = LabelHead(12, Label(name="y", classes=tuple("abcd")))
    solve_rules(head, LAYOUT, Examples(5 * inputs + 2, (inputs @ truth.T).argmax(1)), None, 2)
    assert torch.equal(head.layers[0].weight.sign(), truth.sign())
    assert (head(5 * inputs + 2).argmax(1) == (inputs @ truth.T).argmax(1)).float().mean() > 0.95


def test_the_search_drops_a_concept_that_only_looked_best_and_follows_row_weights():
    inputs = torch.randn(500, 12, generator=torch.manual_seed(0))
    inputs[:, 0] = inputs[:, 3] + inputs[:, 7] + 0.5 * inputs[:, 0]  # the best single predictor
    label = 100 + 10 * (inputs[:, 3] + inputs[:, 7])
    weight = (torch.arange(500) >= 100).float()
    head = LabelHead(12, Label(name="y", mean=100, std=14))
    solve_rules(head, LAYOUT, Examples(inputs, label.where(weight > 0, 0), weight), None, 2)
    assert head.layers[0].weight[0].nonzero().flatten().tolist() == [3, 7]
    torch.testing.assert_close(head(inputs), label, atol=0.1, rtol=0)


@pytest.mark.parametrize(("method", "count"), [("sequential", 1), ("independent", 2), ("post-hoc", 9)])
def test_a_saved_models_rules_have_that_many_concepts_and_add_up_to_its_scores(data, tmp_path, method, count):
    settings = {**toy.FP32, "backbone.frozen": True, "method.concepts_per_class": count, "head_start": "random"}
    settings |= {"optimizer.lr": 0.02, "epochs": 6, "checkpoint_seconds": 60}
    assert toy.train_here(toy.config(method, settings), data, tmp_path)["test"]["accuracy"] > 0.6
    model = load_model(tmp_path)
    rules = class_rules(model.predictor, model.schema)
    assert [len(rule.terms) for rule in rules.values()] == [min(count, 3)] * 3
    holds = {"is_red": ("", 1), "tone": ("fresh", 1), "level": ("", -0.7)}
    found = [
        start + sum(points[holds[name][0]] * holds[name][1] for name, points in terms)
        for start, terms in rules.values()
    ]
    (scores,) = model.predictor.label(ConceptState(torch.zeros(1, 5)), torch.tensor([[1, 1, -0.7]]))
    if count > 3:  # every class reads all three concepts, and the rules are then shown relative to their mean
        scores = scores - scores.mean()
    assert found == pytest.approx(scores.tolist(), abs=1e-3)


@pytest.mark.parametrize(("method", "key"), [("sequential", {"method.hidden": [4]}), ("post-hoc", {"method.l1": 0.1})])
def test_keys_that_contradict_concepts_per_class_are_refused(method, key):
    with pytest.raises(UserError, match="concepts_per_class"):
        toy.config(method, {"method.concepts_per_class": 2, **key})
