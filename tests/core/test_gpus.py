"""GPUs that cannot be used, and memory that runs out. test_cuda.py has the same on a real GPU."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

import cbm_core
import cbm_jobs
import toy
from cbm_core import UserError
from cbm_core.errors import OutOfMemory
from cbm_core.gpus import explain_out_of_memory
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.worker.training import train_run
from cbm_jobs import cli
from cbm_jobs.analyses import worker as analyses
from cbm_jobs.answers import worker as interventions
from cbm_shards.format.dataset import Dataset

CANNOT_USE_GPU = r"PyTorch \S+ cannot use the GPU: .*(driver of \d+ or later|that has CUDA)"


@pytest.fixture
def unusable_gpu(monkeypatch):
    """Make PyTorch count a GPU that it cannot open, so that it raises its real error."""
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_an_unusable_gpu_is_passed_over_with_a_warning_or_refused_if_it_was_asked_for(unusable_gpu, data, tmp_path):
    with pytest.warns(UserWarning, match=CANNOT_USE_GPU):
        assert resolve_resources(1, 1, None).gpus_per_worker == 0
    with pytest.raises(UserError, match=CANNOT_USE_GPU):
        resolve_resources(1, 1, 1)
    with pytest.raises(UserError, match=CANNOT_USE_GPU):  # as on a cluster's node
        train_run(toy.config(), data, tmp_path, tmp_path, Worker(Ranks(device=torch.device("cuda", 0)), 1))
    toy.train_here(toy.config(settings={"epochs": 1}), data, tmp_path)
    with pytest.warns(UserWarning, match=CANNOT_USE_GPU):
        assert len(cbm_jobs.predict(tmp_path, np.zeros((8, 8, 3), np.uint8), quiet=True)) == 1


def test_ranks_never_share_a_gpu_but_labellers_may(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    with pytest.warns(UserWarning, match="each takes a whole one"):
        assert resolve_resources(2, 1, 0.5).bundle == {"CPU": 1, "GPU": 1}
    assert resolve_resources(2, 1, 0.5, are_ranks=False).bundle == {"CPU": 1, "GPU": 0.5}


def test_running_out_of_memory_names_a_micro_batch_size_that_then_works(empty_registry, data, tmp_path):
    @cbm_core.register_backbone("greedy")
    class Greedy(nn.Module):
        def forward(self, image):
            torch.empty(2**60 if self.training and len(image) > 8 else 0, dtype=torch.uint8)
            return image.mean((2, 3))

    settings = {**toy.SETTINGS, **toy.RANDOM_VIEWS, "backbone.name": "greedy", "epochs": 1}
    with pytest.raises(OutOfMemory, match=r"takes 16 images at once\. Set micro_batch_size=8 or less"):
        cbm_jobs.train("baseline", data, tmp_path, settings, gpus_per_worker=0)
    assert cbm_jobs.train("baseline", data, tmp_path, {**settings, "micro_batch_size": 8})["test"]["count"] == 13


@pytest.mark.full
def test_probes_and_interventions_use_the_cores_that_a_gpu_worker_keeps_from_pytorch(data, tmp_path, monkeypatch):
    toy.train_here(toy.config("joint", {"epochs": 1}), data, tmp_path)
    monkeypatch.setattr(Worker, "training_threads", 1)
    threads = {}

    def note(event):
        threads[getattr(event, "task", None)] = torch.get_num_threads()

    worker = Worker(Ranks(), 2, note)
    options = interventions.InterventionOptions("random", "test", "truth", 1, 0)
    analyses.fit_layer_probes(tmp_path, data, None, worker)
    interventions.intervene_on_worker(tmp_path, data, Dataset(data).schema, tmp_path / "stages", options, worker)
    assert [threads[task] for task in ("test activations", "fitting probes", "random orders")] == [1, 2, 2]


def test_windows_is_told_what_to_use(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="inside WSL 2"):
        cli.main()


def test_nccl_running_out_of_memory_is_recognised():
    with pytest.raises(OutOfMemory), explain_out_of_memory(""):
        raise torch.distributed.DistBackendError("NCCL error: unhandled\nLast error:\nCuda failure 2 'out of memory'")
