"""Amazon's S3 and the servers that speak its protocol, through boto3."""

import functools
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

from cbm_core.errors import CbmError, UserError
from cbm_core.storage.object_store import (
    ABSENT,
    PART_BYTES,
    Address,
    Conflict,
    PassingError,
    Piece,
    Unsupported,
    answered,
    patiently,
)

T = TypeVar("T")
MOST_PARTS, PARTS_AT_ONCE = 10_000, 8
WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "AccessDenied", "403")


class S3:
    def size(self, path: Address) -> int:
        head = _request(path, lambda s3: s3.head_object(**_at(path)))
        if "directory" in head.get("ContentType", ""):  # some servers answer for a prefix
            raise FileNotFoundError(f"{path} is a folder.")
        return int(head["ContentLength"])

    def keys(self, path: Address, prefix: str, nested: bool, page_size: int) -> Iterator[str]:
        query = {"Bucket": path.bucket, "Prefix": prefix, "MaxKeys": page_size} | ({} if nested else {"Delimiter": "/"})
        while True:
            page = _request(path, lambda s3: s3.list_objects_v2(**query))
            yield from (entry["Key"] for entry in page.get("Contents", ()) if not entry["Key"].endswith("/"))
            yield from (entry["Prefix"].rstrip("/") for entry in page.get("CommonPrefixes", ()))
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def read(self, path: Address, start: int, size: int | None) -> Piece:
        span = {"Range": f"bytes={start}-{start + size - 1 if size else ''}"} if start or size else {}

        def get(s3: Any) -> Piece:
            found = s3.get_object(**_at(path), **span)
            now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])  # the server's clock, too
            return Piece(found["Body"].read(), found["ETag"], (now - found["LastModified"]).total_seconds())

        try:
            return _request(path, get)
        except Conflict:
            return Piece(b"")

    def upload(self, path: Address, source: Path, check: Callable[[], None]) -> str | None:
        if source.stat().st_size > 2 * PART_BYTES:
            return _version(_upload_in_parts(path, source, check))
        return _version(_request(path, lambda s3: s3.put_object(**_at(path), Body=source.read_bytes()), check))

    def write(self, path: Address, content: bytes, replaced_tag: str) -> str | None:
        condition = {"IfNoneMatch": "*"} if replaced_tag == ABSENT else {"IfMatch": replaced_tag}
        return _version(_request(path, lambda s3: s3.put_object(**_at(path), Body=content, **condition)))

    def delete(self, path: Address, version: str | None, check: Callable[[], None]) -> None:
        _request(path, lambda s3: s3.delete_object(**_at(path), **({"VersionId": version} if version else {})), check)


def _upload_in_parts(path: Address, source: Path, check: Callable[[], None]) -> dict[str, Any]:
    """Each part is a request with patience of its own. boto3's own transfer starts again after an error."""
    size, mark = source.stat().st_size, {"upload": uuid.uuid4().hex}
    part_size = max(PART_BYTES, -(-size // MOST_PARTS))
    created = _request(path, lambda s3: s3.create_multipart_upload(**_at(path), Metadata=mark), check)
    upload = {**_at(path), "UploadId": created["UploadId"]}

    def send(number: int) -> dict[str, object]:
        with source.open("rb") as file:
            file.seek((number - 1) * part_size)
            content = file.read(part_size)
        sent = _request(path, lambda s3: s3.upload_part(**upload, PartNumber=number, Body=content))
        return {"PartNumber": number, "ETag": sent["ETag"]}

    try:
        with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
            parts = {"Parts": list(pool.map(send, range(1, -(-size // part_size) + 1)))}
        try:
            return dict(_request(path, lambda s3: s3.complete_multipart_upload(**upload, MultipartUpload=parts), check))
        except FileNotFoundError:  # an earlier try may have got through, and its answer been lost
            head: dict[str, Any] = _request(path, lambda s3: s3.head_object(**_at(path)))
            if mark["upload"] not in head["Metadata"].values():
                raise
            return head
    except BaseException:
        with suppress(Exception):  # or the parts would stay, unseen and paid for
            _current_client().abort_multipart_upload(**upload)
        raise


def _at(path: Address) -> dict[str, str]:
    return {"Bucket": path.bucket, "Key": path.key}


def _version(response: dict[str, Any]) -> str | None:
    return None if response.get("VersionId") == "null" else response.get("VersionId")


def _request(url: object, action: Callable[[Any], T], check: Callable[[], None] = lambda: None) -> T:
    """Call `action` with boto3's client. It must be safe to repeat."""
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError

    def attempt() -> T:
        check()
        endpoint = ""
        try:
            endpoint = (client := _current_client()).meta.endpoint_url
            result = action(client)
            answered.add(endpoint)
            return result
        except exceptions.ClientError as error:
            answered.add(endpoint)
            _raise_if_final(url, error.response)
            raise PassingError(endpoint, error) from None
        except broken as error:
            raise PassingError(endpoint, error) from None
        except exceptions.NoCredentialsError:
            raise UserError(
                f"{url} needs credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or on Kubernetes give the pods a service account that has a role."
            ) from None
        except exceptions.BotoCoreError as error:
            raise UserError(f"Cannot use {url}: {error}") from None

    return patiently("S3", url, attempt)


def _raise_if_final(url: object, response: dict[str, Any]) -> None:
    code, status = response["Error"].get("Code"), response["ResponseMetadata"].get("HTTPStatusCode", 500)
    if code == "NoSuchBucket":
        raise UserError(f"The bucket of {url} does not exist.")
    if status == 404:
        raise FileNotFoundError(f"{url} is missing.")
    if status in (412, 416) or code == "ConditionalRequestConflict":
        raise Conflict
    if code in WRONG_KEYS:
        raise UserError(f"S3 refuses access to {url} ({code}). Check the AWS_* variables, and the bucket's policy.")
    refusal = f"S3 refuses {url}: {code}: {response['Error'].get('Message')}"
    if status == 501 or code == "NotImplemented":
        raise Unsupported(refusal)
    if status == 507 or (status < 500 and status not in (408, 409, 429) and code != "RequestTimeout"):
        raise CbmError(refusal)


def _current_client() -> Any:
    return _client(tuple(sorted(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))), os.getpid())


@functools.lru_cache(maxsize=1)
def _client(settings: object, process: int) -> Any:
    """A new one when the environment changes, and after a fork."""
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
