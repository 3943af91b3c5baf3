"""What a concept counts as, and concepts that never vary in training."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import toy
from cbm_core import UserError, load_model
from cbm_core.inference.explanations import concept_degrees, explain
from cbm_core.inference.rules import class_rules
from cbm_core.models.bottleneck import ConceptState
from cbm_core.saved.model import create_method
from cbm_core.schema import Concept, Label, Schema

SCHEMA = Schema(
    label=Label(name="bird", classes=("tern", "gull", "puffin")),
    concepts=(
        Concept(name="buff", kind="binary", group="buff"),
        Concept(name="legs", kind="categorical", group="legs", categories=("red", "grey")),
    ),
)
NO_CORRECTIONS = torch.full((1, 2), torch.nan)


@pytest.fixture
def reads_logits():
    predictor = create_method(toy.config("joint"), SCHEMA).predictor
    predictor.absent_logit.copy_(torch.tensor([-8.5, -4, -2]))
    predictor.present_logit.copy_(torch.tensor([1.5, 4, 2]))
    return predictor


def test_a_belief_under_a_half_can_count_as_a_yes_and_the_rules_add_up_with_it(reads_logits):
    state = ConceptState(torch.tensor([[-0.5, 2, 1]]))  # buff is 38% likely
    found = concept_degrees(reads_logits, SCHEMA, state)
    assert found == {"buff": pytest.approx(0.8), "legs": {"red": 0.75, "grey": 0.75}}
    assert concept_degrees(reads_logits, SCHEMA, state, torch.tensor([[0.0, 1]])) == {
        "buff": 0,
        "legs": {"red": 0, "grey": 1},
    }
    degrees = {"": found["buff"], **found["legs"]}
    scores = [
        start + sum(value * degrees[category] for term in terms for category, value in term.points.items())
        for start, terms in class_rules(reads_logits, SCHEMA).values()
    ]
    (logits,) = reads_logits.label(state)
    assert scores == pytest.approx((logits - logits.mean()).tolist(), abs=1e-5)


def test_a_concept_that_nobody_could_tell_is_not_asked_about_again(reads_logits):
    def next_after(*skipped):
        state = ConceptState(torch.zeros(1, 3))
        return explain(reads_logits, SCHEMA, state, NO_CORRECTIONS, skipped=torch.tensor([skipped])).check_next

    assert next_after(True, False) == "legs"
    assert next_after(False, True) == "buff"
    assert next_after(True, True) is None


def test_training_is_refused_if_no_concept_varies(reads_logits):
    with pytest.raises(UserError, match="No concept has two different values"):
        reads_logits.hide_constant_concepts(SimpleNamespace(concepts=np.array([[1, np.nan], [np.nan, np.nan]])))


@pytest.fixture(scope="module")
def with_a_constant(tmp_path_factory):
    rows = [row | {"webbed": int(row["split"] == "test" and row["label"] == "red")} for row in toy.rich_rows()]
    return toy.packed(tmp_path_factory.mktemp("constant"), rows, split="split", concepts=["webbed", "is_red", "tone"])


@pytest.mark.parametrize("method", ["sequential", "independent", "post-hoc", "joint", "cem"])
def test_the_label_never_rests_on_a_concept_that_is_constant_in_training(with_a_constant, tmp_path, method):
    toy.train_here(toy.config(method, {"epochs": 1}), with_a_constant, tmp_path)
    model = load_model(tmp_path)
    predictor = model.predictor
    names = [concept.name for concept in model.schema.concepts]
    assert dict(zip(names, predictor.varies.tolist(), strict=True)) == {"webbed": False, "is_red": True, "tone": True}
    state = predictor.concepts(torch.randn(1, predictor.encoder.width))
    for name, matters in {"webbed": False, "is_red": True}.items():
        moved = state.logits.index_fill(1, predictor.layout.first_unit[names.index(name)], 9)
        assert torch.equal(predictor.label(state._replace(logits=moved)), predictor.label(state)) != matters
    assert explain(predictor, model.schema, state, torch.full((1, 3), torch.nan)).contributions["webbed"] == 0
    assert "webbed" not in {
        term.concept for rule in class_rules(predictor, model.schema).values() for term in rule.terms
    }
