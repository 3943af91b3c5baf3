"""The images that `predict` works on: those that are given to it, or those of a packed data set's split."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from typing import Any

import pandas as pd

from cbm_core.errors import UserError
from cbm_core.images.decoding import Pixels, decode
from cbm_core.images.inputs import Images, image_list, is_path, pixels_of
from cbm_core.schema import ImageReading, Label
from cbm_jobs.prediction.image_files import find_images
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples


@dataclass(frozen=True)
class ImageSource:
    name: Any  # its path, its name in the data set, or else its position among the given images
    read: Callable[[], Pixels]
    index: Any = None  # in the Series or the table that it came from
    labels: list[Any] = field(default_factory=list)  # one for each of its annotation rows
    concepts: list[float] = field(default_factory=list)  # the codes in the first of them, if they were asked for

    @property
    def truth(self) -> Any:
        """The commonest of its classes, or the mean of its values."""
        return statistics.mode(self.labels) if isinstance(self.labels[0], str) else statistics.fmean(self.labels)


def given_images(
    images: Images, image_reading: ImageReading, bit_depth: int | None = None
) -> tuple[list[ImageSource], list[str]]:
    """The images, and the other files in any folders among them. The other arguments are those of `pixels_of`."""
    each, sources, others = image_list(images), [], []
    indices = list(images.index) if isinstance(images, pd.Series) else [None] * len(each)
    for position, (image, index) in enumerate(zip(each, indices, strict=True)):
        if is_path(image):
            files, own_others = find_images(image)
            sources += [ImageSource(name, partial(pixels_of, name, image_reading, bit_depth), index) for name in files]
            others += own_others
        else:
            sources.append(ImageSource(position, partial(pixels_of, image, image_reading, bit_depth), index))
    if not sources:
        raise UserError(f"There are no images in {', '.join(map(str, each)) or 'an empty list'}.")
    return sources, others


def packed_pixels(samples: Samples, sample: int) -> Pixels:
    *_, orientation, height_offset = samples.index.item(sample)
    return decode(samples.content(sample), height_offset, orientation)


def packed_images(dataset: Dataset, split: str, label: Label, first: int | None = None) -> list[ImageSource]:
    """In the order in which they are stored. Each one's index is its row in the table that it was packed from.

    With `first`, only so many, which packing drew at random, and with their concepts.
    """
    if label.is_real != dataset.schema.label.is_real:
        raise UserError("The model and the data differ in their label: one has classes, the other real values.")
    samples, names, rows = dataset.samples(split), dataset.image_names(split).to_pylist(), dataset.rows(split)
    labels, first_rows = rows["label"].to_pylist(), samples.annotations.first_row

    spans = islice(enumerate(pairwise(first_rows.tolist())), first)
    positions = rows["source_row"].to_numpy()[first_rows[:-1]].tolist()
    recorded = samples.annotations.concepts[:, : None if first else 0]
    return [
        ImageSource(
            names[n], partial(packed_pixels, samples, n), positions[n], labels[start:stop], recorded[start].tolist()
        )
        for n, (start, stop) in spans
    ]
