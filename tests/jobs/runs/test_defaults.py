"""New runs get today's defaults. Stored ones resume by the same command, with their own settings."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.config import RunConfig
from cbm_jobs.runs.recipe_files import load_config, recipe_names

RELEASED = Path(__file__).parents[2] / "formats/v1"
SMALL = {"backbone.name": "small-cnn", "image_size": 16, "batch_size": 16, "epochs": 1}
FIRST_RELEASE = {
    "antialias": False,
    "augment": "crop-flip",
    "calibrate": False,
    "crop_fraction": 0.875,
    "fewest_val_images": 0,
    "head_schedule": "same",
    "head_start": "random",
    "precision": "auto",
}
TODAY = {
    "antialias": "fast",
    "augment": "none",
    "calibrate": True,
    "crop_fraction": None,
    "fewest_val_images": 50,
    "head_schedule": "cosine",
    "head_start": "fitted",
    "precision": "fastest",
}


def changed_keys(config):
    return config.model_dump(include=set(TODAY))


def train_with_defaults(recipe, data, run, settings=None):
    """Return the metrics and all that was said."""
    events = []
    metrics = toy.train_here(load_config(recipe, SMALL | (settings or {})), data, run, events.append)
    return metrics, " ".join(getattr(event, "text", "") for event in events)


def test_a_recipe_gets_the_defaults_that_the_config_states():
    assert load_config("baseline") == RunConfig.model_validate({"method": {"name": "baseline"}})
    assert changed_keys(load_config("baseline")) == TODAY


def test_a_recipe_or_an_override_wins_over_them(tmp_path):
    (tmp_path / "mine.yaml").write_text("method: {name: tram}\nantialias: false\n")
    assert changed_keys(load_config(tmp_path / "mine.yaml")) == TODAY | {"antialias": False}
    assert changed_keys(load_config("tram", {"antialias": "true"})) == TODAY | {"antialias": True}
    with pytest.raises(UserError, match=r"^antialias: choose fast, true or false, not cubic\.$"):
        load_config("tram", {"antialias": "cubic"})


def test_the_papers_recipes_keep_the_papers_views():
    configs = {name: load_config(name) for name in recipe_names() if "/" in name}
    assert {(name.partition("/")[0], config.augment, config.crop_fraction) for name, config in configs.items()} == {
        ("cub", "jitter-crop-flip", 0.875),
        ("oai", "shift", 1),
        ("cifar10h", "none", 1),
        ("imagenet", "crop-flip", 0.875),
    }


def test_a_released_config_is_a_recipe_for_the_same_settings():
    assert changed_keys(load_config(RELEASED / "finished/config.yaml")) == FIRST_RELEASE


def test_a_config_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("format_version: 99\nmethod: {name: tram}\n")
    with pytest.raises(UserError, match="format version 99"):
        load_config(tmp_path / "config.yaml")


def test_a_concept_at_the_edge_of_a_wide_image_is_seen_and_keeps_its_side(tmp_path):
    """A centre crop would hide the mark, and a flip would put it on the other side."""
    random, rows = np.random.default_rng(0), []
    for number in range(96):
        side = ["left", "right", "neither"][number % 3]
        pixels = random.integers(0, 100, (24, 48, 3), np.uint8)
        pixels[:, {"left": slice(0, 8), "right": slice(40, 48), "neither": slice(0)}[side]] += 150
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        split = "train" if number < 66 else "test"
        rows.append({"image": str(tmp_path / f"{number}.png"), "label": side, "split": split, "side": side})
    data = toy.packed(tmp_path, rows, split="split", concepts=["side"])
    metrics, _ = train_with_defaults("joint", data, tmp_path / "run", {"epochs": 12, "method.concept_weight": 1})
    assert metrics["test"]["accuracy"] == 1
    assert metrics["test"]["concept_error"] == 0
    found = cbm_jobs.predict(tmp_path / "run", [row["image"] for row in rows[-3:]])
    assert [result["label"] for result in found] == ["left", "right", "neither"]


@pytest.mark.parametrize("asked", [{}, {"select": "nll"}, {"patience": 1}])
def test_a_small_val_split_chooses_the_epoch_only_when_asked(tmp_path, asked):
    toy.write_table(tmp_path / "source", toy.rich_rows())
    wrong = {"red": "green", "green": "blue", "blue": "red"}  # so that the score on val is best early
    rows = [{**row, "label": wrong[row["label"]]} if row["split"] == "val" else row for row in toy.rich_rows()]
    data = toy.packed(tmp_path, rows, **toy.ROLES)
    _, said = train_with_defaults("baseline", data, tmp_path / "run", {"epochs": 6, "optimizer.lr": 0.01, **asked})
    assert ("The last epoch will be kept" in said) == (not asked)
    assert (load_model(tmp_path / "run").epoch == 6) == (not asked)


def test_a_choice_that_is_asked_for_wins_over_the_default_that_a_stored_config_states():
    stored = load_config("baseline").model_dump(mode="json")
    assert load_config(stored, {"patience": 3}).fewest_val_images == 0
    assert load_config(stored, {"patience": 3, "fewest_val_images": 50}).fewest_val_images == 50


def test_tram_on_a_frozen_backbone_learns_from_the_privileged_information(data, tmp_path):
    for control in ("none", "zero"):
        train_with_defaults("tram", data, tmp_path / control, {"backbone.frozen": True, "privileged.control": control})
    with_it, without = toy.weights(tmp_path / "none"), toy.weights(tmp_path / "zero")
    assert not torch.allclose(with_it["encoder.dense.weight"], without["encoder.dense.weight"])
    assert load_config("baseline", {"backbone.frozen": True}).backbone.dense is None
    assert load_config("tram", {"backbone.frozen": True, "backbone.dense": None}).backbone.dense is None


def test_annotators_names_stay_in_the_run_and_out_of_the_model(tmp_path):
    rows = [{**row, "annotator": f"Person{row['annotator']}"} for row in toy.rich_rows()]
    train_with_defaults("tram", toy.packed(tmp_path, rows, **toy.ROLES), run := tmp_path / "run")
    assert "Person0" in load_model(run).schema.privileged[0].categories
    (shared := tmp_path / "shared").mkdir()
    for name in ("model.json", "model.safetensors"):
        assert b"Person" not in Path(shutil.copy(run / name, shared)).read_bytes()
    image = tmp_path / "source/test/0.jpg"
    assert cbm_jobs.predict(shared, image) == cbm_jobs.predict(run, image)


def test_a_run_that_replaces_a_failed_one_gets_todays_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    shutil.rmtree("interrupted/stages")
    cbm_jobs.train("baseline", "data", "interrupted", SMALL, quiet=True)
    assert changed_keys(load_model("interrupted").config) == TODAY
    assert json.loads(Path("interrupted/run.json").read_text())["defaults"] == {}


def test_a_released_run_resumes_from_a_command_that_names_no_default(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy"))
    stored = json.loads(Path("interrupted/run.json").read_text())["settings"]
    given = {key: value for key, value in stored.items() if key not in (*TODAY, "data.fingerprint")}
    cbm_jobs.train("joint", "data", "interrupted", given)
    assert "Resuming after step 1." in capsys.readouterr().err
    assert changed_keys(load_model("interrupted").config) == FIRST_RELEASE
    torch.testing.assert_close(toy.weights(Path("interrupted")), toy.weights(Path("finished")), atol=1e-3, rtol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize("is_released", [True, False])
def test_a_sweep_keeps_its_own(data, tmp_path, is_released):
    (grid := tmp_path / "grid.yaml").write_text("recipe: baseline\ngrid: {optimizer.lr: [0.01, 0.001]}\n")
    began = FIRST_RELEASE if is_released else {}
    first = cbm_jobs.sweep(grid, data, tmp_path / "out", SMALL | began, parallel=1, quiet=True)
    if is_released:
        record = json.loads((path := tmp_path / "out/run.json").read_text())
        del record["defaults"]
        path.write_text(json.dumps(record | {"format_version": 1}))
    shutil.rmtree(run := Path(first["best"]["baseline"]["runs"][0]))
    cbm_jobs.sweep(grid, data, tmp_path / "out", SMALL, parallel=1, quiet=True)
    assert changed_keys(load_model(run).config) == (began or TODAY)
