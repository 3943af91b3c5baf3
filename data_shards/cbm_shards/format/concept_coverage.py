"""How much of the concepts is known."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbm_core.errors import some
from cbm_shards.format.annotations import Annotations
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import UNLABELLED


def has_concepts(rows: Annotations) -> NDArray[np.bool_]:
    """For each image, whether any of its rows has a value of any concept."""
    found: NDArray[np.bool_] = np.logical_or.reduceat(~np.isnan(rows.concepts).all(1), rows.first_row[:-1])
    return found


def concept_coverage(dataset: Dataset) -> dict[str, dict[str, int]]:
    """By split, its images and those with a value of some concept."""
    known = {name: has_concepts(part.samples(split).annotations) for name, (part, split) in dataset.parts().items()}
    return {name: {"images": len(own), "with_concepts": int(own.sum())} for name, own in known.items()}


def coverage_sentence(coverage: dict[str, Any]) -> str | None:
    """None if every image has a label and concepts."""
    if UNLABELLED not in coverage and all(own["images"] == own["with_concepts"] for own in coverage.values()):
        return None
    counts = (f"{own['with_concepts']:,} of {own['images']:,} {name}" for name, own in coverage.items())
    return f"Images with any concept known: {', '.join(counts)}."


def is_mostly_unknown(dataset: Dataset, split: str) -> str | None:
    """How few of the split's images have concepts, if that is under half."""
    known = has_concepts(dataset.samples(split).annotations)
    return f"Only {known.sum():,} of the {len(known):,} {split} images have concepts" if known.mean() < 0.5 else None


def classes_without_concepts(dataset: Dataset) -> Iterator[str]:
    """A warning, if there are any."""
    schema = dataset.schema
    if schema.concepts and schema.label.classes and "train" in dataset.manifest.splits:
        rows = dataset.samples("train").annotations
        if len(lacking := np.setdiff1d(rows.label, rows.label[has_concepts(rows)[rows.images]])):
            yield (
                f"{len(lacking):,} of {len(schema.label.classes):,} classes have no training image with a concept, so "
                f"theirs are guessed from other classes: {some((schema.label.classes[n] for n in lacking), 5)}. "
                "Give them a row in --class-concepts, or label the images that `cbm label-next` lists."
            )
