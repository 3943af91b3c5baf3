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
from cbm_core import UserError, load_model
from cbm_jobs.cluster.doctor import JSON_START
from disturbed import ONE_CPU
from tracked import children

SETTINGS = toy.assignments({**plugin_files.SETTINGS, **toy.FP32, "checkpoint_seconds": 60, "optimizer.name": "sgd"})


# The trials wait for each other here. A node has room for only one, so they run on two hosts.
MEETING = """
import socket, time
from pathlib import Path

import cbm_core as cbm


@cbm.register_metric("hosts", higher_is_better=True)
def hosts(prediction, truth):
    Path("{folder}", socket.gethostname()).touch()
    deadline = time.monotonic() + 120
    while len(list(Path("{folder}").iterdir())) < 2 and time.monotonic() < deadline:
        time.sleep(0.1)
    return len(list(Path("{folder}").iterdir()))
"""


def test_through_sweep_train_predict_and_export(two_nodes, remote_data, out, client, tmp_path):
    """The loose file reaches Ray Tune's trials, and the package Ray Train's workers. The nodes have neither.

    test_ray_jobs.py takes a loose file to Ray Train's workers.
    """

    def cbm(*arguments, path=()):
        folders = [*filter(None, [os.environ.get("PYTHONPATH")]), *map(str, path)]
        done = toy.cbm(*arguments, cwd=tmp_path, env={**os.environ, "PYTHONPATH": os.pathsep.join(folders)})
        assert done.returncode == 0, done.stderr
        return done

    submit = ["submit", "--address", two_nodes.address, "--"]
    loose = ["--plugin", plugin_files.write_plugin_file(tmp_path).name]
    site = plugin_files.install_plugin_package(tmp_path)

    # The local grid and its recipe travel along, and so does a second plug-in, which is installed.
    (met := tmp_path / "met").mkdir()
    meeting = plugin_files.install_plugin_package(tmp_path / "meeting", MEETING.format(folder=met))
    (tmp_path / "mine.yaml").write_text("method: {name: lab}\nmetrics: [hosts]\n")
    (tmp_path / "grid.yaml").write_text("recipe: mine.yaml\nmetric: misses\ngrid: {method.concept_weight: [0.1, 1]}\n")
    sweep = ["sweep", "grid.yaml", "--data", remote_data, "--out", out / "sweep", "--json", *loose]
    said = cbm(*submit, *sweep, *ONE_CPU, *SETTINGS, path=[meeting]).stderr
    swept = json.JSONDecoder().raw_decode(said, JSON_START.search(said).start())[0]
    assert [trial["status"] for trial in swept["trials"]] == ["finished"] * 2
    assert swept["selection"] == {"mine": ["misses"]}
    assert {path.name for path in met.iterdir()} == {node.host.name for node in two_nodes.nodes}
    found = {run.info.run_name: (run.info.status, run.data.params["epochs"]) for run in children(client, out / "sweep")}
    assert found == {trial["name"]: ("FINISHED", "3") for trial in swept["trials"]}
    trial = out / "sweep/trials" / swept["trials"][1]["name"]

    run = out / "run"
    cbm(*submit, "train", "lab", "--data", remote_data, "--out", run, "--workers", 2, *ONE_CPU, *SETTINGS, path=[site])
    torch.testing.assert_close(toy.weights(run), toy.weights(trial), atol=1e-5, rtol=1e-4)

    pixels = np.random.default_rng(0).integers(0, 256, (1, 1, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    Image.fromarray(pixels).save(tmp_path / "plain.png")
    (predicted,) = json.loads(cbm("predict", run, "plain.png", "--json", path=[site]).stdout)
    cbm("export", trial, "--out", "model.onnx", *loose, path=[meeting])
    image = pixels.transpose(2, 0, 1)[None] / np.float32(255)
    probabilities, *_ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": image})
    assert probabilities[0] == pytest.approx([predicted["probabilities"][c] for c in sorted(toy.CLASSES)], abs=1e-2)

    for model, origin in ((trial, "lab.py"), (run, "lab_methods.lab")):
        with pytest.raises(UserError, match=f"Pass --plugin {origin}"):
            load_model(model)
