"""`--parts`: clicks as people really save them."""

import json

import pandas as pd
import pytest
from PIL import Image

import cbm_jobs
from cbm_core import UserError
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.table import TableOptions, import_table

WIDTH, HEIGHT = 40, 20
CLICKS = pd.DataFrame(
    [(f"{n}.png", part, 10 + n, y) for n in range(3) for part, y in (("bill", 5), ("wing", 15))],
    columns=["image", "part", "x", "y"],
)
EXPECTED = {f"{n}.png": {"bill": ((x, 0.25),), "wing": ((x, 0.75),)} for n, x in enumerate([0.25, 0.275, 0.3])}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clicked")
    for n in range(40):
        Image.new("RGB", (WIDTH, HEIGHT), (6 * n, 0, 0)).save(folder / f"{n}.png")
    rows = {"image": [f"{n}.png" for n in range(40)], "label": ["a", "b"] * 20, "given": ["train"] * 30 + ["test"] * 10}
    concepts = {"hooked bill": [0, 1] * 20, "colour::dark": [1, 0] * 20, "colour::pale": [0, 1] * 20}
    pd.DataFrame(rows | concepts).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def read(table, parts, **options):
    options = {"split": "given", "concepts": ["hooked bill", "colour*"], **options}
    return import_table(table, TableOptions("image", "label", parts=parts, **options))


def label_studio_rows():
    """As its CSV and JSON-MIN exports have them: percentages, and the names of uploaded files."""
    for name, clicks in CLICKS.groupby("image"):
        sizes = {"width": 0.3, "original_width": WIDTH, "original_height": HEIGHT}
        points = [
            {"x": 100 * x / WIDTH, "y": 100 * y / HEIGHT, **sizes, "keypointlabels": [part]}
            for _, part, x, y in clicks.itertuples(index=False)
        ]
        yield {"img": f"/data/upload/3/0a1b2c3d-{name}", "id": 1, "kp-1": points, "annotator": 1}


FORMS = {
    "plain": lambda: CLICKS.to_csv(index=False),
    "reversed, with a repeat": lambda: pd.concat([CLICKS[::-1], CLICKS[:1]]).to_csv(index=False),
    "other headers": lambda: CLICKS.set_axis(["File name", "Part", "X", "Y"], axis=1).to_csv(),
    "decimal commas": lambda: CLICKS.astype({"x": float, "y": float}).to_csv(index=False, sep=";", decimal=","),
    "a resized copy": lambda: CLICKS.assign(x=CLICKS["x"] * 2, y=CLICKS["y"] * 2, width=80, height=40).to_csv(),
    "a blank for hidden": lambda: CLICKS.to_csv(index=False) + "0.png,tail,,\n",
    "as CUB has it": lambda: CLICKS.assign(visible=1).to_csv(index=False) + "0.png,bill,0,0,0\n",
    "Label Studio's JSON-MIN": lambda: json.dumps(list(label_studio_rows())),
    "Label Studio's CSV": lambda: pd.DataFrame(
        [{**row, "kp-1": json.dumps(row["kp-1"])} for row in label_studio_rows()]
    ).to_csv(index=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_clicks(table, tmp_path, form):
    (tmp_path / "parts").write_text(FORMS[form]())
    source = read(table, tmp_path / "parts")
    assert source.clicks == EXPECTED
    assert source.schema.parts == ("bill", "wing")
    assert [concept.part for concept in source.schema.concepts] == ["bill", None, None]


@pytest.mark.parametrize(
    ("clicks", "message"),
    [
        (CLICKS[:4], "at least 3 training images, and .* has 2"),
        (CLICKS.replace("2.png", "35.png"), "has 2. Clicks in val or test"),
        (pd.concat([CLICKS, CLICKS[:1].assign(image="35.png", part="tail")]), "in no training image: tail"),
        (CLICKS.replace(12, 55), r"outside their images: \(55, 5\) in row 4, where the image is 40 × 20"),
        (CLICKS.assign(x=0.5, y=0.25), "If they are fractions"),
        (CLICKS.replace(11, None), "x is blank"),
        (CLICKS.replace(11, "left"), "'left'"),
        (CLICKS.drop(columns="part"), "no column 'part'"),
        (CLICKS.assign(width=80), "no column 'height'"),
        (CLICKS.assign(part=["bill", "wing"] * 2 + ["Bill", "wing"]), "'Bill'"),
        (CLICKS.assign(image=CLICKS["image"].str.replace("png", "x.png")), "No image of .* is among"),
    ],
)
def test_a_mistake_is_named(table, clicks, message):
    with pytest.raises(UserError, match=message):
        read(table, clicks)


def test_a_part_that_may_be_mistyped_is_pointed_out(table):
    rare, unused = read(table, CLICKS.assign(part=["bill", "wing"] * 2 + ["blil", "wing"])).notes[-2:]
    assert "only one training image: blil" in rare
    assert "No concept has these parts in its name: blil, wing" in unused


def test_the_user_can_say_where_a_concept_belongs(table):
    source = read(table, CLICKS, concept_parts={"colour": "wing", "*pale": "bill", "hooked bill": "none"})
    assert [concept.part for concept in source.schema.concepts] == [None, "wing", "bill"]
    with pytest.raises(UserError, match=r"no part 'wnig'. Did you mean 'wing'"):
        read(table, CLICKS, concept_parts={"colour": "wnig"})


def test_drawn_splits_put_a_few_clicked_images_in_train_and_move_no_other(table):
    before = read(table, None, split="none").rows.set_index("image")["split"]
    held_out = before.index[before == "test"][:3]
    after = read(table, CLICKS.assign(image=held_out.repeat(2)), split="none").rows.set_index("image")["split"]
    assert set(after.index[after != before]) == set(held_out)
    assert (after[held_out] == "train").all()


def test_clicks_follow_a_photo_that_is_turned_and_shrunk_and_a_layer_keeps_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer shows it 20 wide and 40 high
    for n in range(6):
        (tmp_path / f"photos/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (WIDTH, HEIGHT), (40 * n, 0, 0)).save(tmp_path / f"photos/{n % 2}/{n}.jpg", exif=exif)
    options = {"max_side": 10, "val_fraction": 0, "test_fraction": 0, "quiet": True}
    clicks = pd.DataFrame({"image": ["0.jpg", "1.jpg", "2.jpg"], "part": "bill", "x": [5, 10, 15], "y": 30})
    summary = cbm_jobs.pack_folder(tmp_path / "photos", tmp_path / "data", parts=clicks, **options)
    assert (summary["parts"], summary["clicked_images"]) == ({"bill": []}, 3)
    (tmp_path / "review.csv").write_text("image,label,suggested,score,reviewed\n1/5.jpg,1,0,1,drop\n")
    cbm_jobs.clean(tmp_path / "data", tmp_path / "layer", reviewed=tmp_path / "review.csv", quiet=True)
    names = Dataset(tmp_path / "data").image_names("train").to_pylist()
    found = {names[image.sample]: image.clicks["bill"] for image in Dataset(tmp_path / "layer").manifest.clicked}
    assert found == {"0/0.jpg": ((0.25, 0.75),), "1/1.jpg": ((0.5, 0.75),), "0/2.jpg": ((0.75, 0.75),)}
    other = cbm_jobs.pack_folder(tmp_path / "photos", tmp_path / "other", parts=clicks.assign(y=20), **options)
    assert other["fingerprint"] != summary["fingerprint"]
