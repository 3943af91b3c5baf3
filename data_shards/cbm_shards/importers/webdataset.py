"""Imports WebDataset shards. Only images, `.cls` and `.json` files are read, so nothing is ever unpickled."""

import glob
import gzip
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pandas as pd
from braceexpand import braceexpand

from cbm_core.errors import UserError, short_list
from cbm_core.schema import Label
from cbm_core.storage.files import local_path
from cbm_shards.format.imagenet_classes import synsets
from cbm_shards.format.source import Source, natural_sorted
from cbm_shards.importers.table import ImageFiles, source_from_table
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.tar_files import FileRange, list_tar
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.text_files import decode_text

# The headers of the two columns that do not come from the samples' JSON.
IMAGE = "__image__"
SPLIT = "__split__"
IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "ppm", "pgm", "gif", "dcm")
LABEL_SUFFIXES = ("cls", "json")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")


@contextmanager
def import_webdataset(patterns: Sequence[str], classes: str | None, options: TableOptions) -> Iterator[Source]:
    """List the samples of some shards as a table, with a column for each key of their JSON, and import that table.

    Args:
        patterns: Brace patterns, globs or folders of local tar files, which may be gzipped.
        classes: A file of names for the class numbers, or "imagenet". Then validation shards become the test split.
        options: The table's options, with JSON keys for headers.

    Yields:
        The images and their annotations, ready to pack. The images can be read only until the context ends.

    Raises:
        UserError: If a shard is missing or damaged, or a sample has no label or not exactly one image.
    """
    shards = _find_shards(patterns)
    problems = Problems(", ".join(patterns))
    top = Path(os.path.commonpath([path.parent for path in shards]))
    splits = [None if options.test_only or options.split else _split_of_shard(path) for path in shards]
    if any(splits) and not all(splits):
        unclear = (path.name for path, split in zip(shards, splits, strict=True) if not split)
        raise UserError(f"Some shards are named train, val or test, but not {short_list(unclear)}.")
    warnings: tuple[str, ...] = ()
    if classes == "imagenet" and "test" not in splits and set(splits) - {"train", None}:
        splits = [split if split == "train" else "test" for split in splits]
        warnings = ("ImageNet's validation set is the test split.",)

    with tempfile.TemporaryDirectory(prefix="cbm-shards-") as scratch:
        spans: dict[str, FileRange] = {}
        samples = []
        for number, (path, split) in enumerate(zip(shards, splits, strict=True)):
            files = list_tar(FileRange.whole(_uncompressed(path, Path(scratch) / str(number))), str(path))
            for name, image, fields in _read_samples(files, path.relative_to(top).as_posix(), options.label, problems):
                if spans.setdefault(name, image) != image:
                    problems.add(f"{name} occurs twice.")
                samples.append({**fields, IMAGE: name, SPLIT: split or ""})
        problems.raise_if_any()
        if not samples:
            raise UserError(f"{problems.origin} holds no samples.")

        table = pd.DataFrame(samples, [sample[IMAGE] for sample in samples]).fillna("")
        names = _read_class_names(classes)
        if names:
            by_number = {str(number): name for number, name in enumerate(names)}
            table[options.label] = table[options.label].map(lambda text: by_number.get(text, text))
            is_unknown = ~table[options.label].isin(names)
            cells.report_rows(table[options.label], is_unknown, "A label is not among --classes", "", problems)
        text = TextTable(table.astype("category").set_axis(range(table.shape[1]), axis=1), list(table))
        found = ImageFiles(
            text.column(IMAGE), {name: span.size for name, span in spans.items()}, lambda name: spans[name].read()
        )
        roles = replace(options, image=IMAGE, split=SPLIT if any(splits) else options.split)
        if names and options.ordinal and not options.grades:
            roles = replace(roles, grades=names)
        source = source_from_table(text, roles, problems, lambda: found)
        label = Label(name=options.label, classes=names) if names and not options.ordinal else source.schema.label
        yield replace(
            source, schema=source.schema.model_copy(update={"label": label}), notes=(*warnings, *source.notes)
        )


def _find_shards(patterns: Sequence[str]) -> list[Path]:
    """Return the tar files that the brace patterns, globs and folders name."""
    shards: list[Path] = []
    for pattern in patterns:
        if pattern.startswith("pipe:"):
            raise UserError(f"{pattern} is a command, and none is run. Download the shards first.")
        try:
            names = list(braceexpand(pattern))
        except ValueError as error:
            raise UserError(f"{pattern} is not a brace pattern: {error}") from None
        for path in (local_path(name, follow_links=False) for name in names):
            if path.is_dir():
                found = [str(file) for suffix in ("tar", "tar.gz", "tgz") for file in path.rglob(f"[!.]*.{suffix}")]
            else:
                found = [str(path)] if path.is_file() else glob.glob(str(path))  # noqa: PTH207
            if not found:
                raise UserError(f"There is no shard at {path}.")
            shards += map(Path, natural_sorted(found))
    if len({path.resolve() for path in shards}) < len(shards):
        raise UserError("A shard is named twice.")
    return shards


def _split_of_shard(path: Path) -> str | None:
    """Return the last word such as train or val in the shard's name, or else its folder's name if that is one."""
    if words := SPLIT_WORD.findall(path.name.lower()):
        return str(words[-1])
    folder = path.parent.name.lower()
    return folder if SPLIT_WORD.fullmatch(folder) else None


def _uncompressed(path: Path, copy: Path) -> Path:
    """Return `path` if it is not gzipped. Otherwise unpack it to `copy`, and return that."""
    if FileRange(path, 0, 2).read() != b"\x1f\x8b":
        return path
    try:
        with gzip.open(path) as packed, copy.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged: {error}.") from None
    return copy


def _read_samples(
    files: dict[str, FileRange], shard: str, label: str, problems: Problems
) -> Iterator[tuple[str, FileRange, dict[str, str]]]:
    """Yield the name, image and fields of each sample in a shard's `files`. Report those without an image or label."""
    for key, parts in _group_by_sample(files).items():
        images = [span for suffix, span in parts.items() if suffix in IMAGE_SUFFIXES]
        try:
            if len(images) != 1:
                raise ValueError(f"it has {len(images)} images")
            document = _read_fields(parts)
            fields = {
                name: str(value).strip() for name, value in document.items() if isinstance(value, str | int | float)
            }
            if not fields.get(label):
                raise ValueError(f"it has no .cls, and no {label!r} in a .json. --label names the key")
        except ValueError as error:
            problems.add(f"{shard}, sample {key}: {error}.")
        else:
            was_packed_by_us = "annotations" in document and "image" in fields
            yield fields["image"] if was_packed_by_us else f"{shard}/{key}", images[0], fields


def _group_by_sample(files: dict[str, FileRange]) -> dict[str, dict[str, FileRange]]:
    """Return each sample's files, by the sample's key and then by their suffix.

    A key ends at the first dot of a file's name, as in the webdataset library. Where that would merge several samples,
    such as a.1.jpg and a.2.jpg, it ends at the last dot.
    """
    by_short_key: dict[str, list[tuple[str, str, FileRange]]] = {}
    for name, file in files.items():
        path = PurePosixPath(name)
        short_key = str(path.parent / path.name.partition(".")[0])
        by_short_key.setdefault(short_key, []).append((str(path.with_suffix("")), path.suffix[1:].lower(), file))
    samples: dict[str, dict[str, FileRange]] = {}
    for short_key, entries in by_short_key.items():
        image_keys = [key for key, suffix, _ in entries if suffix in IMAGE_SUFFIXES]
        labelled_keys = {key for key, suffix, _ in entries if suffix in LABEL_SUFFIXES}
        label_suffixes = [suffix for _, suffix, _ in entries if suffix in LABEL_SUFFIXES]
        is_one_sample = len(image_keys) <= 1 and len(set(label_suffixes)) == len(label_suffixes)
        has_image = set(image_keys)
        for key, suffix, file in entries:
            is_extra = key.rpartition(".")[0] in has_image and not (key in has_image and key in labelled_keys)
            if is_one_sample:
                samples.setdefault(short_key, {})[suffix] = file
            elif not is_extra:  # such as KEY.mask.png beside KEY.jpg
                samples.setdefault(key, {})[suffix] = file
    return samples


def _read_fields(parts: dict[str, FileRange]) -> dict[str, object]:
    """Return a sample's JSON object. Its .cls file gives the keys `cls` and `label`, unless the JSON has them."""
    document = json.loads(parts["json"].read()) if "json" in parts else {}
    from_cls = dict.fromkeys(("label", "cls"), parts["cls"].read().decode()) if "cls" in parts else {}
    return {**from_cls, **(document if isinstance(document, dict) else {"label": document})}


def _read_class_names(classes: str | None) -> tuple[str, ...]:
    """Return the names in the file `classes`, or ImageNet's synsets, or no names."""
    if classes is None:
        return ()
    if classes == "imagenet":
        return synsets()
    if not (path := local_path(classes)).is_file():
        raise UserError(f"--classes is `imagenet` or a file of names, and there is no {classes}.")
    names = tuple(line.strip() for line in decode_text(path.read_bytes(), path).rstrip().splitlines())
    if len(names) < 2 or len(set(names)) < len(names) or "" in names:
        raise UserError(f"{path} must name each class once, one to a line.")
    return names
