"""`init_from`: a run that starts from another run, or from a weights file."""

import shutil

import pytest
import torch

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.events import Notice, Point
from cbm_core.plugins.registry import built_in_methods
from cbm_core.storage.tensor_files import save_tensors
from cbm_jobs.runs.recipe_files import load_config

UNMOVED = {"optimizer.name": "sgd", "optimizer.lr": 1e-30, "epochs": 1, **toy.FP32}
FIXED_STATISTICS = {"backbone.norm": "group", "backbone.dense": 8, **toy.FP32}


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    """A class, a concept, a category and an annotator more than `data`, each of which comes first."""
    rows = [{**row, "added": n % 2} for n, row in enumerate(toy.rich_rows())]
    for row in rows:
        if row["image"].partition(".")[0].endswith("7"):
            row.update(label="amber", tone="bitter", annotator=-1 if row["split"] == "train" else "")
    roles = {**toy.ROLES, "concepts": ["added", "tone", "is_red", "level"]}
    return toy.packed(tmp_path_factory.mktemp("more"), rows, **roles)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("baseline", {}),
        ("joint", {"method.hidden": [5]}),
        ("sequential", {"backbone.frozen": True, "augment": "none", "backbone.pixel_statistics": "data"}),
        ("cem", {}),
        ("senn", {}),
    ],
)
def test_the_known_classes_start_with_the_odds_that_they_had(data, more, tmp_path, batch, name, settings):
    settings = {**FIXED_STATISTICS, **settings}
    toy.train_here(toy.config(name, {**settings, "epochs": 1}), data, tmp_path / "old")
    toy.train_here(
        toy.config(name, {**settings, **UNMOVED, "init_from": str(tmp_path / "old")}), more, tmp_path / "new"
    )
    old, new = (load_model(tmp_path / run) for run in ("old", "new"))
    assert new.schema.label.classes == ("amber", *old.schema.label.classes)
    before = old.predictor(batch.image)
    after = new.predictor(batch.image)
    if before.concept_logits is not None:  # is_red, three tones and level; then added, four tones, is_red and level
        torch.testing.assert_close(after.concept_logits[:, [5, 2, 3, 4, 6]], before.concept_logits)
    if name != "cem":  # whose softmax over the tones has one more
        torch.testing.assert_close(after.label[:, 1:], before.label)


@pytest.mark.parametrize("name", ["sequential", "joint", "cem"])
def test_a_copied_head_keeps_reading_a_concept_that_is_constant_in_the_new_data(data, tmp_path, batch, name):
    frozen = {"backbone.frozen": True, "augment": "none", **toy.FP32}
    toy.train_here(toy.config(name, frozen), data, tmp_path / "first")
    constant = toy.packed(tmp_path, [{**row, "is_red": 0} for row in toy.rich_rows()], **toy.ROLES)
    unchanged = {"init_from": str(tmp_path / "first"), "epochs": 1, "optimizer.lr": 1e-9}
    toy.train_here(toy.config(name, frozen | unchanged), constant, tmp_path / "second")
    before, after = (load_model(tmp_path / run).predictor(batch.image).label for run in ("first", "second"))
    torch.testing.assert_close(after, before, atol=1e-3, rtol=1e-3)


def test_a_frozen_run_stays_frozen_or_thaws_at_the_loss_that_it_had(data, tmp_path):
    old = tmp_path / "old"
    toy.train_here(toy.config(settings={"backbone.frozen": True, "augment": "none", **toy.FP32}), data, old)
    losses = []
    for number, thawing in enumerate([{}, {"backbone.frozen": False}, {"backbone.train_from": "block2"}]):
        config = load_config("baseline", {**UNMOVED, "init_from": str(old), **thawing})
        events = []
        assert config.backbone.frozen == (not thawing)
        assert config.augment == "none"
        toy.train_here(config, data, tmp_path / str(number), events.append)
        losses.append(next(event for event in events if isinstance(event, Point)).values["train/loss"])
    assert losses[1:] == pytest.approx(2 * losses[:1], rel=1e-3)


def test_a_head_on_logits_is_not_copied_to_read_probabilities(data, tmp_path):
    toy.train_here(toy.config("joint", {"epochs": 1}), data, old := tmp_path / "old")
    config = toy.config("independent", {**UNMOVED, "init_from": str(old)})
    events = []
    toy.train_here(config, data, tmp_path / "new", events.append)
    assert any("These layers start afresh: head.layers.0" in getattr(event, "text", "") for event in events)


def test_more_epochs_keep_the_tower_and_an_annotators_weights_follow_the_name(data, more, tmp_path):
    toy.train_here(toy.config("tram", {"epochs": 1}), data, tmp_path / "old")
    config = toy.config("tram", {**UNMOVED, "init_from": str(tmp_path / "old")})
    events = []
    toy.train_here(config, more, tmp_path / "new", events.append)
    old, new = (
        toy.load_tensors(next(tmp_path.glob(f"{run}/stages/tram-*/weights.safetensors"))) for run in ("old", "new")
    )
    torch.testing.assert_close(new["tower.first.weight"][:, 1:], old["tower.first.weight"])
    assert Notice(f"Starting from {tmp_path / 'old'}, which knows 3 of 4 classes.") in events

    shutil.rmtree(tmp_path / "old/stages")
    toy.train_here(config, data, tmp_path / "without", events.append)
    assert any("These layers start afresh: tower.first" in getattr(event, "text", "") for event in events)


@pytest.mark.full
@pytest.mark.parametrize("name", built_in_methods())
def test_every_method_starts_from_itself_and_from_another(data, more, tmp_path, name):
    for source in {name, "joint"}:
        toy.train_here(toy.config(source, {"epochs": 1}), data, old := tmp_path / f"old-{source}")
        toy.train_here(toy.config(name, {**UNMOVED, "init_from": str(old)}), more, new := tmp_path / f"new-{source}")
        key = "encoder.network.block1.0.weight"
        assert torch.equal(toy.weights(new)[key], toy.weights(old)[key])


def test_a_run_inherits_the_backbone_and_is_refused_once_its_source_has_changed(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cbm_jobs.train("baseline", data, "old", {**toy.SETTINGS, **FIXED_STATISTICS}, quiet=True)
    with pytest.raises(UserError, match=f"To train it further, add init_from={tmp_path / 'old'}"):
        cbm_jobs.train("baseline", data, "old", {**toy.SETTINGS, **FIXED_STATISTICS, "epochs": 5})
    cbm_jobs.train("joint", data, "new", {"init_from": "old", "epochs": 1}, quiet=True)
    config = load_model("new").config
    assert config.backbone == load_model("old").config.backbone
    assert config.image_size == 16
    assert config.init_from == str(tmp_path / "old")

    save_tensors(
        tmp_path / "old/model.safetensors", {key: tensor * 2 for key, tensor in toy.weights(tmp_path / "old").items()}
    )
    with pytest.raises(UserError, match=r"backbone\.checksum"):
        cbm_jobs.train("joint", data, "new", {"init_from": "old", "epochs": 1})
    with pytest.raises(UserError, match="there is no run or weights file older"):
        load_config("joint", {"init_from": "older"})


@pytest.mark.parametrize("ending", ["pth", "safetensors"])
def test_a_weights_file_gives_the_whole_backbone_or_an_error(data, tmp_path, ending):
    import timm

    weights = timm.create_model("test_resnet").state_dict()
    path = tmp_path / f"weights.{ending}"
    if ending == "pth":
        torch.save({"state_dict": {f"module.{key}": tensor for key, tensor in weights.items()}, "epoch": 3}, path)
    else:
        save_tensors(path, weights)
    settings = {"backbone.name": "test_resnet", "backbone.frozen": True, "image_size": 32, "init_from": str(path)}
    toy.train_here(toy.config(settings={**settings, "epochs": 1}), data, tmp_path / "run")
    network = load_model(tmp_path / "run").predictor.encoder.network.state_dict()
    torch.testing.assert_close(network, {key: tensor for key, tensor in weights.items() if not key.startswith("fc.")})
    with pytest.raises(UserError, match="does not fit small-cnn"):
        toy.train_here(toy.config(settings={"init_from": str(path)}), data, tmp_path / "other")
    path.write_text("not weights")
    with pytest.raises(UserError, match="is not a state dict"):
        toy.train_here(toy.config(settings=settings), data, tmp_path / "other")


def test_evaluating_on_what_model_and_data_share(data, more, tmp_path, capsys):
    toy.train_here(toy.config("joint", toy.FP32), data, tmp_path / "run")
    with pytest.raises(UserError, match=r"amber.*--shared"):
        cbm_jobs.evaluate(tmp_path / "run", more)
    scores = cbm_jobs.evaluate(tmp_path / "run", more, shared=True, per_concept=True)
    table = cbm_jobs.predict(tmp_path / "run", data=more, as_frame=True).query("truth != 'amber'")
    assert scores["count"] == 12
    assert set(scores["concepts"]) == {"is_red", "tone", "level"}
    assert (scores["accuracy"], scores["nll"]) == pytest.approx(
        ((table.truth == table.prediction).mean(), table.loss.mean()), rel=1e-4
    )
    assert "1 of 13 images are left out" in capsys.readouterr().err

    toy.train_here(toy.config("joint"), more, tmp_path / "larger")
    assert set(cbm_jobs.evaluate(tmp_path / "larger", data, shared=True, per_concept=True)["concepts"]) == {
        "is_red",
        "tone",
        "level",
    }
