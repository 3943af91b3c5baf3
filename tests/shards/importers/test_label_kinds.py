"""Tables with findings, grades, raters' columns and embeddings, in the forms in which people have them."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest

import cbm_jobs
import kinds
from cbm_core import UserError
from cbm_jobs.data.inspect import write_rows
from cbm_shards.format.dataset import Dataset

LISTS = [["mould", "rust"], ["rust"], [], ["scab", "mould"], ["scab"], ["mould"]]
AS_COLUMNS = [[1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1], [0, 0, 1], [1, 0, 0]]
VECTORS = np.arange(12).reshape(6, 2) / 8


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(rows, ending):
    if ending == "frame":
        return rows
    writers = {
        "csv": lambda path: rows.to_csv(path, index=False),
        "parquet": rows.to_parquet,
        "jsonl": lambda path: rows.to_json(path, orient="records", lines=True),
    }
    writers[ending](f"table.{ending}")
    return f"table.{ending}"


def understood(columns, ending="csv", **options):
    """Pack six rows with these further columns, and return their stored rows in the table's order."""
    rows = pd.DataFrame({"id": list("abcdef"), "e0": VECTORS[:, 0], "e1": VECTORS[:, 1], **columns})
    kinds.pack(saved(rows, ending), "data", val_fraction=0, test_fraction=0, **options)
    write_rows("data", text := io.StringIO())
    return pd.read_csv(io.StringIO(text.getvalue()), keep_default_na=False, na_values=[""])


@pytest.mark.parametrize(
    ("ending", "spell"),
    [
        ("csv", lambda names: "|".join(names) or "none"),
        ("csv", lambda names: " ; ".join(names) or "No Finding"),
        ("csv", lambda names: ", ".join(names) or "None"),
        ("csv", lambda names: " ".join(names) or "none"),
        ("csv", str),
        ("csv", lambda names: json.dumps({"choices": names}) if len(names) > 1 else (names or ["none"])[0]),
        ("parquet", list),
        ("jsonl", list),
        ("frame", list),
        ("frame", tuple),
    ],
)
def test_lists_of_findings_in_any_spelling(ending, spell):
    rows = understood({"seen": list(map(spell, LISTS))}, ending, label="seen", multi_label=True)
    assert list(rows) == ["image", "split", *kinds.FINDINGS]
    assert rows[kinds.FINDINGS].to_numpy().tolist() == AS_COLUMNS


def test_a_blank_finding_is_unknown_and_a_blank_row_has_no_label(capsys):
    columns = {"mould": [1, 0, "", 1, "", "no"], "rust": ["", 1, 0, -1, "", "yes"]}
    rows = understood(columns, label=["mould", "rust"], multi_label=True, missing="-1")
    assert rows["image"].tolist() == list("abcdf")
    assert rows[["mould", "rust"]].fillna(9).to_numpy().tolist() == [[1, 9], [0, 1], [9, 0], [1, 9], [0, 1]]
    assert "Rows without a label" in capsys.readouterr().err


def test_a_row_for_each_finding_is_one_list_for_the_image():
    rows = kinds.leaves(6, 0, 0).assign(seen=LISTS).explode("seen").fillna("none")
    kinds.pack(rows, "data", label="seen", multi_label=True)
    dataset = Dataset("data")
    order = np.argsort(dataset.image_names("train").to_pylist())
    assert dataset.samples("train").annotations.label[order].tolist() == AS_COLUMNS


def test_a_rare_finding_reaches_every_split():
    rows = kinds.leaves(200, 0, 0).drop(columns="split").assign(rare=[1] * 10 + [0] * 190)
    kinds.pack(rows, "data", label=["mould", "rare"], multi_label=True)
    counts = [Dataset("data").samples(split).annotations.label[:, 1].sum() for split in ("train", "val", "test")]
    assert counts == [7, 1, 2]


@pytest.mark.parametrize(
    ("cells", "options", "grades"),
    [
        ([10, 9, -2, 9.0, 0.5, 10], {"ordinal": True}, ["-2", "0.5", "9", "10"]),
        (["Mild", "none", "severe", "mild", "None", "mild"], {"grades": "none, mild,moderate,severe"}, kinds.GRADES),
    ],
)
def test_grades_are_in_order_whatever_their_spelling(cells, options, grades):
    rows = understood({"grade": cells}, label="grade", **options)
    assert Dataset("data").schema.label.is_ordinal
    assert list(Dataset("data").schema.label.classes) == grades
    assert rows["label"].tolist() == [cell.lower() if isinstance(cell, str) else cell for cell in cells]


def test_a_column_for_each_rater_gives_a_row_for_each_answer():
    columns = {"dr_a": ["x", "x", "y", "", "y", "x"], "dr_b": ["x", "y", "", "y", "-1", ""]}
    rows = understood(columns, label="dr_*", label_columns="raters", missing="-1")
    answers = " ".join(rows["image"] + rows["annotator"].str[-1] + rows["label"])
    assert answers == "aax abx bax bby cay dby eay fax"


def test_raters_can_give_grades_and_findings():
    columns = {"ann": [0, 1, 2, 2, 1, 0], "bob": [0, 2, 2, "", 1, 1]}
    assert len(understood(columns, label=["ann", "bob"], label_columns="raters", ordinal=True)) == 11
    cells = ["|".join(names) or "none" for names in LISTS]
    rows = kinds.leaves(6, 0, 0).assign(ann=cells, bob=cells[::-1])
    kinds.pack(rows, "lists", label=["ann", "bob"], label_columns="raters", multi_label=True)
    assert Dataset("lists").samples("train").annotations.label.sum(0).tolist() == [6, 4, 4]


def test_a_column_for_each_class_gives_one_label():
    columns = {"cat": [1, 0, 0, 1, 0, 0], "dog": [0, 1, 0, 0, 1, 1], "fox": [0, 0, 1, 0, 0, 0]}
    rows = understood(columns, label=list(columns), label_columns="classes")
    assert rows["label"].tolist() == ["cat", "dog", "fox", "cat", "dog", "dog"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (
            {"g": ["none", "mild", "mld", "mild", "none", "mild"]},
            {"grades": "none,mild"},
            "not one of the grades: row 4 ('mld')",
        ),
        ({"g": ["none", "mild"] * 3}, {"ordinal": True}, "--grades none,mild,severe"),
        ({"g": [0, 1, 2] * 2}, {"ordinal": True, "regression": True}, "Choose one of --regression and --ordinal"),
        ({"g": ["a|b", "a", "b", "a|none", "a", "b"]}, {"multi_label": True}, "both a finding and none: row 5"),
        ({"g": ["a|b", "A", "b", "a", "a", "b"]}, {"multi_label": True}, "has both 'a' (row 2) and 'A' (row 3)"),
        ({"g": ["a|b", "a", "b"] * 2}, {}, "add --multi-label"),
        ({"g1": [1, 0, -1, 1, 0, 1], "g2": [0, 1] * 3}, {"multi_label": True}, "add --missing -1"),
        ({"g1": [1, "", 1, "", "", 1], "g2": [0, 1] * 3}, {"multi_label": True}, "more blanks than zeros: g1"),
        (
            {"g1": [1, 0, 2, 1, 0, 1], "g2": [0, 1] * 3},
            {"multi_label": True},
            "g1 is not 0/1, yes/no or true/false: row 4",
        ),
        ({"g1": list("xyxyxy"), "g2": list("xxyyxy")}, {}, "Say what they are"),
        ({"g1": [0, 1] * 3, "g2": [0, 1] * 3}, {}, "Several classes are marked: row 3"),
        (
            {"g1": [0, 1] * 3, "g2": [0, "x", 0, 1, 0, 1]},
            {"label_columns": "raters", "ordinal": True},
            "row 3, g2 ('x')",
        ),
        ({"g": [0, 1] * 3, "e1": [1, 2, "", 4, 5, 6]}, {}, "blank, NaN or infinite: row 4 (e1)"),
        ({"g": [0, 1] * 3, "e1": [1, 2, 3, "inf", 5, 6]}, {}, "infinite: row 5 (e1)"),
        ({"g": [0, 1] * 3, "e1": [1, 2, 3, 4, "big", 6]}, {}, "e1 is not a number: row 6 ('big')"),
        ({"g": [0, 1] * 3, "v": [[1, 2]] * 5 + [[1]]}, {"features": "v"}, "have 2 numbers, but: row 7 has 1"),
        ({"g": [0, 1] * 3, "id": list("abcdea")}, {}, "different features: 'a' in rows 2 and 7"),
        ({"g": [0, 1] * 3}, {"features": np.zeros((5, 2))}, "has 5 rows, and the table 6"),
        ({"g": [0, 1] * 3}, {"features": np.where(VECTORS == 0.5, np.nan, VECTORS)}, "row 4 (number 1)"),
        ({"g": [0, 1] * 3}, {"features": ["e0", "g"], "label": "g"}, "another role"),
    ],
)
def test_bad_input_is_named_with_its_row(columns, options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        understood(columns, **{"label": "g*", **options})


def stored_vectors():
    dataset = Dataset("data")
    return dataset.samples("train").features[np.argsort(dataset.image_names("train").to_pylist())]


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl", "frame"])
@pytest.mark.parametrize("features", ["e?", "vector", "array", "file"])
def test_embeddings_in_any_form(form, features):
    np.save("vectors.npy", VECTORS)
    given = {"array": VECTORS, "file": "vectors.npy"}.get(features, features)
    understood({"y": [0, 1] * 3, "vector": list(VECTORS)}, form, label="y", features=given)
    assert stored_vectors().tolist() == VECTORS.tolist()


def test_a_plain_table_with_decimal_commas(tmp_path):
    """`*` must not take the label, the id or the patient for features. Yes and no are numbers."""
    lines = [f"{n};{n // 2};{n},5;{['no', 'yes'][n % 2]};{n % 2}" for n in range(10)]
    (tmp_path / "table.csv").write_text("\n".join(["id;patient_id;weight;smokes;ill", *lines]))
    cbm_jobs.pack_table("table.csv", "data", label="ill", features="*", val_fraction=0, test_fraction=0, quiet=True)
    assert Dataset("data").schema.embedding.columns == ("weight", "smokes")
    assert sorted(stored_vectors().tolist()) == [[n + 0.5, n % 2] for n in range(10)]
    assert len(set(Dataset("data").samples("train").groups)) == 5


@pytest.mark.parametrize(("width", "training_rows"), [(32, 19), (3, 20)])
def test_a_copy_of_a_test_embedding_is_left_out_but_not_a_short_row_that_is_equal_by_chance(width, training_rows):
    vectors = np.random.default_rng(0).normal(size=(30, width))
    vectors[0] = vectors[29]
    rows = pd.DataFrame({"y": ["a", "b", "a"] * 10, "split": ["train"] * 20 + ["test"] * 10})
    summary = cbm_jobs.pack_table(rows, "data", label="y", features=vectors, quiet=True)
    assert summary["splits"]["train"]["rows"] == training_rows
    assert summary["warnings"] == []


def test_damaged_embeddings_are_noticed(tmp_path):
    understood({"y": [0, 1] * 3}, label="y")
    shard = tmp_path / "data/shards/train-000000.npy"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    with pytest.raises(UserError, match="is damaged"):
        stored_vectors()


def test_half_grades_with_a_decimal_comma(tmp_path):
    rows = kinds.leaves(24, 8, 8)
    rows["grade"] = rows["grade"].map(dict(zip(kinds.GRADES, [0, 1, 2.5, 10], strict=True)))
    rows.to_csv(table := tmp_path / "rows.csv", sep=";", decimal=",", index=False)
    kinds.pack(table, tmp_path / "data", label="grade", ordinal=True)
    assert Dataset(tmp_path / "data").schema.label.classes == ("0", "1", "2.5", "10")


def findings_by_id(data):
    rows = Dataset(data).rows("train").to_pandas()
    names = np.array(Dataset(data).image_names("train").to_pylist())[rows["sample"]]
    return rows.filter(like="finding/").set_axis(names).sort_index(kind="stable")


def pack_findings(columns, out, **options):
    rows = pd.DataFrame(columns)
    rows["e0"] = pd.factorize(rows["id"])[0]
    return kinds.pack(rows, out, multi_label=True, val_fraction=0, test_fraction=0, **options)


READINGS = {"id": list("aaabb"), "y": ["mass", "scar", "No finding", "scar", "mass"]}


def test_each_radiologist_keeps_a_reading(tmp_path):
    data = pack_findings({**READINGS, "rad_id": ["R1", "R1", "R2", "R1", "R2"]}, tmp_path / "data", label="y")
    assert findings_by_id(data).to_numpy().tolist() == [[1, 1], [0, 0], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (READINGS, {}, "differ in whether it has a finding"),
        (
            {"id": list("aab"), "y": ["mass", "scar", "none"], "who": list("xyx")},
            {"privileged": "who"},
            "differ in who",
        ),
        ({"id": list("abcd"), "y": ["a|b", "c, a", "c", "none"]}, {}, "two ways: row 1"),
        ({"id": list("abc"), "y": ["a|b", "a|unknown", "none"]}, {}, "an unknown as a finding: row 1"),
    ],
)
def test_lists_that_may_be_misread_are_refused(tmp_path, columns, options, message):
    with pytest.raises(UserError, match=message):
        pack_findings(columns, tmp_path / "data", label="y", **options)


def test_numbers_in_a_cell_are_separated_by_spaces(tmp_path):
    data = pack_findings({"id": list("abc"), "y": ["16 0", "5", "0"]}, tmp_path / "data", label="y")
    assert findings_by_id(data).to_numpy().tolist() == [[1, 0, 1], [0, 1, 0], [1, 0, 0]]


@pytest.mark.parametrize(("blank", "value"), [("no", 0), ("unknown", np.nan)])
def test_the_user_says_what_many_blanks_mean(tmp_path, blank, value):
    columns = {"id": list("abcde"), "f1": [1, "", "", -1, 0], "f2": [0, 1, 0, 1, 0]}
    data = pack_findings(columns, tmp_path / "data", label="f?", missing="-1", blank=blank)
    np.testing.assert_array_equal(findings_by_id(data)["finding/f1"], [1, value, value, np.nan, 0])


def test_patients_in_a_tables_paths_stay_in_one_split(tmp_path):
    rows = kinds.leaves(200, 0, 0).drop(columns="split")
    rows["id"] = [f"train/patient{number // 4:05d}/study{number}/view1.jpg" for number in range(200)]
    dataset = Dataset(kinds.pack(rows, tmp_path / "data", label=kinds.FINDINGS, multi_label=True))
    patients = [
        {name.split("/")[1] for name in dataset.image_names(split).to_pylist()} for split in ("train", "val", "test")
    ]
    assert sum(map(len, patients)) == 50


def test_a_glob_of_features_keeps_an_index_and_names_what_is_odd(tmp_path, capsys):
    rows = kinds.leaves(60, 0, 0)[["id", "crop", "e0", "e1"]].rename(columns={"e1": "body mass index"})
    rows = rows.assign(scanner_id=range(60), code=pd.factorize(rows["crop"])[0])
    data = kinds.pack(rows, tmp_path / "data", label="crop", features="*")
    assert Dataset(data).schema.embedding.columns == ("e0", "body mass index", "code")
    warnings = capsys.readouterr().err
    assert "split or group: scanner_id." in warnings
    assert "mean nothing: code." in warnings


def test_a_row_that_no_rater_answered_is_left_out_with_its_vector(tmp_path):
    raters = pd.DataFrame({"r1": ["a", None, "b", "a"], "r2": ["a", None, None, "b"]})
    options = {"label": "r*", "label_columns": "raters", "val_fraction": 0, "test_fraction": 0}
    for name, table in {"empty": raters, "named": raters.assign(note="x")}.items():
        dataset = Dataset(kinds.pack(table, tmp_path / name, image=None, features=np.arange(4)[:, None], **options))
        assert sorted(dataset.samples("train").features[:, 0]) == [0, 2, 3]
