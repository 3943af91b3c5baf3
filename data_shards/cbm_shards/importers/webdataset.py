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
from pathlib import Path, PurePosixPath

import pandas as pd
from braceexpand import braceexpand

from cbm_core.errors import UserError, some
from cbm_core.schema import Label
from cbm_core.storage.files import local_path
from cbm_shards.format.imagenet_classes import synsets
from cbm_shards.format.source import Source, natural_sorted
from cbm_shards.importers.table import ImageFiles, source_from_table
from cbm_shards.importers.table_columns import TableOptions
from cbm_shards.importers.tar_files import Span, members
from cbm_shards.problems import Problems
from cbm_shards.tables import cells
from cbm_shards.tables.table_files import TextTable
from cbm_shards.tables.text_files import decode_text

IMAGE, SPLIT = "__image__", "__split__"
IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "ppm", "pgm", "gif")
LABEL_SUFFIXES = ("cls", "json")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")
Sample = dict[str, str]


@contextmanager
def import_webdataset(patterns: Sequence[str], classes: str | None, options: TableOptions) -> Iterator[Source]:
    """The samples become a table, with a column for each key of their JSON."""
    shards, problems = _shards(patterns), Problems(", ".join(patterns))
    top = Path(os.path.commonpath([path.parent for path in shards]))
    splits = [None if options.test_only or options.split else _split_of(path) for path in shards]
    if any(splits) and not all(splits):
        unclear = (path.name for path, split in zip(shards, splits, strict=True) if not split)
        raise UserError(f"Some shards are named train, val or test, but not {some(unclear)}.")
    notes: tuple[str, ...] = ()
    if classes == "imagenet" and "test" not in splits and set(splits) - {"train", None}:
        splits = [split if split == "train" else "test" for split in splits]
        notes = ("ImageNet's validation set is the test split.",)

    with tempfile.TemporaryDirectory(prefix="cbm-shards-") as scratch:
        spans: dict[str, Span] = {}
        samples = []
        for number, (path, split) in enumerate(zip(shards, splits, strict=True)):
            files = members(Span.of(_uncompressed(path, Path(scratch) / str(number))), str(path))
            for name, image, fields in _samples(files, path.relative_to(top).as_posix(), options.label, problems):
                if spans.setdefault(name, image) != image:
                    problems.add(f"{name} occurs twice.")
                samples.append({**fields, IMAGE: name, SPLIT: split or ""})
        problems.raise_if_any()
        if not samples:
            raise UserError(f"{problems.origin} holds no samples.")

        table = pd.DataFrame(samples, [sample[IMAGE] for sample in samples]).fillna("")
        names = _class_names(classes)
        if names:
            by_number = {str(number): name for number, name in enumerate(names)}
            table[options.label] = table[options.label].map(lambda text: by_number.get(text, text))
            is_unknown = ~table[options.label].isin(names)
            cells.report(table[options.label], is_unknown, "A label is not among --classes", "", problems)
        text = TextTable(table.astype("category").set_axis(range(table.shape[1]), axis=1), list(table))
        found = ImageFiles(
            text.column(IMAGE), {name: span.size for name, span in spans.items()}, lambda name: spans[name].read()
        )
        roles = replace(options, image=IMAGE, split=SPLIT if any(splits) else options.split)
        source = source_from_table(text, roles, problems, lambda: found)
        label = Label(name=options.label, classes=names) if names else source.schema.label
        yield replace(source, schema=source.schema.model_copy(update={"label": label}), notes=(*notes, *source.notes))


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


def _split_of(path: Path) -> str | None:
    """The last such word in its name, or else its folder's whole name."""
    folder = path.parent.name.lower()
    return [folder if SPLIT_WORD.fullmatch(folder) else None, *SPLIT_WORD.findall(path.name.lower())][-1]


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
    for key, parts in _by_key(files).items():
        images = [span for suffix, span in parts.items() if suffix in IMAGE_SUFFIXES]
        try:
            if len(images) != 1:
                raise ValueError(f"it has {len(images)} images")
            document = _document(parts)
            fields = {name: str(v).strip() for name, v in document.items() if isinstance(v, str | int | float)}
            if not fields.get(label):
                raise ValueError(f"it has no .cls, and no {label!r} in a .json. --label names the key")
        except ValueError as error:
            problems.add(f"{shard}, sample {key}: {error}.")
        else:
            is_ours = "annotations" in document and "image" in fields
            yield fields["image"] if is_ours else f"{shard}/{key}", images[0], fields


def _by_key(files: dict[str, Span]) -> dict[str, dict[str, Span]]:
    """A key runs to a name's first dot, as in the stock library. Where that would merge samples, to its last."""
    families: dict[str, list[tuple[str, str, Span]]] = {}
    for name, span in files.items():
        path = PurePosixPath(name)
        entry = str(path.with_suffix("")), path.suffix[1:].lower(), span
        families.setdefault(str(path.parent / path.name.partition(".")[0]), []).append(entry)
    samples: dict[str, dict[str, Span]] = {}
    for family, entries in families.items():
        kinds = [
            "image" if s in IMAGE_SUFFIXES else s for _, s, _ in entries if s in (*IMAGE_SUFFIXES, *LABEL_SUFFIXES)
        ]
        keys, labelled = ({key for key, s, _ in entries if s in among} for among in (IMAGE_SUFFIXES, LABEL_SUFFIXES))
        is_one_sample = len(set(kinds)) == len(kinds)
        for key, suffix, span in entries:
            if is_one_sample:
                samples.setdefault(family, {})[suffix] = span
            elif key.rpartition(".")[0] not in keys or (key in keys and key in labelled):
                samples.setdefault(key, {})[suffix] = span  # and KEY.mask.png is only an extra
    return samples


def _document(parts: dict[str, Span]) -> dict[str, object]:
    document = json.loads(parts["json"].read()) if "json" in parts else {}
    from_cls = dict.fromkeys(("label", "cls"), parts["cls"].read().decode()) if "cls" in parts else {}
    return {**from_cls, **(document if isinstance(document, dict) else {"label": document})}


def _class_names(classes: str | None) -> tuple[str, ...]:
    if classes in (None, "imagenet"):
        return synsets() if classes else ()
    if not (path := local_path(str(classes))).is_file():
        raise UserError(f"--classes is `imagenet` or a file of names, and there is no {classes}.")
    names = tuple(line.strip() for line in decode_text(path.read_bytes(), path).rstrip().splitlines())
    if len(names) < 2 or len(set(names)) < len(names) or "" in names:
        raise UserError(f"{path} must name each class once, one to a line.")
    return names
