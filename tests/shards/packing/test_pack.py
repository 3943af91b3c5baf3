"""Writing shards: what they hold, and what happens when packing fails."""

import json
import shutil

import numpy as np
import pytest
import webdataset
from PIL import Image

import toy
from cbm_core import UserError
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.table import TableOptions, import_table
from cbm_shards.packing.pack import pack
from local_ranks import CONTEXT


def stock_reader(data, split):
    return webdataset.WebDataset(sorted(map(str, data.glob(f"shards/{split}-*.tar"))), shardshuffle=False)


def test_stock_webdataset_reads_the_original_bytes_and_the_labels(data):
    rows = [row for row in toy.rich_rows() if row["split"] == "train"]
    samples = {json.loads(sample["json"])["image"]: sample for sample in stock_reader(data, "train")}
    assert samples.keys() == {row["image"] for row in rows}
    for row in rows:
        sample = samples[row["image"]]
        assert sample[row["image"][-3:]] == (data.parent / "source" / row["image"]).read_bytes()
        assert json.loads(sample["json"])["label"] == row["label"]
    assert json.loads(samples["train/4.jpg"]["json"])["annotations"] == [
        {
            "label": "green",
            "concepts": {"is_red": 0, "tone": "fresh", "level": None},
            "privileged": {"annotator": annotator, "seconds": 6.0},
        }
        for annotator in "01"
    ]
    image, document = next(iter(stock_reader(data, "test").decode("pil").to_tuple("jpg;png", "json")))
    assert np.asarray(image).mean((0, 1)).argmax() == toy.CLASSES.index(document["label"])


def test_packing_is_reproducible(data, tmp_path):
    assert Dataset(toy.packed(tmp_path, shard_images=10)).manifest == Dataset(data).manifest


def test_a_class_sorted_table_gives_well_mixed_batches(tmp_path):
    rows = [{"image": f"{n:03d}.png", "label": n // 40, "split": "train"} for n in range(400)]
    data = toy.packed(tmp_path, rows, shard_images=40, split="split")
    for shuffle in (True, False):
        assert min(len(b.label.unique()) for b in Loader(data, batch_size=40, image_size=8, shuffle=shuffle)) >= 8


def test_max_side_shrinks_only_larger_images(tmp_path):
    (tmp_path / "source").mkdir()
    Image.new("RGB", (200, 100), "red").save(tmp_path / "source/large.jpg")
    rows = [{"image": name, "label": name, "split": "train"} for name in ("large.jpg", "small.jpg")]
    data = toy.packed(tmp_path, rows, max_side=50, split="split")
    stored = {json.loads(sample["json"])["image"]: sample["jpg"] for sample in stock_reader(data, "train")}
    assert stored["small.jpg"] == (tmp_path / "source/small.jpg").read_bytes()
    assert (50, 25) in Dataset(data).samples("train").index[["width", "height"]].tolist()


def test_every_unreadable_image_is_named_and_nothing_is_left(tmp_path):
    source = toy.source(tmp_path, toy.rich_rows(), split="split")
    faults = {
        "train/0.jpg": ((tmp_path / "train/0.jpg").read_bytes()[:-150], "truncated"),
        "train/1.png": ((tmp_path / "train/1.png").read_bytes()[:-150], ""),
        "val/0.jpg": (b"", "empty"),
        "test/0.jpg": (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        "test/1.png": (b"<html>", "not an image"),
    }
    for name, (content, _) in faults.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match="5 of 73 images") as refusal:
        pack(source, tmp_path / "data")
    for name, (_, cause) in faults.items():
        refusal.match(f"{name}: .*{cause}")
    assert not any((tmp_path / "data").iterdir())


@pytest.mark.full
def test_a_killed_pack_is_not_taken_for_a_finished_one_and_can_be_repeated(data, tmp_path):
    table = data.parent / "source/labels.csv"
    process = CONTEXT.Process(target=toy.die_while_packing, args=(table, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == 9
    with pytest.raises(UserError, match="did not finish"):
        Dataset(tmp_path)
    pack(import_table(table, TableOptions("image", "label", **toy.ROLES)), tmp_path, shard_images=10)
    assert {p.relative_to(tmp_path) for p in tmp_path.rglob("*")} == {p.relative_to(data) for p in data.rglob("*")}


def test_other_peoples_files_are_never_overwritten(data, tmp_path):
    source = toy.source(tmp_path, toy.rich_rows(3, 1, 1), split="split")
    with pytest.raises(UserError, match="not an empty folder"):
        pack(source, tmp_path)
    with pytest.raises(UserError, match="already holds a data set"):
        pack(source, data)


@pytest.mark.parametrize(("damage", "cause"), [("flip", "differs from what was packed"), ("cut", "cut short")])
def test_a_damaged_shard_is_named_by_the_loader_and_by_verify(data, tmp_path, damage, cause):
    shard = shutil.copytree(data, tmp_path / "data") / "shards/train-000002.tar"
    content = bytearray(shard.read_bytes())
    content[700] ^= 1
    shard.write_bytes(content if damage == "flip" else content[:600])
    with pytest.raises(UserError, match=f"train-000002.tar is damaged.*{cause}"):
        list(Loader(tmp_path / "data", image_size=8))
    with pytest.raises(UserError, match=r"train-000002\.tar is damaged"):
        Dataset(tmp_path / "data").verify(checksums=True)
