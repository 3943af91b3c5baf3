"""From a table of simulated people's answers to a curve, a saved answer model, and predictions that use it."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import toy
from cbm_core import UserError, load_model
from cbm_core.answers.answer_file import load_answer_model
from cbm_jobs import intervene, predict, report
from cbm_jobs.common import figure_files

UNTRAINED = {"optimizer.lr": 1e-9, "epochs": 1, **toy.FP32}  # so that only the answers tell the label


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return toy.packed(tmp_path_factory.mktemp("wide"), toy.rich_rows(60, 45, 30), **toy.ROLES)


@pytest.fixture
def people():
    """A table in which ana is always right, and bo always says "warm". They answer about 20 of the 30 test images."""
    rows = pd.DataFrame(toy.rich_rows(60, 45, 30)).drop_duplicates("image").iloc[:-10]
    ana = rows[["image"]].assign(
        annotator="ana", tone=rows["label"].map({"red": "warm", "green": "fresh", "blue": "cold"})
    )
    return pd.concat([ana, ana.assign(annotator="bo", tone="warm")])


@pytest.fixture(scope="module")
def shared_run(wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared") / "run"
    toy.train_here(toy.config("joint", UNTRAINED), wide, folder)
    return folder


@pytest.fixture
def run(shared_run, tmp_path):
    """A copy of the run that a test may change."""
    return shutil.copytree(shared_run, tmp_path / "run")


@pytest.fixture(autouse=True)
def _no_charts(request, monkeypatch):
    """Drawing the chart is most of the time of `intervene` here, so only the test of the command does it."""
    if "shows_both_uses" not in request.node.name:
        monkeypatch.setattr(figure_files, "save_figure", lambda figure, path: None)


@pytest.mark.parametrize("method", ["joint", "baseline"])
def test_predict_gives_the_last_point_of_the_curve(wide, people, tmp_path, method):
    toy.train_here(toy.config(method, UNTRAINED), wide, tmp_path)
    result = intervene(tmp_path, "informative", answers=people, use="evidence", data=wide, quiet=True)
    assert result["count"] == 40
    assert list(result["curves"]) == (["evidence"] if method == "baseline" else ["override", "evidence"])
    assert result["answer_model"]["trust"]["annotator"] == pytest.approx({"ana": 2, "bo": 0}, abs=0.25)
    for use, curve in result["curves"].items():
        results = predict(tmp_path, answers=people, use=use, data=wide, quiet=True)
        assert len(results) == 40 + 10
        answered = [row for row in results if row["answers"]]
        assert np.mean([row["loss"] for row in answered]) == pytest.approx(curve[-1]["nll"], abs=1e-5)
    assert all(row["label"] == row["truth"] for row in answered if row["annotator"] == "ana")
    assert not any(row["sure_enough"] for row in answered if row["annotator"] == "bo")
    assert all((row["ask_next"] == "tone") != bool(row["answers"]) for row in results)


def test_the_command_shows_both_uses_and_keeps_the_released_columns(run, wide, cbm):
    assert "override accuracy   evidence accuracy" in cbm("intervene", run, "--data", wide, "--orders", 2).stdout
    (table,) = run.glob("analyses/*.csv")
    assert table.with_suffix(".png").is_file()
    assert list(pd.read_csv(table))[:5] == ["groups", "accuracy", "nll", "accuracy_std", "evidence_accuracy"]


def test_a_model_of_people_outlasts_other_commands_and_serves_a_table_without_val(run, wide, people):
    first = intervene(run, answers=people, data=wide, costs={"tone": 50}, sure=0.6, orders=1, quiet=True)
    saved = (run / "answers.safetensors").read_bytes()
    assert not intervene(run, use="evidence", data=wide, orders=1, quiet=True)["answer_model"]["is_of_people"]
    only_test = people[people["image"].str.startswith("test")]
    assert intervene(run, answers=only_test, data=wide, orders=1, quiet=True)["curves"] == first["curves"]
    assert (run / "answers.safetensors").read_bytes() == saved
    assert intervene(run, answers=people, data=wide, orders=1, quiet=True)["answer_model"] == first["answer_model"]


def test_a_smaller_table_does_not_replace_it_and_new_costs_reach_it(run, wide, people):
    def stored():
        return load_answer_model(load_model(run), run).settings

    intervene(run, answers=people, data=wide, orders=1, quiet=True)
    before = stored()
    intervene(run, answers=people[people["annotator"] == "bo"], data=wide, orders=1, quiet=True)
    intervene(run, sure=0.7, costs={"level": 2}, data=wide, orders=1, quiet=True)
    assert stored() == before.model_copy(update={"sure": 0.7, "costs": {"level": 2}})


@pytest.mark.parametrize("splits", [("train", "val"), ("val",)])
def test_without_test_answers_val_is_scored_by_counts_that_it_did_not_enter(run, wide, people, splits):
    """Only on val does a warm tone mean blue."""
    ana = people[(people["annotator"] == "ana") & people["image"].str.startswith(splits)].copy()
    on_val = ana["image"].str.startswith("val")
    ana.loc[on_val, "tone"] = ana["tone"][on_val].map({"warm": "fresh", "fresh": "cold", "cold": "warm"})
    result = intervene(run, answers=ana, use="evidence", data=wide, orders=1, quiet=True)
    assert result["count"] == 45
    assert result["curve"][-1]["accuracy"] < 0.6


def test_a_weight_of_zero_gives_a_warning(run, wide, capsys):
    toy.fit_answers(run, wide, weight=0.0)
    predict(run, use="evidence", data=wide, quiet=True)
    assert "Answers change nothing" in capsys.readouterr().err


def test_the_report_shows_what_people_achieved(run, wide, people, tmp_path):
    curves = intervene(run, "informative", answers=people, data=wide, quiet=True)["curves"]
    report(run, tmp_path / "page.html", data=wide, images=1, quiet=True)
    start, end = (curves["evidence"][point]["accuracy"] for point in (0, -1))
    assert f"answers as evidence: accuracy goes from {start:.1%} to {end:.1%}" in (tmp_path / "page.html").read_text()


def test_test_answers_do_not_enter_the_fit(run, wide, people):
    intervene(run, answers=people, data=wide, orders=1, quiet=True)
    before = predict(run, corrections={"tone": "cold"}, use="evidence", data=wide, quiet=True)
    people.loc[people["image"].str.startswith("test").to_numpy(), "tone"] = "fresh"
    intervene(run, answers=people, data=wide, orders=1, quiet=True)
    assert predict(run, corrections={"tone": "cold"}, use="evidence", data=wide, quiet=True) == before


def test_a_question_that_nobody_can_answer_is_not_asked_again(run, wide, people, cbm, tmp_path):
    intervene(run, answers=people, data=wide, orders=1, quiet=True)
    (table := tmp_path / "answers.csv").write_text("image,tone\n0.jpg,not visible\n")
    asking = ["predict", run, wide.parent / "source/test/0.jpg", "--use", "evidence", "--explain"]
    assert "Ask next: tone." in cbm(*asking).stdout
    assert json.loads(cbm(*asking, "--answers", table, "--json").stdout)[0]["ask_next"] != "tone"
    assert "answered cold" in cbm(*asking, "--set", "tone=cold").stdout
    assert "ask_next" in cbm(*asking, "--csv").stdout


def test_an_answer_model_that_is_damaged_or_another_runs_is_refused(run, wide, tmp_path):
    toy.train_here(toy.config("joint", {**UNTRAINED, "seed": 1}), wide, tmp_path / "other")
    shutil.copy(path := run / "answers.safetensors", tmp_path / "other")
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    for folder, message in ((run, "is damaged"), (tmp_path / "other", "fitted for another model")):
        with pytest.raises(UserError, match=message):
            predict(folder, use="evidence", data=wide)


def test_mistakes_in_the_arguments_are_explained(run, wide, people):
    def of(split):
        return people[people["image"].str.startswith(split)]

    for options, message in [
        ({"answers": of("train")}, "answers no test image: it has 60 train, 0 val, 0 test"),
        ({"answers": of("test"), "policy": "fixed"}, "answers none"),
        ({"answers": "absent.csv"}, "absent.csv is not a file"),
        ({"use": "evidense"}, "Did you mean 'evidence'"),
        ({"policy": "learnt"}, "Only intcem"),
        ({"costs": {"ton": 2}}, "Did you mean 'tone'"),
        ({"costs": {"tone": 0}}, "above 0"),
        ({"sure": 95}, "such as 0.95"),
    ]:
        with pytest.raises(UserError, match=message):
            intervene(run, data=wide, quiet=True, **options)


def test_without_val_answers_people_are_scored_as_ordinary_ones(run, wide, people):
    result = intervene(run, answers=people[people["image"].str.startswith("test")], data=wide, orders=1, quiet=True)
    assert result["curve"] == result["curves"]["evidence"]
    assert result["answer_model"] == load_model(run).answer_model.settings.model_dump(mode="json")
    assert not result["answer_model"]["is_of_people"]
