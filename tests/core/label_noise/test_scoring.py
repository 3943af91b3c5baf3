"""The annotator model on planted noise, where Bayes' rule gives the right answer directly."""

import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from cbm_core.label_noise.agreement import annotator_agreement
from cbm_core.label_noise.annotations import Annotators, Question, fit_label_shift
from cbm_core.label_noise.out_of_fold import HeadProblem, cross_validate_linear_heads
from cbm_core.label_noise.ranges import reliability_interval
from cbm_core.label_noise.scoring import score_annotations
from formulas import softmax

SKILL = np.array([0.95, 0.9, 0.6, 0.1])


def scores_of(logits, image, label, who, circumstance=None):
    """Return the `AnnotationScores` of one question, as NumPy arrays."""
    column = np.zeros((len(who), 0), int) if circumstance is None else circumstance[:, None]
    annotators = Annotators(*map(torch.tensor, (image, who, column)), circumstance_count=2)
    scores = score_annotations([Question(torch.tensor(logits), torch.tensor(label))], annotators)
    return type(scores)(*(field[:, 0].numpy() for field in scores))


def planted(classes, images, per_image, spread=1.5):
    """Return a generator, a calibrated judge's logits, and each row's image, true class and annotator."""
    random = np.random.default_rng(0)
    logits = spread * random.standard_normal((images, classes))
    image = np.repeat(np.arange(images), per_image)
    truth = random.multinomial(1, softmax(logits)).argmax(1)[image]
    return random, logits, image, truth, random.integers(4, size=len(image))


@pytest.mark.parametrize(("classes", "per_image", "spread"), [(5, 1, 3), (5, 3, 1.5), (60, 1, 4)])
def test_the_scores_are_those_of_the_planted_model(classes, per_image, spread):
    """With 60 classes, most are folded into one candidate."""
    random, logits, image, truth, who = planted(classes, 4000, per_image, spread)
    habits = softmax(2 * random.standard_normal((4, classes)))
    label = np.where(random.random(len(who)) < SKILL[who], truth, random.multinomial(1, habits[who]).argmax(1))
    likelihood = (
        SKILL[who, None] * (label[:, None] == np.arange(classes)) + ((1 - SKILL[who]) * habits[who, label])[:, None]
    )
    posterior = softmax(logits + np.log(likelihood).reshape(-1, per_image, classes).sum(1))[image]

    score, suggested, confidence, *_ = scores_of(logits, image, label, who)
    assert np.abs(score - (1 - posterior[np.arange(len(label)), label])).mean() < 0.05
    assert score.sum() == pytest.approx((label != truth).sum(), rel=0.1)
    assert (suggested == posterior.argmax(1)).mean() > 0.95
    assert confidence.mean() == pytest.approx((suggested == truth).mean(), abs=0.04)


def test_right_labels_are_not_accused_for_the_judges_mistakes():
    _, logits, image, truth, who = planted(10, 4000, 1, spread=2)
    assert (logits.argmax(1) != truth).mean() > 0.35
    assert scores_of(logits, image, truth, who).score.mean() < 0.03


def test_an_annotators_personal_swap_is_undone_without_a_judge():
    """Two of five annotators always call class 0 class 1, so the majority is often wrong there."""
    random, _, image, truth, _ = planted(4, 600, 5)
    who = np.tile(np.arange(5), 600)
    label = np.where((who < 2) & (truth == 0), 1, truth)
    label = np.where((who >= 2) & (random.random(len(who)) < 0.3), random.integers(4, size=len(who)), label)
    majority = np.array([np.bincount(votes, minlength=4).argmax() for votes in label.reshape(-1, 5)])[image]
    suggested = scores_of(np.zeros((600, 4)), image, label, who).suggested
    matrices = np.array([np.eye(4)[[1, 1, 2, 3]]] * 2 + [0.7 * np.eye(4) + 0.075] * 3)
    best = matrices[who, :, label].reshape(-1, 5, 4).prod(1).argmax(1)[image]
    assert (suggested == truth).mean() > (majority == truth).mean() + 0.02
    assert (suggested == truth).mean() > (best == truth).mean() - 0.01


def test_other_class_frequencies_are_not_taken_for_guessing():
    _, logits, image, truth, who = planted(6, 3000, 1, spread=0.5)
    shifted = Question(torch.tensor(logits + 3 * (np.arange(6) < 2)).float(), torch.tensor(truth))
    recalibrated = fit_label_shift(shifted, torch.tensor(image))(shifted).logits.numpy()
    assert softmax(recalibrated).mean(0) == pytest.approx(np.bincount(truth) / 3000, abs=0.005)
    assert scores_of(recalibrated, image, truth, who).score.mean() < 0.05


def test_a_hasty_answer_is_trusted_less():
    random, logits, image, truth, who = planted(5, 3000, 1, spread=3)
    is_hasty = random.integers(2, size=3000)
    label = np.where(random.random(3000) < 0.6 * is_hasty, random.integers(5, size=3000), truth)
    blind, told = (scores_of(logits, image, label, who, circumstance).score for circumstance in (None, is_hasty))
    assert roc_auc_score(label != truth, told) > roc_auc_score(label != truth, blind) + 0.02


def test_people_who_copy_each_other_count_as_fewer():
    random, _, image, truth, who = planted(4, 800, 6)
    seen = np.where(random.random(800) < 0.3, random.integers(4, size=800), truth[::6])[image]
    alone, together = (
        np.where(random.random(len(who)) < 0.3, random.integers(4, size=len(who)), truth) for _ in range(2)
    )
    together = np.where(random.random(len(who)) < 0.5, seen, together)
    sure, unsure = (scores_of(np.zeros((800, 4)), image, label, who) for label in (alone, together))
    assert sure.confidence.mean() == pytest.approx((sure.suggested == truth).mean(), abs=0.02)
    assert unsure.confidence.mean() < sure.confidence.mean() - 0.01


def test_scores_stay_finite_with_a_certain_judge_and_many_annotators():
    logits = np.array([[0, -800.0], [-800, 0]])
    score, suggested, *_ = scores_of(logits, np.repeat([0, 1], 60), np.arange(120) // 119, np.arange(120) % 60)
    assert np.isfinite(score).all()
    assert suggested[0] == 0
    assert score[:60].max() < 0.01


def test_blocks_and_missing_answers_keep_every_row_in_its_place(monkeypatch):
    random, logits, image, truth, who = planted(3, 900, 2, spread=6)
    label = np.where(random.random(len(who)) < 0.1, (truth + 1) % 3, truth)
    binary = np.where(np.arange(len(who)) % 5 == 0, -1, truth == 0)
    of_binary = np.stack([np.logaddexp(logits[:, 1], logits[:, 2]), logits[:, 0]], 1)
    questions = [
        Question(torch.tensor(logits), torch.tensor(label)),
        Question(torch.tensor(of_binary), torch.tensor(binary)),
    ]
    monkeypatch.setattr(sys.modules[score_annotations.__module__], "NUMBERS_AT_ONCE", 4000)
    found = score_annotations(
        questions, Annotators(torch.tensor(image), torch.tensor(who), torch.zeros(len(who), 0).long(), 0)
    )
    assert found.score[:, 1].isnan().tolist() == (binary < 0).tolist()
    assert (found.suggested[:, 1].numpy() == binary).mean() > 0.98
    assert roc_auc_score(label != truth, found.score[:, 0]) > 0.98
    assert found.likeliest[image, 0].tolist() == found.suggested[:, 0].tolist()


def test_no_head_sees_the_label_that_it_judges():
    """With more features than rows, a head could fit any labels."""
    random = np.random.default_rng(0)
    features, label = random.standard_normal((200, 400), np.float32), torch.tensor(random.integers(2, size=200))
    features[:100, 0] += 30 * (label[:100].numpy() - 0.5)
    features[:100, 1:40] = features[:100, :1]

    def loss(output, rows):
        return torch.nn.functional.cross_entropy(output, label[rows])

    problem = HeadProblem("label", torch.arange(200), torch.zeros(2), loss)
    is_right = cross_validate_linear_heads(features, torch.arange(200) % 5, problem).argmax(1) == label
    assert is_right[:100].all()
    assert is_right[100:].float().mean() < 0.65


def test_krippendorffs_alpha_is_that_of_his_example():
    """From "Computing Krippendorff's Alpha-Reliability" (2011): four observers, with missing values."""
    units = [
        [1, 1, 1],
        [2, 2, 3, 2],
        [3] * 4,
        [3] * 4,
        [2] * 4,
        [1, 2, 3, 4],
        [4] * 4,
        [1, 1, 2, 1],
        [2] * 4,
        [5] * 3,
        [1, 1],
        [3],
    ]
    found = annotator_agreement(np.repeat(np.arange(12), list(map(len, units))), np.concatenate(units))
    assert found == {"items": 11, "agreement": pytest.approx(32 / 40), "alpha": pytest.approx(0.743, abs=5e-4)}
    assert annotator_agreement(np.arange(3), np.arange(3)) is None


def test_sure_scores_give_wilsons_interval_and_doubtful_ones_a_wider():
    sure, doubtful = (
        reliability_interval(np.array([0.8]), np.array([50]), np.array(scores)) for scores in ([0, 1], [0.3, 0.7])
    )
    assert np.concatenate(sure) == pytest.approx([0.6696, 0.8876], abs=1e-4)
    assert doubtful[0] < 0.55
    assert doubtful[1] > 0.92
