"""Drawn splits have their shares, and stay the same when images are added."""

import numpy as np
import pandas as pd
import pytest

from cbm_core import UserError
from cbm_shards.importers.table_splits import DEFAULT_FRACTIONS
from cbm_shards.packing.splits import draw_stable_splits


def drawn(count, classes, seed=0, units=None):
    """Return the splits and the labels of `count` images."""
    units = pd.Series([f"{n}.png" for n in range(count)] if units is None else units)
    labels = pd.Series(np.arange(count) % classes).astype(str).astype("category")
    return draw_stable_splits(units, labels, DEFAULT_FRACTIONS, seed), labels


@pytest.mark.parametrize("classes", [2, 20, 100])
def test_ten_new_images_move_fewer_than_ten_old_ones_on_average(classes):
    moved = [drawn(400, classes, seed)[0] != drawn(410, classes, seed)[0][:400] for seed in range(10)]
    assert np.sum(moved) / 10 < 10


def test_large_classes_can_double_and_no_old_image_moves():
    assert drawn(8000, 2)[0].equals(drawn(16000, 2)[0][:8000])


def test_neither_the_order_of_the_rows_nor_a_corrected_label_moves_an_image():
    splits, labels = drawn(8000, 2)
    units = pd.Series([f"{n}.png" for n in range(8000)])
    labels[:50] = "0"
    assert draw_stable_splits(units[::-1], labels[::-1], DEFAULT_FRACTIONS, 0).sort_index().equals(splits)


@pytest.mark.parametrize(
    ("per_class", "val", "test"),
    [(1000, (70, 130), (155, 245)), (30, (3, 3), (6, 6)), (10, (1, 1), (2, 2)), (4, (0, 1), (0, 1))],
)
def test_each_class_has_about_its_share(per_class, val, test):
    counts = pd.crosstab(*drawn(per_class * 30, 30)[::-1])
    assert counts["val"].between(*val).all()
    assert counts["test"].between(*test).all()
    assert counts["val"].sum() > 0


def test_a_small_val_keeps_its_share_beside_a_large_test():
    labels = drawn(5000, 1)[1]
    for seed in range(5):
        splits = draw_stable_splits(labels.index.to_series(), labels, {"val": 0.002, "test": 0.3}, seed)
        assert (splits == "val").sum() == 10


def test_the_smallest_classes_train_and_still_fill_every_split():
    for seed in range(10):
        counts = pd.crosstab(*drawn(5, 3, seed)[::-1])
        assert counts["train"].tolist() == [1, 1, 1]
        assert counts[["val", "test"]].sum().tolist() == [1, 1]
    with pytest.raises(UserError, match="too few to draw a val split"):
        drawn(4, 3)


def test_a_group_of_half_the_images_trains():
    for seed in range(10):
        splits = drawn(200, 1, seed, units=[max(n, 99) for n in range(200)])[0]
        assert (splits[:100] == "train").all()
        assert 39 <= (splits == "test").sum() <= 41
