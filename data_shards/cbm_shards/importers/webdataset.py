"""Other people's WebDataset shards. Only images, `.cls` and `.json` are read, so nothing is ever unpickled."""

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
from pathlib import Path

import pandas as pd
from braceexpand import braceexpand

from cbm_core.errors import UserError, some
from cbm_core.files import local_path
from cbm_core.imagenet_classes import synsets
from cbm_core.schema import Label
from cbm_shards import cells
from cbm_shards.importers.table import ImageFiles, TableOptions, source_from_table
from cbm_shards.problems import Problems
from cbm_shards.source import Source, natural_sorted
from cbm_shards.table_files import TextTable, decode_text
from cbm_shards.tar_files import Span, members

IMAGE, SPLIT = "__image__", "__split__"
IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "ppm", "pgm")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")
Sample = dict[str, str]


@contextmanager
def import_webdataset(patterns: Sequence[str], classes: str | None, options: TableOptions) -> Iterator[Source]:
    """The samples become a table, with a column for each key of their JSON."""
    shards, problems = _shards(patterns), Problems(", ".join(patterns))
    top = Path(os.path.commonpath([path.parent for path in shards]))
    splits = [None if options.test_only else _split_of(path, top) for path in shards]
    if any(splits) and not all(splits):
        unclear = (path.name for path, split in zip(shards, splits, strict=True) if not split)
        raise UserError(f"Some shards are named train, val or test, but not {some(unclear)}.")

    with tempfile.TemporaryDirectory(prefix="cbm-shards-") as scratch:
        spans: dict[str, Span] = {}
        samples = []
        for number, (path, split) in enumerate(zip(shards, splits, strict=True)):
            files = members(Span.of(_uncompressed(path, Path(scratch) / str(number))), str(path))
            for name, image, fields in _samples(files, path.relative_to(top).as_posix(), options.label, problems):
                spans[name] = image
                samples.append({**fields, IMAGE: name, SPLIT: split or ""})
        problems.raise_if_any()
        if not samples:
            raise UserError(f"{problems.origin} holds no samples.")

        table = pd.DataFrame(samples, range(1, len(samples) + 1)).fillna("")
        names = _class_names(classes)
        if names:
            by_number = {str(number): name for number, name in enumerate(names)}
            table[options.label] = table[options.label].map(lambda text: by_number.get(text, text))
            is_unknown = ~table[options.label].isin(names)
            cells.report(table[options.label], is_unknown, "A label is not among --classes", "", problems)
        text = TextTable(table.astype("category").set_axis(range(table.shape[1]), axis=1), list(table))
        found = ImageFiles(
            text.column(IMAGE), sum(span.size for span in spans.values()), lambda name: spans[name].read()
        )
        roles = replace(options, image=IMAGE, split=SPLIT if any(splits) else None)
        source = source_from_table(text, roles, problems, lambda: found)
        label = Label(name=options.label, classes=names) if names else source.schema.label
        yield replace(source, schema=source.schema.model_copy(update={"label": label}))


def _shards(patterns: Sequence[str]) -> list[Path]:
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


def _split_of(path: Path, top: Path) -> str | None:
    """The last such word in its name, or else in its folders."""
    words = SPLIT_WORD.findall(path.relative_to(top).as_posix().lower()) or SPLIT_WORD.findall(top.name.lower())
    return words[-1] if words else None


def _uncompressed(path: Path, copy: Path) -> Path:
    if Span(path, 0, 2).read() != b"\x1f\x8b":
        return path
    try:
        with gzip.open(path) as packed, copy.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is cut short or damaged: {error}.") from None
    return copy


def _samples(files: dict[str, Span], shard: str, label: str, problems: Problems) -> Iterator[tuple[str, Span, Sample]]:
    """A key runs to the last dot, so that dots in names merge nothing. `KEY.mask.png` is still only an extra."""
    by_key: dict[str, dict[str, Span]] = {}
    for name, span in files.items():
        key, _, suffix = name.rpartition(".")
        if suffix.lower() in (*IMAGE_SUFFIXES, "cls", "json"):
            by_key.setdefault(key, {})[suffix.lower()] = span
    for key, parts in by_key.items():
        images = [span for suffix, span in parts.items() if suffix in IMAGE_SUFFIXES]
        if key.rpartition(".")[0] in by_key and len(images) in (0, len(parts)):
            continue
        try:
            fields = _fields(parts, label)
            if len(images) != 1:
                raise ValueError(f"it has {len(images)} images")
        except ValueError as error:
            problems.add(f"{shard}, sample {key}: {error}.")
        else:
            yield f"{shard}/{key.removeprefix('./')}", images[0], fields


def _fields(parts: dict[str, Span], label: str) -> Sample:
    document = json.loads(parts["json"].read()) if "json" in parts else {}
    document = document if isinstance(document, dict) else {"label": document}
    if "cls" in parts:
        document["cls"] = parts["cls"].read().decode()
        document["label"] = document["cls"]
    fields = {key: str(value).strip() for key, value in document.items() if isinstance(value, str | int | float)}
    if not fields.get(label):
        raise ValueError(f"it has no .cls, and no {label!r} in a .json. --label names the key")
    return fields


def _class_names(classes: str | None) -> tuple[str, ...]:
    if classes in (None, "imagenet"):
        return synsets() if classes else ()
    if not (path := local_path(str(classes))).is_file():
        raise UserError(f"--classes is `imagenet` or a file of names, and there is no {classes}.")
    names = tuple(line.strip() for line in decode_text(path.read_bytes(), path).rstrip().splitlines())
    if len(names) < 2 or len(set(names)) < len(names) or "" in names:
        raise UserError(f"{path} must name each class once, one to a line.")
    return names
