"""The Python interface, with DataFrames, dicts and images in memory."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_jobs.runs.recipe_files import load_config

RECIPE = {"method": {"name": "joint"}, **toy.SETTINGS}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    cbm_jobs.train(RECIPE, data, folder := tmp_path_factory.mktemp("run"), quiet=True)
    return folder


@pytest.fixture
def files(data):
    return sorted(data.parent.glob("source/test/*.png"))[:3]


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype(object).assign(image=frame["image"].map(Path)),
        lambda frame: frame.astype({"label": "category", "is_red": "boolean", "annotator": "category"}),
        lambda frame: frame.set_index("image"),
        lambda frame: frame.set_axis([7] * len(frame)),
    ],
    ids=["as read", "nullable", "objects", "categories", "named index", "repeated index"],
)
def test_a_data_frame_packs_as_its_file_does(data, tmp_path, monkeypatch, form):
    monkeypatch.chdir(data.parent / "source")
    frame = form(pd.read_csv("labels.csv"))
    roles = {**toy.ROLES, "concepts": pd.Index(toy.ROLES["concepts"])}
    for name, table in {"frame": frame, "file": "labels.csv"}.items():
        cbm_jobs.pack_table(table, tmp_path / name, image="image", label="label", **roles, quiet=True)
    for split in ("train", "test"):
        of_frame = pd.read_parquet(tmp_path / f"frame/annotations/{split}.parquet")
        of_file = pd.read_parquet(tmp_path / f"file/annotations/{split}.parquet")
        pd.testing.assert_frame_equal(of_frame.astype(object), of_file.astype(object))


def test_a_data_frames_mistakes_name_its_rows(data, tmp_path):
    frame = pd.read_csv(data.parent / "source/labels.csv").astype(object)
    frame.loc[4, "label"] = None
    with pytest.raises(UserError, match=r"(?s)the DataFrame.*label is missing.*row 4"):
        cbm_jobs.pack_table(frame, tmp_path, image="image", label="label", root=data.parent / "source")
    with pytest.raises(UserError, match="Expected a path, not a list"):
        cbm_jobs.pack_table([{"image": "a.png"}], tmp_path, image="image", label="label")


def test_a_dict_is_a_recipe_or_a_grid(data, run, tmp_path):
    grid = {"recipe": "joint", "set": toy.SETTINGS, "grid": {"method.concept_weight": [0.1]}}
    (trial,) = cbm_jobs.sweep(grid, data, tmp_path, parallel=1, quiet=True)["trials"]
    torch.testing.assert_close(toy.weights(tmp_path / "trials" / trial["name"]), toy.weights(run), atol=0, rtol=0)
    assert load_model(tmp_path).folder == tmp_path / "trials" / trial["name"]  # a sweep stands for its winner
    assert cbm_jobs.evaluate(tmp_path, quiet=True) == cbm_jobs.evaluate(run, quiet=True)
    assert load_config("joint", {"init_from": tmp_path}).init_from == str(tmp_path / "trials" / trial["name"])


def test_every_form_of_an_image_gives_its_files_prediction(run, files):
    model, expected = load_model(run), cbm_jobs.predict(run, files, as_frame=True)
    arrays = [np.asarray(Image.open(file)) for file in files]
    forms = {
        "paths": pd.Series(files, ["c", "a", "b"]),
        "PIL": [Image.open(file) for file in files],
        "with alpha": [Image.open(file).convert("RGBA") for file in files],
        "arrays": iter(arrays),
        "floats": [array / 255 for array in arrays],
        "tensors": [torch.tensor(array).permute(2, 0, 1) for array in arrays],
    }
    for name, images in forms.items():
        outputs = model(images)
        assert outputs.labels == expected["prediction"].tolist()
        assert outputs.probabilities.to_numpy() == pytest.approx(
            expected.filter(like="class: ").to_numpy(), abs=2e-3 if name == "floats" else 1e-6
        )
    assert list(model(files).concepts.add_prefix("concept: ")) == list(expected.filter(like="concept: "))
    assert model(files).concepts.to_numpy() == pytest.approx(expected.filter(like="concept: ").to_numpy(), abs=1e-5)
    assert cbm_jobs.predict(run, forms["paths"], as_frame=True).index.tolist() == ["c", "a", "b"]
    in_memory = cbm_jobs.predict(run, forms["PIL"], as_frame=True)
    pd.testing.assert_frame_equal(in_memory, expected.assign(image=range(3)))
    assert len(model(arrays[0]).labels) == 1
    assert len(model(np.stack([arrays[0]] * 4)).labels) == 4


def test_a_pil_image_is_turned_upright_and_corrections_apply(run, files):
    model, exif, saved = load_model(run), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.open(files[0]).transpose(Image.Transpose.ROTATE_90).save(saved, "png", exif=exif)
    corrected = model(Image.open(saved), {"tone": "cold"})
    (expected,) = cbm_jobs.predict(run, files[0], {"tone": "cold"})
    assert corrected.probabilities.iloc[0].to_dict() == pytest.approx(expected["probabilities"])
    assert corrected.concepts["tone=cold"].tolist() == [1]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((3, 20, 20), np.uint8), r"\(height, width, channels\)"),
        (np.full((20, 20, 3), 200.0), "from 0 to 1"),
        (np.zeros((20, 20, 3), np.int64), "use uint8 or uint16"),
        (pd.Series([np.nan]), "it is nan"),
        (pd.DataFrame({"image": ["a.png"]}), "not a DataFrame"),
        ([], "an empty list"),
    ],
    ids=range(6),
)
def test_an_ambiguous_image_is_refused(run, images, message):
    for call in (load_model(run), partial(cbm_jobs.predict, run)):
        with pytest.raises(UserError, match=message):
            call(images)


def test_a_split_gives_a_row_for_each_image_in_the_tables_order(run, cbm):
    table, scores = cbm_jobs.predict(run, split="test", as_frame=True), cbm_jobs.evaluate(run, quiet=True)
    rows = [row for row in toy.rich_rows() if row["split"] == "test"]
    assert table[["image", "truth"]].to_numpy().tolist() == [[row["image"], row["label"]] for row in rows]
    assert (table["truth"] == table["prediction"]).mean() == pytest.approx(scores["accuracy"])
    assert table["loss"].mean() == pytest.approx(scores["nll"], rel=1e-4)
    assert len(cbm_jobs.predict(run, split="train")) == 49
    assert cbm("predict", run, "--split", "val", "--csv").stdout.lstrip("\ufeff").startswith("image,truth,label,loss,")


def test_a_row_of_a_table_corrects_the_concepts_that_it_has(run, files):
    model, row = load_model(run), pd.Series({"is_red": 1, "tone": None})
    assert model(files, row).probabilities.equals(model(files, {"is_red": 1}).probabilities)
    assert cbm_jobs.predict(run, files, row, quiet=True) == cbm_jobs.predict(run, files, {"is_red": 1}, quiet=True)
    with pytest.raises(UserError, match="must be a dict or a Series of concepts, not a list"):
        model(files, ["is_red=1"])
