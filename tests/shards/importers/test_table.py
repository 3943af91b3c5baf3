"""From a table's text to a schema, values and splits."""

import numpy as np
import pandas as pd
import pytest

import toy
from cbm_core import UserError
from cbm_shards.importers.table import TableOptions, import_table


def rows_with(**columns):
    """Return rows with these columns, and with images, labels and a train split unless those are given."""
    count = len(next(iter(columns.values())))
    base = {"image": [f"{n}.png" for n in range(count)], "label": ["a", "b"] * count, "split": ["train"] * count}
    return [{name: values[n] for name, values in {**base, **columns}.items()} for n in range(count)]


def read(folder, rows, **roles):
    return toy.source(folder, rows, **{"split": "split", **roles})


def test_concept_kinds_groups_and_missing_values(tmp_path):
    columns = {
        "wing::black": ["1", "0.0", "", "1"],
        "wing::red": ["yes", "No", "?", "TRUE"],
        "bill": ["cone", "NA", "hook", "None"],
        "length": ["1", "3", "n/a", "100"],
        "split": ["train", "Train", "train", " valid "],
    }
    source = read(tmp_path, rows_with(**columns), concepts=["*"])
    assert [(c.name, c.kind, c.group) for c in source.schema.concepts] == [
        ("wing::black", "binary", "wing"),
        ("wing::red", "binary", "wing"),
        ("bill", "categorical", "bill"),
        ("length", "real", "length"),
    ]
    _, _, bill, length = source.schema.concepts
    assert bill.categories == ("None", "cone", "hook")
    assert length.mean == 2
    assert length.std == 1  # 100 is not in train
    assert source.rows["concept/wing::red"].tolist() == [1, 0, pd.NA, 1]
    assert source.rows["split"].tolist() == ["train", "train", "train", "val"]


def test_class_names_stay_as_written_and_numbers_sort_by_value(tmp_path):
    source = read(tmp_path, rows_with(label=["NA", "10", "007", "2"]), kinds={"label": "categorical"})
    assert source.schema.label.classes == ("2", "007", "10", "NA")


def test_differences_that_do_not_show_make_no_class_or_category(tmp_path):
    names = ["cafe\u0301\u00a0x\u200b", "caf\u00e9 x", "caf\u00e9  x\0", "tea"]
    source = read(tmp_path, rows_with(label=names, drink=[*names[:3], ""]), concepts=["drink"])
    assert source.rows["label"].tolist() == ["caf\u00e9 x"] * 3 + ["tea"]
    assert source.rows["concept/drink"].cat.codes.tolist() == [0, 0, 0, -1]


def test_privileged_columns_are_fitted_on_train_alone(tmp_path):
    rows = rows_with(
        annotator=[*[7, 8] * 10, 9], seconds=[*range(1, 21), 999], sure=[0] + [1] * 20, split=["train"] * 20 + ["test"]
    )
    annotator, seconds, sure = read(tmp_path, rows, privileged=["annotator", "seconds", "sure"]).schema.privileged
    assert annotator.kind == "categorical"
    assert annotator.categories == ("7", "8")
    assert seconds.edges == (2, 4, 6, 8, 10, 12, 14, 16, 18)
    assert sure.edges == (0,)  # a rare low value still gets a separate bin


def test_a_guess_can_be_overruled(tmp_path):
    source = read(tmp_path, rows_with(grade=[0, 1, 2]), concepts=["grade"], kinds={"grade": "categorical"})
    assert source.schema.concepts[0].categories == ("0", "1", "2")


@pytest.mark.parametrize(
    ("columns", "roles", "message"),
    [
        ({"split": ["val", "test"]}, {}, "The train split is empty"),
        ({"split": ["train", "holdout"]}, {}, r"row 3 \('holdout'\)"),
        ({"image": ["x.png", "./x.png"], "split": ["train", "test"]}, {}, r"train \(row 2\) and test \(row 3\)"),
        ({"who": [1, 1], "split": ["train", "test"]}, {"group": "who"}, "who is in two splits"),
        ({"label": ["cat", ""]}, {}, "label is missing: row 3"),
        ({"label": ["cat", "Cat"]}, {}, "both 'cat' .* and 'Cat'"),
        ({"label": ["ada", "ada."]}, {}, "Spell them alike"),
        ({"label": [0, 1, "NaN"]}, {}, "missing: row 4"),
        ({"who": ["P7", "p7"]}, {"group": "who"}, "Spell them alike"),
        ({"c": [0, 1] * 30 + [11]}, {"concepts": ["c"]}, r"row 62 \('11'\)"),
        ({"c": [1.5, "-", "None", 2.5]}, {"concepts": ["c"]}, r"row 3 \('-'\)"),
        ({"c": [f"{n}.5 s" for n in range(12)]}, {"privileged": ["c"]}, "not a plain number"),
        ({"label": ["cat", "cat"]}, {}, "one class"),
        ({"label": ["1.5", "heavy"]}, {"regression": True}, r"not a number: row 3 \('heavy'\)"),
        ({"label": np.arange(30) / 7}, {}, "Add --regression"),
        ({"c": [0, 1, -1]}, {"concepts": ["c"]}, r"row 4 \('-1'\).*--kind"),
        ({"c": ["1,500", "2,500"]}, {"concepts": ["c"]}, "--decimal"),
        ({"c": [1, 2, 3, 4, 5, "six"]}, {"concepts": ["c"]}, r"row 7 \('six'\)"),
        ({"colour": [0, 1]}, {"concepts": ["color"]}, "Did you mean 'colour'"),
        ({"c": [0, 1]}, {"privileged": ["label"]}, "already the image, label or split"),
        ({"c": ["", ""]}, {"privileged": ["c"]}, "no value in the train split"),
        ({"split": ["train", "val"]}, {"val_fraction": 0.1}, "already has a val split"),
        ({"c": [0, 1]}, {"split": None, "val_fraction": 0.9}, "add up to less than 1"),
        ({"c": [0, 1]}, {"split": None}, "too few"),
    ],
)
def test_mistakes_are_named(tmp_path, columns, roles, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, rows_with(**columns), **roles)


def test_all_problems_come_in_one_pass(tmp_path):
    table = toy.write_table(tmp_path, rows_with(label=["a", "", "b"], split=["train", "train", "other"]))
    (tmp_path / "0.png").unlink()
    with pytest.raises(UserError, match=r"(?s)No such image file: row 2.*missing: row 3.*row 4 \('other'\)"):
        import_table(table, TableOptions("image", "label", split="split"))


@pytest.mark.parametrize(
    "save",
    [
        lambda frame, path: frame.to_csv(path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
        lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
        lambda frame, path: path.write_text("\n" + frame.to_csv(index=False).replace("\n", "\n\n")),
        lambda frame, path: frame.to_parquet(path),
    ],
)
def test_other_ways_to_save_a_table_mean_the_same(tmp_path, save):
    rows = toy.rich_rows(6, 2, 2)
    expected = toy.source(tmp_path, rows, **toy.ROLES)
    save(pd.DataFrame(rows).replace("", None).convert_dtypes(), tmp_path / "other")
    source = import_table(tmp_path / "other", TableOptions("image", "label", **toy.ROLES))
    assert source.schema == expected.schema
    assert source.rows.to_csv(index=False) == expected.rows.to_csv(index=False)


def test_a_stray_quote_cannot_swallow_rows(tmp_path):
    (tmp_path / "t.csv").write_text('image,label,note\na.png,x,\nb.png,y,"blurry\nc.png,x,\n')
    with pytest.raises(UserError, match="row 3: a quote in the column 'note'"):
        import_table(tmp_path / "t.csv", TableOptions("image", "label"))


def test_an_absolute_path_names_the_same_image(tmp_path):
    with pytest.raises(UserError, match="An image is in two splits"):
        read(tmp_path, rows_with(image=["x.png", str(tmp_path / "x.png")], split=["train", "test"]))


@pytest.mark.parametrize("header", ["workerid", "annotator_idx", "RaterID", "reader no", "batch_id"])
def test_numbered_people_are_categories(tmp_path, header):
    assert read(tmp_path, rows_with(**{header: [1, 2]}), privileged=[header]).schema.privileged[0].kind == "categorical"


def test_a_ragged_row_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("image,label\na.png,x\nb.png,x,y\n")
    with pytest.raises(UserError, match="row 3 has 3 cells"):
        import_table(tmp_path / "t.csv", TableOptions("image", "label"))


def test_drawn_splits_are_stratified_seeded_and_blind_to_row_order(tmp_path):
    rows = rows_with(label=["common"] * 150 + ["rare"] * 49 + ["unique"])

    def drawn(rows, seed):
        return read(tmp_path, rows, split=None, seed=seed).rows.astype(str).sort_values("image", ignore_index=True)

    first = drawn(rows, 0)
    counts = pd.crosstab(first["label"], first["split"])[["train", "val", "test"]].to_numpy()
    assert np.abs(counts - np.outer([150, 49, 1], [0.7, 0.1, 0.2])).max() <= 1.5
    assert counts[2].tolist() == [1, 0, 0]
    assert first.equals(drawn(rows[::-1], 0))
    assert not first.equals(drawn(rows, 1))


@pytest.mark.parametrize("regression", [False, True])
def test_an_images_rows_and_a_group_stay_together(tmp_path, regression):
    patients = [n // 6 for n in range(300)]
    rows = rows_with(image=[f"{n // 2}.png" for n in range(300)], patient=patients, label=[n % 4 for n in range(300)])
    splits = read(tmp_path, rows, split=None, group="patient", regression=regression).rows["split"]
    assert splits.groupby(np.array(patients)).nunique().max() == 1
    assert splits.value_counts(normalize=True).to_dict() == pytest.approx(
        {"train": 0.7, "test": 0.2, "val": 0.1}, abs=0.03
    )


def test_val_fraction_carves_from_train_and_leaves_test_alone(tmp_path):
    rows = rows_with(image=[f"{n // 2}.png" for n in range(100)], split=["train"] * 80 + ["test"] * 20)
    drawn = read(tmp_path, rows, val_fraction=0.25).rows
    assert drawn["split"].value_counts().to_dict() == {"train": 60, "val": 20, "test": 20}
    assert (drawn["split"].iloc[80:] == "test").all()
    assert drawn.groupby("image")["split"].nunique().max() == 1
