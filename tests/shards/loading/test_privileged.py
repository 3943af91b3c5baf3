"""The checks on privileged columns, and the controls."""

import numpy as np
import pytest

import toy
from cbm_core import UserError
from cbm_core.schema import Label, Privileged, Schema
from cbm_shards.format.annotations import Annotations
from cbm_shards.format.dataset import Dataset
from cbm_shards.loading.controls import apply_privileged_controls
from cbm_shards.loading.privileged_checks import check_privileged


def checks(label, per_image, **columns):
    features = [
        Privileged(name=name, kind="categorical", categories=tuple(map(str, range(codes.max() + 1))))
        for name, codes in columns.items()
    ]
    rows = Annotations(
        np.arange(0, len(label) + 1, per_image), label, np.empty((len(label), 0)), np.column_stack([*columns.values()])
    )
    return {
        check["column"]: check for check in check_privileged(rows, Schema(label=Label(name="y"), privileged=features))
    }


@pytest.mark.parametrize("per_image", [1, 2, 5])
def test_biased_annotators_explain_disagreement_and_only_the_truth_is_a_leak(per_image):
    """Half of the annotators mostly give a favourite class, so their id predicts the label nearly as well."""
    random = np.random.default_rng(0)
    rows = 4000
    truth = np.repeat(random.integers(10, size=rows // per_image), per_image)
    annotator = random.integers(20, size=rows)
    label = np.where((annotator < 10) & (random.random(rows) < 0.9), annotator, truth)
    found = checks(
        label,
        per_image,
        annotator=annotator,
        renamed_truth=(truth * 3) % 10,
        weekday=random.integers(7, size=rows),
        image_id=np.arange(rows) // per_image,
        correct_guess=(label == truth).astype(int),
        wrong_lighting=random.integers(2, size=rows),
    )
    assert [name for name, check in found.items() if check["warning"]] == ["renamed_truth", "correct_guess"]
    if per_image == 1:
        assert all(check["disagreement"] is None for check in found.values())
    else:
        assert found["annotator"]["disagreement"]["related"]
        assert not found["weekday"]["disagreement"]["related"]


def test_a_column_of_the_image_is_not_related_just_because_its_rows_move_together():
    random = np.random.default_rng(0)
    is_hard = np.repeat(random.random(300) < 0.3, 8)
    label = np.where(is_hard, random.integers(4, size=2400), 0)
    found = checks(label, 8, **{f"site{n}": np.repeat(random.integers(10, size=300), 8) for n in range(30)})
    assert sum(check["disagreement"]["related"] for check in found.values()) <= 1


def test_a_column_that_says_if_a_label_is_right_is_found_by_its_values():
    random = np.random.default_rng(0)
    truth = np.repeat(random.integers(10, size=300), 6)
    is_right = random.random(1800) < 0.8
    label = np.where(is_right, truth, (truth + random.integers(1, 10, 1800)) % 10)
    assert "whether a label is right" in checks(label, 6, passed=is_right.astype(int))["passed"]["warning"]


def test_real_labels():
    random = np.random.default_rng(0)
    truth = np.repeat(random.random(500), 3)
    reader = random.integers(4, size=1500)
    label = (truth + random.normal(0, 0.01 + 0.1 * (reader == 0))).astype(np.float32)
    found = checks(label, 3, reader=reader, decile=(truth * 10).astype(int))
    assert found["reader"]["disagreement"]["related"]
    assert found["reader"]["warning"] is None
    assert "variance" in found["decile"]["warning"]


def test_one_image_is_too_few_to_accuse_a_column():
    assert checks(np.array([0, 1]), 2, annotator=np.array([0, 1]))["annotator"]["warning"] is None


def test_columns_and_controls(data):
    dataset = Dataset(data)
    rows = dataset.samples("train").annotations

    def seen(**settings):
        return apply_privileged_controls(rows, dataset.schema, toy.config("tram", {"privileged": settings})).privileged

    assert np.array_equal(seen(), rows.privileged)
    assert (seen(control="zero") == -1).all()
    assert seen(columns="seconds").tolist() == [[-1, code] for code in rows.privileged[:, 1]]
    shuffled = seen(control="shuffle").tolist()
    assert sorted(shuffled) == sorted(rows.privileged.tolist())
    assert rows.privileged.tolist() != shuffled == seen(control="shuffle").tolist()
    with pytest.raises(UserError, match="Did you mean 'annotator'"):
        seen(columns=["anotator"])


def test_zeroed_training_does_not_depend_on_the_privileged_values(data, tmp_path):
    rows = [
        {**row, "annotator": row["annotator"] if row["annotator"] == "" else 3 - row["annotator"]}
        for row in toy.rich_rows()
    ]
    other = toy.packed(tmp_path, rows, shard_images=10, **toy.ROLES)
    for control, is_same in {"zero": True, "none": False}.items():
        config = toy.config("tram", {"privileged.control": control, "epochs": 1})
        first, second = (toy.train_here(config, d, tmp_path / f"{control}{n}") for n, d in enumerate([data, other]))
        assert (first == second) == is_same
