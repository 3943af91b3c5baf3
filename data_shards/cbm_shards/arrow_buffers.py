"""Hands bytes to Arrow's Parquet reader."""

import pyarrow as pa


def arrow_reader(content: bytes) -> pa.BufferReader:
    """Reads a copy. Arrow's threads let go of their input late, and if Python owns it, an exit can abort or hang."""
    copy = pa.allocate_buffer(len(content))
    pa.FixedSizeBufferWriter(copy).write(content)
    return pa.BufferReader(copy)
