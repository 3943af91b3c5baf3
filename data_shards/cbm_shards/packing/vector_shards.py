"""Writes a split of embeddings. Its one shard is a .npy file, and its index points at that file's rows."""

import zlib

import numpy as np
import pandas as pd
import pyarrow as pa

from cbm_core.storage.files import Location, atomic_write
from cbm_shards.format.image_identity import vector_digests, vector_signature
from cbm_shards.format.manifest import Shard
from cbm_shards.format.source import NamedVectors
from cbm_shards.format.stored_images import INDEX_FIELDS, SIGNATURE
from cbm_shards.hashed_rng import Indices
from cbm_shards.packing.copies import Copies
from cbm_shards.packing.shard_writer import BIT_DEPTH, CHANGE, SHARD_RECORD, file_record

ROWS_AT_ONCE = 4096


def find_identical_vectors(vectors: NamedVectors, names: list[str], classes: Indices) -> Copies:
    """Return the sets of copies among the `vectors` with these `names`. Their `classes` do not matter."""
    digests = vector_digests(vectors.of(names), names)
    identical = np.asarray(pd.factorize(np.array(digests, object))[0], np.int64)
    return Copies(identical, identical, identical, np.empty(0, np.int64))


def write_vector_shard(folder: Location, split: str, names: list[str], vectors: NamedVectors) -> pa.Table:
    """Write the `vectors` with these `names` as the shard of a `split` in `folder`. See `ShardWriter.write`."""
    file_name = f"shards/{split}-000000.npy"
    width = vectors.embedding.width
    index = np.zeros(len(names), INDEX_FIELDS)
    signatures: list[bytes] = []
    with atomic_write(folder / file_name) as scratch:
        with scratch.open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(names), width)}
            np.lib.format.write_array_header_1_0(file, header)
            index["offset"] = file.tell() + 4 * width * np.arange(len(names))
            for start in range(0, len(names), ROWS_AT_ONCE):
                rows = slice(start, start + ROWS_AT_ONCE)
                block = vectors.of(names[rows])
                file.write(block.data)
                index["crc32"][rows] = list(map(zlib.crc32, block))
                signatures += map(vector_signature, vector_digests(block, names[rows]))
        shard = Shard(images=len(names), **file_record(file_name, scratch))
    for field, value in {"size": 4 * width, "width": width, "height": 1, "orientation": 1}.items():
        index[field] = value
    fields = {field: index[field].copy() for field in INDEX_FIELDS.names or ()}
    columns = {SIGNATURE: signatures, BIT_DEPTH: np.full(len(names), 32), CHANGE: pa.repeat("", len(names))}
    return pa.table(fields | columns, metadata={SHARD_RECORD: shard.model_dump_json()})
