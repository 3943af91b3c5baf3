"""`cbm leakage` on generated images, in which it is known which concept is drawn and which is only implied."""

import numpy as np
import pytest
from PIL import Image

import cbm_jobs
import drawn_birds
import toy

CLASSES = 24


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each class has a pattern of its own. `drawn` and `varies` each brighten a colour, and `implied` nothing."""
    folder = tmp_path_factory.mktemp("patterns")
    (folder / "source").mkdir()
    random = np.random.default_rng(0)
    patterns = random.integers(0, 2, (CLASSES, 4, 4)).repeat(4, 1).repeat(4, 2)
    implied = random.permutation(CLASSES) % 2
    rows = []
    for number, split in enumerate(["train"] * 8 * CLASSES + ["test"] * 4 * CLASSES):
        label = number % CLASSES
        concepts = {"drawn": label % 2, "varies": random.integers(2), "implied": implied[label], "rare": int(label < 2)}
        pixels = random.integers(0, 20, (16, 16, 3))
        pixels += np.dstack(
            np.broadcast_arrays(200 * concepts["drawn"], 200 * patterns[label], 90 * concepts["varies"])
        )
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"source/{number}.png")
        rows.append({"image": f"{number}.png", "label": f"class {label}", "split": split, **concepts})
    return toy.packed(folder, rows, split="split", concepts=list(concepts))


def verdicts(result):
    return {sight["concept"]: sight["verdict"] for sight in result["concepts"]}


def test_a_drawn_concept_is_seen_and_an_implied_one_is_recited(data, tmp_path, cbm):
    cbm_jobs.train(None, data, tmp_path / "run", toy.FROZEN, quiet=True)
    result = cbm_jobs.leakage(tmp_path / "run", quiet=True)
    assert verdicts(result) == {"drawn": "seen", "varies": "seen", "implied": "recited", "rare": "cannot tell"}
    assert all(sight["auc"] > 0.95 for sight in result["concepts"])  # so the usual score tells them all alike
    assert result["sight"] == "partly"
    assert "Yes" not in result["sentence"]
    shown = cbm("leakage", tmp_path / "run").stdout
    assert "2 seen, 1 recited, 1 that cannot be judged" in shown
    assert "it fails on unseen classes" in shown


def test_a_trained_backbone_knows_every_class_so_only_what_varies_inside_one_is_judged(data, tmp_path):
    cbm_jobs.train(
        "joint", data, tmp_path / "run", {**toy.SETTINGS, "epochs": 6, "method.concept_weight": 1}, quiet=True
    )
    found = verdicts(cbm_jobs.leakage(tmp_path / "run", quiet=True))
    assert found == {"drawn": "cannot tell", "varies": "seen", "implied": "cannot tell", "rare": "cannot tell"}


@pytest.mark.full
def test_a_concept_at_a_part_is_seen_if_there_are_enough_classes_to_tell(birds_with_parts, tmp_path):
    source = drawn_birds.write(tmp_path / "source", classes=24, counts=(4, 0, 3))
    data = drawn_birds.pack(source, tmp_path / "data", drawn_birds.clicks(source))
    cbm_jobs.train(None, data, tmp_path / "run", drawn_birds.SETTINGS, quiet=True)
    for run, verdict in {tmp_path / "run": "seen", birds_with_parts / "run": "cannot tell"}.items():
        by_name = {sight["concept"]: sight for sight in cbm_jobs.leakage(run, quiet=True)["concepts"]}
        for name, (part, *_) in drawn_birds.DRAWN.items():
            assert (by_name[name]["verdict"], by_name[name]["part"]) == (verdict, part)
            assert by_name[name]["lost_when_covered"] > 0.7
        assert by_name[drawn_birds.IMPLIED]["verdict"] != "seen"
