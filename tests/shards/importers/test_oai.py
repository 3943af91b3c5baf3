"""The OAI importer, on generated files, since access to the real ones must be applied for."""

import shutil

import cv2
import numpy as np
import pytest
import torch

import cbm_jobs
import knees
import toy
from cbm_core import UserError
from cbm_core.ranks import Ranks, Worker
from cbm_jobs.answers.worker import InterventionOptions, intervene_on_worker
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.oai import OaiOptions, import_oai


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    root = tmp_path_factory.mktemp("oai")
    return root, knees.write_release(root, patients=40)


def pixels_of(source, name):
    return cv2.imdecode(np.frombuffer(source.read_image(name), np.uint8), cv2.IMREAD_UNCHANGED)


def test_grades_are_merged_truncated_filled_and_filtered(release):
    root, truth = release
    source = import_oai(root, OaiOptions())
    rows = source.rows.set_index("image")
    assert rows["label"].to_dict() == {name: max(0, kl - 1) for name, (kl, _) in truth.items()}
    assert [concept.name for concept in source.schema.concepts[:3]] == [
        "osteophytes_femur_medial",
        "sclerosis_femur_medial",
        "joint_space_narrowing_medial",
    ]
    assert rows.filter(like="concept/").T.to_dict("list") == {name: grades for name, (_, grades) in truth.items()}
    train = rows[rows["split"] == "train"]["concept/osteophytes_femur_medial"]
    assert (source.schema.concepts[0].mean, source.schema.concepts[0].std) == pytest.approx(
        (train.mean(), train.std(ddof=0))
    )
    assert any("4 knees are left out since they have no barcode or no grade" in note for note in source.notes)
    assert any("cysts_tibia_lateral" in note for note in source.notes)


def test_no_patient_is_in_two_splits(release):
    rows = import_oai(release[0], OaiOptions()).rows
    assert rows.groupby(rows["image"].str[:7])["split"].nunique().max() == 1
    assert rows["split"].value_counts().to_dict() == pytest.approx({"train": 94, "val": 16, "test": 50}, abs=4)


def test_each_knee_is_one_half_of_the_x_ray_and_faces_the_same_way(release):
    root, truth = release
    source = import_oai(root, OaiOptions())
    seen, true = [], []
    for name in [name for name in truth if name.startswith(("1000001", "1000002"))]:  # the first is MONOCHROME1
        pixels = pixels_of(source, name)
        assert pixels.shape == (512, 512)
        assert pixels.dtype == np.uint16
        assert pixels[100, 10] == 65535
        seen += pixels[np.arange(10) * 51 + 30, 300].tolist()
        true += truth[name][1]
    assert np.corrcoef(seen, true)[0, 1] > 0.7


def test_exclusions_and_missing_x_rays(release, tmp_path):
    root = shutil.copytree(release[0], tmp_path / "oai")
    (tmp_path / "exclude.txt").write_text("1000003\n016600000004\n1000005-V03-left\nnobody\n")
    shutil.rmtree(root / "visit00/0.C.2/1000006")
    with pytest.raises(UserError, match=r"2 knees have no X-ray.*1000006-V00-right"):
        import_oai(root, OaiOptions())
    source = import_oai(root, OaiOptions(exclude=tmp_path / "exclude.txt", allow_missing=True))
    assert len(source.rows) == 160 - 4 - 2 - 1 - 2
    assert any("nobody" in note for note in source.notes)
    splits = dict(import_oai(release[0], OaiOptions()).rows[["image", "split"]].to_numpy())
    assert all(splits[image] == split for image, split in source.rows[["image", "split"]].to_numpy())


def test_an_exclusion_list_as_a_spreadsheet_saves_it(release, tmp_path):
    (listed := tmp_path / "exclude.csv").write_text("ID,reason\r\n1000003,blurred\r\n16600000004,dark", "utf-16")
    assert len(import_oai(release[0], OaiOptions(exclude=listed)).rows) == 160 - 4 - 2
    listed.write_text("nobody")
    with pytest.raises(UserError, match="No line"):
        import_oai(release[0], OaiOptions(exclude=listed))


def test_a_knee_never_gets_another_patients_x_ray(release, tmp_path):
    root = shutil.copytree(release[0], tmp_path / "oai")
    table, listing = root / "kxr_sq_bu00.txt", root / "visit00/contents.csv"
    table.write_text(table.read_text().replace("016600000005", "016610000006"))
    with pytest.raises(UserError, match=r"no X-ray.*1000005-V00"):
        import_oai(root, OaiOptions())
    listing.write_text(listing.read_text().replace("ParticipantID", "Other"))
    with pytest.raises(UserError, match=r"same X-ray.*1000005-V00"):
        import_oai(root, OaiOptions())


def test_a_table_of_cropped_knees(tmp_path):
    rows = [{"Image": f"{n}.png", "id": n // 2, "xrkl": n % 5, "V00XRJSM": n % 3 + 0.2, "age": 60} for n in range(40)]
    for row in rows:
        cv2.imwrite(tmp_path / row["Image"], np.tile(np.arange(1, 513, dtype=np.uint16), (512, 1)))
    (tmp_path / "knees.csv").write_text(
        "\n".join(",".join(map(str, line)) for line in [rows[0], *map(dict.values, rows)])
    )
    source = import_oai(tmp_path / "knees.csv", OaiOptions())
    assert source.rows["concept/joint_space_narrowing_medial"].tolist() == [n % 3 for n in range(40)]
    assert "Not read: age." in source.notes[0]
    np.testing.assert_allclose(pixels_of(source, "0.png")[0], np.arange(1, 513) / 512 * 65535, atol=1)


def test_packed_knees_keep_their_16_bits(tmp_path):
    knees.write_release(tmp_path / "release", patients=4)
    data = tmp_path / "data"
    assert cbm_jobs.pack_oai(tmp_path / "release", data, val_fraction=0, quiet=True)["bit_depth"] == 16
    image = next(iter(Loader(data, batch_size=1, image_size=512))).image
    assert image.dtype == torch.uint16
    assert len(np.unique(image.numpy())) > 256


@pytest.mark.full
def test_correcting_the_concepts_of_packed_knees_lowers_the_rmse(release, tmp_path):
    data = tmp_path / "data"
    cbm_jobs.pack_oai(release[0], data, quiet=True)
    settings = {"epochs": 15, "augment": "none", "method.head_lr": 0.03, "method.head_epochs": 40, "optimizer.lr": 3e-3}
    settings |= {"backbone.pixel_statistics": "data", **toy.CHOOSING_ON_VAL}
    toy.train_here(toy.config("independent", settings), data, tmp_path / "run")
    options = InterventionOptions("fixed", "test", "zero", 1, 0)
    result = intervene_on_worker(tmp_path / "run", data, Dataset(data).schema, tmp_path, options, Worker(Ranks(), 1))
    assert result["order"][0] in ("osteophytes_femur_medial", "joint_space_narrowing_medial")  # they set the grade
    assert result["curve"][-1]["rmse"] < 0.7 * result["curve"][0]["rmse"]
