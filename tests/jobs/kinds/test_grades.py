"""Ordered grades, and the metrics that every model with classes has."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import cbm_core
import cbm_jobs
import kinds
from cbm_core import load_model
from cbm_core.evaluation import metrics as our_metrics
from cbm_core.models.label_kinds import losses_by_row
from cbm_core.schema import Label
from cbm_shards.format.dataset import Dataset


@pytest.fixture(scope="module")
def rows():
    return kinds.leaves()


def test_the_metrics_equal_scikit_learns(rows, cbm, tmp_path):
    rows.to_csv(table := tmp_path / "table.csv", index=False)
    options = ["--features", "e?", "--label", "grade", "--ordinal", "--grades", ",".join(kinds.GRADES)]
    assert "4 grades" in cbm("pack", "table", table, *options, "--out", tmp_path / "data").stdout
    scores = json.loads(cbm("train", "--data", tmp_path / "data", "--out", tmp_path / "run", "--json").stdout)["test"]
    test = rows[rows["split"] == "test"]
    labels, probabilities, _ = load_model(tmp_path / "run")(test)
    assert list(probabilities) == kinds.GRADES
    truth, predicted = (list(map(kinds.GRADES.index, names)) for names in (test["grade"], labels))
    expected = {
        "quadratic_kappa": metrics.cohen_kappa_score(truth, predicted, weights="quadratic"),
        "mae": metrics.mean_absolute_error(truth, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "auc": metrics.roc_auc_score(truth, probabilities, multi_class="ovr"),
    }
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["quadratic_kappa"] > 0.85
    assert load_model(tmp_path / "run")(np.array([[-9.0, 0, 0, 0, 0, 0], [9, 0, 0, 0, 0, 0]])).labels == [
        "none",
        "severe",
    ]


def test_a_distant_grade_costs_more_than_a_neighbour():
    label = Label(name="grade", classes=("a", "b", "c"), is_ordinal=True)
    logits = torch.tensor([[0.2, 0.7, 0.1], [0.2, 0.1, 0.7]]).log()
    expected = -np.log([0.2 * 0.2 * 0.9, 0.2 * 0.2 * 0.3]) / 2
    assert losses_by_row(label, logits, torch.tensor([0, 0])).tolist() == pytest.approx(expected)


def test_the_audit_suggests_a_neighbour_of_the_given_grade():
    """The judge hesitates between 0 and 3 about a 4. Simulated people only ever miss by one, so it must be a 3."""
    random = np.random.default_rng(0)
    truth = random.integers(0, 5, 1500)
    given = np.where(
        random.random(1500) < 0.2,
        truth + np.where(truth == 0, 1, np.where(truth == 4, -1, random.choice([-1, 1], 1500))),
        truth,
    )
    probabilities = 0.95 * np.eye(5)[truth] + 0.01
    given[0], probabilities[0] = 4, [0.55, 0.01, 0.01, 0.428, 0.002]
    rows = cbm_jobs.audit(given, probabilities=probabilities, ordinal=True, quiet=True)["rows"]
    assert rows["suggested"][0] == "3"
    assert rows["score"].mean() == pytest.approx((given != truth).mean(), abs=0.03)


@pytest.mark.parametrize("metric", ["auc", "balanced_accuracy"])
def test_the_epoch_can_be_chosen_by_the_new_metrics(rows, tmp_path, metric):
    data = kinds.pack(rows, tmp_path / "data", label="crop")
    settings = {"select": metric, "epochs": 6, "optimizer.lr": 2.0, "schedule.name": "constant", "calibrate": False}
    kept = cbm_jobs.train("baseline", data, tmp_path / "run", settings, quiet=True)["val"][metric]
    history = pd.read_json(tmp_path / "run/history.jsonl", lines=True)
    curve = [values[f"val_curve/{metric}"] for values in history["values"].dropna() if f"val_curve/{metric}" in values]
    assert len(set(curve)) > 1
    assert kept == pytest.approx(max(curve))


def test_the_auc_of_a_huge_split_is_that_of_its_first_rows(rows, tmp_path, monkeypatch):
    data = kinds.pack(rows, tmp_path / "data", label="crop")
    cbm_jobs.train("baseline", data, tmp_path / "run", {"batch_size": 16}, quiet=True)
    monkeypatch.setattr(our_metrics, "MOST_LOGITS_FOR_AUC", 3 * 50)
    first = rows.set_index("id").loc[Dataset(data).image_names("test").to_pylist()[:50]]
    expected = metrics.roc_auc_score(
        first["crop"], load_model(tmp_path / "run")(first).probabilities, multi_class="ovr"
    )
    assert cbm_jobs.evaluate(tmp_path / "run", quiet=True)["auc"] == pytest.approx(expected)


def test_a_plug_in_may_still_take_the_name_balanced_accuracy(rows, tmp_path, empty_registry):
    (tmp_path / "mine.py").write_text(
        "import cbm_core\n@cbm_core.register_metric('balanced_accuracy')\ndef mine(prediction, truth): return 7.0\n"
    )
    cbm_core.load_plugin(str(tmp_path / "mine.py"))
    data = kinds.pack(rows, tmp_path / "data", label="crop")
    scores = cbm_jobs.train(
        "baseline", data, tmp_path / "run", {"select": "balanced_accuracy", "epochs": 1}, quiet=True
    )
    assert scores["test"]["balanced_accuracy"] == 7
