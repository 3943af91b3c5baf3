"""Locks: a file lock in a folder, and a lease on S3. Both are released when their process ends."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

from filelock import FileLock, Timeout

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.files import Location
from cbm_core.storage.s3_path import S3Path, before_writes
from cbm_core.storage.s3_requests import Conflict, request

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
        self._renewing, self._renewed_at, self._is_lost = threading.Lock(), 0.0, False
        self._is_over, self._renewer = threading.Event(), threading.Thread(target=self._renew, daemon=True)

    def acquires(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._claims():
            if time.monotonic() >= deadline:
                return False
            time.sleep(1)
        self._renewer.start()
        before_writes.append(self._confirm)
        return True

    def release(self) -> None:
        if self._renewer.ident is not None and not self._is_over.is_set():
            self._is_over.set()
            before_writes.remove(self._confirm)
            self._renewer.join()
            with suppress(CbmError, FileNotFoundError):  # it will lapse
                if self.path.read_bytes().decode().startswith(self._holder):
                    request(self.path, lambda s3: s3.delete_object(**self.path.address))

    def _claims(self, only_our_own: bool = False) -> bool:
        try:
            found = request(self.path, lambda s3: s3.get_object(**self.path.address))
        except FileNotFoundError:
            if only_our_own:
                return False
            condition = {"IfNoneMatch": "*"}
        else:
            now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])  # the server's clock, too
            is_ours = found["Body"].read().decode(errors="replace").startswith(self._holder)
            if not is_ours and (only_our_own or (now - found["LastModified"]).total_seconds() < LEASE_SECONDS):
                return False
            condition = {"IfMatch": found["ETag"]}
        body, sent_at = f"{self._holder} {time.time()}".encode(), time.time()
        try:
            request(self.path, lambda s3: s3.put_object(**self.path.address, Body=body, **condition))
        except (Conflict, FileNotFoundError):
            return only_our_own and self._claims(only_our_own)  # an earlier try of ours may have got through
        self._renewed_at = sent_at
        return True

    def _confirm(self, older_than: float = LEASE_SECONDS / 2) -> None:
        """A holder that was cut off, or asleep, may have been given up for dead."""
        if time.time() - self._renewed_at > older_than:
            with self._renewing:
                self._is_lost = self._is_lost or not self._claims(only_our_own=True)
        if self._is_lost:
            raise CbmError(f"This process was out of touch, and another has taken over {self.path.parent}.")

    def _renew(self) -> None:
        while not self._is_over.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # the holder's own requests report an outage
                self._confirm(older_than=0)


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
