"""Writes a layer: a data set with new annotations, which refers to the images of a base data set and copies none."""

import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from cbm_core.errors import UserError
from cbm_core.schema import PrivilegedKind, Schema
from cbm_core.storage.files import Location
from cbm_core.storage.object_path import ObjectPath
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import Manifest, Split, StoredFile
from cbm_shards.format.source import fit_privileged, privileged_column
from cbm_shards.packing.shard_writer import write_parquet

FileT = TypeVar("FileT", bound=StoredFile)
# The privileged information about a label that a model gave.
MODEL_PRIVILEGED: dict[str, PrivilegedKind] = {
    "annotator": "categorical",
    **dict.fromkeys(("probability", "model_accuracy", "log_parameters"), "numeric"),
}


def layer_can_keep_concepts(base: Dataset) -> bool:
    """Return True if a layer of new labels can keep the concepts of `base`.

    It can if each training image has one row. With several, it is unclear whose concepts a new row should get.
    """
    return base.split("train").rows == base.split("train").images


def path_from_layer(file: Location, out: Location) -> str:
    """Return the path by which a layer in `out` refers to `file`: relative where possible, and otherwise a URL.

    Raises:
        UserError: If the layer is in a bucket and the file is local.
    """
    if isinstance(file, Path) and isinstance(out, Path):
        return Path(os.path.relpath(file, out)).as_posix()
    if isinstance(file, Path):
        raise UserError(
            f"A layer in {out} could not reach images in {file.parent}. Copy the data set to the bucket first."
        )
    if isinstance(out, ObjectPath) and out.root == file.root:
        return posixpath.relpath(f"/{file.key}", f"/{out.key}")
    return str(file)


def split_for_layer(out: Location, base: Dataset, split: Split) -> Split:
    """Return a split of a base data set, with its files' paths rewritten for a layer.

    Args:
        out: The layer's folder.
        base: The data set that has the split.
        split: The split's entry in the manifest of `base`.
    """

    def with_layer_path(file: FileT) -> FileT:
        return file.model_copy(update={"path": path_from_layer(base.location(file), out)})

    files = {"shards": tuple(map(with_layer_path, split.shards)), "index": with_layer_path(split.index)}
    return split.model_copy(update={**files, "annotations": with_layer_path(split.annotations)})


def layer_manifest(out: Location, base: Dataset, **changes: object) -> Manifest:
    """Return the manifest for a layer. It keeps the base's unlabelled images, unless `changes` replaces them.

    Args:
        out: The layer's folder.
        base: The data set that the layer is made from.
        **changes: The fields of the manifest that differ from the base's, such as `splits`.
    """
    unlabelled = base.manifest.unlabelled and split_for_layer(out, base, base.manifest.unlabelled)
    return base.manifest.model_copy(update={"unlabelled": unlabelled, "part_of": None} | changes)


def refuse_cleaned_layer(base: Dataset) -> None:
    """Raise a UserError if `base` was made by `cbm clean`, and so cannot get a layer of new labels."""
    if base.manifest.is_cleaned:
        raise UserError(f"{base.folder} is a cleaned layer. Use the data set that holds its images, {base.base}.")


def write_layer(base: Dataset, out: Location, train: pd.DataFrame, privileged: Mapping[str, PrivilegedKind]) -> None:
    """Write a layer with new training labels and new privileged information. Val and test keep their labels.

    Args:
        base: The data set that holds the images.
        out: The layer's folder.
        train: The new rows, at least one for each training image. Its columns are `sample` (the image's position),
            `label` (a class index) and those of `privileged`.
        privileged: The kind of each new privileged column. The base's privileged columns are dropped.
    """
    train = train.sort_values("sample", kind="stable", ignore_index=True)
    assert np.array_equal(train["sample"].unique(), np.arange(base.split("train").images))
    schema = Schema(
        label=base.schema.label,
        concepts=base.schema.concepts if layer_can_keep_concepts(base) else (),
        privileged=tuple(fit_privileged(name, kind, train[name]) for name, kind in privileged.items()),
        parts=base.schema.parts,
        embedding=base.schema.embedding,
    )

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
        written = write_parquet(out, f"annotations/{name}.parquet", rows)
        splits[name] = split_for_layer(out, base, split).model_copy(update={"rows": len(rows), "annotations": written})
    # Unlabelled images are left out, since their rows lack the new privileged columns.
    layer_manifest(out, base, splits=splits, columns=schema, unlabelled=None).write(out)
