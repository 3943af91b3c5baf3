"""The index of where each image lies in the shards. Decoder processes use it, so it must not import PyTorch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cbm_shards.format.shard_files import ShardFile
from cbm_shards.hashed_rng import Indices

GROUP = "group"  # the column of the index file that numbers the groups, across all splits
SIGNATURE = "signature"  # the column by which an image is recognised in another data set

# One entry per image. Width and height are as stored, before the EXIF orientation is applied.
INDEX_FIELDS = np.dtype(
    [
        ("shard", np.int32),
        ("offset", np.int64),
        ("size", np.int64),
        ("crc32", np.uint32),
        ("width", np.int32),
        ("height", np.int32),
        ("orientation", np.int8),
        ("height_offset", np.int32),  # where a plain JPEG's header states its height; 0 for any other image
    ]
)


@dataclass(frozen=True)
class StoredImages:
    """Images in shards, each known by its position in the index."""

    index: NDArray[np.void]  # an entry of INDEX_FIELDS for each image, sorted by shard
    shards: list[ShardFile]
    bit_depth: int

    def __len__(self) -> int:
        return len(self.index)

    @property
    def dtype(self) -> np.dtype[np.uint8 | np.uint16]:
        """The type of the decoded pixels."""
        return np.dtype(np.uint16) if self.bit_depth == 16 else np.dtype(np.uint8)

    def content(self, sample: int) -> bytes:
        """Return the JPEG or PNG bytes of the image at position `sample`, checked against their CRC."""
        shard, offset, size, crc32, *_ = self.index.item(sample)
        return self.shards[shard].read(offset, size, crc32)

    def upright_sizes(self, samples: Indices) -> tuple[Indices, Indices]:
        """Return the widths and the heights of the images `samples`, after their EXIF orientation is applied."""
        widths, heights = (self.index[side][samples].astype(np.int64) for side in ("width", "height"))
        on_its_side = self.index["orientation"][samples] >= 5
        return np.where(on_its_side, heights, widths), np.where(on_its_side, widths, heights)
