"""Packing deletes only what it wrote."""

import shutil
from contextlib import contextmanager

import pandas as pd
import pytest

import cbm_jobs
from cbm_core import UserError
from cbm_shards.packing import destination
from cbm_shards.packing.destination import lock_destination


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_data_set_that_is_finished_while_we_wait_for_the_lock_is_kept(data, tmp_path, monkeypatch):
    real = destination.locked

    @contextmanager
    def after_another_has_finished(path, refusal):
        shutil.copytree(data, path.parent)
        with real(path, refusal):
            yield

    monkeypatch.setattr(destination, "locked", after_another_has_finished)
    with pytest.raises(UserError, match="already holds a data set"), lock_destination(tmp_path / "out"):
        pass
    assert cbm_jobs.inspect(tmp_path / "out", verify=True)["fingerprint"] == cbm_jobs.inspect(data)["fingerprint"]
    assert not (tmp_path / "out" / "UNFINISHED").exists()


@pytest.mark.parametrize(
    ("mark", "name"),
    [
        ("the labels, that is", None),
        ("", "annotations/ana.json"),
        ("", "annotations/train.parquet"),
        ("", "skipped.csv"),
        ("", "shards/train-000000.tar"),
        ("", "notes.txt"),
    ],
)
def test_a_file_named_unfinished_does_not_allow_deleting_the_users_files(tmp_path, mark, name):
    (tmp_path / "UNFINISHED").write_text(mark)
    for folder in destination.FOLDERS:
        (tmp_path / folder).mkdir()
    if name:
        pd.DataFrame({"image": ["a"]}).to_parquet(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="not an empty folder"), lock_destination(tmp_path):
        pass
    assert contents(tmp_path) == before


def test_our_unfinished_work_is_cleared(data, tmp_path):
    out = shutil.copytree(data, tmp_path / "out")
    (out / "manifest.json").rename(out / "shards" / ".train-000009.tar.0a1b2c3d.partial")
    (out / "UNFINISHED").touch()
    with lock_destination(out):
        assert [path.name for path in out.iterdir()] == ["UNFINISHED"]
