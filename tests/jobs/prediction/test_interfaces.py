"""A model that is trained and used with users' defaults, through every interface."""

import base64
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image
from safetensors.numpy import load_file

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.answers.answer_file import save_answer_model
from cbm_core.config import flatten
from cbm_core.config_parsing import build_config
from cbm_core.storage.files import read_json
from cbm_distributed.tracking.mlflow_model import write_mlflow_files
from cbm_jobs.prediction.routes import create_app
from cbm_jobs.prediction.served_model import ImageRequest, ServedModel

SMALL = {"backbone.name": "small-cnn", "image_size": 16, "epochs": 1}
ANSWER = {"wing": "white"}


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    rows = [
        {**row, "wing::black": int(row["label"] == "red"), "wing::white": int(row["label"] == "green")}
        for row in toy.rich_rows(30, 21, 3)
    ]
    return toy.packed(tmp_path_factory.mktemp("grouped"), rows, split="split", concepts=["wing::*", "tone"])


@pytest.fixture(scope="module")
def run(grouped, tmp_path_factory):
    toy.train_here(
        build_config({"method.name": "joint", **SMALL}, {}), grouped, folder := tmp_path_factory.mktemp("run")
    )
    return folder


@pytest.fixture
def image(grouped):
    return grouped.parent / "source/test/0.jpg"


@pytest.fixture
def weighed(run, image):
    """The probabilities by Bayes' rule on the stored table, for the answers black = 0 and white = 1."""
    model = load_model(run)
    table = load_file(run / "answers.safetensors")["log_likelihood"]
    assert model.answer_model.settings.route == "classes"
    odds = model(image).probabilities.iloc[0] * np.exp(model.answer_model.settings.weight * (table[0] + table[3]))
    return pytest.approx((odds / odds.sum()).to_dict(), abs=1e-4)


def ask(served, image, corrections, use=None):
    """Return the server's result for one image, without HTTP."""
    pixels = served.read_upload("", image.read_bytes())
    return served.predict([ImageRequest(pixels, served.create_query(corrections, use))])[0]


def as_mlflow_model(run, folder):
    """Make `folder` the MLflow model of the run, and load it."""
    import mlflow

    folder.mkdir(exist_ok=True)
    for name in ("model.json", "model.safetensors", "answers.safetensors"):
        shutil.copy(run / name, folder)
    write_mlflow_files(read_json(run / "model.json"), "0" * 32, folder)
    return mlflow.pyfunc.load_model(str(folder))


@pytest.mark.parametrize("route", [None, "classes", "concepts"])
def test_all_four_interfaces_agree_with_their_defaults(run, image, tmp_path, route):
    """On a CPU that has bf16, the default precision is bf16, and fp32 would differ by more than the tolerance.

    With a `route`, the answer model has a temperature, as one has that was fitted on people.
    """
    run = shutil.copytree(run, tmp_path / "run")
    if route:
        model = load_model(run)
        model.answer_model.update(route=route, weight=0.4, temperature=1.5)
        save_answer_model(model.answer_model, model, run)
    model = load_model(run)
    server = TestClient(create_app(ServedModel(run), batch_size=4, most_bytes=10**6))
    mlflow_model = as_mlflow_model(run, tmp_path / "mlflow")

    def from_all_four(answers, explain):
        form = {"corrections": json.dumps(answers or {}), "explain": explain}
        rows = pd.DataFrame({"image": [image.read_bytes()], "corrections": [form["corrections"]]})
        return [
            server.post("/predict", data=form, files={"images": (str(image), image.read_bytes())}).json()[0],
            cbm_jobs.predict(run, image, answers=answers, explain=explain, quiet=True)[0],
            {"image": str(image), **model(image, answers=answers, explain=explain).results[0]},
            {"image": str(image), **mlflow_model.predict(rows, {"explain": explain})["result"][0]},
        ]

    served, *others = from_all_four(None, explain=False)
    assert served["concepts"]["tone"].keys() == {"cold", "fresh", "warm"}
    for result in others:
        assert result["probabilities"] == pytest.approx(served["probabilities"], abs=1e-6)
        assert flatten(result["concepts"]) == pytest.approx(flatten(served["concepts"]), abs=1e-6)

    served, *others = from_all_four(ANSWER, explain=True)
    assert served["ask_next"] == "tone"
    assert served.keys() >= {"uncorrected", "sure_enough", "contributions", "check_next", "counts_as"}
    for result in others:
        assert flatten(result) == pytest.approx(flatten(served), abs=1e-6)


def test_a_loaded_models_tables_repeat_its_results_and_its_module_stays_in_fp32(run, image):
    model = load_model(run)
    pixels = torch.rand(1, 3, 16, 16)
    before = model.predictor(pixels).label
    outputs = pickle.loads(pickle.dumps(model(image)))
    labels, probabilities, concepts = outputs
    (result,) = outputs.results
    assert labels == [result["label"]]
    assert probabilities.iloc[0].to_dict() == result["probabilities"]
    assert concepts["tone=cold"][0] == result["concepts"]["tone"]["cold"]
    assert model.predictor.encoder.precision == "fp32"
    assert model.predictor(pixels).label.equal(before)


def test_answers_are_evidence_and_set_is_a_what_if(run, image, weighed, tmp_path, cbm):
    (table := tmp_path / "answers.csv").write_text("image,wing\n0.jpg,white\n")
    (result,) = json.loads(cbm("predict", run, image, "--answers", table, "--json").stdout)
    assert result["probabilities"] == weighed
    assert result["probabilities"]["green"] > result["uncorrected"]["probabilities"]["green"]
    assert cbm_jobs.predict(run, image, answers=ANSWER)[0]["probabilities"] == weighed
    assert load_model(run)(image, answers=ANSWER).probabilities.iloc[0].to_dict() == weighed
    (what_if,) = json.loads(cbm("predict", run, image, "--set", "wing=white", "--json").stdout)
    assert what_if["concepts"]["wing::white"] == 1
    assert what_if["uncorrected"]["probabilities"] == pytest.approx(result["uncorrected"]["probabilities"])
    assert "100%, corrected from" in cbm("predict", run, image, "--set", "wing=white").stdout


def test_a_loaded_model_takes_a_row_of_answers_for_each_image(run, image, weighed):
    model = load_model(run)
    found = model([image, image], answers=pd.DataFrame({"wing": ["can't tell", "white"]})).probabilities
    assert found.iloc[0].tolist() == pytest.approx(model(image).probabilities.iloc[0].tolist(), abs=1e-5)
    assert found.iloc[1].to_dict() == weighed
    with pytest.raises(UserError, match="3 images, and values of concepts for 1"):
        model([image] * 3, answers=[ANSWER])


@pytest.mark.parametrize(("use", "key"), [(None, "ask_next"), (None, "check_next"), ("override", "check_next")])
def test_the_server_never_repeats_a_question(run, image, use, key):
    served = ServedModel(run)
    corrections = {}
    while question := ask(served, image, corrections, use)[key]:
        assert question not in corrections
        corrections[question] = "can't tell"
    assert "tone" in corrections


def test_the_server_weighs_answers_unless_a_request_asks_what_if(run, image, weighed):
    served = ServedModel(run)
    assert ask(served, image, ANSWER)["probabilities"] == weighed
    assert ask(served, image, ANSWER, "override")["concepts"]["wing::white"] == 1


def test_the_mlflow_model_weighs_answers_in_every_form_of_request(run, image, weighed, tmp_path):
    import mlflow
    from mlflow.pyfunc import scoring_server

    model = as_mlflow_model(run, tmp_path)
    text = base64.b64encode(image.read_bytes()).decode()

    def send(body):
        reply = scoring_server.invocations(
            json.dumps(body), "application/json", model, model.metadata.get_input_schema()
        )
        return json.loads(reply.response)["predictions"]

    for corrections in (ANSWER, json.dumps(ANSWER)):
        row = {"image": text, "corrections": corrections}
        for body in (
            {"dataframe_records": [row]},
            {"dataframe_split": {"columns": list(row), "data": [list(row.values())]}},
            {"instances": [row]},
            {"inputs": {name: [value] for name, value in row.items()}},
        ):
            assert send(body)[0]["probabilities"] == weighed, body.keys()
    with pytest.raises(mlflow.MlflowException, match="give each column as a list"):
        send({"inputs": {"image": text, "corrections": ANSWER}})
    what_if, plain = send({"dataframe_records": [{**row, "use": "override"}, {"image": text}]})
    assert what_if["concepts"]["wing::white"] == 1
    assert what_if["concepts"]["tone=cold"] == what_if["result"]["concepts"]["tone"]["cold"]
    (explained,) = send({"dataframe_records": [row], "params": {"explain": True}})
    assert explained["result"]["check_next"] == "tone"
    assert plain["probabilities"] == pytest.approx(cbm_jobs.predict(run, image)[0]["probabilities"], abs=1e-4)


def test_the_datas_own_concepts_never_make_the_run_trust_people_more(run, grouped, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    cbm_jobs.intervene(copy, use="evidence", data=grouped, orders=1, quiet=True)
    assert (copy / "answers.safetensors").read_bytes() == (run / "answers.safetensors").read_bytes()


def test_a_run_without_an_answer_model_is_cautious_until_intervene_writes_one(run, grouped, image, weighed, tmp_path):
    (shutil.copytree(run, tmp_path / "run") / "answers.safetensors").unlink()
    with pytest.warns(UserWarning, match="little weight"):
        concepts = load_model(tmp_path / "run")(image, answers=ANSWER).concepts
    assert load_model(run)(image).concepts["wing::white"][0] < concepts["wing::white"][0] < 0.8
    cbm_jobs.intervene(tmp_path / "run", data=grouped, orders=1, quiet=True)
    assert cbm_jobs.predict(tmp_path / "run", image, answers=ANSWER)[0]["probabilities"] == weighed


def test_an_open_file_or_its_bytes_is_an_image(run, image):
    model = load_model(run)
    written = io.BytesIO()
    written.write(image.read_bytes())
    with image.open("rb") as file:
        for form in (written, file, image.read_bytes(), [written]):
            assert model(form).probabilities.equals(model(image).probabilities)
    assert cbm_jobs.predict(run, written)[0]["label"] == model(image).labels[0]


@pytest.mark.parametrize(
    ("brightest", "with_8_bits", "is_refused"), [(4095, 0, True), (65535, 0, False), (4095, 1, False)]
)
def test_8_bit_images_are_refused_only_where_the_training_images_had_another_scale(
    tmp_path, image, brightest, with_8_bits, is_refused
):
    random = np.random.default_rng(0)
    rows = [{"image": f"{n}.png", "label": "ab"[n % 2], "split": "train"} for n in range(4)]
    for row in rows[with_8_bits:]:
        Image.fromarray(random.integers(brightest, size=(16, 16), dtype=np.uint16)).save(tmp_path / row["image"])
    table = toy.write_table(tmp_path, rows)
    cbm_jobs.pack_table(table, tmp_path / "data", image="image", label="label", split="split", quiet=True)
    toy.train_here(build_config({"method.name": "baseline", **SMALL}, {}), tmp_path / "data", tmp_path / "run")
    assert len(cbm_jobs.predict(tmp_path / "run", [tmp_path / "3.png", np.full((8, 8), 0.03)])) == 2
    if is_refused:
        with pytest.raises(UserError, match="learnt from 16-bit images"):
            cbm_jobs.predict(tmp_path / "run", image)
    else:
        assert len(cbm_jobs.predict(tmp_path / "run", image)) == 1


def test_a_model_of_8_bit_images_refuses_12_bits_in_16(run):
    assert load_model(run)(np.full((8, 8), 40000, np.uint16)).labels
    with pytest.raises(UserError, match="reach only 4,000 of 65,535"):
        load_model(run)(np.full((8, 8), 4000, np.uint16))


def test_export_leaves_other_files_alone(run, tmp_path):
    (path := Path(tmp_path, "m.onnx")).write_text("a week's work")
    with pytest.raises(UserError, match=r"m\.onnx exists"):
        cbm_jobs.export(run, path)
    assert path.read_text() == "a week's work"


@pytest.mark.full
@pytest.mark.long
def test_the_crowds_answers_do_not_lower_the_accuracy_on_the_birds(real_data, tmp_path, cbm):
    data = tmp_path / "data"
    run = tmp_path / "run"
    answers = real_data / "birds/crowd-answers.csv"
    roles = ["--image", "image", "--label", "species", "--split", "split", "--concepts", "has_*"]
    cbm("pack", "table", real_data / "birds/crowd-split.csv", *roles, "--out", data)
    cbm("train", "sequential", "--data", data, "--out", run, "backbone.frozen=true", "augment=none")
    for fitting in ([], ["--use", "evidence"], ["--answers", answers]):
        if fitting:
            assert cbm("intervene", run, *fitting).returncode == 0
        results = json.loads(cbm("predict", run, "--split", "test", "--answers", answers, "--json").stdout)
        accuracy = np.mean([result["label"] == result["truth"] for result in results])
        assert accuracy >= read_json(run / "metrics.json")["test"]["accuracy"]
        assert np.mean([max(result["probabilities"].values()) for result in results]) < accuracy + 0.1
