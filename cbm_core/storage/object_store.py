"""What we need of a cloud's object store, and how its requests are tried again through an outage."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from cbm_core.errors import CbmError

T = TypeVar("T")
PATIENCE_SECONDS = 300
FIRST_PATIENCE_SECONDS = 15  # a server that has never answered is more likely a typo than an outage
PART_BYTES = 2**24  # of a transfer, and so the most that one error wastes
ABSENT = ""  # the tag of an object that does not exist
answered: set[str] = set()  # endpoints


class Conflict(Exception):
    """A conditional write found something else there."""


class Unsupported(CbmError):
    """The server lacks a feature that the request uses."""


class PassingError(Exception):
    def __init__(self, endpoint: str, cause: Exception) -> None:
        super().__init__(str(cause))
        self.endpoint = endpoint


class Piece(NamedTuple):
    content: bytes
    tag: str = ABSENT  # it changes whenever the content does
    least_age: float = 0  # in seconds since the object was written


class Address(Protocol):
    @property
    def bucket(self) -> str: ...

    @property
    def key(self) -> str: ...


class ObjectStore(Protocol):
    """A missing object raises FileNotFoundError. A write returns its version, if the bucket may keep old ones.

    `check` is called before each try of a write, since an outage is when a lock is lost.
    """

    def size(self, path: Address) -> int: ...

    def keys(self, path: Address, prefix: str, nested: bool, page_size: int) -> Iterator[str]:
        """Unless `nested`, those of the next level only, with its folders."""

    def read(self, path: Address, start: int, size: int | None) -> Piece:
        """Empty if the object ends before `start`."""

    def upload(self, path: Address, source: Path, check: Callable[[], None]) -> str | None: ...

    def write(self, path: Address, content: bytes, replaced_tag: str) -> str | None:
        """Raise Conflict unless the object has that tag."""

    def delete(self, path: Address, version: str | None, check: Callable[[], None]) -> None: ...


def patiently(store: str, url: object, attempt: Callable[[], T]) -> T:
    """The patience counts from the first error, so a slow transfer has all of it."""
    failing_since, pause = None, 0.25
    while True:
        try:
            return attempt()
        except PassingError as error:
            failing_since = failing_since or time.monotonic()
            patience = PATIENCE_SECONDS if error.endpoint in answered else FIRST_PATIENCE_SECONDS
            if time.monotonic() - failing_since > patience:
                raise CbmError(f"{store} has not served {url} for {patience} seconds: {error}") from None
        if pause == 1:
            logging.getLogger(__name__).warning("Warning: %s is not serving %s. Trying for %d s.", store, url, patience)
        time.sleep(pause)
        pause = min(4, 2 * pause)
