"""Several findings for an image, from the table to predictions, answers, the audit and the export."""

from functools import partial

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn import metrics

import cbm_jobs
import kinds
import toy
from cbm_core import UserError, load_model
from cbm_core.confidence.thresholds import choose_thresholds
from cbm_core.methods import method_type
from cbm_core.plugins.registry import built_in_methods
from cbm_distributed.worker.training import train_run
from cbm_shards.format.dataset import Dataset
from local_ranks import on_ranks

CONCEPTS = ["fuzzy", "orange", "pitted"]
ROLES = {"label": kinds.FINDINGS, "multi_label": True, "concepts": CONCEPTS, "privileged": "annotator"}


@pytest.fixture(scope="module")
def rows():
    rows = kinds.leaves()
    return rows.assign(rust=rows["rust"].mask(rows.index % 7 == 0))


@pytest.fixture(scope="module")
def data(rows, tmp_path_factory):
    return kinds.pack(rows, tmp_path_factory.mktemp("findings") / "data", **ROLES)


@pytest.fixture(scope="module")
def run(data):
    cbm_jobs.train(None, data, data.parent / "run", quiet=True)
    return data.parent / "run"


def test_the_metrics_equal_scikit_learns(run, rows):
    test = rows[rows["split"] == "test"]
    labels, probabilities, _ = load_model(run)(test)
    result = cbm_jobs.evaluate(run, quiet=True)
    expected = {}
    for name in kinds.FINDINGS:
        is_known = test[name].notna()
        truth, p = test[name][is_known], probabilities[name][is_known]
        called = np.array([name in present for present in labels])[is_known]
        assert (called == (p >= load_model(run).thresholds[name])).all()
        expected[name] = {
            "auc": metrics.roc_auc_score(truth, p),
            "average_precision": metrics.average_precision_score(truth, p),
            "f1": metrics.f1_score(truth, called),
            "precision": metrics.precision_score(truth, called),
            "recall": metrics.recall_score(truth, called),
            "count": is_known.sum(),
        }
        assert {key: result["findings"][name][key] for key in expected[name]} == pytest.approx(expected[name])
    for key, mean in pd.DataFrame(expected).T[["auc", "average_precision", "f1"]].mean().items():
        assert result[key] == pytest.approx(mean)
    is_known = test[kinds.FINDINGS].notna().to_numpy()
    nll = metrics.log_loss(test[kinds.FINDINGS].to_numpy()[is_known], probabilities.to_numpy()[is_known])
    assert result["nll"] == pytest.approx(nll, rel=1e-4)
    assert result["auc"] > 0.93


def test_each_threshold_has_the_best_f1_on_val(run, rows):
    val = rows[rows["split"] == "val"]
    probabilities = load_model(run)(val).probabilities
    for name, scores in cbm_jobs.evaluate(run, split="val", quiet=True)["findings"].items():
        known = val[name].dropna()
        precision, recall, _ = metrics.precision_recall_curve(known, probabilities[name][known.index])
        assert scores["f1"] == pytest.approx((2 * precision * recall / (precision + recall + 1e-12)).max())


@pytest.mark.parametrize(("concepts", "is_costly"), [(CONCEPTS, False), (CONCEPTS[:1], True)])
def test_training_warns_if_the_concepts_miss_some_findings(rows, tmp_path, capsys, concepts, is_costly):
    data = kinds.pack(rows, tmp_path / "data", **ROLES | {"concepts": concepts})
    cbm_jobs.train(None, data, tmp_path / "run", quiet=True)
    assert ("Through the concepts the mean AUC" in capsys.readouterr().err) == is_costly


def test_a_finding_too_rare_for_val_can_still_be_called():
    logits = torch.tensor([0.3] * 3 + [0.001] * 97).logit()[:, None]
    assert 0.001 < choose_thresholds(logits, torch.zeros(100, 1)) < 0.3


def test_a_contribution_is_the_move_of_the_log_odds(run, rows):
    model = load_model(run)
    row = rows[:1]
    (result,) = model(row, explain=True).results

    def log_odds(corrections):
        p = model(row, corrections).probabilities.iloc[0]
        return np.log(p / (1 - p))

    for concept in CONCEPTS:
        expected = log_odds({}) - (log_odds({concept: 0}) + log_odds({concept: 1})) / 2
        found = {name: result["finding_contributions"][name][concept] for name in kinds.FINDINGS}
        assert found == pytest.approx(expected.to_dict(), abs=1e-3)


def test_an_answer_moves_its_finding_and_the_doubtful_concept_is_asked(run):
    unsure_of_orange = np.array([3, 0.4, -3, 0, 0, 0])
    before, yes, no = (
        load_model(run)(unsure_of_orange, answers=given).results[0] for given in ({}, {"orange": 1}, {"orange": 0})
    )
    assert before["ask_next"] == "orange"
    assert no["probabilities"]["rust"] < before["probabilities"]["rust"] < yes["probabilities"]["rust"]
    assert yes["label"] == ["mould", "rust"]


def test_the_commands_show_findings(run, rows, cbm, tmp_path):
    rows[:3].to_csv(new := tmp_path / "new.csv", index=False)
    assert cbm("predict", run, "--split", "test", "--explain", "--out", tmp_path / "p.csv").returncode == 0
    table = pd.read_csv(tmp_path / "p.csv", index_col="image")
    truth = rows.set_index("id").loc[table.index]
    assert table["truth"].tolist() == [
        "|".join(row.index[row == 1]) or "none" for _, row in truth[kinds.FINDINGS].iterrows()
    ]
    assert table["finding: scab"].tolist() == pytest.approx(
        load_model(run)(truth).probabilities["scab"].tolist(), abs=1e-5
    )
    assert table["contribution to scab: pitted"].notna().all()
    assert "log odds" in cbm("predict", run, new, "--explain").stdout
    assert "leaf2" in cbm("predict", run, new).stdout
    assert "average" in cbm("evaluate", run).stdout
    assert "AUC" in cbm("leakage", run).stdout
    curves = cbm_jobs.intervene(run, orders=1, quiet=True)["curves"]
    assert curves["evidence"][0]["auc"] == pytest.approx(cbm_jobs.evaluate(run, quiet=True)["auc"])
    assert cbm("report", run, "--out", tmp_path / "page.html").returncode == 0
    assert "How well each finding is predicted" in (tmp_path / "page.html").read_text()


@pytest.mark.full
def test_the_export_gives_the_same_findings(run, rows, tmp_path):
    description = cbm_jobs.export(run, tmp_path / "model.onnx")
    vectors = rows[kinds.FEATURES].to_numpy(np.float32)[:40]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probabilities, present = session.run(["probabilities", "present"], {"features": vectors})
    expected = load_model(run)(vectors)
    assert probabilities == pytest.approx(expected.probabilities.to_numpy(), abs=1e-4)
    assert [list(np.array(list(description["findings"]))[row]) for row in present] == expected.labels


def test_the_audit_finds_flipped_findings_and_clean_applies_a_review(rows, tmp_path):
    is_flipped = (rows["annotator"] == "cy") & (rows.index % 2 == 0) & (rows["split"] == "train")
    data = kinds.pack(rows.assign(mould=rows["mould"] ^ is_flipped), tmp_path / "data", **ROLES)
    cbm_jobs.train(None, data, tmp_path / "run", quiet=True)
    result = cbm_jobs.audit(tmp_path / "run", out := tmp_path / "audit.csv", quiet=True)
    assert result["findings"]["count"] == rows[kinds.FINDINGS][:300].count().sum()
    assert result["findings"]["by_concept"][0]["concept"] == "mould"
    assert result["annotators"][-1]["annotator"] == "cy"
    assert len(pd.read_csv(tmp_path / "audit-concepts.csv")) == 900
    table = pd.read_csv(out)
    is_wrong = table["image"].isin(rows["id"][is_flipped]) & (table["finding"] == "mould")
    assert metrics.roc_auc_score(is_wrong, table["score"]) > 0.9

    table.assign(reviewed=np.where(is_wrong, 1 - table["value"], table["value"])).to_csv(out, index=False)
    reviewed = cbm_jobs.audit(tmp_path / "run", out, quiet=True)["findings"]
    assert reviewed["low"] == reviewed["high"] == is_flipped.sum()
    changes = cbm_jobs.clean(data, tmp_path / "clean", reviewed=out, quiet=True)["splits"]["train"]
    assert changes["finding_values"] == is_flipped.sum()
    assert Dataset(tmp_path / "clean").samples("train").annotations.label[:, 0].sum() == rows["mould"][:300].sum()


def test_the_audit_counts_findings_that_were_missed(tmp_path):
    rows = kinds.leaves(1500, 0, 0)
    is_missed = rows[CONCEPTS].eq(1) & (np.random.default_rng(0).random((1500, 3)) < 0.2)
    rows[CONCEPTS] -= is_missed
    data = kinds.pack(rows, tmp_path / "data", label=CONCEPTS, multi_label=True)
    cbm_jobs.train(None, data, tmp_path / "run", quiet=True)
    cbm_jobs.audit(tmp_path / "run", out := tmp_path / "audit.csv", quiet=True)
    scores = pd.read_csv(out).pivot_table("score", "image", "finding").loc[rows["id"], CONCEPTS].to_numpy()
    assert scores.sum() == pytest.approx(is_missed.to_numpy().sum(), rel=0.2)
    assert metrics.average_precision_score(is_missed.to_numpy().ravel(), scores.ravel()) > 0.9


@pytest.mark.parametrize("name", built_in_methods())
def test_every_method_learns_findings_or_refuses_before_it_starts(name, rows, tmp_path):
    data = kinds.pack(rows.iloc[::3], tmp_path / "data", **ROLES)
    settings = {"method.name": name, "epochs": 8, "batch_size": 32, "optimizer.lr": 0.03, "checkpoint_seconds": 600}
    if method_type(name).needs_classes:
        with pytest.raises(UserError, match="needs class labels, and findings has several findings"):
            cbm_jobs.train(settings, data, tmp_path / "run", quiet=True)
        assert not (tmp_path / "run").exists()
    else:
        scores = cbm_jobs.train(settings, data, tmp_path / "run", quiet=True)["test"]
        assert scores.get("auc", scores.get("concept_auc")) > 0.75


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda run, data, out: cbm_jobs.train("baseline", data, out, {"class_weights": "balanced"}),
            "class_weights needs",
        ),
        (
            lambda run, data, out: cbm_jobs.train("sequential", data, out, {"method.concepts_per_class": 2}),
            "needs class",
        ),
        (lambda run, data, out: cbm_jobs.consensus(data, out), "A consensus needs class labels"),
        (lambda run, data, out: cbm_jobs.revise(run, out, strike="fuzzy"), "A revision needs class labels"),
        (lambda run, data, out: cbm_jobs.predict(run, split="test", min_accuracy=0.9), "one class for an image"),
    ],
)
def test_what_needs_one_class_says_so(run, data, tmp_path, call, message):
    with pytest.raises(UserError, match=message):
        call(run, data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("method", "kind"), [("tram", "findings"), ("joint", "grades")])
def test_two_workers_reach_the_weights_of_one(tmp_path, method, kind):
    """On images, with unknown findings, several rows for an image, and a last batch that leaves a rank empty."""
    rows = toy.rich_rows()
    for number, row in enumerate(rows):
        row |= {"warm": "" if number % 4 == 0 else int(row["label"] == "red"), "cool": int(row["label"] == "blue")}
    label = (
        {"label": ["warm", "cool"], "multi_label": True}
        if kind == "findings"
        else {"label": "label", "grades": toy.CLASSES}
    )
    table = toy.write_table(tmp_path / "source", rows)
    cbm_jobs.pack_table(table, data := tmp_path / "data", image="image", **label, **toy.ROLES, quiet=True)
    settings = {"optimizer.name": "sgd", "optimizer.lr": 0.02, "select": "last", "backbone.norm": "group", **toy.FP32}
    config = toy.config(method, settings)
    alone = toy.train_here(config, data, tmp_path / "one")
    for scores in on_ranks(2, partial(train_run, config, data, tmp_path / "two", tmp_path / "stages")):
        assert scores["test"] == pytest.approx(alone["test"], rel=1e-4)
    torch.testing.assert_close(toy.weights(tmp_path / "two"), toy.weights(tmp_path / "one"), atol=1e-5, rtol=1e-4)
