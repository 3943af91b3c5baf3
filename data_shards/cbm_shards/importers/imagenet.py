"""ILSVRC 2012 (Russakovsky et al. 2015), from class folders or the official tar files."""

import io
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from cbm_core.errors import UserError, some
from cbm_core.images.folders import is_hidden
from cbm_core.schema import Label, Schema
from cbm_shards.format.imagenet_classes import synsets
from cbm_shards.format.source import Source
from cbm_shards.importers.tar_files import Span, members
from cbm_shards.packing.splits import draw_splits
from cbm_shards.tables.text_files import decode_text

SYNSET = re.compile(r"n\d{8}")
IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png")
# An archive comes first, since it can be seen to be whole, and a folder may be half unpacked.
KAGGLE = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
TRAIN = ("ILSVRC2012_img_train.tar", "train", "ILSVRC2012_img_train", *(f"{top}/train" for top in KAGGLE))
VALIDATION = ("ILSVRC2012_img_val.tar", "val", "validation", "ILSVRC2012_img_val", *(f"{top}/val" for top in KAGGLE))
LABELS = ("LOC_val_solution.csv", "ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_devkit_t12", "../LOC_val_solution.csv")
VALIDATION_NAME = re.compile(r"ILSVRC2012_val_\d{8}")
VALIDATION_IMAGES = 50_000
Images = dict[str, Span]


def import_imagenet(source: Path, val_labels: Path | None, val_fraction: float, seed: int) -> Source:
    """The official validation set is what results are reported on, so it becomes the test split."""
    for path in (source, val_labels):
        if path and not path.exists():
            raise UserError(f"There is no {path}.")
    is_train = source.is_file() or any(SYNSET.fullmatch(path.stem) for path in source.iterdir())
    root = source.parent if source.is_file() or (is_train and source.name in TRAIN) else source
    notes: list[str] = []
    train = _images(place, notes) if (place := source if is_train else _first(root, TRAIN, notes)) else {}
    if not train:
        raise UserError(f"{source} holds no images in class folders such as train/n01440764, and no {TRAIN[0]}.")
    if astray := [name for name in train if VALIDATION_NAME.search(name) or "/" not in name]:
        raise UserError(f"In {place}, these are validation images, or lie in no class folder: {some(astray, 3)}.")
    test = _images(held_out, notes) if (held_out := _first(root, VALIDATION, notes)) else {}
    if val_labels and not test:
        raise UserError(f"--val-labels is given, but {root} has no validation images: no val/ or {VALIDATION[0]}.")

    labels = {name: name.partition("/")[0] for name in [*train, *test]}
    if loose := [name for name in test if "/" not in name]:
        labels |= _validation_labels(loose, val_labels or _first(root, LABELS, []))
    if unknown := sorted(set(labels.values()) - set(synsets())):
        raise UserError(
            f"These are not among ImageNet's 1,000 synsets: {some(unknown)}. For other classes, use pack table."
        )
    if twice := sorted(train.keys() & test.keys()):
        raise UserError(f"These are both training and validation images: {some(twice)}.")

    rows = pd.DataFrame({"image": list(labels), "label": list(labels.values())}, dtype="category")
    rows["split"] = draw_splits(rows["image"][: len(train)], rows["label"][: len(train)], {"val": val_fraction}, seed)
    rows["split"] = rows["split"].fillna("test")
    notes += ["ImageNet's validation set is the test split." if test else f"{root} has no validation images."]
    spans, schema = train | test, Schema(label=Label(name="synset", classes=synsets()))
    return Source(rows, schema, lambda name: spans[name].read(), sum(s.size for s in spans.values()), tuple(notes))


def _first(root: Path, places: tuple[str, ...], notes: list[str]) -> Path | None:
    found = [path for path in map(root.joinpath, places) if path.is_file() or any(path.glob("[!.]*"))]
    notes += [f"Reading {found[0]}, and not {some(map(str, found[1:]))}."] if found[1:] else []
    return found[0] if found else None


def _images(place: Path, notes: list[str]) -> Images:
    """By the name SYNSET/FILE, or FILE outside any class."""
    images: Images = {}
    strays = []
    for path, span in _files(place):
        parts = Path(path).parts
        name = "/".join(parts[-2:]) if len(parts) > 1 and SYNSET.fullmatch(parts[-2]) else parts[-1]
        if not name.lower().endswith(IMAGE_SUFFIXES):
            strays.append(path)
        elif images.setdefault(name, span) != span:
            raise UserError(f"{place} holds {name} twice.")
    if strays:
        notes.append(f"In {place}, these are not named like images, and are left out: {some(strays, 5)}.")
    return images


def _files(place: Path) -> Iterator[tuple[str, Span]]:
    """The official training archive is a tar of one tar for each class."""
    found = members(Span.of(place), str(place)) if place.is_file() else dict(_walk(place))
    for name, span in found.items():
        if name.endswith(".tar") and SYNSET.fullmatch(synset := Path(name).stem):
            inner = members(span, f"{place}/{name}")
            yield from ((f"{synset}/{Path(file).name}", part) for file, part in inner.items())
        else:
            yield name, span


def _walk(folder: Path, prefix: str = "") -> Iterator[tuple[str, Span]]:
    for path in sorted(folder.iterdir()):
        if not is_hidden(path.name):
            name = prefix + path.name
            yield from _walk(path, f"{name}/") if path.is_dir() else [(name, Span.of(path))]


def _validation_labels(names: list[str], path: Path | None) -> dict[str, str]:
    if path is None:
        raise UserError(
            f"{len(names):,} validation images, such as {names[0]}, lie in no class folder. "
            f"Give their labels with --val-labels: {' or '.join(LABELS[:2])}, or a synset per line."
        )
    if path.is_dir() or path.name.endswith((".tar.gz", ".tgz", ".tar")):
        lines = _devkit_synsets(path)
    else:
        lines = [line for line in decode_text(path.read_bytes(), path).splitlines() if line.strip()]
    found = [(VALIDATION_NAME.search(line), synset[0]) for line in lines if (synset := SYNSET.search(line))]
    if not found:
        raise UserError(f"{path} names no synset. Class numbers come in two orders, so give the whole {LABELS[1]}.")
    if not (labels := {image[0]: synset for image, synset in found if image}):  # then line n is for image n
        if len(found) not in (VALIDATION_IMAGES, len(names)):
            raise UserError(f"{path} names no images, and its {len(found):,} synsets are not one for each.")
        labels = {f"ILSVRC2012_val_{number:08d}": synset for number, (_, synset) in enumerate(found, start=1)}
    if absent := [name for name in names if Path(name).stem not in labels]:
        raise UserError(f"{path} has no label for {some(absent)}.")
    return {name: labels[Path(name).stem] for name in names}


def _devkit_synsets(path: Path) -> list[str]:
    """The devkit numbers the classes in an order of its own, which its meta.mat explains."""
    from scipy.io import loadmat

    names = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
    try:
        if path.is_dir():
            meta, truth = ((path / name).read_bytes() for name in names)
        else:
            with tarfile.open(path) as archive:
                files = {
                    m.name.rpartition("t12/")[2]: archive.extractfile(m) for m in archive if m.name.endswith(names)
                }
                meta, truth = (file.read() if (file := files[name]) else b"" for name in names)
        classes = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        by_number = {int(entry["ILSVRC2012_ID"]): str(entry["WNID"]) for entry in classes}
        return [by_number[int(number)] for number in truth.split()]
    except Exception as error:  # the archive's and SciPy's readers raise many unrelated types
        raise UserError(f"{path} is not ImageNet's devkit, with {' and '.join(names)}: {error}") from None
