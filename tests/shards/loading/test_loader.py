"""The loader's batches: their samples, annotations and pixels."""

import shutil
import threading
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import adjust_saturation, affine

import toy
from cbm_core import UserError
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.stage_data import open_loader
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.hashed_rng import uniform
from cbm_shards.images import image_reader
from cbm_shards.images.augment import random_crops
from cbm_shards.loading.loader import JobLoader


def loader(data, **options):
    return Loader(data, **{"batch_size": 16, "image_size": 16, "augment": "crop-flip", **options})


def by_sample(batches):
    return {int(sample): image for batch in batches for sample, image in zip(batch.sample, batch.image, strict=True)}


def test_an_epoch_holds_each_image_once_with_its_own_rows(data):
    dataset = Dataset(data)
    batches = list(loader(data))
    assert [batch.image.shape for batch in batches] == [(16, 3, 16, 16)] * 3 + [(1, 3, 16, 16)]
    assert batches[0].image.dtype == torch.uint8
    names = dataset.image_names("train").to_pylist()
    schema = dataset.schema
    found = []
    for batch in batches:
        for owner, label, codes in zip(batch.owner, batch.label, batch.privileged, strict=True):
            colour = toy.CLASSES[batch.image[owner].float().mean((1, 2)).argmax()]
            assert colour == schema.label.classes[label]
            found.append((names[batch.sample[owner]], colour, int(schema.privileged[0].categories[codes[0]])))
    rows = [row for row in toy.rich_rows() if row["split"] == "train"]
    assert sorted(found) == sorted((row["image"], row["label"], row["annotator"]) for row in rows)


def test_values_are_encoded_by_the_schema(data):
    dataset = Dataset(data)
    batch = next(iter(loader(data, batch_size=49)))
    row = batch.sample[batch.owner].tolist().index(dataset.image_names("train").to_pylist().index("train/5.png"))
    levels = [row["level"] for row in toy.rich_rows() if row["split"] == "train" and row["level"] != ""]
    expected = [np.nan, 0, (20 - np.mean(levels)) / np.std(levels)]  # blank; "cold" sorts first; a z-score
    np.testing.assert_allclose(batch.concepts[row], expected, rtol=1e-6)
    assert batch.privileged[row].tolist() == [1, 1]  # annotator "1"; 7.5 s is in the second tenth
    assert (next(iter(loader(data, split="test"))).privileged == -1).all()


@pytest.mark.parametrize("augment", ["none", "flip", "shift", "shift-flip", "jitter-crop-flip"])
@pytest.mark.parametrize("ranks", [2, 7])
def test_any_number_of_ranks_and_threads_sees_the_same_samples_and_pixels(data, augment, ranks):
    alone = loader(data, augment=augment, threads=1).batches(epoch=3)
    together = [loader(data, augment=augment, threads=3, rank=r, world_size=ranks).batches(3) for r in range(ranks)]
    for whole, *shares in zip(alone, *together, strict=True):
        for field in ("sample", "image", "label", "row_weight", "concept_weight"):
            assert torch.equal(torch.cat([getattr(part, field) for part in shares]), getattr(whole, field))


def test_a_cursor_continues_the_epoch_and_each_pass_is_a_new_one(data):
    source = loader(data)
    first, second = by_sample(source), by_sample(source)
    assert list(first) != list(second)
    assert not any(torch.equal(first[sample], second[sample]) for sample in first)
    rest = by_sample(source.batches(epoch=1, start=2))
    assert list(rest) == list(second)[32:]
    assert all(torch.equal(rest[sample], second[sample]) for sample in rest)


def test_crops_and_flips_show_the_planned_part_of_the_upright_image(tmp_path):
    (tmp_path / "source").mkdir()
    across, down = np.meshgrid(np.arange(120), np.arange(250))
    ramp = Image.fromarray(np.stack([across * 2, down, down * 0], -1).astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    ramp.save(tmp_path / "source/plain.jpg", quality=95)
    ramp.rotate(90, expand=True).save(tmp_path / "source/turned.jpg", quality=95, exif=exif)
    rows = [{"image": name, "label": name, "split": "train"} for name in ("plain.jpg", "turned.jpg")]
    source = loader(toy.packed(tmp_path, rows, split="split"))
    flips = []
    for epoch in range(20):
        images = by_sample(source.batches(epoch))
        for sample, box in enumerate(random_crops(0, epoch, np.arange(2), np.full(2, 120), np.full(2, 250))):
            expected = np.asarray(ramp.crop((*box[:2], *box[:2] + box[2:])).resize((16, 16)), int)
            image = images[sample].permute(1, 2, 0).numpy()
            flips.append(image[0, 0, 0] > image[0, -1, 0])
            np.testing.assert_allclose(image[:, ::-1] if flips[-1] else image, expected, atol=6)
    assert 10 < sum(flips) < 30


@pytest.mark.parametrize("side", [60, 200])  # kept in memory, and not
def test_antialiasing_gives_each_pixel_the_mean_of_its_area(tmp_path, side):
    (tmp_path / "source").mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    rows = [{"image": name, "label": name, "split": "train"} for name in ("a.png", "b.png")]
    for row in rows:
        Image.fromarray(noise).save(tmp_path / "source" / row["image"])
    samples = Dataset(toy.packed(tmp_path, rows, split="split")).samples("train")
    ((left, top, width, height),) = random_crops(0, 0, np.arange(1), np.full(1, side), np.full(1, side))
    enlarged = noise[top : top + height, left : left + width].repeat(8, 0).repeat(8, 1)
    means = enlarged.reshape(8, height, 8, width, 3).mean((1, 3))

    def error(antialias):
        config = toy.config(settings={"augment": "crop-flip", "image_size": 8, "seed": 0, "antialias": antialias})
        image = by_sample(open_loader(samples, config, Worker(Ranks(), 1), training=True))[0].permute(1, 2, 0).numpy()
        return min(np.abs(view - means).max() for view in (image, image[:, ::-1]))

    assert error(antialias=True) < 0.51
    assert error(antialias=False) > 20


@pytest.mark.parametrize(("side", "name"), [(64, "png"), (300, "png"), (300, "jpg"), (1500, "jpg")])
def test_by_default_fine_detail_is_averaged_and_the_crop_stays_in_place(tmp_path, side, name):
    """Noise on a ramp. Averaging leaves the ramp, and a filter that skips pixels leaves the noise too."""
    (tmp_path / "source").mkdir()
    ramp = np.add.outer(np.arange(side), np.arange(side)) * (55 / side) + 70
    noisy = Image.fromarray((ramp + np.random.default_rng(0).choice([-60, 60], ramp.shape)).astype(np.uint8))
    rows = [{"image": f"{n}.{name}", "label": n, "split": "train"} for n in range(2)]
    for row in rows:
        noisy.save(tmp_path / "source" / row["image"], quality=95)
    data = toy.packed(tmp_path, rows, split="split")

    def error(**options):
        source = loader(data, image_size=8, **options)
        errors = []
        for epoch in range(8):
            ((left, top, width, height),) = random_crops(0, epoch, np.arange(1), np.full(1, side), np.full(1, side))
            means = np.asarray(noisy.resize((8, 8), Image.Resampling.BOX, (left, top, left + width, top + height)), int)
            image = by_sample(source.batches(epoch))[0][0].numpy()
            errors.append(min(np.abs(view - means).mean() for view in (image, image[:, ::-1])))
        return np.mean(errors)

    assert error() < {64: 11, 300: 3, 1500: 1.2}[side]
    assert error(antialias=False) > 22


@pytest.mark.parametrize("augment", ["none", "crop-flip"])
def test_sixteen_bit_data_gives_uint16_batches(tmp_path, augment):
    (tmp_path / "source").mkdir()
    Image.fromarray(np.full((20, 20), 1234, np.uint16)).save(tmp_path / "source/deep.png")
    Image.new("L", (20, 20), 255).save(tmp_path / "source/white.png")
    rows = [{"image": name, "label": name, "split": "train"} for name in ("deep.png", "white.png")]
    (batch,) = loader(toy.packed(tmp_path, rows, split="split"), augment=augment)
    assert batch.image.dtype == torch.uint16
    assert np.unique(batch.image.numpy()).tolist() == [1234, 65535]


def test_jitter_is_torchvisions_brightness_and_saturation(data):
    plain, jittered = (by_sample(loader(data, augment=name)) for name in ("crop-flip", "jitter-crop-flip"))
    for sample, image in plain.items():
        brightness = 1 + (2 * uniform("brightness", 0, 0, sample)[0] - 1) * 32 / 255
        saturated = adjust_saturation(image / 1024, 0.5 + uniform("saturation", 0, 0, sample)[0]) * 1024
        torch.testing.assert_close(jittered[sample].float(), (saturated * brightness).clamp(0, 255), atol=1, rtol=0)


def test_a_shift_moves_the_image_by_up_to_five_percent(data):
    plain, shifted = (by_sample(loader(data, augment=name, image_size=40)) for name in ("none", "shift"))
    moves = [
        next(m for m in product(range(-2, 3), repeat=2) if torch.equal(shifted[sample], affine(image, 0, m, 1, 0)))
        for sample, image in plain.items()
    ]
    assert {move[0] for move in moves} == {move[1] for move in moves} == {-2, -1, 0, 1, 2}


def test_drop_last(data):
    assert [len(batch) for batch in loader(data, drop_last=True)] == [16] * 3
    with pytest.raises(UserError, match="drop_last leaves nothing"):
        loader(data, drop_last=True, batch_size=50)


def test_leaving_a_loop_ends_its_threads(data):
    before = threading.active_count()
    for _ in loader(data, batch_size=2, threads=3):
        assert threading.active_count() > before
        break
    assert threading.active_count() == before


@pytest.mark.parametrize("augment", ["none", "shift-flip", "crop-flip"])
def test_small_images_are_read_once_and_look_the_same(data, tmp_path, monkeypatch, augment):
    copy = shutil.copytree(data, tmp_path / "data")
    keeping = loader(copy, augment=augment)
    for epoch in range(3):  # batches that are prefetched before the first epoch's end may still read their images
        list(keeping.batches(epoch))
    shutil.rmtree(copy / "shards")
    monkeypatch.setattr(image_reader, "SMALL_SIDE", 0)
    expected = by_sample(loader(data, augment=augment).batches(3))
    torch.testing.assert_close(by_sample(keeping.batches(3)), expected, atol=0, rtol=0)


def test_jitter_left_to_the_device_gives_the_same_pixels(data, monkeypatch):
    options = {"batch_size": 16, "image_size": 16, "augment": "jitter-crop-flip"}
    for_gpu = JobLoader(Dataset(data).samples("train"), torch.device("cuda"), **options)
    monkeypatch.setattr(for_gpu, "_pin_memory", False)  # that would need a GPU
    left, done = next(iter(for_gpu)), next(iter(loader(data, **options)))
    assert not torch.equal(left.image, done.image)
    torch.testing.assert_close(torch.cat([part.jittered().image for part in left.split(3)]), done.image, atol=1, rtol=0)
