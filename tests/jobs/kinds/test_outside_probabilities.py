"""`cbm audit` and `cbm consensus` with another model's probabilities."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import cbm_jobs
import kinds
from cbm_core import UserError

CROPS = ["gourd", "melon", "squash"]


@pytest.fixture(scope="module")
def rows():
    """A simulated annotator, cy, guesses half of the time."""
    rows = kinds.leaves(300, 0, 0)
    random = np.random.default_rng(1)
    guesses = (rows["annotator"] == "cy") & (random.random(300) < 0.5)
    rows["label"] = rows["crop"].mask(guesses, random.choice(CROPS, 300))
    rows[CROPS] = cross_val_predict(LogisticRegression(), rows[kinds.FEATURES], rows["label"], method="predict_proba")
    return rows


@pytest.fixture(scope="module")
def scores(rows):
    return cbm_jobs.audit(rows["label"], probabilities=rows[CROPS].to_numpy(), quiet=True)["rows"]["score"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_call_ranks_the_wrong_labels(rows, scores):
    is_wrong = rows["label"] != rows["crop"]
    of_given = rows[CROPS].to_numpy()[np.arange(300), rows["label"].map(CROPS.index)]
    assert metrics.roc_auc_score(is_wrong, scores) > metrics.roc_auc_score(is_wrong, -of_given) - 0.01 > 0.9


@pytest.mark.parametrize("prefix", ["", "p_", "class: "])
def test_tables_match_by_image_and_by_class(rows, scores, cbm, prefix):
    rows[["id", "label"]].to_csv("labels.csv", index=False)
    rows[["id", *CROPS[::-1]]].set_index("id").add_prefix(prefix)[::-1].to_csv("p.csv")
    result = cbm("audit", "labels.csv", "--probabilities", "p.csv", "--out", "audit.csv")
    assert "the given probabilities" in result.stdout, result.stderr
    found = pd.read_csv("audit.csv", index_col="image")["score"][rows["id"]]
    assert found.tolist() == pytest.approx(scores.tolist(), abs=0.01)


def test_class_numbers_are_the_columns_even_if_no_label_has_one():
    probabilities = np.random.default_rng(0).dirichlet([0.2] * 12, 600)
    labels = np.where(probabilities.argmax(1) == 2, 11, probabilities.argmax(1))
    rows = cbm_jobs.audit(labels, probabilities=probabilities, quiet=True)["rows"]
    is_clear = probabilities.max(1) > 0.8
    assert rows["suggested"][is_clear].astype(int).tolist() == probabilities.argmax(1)[is_clear].tolist()


def test_annotators_are_ranked_and_a_review_is_read(rows):
    table = rows[["id", "label", "annotator", *CROPS]]
    result = cbm_jobs.audit(table, "audit.csv", probabilities=table, quiet=True)
    assert result["annotators"][-1]["annotator"] == "cy"
    audit = pd.read_csv("audit.csv")
    audit.assign(reviewed=audit["image"].map(rows.set_index("id")["crop"])).to_csv("audit.csv", index=False)
    result = cbm_jobs.audit(table, "audit.csv", probabilities=table, quiet=True)
    assert result["low"] == result["high"] == (rows["label"] != rows["crop"]).sum()


def test_a_packed_data_set_can_be_cleaned_with_them(rows):
    kinds.pack(rows, "data", label="label")
    result = cbm_jobs.audit("data", "audit.csv", probabilities=rows[["id", *CROPS]], quiet=True)
    changes = cbm_jobs.clean("data", "clean", audit="audit.csv", suspects="drop", quiet=True)
    assert changes["splits"]["train"]["dropped"] == (pd.read_csv("audit.csv")["score"] > 0.5).sum() > 0
    assert result["count"] == 300


def test_findings_as_a_matrix_or_as_lists(rows):
    truth = rows[["fuzzy", "orange", "pitted"]].to_numpy()
    given = truth ^ (np.random.default_rng(0).random(truth.shape) < 0.1)
    probabilities = 1 / (1 + np.exp(-3 * (rows[kinds.FEATURES[:3]].to_numpy() - [0, 0.4, 0.9])))
    for labels in (
        given,
        given.tolist(),
        pd.DataFrame(given, columns=list("zyx")),
        [np.flatnonzero(row).tolist() for row in given],
    ):
        found = cbm_jobs.audit(labels, probabilities=probabilities, multi_label=True, quiet=True)["rows"]
        assert metrics.roc_auc_score((given != truth).ravel(), found["score"]) > 0.98


def test_the_probabilities_break_a_tie_between_raters(rows):
    other = rows["crop"].where(rows.index % 4 > 0, rows["crop"].map(dict(zip(CROPS, np.roll(CROPS, 1), strict=True))))
    table = pd.DataFrame({"ann": rows["label"], "bob": other})
    options = {"label": "*", "label_columns": "raters", "quiet": True}
    alone = cbm_jobs.consensus(table, method="majority", **options)["rows"]
    helped = cbm_jobs.consensus(table, probabilities=rows[CROPS], **options)["rows"]
    assert (helped["label"] == rows["crop"]).mean() > (alone["label"] == rows["crop"]).mean() + 0.08


def with_row_7(rows, values):
    changed = rows[["id", *CROPS]].copy()
    changed.loc[7, CROPS] = values
    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: with_row_7(rows, [0.5, 0.2, 0.1]), "do not add up to 1: row 7 (0.8)"),
        (lambda rows: with_row_7(rows, [2.5, -1, -0.5]), "not from 0 to 1: row 7 (2.5)"),
        (lambda rows: with_row_7(rows, [0.5, np.nan, 0.5]), "row 7 (melon)"),
        (lambda rows: rows[["id", *CROPS]].rename(columns={"melon": "mellon"}), "no column for melon (first in row "),
        (lambda rows: rows[CROPS[:2]].to_numpy(), "have 2 columns, and the labels 3 classes"),
        (lambda rows: rows[CROPS].to_numpy()[1:], "299 rows of probabilities, and labels for 300"),
        (lambda rows: rows[["id", *CROPS]].drop(index=7), "have no probabilities: leaf7"),
        (lambda rows: pd.get_dummies(rows["label"]).astype(int), "labels or decisions"),
    ],
)
def test_bad_probabilities_are_named_with_their_row(rows, change, message):
    with pytest.raises(UserError, match=re.escape(message)):
        cbm_jobs.audit(rows[["id", "label"]], probabilities=change(rows), quiet=True)


def test_a_column_of_remarks_is_no_class(rows, scores):
    table = rows[["id", "label", *CROPS]].assign(remarks="checked")
    found = cbm_jobs.audit(table, probabilities=table, quiet=True)["rows"]
    assert found["score"].tolist() == pytest.approx(scores.tolist(), abs=0.01)


def test_labels_that_are_all_blank_are_refused(rows):
    with pytest.raises(UserError, match="label is missing in every row"):
        cbm_jobs.audit(rows[["id"]].assign(label=""), probabilities=rows[["id", *CROPS]])


def test_rows_in_another_order_are_refused_unless_their_column_is_named(rows, scores):
    table = rows.rename(columns={"id": "id_code"})
    labels, shuffled = table[["id_code", "label"]], table[["id_code", *CROPS]][::-1]
    with pytest.raises(UserError, match="same index in another order"):
        cbm_jobs.audit(labels["label"], probabilities=shuffled[CROPS])
    with pytest.raises(UserError, match="add --image 'id_code'"):
        cbm_jobs.audit(labels, probabilities=shuffled.reset_index(drop=True))
    found = cbm_jobs.audit(labels, probabilities=shuffled, image="id_code", quiet=True)["rows"]
    assert found["score"].tolist() == pytest.approx(scores.tolist(), abs=0.01)


def test_an_array_whose_columns_are_in_another_order_is_refused(rows):
    with pytest.raises(UserError, match="the one that was taken for squash predicts gourd"):
        cbm_jobs.audit(rows["label"], probabilities=rows[CROPS[::-1]].to_numpy())


def test_a_missing_label_keeps_the_other_rows_in_place(rows, scores):
    found = cbm_jobs.audit(rows["label"].mask(rows.index == 5), probabilities=rows[CROPS].to_numpy(), quiet=True)
    assert found["rows"]["score"].tolist() == pytest.approx(scores.drop(5).tolist(), abs=0.05)
