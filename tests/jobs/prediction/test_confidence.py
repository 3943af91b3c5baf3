"""A model's calibration, `unfamiliar` and its promise, through every interface."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.storage.files import read_json
from cbm_distributed.tracking.mlflow_model import write_mlflow_files
from cbm_jobs.prediction.routes import create_app
from cbm_jobs.prediction.served_model import ServedModel

PROMISED = 0.9


@pytest.fixture(scope="module")
def run(colours, tmp_path_factory):
    cbm_jobs.train(data=colours, out=(folder := tmp_path_factory.mktemp("run")), overrides=toy.FROZEN, quiet=True)
    return folder


@pytest.fixture(scope="module")
def images(colours, run, tmp_path_factory):
    """The test image that is most familiar, and a chessboard."""
    familiar = min(cbm_jobs.predict(run, split="test", quiet=True), key=lambda result: result["unfamiliarity"])
    board = tmp_path_factory.mktemp("board") / "board.png"
    Image.fromarray((np.indices((16, 16)).sum(0) % 2 * 255).astype(np.uint8)).save(board)
    return [colours.parent / "source" / familiar["image"], board]


def test_every_interface_flags_the_unfamiliar_image_and_abstains_on_it(run, images, tmp_path, cbm):
    import mlflow

    model = load_model(run)
    server = TestClient(create_app(ServedModel(run, min_accuracy=PROMISED), batch_size=4, most_bytes=10**6))
    for name in ("model.json", "model.safetensors", "answers.safetensors"):
        shutil.copy(run / name, tmp_path)
    write_mlflow_files(read_json(run / "model.json"), "0" * 32, tmp_path)
    frame = pd.DataFrame({"image": [image.read_bytes() for image in images]})
    from_mlflow = mlflow.pyfunc.load_model(str(tmp_path)).predict(frame, {"min_accuracy": PROMISED})
    assert from_mlflow["unfamiliar"].tolist() == [False, True]
    printed = cbm("predict", run, *images, "--min-accuracy", PROMISED, "--json")
    assert "at least 90% of the model's labels are right" in printed.stderr
    for known, strange in (
        json.loads(printed.stdout),
        model(images, min_accuracy=PROMISED).results,
        server.post("/predict", files=[("images", image.read_bytes()) for image in images]).json(),
        from_mlflow["result"],
    ):
        assert (known["unfamiliar"], known["abstains"], known["label"] in toy.CLASSES) == (False, False, True)
        assert (strange["unfamiliar"], strange["abstains"], strange["label"]) == (True, True, None)

    cbm_jobs.export(run, tmp_path / "model.onnx", min_accuracy=PROMISED)
    pixels = np.stack([model.prepare_image(image, "").pixels for image in images])
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["unfamiliar", "abstains"], {"image": pixels})
    assert np.array(exported).tolist() == [[False, True], [False, True]]


def test_the_text_and_the_table_mark_it(run, images, cbm):
    known, strange = (cbm("predict", run, image, "--explain", "--min-accuracy", PROMISED).stdout for image in images)
    assert "unlike the training images" not in known
    assert "board.png: abstains\nThis image is unlike the training images" in strange
    table = cbm_jobs.predict(run, images, as_frame=True, min_accuracy=PROMISED, quiet=True)
    assert table["prediction"].isna().tolist() == table["unfamiliar"].tolist() == [False, True]


def test_the_promise_says_what_share_of_val_is_answered(run, capsys):
    results = cbm_jobs.predict(run, split="val", min_accuracy=PROMISED)
    answered = [result for result in results if not result["abstains"]]
    assert len(answered) / len(results) == pytest.approx(load_model(run).promise(PROMISED).share_answered, abs=0.02)
    right = sum(result["label"] == result["truth"] for result in answered)
    assert right / len(answered) >= PROMISED
    assert f"a label for {len(answered)} of 120, and {right} of those are right" in capsys.readouterr().err


def test_no_promise_is_given_that_val_does_not_back(run, images):
    with pytest.raises(UserError, match=r"val is too small to promise 99\.9%"):
        cbm_jobs.predict(run, images, min_accuracy=0.999)
    with pytest.raises(UserError, match="does not apply to overrides"):
        cbm_jobs.predict(run, images, {"is_red": 1}, min_accuracy=PROMISED)
    with pytest.raises(UserError, match="needs real answers about val images"):
        cbm_jobs.predict(run, images, answers={"is_red": 1}, min_accuracy=PROMISED)
    with pytest.raises(UserError, match="needs real answers about val images"):
        ServedModel(run, min_accuracy=PROMISED).parse_queries('{"is_red": 1}', 1)


def test_with_peoples_answers_it_asks_until_the_promise_holds(tmp_path):
    """The images do not show the class, and people's answers are always right."""
    rows = toy.colour_rows(150, 150, 30)
    toy.write_table(tmp_path / "source", [{**row, "label": ""} for row in rows])
    data = toy.packed(tmp_path, rows, split="split", concepts=["is_red", "is_green"])
    cbm_jobs.train("baseline", data, run := tmp_path / "run", toy.FROZEN, quiet=True)
    people = pd.DataFrame(rows)[["image", "is_red", "is_green"]]
    cbm_jobs.intervene(run, answers=people, orders=1, quiet=True)
    model = load_model(run)
    with pytest.raises(UserError, match="too many mistakes"):
        model.promise(0.95)
    assert model.promise(0.95, with_answers=True).share_answered > 0.9
    with pytest.raises(UserError, match="send use=evidence in every request"):
        ServedModel(run).create_query({"is_red": 1}, min_accuracy=0.95)
    outcomes = []
    for row in rows[-30:]:
        answers = {}
        while (result := model(tmp_path / "source" / row["image"], answers=answers, min_accuracy=0.95).results[0])[
            "abstains"
        ] and result["ask_next"]:
            answers[result["ask_next"]] = row[result["ask_next"]]
        assert answers
        outcomes += [] if result["abstains"] else [result["label"] == row["label"]]
    assert len(outcomes) >= 25
    assert np.mean(outcomes) >= 0.9


@pytest.mark.parametrize("method", ["baseline", "joint", "senn"])
def test_a_model_that_has_hardly_trained_is_calibrated_on_val(colours, tmp_path, method):
    scores = {}
    for calibrate in (False, True):
        config = toy.config(method, {**toy.FROZEN, "epochs": 2, "calibrate": calibrate, "checkpoint_seconds": 60})
        scores[calibrate] = toy.train_here(config, colours, tmp_path / str(calibrate), store=tmp_path / "stages")
    assert scores[True]["test"]["accuracy"] == scores[False]["test"]["accuracy"]
    assert scores[True]["val"]["nll"] < scores[False]["val"]["nll"]
    losses = [result["loss"] for result in cbm_jobs.predict(tmp_path / "True", data=colours, quiet=True)]
    assert np.mean(losses) == pytest.approx(scores[True]["test"]["nll"], abs=5e-3)


@pytest.mark.full
def test_an_export_abstains_after_more_questions_than_its_promise_covers(tmp_path):
    rows = [row | {f"is_{n}": row["is_red"] for n in range(32)} for row in toy.colour_rows(60, 60, 3)]
    data = toy.packed(tmp_path, rows, split="split", concepts=["is_*"])
    cbm_jobs.train("baseline", data, run := tmp_path / "run", toy.FROZEN, quiet=True)
    people = pd.DataFrame(rows).filter(regex="image|is_")
    cbm_jobs.intervene(run, answers=people, orders=1, quiet=True)
    for name in ("model.onnx", "model.pt2"):
        about = cbm_jobs.export(run, tmp_path / name, use="evidence", min_accuracy=PROMISED)
    names = [concept["name"] for concept in about["concepts"]]
    said = [rows[0][name] for name in names]
    cases = [said[:32], said[:33], [*said[:32], "can't tell"], [*said[:31], "can't tell"]]

    model = load_model(run)
    image = tmp_path / "source" / rows[0]["image"]
    answers = [dict(zip(names, case, strict=False)) for case in cases]
    results = model([image] * 4, answers=answers, min_accuracy=PROMISED)
    codes = pd.DataFrame(answers, columns=names).map(lambda value: np.inf if value == "can't tell" else value)
    inputs = {"image": np.stack([model.prepare_image(image, "").pixels] * 4), "corrections": codes.to_numpy(np.float32)}
    from_onnx = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    from_pt2 = torch.export.load(tmp_path / "model.pt2").module()(*map(torch.tensor, inputs.values()))
    assert [result["abstains"] for result in results.results] == [False, True, True, False]
    for probabilities, *_, abstains in (from_onnx, from_pt2):
        assert abstains.tolist() == [False, True, True, False]
        np.testing.assert_allclose(probabilities, results.probabilities, atol=1e-4)
    assert about["most_questions"] == 32
