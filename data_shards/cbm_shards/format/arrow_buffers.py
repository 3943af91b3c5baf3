"""Input for Arrow's Parquet reader, in memory that Arrow owns.

Its threads let go of their input late. If Python owns that, the process can abort or hang as it exits.
"""

import os

import pyarrow as pa

from cbm_core.storage.files import Location, local_copy


def arrow_reader(content: bytes) -> pa.BufferReader:
    copy = pa.allocate_buffer(len(content))
    pa.FixedSizeBufferWriter(copy).write(content)
    return pa.BufferReader(copy)


def read_buffer(path: Location) -> pa.Buffer:
    """Not by way of bytes, which would hold a large file twice."""
    with local_copy(path) as copy, pa.OSFile(os.fsencode(copy)) as file:
        return file.read_buffer()
