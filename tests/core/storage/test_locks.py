"""File systems whose locks do not work. tests/integration/test_object_stores.py has the buckets."""

import errno
import fcntl
import os

import pytest

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_core.storage import locks


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)  # None grants all
def _broken_locks(request, data, monkeypatch):
    def flock(file, operation):
        if request.param:
            raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(locks, "_checked_stores", set())
    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.usefixtures("_broken_locks")
def test_training_and_packing_are_refused_before_they_write(data, tmp_path):
    with pytest.raises(UserError, match=r"Locks do not work in .*run, .* Use a local disk"):
        cbm_jobs.train("baseline", data, tmp_path / "run", {"backbone.name": "small-cnn"}, quiet=True)
    table = data.parent / "source/labels.csv"
    with pytest.raises(UserError, match="Locks do not work"):
        cbm_jobs.pack_table(table, tmp_path / "data", image="image", label="label", **toy.ROLES, quiet=True)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_folder_with_working_locks_passes_and_is_left_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_checked_stores", set())
    locks.check_locks_work(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_lock_that_this_machine_cannot_see_is_refused(tmp_path):
    with locks.locked(tmp_path / "mark"):
        locks.check_lock_is_visible(tmp_path / "mark")
    (tmp_path / "mark").touch()  # the file without its lock, as another node's mount may show it
    with pytest.raises(UserError, match="do not reach"):
        locks.check_lock_is_visible(tmp_path / "mark")
