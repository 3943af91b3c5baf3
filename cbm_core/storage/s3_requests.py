"""Requests to S3: tried again through an outage, and explained when they are refused."""

import functools
import logging
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from cbm_core.errors import CbmError, UserError

T = TypeVar("T")
PATIENCE_SECONDS = 300
FIRST_PATIENCE_SECONDS = 15  # a server that has never answered is more likely a typo than an outage
WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken", "AccessDenied", "403")
_answered: set[str] = set()


class Conflict(Exception):
    """A conditional write found something else there."""


def request(url: object, action: Callable[[Any], T]) -> T:
    """Call `action` with boto3's client. It must be safe to repeat."""
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    settings = tuple(sorted((name, value) for name, value in os.environ.items() if name.startswith("AWS_")))
    started, pause = time.monotonic(), 0.25
    while True:
        try:
            client = _client(settings, os.getpid())
            endpoint = client.meta.endpoint_url
            result = action(client)
            _answered.add(endpoint)
            return result
        except exceptions.ClientError as error:
            _answered.add(endpoint)
            _raise_if_final(url, error.response)
            failure: Exception = error
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.IncompleteReadError,
            HTTPError,
        ) as error:
            failure = error
        except exceptions.NoCredentialsError:
            raise UserError(f"{url} needs credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.") from None
        except exceptions.BotoCoreError as error:
            raise UserError(f"Cannot use {url}: {error}") from None
        patience = PATIENCE_SECONDS if endpoint in _answered else FIRST_PATIENCE_SECONDS
        if time.monotonic() - started > patience:
            raise CbmError(f"S3 has not served {url} for {patience} seconds: {failure}")
        if pause == 1:
            logging.getLogger(__name__).warning("Warning: S3 is not serving %s. Trying for %d s.", url, patience)
        time.sleep(pause)
        pause = min(4, 2 * pause)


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
    if status == 507 or (status < 500 and status not in (408, 409, 429) and code != "RequestTimeout"):
        raise CbmError(f"S3 refuses {url}: {code}: {response['Error'].get('Message')}")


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
