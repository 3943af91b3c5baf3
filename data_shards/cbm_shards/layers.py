"""A layer: new training annotations for the images of a data set, which stay where they are."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from cbm_core.files import write_json
from cbm_core.schema import PrivilegedKind, Schema
from cbm_shards.dataset import Dataset
from cbm_shards.manifest import MANIFEST, Manifest, Split, StoredFile
from cbm_shards.shard_writer import write_parquet
from cbm_shards.source import fit_privileged, privileged_column

FileT = TypeVar("FileT", bound=StoredFile)
MODEL_PRIVILEGED: dict[str, PrivilegedKind] = {
    "annotator": "categorical",
    **dict.fromkeys(("probability", "model_accuracy", "log_parameters"), "numeric"),
}


def keeps_concepts(base: Dataset) -> bool:
    """With several rows to an image, a new row has no one row to take its concepts from."""
    return base.split("train").rows == base.split("train").images


def write_layer(base: Dataset, out: Path, train: pd.DataFrame, privileged: Mapping[str, PrivilegedKind]) -> None:
    """`train` has sample, label (a class index) and the privileged columns. Val and test keep their labels."""
    train = train.sort_values("sample", kind="stable", ignore_index=True)
    assert np.array_equal(train["sample"].unique(), np.arange(base.split("train").images))
    schema = Schema(
        label=base.schema.label,
        concepts=base.schema.concepts if keeps_concepts(base) else (),
        privileged=tuple(fit_privileged(name, kind, train[name]) for name, kind in privileged.items()),
    )

    def from_here(file: FileT) -> FileT:
        return file.model_copy(update={"path": Path(os.path.relpath(base.folder / file.path, out)).as_posix()})

    splits = {}
    for name, split in base.manifest.splits.items():
        stored = base.rows(name)
        dropped = ("privileged/",) if schema.concepts else ("privileged/", "concept/", "visible/")
        rows = stored.select([column for column in stored.column_names if not column.startswith(dropped)])
        if name == "train":
            rows = rows.take(base.samples(name).annotations.first_row[train["sample"]]).drop_columns("label")
            rows = rows.append_column(
                "label", pa.array(pd.Categorical.from_codes(train["label"], schema.label.classes))
            )
        for column in privileged:
            values = train[column] if name == "train" else train[column][:0].reindex(range(len(rows)))
            rows = rows.append_column(privileged_column(column), pa.array(values))
        splits[name] = Split(
            images=split.images,
            rows=len(rows),
            shards=tuple(map(from_here, split.shards)),
            index=from_here(split.index),
            annotations=write_parquet(out, f"annotations/{name}.parquet", rows),
        )
    manifest = Manifest(bit_depth=base.manifest.bit_depth, splits=splits, columns=schema)
    write_json(out / MANIFEST, manifest.model_dump(mode="json"))
