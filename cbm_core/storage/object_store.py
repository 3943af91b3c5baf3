"""The interface that S3 and Google Cloud Storage both implement, and the retries that outlast an outage.

Requests are retried here and not by the clients. boto3 limits its retries by count and by a quota for the whole client,
which several threads use up within a second of an outage. Also, a client would repeat a write after this process has
lost its lease.
"""

import logging
import random
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from cbm_core.errors import CbmError

T = TypeVar("T")
R = TypeVar("R")
REQUESTS_AT_ONCE = 32  # of one process, for small objects
RETRY_SECONDS = 300  # how long a failing request is repeated
FIRST_CONTACT_RETRY_SECONDS = 15  # a server that has never answered is more likely a typo than an outage
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 4
FAILURES_BEFORE_WARNING = 3
PART_BYTES = 2**24  # large files are transferred in parts of this size, so an error repeats only one part
ABSENT = ""  # the tag of an object that does not exist
responsive_endpoints: set[str] = set()  # the servers that have answered this process at least once


class Conflict(Exception):
    """The object is not in the state that the request expects: its tag differs, or the range is past its end."""


class Unsupported(CbmError):
    """The server lacks a feature that the request uses."""


class TransientError(Exception):
    """A request to `endpoint` failed in a way that may pass, such as a timeout or a status of 503."""

    def __init__(self, endpoint: str, cause: Exception) -> None:
        super().__init__(str(cause))
        self.endpoint = endpoint


class ReadResult(NamedTuple):
    """The bytes that were read from an object, and what the server said about that object."""

    content: bytes
    tag: str = ABSENT  # S3's ETag or Google's generation. It changes whenever the content does
    least_age: float = 0  # at least this many seconds have passed since the object was written


class FileStatus(NamedTuple):
    """What a listing says about a file."""

    size: int  # in bytes
    version: int  # it changes whenever the content does


Entry = tuple[str, FileStatus | None]  # a key in a listing, with its status unless it is a folder


class ObjectAddress(Protocol):
    """The bucket and key of an object. `ObjectPath` is one."""

    @property
    def bucket(self) -> str:
        """The bucket's name."""

    @property
    def key(self) -> str:
        """The object's name within the bucket."""


class ObjectStore(Protocol):
    """The operations that `ObjectPath` needs from a cloud's object store.

    A missing object raises `FileNotFoundError`. A write returns the id of the new version, if the bucket may keep old
    versions. `check` raises if the write is no longer allowed. It is called before every attempt, because a lease can
    be lost during an outage.
    """

    def size(self, path: ObjectAddress) -> int:
        """Return the size of the object at `path`, in bytes."""

    def entries(self, path: ObjectAddress, prefix: str, nested: bool, page_size: int) -> Iterator[Entry]:
        """Yield the keys in the bucket of `path` that begin with `prefix`, fetching `page_size` at a time.

        Unless `nested` is true, yield only the files and folders of the next level.
        """

    def read(self, path: ObjectAddress, start: int, size: int | None) -> ReadResult:
        """Read up to `size` bytes of `path` from byte `start`. The content is empty if the object is shorter."""

    def upload(self, path: ObjectAddress, source: Path, check: Callable[[], None]) -> str | None:
        """Upload the local file `source` to `path`, in parts if it is large. Return the new version's id."""

    def write(self, path: ObjectAddress, content: bytes, replaced_tag: str) -> str | None:
        """Write `content` to `path` if the object's tag is `replaced_tag`, or else raise `Conflict`."""

    def delete(self, path: ObjectAddress, version: str | None, check: Callable[[], None]) -> None:
        """Delete the object at `path`, or only one `version` of it."""


def map_requests(request: Callable[[T], R], items: Iterable[T], at_once: int = REQUESTS_AT_ONCE) -> list[R]:
    """Return the result of `request` for each of `items`, with `at_once` calls in flight. An error stops the rest."""
    with ThreadPoolExecutor(at_once, thread_name_prefix="cbm-requests") as threads:
        return list(threads.map(request, items))


def with_retries(store: str, url: object, attempt: Callable[[], T]) -> T:
    """Call `attempt` until it stops raising `TransientError`, with exponential backoff and jitter.

    The time limit counts from the first error, so a slow transfer still gets all of it.

    Args:
        store: The service's name, for messages.
        url: The object's URL, for messages.
        attempt: Makes the request. It must be safe to repeat.

    Returns:
        What `attempt` returns.

    Raises:
        CbmError: The errors lasted longer than `RETRY_SECONDS`, or than `FIRST_CONTACT_RETRY_SECONDS` for a server
            that has never answered.
    """
    failing_since = None
    failures = 0
    while True:
        try:
            return attempt()
        except TransientError as error:
            failing_since = failing_since or time.monotonic()
            limit = RETRY_SECONDS if error.endpoint in responsive_endpoints else FIRST_CONTACT_RETRY_SECONDS
            if time.monotonic() - failing_since > limit:
                raise CbmError(f"{store} has not served {url} for {limit} seconds: {error}") from None
        pause = min(LONGEST_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 2**failures)
        failures += 1
        if failures == FAILURES_BEFORE_WARNING:
            logging.getLogger(__name__).warning("Warning: %s is not serving %s. Trying for %d s.", store, url, limit)
        # The system's generator, so that a retry does not change a seeded run's random numbers.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
