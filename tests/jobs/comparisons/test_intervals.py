"""The intervals of a comparison, in simulated tables whose truth is known."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from cbm_jobs.comparisons.intervals import (
    ImageVariance,
    PairedDifferences,
    confidence_intervals,
    jackknife_variance,
    judge_difference,
)

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/verdicts.py"))
SimulatedTable = BENCHMARK["SimulatedTable"]
simulate = BENCHMARK["simulate"]
NO_IMAGE_VARIANCE = ImageVariance(0, 29)


@pytest.mark.parametrize(
    "table", [SimulatedTable(), SimulatedTable(groups=120, shots=5), SimulatedTable(seed_spread=0.05, shared=0.5)]
)
def test_equal_methods_are_seldom_called_better(table):
    rates = simulate(table, repeats=200)
    assert rates["false better"] <= 0.05
    assert rates["seeds alone"] > 0.1  # so the simulation is one in which the correction matters


def test_a_real_gain_is_found():
    assert simulate(SimulatedTable(groups=3000, gain=0.05), repeats=40)["found"] >= 0.9


def test_the_error_rate_holds_when_only_the_seeds_matter_and_some_methods_are_unstable():
    runs = np.random.default_rng(0).normal(size=(600, 9, 3)) * np.array([0.01] * 7 + [1, 1])[:, None]
    tables = [
        confidence_intervals([PairedDifferences(row.tolist(), NO_IMAGE_VARIANCE) for row in table[1:] - table[0]])
        for table in runs
    ]
    assert np.mean([any(row["low"] > 0 for row in table) for table in tables]) <= 0.05


def test_the_jackknife_of_a_mean_is_its_standard_error():
    values = np.random.default_rng(0).normal(size=20)
    found = jackknife_variance(np.array([np.delete(values, n).mean() for n in range(20)]), 20, is_share=False)
    assert found == pytest.approx((stats.sem(values) ** 2, 19))


def test_seeds_that_agree_by_chance_earn_no_better_verdict_than_others_with_the_same_mean():
    """A method and its control gain 1 point each, on enough images, beside two other methods."""
    by_seed = [[0.004, 0.01, 0.016], [0.01, 0.01, 0.01], [-0.005, 0, 0.006], [0.007, -0.004, 0]]
    found = confidence_intervals(
        [PairedDifferences(differences, ImageVariance(0.002**2, 29)) for differences in by_seed]
    )
    assert [judge_difference("accuracy", difference) for difference in found[:2]] == ["unclear", "unclear"]


def test_an_unstable_method_does_not_hide_anothers_gain():
    by_seed = [[0.049, 0.05, 0.052], [0.001, 0, -0.002], [-0.6, 0.01, -0.3]]
    found = confidence_intervals(
        [PairedDifferences(differences, ImageVariance(0.005**2, 29)) for differences in by_seed]
    )
    assert [judge_difference("accuracy", difference) for difference in found] == ["better", "unclear", "unclear"]


def test_winning_on_each_of_four_images_is_not_enough():
    (found,) = confidence_intervals(
        [PairedDifferences([1.0, 1.0, 1.0], jackknife_variance(np.ones(4), 4, is_share=True))]
    )
    assert judge_difference("accuracy", found) == "unclear"
