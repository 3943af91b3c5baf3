"""Comparisons, on runs whose scores are made up so that the answers are known."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_core.events import ignore_event
from cbm_core.storage.spreadsheets import as_csv
from cbm_distributed.launch.resources import Resources
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.split_scores import SplitScores, write_split_scores
from cbm_jobs.comparisons.display import comparison_markdown, readable_rows, spreadsheet_rows
from cbm_jobs.comparisons.groups import find_baseline, find_groups
from cbm_jobs.comparisons.table import build_comparison
from cbm_jobs.runs.attempts import begin_attempt
from cbm_shards.format.dataset import Dataset
from tracked import mlflow_run

BASELINE, TRAM = [0.40, 0.50, 0.60], [0.43, 0.52, 0.64]  # the seeds differ by far more than the methods do
IMAGES = 30_000
DIFFICULTY = np.random.default_rng(0).permutation(IMAGES) / IMAGES  # a model gets those below its accuracy right


def split_scores(accuracy):
    """Return the scores.json of a model with this accuracy, whose nll is its error."""
    is_right = accuracy > DIFFICULTY
    rests = [np.delete(is_right, slice(block, None, 30)).mean() for block in range(30)]
    without_block = {"accuracy": rests, "nll": [1 - rest for rest in rests]}
    return SplitScores(units=IMAGES, blocks="same", without_block=without_block, missed_classes={})


@pytest.fixture
def make_runs(data, tmp_path):
    """Return a function that writes a finished run for each accuracy, one seed each, and returns the paths."""

    def make(method, accuracies, settings=None, first_seed=0, recipe=None, on=data):
        paths = []
        for seed, accuracy in enumerate(accuracies, start=first_seed):
            run = RunFolder(tmp_path / f"run{len(list(tmp_path.iterdir()))}")
            config = toy.config(method, {**(settings or {}), "seed": seed})
            begin_attempt(run, recipe or method, config, Dataset(on), None, None, Resources(1, 1, 0))
            (run.path / "metrics.json").write_text(
                json.dumps({"test": {"count": IMAGES, "accuracy": accuracy, "nll": 1 - accuracy}})
            )
            write_split_scores(run.path, {"test": split_scores(accuracy)})
            paths.append(str(run.path))
        return paths

    return make


def compare_on_test(paths, baseline=None):
    groups = find_groups(paths, ignore_event)
    return build_comparison(groups, "test", find_baseline(groups, baseline))


def test_the_difference_is_paired_by_seed(make_runs):
    result = compare_on_test([*make_runs("tram", TRAM)[::-1], *make_runs("baseline", BASELINE)])
    baseline, tram = result["rows"]
    assert baseline["metrics"]["accuracy"] == pytest.approx({"mean": 0.5, "std": 0.1})
    of_seeds = stats.ttest_rel(TRAM, BASELINE).confidence_interval().high - 0.03
    by_image = np.mean([(a > DIFFICULTY) * 1.0 - (b > DIFFICULTY) for a, b in zip(TRAM, BASELINE, strict=True)], 0)
    of_images = stats.t.ppf(0.975, 29) * stats.sem(by_image.reshape(-1, 30).mean(0))
    low, high = 0.03 + np.hypot(of_seeds, of_images) * np.array([-1, 1])
    expected = {"mean": 0.03, "low": low, "high": high, "pairs": 3}
    assert tram["difference"]["accuracy"] == pytest.approx(expected, abs=1e-6)
    assert "| tram | 3 | 0.530 ± 0.105 | 0.470 ± 0.105 | +0.030 (+0.005 to +0.055) |" in comparison_markdown(result)
    row = list(csv.DictReader(io.StringIO(as_csv(spreadsheet_rows(result)))))[1]
    assert float(row["nll_difference_low"]) == pytest.approx(-high)


def test_runs_without_stored_scores_get_the_widest_interval_that_their_means_allow(make_runs):
    paths = [*make_runs("baseline", BASELINE), *make_runs("tram", TRAM)]
    Path(paths[0], "scores.json").unlink()
    result = compare_on_test(paths)
    # The data has 13 test images, and models of accuracy 0.50 and 0.53 can differ on 97% of them.
    of_images = stats.t.ppf(0.975, 12) * np.sqrt(0.97 / 13 + 2 / 13**2)
    of_seeds = stats.ttest_rel(TRAM, BASELINE).confidence_interval().high - 0.03
    difference = result["rows"][1]["difference"]
    assert difference["accuracy"]["high"] == pytest.approx(0.03 + np.hypot(of_images, of_seeds))
    assert difference["nll"]["high"] is None
    assert readable_rows(result)[1]["verdict"] == "unclear"
    assert "The runs of tram cannot be paired with the baseline's image by image" in comparison_markdown(result)


def test_rows_that_are_not_shown_still_count_as_comparisons(make_runs):
    paths = [*make_runs("baseline", BASELINE), *make_runs("tram", TRAM), *make_runs("joint", [0.41, 0.49, 0.6])]
    groups = find_groups(paths, ignore_event)
    whole = build_comparison(groups, "test", groups[0])
    best = build_comparison(groups, "test", groups[0], shown=groups[:2])
    assert best["rows"] == whole["rows"][:2]
    assert "holds for all 2 comparisons together" in comparison_markdown(best)


def test_verdicts_and_names(make_runs):
    paths = [
        *make_runs("baseline", BASELINE),
        *make_runs("tram", [0.53, 0.62, 0.74]),
        *make_runs("tram", [0.45, 0.46, 0.6], {"privileged.control": "shuffle"}),
    ]
    paths += [
        *make_runs("joint", [0.2, 0.3, 0.39]),
        *make_runs("multitask", [0.41, 0.51, 0.61]),
        *make_runs("cem", [0.9, 0.9], first_seed=2),
    ]
    verdicts = {row["test"]: row["verdict"] for row in readable_rows(compare_on_test(paths))}
    assert verdicts == {
        "baseline": None,
        "tram": "better",
        "tram control=shuffle": "unclear",
        "joint": "worse",
        "multitask": "unclear",
        "cem": "needs 2 seeds",
    }
    assert compare_on_test(paths, "tram control=shuffle")["rows"][0]["name"] == "tram control=shuffle"


def test_runs_that_differ_in_more_than_the_seed_are_never_averaged(make_runs):
    two_seeds = make_runs("tram", TRAM[:2])
    with pytest.raises(UserError, match=r"more than the seed:\n  epochs: 3 and 5"):
        compare_on_test([*two_seeds, *make_runs("tram", [0.9], {"epochs": 5}, first_seed=2)])
    rows = compare_on_test([*two_seeds, *make_runs("tram", [0.9], {"epochs": 5})])["rows"]
    assert [(row["name"], row["seeds"]) for row in rows] == [("tram epochs=3", [0, 1]), ("tram epochs=5", [0])]
    assert compare_on_test([*two_seeds, *make_runs("tram", [0.9], {"log_every": 7}, first_seed=2)])["rows"][0][
        "seeds"
    ] == [0, 1, 2]


def test_a_run_counts_once(make_runs):
    paths = make_runs("tram", TRAM)
    (row,) = compare_on_test([*paths, paths[0], *make_runs("tram", TRAM[:1])])["rows"]
    assert row["metrics"]["accuracy"]["mean"] == pytest.approx(0.53)
    with pytest.raises(UserError, match="same settings and seed"):
        compare_on_test([*paths, *make_runs("tram", [0.1])])


def test_an_unfair_comparison_says_so(make_runs, tmp_path_factory):
    other = toy.packed(tmp_path_factory.mktemp("other"), toy.rich_rows(train=9), **toy.ROLES)
    result = compare_on_test(
        [*make_runs("baseline", BASELINE), *make_runs("tram", TRAM, {"epochs": 9}), *make_runs("cem", TRAM, on=other)]
    )
    assert [bool(row["difference"]) for row in result["rows"]] == [False, True, False]
    assert "There is no Δ for cem data=" in comparison_markdown(result)
    assert "differ from the baseline in epochs" in comparison_markdown(result)


def test_runs_are_paired_wherever_their_test_rows_are_the_same(make_runs, data, tmp_path_factory):
    layer = tmp_path_factory.mktemp("layers") / "cleaned"
    cbm_jobs.clean(data, layer, drop_annotators="1", quiet=True)
    paths = [*make_runs("baseline", BASELINE), *make_runs("baseline", TRAM, on=layer)]
    shutil.rmtree(layer)
    rows = compare_on_test(paths)["rows"]
    assert [row["name"] for row in rows] == ["baseline data=data", "baseline data=cleaned"]
    assert rows[1]["difference"]["accuracy"]["mean"] == pytest.approx(0.03)


def test_another_recipe_of_the_baselines_method_is_not_the_baseline(make_runs, data, tmp_path_factory):
    paths = [
        *make_runs(
            "baseline",
            TRAM,
            {"ema_decay": 0.9},
            recipe="averaged",
            on=toy.packed(tmp_path_factory.mktemp("fewer"), toy.rich_rows(train=20), **toy.ROLES),
        ),
        *make_runs("baseline", BASELINE),
    ]
    result = compare_on_test(paths)
    assert result["baseline"].startswith("baseline data=toy")


def test_a_run_of_the_first_release_is_named_after_its_method(make_runs):
    (path,) = make_runs("tram", [0.5], recipe="mine")
    record = json.loads((file := Path(path, "run.json")).read_text())
    del record["recipe"]
    file.write_text(json.dumps(record))
    assert compare_on_test([path])["rows"][0]["name"] == "tram"


@pytest.mark.full
def test_the_command_logs_one_run_however_often_it_is_repeated(cbm, make_runs, tmp_path, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "compared")
    paths = [*make_runs("baseline", BASELINE), *make_runs("tram", TRAM)]
    assert "better" in cbm("compare", *paths).stdout
    assert json.loads(cbm("compare", *paths, "--json", "--out", tmp_path / "out").stdout) == compare_on_test(paths)
    (run,) = client.search_runs([client.get_experiment_by_name("compared").experiment_id])
    assert "+0.030 (+0.005 to +0.055)   " in run.data.tags["mlflow.note.content"]
    assert "analyses/comparison-test.png" in {file.path for file in client.list_artifacts(run.info.run_id, "analyses")}


@pytest.mark.full
def test_a_model_in_mlflow_is_compared_like_its_folder(data, tmp_path, client):
    cbm_jobs.train("baseline", data, tmp_path / "run", {**toy.SETTINGS, "epochs": 1}, quiet=True)
    run_id = mlflow_run(client, tmp_path / "run").info.run_id
    client.create_registered_model("compared")
    client.create_model_version("compared", f"runs:/{run_id}/model", run_id)
    groups = find_groups(["models:/compared/1"], ignore_event)
    assert build_comparison(groups, "test", groups[0]) == compare_on_test([str(tmp_path / "run")])
