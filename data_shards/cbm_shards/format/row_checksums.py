"""Checksums of the val and test rows, which show whether two runs were scored on the same data."""

import hashlib
from functools import lru_cache

import pandas as pd

from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import concept_column, finding_column


@lru_cache(maxsize=1)  # a sweep asks for each trial
def row_checksums(dataset: Dataset) -> dict[str, str]:
    """Return checksums of the val and test splits of `dataset`.

    The keys "val" and "test" cover the images and labels. "val/concepts" and "test/concepts" cover the concepts too.
    """
    checksums: dict[str, str] = {}
    concepts = sorted(concept_column(concept.name) for concept in dataset.schema.concepts)
    label = sorted(map(finding_column, dataset.schema.label.findings)) or ["label"]
    for split in ("val", "test"):
        if split in dataset.manifest.splits:
            samples = dataset.samples(split)
            rows = dataset.rows(split, [*label, *concepts]).to_pandas()
            index = samples.index[samples.annotations.images]
            rows.insert(0, "image", index["size"].astype("int64") << 32 | index["crc32"])
            checksums[split] = _checksum(rows[["image", *label]])
            checksums[f"{split}/concepts"] = _checksum(rows)
    return checksums


def _checksum(rows: pd.DataFrame) -> str:
    """Return a hash of `rows` that does not depend on their order, since packing shuffles them."""
    header, *lines = rows.to_csv(index=False, lineterminator="\n").split("\n")
    return hashlib.sha256("\n".join([header, *sorted(lines)]).encode()).hexdigest()[:16]
