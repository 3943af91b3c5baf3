"""Limits the bytes that the server holds for requests and responses, and the time for which a client can hold them.

A request counts with the bytes that have arrived, and not with those that it announces. When there is no room, clients
that have stalled lose their place first. So they cannot shut out the others.
"""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

T = TypeVar("T")
MOST_REQUESTS = 128  # that have arrived whole, and are not answered yet
HELD_BYTES = 100_000_000  # of all requests and responses together
CONNECTION_BYTES = 2**16  # what a request is taken to need before any of its body has come
# A client has stalled if it has not moved this many bytes in this time.
STEP_BYTES = 2**16
STEP_SECONDS = 1
BUSY = "The server is busy. Try again."


def error_response(status: int, detail: str) -> JSONResponse:
    """Return an error with this HTTP status."""
    return JSONResponse({"detail": detail}, status, _headers_of(status))


def _headers_of(status: int) -> dict[str, str] | None:
    """A 503 tells the client when to try again, and a 408 ends the connection."""
    return {503: {"Retry-After": "1"}, 408: {"Connection": "close"}}.get(status)


class _Transfer:
    """One request's upload and download, each of which has `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.held_bytes = 0
        self._seconds = seconds
        self._timeout: asyncio.Timeout | None = None  # while it waits for the client
        self.start_clock()

    def start_clock(self) -> None:
        """Begin the upload or the download."""
        self._step_started = time.monotonic()
        self._deadline = self._step_started + self._seconds
        self._bytes_in_step = 0

    def count(self, size: int) -> None:
        """Note that the client has sent or taken `size` bytes."""
        self._bytes_in_step += size
        if self._bytes_in_step >= STEP_BYTES:
            self._step_started, self._bytes_in_step = time.monotonic(), 0

    @property
    def has_stalled(self) -> bool:
        """Whether it is waiting for a client that moves next to nothing."""
        is_waiting = self._timeout is not None and not self._timeout.expired()
        return is_waiting and time.monotonic() - self._step_started > STEP_SECONDS

    def end(self) -> None:
        """End the time of a transfer that has stalled."""
        assert self._timeout is not None
        self._timeout.reschedule(0)
        self._timeout = None
        self._deadline = 0

    async def wait_for_client(self, step: Awaitable[T]) -> T:
        """Return the result of `step`, or raise `TimeoutError` when the time is up."""
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()) as self._timeout:
                return await step
        finally:
            self._timeout = None


class RequestLimits:
    """Middleware that refuses a request that is too large or too slow, or for which there is no room.

    Args:
        app: The application.
        most_bytes: The size of the largest request.
        seconds: The time for an upload, and again for the download of its response.
    """

    def __init__(self, app: ASGIApp, most_bytes: int, seconds: float) -> None:
        self.app = RequestBodyLimitMiddleware(app, most_bytes)  # it stops a large body that does not state its length
        self.most_bytes = most_bytes
        self.seconds = seconds
        self._total_bytes = self._free_bytes = max(HELD_BYTES, 2 * most_bytes)
        self._transfers: set[_Transfer] = set()
        self._unanswered: set[_Transfer] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request to the application, or refuse it."""
        if scope["type"] != "http" or scope["method"] != "POST":  # a busy server is still healthy
            await self.app(scope, receive, send)
            return
        transfer = _Transfer(self.seconds)
        if (size := int(Headers(scope=scope).get("content-length", 0))) > self.most_bytes:
            text = f"The request has {size:,} bytes, and the limit is {self.most_bytes:,}."
            await error_response(413, f"{text} Send fewer or smaller images.")(scope, receive, send)
        elif len(self._unanswered) >= MOST_REQUESTS or not self._hold(transfer, CONNECTION_BYTES):
            await error_response(503, BUSY)(scope, receive, send)
        else:
            self._transfers.add(transfer)
            try:
                await self._answer(transfer, scope, receive, send)
            finally:
                self._hold(transfer, 0)
                self._transfers.discard(transfer)
                self._unanswered.discard(transfer)

    def _hold(self, transfer: _Transfer, size: int) -> bool:
        """Let `transfer` hold `size` bytes in all. Return False if there is no room, even without stalled clients."""
        more = size - transfer.held_bytes
        if more > self._free_bytes:
            stalled = [other for other in self._transfers if other.has_stalled]
            for other in sorted(stalled, key=lambda other: -other.held_bytes):
                if more > self._free_bytes:
                    self._hold(other, 0)
                    other.end()
        if more > self._free_bytes:
            return False
        self._free_bytes -= more
        transfer.held_bytes = size
        return True

    async def _answer(self, transfer: _Transfer, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the application on a request that has been let in, and send its response."""
        uploaded = 0
        response: list[Message] = []

        async def receive_upload() -> Message:
            nonlocal uploaded
            try:
                message = await transfer.wait_for_client(receive())
            except TimeoutError:
                text = f"The upload has stalled, or has taken over {self.seconds:g} seconds."
                raise HTTPException(408, text, _headers_of(408)) from None
            size = len(message.get("body", b""))
            transfer.count(size)
            uploaded += size
            is_whole = not message.get("more_body")
            is_one_too_many = is_whole and len(self._unanswered) >= MOST_REQUESTS
            if is_one_too_many or not self._hold(transfer, CONNECTION_BYTES + uploaded):
                raise HTTPException(503, BUSY, _headers_of(503))
            if is_whole:
                self._unanswered.add(transfer)
            return message

        async def keep_response(message: Message) -> None:
            response.append(message)

        await self.app(scope, receive_upload, keep_response)
        self._unanswered.discard(transfer)
        size = sum(len(message.get("body", b"")) for message in response)
        if size > STEP_BYTES and not self._hold(transfer, min(size, self._total_bytes)):
            await error_response(503, BUSY)(scope, receive, send)
            return
        transfer.start_clock()
        with suppress(TimeoutError):  # the web server then closes the connection
            for message in response:
                await _send_in_steps(message, transfer, send)


async def _send_in_steps(message: Message, transfer: _Transfer, send: Send) -> None:
    """Send a `message` no faster than the client reads it. The web server would keep all of it, for any time."""
    body = message.get("body", b"")
    starts = range(0, len(body), STEP_BYTES)
    if len(starts) < 2:
        await transfer.wait_for_client(send(message))
        return
    for start in starts:
        has_more = start != starts[-1] or message.get("more_body", False)
        await transfer.wait_for_client(
            send({**message, "body": body[start : start + STEP_BYTES], "more_body": has_more})
        )
        transfer.count(STEP_BYTES)
