"""Exports, run by a process that cannot import our packages, against `predict`."""

import json
import resource
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import toy
from cbm_core import UserError
from cbm_jobs import export, predict

pytestmark = pytest.mark.integration

ELSEWHERE = """
import json, sys
sys.modules.update(dict.fromkeys(["cbm_core", "cbm_shards", "cbm_distributed", "cbm_jobs", "timm"]))
import numpy as np, onnxruntime, torch
from PIL import Image
from torchvision.transforms import functional as F

onnxruntime.disable_telemetry_events()
files, results = json.load(sys.stdin), {}
for path in sys.argv[1:]:
    about = json.load(open(path + ".json"))
    rule = about["resizing"]
    resized = [F.resize(Image.open(f), rule["shorter_side"], F.InterpolationMode.BICUBIC) for f in files]
    images = torch.stack([F.to_tensor(F.center_crop(image, rule["centre_crop"])) for image in resized]).numpy()
    if about["format"] == "onnx":
        run = lambda inputs, session=onnxruntime.InferenceSession(path): session.run(None, inputs)
    else:
        run = lambda inputs, module=torch.export.load(path).module(): module(*map(torch.tensor, inputs.values()))
    for size in (1, 7):
        cases = {"plain": {}}
        if "corrections" in about["inputs"]:
            cases["corrected"] = {"corrections": np.tile(np.float32([np.nan, 1, 12.5]), (size, 1))}
            if about["format"] == "pt2":
                cases["plain"] = {"corrections": np.full((size, 3), np.nan, np.float32)}
        for case, more in cases.items():
            outputs = run({"image": images[:size], **more})
            results[f"{path}|{size}|{case}"] = {name: x.tolist() for name, x in zip(about["outputs"], outputs)}
print(json.dumps(results))
"""
KINDS = {  # one for each kind of predictor
    "sequential": {"backbone.name": "resnet10t", "backbone.pretrained": False},
    "cem": {"method.hidden": [8]},
    "multitask": {},
    "concepts": {},
    "het-tram": {},
    "marginalisation": {},
    "senn": {},
}


def as_outputs(results, about):
    outputs = {}
    if "probabilities" in results[0]:
        outputs["probabilities"] = [[r["probabilities"][name] for name in about["classes"]] for r in results]
    elif "label" in results[0]:
        outputs["value"] = [r["label"] for r in results]
    if "concepts" in results[0]:
        assert about["concept_units"] == ["is_red", "tone=cold", "tone=fresh", "tone=warm", "level"]
        outputs["concepts"] = [[c["is_red"], *c["tone"].values(), c["level"]] for c in (r["concepts"] for r in results)]
    return outputs


def test_every_kind_of_model_matches_at_batch_sizes_one_and_seven(data, tmp_path):
    files = [str(path) for path in sorted(data.parent.glob("source/t*/*.png"))[:7]]
    rows = [{**row, "label": toy.CLASSES.index(row["label"]) * 1.5} for row in toy.rich_rows()]
    real = toy.packed(tmp_path / "real", rows, regression=True, **toy.ROLES)
    abouts = {}
    for method, settings in {**KINDS, "independent": {}}.items():
        config = toy.config(method, {"epochs": 1, **settings})
        toy.train_here(config, real if method == "independent" else data, tmp_path / method)
        for kind in ("onnx", "pt2"):
            path = tmp_path / f"{method}.{kind}"
            abouts[str(path)] = export(tmp_path / method, path)
            assert b"cbm_core/" not in path.read_bytes()

    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE, *abouts], input=json.dumps(files), text=True)
    found = json.loads(printed)
    assert len(found) == 2 * 2 * (8 + 3)
    for key, outputs in found.items():
        path, size, case = key.split("|")
        corrections = {"tone": "fresh", "level": 12.5} if case == "corrected" else {}
        expected = as_outputs(predict(path.rpartition(".")[0], files[: int(size)], corrections), abouts[path])
        assert outputs.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(outputs[name], values, atol=1e-4, rtol=0, err_msg=f"{key} {name}")


@pytest.mark.parametrize(("method", "route"), [("cem", "classes"), ("sequential", "concepts"), ("baseline", "classes")])
def test_so_does_one_that_takes_answers_as_evidence(data, tmp_path, method, route):
    files = [str(path) for path in sorted(data.parent.glob("source/t*/*.png"))[:7]]
    toy.train_here(toy.config(method, {"epochs": 1}), data, tmp_path)
    toy.fit_answers(tmp_path, data, route=route)
    abouts = {str(path): export(tmp_path, path, use="evidence") for path in (tmp_path / "m.onnx", tmp_path / "m.pt2")}
    printed = subprocess.check_output([sys.executable, "-c", ELSEWHERE, *abouts], input=json.dumps(files), text=True)
    found = json.loads(printed)
    assert len(found) == 8
    for key, outputs in found.items():
        path, size, case = key.split("|")
        corrections = {"tone": "fresh", "level": 12.5} if case == "corrected" else {}
        expected = as_outputs(predict(tmp_path, files[: int(size)], corrections, use="evidence"), abouts[path])
        assert outputs.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(outputs[name], values, atol=1e-4, rtol=0, err_msg=f"{key} {name}")


@pytest.mark.parametrize(
    ("out", "kind", "message"),
    [("model", None, "Give --format"), ("m.onnx", "onx", "Did you mean 'onnx'"), ("m.csv", "pt2", "must end in")],
)
def test_an_unclear_format_is_refused(tmp_path, out, kind, message):
    with pytest.raises(UserError, match=message):
        export(tmp_path, tmp_path / out, kind)


def test_only_an_earlier_exports_description_is_replaced(data, tmp_path):
    toy.train_here(toy.config(settings={"epochs": 1}), data, tmp_path)
    assert export(tmp_path, tmp_path / "m.pt2") == export(tmp_path, tmp_path / "m.pt2")
    for text in ('{"mine": 1}', "notes"):
        (tmp_path / "m.onnx.json").write_text(text)
        with pytest.raises(UserError, match=r"m\.onnx\.json exists"):
            export(tmp_path, tmp_path / "m.onnx")
        assert ((tmp_path / "m.onnx.json").read_text(), (tmp_path / "m.onnx").exists()) == (text, False)


def test_a_write_that_fails_ends_with_status_1(data, tmp_path):
    toy.train_here(toy.config(settings={"epochs": 1}), data, tmp_path / "run")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50_000, 50_000))
    done = toy.cbm("export", tmp_path / "run", "--out", tmp_path / "m.pt2", preexec_fn=limit)
    assert (done.returncode, len(done.stderr.splitlines()), list(tmp_path.iterdir())) == (1, 1, [tmp_path / "run"])
