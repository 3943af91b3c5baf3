"""Writes one split: its tar shards, its index and its annotations."""

import json
import math
import os
import tarfile
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.images.validation import StoredImage
from cbm_core.storage.files import Location, atomic_write, file_checksum
from cbm_shards.format.manifest import Shard, Split, StoredFile
from cbm_shards.format.stored_images import GROUP, INDEX_FIELDS, SIGNATURE
from cbm_shards.hashed_rng import Indices


def write_split(
    folder: Location,
    split: str,
    names: list[str],
    groups: Indices,
    rows: pa.Table,
    images: Iterator[tuple[StoredImage, bytes]],
    shard_count: int,
) -> Split:
    """Write one split's files.

    Args:
        folder: The data set's folder.
        split: The split's name.
        names: The images' names, in their stored order.
        groups: Each image's group number.
        rows: The annotations, sorted by their column `sample`, which is a position in `names`.
        images: Yields each image and its signature, in the order of `names`.
        shard_count: The number of tar files, among which the images are divided evenly.

    Returns:
        The split's entry for the manifest.
    """
    from webdataset import TarWriter  # takes a second to import

    index = np.empty(len(names), INDEX_FIELDS)
    samples = zip(range(len(names)), images, _json_documents(names, rows), strict=True)
    shards = []
    signatures = []
    for number in range(shard_count):
        name = f"shards/{split}-{number:06d}.tar"
        count = len(range(number, len(names), shard_count))
        with atomic_write(folder / name) as scratch:
            with scratch.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
                for sample, (image, signature), document in islice(samples, count):
                    key = f"{split}-{sample:09d}"
                    # One member at a time, so that the image's header is the next block.
                    offset = tar.tarstream.offset + tarfile.BLOCKSIZE
                    tar.write({"__key__": key, image.extension: image.content})
                    tar.write({"__key__": key, "json": document})
                    where = (number, offset, len(image.content), zlib.crc32(image.content))
                    index[sample] = (*where, image.width, image.height, image.orientation, image.height_offset)
                    signatures.append(signature)
            shards.append(Shard(images=count, **_file_record(name, scratch)))

    fields = {field: index[field].copy() for field in INDEX_FIELDS.names or ()}
    index_table = pa.table({"image": names, **fields, GROUP: groups, SIGNATURE: pa.array(signatures, pa.binary())})
    return Split(
        images=len(names),
        rows=len(rows),
        shards=tuple(shards),
        index=write_parquet(folder, f"index/{split}.parquet", index_table),
        annotations=write_parquet(folder, f"annotations/{split}.parquet", rows),
    )


def _json_documents(names: list[str], rows: pa.Table) -> Iterator[bytes]:
    """Yield the content of each image's KEY.json. Only other WebDataset readers use these files."""
    counts = np.bincount(rows["sample"].to_numpy())
    chunks = rows.drop_columns(["sample", "source_row"]).to_batches(1024)
    annotations = (_nest_columns(row) for chunk in chunks for row in _decode_dictionaries(chunk).to_pylist())
    for name, count in zip(names, counts.tolist(), strict=True):
        of_image = list(islice(annotations, count))
        labels = {annotation["label"] for annotation in of_image}
        document = {"image": name, "label": labels.pop() if len(labels) == 1 else None, "annotations": of_image}
        yield json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def _decode_dictionaries(chunk: pa.RecordBatch) -> pa.RecordBatch:
    """Return `chunk` without dictionary columns, which convert to Python ten times more slowly."""
    columns = [
        column.dictionary_decode() if pa.types.is_dictionary(column.type) else column for column in chunk.columns
    ]
    return pa.record_batch(columns, chunk.schema.names)


def _nest_columns(row: dict[str, Any]) -> dict[str, Any]:
    """Turn a row's keys such as "concept/wing" into nested dicts, with None for NaN."""
    annotation = {"label": row.pop("label"), "concepts": {}, "privileged": {}}
    for column, value in row.items():
        role, name = column.split("/", 1)
        is_missing = isinstance(value, float) and math.isnan(value)
        annotation.setdefault("concepts" if role == "concept" else role, {})[name] = None if is_missing else value
    return annotation


def write_parquet(folder: Location, name: str, table: pa.Table) -> StoredFile:
    """Write a table atomically as a compressed Parquet file.

    Args:
        folder: The data set's folder.
        name: The file's path inside `folder`.
        table: The content.

    Returns:
        The file's path, size and checksum, for the manifest.
    """
    with atomic_write(folder / name) as scratch:
        pq.write_table(table, os.fspath(scratch), compression="zstd")
        return StoredFile(**_file_record(name, scratch))


def _file_record(name: str, written: Path) -> dict[str, Any]:
    """Return the manifest's fields for the file `written`, which is stored as `name`."""
    return {"path": name, "bytes": written.stat().st_size, "sha256": file_checksum(written)}
