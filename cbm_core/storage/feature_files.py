"""The files that hold stored features. A part is a file with the features of consecutive images.

In a folder, the parts are joined into one .npy file, which every reader maps into memory. In a bucket they stay as they
are: joining would send everything a second time, and a reader has to download them anyway.
"""

import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cbm_core.errors import Damaged
from cbm_core.storage.files import Location, check_format_version, local_copy, temporary_file
from cbm_core.storage.object_store import map_requests
from cbm_core.storage.tensor_files import load_tensors

JOINED = "features.npy"
PARTS = "parts"  # the folder of a stage that keeps its parts
PARTS_VERSION = 1
PART_NAME = re.compile(r"([0-9]{9,})-([0-9]{9,})\.safetensors")
PARTS_AT_ONCE = 8  # that are read or written
BLOCK_BYTES = 2**24
FeatureArray = NDArray[np.float32]  # (images, width)


def part_path(folder: Location, images: range) -> Location:
    """Return the file in `folder` for the features of `images`."""
    return folder / f"{images.start:09d}-{images.stop:09d}.safetensors"


def list_parts(folder: Location) -> list[range]:
    """Return the images of each part in `folder`, in order. A part that overlaps an earlier one is left out."""
    names = filter(None, (PART_NAME.fullmatch(path.name) for path in folder.glob("*")))
    parts: list[range] = []
    for start, stop in sorted((int(name[1]), int(name[2])) for name in names):
        if not parts or start >= parts[-1].stop:
            parts.append(range(start, stop))
    return parts


class JoinedFile:
    """A new local .npy file at `path`, of this `shape`. Threads may fill in its rows in any order."""

    def __init__(self, path: Path, shape: tuple[int, int]) -> None:
        self.path = path
        self.shape = shape
        self._filled: set[range] = set()
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            self._header_bytes = file.tell()

    def fill(self, images: range, features: FeatureArray) -> None:
        """Write the `features` of `images`."""
        with self.path.open("r+b") as file:
            file.seek(self._header_bytes + images.start * self.shape[1] * features.itemsize)
            file.write(features.data)
        self._filled.add(images)

    def fill_from(self, folder: Location, parts: Iterable[range]) -> dict[range, str]:
        """Copy in those `parts` from `folder` that are not filled in yet. Return the fault of each damaged one."""

        def copy(images: range) -> str | None:
            path = part_path(folder, images)
            try:
                features = load_tensors(path)["features"].numpy()
            except Damaged as damage:
                return str(damage)
            if features.shape != (len(images), self.shape[1]) or features.dtype != np.float32:
                return f"{path} is damaged: it holds other features than its name says."
            self.fill(images, features)
            return None

        missing = [images for images in parts if images not in self._filled]
        faults = map_requests(copy, missing, PARTS_AT_ONCE)
        return {images: fault for images, fault in zip(missing, faults, strict=True) if fault}

    def mapped(self) -> FeatureArray:
        """Return the features, mapped into memory. They stay valid if the file is deleted."""
        features: FeatureArray = np.lib.format.open_memmap(self.path, mode="r")
        return features


class FinishedFeatures(NamedTuple):
    """The features of a finished stage."""

    folder: Location  # the stage's
    shape: tuple[int, int]
    result: Mapping[str, Any]  # from stage.json

    def read(self) -> FeatureArray:
        """Return the features, mapped into memory from a local file. Raise `Damaged` unless they are as written."""
        if "parts" not in self.result:
            return self._read_joined()
        record = self.folder / "stage.json"
        check_format_version(record, self.result, PARTS_VERSION)
        borders = self.result["parts"]
        if borders[:1] != [0] or borders[-1] != self.shape[0]:
            raise Damaged(f"{record} is damaged: its parts do not cover the images.")
        with temporary_file(JOINED) as path:
            joined = JoinedFile(path, self.shape)
            if faults := joined.fill_from(self.folder / PARTS, map(range, borders, borders[1:])):
                raise Damaged(next(iter(faults.values())))
            return joined.mapped()

    def _read_joined(self) -> FeatureArray:
        path = self.folder / JOINED
        try:
            with local_copy(path) as copy:
                features: FeatureArray = np.lib.format.open_memmap(copy, mode="r")
                checksum = checksum_of_numbers(copy, features.nbytes)
        except (FileNotFoundError, ValueError, SyntaxError, TokenError) as error:  # the header is parsed as Python
            raise Damaged(f"{path} is missing or damaged: {error}.") from None
        is_as_written = features.shape == self.shape and features.dtype == np.float32 and features.flags.c_contiguous
        if not is_as_written or self.result.get("crc32") not in (None, checksum):  # the first release stored none
            raise Damaged(f"{path} is damaged: its content differs from its checksum.")
        return features


def describe_parts(parts: Iterable[range]) -> dict[str, Any]:
    """Return what the result of a stage that keeps these `parts` says about them: where they begin and end."""
    return {"format_version": PARTS_VERSION, "parts": [0, *(images.stop for images in parts)]}


def checksum_of_numbers(path: Path, size: int) -> int:
    """Return the CRC-32 of the last `size` bytes of a .npy file. It is read in blocks, to keep it out of memory."""
    checksum = 0
    with path.open("rb") as file:
        file.seek(-size, os.SEEK_END)
        while block := file.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def select_rows(features: FeatureArray, rows: NDArray[np.int64] | None) -> FeatureArray:
    """Return those `rows` of `features`, or all for None. Many rows are mapped from a temporary file."""
    if rows is None:
        return features
    blocks = len(rows) * features[:1].nbytes // BLOCK_BYTES
    if not blocks:
        return features[rows]
    with tempfile.TemporaryFile(prefix="cbm-") as file:
        for block in np.array_split(rows, blocks):
            file.write(features[block].data)
        file.flush()
        return np.memmap(file, np.float32, "r", shape=(len(rows), features.shape[1]))
