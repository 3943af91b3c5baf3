"""What `pack` and `inspect` say of a data set."""

import io
import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_shards.format import source
from cbm_shards.format.dataset import Dataset
from cbm_shards.packing.pack import pack


def packed(folder, rows, copies=(), **options):
    table = toy.write_table(folder, rows)
    for original, copy in copies:
        shutil.copy(folder / original, folder / copy)
    return cbm_jobs.pack_table(table, folder / "data", image="image", label="label", **options)


def test_missing_values_are_counted(data):
    rows = toy.rich_rows()
    summary = cbm_jobs.inspect(data)
    blanks = {
        role: {name: sum(row[name] == "" for row in rows) for name in toy.ROLES[role]} for role in summary["missing"]
    }
    assert summary["missing"] == blanks
    assert not summary["warnings"]


def test_copies_in_two_splits_are_named(tmp_path):
    """Earlier releases packed such copies, and a published data set keeps them."""
    found = toy.source(tmp_path, toy.rich_rows(9, 3, 3), split="split")
    for original, copy in [("train/1.png", "test/1.png"), ("train/3.png", "train/5.png")]:
        shutil.copy(tmp_path / original, tmp_path / copy)
    pack(found, tmp_path / "data")
    (warning,) = cbm_jobs.inspect(tmp_path / "data")["warnings"]
    assert "Sets of them: 1." in warning
    assert warning.endswith("train/1.png (train) = test/1.png (test).")


@pytest.mark.parametrize("group", ["none", "patient"])
def test_a_drawn_split_keeps_copies_together(tmp_path, capsys, group):
    rows = [{"image": f"{n}.png", "label": toy.CLASSES[n % 3], "patient": n // 2} for n in range(60)]
    copies = [(f"{n}.png", f"{n + 30}.png") for n in range(0, 30, 3)]
    assert not packed(tmp_path, rows, copies, group=group)["warnings"]
    assert "Sets of them: 10," in capsys.readouterr().err
    dataset = Dataset(tmp_path / "data")
    split_of = {name: split for split in dataset.manifest.splits for name in dataset.image_names(split).to_pylist()}
    together = copies + [(f"{n}.png", f"{n + 1}.png") for n in range(0, 60, 2) if group == "patient"]
    assert all(split_of[one] == split_of[other] for one, other in together)
    assert len(split_of) == 60


def test_constants_and_free_text_are_warned_of(tmp_path):
    rows = [
        {**row, "lit": 1 if n % 2 else "", "note": f"seen on day {n}", "worker": f"w{n}"}
        for n, row in enumerate(toy.rich_rows())
    ]
    constant, text = packed(tmp_path, rows, concepts=["lit", "note", "tone"], privileged="worker")["warnings"]
    assert constant.endswith("one: lit.")
    assert "free text, since few values repeat: note." in text


def test_a_concept_of_too_many_categories_is_refused(tmp_path):
    rows = [{"image": "1.png", "label": "ab"[n % 2], "split": "train", "x": f"n{n}x"} for n in range(10_001)]
    with pytest.raises(UserError, match=f"x has 10,001 different values, and the limit is {source.MOST_CATEGORIES:,}"):
        packed(tmp_path, rows, split="split", concepts="*")
    assert not (tmp_path / "data").exists()


def test_pngs_that_only_share_their_size_and_crc_are_not_copies(tmp_path):
    random = np.random.default_rng(0)
    seen = {}
    while True:
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(buffer := io.BytesIO(), "PNG")
        content = buffer.getvalue()
        if (earlier := seen.setdefault((len(content), zlib.crc32(content)), content)) != content:
            break
    (tmp_path / "a.png").write_bytes(earlier)
    (tmp_path / "b.png").write_bytes(content)
    rows = [{"image": "a.png", "label": "x", "split": "train"}, {"image": "b.png", "label": "y", "split": "test"}]
    assert not packed(tmp_path, rows, split="split")["warnings"]
