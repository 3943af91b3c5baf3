"""Embeddings and DICOM files in place of ordinary images."""

import io
import json

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient
from sklearn import metrics

import cbm_jobs
import kinds
import toy
from cbm_core import UserError, load_model
from cbm_distributed.tracking.mlflow_model import write_mlflow_files
from cbm_jobs.prediction.routes import create_app
from cbm_jobs.prediction.served_model import ServedModel
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset


@pytest.fixture(scope="module")
def rows():
    return kinds.leaves()


@pytest.fixture(scope="module")
def run(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embeddings")
    data = kinds.pack(rows, folder / "data", label="crop", concepts=["fuzzy", "orange", "pitted"])
    cbm_jobs.train(None, data, folder / "run", quiet=True)
    return folder / "run"


def test_a_backbones_embeddings_give_the_model_of_its_images(tmp_path):
    rows = pd.DataFrame(toy.faint_halves(tmp_path / "images"))
    cbm_jobs.pack_table(rows, tmp_path / "data", image="image", label="label", root=tmp_path / "images", quiet=True)
    of_images = cbm_jobs.train("baseline", tmp_path / "data", tmp_path / "run", toy.FROZEN, quiet=True)
    model = load_model(tmp_path / "run")
    pixels = [model.prepare_image(tmp_path / "images" / name, name).pixels for name in rows["image"]]
    vectors = model.predictor.encoder.backbone_output(torch.from_numpy(np.stack(pixels)))
    cbm_jobs.pack_table(rows, tmp_path / "vectors", image="image", label="label", features=vectors, quiet=True)
    of_vectors = cbm_jobs.train("baseline", tmp_path / "vectors", tmp_path / "second", quiet=True)
    assert of_vectors["val"] == pytest.approx(of_images["val"], abs=0.011)


def test_every_form_of_input_gives_the_same_prediction(run, rows, tmp_path):
    test = rows[rows["split"] == "test"]
    vectors = test[kinds.FEATURES].to_numpy()
    model = load_model(run)
    labels, expected, _ = model(vectors)
    assert cbm_jobs.evaluate(run, quiet=True)["accuracy"] == pytest.approx(metrics.accuracy_score(test["crop"], labels))
    shuffled = test[test.columns[::-1]]
    for given in (shuffled, torch.tensor(vectors), vectors.tolist(), pd.Series(list(vectors))):
        assert model(given).probabilities.to_numpy() == pytest.approx(expected.to_numpy())
    for one in (vectors[0], list(vectors[0]), shuffled.iloc[0].to_dict(), shuffled.iloc[0]):
        assert model(one).probabilities.to_numpy() == pytest.approx(expected[:1].to_numpy(), abs=1e-6)
    shuffled.to_csv(tmp_path / "new.csv", index=False)
    np.save(tmp_path / "new.npy", vectors)
    for given in (tmp_path / "new.csv", [tmp_path / "new.npy"], shuffled, vectors):
        frame = cbm_jobs.predict(run, given, as_frame=True, quiet=True)
        assert frame["class: melon"].tolist() == pytest.approx(expected["melon"].tolist(), abs=1e-6)
    cbm_jobs.predict(run, tmp_path / "new.csv", out=tmp_path / "out.parquet", quiet=True)
    assert pd.read_parquet(tmp_path / "out.parquet")["image"].tolist() == test["id"].tolist()


def test_the_loader_gives_the_vectors(run):
    dataset = Dataset(run.parent / "data")
    assert (
        next(iter(Loader(dataset.folder, "val", batch_size=5))).image.tolist()
        == dataset.samples("val").features[:5].tolist()
    )


def test_the_units_of_a_column_do_not_matter(rows, tmp_path):
    results = []
    for name, table in {"plain": rows, "scaled": rows.assign(e0=rows["e0"] / 1e4, e5=rows["e5"] * 1e5 + 3e5)}.items():
        data = kinds.pack(table, tmp_path / name, label="crop")
        scores = cbm_jobs.train("baseline", data, run := tmp_path / f"{name}-run", quiet=True)["test"]
        audit = cbm_jobs.audit(run, quiet=True)
        is_unfamiliar = load_model(run)(table[:1].assign(e0=30 * table["e0"].std())).results[0]["unfamiliar"]
        results.append([scores["nll"], audit["model_disagrees"] / 300, is_unfamiliar])
    assert results[1] == pytest.approx(results[0], abs=0.01)
    assert results[0][2]


def test_the_other_commands_need_no_image(run, cbm, tmp_path):
    for arguments in (
        ["report", run, "--out", tmp_path / "page.html"],
        ["leakage", run],
        ["intervene", run, "--orders", 1],
        ["audit", run, "--out", tmp_path / "audit.csv"],
        [
            "clean",
            run.parent / "data",
            "--audit",
            tmp_path / "audit.csv",
            "--suspects",
            "drop",
            "--out",
            tmp_path / "less",
        ],
        ["train", "tram-cbm", "--data", tmp_path / "less", "--out", tmp_path / "never"],
        ["revise", run, "--strike", "pitted", "--out", tmp_path / "revised"],
    ):
        result = cbm(*arguments)
        assert result.returncode == (2 if "tram-cbm" in arguments else 0), result.stderr
    assert "on embeddings of 6 numbers" in (tmp_path / "page.html").read_text()
    assert cbm_jobs.train("baseline", tmp_path / "less", tmp_path / "cleaned", quiet=True)["test"]["accuracy"] > 0.7
    (tmp_path / "grid.yaml").write_text("recipe: [baseline, sequential]\nseeds: [0]\n")
    assert (
        len(
            cbm_jobs.sweep(tmp_path / "grid.yaml", run.parent / "data", tmp_path / "sweep", parallel=1, quiet=True)[
                "trials"
            ]
        )
        == 2
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda run, out: cbm_jobs.train(None, run.parent / "data", out, {"augment": "flip"}),
            "cannot be used: augment=flip",
        ),
        (
            lambda run, out: cbm_jobs.train("baseline", run.parent / "data", out, {"backbone.name": "resnet18"}),
            "backbone.name=",
        ),
        (lambda run, out: cbm_jobs.probe(run), "needs images"),
        (lambda run, out: cbm_jobs.predict(run, split="test", maps=out), "needs images"),
        (lambda run, out: load_model(run)(np.zeros((2, 5))), "Row 0 cannot be read: it has 5 numbers"),
        (lambda run, out: load_model(run)([1, 2, 3, 4, 5, np.nan]), "NaN"),
        (lambda run, out: cbm_jobs.predict(run, pd.DataFrame({"e0": [1]})), "lacks the columns e1"),
    ],
)
def test_what_needs_images_or_other_vectors_says_so(run, tmp_path, call, message):
    with pytest.raises(UserError, match=message):
        call(run, tmp_path / "out")


def post(run, *contents, **form):
    with TestClient(create_app(ServedModel(run), 4, 10**6)) as client:
        return client.post("/predict", data=form, files=[("images", ("upload", content)) for content in contents])


def test_the_server_and_the_mlflow_model_take_vectors_and_give_findings(rows, tmp_path):
    data = kinds.pack(rows, tmp_path / "data", label=kinds.FINDINGS, multi_label=True, concepts="orange")
    cbm_jobs.train(None, data, run := tmp_path / "run", quiet=True)
    vector = [0, 2, 0, 0, 0, 0]
    np.save(as_npy := io.BytesIO(), vector)
    files = (
        as_npy.getvalue(),
        json.dumps(vector).encode(),
        json.dumps(dict(zip(kinds.FEATURES, vector, strict=True))).encode(),
    )
    expected = load_model(run)(vector).results[0]
    assert "rust" in expected["label"]
    for result in post(run, *files).json():
        assert result["label"] == expected["label"]
        assert result["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
        assert result["finding_contributions"]["rust"]["orange"] > 0
    assert "rust" not in post(run, files[0], corrections='{"orange": 0}', use="override").json()[0]["label"]
    refusal = post(run, b"[1, 2]")
    assert refusal.status_code == 422
    assert "has 2 numbers" in refusal.text

    write_mlflow_files(json.loads((run / "model.json").read_text()), "0" * 32, run)
    assert mlflow.pyfunc.load_model(str(run)).predict(pd.DataFrame({"image": files}))["label"][2] == expected["label"]


def test_dicom_from_the_folder_to_predict_and_the_server(tmp_path):
    rows = kinds.write_films(tmp_path / "films")
    cbm_jobs.pack_folder(tmp_path / "films", tmp_path / "data", quiet=True)
    scores = cbm_jobs.train("baseline", tmp_path / "data", run := tmp_path / "run", toy.FROZEN, quiet=True)["test"]
    test = rows.set_index("image").loc[Dataset(tmp_path / "data").image_names("test").to_pylist()]
    files = [tmp_path / "films" / name for name in test.index]
    frame = cbm_jobs.predict(run, files, as_frame=True, quiet=True)
    assert scores["nll"] == pytest.approx(metrics.log_loss(test["side"], frame["class: right"]), abs=1e-4)
    assert frame["prediction"].tolist() == test["side"].tolist()
    assert [result["label"] for result in post(run, *(path.read_bytes() for path in files)).json()] == test[
        "side"
    ].tolist()
