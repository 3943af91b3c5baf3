"""Decode and resize images from an FFCV file (a "beton") with a compiled FFCV pipeline.

The pipeline runs in our decoders and writes into our batch. FFCV's iterator is not used: it hangs after an exception,
reuses its buffers, leaks its thread, pads ranks with duplicates and cannot repeat a crop.

The order, crops and flips are those of the default loader. Only the pixels differ slightly, because of FFCV's area
filter and fast DCT. Compiling takes some seconds in each decoder.
"""

import functools
import time
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbm_core.errors import UserError
from cbm_core.events import Progress
from cbm_core.images.decoding import Pixels
from cbm_core.images.resizing import fitted_size, pad_to_square
from cbm_core.ranks import Worker
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.hashed_rng import Indices
from cbm_shards.loading.beton import JPEG, Beton
from cbm_shards.loading.ffcv_library import import_ffcv

SECONDS_BETWEEN_SYNCS = 1
State = tuple[Path, StoredImages, float | None, Indices]


def ensure_beton(dataset: Dataset, worker: Worker) -> Beton:
    """Return the FFCV file of `dataset`, after writing it on each machine that lacks it. Every `worker` must call this.

    The ranks exchange their progress every second, so that no collective operation times out.
    """
    beton = Beton(dataset)
    with closing(beton.write_if_missing(worker.threads)) as counts:
        while True:
            deadline = time.monotonic() + SECONDS_BETWEEN_SYNCS
            while (count := next(counts, None)) is not None and time.monotonic() < deadline:
                pass
            unfinished = [done for done in worker.ranks.gather(count) if done is not None]
            if not unfinished:
                return beton
            worker.emit(Progress("writing FFCV's file", max(unfinished), len(beton.samples)))


class FfcvReader:
    """A `Renderer` for `samples` that reads from a `beton`. `crop_fraction` is as for `ImageReader`."""

    def __init__(self, beton: Beton, samples: Samples, crop_fraction: float | None) -> None:
        self.__setstate__((beton.path, samples.without_annotations(), crop_fraction, beton.positions(samples)))

    def __getstate__(self) -> State:
        return self._path, self._samples, self._crop_fraction, self._positions

    def __setstate__(self, state: State) -> None:
        """Restore the reader, and compile its pipeline in this process, since compiled code cannot be pickled."""
        self._path, self._samples, self._crop_fraction, self._positions = state
        self._pipeline, self._metadata, self._storage = _compile_pipeline(
            str(self._path), self._path.stat().st_mtime_ns
        )

    def render(self, samples: Indices, crops: Indices | None, out: Pixels) -> None:
        """Write the `crops` of the images `samples`, or else their evaluation views, into `out`."""
        positions = self._positions[samples]
        self._check(samples, positions)
        if crops is not None:
            self._decode(positions, np.ascontiguousarray(crops), out)
        elif self._crop_fraction is not None:
            self._decode(positions, self._centre_crops(samples, self._crop_fraction), out)
        else:
            self._decode_whole(samples, positions, out)

    def _decode_whole(self, samples: Indices, positions: Indices, out: Pixels) -> None:
        """Write whole, padded images into `out`, one at a time, since each has its own shape before padding."""
        widths, heights = self._samples.upright_sizes(samples)
        for number, (width, height) in enumerate(zip(widths.tolist(), heights.tolist(), strict=True)):
            fitted_width, fitted_height = fitted_size(width, height, out.shape[1])
            fitted = np.empty((1, fitted_height, fitted_width, 3), np.uint8)
            self._decode(positions[number : number + 1], np.array([[0, 0, width, height]]), fitted)
            out[number] = pad_to_square(fitted[0])

    def _decode(self, positions: Indices, crops: Indices, out: Pixels) -> None:
        """Run the pipeline: resize the `crops` of the images at `positions` in the file into `out`."""
        failed = np.zeros(len(positions), np.bool_)
        self._pipeline(positions, self._metadata, self._storage, (out, crops, failed), None)
        if failed.any():
            raise UserError(f"FFCV cannot decode image {positions[failed][0]} of {self._path}. Use loader=webdataset.")

    def _check(self, samples: Indices, positions: Indices) -> None:
        """Raise unless each image has its expected size and CRC. FFCV's native code would not notice damage."""
        content, _, sizes = self._storage
        widths, heights = self._samples.upright_sizes(samples)
        for position, width, height in zip(positions.tolist(), widths.tolist(), heights.tolist(), strict=True):
            (_, *shape, address), crc32 = self._metadata.item(position)
            if shape != [width, height] or zlib.crc32(content[address : address + int(sizes[position])]) != crc32:
                raise UserError(f"{self._path} is damaged. Remove it, and the next run writes it again.")

    def _centre_crops(self, samples: Indices, crop_fraction: float) -> Indices:
        widths, heights = self._samples.upright_sizes(samples)
        sides = np.maximum(1, np.rint(np.minimum(widths, heights) * crop_fraction)).astype(np.int64)
        return np.stack([(widths - sides) // 2, (heights - sides) // 2, sides, sides], axis=1)


@functools.lru_cache(maxsize=1)  # compiling takes seconds, and a run's stages read the same file
def _compile_pipeline(path: str, written_at: int) -> tuple[Callable[..., Any], Any, Any]:
    """Return the compiled pipeline, metadata and memory map of a file. `written_at` is only a cache key."""
    threads = torch.get_num_threads()
    try:
        decoder = _planned_crop_decoder_type()
        pipelines = {"image": [decoder()], "crc32": None}
        loader = import_ffcv().Loader(path, batch_size=1, num_workers=1, os_cache=True, pipelines=pipelines)
    finally:
        torch.set_num_threads(threads)  # FFCV sets it to its own count
    (pipeline, _), *_ = loader.code[0]
    manager = loader.memory_manager
    manager.ptr_to_size = manager.sample_to_pages = manager.page_to_samples = None  # 400 MB for ImageNet, and unused
    with manager.schedule_epoch([]) as context:
        return pipeline, loader.reader.metadata, context.state


@functools.cache
def _planned_crop_decoder_type() -> Any:
    """Return an FFCV decoder class like its random resized crop, but which is given the crops and draws none."""
    ffcv = import_ffcv()
    compiled = ffcv.pipeline.compiler.Compiler.compile
    decode_jpeg, resize_crop = compiled(ffcv.libffcv.imdecode), compiled(ffcv.libffcv.resize_crop)

    class PlannedCropDecoder(ffcv.fields.rgb_image.SimpleRGBImageDecoder):  # type: ignore[misc,name-defined]
        def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
            return replace(previous_state, jit_mode=True), None  # `render` brings the memory

        def generate_code(self) -> Callable[..., Any]:
            read = self.memory_read

            def decode(positions: Any, memory: Any, metadata: Any, storage: Any) -> Any:
                out, crops, failed = memory
                for n in range(len(positions)):
                    field = metadata[positions[n]]
                    stored = read(field["data_ptr"], storage)
                    rows, columns = np.uint32(field["height"]), np.uint32(field["width"])
                    left, top, width, height = crops[n]
                    if field["mode"] == JPEG:
                        pixels = np.empty((rows, columns, 3), np.uint8)
                        failed[n] = decode_jpeg(stored, pixels, rows, columns, rows, columns, 0, 0, 1, 1, False, False)
                    else:
                        pixels = stored.reshape(rows, columns, 3)
                    resize_crop(pixels, top, top + height, left, left + width, out[n])
                return out

            return decode

    return PlannedCropDecoder
