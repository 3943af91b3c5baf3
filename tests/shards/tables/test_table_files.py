"""Tables as people save them give the data set of a clean one, or a clear message."""

import csv
import io
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import toy
from cbm_core import UserError
from cbm_jobs import pack_table
from cbm_jobs.data.inspect import write_rows
from cbm_shards.importers.table import TableOptions, import_table
from cbm_shards.tables import workbooks
from cbm_shards.tables.table_files import ReadOptions, parse_table
from saved_tables import WAYS, json_lines, parquet, saved, text, workbook

ROWS = [
    ["image", "label", "split", "has_wing::black", "has_tail", "annotator", "reaction_time"],
    ["été 1/a.b.png", "Nil", "train", "1", "0", "17", "1.5"],
    ["2/a.b.png", "007", "train", "0", "", "4", "1234.25"],
    ["2/c.png", "None", "train", "", "1", "17", "3"],
    ["2/d.png", "café", "val", "1", "1", "", ""],
    ["2/e.png", "007", "test", "0", "0", "", "-0.5"],
]
UNDERSTOOD = """image,label,split,has_wing::black,has_tail,annotator,reaction_time
été 1/a.b.png,Nil,train,1,0,17,1.5
2/a.b.png,007,train,0,,4,1234.25
2/c.png,None,train,,1,17,3.0
2/d.png,café,val,1,1,,
2/e.png,007,test,0,0,,-0.5
"""
ROLES = {"image": "image", "label": "label", "split": "split"}
SIDE = {"concepts": ["has_*"], "privileged": ["annotator", "reaction_time"]}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return toy.write_table(tmp_path_factory.mktemp("images"), [{"image": row[0]} for row in ROWS[1:]]).parent


def understood(content, folder, root, **roles):
    """Pack a table with this content, and return its rows as CSV and its schema."""
    folder.mkdir(exist_ok=True)
    (folder / "table").write_bytes(content)
    summary = pack_table(folder / "table", folder / "data", root=root, quiet=True, **{**ROLES, **roles})
    write_rows(folder / "data", rows := io.StringIO())
    return rows.getvalue(), summary["schema"]


def imported(content, folder, root, **options):
    (folder / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return import_table(folder / "table", TableOptions(**{**ROLES, **options}, root=root))


def with_times(*times):
    return text(
        [["image", "label", "split", "t"], *([*row[:3], t] for row, t in zip(ROWS[1:], times, strict=False))], ";"
    )


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_saving_means_the_same(tmp_path, images, way):
    rows, schema = understood(saved(ROWS, way), tmp_path, images, **SIDE)
    assert rows == UNDERSTOOD
    assert [column["kind"] for column in schema["privileged"]] == ["categorical", "numeric"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("table", "roles"),
    [
        ("birds/labels.csv", {"label": "species", "concepts": "has_*"}),
        (
            "cifar10/human-annotators.csv",
            {"privileged": ["annotator", "prior_annotations", "reaction_ms", "confidence"]},
        ),
    ],
)
def test_every_way_of_saving_a_real_table_means_the_same(tmp_path, real_data, table, roles):
    with (real_data / table).open(newline="") as file:
        header, *rows = csv.reader(file)
    rows, root = [header, *rows[:: len(rows) // 30]], (real_data / table).parent
    clean = understood(text(rows).encode(), tmp_path / "clean", root, **roles)
    for number, way in enumerate(WAYS):
        assert understood(saved(rows, way), tmp_path / str(number), root, **roles) == clean, way


CELLS = st.text(st.sampled_from("ab1,;|\t\"' é漢=\\"), max_size=6).map(str.strip)
WRITERS = [parquet, *(lambda rows, d=d: text(rows, d, "\r\n").encode("utf-16") for d in ",;\t|")]
WRITERS += [lambda rows: text([["A title"], *rows]).encode(), lambda rows: json_lines(rows).encode()]


@given(st.lists(st.tuples(CELLS.filter(bool), CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(WRITERS))
def test_any_cells_come_back_as_they_were_written(rows, write):
    table = parse_table(write([("image", "label", "note"), *rows]), Path("t"), ReadOptions(("image", "label")))
    assert table.headers == ["image", "label", "note"]
    assert list(table.cells.itertuples(index=False, name=None)) == rows


@given(st.binary(max_size=60), st.sampled_from([b"", b"PAR1", b"PK\x03\x04", b'{"a":', b"\xff\xfe", b"image,label\n"]))
def test_any_bytes_give_a_table_or_a_message(content, start):
    try:
        outcome = parse_table(start + content, Path("the table"), ReadOptions(("image", "label"))).headers
    except UserError as error:
        outcome = "the table" in str(error)
    assert outcome


@pytest.mark.parametrize(
    ("times", "decimal", "expected"),
    [
        (["1,234", "2,5"], None, [1.234, 2.5]),
        (["1.234,5", "2,5"], None, [1234.5, 2.5]),
        (["1,234", "2"], ",", [1.234, 2]),
        (["1,234", "2.5"], ".", [1234, 2.5]),
        (["1.234", "2,5"], ",", [1234, 2.5]),
        (["1.250", "980"], None, r"two readings: row 2 \('1.250'\).*--decimal"),
        (["1.250", "980"], ".", [1.25, 980]),
        (["1,234", "2"], None, r"two readings: row 2 \('1,234'\).*--decimal"),
        (["1.234", "2,5"], None, r"decimal points, in a table with decimal commas: row 2"),
        (["1.5", "2,5"], ",", r"decimal points.*row 2"),
        (["1,5", "2"], ".", r"not a plain number.*row 2"),
    ],
)
def test_a_decimal_mark_is_certain_or_asked_for(tmp_path, images, times, decimal, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            imported(with_times(*times), tmp_path, images, privileged=["t"], decimal=decimal)
    else:
        source = imported(with_times(*times), tmp_path, images, privileged=["t"], decimal=decimal)
        assert source.rows["privileged/t"].tolist() == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (workbook(one=ROWS, two=ROWS), {}, "sheets one, two .* --sheet"),
        (workbook(one=ROWS), {"sheet": "onne"}, "Did you mean 'one'"),
        (workbook(one=[*ROWS, ["2/e.png", "=B2", "test"]]), {}, "no stored result, in B7"),
        (workbook(one=[["title"], *ROWS[:2], [], ["2/c.png", "x", "spare"]]), {}, r"row 5 \('spare'\)"),
        (text([["title"], [], *ROWS[:2], ["2/c.png", "x", "spare", *ROWS[1][3:]]]), {}, r"row 5 \('spare'\)"),
        (text([["title"], *ROWS]), {"image": "imgae", "label": "lable"}, "(?s)mean 'label'.*mean 'image'"),
        (text([ROWS[0], [*ROWS[1][:6], "1,2"]]), SIDE, "two readings: row 2"),
        (workbook(one=[*ROWS, ["2/e.png", "#REF!", "test"]]), {}, "a formula's error: row 7"),
        ('{"image": "2/c.png", "label": ["a"], "split": "train"}', {}, "a list or an object: row 1"),
        (b"\xd0\xcf\x11\xe0 old", {}, "Save it as xlsx"),
        (text(ROWS).encode() + b"\xe9", {"encoding": "utf-8"}, "not utf-8 text, at line 7"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", {}, "does not look like text"),
        (text(ROWS), {"encoding": "klingon"}, "Unknown --encoding"),
        ('{"image": "a"}\n{"image": \n', {}, "line 2, is not JSON"),
        (with_times("1", "x" * 40_000), {"privileged": ["t"]}, "over 32,767 characters: row 3"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_unclear_is_named(tmp_path, images, content, options, message):
    with pytest.raises(UserError, match=message):
        imported(content, tmp_path, images, **options)


def test_guesses_are_announced_and_can_be_overruled(tmp_path, images):
    rows = [ROWS[0], *([row[0], label, *row[2:]] for row, label in zip(ROWS[2:4], ["čáp", "sýkora"], strict=True))]
    content = text(rows).encode("cp1250")
    assert "as windows-1250. If 'čáp' or 'sýkora' looks wrong" in imported(content, tmp_path, images).notes[0]
    stated = imported(content, tmp_path, images, encoding="cp1252")
    assert stated.schema.label.classes == ("sýkora", "èáp")
    assert stated.remarks[0].endswith("as cp1252.")
    assert len(imported(workbook(one=ROWS, two=rows), tmp_path, images, sheet="two").rows) == 2
    mixed = text([[header.replace("has_tail", "Has_Tail") for header in ROWS[0]], *ROWS[1:]])
    assert imported(mixed, tmp_path, images, concepts=["has_*"]).notes[0].endswith("Has_Tail.")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        *[
            ("cp1252", words)
            for words in ("é", "café crème", "niño águila", "blåbær sørlig", "Größe €5", "città più", "naïve 10µm")
        ],
        *[("cp1250", words) for words in ("żółw łoś gęś", "čáp špaček řeka")],
        ("cp1251", "кошка собака"),
        ("shift_jis", "ねこの写真 いぬの写真 鳥類"),
        *[(name, "é 漢") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")],
    ],
)
def test_a_short_table_in_any_usual_encoding(encoding, words):
    content = text([["image", "label"], *(["a.png", word] for word in words.split())]).encode(encoding)
    assert parse_table(content, Path("t")).column("label").tolist() == words.split()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_of_a_long_table_may_be_in_its_last_row(encoding):
    content = ("image,label\n" + "a.png,cat\n" * 30_000 + "b.png,café\n").encode(encoding)
    assert parse_table(content, Path("t")).column("label").iloc[-1] == "café"


def test_plain_ascii_needs_no_warning():
    table = parse_table(b"image,label\na.png,cat\n", Path("t"))
    assert table.notes == ()
    assert table.remarks == ("t is read as utf-8.",)


def test_a_workbooks_cells_are_read_as_they_are_shown():
    book = openpyxl.Workbook()
    book.active.append(["a", "b", "c", "d"])
    book.active.append([7, True, 2.0, "#N/A"])
    book.active["A2"].number_format = "000"
    book.save(content := io.BytesIO())
    assert parse_table(content.getvalue(), Path("t")).cells.loc[2].tolist() == ["007", "TRUE", "2", "#N/A"]


def test_a_merged_cell_counts_for_all_its_rows():
    book = openpyxl.Workbook()
    for row in [["title"], ["image", "label"], ["a", "cat"], ["b"], ["c"], ["d"]]:
        book.active.append(row)
    for cells in ("A1:B1", "B3:B5"):
        book.active.merge_cells(cells)
    book.save(content := io.BytesIO())
    table = parse_table(content.getvalue(), Path("t"), ReadOptions(("image", "label")))
    assert table.column("label").tolist() == ["cat", "cat", "cat", ""]


def test_a_decimal_comma_never_changes_a_typed_number(tmp_path, images):
    rows = [ROWS[0], [*ROWS[1][:6], "1.125"], [*ROWS[2][:6], "2,5"]]
    source = imported(workbook(one=rows), tmp_path, images, privileged=["reaction_time"], decimal=",")
    assert source.rows["privileged/reaction_time"].tolist() == [1.125, 2.5]


def test_a_columns_kind_does_not_depend_on_how_its_name_is_typed(tmp_path, images):
    content = text([[header.replace("annotator", "DoctorID") for header in ROWS[0]], *ROWS[1:]])
    options = {"privileged": ["doctorid"], "concepts": ["HAS_*"], "kinds": {"Has Tail": "real"}}
    schema = imported(content, tmp_path, images, **options).schema
    assert [column.kind for column in (*schema.privileged, *schema.concepts)] == ["categorical", "binary", "real"]


def test_a_workbook_that_would_fill_the_memory_is_not_opened(monkeypatch):
    monkeypatch.setattr(workbooks, "MOST_UNPACKED_BYTES", 2**20)
    with zipfile.ZipFile(content := io.BytesIO(workbook(one=ROWS)), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding", bytes(2**20))
    with pytest.raises(UserError, match="unpacks to over 1 MB"):
        parse_table(content.getvalue(), Path("t"))
