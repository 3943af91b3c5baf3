"""A packed data set, opened for reading."""

import copy
import hashlib
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cbm_core.errors import UserError, suggest
from cbm_core.events import Emit, Progress, ignore_event
from cbm_core.images.validation import decode_file
from cbm_core.machine import usable_cores
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, PathLike, file_checksum, to_location
from cbm_shards.format.annotations import ROWS_AT_ONCE, Annotations
from cbm_shards.format.arrow_buffers import read_buffer
from cbm_shards.format.image_identity import SIGNATURE_BYTES, Signatures, signature
from cbm_shards.format.manifest import UNLABELLED, WRONG_CHECKSUM, Split, StoredFile, read_manifest
from cbm_shards.format.samples import Features, Samples
from cbm_shards.format.shard_files import shard_file
from cbm_shards.format.source import metadata_column, visibility_column
from cbm_shards.format.stored_images import GROUP, INDEX_FIELDS, SIGNATURE
from cbm_shards.hashed_rng import Indices
from cbm_shards.parallel import run_ahead
from cbm_shards.problems import bullet_list

CHECKS_AT_ONCE = 8


class Dataset:
    """A packed data set, opened for reading. Its files are read when first needed, and checked against the manifest.

    A *layer* is a data set that has annotations of its own, but refers to the images of another one, its *base*. In
    every method, `name` is the name of a split.

    Args:
        path: The data set's folder or URL.
        schema: A model's schema, to encode the annotations as that model knows them. By default, the data's schema.
    """

    def __init__(self, path: PathLike, schema: Schema | None = None) -> None:
        self.folder = to_location(path)
        self.manifest = read_manifest(self.folder)
        self.schema = schema or self.manifest.columns
        self._stored: dict[str, Samples] = {}
        self._samples: dict[str, Samples] = {}

    @property
    def base(self) -> Location | None:
        """The folder of the data set that holds this layer's images, or None if this is not a layer."""
        home = self.location(next(iter(self.manifest.splits.values())).index).parent.parent.resolve()
        return None if home == self.folder else home

    @cached_property
    def unlabelled(self) -> "Dataset | None":
        """The images that have concepts but no label, as the train split of a separate `Dataset`. None if absent."""
        if self.manifest.unlabelled is None:
            return None
        part = copy.copy(self)
        part.manifest = self.manifest.model_copy(
            update={"splits": {"train": self.manifest.unlabelled}, UNLABELLED: None}
        )
        part._stored, part._samples = {}, {}
        return part

    def parts(self) -> dict[str, tuple["Dataset", str]]:
        """Map the name of each split, and "unlabelled", to the `Dataset` and the split name to read those images by."""
        splits = {name: (self, name) for name in self.manifest.splits}
        return splits | ({UNLABELLED: (self.unlabelled, "train")} if self.unlabelled else {})

    def location(self, file: StoredFile) -> Location:
        """Return the path or URL of a `file` that the manifest lists.

        A layer names its images by URL, unless they are on the same file system or in the same bucket.
        """
        return to_location(file.path) if "://" in file.path else self.folder / file.path

    def split(self, name: str) -> Split:
        """Return the manifest's entry for a split. Raise a `UserError` if there is no such split."""
        if name not in self.manifest.splits:
            raise UserError(f"{self.folder} has no {name!r} split. {suggest(name, self.manifest.splits)}")
        return self.manifest.splits[name]

    def samples(self, name: str) -> Samples:
        """Return a split's image index and encoded annotations. They are read once, and shared by all loaders."""
        if name not in self._samples:
            stored = self.stored_samples(name)
            kept = self.kept(name)
            self._samples[name] = stored if kept is None else stored.take(kept)
        return self._samples[name]

    def kept(self, name: str) -> Indices | None:
        """Return the index positions of the images that a layer keeps in a split, or None if it drops none."""
        if not self.split(name).dropped:
            return None
        return np.flatnonzero(np.diff(self.stored_samples(name).annotations.first_row))

    def stored_samples(self, name: str) -> Samples:
        """Return a split's samples including the images that a layer has dropped, which have no rows.

        Stored features and FFCV's file cover all these images, so that a layer can share them with its base.
        """
        if name not in self._stored:
            split = self.split(name)
            file = pq.ParquetFile(self._read_verified(split.index))
            groups = file.read([GROUP])[GROUP].to_numpy().copy() if GROUP in file.schema_arrow.names else None
            stored = file.read(list(INDEX_FIELDS.names or ()))
            index = np.empty(len(stored), INDEX_FIELDS)
            for field in stored.column_names:
                index[field] = stored[field].to_numpy()
            del stored, file
            pa.default_memory_pool().release_unused()
            annotations = Annotations.read(self._read_verified(split.annotations), self.schema, len(index))
            pa.default_memory_pool().release_unused()
            shards = [shard_file(self.location(shard), shard) for shard in split.shards]
            vectors = self._read_vectors(split.shards[0]) if self.manifest.columns.embedding else None
            self._stored[name] = Samples(index, shards, self.manifest.bit_depth, annotations, vectors, groups)
        return self._stored[name]

    def _read_vectors(self, shard: StoredFile) -> Features:
        """Return the embeddings in `shard`, after checking it. A local file is mapped, and not read into memory."""
        if not isinstance(path := self.location(shard), Path):
            return np.asarray(np.load(self._read_verified(shard)))
        if fault := self._find_fault(shard, checksums=True):
            raise UserError(fault)
        return np.asarray(np.load(path, mmap_mode="c"))

    def _index(self, name: str, columns: list[str]) -> pa.Table:
        """Read some `columns` of a split's index file."""
        return pq.read_table(self._read_verified(self.split(name).index), columns=columns)

    def image_names(self, name: str) -> pa.ChunkedArray:
        """Return the name of each image of a split, in the order of `samples`."""
        names = self._index(name, ["image"])["image"]
        kept = self.kept(name)
        return names if kept is None else names.take(kept)

    def has_signatures(self, name: str) -> bool:
        """Return True if a split's index stores signatures, so that `signatures` needs to decode no image."""
        return SIGNATURE in pq.read_schema(self._read_verified(self.split(name).index)).names

    def signatures(self, name: str) -> Signatures:
        """Return the signature of each image of a split, by which the image is recognised in other data sets.

        The shape is (images, SIGNATURE_BYTES). If the index stores none, every image is decoded to compute them.
        """
        file = pq.ParquetFile(self._read_verified(self.split(name).index))
        kept = self.kept(name)
        if SIGNATURE in file.schema_arrow.names:
            column = file.read([SIGNATURE])[SIGNATURE]
            found = (column if kept is None else column.take(kept)).to_pylist()
        else:
            samples = self.samples(name)
            jobs = ((None, [partial(_signature_of, samples, sample)]) for sample in range(len(samples)))
            found = [result for _, (result,) in run_ahead(jobs, usable_cores(), 4 * usable_cores())]
        return np.frombuffer(bytearray().join(found), np.uint8).reshape(-1, SIGNATURE_BYTES)

    def row_images(self, name: str) -> pa.ChunkedArray:
        """Return the image's name for each annotation row of a split."""
        return self._index(name, ["image"])["image"].take(self.rows(name, ["sample"])["sample"])

    def all_image_names(self) -> list[str]:
        """Return the names of the images of all splits, and of the unlabelled images."""
        return [name for part, split in self.parts().values() for name in part.image_names(split).to_pylist()]

    def rows(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Return a split's annotation rows as stored, with names and raw values. `columns` selects some columns."""
        return pq.read_table(self._read_verified(self.split(name).annotations), columns=columns)

    def row_batches(self, name: str, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield some `columns` of a split's stored annotation rows in parts, to limit the memory used."""
        file = pq.ParquetFile(self._read_verified(self.split(name).annotations))
        yield from file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)

    def metadata_names(self, name: str) -> list[str]:
        """Return the names of the columns of metadata that a split has, such as a site or a camera."""
        prefix = metadata_column("")
        stored = pq.read_schema(self._read_verified(self.split(name).annotations)).names
        return [column.removeprefix(prefix) for column in stored if column.startswith(prefix)]

    def is_invisible(self, name: str) -> NDArray[np.bool_]:
        """Return where a concept is marked as not visible in the image, for a split. The shape is (rows, concepts)."""
        rows = self.rows(name)
        flags = np.zeros((len(rows), len(self.schema.concepts)), np.bool_)
        for position, concept in enumerate(self.schema.concepts):
            if (column := visibility_column(concept.name)) in rows.column_names:
                flags[:, position] = rows[column].fill_null(1).to_numpy() == 0
        return flags

    def verify(self, checksums: bool, emit: Emit = ignore_event) -> None:
        """Raise a `UserError` that names every file that is missing or has the wrong size.

        With `checksums`, also read every file and compare its checksum. `emit` receives the progress.
        """
        files = [file for split in self.manifest.stored_splits.values() for file in split.files]
        faults = []
        jobs = ((None, [partial(self._find_fault, file, checksums)]) for file in files)
        for _, (fault,) in run_ahead(jobs, CHECKS_AT_ONCE, CHECKS_AT_ONCE):
            faults.append(fault)
            emit(Progress("verifying", len(faults), len(files)))
        if any(faults):
            raise UserError(bullet_list(f"{self.folder} is not whole", list(filter(None, faults))))

    def _read_verified(self, file: StoredFile) -> pa.BufferReader:
        """Read `file` into memory. Raise a `UserError` if its size or checksum differs from the manifest's."""
        if fault := self._find_fault(file, checksums=False):
            raise UserError(fault)
        content = read_buffer(self.location(file))
        if hashlib.sha256(content).hexdigest() != file.sha256:
            raise UserError(f"{self.location(file)} {WRONG_CHECKSUM}")
        return pa.BufferReader(content)

    def _find_fault(self, file: StoredFile, checksums: bool) -> str | None:
        """Return a sentence that says what is wrong with `file`, or None if nothing is."""
        path = self.location(file)
        try:
            size = path.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return f"{path} is missing." + (" A layer needs the data set that it was made from." if self.base else "")
        if size != file.bytes:
            return f"{path} is damaged: it has {size:,} bytes, and the manifest says {file.bytes:,}."
        return f"{path} {WRONG_CHECKSUM}" if checksums and file_checksum(path) != file.sha256 else None


def _signature_of(samples: Samples, sample: int) -> bytes:
    return signature(decode_file(samples.content(sample)))
