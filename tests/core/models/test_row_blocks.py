"""Large problems, which are read in blocks or as a sample. Lowered limits make small ones count as large."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from cbm_core.events import Progress
from cbm_core.label_noise.annotations import Annotators, Question
from cbm_core.label_noise.out_of_fold import HeadProblem, cross_validate_linear_heads
from cbm_core.label_noise.scoring import score_annotations
from cbm_core.models import row_blocks
from cbm_core.models.concepts import ConceptLayout
from cbm_core.models.heads import LabelHead
from cbm_core.models.linear_heads import fit_concept_head
from cbm_core.models.method import EncodedRows
from cbm_core.models.row_blocks import LazyRows, stratified_sample
from cbm_core.models.solving import Examples, solve_concept_head, solve_label_head, solve_sparse_head
from cbm_core.models.sparse_rules import solve_rules
from cbm_core.schema import Concept, Label
from cbm_core.storage import saved_steps
from cbm_core.storage.saved_steps import SavedSteps
from cbm_distributed.worker.sampling import sample_for_both, sample_for_label
from cbm_shards.format.annotations import Annotations
from local_ranks import Crash, CrashAt

LABEL = Label(name="y", classes=("a", "b", "c"))
INPUTS = torch.randn(300, 6, generator=torch.Generator().manual_seed(0))
CLASS = (INPUTS[:, :3] + INPUTS[:, 3:].flip(0)).argmax(1)


def use_small_blocks(monkeypatch):
    monkeypatch.setattr(row_blocks, "MOST_NUMBERS_WHOLE", 100)
    monkeypatch.setattr(row_blocks, "NUMBERS_IN_A_BLOCK", 256)  # the last block is shorter


def logistic(rows, target, penalty):
    """Return the probabilities for INPUTS of scikit-learn's regression, which is fitted on some `rows` of them."""
    inputs = StandardScaler().fit_transform(INPUTS.double())
    peer = LogisticRegression(C=1 / (2 * penalty * len(target[rows])), tol=1e-8)
    return peer.fit(inputs[rows], target[rows]).predict_proba(inputs)


def test_a_label_head_in_blocks_is_penalised_logistic_regression(monkeypatch):
    use_small_blocks(monkeypatch)
    solve_label_head(head := LabelHead(6, LABEL), Examples(INPUTS, CLASS), None)
    np.testing.assert_allclose(head(INPUTS).softmax(1).detach(), logistic(slice(None), CLASS, 1e-3), atol=2e-3)


@pytest.mark.parametrize("with_folds_solver", [False, True])
def test_a_concept_that_only_some_blocks_know_has_the_weight_of_its_known_rows(monkeypatch, with_folds_solver):
    use_small_blocks(monkeypatch)
    values = torch.stack([CLASS == 0, CLASS == 1], 1).float()
    values[140:, 1] = torch.nan
    layout = ConceptLayout([Concept(name=name, kind="binary", group=name) for name in "ab"])
    layer = torch.nn.Linear(6, 2)
    if with_folds_solver:
        fit_concept_head(layer, layout, EncodedRows(INPUTS, CLASS, values))
    else:
        solve_concept_head(layer, layout, Examples(INPUTS, values), None)
    for concept, known in enumerate([slice(None), slice(140)]):
        expected = logistic(known, values[:, concept], 1e-2 if with_folds_solver else 1e-3)[:, 1]
        np.testing.assert_allclose(layer(INPUTS)[:, concept].sigmoid().detach(), expected, atol=5e-3)


def test_rules_in_blocks_find_the_concepts_of_each_class_on_a_sample_and_say_so(monkeypatch):
    use_small_blocks(monkeypatch)
    monkeypatch.setattr("cbm_core.models.sparse_rules.MOST_ROWS_TO_SOLVE", 200)
    layout = ConceptLayout([Concept(name=str(n), kind="real", group=str(n)) for n in range(6)])
    label = INPUTS[:, [4, 0, 2]].argmax(1)
    message = solve_rules(head := LabelHead(6, LABEL), layout, Examples(INPUTS, label), None, 1)
    assert head.layers[0].weight.nonzero()[:, 1].tolist() == [4, 0, 2]
    assert "a sample of 200 rows" in message


def test_an_interrupted_fit_goes_on_from_its_saved_steps(monkeypatch, tmp_path):
    monkeypatch.setattr(saved_steps, "SECONDS_WORTH_SAVING", 0)
    train, val = Examples(INPUTS[:200], CLASS[:200]), Examples(INPUTS[200:], CLASS[200:])
    whole, resumed = LabelHead(6, LABEL), LabelHead(6, LABEL)
    solve_sparse_head(whole, train, val, None)
    with pytest.raises(Crash):
        solve_sparse_head(resumed, train, val, None, SavedSteps(tmp_path, CrashAt("fitting the sparse head", 3)))
    damaged, *intact = sorted(tmp_path.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-1])
    written = [path.stat().st_mtime_ns for path in intact]
    events = []
    solve_sparse_head(resumed, train, val, None, SavedSteps(tmp_path, events.append))
    assert resumed.layers[0].weight.equal(whole.layers[0].weight)
    assert len(intact) == 2
    assert [path.stat().st_mtime_ns for path in intact] == written
    assert events == [Progress("fitting the sparse head", done, 8) for done in range(9)]


def test_a_large_judge_computes_on_demand_what_a_small_one_holds(monkeypatch):
    image = torch.arange(300).repeat_interleave(2)[:-1]
    problem = HeadProblem("label", image, torch.zeros(3), lambda out, rows: F.cross_entropy(out, CLASS[image[rows]]))
    whole = cross_validate_linear_heads(INPUTS.numpy(), torch.arange(300) % 5, problem)
    use_small_blocks(monkeypatch)
    lazy = cross_validate_linear_heads(INPUTS.numpy(), torch.arange(300) % 5, problem)
    assert isinstance(lazy, LazyRows)
    some = torch.tensor([7, 7, 299, 3])
    torch.testing.assert_close(lazy[some], whole[some], atol=0.01, rtol=0)


def test_scores_of_many_classes_do_not_depend_on_how_the_logits_are_read(monkeypatch):
    random = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(150, 40, generator=random)
    image = torch.arange(150).repeat_interleave(2)
    given = logits.softmax(1)[image].multinomial(1, generator=random)[:, 0]
    given[::2] = (given[1::2] + 1) % 40  # so that each item has equally many candidates
    annotators = Annotators(image, torch.arange(300) % 7, torch.zeros(300, 0).long(), 0)
    whole = score_annotations([Question(logits, given)], annotators)
    use_small_blocks(monkeypatch)
    in_parts = score_annotations([Question(LazyRows(logits.shape, logits.__getitem__), given)], annotators)
    torch.testing.assert_close(in_parts.score, whole.score, atol=1e-3, rtol=0)


def test_a_stratified_sample_keeps_the_shares_and_every_class():
    label = torch.tensor([0] * 600 + [1] * 399 + [2])
    assert label[stratified_sample(label, 100)].bincount().tolist() in ([60, 39, 1], [59, 40, 1])
    assert stratified_sample(label, 1000).tolist() == list(range(1000))


def test_a_sample_has_the_few_images_with_concepts_and_no_image_for_its_placeholder_label():
    concepts = np.full((1000, 2), np.nan, np.float32)
    concepts[500:, 0] = 1
    concepts[-3:, 1] = 0
    weight = (np.arange(1000) >= 10).astype(np.float32)
    rows = Annotations(np.arange(1001), np.zeros(1000, np.int8), concepts, np.zeros((1000, 0), np.int8), weight)
    assert sample_for_label(rows, 20).tolist() == list(range(10, 30))
    assert sample_for_both(rows, 20).tolist() == [*range(10, 30), *range(500, 520), 997, 998, 999]
