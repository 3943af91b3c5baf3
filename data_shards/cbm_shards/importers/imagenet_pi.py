"""Imports the ImageNet-PI release: 16 models' labels for each image, joined to a packed ImageNet by file name."""

from pathlib import Path

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, short_list
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.imagenet_classes import synsets
from cbm_shards.packing.layers import refuse_cleaned_layer


def import_imagenet_pi(release: Path, base: Dataset) -> tuple[pd.DataFrame, list[str]]:
    """Read the labels in the folder `release` for the training images of the packed ImageNet `base`.

    Returns:
        One row for each image and model, as `write_layer` takes them, and warnings.
    """
    if base.schema.label.classes != synsets():
        raise UserError(
            f"{base.folder} does not have ImageNet's 1,000 classes in order. Make it with `cbm pack imagenet`."
        )
    if levels := [name for name in ("low_noise", "high_noise") if (release / name).is_dir()]:
        raise UserError(f"Name one level of noise: {' or '.join(str(release / name) for name in levels)}.")
    places = [f"{folder}/annotator{mark}features.csv" for folder in (".", "..") for mark in "_-"]
    features_path = _find_file(release, places)
    features = _read_numbers(features_path, has_names=False)
    if features.shape[1] != 2:
        raise UserError(f"{features_path} should hold each model's accuracy and size, and no more.")
    refuse_cleaned_layer(base)
    names = pd.Index(map(_file_stem, base.image_names("train").to_pylist()))
    if names.has_duplicates:
        raise UserError(f"In {base.folder}, several images are named {short_list(names[names.duplicated()])}.")

    tables = {}
    for kind in ("labels", "confidences"):
        path = _find_file(release, [f"{kind}/train.csv", f"{kind}-train.csv"])
        table = _read_numbers(path, has_names=True)
        if table.shape[1] != len(features):
            raise UserError(f"{path} has {table.shape[1]} values to a line, for {len(features)} annotators.")
        if len(absent := names.difference(table.index)):
            raise UserError(f"{path} has no line for {len(absent):,} training images: {short_list(absent, 3)}.")
        tables[kind] = values = table.loc[names].to_numpy()
        is_valid = np.isin(values, range(1000)) if kind == "labels" else (values >= 0) & (values <= 1 + 1e-6)
        if len(wrong := names[~is_valid.all(1)]):
            raise UserError(f"{path} has values that are not {kind} for {short_list(wrong, 3)}.")

    annotator = np.tile(np.arange(len(features), dtype=np.int16), len(names))
    rows = {
        "sample": np.repeat(np.arange(len(names), dtype=np.int32), len(features)),
        "label": tables["labels"].astype(np.int16).ravel(),
        "annotator": pd.Categorical.from_codes(annotator, list(map(str, range(len(features))))),
        "probability": tables["confidences"].astype(np.float32).ravel(),
        "model_accuracy": features[0].to_numpy(np.float32)[annotator],
        "log_parameters": features[1].to_numpy(np.float32)[annotator],
    }
    unused = len(table) - len(names)
    return pd.DataFrame(rows), [f"{unused:,} lines are for images outside the train split."] if unused else []


def _file_stem(name: str) -> str:
    """Return the file name in the path `name`, up to its first dot."""
    return name.rpartition("/")[2].partition(".")[0]


def _find_file(release: Path, places: list[str]) -> Path:
    """Return the first of `places` that is a file in `release`. Raise if there is none."""
    for path in map(release.joinpath, places):
        if path.is_file():
            return path
    raise UserError(f"{release / places[0]} is missing. SOURCE is a folder of the release, such as high_noise/.")


def _read_numbers(path: Path, has_names: bool) -> pd.DataFrame:
    """Read a CSV file of numbers without a header. With `has_names`, each line starts with an image's file name."""
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise UserError(f"{path} is a Git LFS pointer. Run `git lfs pull` in the release.")
    try:
        table = pd.read_csv(path, header=None, index_col=0 if has_names else None).astype(np.float64)
    except ValueError as error:
        raise UserError(f"{path} should hold numbers, with no header: {error}") from None
    table = table.dropna(axis=1, how="all")  # as after a comma at the end of each line
    if has_names:
        table.index = table.index.map(lambda name: _file_stem(str(name)))
    if len(wrong := table.index[table.index.duplicated() | table.isna().any(axis=1)]):
        raise UserError(f"In {path}, these lines are repeated or have gaps: {short_list(map(str, wrong), 3)}.")
    return table
