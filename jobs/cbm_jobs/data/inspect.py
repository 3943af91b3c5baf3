"""`cbm inspect`."""

import csv
from collections import Counter
from itertools import groupby
from typing import Any, TextIO

import pyarrow as pa

from cbm_core.errors import some
from cbm_core.events import Notice
from cbm_core.schema import Concept, Schema
from cbm_core.storage.files import PathLike
from cbm_core.storage.spreadsheets import RowsEndingInLineFeeds
from cbm_jobs.common.parameter_types import DataPath
from cbm_jobs.common.tables import print_table
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.concept_coverage import classes_without_concepts, concept_coverage, coverage_sentence
from cbm_shards.format.data_checks import check_columns, copies_across_splits
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import stored_version
from cbm_shards.format.source import WEIGHT, concept_column, privileged_column
from cbm_shards.loading.privileged_checks import check_privileged


def inspect(data: DataPath, *, verify: bool = False, quiet: bool = False) -> dict[str, Any]:
    """Describe a packed data set. `verify` reads every file and compares it with its checksum."""
    dataset = Dataset(data)
    with terminal(quiet or not verify) as emit:
        dataset.verify(checksums=verify, emit=emit)
        manifest, schema = dataset.manifest, dataset.schema
        can_check = schema.privileged and "train" in manifest.splits
        checks = check_privileged(dataset.samples("train").annotations, schema) if can_check else []
        columns = check_columns(dataset)
        warnings = [*copies_across_splits(dataset), *columns.warnings, *classes_without_concepts(dataset)]
        warnings += filter(None, (check["warning"] for check in checks))
        for warning in warnings:
            emit(Notice(warning, warning=True))
    return {
        "format_version": stored_version(dataset.folder),
        "fingerprint": manifest.fingerprint,
        "layer_of": dataset.base and str(dataset.base),
        "bit_depth": manifest.bit_depth,
        "splits": {name: {"images": split.images, "rows": split.rows} for name, split in manifest.splits.items()},
        "unlabelled_images": manifest.unlabelled.images if manifest.unlabelled else 0,
        "shards": sum(len(split.shards) for split in manifest.stored_splits.values()),
        "bytes": sum(file.bytes for split in manifest.stored_splits.values() for file in split.files),
        "classes": list(schema.label.classes),
        "concepts": [concept.name for concept in schema.concepts],
        "model_labelled": schema.model_labelled,
        "concept_coverage": concept_coverage(dataset) if schema.concepts else {},
        "privileged": [feature.name for feature in schema.privileged],
        "privileged_checks": checks,
        "missing": columns.missing,
        "warnings": warnings,
        "schema": schema.model_dump(mode="json"),
    }


def write_rows(data: PathLike, out: TextIO) -> None:
    """The annotations as they were understood, as CSV, in the order of the packed table."""
    dataset = Dataset(data)
    headers = {concept_column(concept.name): concept.name for concept in dataset.schema.concepts}
    headers |= {privileged_column(feature.name): feature.name for feature in dataset.schema.privileged}
    is_weighted = "train" in dataset.manifest.splits and dataset.samples("train").annotations.weight is not None
    headers |= {WEIGHT: WEIGHT} if is_weighted else {}
    taken = Counter(["image", "label", "split", *headers.values()])
    headers = {stored: name if taken[name] == 1 else stored for stored, name in headers.items()}  # as concept/weight
    parts = []
    for name, (part, split) in dataset.parts().items():
        rows = part.rows(split).append_column("image", part.row_images(split))
        parts.append(rows.append_column("split", pa.repeat(name, len(rows))))
    table = (
        pa.concat_tables(parts, promote_options="permissive")
        .sort_by("source_row")
        .select(["image", "label", "split", *headers])
    )
    writer = csv.writer(RowsEndingInLineFeeds(out))
    writer.writerow(["image", "label", "split", *headers.values()])
    for chunk in table.to_batches(10_000):
        writer.writerows(zip(*(column.to_pylist() for column in chunk.columns), strict=True))


def print_summary(data: PathLike, summary: dict[str, Any]) -> None:
    size = f"{summary['bytes'] / 1e6:,.1f} MB in {summary['shards']:,} shards"
    print(f"{data}: {size}, {summary['bit_depth']}-bit, fingerprint {summary['fingerprint']}")
    if summary["layer_of"]:
        print(f"It is a layer of labels for the images in {summary['layer_of']}.")
    print_table(["split", "images", "rows"], [[name, *counts.values()] for name, counts in summary["splits"].items()])
    schema = Schema.model_validate(summary["schema"])
    print_table(["role", "column", "read as", "missing"], _column_rows(schema, summary["missing"]))
    for sentence in filter(None, [coverage_sentence(summary["concept_coverage"]), schema.labelling_note]):
        print(f"\n{sentence}")
    if checks := summary["privileged_checks"]:
        print_table(["privileged column", "related to disagreement between annotators?"], map(_check_row, checks))


def _check_row(check: dict[str, Any]) -> list[str]:
    if (found := check["disagreement"]) is None:
        return [check["column"], "unknown: no training image has several annotations"]
    verdict = f"yes: it explains {found['explained']:.1%} of its variance" if found["related"] else "no sign of it"
    return [check["column"], f"{verdict} (p = {found['p_value']:.3f})"]


def _column_rows(schema: Schema, missing: dict[str, dict[str, int]]) -> list[list[str]]:
    label = schema.label
    classes = f"{len(label.classes):,} classes: {some(label.classes, 3)}"
    rows = [["label", label.name, _real(label.mean, label.std) if label.is_real else classes, "0"]]
    for reading, run in groupby(schema.concepts, _concept_reading):
        concepts = list(run)
        groups = len({concept.group for concept in concepts})
        grouping = f", in {groups} group{'s' * (groups > 1)}" if groups < len(concepts) else ""
        counts = sorted({missing["concepts"][concept.name] for concept in concepts})
        gaps = " to ".join(f"{count:,}" for count in dict.fromkeys((counts[0], counts[-1])))
        rows.append(["concept", some((concept.name for concept in concepts), 3), reading + grouping, gaps])
    for feature in schema.privileged:
        numeric = f"numeric, in {feature.width} quantile bins"
        reading = _categorical(feature.categories) if feature.categories else numeric
        rows.append(["privileged", feature.name, reading, f"{missing['privileged'][feature.name]:,}"])
    return rows


def _concept_reading(concept: Concept) -> str:
    if concept.kind == "real":
        return _real(concept.mean, concept.std)
    return (
        _categorical(concept.categories)
        if concept.categories
        else "binary" + ", model-labelled" * bool(concept.labelled_by)
    )


def _real(mean: float, std: float) -> str:
    return f"real, mean {mean:.4g}, standard deviation {std:.4g}"


def _categorical(categories: tuple[str, ...]) -> str:
    return f"categorical: {some(categories, 4)}"
