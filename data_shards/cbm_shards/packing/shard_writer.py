"""Writes the files of a split: its tar shards, its index and its annotations."""

import json
import math
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cbm_core.images.validation import DecodedFile, StoredImage, store_image
from cbm_core.storage.files import Location, atomic_write, file_checksum
from cbm_shards.format.image_identity import signature
from cbm_shards.format.manifest import Shard, StoredFile
from cbm_shards.format.stored_images import GROUP, INDEX_FIELDS, SIGNATURE
from cbm_shards.hashed_rng import Indices
from cbm_shards.images.image_checks import BadImages
from cbm_shards.packing.work import FAULT, Read, TaskContext

SHARD_RECORD = b"shard"  # the key in the metadata of a `ShardWriter`'s result
CHANGE = "change"
BIT_DEPTH = "bit_depth"


class ShardWriter(NamedTuple):
    """The task of checking and converting some images, and writing them as one shard."""

    folder: Location  # the data set's
    split: str
    number: int  # of the shard, in its split
    samples: range  # the positions of its images in the split
    names: list[str]  # of those images
    read: Read
    max_side: int | None

    @property
    def file_name(self) -> str:
        """The shard's path inside the data set's folder."""
        return f"shards/{self.split}-{self.number:06d}.tar"

    def write(self, rows: pa.Table, context: TaskContext) -> pa.Table:
        """Write the shard, with `rows` as its images' annotations.

        Returns:
            A row for each image: its entry in the index, its signature, its bit depth and any change to its pixels.
            If some images cannot be read, no shard is written, and the only column lists those.
        """
        from webdataset import TarWriter  # takes a second to import

        index = np.empty(len(self.names), INDEX_FIELDS)
        columns: dict[str, list[Any]] = {SIGNATURE: [], BIT_DEPTH: [], CHANGE: []}
        faults = []
        results = context.map_images(self._convert, self.names, self.read)
        images = zip(self.samples, self.names, results, _json_documents(self.names, rows), strict=True)
        with suppress(BadImages), atomic_write(self.folder / self.file_name) as scratch:
            with scratch.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as tar:
                for position, (sample, name, result, document) in enumerate(images):
                    if isinstance(result, str):
                        faults.append(f"{name}: {result}")
                    elif not faults:  # after a fault, the rest are only checked, so that the error names them all
                        image, image_signature = result
                        index[position] = self._append(tar, sample, image, document)
                        columns[SIGNATURE].append(image_signature)
                        columns[BIT_DEPTH].append(image.bit_depth)
                        columns[CHANGE].append(image.change or "")
            if faults:
                raise BadImages  # discards the file
            shard = Shard(images=len(self.names), **file_record(self.file_name, scratch))
        if faults:
            return pa.table({FAULT: faults})
        fields = {field: index[field].copy() for field in INDEX_FIELDS.names or ()}
        return pa.table(fields | columns, metadata={SHARD_RECORD: shard.model_dump_json()})

    def _convert(self, file: DecodedFile) -> tuple[StoredImage, bytes]:
        """Return the image as it will be stored, and the signature by which it is recognised in other data sets."""
        return store_image(file, self.max_side), signature(file)

    def _append(self, tar: Any, sample: int, image: StoredImage, document: bytes) -> tuple[int, ...]:
        """Add an image and its JSON `document` to `tar`, and return the image's entry in the index."""
        key = f"{self.split}-{sample:09d}"
        offset = tar.tarstream.offset + tarfile.BLOCKSIZE
        tar.write({"__key__": key, image.extension: image.content})  # alone, so that its header is the next block
        tar.write({"__key__": key, "json": document})
        where = (self.number, offset, len(image.content), zlib.crc32(image.content))
        return (*where, image.width, image.height, image.orientation, image.height_offset)


def is_whole_shard(path: Location, result: pa.Table | None) -> bool:
    """Return whether the shard at `path` has the size that its writer's `result` records."""
    if result is None:
        return False
    return Shard.model_validate_json(result.schema.metadata[SHARD_RECORD]).bytes == path.stat().st_size


def finish_split(
    folder: Location, split: str, names: list[str], groups: Indices, results: Sequence[pa.Table]
) -> tuple[tuple[Shard, ...], StoredFile]:
    """Write a split's index.

    Args:
        folder: The data set's folder.
        split: The split's name.
        names: The images' names, in their stored order.
        groups: Each image's group number.
        results: What the split's `ShardWriter`s returned, in order.

    Returns:
        The manifest's entries for the shards and for the index.
    """
    joined = pa.concat_tables(results).combine_chunks()
    fields = {field: joined[field].to_numpy() for field in INDEX_FIELDS.names or ()}
    index = pa.table({"image": names, **fields, GROUP: groups, SIGNATURE: joined[SIGNATURE]})
    shards = tuple(Shard.model_validate_json(result.schema.metadata[SHARD_RECORD]) for result in results)
    return shards, write_parquet(folder, f"index/{split}.parquet", index)


def _json_documents(names: list[str], rows: pa.Table) -> Iterator[bytes]:
    """Yield the content of each image's KEY.json. Only other WebDataset readers use these files."""
    counts = np.unique(rows["sample"].to_numpy(), return_counts=True)[1]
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
    annotation = {"label": row.pop("label", None), "concepts": {}, "privileged": {}}
    for column, value in row.items():
        role, name = column.split("/", 1)
        is_missing = isinstance(value, float) and math.isnan(value)
        annotation.setdefault(f"{role}s" if role in ("concept", "finding") else role, {})[name] = (
            None if is_missing else value
        )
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
        return StoredFile(**file_record(name, scratch))


def file_record(name: str, written: Path) -> dict[str, Any]:
    """Return the manifest's fields for the file `written`, which is stored as `name`."""
    return {"path": name, "bytes": written.stat().st_size, "sha256": file_checksum(written)}
