"""Predicting and exports on a GPU, with neither Ray, MLflow, FastAPI nor the command line."""

import numpy as np
import pytest
import torch
from torch.export.passes import move_to_device_pass

import toy
from cbm_core import load_model
from cbm_core.inference.engine import InferenceEngine
from cbm_core.saved.export import export_model
from cbm_jobs.prediction.image_batches import move_to_fastest_device

KINDS = {
    "sequential": {"backbone.name": "resnet10t", "backbone.pretrained": False},
    "cem": {"method.hidden": [8]},
    "joint": {"backbone.name": "test_vit", "backbone.pretrained": False, "image_size": 32},
    "het-tram": {},
}
TAKE_EVIDENCE = ("sequential", "cem")


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    """Returns the run of a method, which is trained when it is first wanted."""
    folder = tmp_path_factory.mktemp("runs")

    def run_of(method):
        if not (folder / method).exists():
            toy.train_here(toy.config(method, {"epochs": 1, **toy.FP32, **KINDS[method]}), data, folder / method)
        return folder / method

    return run_of


def exported(run, path):
    """Export a run, and return inputs for five images."""
    model = load_model(run)
    answer_model = model.answer_model if model.config.method.name in TAKE_EVIDENCE else None
    about = export_model(model, "pt2", path, answer_model)
    inputs = [torch.rand(5, 3, model.config.image_size, model.config.image_size)]
    return [*inputs, torch.tensor([[torch.nan, 1, 12.5]] * 5)] if "corrections" in about["inputs"] else inputs


def test_a_program_names_no_device(runs, tmp_path):
    """The meta device has no values, but it refuses a tensor of the CPU as a GPU does."""
    inputs = exported(runs("cem"), tmp_path / "model.pt2")
    module = torch.export.load(tmp_path / "model.pt2").module().to("meta")
    outputs = module(*(tensor.to("meta") for tensor in inputs))
    assert [(output.device.type, len(output)) for output in outputs] == [("meta", 5)] * 3


@pytest.mark.cuda
@pytest.mark.parametrize("method", KINDS)
def test_a_program_gives_the_same_on_a_gpu(runs, tmp_path, method):
    inputs = exported(runs(method), path := tmp_path / "model.pt2")
    expected = torch.export.load(path).module()(*inputs)
    by_method = torch.export.load(path).module().cuda()
    by_pass = move_to_device_pass(torch.export.load(path), "cuda").module()
    for module in (by_method, by_pass):
        for output, on_cpu in zip(module(*(tensor.cuda() for tensor in inputs)), expected, strict=True):
            assert output.is_cuda
            torch.testing.assert_close(output.cpu(), on_cpu, atol=1e-3, rtol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("method", KINDS)
def test_batches_are_padded_to_a_few_sizes_and_give_the_results_of_the_cpu(runs, method):
    on_cpu = InferenceEngine(load_model(runs(method)))
    model = load_model(runs(method))
    move_to_fastest_device(model, with_heads=False)
    engine = InferenceEngine(model)
    sizes = []
    engine.predictor.encoder.network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    images = list(map(model.resize_image, np.random.default_rng(0).integers(0, 256, (12, 20, 20, 3), np.uint8)))
    queries = [engine.create_query(None, None)] * 12
    expected = on_cpu.predict(images, queries)
    for count in range(1, 13):
        results = engine.predict(images[:count], queries[:count], full_batch=12)
        for result, wanted in zip(results, expected[:count], strict=True):
            assert result["probabilities"] == pytest.approx(wanted["probabilities"], abs=1e-3)
    assert sizes == [1, 2, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12]
