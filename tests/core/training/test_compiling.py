"""`compile=true` on the CPU. CUDA graphs are in test_cuda.py."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

import toy
from cbm_core.plugins.registry import method_names
from cbm_distributed.worker.training import train_run
from local_ranks import Crash, CrashAt, on_ranks

SETTINGS = {
    **toy.FP32,
    **toy.RANDOM_VIEWS,
    "optimizer.name": "sgd",
    "optimizer.lr": 0.01,
    "epochs": 2,
    "select": "last",
}


@pytest.fixture
def graphs(monkeypatch):
    """A list that gets the image shape of each graph that PyTorch captures. No code is generated, for speed."""
    shapes = []

    def backend(graph, inputs):
        shapes.extend(tuple(x.shape) for x in inputs if x.ndim == 4 and not isinstance(x, torch.nn.Parameter))
        return graph

    real = partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic, options: real(function, dynamic=dynamic))
    return shapes


def assert_as_eager(name, settings, data, folder, **tolerance):
    """Train the method `name` with and without `compile`, and check that the weights agree."""
    toy.train_here(toy.config(name, {**SETTINGS, **settings}), data, folder / "eager")
    toy.train_here(toy.config(name, {**SETTINGS, **settings, "compile": True}), data, folder / "compiled")
    torch.testing.assert_close(toy.weights(folder / "compiled"), toy.weights(folder / "eager"), **tolerance)


@pytest.mark.full
@pytest.mark.parametrize("has_fixed_rows", [True, False])
def test_each_size_is_one_graph_and_neither_the_short_batch_nor_evaluation_adds_any(
    data, single_rows, tmp_path, graphs, has_fixed_rows
):
    settings = {"train_sizes": [8, 12], "batch_size": 15}
    assert_as_eager("tram", settings, single_rows if has_fixed_rows else data, tmp_path)
    assert graphs == [(15, 3, 8, 8), (15, 3, 12, 12)]


@pytest.mark.full
@pytest.mark.parametrize("name", method_names())
def test_every_method_is_captured_whole(single_rows, tmp_path, graphs, name):
    assert_as_eager(name, {"epochs": 1, "checkpoint_seconds": 60}, single_rows, tmp_path)
    assert set(graphs) == (set() if name in ("senn", "post-hoc", "elr") else {(16, 3, 16, 16)})


@pytest.mark.full
def test_generated_code_gives_the_eager_weights_resumes_exactly_and_serves_the_next_trial(
    single_rows, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    assert_as_eager("cem", {}, single_rows, tmp_path, atol=1e-4, rtol=1e-3)  # cem draws random numbers
    counters.clear()
    config = toy.config("cem", {**SETTINGS, "compile": True})
    with pytest.raises(Crash):
        toy.train_here(config, single_rows, tmp_path / "broken", CrashAt("cem", 6))
    toy.train_here(config, single_rows, tmp_path / "broken")
    torch.testing.assert_close(toy.weights(tmp_path / "broken"), toy.weights(tmp_path / "compiled"), atol=0, rtol=0)

    other = {"compile": True, "seed": 1, "optimizer.lr": 0.1, "method.concept_weight": 0.37}
    toy.train_here(toy.config("cem", {**SETTINGS, **other}), single_rows, tmp_path / "other")
    assert counters["inductor"]["fxgraph_cache_hit"] > 0
    assert counters["inductor"]["fxgraph_cache_miss"] == 0


@pytest.mark.full
def test_two_compiled_ranks_reach_the_weights_of_one_eager(single_rows, tmp_path):
    settings = {**SETTINGS, "backbone.norm": "group"}
    toy.train_here(toy.config("tram", settings), single_rows, tmp_path / "one")
    config = toy.config("tram", {**settings, "compile": True})
    ends = on_ranks(2, partial(train_run, config, single_rows, tmp_path / "two", tmp_path / "stages"))
    assert all(isinstance(end, dict) for end in ends), ends
    torch.testing.assert_close(toy.weights(tmp_path / "two"), toy.weights(tmp_path / "one"), atol=1e-4, rtol=1e-3)
