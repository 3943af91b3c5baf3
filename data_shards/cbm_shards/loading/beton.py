"""Write a data set's training images into one file of FFCV's format, a "beton", once on each machine."""

import math
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np

from cbm_core.errors import UserError
from cbm_core.storage.files import atomic_write, json_digest
from cbm_core.storage.locks import FolderLock
from cbm_shards.format.cache_space import cache_home, free_bytes
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples
from cbm_shards.format.shard_cache import ShardCache
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.image_reader import ImageReader
from cbm_shards.loading.ffcv_library import check_ffcv, import_ffcv
from cbm_shards.parallel import run_ahead

FORMAT_VERSION = 1
JPEG, RAW = 0, 1  # FFCV's codes for how an image is stored
SMALLEST_PAGE = 2**21
IMAGES_PER_TASK = 16


class Beton:
    """The FFCV file for a `dataset`, in the cache folder. It holds every image except those of the test split.

    A plain, upright JPEG keeps its bytes. Any other image is stored decoded and upright. CBM_CACHE_GB does not limit
    the file, and it may be deleted whenever no run is using it.
    """

    def __init__(self, dataset: Dataset) -> None:
        check_ffcv(dataset)
        parts = [part for name, part in dataset.parts().items() if name != "test"]
        self.samples = reduce(Samples.followed_by, (part.stored_samples(split) for part, split in parts))
        key = json_digest([shard.sha256 for part, split in parts for shard in part.split(split).shards])
        self.path = cache_home() / "ffcv" / f"v{FORMAT_VERSION}-{key}" / "images.beton"
        index = self.samples.index
        self.is_jpeg = (index["height_offset"] > 0) & (index["orientation"] == 1)
        self.widths, self.heights = self.samples.upright_sizes(np.arange(len(index)))
        self.sizes = np.where(self.is_jpeg, index["size"], self.widths * self.heights * 3)

    def positions(self, samples: Samples) -> Indices:
        """Return the position in the file of each image of `samples`."""
        numbers = {str(shard.path): number for number, shard in enumerate(self.samples.shards)}

        def addresses(images: Samples) -> Indices:
            """Combine each image's shard number and offset into one number, which grows along the file."""
            shard_numbers = np.array([numbers[str(shard.path)] for shard in images.shards], np.int64)
            return np.asarray(shard_numbers[images.index["shard"]] << 40 | images.index["offset"])

        positions: Indices = np.searchsorted(addresses(self.samples), addresses(samples))
        return positions

    def write_if_missing(self, threads: int) -> Generator[int, None, None]:
        """Write the file with `threads` threads, unless it is already complete. Yield the count of images written.

        It yields often, even while it waits for another process that is writing the file.
        """
        if self._is_complete():
            return
        lock = FolderLock(self.path.with_name("lock"))
        while not lock.try_acquire(0.2):
            yield 0
        try:
            if not self._is_complete():
                with self._reserved_space(), atomic_write(self.path) as scratch:
                    yield from self._write(scratch, threads)
        finally:
            lock.release()

    def _is_complete(self) -> bool:
        """Return True if the file exists and ends with the expected table of allocations, which is written last."""
        try:
            reader = import_ffcv().reader.Reader(str(self.path))
        except (OSError, ValueError, IndexError, KeyError, AssertionError):
            return False
        return np.array_equal(reader.alloc_table["size"], self.sizes)

    @contextmanager
    def _reserved_space(self) -> Iterator[None]:
        """Reserve disk space for the file during the block, so that downloaded shards do not take that space."""
        for leftover in self.path.parent.iterdir():
            if leftover.name != "lock":
                leftover.unlink()
        needed = int(self.sizes.sum() * 1.1)
        placeholder = self.path.with_name("reserved")
        if not ShardCache().try_reserve(placeholder, needed, is_shard=False):
            raise UserError(
                f"loader=ffcv needs {needed / 1e9:.1f} GB in {self.path.parent}, which has "
                f"{max(0, free_bytes()) / 1e9:.1f} GB free. Set CBM_CACHE_DIR to a folder on a larger disk, "
                "or on Kubernetes enlarge the cache's volume (--cache-gb)."
            )
        try:
            yield
        finally:
            placeholder.unlink(missing_ok=True)

    def _write(self, path: Path, threads: int) -> Generator[int, None, None]:
        """Write the file to `path`, and yield the count of images written.

        This does not use FFCV's worker processes, because its writer waits for ever if one of them fails.
        """
        ffcv = import_ffcv()
        count = len(self.samples)
        page = max(SMALLEST_PAGE, 2 ** math.ceil(math.log2(min(8 * self.sizes.max(), 2**31))))
        fields = {"image": ffcv.fields.RGBImageField(), "crc32": ffcv.fields.IntField()}
        writer = ffcv.DatasetWriter(str(path), fields, page_size=page)
        writer.num_samples = count
        writer.prepare()
        try:
            allocator = ffcv.memory_allocator.MemoryAllocator(str(path), writer.data_region_start, page)
            metadata = np.zeros(count, writer.metadata_type)
            parts = [range(at, min(at + IMAGES_PER_TASK, count)) for at in range(0, count, IMAGES_PER_TASK)]
            jobs = run_ahead(((part, [partial(self._contents, part)]) for part in parts), threads, 2 * threads)
            with path.open("ab") as allocator.fp, closing(jobs):  # FFCV's handle would miss a short write
                for part, (contents,) in jobs:
                    for sample, content in zip(part, contents, strict=True):
                        metadata[sample] = self._store(sample, content, allocator)
                    yield part.stop
                allocator.flush_page()
            writer.metadata_sm.buf[:] = metadata.tobytes()
            writer.finalize(allocator.allocations)
        finally:
            writer.metadata_sm.close()
            writer.metadata_sm.unlink()

    def _contents(self, part: range) -> list[bytes]:
        """Return the bytes to store for each image in `part`."""
        reader = ImageReader(self.samples, 1)
        return [self.samples.content(n) if self.is_jpeg[n] else reader.whole(n).tobytes() for n in part]

    def _store(self, sample: int, content: bytes, allocator: Any) -> tuple[Any, int]:
        """Add one image's `content` to the file, and return its entry for FFCV's metadata."""
        allocator.set_current_sample(sample)
        address, room = allocator.malloc(len(content))
        room[:] = np.frombuffer(content, np.uint8)
        mode = JPEG if self.is_jpeg[sample] else RAW
        return (mode, self.widths[sample], self.heights[sample], address), zlib.crc32(content)
