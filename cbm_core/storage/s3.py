"""Amazon S3 and S3-compatible servers, through boto3."""

import functools
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.object_store import (
    ABSENT,
    PART_BYTES,
    Conflict,
    Entry,
    FileStatus,
    ObjectAddress,
    ReadResult,
    TransientError,
    Unsupported,
    responsive_endpoints,
    with_retries,
)

T = TypeVar("T")
PARTS_AT_ONCE = 8
ACCESS_ERRORS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "AccessDenied", "403")


class S3:
    """The `ObjectStore` for s3:// URLs. Credentials, the region and the endpoint come from boto3's usual sources."""

    def size(self, path: ObjectAddress) -> int:
        """Return the size of the object at `path`, in bytes."""
        head = _request(path, lambda s3: s3.head_object(**_bucket_and_key(path)))
        if "directory" in head.get("ContentType", ""):  # some servers answer for a prefix
            raise FileNotFoundError(f"{path} is a folder.")
        return int(head["ContentLength"])

    def entries(self, path: ObjectAddress, prefix: str, nested: bool, page_size: int) -> Iterator[Entry]:
        """Yield the keys that begin with `prefix`. Each page is a request, and is retried by itself."""
        query = {"Bucket": path.bucket, "Prefix": prefix, "MaxKeys": page_size}
        if not nested:
            query["Delimiter"] = "/"
        while True:
            page = _request(path, lambda s3: s3.list_objects_v2(**query))
            for entry in page.get("Contents", ()):
                if not entry["Key"].endswith("/"):
                    version = zlib.crc32(str(entry.get("ETag") or entry["LastModified"]).encode())
                    yield entry["Key"], FileStatus(entry["Size"], version)
            yield from ((entry["Prefix"].rstrip("/"), None) for entry in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, path: ObjectAddress, start: int, size: int | None) -> ReadResult:
        """Read up to `size` bytes of `path` from byte `start`, with the object's tag and age."""
        span = {"Range": f"bytes={start}-{start + size - 1 if size else ''}"} if start or size else {}

        def get(s3: Any) -> ReadResult:
            found = s3.get_object(**_bucket_and_key(path), **span)
            now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])  # by the server's clock
            return ReadResult(found["Body"].read(), found["ETag"], (now - found["LastModified"]).total_seconds())

        try:
            return _request(path, get)
        except Conflict:  # `start` is past the end
            return ReadResult(b"")

    def upload(self, path: ObjectAddress, source: Path, check: Callable[[], None]) -> str | None:
        """Upload the local file `source` to `path`, in parts if it is large. Return the new version's id."""
        if source.stat().st_size > 2 * PART_BYTES:
            return _version_id(_upload_in_parts(path, source, check))
        return _version_id(
            _request(path, lambda s3: s3.put_object(**_bucket_and_key(path), Body=source.read_bytes()), check)
        )

    def write(self, path: ObjectAddress, content: bytes, replaced_tag: str) -> str | None:
        """Write `content` to `path` if the object's ETag is `replaced_tag`, or else raise `Conflict`."""
        condition = {"IfNoneMatch": "*"} if replaced_tag == ABSENT else {"IfMatch": replaced_tag}
        return _version_id(_request(path, lambda s3: s3.put_object(**_bucket_and_key(path), Body=content, **condition)))

    def delete(self, path: ObjectAddress, version: str | None, check: Callable[[], None]) -> None:
        """Delete the object at `path`, or only one `version` of it."""
        _request(
            path,
            lambda s3: s3.delete_object(**_bucket_and_key(path), **({"VersionId": version} if version else {})),
            check,
        )


def _upload_in_parts(path: ObjectAddress, source: Path, check: Callable[[], None]) -> dict[str, Any]:
    """Upload `source` with boto3's multipart transfer, and return the new object's headers."""
    from boto3.s3.transfer import TransferConfig, create_transfer_manager

    config = TransferConfig(
        multipart_threshold=PART_BYTES,
        multipart_chunksize=PART_BYTES,
        max_concurrency=PARTS_AT_ONCE,
        preferred_transfer_client="classic",
    )
    mark = uuid.uuid4().hex
    # If the answer to the last request is lost, its repetition finds the upload gone. The mark shows if it succeeded.
    with create_transfer_manager(_RetryingClient(path, check), config) as transfers, suppress(FileNotFoundError):
        transfers.upload(str(source), path.bucket, path.key, {"Metadata": {"upload": mark}}).result()
    head: dict[str, Any] = _request(path, lambda s3: s3.head_object(**_bucket_and_key(path)))
    if mark not in head["Metadata"].values():
        raise CbmError(f"S3 lost the upload of {path}, or another process has replaced that file.")
    return head


class _RetryingClient:
    """Stands in for boto3's client in a transfer, so that each request gets the retries and messages of `_request`."""

    def __init__(self, path: ObjectAddress, check: Callable[[], None]) -> None:
        self._path = path
        self._check = check
        self.meta = _current_client().meta
        self.abort_multipart_upload = _current_client().abort_multipart_upload  # the transfer has already given up

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        def send(s3: Any, arguments: dict[str, Any]) -> Any:
            if "Body" in arguments:
                arguments["Body"].seek(0)
            return getattr(s3, operation)(**arguments)

        return lambda **arguments: _request(self._path, lambda s3: send(s3, arguments), self._check)


def _bucket_and_key(path: ObjectAddress) -> dict[str, str]:
    return {"Bucket": path.bucket, "Key": path.key}


def _version_id(response: dict[str, Any]) -> str | None:
    """Return the version's id in S3's `response`, or None if the bucket keeps no versions."""
    return None if response.get("VersionId") == "null" else response.get("VersionId")


def _request(url: object, action: Callable[[Any], T], check: Callable[[], None] = lambda: None) -> T:
    """Call `action` with boto3's client, with retries, and turn boto3's errors into clear ones about `url`.

    `action` must be safe to repeat. `check` is called before each attempt.
    """
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    connection_errors = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        HTTPError,
    )

    def attempt() -> T:
        check()
        endpoint = ""
        try:
            endpoint = (client := _current_client()).meta.endpoint_url
            result = action(client)
            responsive_endpoints.add(endpoint)
            return result
        except exceptions.ClientError as error:
            responsive_endpoints.add(endpoint)
            _raise_unless_transient(url, error.response)
            raise TransientError(endpoint, error) from None
        except connection_errors as error:
            raise TransientError(endpoint, error) from None
        except exceptions.NoCredentialsError:
            raise UserError(
                f"{url} needs credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or on Kubernetes give the pods a service account that has a role."
            ) from None
        except exceptions.BotoCoreError as error:
            raise UserError(f"Cannot use {url}: {error}") from None

    return with_retries("S3", url, attempt)


def _raise_unless_transient(url: object, response: dict[str, Any]) -> None:
    """Raise the error that S3's `response` stands for. Return if the request is worth repeating."""
    code, status = response["Error"].get("Code"), response["ResponseMetadata"].get("HTTPStatusCode", 500)
    if code == "NoSuchBucket":
        raise UserError(f"The bucket of {url} does not exist.")
    if status == 404:
        raise FileNotFoundError(f"{url} is missing.")
    if status in (412, 416) or code == "ConditionalRequestConflict":
        raise Conflict
    if code in ACCESS_ERRORS:
        raise UserError(f"S3 refuses access to {url} ({code}). Check the AWS_* variables, and the bucket's policy.")
    refusal = f"S3 refuses {url}: {code}: {response['Error'].get('Message')}"
    if status == 501 or code == "NotImplemented":
        raise Unsupported(refusal)
    if status == 507 or (status < 500 and status not in (408, 409, 429) and code != "RequestTimeout"):
        raise CbmError(refusal)


def _current_client() -> Any:
    """Return a client for this process and the present AWS_* variables."""
    return _cached_client(tuple(sorted(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))), os.getpid())


@functools.lru_cache(maxsize=1)
def _cached_client(settings: object, process: int) -> Any:
    """Create a client. The arguments are only the cache's key, so a fork or a changed variable gets a new one."""
    import boto3
    from botocore.config import Config

    config = Config(
        retries={"total_max_attempts": 1},
        connect_timeout=5,
        read_timeout=30,
        max_pool_connections=64,
        # Many S3-compatible servers refuse the newer checksums. Our files carry their own.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return boto3.Session().client("s3", config=config)
    except ValueError:
        raise UserError("AWS_ENDPOINT_URL must be a whole URL, such as http://localhost:9000.") from None
