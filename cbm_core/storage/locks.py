"""Locks: a file lock in a folder, and a lease in an object store. Both are released when their process ends.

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
from cbm_core.storage.object_path import ObjectPath, before_writes
from cbm_core.storage.object_store import ABSENT, Conflict, Piece, Unsupported

LocationT = TypeVar("LocationT", Path, ObjectPath)
LEASE_SECONDS = 15
RENEWAL_SECONDS = 3
RISK = "so two commands could overwrite each other's results there."
FOR_A_BUCKET = "Upgrade the server, or use a folder. If an s3:// URL leads to Google's, use gs:// instead."
FOR_A_FOLDER = (
    "Use a local disk, or mount it with locks (Lustre's option flock, or NFS without nolock and local_lock). "
    "Name a mounted bucket by its s3:// or gs:// URL."
)
LOCK_CONTENT = re.compile(rb"([0-9a-f]{32} [0-9.]+)?")
_sound_stores: set[ObjectPath | int] = set()  # the buckets and devices that have passed `check_locks`


class FolderLock:
    doubt_seconds = 0  # how long a dead holder can seem alive

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, FileLock(path)

    def acquires(self, seconds: float) -> bool:
        check_locks(self.path.parent)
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

    def __init__(self, path: ObjectPath) -> None:
        self.path, self._holder = path, uuid.uuid4().hex.encode()
        self._renewing, self._renewed_at, self._is_lost = threading.Lock(), 0.0, False
        self._is_over, self._renewer = threading.Event(), threading.Thread(target=self._renew, daemon=True)
        self._first_seen: dict[bytes, float] = {}  # of another holder's renewals

    def acquires(self, seconds: float) -> bool:
        check_locks(self.path.parent)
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
            with suppress(CbmError):  # it will lapse
                if self._read().content.startswith(self._holder):
                    self.path.unlink(check=self._check_not_lapsed)

    def _check_not_lapsed(self) -> None:
        """After an outage, the object may be a successor's."""
        if time.time() - self._renewed_at > LEASE_SECONDS - RENEWAL_SECONDS:
            raise CbmError(f"The lease {self.path} has lapsed.")

    def _read(self) -> Piece:
        try:
            return self.path.read()
        except FileNotFoundError:
            return Piece(b"", ABSENT, math.inf)

    def _claims(self, only_our_own: bool = False) -> bool:
        found = self._read()
        if not found.content.startswith(self._holder):
            unchanged_for = time.monotonic() - self._first_seen.setdefault(found.content, time.monotonic())
            if only_our_own or max(found.least_age, unchanged_for) < LEASE_SECONDS:
                return False
        sent_at = time.time()
        try:
            self.path.write_if(b"%s %f" % (self._holder, sent_at), found.tag)
        except (Conflict, FileNotFoundError):
            return only_our_own and self._claims(only_our_own)  # an earlier try of ours may have got through
        self._renewed_at = sent_at
        return True

    def _confirm(self, older_than: float = LEASE_SECONDS / 2) -> None:
        """A holder that was cut off, or asleep, may have been given up for dead."""
        while not self._is_lost and time.time() - self._renewed_at > older_than:
            with self._renewing:
                self._is_lost = self._is_lost or not self._claims(only_our_own=True)
            older_than = LEASE_SECONDS / 2  # the renewal itself may have taken that long
        if self._is_lost:
            raise CbmError(f"This process was out of touch, and another has taken over {self.path.parent}.")

    def _renew(self) -> None:
        while not self._is_over.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # the holder's own requests report an outage
                self._confirm(older_than=0)


def check_locks(folder: Location) -> None:
    """Raise unless locks work in `folder`, which is created. A process tests each bucket or file system once."""
    if isinstance(folder, ObjectPath):
        if folder.root not in _sound_stores and not has_conditional_writes(folder):
            raise UserError(f"{folder.root} does not keep to conditional writes, {RISK} {FOR_A_BUCKET}")
        _sound_stores.add(folder.root)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        device = folder.stat().st_dev
        if device not in _sound_stores and not _has_file_locks(folder):
            raise UserError(f"Locks do not work in {folder}, {RISK} {FOR_A_FOLDER}")
        _sound_stores.add(device)


def check_lock_is_seen(path: Path) -> None:
    """Raise unless this machine sees the lock that another holds on `path`. Some mounts lock on one machine only."""
    if not _is_locked(path):
        raise UserError(f"Locks in {path.parent} do not reach {socket.gethostname()}, {RISK} {FOR_A_FOLDER}")


def _has_file_locks(folder: Path) -> bool:
    """Some file systems refuse every lock, and some grant every one."""
    path = _probe_in(folder)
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
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # shared, so that those who look do not see each other
        except OSError as error:
            return isinstance(error, BlockingIOError | PermissionError)  # SMB answers with the second
    return False


def _probe_in(folder: LocationT) -> LocationT:
    return folder / f".conditions-{uuid.uuid4().hex[:8]}"


def has_conditional_writes(folder: ObjectPath) -> bool:
    """Some servers ignore the conditions, some refuse them, and some never find one true."""
    path = _probe_in(folder)

    def is_written(content: bytes, replaced_tag: str) -> bool:
        with suppress(Conflict):  # which a try that is repeated also meets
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


def is_lock(path: Location) -> bool:
    """A file lock is empty, and a lease holds its holder and a time. Either may have been copied to the other store."""
    try:
        return path.is_file() and path.stat().st_size < 64 and bool(LOCK_CONTENT.fullmatch(path.read_bytes()))
    except FileNotFoundError:  # just released
        return False


def lock_at(path: Location) -> FolderLock | Lease:
    return Lease(path) if isinstance(path, ObjectPath) else FolderLock(path)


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
