"""The loop on one rank, in this process."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import toy
from cbm_core import Diverged, UserError, load_model
from cbm_core.events import Notice, Point, ignore_event
from cbm_core.models.encoder import Encoder
from cbm_core.ranks import Ranks
from cbm_core.saved.model import create_method
from cbm_core.training.stepper import Stepper
from cbm_distributed.worker.training import preflight
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from local_ranks import Crash, CrashAt

RARE_CHECKPOINTS = {"checkpoint_seconds": 60}  # faster than the toy runs' checkpoint after every step


def curve(events, name):
    """Return the values of the learning curve `name`, one for each step that has a point."""
    points = [event for event in events if isinstance(event, Point) and name in event.values]
    return list({point.step: point.values[name] for point in points}.values())


def checkpoints(run):
    return sorted(run.glob("stages/*/unfinished/step-*"))


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
def test_the_loop_is_a_plain_pytorch_loop(data, tmp_path, optimizer):
    settings = {"optimizer": {"name": optimizer, "weight_decay": 0.1, "eps": 1e-3}, "schedule.name": "constant"}
    config = toy.config(
        settings={
            **settings,
            **toy.FP32,
            **toy.RANDOM_VIEWS,
            **RARE_CHECKPOINTS,
            "batch_size": 10,
            "epochs": 2,
            "select": "last",
        }
    )
    toy.train_here(config, data, tmp_path)

    model = create_method(config, Dataset(data).schema).predictor
    plain = {
        "sgd": torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=0.1),
        "adam": torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3, weight_decay=0.1),
        "adamw": torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3, weight_decay=0.1),
    }[optimizer]
    loader = Loader(data, batch_size=10, image_size=16, augment="crop-flip")
    for batch in [*loader, *loader]:
        plain.zero_grad()
        F.cross_entropy(model(batch.image).label[batch.owner], batch.label).backward()
        plain.step()
    torch.testing.assert_close(toy.weights(tmp_path), dict(model.state_dict()), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["baseline", "joint", "tram", "standard", "multitask", "sequential", "cem", "senn"])
def test_each_method_learns_and_its_saved_model_gives_the_reported_metrics(data, tmp_path, name):
    head = {"method.head_lr": 0.05} if name == "sequential" else {}
    settings = {**toy.FP32, **toy.CHOOSING_ON_VAL, **RARE_CHECKPOINTS, "epochs": 8, "optimizer.lr": 3e-3, **head}
    metrics = toy.train_here(toy.config(name, settings), data, tmp_path)
    assert metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["test"]["accuracy"] == 1

    batch = next(iter(Loader(data, "test", image_size=16)))
    logits, units = load_model(tmp_path).predictor(batch.image)
    assert metrics["test"]["count"] == 13
    assert metrics["test"]["nll"] == pytest.approx(F.cross_entropy(logits, batch.label).item(), rel=1e-4)
    if name == "joint":
        is_red, tone, level = batch.concepts.T
        red_error = ((units[:, 0] > 0) != is_red)[~is_red.isnan()].float().mean()
        tone_error = (units[:, 1:4].argmax(1) != tone)[~tone.isnan()].float().mean()
        rmse = (units[:, 4] - level)[~level.isnan()].square().mean().sqrt()
        assert metrics["test"]["concept_error"] == pytest.approx((red_error + tone_error).item() / 2)
        assert metrics["test"]["concept_rmse"] == pytest.approx(rmse.item(), rel=1e-4)


@pytest.fixture(scope="module")
def real_label_data(tmp_path_factory):
    """The toy data, with the labels 1000, 1100 and 1200 in place of its three classes."""
    folder = tmp_path_factory.mktemp("real-label")
    rows = toy.rich_rows()
    toy.write_table(folder / "source", rows)
    rows = [{**row, "label": 1000 + 100 * toy.CLASSES.index(row["label"])} for row in rows]
    return toy.packed(folder, rows, **toy.ROLES, regression=True)


@pytest.mark.full
@pytest.mark.parametrize("name", ["tram", "joint", "multitask", "sequential", "independent", "cem", "senn"])
def test_each_method_learns_a_real_label(real_label_data, tmp_path, name):
    head = {"method.head_lr": 0.05} if name in ("sequential", "independent") else {}
    settings = {**toy.FP32, **toy.CHOOSING_ON_VAL, **RARE_CHECKPOINTS, "epochs": 12, "optimizer.lr": 3e-3, **head}
    metrics = toy.train_here(toy.config(name, settings), real_label_data, tmp_path)
    assert metrics["test"]["mae"] <= metrics["test"]["rmse"] < 40  # the mean alone would score 82


SQUEEZENET = {"backbone.name": "torchvision/squeezenet1_1", "backbone.pretrained": False, "image_size": 32}
MOBILENET_WITH_DROPOUT = {"backbone.name": "torchvision/mobilenet_v3_small", "backbone.pretrained": False}


@pytest.mark.parametrize(
    ("name", "settings", "step"),
    [
        ("tram", {}, 6),
        ("sequential", {}, 6),
        ("cem", {}, 6),
        ("baseline", {"train_sizes": [8, 12, 20]}, 7),
        ("joint", {"optimizer.name": "sgd", "micro_batch_size": 5}, 5),
        ("baseline", {"backbone.frozen": True, "augment": "none"}, 7),
        pytest.param("baseline", {**SQUEEZENET, "epochs": 1}, 3, marks=pytest.mark.full),
        pytest.param("baseline", MOBILENET_WITH_DROPOUT, 7, marks=pytest.mark.full),
    ],
)
def test_a_resumed_run_is_bit_for_bit_the_unbroken_one(data, tmp_path, name, settings, step):
    config = toy.config(name, {**toy.RANDOM_VIEWS, "epochs": 2, **settings, "select": "last"})
    expected = toy.train_here(config.model_copy(update=RARE_CHECKPOINTS), data, tmp_path / "whole")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "broken", CrashAt(name, step))
    events = []
    assert toy.train_here(config, data, tmp_path / "broken", events.append) == expected
    assert Notice(f"Resuming after step {step - 1}.") in events
    torch.testing.assert_close(toy.weights(tmp_path / "broken"), toy.weights(tmp_path / "whole"), atol=0, rtol=0)
    assert not checkpoints(tmp_path / "broken")


def test_a_damaged_checkpoint_is_skipped_for_the_one_before(data, tmp_path):
    config = toy.config(settings={**toy.RANDOM_VIEWS, **toy.CHOOSING_ON_VAL})
    expected = toy.train_here(config, data, tmp_path / "whole")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "run", CrashAt("baseline", 8))
    _, newest = checkpoints(tmp_path / "run")
    newest.write_bytes(newest.read_bytes()[:-100])
    events = []
    assert toy.train_here(config, data, tmp_path / "run", events.append) == expected
    (warning,) = [event.text for event in events if isinstance(event, Notice) and event.warning]
    assert newest.name in warning
    assert Notice("Resuming after step 6.") in events


def test_micro_batches_give_the_gradient_of_the_whole_batch(data, tmp_path):
    settings = {"backbone.norm": "group", "optimizer.name": "sgd", "optimizer.lr": 0.02, "select": "last"}
    settings |= {**toy.FP32, **toy.RANDOM_VIEWS, **RARE_CHECKPOINTS}
    toy.train_here(toy.config("joint", settings), data, tmp_path / "whole")
    toy.train_here(toy.config("joint", {**settings, "micro_batch_size": 3}), data, tmp_path / "parts")
    torch.testing.assert_close(toy.weights(tmp_path / "parts"), toy.weights(tmp_path / "whole"))


def test_training_stops_when_patience_ends_and_keeps_the_best_epoch_across_a_resume(tmp_path):
    rows = toy.rich_rows()
    toy.write_table(tmp_path / "source", rows)
    rows = [{**row, "label": "red"} if row["split"] == "val" else row for row in rows]  # so learning hurts
    data = toy.packed(tmp_path, rows, split="split")
    config = toy.config(settings={**toy.FP32, **toy.RANDOM_VIEWS, "epochs": 40, "select": "nll", "patience": 3})
    events = []
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "run", CrashAt("baseline", 14))
    metrics = toy.train_here(config, data, tmp_path / "run", events.append)
    nll = curve(sorted((e for e in events if isinstance(e, Point)), key=lambda e: e.step), "val_curve/nll")
    best = nll.index(min(nll)) + 1
    assert load_model(tmp_path / "run").epoch == best
    assert len(nll) == best + 3
    assert metrics["val"]["nll"] == min(nll)


def test_with_no_validation_split_the_last_epoch_is_kept(tmp_path):
    data = toy.packed(tmp_path, toy.rich_rows(val=0), split="split")
    assert list(toy.train_here(toy.config(settings=toy.CHOOSING_ON_VAL), data, tmp_path / "run")) == ["test"]
    assert load_model(tmp_path / "run").epoch == 3


def test_a_non_finite_loss_never_reaches_the_weights(data):
    config = toy.config("joint")
    method = create_method(config, Dataset(data).schema)
    stepper = Stepper(method, config, Ranks())
    batch = next(iter(Loader(data, batch_size=8, image_size=16)))
    stepper.step(batch, 0, lr=0.01)
    before = {name: parameter.clone() for name, parameter in method.named_parameters()}
    stepper.step(replace(batch, row_weight=batch.row_weight * torch.inf), 1, lr=0.01)
    stepper.step(batch, 2, lr=0.01)  # on a GPU, good steps follow before anyone looks
    assert stepper.non_finite
    torch.testing.assert_close(dict(method.named_parameters()), before, atol=0, rtol=0)


def test_divergence_stops_the_run_and_leaves_only_finite_checkpoints(data, tmp_path):
    with pytest.raises(Diverged, match=r"optimizer\.lr"):
        toy.train_here(toy.config(settings={"optimizer.name": "sgd", "optimizer.lr": 1e12}), data, tmp_path)
    assert checkpoints(tmp_path)
    assert all(tensor.isfinite().all() for path in checkpoints(tmp_path) for tensor in load_file(path).values())
    assert not (tmp_path / "model.safetensors").exists()


def record_backbone_passes(monkeypatch):
    """Return a list that gets (whether in training, the images) for each pass through a backbone."""
    passes = []
    run_backbone = Encoder.backbone_output

    def recording(encoder, image):
        passes.append((encoder.training, image))
        return run_backbone(encoder, image)

    monkeypatch.setattr(Encoder, "backbone_output", recording)
    return passes


def test_frozen_features_are_computed_once_for_all_runs_and_standardised_on_train(data, tmp_path, monkeypatch):
    passes = record_backbone_passes(monkeypatch)
    settings = {**toy.FP32, "backbone.frozen": True}
    for name in ("baseline", "joint"):
        metrics = toy.train_here(toy.config(name, settings), data, tmp_path / name, store=tmp_path / "store")
    assert sum(len(image) for _, image in passes) == 49 + 11 + 13

    predictor = load_model(tmp_path / "joint").predictor
    features = predictor.encoder(next(iter(Loader(data, image_size=16))).image)
    spread = features.std(0, correction=0)
    torch.testing.assert_close(features.mean(0), torch.zeros(64), atol=1e-3, rtol=0)
    assert spread.median().item() == pytest.approx(1, abs=1e-3)
    assert spread.max().item() == pytest.approx(1, abs=1e-3)
    test = next(iter(Loader(data, "test", image_size=16)))
    nll = F.cross_entropy(predictor(test.image).label, test.label).item()
    assert nll == pytest.approx(metrics["test"]["nll"], rel=1e-3)


def test_a_frozen_backbone_stays_as_it_was_under_augmentation(data, tmp_path):
    config = toy.config(settings={**toy.RANDOM_VIEWS, "backbone.frozen": True})
    toy.train_here(config, data, tmp_path)
    initial = create_method(config, Dataset(data).schema).predictor.encoder.network.state_dict()
    torch.testing.assert_close(load_model(tmp_path).predictor.encoder.network.state_dict(), initial, atol=0, rtol=0)


def test_a_stage_is_reused_only_for_the_same_settings(data, tmp_path):
    def reuses(name, settings):
        events = []
        toy.train_here(toy.config(settings=settings), data, tmp_path / name, events.append, tmp_path / "store")
        assert len(curve(events, "train/loss")) == 3
        return any(isinstance(event, Notice) and "Reusing" in event.text for event in events)

    assert not reuses("a", {})
    assert reuses("b", {"checkpoint_seconds": 9})
    assert not reuses("c", {"seed": 1})


def test_a_newer_model_format_is_refused(data, tmp_path):
    toy.train_here(toy.config(settings={"epochs": 1}), data, tmp_path)
    card = tmp_path / "model.json"
    card.write_text(json.dumps({**json.loads(card.read_text()), "format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        load_model(tmp_path)


def test_bf16_learns(data, tmp_path):
    metrics = toy.train_here(
        toy.config("joint", {**RARE_CHECKPOINTS, "precision": "bf16", "epochs": 12}), data, tmp_path
    )
    assert metrics["test"]["accuracy"] == 1


def test_each_training_size_has_an_equal_share_of_the_steps_and_evaluation_keeps_its_own(data, tmp_path, monkeypatch):
    passes = record_backbone_passes(monkeypatch)
    toy.train_here(toy.config(settings={"train_sizes": [8, 8, 8, 24]}), data, tmp_path)
    assert [image.shape[-1] for in_training, image in passes if in_training] == [8] * 9 + [24] * 3
    assert {image.shape[-1] for in_training, image in passes if not in_training} == {16}


def test_a_backbone_of_one_size_refuses_others_before_training(data, tmp_path):
    backbone = {"name": "vit_tiny_patch16_224", "pretrained": False}
    config = toy.config(settings={"backbone": backbone, "image_size": 32, "train_sizes": 16})
    with pytest.raises(UserError, match="does not take train_sizes=16"):
        preflight(config, Dataset(data), tmp_path, ignore_event)


def test_no_point_is_published_that_a_resume_discards(data, tmp_path):
    config = toy.config(settings={"checkpoint_seconds": 3600, "log_every": 1, "epochs": 2})
    events = []

    def crash_in_the_second_epoch(event):
        events.append(event)
        CrashAt("baseline", 7)(event)

    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path, crash_in_the_second_epoch)
    toy.train_here(config, data, tmp_path, events.append)
    (stage,) = tmp_path.glob("stages/*/stage.json")
    kept = [Point(**point) for point in json.loads(stage.read_text())["result"]["cursor"]["history"]]
    assert len(kept) == 10
    assert [event for event in events if isinstance(event, Point) and event not in kept] == []


def test_an_epochs_line_has_the_loss_of_all_its_steps(data, tmp_path):
    def lines(events):
        return [float(e.text.split()[3]) for e in events if isinstance(e, Notice) and e.text.startswith("epoch")]

    config = toy.config(settings={**toy.RANDOM_VIEWS, "epochs": 1, "log_every": 1})
    events = []
    resumed = []
    toy.train_here(config, data, tmp_path / "whole", events.append)
    *whole_batches, last_image = curve(events, "train/loss")
    assert lines(events) == pytest.approx([(16 * sum(whole_batches) + last_image) / 49], abs=1e-4)
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "resumed", CrashAt("baseline", 3))
    toy.train_here(config, data, tmp_path / "resumed", resumed.append)
    assert lines(resumed) == lines(events)


@pytest.mark.parametrize(("choice", "rates"), [("cosine", [0.01, 0.005]), ("same", [0.002, 0.004])])
def test_a_head_stage_has_a_schedule_of_its_own(data, tmp_path, choice, rates):
    settings = {"method.head_lr": 0.01, "method.head_epochs": 2, "schedule.warmup_epochs": 5, "batch_size": 64}
    events = []
    toy.train_here(toy.config("sequential", {**settings, "head_schedule": choice}), data, tmp_path, events.append)
    assert curve(events, "train/lr") == pytest.approx(rates)
    assert curve(events, "concepts/train/lr") == pytest.approx([2e-4, 4e-4, 6e-4])
