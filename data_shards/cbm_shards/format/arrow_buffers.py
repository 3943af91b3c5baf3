"""Give Arrow's Parquet reader its input in memory that Arrow owns.

Arrow's threads release their input late. If Python owns that memory, the process can abort or hang as it exits.
"""

import os

import pyarrow as pa

from cbm_core.storage.files import Location, local_copy


def arrow_reader(content: bytes) -> pa.BufferReader:
    """Return a reader over a copy of `content` in Arrow's memory."""
    copy = pa.allocate_buffer(len(content))
    pa.FixedSizeBufferWriter(copy).write(content)
    return pa.BufferReader(copy)


def read_buffer(path: Location) -> pa.Buffer:
    """Read the whole file at `path` directly into Arrow's memory, so that a large file is not held twice."""
    with local_copy(path) as copy, pa.OSFile(os.fsencode(copy)) as file:
        return file.read_buffer()
