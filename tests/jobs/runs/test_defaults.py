"""New runs get the improved defaults. Stored ones resume by the same command, with their own settings."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_jobs.runs.defaults import IMPROVED_DEFAULTS
from cbm_jobs.runs.recipe_files import load_config

RELEASED = Path(__file__).parents[2] / "formats/v1"
SETTINGS = {key: value for key, value in toy.SETTINGS.items() if key not in IMPROVED_DEFAULTS} | {"epochs": 1}


def test_a_recipe_or_an_override_wins_over_them(tmp_path):
    (tmp_path / "own.yaml").write_text("method: {name: tram}\nantialias: false\n")
    configs = [load_config("tram"), load_config(tmp_path / "own.yaml"), load_config("tram", {"antialias": "true"})]
    assert [(c.antialias, c.precision) for c in configs] == [(own, "fastest") for own in ("fast", False, True)]
    with pytest.raises(UserError, match=r"^antialias: choose fast, true or false, not cubic\.$"):
        load_config("tram", {"antialias": "cubic"})


def test_a_run_that_replaces_a_failed_one_gets_them(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    shutil.rmtree("interrupted/stages")
    record = json.loads((path := Path("interrupted/run.json")).read_text())
    path.write_text(json.dumps({**record, "status": "FAILED"}))
    cbm_jobs.train("baseline", "data", "interrupted", SETTINGS, quiet=True)
    assert load_model("interrupted").config.antialias == "fast"
    assert json.loads(path.read_text())["defaults"] == IMPROVED_DEFAULTS


def test_a_released_run_resumes_from_a_command_that_names_neither(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    stored = json.loads(Path("interrupted/run.json").read_text())["settings"]
    given = {key: value for key, value in stored.items() if key not in (*IMPROVED_DEFAULTS, "data.fingerprint")}
    cbm_jobs.train("joint", "data", "interrupted", given)
    assert "Resuming after step 1." in capsys.readouterr().err
    config = load_model("interrupted").config
    assert (config.antialias, config.precision) == (False, "auto")
    torch.testing.assert_close(toy.weights(Path("interrupted")), toy.weights(Path("finished")), atol=1e-3, rtol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("is_released", [True, False])
def test_a_sweep_keeps_its_own(data, tmp_path, is_released):
    (grid := tmp_path / "grid.yaml").write_text("recipe: baseline\ngrid: {optimizer.lr: [0.01, 0.001]}\n")
    began = (
        {
            "antialias": False,
            "precision": "auto",
            "head_schedule": "same",
            "head_start": "random",
            "fewest_val_images": 0,
        }
        if is_released
        else {}
    )
    first = cbm_jobs.sweep(grid, data, tmp_path / "out", SETTINGS | began, parallel=1, quiet=True)
    if is_released:
        record = json.loads((path := tmp_path / "out/run.json").read_text())
        del record["defaults"]
        path.write_text(json.dumps(record))
    shutil.rmtree(run := Path(first["best"]["baseline"]["runs"][0]))
    cbm_jobs.sweep(grid, data, tmp_path / "out", SETTINGS, parallel=1, quiet=True)
    config = load_model(run).config
    assert {key: getattr(config, key) for key in IMPROVED_DEFAULTS} == (began or IMPROVED_DEFAULTS)
