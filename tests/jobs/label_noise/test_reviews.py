"""A person's review narrows the audit's range, and no command loses it."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_core.config_parsing import build_config
from cbm_distributed.worker.judges import fold_config
from cbm_jobs.label_noise import clean as clean_module
from cbm_jobs.label_noise import judging, subjects
from cbm_jobs.label_noise.display import print_audit
from cbm_shards.format.dataset import Dataset
from cbm_shards.packing.pack import pack

# The defaults, but for a backbone that needs no download.
SMALL = {
    "method.name": "baseline",
    "backbone.name": "small-cnn",
    "backbone.frozen": True,
    "image_size": 16,
    "epochs": 1,
}


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Five shots of each of 56 patients, who can be told apart by a pattern. 13 have the wrong label on all five."""
    folder = tmp_path_factory.mktemp("patients")
    random = np.random.default_rng(0)
    rows = []
    for patient in range(56):
        pattern = random.integers(0, 110, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
        pattern[..., patient % 3] += 70
        shift = 1 + patient % 2 if patient < 13 else 0
        label = toy.CLASSES[(patient + shift) % 3]
        for shot in range(5):
            name = f"{patient}-{shot}.png"
            Image.fromarray((pattern + random.integers(0, 70, pattern.shape)).astype(np.uint8)).save(folder / name)
            rows.append({"image": name, "label": label, "patient": patient, "truth": toy.CLASSES[patient % 3]})
    table = pd.DataFrame(rows).assign(split="train")
    roles = {"image": "image", "label": "label", "group": "patient", "split": "split"}
    cbm_jobs.pack_table(table, folder / "data", root=folder, **roles, quiet=True)
    toy.train_here(build_config(SMALL, {}), folder / "data", folder / "run")
    return folder, table.set_index("image")["truth"]


def audited(patients, out, **options):
    return cbm_jobs.audit(patients[0] / "run", out, **{"data": patients[0] / "data", **options}, quiet=True)


def review(path, truth, rows):
    """Fill in the true labels as verdicts, in the rows of the table at `path` that the query `rows` selects."""
    table = pd.read_csv(path)
    table.assign(reviewed=table["image"].map(truth).where(table.eval(rows))).to_csv(path, index=False)


def test_shots_of_one_patient_do_not_confirm_each_other_and_a_review_narrows_the_range(patients, tmp_path, capsys):
    folder, truth = patients
    out = tmp_path / "audit.csv"
    before = audited(patients, out)
    table = pd.read_csv(out)
    assert before["wrong"] == pytest.approx(65, rel=0.2)
    assert before["low"] <= 65 <= before["high"] < 140
    assert roc_auc_score(table["label"] != table["image"].map(truth), table["score"]) > 0.95
    assert sorted(table["spot_check"].dropna()) == list(range(1, 101))

    review(out, truth, "index < 40")
    assert audited(patients, out)["reviewed"] == 0
    assert "does not give their total yet" in capsys.readouterr().err

    review(out, truth, "spot_check > 0 or index < 40")
    saved = out.read_bytes()
    print_audit("audit.csv", after := audited(patients, out))
    assert out.read_bytes() == saved
    assert after["low"] <= 65 <= after["high"] <= after["low"] + 0.15 * 280
    assert "from a person's verdicts on 10" in capsys.readouterr().out

    cbm_jobs.clean(folder / "data", tmp_path / "layer", reviewed=out, quiet=True)
    audited(patients, tmp_path / "layer.csv", data=tmp_path / "layer")
    settled = pd.read_csv(tmp_path / "layer.csv", index_col="image").loc[
        pd.read_csv(out).dropna(subset="reviewed").image
    ]
    assert settled["spot_check"].isna().all()  # or the corrected sample would show that no label is wrong
    assert (settled["score"] == 0).all()


def test_a_review_that_is_saved_while_the_audit_runs_is_kept_and_read(patients, tmp_path, monkeypatch):
    audited(patients, out := tmp_path / "audit.csv")
    judge = judging.compute_audit_tables

    def while_a_person_saves(*arguments):
        review(out, patients[1], "spot_check > 0")
        return judge(*arguments)

    monkeypatch.setattr(subjects, judge.__name__, while_a_person_saves)
    assert audited(patients, out)["reviewed"] == 100
    assert pd.read_csv(out)["reviewed"].count() == 100


def test_one_image_with_two_labels_does_not_turn_off_the_guards(tmp_path):
    """The images are noise, on which a judge can only guess."""
    rows = [{"image": f"{n}.png", "label": "ab"[n % 2], "split": "train", "annotator": "ana"} for n in range(120)]
    data = toy.packed(tmp_path, [*rows, {**rows[0], "annotator": "bo"}], split="split", privileged=["annotator"])
    toy.train_here(build_config(SMALL, {}), data, tmp_path / "run")
    result = cbm_jobs.audit(tmp_path / "run", tmp_path / "audit.csv", data=data, quiet=True)
    assert not result["is_judged"]
    assert result["is_lower_bound"]
    assert result["low"] == 0
    assert result["high"] == 121


def test_folds_do_not_start_from_a_run_that_may_have_learnt_the_labels(patients):
    config = fold_config(build_config(SMALL, {"init_from": str(patients[0] / "run")}))
    assert config.init_from is None
    assert not config.backbone.frozen


@pytest.fixture(scope="module")
def repeated(tmp_path_factory):
    """As earlier releases packed it. On the 6 train images, cy differs from ada and bo, and is there four times."""
    folder = tmp_path_factory.mktemp("repeated")
    rows = []
    for number, name in np.ndindex(12, 3):
        shift = 1 if name == 2 and number < 6 else 0
        label = toy.CLASSES[(number + shift) % 3]
        split = "train" if number < 6 else "val"
        rows.append({"image": f"{number}.png", "label": label, "annotator": ["ada", "bo", "cy"][name], "split": split})
    source = toy.source(folder, rows, split="split", privileged=["annotator"])
    again = source.rows[(source.rows["privileged/annotator"] == "cy") & (source.rows["split"] == "train")]
    pack(replace(source, rows=pd.concat([source.rows, *[again] * 3], ignore_index=True), groups=None), folder / "data")
    assert Dataset(folder / "data").split("train").rows == 36
    return folder / "data"


@pytest.mark.parametrize("method", ["dawid-skene", "majority"])
def test_one_person_has_one_vote_and_all_splits_count_in_the_agreement(repeated, tmp_path, method):
    result = cbm_jobs.consensus(repeated, tmp_path / "out.csv", method=method, split="all", quiet=True)
    found = pd.read_csv(tmp_path / "out.csv", index_col="image")
    assert found["label"].to_dict() == {f"{number}.png": toy.CLASSES[number % 3] for number in range(12)}
    assert (found["labels"] == 3).all()
    assert result["agreement"]["items"] == 12
    assert result["agreement"]["agreement"] == pytest.approx((1 / 3 + 1) / 2)


def test_a_consensus_that_a_person_corrected_is_not_replaced(repeated, tmp_path):
    for _ in range(2):
        cbm_jobs.consensus(repeated, out := tmp_path / "out.csv", method="majority", quiet=True)
    out.write_text(corrected := out.read_text().replace(",red,", ",blue,", 1))
    with pytest.raises(UserError, match="may hold a person's work"):
        cbm_jobs.consensus(repeated, out, method="majority", quiet=True)
    assert out.read_text() == corrected


@pytest.mark.parametrize("suspects", ["reweight", "drop", "relabel"])
def test_a_second_cleaning_leaves_a_persons_verdict_alone(data, tmp_path, suspects):
    (first := tmp_path / "review.csv").write_text("image,label,reviewed\ntrain/1.png,green,keep")
    cbm_jobs.clean(data, tmp_path / "first", reviewed=first, quiet=True)
    (second := tmp_path / "audit.csv").write_text(
        "image,label,suggested,score\ntrain/1.png,green,red,0.9\ntrain/2.jpg,blue,red,0.9"
    )
    cbm_jobs.clean(tmp_path / "first", tmp_path / "second", audit=second, suspects=suspects, quiet=True)
    assert pd.read_csv(tmp_path / "second/changes.csv")["image"].tolist() == ["train/2.jpg"]


def test_two_reviews_that_differ_are_refused(data, tmp_path):
    for name in ("red", "blue"):
        (tmp_path / f"{name}.csv").write_text(f"image,reviewed\ntrain/1.png,{name}")
    with pytest.raises(UserError, match=r"different verdicts for .*train/1\.png"):
        cbm_jobs.clean(data, tmp_path / "layer", reviewed=[tmp_path / "red.csv", tmp_path / "blue.csv"], quiet=True)


@pytest.mark.parametrize("step", ["write_table", "write_cleaned_layer"])
def test_after_a_full_disk_the_same_cleaning_goes_on(data, tmp_path, monkeypatch, step):
    def full(*_):
        raise OSError("The disk is full")

    with monkeypatch.context() as patched:
        patched.setattr(clean_module, step, full)
        with pytest.raises(OSError, match="full"):
            cbm_jobs.clean(data, tmp_path / "layer", drop_annotators="1", quiet=True)
    counts = cbm_jobs.clean(data, tmp_path / "layer", drop_annotators="1", quiet=True)["splits"]["train"]
    assert len(pd.read_csv(tmp_path / "layer/changes.csv")) == counts["dropped"] > 0


def test_a_concept_named_weight_is_no_weight(tmp_path):
    rows = [{"image": f"{n}.png", "label": toy.CLASSES[n % 3], "split": "train", "weight": n % 2} for n in range(6)]
    data = toy.packed(tmp_path, rows, split="split", concepts=["weight"])
    (table := tmp_path / "review.csv").write_text("image,concept,reviewed\n0.png,weight,yes")
    counts = cbm_jobs.clean(data, tmp_path / "layer", reviewed=table, quiet=True)["splits"]["train"]
    assert counts == {"images": 6, "dropped": 0, "relabelled": 0, "reweighted": 0, "concept_values": 1}
    assert pd.read_csv(tmp_path / "layer/changes.csv")["column"].tolist() == ["concept/weight"]
    assert Dataset(tmp_path / "layer").samples("train").annotations.weight is None


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize("name", ["labelme", "cifar10s", "birds", "cifar100n"])
def test_the_ranges_hold_on_real_peoples_answers(real_data, tmp_path, name):
    benchmark = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/noisy_ranges.py"))
    found = benchmark["measure"](name, real_data, tmp_path, 500)
    assert found["low"] <= found["truly wrong"] <= found["high"] < found["low"] + 0.45
    assert found["verdicts"] == 100
    assert found["reviews that hold"] >= 0.9
    assert found["reviews within 15 points"] >= 0.9
    if name == "birds":
        assert found["concepts' ranges that hold"] >= 0.9
    else:
        assert found["annotators' intervals that hold"] >= 0.9
        assert found["suggestions' confidence"] <= found["suggestions that are right"] + 0.05
        assert found["consensus' confidence"] <= found["consensus that is right"] + 0.02
