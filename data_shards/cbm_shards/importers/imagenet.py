"""Imports ImageNet (ILSVRC 2012, Russakovsky et al. 2015) from class folders or the official tar files."""

import io
import re
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_core.schema import Label, Schema
from cbm_core.storage.files import Location, local_copy
from cbm_shards.format.imagenet_classes import synsets
from cbm_shards.format.source import Source
from cbm_shards.importers.tar_files import FileRange, ImagesInRanges, list_tar
from cbm_shards.packing.splits import draw_splits
from cbm_shards.tables.file_trees import file_tree
from cbm_shards.tables.text_files import decode_text

SYNSET = re.compile(r"n\d{8}")
IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png")
KAGGLE = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")
# Where each part is looked for. An archive comes first, since a cut one is noticed, and a half-unpacked folder is not.
TRAIN = ("ILSVRC2012_img_train.tar", "train", "ILSVRC2012_img_train", *(f"{top}/train" for top in KAGGLE))
VALIDATION = ("ILSVRC2012_img_val.tar", "val", "validation", "ILSVRC2012_img_val", *(f"{top}/val" for top in KAGGLE))
LABELS = ("LOC_val_solution.csv", "ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_devkit_t12", "../LOC_val_solution.csv")
VALIDATION_NAME = re.compile(r"ILSVRC2012_val_\d{8}")
VALIDATION_IMAGES = 50_000
Images = dict[str, FileRange]


def import_imagenet(source: Location, val_labels: Location | None, val_fraction: float, seed: int) -> Source:
    """Import ImageNet. The classes are the 1,000 synsets in the standard order, even if only some occur.

    Args:
        source: The folder that holds the training and validation images, or the training images' folder or tar file.
        val_labels: The labels of validation images that lie in no class folder. By default they are looked for.
        val_fraction: The share of the training images to draw for val.
        seed: The seed for that draw.

    Returns:
        The images, ready to pack. Results are reported on the official validation set, so that is the test split.
    """
    for path in (source, val_labels):
        if path and not path.exists():
            raise UserError(f"There is no {path}.")
    is_train = source.is_file() or any(SYNSET.fullmatch(Path(path.name).stem) for path in source.iterdir())
    root = source.parent if source.is_file() or (is_train and source.name in TRAIN) else source
    warnings: list[str] = []
    train_path = source if is_train else _first_existing(root, TRAIN, warnings)
    train = _list_images(train_path, warnings) if train_path else {}
    if not train:
        raise UserError(f"{source} holds no images in class folders such as train/n01440764, and no {TRAIN[0]}.")
    if misplaced := [name for name in train if VALIDATION_NAME.search(name) or "/" not in name]:
        raise UserError(
            f"In {train_path}, these are validation images, or lie in no class folder: {short_list(misplaced, 3)}."
        )
    test_path = _first_existing(root, VALIDATION, warnings)
    test = _list_images(test_path, warnings) if test_path else {}
    if val_labels and not test:
        raise UserError(f"--val-labels is given, but {root} has no validation images: no val/ or {VALIDATION[0]}.")

    labels = {name: name.partition("/")[0] for name in [*train, *test]}
    if loose := [name for name in test if "/" not in name]:
        labels |= _validation_labels(loose, val_labels or _first_existing(root, LABELS, []))
    if unknown := sorted(set(labels.values()) - set(synsets())):
        raise UserError(
            f"These are not among ImageNet's 1,000 synsets: {short_list(unknown)}. For other classes, use pack table."
        )
    if twice := sorted(train.keys() & test.keys()):
        raise UserError(f"These are both training and validation images: {short_list(twice)}.")

    rows = pd.DataFrame({"image": list(labels), "label": list(labels.values())}, dtype="category")
    rows["split"] = draw_splits(rows["image"][: len(train)], rows["label"][: len(train)], {"val": val_fraction}, seed)
    rows["split"] = rows["split"].fillna("test")
    warnings += ["ImageNet's validation set is the test split." if test else f"{root} has no validation images."]
    files = train | test
    schema = Schema(label=Label(name="synset", classes=synsets()))
    total_bytes = sum(file.size for file in files.values())
    return Source(rows, schema, ImagesInRanges(files), total_bytes, tuple(warnings))


def _first_existing(root: Location, places: tuple[str, ...], warnings: list[str]) -> Location | None:
    """Return the first of `places` in `root` that is a file or a folder with files. Warn if there are several."""
    found = [path for path in (root / place for place in places) if path.is_file() or any(path.glob("[!.]*"))]
    if len(found) > 1:
        warnings.append(f"Reading {found[0]}, and not {short_list(map(str, found[1:]))}.")
    return found[0] if found else None


def _list_images(place: Location, warnings: list[str]) -> Images:
    """Return the images in a folder or tar file, by the name SYNSET/FILE, or FILE if they are in no class folder."""
    images: Images = {}
    other_files = []
    for path, span in _list_files(place):
        parts = Path(path).parts
        name = "/".join(parts[-2:]) if len(parts) > 1 and SYNSET.fullmatch(parts[-2]) else parts[-1]
        if not name.lower().endswith(IMAGE_SUFFIXES):
            other_files.append(path)
        elif images.setdefault(name, span) != span:
            raise UserError(f"{place} holds {name} twice.")
    if other_files:
        warnings.append(f"In {place}, these are not named like images, and are left out: {short_list(other_files, 5)}.")
    return images


def _list_files(place: Location) -> Iterator[tuple[str, FileRange]]:
    """Yield the files in a folder or tar file, and inside any class's tar, as the official archive has them."""
    for name, span in _files_in(place).items():
        if name.endswith(".tar") and SYNSET.fullmatch(synset := Path(name).stem):
            inner = list_tar(span, f"{place}/{name}")
            yield from ((f"{synset}/{Path(file).name}", part) for file, part in inner.items())
        else:
            yield name, span


def _files_in(place: Location) -> Mapping[str, FileRange]:
    """Return the files in a tar file, or those below a folder in sorted order. Hidden ones are left out."""
    if place.is_file():
        return list_tar(FileRange.whole(place) if isinstance(place, Path) else FileRange(place, 0, 0), str(place))
    tree = file_tree(place)
    names = sorted(tree.files(), key=lambda name: name.split("/"))
    return {name: FileRange(place / name, 0, *(tree.status(name) or (0, 0))) for name in names}


def _validation_labels(names: list[str], path: Location | None) -> dict[str, str]:
    """Return each named validation image's synset, from the devkit, Kaggle's CSV or a file with one on each line."""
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
        raise UserError(f"{path} has no label for {short_list(absent)}.")
    return {name: labels[Path(name).stem] for name in names}


def _devkit_synsets(path: Location) -> list[str]:
    """Return the validation images' synsets in order. The devkit's meta.mat translates its class numbers."""
    from scipy.io import loadmat

    names = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
    try:
        if path.is_dir():
            meta, truth = ((path / name).read_bytes() for name in names)
        else:
            with local_copy(path) as copy, tarfile.open(copy) as archive:
                files = {
                    member.name.rpartition("t12/")[2]: archive.extractfile(member)
                    for member in archive
                    if member.name.endswith(names)
                }
                meta, truth = (file.read() if (file := files[name]) else b"" for name in names)
        classes = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        by_number = {int(entry["ILSVRC2012_ID"]): str(entry["WNID"]) for entry in classes}
        return [by_number[int(number)] for number in truth.split()]
    except Exception as error:  # the archive's and SciPy's readers raise many unrelated types
        raise UserError(f"{path} is not ImageNet's devkit, with {' and '.join(names)}: {error}") from None
