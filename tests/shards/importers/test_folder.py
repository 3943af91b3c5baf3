"""Packing class folders, with concepts from separate tables."""

import io
import os
import shutil
from collections import Counter

import pandas as pd
import pytest
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_jobs.data.inspect import write_rows
from cbm_shards.format.dataset import Dataset

CLASS_TABLE = "species,striped,size,legs\ncat,yes,small,4\nostrich,no,large,2\n"


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folders(tmp_path):
    def write(*names, per_folder=1):
        rows = [{"image": f"{name}/{n}.png".lstrip("/")} for name in names for n in range(per_folder)]
        toy.write_table(tmp_path / "top", rows).unlink()

    return write


@pytest.fixture
def table(tmp_path):
    def write(text, name="concepts.csv"):
        (tmp_path / name).write_text(text)
        return name

    return write


def rows_of(data="data"):
    write_rows(data, text := io.StringIO())
    return pd.read_csv(io.StringIO(text.getvalue()), dtype=str, keep_default_na=False, index_col="image")


def packed(**options):
    cbm_jobs.pack_folder("top", "data", **options)
    return rows_of()


def test_class_folders_give_the_bytes_of_their_table(folders, tmp_path):
    folders("cat", "ostrich/young", "tram", per_folder=10)
    (tmp_path / "top/cat/.DS_Store").write_text("x")
    names = sorted(path.relative_to(tmp_path / "top").as_posix() for path in tmp_path.glob("top/**/*.png"))
    frame = pd.DataFrame({"image": names, "label": [name.split("/")[0] for name in names]})
    expected = cbm_jobs.pack_table(frame, "expected", image="image", label="label", root="top")
    assert cbm_jobs.pack_folder("top", "data") == expected
    assert [split["images"] for split in expected["splits"].values()] == [21, 3, 6]


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        (["Training/{}", "valid/{}", "test/{}"], {"train": 20, "val": 20, "test": 20}),
        (["{}/train", "{}/val"], {"train": 20, "val": 20}),
        (["train/{}", "test/{}"], {"train": 18, "val": 2, "test": 20}),
        (["train/{}"], {"train": 14, "val": 2, "test": 4}),
    ],
)
def test_folders_give_the_splits_and_missing_ones_are_drawn(folders, names, counts):
    folders(*(name.format(label) for name in names for label in ("cat", "ostrich")), per_folder=10)
    rows = packed()
    assert rows["split"].value_counts().to_dict() == counts
    assert all(label in image.split("/") for image, label in rows["label"].items())


def test_what_is_left_out_is_named(folders, tmp_path, capsys):
    folders("train/cat", "train/ostrich", "test", per_folder=10)
    (tmp_path / "top/train/dodo").mkdir()
    (tmp_path / "top/train/cat/notes.txt").write_text("fluffy")
    assert len(packed()) == 20
    messages = " ".join(capsys.readouterr().err.split())
    for text in (
        "no concept: 10",
        "test/0.png",
        "hold no image: train/dodo",
        "not images: train/cat/notes.txt",
    ):
        assert text in messages


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([""], "No image in .* is in a class's folder"),
        (["photos/cat", "photos/dog"], "Did you mean .*top/photos"),
        (["train/cat", "train/dog", "masks"], "beside them images in masks"),
        (
            ["seg_train/seg_train/cat", "seg_train/seg_train/dog", "Test Set/cat"],
            "Test Set, seg_train look like splits",
        ),
        (["cat/train", "cat/other", "dog/train"], "in none: cat/other"),
        (["train/cat", "train/dog", "test/Cat"], "'Cat', 'cat'"),
        (["sea lion", "sea_lion", "seal"], "'sea lion', 'sea_lion'"),
        (["caf\u00e9", "cafe\u0301", "bar"], "would be different classes"),
        (["train", "test"], "Every class .* named like a split: test, train.*cbm pack table"),
        (["train/train", "test/test"], "Every class .* named like a split"),
        (["cat", "dog", "train"], "train seems to be no class.*--exclude 'train'.*--kind label=categorical"),
        (["cat", "dog", "test_images"], "test_images seems to be no class, since it is named like a split"),
        (["train/cat", "train/dog", "train/val"], "val seems to be no class.*--exclude 'train/val'"),
        (["images", "masks"], "images seems to be no class"),
        (["cat", "dog", "top/cat", "top/dog"], "top seems to be no class, since it holds folders named like"),
        (["train/cat", "train/dog", "val/photos"], "No class of val is in train.*--exclude 'val/photos'"),
    ],
)
def test_an_ambiguous_layout_is_refused(folders, names, message):
    folders(*names)
    with pytest.raises(UserError, match=message):
        packed()


def test_a_folder_that_holds_all_the_images_again_is_no_class(folders, tmp_path):
    folders("cat", "dog", per_folder=10)
    (tmp_path / "top/all").mkdir()
    for path in list(tmp_path.glob("top/[cd]*/*")):
        shutil.copy(path.rename(path.with_stem(path.parent.name + path.stem)), tmp_path / "top/all")
    with pytest.raises(UserError, match=r"all seems to be no class, since it holds copies .* --exclude 'all'"):
        packed()
    with pytest.raises(UserError, match="--exclude 'al' fits no file"):
        packed(exclude="al")
    assert packed(exclude="all")["label"].value_counts().to_dict() == {"cat": 10, "dog": 10}


def test_a_folder_named_like_no_label_is_a_class_only_if_the_user_says_so(folders):
    folders("cat", "train", "Unknown", "unlabeled_images", per_folder=10)
    assert packed(exclude="train/", test_only=True)["label"].unique().tolist() == ["cat"]
    summary = cbm_jobs.pack_folder("top", "other", kinds={"label": "categorical"}, exclude="unl*")
    assert summary["classes"] == ["Unknown", "cat", "train"]


def test_a_vehicle_called_train_is_a_class_inside_the_splits(folders):
    folders("train/bus", "train/train", "val/bus", "val/train")
    assert cbm_jobs.pack_folder("top", "data")["classes"] == ["bus", "train"]


def test_masks_are_left_out_and_a_class_of_masks_is_not(tmp_path):
    images = [name for n in range(6) for name in (f"cyst/c ({n}).png", f"lump/images/{n}.jpg", f"mask/{n}_mask.png")]
    masks = ["cyst/c (1)_mask.png", "cyst/c (1)_mask_1.png", "cyst/seg-c (2).png", "lump/masks/3.png"]
    toy.write_table(tmp_path / "top", [{"image": name} for name in images + masks]).unlink()
    assert sorted(packed().index) == sorted(images)


@pytest.mark.parametrize(
    ("path", "group"),
    [("{}/{}.png", "subfolder"), ("scan-{}-{}.png", r"-(\d+)-"), ("Patient_{}_{}.png", None), ("sub-{}/{}.png", None)],
)
def test_a_group_in_the_path_stays_in_one_split_and_is_stored(tmp_path, path, group):
    patient_of = {f"{'ab'[shot % 2]}/{path.format(n, shot)}": n for n in range(12) for shot in range(4)}
    toy.write_table(tmp_path / "top", [{"image": name} for name in patient_of]).unlink()
    splits = packed(group=group)["split"]
    assert splits.groupby(patient_of).nunique().max() == 1
    assert set(Counter(Dataset("data").samples("train").groups.tolist()).values()) == {4}
    cbm_jobs.pack_folder("top", "declined", group="none")
    assert rows_of("declined")["split"].groupby(patient_of).nunique().max() > 1


def test_every_image_needs_the_group_that_is_asked_for(folders):
    folders("cat/ann", "cat", "dog/bob")
    with pytest.raises(UserError, match=r"finds no group for cat/0\.png"):
        packed(group="subfolder")
    with pytest.raises(UserError, match="regular expression: missing"):
        packed(group="(")


def test_bad_files_are_refused_by_name(folders, tmp_path):
    folders("cat", "ostrich", per_folder=10)
    (tmp_path / "top/cat/3.png").write_bytes(b"")
    (tmp_path / "top/cat/gone.png").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"(?s)cat/3.png: the file is empty.*gone.png.*--skip-bad-images"):
        packed()
    assert len(packed(skip_bad_images=True)) == 19
    Image.new("RGB", (8, 8)).save(os.fsdecode(b"top/cat/caf\xe9.png"))
    with pytest.raises(UserError, match="not UTF-8"):
        cbm_jobs.pack_folder("top", "other")


def test_a_folder_in_the_wrong_place_leads_to_the_right_command(folders):
    folders("cat", "ostrich")
    with pytest.raises(UserError, match=r"folder of images.*cbm pack folder .*top --out"):
        cbm_jobs.train("baseline", "top", "run")
    with pytest.raises(UserError, match="cbm pack folder"):
        cbm_jobs.pack_table("top", "data", image="image", label="label")


@pytest.mark.parametrize(
    "text",
    [
        CLASS_TABLE,
        CLASS_TABLE.replace("species", "").replace(",", ";"),
        "My animals\n\nclass_id,striped,size,legs,name\n2,no,large,2,Ostrich\n1,YES,small,4,CAT\n9,no,small,2,dodo\n",
    ],
)
def test_each_image_gets_the_concepts_of_its_class(folders, table, text):
    folders("001.cat", "002.ostrich", per_folder=10)
    rows = packed(class_concepts=table(text)).drop(columns="split").drop_duplicates()
    assert rows.to_numpy().tolist() == [["001.cat", "1", "small", "4.0"], ["002.ostrich", "0", "large", "2.0"]]
    assert [concept.kind for concept in Dataset("data").schema.concepts] == ["binary", "categorical", "real"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLASS_TABLE.replace("ostrich", "ostritch"), "'ostritch', beside the class 'ostrich'"),
        (CLASS_TABLE + "cat,no,small,4\n", "striped has different values for: 'cat' in rows 2, 4"),
        ("concept,cat,ostrich\nstriped,1,0\n", "Transpose"),
        ("species,striped,tall\ncat,x,\nostrich,,x\n", "An empty cell means unknown"),
        ("species,striped\ndog,1\nemu,0\n", "no column of the classes' names"),
        ("species\ncat\nostrich\n", "no column of concepts"),
    ],
)
def test_an_ambiguous_class_table_is_refused(folders, table, text, message):
    folders("cat", "ostrich", per_folder=10)
    with pytest.raises(UserError, match=message):
        packed(class_concepts=table(text))


def test_tables_may_spell_a_concept_and_a_category_differently(folders, table):
    folders("cat", "ostrich", per_folder=10)
    image_table = table("image,Striped,size\ncat/0.png,no,Large\n", "images.csv")
    rows = packed(class_concepts=table(CLASS_TABLE), image_concepts=image_table)[["Striped", "size"]]
    assert rows.loc[["cat/0.png", "cat/1.png", "ostrich/0.png"]].to_numpy().tolist() == [
        ["0", "Large"],
        ["1", "small"],
        ["0", "Large"],
    ]


def test_a_value_for_an_image_wins_over_the_value_for_its_class(tmp_path, table):
    rows = [{"image": f"{n}.png", "label": ["cat", "ostrich"][n % 2], "striped": "" if n else 0} for n in range(20)]
    tables = {
        "class_concepts": table(CLASS_TABLE),
        "image_concepts": table("image,striped\n0,1\n1,1\n2,\n", "images.csv"),
    }
    labels = toy.write_table(tmp_path, rows)
    cbm_jobs.pack_table(labels, "data", image="image", label="label", concepts=["striped", "legs"], **tables)
    found = rows_of()
    assert list(found) == ["label", "split", "striped", "legs"]
    assert found["striped"][:4].tolist() == ["0", "1", "1", "0"]


def test_it_says_how_much_is_known_and_more_answers_move_no_image(folders, table):
    folders("cat", "ostrich", "unlabelled", per_folder=10)
    cbm_jobs.pack_folder("top", "before")
    before = rows_of("before")
    cat = before.index[(before["label"] == "cat") & (before["split"] == "train")][0]
    answers = table(f"file,species,annotator,striped\n{cat},cat,ana,1\nunlabelled/4.png,,ana,0\n")
    summary = cbm_jobs.pack_folder("top", "data", image_concepts=[answers])
    counts = {name: tuple(coverage.values()) for name, coverage in summary["concept_coverage"].items()}
    assert counts == {"train": (14, 1), "val": (2, 0), "test": (4, 0), "unlabelled": (1, 1)}
    assert summary["concepts"] == ["striped"]
    assert summary["format_version"] == 7
    assert any("1 of 2 classes" in warning and "ostrich" in warning for warning in summary["warnings"])
    rows = rows_of()
    assert rows.loc["unlabelled/4.png"].tolist() == ["", "unlabelled", "0"]
    assert rows["split"][before.index].equals(before["split"])


def test_a_row_needs_a_label_or_a_concept_and_held_out_groups_stay_out(tmp_path, capsys):
    def pack(changes, out="data"):
        rows = [{"image": f"{n}.png", "label": "ab"[n % 2], "split": ["train", "test"][n > 5]} for n in range(8)]
        rows = [{"patient": row["split"], "c": n % 2, **row} for n, row in enumerate(rows)]
        rows += [{"patient": "train", "c": 1, "label": "", "split": "", **change} for change in changes]
        roles = {"image": "image", "label": "label", "split": "split", "group": "patient", "concepts": "c"}
        return cbm_jobs.pack_table(toy.write_table(tmp_path, rows), out, **roles)

    toy.write_table(tmp_path, [{"image": f"{n}.png"} for n in range(10)])  # all at once, so that they differ
    with pytest.raises(UserError, match=r"row 10\. Every row needs a label, or else a concept"):
        pack([{"image": "8.png", "c": ""}])
    with pytest.raises(UserError, match="Other rows of the same image"):
        pack([{"image": "0.png"}])
    assert pack([{"image": "8.png"}, {"image": "9.png", "patient": "test"}])["unlabelled_images"] == 1
    assert "9.png" not in rows_of().index
    assert "cannot be scored: 1. 9.png" in capsys.readouterr().err
