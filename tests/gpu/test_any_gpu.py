"""The code for a GPU, on this machine's GPU or else on a pretend one. It needs neither Ray nor MLflow."""

import warnings

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import cbm_jobs
import toy
from cbm_core import Diverged
from cbm_core.plugins.registry import method_names
from cbm_core.saved.model import read_card
from cbm_core.training.stepper import Stepper
from cbm_distributed.worker.evaluation import evaluate_run
from cbm_jobs.analyses.sights import judge_run_concepts
from cbm_jobs.analyses.worker import fit_layer_probes
from cbm_jobs.answers.worker import InterventionOptions, intervene_on_worker
from cbm_shards.format.dataset import Dataset
from cbm_shards.relabel.annotator_models import LabellingModel, ModelSource
from cbm_shards.relabel.draws import Draws
from cbm_shards.relabel.labeller import Labeller, LabellingTask
from on_gpu import CPU, EXACT, GPU, train
from pretend_gpu import WAIT_WARNING

pytestmark = pytest.mark.usefixtures("any_gpu")


def waits_in(work):
    """Run `work`, and return its result and the places where it waited for the GPU."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, [f"{each.filename}:{each.lineno}" for each in caught if WAIT_WARNING in str(each.message)]


def test_the_device_refuses_mixing_and_reports_waits():
    on_gpu = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="two devices"):
        on_gpu + torch.ones(3)
    with pytest.raises(TypeError):
        on_gpu.numpy()
    assert waits_in(lambda: (on_gpu * 2).sum())[1] == []
    assert len(waits_in(lambda: on_gpu.sum().item())[1]) == 1
    assert waits_in(lambda: on_gpu[on_gpu > 0])[1]


@pytest.mark.parametrize("name", method_names())
def test_no_method_mixes_devices_or_waits_in_a_step(data, tmp_path, name, monkeypatch):
    take_step, waits = Stepper.step, []

    def watched_step(stepper, batch, step, lr):
        losses, found = waits_in(lambda: take_step(stepper, batch, step, lr))
        assert losses["loss"].is_cuda
        waits.extend(found if step else [])  # the first step creates the optimizer's state
        return losses

    monkeypatch.setattr(Stepper, "step", watched_step)
    settings = {"epochs": 1, "batch_size": 25, "checkpoint_seconds": 60, "augment": "jitter-crop-flip", **toy.FP32}
    assert train(toy.config(name, settings), data, tmp_path)["test"]["count"] == 13
    assert waits == []


@pytest.mark.parametrize("settings", [{}, {"backbone.frozen": True, "augment": "none"}, {"micro_batch_size": 5}])
def test_a_gpu_reaches_the_weights_of_a_cpu(data, tmp_path, settings):
    config = toy.config("joint", {**EXACT, "backbone.norm": "group", **settings})
    toy.train_here(config, data, tmp_path / "cpu")
    train(config, data, tmp_path / "gpu")
    torch.testing.assert_close(toy.weights(tmp_path / "gpu"), toy.weights(tmp_path / "cpu"), atol=1e-3, rtol=1e-3)


def test_jitter_on_a_gpu_has_the_effect_that_it_has_on_a_cpu(data, tmp_path):
    """The two round a pixel differently, so the weights are only close, compared with what jitter itself changes."""

    def weights(trainer, augment, name):
        settings = {**EXACT, "backbone.norm": "group", "epochs": 1, "augment": augment}
        trainer(toy.config("joint", settings), data, tmp_path / name)
        return torch.cat([tensor.flatten() for tensor in toy.weights(tmp_path / name).values()])

    on_cpu = weights(toy.train_here, "jitter-crop-flip", "cpu")
    effect = on_cpu.dist(weights(toy.train_here, "crop-flip", "plain"))
    assert on_cpu.dist(weights(train, "jitter-crop-flip", "gpu")) < effect / 2


def test_divergence_is_noticed_and_reaches_no_checkpoint(data, tmp_path):
    with pytest.raises(Diverged):
        train(toy.config(settings={**EXACT, "optimizer.lr": 1e12}), data, tmp_path)
    paths = list(tmp_path.glob("stages/*/unfinished/step-*"))
    assert paths  # the first step is still finite
    for path in paths:
        assert all(tensor.isfinite().all() for tensor in toy.load_tensors(path).values())


def test_fp32_convolutions_are_not_rounded_to_tf32(data, tmp_path, monkeypatch):
    convolve, allowed = F.conv2d, set()

    def watched_convolution(images, *arguments):
        if images.is_cuda:
            allowed.add(torch.backends.cudnn.allow_tf32)
        return convolve(images, *arguments)

    monkeypatch.setattr(F, "conv2d", watched_convolution)
    train(toy.config(settings={"epochs": 1, **toy.FP32}), data, tmp_path)
    model = LabellingModel(ModelSource("run", run=tmp_path), toy.CLASSES).to(GPU.ranks.device)
    model(torch.zeros(2, 16, 16, 3, dtype=torch.uint8, device="cuda"))
    assert allowed == {False}
    assert torch.backends.cudnn.allow_tf32  # as PyTorch had it


def test_the_analyses_agree_with_a_cpus(data, tmp_path):
    train(toy.config("joint", EXACT), data, tmp_path)
    schema = Dataset(data).schema
    options = InterventionOptions("uncertain", "test", "zero", 1, 0)

    def results(worker):
        return [
            evaluate_run(tmp_path, data, schema, "test", worker).metrics,
            *intervene_on_worker(tmp_path, data, schema, tmp_path / str(worker.threads), options, worker)["curve"],
            {"layers": len(fit_layer_probes(tmp_path, data, None, worker))},
        ]

    assert results(GPU) == [pytest.approx(result, rel=1e-3) for result in results(CPU)]


@pytest.fixture(scope="module")
def noisy_colours(tmp_path_factory):
    """Like `colours`, with three annotators, of whom one is often wrong."""
    folder = tmp_path_factory.mktemp("noisy")
    rows = toy.colour_rows(150, 120, 60)
    toy.write_table(folder / "source", rows)
    for number, row in enumerate(rows):
        row["annotator"] = f"person {number // 3 % 3}" if number < 150 else ""
        if row["annotator"] == "person 0" and number % 2:
            row["label"] = toy.CLASSES[(number + 1) % 3]
    return toy.packed(folder, rows, split="split", concepts=["is_*"], privileged=["annotator"])


def test_the_commands_of_a_run_without_a_recipe_agree_with_a_cpus(noisy_colours, tmp_path):
    def results(gpus):
        run, options = tmp_path / str(gpus), {"gpus_per_worker": gpus, "quiet": True}
        metrics = cbm_jobs.train(data=noisy_colours, out=run, overrides=toy.FROZEN, **options)["test"]
        cbm_jobs.audit(run, run / "audit.csv", **options)
        cbm_jobs.report(run, run / "report.html", **options)
        return {
            "nll": metrics["nll"],
            "suspects": set(pd.read_csv(run / "audit.csv")["image"][:25]),
            "leakage": cbm_jobs.leakage(run, **options)["verdict"],
            "asked": cbm_jobs.intervene(run, "informative", use="evidence", **options)["curve"][-1]["accuracy"],
        }

    on_cpu = results(0)
    assert results(1) == on_cpu | {"nll": pytest.approx(on_cpu["nll"], abs=0.01)}


def test_fine_tuning_starts_from_the_solved_heads(colours, tmp_path):
    settings = {**toy.FROZEN, "fine_tune_epochs": 1}
    metrics = cbm_jobs.train(data=colours, out=tmp_path, overrides=settings, gpus_per_worker=1, quiet=True)
    assert metrics["test"]["accuracy"] > 0.9


def test_rules_of_a_few_concepts_are_solved_on_the_gpu(data, tmp_path):
    settings = {"backbone.frozen": True, "augment": "none", "method.concepts_per_class": 2}
    assert train(toy.config("post-hoc", settings), data, tmp_path)["test"]["accuracy"] > 0.6
    assert not toy.weights(tmp_path)["head.layers.0.weight"].all()


@pytest.mark.parametrize("draws", [Draws(random_share=0.1), Draws(beta=0.5)])
def test_relabelling_gives_the_labels_of_a_cpu_from_batches_of_few_sizes(data, draws, monkeypatch):
    names = ("test_resnet.r160_in1k", "test_efficientnet.r160_in1k")
    task = LabellingTask(range(49), tuple(ModelSource(name, random_weights=True) for name in names), names)
    on_cpu = Labeller(data, draws, names, "cpu", 2).label(task)[1]
    forward, sizes = LabellingModel.forward, set()
    monkeypatch.setattr(LabellingModel, "forward", lambda model, views: sizes.add(len(views)) or forward(model, views))
    on_gpu = Labeller(data, draws, names, "cuda", 2).label(task)[1]
    pd.testing.assert_frame_equal(on_gpu.drop(columns="top1"), on_cpu.drop(columns="top1"), rtol=1e-3)
    assert sizes <= {16, 32, 64}


@pytest.mark.full
def test_a_model_with_parts_is_trained_and_judged_without_mixing_devices(birds_with_parts, tmp_path):
    config, data = read_card(birds_with_parts / "run").config, birds_with_parts / "data"
    assert train(config, data, tmp_path)["test"]["accuracy"] > 0.7
    sights = judge_run_concepts(tmp_path, data, Dataset(data).schema, tmp_path / "stages", "test", GPU)
    assert min(sight["lost_when_covered"] for sight in sights[:3]) > 0.7
