"""What earlier releases stored. Every later one must keep passing these, with the folders as they are."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image

import cbm_jobs
import toy
from cbm_core.config import flatten
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name, autouse=True)
def _in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def stored(name):
    return json.loads(Path(name).read_text())


def test_the_data_set_opens_whole():
    summary = cbm_jobs.inspect("data", verify=True, quiet=True)
    assert summary["splits"]["train"] == {"images": 9, "rows": 12}
    assert summary["fingerprint"] == stored("finished/run.json")["settings"]["data.fingerprint"]
    (batch,) = Loader("data", "train", image_size=8)
    brightest = [toy.CLASSES[channel] for channel in batch.per_row(batch.image.sum((2, 3)).argmax(1))]
    assert brightest == [summary["classes"][label] for label in batch.label]


def test_a_cleaned_layer_has_its_weights_and_reads_images_as_its_base_does():
    if not Path("cleaned").exists():  # the release had none
        Path("audit.csv").write_text(
            "image,label,suggested,score,reviewed\ntrain/1.png,green,red,1,drop\ntrain/2.jpg,blue,red,0.75,"
        )
        cbm_jobs.clean("data", "cleaned", audit="audit.csv", reviewed="audit.csv", quiet=True)
    assert cbm_jobs.inspect("cleaned", verify=True, quiet=True)["splits"]["train"] == {"images": 8, "rows": 11}
    (batch,) = Loader("cleaned", "train", image_size=8)
    assert sorted(batch.row_weight.tolist()) == pytest.approx([1 / 41] + [4 / 41] * 10)
    assert Dataset("cleaned").manifest.image_reading == Dataset("data").manifest.image_reading


def test_the_model_predicts_and_scores_as_it_did():
    found = cbm_jobs.predict("finished", "images", {"is_red": 1})
    for result, expected in zip(found, stored("predictions.json"), strict=True):
        assert flatten({key: result[key] for key in expected}) == pytest.approx(flatten(expected), abs=1e-3)
    expected, scores = stored("finished/metrics.json")["test"], cbm_jobs.evaluate("finished", "data", quiet=True)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_answers_are_weighed_as_they_were():
    if not Path("evidence.json").exists():
        pytest.skip("the first release stored no answer model")
    found = cbm_jobs.predict("finished", "images", {"is_red": 1, "level": 12.5}, use="evidence")
    for result, expected in zip(found, stored("evidence.json"), strict=True):
        assert flatten({key: result[key] for key in expected}) == pytest.approx(flatten(expected), abs=1e-3)


def test_the_model_takes_a_new_answer_model_and_follows_bayes_rule():
    """Through the classes, an answer multiplies the odds that were stored by one factor, whatever the image."""
    toy.fit_answers("finished", "data", route="classes", weight=1.0, temperature=1.0)
    priors = [result["uncorrected"]["probabilities"] for result in stored("predictions.json")]
    for answer, speaks_for_red in ((1, True), (0, False)):
        found = cbm_jobs.predict("finished", "images", {"is_red": answer}, use="evidence")
        factors = [
            (result["probabilities"]["red"] / result["probabilities"]["blue"]) / (prior["red"] / prior["blue"])
            for result, prior in zip(found, priors, strict=True)
        ]
        assert factors == pytest.approx([factors[0]] * 3, rel=1e-2)
        assert factors[0] > 1.2 if speaks_for_red else factors[0] < 1 / 1.2


def test_the_interrupted_run_resumes_from_its_checkpoint(capsys):
    cbm_jobs.train("interrupted/config.yaml", "data", "interrupted")
    assert "Resuming after step 1." in capsys.readouterr().err
    torch.testing.assert_close(toy.weights(Path("interrupted")), toy.weights(Path("finished")), atol=1e-3, rtol=1e-3)


def test_a_transparent_image_is_read_as_the_models_data_was_packed():
    Image.new("RGBA", (20, 20), (200, 0, 0, 0)).save("clear.png")
    version = stored("data/manifest.json")["format_version"]
    Image.new("RGB", (20, 20), "white" if version > 1 else (200, 0, 0)).save("opaque.png")
    cbm_jobs.train("interrupted/config.yaml", "data", "interrupted", quiet=True)
    for run in ("finished", "interrupted"):
        with nullcontext() if version > 1 else pytest.warns(UserWarning, match="format 1"):
            clear, opaque = cbm_jobs.predict(run, ["clear.png", "opaque.png"])
        assert clear["probabilities"] == pytest.approx(opaque["probabilities"])
    rows = pd.DataFrame({"image": ["clear.png"], "label": ["red"]})
    cbm_jobs.pack_table(rows, "new", image="image", label="label", test_only=True, quiet=True)
    with nullcontext() if version > 1 else pytest.warns(UserWarning, match="1 images of .* have them applied"):
        cbm_jobs.predict("finished", data="new")


def test_a_tiffs_fourth_band_is_read_as_the_models_data_was_packed():
    Image.new("RGBA", (20, 20), (200, 0, 0, 51)).save("bands.tif")
    version = stored("data/manifest.json")["format_version"]
    Image.new("RGB", (20, 20), (244, 204, 204) if version in (2, 3, 4) else (200, 0, 0)).save("colours.png")
    with nullcontext() if version > 1 else pytest.warns(UserWarning, match="format 1"):
        bands, colours = cbm_jobs.predict("finished", ["bands.tif", "colours.png"])
    assert bands["probabilities"] == pytest.approx(colours["probabilities"])


def test_its_run_can_be_compared_with_a_new_seed():
    cbm_jobs.train("finished/config.yaml", "data", "new", {"seed": 1}, quiet=True)
    assert [len(row["seeds"]) for row in cbm_jobs.compare(["finished", "new"], quiet=True)["rows"]] == [2]


def test_unlabelled_images_model_labelled_concepts_and_the_mlflow_model_open():
    import mlflow

    if not Path("phrased").exists():  # the release had none of them
        assert cbm_jobs.inspect("data", quiet=True)["unlabelled_images"] == 0
        return
    summary = cbm_jobs.inspect("phrased", verify=True, quiet=True)
    assert summary["model_labelled"] == ["spots"]
    assert summary["concept_coverage"]["unlabelled"]["with_concepts"] == 1
    for name in ("model.json", "model.safetensors", "answers.safetensors"):
        shutil.copy(Path("finished", name), "mlflow")
    if stored("data/manifest.json")["format_version"] == 4:  # its corrections override
        expected, corrections = stored("predictions.json")[0], {"is_red": 1}
    else:
        expected, corrections = stored("evidence.json")[0], {"is_red": 1, "level": 12.5}
    rows = pd.DataFrame({"image": [Path(expected["image"]).read_bytes()], "corrections": json.dumps(corrections)})
    found = mlflow.pyfunc.load_model("mlflow").predict(rows)["probabilities"][0]
    assert found == pytest.approx(expected["probabilities"], abs=1e-3)
