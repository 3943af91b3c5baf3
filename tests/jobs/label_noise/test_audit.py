"""`cbm audit` on toy data with planted mistakes."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_jobs.demos import synthetic
from cbm_jobs.label_noise.display import print_audit
from cbm_shards import Loader
from tracked import mlflow_run

FROZEN = {"backbone.frozen": True, **toy.FP32}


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


def trained(table, name, settings, **roles):
    """Pack `table` and train TRAM on it. Return the data's folder and the run's."""
    data, run = table.parents[1] / name, table.parents[1] / f"{name}-run"
    cbm_jobs.pack_table(table, data, image="image", **{"label": "label", **roles}, split="split", quiet=True)
    toy.train_here(
        toy.config("tram", {"epochs": 10, "checkpoint_seconds": 60, "select": "last", **settings}), data, run
    )
    return data, run


@pytest.mark.full
def test_wrong_labels_come_first_with_the_right_suggestion(table, tmp_path, cbm):
    data, run = trained(table, "noisy", {}, privileged="annotator")
    done = cbm("audit", run, "--data", data, "--out", tmp_path / "audit.csv", "--json", "--parallel", 1)
    result = json.loads(done.stdout)
    found = pd.read_csv(tmp_path / "audit.csv")
    assert list(found) == [
        "image",
        "label",
        "suggested",
        "score",
        "annotator",
        "confidence",
        "split",
        "spot_check",
        "reviewed",
    ]
    assert len(found) == 200
    assert found["score"].is_monotonic_decreasing
    truth = found["image"].map(dict(pd.read_csv(table)[["image", "true_label"]].to_numpy()))
    assert (found["suggested"] == truth).mean() > 0.93  # the labels themselves are 87% right
    assert roc_auc_score(found["label"] != truth, found["score"]) > 0.99
    assert result["disputed"] == (found["label"] != found["suggested"]).sum()
    assert result["judge"] == "folds"
    assert result["folds"] == 3
    assert result["wrong"] == pytest.approx((found["label"] != truth).sum(), rel=0.2)
    worst = result["annotators"][-1]
    assert worst["annotator"] == "3"
    assert worst["confusions"][0]["given"] == "red"
    assert worst["low"] < (found["label"] == truth)[found["annotator"] == 3].mean() < worst["high"] < 0.6

    on_val = cbm_jobs.audit(run, tmp_path / "audit.csv", data=data, split="val", quiet=True)
    assert [row["annotator"] for row in on_val["annotators"]] == ["newcomer"]
    assert cbm_jobs.audit(run, tmp_path / "audit.csv", data=data, split="test", quiet=True)["annotators"] == []
    with pytest.raises(UserError, match="is not an audit"):
        cbm_jobs.audit(run, table, data=data)


def test_a_real_label_is_scored_by_its_distance(table, tmp_path):
    rows = pd.read_csv(table)
    rows["value"] = rows["label"].map(toy.CLASSES.index)
    rows.to_csv(table.with_name("values.csv"), index=False)
    data, run = trained(
        table.with_name("values.csv"), "real", FROZEN, label="value", privileged="annotator", regression=True
    )
    result = cbm_jobs.audit(run, tmp_path / "audit.csv", data=data, quiet=True)
    found = pd.read_csv(tmp_path / "audit.csv")
    std = rows["value"][rows["split"] == "train"].std(ddof=0)
    assert found["score"].to_numpy() == pytest.approx((found["label"] - found["suggested"]).abs() / std, abs=1e-5)
    assert result["annotators"][-1]["annotator"] == "3"


def test_a_column_that_gives_the_label_away_draws_a_warning(table, tmp_path, capsys):
    roles = {"image": "image", "label": "label", "split": "split", "privileged": ["annotator", "true_label"]}
    cbm_jobs.pack_table(table, tmp_path / "data", **roles, quiet=True)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "true_label seems to give the label away" in warning


@pytest.mark.full
def test_mlflow_shows_the_latest_audit(data, tmp_path, client):
    cbm_jobs.train("baseline", data, run := tmp_path / "run", {**toy.SETTINGS, **FROZEN, "epochs": 1}, quiet=True)
    cbm_jobs.audit(run, tmp_path / "audit.csv", quiet=True)
    document = json.loads((stored := run / "analyses/audit-train.json").read_text())
    (point,) = document["points"]
    for later, score in enumerate([-1.0, point["values"]["audit-train/mean_score"]], start=1):
        again = {**point, "time": point["time"] + later, "values": {"audit-train/mean_score": score}}
        stored.write_text(json.dumps({**document, "points": [again]}))
        cbm_jobs.deliver(run, quiet=True)
        assert mlflow_run(client, run).data.metrics["audit-train/mean_score"] == score


@pytest.mark.full
def test_the_demos_annotators_do_not_give_the_label_away(tmp_path):
    table = synthetic.draw_table(tmp_path)
    roles = {"image": "image", "label": "label", "split": "split", "concepts": "*", "privileged": "annotator"}
    assert cbm_jobs.pack_table(table, tmp_path / "data", **roles, quiet=True)["warnings"] == []


def test_a_network_that_has_memorised_its_labels_does_not_judge_them(tmp_path):
    random = np.random.default_rng(0)
    rows = list({row["image"]: row for row in toy.rich_rows(train=90)[::-1]}.values())
    toy.write_table(tmp_path / "source", rows)
    wrong = {row["image"] for row in rows if row["split"] == "train" and random.random() < 0.25}
    for row, shift in zip(rows, random.integers(1, 3, len(rows)), strict=True):
        if row["image"] in wrong:
            row["label"] = toy.CLASSES[toy.CLASSES.index(row["label"]) - shift]
    data, run = toy.packed(tmp_path, rows, split="split"), tmp_path / "run"
    settings = {
        **FROZEN,
        "backbone.dense": 256,
        "epochs": 150,
        "optimizer.lr": 0.01,
        "select": "last",
        "checkpoint_seconds": 60,
        "batch_size": 45,
    }
    toy.train_here(toy.config(settings=settings), data, run)
    (batch,) = Loader(data, batch_size=90, image_size=16)
    assert (load_model(run).predictor(batch.image).label.argmax(1) == batch.label).all()
    result = cbm_jobs.audit(run, tmp_path / "audit.csv", data=data, quiet=True)
    assert result["wrong"] == pytest.approx(len(wrong), rel=0.2)
    assert len(wrong & set(pd.read_csv(tmp_path / "audit.csv")["image"][: len(wrong)])) >= len(wrong) - 2


@pytest.mark.full
def test_concepts_and_all_splits_are_audited_and_can_be_cleaned(tmp_path, capsys):
    rows = toy.rich_rows(train=120, val=40, test=40)
    flipped = [row for row in rows if row["annotator"] == 2 and row["is_red"] != ""][::2]
    for row in flipped:
        row["is_red"] = 1 - row["is_red"]
    data, run = toy.packed(tmp_path, rows, **toy.ROLES), tmp_path / "run"
    toy.train_here(toy.config("sequential", {**FROZEN, "epochs": 20, "checkpoint_seconds": 60}), data, run)
    result = cbm_jobs.audit(run, tmp_path / "audit.csv", data=data, split="all", quiet=True)
    assert {name: noise["count"] for name, noise in result["splits"].items()} == {"train": 150, "val": 40, "test": 40}
    assert result["wrong"] < 5
    assert result["agreement"]["agreement"] == 1
    found = pd.read_csv(tmp_path / "audit-concepts.csv", dtype=str)
    assert len(found) == sum(row[name] != "" for row in rows for name in ("is_red", "tone"))
    assert set(found["image"][: len(flipped)]) == {row["image"] for row in flipped}
    assert result["concepts"]["by_concept"][0]["concept"] == "is_red"
    assert min(result["annotators"], key=lambda row: row["concept_reliability"])["annotator"] == "2"
    print_audit("audit.csv", json.loads(json.dumps(result, allow_nan=False)))
    assert capsys.readouterr().out.startswith(f"Between 0 and {result['high']:.0f} of the 230 labels")

    cleaned = cbm_jobs.clean(
        data, tmp_path / "cleaned", audit=tmp_path / "audit-concepts.csv", suspects="relabel", quiet=True
    )
    assert cleaned["splits"]["train"]["concept_values"] == len(flipped)
    (batch,) = Loader(tmp_path / "cleaned", batch_size=120, image_size=8)
    assert (batch.concepts[:, 0] == (batch.label == 2))[~batch.concepts[:, 0].isnan()].all()


def test_a_review_is_not_overwritten(data, tmp_path):
    toy.train_here(toy.config(settings={**FROZEN, "epochs": 1}), data, tmp_path / "run")
    cbm_jobs.audit(tmp_path / "run", out := tmp_path / "audit.csv", data=data, quiet=True)
    out.write_text(out.read_text().replace(",\n", ",drop\n", 1))
    saved = out.read_bytes()
    cbm_jobs.audit(tmp_path / "run", out, data=data, quiet=True)
    assert out.read_bytes() == saved


@pytest.mark.full
@pytest.mark.long
def test_folds_train_side_by_side_on_ray_and_are_reused(table, tmp_path):
    data, run = trained(table, "folded", {"epochs": 3, **toy.RANDOM_VIEWS}, privileged="annotator")
    arguments = ["audit", run, "--data", data, "--folds", 2, "--out", tmp_path / "audit.csv"]
    assert "Fold 2 of 2 has finished" in toy.cbm(*arguments, "--parallel", 2).stderr
    first = (tmp_path / "audit.csv").read_text()
    stages = {path: path.stat().st_mtime for path in run.glob("stages/*/weights*")}
    assert len(stages) == 3
    assert toy.cbm(*arguments, "--parallel", 1, "--cpus-per-worker", 1).returncode == 0
    assert stages == {path: path.stat().st_mtime for path in run.glob("stages/*/weights*")}
    assert first.count("\n") == (tmp_path / "audit.csv").read_text().count("\n") == 201


@pytest.mark.full
def test_a_fine_tuned_run_is_judged_by_the_backbone_that_it_began_with(data, tmp_path):
    settings = {"backbone.name": "resnet18.a1_in1k", "image_size": 32, "epochs": 1, **toy.FP32}
    for name, more in {"tuned": {}, "frozen": FROZEN}.items():
        toy.train_here(toy.config(settings=settings | more), data, tmp_path / name)
        result = cbm_jobs.audit(tmp_path / name, tmp_path / f"{name}.csv", data=data, quiet=True)
        assert result["judge"] == name.replace("tuned", "pretrained")
    assert (tmp_path / "tuned.csv").read_text() == (tmp_path / "frozen.csv").read_text()


@pytest.mark.parametrize(
    ("tinted", "said"), [(0, "it cannot say how many of the 120 labels"), (0.5, "may be far too low")]
)
def test_labels_that_cannot_be_judged_are_not_cleared(tmp_path, capsys, tinted, said):
    """An image without a tint is noise, on which a judge can only guess."""
    rows = [
        {"image": f"{n}.png", "label": toy.CLASSES[n % 2], "split": "train", "annotator": "ana"} for n in range(120)
    ]
    toy.write_table(
        tmp_path / "source", [row if n < 120 * tinted else {**row, "label": ""} for n, row in enumerate(rows)]
    )
    data = toy.packed(tmp_path, rows, split="split", privileged=["annotator"])
    toy.train_here(toy.config(settings={**FROZEN, "epochs": 1}), data, tmp_path / "run")
    print_audit("audit.csv", result := cbm_jobs.audit(tmp_path / "run", tmp_path / "audit.csv", data=data, quiet=True))
    assert said in capsys.readouterr().out
    assert (result["annotators"][0]["low"] == 0) == (tinted == 0)
