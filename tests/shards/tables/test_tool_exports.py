"""Tables as labelling tools and public data sets write them."""

import io
import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import toy
from cbm_core import UserError
from cbm_jobs import pack_table
from cbm_jobs.data.inspect import write_rows
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables import parquet_files
from cbm_shards.tables.table_files import parse_table
from saved_tables import text

NAMES = ["1.png", "2.png", "3.png"]


@pytest.fixture
def rows_of(tmp_path):
    toy.write_table(tmp_path, [{"image": name} for name in NAMES])

    def packed(table, image="image", label="label", **options):
        if not isinstance(table, pd.DataFrame):
            (tmp_path / "table").write_bytes(table if isinstance(table, bytes) else table.encode())
            table = tmp_path / "table"
        pack_table(table, tmp_path / "data", image=image, label=label, val_fraction=0, test_fraction=0, **options)
        write_rows(tmp_path / "data", rows := io.StringIO())
        return rows.getvalue().replace(",train", "").replace(",split", "").splitlines()

    return packed


def with_column(*values):
    return text([["image", "label", "x"], *zip(NAMES, "aba", values, strict=True)])


def parquet(table):
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


TICKED = [{"choices": ["thin", "red"]}, "red", None]
AS_CONCEPTS = ["image,label,x::red,x::thin", "1.png,a,1,1", "2.png,b,1,0", "3.png,a,,"]


def test_label_studios_choices_are_binary_concepts(rows_of):
    assert rows_of(with_column(json.dumps(TICKED[0]), "red", ""), concepts="x") == AS_CONCEPTS


def test_label_studios_choices_in_json_are_binary_concepts(rows_of):
    tasks = [{"image": name, "label": label, "x": x} for name, label, x in zip(NAMES, "aba", TICKED, strict=True)]
    assert rows_of(json.dumps(tasks), concepts="x") == AS_CONCEPTS


def test_label_studios_ratings_are_numbers(rows_of):
    table = with_column('[{"rating": 4}]', '[{"rating":2}]', "")
    assert rows_of(table, concepts="x")[1:] == ["1.png,a,4.0", "2.png,b,2.0", "3.png,a,"]


@pytest.mark.parametrize(
    ("cell", "message"),
    [('{"choices": ["a", "b"]}', "several choices: row 3"), ('[{"x": 1, "y": 2, "width": 3}]', "JSON: row 3")],
)
def test_a_label_with_several_choices_or_a_box_is_refused(rows_of, cell, message):
    with pytest.raises(UserError, match=message):
        rows_of(with_column("a", cell, "b"), label="x")


def test_mechanical_turk_leaves_off_its_last_columns(rows_of, capsys):
    table = "image,label,AssignmentStatus,Answer.x,Approve,Reject\n1.png,a,New\n2.png,b,Approved,,x\n3.png,a,Rejected,"
    assert rows_of(table)[1:] == ["1.png,a", "2.png,b"]
    assert "rejected work left out: 1, where AssignmentStatus is Rejected" in capsys.readouterr().err


@pytest.mark.parametrize("header", ["image,label,x", "image,label,x,Approve,Reject"])
def test_other_short_rows_are_refused(rows_of, header):
    with pytest.raises(UserError, match="row 2 has 2 cells"):
        rows_of(f"{header}\n1.png,a\n2.png,b\n")


def test_celebas_attribute_file_is_read(rows_of):
    table = "3\r\nMale Bald \r\n1.png -1  1\r\n2.png  1 -1\r\n3.png -1 -1\r\n"
    with pytest.raises(UserError, match="it has 4 rows, and it has 3"):
        rows_of("4" + table[1:], "image_id", "Male")
    assert rows_of(table, "image_id", "Male", concepts="*")[1:] == ["1.png,-1,1", "2.png,1,0", "3.png,-1,0"]


def test_minus_one_among_blanks_may_mean_uncertain(rows_of, capsys):
    with pytest.raises(UserError, match=r"no or uncertain in x.*--missing -1.*--kind 'x=binary'"):
        rows_of(with_column("1", "", "-1"), concepts="x")
    assert rows_of(with_column("1", "", "-1"), concepts="x", kinds={"*": "binary"})[3] == "3.png,a,0"
    assert "-1 is read as no in x." in capsys.readouterr().err


def test_a_refusal_names_the_encoding_that_was_guessed(rows_of):
    with pytest.raises(UserError, match=r"(?s)no column 'y'.*read as windows-125[02].*--encoding"):
        rows_of(with_column("café", "thé", "thé").encode("cp1252"), concepts="y")


def test_class_names_are_for_a_label_of_classes_only(rows_of):
    named = {"_type": "ClassLabel", "names": ["absent", "present"]}
    about = {"huggingface": json.dumps({"info": {"features": {"label": named, "x": named}}})}
    table = parquet(pa.table({"image": NAMES, "label": [0, 1, 1], "x": [1, 0, 1]}, metadata=about))
    assert rows_of(table, concepts="x", regression=True)[1] == "1.png,0.0,1"


def test_minus_one_beside_zero_is_not_no(rows_of):
    with pytest.raises(UserError, match=r"row 4 \('-1'\)"):
        rows_of(with_column("1", "0", "-1"), concepts="x")
    assert rows_of(with_column("1", "0", "-1"), concepts="x", missing="-1")[1:] == [
        "1.png,a,1",
        "2.png,b,0",
        "3.png,a,",
    ]


@pytest.mark.parametrize("numbers", [("1,300.25", "2,000", "0.5"), ("1.300,25", "2.000", "0,5")])
def test_a_number_with_both_marks_shows_which_is_decimal(rows_of, numbers):
    assert rows_of(with_column(*numbers), concepts="x")[1:] == ["1.png,a,1300.25", "2.png,b,2000.0", "3.png,a,0.5"]


@pytest.mark.parametrize(("missing", "kept"), [(None, ""), ("-999", ""), ("", "NA")])
def test_na_among_categories_is_announced_and_can_be_kept(rows_of, capsys, missing, kept):
    assert rows_of(with_column("NA", "EU", "None"), privileged="x", missing=missing)[1] == f"1.png,a,{kept}"
    assert ("1 in x, spelled NA. To keep them" in capsys.readouterr().err) == (missing != "")


@pytest.mark.parametrize("as_frame", [False, True])
def test_hugging_face_stores_images_and_class_names(rows_of, tmp_path, as_frame):
    contents = [(tmp_path / name).read_bytes() for name in NAMES]
    cells = [{"bytes": content, "path": path} for content, path in zip(contents, ["x.png", None, "x.png"], strict=True)]
    features = {"label": {"_type": "ClassLabel", "names": ["dog", "cat"]}, "image": {"_type": "Image"}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": cells, "label": [0, 1, 1], "boxes": [[1], [], None]}, metadata=about)
    rows = rows_of(table.to_pandas() if as_frame else parquet(table))
    expected = ["x.png,0", "row-1,1", "row-2/x.png,1"] if as_frame else ["x.png,dog", "row-2,cat", "row-3/x.png,cat"]
    assert rows[1:] == expected
    dataset = Dataset(tmp_path / "data")
    stored = dict(
        zip(dataset.image_names("train").to_pylist(), map(dataset.samples("train").content, range(3)), strict=True)
    )
    assert [stored[row.partition(",")[0]] for row in expected] == contents


def test_a_list_in_parquet_is_not_taken_for_a_blank(rows_of):
    with pytest.raises(UserError, match="x has a list or an object: row 1"):
        rows_of(parquet(pa.table({"image": NAMES, "label": list("aba"), "x": [[1], None, None]})), concepts="x")


def test_parquet_row_groups_may_have_different_dictionaries():
    pq.write_table(
        pa.table({"x": [" a", None, "b", "a", "c"], "n": range(5)}), buffer := io.BytesIO(), row_group_size=2
    )
    assert parse_table(buffer.getvalue(), Path("t")).column("x").tolist() == ["a", "", "b", "a", "c"]


def test_a_parquet_file_that_would_fill_the_memory_is_refused_from_its_footer(monkeypatch):
    part = pa.table({"image": pa.nulls(10**7, pa.int8())})
    with pq.ParquetWriter(buffer := io.BytesIO(), part.schema) as writer:
        for _ in range(6):
            writer.write_table(part)
    with pytest.raises(UserError, match="60,000,000 rows, and the limit is 50,000,000"):
        parse_table(buffer.getvalue(), Path("t"))
    monkeypatch.setattr(parquet_files, "free_memory", lambda: 5 * 10**8)
    with pytest.raises(UserError, match=r"need over 1\.0 GB of memory, and 0\.5 GB is free"):
        parse_table(parquet(part), Path("t"))
