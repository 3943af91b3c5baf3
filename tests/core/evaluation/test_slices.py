import pytest
import torch
from scipy import stats

from cbm_core.evaluation.slices import cluster_images, score_slices


def test_accuracies_have_wilsons_interval_and_the_worst_comes_first():
    errors = torch.tensor([0.0] * 30 + [1.0] * 8 + [0.0] * 12)
    part = torch.tensor([0] * 30 + [2] * 20)
    worst, best = score_slices(errors, part, ["a", "empty", "c"], torch.arange(50), is_real=False)
    assert [(entry["value"], entry["count"], entry["score"]) for entry in (worst, best)] == [
        ("c", 20, 0.6),
        ("a", 30, 1),
    ]
    for entry, right in ((worst, 12), (best, 30)):
        expected = stats.binomtest(right, entry["count"]).proportion_ci(method="wilson")
        assert (entry["low"], entry["high"]) == pytest.approx(expected, abs=1e-4)


def test_five_copies_of_each_patient_do_not_narrow_the_interval():
    errors, patients = torch.tensor([1.0] * 8 + [0.0] * 12), torch.arange(20)
    (once,) = score_slices(errors, patients * 0, ["a"], patients, False)
    (copied,) = score_slices(errors.repeat(5), patients.repeat(5) * 0, ["a"], patients.repeat(5), False)
    assert (copied["low"], copied["high"]) == pytest.approx((once["low"], once["high"]))


def test_an_rmse_has_students_interval_and_a_single_row_has_none():
    squares = torch.tensor([4.0, 5, 6, 7, 100])
    single, several = score_slices(squares, torch.tensor([0, 0, 0, 0, 1]), ["a", "b"], torch.arange(5), True)
    assert (single["score"], single["low"]) == (10, None)
    expected = stats.ttest_1samp(squares[:4], 0).confidence_interval()
    assert (several["low"] ** 2, several["high"] ** 2) == pytest.approx(expected, rel=1e-5)


def test_clusters_follow_the_features():
    kind = torch.arange(150) % 3
    features = 10 * torch.eye(3)[kind] + torch.randn(150, 3, generator=torch.Generator().manual_seed(0))
    assert len(set(zip(kind.tolist(), cluster_images(features).tolist(), strict=True))) == 3
