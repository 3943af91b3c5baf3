"""Takes a request's images through decoding and the model, within a budget of memory for each of the two."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import BinaryIO, NamedTuple, TypeVar

from cbm_core.allocator import release_freed_memory
from cbm_core.errors import UserError
from cbm_core.images.uploads import MOST_DECODING_BYTES, check_upload
from cbm_core.inference.engine import ModelInput
from cbm_core.inference.results import ImageResult
from cbm_core.machine import compute_threads, usable_cores
from cbm_jobs.prediction.batching import LANES, Batcher
from cbm_jobs.prediction.memory_budget import MemoryBudget
from cbm_jobs.prediction.served_model import ImageRequest, ServedModel

T = TypeVar("T")
MOST_DECODERS = 4
PREPARED_BYTES = 64_000_000  # for the resized images and the results of all requests
LARGE_IMAGE_BYTES = 100_000_000
BYTES_PER_NUMBER = 250  # of a result, with its name: in a dict, and then as JSON


class Upload(NamedTuple):
    """One image of a request."""

    name: str
    file: BinaryIO


class Answerer:
    """Predicts for requests with the model `served`, at most `batch_size` images in one forward pass."""

    def __init__(self, served: ServedModel, batch_size: int) -> None:
        self._served = served
        self._batcher = Batcher(
            partial(served.predict, full_batch=batch_size), batch_size, compute_threads(usable_cores())
        )
        self._decoders = ThreadPoolExecutor(min(MOST_DECODERS, usable_cores()), "decoder")
        schema = served.model.schema
        self._input_bytes = 4 * (schema.embedding.width if schema.embedding else 3 * served.model.config.image_size**2)
        # A result may give a class before and after the corrections, and a concept also in its explanation.
        numbers = 2 * schema.label.width + 5 * sum(concept.width for concept in schema.concepts)
        numbers += len(schema.label.findings) * len(schema.concepts)
        self._result_bytes = BYTES_PER_NUMBER * numbers
        self._images_at_once = max(batch_size, PREPARED_BYTES // 2 // self._input_bytes)  # of one request
        to_fill_the_lanes = (LANES + 1) * batch_size * (self._input_bytes + self._result_bytes)
        self._prepared = MemoryBudget(max(PREPARED_BYTES, to_fill_the_lanes))
        self._decoding = MemoryBudget(MOST_DECODING_BYTES)

    async def answer(self, uploads: Sequence[Upload], corrections: str, use: str, explain: bool) -> list[ImageResult]:
        """Return the result for each of a request's `uploads`. `parse_queries` explains the other arguments."""
        count, step = len(uploads), self._images_at_once
        results = []
        async with self._prepared.reserved(min(count, step) * self._input_bytes + count * self._result_bytes):
            queries = await self._on_decoder(partial(self._served.parse_queries, corrections, count, use, explain))
            for start in range(0, count, step):
                pairs = zip(uploads[start : start + step], queries[start : start + step], strict=True)
                results += await self._batcher.run([ImageRequest(await self._read(one), query) for one, query in pairs])
        return results

    async def _read(self, upload: Upload) -> ModelInput:
        """Check an image's header, wait until there is room to decode it, and return it resized."""

        def check() -> tuple[bytes, int]:
            with upload.file:
                content = upload.file.read()
            return content, 0 if self._served.model.schema.embedding else check_upload(upload.name, content)

        content, needed = await self._on_decoder(check)

        def decode() -> ModelInput:
            if needed > LARGE_IMAGE_BYTES:
                release_freed_memory()  # what smaller images have left behind
            return self._served.model.prepare_image(content, upload.name)

        async with self._decoding.reserved(needed):
            return await self._on_decoder(decode)

    async def _on_decoder(self, work: Callable[[], T]) -> T:
        """Run `work` on a decoder's thread. An error's traceback is emptied, since it could hold a whole image."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._decoders, work)
        except UserError as error:
            error.__context__ = None
            raise error.with_traceback(None) from None
