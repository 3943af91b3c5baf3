import contextlib
import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import toy
from cbm_core import UserError, load_model
from cbm_jobs import predict
from cbm_jobs.common.command_line import CommandLine
from cbm_jobs.common.commands import find_command


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    toy.train_here(toy.config("joint", {"method.connection": "probabilities", "epochs": 6, **toy.FP32}), data, folder)
    return folder


@pytest.fixture
def photos(data):
    return data.parent / "source/test"


def printed_by(*arguments):
    """Run a command in this process, and return what it prints. Its errors are raised."""
    command, rest = find_command(list(map(str, arguments)))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        CommandLine(command).run(rest)
    return output.getvalue()


@pytest.mark.parametrize("method", ["sequential", "cem", "multitask", "het-tram", "senn"])
def test_it_reproduces_the_evaluation(data, photos, tmp_path, method):
    test = toy.train_here(toy.config(method, {"epochs": 1, **toy.FP32}), data, tmp_path)["test"]
    results = predict(tmp_path, photos)
    assert [result["image"] for result in results] == [f"{photos}/{n}.{'png' if n % 2 else 'jpg'}" for n in range(13)]
    truth = [toy.CLASSES[n % 3] for n in range(13)]
    assert np.mean([result["label"] == label for result, label in zip(results, truth, strict=True)]) == pytest.approx(
        test["accuracy"]
    )
    nll = -np.mean([np.log(result["probabilities"][label]) for result, label in zip(results, truth, strict=True)])
    assert nll == pytest.approx(test["nll"], abs=1e-5)


def test_corrections_and_contributions_follow_from_the_heads_weights(run, photos):
    model = load_model(run)
    layer = model.predictor.head.layers[0]
    level = model.schema.concepts[2]
    (result,) = predict(run, photos / "0.jpg", {"is_red": "no", "tone": "fresh", "level": 12.5}, explain=True)
    assert result["concepts"] == {"is_red": 0, "tone": {"cold": 0, "fresh": 1, "warm": 0}, "level": pytest.approx(12.5)}
    units = torch.tensor([0, 0, 1, 0, (12.5 - level.mean) / level.std])
    expected = layer(units).softmax(0).tolist()
    assert result["probabilities"] == pytest.approx(dict(zip(model.schema.label.classes, expected, strict=True)))
    weights = layer.weight[np.argmax(expected)] - layer.weight.mean(0)
    shares = (weights * (units - torch.tensor([1 / 2, 1 / 3, 1 / 3, 1 / 3, 0]))).tolist()
    assert result["contributions"] == pytest.approx(
        {"is_red": shares[0], "tone": sum(shares[1:4]), "level": shares[4]}, abs=1e-5
    )
    assert result["check_next"] is None
    assert result["uncorrected"]["probabilities"] == predict(run, photos / "0.jpg")[0]["probabilities"]


def test_the_concept_to_check_next_is_in_doubt_and_matters(run, photos, tmp_path):
    def next_with(doubtful_weight, tone_bias):
        model = load_model(run)
        head = model.predictor.head.layers[0]
        concepts = model.predictor.concept_head
        concepts.weight.data.zero_()
        concepts.bias.data = torch.tensor([0, tone_bias, 0, 0, 0])
        head.weight.data = torch.tensor([[doubtful_weight, 4.0, 0, 0, 9], [0, 0, 4, 0, 0], [0, 0, 0, 4, 0]])
        model.save(tmp_path)
        return predict(tmp_path, photos / "0.jpg", explain=True)[0]["check_next"]

    assert next_with(doubtful_weight=0.1, tone_bias=0.0) == "tone"
    assert next_with(doubtful_weight=2.0, tone_bias=30.0) == "is_red"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("is_rde=1", "Did you mean 'is_red'"),
        ("is_red=-1", "Give 1 or 0"),
        ("tone=wrm", "Did you mean 'warm'"),
        ("level=nan", "Give a number"),
        ("is_red", "CONCEPT=VALUE"),
    ],
)
def test_a_wrong_correction_is_refused(run, photos, setting, message):
    with pytest.raises(UserError, match=message):
        printed_by("predict", run, photos, "--set", setting)


def test_images_are_found_by_content_turned_upright_and_skipped_only_when_asked(run, photos, tmp_path, capsys):
    upright = Image.open(photos / "1.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    (tmp_path / "deep er").mkdir()
    upright.rotate(90, expand=True).save(tmp_path / "deep er/写真", "PNG", exif=turned)
    upright.save(tmp_path / "really a tiff.jpg", "TIFF")
    (tmp_path / "notes.txt").write_text("no image")
    (tmp_path / "cut.jpg").write_bytes((photos / "0.jpg").read_bytes()[:-50])
    with pytest.raises(UserError, match=r"(?s)1 of 3 images.*cut\.jpg.*--skip-bad-images"):
        predict(run, tmp_path)
    expected = predict(run, photos / "1.png")[0]["probabilities"]
    results = predict(run, tmp_path, skip_bad_images=True)
    assert [result["probabilities"] for result in results] == [pytest.approx(expected, abs=1e-6)] * 2
    assert "notes.txt" in capsys.readouterr().err


def test_a_file_named_twice_has_two_results(run, photos):
    files = [str(photos / name) for name in ("0.jpg", "1.png", "0.jpg")]
    assert [result["image"] for result in predict(run, files)] == files


def test_the_three_forms_of_output(run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(photos / "0.jpg", "=1+1.jpg")
    arguments = "predict", run, "=1+1.jpg", "--set", "is_red=1", "--explain"
    (result,) = json.loads(printed_by(*arguments, "--json"))
    (row,) = csv.DictReader(io.StringIO(printed_by(*arguments, "--csv")))
    assert row["image"] == "'=1+1.jpg"
    assert float(row["class: red"]) == result["probabilities"]["red"]
    assert "100%, corrected from" in printed_by(*arguments)
    assert printed_by("predict", run, photos).count(".png") == 6


@pytest.mark.full
def test_it_imports_neither_ray_nor_mlflow(run, photos):
    script = (
        f"import cbm_jobs, sys; cbm_jobs.predict('{run}', '{photos}'); print({{'ray', 'mlflow'}} & {{*sys.modules}})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_each_image_gets_its_own_answers(run, photos, tmp_path):
    (table := tmp_path / "answers.csv").write_text("image,tone,level\n1.png,fresh,\ntest/2.jpg,,12.5\n")
    results = predict(run, photos, answers=table, use="override", quiet=True)
    for position, answers in enumerate([{}, {"tone": "fresh"}, {"level": 12.5}]):
        assert results[position]["answers"] == answers
        expected = predict(run, photos, answers)[position]
        assert results[position]["probabilities"] == pytest.approx(expected["probabilities"])
    with pytest.raises(UserError, match="either --set"):
        predict(run, photos, {"tone": "warm"}, answers=table)


def test_images_of_the_same_name_get_a_sheet_of_maps_each(run, photos, tmp_path):
    images = [photos / "0.jpg", photos.parent / "val/0.jpg"]
    results = json.loads(printed_by("predict", run, *images, "--maps", tmp_path / "maps", "--json"))
    assert sorted(result["maps"] for result in results) == sorted(map(str, (tmp_path / "maps").iterdir()))
    assert len({Image.open(result["maps"]).tobytes() for result in results}) == 2


@pytest.mark.full
@pytest.mark.long
def test_a_map_points_at_the_shape_that_has_the_concept(tmp_path):
    script = Path(__file__).parents[3] / "benchmarks/maps.py"
    settings = ["backbone.name=small-cnn", "image_size=64", "epochs=8", "precision=fp32"]
    hits = json.loads(subprocess.check_output([sys.executable, script, tmp_path, *settings]))
    assert hits["trained"]["colours"] > 0.85 > 0.5 > hits["random"]["colours"]
