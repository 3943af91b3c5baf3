"""Packing in tasks: on several ranks, and again after an interruption. The data set must always be the same."""

import os
import shutil
from functools import partial

import pytest
from PIL import Image

from cbm_core import UserError
from cbm_shards.format.dataset import Dataset
from cbm_shards.packing.input_images import ImagesInFolder
from local_ranks import CONTEXT, on_ranks
from small_packing import die_after_reading, files_of, in_small_tasks, pack_on_ranks, pack_toy

IMAGES = 73


@pytest.fixture(autouse=True)
def _small_tasks():
    with in_small_tasks():
        yield


@pytest.fixture
def table(data, tmp_path):
    return shutil.copytree(data.parent / "source", tmp_path / "source") / "labels.csv"


@pytest.fixture
def reads(monkeypatch):
    """The names that are read. If the list's first item is a number, there is a Ctrl-C after that many."""
    names = []
    read = ImagesInFolder.__call__

    def counting(images, name):
        if names and isinstance(names[0], int) and len(names) > names[0]:
            raise KeyboardInterrupt
        names.append(name)
        return read(images, name)

    monkeypatch.setattr(ImagesInFolder, "__call__", counting)
    return names


def interrupt(table, out, reads, after, **options):
    reads[:] = [after]
    with pytest.raises(KeyboardInterrupt):
        pack_toy(table, out, **options)
    reads.clear()
    with pytest.raises(UserError, match="did not finish"):
        Dataset(out)


@pytest.mark.parametrize(("after", "left"), [(25, 2 * IMAGES - 20), (IMAGES + 25, IMAGES - 20)])
def test_a_resume_repeats_only_the_task_that_was_interrupted(data, table, tmp_path, reads, after, left):
    interrupt(table, tmp_path / "out", reads, after)
    pack_toy(table, tmp_path / "out")
    assert len(reads) == left
    assert files_of(tmp_path / "out") == files_of(data)


@pytest.mark.parametrize("change", ["image", "label", "seed", "max_side", "result", "shard", "cut"])
def test_a_resume_uses_nothing_that_has_changed(table, tmp_path, reads, change):
    out = tmp_path / "out"
    interrupt(table, out, reads, 2 * IMAGES - 1)
    if change == "image":
        Image.new("RGB", (20, 20)).save(table.parent / "train/1.png")
    elif change == "label":
        table.write_text(table.read_text().replace("train/1.png,green", "train/1.png,blue"))
    elif change == "result":
        for path in out.glob("progress/*"):
            path.write_bytes(path.read_bytes()[:-9])
    elif change == "shard":
        (out / "shards/train-000001.tar").unlink()
    elif change == "cut":
        os.truncate(out / "shards/train-000001.tar", 2000)
    options = {change: 12} if change in ("seed", "max_side") else {}
    pack_toy(table, out, **options)
    pack_toy(table, tmp_path / "at-once", **options)
    assert files_of(out) == files_of(tmp_path / "at-once")


def test_the_shards_of_other_settings_are_never_taken_for_the_first_ones(data, table, tmp_path, reads):
    interrupt(table, tmp_path / "out", reads, 2 * IMAGES - 1)
    interrupt(table, tmp_path / "out", reads, 25, seed=1)
    pack_toy(table, tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(data)


def test_after_a_damaged_image_is_fixed_only_its_two_tasks_are_repeated(data, table, tmp_path, reads):
    image = table.parent / "train/1.png"
    content = image.read_bytes()
    image.write_bytes(b"<html>")
    with pytest.raises(UserError, match=r"(?s)1 of 73 images cannot be read.*train/1.png: it is not an image"):
        pack_toy(table, tmp_path / "out")
    image.write_bytes(content)
    reads.clear()
    pack_toy(table, tmp_path / "out")
    assert len(reads) <= 20
    assert files_of(tmp_path / "out") == files_of(data)


def test_three_ranks_finish_what_a_killed_process_began(data, table, tmp_path):
    process = CONTEXT.Process(target=die_after_reading, args=(table, tmp_path / "out", 15))
    process.start()
    process.join()
    assert process.exitcode == 9
    reads_by_rank = on_ranks(3, partial(pack_on_ranks, table, tmp_path / "out"))
    assert sum(reads_by_rank) == 2 * IMAGES - 10
    assert min(reads_by_rank) > 30
    assert files_of(tmp_path / "out") == files_of(data)
