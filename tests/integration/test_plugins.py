"""A plug-in in a loose file, and one in an installed package, through every command and onto a cluster."""

import json
import os

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import plugin_files
import toy
from disturbed import ONE_CPU

SETTINGS = toy.assignments({**plugin_files.SETTINGS, **toy.FP32, "checkpoint_seconds": 60, "optimizer.name": "sgd"})


@pytest.fixture(params=["loose", "installed"])
def cbm(request, tmp_path):
    """Runs a command with the plug-in. The cluster's nodes do not have it."""
    is_loose = request.param == "loose"
    flags = ["--plugin", plugin_files.write_plugin_file(tmp_path).name] if is_loose else []
    path = [os.environ["PYTHONPATH"]] if os.environ.get("PYTHONPATH") else []
    if not is_loose:
        path.append(str(plugin_files.install_plugin_package(tmp_path)))

    def run(*arguments):
        done = toy.cbm(*arguments, *flags, cwd=tmp_path, env={**os.environ, "PYTHONPATH": os.pathsep.join(path)})
        assert done.returncode == 0, done.stderr
        return done.stdout

    run.origin = "lab.py" if is_loose else "lab_methods.lab"
    return run


def test_through_train_sweep_submit_predict_and_export(cbm, data, two_nodes, remote_data, out, tmp_path):
    """The plug-in reaches Ray Tune's trials on this machine, and Ray Train's workers on the cluster."""
    grid = ["recipe=lab", "grid.method.concept_weight=[0.1,1]", "metric=misses"]
    sweep = ["sweep", "concept-weight", "--data", data, "--out", "sweep", "--parallel", 2, "--json"]
    swept = json.loads(cbm(*sweep, *ONE_CPU, *grid, *SETTINGS))
    assert [trial["status"] for trial in swept["trials"]] == ["finished"] * 2
    assert swept["selection"] == {"lab": ["misses"]}
    trial = tmp_path / "sweep/trials" / swept["trials"][1]["name"]

    train = ["train", "lab", "--data", remote_data, "--out", out, "--workers", 2]
    cbm("submit", "--address", two_nodes.address, "--", *train, *ONE_CPU, *SETTINGS)
    torch.testing.assert_close(toy.weights(out), toy.weights(trial), atol=1e-5, rtol=1e-4)

    pixels = np.random.default_rng(0).integers(0, 256, (1, 1, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    Image.fromarray(pixels).save(tmp_path / "plain.png")
    (predicted,) = json.loads(cbm("predict", out, "plain.png", "--json"))
    cbm("export", trial, "--out", "model.onnx")
    image = pixels.transpose(2, 0, 1)[None] / np.float32(255)
    probabilities, *_ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": image})
    assert probabilities[0] == pytest.approx([predicted["probabilities"][c] for c in sorted(toy.CLASSES)], abs=1e-2)

    without = toy.cbm("predict", trial, tmp_path / "plain.png")
    assert without.returncode == 2
    assert f"Pass --plugin {cbm.origin}" in without.stderr
