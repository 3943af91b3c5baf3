"""Reads Parquet files, with the class names that Hugging Face's `datasets` stores in them."""

import json

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cbm_core.errors import UserError
from cbm_core.machine import free_memory
from cbm_core.storage.files import Location
from cbm_shards.format.arrow_buffers import arrow_reader
from cbm_shards.tables.table_headers import fold_header

MOST_ROWS = 50_000_000
# These underestimate the memory that packing takes, so that no table is refused that would have fitted.
BYTES_PER_ROW = 100
BYTES_PER_CELL = 2


def read_parquet(path: Location, content: bytes, label_column: str | None) -> pa.Table:
    """Parse a Parquet file.

    Args:
        path: The file's name, for messages.
        content: The file's bytes.
        label_column: If this column is a Hugging Face `ClassLabel`, its numbers are replaced by the class names.

    Returns:
        The table.

    Raises:
        UserError: If the table would not fit in memory.
    """
    stored = arrow_reader(content)
    footer = pq.read_metadata(stored)
    _check_size(path, footer)
    schema = footer.schema.to_arrow_schema()
    # Text is read as dictionaries, since a long repeated text is small in the file but would be huge in memory.
    texts = [field.name for field in schema if pa.types.is_string(field.type) or pa.types.is_large_string(field.type)]
    table = pq.ParquetFile(stored, read_dictionary=texts).read()
    for header, names in _class_names(schema).items():
        is_label = label_column and fold_header(header) == fold_header(label_column)
        position = schema.get_field_index(header)
        if is_label and position >= 0 and pa.types.is_integer(schema.field(position).type):
            numbers = pa.array(range(len(names)), schema.field(position).type)  # -1, for no label, becomes null
            named = pa.array(names, pa.string()).take(pc.index_in(table[position], numbers))
            table = table.set_column(position, header, named)
    return table


def _check_size(path: Location, footer: pq.FileMetaData) -> None:
    """Raise if the table would not fit in memory. A file of a few megabytes can hold billions of cells."""
    if footer.num_rows > MOST_ROWS:
        raise UserError(f"{path} has {footer.num_rows:,} rows, and the limit is {MOST_ROWS:,}.")
    unpacked = sum(footer.row_group(number).total_byte_size for number in range(footer.num_row_groups))
    needed = unpacked + footer.num_rows * (BYTES_PER_ROW + BYTES_PER_CELL * footer.num_columns)
    if needed > (free := free_memory()):
        raise UserError(
            f"{path} has {footer.num_rows:,} rows of {footer.num_columns:,} columns. They need over "
            f"{needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. "
            "Leave out columns, or pack it on a larger machine."
        )


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column in Hugging Face's metadata."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        header: feature["names"]
        for header, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
    }
