"""The server's budgets of memory and time, with clients that are coroutines."""

import asyncio
import io
import os
from pathlib import Path

import numpy as np
import pytest
from fastapi import FastAPI, Request, Response
from PIL import Image

from cbm_core.allocator import release_freed_memory
from cbm_core.images import resizing, strips
from cbm_core.images.inputs import model_input, read_pixels
from cbm_core.images.uploads import check_upload
from cbm_jobs.prediction import request_limits
from cbm_jobs.prediction.memory_budget import MemoryBudget
from cbm_jobs.prediction.request_limits import RequestLimits

MB = 10**6


@pytest.fixture
def server(monkeypatch):
    """Has room for two requests of 1 MB and a little more. It answers with as many bytes as the path says."""
    monkeypatch.setattr(request_limits, "HELD_BYTES", 2.5 * MB)
    monkeypatch.setattr(request_limits, "STEP_SECONDS", 0.1)
    app = FastAPI()
    app.add_middleware(RequestLimits, most_bytes=MB, seconds=30)
    app.state.may_answer = asyncio.Event()

    @app.post("/{size}")
    async def answer(request: Request, size: int):
        await request.body()
        await app.state.may_answer.wait()
        return Response(bytes(size))

    return app


def client(app, sends, stalls=False, wants=1, reads=True):
    """Start a request. The task gives the response's status, and how many bytes of it were read."""
    body = [{"type": "http.request", "body": bytes(sends), "more_body": stalls}]
    messages = []

    async def receive():
        return body.pop() if body else await asyncio.Future()

    async def send(message):
        messages.append(message if reads or not messages else await asyncio.Future())

    async def run():
        await app(
            {"type": "http", "method": "POST", "path": f"/{wants}", "headers": [], "query_string": b""}, receive, send
        )
        return messages[0]["status"], sum(len(message.get("body", b"")) for message in messages)

    return asyncio.create_task(run())


def test_a_stalled_upload_loses_its_place_only_when_that_is_needed(server):
    async def main():
        server.state.may_answer.set()
        larger, smaller = client(server, MB, stalls=True), client(server, MB - 1, stalls=True)
        await asyncio.sleep(0.3)
        assert await client(server, 1000) == (200, 1)
        assert not larger.done()
        assert await client(server, MB) == (200, 1)
        assert (await larger)[0] == 408
        assert not smaller.done()

    asyncio.run(main())


def test_a_client_that_does_not_read_its_response_loses_its_place(server):
    async def main():
        server.state.may_answer.set()
        deaf = client(server, 1, wants=2 * MB, reads=False)
        await asyncio.sleep(0.3)
        assert await client(server, MB, wants=MB + 1) == (200, MB + 1)
        assert await deaf == (200, 0)

    asyncio.run(main())


@pytest.mark.parametrize(("size", "count"), [(MB, 2), (1, 5)])
def test_a_full_server_refuses_and_keeps_the_requests_that_it_has(server, monkeypatch, size, count):
    monkeypatch.setattr(request_limits, "MOST_REQUESTS", 5)

    async def main():
        waiting = [client(server, size) for _ in range(count)]
        await asyncio.sleep(0.3)
        assert (await client(server, size))[0] == 503
        server.state.may_answer.set()
        assert await asyncio.gather(*waiting) == [(200, 1)] * count
        assert await client(server, size) == (200, 1)

    asyncio.run(main())


def test_a_budget_is_never_exceeded_and_a_large_task_keeps_its_turn():
    running, seen = set(), []

    async def task(budget, name, size):
        async with budget.reserved(size):
            running.add(name)
            await asyncio.sleep(0.01)
            seen.append("".join(sorted(running)))
            running.remove(name)

    async def main():
        budget = MemoryBudget(10)
        await asyncio.gather(*(task(budget, name, size) for name, size in zip("abcd", (4, 4, 99, 1), strict=True)))

    asyncio.run(main())
    assert seen == ["ab", "b", "c", "d"]


def encoded(pixels, kind):
    Image.fromarray(pixels).save(content := io.BytesIO(), kind)
    return content.getvalue()


@pytest.mark.parametrize("crop_fraction", [None, 0.875])
@pytest.mark.parametrize(("channels", "dtype"), [((4,), np.uint8), ((), np.uint16)])
def test_strips_give_the_same_pixels_as_the_whole_image(monkeypatch, channels, dtype, crop_fraction):
    content = encoded(
        np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(91, 53, *channels), dtype=dtype), "png"
    )
    whole = model_input(read_pixels(content), 16, crop_fraction)
    monkeypatch.setattr(strips, "STRIP_PIXELS", 500)
    monkeypatch.setattr(resizing, "MOST_FLOATS_AT_ONCE", 500)
    np.testing.assert_allclose(model_input(read_pixels(content), 16, crop_fraction), whole, atol=1.5 / 65535, rtol=0)


def resident_bytes(key):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's record of the peak")
@pytest.mark.parametrize(("channels", "dtype"), [((4,), np.uint8), ((), np.uint16)])
def test_a_large_image_takes_no_more_memory_than_is_reserved_for_it(channels, dtype):
    content = encoded(np.full((3500, 3500, *channels), 100, dtype), "png")
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    model_input(read_pixels(content), 224, None)
    assert 3 * 3500**2 < resident_bytes("VmHWM") - before < check_upload("", content)
