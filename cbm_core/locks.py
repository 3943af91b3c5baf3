"""One holder at a time: a file lock in a folder, and a lease on S3. Either ends with the process that holds it."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

from filelock import FileLock, Timeout

from cbm_core.errors import CbmError, UserError
from cbm_core.files import Location
from cbm_core.s3_path import S3Path
from cbm_core.s3_requests import Conflict, request

LEASE_SECONDS = 15
RENEWAL_SECONDS = 3


class FolderLock:
    doubt_seconds = 0  # how long a dead holder can seem alive

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, FileLock(path)

    def acquires(self, seconds: float) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(seconds)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        self._lock.release()


class Lease:
    """An object that its holder keeps rewriting. Conditional writes decide between those who want it."""

    doubt_seconds = LEASE_SECONDS + RENEWAL_SECONDS

    def __init__(self, path: S3Path) -> None:
        self.path, self._holder = path, uuid.uuid4().hex
        self._is_over, self._renewer = threading.Event(), threading.Thread(target=self._renew, daemon=True)

    def acquires(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._claims():
            if time.monotonic() >= deadline:
                return False
            time.sleep(1)
        self._renewer.start()
        return True

    def release(self) -> None:
        if self._renewer.ident is not None and not self._is_over.is_set():
            self._is_over.set()
            self._renewer.join()
            with suppress(CbmError, FileNotFoundError):  # it will lapse
                if self.path.read_bytes().decode().startswith(self._holder):
                    self.path.unlink()

    def _claims(self) -> bool:
        try:
            found = request(self.path, lambda s3: s3.get_object(**self.path.address))
        except FileNotFoundError:
            condition = {"IfNoneMatch": "*"}
        else:
            now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])  # the server's clock, too
            is_ours = found["Body"].read().decode(errors="replace").startswith(self._holder)
            if not is_ours and (now - found["LastModified"]).total_seconds() < LEASE_SECONDS:
                return False
            condition = {"IfMatch": found["ETag"]}
        body = f"{self._holder} {time.time()}".encode()
        try:
            request(self.path, lambda s3: s3.put_object(**self.path.address, Body=body, **condition))
        except (Conflict, FileNotFoundError):
            return False
        return True

    def _renew(self) -> None:
        while not self._is_over.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # the holder's own requests report an outage
                self._claims()


def lock_at(path: Location) -> FolderLock | Lease:
    return Lease(path) if isinstance(path, S3Path) else FolderLock(path)


@contextmanager
def locked(path: Location, refusal: str | None = None) -> Iterator[None]:
    """Wait for the lock or, given a `refusal`, raise that if another process has it."""
    lock = lock_at(path)
    while not lock.acquires(lock.doubt_seconds if refusal else 60):
        if refusal:
            raise UserError(refusal)
    try:
        yield
    finally:
        lock.release()
