"""Locks between processes: a file lock in a folder, and a lease in a bucket. Both end when their process ends.

A store whose locks do not work is refused, since two commands could then overwrite each other's results.
"""

import fcntl
import math
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.files import Location
from cbm_core.storage.object_path import ObjectPath, lease_checks
from cbm_core.storage.object_store import ABSENT, Conflict, ReadResult, Unsupported

LocationT = TypeVar("LocationT", Path, ObjectPath)
LEASE_SECONDS = 15  # a lease that has not been renewed for this long may be taken over
RENEWAL_SECONDS = 3
RISK = "so two commands could overwrite each other's results there."
BUCKET_ADVICE = "Upgrade the server, or use a folder. If an s3:// URL leads to Google's, use gs:// instead."
FOLDER_ADVICE = (
    "Use a local disk, or mount it with locks (Lustre's option flock, or NFS without nolock and local_lock). "
    "Name a mounted bucket by its s3:// or gs:// URL."
)
LOCK_CONTENT = re.compile(rb"([0-9a-f]{32} [0-9.]+)?")
_checked_stores: set[ObjectPath | int] = set()  # the buckets and devices whose locks are known to work


class FolderLock:
    """A lock on a file in a local or mounted folder. The operating system releases it if the process dies."""

    expiry_seconds = 0  # how long the lock of a dead process can still seem to be held

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path)

    def try_acquire(self, seconds: float) -> bool:
        """Wait up to `seconds` for the lock, and return True if this process now holds it."""
        check_locks_work(self.path.parent)
        try:
            self._lock.acquire(seconds)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        """Release the lock, if this process holds it."""
        self._lock.release()


class Lease:
    """A lock in a bucket: a small object that its holder rewrites every few seconds, on a background thread.

    Conditional writes make sure that only one process can take it. A process that loses its lease, for example in a
    long outage, gets an error at its next write to a bucket.
    """

    expiry_seconds = LEASE_SECONDS + RENEWAL_SECONDS

    def __init__(self, path: ObjectPath) -> None:
        self.path = path
        self._holder = uuid.uuid4().hex.encode()
        self._renewing = threading.Lock()
        self._renewed_at = 0.0
        self._is_lost = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._first_seen: dict[bytes, float] = {}  # when each renewal by another holder was first read

    def try_acquire(self, seconds: float) -> bool:
        """Wait up to `seconds` for the lease, and return True if this process now holds it."""
        check_locks_work(self.path.parent)
        deadline = time.monotonic() + seconds
        while not self._try_claim():
            if time.monotonic() >= deadline:
                return False
            time.sleep(1)
        self._renewer.start()
        lease_checks.append(self._confirm)
        return True

    def release(self) -> None:
        """Stop renewing the lease and delete its object, if this process holds it."""
        if self._renewer.ident is not None and not self._released.is_set():
            self._released.set()
            lease_checks.remove(self._confirm)
            self._renewer.join()
            with suppress(CbmError):  # the lease then expires by itself
                if self._read().content.startswith(self._holder):
                    self.path.unlink(check=self._check_not_lapsed)

    def _check_not_lapsed(self) -> None:
        """Raise if the lease may have expired. After an outage, the object may belong to another process."""
        if time.time() - self._renewed_at > LEASE_SECONDS - RENEWAL_SECONDS:
            raise CbmError(f"The lease {self.path} has lapsed.")

    def _read(self) -> ReadResult:
        """Read the lease's object. A missing object counts as a lease that expired long ago."""
        try:
            return self.path.read()
        except FileNotFoundError:
            return ReadResult(b"", ABSENT, math.inf)

    def _try_claim(self, renew_only: bool = False) -> bool:
        """Renew the lease or, unless `renew_only`, take it if it is free or has expired. Return True on success."""
        found = self._read()
        if not found.content.startswith(self._holder):
            unchanged_for = time.monotonic() - self._first_seen.setdefault(found.content, time.monotonic())
            if renew_only or max(found.least_age, unchanged_for) < LEASE_SECONDS:
                return False
        sent_at = time.time()
        try:
            self.path.write_if(b"%s %f" % (self._holder, sent_at), found.tag)
        except (Conflict, FileNotFoundError):
            return renew_only and self._try_claim(renew_only)  # an earlier attempt may have succeeded unseen
        self._renewed_at = sent_at
        return True

    def _confirm(self, older_than: float = LEASE_SECONDS / 2) -> None:
        """Renew the lease if its last renewal is over `older_than` seconds old. Raise if it has been taken over."""
        while not self._is_lost and time.time() - self._renewed_at > older_than:
            with self._renewing:
                self._is_lost = self._is_lost or not self._try_claim(renew_only=True)
            older_than = LEASE_SECONDS / 2  # the renewal itself may have taken that long
        if self._is_lost:
            raise CbmError(f"This process was out of touch, and another has taken over {self.path.parent}.")

    def _renew(self) -> None:
        """Keep renewing the lease until it is released."""
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # the holder's own requests report an outage
                self._confirm(older_than=0)


def check_locks_work(folder: Location) -> None:
    """Raise a `UserError` unless locks work in `folder`, which is created if needed.

    A process tests each bucket or file system once. That costs about a dozen small requests, or one empty file.
    """
    if isinstance(folder, ObjectPath):
        if folder.root not in _checked_stores and not has_conditional_writes(folder):
            raise UserError(f"{folder.root} does not keep to conditional writes, {RISK} {BUCKET_ADVICE}")
        _checked_stores.add(folder.root)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        device = folder.stat().st_dev
        if device not in _checked_stores and not _has_file_locks(folder):
            raise UserError(f"Locks do not work in {folder}, {RISK} {FOLDER_ADVICE}")
        _checked_stores.add(device)


def check_lock_is_visible(path: Path) -> None:
    """Raise a `UserError` unless this machine sees the lock that another process holds on `path`.

    On some mounts, a lock holds only on the machine that took it.
    """
    if not _is_locked(path):
        raise UserError(f"Locks in {path.parent} do not reach {socket.gethostname()}, {RISK} {FOLDER_ADVICE}")


def _has_file_locks(folder: Path) -> bool:
    """Return True if a test file in `folder` can be locked, and a second lock on it is then refused."""
    path = _probe_path(folder)
    try:
        with path.open("xb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
            return _is_locked(path)
    finally:
        with suppress(OSError):  # it could not be created, and that error says why
            path.unlink()


def _is_locked(path: Path) -> bool:
    """Return True if another open file holds an exclusive lock on `path`."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that two tests do not block each other
        except OSError as error:
            return isinstance(error, BlockingIOError | PermissionError)  # SMB raises PermissionError
    return False


def _probe_path(folder: LocationT) -> LocationT:
    """Return a new hidden path in `folder`, for a test of its locks."""
    return folder / f".conditions-{uuid.uuid4().hex[:8]}"


def has_conditional_writes(folder: ObjectPath) -> bool:
    """Return True if the server of `folder` accepts a write whose condition holds, and refuses the others.

    Some servers ignore the conditions, some reject them, and some never find one true.
    """
    path = _probe_path(folder)

    def is_written(content: bytes, replaced_tag: str) -> bool:
        with suppress(Conflict):  # a retry of a successful write also conflicts, so read it back
            path.write_if(content, replaced_tag)
        return path.is_file() and path.read_bytes() == content

    try:
        if not is_written(b"1", ABSENT) or is_written(b"2", ABSENT):
            return False
        first_tag = path.read().tag
        return is_written(b"3", first_tag) and not is_written(b"4", first_tag)
    except Unsupported:
        return False
    finally:
        path.unlink()


def is_lock_file(path: Location) -> bool:
    """Return True if `path` looks like a lock's file: empty, or holding a lease's holder and time.

    Both forms count in any store, since a folder may have been copied to or from a bucket.
    """
    try:
        return path.is_file() and path.stat().st_size < 64 and bool(LOCK_CONTENT.fullmatch(path.read_bytes()))
    except FileNotFoundError:  # just released
        return False


def lock_at(path: Location) -> FolderLock | Lease:
    """Return the right kind of lock for `path`, not yet acquired."""
    return Lease(path) if isinstance(path, ObjectPath) else FolderLock(path)


@contextmanager
def locked(path: Location, refusal: str | None = None) -> Iterator[None]:
    """Hold the lock at `path` during the block.

    If another process holds it, wait. With a `refusal`, raise a `UserError` with that message instead of waiting.
    """
    lock = lock_at(path)
    while not lock.try_acquire(lock.expiry_seconds if refusal else 60):
        if refusal:
            raise UserError(refusal)
    try:
        yield
    finally:
        lock.release()
