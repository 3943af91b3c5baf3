import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import toy
from cbm_core import UserError
from cbm_core.migrations import upgrade_manifest
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.folds import fold_numbers
from cbm_shards.hashed_rng import uniform
from cbm_shards.packing.layers import write_layer
from cbm_shards.packing.pack import pack

FORMATS = Path(__file__).parents[2] / "formats"


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """20 patients of three images, of whom the last 5 are for testing."""
    folder = tmp_path_factory.mktemp("patients")
    rows = [
        {"image": f"{n // 3}-{n % 3}.png", "label": toy.CLASSES[n // 3 % 3], "split": "train" if n < 45 else "test"}
        for n in range(60)
    ]
    source = toy.source(folder, rows, split="split")
    pack(replace(source, groups=source.rows["image"].map(lambda name: f"Mrs Secret {name[:-6]}")), folder / "data")
    return Dataset(folder / "data")


def patient_of(dataset, split):
    return [name.split("-")[0] for name in dataset.image_names(split).to_pylist()]


def test_groups_are_stored_as_numbers_that_differ_between_splits(patients):
    both = patients.samples("train").followed_by(patients.samples("test"))
    pairs = set(zip(patient_of(patients, "train") + patient_of(patients, "test"), both.groups.tolist(), strict=True))
    assert sorted(number for _, number in pairs) == list(range(20))
    for path in patients.folder.glob("*/*.parquet"):
        assert "Secret" not in pd.read_parquet(path).to_csv()
    assert not any(b"Secret" in path.read_bytes() for path in patients.folder.rglob("*.*"))


def test_a_fold_holds_whole_groups_also_in_a_layer(patients, tmp_path):
    write_layer(patients, tmp_path, pd.DataFrame({"sample": range(45), "label": np.arange(45) % 3}), {})
    for dataset in (patients, Dataset(tmp_path)):
        folds = fold_numbers(dataset.samples("train"), 5, seed=0)
        assert len(set(zip(patient_of(dataset, "train"), folds, strict=True))) == 15
        assert np.bincount(folds).tolist() == [9] * 5
    with pytest.raises(UserError, match="16 groups of training images, and there are 15"):
        fold_numbers(patients.samples("train"), 16, seed=0)


def test_data_without_groups_keeps_the_folds_that_its_stored_stages_had():
    samples = Dataset(FORMATS / "v4/data").samples("train")
    assert samples.groups is None
    labels = samples.annotations.label[samples.annotations.first_row[:-1]]
    order = np.lexsort((uniform("folds", 3, np.arange(9)), labels))
    assert fold_numbers(samples, 4, seed=3)[order].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]


@pytest.mark.parametrize(
    ("name", "image_reading", "is_cleaned"),
    [
        ("v1/data", "raw", False),
        ("v2/data", "blended", False),
        ("v3/cleaned", "blended", True),
        ("v4/data", "blended", False),
    ],
)
def test_an_old_manifest_keeps_its_meaning_when_written_in_the_newest_version(
    tmp_path, name, image_reading, is_cleaned
):
    old = Dataset(FORMATS / name).manifest
    old.write(tmp_path)
    document = json.loads((tmp_path / "manifest.json").read_text())
    assert document["format_version"] == 7
    assert upgrade_manifest(document) == document
    for manifest in (old, Dataset(tmp_path).manifest):
        assert manifest.image_reading == image_reading
        assert manifest.is_cleaned == is_cleaned
        assert manifest.fingerprint == old.fingerprint
