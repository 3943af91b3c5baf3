"""Lists the images that `predict` works on: those that are given to it, or those of a packed data set's split."""

import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbm_core.errors import UserError
from cbm_core.images.decoding import Pixels
from cbm_core.images.inputs import Images, image_list, is_path
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Schema, check_same_kinds
from cbm_core.storage.files import json_digest
from cbm_jobs.common.pictures import read_packed_image
from cbm_jobs.prediction.image_files import find_images
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import finding_column


@dataclass(frozen=True)
class ImageSource:
    """An image that has not been read yet, with what is known about it."""

    name: Any  # its path, its name in the data set, or else its position among the given images
    read: Callable[[], Pixels]
    index: Any = None  # its index in the Series or the table that it came from
    labels: list[Any] = field(default_factory=list)  # for each annotation row: its label, or a dict of findings
    concepts: list[float] = field(default_factory=list)  # the codes in its first annotation row, if they were wanted

    @property
    def truth(self) -> Any:
        """The commonest of its classes, the findings that at least half of its rows have, or its mean real label."""
        if isinstance(self.labels[0], dict):
            known = {name: [row[name] for row in self.labels if row[name] is not None] for name in self.labels[0]}
            return [name for name, values in known.items() if values and statistics.fmean(values) >= 0.5]
        return statistics.mode(self.labels) if isinstance(self.labels[0], str) else statistics.fmean(self.labels)


class GivenImages:
    """The `images` that a user gives, with each folder replaced by its images. Of a file, it keeps only the name.

    Attributes:
        names: Each image's path as it was given, or else its position among the given images.
        in_memory: The images that are not files, by name.
        other_files: The files in those folders that are not images.
        are_remote: Whether any image is in a bucket.
        origin: Says where the images come from, and stays the same if some of them change.
    """

    def __init__(self, images: Images) -> None:
        given = image_list(images)
        self.names: list[Any] = []
        self.in_memory: dict[int, Any] = {}
        self.other_files: list[str] = []
        self._indices: list[Any] = []
        self._working_folder = str(Path.cwd())  # a worker has another one
        for position, image in enumerate(given):
            if is_path(image):
                files, others = find_images(image)
                self.names += files
                self.other_files += others
            else:
                self.names.append(position)
                self.in_memory[position] = image
            if isinstance(images, pd.Series):
                self._indices += [images.index[position]] * (len(self.names) - len(self._indices))
        if not self.names:
            raise UserError(f"There are no images in {', '.join(map(str, given)) or 'an empty list'}.")
        paths = [self._full_path(str(image)) for image in given if is_path(image)]
        self.are_remote = any("://" in path for path in paths)
        self.origin = os.path.commonpath([path.lstrip("/") for path in paths] or [""])

    def __len__(self) -> int:
        return len(self.names)

    @property
    def local_files(self) -> list[Path]:
        """A file that every worker must be able to see, unless the images are in a bucket."""
        return [] if self.are_remote else [Path(self._full_path(self.names[0]))]

    def source(self, position: int, model: SavedModel) -> ImageSource:
        """Return the image at `position`, as `model` reads it."""
        name = self.names[position]
        image = self._full_path(name) if isinstance(name, str) else self.in_memory[name]
        return ImageSource(name, partial(model.read_image, image), self._indices[position] if self._indices else None)

    def digest(self, positions: range) -> str:
        """Return a hash of the names of the files at `positions`, and of the local ones' sizes and times of change."""
        names = self.names[positions.start : positions.stop]
        return json_digest([names, [_size_and_time(self._full_path(name)) for name in names]])

    def _full_path(self, name: str) -> str:
        # pathlib would take longer than decoding a small image.
        return name if "://" in name else os.path.join(self._working_folder, os.path.expanduser(name))  # noqa: PTH111, PTH118


def _size_and_time(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:  # it is in a bucket, or reading it will report the error
        return None
    return status.st_size, status.st_mtime_ns


class PackedImages:
    """The images of a split, with their labels.

    Args:
        dataset: The packed data set.
        split: The split.
        schema: The model's schema, whose kinds of label and input must be the data's.
        in_table_order: Whether they have the order of the table that they were packed from. Otherwise they have the
            order in which they are stored, which packing drew at random, and which is faster to read.
    """

    def __init__(self, dataset: Dataset, split: str, schema: Schema, in_table_order: bool = False) -> None:
        check_same_kinds(schema, dataset.schema)
        samples = Dataset(dataset.folder, Schema(label=dataset.schema.label)).samples(split)  # concepts can be large
        findings = dataset.schema.label.findings
        rows = dataset.rows(split, [*(map(finding_column, findings) if findings else ["label"]), "source_row"])
        self._stored = samples.without_annotations()
        self._names = dataset.image_names(split).combine_chunks()
        labels = rows.drop_columns("source_row").combine_chunks()
        self._labels = labels.rename_columns(findings) if findings else labels["label"]
        self._first_rows = samples.annotations.first_row
        self._table_rows = rows["source_row"].to_numpy()[self._first_rows[:-1]]
        self._order = np.argsort(self._table_rows, kind="stable") if in_table_order else np.arange(len(samples))
        self.origin = f"{split} of {dataset.manifest.fingerprint}"
        index_file = dataset.location(dataset.split(split).index)
        self.are_remote = not isinstance(index_file, Path)
        self.local_files = [index_file] if isinstance(index_file, Path) else []

    def __len__(self) -> int:
        return len(self._order)

    @property
    def names(self) -> list[str]:
        """The images' names in the data set."""
        names: list[str] = self._names.take(self._order).to_pylist()
        return names

    def source(self, position: int, model: SavedModel | None = None) -> ImageSource:
        """Return the image at `position`. Its index is its first row in the table that it was packed from."""
        sample = int(self._order[position])
        labels = self._labels[self._first_rows[sample] : self._first_rows[sample + 1]].to_pylist()
        read = partial(read_packed_image, self._stored, sample)
        return ImageSource(self._names[sample].as_py(), read, int(self._table_rows[sample]), labels)

    def digest(self, positions: range) -> str:
        """Return a hash that stands for the images at `positions`."""
        return json_digest([self.origin, positions.start, positions.stop])


def list_given_images(images: Images, model: SavedModel) -> tuple[list[ImageSource], list[str]]:
    """Return a source for each of the `images` as `model` reads it, and the other files in any folders among them."""
    given = GivenImages(images)
    return [given.source(position, model) for position in range(len(given))], given.other_files


def list_packed_images(dataset: Dataset, split: str, schema: Schema, first: int) -> list[ImageSource]:
    """Return the `first` stored images of a split, with their recorded concepts. See `PackedImages`."""
    packed = PackedImages(dataset, split, schema)
    annotations = dataset.samples(split).annotations
    return [
        replace(packed.source(sample), concepts=annotations.concepts[annotations.first_row[sample]].tolist())
        for sample in range(min(first, len(packed)))
    ]
