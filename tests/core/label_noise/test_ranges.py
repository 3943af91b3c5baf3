"""The range before a review, and the interval after one, on planted mistakes."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from cbm_core.label_noise.annotations import Annotators, Question
from cbm_core.label_noise.ranges import annotator_reliabilities, wrong_count_range
from cbm_core.label_noise.scoring import score_annotations
from cbm_core.label_noise.spot_check import NO_VERDICT, ReviewItems, estimate_wrong_total, priority_sampling_keys
from cbm_core.label_noise.votes import voting_rows
from formulas import softmax


def scores_of(logits, image, label, who):
    """Return the `AnnotationScores` of one question, as NumPy arrays. Each of `who` except 0 is one person."""
    annotators = Annotators(torch.tensor(image), torch.tensor(who), torch.zeros(len(who), 0).long(), 0, True)
    scores = score_annotations([Question(torch.tensor(logits), torch.tensor(label))], annotators)
    return type(scores)(*(part[:, 0].double().numpy() for part in scores))


@pytest.mark.parametrize("mistakes", ["none", "guesses", "like the judge's doubt"])
def test_the_range_holds_mistakes_that_can_and_cannot_be_seen(mistakes):
    """In the first and the last case the labels are the very same, so no single total could be right for both."""
    random = np.random.default_rng(0)
    logits = 4 * random.standard_normal((1500, 4))
    image = np.arange(1500)
    label = truth = random.multinomial(1, softmax(logits)).argmax(1)
    if mistakes == "guesses":
        label = np.where(random.random(1500) < 0.3, random.integers(4, size=1500), truth)
    elif mistakes != "none":
        truth = logits.argmax(1)
    scores = scores_of(logits, image, label, np.zeros(1500, int))
    wrong = (label != truth).sum()
    low, high = wrong_count_range(scores.least_score, scores.contradicted, image)
    assert low <= wrong <= high
    assert high <= (label != logits.argmax(1)).sum() + 0.03 * 1500
    if mistakes == "guesses":
        assert low > wrong / 2


def test_mistakes_that_people_share_stay_within_the_range_and_the_confidence():
    """On a fifth of the images, two of three people see the same wrong class."""
    random = np.random.default_rng(0)
    image, who = np.repeat(np.arange(400), 3), np.tile([1, 2, 3], 400)
    truth, is_hard = random.integers(4, size=400)[image], (random.random(400) < 0.2)[image]
    label = np.where(is_hard & (who != random.integers(1, 4, 400)[image]), (truth + 1) % 4, truth)
    scores = scores_of(np.zeros((400, 4)), image, label, who)
    low, high = wrong_count_range(scores.least_score, scores.contradicted, image)
    assert scores.score.sum() < 0.7 * (label != truth).sum()
    assert 0 < low <= (label != truth).sum() <= high
    right = (scores.suggested == truth).mean()
    assert scores.confidence.mean() > right + 0.15
    assert scores.cautious_confidence.mean() < scores.confidence.mean() - 0.05


def test_four_labels_do_not_make_an_annotator_perfect():
    annotator = np.repeat([0, 1], [4, 400])
    score, contradicted = np.repeat([0.014, 0.2], [4, 400]), np.repeat([0, 0.3], [4, 400])
    estimate, low, high = annotator_reliabilities(annotator, score, contradicted)
    assert estimate == pytest.approx([0.87, 0.75], abs=0.01)
    assert low[0] <= 0.5
    assert high[0] == 1
    assert low[1] < 0.7 < 0.8 < high[1]


def test_a_persons_most_frequent_answer_is_their_vote_and_a_tie_goes_to_the_last():
    image, person = np.array([0, 0, 0, 0, 0, 1, 1, 1]), np.array([1, 1, 1, 0, 0, 1, 1, 1])
    assert voting_rows(image, person, np.array([2, 2, 1, 1, 1, 0, 1, -1])).tolist() == [1, 1, 1, 3, 4, 6, 6, 7]


def single_labels(score, is_wrong, draw, is_reviewed):
    """Return items with one answer each, of which a person has reviewed some without a mistake."""
    votes, verdict = np.tile([0, 1], (len(score), 1)), np.where(is_reviewed, 1 - is_wrong, NO_VERDICT)
    return ReviewItems(np.stack([score, 1 - score], 1), votes, draw, verdict)


@pytest.mark.parametrize(("scores", "widest"), [("good", 0.15), ("far too low", 0.15), ("useless", 0.2)])
def test_simulated_reviews_hold_the_total_whatever_the_scores(scores, widest):
    """A third of the labels are wrong. The person also reviews the worst suspects, which must not count."""
    random = np.random.default_rng(0)
    chance = random.beta(0.25, 0.5, 1000)
    is_wrong = random.random(1000) < chance
    score = {"good": chance, "far too low": chance / (chance + 100 * (1 - chance)), "useless": chance[::-1]}[scores]
    totals = []
    for _ in range(60):
        draw = priority_sampling_keys(random.random(1000), np.ones(1000, int))
        is_reviewed = (draw < np.sort(draw)[100]) | (score > np.sort(score)[-100])
        totals.append(estimate_wrong_total(single_labels(score, is_wrong, draw, is_reviewed)))
    estimate, low, high, _ = np.array(totals).T
    assert ((low <= is_wrong.sum()) & (is_wrong.sum() <= high)).mean() >= 0.9
    assert (high - low).mean() / 1000 < widest
    assert estimate.mean() == pytest.approx(is_wrong.sum(), abs=15)


@pytest.mark.parametrize("wrong", [0, 35])
def test_with_equal_scores_the_interval_is_wilsons(wrong):
    number = np.arange(100_000)
    total = estimate_wrong_total(single_labels(np.full(100_000, 0.01), number < wrong, number / 100_000, number < 100))
    expected = binomtest(wrong, 100).proportion_ci(method="wilson")
    assert np.array([total.low, total.high]) / 100_000 == pytest.approx(expected, abs=0.006)


def test_a_review_counts_only_as_far_as_it_follows_the_random_order():
    number = np.arange(1000)

    def checked(is_reviewed):
        return estimate_wrong_total(single_labels(np.full(1000, 0.3), number % 3 == 0, number / 1000, is_reviewed))

    assert checked(number < 29) is None
    assert checked((number < 100) & (number % 3 == 0)) is None
    assert checked((number < 60) | (number == 90)).verdicts == 60
    whole, with_blanks = checked(number < 100), checked((number < 100) & (number % 20 != 10))
    assert (with_blanks.high - with_blanks.low) - (whole.high - whole.low) == pytest.approx(50, abs=10)
    assert checked(number >= 0) == pytest.approx((334, 334, 334, 1000))
