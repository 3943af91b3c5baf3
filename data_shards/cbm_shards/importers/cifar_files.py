"""Reads CIFAR-10's images (Krizhevsky 2009) in torchvision's layout, and combines them with new labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.errors import UserError
from cbm_core.schema import PrivilegedKind
from cbm_shards.format.source import Source, fit_schema, privileged_column
from cbm_shards.importers.pickled_arrays import read_arrays
from cbm_shards.packing.splits import draw_splits

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
FOLDER = "cifar-10-batches-py"
BATCHES = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
BYTES_PER_IMAGE = 2300  # an estimate of a PNG's size, for planning the shards


@dataclass(frozen=True)
class CifarPart:
    """CIFAR-10's training set or its test set."""

    name: str  # "train" or "test"
    pixels: NDArray[np.uint8]  # (N, 3, 32, 32)
    labels: NDArray[Any]  # (N,), the clean class numbers

    def image_names(self, positions: NDArray[Any]) -> list[str]:
        """Return the names under which the images at these `positions` are packed."""
        return [f"{self.name}-{position:05d}.png" for position in positions]


@dataclass(frozen=True)
class CifarOptions:
    """The options that `pack_cifar10h` and `pack_cifar10n` share, and explain."""

    cifar: Path | None = None
    val_fraction: float = 0.0
    seed: int = 0


def find_file(source: Path, *names: str) -> Path:
    """Return `source` if it is a file, or else the first of `names` in that folder or in its `data` folder."""
    if source.is_file():
        return source
    for path in (folder / name for name in names for folder in (source, source / "data")):
        if path.is_file():
            return path
    raise UserError(f"{source} has no {' or '.join(names)}." if source.is_dir() else f"There is no {source}.")


def read_cifar(stated: Path | None, labels_file: Path) -> dict[str, CifarPart]:
    """Return the parts "train" and "test" from the `stated` folder, or else from beside or above `labels_file`."""
    places = [stated] if stated else [labels_file.parent, labels_file.parent.parent]
    candidates = [folder for place in places for folder in (place / FOLDER, place)]
    folder = next((folder for folder in candidates if (folder / "test_batch").is_file()), None)
    if folder is None:
        raise UserError(f"There is no {FOLDER} in {places[0]}. Name CIFAR-10's unpacked Python version with --cifar.")
    parts = {}
    for name, files in BATCHES.items():
        pixels, labels = zip(*(_read_batch(folder / file) for file in files), strict=True)
        parts[name] = CifarPart(name, np.concatenate(pixels).reshape(-1, 3, 32, 32), np.concatenate(labels))
    return parts


def _read_batch(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the pixels (N, 3072) and the labels (N,) in one batch file."""
    pixels, labels = read_arrays(path, ["data", "labels"])
    if pixels.dtype != np.uint8 or pixels.shape != (len(labels), 3072) or not np.isin(labels, range(10)).all():
        raise UserError(f"{path} is not a batch of CIFAR-10: 3,072 bytes and a label from 0 to 9 for each image.")
    return pixels, labels


def relabelled_source(
    annotations: pd.DataFrame,
    privileged: Mapping[str, PrivilegedKind],
    annotated: CifarPart,
    clean: CifarPart,
    options: CifarOptions,
    warnings: Sequence[str],
) -> Source:
    """Combine people's labels for one part of CIFAR-10 with the clean labels of the other part.

    Args:
        annotations: One row for each label, with the columns position, label and those of `privileged`.
        privileged: The kind of each privileged column.
        annotated: The part that people labelled. It becomes train, and any val split.
        clean: The part that becomes the test split.
        options: Holds the share of val, and the seed.
        warnings: What to tell the user.

    Returns:
        The images and their annotations, ready to pack.
    """
    train = pd.DataFrame(
        {"image": annotated.image_names(annotations["position"]), "label": annotations["label"].values}
    )
    train["split"] = draw_splits(
        train["image"], train["label"].astype("category"), {"val": options.val_fraction}, options.seed
    )
    for name in privileged:
        train[privileged_column(name)] = annotations[name].values
    test = pd.DataFrame(
        {"image": clean.image_names(np.arange(len(clean.labels))), "label": clean.labels, "split": "test"}
    )
    rows = pd.concat([train, test], ignore_index=True)
    rows["label"] = pd.Categorical.from_codes(rows["label"].astype(int), CLASSES)
    text = ["image", "split", *(privileged_column(name) for name, kind in privileged.items() if kind == "categorical")]
    rows[text] = rows[text].astype("category")

    def read_image(name: str) -> bytes:
        part, _, position = name.removesuffix(".png").partition("-")
        pixels = (annotated if part == annotated.name else clean).pixels[int(position)]
        return cv2.imencode(".png", np.ascontiguousarray(pixels[::-1].transpose(1, 2, 0)))[1].tobytes()

    schema = fit_schema(rows, "label", {}, privileged)
    return Source(rows, schema, read_image, rows["image"].nunique() * BYTES_PER_IMAGE, tuple(warnings))
