"""Real Ray and Ray Train, on one embedded cluster that these tests share."""

import ipaddress
import os
import signal
import threading
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

import cbm_jobs
import toy
from cbm_core import Diverged, UserError
from cbm_core.errors import OutOfMemory
from cbm_core.gpus import explain_out_of_memory
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.launch.cluster import _showing_worker_warnings
from cbm_distributed.launch.launcher import launcher_for, run_tasks
from cbm_distributed.launch.resources import Resources, Slots, resolve_resources
from cbm_distributed.launch.tasks import Task
from cbm_distributed.run_folder import RunFolder
from tracked import wait_for

SETTINGS = {**toy.SETTINGS, **toy.RANDOM_VIEWS, **toy.FP32}
SETTINGS |= {"backbone.norm": "group", "optimizer.name": "sgd", "optimizer.lr": 0.02}
ON_CPUS = {"cpus_per_worker": 1, "gpus_per_worker": 0}
BEFORE_RAY = signal.getsignal(signal.SIGINT)  # a shell ignores it in background jobs


@pytest.fixture(scope="module")
def trained(cluster, data, tmp_path_factory):
    """A run on two workers, and every socket that its processes had open meanwhile."""
    run = tmp_path_factory.mktemp("two-workers")
    sockets = set()
    is_over = threading.Event()

    def watch():
        while not is_over.wait(0.5):
            ours = {psutil.Process().pid, *(child.pid for child in psutil.Process().children(recursive=True))}
            sockets.update(socket for socket in psutil.net_connections("inet") if socket.pid in ours)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        metrics = cbm_jobs.train("joint", data, run, SETTINGS, workers=2, **ON_CPUS)
    finally:
        is_over.set()
        watcher.join()
    return run, metrics, sockets


@pytest.mark.full
def test_two_workers_match_one(trained, data, tmp_path):
    run, metrics, _ = trained
    alone = toy.train_here(toy.config("joint", SETTINGS), data, tmp_path)
    assert metrics["test"] == pytest.approx(alone["test"], rel=1e-4)
    torch.testing.assert_close(toy.weights(run), toy.weights(tmp_path), atol=1e-5, rtol=1e-4)
    assert [point.step for point in RunFolder(run).history()[0] if "train/loss" in point.values] == [4, 8, 12]


@pytest.mark.full
def test_every_socket_is_on_loopback(trained):
    def is_loopback(address):
        ip = ipaddress.ip_address(address.ip)
        return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback

    sockets = trained[2]
    assert sum(socket.status == "LISTEN" for socket in sockets) > 5
    assert [s for s in sockets if not all(is_loopback(end) for end in (s.laddr, s.raddr) if end)] == []


def test_a_task_runs_in_another_process(cluster, tmp_path):
    def work(launch, emit):
        (tmp_path / "pid").write_text(str(launch(lambda worker: os.getpid(), emit)))

    results = run_tasks([Task("only", work)], Slots(Resources(1, 1, 0), 1), Mock(), print)
    assert results["only"].status == "FINISHED"
    assert int((tmp_path / "pid").read_text()) != os.getpid()


def test_the_module_that_probes_for_a_cloud_is_not_loaded(cluster):
    from ray._private.worker import global_worker

    log = (Path(global_worker.node.get_logs_dir_path()) / "dashboard.log").read_text()
    loading = [line for line in log.splitlines() if "Loading" in line or "Loaded" in line]
    assert any("StateHead" in line for line in loading)
    assert not any("UsageStatsHead" in line for line in loading)


@pytest.mark.full
def test_a_workers_error_reaches_the_driver_as_itself(cluster, data, tmp_path):
    with pytest.raises(Diverged, match="diverged by step"):
        cbm_jobs.train("baseline", data, tmp_path, {**SETTINGS, "optimizer.lr": 1e20}, workers=2, **ON_CPUS)
    assert RunFolder(tmp_path).record().status == "FAILED"


@pytest.mark.full
def test_running_out_of_memory_is_said_once_and_nccls_messages_are_shown(cluster, capsys):
    def fail_as_a_gpu_does(worker):
        os.write(1, b"host:1:1 [0] NCCL WARN Cuda failure 'out of memory'\nchatter\n")
        with explain_out_of_memory("Set micro_batch_size."):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    events = []
    with _showing_worker_warnings(events.append):
        with pytest.raises(OutOfMemory, match=r"The GPU ran out of memory\. Set micro_batch_size"):
            launcher_for(Resources(2, 1, 0)).run(fail_as_a_gpu_does, events.append)
        wait_for(lambda: any("NCCL WARN Cuda failure" in event.text for event in events), 20)
    assert not any(word in f"{events}{capsys.readouterr()}" for word in ("Restart", "chatter"))


@pytest.mark.full
def test_evaluation_on_three_workers(trained):
    run, metrics, _ = trained
    assert cbm_jobs.evaluate(run, workers=3, **ON_CPUS) == pytest.approx(metrics["test"], rel=1e-5)


@pytest.mark.full
def test_ray_train_leaves_no_signal_handler_behind(trained):
    assert signal.getsignal(signal.SIGINT) is BEFORE_RAY


def test_more_cpus_than_the_cluster_has_is_an_error_not_a_wait(cluster):
    with pytest.raises(UserError, match="need 4 CPUs"):
        launcher_for(Resources(4, 1, 0)).run(lambda worker: None, print)


def test_gpus_are_never_guessed_for_a_cluster_nor_awaited_on_one_machine(monkeypatch):
    with pytest.raises(UserError, match="GPU of its own"):
        resolve_resources(torch.cuda.device_count() + 1, None, 1)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with pytest.raises(UserError, match="state --gpus-per-worker"):
        resolve_resources(2, None, None)


def test_a_gpu_worker_keeps_cores_free_of_decoders():
    gpu = Ranks(device=torch.device("cuda"))
    assert Worker(gpu, 16).decoders == 12
    assert Worker(gpu, 1).decoders == 1
    assert Worker(Ranks(), 16).decoders == 16
