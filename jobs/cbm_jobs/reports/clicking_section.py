"""The section of the page in which a person clicks the object's parts, for `cbm pack --parts`."""

from typing import Any

import numpy as np

from cbm_core.storage.spreadsheets import FORMULA
from cbm_jobs.common.pictures import data_url, read_packed_image
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.parts import ENOUGH_IMAGES, FEWEST_IMAGES, MOST_PARTS

LONGEST_SIDE = 448
MORE_IMAGES = 5  # for data that has clicks already


def clicking_section(dataset: Dataset) -> dict[str, Any] | None:
    """Return the training images to click, or None if there are too few.

    Images that are clicked already come first, with their clicks, so that a saved table keeps those.
    """
    if (
        dataset.schema.embedding
        or "train" not in dataset.manifest.splits
        or dataset.split("train").images < FEWEST_IMAGES
    ):
        return None
    samples = dataset.stored_samples("train")
    kept = dataset.kept("train")
    names = dataset.image_names("train")
    stored = np.arange(len(samples)) if kept is None else kept  # a layer may have dropped some
    clicks = {image.sample: image.clicks for image in dataset.manifest.clicked if image.sample in stored}
    count = max(ENOUGH_IMAGES, len(clicks) + MORE_IMAGES)
    images = [
        {
            "name": names[int(stored.searchsorted(sample))].as_py(),
            "picture": data_url(read_packed_image(samples, sample), LONGEST_SIDE, quality=80),
            "clicks": [[part, clicks[sample].get(part, [])] for part in dataset.schema.parts]
            if sample in clicks
            else [],
        }
        for sample in list(dict.fromkeys([*clicks, *stored[:count].tolist()]))[:count]
    ]
    return {
        "key": dataset.manifest.fingerprint,  # of the clicks, in the browser's storage
        "parts": dataset.schema.parts,
        "fewest": FEWEST_IMAGES,
        "mostParts": MOST_PARTS,
        "formula": FORMULA.pattern.replace(r"\Z", "$"),
        "images": images,
    }
