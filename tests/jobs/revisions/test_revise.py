"""`cbm revise`, on squares whose four quarters are each dark or bright, as their four concepts say."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError, load_model, register_metric

CONCEPTS = ["top::left", "top::right", "bottom::left", "bottom::right"]
ROWS = {"a": "1000", "b": "0100", "c": "0010", "d": "1101", "e": "0011", "f": "1110"}
NEW = pd.DataFrame([["a", 1, 0, 0, 0], ["new", 0, 1, 1, 1]], columns=["class", *CONCEPTS])


def square(bits, random, blue=0):
    quarters = np.array(list(map(int, bits))).reshape(2, 2).repeat(8, 0).repeat(8, 1)
    pixels = 130 * quarters[..., None] + random.integers(0, 60, (16, 16, 3)) + [0, 0, blue]
    return Image.fromarray(pixels.astype(np.uint8))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares")
    (folder / "source").mkdir()
    random, rows = np.random.default_rng(0), []
    for number, split in enumerate(["train"] * 90 + ["val"] * 60 + ["test"] * 30):
        label = list(ROWS)[number % 6]
        square(ROWS[label], random).save(folder / f"source/{number}.png")
        concepts = dict(zip(CONCEPTS, ROWS[label], strict=True))
        rows.append({"image": f"{number}.png", "label": label, "split": split, "site": label, **concepts})
    data = toy.packed(folder, rows, split="split", concepts=CONCEPTS, metadata=["site"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CBM_MLFLOW_SHARE", "nothing")
        cbm_jobs.train("sequential", data, folder / "run", toy.FROZEN, quiet=True)
    return folder


def effect(run, concept):
    """How far each class's score moves, against the mean class's, when only this concept goes from no to yes."""
    model, image = load_model(run), square("0000", np.random.default_rng(0))
    no, yes = (np.log(model(image, {concept: value}).probabilities.iloc[0]) for value in (0, 1))
    return (yes - no) - (yes - no).mean()


def share_called(run, bits, name):
    random = np.random.default_rng(1)
    return np.mean([label == name for label in load_model(run)([square(bits, random) for _ in range(20)]).labels])


def test_a_struck_concept_moves_nothing_and_no_image_is_read_again(folder, tmp_path, cbm):
    before = {path: path.stat().st_mtime_ns for path in (folder / "run").rglob("*") if path.is_file()}
    done = cbm("revise", folder / "run", "--strike", "bottom::right", "--strike", "top@d", "--out", tmp_path / "new")
    assert done.returncode == 0, done.stderr
    assert effect(tmp_path / "new", "bottom::right").abs().max() < 1e-5
    assert effect(folder / "run", "top::left")["d"] > 1
    assert effect(tmp_path / "new", "top::left")["d"] == pytest.approx(0, abs=1e-4)
    assert effect(tmp_path / "new", "top::left")["a"] > 1
    assert "Reusing the finished stage features-train" in done.stderr
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert cbm_jobs.evaluate(tmp_path / "new", quiet=True)["accuracy"] == pytest.approx(5 / 6, abs=0.1)  # c is now e

    rows = cbm_jobs.compare([folder / "run", tmp_path / "new"], quiet=True)["rows"]
    assert len(rows) == 2
    with pytest.raises(UserError, match="other settings"):
        cbm_jobs.revise(folder / "run", tmp_path / "new", strike="top")
    with pytest.raises(UserError, match="Training does not repeat"):
        cbm_jobs.train(tmp_path / "new/config.yaml", folder / "data", tmp_path / "again")


def test_a_class_is_added_from_its_row_alone_and_stays_through_the_next_revision(folder, tmp_path):
    metrics = cbm_jobs.revise(folder / "run", tmp_path / "added", add_classes=NEW, quiet=True)
    assert metrics["test"]["accuracy"] > 0.95
    assert share_called(tmp_path / "added", "0111", "new") >= 0.9
    model = load_model(tmp_path / "added")
    assert model.schema.label.classes == (*ROWS, "new")
    with pytest.raises(UserError, match="cannot promise"):
        model.promise(0.9)
    image = square("0011", np.random.default_rng(0))
    alone, answered = (model(image, answers=given).probabilities["new"][0] for given in ({}, {"top::right": 1}))
    assert answered > alone

    cbm_jobs.revise(tmp_path / "added", tmp_path / "next", strike="bottom::right@a", quiet=True)
    assert share_called(tmp_path / "next", "0111", "new") >= 0.9
    assert load_model(tmp_path / "next").config.revisions == ("with the class new", "without bottom::right@a")
    assert cbm_jobs.audit(tmp_path / "next", tmp_path / "audit.csv", quiet=True)["count"] == 90
    cbm_jobs.report(tmp_path / "next", tmp_path / "page.html", quiet=True)
    assert "with the class new; without bottom::right@a" in (tmp_path / "page.html").read_text()


def test_a_few_images_make_up_for_a_wrong_row_and_are_never_scored(folder, tmp_path):
    (tmp_path / "more/New").mkdir(parents=True)
    for number in range(5):
        square("0111", np.random.default_rng(number)).save(tmp_path / f"more/New/{number}.png")
    wrong = pd.DataFrame([["new", 1, 0, 0, 1]], columns=NEW.columns)
    cbm_jobs.revise(folder / "run", tmp_path / "without", add_classes=wrong, quiet=True)
    cbm_jobs.revise(folder / "run", tmp_path / "with", add_classes=wrong, images=tmp_path / "more", quiet=True)
    assert share_called(tmp_path / "with", "0111", "new") >= 0.9 > share_called(tmp_path / "without", "0111", "new")
    example = square("0111", np.random.default_rng(9))
    without, with_images = (load_model(tmp_path / run)(example).results[0] for run in ("without", "with"))
    assert without["unfamiliar"]
    assert with_images["unfamiliarity"] < without["unfamiliarity"] / 4
    rows = pd.DataFrame({"image": sorted((tmp_path / "more/New").iterdir()), "label": "new"})
    cbm_jobs.pack_table(rows, tmp_path / "test", image="image", label="label", test_only=True, quiet=True)
    with pytest.raises(UserError, match="has trained on every test image"):
        cbm_jobs.evaluate(tmp_path / "with", tmp_path / "test", quiet=True)


def test_short_rules_stay_short(folder, tmp_path):
    settings = {**toy.FROZEN, "method.concepts_per_class": 2}
    cbm_jobs.train("post-hoc", folder / "data", tmp_path / "rules", settings, quiet=True)
    cbm_jobs.revise(tmp_path / "rules", tmp_path / "new", strike="top::left", add_classes=NEW, quiet=True)
    old, new = (toy.weights(tmp_path / name)["head.layers.0.weight"] != 0 for name in ("rules", "new"))
    assert new[:-1].equal(old & torch.tensor([False, True, True, True]))
    assert 1 <= new[-1].sum() <= 2
    assert not new[-1, 0]


@pytest.mark.parametrize("recipe", ["baseline", "sequential"])
def test_balancing_the_groups_takes_away_a_shortcut(tmp_path, recipe):
    """The label is a faint mark. A strong tint goes with it in nine of ten training images, and against it in test."""
    (tmp_path / "source").mkdir()
    random, rows = np.random.default_rng(0), []
    for number, split in enumerate(["train"] * 400 + ["test"] * 200):
        label = number % 2
        site = label if split == "train" and number % 20 > 1 else 1 - label
        pixels = np.array([random.normal(90 + 30 * label, 15), 60, 60 + 100 * site]) + random.normal(0, 3, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / f"source/{number}.png")
        rows.append({"image": f"{number}.png", "label": "ab"[label], "split": split, "site": site, "marked": label})
    data = toy.packed(tmp_path, rows, split="split", concepts=["marked"], metadata=["site"])
    before = cbm_jobs.train(recipe, data, tmp_path / "run", toy.FROZEN, quiet=True)["test"]["accuracy"]
    after = cbm_jobs.revise(tmp_path / "run", tmp_path / "new", balance="site", quiet=True)["test"]["accuracy"]
    assert before < 0.6
    assert after == pytest.approx(0.84, abs=0.1)  # the mark alone allows Φ(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to change"),
        ({"strike": "top::lfet"}, "no concept 'top::lfet'. Did you mean 'top::left'"),
        ({"strike": "top@z"}, "no class 'z'"),
        ({"strike": "*"}, "strikes out every concept"),
        ({"strike": "*@b"}, "no concept in the rule of b"),
        ({"add_classes": NEW, "strike": "top::right"}, "same concepts as e"),
        ({"balance": "camera"}, "no metadata 'camera'"),
        ({"balance": "site"}, "nothing to balance"),
        ({"add_classes": NEW[:1]}, "adds no class"),
        ({"add_classes": pd.concat([NEW, NEW], ignore_index=True)}, "A class has a second row"),
        ({"add_classes": NEW.assign(**{"top::left": "maybe so"})}, "maybe so"),
        ({"add_classes": NEW.assign(**dict(zip(CONCEPTS, ROWS["b"], strict=True)))}, "same concepts as b"),
        ({"add_classes": NEW, "images": "nowhere"}, "must hold a folder"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(folder, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        cbm_jobs.revise(folder / "run", tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_a_revision_keeps_the_metrics_of_plug_ins(folder, tmp_path, empty_registry):
    register_metric("rows")(lambda prediction, truth: len(truth.label))
    cbm_jobs.train("sequential", folder / "data", tmp_path / "run", {**toy.FROZEN, "metrics": ["rows"]}, quiet=True)
    assert cbm_jobs.revise(tmp_path / "run", tmp_path / "less", strike="top::left", quiet=True)["test"]["rows"] == 30
