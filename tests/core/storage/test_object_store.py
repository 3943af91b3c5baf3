"""Retries of requests to a bucket. tests/integration/test_object_stores.py has real servers."""

import random
import time

import pytest

from cbm_core.errors import CbmError
from cbm_core.storage import object_store
from cbm_core.storage.object_store import TransientError, with_retries


def test_the_time_limit_counts_from_the_first_error_however_long_the_transfer_has_run(monkeypatch):
    monkeypatch.setattr(object_store, "FIRST_CONTACT_RETRY_SECONDS", 0.1)
    tries = []

    def attempt(errors):
        time.sleep(0.2)
        tries.append(errors)
        if len(tries) <= errors:
            raise TransientError("server", ConnectionResetError())
        return len(tries)

    assert with_retries("S3", "url", lambda: attempt(errors=1)) == 2
    with pytest.raises(CbmError, match="has not served url"):
        with_retries("S3", "url", lambda: attempt(errors=99))


def test_pauses_grow_to_a_limit_and_differ_without_using_the_global_generator(monkeypatch):
    pauses = []
    monkeypatch.setattr(object_store.time, "sleep", pauses.append)
    state = random.getstate()

    def attempt():
        if len(pauses) < 8:
            raise TransientError("server", ConnectionResetError())

    with_retries("S3", "url", attempt)
    for pause, longest in zip(pauses, [0.25, 0.5, 1, 2, 4, 4, 4, 4], strict=True):
        assert longest / 2 <= pause <= longest
    assert len(set(pauses)) == 8
    assert random.getstate() == state
