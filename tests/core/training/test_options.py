"""Each training option against its formula, or against PyTorch's own."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import toy
from cbm_core import UserError
from cbm_core.evaluation.metrics import measured_metrics
from cbm_core.events import Point, ignore_event
from cbm_core.ranks import Ranks
from cbm_core.saved.model import create_method
from cbm_core.training.stepper import Stepper
from cbm_distributed.worker.training import preflight
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from local_ranks import Crash, CrashAt

SGD = {**toy.FP32, "optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.momentum": 0, "backbone.norm": "group"}


def one_step(data, batch, settings):
    """Take one step of SGD. Return each parameter before the step, and how it moved, both by name."""
    config = toy.config(settings={**SGD, **settings})
    method = create_method(config, Dataset(data).schema)
    before = {name: parameter.detach().clone() for name, parameter in method.named_parameters()}
    Stepper(method, config, Ranks()).step(batch, 0, config.optimizer.lr)
    return before, {name: parameter.detach() - before[name] for name, parameter in method.named_parameters()}


def test_clipping_scales_the_whole_gradient(data, batch):
    (_, free), (_, clipped) = (one_step(data, batch, {"optimizer.clip_norm": most}) for most in (None, 0.05))
    norm = torch.cat([move.flatten() for move in free.values()]).norm() / 0.1
    assert norm > 0.5
    torch.testing.assert_close(clipped, {name: move * 0.05 / norm for name, move in free.items()}, atol=2e-7, rtol=1e-3)


def test_the_backbone_has_its_own_rate(data, batch):
    (_, same), (_, slower) = (one_step(data, batch, {"optimizer.backbone_lr": rate}) for rate in (None, 0.01))
    expected = {name: move / 10 if "encoder" in name else move for name, move in same.items()}
    torch.testing.assert_close(slower, expected, atol=2e-7, rtol=1e-3)


def test_norms_and_biases_can_be_spared_decay(data, batch):
    before, plain = one_step(data, batch, {})
    _, decayed = one_step(data, batch, {"optimizer.weight_decay": 0.5, "optimizer.decay_norms_and_biases": False})
    spared = [name for name in plain if name.endswith(("bias", ".1.weight"))]
    assert len(spared) == 8
    expected = {name: move if name in spared else move - 0.1 * 0.5 * before[name] for name, move in plain.items()}
    torch.testing.assert_close(decayed, expected, atol=2e-7, rtol=1e-3)


@pytest.mark.parametrize("class_weights", [None, "balanced", {"red": 3, "blue": 0.5}], ids=str)
def test_smoothing_and_class_weights_give_the_formulas_loss(data, tmp_path, class_weights):
    settings = {**SGD, "epochs": 1, "batch_size": 49, "label_smoothing": 0.2}
    config = toy.config(settings={**settings, "class_weights": class_weights})
    events = []
    toy.train_here(config, data, tmp_path, events.append)
    (batch,) = Loader(data, batch_size=49, image_size=16)
    schema = Dataset(data).schema
    log_p = F.log_softmax(batch.per_row(create_method(config, schema).predictor(batch.image).label), 1).detach().numpy()
    labels = batch.label.numpy()
    losses = -0.8 * log_p[np.arange(len(labels)), labels] - 0.2 * log_p.mean(1)
    if class_weights == "balanced":
        expected = np.mean([losses[labels == label].mean() for label in range(3)])
    else:
        expected = np.average(losses, weights=[(class_weights or {}).get(schema.label.classes[n], 1) for n in labels])
    assert next(e for e in events if isinstance(e, Point)).values["train/loss"] == pytest.approx(expected, rel=1e-5)


def test_class_names_stay_as_they_are_and_wrong_ones_are_refused(data, tmp_path):
    config = toy.config(settings={"class_weights": {"001.Tern": "2"}, "class_weights.b": 3})
    assert config.class_weights == (("001.Tern", 2), ("b", 3))
    assert toy.config(settings=config.identity()) == config
    with pytest.raises(UserError, match=r"no class 'Red'\. Did you mean 'red'"):
        preflight(toy.config(settings={"class_weights.Red": 2}), Dataset(data), tmp_path, ignore_event)
    with pytest.raises(UserError, match="give balanced, or positive weights"):
        toy.config(settings={"class_weights": "inverse"})


def test_the_saved_model_is_the_moving_average_of_the_same_trajectory(data, tmp_path):
    settings = {"select": "last", "optimizer.lr": 0.01}
    trajectory = []
    initial = create_method(toy.config(settings=settings), Dataset(data).schema).state_dict()

    def note(event):  # each step's checkpoint is the newest one until the next is written
        for path in sorted(tmp_path.glob("plain/stages/*/unfinished/step-*"))[-1:]:
            if int(path.name[5:14]) > len(trajectory):
                trajectory.append({key: tensor.clone() for key, tensor in toy.load_tensors(path).items()})

    toy.train_here(toy.config(settings=settings), data, tmp_path / "plain", note)
    toy.train_here(toy.config(settings={**settings, "ema_decay": 0.4}), data, tmp_path / "averaged")
    assert len(trajectory) == 12
    for name in ("head.layers.0.weight", "encoder.network.block1.1.running_var"):
        average = initial[f"predictor.{name}"].double()
        for step, weights in enumerate(trajectory):
            decay = min(0.4, (1 + step) / (10 + step))
            average = decay * average + (1 - decay) * weights[f"model/predictor.{name}"]
        torch.testing.assert_close(toy.weights(tmp_path / "averaged")[name], average.float())


def test_a_run_with_every_option_resumes_exactly(data, tmp_path):
    settings = {"ema_decay": 0.9, "optimizer.clip_norm": 1, "optimizer.backbone_lr": 1e-4, "label_smoothing": 0.1}
    settings |= {"optimizer.decay_norms_and_biases": False, "class_weights": "balanced", "select": "nll"}
    config = toy.config("tram", {**settings, "augment": "crop-flip-vflip-rotate:30-randaugment"})
    whole = toy.train_here(config, data, tmp_path / "whole")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "resumed", CrashAt("tram", 7))
    assert toy.train_here(config, data, tmp_path / "resumed") == whole
    torch.testing.assert_close(toy.weights(tmp_path / "resumed"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize(("metric", "best"), [("concept_f1", max), ("concept_auc", max), ("calibration_error", min)])
def test_any_metric_chooses_the_epoch(data, tmp_path, metric, best):
    config = toy.config(
        "joint", {**toy.FP32, "select": metric, "epochs": 5, "optimizer.lr": 3e-4, "checkpoint_seconds": 60}
    )
    events = []
    metrics = toy.train_here(config, data, tmp_path, events.append)
    curve = [e.values[f"val_curve/{metric}"] for e in events if isinstance(e, Point) and "val_curve/nll" in e.values]
    assert metrics["val"][metric] == best(curve)
    assert min(curve) < max(curve)
    schema = Dataset(data).schema
    assert {*measured_metrics(config, schema, create_method(config, schema).predictor), "count"} == set(metrics["val"])
