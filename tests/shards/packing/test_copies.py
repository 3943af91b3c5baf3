"""Copies of an image never lie on both sides of a split, and different images are not taken for copies."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageEnhance

import cbm_jobs
from cbm_core import UserError
from cbm_jobs.demos.synthetic import CLASSES, draw_shape
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.image_identity import match_known_images
from cbm_shards.packing import neighbours

SIDE = 96


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scene(seed):
    """Return an image with blobs of several sizes, the larger ones stronger, as in a photograph."""
    random = np.random.default_rng(seed)
    layers = [Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize((SIDE, SIDE)) for n in (4, 9, 20)]
    return Image.fromarray(np.average(layers, 0, (3, 2, 1)).astype(np.uint8))


def noisy(image, seed, strength=8):
    noise = np.random.default_rng(seed).normal(0, strength, (SIDE, SIDE, 3))
    return Image.fromarray((image + noise).clip(0, 255).astype(np.uint8))


def shots(seed):
    """Return a scene and four edited copies of it."""
    image = scene(seed)
    return [
        image,
        image.resize((64, 48)),
        noisy(ImageEnhance.Brightness(image).enhance(1.2), seed),
        image.crop((3, 1, SIDE - 1, SIDE - 3)),
        image.rotate(3, Image.Resampling.BILINEAR).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    ]


def save(images, **options):
    for name, image in images.items():
        Path("top", name).parent.mkdir(parents=True, exist_ok=True)
        image.save(Path("top", name), **options)


def packed(out="data", **options):
    """Pack the folder, and return each stored image's split and group."""
    cbm_jobs.pack_folder("top", out, **options)
    dataset = Dataset(out)
    return pd.concat(
        pd.DataFrame({"split": split, "group": dataset.samples(split).groups}, dataset.image_names(split).to_pylist())
        for split in dataset.manifest.splits
    )


@pytest.mark.parametrize("block", [neighbours.BLOCK, 60], ids=["all pairs", "trees"])
def test_shots_of_one_scene_are_one_group(monkeypatch, block):
    monkeypatch.setattr(neighbours, "BLOCK", block)
    save({f"{'ab'[n % 2]}/{k * 20 + n}.jpg": shot for n in range(20) for k, shot in enumerate(shots(n))})
    found = packed()
    of_scenes = found.groupby(lambda name: int(Path(name).stem) % 20)
    assert of_scenes.nunique().to_numpy().tolist() == [[1, 1]] * 20
    assert found["group"].nunique() == 20


def test_noisy_shots_of_a_scene_without_detail_are_one_group():
    random = np.random.default_rng(0)
    blurs = [Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((SIDE, SIDE)) for _ in range(20)]
    save({f"{'ab'[n % 2]}/{n}.png": noisy(blurs[n % 20], n, 30) for n in range(100)})
    found = packed()
    assert found.groupby(lambda name: int(Path(name).stem) % 20).nunique().to_numpy().tolist() == [[1, 1]] * 20
    assert found["group"].nunique() == 20


def polygon(random, number):
    image, circle = Image.new("L", (SIDE, SIDE), 30), (*random.uniform(36, 60, 2).tolist(), random.uniform(20, 42))
    ImageDraw.Draw(image).regular_polygon(circle, 3 + number % 2, random.uniform(0, 90), fill=200)
    return image.reduce(3)


def fixed_camera_frame(random, number):
    ImageDraw.Draw(image := scene(0)).circle(random.uniform(10, 86, 2).tolist(), 4, ["red", "blue"][number % 2])
    return noisy(image, number)


@pytest.mark.parametrize(
    "draw",
    [
        lambda random, n: Image.new("RGB", (16, 16), (n, 100, 50)),
        lambda random, n: draw_shape(random, *CLASSES[n % 2].split(), n % 3 == 0, random.uniform(9, 14)),
        polygon,
        fixed_camera_frame,
    ],
    ids=["flat", "demo", "polygons", "fixed camera"],
)
def test_images_that_only_resemble_each_other_are_kept_apart(draw):
    random = np.random.default_rng(0)
    save({f"{'train' if n < 60 else 'test'}/{'ab'[n % 2]}/{n}.png": draw(random, n) for n in range(80)})
    assert packed()["group"].nunique() == 80
    dataset = Dataset("data")
    assert not match_known_images(dataset.signatures("test"), dataset.signatures("train")).any()


@pytest.mark.parametrize("names", [["{}_jpg.x.{}.png"] * 3, ["{}.png", "{}_flipped.png", "{} - Copy ({}).png"]])
def test_files_named_after_one_image_are_one_group(names):
    files = {f"{'ab'[n % 2]}/{name.format(n, k)}": n for n in range(16) for k, name in enumerate(names)}
    save({name: Image.new("L", (8, 8), grey) for grey, name in enumerate(files)})
    found = packed()
    assert found.groupby(files).nunique().to_numpy().tolist() == [[1, 1]] * 16
    assert found["group"].nunique() == 16


def test_training_copies_of_held_out_images_are_left_out_and_counted(capsys):
    distinct = {f"{split}/{'ab'[n % 2]}/{n}.png": scene(n) for n, split in enumerate(["train", "val", "test"] * 8)}
    copies = {"train/a/bmp.bmp": scene(2), "train/b/small.jpg": shots(1)[1], "val/b/bright.jpg": shots(5)[2]}
    copies["train/b/other-label.png"] = scene(8)
    save(distinct | copies)
    assert sorted(packed().index) == sorted(distinct)
    messages = capsys.readouterr().err
    assert "left out of train, since they are copies of one in val or test: 3." in messages
    assert "left out of val, since they are copies of one in test: 1." in messages
    assert "different labels. Sets of them: 1, such as test/a/8.png (a) = train/b/other-label.png (b)." in messages


def test_a_near_copy_with_another_label_is_kept_and_named(capsys):
    save({f"{split}/{'ab'[n % 2]}/{n}.png": scene(n) for n, split in enumerate(["train", "val", "test"] * 4)})
    save({"train/b/edited.jpg": shots(2)[2]})
    assert len(packed()) == 13
    assert "train/b/edited.jpg (train) = test/a/2.png (test)" in capsys.readouterr().err


def test_data_that_is_nearly_all_copies_is_refused():
    save({f"{split}/{'ab'[n % 2]}/{n}.png": scene(n) for split in ("val", "test") for n in range(2)})
    save({f"train/{'ab'[n % 2]}/{n}.png": scene(9 + n % 2) for n in range(20)})
    with pytest.raises(UserError, match="Every val image is a copy of one in test"):
        packed()
    with pytest.raises(UserError, match=r"Copies of an image stay in one split.* 2 images or groups .* too few"):
        cbm_jobs.pack_folder("top/train", "data")


def test_an_image_is_recognised_in_another_data_set():
    save(
        {f"{'ab'[n % 2]}/{n}.jpg": scene(n) for n in range(10)} | {"a/flat.png": Image.new("L", (80, 80))}, comment="1"
    )
    packed("first", test_only=True)
    shutil.rmtree("top")
    save({f"{'ab'[n % 2]}/x{n}.jpg": scene(n) for n in range(4)}, comment="2")
    save({"a/x4.jpg": scene(4).resize((72, 72)), "a/xflat.bmp": Image.new("L", (80, 80))})
    save({f"b/new{n}.jpg": scene(n) for n in range(20, 30)} | {"b/new.png": Image.new("L", (80, 80), 1)})
    names = packed("second", test_only=True, max_side=40).index
    is_known = match_known_images(Dataset("second").signatures("test"), Dataset("first").signatures("test"))
    assert is_known.tolist() == ["/x" in name for name in names]


def test_data_without_stored_signatures_gets_the_same_ones():
    old = Path(__file__).parents[2] / "formats/v4/data"
    cbm_jobs.pack_webdataset(old / "shards/train-*.tar", "data", test_only=True)
    first, second = Dataset(old).signatures("train"), Dataset("data").signatures("test")
    assert len(first) == 9
    assert sorted(first.tolist()) == sorted(second.tolist())
