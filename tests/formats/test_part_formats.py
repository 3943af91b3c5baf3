"""Clicked data and revised models with parts, as releases stored them. The folders must stay as they are."""

import json
import shutil
from pathlib import Path

import pytest

import cbm_jobs
import toy
from cbm_core.config import flatten

FOLDERS = sorted(Path(__file__).parent.glob("parts-v*"))


@pytest.fixture(params=FOLDERS, ids=lambda path: path.name, autouse=True)
def _in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_the_clicks_and_the_model_open_whole():
    summary = cbm_jobs.inspect("data", verify=True, quiet=True)
    assert (summary["clicked_images"], summary["parts"]["wing"]) == (10, ["blue wing"])
    assert summary["fingerprint"] == json.loads(Path("revised/run.json").read_text())["settings"]["data.fingerprint"]
    (found,), (expected,) = cbm_jobs.predict("revised", "bird.png"), json.loads(Path("prediction.json").read_text())
    assert flatten({key: found[key] for key in expected}) == pytest.approx(flatten(expected), abs=1e-3)


def test_a_further_revision_keeps_the_stored_changes():
    cbm_jobs.revise("revised", "next", strike="blue wing", quiet=True)
    is_read = toy.weights(Path("next"))["head.layers.0.weight"] != 0
    assert is_read.tolist() == [[True, False, False, False]] * 5  # no class of the data has a purple tail
