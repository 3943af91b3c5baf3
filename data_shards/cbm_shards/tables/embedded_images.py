"""Columns that hold the images themselves: bytes, or Hugging Face's pairs of `bytes` and `path`."""

import hashlib
from collections.abc import Mapping

import pyarrow as pa

Embedded = Mapping[str, pa.Buffer]  # by the name that stands in the cell
BYTES = (pa.binary(), pa.large_binary())
PAIR = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})


def holds_images(column: pa.ChunkedArray) -> bool:
    if pa.types.is_struct(kind := column.type):
        return kind.get_field_index("bytes") >= 0 and kind.field("bytes").type in BYTES
    if kind in BYTES:
        try:
            column.cast(pa.large_string())  # some programs store their text as bytes
        except pa.ArrowInvalid:
            return True
    return False


def named_images(column: pa.ChunkedArray, first_row: int) -> tuple[pa.ChunkedArray, Embedded]:
    """An image is named by its path, or else by its row. A path with no bytes is a file, as in any table."""
    names, images, namesakes = [], dict[str, pa.Buffer](), dict[tuple[str, bytes], str]()
    for row, cell in enumerate(column, start=first_row):
        is_pair = isinstance(cell, pa.StructScalar) and cell.is_valid
        content = cell["bytes"] if is_pair else cell
        name = (cell["path"].as_py() or "").strip() if is_pair and "path" in cell else ""
        if content.is_valid:
            name = name or f"row-{row}"
            if images.setdefault(name, content.as_buffer()) != content.as_buffer():
                name = namesakes.setdefault((name, hashlib.sha256(content.as_buffer()).digest()), f"row-{row}/{name}")
                images[name] = content.as_buffer()
        names.append(name)
    return pa.chunked_array([names], pa.string()), images
