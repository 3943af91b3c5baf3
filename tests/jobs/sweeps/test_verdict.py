"""The grid did-it-help, and its verdict."""

import pytest

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_core.saved.run_address import find_run
from tracked import children, mlflow_run

QUICK = {
    **toy.SETTINGS,
    **toy.FP32,
    "backbone.frozen": True,
    "augment": "none",
    "epochs": 12,
    "optimizer.lr": 0.01,
    "checkpoint_seconds": 60,
}


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Three of the five annotators always say red, which is then the likeliest label of every image."""
    folder = tmp_path_factory.mktemp("verdict")
    rows = toy.rich_rows(train=150, val=15, test=30)
    toy.write_table(folder / "source", rows)
    for number, row in enumerate(row for row in rows if row["split"] == "train"):
        row["annotator"] = number % 5
        row["label"] = "red" if row["annotator"] > 1 else row["label"]
    return toy.packed(folder, rows, split="split", privileged=["annotator"])


@pytest.mark.full
def test_the_sweep_ends_in_a_sentence_about_the_best_and_its_control(noisy, tmp_path, client):
    settings = {**QUICK, "recipe": ["baseline", "elr", "annotator-confusion", "tram"], "seeds": 2, "select": "last"}
    result = cbm_jobs.sweep("did-it-help", noisy, tmp_path / "sweep", settings, parallel=1, quiet=True)
    verdict = result["verdict"]
    scores = {trial["name"]: trial["test"]["accuracy"] for trial in result["trials"]}
    assert verdict["rows"] == {
        "baseline": "baseline",
        "without_pi": "elr",
        "with_pi": "annotator-confusion",
        "control": "annotator-confusion shuffled",
    }
    gains = [scores[f"annotator-confusion,seed={n}"] - scores[f"annotator-confusion,shuffled,seed={n}"] for n in (0, 1)]
    assert verdict["differences"]["pi"]["mean"] == pytest.approx(sum(gains) / 2)
    assert f"{50 * sum(gains):+.1f} points" in verdict["sentence"]
    over_baseline = [scores[f"annotator-confusion,seed={n}"] - scores[f"baseline,seed={n}"] for n in (0, 1)]
    assert (
        f"annotator-confusion, changes the baseline's test accuracy by {50 * sum(over_baseline):+.1f}"
        in verdict["sentence"]
    )
    assert min(over_baseline) > 0.1
    (row,) = (row for row in result["comparisons"]["test"]["rows"] if row["name"] == "annotator-confusion")
    assert verdict["differences"]["with_pi"] == row["difference"]["accuracy"]
    assert not any("cannot be paired" in note for note in result["comparisons"]["test"]["notes"])
    assert mlflow_run(client, tmp_path / "sweep").data.tags["mlflow.note.content"].startswith(verdict["sentence"])
    chosen = {
        run.info.run_name.partition(",")[0] for run in children(client, tmp_path / "sweep") if "chosen" in run.data.tags
    }
    assert chosen == {"elr", "annotator-confusion"}
    assert find_run(tmp_path / "sweep") == result["winner"]
    assert result["winner"].endswith("/annotator-confusion,seed=0")


def test_recipes_that_do_not_suit_the_data_are_left_out(tmp_path):
    data = toy.packed(tmp_path, toy.rich_rows(9, 3, 3), split="split")
    plan = cbm_jobs.sweep("did-it-help", data, tmp_path / "sweep", QUICK, dry_run=True, quiet=True)
    assert {trial["recipe"] for trial in plan["trials"]} == {"baseline", "averaged", "elr", "soft-consensus-no-pi"}
    with pytest.raises(UserError, match="needs the recipe baseline"):
        cbm_jobs.sweep("did-it-help", data, tmp_path / "sweep", {**QUICK, "recipe": "elr"})
