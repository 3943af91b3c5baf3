import pytest
import torch
from scipy.stats import binomtest

from cbm_core import UserError
from cbm_core.confidence.promise import TrackRecord, find_promise


def record(probability, is_right):
    return TrackRecord(torch.as_tensor(probability).double()[:, None], torch.as_tensor(is_right)[:, None])


def test_it_stops_before_the_first_threshold_whose_bound_fails():
    probability = torch.linspace(0.9999, 0.5, 300).double()
    is_right = torch.ones(300, dtype=torch.bool)
    is_right[[150, 200, 201, 202, 203, 204, 205, 206, 207]] = False

    def bound(count):
        return binomtest(int(is_right[:count].sum()), count, alternative="greater").proportion_ci(0.9).low

    answered = next(count for count in range(100, 300) if bound(count + 1) < 0.95)
    promise = find_promise(record(probability, is_right), 0.95)
    assert promise.threshold == probability[answered - 1]
    assert promise.share_answered == answered / 300


@pytest.mark.parametrize("overconfidence", [1, 3])
def test_a_promise_is_broken_in_under_a_tenth_of_the_draws(overconfidence):
    """The chance of a mistake is known for each probability, so the true accuracy above a threshold is too."""
    generator = torch.Generator().manual_seed(0)
    broken = given = 0
    for _ in range(300):
        doubt = torch.rand(600, generator=generator).double() / 5
        is_right = torch.rand(600, generator=generator) > doubt
        try:
            threshold = find_promise(record(1 - doubt / overconfidence, is_right), 0.95).threshold
        except UserError:
            continue
        given += 1
        broken += (1 - threshold) * overconfidence / 2 > 0.05
    assert broken <= 30
    assert given > 100  # a promise that is never given is never broken


def test_with_questions_an_image_counts_where_the_model_is_first_sure():
    probability = torch.tensor([[0.6, 0.99, 0.999]]).repeat(100, 1)
    promise = find_promise(TrackRecord(probability, torch.tensor([[False, True, True]]).repeat(100, 1)), 0.95)
    assert (promise.threshold, promise.share_answered, promise.most_questions) == (pytest.approx(0.99), 1, 2)


def test_it_says_why_it_cannot_promise():
    with pytest.raises(UserError, match=r"too small to promise 98%\. That takes at least 114 .* it has 113"):
        find_promise(record([0.99] * 113, [True] * 113), 0.98)
    assert find_promise(record([0.99] * 114, [True] * 114), 0.98).share_answered == 1
    with pytest.raises(UserError, match=r"too many mistakes to promise 98%\. Of the model's 200 surest labels, 180"):
        find_promise(record([0.99] * 200, [True] * 180 + [False] * 20), 0.98)
    with pytest.raises(UserError, match="too few sure predictions"):
        find_promise(record([0.999] * 100 + [0.5] * 100, [True] * 200), 0.98)
    with pytest.raises(UserError, match="between 0 and 1"):
        find_promise(record([0.99], [True]), 98)
