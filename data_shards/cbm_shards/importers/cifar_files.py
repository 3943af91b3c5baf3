"""CIFAR-10's images (Krizhevsky 2009) in torchvision's layout, and data sets made of new labels for them."""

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
BYTES_PER_IMAGE = 2300


@dataclass(frozen=True)
class CifarPart:
    name: str
    pixels: NDArray[np.uint8]  # (N, 3, 32, 32)
    labels: NDArray[Any]

    def image_names(self, positions: NDArray[Any]) -> list[str]:
        return [f"{self.name}-{position:05d}.png" for position in positions]


@dataclass(frozen=True)
class CifarOptions:
    cifar: Path | None = None
    val_fraction: float = 0.0
    seed: int = 0


def find_file(source: Path, *names: str) -> Path:
    """`source` itself, or the first of these names in that folder or its `data/`."""
    if source.is_file():
        return source
    for path in (folder / name for name in names for folder in (source, source / "data")):
        if path.is_file():
            return path
    raise UserError(f"{source} has no {' or '.join(names)}." if source.is_dir() else f"There is no {source}.")


def read_cifar(stated: Path | None, labels_file: Path) -> dict[str, CifarPart]:
    """By default CIFAR-10 is sought beside the labels, and in the folder above."""
    places = [stated] if stated else [labels_file.parent, labels_file.parent.parent]
    folder = next((f for place in places for f in (place / FOLDER, place) if (f / "test_batch").is_file()), None)
    if folder is None:
        raise UserError(f"There is no {FOLDER} in {places[0]}. Name CIFAR-10's unpacked Python version with --cifar.")
    parts = {}
    for name, files in BATCHES.items():
        pixels, labels = zip(*(_read_batch(folder / file) for file in files), strict=True)
        parts[name] = CifarPart(name, np.concatenate(pixels).reshape(-1, 3, 32, 32), np.concatenate(labels))
    return parts


def _read_batch(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    pixels, labels = read_arrays(path, ["data", "labels"])
    if pixels.dtype != np.uint8 or pixels.shape != (len(labels), 3072) or not np.isin(labels, range(10)).all():
        raise UserError(f"{path} is not a batch of CIFAR-10: 3,072 bytes and a label from 0 to 9 for each image.")
    return pixels, labels


def relabelled(
    annotations: pd.DataFrame,
    privileged: Mapping[str, PrivilegedKind],
    annotated: CifarPart,
    clean: CifarPart,
    options: CifarOptions,
    notes: Sequence[str],
) -> Source:
    """`annotations` has position, label and the privileged columns. The other part is the test split."""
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
    return Source(rows, schema, read_image, rows["image"].nunique() * BYTES_PER_IMAGE, tuple(notes))
