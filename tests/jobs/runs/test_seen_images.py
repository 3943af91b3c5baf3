"""A model is never scored on an image that it, or a run that it started from, has trained on."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cbm_jobs
from cbm_core import UserError

SMALL = {"backbone.name": "small-cnn", "image_size": 16, "epochs": 1}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Three packs of 30 images. Each is named after its run, and tests on some that the earlier ones train on."""
    folder, random = tmp_path_factory.mktemp("chain"), np.random.default_rng(0)
    for number in range(30):
        Image.fromarray(random.integers(0, 255, (16, 16, 3), np.uint8)).save(folder / f"{number}.png")
    layouts = {
        "first": {"train": range(10), "test": range(24, 30)},
        "second": {"train": range(10, 20), "val": [8, 9, 22, 23], "test": [0, 1, 2, *range(24, 30)]},
        "third": {"train": range(20, 24), "test": [3, 10, 11, *range(24, 30)]},
    }
    for name, layout in layouts.items():
        rows = [(f"{n}.png", "ab"[n % 2], split) for split, numbers in layout.items() for n in numbers]
        table = pd.DataFrame(rows, columns=["image", "label", "split"])
        cbm_jobs.pack_table(table, folder / f"{name}-data", root=folder, image="image", label="label", quiet=True)
    train(folder, "first")
    train(folder, "second", init_from=folder / "first")
    return folder


def train(folder, name, out=None, **settings):
    return cbm_jobs.train("baseline", folder / f"{name}-data", out or folder / name, SMALL | settings)


def test_what_the_first_run_trained_on_is_left_out_of_val_and_test(chain):
    metrics = train(chain, "second", init_from=chain / "first")
    assert metrics["val"]["count"] == 2
    assert metrics["test"]["count"] == 6
    assert cbm_jobs.evaluate(chain / "second", quiet=True)["count"] == 6


def test_the_whole_chain_counts_without_its_earlier_runs(chain, tmp_path, capsys):
    moved = shutil.copytree(chain / "second", tmp_path / "moved", ignore=shutil.ignore_patterns("stages", "run.json"))
    assert train(chain, "third", tmp_path / "third", init_from=moved)["test"]["count"] == 6
    assert "already trained on 3 of the 9 test images" in capsys.readouterr().err


def test_a_run_is_scored_on_other_data_without_what_it_trained_on(chain):
    assert cbm_jobs.evaluate(chain / "first", chain / "third-data", quiet=True)["count"] == 8
    assert len(cbm_jobs.predict(chain / "first", data=chain / "third-data")) == 9


def test_a_run_that_noted_nothing_is_traced_through_its_data(chain, tmp_path):
    older = shutil.copytree(chain / "second", tmp_path / "older", ignore=shutil.ignore_patterns("trained_on.*"))
    assert cbm_jobs.evaluate(older, chain / "third-data", quiet=True)["count"] == 6


def test_a_run_that_cannot_be_traced_is_refused_unless_the_user_vouches_for_the_images(chain, tmp_path, monkeypatch):
    older = shutil.copytree(chain / "first", tmp_path / "older", ignore=shutil.ignore_patterns("trained_on.*"))
    (older / "run.json").write_text((older / "run.json").read_text().replace("first-data", "gone"))
    with pytest.raises(UserError, match="its training images may be in"):
        cbm_jobs.evaluate(older, chain / "third-data", quiet=True)
    with pytest.raises(UserError, match="its training images may be in"):
        train(chain, "third", tmp_path / "third", init_from=older)
    monkeypatch.setenv("CBM_IMAGES_ARE_NEW", "1")
    assert cbm_jobs.evaluate(older, chain / "third-data", quiet=True)["count"] == 9


def test_the_audits_random_sample_is_that_of_the_whole_data(chain, tmp_path):
    for run in ("first", "second"):
        cbm_jobs.audit(chain / run, tmp_path / f"{run}.csv", data=chain / "third-data", split="test", quiet=True)
    first, second = (pd.read_csv(tmp_path / f"{run}.csv").sort_values("spot_check") for run in ("first", "second"))
    assert second["spot_check"].tolist() == [1, 2, 3, 4, 5, 6]
    assert [name for name in first["image"] if name in set(second["image"])] == second["image"].tolist()


def test_a_split_that_was_all_trained_on_gives_no_score(chain, tmp_path):
    table = pd.DataFrame({"image": ["0.png", "1.png"], "label": ["a", "b"]})
    cbm_jobs.pack_table(table, tmp_path / "seen", root=chain, image="image", label="label", test_only=True, quiet=True)
    with pytest.raises(UserError, match="has trained on every test image"):
        cbm_jobs.evaluate(chain / "first", tmp_path / "seen", quiet=True)


def test_runs_that_were_scored_on_other_rows_are_not_subtracted(chain, tmp_path):
    train(chain, "second", tmp_path / "afresh")
    rows = cbm_jobs.compare([tmp_path / "afresh", chain / "second"], baseline="baseline", quiet=True)["rows"]
    assert not any(row["difference"] for row in rows)


@pytest.mark.full
def test_a_sweeps_trials_leave_them_out_too(chain, tmp_path):
    grid = {"recipe": "baseline", "grid": {"optimizer.lr": [0.01, 0.001]}, "set": {"backbone.frozen": True}}
    cbm_jobs.sweep(grid, chain / "second-data", tmp_path, SMALL | {"init_from": chain / "first"}, parallel=1)
    assert [cbm_jobs.evaluate(trial)["count"] for trial in (tmp_path / "trials").iterdir()] == [6, 6]
    assert [pd.read_json(path)["test"]["count"] for path in tmp_path.glob("trials/*/metrics.json")] == [6, 6]
