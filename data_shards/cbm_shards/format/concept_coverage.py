"""Count the images whose concepts are known, and describe the gaps to the user."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cbm_core.errors import short_list
from cbm_shards.format.annotations import Annotations
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import UNLABELLED


def has_concepts(rows: Annotations) -> NDArray[np.bool_]:
    """Return for each image of `rows` whether any of its rows has a value for any concept."""
    found: NDArray[np.bool_] = np.logical_or.reduceat(~np.isnan(rows.concepts).all(1), rows.first_row[:-1])
    return found


def concept_coverage(dataset: Dataset) -> dict[str, dict[str, int]]:
    """Return for each split of `dataset` its number of "images", and how many of them are "with_concepts"."""
    known = {name: has_concepts(part.samples(split).annotations) for name, (part, split) in dataset.parts().items()}
    return {name: {"images": len(is_known), "with_concepts": int(is_known.sum())} for name, is_known in known.items()}


def coverage_sentence(coverage: dict[str, Any]) -> str | None:
    """Describe a `concept_coverage` result in one sentence. Return None if every image has a label and concepts."""
    if UNLABELLED not in coverage and all(split["images"] == split["with_concepts"] for split in coverage.values()):
        return None
    counts = (f"{split['with_concepts']:,} of {split['images']:,} {name}" for name, split in coverage.items())
    return f"Images with any concept known: {', '.join(counts)}."


def describe_low_coverage(dataset: Dataset, split: str) -> str | None:
    """Return a phrase that says how few images of `split` have concepts, or None if at least half have some."""
    known = has_concepts(dataset.samples(split).annotations)
    return f"Only {known.sum():,} of the {len(known):,} {split} images have concepts" if known.mean() < 0.5 else None


def warn_of_classes_without_concepts(dataset: Dataset) -> Iterator[str]:
    """Yield a warning if some classes of `dataset` have no training image with a known concept."""
    schema = dataset.schema
    if schema.concepts and schema.label.classes and "train" in dataset.manifest.splits:
        rows = dataset.samples("train").annotations
        if len(lacking := np.setdiff1d(rows.label, rows.label[has_concepts(rows)[rows.images]])):
            yield (
                f"{len(lacking):,} of {len(schema.label.classes):,} classes have no training image with a concept, so "
                f"theirs are guessed from other classes: {short_list((schema.label.classes[n] for n in lacking), 5)}. "
                "Give them a row in --class-concepts, or label the images that `cbm label-next` lists."
            )
