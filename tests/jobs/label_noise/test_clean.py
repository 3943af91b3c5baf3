"""`cbm clean` and `cbm consensus`, with tables as people and spreadsheets save them."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import torch

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_jobs import clean
from cbm_jobs.data.inspect import write_rows
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset

FROZEN = {"backbone.frozen": True, **toy.FP32}
# train/0.jpg has two rows, both red. train/1.png is green, train/2.jpg blue, and val/1.png green.
AUDIT = """image,label,suggested,score,annotator,confidence,split,reviewed
train/0.jpg,red,blue,0.9,0,0.6,train,
train/0.jpg,red,blue,0.9,1,0.6,train,
val/1.png,green,red,0.8,,0.7,val,
train/1.png,green,red,0.75,1,0.4,train,
train/2.jpg,blue,blue,0.25,2,0.75,train,
"""


@pytest.fixture
def cleaned(data, tmp_path):
    """Returns a function that saves `text` as a table, passes it to `clean` as `option`, and returns the layer."""

    def make(text=AUDIT, option="audit", base=data, **options):
        (table := tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        clean(base, out := tmp_path / f"layer{len(list(tmp_path.iterdir()))}", **{option: table}, **options, quiet=True)
        return out

    return make


def rows_of(folder, split="train"):
    dataset = Dataset(folder)
    return dataset.rows(split).to_pandas().assign(image=dataset.row_images(split).to_pylist())


def labels(folder, split="train"):
    """Return each image's list of labels."""
    return rows_of(folder, split).astype({"label": str}).groupby("image")["label"].agg(list).to_dict()


def test_dropping_copies_no_image_and_reuses_the_stored_features(data, cleaned, tmp_path, capsys):
    layer = cleaned(suspects="drop")
    assert "1 rows of val, which is left as it is" in capsys.readouterr().err
    assert labels(layer) == {
        name: given for name, given in labels(data).items() if name not in ("train/0.jpg", "train/1.png")
    }
    assert sorted(path.name for path in layer.rglob("*.*")) == [
        "changes.csv",
        "manifest.json",
        "second-labels.csv",
        "train.parquet",
    ]
    assert cbm_jobs.inspect(layer, verify=True, quiet=True)["splits"]["train"] == {"images": 47, "rows": 59}
    (whole,), (kept,) = (Loader(folder, batch_size=49, image_size=8, shuffle=False) for folder in (data, layer))
    names = Dataset(data).image_names("train").to_pylist()
    assert torch.equal(
        kept.image, whole.image[[names.index(name) for name in Dataset(layer).image_names("train").to_pylist()]]
    )

    config = toy.config(settings={**FROZEN, "epochs": 8, "optimizer.lr": 0.01, "checkpoint_seconds": 60})
    store = tmp_path / "stages"
    toy.train_here(config, data, tmp_path / "before", store=store)
    assert toy.train_here(config, layer, tmp_path / "after", store=store)["test"]["accuracy"] == 1
    assert len(list(store.glob("features-*"))) == 3
    assert pd.read_csv(layer / "second-labels.csv")[["image", "worth"]].to_numpy().tolist() == [
        ["train/1.png", 0.6],
        ["train/0.jpg", 0.4],
        ["train/2.jpg", 0.25],
    ]


def test_relabelling_changes_val_only_when_asked(data, cleaned, capsys):
    layer = cleaned(suspects="relabel", threshold=0.78)
    assert labels(layer) == labels(data) | {"train/0.jpg": ["blue"] * 2}
    assert labels(layer, "val") == labels(data, "val")
    assert pd.read_csv(layer / "changes.csv")[["before", "after"]].to_numpy().tolist() == [["red", "blue"]] * 2
    assert labels(cleaned(suspects="relabel", split=["train", "val"]), "val")["val/1.png"] == ["red"]
    assert "Val has changed" in capsys.readouterr().err


def test_weights_scale_the_label_loss_and_stack_with_a_later_cleaning(cleaned):
    layer = cleaned("image,reviewed\ntrain/5.png,drop\ntrain/2.jpg,red", "reviewed", base=cleaned())
    expected = rows_of(layer)["image"].map({"train/0.jpg": 0.1, "train/1.png": 0.25}).fillna(1).to_numpy()
    mean = expected.mean()
    (batch,) = Loader(layer, batch_size=49, image_size=8, shuffle=False)
    assert batch.row_weight.numpy() == pytest.approx(expected / mean / 61)
    assert batch.concept_weight.sum(0).numpy() == pytest.approx(np.ones(3))


@pytest.mark.parametrize("name", ["baseline", "post-hoc"])
def test_wrong_labels_without_weight_are_not_learnt(tmp_path, name):
    rows = toy.rich_rows(train=60)
    toy.write_table(tmp_path / "source", rows)
    rows += [{**row, "label": "red", "annotator": ""} for row in rows if row["split"] == "train"] * 4
    rows = [row for row in rows if row["split"] != "val"]
    data, audit = toy.packed(tmp_path, rows, **toy.ROLES), tmp_path / "audit.csv"
    wrong = [row for row in rows if row["label"] != toy.CLASSES[int(row["image"].split("/")[1].split(".")[0]) % 3]]
    pd.DataFrame(wrong).assign(suggested="red", score=1)[["image", "label", "suggested", "score"]].to_csv(audit)
    clean(data, tmp_path / "layer", audit=audit, quiet=True)
    config = toy.config(
        name, {**FROZEN, "epochs": 20, "optimizer.lr": 0.01, "checkpoint_seconds": 60, "select": "last"}
    )
    assert toy.train_here(config, data, tmp_path / "before")["test"]["accuracy"] < 0.6
    assert toy.train_here(config, tmp_path / "layer", tmp_path / "after")["test"]["accuracy"] == 1


def test_annotators_are_dropped_by_name(data, tmp_path):
    clean(data, tmp_path / "layer", drop_annotators=["1", "3"], quiet=True)
    assert set(rows_of(tmp_path / "layer")["privileged/annotator"]) == {"0", "2"}
    with pytest.raises(UserError, match="has no '7' in train"):
        clean(data, tmp_path / "other", drop_annotators="7")
    with pytest.raises(UserError, match="leave no image in train"):
        clean(data, tmp_path / "other", drop_annotators=list("0123"))
    assert not list((tmp_path / "other").iterdir())


def reviewed(*verdicts):
    """Return `AUDIT` with one of `verdicts` in each row."""
    header, *lines = AUDIT.splitlines()
    return "\n".join([header, *(line + verdict for line, verdict in zip(lines, verdicts, strict=True))])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: text.replace(",", ";").replace("0.9", "0,9").replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("reviewed", "Reviewed ").replace("accept", " Accept").replace("train/", "train\\"),
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1]]),
    ],
)
def test_a_review_is_applied_as_it_was_saved(data, cleaned, saved):
    layer = cleaned(saved(reviewed("accept", "", "", "drop", "Green")), "reviewed")
    expected = labels(data) | {"train/0.jpg": ["blue"] * 2, "train/2.jpg": ["green"]}
    assert labels(layer) == {name: given for name, given in expected.items() if name != "train/1.png"}


def test_a_review_outranks_the_scores(data, cleaned, tmp_path):
    layer = cleaned(reviewed("keep", "", "", "", ""), "reviewed", audit=tmp_path / "table.csv", suspects="drop")
    assert labels(data).keys() - labels(layer).keys() == {"train/1.png"}


@pytest.mark.parametrize(
    ("text", "option", "message"),
    [
        (AUDIT, "reviewed", "The column reviewed is blank"),
        (reviewed("keep", "", "", "", ""), "audit", "review, which would be ignored"),
        (reviewed("keep", "drop", "", "", ""), "reviewed", r"different verdicts: row 2 \('keep'\); row 3"),
        (reviewed("", "", "", "gren", ""), "reviewed", r"reviewed is not a class: row 5 \('gren'\)"),
        (
            reviewed("keep", "", "", "", "").replace("jpg,blue", "jpg,red"),
            "reviewed",
            "label is not what the data has.*row 6",
        ),
        (AUDIT.replace("train/1.png", "train/100.png"), "audit", "no such image: row 5"),
        (AUDIT.replace("0.75,1", "75,1"), "audit", "score is not from 0 to 1: row 5"),
        (AUDIT.replace("0.75,1", ",1"), "audit", "score has no number: row 5"),
        (AUDIT, "consensus", "is an audit"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_its_row(cleaned, tmp_path, text, option, message):
    with pytest.raises(UserError, match=message):
        cleaned(text, option)
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


def test_a_review_in_one_table_does_not_excuse_ignoring_anothers(cleaned, tmp_path):
    (other := tmp_path / "other.csv").write_text("image,reviewed\ntrain/5.png,drop")
    with pytest.raises(UserError, match=r"would be ignored: row 2 \('keep'\)"):
        cleaned(reviewed("keep", "", "", "", ""), reviewed=other)


def test_a_table_of_the_base_is_not_applied_to_a_layer_that_dropped_its_rows(data, cleaned, capsys):
    layer = cleaned(reviewed("drop", "", "", "", ""), "reviewed")
    assert "1 more of its labels go with it" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"apply the table to its base, {data}"):
        cleaned(base=layer)


def test_by_default_labels_are_reweighted_and_concept_values_dropped(data, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(AUDIT)
    (tmp_path / "b.csv").write_text("image,concept,value,suggested,score\ntrain/1.png,is_red,0,1,0.7")
    counts = clean(data, tmp_path / "layer", audit=[tmp_path / "a.csv", tmp_path / "b.csv"], quiet=True)["splits"][
        "train"
    ]
    assert counts == {"images": 49, "dropped": 0, "relabelled": 0, "reweighted": 4, "concept_values": 1}
    assert "lacks 58 of the 62 labels" in capsys.readouterr().err
    write_rows(tmp_path / "layer", text := io.StringIO())
    assert sorted(pd.read_csv(io.StringIO(text.getvalue()))["weight"].dropna())[:3] == pytest.approx([0.1, 0.1, 0.25])


def test_classes_that_look_like_numbers_or_verdicts_stay_themselves(cleaned, tmp_path):
    names = ["007", "drop", "=1+1"]
    rows = [{"image": f"{n}.png", "label": names[n % 3], "split": "train"} for n in range(6)]
    base = toy.packed(tmp_path, rows, split="split")
    found = labels(
        cleaned("image,label,reviewed\n0.png,7,drop\n1.png,drop,'=1+1\n2.png,'=1+1,7", "reviewed", base=base)
    )
    assert [found[f"{n}.png"][0] for n in range(3)] == ["drop", "=1+1", "007"]


def test_a_real_label_takes_a_number(cleaned, tmp_path):
    base = toy.packed(
        tmp_path,
        [{"image": f"{n}.png", "label": n / 3, "split": "train"} for n in range(6)],
        split="split",
        regression=True,
    )
    text = "image;label;suggested;reviewed\n0.png;0;0,25;accept\n1.png;0,333333333;2;1,5\n2.png;0,666666667;0;Drop"
    assert rows_of(cleaned(text, "reviewed", base=base)).set_index("image")["label"].to_dict() == pytest.approx(
        {"0.png": 0.25, "1.png": 1.5, "3.png": 1, "4.png": 4 / 3, "5.png": 5 / 3}
    )


def test_a_concepts_review_sets_or_blanks_its_value(cleaned):
    layer = cleaned(
        "image,concept,reviewed\ntrain/1.png,is_red,yes\ntrain/1.png,tone,drop\ntrain/2.jpg,Tone,warm", "reviewed"
    )
    rows = rows_of(layer).set_index("image")
    assert rows["concept/is_red"]["train/1.png"] == 1
    assert rows["concept/tone"]["train/2.jpg"] == "warm"
    assert pd.isna(rows["concept/tone"]["train/1.png"])


def test_the_consensus_outvotes_two_poor_annotators_and_becomes_a_layer(tmp_path, cbm):
    """Two of the five always say red, so with one slip beside them the majority is wrong."""
    random = np.random.default_rng(0)
    rows = []
    for number, who in np.ndindex(90, 5):
        label = "red" if who < 2 or random.random() < 0.1 else toy.CLASSES[number % 3]
        rows.append({"image": f"{number}.png", "label": label, "annotator": who, "split": "train"})
    data, out = toy.packed(tmp_path, rows, split="split", privileged=["annotator"]), tmp_path / "consensus.csv"

    def share_right():
        found = pd.read_csv(out)
        assert len(found) == 90
        assert found["confidence"].is_monotonic_increasing
        return np.mean(
            [toy.CLASSES[int(name[:-4]) % 3] == label for name, label in found[["image", "label"]].to_numpy()]
        )

    cbm_jobs.consensus(data, out, method="majority", quiet=True)
    votes = pd.DataFrame(rows).groupby("image")["label"].agg(lambda given: given.value_counts().max())
    assert pd.read_csv(out, index_col="image")["confidence"].to_dict() == pytest.approx((votes / 5).to_dict())
    assert share_right() < 0.9
    result = json.loads(cbm("consensus", data, "--out", out, "--json").stdout)
    assert share_right() > 0.95
    assert result["overruled"] > 8
    clean(data, tmp_path / "layer", consensus=out, quiet=True)
    assert labels(tmp_path / "layer") == {
        name: [label] * 5 for name, label in pd.read_csv(out)[["image", "label"]].to_numpy()
    }


def test_single_labels_need_a_models_vote(single_rows, tmp_path):
    with pytest.raises(UserError, match="Every image has one label"):
        cbm_jobs.consensus(single_rows, tmp_path / "out.csv")
    toy.train_here(toy.config(settings={**FROZEN, "epochs": 5}), single_rows, tmp_path / "run")
    cbm_jobs.consensus(single_rows, tmp_path / "out.csv", run=tmp_path / "run", split="all", quiet=True)
    found = {name: [label] for name, label in pd.read_csv(tmp_path / "out.csv")[["image", "label"]].to_numpy()}
    assert found == labels(single_rows) | labels(single_rows, "val") | labels(single_rows, "test")
