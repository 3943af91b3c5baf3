"""Names what a split is scored against, whatever else differs between two data sets."""

import hashlib
from functools import lru_cache

import pandas as pd

from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import concept_column


@lru_cache(maxsize=1)  # a sweep asks for each trial
def row_checksums(dataset: Dataset) -> dict[str, str]:
    """For val and test: one of the images' bytes with their labels, and one with their concepts too."""
    found: dict[str, str] = {}
    for split in ("val", "test"):
        if split in dataset.manifest.splits:
            samples, concepts = (
                dataset.samples(split),
                sorted(concept_column(own.name) for own in dataset.schema.concepts),
            )
            rows, index = (
                dataset.rows(split, ["label", *concepts]).to_pandas(),
                samples.index[samples.annotations.images],
            )
            rows.insert(0, "image", index["size"].astype("int64") << 32 | index["crc32"])
            found |= {split: _checksum(rows[["image", "label"]]), f"{split}/concepts": _checksum(rows)}
    return found


def _checksum(rows: pd.DataFrame) -> str:
    """In any order, since packing shuffles them."""
    header, *lines = rows.to_csv(index=False, lineterminator="\n").split("\n")
    return hashlib.sha256("\n".join([header, *sorted(lines)]).encode()).hexdigest()[:16]
