"""A model that finds parts, from `cbm train` to every way of using it. The drawn birds' parts are known exactly."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image, ImageOps

import cbm_jobs
import drawn_birds
import toy
from cbm_core import UserError, load_model
from cbm_core.saved.model import read_card
from cbm_distributed.worker.training import train_run
from cbm_jobs.prediction.routes import create_app
from cbm_jobs.prediction.served_model import ServedModel
from local_ranks import on_ranks

SETTINGS = {**drawn_birds.SETTINGS, **toy.FP32}


@pytest.fixture(scope="module")
def model(birds_with_parts):
    return load_model(birds_with_parts / "run")


def bird(number, **options):
    row = drawn_birds.class_table(8).iloc[number]
    return drawn_birds.draw_bird(row, number, 3, np.random.default_rng(number), **options)


def test_the_parts_are_found_in_new_images_and_a_missing_one_is_told(birds_with_parts):
    results = cbm_jobs.predict(birds_with_parts / "run", data=birds_with_parts / "data", split="test", quiet=True)
    spots = [{"image": one["image"], "part": part, **spot} for one in results for part, spot in one["parts"].items()]
    truth = pd.read_csv(birds_with_parts / "source/all-parts.csv")
    table = pd.DataFrame(spots).merge(truth, "left", ["image", "part"], suffixes=("", "_true"))
    is_drawn = table["x_true"].notna()
    distance = np.hypot(*(table[axis] - table[f"{axis}_true"] / drawn_birds.SIDE for axis in "xy"))
    assert (distance[is_drawn] < 0.1).mean() > 0.9
    assert (~table["visible"][~is_drawn]).mean() > 0.5
    assert table["x"].isna().equals(~table["visible"])
    assert results[0]["read_at"] == {name: part for name, (part, *_) in drawn_birds.DRAWN.items()}


def test_a_spot_is_a_share_of_the_image_that_was_given(model):
    image, points = bird(5)
    (result,) = model(ImageOps.expand(image, (0, 0, 40, 0), image.getpixel((0, 0))).resize((504, 384))).results
    crown = result["parts"]["crown"]
    assert [168 * crown["x"], 128 * crown["y"]] == pytest.approx(points["crown"], abs=12)


def test_nothing_far_from_the_object_changes_the_prediction(model):
    image, _ = bird(2)
    small = Image.new("RGB", image.size, image.getpixel((0, 0)))
    small.paste(image.resize((80, 80)), (48, 48))
    marked = small.copy()
    marked.paste(image.getpixel((0, 0))[::-1], (0, 0, 20, 20))
    outputs = model([small, marked])
    assert outputs.probabilities.iloc[0].tolist() == outputs.probabilities.iloc[1].tolist()


def test_a_concept_follows_its_part_and_is_not_recited_without_it(model):
    (whole, _), (tailless, _) = bird(7), bird(7, hidden=["tail"])
    outputs = model([whole, tailless])
    assert outputs.concepts["purple tail"][0] > 0.9
    assert not outputs.results[1]["parts"]["tail"]["visible"]
    assert outputs.concepts["purple tail"][1] < 0.75


def test_the_terminal_the_table_the_maps_and_the_server_show_the_same_spots(birds_with_parts, model, cbm, tmp_path):
    run, file = birds_with_parts / "run", birds_with_parts / "source/test-1.png"
    (expected,) = model(file).results
    crown = expected["parts"]["crown"]
    assert f"crown, {crown['x']:.0%} across and {crown['y']:.0%} down" in cbm("predict", run, file).stdout
    for extra in ([], ["--explain"]):
        assert cbm("predict", run, file, "--out", tmp_path / "out.csv", *extra).returncode == 0
        assert pd.read_csv(tmp_path / "out.csv")["x: crown"][0] == pytest.approx(crown["x"], abs=1e-4)
    (with_maps,) = cbm_jobs.predict(run, file, maps=True, quiet=True)
    crown_map = with_maps["maps"]["red crown"]
    peak = (np.array(np.unravel_index(crown_map.argmax(), crown_map.shape)) + 0.5) / len(crown_map)
    assert peak == pytest.approx([crown["y"], crown["x"]], abs=0.03)
    server = TestClient(create_app(ServedModel(run), batch_size=4, most_bytes=10**6))
    (served,) = server.post("/predict", files={"images": file.read_bytes()}).json()
    assert served["parts"]["crown"] == pytest.approx(crown, abs=1e-4)
    assert served["read_at"] == expected["read_at"]


@pytest.mark.full
@pytest.mark.parametrize("file_format", ["pt2", "onnx"])
def test_an_export_finds_the_same_spots(birds_with_parts, model, tmp_path, file_format):
    about = cbm_jobs.export(birds_with_parts / "run", path := tmp_path / f"model.{file_format}", use="override")
    images = [bird(number)[0] for number in range(5)]
    pixels = np.stack([model.prepare_image(image, "").pixels for image in images])
    if file_format == "onnx":
        import onnxruntime

        outputs = onnxruntime.InferenceSession(path).run(None, {"image": pixels})
    else:
        outputs = torch.export.load(path).module()(torch.tensor(pixels), torch.full((5, 4), torch.nan))
    found, expected = dict(zip(about["outputs"], map(np.asarray, outputs), strict=True)), model(images)
    assert found["probabilities"] == pytest.approx(expected.probabilities.to_numpy(), abs=1e-3)
    wings = [[spot["x"], spot["y"], spot["probability"]] for spot in (one["parts"]["wing"] for one in expected.results)]
    assert found["spots"][:, about["parts"].index("wing")] == pytest.approx(np.array(wings), abs=1e-3)


@pytest.mark.full
def test_two_workers_and_a_resumed_run_give_the_same_model(birds_with_parts, tmp_path, capsys):
    config, data = read_card(birds_with_parts / "run").config, birds_with_parts / "data"
    on_ranks(2, partial(train_run, config, data, tmp_path / "two", tmp_path / "stages"), timeout=180)
    expected = toy.weights(birds_with_parts / "run")
    torch.testing.assert_close(toy.weights(tmp_path / "two"), expected, atol=0.05, rtol=0.05)

    run = shutil.copytree(birds_with_parts / "run", tmp_path / "resumed")
    for later in ("metrics.json", "stages/sequential-*/stage.json", "stages/features-test-*/stage.json"):
        next(run.glob(later)).unlink()
    cbm_jobs.train(None, data, run, SETTINGS)
    assert "Reusing the finished stage part-finder" in capsys.readouterr().err
    torch.testing.assert_close(toy.weights(run), expected)


@pytest.mark.full
def test_the_other_commands_take_it(birds_with_parts, tmp_path):
    run = shutil.copytree(birds_with_parts / "run", tmp_path / "run")
    data = birds_with_parts / "data"
    assert cbm_jobs.audit(run, tmp_path / "audit.csv", quiet=True)["count"] == 96
    layers = {layer["layer"]: layer for layer in cbm_jobs.probe(run, quiet=True)["layers"]}
    assert layers["features"]["test"]["concept_auc"] > 0.8
    further = cbm_jobs.train(None, data, tmp_path / "next", {"init_from": run, **toy.FP32}, quiet=True)
    assert further["test"]["accuracy"] > 0.7
    finder = "encoder.finder.part_weight"
    assert toy.weights(tmp_path / "next")[finder].equal(toy.weights(run)[finder])
    stepped = {**SETTINGS, "backbone.parts": True, "epochs": 20, "optimizer.lr": 0.01}
    scores = cbm_jobs.train("concepts", data, tmp_path / "steps", stepped, stages=run / "stages", quiet=True)
    assert scores["test"]["concept_auc"] > 0.8


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("joint", {}, "joint cannot read concepts at their parts"),
        ("sequential", {"backbone.name": "small-cnn"}, "plain vision transformers"),
        ("sequential", {"backbone.frozen": False}, "needs backbone.frozen=true"),
        ("sequential", {"fine_tune_epochs": 1}, "the part finder needs the backbone as it is"),
    ],
)
def test_what_cannot_use_parts_says_so_before_it_starts(birds_with_parts, tmp_path, recipe, settings, message):
    with pytest.raises(UserError, match=message):
        cbm_jobs.train(recipe, birds_with_parts / "data", tmp_path, {**SETTINGS, "backbone.parts": True, **settings})


def test_without_a_recipe_another_backbone_leaves_the_parts_out_and_says_so(birds_with_parts, tmp_path, capsys):
    cbm_jobs.train(None, birds_with_parts / "data", tmp_path, toy.FROZEN)
    assert "Parts: not used, since they need one of timm's plain vision transformers" in capsys.readouterr().err
    assert "parts" not in load_model(tmp_path)(bird(0)[0]).results[0]


@pytest.mark.full
@pytest.mark.long
def test_with_the_default_backbone_parts_take_away_a_misleading_ground(tmp_path):
    """With only four clicked parts, the head must stay joined to the body."""
    source = drawn_birds.write(tmp_path / "source", side=224, misleading=True)
    accuracy = {}
    for name, clicks in {"parts": drawn_birds.clicks(source), "plain": None}.items():
        data = drawn_birds.pack(source, tmp_path / f"data-{name}", clicks)
        accuracy[name] = cbm_jobs.train(None, data, tmp_path / name, quiet=True)["test"]["accuracy"]
    assert accuracy["parts"] > 0.9
    assert accuracy["plain"] < 0.8


def test_pack_prints_which_concepts_it_puts_at_which_part(birds_with_parts, cbm, tmp_path):
    source = birds_with_parts / "source"
    drawn_birds.clicks(source).to_csv(tmp_path / "parts.csv", index=False)
    columns = ["--image", "image", "--label", "class", "--class-concepts", source / "classes.csv"]
    parts = ["--parts", tmp_path / "parts.csv", "--concept-part", "migrates=belly", "--concept-part", "blue*=none"]
    shown = " ".join(
        cbm("pack", "table", source / "labels.csv", *columns, *parts, "--out", tmp_path / "data").stdout.split()
    )
    assert "belly migrates crown red crown tail purple tail wing (the whole object) blue wing" in shown
