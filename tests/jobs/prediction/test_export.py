"""Exports, run by a process that cannot import our packages, against `predict`."""

import json
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import toy
from cbm_core import UserError
from cbm_core.images.inputs import model_input, read_pixels
from cbm_jobs import export, predict

pytestmark = pytest.mark.integration

ELSEWHERE = """
import json, sys
sys.modules.update(dict.fromkeys(["cbm_core", "cbm_shards", "cbm_distributed", "cbm_jobs", "timm"]))
import numpy as np, onnxruntime, torch

onnxruntime.disable_telemetry_events()
(files, reader), results = json.load(sys.stdin), {}
exec(reader)
for path in sys.argv[1:]:
    about = json.load(open(path + ".json"))
    images = np.stack([read_image(file, about["resizing"]["square"]) for file in files])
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
MANUAL = (Path(__file__).parents[3] / "docs/guides/export.md").read_text()
READER = MANUAL[MANUAL.index("import numpy as np") : MANUAL.index("about = json.load")]  # defines read_image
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
    """Return the results of `predict` in the form of the outputs of an export with the description `about`."""
    outputs = {}
    if "probabilities" in results[0]:
        outputs["probabilities"] = [[r["probabilities"][name] for name in about["classes"]] for r in results]
    elif "label" in results[0]:
        outputs["value"] = [r["label"] for r in results]
    if "concepts" in results[0]:
        assert about["concept_units"] == ["is_red", "tone=cold", "tone=fresh", "tone=warm", "level"]
        outputs["concepts"] = [[c["is_red"], *c["tone"].values(), c["level"]] for c in (r["concepts"] for r in results)]
    return outputs | {"unfamiliar": [float(r["unfamiliar"]) for r in results]}


def test_every_kind_of_model_matches_at_batch_sizes_one_and_seven(data, tmp_path):
    files = [str(path) for path in sorted(data.parent.glob("source/t*/*.png"))[:7]]
    rows = [{**row, "label": toy.CLASSES.index(row["label"]) * 1.5} for row in toy.rich_rows()]
    real = toy.packed(tmp_path / "real", rows, regression=True, **toy.ROLES)
    abouts = {}
    for method, settings in {**KINDS, "independent": {}}.items():
        config = toy.config(method, {"epochs": 1, **toy.FP32, **settings})
        toy.train_here(config, real if method == "independent" else data, tmp_path / method)
        for kind in ("onnx", "pt2"):
            path = tmp_path / f"{method}.{kind}"
            abouts[str(path)] = export(tmp_path / method, path, use="override")
            assert b"cbm_core/" not in path.read_bytes()

    printed = subprocess.check_output(
        [sys.executable, "-c", ELSEWHERE, *abouts], input=json.dumps([files, READER]), text=True
    )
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
def test_an_export_that_takes_evidence_matches_predict(data, tmp_path, method, route):
    files = [str(path) for path in sorted(data.parent.glob("source/t*/*.png"))[:7]]
    toy.train_here(toy.config(method, {"epochs": 1, **toy.FP32}), data, tmp_path)
    toy.fit_answers(tmp_path, data, route=route)
    use = "evidence" if method == "baseline" else None  # a bottleneck's default
    abouts = {str(path): export(tmp_path, path, use=use) for path in (tmp_path / "m.onnx", tmp_path / "m.pt2")}
    printed = subprocess.check_output(
        [sys.executable, "-c", ELSEWHERE, *abouts], input=json.dumps([files, READER]), text=True
    )
    found = json.loads(printed)
    assert len(found) == 8
    for key, outputs in found.items():
        path, size, case = key.split("|")
        corrections = {"tone": "fresh", "level": 12.5} if case == "corrected" else {}
        expected = as_outputs(predict(tmp_path, files[: int(size)], corrections, use="evidence"), abouts[path])
        assert outputs.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(outputs[name], values, atol=1e-4, rtol=0, err_msg=f"{key} {name}")


@pytest.mark.parametrize("kind", ["16 bits", "transparent", "white drawing", "turned"])
def test_the_manuals_program_reads_images_as_predict_does(tmp_path, kind):
    random = np.random.default_rng(0)
    exif = Image.Exif()
    manual = {}
    rgba = random.integers(256, size=(20, 33, 4), dtype=np.uint8)
    exif[0x0112] = 6 if kind == "turned" else 1
    pixels = {
        "16 bits": random.integers(4096, size=(20, 33), dtype=np.uint16),
        "transparent": rgba,
        "white drawing": rgba | np.uint8([255, 255, 255, 0]),
        "turned": rgba[..., :3],
    }[kind]
    Image.fromarray(pixels).save(path := tmp_path / "image.png", exif=exif)
    exec(READER, manual)
    step = 1 / np.iinfo(pixels.dtype).max
    np.testing.assert_allclose(
        manual["read_image"](path, 16), model_input(read_pixels(path), 16, None), atol=1.5 * step
    )


@pytest.mark.parametrize(
    ("out", "kind", "message"),
    [("model", None, "Give --format"), ("m.onnx", "onx", "Did you mean 'onnx'"), ("m.csv", "pt2", "must end in")],
)
def test_an_unclear_format_is_refused(tmp_path, out, kind, message):
    with pytest.raises(UserError, match=message):
        export(tmp_path, tmp_path / out, kind)


def test_only_an_unchanged_earlier_export_is_replaced(data, tmp_path):
    toy.train_here(toy.config(settings={"epochs": 1}), data, tmp_path)
    for _ in range(2):
        assert "65,535" in export(tmp_path, tmp_path / "m.pt2")["pixels"]["scale"]
    (tmp_path / "m.pt2").write_text("changed by its user")
    with pytest.raises(UserError, match="unchanged export"):
        export(tmp_path, tmp_path / "m.pt2")
    for text in ('{"mine": 1}', "notes"):
        (tmp_path / "m.onnx.json").write_text(text)
        with pytest.raises(UserError, match=r"m\.onnx\.json exists"):
            export(tmp_path, tmp_path / "m.onnx")
        assert (tmp_path / "m.onnx.json").read_text() == text
        assert not (tmp_path / "m.onnx").exists()


def test_a_write_that_fails_ends_with_status_1(data, tmp_path):
    toy.train_here(toy.config(settings={"epochs": 1}), data, tmp_path / "run")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (50_000, 50_000))
    done = toy.cbm("export", tmp_path / "run", "--out", tmp_path / "m.pt2", preexec_fn=limit)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]
