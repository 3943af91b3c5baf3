import time

import pytest

from cbm_core.errors import CbmError
from cbm_core.storage import object_store
from cbm_core.storage.object_store import PassingError, patiently


def test_patience_counts_from_the_first_error_however_long_the_transfer_has_run(monkeypatch):
    monkeypatch.setattr(object_store, "FIRST_PATIENCE_SECONDS", 0.1)
    tries = []

    def attempt(errors):
        tries.append(time.sleep(0.2))
        if len(tries) <= errors:
            raise PassingError("server", ConnectionResetError())
        return len(tries)

    assert patiently("S3", "url", lambda: attempt(errors=1)) == 2
    with pytest.raises(CbmError, match="has not served url"):
        patiently("S3", "url", lambda: attempt(errors=99))
