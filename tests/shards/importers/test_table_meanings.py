"""What a table's columns and cells are taken to mean when no option says so."""

import pandas as pd
import pytest

import toy
from cbm_core import UserError
from cbm_shards.importers.table import TableOptions, import_table

COUNT = 60
NAMES = [f"{n}.png" for n in range(COUNT)]
SPLITS = ["train"] * 30 + ["val"] * 10 + ["test"] * 20
PATIENTS = [f"p{n // 3}" for n in range(COUNT)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return toy.write_table(tmp_path_factory.mktemp("images"), [{"image": name} for name in NAMES]).parent


@pytest.fixture(params=["file"])
def read(root, tmp_path, request):
    """Import a table of these columns. A short column is repeated, and one that is None is left out."""

    def read(columns, **options):
        columns = {"image": NAMES, "label": ["a", "b"], **columns}
        table = pd.DataFrame({name: (cells * COUNT)[:COUNT] for name, cells in columns.items() if cells is not None})
        if request.param == "file":
            table.to_csv(tmp_path / "t.csv", index=False)
            table = tmp_path / "t.csv"
        return import_table(table, TableOptions(**{"image": "image", "label": "label", "root": root, **options}))

    return read


also_as_a_data_frame = pytest.mark.parametrize("read", ["file", "frame"], indirect=True)


def values(source, concept, count):
    return [None if pd.isna(value) else value for value in source.rows[f"concept/{concept}"].iloc[:count]]


def most_splits_of_a_patient(source):
    return source.rows["split"].groupby(pd.Series(PATIENTS, source.rows.index)).nunique().max()


@also_as_a_data_frame
@pytest.mark.parametrize("header", ["split", "Data Split", "Usage"])
def test_a_split_column_is_used_unless_it_is_declined(read, header):
    assert read({header: SPLITS}).rows["split"].tolist() == SPLITS
    assert read({header: SPLITS}, split="none").rows["split"].equals(read({}).rows["split"])


@also_as_a_data_frame
@pytest.mark.parametrize("header", ["patient_id", "PatientID", "Subject", "lesion id"])
def test_a_patients_images_stay_together_unless_that_is_declined(read, header):
    source = read({header: PATIENTS, "red": [0, 1, 1]}, concepts=["*"])
    assert most_splits_of_a_patient(source) == 1
    assert [concept.name for concept in source.schema.concepts] == ["red"]
    assert most_splits_of_a_patient(read({header: PATIENTS}, group="none")) > 1


def test_of_nested_groups_the_widest_is_used(read):
    assert most_splits_of_a_patient(read({"lesion_id": list(range(COUNT)), "patient_id": PATIENTS})) == 1


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"vehicle": ["train", "bus"], "split": ["train"], "patient_age": PATIENTS}, {}),
        ({"split": ["yes", "no"], "subject": ["cat", "dog"]}, {"concepts": ["split", "subject"]}),
    ],
)
def test_other_columns_leave_the_splits_alone(read, columns, options):
    assert read(columns, **options).rows["split"].equals(read({}).rows["split"])


def test_a_participant_may_be_the_annotator(read):
    columns = {"image": sorted(NAMES[:30] * 2), "participant": list("uvwxyz")}
    assert len(read(columns, privileged=["participant"]).rows) == COUNT
    with pytest.raises(UserError, match=r"(?s)An image is in two groups.*--group none"):
        read(columns)


@also_as_a_data_frame
@pytest.mark.parametrize("code", ["-1", "-1.0", "-1.00"])
def test_a_code_is_compared_as_a_number(read, code):
    columns = {"spot": [1.0, None, -1.0], "haze": [1.0, 0.0, -1.0], "size": ["2.5", "-1.00", "4.5"]}
    source = read(columns, concepts=["*"], missing=[code])
    assert values(source, "spot", 3) == [1, None, None]
    assert values(source, "haze", 3) == [1, 0, None]
    assert values(source, "size", 3) == [2.5, None, 4.5]


def test_a_code_with_a_decimal_comma_and_one_in_a_real_label(read):
    columns = {"label": ["1,5", "2,5", "-999,0"], "size": ["-999,000", "2,5", ""]}
    source = read(columns, concepts=["size"], missing=["-999"], decimal=",", regression=True)
    assert source.rows["label"].tolist() == [1.5, 2.5] * 20
    assert values(source, "size", 2) == [None, 2.5]


@pytest.mark.parametrize(("hidden", "missing"), [(-1, None), (-1, ["-1"]), ("", None), ("?", None), ("x", ["x"])])
def test_hidden_test_labels_are_not_class(read, hidden, missing):
    source = read({"label": ([0, 1, 2] * 14)[:40] + [hidden] * 20, "split": SPLITS}, missing=missing)
    assert source.schema.label.classes == ("0", "1", "2")
    assert source.rows["split"].tolist() == SPLITS[:40]
    assert "no label" in source.notes[0] or "without a label" in source.notes[0]


def test_a_glob_names_a_column_for_each_class(read):
    columns = {
        "label": None,
        "cat": [1.0, 0.0, 0.0],
        "dog": [0, 1, 0],
        "emu": ["", "", "yes"],
        "none": [0],
        "by": ["u"],
    }
    source = read(columns, label="*")
    assert source.schema.label.classes == ("cat", "dog", "emu")
    assert source.rows["label"].tolist() == ["cat", "dog", "emu"] * 20


LISTS = [
    ["rust", "mould", "rust|mould", "mould|scab|rust", "none"],
    ["rust", "mould", "Rust; mould", "mould; scab; rust", "None"],
    ["rust", "mould", "rust, mould", "mould, scab, rust", "none"],
    ["['rust']", "['mould']", "['rust', 'mould']", '["mould", "scab", "rust"]', "[]"],
    ["[rust]", "[mould]", "[rust, mould]", "[mould, scab, rust]", "[]"],
]


@pytest.mark.parametrize("cells", LISTS)
def test_lists_are_binary_concepts(read, cells):
    source = read({"seen": cells}, concepts=["seen"])
    assert {concept.name: values(source, concept.name, 5) for concept in source.schema.concepts} == {
        "seen::mould": [0, 1, 1, 1, 0],
        "seen::rust": [1, 0, 1, 1, 0],
        "seen::scab": [0, 0, 0, 1, 0],
    }


@pytest.mark.parametrize("cells", [*LISTS, ["rust", "mould", "rust/mould", "scab"], ["0", "16", "16 0", "0 3", "3"]])
def test_lists_are_not_classes(read, cells):
    with pytest.raises(UserError, match=r"label holds several labels: row 4 .*multi-label"):
        read({"label": cells})
    assert len(read({"label": cells}, kinds={"label": "categorical"}).schema.label.classes) >= 4


@pytest.mark.parametrize(
    "names",
    [
        ["tench, Tinca tinca", "maillot", "maillot, tank suit", "goldfish, Carassius auratus"],
        ["animal|cat", "animal|dog", "plant|fern"],
        ["orange", "juice", "orange juice", "T-shirt/top"],
        ["3+4", "4+3", "A+", "A-", "A", "1-1", "11", "grade -1", "grade 1"],
        ["(0, 10]", "(10, 20]", "ER+ PR-", "ER- PR+"],
        ["-1", "1"],
    ],
)
def test_names_that_only_look_like_lists_or_typos_are_classes(read, names):
    assert sorted(read({"label": names}).schema.label.classes) == sorted(names)


def test_signs_are_yes_and_no_and_a_doubt_is_unknown(read):
    columns = {"a": ["+", "-", "−"], "b": ["yes", "Can’t tell", "no"], "c": ["red", "not sure", "unknown"]}
    source = read(columns | {"d": ["-", "+", "++"]}, concepts=["*"])
    assert [values(source, name, 3) for name in "abcd"] == [
        [1, 0, 0],
        [1, None, 0],
        ["red", None, "unknown"],
        ["-", "+", "++"],
    ]


@pytest.mark.parametrize("privileged", [[], ["annotator"]])
def test_an_annotators_repeated_rows_count_once(read, privileged):
    columns = {"image": sorted(NAMES[:10] * 6), "label": list("aabbbb"), "annotator": ["ada", "bo", *["cy"] * 4]}
    source = read(columns | {"time": list(range(COUNT))}, privileged=privileged, val_fraction=0, test_fraction=0)
    assert source.rows["label"].tolist() == list("aab") * 10
    assert any("one vote for an image: 30, such as row 5" in remark for remark in source.remarks)


def test_rows_without_a_name_are_different_peoples(read):
    assert len(read({"image": NAMES[:30], "annotator": [""]}).rows) == COUNT


@pytest.mark.parametrize(
    "columns",
    [
        {"ASSIGNMENT:status": ["APPROVED", "SUBMITTED", "REJECTED"]},
        {"status": ["ok", "", "Rejected"], "worker_id": ["u", "v"]},
        {"was_cancelled": [False, False, True], "annotator": [1]},
        {"Reject": ["", "", "too fast"], "WorkerId": ["u"]},
    ],
)
def test_rejected_work_is_left_out(read, columns):
    source = read(columns | {"image": [name if n % 3 < 2 else "gone.png" for n, name in enumerate(NAMES)]})
    assert source.rows["image"].tolist() == [name for n, name in enumerate(NAMES) if n % 3 < 2]
    assert any("rejected work left out: 20" in remark for remark in source.remarks)


def test_a_status_that_is_the_label_rejects_nothing(read):
    assert len(read({"status": ["approved", "rejected"], "worker": ["u"]}, label="status").rows) == COUNT


def test_a_kind_given_by_name_wins_over_a_glob(read):
    source = read({"g1": [0, 1], "g2": [0, 1]}, concepts=["g*"], kinds={"g1": "binary", "g*": "real"})
    assert [concept.kind for concept in source.schema.concepts] == ["binary", "real"]


CONCEPT = {"concepts": ["c"]}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"split": [0, 1, 2]}, {}, "split seems to give the splits.*--split none"),
        ({"set": ["train", "test", "extra"]}, {}, "it holds 'extra'"),
        ({"is_valid": [True, False]}, {}, "is_valid seems to give the splits"),
        ({"split": SPLITS, "official": SPLITS[::-1]}, {}, "Any of split, official"),
        ({"split": SPLITS}, {"test_fraction": 0.3}, "(?s)already has a test split.*--split none"),
        ({"split": SPLITS, "patient": PATIENTS}, {}, "(?s)patient is in two splits.*--group none"),
        ({"subject": ["cat", "dog", "emu"]}, {}, "only 3 values.*--group 'subject'.*--group none"),
        ({"patient_id": PATIENTS, "donor": list("uvwxy")}, {}, "Any of patient_id, donor"),
        ({"patient_id": ["N/A", *PATIENTS]}, {}, "patient_id is blank: row 2"),
        ({"patient_id": ["007", "7", "1", "2", "3"]}, {}, "both '007' .* and '7'"),
        ({"label": ["sea lion", "sea_lion"]}, {}, "Spell them alike"),
        ({"label": ["1.5", "1.50"]}, {}, "Spell them alike"),
        ({"label": ["grey brown", "brown-grey"]}, {}, "order of their words"),
        ({"label": [0, 1, 2, -1]}, {}, r"code for 'no label': row 5 .*--missing '-1'"),
        ({"label": [0, 1, "NA"]}, {}, "code for 'no label'"),
        ({"label": ["cat", "dog", "NA"]}, {}, "code for 'no label'"),
        ({"label": ["cat", "dog", "nan"]}, {}, "code for 'no label'"),
        ({"label": [1.5, 2.5, -999]}, {"regression": True}, "code for 'no label'.*label=real"),
        ({"label": [0, 1, 2], "c": [0, 3, 4]}, {**CONCEPT, "missing": ["0"]}, "meant only for the concepts"),
        ({"label": [0, 1, 2, 3] * 10 + [0] * 20, "split": SPLITS}, {}, "is '0' for all 20 test images"),
        ({"label": None, "cat": [1, 0], "dog": [0, 1]}, {}, r"a column each: cat, dog.*--label '\*'"),
        ({"label": None, "cat": [1, 0], "dog": [1]}, {"label": "*"}, r"marked: row 2 \(cat, dog\).*multi-label"),
        ({"image": sorted(NAMES[:30] * 2), "annotator": ["u"]}, {}, "One annotator gives an image several labels"),
        ({"status": ["accepted", "rejected"]}, {}, "status may mark rejected annotations"),
        ({"status": ["accepted", "rejected"], "user": ["u"]}, {}, "status may mark rejected annotations"),
        ({"c": ["yes", "no", "yes/no", "yes?"]}, CONCEPT, r"row 4 \('yes/no'\); row 5 \('yes\?'\).*blank"),
        ({"c": [1, 0, 1, "1?", "0/1"]}, CONCEPT, r"row 5 \('1\?'\)"),
        ({"c": ["+", "-", "+/-"]}, CONCEPT, r"row 4 \('\+/-'\)"),
        ({"c": ["grey", "grey brown", "brown grey"]}, CONCEPT, "order of their words"),
        ({"c": ["about 60", 2.5, 12]}, CONCEPT, r"not a plain number.*row 2 \('about 60'\)"),
        ({"c": ["2.5 mm", "4 mm"]}, CONCEPT, "not a plain number"),
        ({"c": [61.2, -1, 2.5]}, CONCEPT, "code for a missing value: row 3 .*--missing -1"),
        ({"c": [0, 1]}, {**CONCEPT, "kinds": {"c*": "real", "*c": "binary"}}, "two kinds to c"),
    ],
)
def test_what_is_unclear_is_refused_with_a_remedy(read, columns, options, message):
    with pytest.raises(UserError, match=message):
        read(columns, **options)


@pytest.mark.parametrize(
    ("row", "image", "label"),
    [("{}.png,{}", "image", "label"), ("{}.png,{}", "0.png", "0"), ("{}.png {}", "0", "1"), ("{},c{}", "0", "c0")],
)
def test_a_first_row_of_data_is_not_a_header(root, tmp_path, row, image, label):
    (tmp_path / "t").write_text("\n".join(row.format(n, n % 2) for n in range(COUNT)))
    with pytest.raises(UserError, match="has no header: row 1 is data"):
        import_table(tmp_path / "t", TableOptions(image, label, root))


def test_a_table_of_images_concepts_names_them_as_label_studio_does(read):
    answers = pd.DataFrame({"image": ["/data/upload/3/0a1b2c3d-1.png", "/data/local-files/?d=x/2.png"], "c": [1, 0]})
    assert values(read({}, image_concepts=[answers]), "c", 3) == [None, 1, 0]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"class": list("aabb"), "trait": ["fur", "tail"] * 2, "value": [1, 0, 0, 1]}, "Each trait needs a column"),
        ({"class": ["a", "second"], "fur": [1, 0]}, "'second', of no class, and has no row for 'b'"),
        ({"class": ["a", "b"], "fur": [1, 0], "purrs": ["x", ""]}, "only ticks and blanks: purrs"),
    ],
)
def test_a_class_table_that_would_be_misread_is_refused(read, table, message):
    with pytest.raises(UserError, match=message):
        read({}, class_concepts=pd.DataFrame(table))


def test_what_a_class_table_leaves_open_is_named(read):
    table = pd.DataFrame({"class": ["cat", "lynx", "emu"], "Latin name": ["F", "L", "D"], "fur": [1, 1, 0]})
    source = read({"label": ["cat", "lynx", "dog", "emu"]}, class_concepts=table)
    assert values(source, "fur", 4) == [1, 1, None, 0]
    for text in ("no row for these classes: dog", "equal: cat and lynx", "names them: Latin name"):
        assert text in " ".join(source.notes)
