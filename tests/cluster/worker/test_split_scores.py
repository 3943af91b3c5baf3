"""What a run stores beside its metrics: the jackknife's scores, and the classes that it misses."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import cbm_jobs
import toy
from cbm_core import load_model
from cbm_core.evaluation.confusion import confusion_matrix, describe_missed_classes, missed_classes
from cbm_distributed.worker.split_scores import read_split_scores, sampling_units, warn_of_missed_classes
from cbm_distributed.worker.training import train_run
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards.format.dataset import Dataset
from local_ranks import on_ranks


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """The class `rare` looks like red, and is seldom in train."""
    folder = tmp_path_factory.mktemp("rare")
    rows = toy.rich_rows(train=60, val=6, test=21)
    toy.write_table(folder / "source", rows)
    for row in rows:
        if row["image"] in ("train/3.png", "test/0.jpg", "test/3.png", "test/6.jpg"):
            row["label"] = "rare"
    data = toy.packed(folder, rows, split="split", concepts=["is_red"])
    small = {"backbone.name": "small-cnn", "image_size": 16, "backbone.frozen": True, "augment": "none"}
    toy.train_here(load_config("sequential", small), data, folder / "run")
    return folder


def test_a_class_that_is_mostly_missed_is_named_after_training_and_by_evaluate(rare, capsys):
    notices = []
    warn_of_missed_classes(rare / "run", notices.append)
    (notice,) = notices
    assert notice.warning
    assert notice.text.startswith("On test, the model misses most images of")
    assert "rare (0 of 3 right)" in notice.text
    cbm_jobs.evaluate(rare / "run", rare / "data", quiet=True)
    assert "rare (0 of 3 right)" in capsys.readouterr().err


def test_the_surest_misses_come_first_and_half_right_is_no_miss():
    truth = torch.tensor([0] + [1] * 25 + [2] * 4 + [3] * 9)
    predicted = torch.tensor([3] + [1] * 2 + [3] * 23 + [2] * 2 + [3] * 11)
    missed = missed_classes(confusion_matrix(truth, predicted, ["once", "hard", "half", "easy"]))
    assert describe_missed_classes(missed, "val").endswith(
        "these 2 classes: hard (2 of 25 right), once (0 of 1 right)."
    )


def test_each_metric_is_stored_again_without_each_block(rare):
    dataset = Dataset(rare / "data")
    stored = read_split_scores(rare / "run")["test"]
    samples = dataset.samples("test")
    model = load_model(rare / "run")
    outputs = model([rare / "source" / name for name in dataset.image_names("test").to_pylist()])
    is_right = np.array(outputs.labels) == np.array(dataset.schema.label.classes)[samples.annotations.label]
    truth = samples.annotations.concepts[:, 0]
    is_red = np.asarray(outputs.concepts["is_red"])
    rests = [sampling_units(samples) != unit for unit in range(21)]
    assert stored.units == 21
    assert stored.without_block["accuracy"] == pytest.approx([is_right[rest].mean() for rest in rests])
    known = [rest & ~np.isnan(truth) for rest in rests]
    assert stored.without_block["concept_auc"] == pytest.approx([roc_auc_score(truth[k], is_red[k]) for k in known])


def test_a_group_is_one_unit_whatever_the_order_of_packing(rare):
    samples = replace(Dataset(rare / "data").samples("test"), groups=np.arange(21) // 3)
    units = sampling_units(samples)
    assert sorted(units.reshape(7, 3).tolist()) == [[unit] * 3 for unit in range(7)]
    repacked = replace(samples, index=samples.index[::-1], groups=samples.groups + 50)
    assert sampling_units(repacked).tolist() == units[::-1].tolist()


def test_two_workers_store_the_same_scores_as_one(rare, tmp_path):
    on_ranks(2, partial(train_run, load_model(rare / "run").config, rare / "data", tmp_path, rare / "run/stages"))
    alone, together = (read_split_scores(run) for run in (rare / "run", tmp_path))
    assert list(together) == ["val", "test"]
    for split, scores in together.items():
        assert scores.blocks == alone[split].blocks
        assert scores.missed_classes == alone[split].missed_classes
        assert scores.without_block["nll"] == pytest.approx(alone[split].without_block["nll"], abs=1e-5)
