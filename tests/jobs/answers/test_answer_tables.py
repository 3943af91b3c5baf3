"""Tables of answers, as people save them."""

import numpy as np
import pandas as pd
import pytest

from cbm_core import UserError
from cbm_core.schema import Concept
from cbm_jobs.answers.answer_tables import read_answers
from cbm_shards.tables.table_files import TableFile

NAN = float("nan")
CONCEPTS = [
    Concept(name="wing::black", kind="binary", group="wing"),
    Concept(name="wing::white", kind="binary", group="wing"),
    Concept(name="tone", kind="categorical", group="tone", categories=("=warm", "cold", "unknown")),
    Concept(name="size", kind="real", group="size", mean=10, std=2),
]
IMAGES = ["cats/1.jpg", "cats/é.jpg", "dogs/1.jpg"]
CLEAN = "image,wing::black,wing::white,tone,size\ncats/1.jpg,1,0,=warm,12.5\ncats/é.jpg,0,1,unknown,\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (path := tmp_path / "answers.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_answers(TableFile(path, **options), CONCEPTS, IMAGES, read.notices.append)

    read.notices = []
    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.encode("utf-16"),
        "Answers\r\n\r\nFile name;Wing::Black;wing::white ;TONE;size;notes\r\n"
        "C:\\data\\Cats\\1.JPG;yes;FALSE;'=warm;12,5;hm\r\né;n;Y;Unknown;N/A;\r\n",
        "x,wing::black,wing::white,tone,size\n./cats/1.jpg,1.0,0.00,=warm,\nhttps://example.org/cats/%C3%A9.jpg?a=b,0,1,unknown,\n"
        "cats/1.jpg,1,,,12.5\n",
        "image,WING,tone,size\ncats/1.jpg,Black,=warm,12.5\ncats/é.jpg,white,unknown,\n",
        '{"image": "cats/1.jpg", "wing": {"choices": ["black"]}, "tone": "=warm", "size": 12.5}\n'
        '{"image": "cats/é.jpg", "wing": "white", "tone": "unknown"}',
    ],
)
def test_each_spelling_gives_the_same(read, text):
    table = read(text)
    assert table.images == IMAGES[:2]
    assert table.annotators is None
    np.testing.assert_array_equal(table.answers.codes, [[1, 0, 0, 1.25], [0, 1, 2, NAN]])


@pytest.mark.parametrize(
    "name",
    [
        "/data/upload/12/0a1b2c3d-é.jpg",
        "/data/local-files/?d=study%2Fcats%2F%C3%A9.jpg&x=1",
        "https://example.org/batch7/%C3%A9.jpg",
        "D:\\export\\É.JPG",
    ],
)
def test_an_image_is_named_as_for_packing(read, name):
    assert read(f"image,size\n{name},12").images == ["cats/é.jpg"]


@pytest.mark.parametrize("doubt", ["can't tell", "Cannot tell", "cant_tell", "Not sure", "don’t know", "?"])
def test_any_question_may_be_one_that_a_person_cannot_tell(read, doubt):
    table = read(f"image,wing,tone,size\né,{doubt},{doubt},{doubt}\n")
    assert table.answers.codes.isnan().all()
    assert table.is_asked.all()


def test_a_crowd_platforms_results_lose_their_rejected_rows(read):
    table = read(
        "HITId,WorkerId,AssignmentStatus,Input.image_url,Answer.wing\n"
        "h,ana,Approved,https://example.org/é.jpg,\"['black', 'white']\"\nh,bo,Rejected,https://example.org/é.jpg,white\n"
    )
    assert table.annotators == ["ana"]
    np.testing.assert_array_equal(table.answers.codes[:, :2], [[1, 1]])
    assert read.notices[0].text.endswith("answers.csv: 1.")


def test_a_data_frame():
    frame = pd.DataFrame({"wing::black": [True, None], "size": [NAN, 8]}, pd.Index(IMAGES[1:], name="image"))
    table = read_answers(TableFile(frame), CONCEPTS, IMAGES, pytest.fail)
    np.testing.assert_array_equal(table.answers.codes, [[1, NAN, NAN, NAN], [NAN, NAN, NAN, -1]])


def test_people_are_kept_apart_and_each_answer_keeps_its_certainty(read):
    table = read(
        "image,worker_id,confidence,wing::black,wing::white\n"
        "dogs/1.jpg,007,0.93,1,\ndogs/1.jpg,8,Sure,0,Can’t tell\ndogs/1.jpg,007,0.41,,1\ncats/1.jpg,8,,,\n"
    )
    assert table.images == ["dogs/1.jpg"] * 2
    assert table.annotators == ["007", "8"]
    np.testing.assert_array_equal(table.answers.codes[:, :2], [[1, 1], [0, NAN]])
    assert table.is_asked.tolist() == [[True, True, False, False]] * 2
    names, codes = table.answers.levels["certainty"]
    assert [names[code] for code in codes[table.answers.codes.isfinite()]] == ["0.9", "0.4", "sure"]


def test_a_groups_cell_as_people_type_it(read):
    cells = ['"black, white"', "White and black", "black|red", "Can’t tell"]
    table = read("image,annotator,wing\n" + "".join(f"é,{n},{cell}\n" for n, cell in enumerate(cells)))
    np.testing.assert_array_equal(table.answers.codes[:, :2], [[1, 1], [1, 1], [1, 0], [NAN, NAN]])
    assert table.is_asked[:, :2].all()
    assert "no concept for 'red'" in read.notices[0].text


def test_an_answer_wins_over_an_earlier_or_later_doubt(read):
    assert read("image,size\né,?\né,12\né,?").answers.codes[0, 3] == 1


def test_blanks_are_unasked_only_in_rows_that_answer_few_questions(read):
    table = read("image,wing::black,tone,size\né,1,,\ndogs/1.jpg,1,cold,\n")
    assert table.presumably_asked().tolist() == [[True, False, False, False], [True] * 4]


def test_a_file_is_known_by_its_full_path(tmp_path, monkeypatch):
    (tmp_path / "test").mkdir()
    monkeypatch.chdir(tmp_path / "test")
    (tmp_path / "test/0.jpg").touch()
    frame = pd.DataFrame({"image": ["train/0.jpg", "test/0.jpg"], "size": [12, None]})
    assert read_answers(TableFile(frame), CONCEPTS, ["0.jpg"], lambda _: None, are_files=True).images == []


def test_what_is_left_out_is_named(read):
    table = read("image,size,tones\ncats/1.jpg,1200,3\nbirds/2.jpg,9,3\n")
    assert table.images == ["cats/1.jpg"]
    texts = "\n".join(notice.text for notice in read.notices)
    assert all(part in texts for part in ("tones for tone a typo", "1 of the 2 images", "birds/2.jpg", "same units"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,size\n1.jpg,3", r"'1.jpg' fits cats/1.jpg, dogs/1.jpg"),
        ("image,size\nx/cats/1.jpg,3\ny/cats/1.jpg,3", "Several names fit one image"),
        ("image,size\nfish.jpg,3", r"No image of .* It has 'fish.jpg', and they are named like 'cats/1.jpg'"),
        ("image,size\n,3", "image is blank: row 2"),
        ("image,size\né,3\né,4", r"rows 2 and 3 \(size\). If they are different people's"),
        ("image,tone\né,cool", r"row 2 \('cool'\). Did you mean 'cold'"),
        ("image,wing::black\né,2", r"wing::black is not 0/1.*row 2"),
        ('image,size\né,"1,200"', "two readings"),
        ("image,annotator,size\né,Ana,1\né,ana,2", "both 'Ana' \\(row 2\\) and 'ana'"),
        ("image,annotator,size\né,007,1\né,7,2", "both '007' \\(row 2\\) and '7'"),
        ("image,wing::black,wing::white\né,-1,0", "no or can't tell in wing::black"),
        ("image,wing\né,blak", "no choice 'blak': row 2 .* Write 'black'"),
        ("image,size\né,120\ncats/1.jpg,90\ndogs/1.jpg,100", "units of the training data"),
        ("image,question,answer\né,size,3", "question holds the concepts' names. Pivot"),
        ("image,size\n/old/train/é.jpg,3", "No image of"),
        ("image,size\né,", "holds no answer"),
        ("image,colour\né,red", "No column is named after a concept"),
        ("image,size,Size\né,1,2", "both name the concept size"),
        ("image,size,size\né,1,2", "2 columns are named 'size'"),
        ("size,tone\n1,cold", "No column names the images"),
        ("image,rater,worker,size\né,a,b,1", "Any of rater, worker"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)
