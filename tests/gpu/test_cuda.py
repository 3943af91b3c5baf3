"""What only a real GPU can show: its kernels, streams, graphs and memory. It needs neither Ray nor MLflow."""

import gc
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

import knees
import toy
from cbm_core.errors import OutOfMemory
from cbm_core.gpus import count_usable_gpus, find_gpu_problem
from cbm_core.models.heteroscedastic import HeteroscedasticHead, NoiseConfig
from cbm_core.plugins.registry import method_names
from cbm_core.schema import Label
from cbm_distributed.worker.stage_data import open_loader
from cbm_distributed.worker.training import train_run
from cbm_jobs.cluster import hardware_checks as hardware
from cbm_jobs.runs.recipe_files import load_config, recipe_names
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.oai import OaiOptions, import_oai
from cbm_shards.loading.gpu_upload import Uploader
from cbm_shards.packing.pack import pack
from local_ranks import Crash, CrashAt, on_ranks
from on_gpu import CPU, EXACT, GPU, train

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", method_names())
def test_every_method_learns_and_resumes_exactly_when_deterministic(data, tmp_path, name):
    settings = {"epochs": 20, "deterministic": True, "image_size": 32, "checkpoint_seconds": 60, "optimizer.lr": 0.003}
    settings |= {**toy.RANDOM_VIEWS, **toy.CHOOSING_ON_VAL}
    config = toy.config(name, settings)
    test = train(config, data, tmp_path / "whole")["test"]
    stage = "tower" if name.endswith(("imputation", "marginalisation")) else name
    if name == "concepts":
        assert test["concept_error"] < 0.1
    else:
        assert test["accuracy"] > 0.6
    with nullcontext() if name == "post-hoc" else pytest.raises(Crash):  # it takes no steps
        train(toy.config(name, {**settings, "checkpoint_seconds": 0}), data, tmp_path / "broken", CrashAt(stage, 6))
    train(config, data, tmp_path / "broken")
    torch.testing.assert_close(toy.weights(tmp_path / "broken"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)


def test_attention_is_deterministic_too(data, tmp_path):
    """With a thousand tokens, the fused kernels add up a gradient in any order."""
    settings = {"backbone.name": "test_vit3", "backbone.pretrained": False, "image_size": 512, "deterministic": True}
    for name in ("first", "second"):
        train(toy.config(settings={**settings, **toy.RANDOM_VIEWS, "select": "last"}), data, tmp_path / name)
    torch.testing.assert_close(toy.weights(tmp_path / "first"), toy.weights(tmp_path / "second"), atol=0, rtol=0)


@pytest.mark.parametrize("norm", ["group", "sync"])
def test_two_ranks_on_one_gpu_reach_the_weights_of_one(data, tmp_path, norm):
    """Over gloo, since NCCL wants a GPU for each rank."""
    config = toy.config("sequential", {**EXACT, "backbone.norm": norm, "batch_size": 47, "deterministic": True})
    alone = train(config, data, tmp_path / "one")["test"]
    job = partial(train_run, config, data, tmp_path / "two", tmp_path / "stages")
    assert [end["test"] for end in on_ranks(2, job, device="cuda:0")] == [pytest.approx(alone, rel=1e-2)] * 2


def test_the_heteroscedastic_head_takes_under_a_gigabyte_at_imagenets_size():
    label = Label(name="y", classes=tuple(map(str, range(1000))))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    head = HeteroscedasticHead(2048, label, NoiseConfig(name="", factors=15)).cuda()
    head(torch.randn(256, 2048, device="cuda", requires_grad=True))[:, 0].sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1e9


@pytest.mark.parametrize("augment", ["crop-flip", "jitter-crop-flip"])
def test_batches_uploaded_from_the_decoders_memory_are_right_while_the_gpu_lags(data, augment):
    config = toy.config(settings={"batch_size": 4, "augment": augment})
    samples = Dataset(data).samples("train")
    expected = [batch.image for batch in open_loader(samples, config, CPU, training=True).batches(2)]
    found = []
    side = torch.cuda.Stream()
    with toy.decoding_in_processes():
        for batch in open_loader(samples, config, GPU, training=True).batches(2):
            assert batch.image.is_cuda
            torch.cuda._sleep(10**7)
            found.append(batch.to_gpu(GPU.ranks.device, side).image.clone())
    torch.testing.assert_close(torch.cat(found).cpu(), torch.cat(expected), atol=int("jitter" in augment), rtol=0)


def test_the_driver_pins_the_decoders_memory():
    with os.fdopen(os.memfd_create("test"), "r+b") as file:
        file.truncate(2**20)
        uploader = Uploader(mmap.mmap(file.fileno(), 0), GPU.ranks.device)
    assert uploader.is_pinned
    uploader.close()


def test_decoder_processes_and_background_checkpoints_resume_exactly(data, tmp_path):
    config = toy.config(
        "tram", {**toy.RANDOM_VIEWS, "deterministic": True, "checkpoint_seconds": 1e-9, "micro_batch_size": 5}
    )
    train(config, data, tmp_path / "whole")
    with toy.decoding_in_processes():
        with pytest.raises(Crash):
            train(config, data, tmp_path / "broken", CrashAt("tram", 10))
        train(config, data, tmp_path / "broken")
    torch.testing.assert_close(toy.weights(tmp_path / "broken"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize(("name", "sizes", "has_fixed_rows"), [("tram", [], False), ("cem", [12, 16], True)])
def test_cuda_graphs_reach_the_eager_weights(data, single_rows, tmp_path, name, sizes, has_fixed_rows):
    """With a short batch and a resume. `cem` draws random numbers."""
    from torch._inductor.cudagraph_trees import get_manager

    settings = {**EXACT, "batch_size": 15, "optimizer.lr": 0.005, "epochs": 6, "train_sizes": sizes}
    data = single_rows if has_fixed_rows else data
    config = toy.config(name, {**settings, "compile": True})
    recorded = []

    def note_graphs(event):
        manager = get_manager(0, create_if_none_exists=False)
        recorded.append(bool(manager and list(manager.get_roots())))

    train(toy.config(name, settings), data, tmp_path / "eager")
    counters.clear()
    with pytest.raises(Crash):
        train(config, data, tmp_path / "graphs", CrashAt(name, 7))
    train(config, data, tmp_path / "graphs", note_graphs)
    assert any(recorded)
    assert not counters["inductor"]["cudagraph_skips"]
    torch.testing.assert_close(toy.weights(tmp_path / "graphs"), toy.weights(tmp_path / "eager"), atol=2e-3, rtol=2e-3)


@pytest.mark.full
def test_compiled_runs_learn_in_bf16_on_one_thread_after_another_as_a_sweeps_trials_do(single_rows, tmp_path):
    for seed in range(2):
        config = toy.config("joint", {"compile": True, "epochs": 12, "seed": seed, "drop_last": True})
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(train, config, single_rows, tmp_path / str(seed)).result()["test"]["accuracy"] > 0.9


@pytest.fixture(scope="module")
def knee_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("knees")
    knees.write_release(folder / "release", 10)
    pack(import_oai(folder / "release", OaiOptions()), folder / "data")
    return folder / "data"


@pytest.mark.parametrize("name", [name for name in recipe_names() if "/" in name])
def test_a_papers_recipe_runs_at_full_size(data, knee_data, tmp_path, name):
    settings = {"backbone.pretrained": False, "epochs": 1, "deterministic": True, "compile": False, "drop_last": False}
    config = load_config(name, settings)
    data = knee_data if name.startswith("oai/") else data
    assert train(config, data, tmp_path)["test"]["count"] == Dataset(data).split("test").rows


def test_a_gpu_that_works_is_used_even_if_the_build_does_not_list_it(monkeypatch):
    assert find_gpu_problem() is None
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    assert count_usable_gpus() == torch.cuda.device_count()


def test_a_gpu_that_has_no_kernels_is_named():
    """With these two variables the driver finds none, as for a GPU that is too old."""
    environment = {**os.environ, "CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    script = "import torch; from cbm_core.gpus import check_device; check_device(torch.device('cuda', 0))"
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "cannot use the GPU" in result.stderr


def test_running_out_of_memory_names_a_micro_batch_size_that_fits(data, tmp_path):
    settings = {"image_size": 1024, "batch_size": 48, "epochs": 1, "precision": "fp32", "deterministic": True}
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**31  # the first layer's output alone takes 1.6 GB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(OutOfMemory, match=r"The GPU ran out of memory\. .* micro_batch_size=24 or less"):
            train(toy.config(settings=settings), data, tmp_path / "whole")
        gc.collect()
        assert train(toy.config(settings={**settings, "micro_batch_size": 2}), data, tmp_path / "parts")["test"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_fp16_learns(data, tmp_path, optimizer):
    settings = {"precision": "fp16", "epochs": 20, "optimizer.name": optimizer, "checkpoint_seconds": 60}
    settings["optimizer.lr"] = 0.02 if optimizer == "sgd" else 0.003
    assert train(toy.config(settings=settings), data, tmp_path)["test"]["accuracy"] > 0.6


def test_the_doctor_passes_this_gpu_and_counts_its_cores(data, monkeypatch):
    monkeypatch.setattr(hardware, "LEAST_FREE_SHARE", 0)  # other tests run beside this one
    assert hardware.check_gpus(1).status == "ok"
    assert "a ResNet-50 at" in hardware.check_cores(hardware.loading_speed(data), 1).detail
