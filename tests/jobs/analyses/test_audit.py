import json

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_jobs.data import synthetic
from tracked import mlflow_run


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """One annotator always says red, and another first appears in val."""
    folder, rows = tmp_path_factory.mktemp("audit"), toy.rich_rows(train=160)
    toy.write_table(folder / "source", rows)
    for row in rows:
        row["true_label"] = row["label"]
        row["label"] = "red" if row["annotator"] == 3 else row["label"]
        row["annotator"] = "newcomer" if row["split"] == "val" else row["annotator"]
    return toy.write_table(folder / "source", rows)


def trained(table, name, **roles):
    data, run = table.parents[1] / name, table.parents[1] / f"{name}-run"
    cbm_jobs.pack_table(table, data, image="image", **{"label": "label", **roles}, split="split", quiet=True)
    toy.train_here(toy.config("tram", {"epochs": 10, "checkpoint_seconds": 60, "select": "last"}), data, run)
    return data, run


def test_wrong_labels_come_first_with_the_right_suggestion(table, tmp_path):
    data, run = trained(table, "noisy", privileged="annotator")
    done = toy.cbm("audit", run, "--data", data, "--out", tmp_path / "audit.csv", "--json")
    result, found = json.loads(done.stdout), pd.read_csv(tmp_path / "audit.csv")
    assert list(found) == ["image", "label", "suggested", "score", "annotator"]
    assert (len(found), found["score"].is_monotonic_decreasing) == (200, True)
    truth = found["image"].map(dict(pd.read_csv(table)[["image", "true_label"]].to_numpy()))
    assert (found["suggested"] == truth).mean() > 0.93  # the labels themselves are 87% right
    assert roc_auc_score(found["label"] != truth, found["score"]) > 0.99
    assert result["disputed"] == (found["label"] != found["suggested"]).sum()
    assert result["annotators"][-1]["annotator"] == "3"

    on_val = cbm_jobs.audit(run, tmp_path / "audit.csv", data=data, split="val", quiet=True)
    assert [row["annotator"] for row in on_val["annotators"]] == ["newcomer"]
    assert cbm_jobs.audit(run, tmp_path / "audit.csv", data=data, split="test", quiet=True)["annotators"] == []
    with pytest.raises(UserError, match="is not an audit"):
        cbm_jobs.audit(run, table, data=data)


def test_a_real_label_is_scored_by_its_distance(table, tmp_path):
    rows = pd.read_csv(table)
    rows["value"] = rows["label"].map(toy.CLASSES.index)
    rows.to_csv(table.with_name("values.csv"), index=False)
    data, run = trained(table.with_name("values.csv"), "real", label="value", privileged="annotator", regression=True)
    result = cbm_jobs.audit(run, tmp_path / "audit.csv", data=data, quiet=True)
    found, std = pd.read_csv(tmp_path / "audit.csv"), rows["value"][rows["split"] == "train"].std(ddof=0)
    assert found["score"].to_numpy() == pytest.approx((found["label"] - found["suggested"]).abs() / std, abs=1e-5)
    assert result["annotators"][-1]["annotator"] == "3"


def test_a_column_that_gives_the_label_away_draws_a_warning(table, tmp_path, capsys):
    roles = {"image": "image", "label": "label", "split": "split", "privileged": ["annotator", "true_label"]}
    cbm_jobs.pack_table(table, tmp_path / "data", **roles, quiet=True)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "true_label seems to give the label away" in warning


def test_mlflow_shows_the_latest_audit(data, tmp_path, client):
    cbm_jobs.train("baseline", data, run := tmp_path / "run", {**toy.SETTINGS, "epochs": 1}, quiet=True)
    cbm_jobs.audit(run, tmp_path / "audit.csv", quiet=True)
    document = json.loads((stored := run / "analyses/audit-train.json").read_text())
    (point,) = document["points"]
    for later, score in enumerate([-1.0, point["values"]["audit-train/mean_score"]], start=1):
        again = {**point, "time": point["time"] + later, "values": {"audit-train/mean_score": score}}
        stored.write_text(json.dumps({**document, "points": [again]}))
        cbm_jobs.deliver(run, quiet=True)
        assert mlflow_run(client, run).data.metrics["audit-train/mean_score"] == score


def test_the_demos_annotators_do_not_give_the_label_away(tmp_path):
    table = synthetic.draw_table(tmp_path)
    roles = {"image": "image", "label": "label", "split": "split", "concepts": "*", "privileged": "annotator"}
    assert cbm_jobs.pack_table(table, tmp_path / "data", **roles, quiet=True)["warnings"] == []
