"""The CUB importer, on a generated folder and on the real text files."""

import gzip
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cbm_jobs
from cbm_core import UserError
from cbm_jobs.studies.study_runner import StudyRunner
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.cub import PUBLISHED, CubOptions, common_attributes, import_cub, majority_vote
from cbm_shards.importers.cub_files import read_answers, read_pairs

CLASSES = 12
PER_CLASS = 7  # of each class's images, five are for training


def has_attribute(class_id, attribute_id):
    return int((attribute_id % 3 == 2 and attribute_id % 12 != class_id % 12) or attribute_id == class_id * 3)


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    root = tmp_path_factory.mktemp("cub") / "CUB_200_2011"
    (root / "attributes").mkdir(parents=True)
    class_of = {n: (n - 1) // PER_CLASS + 1 for n in range(1, CLASSES * PER_CLASS + 1)}
    names = {c: f"{c:03d}.Bird_{'ZYXWVUTSRQPO'[c - 1]}" for c in range(1, CLASSES + 1)}
    files = {
        "images.txt": {n: f"{names[c]}/{n}.jpg" for n, c in class_of.items()},
        "classes.txt": names,
        "image_class_labels.txt": class_of,
        "train_test_split.txt": {n: int((n - 1) % PER_CLASS < 5) for n in class_of},
        "../attributes.txt": {a: f"has_part{a // 20}::look{a}" for a in range(1, 313)},
    }
    for name, pairs in files.items():
        (root / name).write_text("".join(f"{key} {value}\n" for key, value in pairs.items()))
    with (root / "attributes/image_attribute_labels.txt").open("w") as file:
        for n in list(class_of)[:-1]:  # the last image has no answers, and the one before hides attribute 2
            for a in range(1, 313):
                answer = "0 1" if (n, a) == (CLASSES * PER_CLASS - 1, 2) else f"{has_attribute(class_of[n], a)} 3"
                file.write(f"{n} {a} {answer} {'0  1.509' if a % 100 == 1 else '4.2'}\n")
    for n, name in files["images.txt"].items():
        (root / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L" if n == 1 else "RGB", (20, 16)).save(root / "images" / name)
    (root / "images" / names[1] / "._stray.jpg").write_text("not an image")
    return root


def test_the_vote_ignores_a_no_about_an_invisible_part_and_a_tie_gives_yes():
    present = np.array([[1, 1, 1], [0, 0, 0], [0, 0, -1], [-1, -1, -1]], np.int8)
    certainty = np.array([[3, 3, 3], [1, 4, 2], [1, 2, -1], [-1, -1, -1]], np.int8)
    np.testing.assert_array_equal(majority_vote(present, certainty, np.array([7, 7, 7, 8])), [[1, 0, 1], [np.nan] * 3])


@pytest.mark.parametrize(
    ("concepts", "ids"),
    [("published", [a + 1 for a in PUBLISHED]), ("vote", range(2, 313, 3)), ("answers", range(1, 313))],
)
def test_the_three_kinds_of_concepts(cub, concepts, ids):
    source = import_cub(cub, CubOptions(concepts))
    assert [(c.name, c.group) for c in source.schema.concepts] == [
        (f"has_part{a // 20}::look{a}", f"has_part{a // 20}") for a in ids
    ]
    values = source.rows.filter(like="concept/")
    assert values.loc[PER_CLASS + 1].tolist() == [has_attribute(2, a) for a in ids]
    assert values.iloc[-1].isna().all() == (concepts == "answers")
    assert source.rows["split"].value_counts().to_dict() == {"train": 48, "val": 12, "test": 24}


def test_the_archive_packs_like_the_folder_with_visibility(cub, tmp_path):
    with tarfile.open(tmp_path / "cub.tgz", "w:gz") as archive:
        archive.add(cub.parent, ".")
    summary = cbm_jobs.pack_cub(cub, tmp_path / "folder")
    assert cbm_jobs.pack_cub(tmp_path / "cub.tgz", tmp_path / "archive") == summary
    assert summary["classes"][:2] == ["Bird_Z", "Bird_Y"]
    dataset = Dataset(tmp_path / "folder")
    ((row, concept),) = np.argwhere(dataset.is_invisible("test"))
    assert dataset.image_names("test")[row].as_py() == "012.Bird_O/83.jpg"
    assert concept == 0
    assert dataset.rows("test")["visible/has_part0::look2"].null_count == 1


def test_class_concepts_and_val_ids_can_come_from_files(cub, tmp_path):
    (tmp_path / "val.txt").write_text("1\n9\n")
    (tmp_path / "classes.csv").write_text(
        "class_id,has_part0::look7\n" + "".join(f"{c},{c % 2}\n" for c in range(12, 0, -1))
    )
    rows = import_cub(cub, CubOptions(class_concepts=tmp_path / "classes.csv", val_ids=tmp_path / "val.txt")).rows
    assert list(rows.index[rows["split"] == "val"]) == [1, 9]
    assert rows["concept/has_part0::look7"].tolist() == ([1] * PER_CLASS + [0] * PER_CLASS) * 6
    (tmp_path / "val.txt").write_text("1\n7\n")
    with pytest.raises(UserError, match="these are not: 7"):
        import_cub(cub, CubOptions(val_ids=tmp_path / "val.txt"))


def test_traveling_birds_take_each_split_from_its_own_folder_and_are_told_from_cub(cub, tmp_path):
    fixed = tmp_path / "TravelingBirds/CUB_fixed"
    for split, colour in {"train": "red", "test": "blue"}.items():  # as published, each folder has every image
        for path in shutil.copytree(cub / "images", fixed / split).glob("*/*.jpg"):
            Image.new("RGB", (16, 16), colour).save(path)
    summary = cbm_jobs.pack_cub(cub, tmp_path / "traveling", traveling_birds=tmp_path, quiet=True)
    assert summary["splits"] == cbm_jobs.pack_cub(cub, tmp_path / "plain", quiet=True)["splits"]
    for split, channel in {"train": 0, "val": 0, "test": 2}.items():
        (batch,) = Loader(tmp_path / "traveling", split, image_size=8)
        assert (batch.image.sum((2, 3)).argmax(1) == channel).all()
    for data, study, is_other in [
        ("traveling", "traveling-birds", 0),
        ("plain", "traveling-birds", 1),
        ("traveling", "cub-table", 1),
    ]:
        runner = StudyRunner(study, Dataset(tmp_path / data), {}, {})
        assert sum("those of TravelingBirds" in text for text in runner._departures_from_paper()) == is_other
    clicked = Dataset(tmp_path / "plain").image_names("train").to_pylist()[:3]
    (tmp_path / "parts.csv").write_text("image,part,x,y\n" + "".join(f"{name},part0,4,8\n" for name in clicked))
    cbm_jobs.pack_cub(cub, tmp_path / "clicked", traveling_birds=fixed, parts=tmp_path / "parts.csv", quiet=True)
    assert [image.clicks for image in Dataset(tmp_path / "clicked").manifest.clicked] == [{"part0": ((0.25, 0.5),)}] * 3
    with pytest.raises(UserError, match="does not hold TravelingBirds' folders"):
        cbm_jobs.pack_cub(cub, tmp_path / "wrong", traveling_birds=cub)


def test_missing_images_are_left_out_only_when_asked(cub, tmp_path):
    root = shutil.copytree(cub.parent, tmp_path / "cub") / cub.name
    shutil.rmtree(root / "images/002.Bird_Y")
    with pytest.raises(UserError, match=r"7 of 84 images are absent.*--allow-missing"):
        import_cub(root, CubOptions())
    source = import_cub(root, CubOptions(allow_missing=True))
    assert len(source.rows) == 77
    assert "1 classes have none: Bird_Y" in source.notes[0]


@pytest.fixture(scope="module")
def real_cub(real_data, tmp_path_factory):
    root, files = tmp_path_factory.mktemp("real-cub"), real_data / "birds/cub-files"
    (root / "attributes").mkdir()
    (root / "images").symlink_to(real_data / "birds/images")
    for name in ("images", "classes", "image_class_labels", "train_test_split", "attributes/attributes"):
        shutil.copyfile(files / f"{name.split('/')[-1]}.txt", root / f"{name}.txt")
    lines = gzip.decompress((files / "image_attribute_labels.partial.txt.gz").read_bytes()).decode().splitlines()
    lines[::1200] = [line.rsplit(" ", 1)[0] + " 0  1.509" for line in lines[::1200]]
    (root / "attributes/image_attribute_labels.txt").write_text("\n".join(lines))
    return root


@pytest.mark.full
def test_a_vote_over_the_real_answers_keeps_119_attributes(real_cub):
    classes = read_pairs(real_cub / "image_class_labels.txt").astype(int)
    answers = read_answers(real_cub / "attributes/image_attribute_labels.txt", classes.index, pd.RangeIndex(1, 313))
    assert (answers[0] >= 0).any(1).sum() == 2323
    kept = common_attributes(majority_vote(*answers, classes.to_numpy()))
    assert len(kept) == 119
    assert len(set(kept) & set(PUBLISHED)) == 110


@pytest.mark.full
def test_the_real_files_give_the_table_of_the_birds(real_cub, real_data):
    files = real_data / "birds/cub-files"
    options = CubOptions(
        "published", files / "published_class_concepts.csv", files / "published_val_ids.txt", allow_missing=True
    )
    rows = import_cub(real_cub, options).rows.astype({"image": str}).set_index("image").sort_index()
    table = pd.read_csv(real_data / "birds/labels.csv").sort_values("image")
    assert rows[["label", "split"]].to_numpy().tolist() == table[["species", "split"]].to_numpy().tolist()
    assert rows.filter(like="concept/").to_numpy().tolist() == table.filter(like="has_").to_numpy().tolist()
    published = import_cub(real_cub, CubOptions(allow_missing=True)).schema.concepts
    assert [concept.name for concept in published] == list(table.filter(like="has_"))
    assert len({concept.group for concept in published}) == 28
