"""Commands on data that counts as large, because the limits are lowered."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import cbm_jobs
import toy
from cbm_core.errors import UserError
from cbm_core.events import Notice
from cbm_core.label_noise import annotator_model, scoring
from cbm_core.methods import post_hoc
from cbm_core.models import row_blocks
from cbm_core.ranks import Ranks, Worker
from cbm_core.storage import saved_steps
from cbm_distributed.worker import judges
from cbm_jobs.analyses import worker as analyses
from cbm_jobs.label_noise import audit as audit_module
from cbm_jobs.label_noise import concept_scores
from cbm_jobs.label_noise.worker import AuditOptions, judge_splits
from local_ranks import Crash, CrashAt, on_ranks

TRAIN = 600
FLIPPED = range(0, TRAIN, 20)  # these images have a wrong value of is_red
LIMITS = [
    (row_blocks, "MOST_NUMBERS_WHOLE", 150),
    (row_blocks, "NUMBERS_IN_A_BLOCK", 600),
    (judges, "MOST_ROWS_TO_FIT", 400),
    (judges, "OUTPUTS_AT_ONCE", 300),
    (scoring, "NUMBERS_AT_ONCE", 3200),
    (scoring, "NUMBERS_TO_FIT_ON", 3200),
    (annotator_model, "ANSWERS_TO_BE_KNOWN", 100),
    (concept_scores, "MOST_VALUES_WHOLE", 600),
    (concept_scores, "FEWEST_LISTED", 10),
    (audit_module, "FEWEST_LISTED", 10),
    (saved_steps, "SECONDS_WORTH_SAVING", 0),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The data, a post-hoc run that was fitted on a sample, and the run's events."""
    folder, rows, events = tmp_path_factory.mktemp("many"), toy.colour_rows(TRAIN, 60, 90), []
    for number in FLIPPED:
        rows[number]["is_red"] ^= 1
    data = toy.packed(folder, rows, split="split", concepts=("is_*",))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(post_hoc, "MOST_ROWS_TO_FIT", 300)
        config = toy.config("post-hoc", {**toy.FP32, "backbone.frozen": True, "method.l1": 0.01})
        metrics = toy.train_here(config, data, folder / "run", events.append)
    assert metrics["test"]["accuracy"] > 0.95
    return data, folder / "run", events


@pytest.fixture
def limits(monkeypatch):
    for limit in LIMITS:
        monkeypatch.setattr(*limit)


def test_post_hoc_says_that_it_used_a_sample(trained):
    assert Notice("The fit uses a stratified sample of 300 of the 600 training rows.") in trained[2]


@pytest.mark.usefixtures("limits")
def test_a_large_table_of_concepts_has_the_suspects_and_a_spot_check_that_narrows_the_range(trained, tmp_path):
    data, run, _ = trained
    audit = partial(cbm_jobs.audit, run, tmp_path / "audit.csv", data=data, split="all", quiet=True)
    result = audit()["concepts"]
    table = pd.read_csv(result["file"])
    is_flipped = table["image"].isin([f"{n}.png" for n in FLIPPED]) & (table["concept"] == "is_red")
    assert result["count"] == 2 * 750
    assert result["sampled"] == pytest.approx(600, abs=60)
    assert result["low"] <= len(FLIPPED) <= result["high"] < 3 * len(FLIPPED)
    assert [row["count"] for row in result["by_concept"]] == [750, 750]
    assert result["listed"] == len(table) < 140
    found = int((table["score"] > 0.5).sum())
    assert found >= 0.9 * len(FLIPPED)
    assert is_flipped[:found].all()
    assert sorted(table["spot_check"].dropna()) == list(range(1, 101))

    cleaned = cbm_jobs.clean(data, tmp_path / "layer", audit=result["file"], quiet=True)
    changes = pd.read_csv(tmp_path / "layer/changes.csv")
    assert cleaned["splits"]["train"]["concept_values"] == found
    assert set(changes["image"]) == set(table["image"][:found])

    with pytest.raises(UserError, match="does not list every concept value"):
        cbm_jobs.clean(data, tmp_path / "lower", audit=result["file"], suspects="drop", threshold=0.1, quiet=True)
    assert not (tmp_path / "lower").exists()

    verdicts = np.where(is_flipped, "accept", "keep")
    table.assign(reviewed=np.where(table["spot_check"] > 0, verdicts, "")).to_csv(result["file"], index=False)
    reviewed = audit()["concepts"]
    assert reviewed["reviewed"] == 100
    assert reviewed["low"] <= len(FLIPPED) <= reviewed["high"]


def judged(data, run, worker):
    """Return the scores of the train labels and of the concept values that are kept, with the limits lowered."""
    with pytest.MonkeyPatch.context() as patch:
        for limit in LIMITS:
            patch.setattr(*limit)
        splits = judge_splits(run, data, run / "stages", AuditOptions(("train",), None, None, concepts=True), worker)
    return [scores.score.numpy() for split in splits for scores in (split.label_scores, split.concept_scores)]


def test_an_interrupted_audit_goes_on_and_leaves_nothing_behind(trained, monkeypatch):
    data, run, _ = trained
    expected = judged(data, run, Worker(Ranks(), 1))
    with pytest.raises(Crash):
        judged(data, run, Worker(Ranks(), 1, CrashAt("scoring train concepts", 2)))
    monkeypatch.setattr("cbm_core.label_noise.out_of_fold.minimise_mean", None)  # no head is fitted again
    np.testing.assert_equal(judged(data, run, Worker(Ranks(), 1)), expected)
    assert not list(run.glob("stages/.unfinished-*"))


@pytest.mark.full
def test_two_workers_give_the_scores_of_one(trained):
    data, run, _ = trained
    leader, other = on_ranks(2, partial(judged, data, run))
    np.testing.assert_equal(leader, judged(data, run, Worker(Ranks(), 1)))
    assert other == []


def test_analyses_say_how_many_rows_they_used(trained, monkeypatch, tmp_path, capsys):
    data, run, _ = trained
    for name, most in {"ROWS_TO_SOLVE": 75, "ROWS_TO_PROBE": 90, "ROWS_TO_SCORE_PROBES": 30}.items():
        monkeypatch.setattr(analyses, f"MOST_{name}", most)
    leakage = cbm_jobs.leakage(run, data=data)
    assert leakage["count"] == 75
    assert leakage["figures"]["chance"] == pytest.approx(1 / 3)  # as the sample is stratified
    assert "sample of 75 of the 600 train rows" in capsys.readouterr().err
    probes = cbm_jobs.probe(run, data=data, quiet=True)
    assert probes["counts"] == {"train": 90, "val": 30, "test": 30}
    assert probes["layers"][-1]["test"]["concept_error"] < 0.05
    monkeypatch.setattr("cbm_jobs.reports.curves_section.MOST_OUTPUTS", 0)
    monkeypatch.setattr("cbm_jobs.reports.curves_section.FEWEST_ROWS", 40)
    cbm_jobs.report(run, tmp_path / "page.html", data=data, images=1, quiet=True)
    assert "least sure first, on 40 random rows" in (tmp_path / "page.html").read_text()
