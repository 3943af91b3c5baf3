"""Calibration, and the TRAM paper's simulations."""

import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

import toy
from cbm_core import load_model
from cbm_core.evaluation.metrics import calibration_error
from cbm_jobs.studies.tram_theory import PrivilegedSetting
from cbm_jobs.studies.tram_toy import ToySetting
from cbm_shards import Loader


def test_calibration_error():
    confidence, correct = torch.tensor([0.95, 0.97, 0.99, 0.5, 0.52]), torch.tensor([1, 1, 0, 1, 1])
    assert calibration_error(confidence, correct) == pytest.approx(3 / 5 * (0.97 - 2 / 3) + 2 / 5 * (1 - 0.51))


def test_top5_accuracy_is_scikit_learns(tmp_path):
    rows = [{"image": f"{n}.png", "label": n % 9, "split": "train" if n < 9 else "test"} for n in range(40)]
    data = toy.packed(tmp_path, rows, split="split")
    metrics = toy.train_here(toy.config(settings={"epochs": 1}), data, tmp_path / "run")
    (test,) = Loader(data, "test", image_size=16)
    logits = load_model(tmp_path / "run").predictor(test.image).label.detach()
    assert metrics["test"]["top5_accuracy"] == pytest.approx(top_k_accuracy_score(test.label, logits, k=5))


def is_within_error(row, key="closed_form"):
    """Return True if the simulation is within three standard errors of the formula under `key`."""
    return abs(row["simulated"] - row[key]) < 3 * row["standard_error"]


def test_the_mixtures_variance_matches_and_the_misprint_does_not():
    row = PrivilegedSetting().mixture_variance()
    assert row["closed_form"] == pytest.approx(17 / 3)
    assert row["as_printed"] == pytest.approx(29 / 3)
    assert is_within_error(row)
    assert not is_within_error(row, "as_printed")


@pytest.mark.parametrize(("m", "strength"), [(1, 0), (1, 1), (3, 0.5)])
def test_equations_9_to_12_and_the_propositions(m, strength):
    risks, propositions = PrivilegedSetting(m=m, sigma=1.5, trials=4000).risks(strength)
    assert [row["equation"] for row in risks] == [9, 10, 11, 12]
    assert all(map(is_within_error, risks + propositions))
    assert all(row["pi_helps"] == (row["simulated"] > 0) == (strength > 0) for row in propositions)
    if strength == 0:
        assert risks[0]["closed_form"] == pytest.approx(1.5**2 * 4 / 60)
    if m == 1:
        assert all(row["sufficient"] == (strength > 0) for row in propositions)


def test_the_printed_sufficient_condition_is_not_what_lemma_e5_gives():
    """Once σ² is well above n, the missing factor makes it too easy to meet."""
    setting = PrivilegedSetting(sigma=60, trials=4000)
    rows = [row for strength in (5, 10, 15, 20, 22, 24) for row in setting.risks(strength)[1]]
    assert all(row["pi_helps"] for row in rows if row["sufficient"])
    assert any(row["as_printed"] and not row["sufficient"] for row in rows)


@pytest.mark.full
def test_the_toy_finds_the_marginal_and_is_seeded():
    setting = ToySetting()
    trial = setting.trial(0.1, 0)
    assert max(trial.rmse("pi"), trial.rmse("no_pi")) < 0.15  # sin 2πx itself is 0.21 away
    assert trial.y.var().item() == pytest.approx(0.7 / 2 + 0.3 / 3 + 0.01, rel=0.1)
    assert torch.equal(setting.trial(0.1, 0).fits["pi"], trial.fits["pi"])
