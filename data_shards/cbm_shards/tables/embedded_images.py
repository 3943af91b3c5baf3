"""Reads columns that hold the images themselves, as bytes or as Hugging Face's pairs of `bytes` and `path`."""

import hashlib
from collections.abc import Mapping

import pyarrow as pa

EmbeddedImages = Mapping[str, pa.Buffer]  # each image's bytes, by the name that replaces them in the cell
BINARY_TYPES = (pa.binary(), pa.large_binary())
HUGGING_FACE_IMAGE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})


def holds_images(column: pa.ChunkedArray) -> bool:
    """Return True if `column` holds Hugging Face images, or bytes that are not text."""
    if pa.types.is_struct(column_type := column.type):
        return column_type.get_field_index("bytes") >= 0 and column_type.field("bytes").type in BINARY_TYPES
    if column_type in BINARY_TYPES:
        try:
            column.cast(pa.large_string())  # some programs store their text as bytes
        except pa.ArrowInvalid:
            return True
    return False


def extract_images(column: pa.ChunkedArray, first_row: int) -> tuple[pa.ChunkedArray, EmbeddedImages]:
    """Return a name for each cell of a `column` of images, and the images' bytes by name.

    An image is named by its path, or else by its row, counted from `first_row`. Different images with the same path
    get their row as a prefix. A path without bytes refers to a file, as in any table.
    """
    names = []
    images: dict[str, pa.Buffer] = {}
    prefixed_names: dict[tuple[str, bytes], str] = {}  # by the path and the hash of the bytes
    for row, cell in enumerate(column, start=first_row):
        is_pair = isinstance(cell, pa.StructScalar) and cell.is_valid
        content = cell["bytes"] if is_pair else cell
        name = (cell["path"].as_py() or "").strip() if is_pair and "path" in cell else ""
        if content.is_valid:
            name = name or f"row-{row}"
            if images.setdefault(name, content.as_buffer()) != content.as_buffer():
                digest = hashlib.sha256(content.as_buffer()).digest()
                name = prefixed_names.setdefault((name, digest), f"row-{row}/{name}")
                images[name] = content.as_buffer()
        names.append(name)
    return pa.chunked_array([names], pa.string()), images
