"""Findings, grades, embeddings and packed DICOM, as releases stored them. The folders must stay as they are."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import cbm_jobs
import kinds
from cbm_core.config import flatten
from cbm_core.images.validation import decode_file
from cbm_jobs.common.pictures import read_packed_image
from cbm_shards.format.dataset import Dataset

FOLDERS = sorted(Path(__file__).parent.glob("kinds-v*"))


@pytest.fixture(params=FOLDERS, ids=lambda path: path.name, autouse=True)
def _in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def stored(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize("name", ["findings", "grades"])
def test_the_data_has_the_labels_of_its_table(name):
    summary = cbm_jobs.inspect(f"{name}-data", verify=True, quiet=True)
    assert summary["fingerprint"] == stored(f"{name}/run.json")["settings"]["data.fingerprint"]
    dataset = Dataset(f"{name}-data")
    rows = pd.read_csv("rows.csv", index_col="id").loc[dataset.image_names("train").to_pylist()]
    expected = rows[kinds.FINDINGS] if name == "findings" else rows["grade"].map(kinds.GRADES.index)
    np.testing.assert_array_equal(dataset.samples("train").annotations.label, expected)


@pytest.mark.parametrize("name", ["findings", "grades"])
def test_the_model_predicts_and_scores_as_it_did(name):
    found = cbm_jobs.predict(name, "new.csv", {"orange": 1}, use="evidence", explain=True, quiet=True)
    for result, expected in zip(found, stored(f"{name}.json"), strict=True):
        for key, value in flatten(expected).items():
            assert flatten(result)[key] == pytest.approx(value, abs=1e-3), key
    expected, scores = stored(f"{name}/metrics.json")["test"], cbm_jobs.evaluate(name, f"{name}-data", quiet=True)
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_the_export_agrees_with_its_model():
    description = stored("export/findings.onnx.json")
    inputs = {
        "features": pd.read_csv("new.csv")[description["features"]].to_numpy(np.float32),
        "corrections": np.array([[np.nan, 1, np.nan]] * 8, np.float32),
    }
    (present,) = onnxruntime.InferenceSession("export/findings.onnx").run(["present"], inputs)
    names = np.array(list(description["findings"]))
    assert [names[row].tolist() for row in present] == [result["label"] for result in stored("findings.json")]


def test_the_packed_films_are_the_files_as_they_are_read_today():
    cbm_jobs.inspect("films-data", verify=True, quiet=True)
    dataset = Dataset("films-data")
    for position, name in enumerate(dataset.image_names("train").to_pylist()):
        packed = read_packed_image(dataset.samples("train"), position)
        np.testing.assert_array_equal(packed, decode_file(Path("films", name).read_bytes()).pixels)
