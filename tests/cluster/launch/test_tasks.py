"""The order of a sweep's work, and ASHA's rule, without a cluster."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import toy
from cbm_core import UserError
from cbm_core.errors import Stopped
from cbm_core.events import Point, Progress, ignore_event
from cbm_core.models.encoder import Encoder
from cbm_core.plugins.registry import method_names
from cbm_core.ranks import Ranks, Worker
from cbm_core.training.checkpoints import Cursor
from cbm_distributed.launch import resources, shared_storage
from cbm_distributed.launch.shared_stages import SharedStages
from cbm_distributed.launch.tasks import Task, TaskQueue, TaskResult
from cbm_distributed.worker.halving import Halving
from cbm_distributed.worker.training import train_run
from cbm_shards.format.dataset import Dataset


def build_shared(plan, data, store, parallel, emit=ignore_event):
    for task in plan.tasks(lambda _: Dataset(data), store, parallel):
        task.work(lambda job, emit: job(Worker(Ranks(), 1, emit)), emit)


def test_a_task_is_handed_out_only_when_it_can_run_and_a_failure_skips_only_the_tasks_that_need_it():
    needs = {"a": (), "b": (), "on a": ("a",), "on b": ("b",), "on both": ("on a", "on b")}
    queue = TaskQueue(
        [Task(name, None, needed) for name, needed in needs.items()], SimpleNamespace(ended=lambda *_: None)
    )
    assert [queue.take().name, queue.take().name, queue.take()] == ["a", "b", None]
    queue.end("b", TaskResult("FAILED", "No memory.", diverged=True))
    queue.end("a", TaskResult("FINISHED"))
    assert [queue.take().name, queue.take()] == ["on a", None]
    assert queue.waiting == {}
    assert queue.results["on both"].diverged
    assert queue.results["on both"].status == "FAILED"
    assert queue.results["on both"].reason[-10:] == "No memory."


@pytest.mark.parametrize(
    ("names", "settings"),
    [
        (["independent", "sequential"], {"retrain": True}),
        (["zero-imputation", "marginalisation", "distill"], {}),
        pytest.param(method_names(), {}, marks=pytest.mark.full),
        pytest.param(method_names(), {"backbone.frozen": True, "retrain": True}, marks=pytest.mark.full),
    ],
)
def test_the_plan_foresees_the_store(data, tmp_path, names, settings):
    """Once the shared stages are built, no run needs a stage that another run builds, and none is built in vain."""
    runs = {name: toy.config(name, {"epochs": 1, **toy.FP32, **settings}) for name in names}
    plan = SharedStages(runs)
    store = tmp_path / "store"
    build_shared(plan, data, store, parallel=1)
    shared = {path.name for path in store.glob("[!.]*")}
    used = []
    for name, config in runs.items():
        events = []
        before = {path.name for path in store.glob("[!.]*")}
        toy.train_here(config, data, tmp_path / name, events.append, store)
        used += [stage for stage in before if any(stage in getattr(event, "text", "") for event in events)]
    assert set(used) == shared
    assert len([*store.glob("*/weights.safetensors")]) == sum(plan.trainings().values())


@pytest.mark.parametrize("statistics", ["weights", "data"])
def test_each_image_passes_through_a_frozen_backbone_once(data, tmp_path, monkeypatch, statistics):
    passed = []
    run_backbone = Encoder.backbone_output
    monkeypatch.setattr(Encoder, "backbone_output", lambda self, x: passed.append(len(x)) or run_backbone(self, x))
    frozen = {"backbone.frozen": True, "augment": "none", "backbone.pixel_statistics": statistics, "epochs": 1}
    runs = {name: toy.config(name, frozen) for name in ("joint", "sequential")}
    build_shared(SharedStages(runs), data, tmp_path / "store", parallel=2)
    assert sum(passed) == 49 + 11 + 13
    for name, config in runs.items():
        toy.train_here(config, data, tmp_path / name, store=tmp_path / "store")
    assert sum(passed) == 49 + 11 + 13
    toy.train_here(runs["joint"], data, tmp_path / "alone")
    torch.testing.assert_close(toy.weights(tmp_path / "joint"), toy.weights(tmp_path / "alone"), atol=0, rtol=0)


def test_a_task_with_no_part_of_a_small_split_reports_no_progress_on_it(data, tmp_path):
    runs = {name: toy.config(name, {"backbone.frozen": True, "augment": "none"}) for name in ("joint", "sequential")}
    events = []
    build_shared(SharedStages(runs), data, tmp_path, 2, events.append)
    totals = {(event.task, event.total) for event in events if isinstance(event, Progress) and "features" in event.task}
    assert totals == {("train features", 49), ("val features", 11), ("test features", 13)}


@pytest.mark.parametrize("reduction", [2, 3])
def test_halving_stops_the_trials_that_ray_tunes_scheduler_stops(tmp_path, reduction):
    from ray.tune.schedulers import ASHAScheduler

    theirs = ASHAScheduler("epoch", "accuracy", "max", max_t=30, grace_period=2, reduction_factor=reduction)
    lengths = []
    for number, curve in enumerate(np.random.default_rng(0).random((40, 29))):
        trial = type("Trial", (), {"trial_id": number})
        theirs.on_trial_add(None, trial)
        ours = Halving(tmp_path, str(number), "", "accuracy", True, 2, reduction)
        cursor = Cursor()
        for epoch, accuracy in enumerate(curve.tolist(), start=1):
            cursor.history.append(Point(epoch, 0, {"val_curve/accuracy": accuracy}))
            if theirs.on_trial_result(None, trial, {"epoch": epoch, "accuracy": accuracy}) == "STOP":
                with pytest.raises(Stopped, match=f"After epoch {epoch},"):
                    ours.judge("", Ranks(), cursor)
                break
            ours.judge("", Ranks(), cursor)
        lengths.append(epoch)
    assert {2, 2 * reduction, 29} <= set(lengths)


def test_a_reused_stage_still_sets_the_mark(data, tmp_path):
    def judged(name, lr):
        config = toy.config(settings={"optimizer.lr": lr})
        halving = Halving(tmp_path / "rungs", name, "", "nll", False, 1, 3)
        train_run(config, data, tmp_path / name, tmp_path / "store", Worker(Ranks(), 1), halving)

    toy.train_here(toy.config(settings={"optimizer.lr": 1e-3}), data, tmp_path / "earlier", store=tmp_path / "store")
    judged("good", 1e-3)
    with pytest.raises(Stopped, match="After epoch 1,"):
        judged("slow", 1e-9)


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        (0, (20, None, 1, None, None), (16, 1, 0)),
        (0, (3, None, 1, None, None), (3, 5, 0)),
        (0, (20, None, 2, 2, None), (4, 2, 0)),
        (0, (20, None, 32, None, None), (1, 1, 0)),
        (2, (20, None, 1, None, None), (2, 8, 1)),
        (2, (20, None, 1, None, 0.4), (4, 4, 0.4)),
        (4, (20, None, 2, None, None), (2, 4, 1)),
        (2, (20, 3, 1, None, None), "room for 2"),
        (2, (20, None, 2, None, 0.5), "cannot share a GPU"),
    ],
)
def test_trials_fill_a_machine_of_16_cores(monkeypatch, gpus, asked, expected):
    monkeypatch.setattr(resources, "usable_cores", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr("cbm_core.gpus.find_kernel_problem", lambda device: None)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            resources.resolve_slots(*asked)
    else:
        slots = resources.resolve_slots(*asked)
        assert (slots.count, slots.each.cpus_per_worker, slots.each.gpus_per_worker) == expected


def test_a_folder_that_only_the_driver_sees_is_refused_before_the_job_runs(data, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "a cluster")
    monkeypatch.setattr(shared_storage, "SECONDS_TO_APPEAR", 0)
    with shared_storage.storage_markers(data, tmp_path / "run") as marks:
        assert shared_storage.run_after_checking_markers(marks, lambda _: "ran", Worker(Ranks(), 1)) == "ran"
        (tmp_path / "run").rename(tmp_path / "the driver's")
        (tmp_path / "run").mkdir()  # as on a node that has a folder of the same name
        with pytest.raises(UserError, match="run is local to the node that started the job"):
            shared_storage.run_after_checking_markers(marks, lambda _: pytest.fail("it ran"), Worker(Ranks(), 1))
