"""Which phrases are dropped, and where a score turns to yes."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from cbm_core.phrases.calibration import agreement_with_answers, fit_thresholds
from cbm_core.phrases.presence import measure_presence
from cbm_core.phrases.screening import RIDGE_PENALTIES, TrainingScores, learnability, screen_phrases


def test_each_kind_of_poor_phrase_is_dropped_and_two_that_tell_the_same_classes_apart_are_not():
    noise = torch.randn(400, 12, generator=torch.manual_seed(0)).T
    label = torch.arange(400) % 2
    of_classes = torch.stack([noise[0] - 20 * label, noise[1] + 20 * label], 1)
    everyday = torch.randn(400, 64, generator=torch.manual_seed(1)) / 3 - 2
    scores = {
        "a hooked bill": noise[2] + 20 * label,
        "long wings": noise[3] + 20 * label,
        "a photo": everyday.median(1).values + 5 + noise[4] / 3,
        "The hooked bill!": noise[5],
        "a hooked beak": noise[2] + noise[6] / 10,
        "an albatross": noise[7],
        "like a common tern in flight": noise[8],
        "a sea swallow": noise[1] + noise[9] / 2,
        "a sad mood": noise[10],
        "sooty wings": noise[11],
        "a rusty kettle": noise[9] - 6,
    }
    phrases = list(scores)
    learnt = torch.tensor([0.9] * 8 + [0.2, 0.9, 0.9])
    arguments = (
        phrases,
        ["001.Sooty_Albatross", "Common_Tern"],
        TrainingScores(torch.stack([*scores.values()], 1), of_classes, everyday, label),
    )
    found = screen_phrases(*arguments, learnt, protected=())
    assert {phrases[n]: dropped.reason for n, dropped in found.items()} == {
        "a photo": "constant",
        "The hooked bill!": "duplicate",
        "a hooked beak": "duplicate",
        "an albatross": "class name",
        "like a common tern in flight": "class name",
        "a sea swallow": "class name",
        "a sad mood": "not learnable",
        "a rusty kettle": "absent",
    }
    assert "'a hooked bill'" in found[4].detail
    assert "Common_Tern" in found[7].detail
    assert screen_phrases(*arguments, learnt, protected={5}).keys() == found.keys() - {5}
    assert screen_phrases(*arguments, learnt, protected=(), confirmed={2, 5, 10}).keys() == found.keys() - {2, 10}


@pytest.mark.parametrize(("scale", "bias"), [(1, -15), (0.2, 20)])
def test_phrases_of_no_image_or_of_all_are_told_from_rare_and_common_ones_on_any_models_scale(scale, bias):
    """Each phrase has a different level, each image shifts all scores, and a true phrase gains 8."""
    random = torch.manual_seed(0)
    scores = torch.randn(1000, 69, generator=random) / 2 + 3 * torch.randn(1000, 1, generator=random)
    scores[:, 5:] += torch.randn(64, generator=random)
    scores[:, :5] += 8 * (torch.arange(1000)[:, None] < torch.tensor([0, 20, 300, 900, 1000]))
    found = measure_presence(*(scale * scores + bias).split([5, 64], dim=1))
    assert found.is_absent.tolist() == [True, False, False, False, False]
    assert found.is_constant.tolist() == [True, False, False, False, True]


def test_learnability_is_that_of_ridge_regressions_without_each_image():
    features, noise = torch.randn(2, 60, 5, generator=torch.manual_seed(0))
    features = (features - features.mean(0)) / features.std(0, correction=0)
    scores = features[:, :2] * torch.tensor([3.0, 0.0]) + noise[:, :2]
    x, y = features.numpy(), (scores - scores.mean(0)).numpy()
    expected = []
    for ridge in RIDGE_PENALTIES:
        fits = (Ridge(ridge * 60, fit_intercept=False).fit(np.delete(x, n, 0), np.delete(y, n, 0)) for n in range(60))
        left_out = np.concatenate([fit.predict(x[n, None]) for n, fit in enumerate(fits)])
        expected.append([np.corrcoef(left_out[:, n], y[:, n])[0, 1] for n in range(2)])
    assert learnability(7 * features + 1, scores).tolist() == pytest.approx(np.max(expected, 0), abs=1e-3)


def test_answers_move_the_threshold_to_the_true_share():
    scores = 3 * torch.randn(4000, 3, generator=torch.manual_seed(0)) - 10
    truth = (scores > torch.tensor([-13.0, -6.0, 0])).float()
    answers = truth[:200].where(torch.tensor([True, True, False]), torch.nan)
    found = fit_thresholds(scores, scores[:200], answers)
    assert found.tolist() == pytest.approx([-13, -6, -10 + 0.5 * 3], abs=0.5)
    noisy = scores[:200, 0] + 3 * torch.randn(200)
    assert agreement_with_answers(noisy, -13, answers[:, 0]) == pytest.approx(
        {
            "answers": 200,
            "agreement": ((noisy > -13) == answers[:, 0]).double().mean().item(),
            "auc": roc_auc_score(answers[:, 0], noisy),
        }
    )
