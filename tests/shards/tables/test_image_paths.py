"""A table's name for an image leads to one file, or to a refusal."""

import re

import pandas as pd
import pytest

from cbm_core import UserError
from cbm_shards.problems import Problems
from cbm_shards.tables.file_trees import file_tree
from cbm_shards.tables.image_paths import find_image_files


def matched(root, files, names, **options):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_bytes(b"x")
    problems = Problems("t")
    found = find_image_files(pd.Series(names, dtype="category", name="image"), file_tree(root), problems, "", **options)
    problems.raise_if_any()
    return found


@pytest.mark.parametrize(
    ("name", "file", "way"),
    [
        ("https://example.org/study/a.png?size=full&v=2#top", "a.png", "from URLs"),
        ("https://example.org/study/a%20%C3%A9.png", "deep/a é.png", "from URLs"),
        ("https://example.org/a%20b.png", "a%20b.png", "from URLs"),
        ("https://example.org/a+b.png", "a b.png", "from URLs"),
        ("dogs", "dogs.png", "with an ending added"),
        ("s3://bucket/cats/1.png", "cats/1.png", "from URLs"),
        ("/data/local-files/?d=study%2Fcats/1.png", "cats/1.png", "from URLs"),
        ("/data/upload/12/0a1b2c3d-my_cat_1.png", "my cat (1).png", "from full paths"),
        ("/Users/ana/study/cats/1.png", "cats/1.png", "from full paths"),
        ("export/a.png", "a.png", "in other folders"),
        ("a", "train/a.png", "in other folders"),
        ("00417203", "00417203.jpg", "with an ending added"),
        ("cats/1.2.840", "cats/1.2.840.png", "with an ending added"),
        ("caf\u00e9/th\u00e9.png", "cafe\u0301/the\u0301.png", "with another spelling"),
        ("Cats\\IMG_1.jpg", "cats/img_1.JPG", "with another spelling"),
    ],
)
def test_a_name_finds_its_file(tmp_path, name, file, way):
    found = matched(tmp_path, [file, "dogs/1.png", "00417203.txt"], [name, name])
    assert found.names.tolist() == [file, file]
    assert found.sizes == {file: 1}
    assert re.match(f"Images matched {way}: 1, ", found.remarks[0])


@pytest.mark.parametrize(
    ("files", "names", "message"),
    [
        (["a.png", "a.jpg"], ["a"], "'a' fits a.* a"),
        (["A.png", "a.PNG"], ["a.png"], "Several files fit"),
        (["x/a.png", "y/a.png"], ["https://example.org/a.png"], "fits x/a.png, y/a.png"),
        (["a.png"], ["https://example.org/a.png?id=1", "https://example.org/a.png?id=2"], "fit a.png"),
        (["1.png"], ["https://example.org/cats/1.png", "https://example.org/dogs/1.png"], "fit 1.png"),
        (["cats/2.png", "dogs/1.png"], ["https://example.org/cats/1.png"], r"https://example.*URLs are not fetched"),
        (["Cats/2.png", "Dogs/1.png"], ["https://example.org/cats/1.png"], "No such image file"),
        (["test/cat/1.png"], ["train/cat/1.png"], "No such image file"),
        (["masks/1.png"], ["images/1.png"], "No such image file"),
        (["train/images/2.png", "val/images/1.png"], ["/kaggle/input/train/1.png"], "No such image file"),
        (["dogs/1.png", "dogs/2.png"], ["https://example.org/cats/1.png", "https://example.org/dogs/2.png"], "row 0"),
        (["a.png", "masks/b.png"], ["a.png", "b.png"], r"No such image file: row 1 \('b.png'\)"),
        (["a.png"], ["a\0", "x" * 5000, "https://[", "/", "https://example.org/"], "No such image file"),
    ],
)
def test_a_doubtful_match_is_refused(tmp_path, files, names, message):
    with pytest.raises(UserError, match=message):
        matched(tmp_path, files, names)


def test_a_missing_image_does_not_take_another_file_of_the_same_name(tmp_path):
    names = ["https://example.org/cats/1.png", "https://example.org/dogs/1.png"]
    assert matched(tmp_path, ["dogs/1.png"], names, allow_missing=True).names.tolist() == [names[0], "dogs/1.png"]


def test_folders_that_the_table_does_not_name_are_counted_in_a_warning(tmp_path):
    found = matched(tmp_path, ["images/1.png", "images/2.png", "masks/3.png"], ["1.png", "2.png", "3.png"])
    assert "does not name: 1 in masks/, 2 in images/." in found.warnings[0]


def test_signed_urls_of_one_file_are_one_image(tmp_path):
    names = [f"https://example.org/a.png?X-Amz-Date={n}&X-Amz-Signature={n}" for n in (1, 2)]
    assert matched(tmp_path, ["a.png"], names).names.tolist() == ["a.png", "a.png"]
