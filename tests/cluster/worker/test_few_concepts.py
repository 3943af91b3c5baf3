"""Training with concepts on few images, and on images without a label."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.events import Notice
from cbm_jobs.analyses import leakage
from cbm_shards.format.dataset import Dataset

FROZEN = {
    "backbone.frozen": True,
    "augment": "none",
    "optimizer.lr": 0.02,
    "epochs": 6,
    **toy.FP32,
    **toy.CHOOSING_ON_VAL,
}
ROLES = {"split": "split", "concepts": ["is_red"]}


def rows_with(is_known):
    rows = {row["image"]: row for row in toy.rich_rows()}.values()
    return [{**row, "is_red": int(row["label"] == "red") if is_known(row) else ""} for row in rows]


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """No training image has both a label and a concept."""
    folder = tmp_path_factory.mktemp("apart")
    rows = rows_with(lambda row: row["split"] != "train")
    more = [{**rows[n], "image": f"more/{n}.png", "is_red": int(n % 3 == 0)} for n in range(30)]
    toy.write_table(folder / "source", more)
    return toy.packed(folder, rows + [{**row, "label": ""} for row in more], **ROLES)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("sequential", FROZEN),
        ("post-hoc", FROZEN),
        ("cem", FROZEN),
        ("joint", {"retrain": True, "method.concept_weight": 100, **toy.RANDOM_VIEWS, **toy.CHOOSING_ON_VAL}),
    ],
)
def test_images_without_a_label_teach_the_concepts(apart, tmp_path, method, settings):
    assert toy.train_here(toy.config(method, settings), apart, tmp_path)["test"]["concept_auc"] > 0.95


def test_they_add_nothing_to_the_labels_loss(apart):
    dataset = Dataset(apart)
    labelled = dataset.samples("train").annotations
    both = labelled.with_unlabelled(dataset.unlabelled.samples("train").annotations)
    batch = both.batch(torch.zeros(79, 1), np.arange(79), np.arange(79))
    assert batch.row_weight.tolist() == pytest.approx([1 / 49] * 49 + [0] * 30)
    assert batch.concept_weight[:, 0].tolist() == pytest.approx([0] * 49 + [1 / 30] * 30)
    assert replace(both, weight=None).label.min() >= 0


def test_they_stay_through_cleaning_and_are_checked_for_damage(apart, tmp_path):
    (audit := tmp_path / "audit.csv").write_text("image,label,suggested,score,reviewed\ntrain/1.png,green,red,1,drop")
    cbm_jobs.clean(apart, tmp_path / "cleaned", reviewed=audit, quiet=True)
    summary = cbm_jobs.inspect(tmp_path / "cleaned", verify=True, quiet=True)
    assert summary["unlabelled_images"] == 30
    assert summary["splits"]["train"]["images"] == 48
    assert summary["bytes"] > sum(path.stat().st_size for path in apart.glob("shards/*"))
    assert Dataset(tmp_path / "cleaned").manifest.is_cleaned
    assert not Dataset(apart).manifest.is_cleaned


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """Concepts on three red training images, two green ones, and one val image, where it is wrong."""
    rows = rows_with(
        lambda row: row["image"] in {f"train/{name}" for name in ("0.jpg", "3.png", "6.jpg", "1.png", "4.jpg")}
    )
    next(row for row in rows if row["image"] == "val/1.png")["is_red"] = 1
    return toy.packed(tmp_path_factory.mktemp("few"), rows, **ROLES)


def test_one_val_image_chooses_no_epoch(few, tmp_path):
    events = []
    toy.train_here(toy.config("sequential", FROZEN | {"fewest_val_images": 5}), few, tmp_path, events.append)
    texts = [event.text for event in events if isinstance(event, Notice)]
    warning = "The last epoch will be kept: val has 1 image with concepts, too few to choose by concept_error"
    assert [text.startswith(warning) for text in texts if "too few" in text] == [True]  # 11 labels are enough
    assert next(text for text in texts if text.startswith("Kept")) == "Kept epoch 6."


def test_the_images_to_label_next_even_out_the_classes_and_pack_again(few, tmp_path):
    toy.train_here(toy.config("sequential", FROZEN), few, run := tmp_path / "run")
    listed = cbm_jobs.label_next(run, out := tmp_path / "next.csv", images=7, data=few, quiet=True)
    classes = [row["class"] for row in listed]
    assert classes[:2] == ["blue"] * 2
    assert sorted(classes[2:4]) == ["blue", "green"]
    assert sorted(classes[4:]) == sorted(toy.CLASSES)
    blue = [f"{few.parent}/source/train/{n}.{'png' if n % 2 else 'jpg'}" for n in range(2, 49, 3)]
    nearest = (load_model(run)(blue).concepts["is_red"] - 0.5).abs().argmin()
    assert blue[nearest].endswith(listed[0]["image"])
    with pytest.raises(UserError, match="may hold someone's answers"):
        cbm_jobs.label_next(run, out, data=few)

    pd.read_csv(out).assign(is_red=[int(name == "red") for name in classes]).to_csv(out, index=False)
    roles = {"image": "image", "label": "label", "image_concepts": out, "quiet": True, **ROLES}
    summary = cbm_jobs.pack_table(few.parent / "source/labels.csv", tmp_path / "more", **roles)
    assert summary["concept_coverage"]["train"]["with_concepts"] == 12
    assert summary["warnings"] == []


def test_no_verdict_rests_on_a_handful_of_images(few, tmp_path, monkeypatch):
    toy.train_here(toy.config("sequential", FROZEN), few, tmp_path)
    with pytest.raises(UserError, match="Only 5 of the 49 train images have concepts, and a verdict takes 30"):
        cbm_jobs.leakage(tmp_path, data=few, split="train")
    monkeypatch.setattr(leakage, "FEWEST_IMAGES", 5)
    assert cbm_jobs.leakage(tmp_path, data=few, split="train", quiet=True)["figures"]["chance"] == pytest.approx(3 / 5)
    assert "Only 0 of the 13 test images" in cbm_jobs.intervene(tmp_path, data=few, orders=1, quiet=True)["warning"]
