"""The real FFCV, against the default loader and against FFCV's own."""

import importlib.util
import os
import shutil
import sys
import threading
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import toy
from cbm_core import UserError
from cbm_core.events import ignore_event
from cbm_core.plugins.registry import method_names
from cbm_core.ranks import Ranks, Worker
from cbm_distributed.worker.stage_data import open_loader
from cbm_distributed.worker.training import preflight, train_run
from cbm_shards.format.dataset import Dataset
from cbm_shards.images.augment import random_crops
from cbm_shards.images.image_reader import ImageReader
from cbm_shards.loading.beton import Beton
from cbm_shards.loading.ffcv_library import import_ffcv
from cbm_shards.loading.ffcv_reader import FfcvReader, ensure_beton
from local_ranks import Crash, CrashAt, on_ranks
from servers import skip_or_fail

FFCV = {"loader": "ffcv", **toy.RANDOM_VIEWS}
ALONE = Worker(Ranks(), 2)
needs_ffcv = pytest.mark.integration


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def cache(shared_cache, monkeypatch):
    if importlib.util.find_spec("ffcv") is None:
        skip_or_fail("FFCV is not installed: make install-ffcv")
    monkeypatch.setenv("CBM_CACHE_DIR", str(shared_cache))
    return shared_cache


def loaders(data, config, worker=ALONE, split_of=lambda dataset: dataset.samples("train")):
    dataset = Dataset(data)
    samples = split_of(dataset)
    reader = FfcvReader(ensure_beton(dataset, ALONE), samples, config.crop_fraction)
    return [open_loader(samples, config, worker, True, renderer) for renderer in (None, reader)]


def train_with_cache(cache, *arguments):
    os.environ["CBM_CACHE_DIR"] = str(cache)
    return train_run(*arguments)


def test_asking_for_it_where_it_is_missing_says_how_to_install_it(data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ffcv", None)
    with pytest.raises(UserError, match=r"not installed.*make install-ffcv"):
        preflight(toy.config(settings=FFCV), Dataset(data), tmp_path, ignore_event)


def test_sixteen_bits_are_refused(tmp_path):
    (tmp_path / "source").mkdir()
    Image.fromarray(np.full((9, 9), 40000, np.uint16)).save(tmp_path / "source/0.png")
    rows = [{"image": f"{n}.png", "label": n % 2, "split": "train"} for n in range(4)]
    with pytest.raises(UserError, match="only 8-bit images"):
        preflight(toy.config(settings=FFCV), Dataset(toy.packed(tmp_path, rows, split="split")), tmp_path, ignore_event)


@needs_ffcv
@pytest.mark.parametrize("augment", ["none", "shift-flip", "jitter-crop-flip"])
@pytest.mark.parametrize("rank", [0, 2])
def test_batches_are_the_default_loaders_but_for_the_filter(data, cache, augment, rank):
    config = toy.config(settings={"augment": augment, "batch_size": 14})

    def subset_and_val(dataset):
        return dataset.samples("train").take(np.arange(3, 49)).followed_by(dataset.samples("val"))

    threads = torch.get_num_threads()
    default, ffcv = loaders(data, config, Worker(Ranks(rank, 3), 2), subset_and_val)
    expected, found = list(default.batches(3, start=1)), list(ffcv.batches(3, start=1))  # all kept: none is reused
    assert torch.get_num_threads() == threads
    assert len(found[-1]) == (rank == 0)
    for ours, theirs in zip(expected, found, strict=True):
        torch.testing.assert_close({**vars(theirs), "image": 0}, {**vars(ours), "image": 0}, equal_nan=True)
        torch.testing.assert_close(theirs.image.float().mean((2, 3)), ours.image.float().mean((2, 3)), atol=9, rtol=0)


@needs_ffcv
def test_images_without_a_label_follow_train_though_val_lies_between(tmp_path, cache):
    rows = toy.rich_rows(9, 6, 3)
    toy.write_table(tmp_path / "source", more := [{**row, "image": f"more/{n}.png"} for n, row in enumerate(rows[2:5])])
    data = toy.packed(tmp_path, rows + [{**row, "label": ""} for row in more], **toy.ROLES)

    def both(dataset):
        return dataset.samples("train").followed_by(dataset.unlabelled.samples("train"))

    config = toy.config(settings={"augment": "none"})
    (ours,), (theirs,) = (loader.batches() for loader in loaders(data, config, ALONE, both))
    assert len(ours) == 12
    assert (ours.image.float().mean((2, 3)) - theirs.image.float().mean((2, 3))).abs().max() < 6


@needs_ffcv
def test_every_kind_of_image_shows_its_planned_crop(tmp_path, cache):
    source = tmp_path / "source"
    source.mkdir()
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)).resize((140, 190))
    turned = Image.Exif()
    turned[0x0112] = 6
    kinds = {"a.jpg": "RGB", "grey.jpg": "L", "cmyk.jpg": "CMYK", "grey.png": "L", "alpha.png": "RGBA", "p.png": "P"}
    for name, mode in kinds.items():
        picture.convert(mode).save(source / name)
    picture.save(source / "turned.jpg", exif=turned)
    picture.resize((1200, 900)).save(source / "larger than a page.png")
    rows = [{"image": p.name, "label": n % 2, "split": "train"} for n, p in enumerate(sorted(source.iterdir()))]
    data = toy.packed(tmp_path, rows, split="split")
    (batch,) = loaders(data, toy.config(settings={"augment": "crop-flip"}))[1].batches()

    samples, order = Dataset(data).samples("train"), batch.sample.numpy()
    crops = random_crops(0, 0, order, *samples.upright_sizes(order))
    for sample, (left, top, width, height), image in zip(order, crops, batch.image, strict=True):
        crop = ImageReader(samples, 1).whole(sample)[top : top + height, left : left + width]
        expected = cv2.resize(crop, (16, 16), interpolation=cv2.INTER_AREA).astype(int)
        found = image.permute(1, 2, 0).numpy()
        assert min(np.abs(view - expected).max() for view in (found, found[:, ::-1])) <= 3


@needs_ffcv
def test_the_file_is_written_once_and_ffcvs_own_loader_reads_it(data, cache):
    beton = ensure_beton(Dataset(data), ALONE)
    written = beton.path.stat().st_mtime_ns
    assert ensure_beton(Dataset(data), ALONE).path.stat().st_mtime_ns == written
    ffcv = import_ffcv()
    threads = torch.get_num_threads()
    pipelines = {"image": [ffcv.fields.rgb_image.CenterCropRGBImageDecoder((16, 16), 1)], "crc32": None}
    ((stock,),) = ffcv.Loader(str(beton.path), 60, num_workers=1, pipelines=pipelines)
    torch.set_num_threads(threads)
    FfcvReader(beton, beton.samples, 1).render(np.arange(60), None, ours := np.empty_like(stock))
    assert np.array_equal(ours, stock)


@needs_ffcv
def test_damage_is_an_error_and_leaves_no_thread_or_half_a_file(data, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_CACHE_DIR", str(tmp_path / "cache"))
    copy = shutil.copytree(data, tmp_path / "data")
    threads = set(threading.enumerate())
    shard = copy / "shards/train-000002.tar"
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(UserError, match=r"train-000002\.tar is damaged"):
        ensure_beton(Dataset(copy), ALONE)
    path = Beton(Dataset(data)).path
    assert [file.name for file in path.parent.iterdir()] in ([], ["lock"])

    whole = ensure_beton(Dataset(data), ALONE).path.read_bytes()
    path.write_bytes(whole[:-30])
    assert ensure_beton(Dataset(data), ALONE).path.read_bytes() == whole
    path.write_bytes(whole[: 2**21 + 99] + b"damage" + whole[2**21 + 105 :])
    with pytest.raises(UserError, match=r"images\.beton is damaged"):
        list(loaders(data, toy.config(settings=toy.RANDOM_VIEWS))[1])
    assert set(threading.enumerate()) <= threads


@needs_ffcv
@pytest.mark.parametrize("name", method_names())
def test_every_method_trains_and_is_scored_on_every_row(data, cache, tmp_path, name):
    assert toy.train_here(toy.config(name, {**FFCV, "epochs": 1}), data, tmp_path)["test"]["count"] == 13


@needs_ffcv
def test_two_ranks_write_one_file_and_after_a_crash_reach_the_weights_of_one(data, cache, tmp_path):
    config = toy.config(
        "tram", {**FFCV, **toy.FP32, "backbone.norm": "group", "optimizer.name": "sgd", "select": "last"}
    )
    alone = toy.train_here(config, data, tmp_path / "one")
    with pytest.raises(Crash):
        toy.train_here(config, data, tmp_path / "broken", CrashAt("tram", 6))
    for run, store in {"resumed": "broken/stages", "two": "stages"}.items():
        job = partial(train_with_cache, tmp_path / "cache", config, data, tmp_path / run, tmp_path / store)
        assert [end["test"] for end in on_ranks(2, job)] == [pytest.approx(alone["test"], abs=1e-4)] * 2
        torch.testing.assert_close(toy.weights(tmp_path / run), toy.weights(tmp_path / "one"), atol=1e-5, rtol=1e-4)
    assert len(list(tmp_path.glob("cache/ffcv/*/*.beton"))) == 1


@needs_ffcv
def test_the_file_stays_within_the_caches_volume_where_shards_give_way_to_it(cache, data, tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CBM_CACHE_VOLUME_GB", "0.5")
    (tmp_path / "shards").mkdir()
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(3 * 10**8)
    with pytest.raises(UserError, match=r"0\.0 GB free.*--cache-gb"):
        ensure_beton(Dataset(data), ALONE)
    (tmp_path / "weights").rename(tmp_path / "shards/old.tar")
    assert ensure_beton(Dataset(data), ALONE).path.is_file()
    assert not list(tmp_path.glob("shards/*.tar"))
