"""The loop on several ranks, with real DDP and without Ray."""

import time
from functools import partial

import pytest
import torch

import toy
from cbm_core import Diverged
from cbm_core.events import Notice
from cbm_core.plugins.registry import method_names
from cbm_core.saved.model import create_method
from cbm_distributed.worker.evaluation import evaluate_run
from cbm_distributed.worker.training import train_run
from cbm_shards.format.dataset import Dataset
from local_ranks import Crash, CrashAt, on_ranks

# Adam would blow up the rounding in gradients that are nearly zero.
SGD = {
    "optimizer.name": "sgd",
    "optimizer.lr": 0.02,
    "select": "last",
    **toy.RANDOM_VIEWS,
    **toy.CHOOSING_ON_VAL,
    **toy.FP32,
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def job(config, data, run):
    return partial(train_run, config, data, run, run / "stages")


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("joint", 2, {"backbone.norm": "group"}),
        slow("sequential", 2, {"backbone.norm": "group", "retrain": True, "subset.fraction": 0.67}),
        slow("independent", 2, {"backbone.norm": "group", "backbone.pixel_statistics": "data"}),
        slow("multitask", 2, {"backbone.norm": "group", "method.imbalance": "positives"}),
        slow("cem", 2, {"backbone.norm": "group", "method.intervention_rate": 1}),
        slow("senn", 2, {"backbone.frozen": True, "augment": "none", "optimizer.lr": 1e-4}),
        ("tram", 3, {"backbone.norm": "group", "micro_batch_size": 4}),
        slow("distilled-tram", 2, {"backbone.norm": "group", "method.random_size": 4, "privileged.control": "shuffle"}),
        slow("marginalisation", 2, {"backbone.frozen": True, "backbone.dense": 8, "augment": "none"}),
        slow("elr", 3, {"backbone.norm": "group", "micro_batch_size": 4}),
        slow("pi-dual", 2, {"backbone.norm": "group"}),
        ("joint", 2, {"backbone.frozen": True, "augment": "none"}),
        # With this seed, no input of a ReLU is so near zero that rounding could switch its gradient on or off.
        slow("baseline", 3, {"backbone.norm": "sync", "batch_size": 47, "seed": 4}),
    ],
)
def test_several_workers_reach_the_weights_of_one(data, tmp_path, name, ranks, settings):
    """In every case the last batch leaves a rank with nothing."""
    config = toy.config(name, {**SGD, **settings})
    alone = toy.train_here(config, data, tmp_path / "one")
    for metrics in on_ranks(ranks, job(config, data, tmp_path / "many")):
        assert metrics["test"] == pytest.approx(alone["test"], rel=1e-4)
    one, many = (
        {k: v for k, v in toy.weights(tmp_path / n).items() if "num_batches" not in k} for n in ("one", "many")
    )
    torch.testing.assert_close(many, one, atol=1e-5, rtol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", method_names())
def test_every_method_trains_under_ddp_with_an_empty_rank(data, tmp_path, name):
    """Batches of 16 leave one image of the 49 for the last step. Noise and batch norm differ between ranks."""
    config = toy.config(name, {**SGD, "epochs": 2, "backbone.norm": "group", "optimizer.lr": 0.002})
    first, second = on_ranks(2, job(config, data, tmp_path / "two"))
    assert first == second
    assert first["test"]["count"] == 13
    initial = create_method(config, Dataset(data).schema).predictor
    two = toy.weights(tmp_path / "two")
    unchanged = [key for key, parameter in initial.named_parameters() if torch.equal(parameter, two[key])]
    assert unchanged == [key for key, _ in initial.encoder.named_parameters("encoder") if name == "post-hoc"]
    if not name.startswith(("het", "cem", "intcem", "senn")):
        toy.train_here(config, data, tmp_path / "one")
        torch.testing.assert_close(two, toy.weights(tmp_path / "one"), atol=1e-5, rtol=1e-4)


@pytest.mark.full
def test_one_shard_feeds_more_ranks_than_there_are_shards(tmp_path):
    data = toy.packed(tmp_path)
    config = toy.config(settings={**SGD, "backbone.norm": "group"})
    assert len(Dataset(data).split("train").shards) == 1
    toy.train_here(config, data, tmp_path / "one")
    on_ranks(3, job(config, data, tmp_path / "many"))
    torch.testing.assert_close(toy.weights(tmp_path / "many"), toy.weights(tmp_path / "one"), atol=1e-5, rtol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("name", ["het-tram", "senn"])
def test_three_ranks_resume_bit_for_bit(data, tmp_path, name):
    in_parts = {"method.samples": 200_000} if name == "het-tram" else {}
    config = toy.config(name, {"image_size": 32, "select": "last", **toy.RANDOM_VIEWS, **toy.FP32, **in_parts})
    on_ranks(3, job(config, data, tmp_path / "whole"))
    assert all(isinstance(end, Crash) for end in on_ranks(3, job(config, data, tmp_path / "run"), CrashAt(name, 7)))
    on_ranks(3, job(config, data, tmp_path / "run"))
    torch.testing.assert_close(toy.weights(tmp_path / "run"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_run_resumes_mid_epoch_on_another_number_of_workers(data, tmp_path):
    config = toy.config("joint", {**SGD, "backbone.norm": "group"})
    toy.train_here(config, data, tmp_path / "whole")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "run", CrashAt("joint", 7))
    on_ranks(2, job(config, data, tmp_path / "run"))
    torch.testing.assert_close(toy.weights(tmp_path / "run"), toy.weights(tmp_path / "whole"), atol=1e-5, rtol=1e-4)


def test_evaluation_agrees_on_1_2_and_3_ranks_when_the_count_does_not_divide(data, tmp_path):
    expected = toy.train_here(toy.config("joint", {"epochs": 1, "batch_size": 4, **toy.FP32}), data, tmp_path)["test"]
    assert expected["count"] == 13
    for ranks in (1, 2, 3):
        results = on_ranks(ranks, partial(evaluate_run, tmp_path, data, Dataset(data).schema, "test"))
        assert [result.metrics for result in results] == [pytest.approx(expected, rel=1e-5)] * ranks


def test_divergence_stops_every_rank_with_the_same_message(data, tmp_path):
    ends = on_ranks(3, job(toy.config(settings={**SGD, "optimizer.lr": 1e12}), data, tmp_path))
    assert [type(end) for end in ends] == [Diverged] * 3
    assert len({str(end) for end in ends}) == 1


def dawdle(event):
    """Keep the leader busy, as when it uploads a large model."""
    if isinstance(event, Notice) and event.text.startswith("Kept epoch") and torch.distributed.get_rank() == 0:
        time.sleep(5)


@pytest.mark.full
def test_the_leader_may_work_alone_for_longer_than_a_collective_waits(data, tmp_path):
    first, second = on_ranks(2, job(toy.config(settings={"epochs": 1}), data, tmp_path), dawdle, timeout=3)
    assert first["test"] == second["test"]


@pytest.mark.full
def test_solved_heads_and_their_fine_tuning_do_not_depend_on_the_ranks(colours, tmp_path):
    settings = {
        **toy.FROZEN,
        **SGD,
        "augment": "none",
        "head_fit": "solved",
        "wrong_labels": "audit",
        "fine_tune_epochs": 1,
    }
    config = toy.config("sequential", settings)
    alone = toy.train_here(config, colours, tmp_path / "one")
    for metrics in on_ranks(2, job(config, colours, tmp_path / "two")):
        assert metrics["test"] == pytest.approx(alone["test"], abs=1e-3)
