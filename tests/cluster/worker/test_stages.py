"""Runs of several stages, and runs on part of the data."""

import json

import numpy as np
import pytest
import torch

import toy
from cbm_core import load_model
from cbm_core.config import SubsetConfig
from cbm_core.events import Point, Progress
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from local_ranks import Crash, CrashAt


def test_independent_and_sequential_share_one_concept_network_and_leave_it_alone(data, tmp_path):
    for name in ("concepts", "independent", "sequential"):
        toy.train_here(toy.config(name), data, tmp_path / name, store=tmp_path / "store")
    assert len(list(tmp_path.glob("store/concepts-*"))) == 1
    shared = toy.weights(tmp_path / "concepts")
    for name in ("independent", "sequential"):
        weights = toy.weights(tmp_path / name)
        assert all(torch.equal(weights[key], shared[key]) for key in shared)


def test_intervention_values_are_percentiles_over_the_training_images(data, tmp_path):
    toy.train_here(toy.config("joint", {"augment": "flip", **toy.FP32}), data, tmp_path)
    logits = load_model(tmp_path).predictor(next(iter(Loader(data, image_size=16))).image).concept_logits
    stored = json.loads((tmp_path / "model.json").read_text())["intervention_values"]
    expected = np.percentile(logits.detach(), [5, 95], axis=0)
    np.testing.assert_allclose([stored["absent"], stored["present"]], expected, atol=1e-4)


def test_retraining_uses_train_and_val_for_the_epochs_that_val_chose(tmp_path):
    rows = toy.rich_rows()
    toy.write_table(tmp_path / "source", rows)
    rows = [{**row, "label": "red"} if row["split"] == "val" else row for row in rows]  # so an early epoch wins
    data = toy.packed(tmp_path, rows, split="split")
    events = []
    settings = {"epochs": 8, "select": "nll", "batch_size": 10, **toy.CHOOSING_ON_VAL, **toy.FP32}
    chosen = toy.train_here(toy.config(settings=settings), data, tmp_path / "once", store=tmp_path / "store")
    config = toy.config(settings={**settings, "retrain": True})
    again = toy.train_here(config, data, tmp_path / "again", events.append, tmp_path / "store")
    epoch = load_model(tmp_path / "once").epoch
    assert load_model(tmp_path / "again").epoch == epoch < 8
    assert max(e.step for e in events if isinstance(e, Point) and "retrain/train/loss" in e.values) == 6 * epoch
    assert again["val"] == chosen["val"]  # the retrained model has seen val, so its own score would flatter it
    assert again["test"] != chosen["test"]


def test_joined_splits_keep_each_image_with_its_label(data):
    dataset = Dataset(data)
    both = dataset.samples("train").subset(SubsetConfig(fraction=0.5), 0).followed_by(dataset.samples("val"))
    (batch,) = Loader(both, image_size=8)
    colours = [toy.CLASSES[channel] for channel in batch.image.float().mean((2, 3)).argmax(1)[batch.owner]]
    assert len(batch) == 24 + 11
    assert colours == [dataset.schema.label.classes[label] for label in batch.label]


def test_subsets_are_seeded_nested_and_apply_to_train_and_val(data, tmp_path):
    train = Dataset(data).samples("train")

    def chosen(seed, **settings):
        return set(train.subset(SubsetConfig(**settings), seed).index["crc32"])

    assert chosen(0, fraction=0.2) < chosen(0, fraction=0.5) != chosen(1, fraction=0.5)
    assert chosen(0, per_class=1) < chosen(0, per_class=3)
    few = train.subset(SubsetConfig(per_class=3), 0).annotations
    assert np.bincount(few.label[few.first_row[:-1]]).tolist() == [3, 3, 3]
    metrics = toy.train_here(toy.config(settings={"subset.per_class": 2}), data, tmp_path)
    assert metrics["val"]["count"] == 6
    assert metrics["test"]["count"] == 13


def test_pixel_statistics_can_come_from_the_data(data, tmp_path):
    toy.train_here(toy.config(settings={"backbone.pixel_statistics": "data", "epochs": 1}), data, tmp_path)
    pixels = next(iter(Loader(data, image_size=16))).image.numpy() / 255
    preprocessing = json.loads((tmp_path / "model.json").read_text())["preprocessing"]
    assert preprocessing["mean"] + preprocessing["std"] == pytest.approx(
        [pixels.mean()] * 3 + [pixels.std()] * 3, rel=1e-3
    )


@pytest.mark.full
def test_methods_that_differ_only_at_test_time_share_one_tower(data, tmp_path):
    names = ["zero-imputation", "mean-imputation", "marginalisation", "two-step-tram", "distill", "distilled-tram"]
    trained = []
    for name in names:
        events = []
        toy.train_here(toy.config(name), data, tmp_path / name, events.append, tmp_path / "store")
        trained.append({event.task for event in events if isinstance(event, Progress)} & {"tower", name})
    assert trained == [{"tower"}, set(), set(), {"two-step-tram"}, {"distill"}, {"distilled-tram"}]
    shared = {key: value for key, value in toy.weights(tmp_path / names[0]).items() if key.startswith("encoder")}
    for name in names[1:4]:
        assert all(torch.equal(toy.weights(tmp_path / name)[key], value) for key, value in shared.items())


@pytest.mark.parametrize(
    ("name", "plain"), [("distill", "baseline"), ("distill-no-pi", "baseline"), ("distilled-tram", "tram")]
)
def test_distilling_with_no_weight_is_the_undistilled_stage(data, tmp_path, name, plain):
    expected = toy.train_here(toy.config(plain), data, tmp_path / "plain", store=tmp_path / "store")
    config = toy.config(name, {"method.distill_weight": 0, "method.temperature": 2})
    assert toy.train_here(config, data, tmp_path / "run", store=tmp_path / "store") == expected
    assert len(list(tmp_path.glob("store/[!.]*"))) == 1
    torch.testing.assert_close(load_model(tmp_path / "run").predictor.state_dict(), toy.weights(tmp_path / "plain"))


def test_a_student_resumes_bit_for_bit_and_stores_no_teacher(data, tmp_path):
    config = toy.config("distill", toy.RANDOM_VIEWS | toy.FP32)
    toy.train_here(config, data, tmp_path / "whole")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "run", CrashAt("distill", 6))
    toy.train_here(config, data, tmp_path / "run")
    torch.testing.assert_close(toy.weights(tmp_path / "run"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)
    (stored,) = tmp_path.glob("run/stages/distill-*/weights.safetensors")
    assert all(key.startswith("predictor.") for key in toy.load_tensors(stored))
