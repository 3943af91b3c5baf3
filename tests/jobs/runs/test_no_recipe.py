"""`cbm train` without a recipe, and the defaults that named recipes share with it."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.config_parsing import build_config
from cbm_core.default_rules import DINOV2_SMALL
from cbm_core.migrations import upgrade_run_record
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.worker.timing import BackboneSpeed
from cbm_jobs.cluster.remote_command import remote_command
from cbm_jobs.runs import automatic
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards.format.dataset import Dataset

RESNET = "resnet18.a1_in1k"


@pytest.mark.parametrize(
    ("settings", "backbone", "is_frozen", "head_fit"),
    [
        ({}, DINOV2_SMALL, True, "solved"),
        ({"image_size": "112", "seed": "1"}, DINOV2_SMALL, True, "solved"),
        ({"epochs": "30"}, DINOV2_SMALL, True, "steps"),
        ({"method.head_lr": "0.1"}, DINOV2_SMALL, True, "steps"),
        ({"backbone.frozen": "false"}, DINOV2_SMALL, False, "solved"),
        ({"image_size": "64"}, RESNET, False, "solved"),
        ({"backbone.train_from": "layer3"}, RESNET, False, "solved"),
        ({"backbone.pretrained": "false"}, RESNET, False, "solved"),
        ({"backbone.name": "resnet50"}, "resnet50", False, "solved"),
    ],
)
def test_a_named_recipe_gets_the_defaults_that_suit_its_other_keys(settings, backbone, is_frozen, head_fit):
    config = load_config("sequential", settings)
    assert (config.backbone.name, config.backbone.frozen, config.head_fit) == (backbone, is_frozen, head_fit)
    assert load_config(config.model_dump(mode="json")) == config


def test_a_stored_config_does_not_discard_a_key_of_the_optimizer():
    assert load_config(load_config("baseline").model_dump(mode="json"), {"epochs": 3}).head_fit == "steps"


def test_a_transformer_is_fine_tuned_gently_unless_a_rate_is_given():
    def rates(settings):
        config = load_config("baseline", settings)
        return config.optimizer.backbone_lr, config.schedule.warmup_epochs

    assert rates({"backbone.frozen": False}) == rates({"backbone.name": "swin_tiny_patch4_window7_224"}) == (1e-5, 0.5)
    assert rates({"backbone.frozen": False, "optimizer.lr": 0.01}) == rates({"backbone.name": RESNET}) == (None, 0)


def test_a_released_run_keeps_its_backbone_and_its_rates():
    defaults = upgrade_run_record({"format_version": 1, "data": "d", "settings": {"method.name": "tram"}})["defaults"]
    config = build_config(defaults, {"method.name": "tram"})
    assert (config.backbone.name, config.backbone.frozen, config.calibrate) == (RESNET, False, False)
    assert build_config(defaults, {"method.name": "tram", "backbone.name": "vit_x"}).optimizer.backbone_lr is None


def test_with_concepts_it_is_a_bottleneck_whose_config_repeats_it(colours, tmp_path, cbm):
    done = cbm("train", "--data", colours, "--out", tmp_path / "run", *toy.assignments_of(toy.FROZEN))
    assert "Method: sequential, which predicts the data's 2 concepts" in done.stderr
    assert "no clear sign that many labels are wrong" in done.stderr
    assert "epoch 1" not in done.stderr
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test"]["accuracy"] > 0.9
    assert cbm_jobs.leakage(tmp_path / "run", quiet=True)["verdict"] == "yes"
    cbm_jobs.train(tmp_path / "run/config.yaml", colours, tmp_path / "again", quiet=True)
    torch.testing.assert_close(toy.weights(tmp_path / "again"), toy.weights(tmp_path / "run"))
    assert "already finished" in cbm(*done.args).stderr


def test_it_trains_through_wrong_labels_and_uses_only_names_that_help(tmp_path, capsys):
    """Four of six annotators guess, mostly green. Only their names can recover blue."""
    rows = toy.colour_rows(450, 150, 90)
    toy.write_table(tmp_path / "source", rows)
    random = np.random.default_rng(0)
    for row in rows[:450]:
        row["annotator"] = f"person {random.integers(6)}"
        if row["annotator"] > "person 1":
            row["label"] = random.choice(toy.CLASSES, p=[0.3, 0.65, 0.05])
        row["stranger"] = f"person {random.integers(6)}"
    accuracies, said = {}, {}
    for column in ("annotator", "stranger"):
        named = [{**{key: row[key] for key in ("image", "label", "split")}, "rater": row.get(column)} for row in rows]
        data = tmp_path / column
        table = toy.write_table(tmp_path / "source", named, f"{column}.csv")
        cbm_jobs.pack_table(table, data, image="image", label="label", privileged="rater", quiet=True)
        metrics = cbm_jobs.train(data=data, out=tmp_path / f"run-{column}", overrides=toy.FROZEN)
        accuracies[column], said[column] = metrics["test"]["accuracy"], capsys.readouterr().err
    assert "so val decides" in said["annotator"]
    assert "so they are used" in said["annotator"]
    assert "so they are used" not in said["stranger"]
    assert accuracies["annotator"] > accuracies["stranger"] + 0.1


def test_two_columns_that_may_name_annotators_do_not_stop_it(tmp_path, capsys):
    rows = [{**row, "annotator": f"a{n % 4}", "rater": f"r{n % 5}"} for n, row in enumerate(toy.colour_rows(120, 0, 9))]
    data = toy.packed(tmp_path, rows, split="split", privileged=["annotator", "rater"])
    assert cbm_jobs.train(data=data, out=tmp_path / "run", overrides=toy.FROZEN)["test"]["accuracy"] == 1
    assert "The audit takes annotator" in capsys.readouterr().err


def test_a_model_that_is_no_better_than_a_constant_says_so_first(tmp_path, capsys):
    rows = [{**row, "label": number % 7} for number, row in enumerate(toy.colour_rows(70, 0, 35))]
    data = toy.packed(tmp_path, rows, split="split", regression=True)
    metrics = cbm_jobs.train(data=data, out=tmp_path / "run", overrides=toy.FROZEN, quiet=True)
    assert capsys.readouterr().err.startswith("Warning: The model is no better than a constant. On test, its RMSE is")
    assert metrics["test"]["rmse"] < 2.1  # the mean gives 2, and a head that overfits far more


def test_it_says_when_the_concepts_cannot_tell_the_classes_apart(tmp_path, capsys):
    rows = [{**row, "is_odd": number % 2} for number, row in enumerate(toy.colour_rows(150, 60, 0))]
    data = toy.packed(tmp_path, rows, split="split", concepts=["is_odd"])
    cbm_jobs.train(data=data, out=tmp_path / "run", overrides=toy.FROZEN, quiet=True)
    assert "Add concepts that tell the classes apart" in capsys.readouterr().err


@pytest.mark.parametrize("harms", [False, True])
def test_fine_tuning_is_kept_only_if_it_is_better_on_val(tmp_path, capsys, harms):
    """A random network hardly sees which half of an image is brighter, if the difference is small."""
    data = toy.packed(tmp_path, toy.faint_halves(tmp_path / "source"), split="split")
    rates = {"optimizer.backbone_lr": 1e-12 if harms else 3e-3, "optimizer.lr": 1e-12 if harms else 3e-3}
    settings = {**toy.FROZEN, **rates, "head_fit": "solved", "fine_tune_epochs": 6, "batch_size": 16}
    metrics = cbm_jobs.train(data=data, out=tmp_path / "run", overrides=settings)
    assert f"Kept the {'frozen' if harms else 'fine-tuned'} one" in capsys.readouterr().err
    config = load_model(tmp_path / "run").config
    assert (config.backbone.frozen, config.init_from) == (harms, None)
    assert cbm_jobs.evaluate(tmp_path / "run", quiet=True)["nll"] == pytest.approx(metrics["test"]["nll"], rel=1e-3)


def test_the_hardware_and_the_time_decide_on_fine_tuning(colours, monkeypatch):
    monkeypatch.setattr(automatic, "measure_speed", lambda *_: BackboneSpeed(frozen=0, evaluation=0, training=1))
    monkeypatch.setattr(automatic, "IMAGES_TO_FINE_TUNE", 150)
    on_cpu = resolve_resources(1, 1, 0)

    def epochs(resources, minutes=None, settings=None):
        return automatic.choose_config(
            Dataset(colours), settings or {}, resources, minutes, None
        ).config.fine_tune_epochs

    assert [epochs(on_cpu, minutes) for minutes in (None, 3, 10, 1000)] == [0, 0, 3, 30]  # an epoch takes 150 s
    on_gpu = replace(on_cpu, gpus_per_worker=1)
    assert (epochs(on_gpu), epochs(on_gpu, settings={"subset.fraction": 0.9})) == (10, 0)
    with pytest.raises(UserError, match="--minutes is for a run without a recipe"):
        cbm_jobs.train("baseline", colours, "unused", minutes=5)


def test_a_job_without_a_recipe_can_be_submitted():
    words = ["train", "--data", "s3://a/data", "--out", "s3://a/run"]
    assert remote_command([*words, "seed=1"], "/files").words == [*words, "seed=1"]
    with pytest.raises(UserError, match="Unknown config key 'sed'"):
        remote_command([*words, "sed=1"], "/files")


@pytest.mark.full
@pytest.mark.long
def test_with_no_settings_at_all_it_learns_real_birds_and_does_not_know_a_truck(real_data, tmp_path):
    table = pd.read_csv(real_data / "birds/labels.csv")
    table = table[table["species"].isin(table["species"].unique()[::10])]
    roles = {"image": "image", "label": "species", "concepts": "has_*"}
    cbm_jobs.pack_table(table, tmp_path / "data", root=real_data / "birds", **roles, quiet=True)
    assert cbm_jobs.train(data=tmp_path / "data", out=tmp_path / "run", quiet=True)["test"]["accuracy"] > 0.97
    things = sorted(real_data.glob("imagenet/train/n0[34]*/*.JPEG"))[:30]
    assert all(result["unfamiliar"] for result in cbm_jobs.predict(tmp_path / "run", things, quiet=True))


def test_solved_heads_are_not_spoilt_by_a_run_that_starts_from_them(colours, tmp_path):
    first = cbm_jobs.train(data=colours, out=tmp_path / "first", overrides=toy.FROZEN, quiet=True)
    start = {"init_from": tmp_path / "first", **toy.FP32}
    assert load_config("sequential", start).head_fit == "solved"
    assert load_config("joint", start).optimizer.lr == 1e-3  # its new layers have to learn
    for name, settings in {
        "again": {},
        "steps": {"epochs": 1},
        "tuned": {"epochs": 1, "backbone.frozen": False},
    }.items():
        metrics = cbm_jobs.train(data=colours, out=tmp_path / name, overrides=start | settings, quiet=True)
        assert metrics["test"]["accuracy"] >= first["test"]["accuracy"] - 0.02


def test_it_gives_the_reason_for_each_fallback(tmp_path):
    rows = [{**row, "is_red": row["is_red"] if n < 4 else ""} for n, row in enumerate(toy.colour_rows(30, 0, 0))]
    data = Dataset(toy.packed(tmp_path, rows, split="split", concepts=["is_red"]))
    said = " ".join(automatic.choose_config(data, {"image_size": 128}, resolve_resources(1, 1, 0), None, None).reasons)
    assert "baseline, since only 4 training images have concepts" in said
    assert "multiple of 14" in said
    assert "not audited, since that needs 100 training images" in said
