"""A packed data set, opened for reading."""

import copy
import hashlib
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cbm_core.errors import UserError, suggest
from cbm_core.events import Emit, Progress, ignore
from cbm_core.images.validation import decode_file
from cbm_core.machine import usable_cores
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, PathLike, file_checksum, locate
from cbm_shards.format.annotations import ROWS_AT_ONCE, Annotations
from cbm_shards.format.arrow_buffers import read_buffer
from cbm_shards.format.image_identity import SIGNATURE_BYTES, Signatures, signature
from cbm_shards.format.manifest import UNLABELLED, WRONG_CHECKSUM, Split, StoredFile, read_manifest
from cbm_shards.format.samples import Samples
from cbm_shards.format.shard_files import shard_file
from cbm_shards.format.source import visibility_column
from cbm_shards.format.stored_images import GROUP, INDEX_FIELDS, SIGNATURE
from cbm_shards.hashed_rng import Indices
from cbm_shards.parallel import run_ahead
from cbm_shards.problems import listing

CHECKS_AT_ONCE = 8


class Dataset:
    def __init__(self, path: PathLike, schema: Schema | None = None) -> None:
        """Given a model's schema, annotations are encoded as that model knows them."""
        self.folder = locate(path)
        self.manifest = read_manifest(self.folder)
        self.schema = schema or self.manifest.columns
        self._stored: dict[str, Samples] = {}
        self._samples: dict[str, Samples] = {}

    @property
    def base(self) -> Location | None:
        """If this is a layer, the data set that holds its images."""
        home = self.location(next(iter(self.manifest.splits.values())).index).parent.parent.resolve()
        return None if home == self.folder else home

    @cached_property
    def unlabelled(self) -> "Dataset | None":
        """The images that have concepts and no label, as the train split of a data set of their own."""
        if self.manifest.unlabelled is None:
            return None
        part = copy.copy(self)
        part.manifest = self.manifest.model_copy(
            update={"splits": {"train": self.manifest.unlabelled}, UNLABELLED: None}
        )
        part._stored, part._samples = {}, {}
        return part

    def parts(self) -> dict[str, tuple["Dataset", str]]:
        """Each split and any unlabelled images, by name, with the data set and the split to read them from."""
        splits = {name: (self, name) for name in self.manifest.splits}
        return splits | ({UNLABELLED: (self.unlabelled, "train")} if self.unlabelled else {})

    def location(self, file: StoredFile) -> Location:
        """A layer names its images by URL, unless they are on the same file system or in the same bucket."""
        return locate(file.path) if "://" in file.path else self.folder / file.path

    def split(self, name: str) -> Split:
        if name not in self.manifest.splits:
            raise UserError(f"{self.folder} has no {name!r} split. {suggest(name, self.manifest.splits)}")
        return self.manifest.splits[name]

    def samples(self, name: str) -> Samples:
        """The index and the encoded annotations, read once and shared by all loaders and threads."""
        if name not in self._samples:
            stored, kept = self.stored_samples(name), self.kept(name)
            self._samples[name] = stored if kept is None else stored.take(kept)
        return self._samples[name]

    def kept(self, name: str) -> Indices | None:
        """Where a layer has dropped images, the positions of the others in the index."""
        if not self.split(name).dropped:
            return None
        return np.flatnonzero(np.diff(self.stored_samples(name).annotations.first_row))

    def stored_samples(self, name: str) -> Samples:
        """With any dropped images, which have no rows. Features and FFCV's file hold these, so layers share them."""
        if name not in self._stored:
            split = self.split(name)
            file = pq.ParquetFile(self._checked(split.index))
            groups = file.read([GROUP])[GROUP].to_numpy().copy() if GROUP in file.schema_arrow.names else None
            stored = file.read(list(INDEX_FIELDS.names or ()))
            index = np.empty(len(stored), INDEX_FIELDS)
            for field in stored.column_names:
                index[field] = stored[field].to_numpy()
            del stored, file
            pa.default_memory_pool().release_unused()
            annotations = Annotations.read(self._checked(split.annotations), self.schema, len(index))
            pa.default_memory_pool().release_unused()
            shards = [shard_file(self.location(shard), shard) for shard in split.shards]
            self._stored[name] = Samples(index, shards, self.manifest.bit_depth, annotations, groups=groups)
        return self._stored[name]

    def _index(self, name: str, columns: list[str]) -> pa.Table:
        return pq.read_table(self._checked(self.split(name).index), columns=columns)

    def image_names(self, name: str) -> pa.ChunkedArray:
        names, kept = self._index(name, ["image"])["image"], self.kept(name)
        return names if kept is None else names.take(kept)

    def has_signatures(self, name: str) -> bool:
        """Whether the index stores them, so that `signatures` decodes no image."""
        return SIGNATURE in pq.read_schema(self._checked(self.split(name).index)).names

    def signatures(self, name: str) -> Signatures:
        """One for each image of `samples(name)`, for `are_among`. If the index has none, every image is decoded."""
        file, kept = pq.ParquetFile(self._checked(self.split(name).index)), self.kept(name)
        if SIGNATURE in file.schema_arrow.names:
            column = file.read([SIGNATURE])[SIGNATURE]
            found = (column if kept is None else column.take(kept)).to_pylist()
        else:
            samples = self.samples(name)
            jobs = ((None, [partial(_signature_of, samples, sample)]) for sample in range(len(samples)))
            found = [result for _, (result,) in run_ahead(jobs, usable_cores(), 4 * usable_cores())]
        return np.frombuffer(bytearray().join(found), np.uint8).reshape(-1, SIGNATURE_BYTES)

    def row_images(self, name: str) -> pa.ChunkedArray:
        """The name of each annotation row's image."""
        return self._index(name, ["image"])["image"].take(self.rows(name, ["sample"])["sample"])

    def all_image_names(self) -> list[str]:
        return [name for part, split in self.parts().values() for name in part.image_names(split).to_pylist()]

    def rows(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """The annotations as stored: names and raw values, not codes."""
        return pq.read_table(self._checked(self.split(name).annotations), columns=columns)

    def row_batches(self, name: str, columns: list[str]) -> Iterator[pa.RecordBatch]:
        file = pq.ParquetFile(self._checked(self.split(name).annotations))
        yield from file.iter_batches(ROWS_AT_ONCE, columns=columns, use_threads=False)

    def is_invisible(self, name: str) -> NDArray[np.bool_]:
        """(rows, concepts): where the concept is known not to be visible in the image."""
        rows = self.rows(name)
        flags = np.zeros((len(rows), len(self.schema.concepts)), np.bool_)
        for position, concept in enumerate(self.schema.concepts):
            if (column := visibility_column(concept.name)) in rows.column_names:
                flags[:, position] = rows[column].fill_null(1).to_numpy() == 0
        return flags

    def verify(self, checksums: bool, emit: Emit = ignore) -> None:
        """Name every file that is missing, has the wrong size or, if asked, the wrong checksum."""
        files = [file for split in self.manifest.stored_splits.values() for file in split.files]
        faults = []
        jobs = ((None, [partial(self._fault, file, checksums)]) for file in files)
        for _, (fault,) in run_ahead(jobs, CHECKS_AT_ONCE, CHECKS_AT_ONCE):
            faults.append(fault)
            emit(Progress("verifying", len(faults), len(files)))
        if any(faults):
            raise UserError(listing(f"{self.folder} is not whole", list(filter(None, faults))))

    def _checked(self, file: StoredFile) -> pa.BufferReader:
        if fault := self._fault(file, checksums=False):
            raise UserError(fault)
        content = read_buffer(self.location(file))
        if hashlib.sha256(content).hexdigest() != file.sha256:
            raise UserError(f"{self.location(file)} {WRONG_CHECKSUM}")
        return pa.BufferReader(content)

    def _fault(self, file: StoredFile, checksums: bool) -> str | None:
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
