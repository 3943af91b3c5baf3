"""`cbm inspect`: describes a packed data set, checks its files, and prints its rows."""

import csv
from collections import Counter
from collections.abc import Mapping
from itertools import groupby
from typing import Any, TextIO, TypedDict

import pyarrow as pa

from cbm_core.errors import short_list
from cbm_core.events import Notice
from cbm_core.schema import Concept, Label, Schema
from cbm_core.storage.files import PathLike
from cbm_core.storage.spreadsheets import LineFeedWriter
from cbm_jobs.common.parameter_types import DataPath
from cbm_jobs.common.tables import print_table
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.concept_coverage import concept_coverage, coverage_sentence, warn_of_classes_without_concepts
from cbm_shards.format.data_checks import check_columns, warn_of_copies_across_splits
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.manifest import stored_version
from cbm_shards.format.source import WEIGHT, concept_column, finding_column, metadata_column, privileged_column
from cbm_shards.loading.privileged_checks import check_privileged


class SplitSize(TypedDict):
    """The size of one split."""

    images: int  # the number of images
    rows: int  # the number of annotations; an image has one for each annotator


class DatasetSummary(TypedDict):
    """The description of a packed data set that `inspect` and the `pack_*` functions return."""

    format_version: int  # the version of the stored format
    fingerprint: str  # a hash of the content, by which runs identify their data
    layer_of: str | None  # for a layer of labels, the data set that holds its images
    bit_depth: int  # 16 if any image has 16 bits for each channel, 32 for embeddings, and otherwise 8
    splits: dict[str, SplitSize]  # the sizes of train, val and test, where they exist
    unlabelled_images: int  # the number of images that have concepts but no label
    shards: int  # the number of tar files
    bytes: int  # the size of all files together
    classes: list[str]  # the classes' names, in order; empty for findings and for regression
    findings: list[str]  # the findings' names, if an image can have several
    concepts: list[str]  # the concepts' names, in order
    parts: dict[str, list[str]]  # for each clicked part, the concepts that are read at it
    clicked_images: int  # the number of training images in which the parts are clicked
    model_labelled: list[str]  # the concepts whose values came from a model and not from people
    concept_coverage: dict[str, Any]  # for each split, its "images" and how many are "with_concepts"
    privileged: list[str]  # the names of the columns of privileged information
    metadata: list[str]  # the names of the columns to score a model by
    privileged_checks: list[Any]  # for each such "column", how it relates to "disagreement", and any "warning"
    missing: dict[str, dict[str, int]]  # each column's missing values, under "findings", "concepts", "privileged"
    warnings: list[str]  # possible problems, such as identical images in two splits
    schema: dict[str, Any]  # the kind, categories and statistics of the label and of every column


def inspect(data: DataPath, *, verify: bool = False, quiet: bool = False) -> DatasetSummary:
    """Describe a packed data set, and warn of anything that could spoil training or the scores.

    Args:
        data: A packed data set.
        verify: Read every file and compare it with its checksum.
        quiet: Print only warnings.

    Returns:
        The data set's sizes, classes, concepts, privileged columns and warnings.

    Raises:
        UserError: If `data` is not a data set, or one of its files is missing or damaged.
    """
    dataset = Dataset(data)
    with terminal(quiet or not verify) as emit:
        dataset.verify(checksums=verify, emit=emit)
        manifest = dataset.manifest
        schema = dataset.schema
        can_check = schema.privileged and "train" in manifest.splits
        checks = check_privileged(dataset.samples("train").annotations, schema) if can_check else []
        columns = check_columns(dataset)
        warnings = [
            *warn_of_copies_across_splits(dataset),
            *columns.warnings,
            *warn_of_classes_without_concepts(dataset),
        ]
        warnings += filter(None, (check["warning"] for check in checks))
        for warning in warnings:
            emit(Notice(warning, warning=True))
    return {
        "format_version": stored_version(dataset.folder),
        "fingerprint": manifest.fingerprint,
        "layer_of": str(dataset.base) if dataset.base else None,
        "bit_depth": manifest.bit_depth,
        "splits": {name: {"images": split.images, "rows": split.rows} for name, split in manifest.splits.items()},
        "unlabelled_images": manifest.unlabelled.images if manifest.unlabelled else 0,
        "shards": sum(len(split.shards) for split in manifest.stored_splits.values()),
        "bytes": sum(file.bytes for split in manifest.stored_splits.values() for file in split.files),
        "classes": list(schema.label.classes),
        "findings": list(schema.label.findings),
        "concepts": [concept.name for concept in schema.concepts],
        "parts": {part: [concept.name for concept in schema.concepts if concept.part == part] for part in schema.parts},
        "clicked_images": len(manifest.clicked),
        "model_labelled": schema.model_labelled,
        "concept_coverage": concept_coverage(dataset) if schema.concepts else {},
        "privileged": [feature.name for feature in schema.privileged],
        "metadata": dataset.metadata_names(next(iter(manifest.splits))),
        "privileged_checks": checks,
        "missing": columns.missing,
        "warnings": warnings,
        "schema": schema.model_dump(mode="json"),
    }


def write_rows(data: PathLike, out: TextIO) -> None:
    """Write the annotations of the data set `data` to `out` as CSV, in the order of the table that was packed."""
    dataset = Dataset(data)
    findings = {finding_column(name): name for name in dataset.schema.label.findings}
    first_headers = ["image", "split"] if findings else ["image", "label", "split"]
    headers = findings | {concept_column(concept.name): concept.name for concept in dataset.schema.concepts}
    headers |= {privileged_column(feature.name): feature.name for feature in dataset.schema.privileged}
    headers |= {metadata_column(name): name for name in dataset.metadata_names(next(iter(dataset.manifest.splits)))}
    is_weighted = "train" in dataset.manifest.splits and dataset.samples("train").annotations.weight is not None
    if is_weighted:
        headers[WEIGHT] = WEIGHT
    # A name that would occur twice keeps its prefix, as in concept/weight.
    name_counts = Counter([*first_headers, *headers.values()])
    headers = {stored: name if name_counts[name] == 1 else stored for stored, name in headers.items()}
    parts = []
    for name, (part, split) in dataset.parts().items():
        rows = part.rows(split).append_column("image", part.row_images(split))
        parts.append(rows.append_column("split", pa.repeat(name, len(rows))))
    table = (
        pa.concat_tables(parts, promote_options="permissive").sort_by("source_row").select([*first_headers, *headers])
    )
    writer = csv.writer(LineFeedWriter(out))
    writer.writerow([*first_headers, *headers.values()])
    for chunk in table.to_batches(10_000):
        writer.writerows(zip(*(column.to_pylist() for column in chunk.columns), strict=True))


def print_summary(data: PathLike, summary: DatasetSummary) -> None:
    """Print the `summary` of the data set `data` as tables."""
    size = f"{summary['bytes'] / 1e6:,.1f} MB in {summary['shards']:,} shards"
    schema = Schema.model_validate(summary["schema"])
    content = f"embeddings of {schema.embedding.width:,} numbers" if schema.embedding else f"{summary['bit_depth']}-bit"
    print(f"{data}: {size}, {content}, fingerprint {summary['fingerprint']}")
    if summary["layer_of"]:
        print(f"It is a layer of labels for the images in {summary['layer_of']}.")
    sizes = [[name, split["images"], split["rows"]] for name, split in summary["splits"].items()]
    print_table(["split", "images", "rows"], sizes)
    print_table(["role", "column", "read as", "missing"], _column_rows(schema, summary["missing"]))
    for sentence in filter(None, [coverage_sentence(summary["concept_coverage"]), schema.labelling_note]):
        print(f"\n{sentence}")
    if parts := summary["parts"]:
        print(f"\nThe parts are clicked in {summary['clicked_images']:,} training images.")
        whole = [concept.name for concept in schema.concepts if concept.part is None]
        by_part = [*parts.items(), *([("(the whole object)", whole)] if whole else [])]
        print_table(["part", "concepts that are read there"], [[part, short_list(names, 3)] for part, names in by_part])
    if summary["metadata"]:
        print(f"\nModels are also scored by: {short_list(summary['metadata'])}.")
    if checks := summary["privileged_checks"]:
        print_table(
            ["privileged column", "related to disagreement between annotators?"], map(_privileged_check_row, checks)
        )


def _privileged_check_row(check: Mapping[str, Any]) -> list[str]:
    """Return a table row that says whether a privileged column is related to disagreement between annotators."""
    if (relation := check["disagreement"]) is None:
        return [check["column"], "unknown: no training image has several annotations"]
    verdict = (
        f"yes: it explains {relation['explained']:.1%} of its variance" if relation["related"] else "no sign of it"
    )
    return [check["column"], f"{verdict} (p = {relation['p_value']:.3f})"]


def _column_rows(schema: Schema, missing: dict[str, dict[str, int]]) -> list[list[str]]:
    """Return table rows of role, column, how it is read and missing values. Similar concepts share a row."""
    label = schema.label
    unknown = sum(missing.get("findings", {}).values())
    rows = [["label", label.name, _describe_label(label), f"{unknown:,}"]]
    for description, similar in groupby(schema.concepts, _describe_concept):
        concepts = list(similar)
        groups = len({concept.group for concept in concepts})
        grouping = ""
        if groups < len(concepts):
            grouping = ", in 1 group" if groups == 1 else f", in {groups} groups"
        counts = sorted({missing["concepts"][concept.name] for concept in concepts})
        missing_range = f"{counts[0]:,}" if len(counts) == 1 else f"{counts[0]:,} to {counts[-1]:,}"
        rows.append(
            ["concept", short_list((concept.name for concept in concepts), 3), description + grouping, missing_range]
        )
    for feature in schema.privileged:
        numeric = f"numeric, in {feature.width} quantile bins"
        description = _describe_categorical(feature.categories) if feature.categories else numeric
        rows.append(["privileged", feature.name, description, f"{missing['privileged'][feature.name]:,}"])
    return rows


def _describe_label(label: Label) -> str:
    if label.is_real:
        return _describe_real(label.mean, label.std)
    if label.is_ordinal:
        return f"{label.width:,} grades, the lowest first: {short_list(label.classes, 8)}"
    return f"{label.width:,} {label.kind_in_words}: {short_list(label.names, 8 if label.findings else 3)}"


def _describe_concept(concept: Concept) -> str:
    if concept.kind == "real":
        return _describe_real(concept.mean, concept.std)
    if concept.categories:
        return _describe_categorical(concept.categories)
    return "binary, model-labelled" if concept.labelled_by else "binary"


def _describe_real(mean: float, std: float) -> str:
    return f"real, mean {mean:.4g}, standard deviation {std:.4g}"


def _describe_categorical(categories: tuple[str, ...]) -> str:
    return f"categorical: {short_list(categories, 4)}"
