"""The sweeps that earlier releases stored. Every later one must keep passing this, with the folders as they are."""

import json
import shutil
from pathlib import Path

import pytest

import cbm_jobs
from cbm_core import load_model
from formats.generate_sweep import DATA, GRID


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("sweep-v*")), ids=lambda path: path.name)
def test_a_sweep_is_compared_and_repeated_without_training_and_stands_for_its_choice(stored, tmp_path):
    sweep = shutil.copytree(stored, tmp_path / "sweep")
    (chosen,) = [trial["name"] for trial in json.loads((sweep / "sweep.json").read_text())["trials"] if trial["chosen"]]
    written = {path: path.stat().st_mtime_ns for path in sweep.glob("trials/*/model.safetensors")}
    assert len(cbm_jobs.compare(sweep, quiet=True)["rows"]) == 2

    cbm_jobs.sweep(GRID, DATA, sweep, parallel=1, quiet=True)
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert load_model(sweep).folder == sweep / "trials" / chosen
