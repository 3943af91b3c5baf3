"""Lists the images that `predict` works on: those that are given to it, or those of a packed data set's split."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from typing import Any

import pandas as pd

from cbm_core.errors import UserError
from cbm_core.images.decoding import Pixels, decode
from cbm_core.images.inputs import Images, image_list, is_path
from cbm_core.saved.model import SavedModel
from cbm_core.schema import Label
from cbm_jobs.prediction.image_files import find_images
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Samples


@dataclass(frozen=True)
class ImageSource:
    """An image that has not been read yet, with what is known about it."""

    name: Any  # its path, its name in the data set, or else its position among the given images
    read: Callable[[], Pixels]
    index: Any = None  # its index in the Series or the table that it came from
    labels: list[Any] = field(default_factory=list)  # one for each of its annotation rows
    concepts: list[float] = field(default_factory=list)  # the codes in its first annotation row, if they were wanted

    @property
    def truth(self) -> Any:
        """The commonest of its classes, or the mean of its real labels."""
        return statistics.mode(self.labels) if isinstance(self.labels[0], str) else statistics.fmean(self.labels)


def list_given_images(images: Images, model: SavedModel) -> tuple[list[ImageSource], list[str]]:
    """Return a source for each of the `images` as `model` reads it, and the other files in any folders among them."""
    given = image_list(images)
    indices = list(images.index) if isinstance(images, pd.Series) else [None] * len(given)
    sources = []
    other_files = []
    for position, (image, index) in enumerate(zip(given, indices, strict=True)):
        if is_path(image):
            files, others = find_images(image)
            sources += [ImageSource(file, partial(model.read_image, file), index) for file in files]
            other_files += others
        else:
            sources.append(ImageSource(position, partial(model.read_image, image), index))
    if not sources:
        raise UserError(f"There are no images in {', '.join(map(str, given)) or 'an empty list'}.")
    return sources, other_files


def list_packed_images(dataset: Dataset, split: str, label: Label, first: int | None = None) -> list[ImageSource]:
    """List the images of a split in the order in which they are stored, which packing drew at random.

    Args:
        dataset: The packed data set.
        split: The split to list.
        label: The model's label, which must be of the same kind as the data's.
        first: If given, only this many images are listed, and they come with their recorded concepts.

    Returns:
        A source for each image. Its index is its first row in the table that it was packed from.
    """
    if label.is_real != dataset.schema.label.is_real:
        raise UserError("The model and the data differ in their label: one has classes, the other real values.")
    samples = dataset.samples(split)
    names = dataset.image_names(split).to_pylist()
    rows = dataset.rows(split)
    labels = rows["label"].to_pylist()
    first_rows = samples.annotations.first_row
    table_rows = rows["source_row"].to_numpy()[first_rows[:-1]].tolist()
    sources = []
    for sample, (start, stop) in enumerate(islice(pairwise(first_rows.tolist()), first)):
        concepts = samples.annotations.concepts[start].tolist() if first else []
        read = partial(read_packed_image, samples, sample)
        sources.append(ImageSource(names[sample], read, table_rows[sample], labels[start:stop], concepts))
    return sources


def read_packed_image(samples: Samples, sample: int) -> Pixels:
    """Decode the whole image that has the position `sample` among the `samples` of a split."""
    *_, orientation, height_offset = samples.index.item(sample)
    return decode(samples.content(sample), height_offset, orientation)
