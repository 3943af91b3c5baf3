"""Google Cloud Storage, through Google's client.

Its S3-compatible protocol is not used, because that accepts only long-lived keys and ignores conditional writes.
"""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.object_store import (
    PART_BYTES,
    REQUESTS_AT_ONCE,
    RETRY_SECONDS,
    Conflict,
    Entry,
    FileStatus,
    ObjectAddress,
    ReadResult,
    TransientError,
    responsive_endpoints,
    with_retries,
)

T = TypeVar("T")
NAME = "Cloud Storage"
ONE_TRY = {"retry": None, "timeout": (5, 30)}  # seconds to connect, and to read
SECONDS_FOR_A_PART = 240  # the client's timeout for connecting also covers sending a whole part


class Gcs:
    """The `ObjectStore` for gs:// URLs. It uses Google's application default credentials."""

    def size(self, path: ObjectAddress) -> int:
        """Return the size of the object at `path`, in bytes."""
        return int(_request(path, lambda blob: blob.reload(**ONE_TRY) or blob.size))

    def entries(self, path: ObjectAddress, prefix: str, nested: bool, page_size: int) -> Iterator[Entry]:
        """Yield the keys that begin with `prefix`. Each page is a request, and is retried by itself."""
        query = {"prefix": prefix, "delimiter": None if nested else "/", "page_size": page_size, "page_token": None}

        def next_page(blob: Any) -> tuple[list[Entry], str | None]:
            page = next((listing := blob.bucket.list_blobs(**query, **ONE_TRY)).pages)
            files = [
                (file.name, FileStatus(file.size, file.generation)) for file in page if not file.name.endswith("/")
            ]
            return [*files, *((folder.rstrip("/"), None) for folder in page.prefixes)], listing.next_page_token

        while True:
            try:
                entries, query["page_token"] = _request(path, next_page)
            except FileNotFoundError:
                raise UserError(f"The bucket of {path} does not exist.") from None
            yield from entries
            if not query["page_token"]:
                return

    def read(self, path: ObjectAddress, start: int, size: int | None) -> ReadResult:
        """Read up to `size` bytes of `path` from byte `start`, with the object's generation as its tag."""
        span = {"start": start, "end": start + size - 1 if size else None} if start or size else {}

        def get(blob: Any) -> ReadResult:
            content = blob.download_as_bytes(**span, checksum=None, **ONE_TRY)  # our files have checksums
            return ReadResult(content, str(blob.generation))  # no age: the client hides the server's time

        try:
            return _request(path, get)
        except Conflict:  # `start` is past the end
            return ReadResult(b"")

    def upload(self, path: ObjectAddress, source: Path, check: Callable[[], None]) -> str | None:
        """Upload the local file `source` to `path`, in parts if it is large. Return the new generation."""

        def send(blob: Any) -> str:
            from google.cloud.storage.retry import DEFAULT_RETRY

            def is_worth_a_retry(error: Exception) -> bool:
                check()
                return bool(DEFAULT_RETRY._predicate(error))

            options = {**ONE_TRY, "timeout": SECONDS_FOR_A_PART}
            if source.stat().st_size > 2 * PART_BYTES:  # the client then sends parts, and retries each one itself
                blob.chunk_size = PART_BYTES
                options["retry"] = DEFAULT_RETRY.with_timeout(RETRY_SECONDS).with_predicate(is_worth_a_retry)
            blob.upload_from_filename(str(source), **options)
            return str(blob.generation)

        return _request(path, send, check)

    def write(self, path: ObjectAddress, content: bytes, replaced_tag: str) -> str | None:
        """Write `content` to `path` if the object's generation is `replaced_tag`, or else raise `Conflict`."""
        options = {"if_generation_match": int(replaced_tag or 0), **ONE_TRY}
        return str(_request(path, lambda blob: blob.upload_from_string(content, **options) or blob.generation))

    def delete(self, path: ObjectAddress, version: str | None, check: Callable[[], None]) -> None:
        """Delete the object at `path`, or only one `version` of it."""
        options = {"generation": version and int(version), **ONE_TRY}
        _request(path, lambda blob: blob.bucket.delete_blob(blob.name, **options), check)


def _request(path: ObjectAddress, action: Callable[[Any], T], check: Callable[[], None] = lambda: None) -> T:
    """Call `action` with the blob at `path`, with retries, and turn Google's errors into clear ones.

    `action` must be safe to repeat. `check` is called before each attempt.
    """
    try:
        from google.cloud.storage.exceptions import DataCorruption
    except ImportError:
        raise UserError("gs:// URLs need Google's client: pip install google-cloud-storage") from None
    from google.api_core.exceptions import GoogleAPICallError, RetryError
    from google.auth.exceptions import GoogleAuthError, TransportError
    from requests import RequestException
    from urllib3.exceptions import HTTPError

    settings = sorted(pair for pair in os.environ.items() if pair[0].startswith(("GOOGLE_", "STORAGE_EMULATOR_")))
    endpoint = os.environ.get("STORAGE_EMULATOR_HOST", NAME)

    def attempt() -> T:
        check()
        try:
            result = action(_cached_client(tuple(settings), os.getpid()).bucket(path.bucket).blob(path.key))
            responsive_endpoints.add(endpoint)
            return result
        except GoogleAPICallError as error:
            responsive_endpoints.add(endpoint)
            _raise_unless_transient(path, int(error.code or 500), error.message)
            raise TransientError(endpoint, error) from None
        except (RequestException, HTTPError, TransportError, DataCorruption) as error:
            raise TransientError(endpoint, error) from None
        except RetryError as error:
            raise CbmError(f"{NAME} has not served {path}: {error}") from None
        except GoogleAuthError as error:
            if getattr(error, "retryable", False):
                raise TransientError(endpoint, error) from None
            raise UserError(
                f"{path} needs credentials. Run `gcloud auth application-default login`, "
                f"or on Kubernetes give the pods a service account with Workload Identity. {error}"
            ) from None

    return with_retries(NAME, path, attempt)


def _raise_unless_transient(url: object, status: int, message: str) -> None:
    """Raise the error that the HTTP `status` stands for. Return if the request is worth repeating."""
    if status == 404 and "specified bucket does not exist" in message:
        raise UserError(f"The bucket of {url} does not exist.")
    if status == 404:
        raise FileNotFoundError(f"{url} is missing.")
    if status in (412, 416):
        raise Conflict
    if status in (401, 403):
        raise UserError(f"{NAME} refuses access to {url}. The account needs roles/storage.objectUser. {message}")
    if status < 500 and status not in (408, 429):
        raise CbmError(f"{NAME} refuses {url}: {message}")


@functools.lru_cache(maxsize=1)
def _cached_client(settings: object, process: int) -> Any:
    """Create a client. The arguments are only the cache's key, so a fork or a changed variable gets a new one."""
    from google.cloud.storage import Client

    client = Client(project=None)
    for adapter in client._http.adapters.values():  # by default, it keeps only ten connections open
        adapter.init_poolmanager(connections=10, maxsize=2 * REQUESTS_AT_ONCE)
    return client
