"""The CIFAR importers, on generated files in which every image and row can be told from the others."""

import csv
import io
import os
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import cbm_jobs
from cbm_core import UserError
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.importers.cifar10h import import_cifar10h
from cbm_shards.importers.cifar10n import import_cifar10n
from cbm_shards.importers.cifar_files import CLASSES, CifarOptions
from cbm_shards.importers.pickled_arrays import read_arrays

RANDOM = np.random.default_rng(0)
PIXELS = {
    "train": RANDOM.integers(256, size=(50, 3072), dtype=np.uint8),
    "test": RANDOM.integers(256, size=(40, 3072), dtype=np.uint8),
}
LABELS = {"train": np.arange(50) * 3 % 10, "test": np.arange(40) * 7 % 10}


def write_cifar(root, pixels=PIXELS, labels=LABELS):
    (folder := root / "cifar-10-batches-py").mkdir()
    parts = {f"data_batch_{n + 1}": ("train", rows) for n, rows in enumerate(np.split(np.arange(50), 5))}
    for name, (part, rows) in {**parts, "test_batch": ("test", slice(None))}.items():
        batch = {b"data": pixels[part][rows], b"labels": labels[part][rows].tolist(), b"batch_label": b"generated"}
        (folder / name).write_bytes(pickle.dumps(batch, protocol=2))


def trials():
    """Yield an attention check and 20 answers for each of 100 annotators. The first 41 get a fifth wrong."""
    for annotator in range(100):
        check = {"annotator_id": annotator, "trial_index": 0, "true_label": 1, "chosen_label": 1, "reaction_time": 1}
        yield {**check, "cifar10_test_test_idx": -99999}
        for turn in range(20):
            truth = LABELS["test"][position := (annotator + turn) % 39]
            label = (truth + (turn < (4 if annotator < 41 else 3))) % 10  # 17 of 20 is exactly 85%
            answer = {"true_label": truth, "chosen_label": label, "reaction_time": 100 * annotator + turn - 1}
            yield {"annotator_id": annotator, "trial_index": turn + 1, **answer, "cifar10_test_test_idx": position}


@pytest.fixture
def folder(tmp_path):
    write_cifar(tmp_path)
    pd.DataFrame(trials()).to_csv(tmp_path / "cifar10h-raw.csv", index=False)
    return tmp_path


def train_rows(source):
    return source.rows[source.rows["split"] == "train"].rename(columns=lambda name: name.removeprefix("privileged/"))


def test_every_answer_keeps_its_image_and_privileged_information(folder):
    source = import_cifar10h(folder, "all", CifarOptions())
    found = train_rows(source)[["image", "label", "annotator", "prior_annotations", "reaction_ms"]].fillna(
        {"reaction_ms": -1}
    )
    expected = [
        [
            f"test-{at:05d}.png",
            CLASSES[t["chosen_label"]],
            str(t["annotator_id"]),
            t["trial_index"] - 1,
            t["reaction_time"],
        ]
        for t in trials()
        if (at := t["cifar10_test_test_idx"]) >= 0
    ]
    assert found.to_numpy().tolist() == expected
    assert [column.width for column in source.schema.privileged] == [100, 10, 10]
    on_negative_times, on_unlabelled_images = source.notes
    assert on_negative_times.startswith("1 reaction times are negative")
    assert on_unlabelled_images.startswith("1 of CIFAR-10's test images have no label")


def test_the_papers_annotators_are_all_the_poor_ones_and_a_seeded_41_others(folder):
    def chosen(seed):
        return set(train_rows(import_cifar10h(folder, "paper", CifarOptions(seed=seed)))["annotator"].astype(int))

    assert len(chosen(0)) == 82
    assert chosen(0) > set(range(41))
    assert chosen(0) == chosen(0)
    assert chosen(0) != chosen(1)


def test_the_zip_packs_with_exact_pixels_and_clean_test_labels(folder):
    with zipfile.ZipFile(folder / "cifar10h-raw.zip", "w") as archive:
        archive.write(folder / "cifar10h-raw.csv", "cifar10h-raw.csv")
        archive.writestr("__MACOSX/._cifar10h-raw.csv", "")
    summary = cbm_jobs.pack_cifar10h(folder / "cifar10h-raw.zip", folder / "out", val_fraction=0.2, quiet=True)
    assert summary["splits"]["train"]["rows"] + summary["splits"]["val"]["rows"] == 82 * 20
    for split, part in {"train": "test", "test": "train"}.items():
        (batch,) = Loader(folder / "out", split, image_size=32, shuffle=False)
        positions = [int(name[-9:-4]) for name in Dataset(folder / "out").image_names(split).to_pylist()]
        assert np.array_equal(batch.image.flatten(1), PIXELS[part][positions])
    assert batch.label.tolist() == LABELS["train"][positions].tolist()


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("true_label", 9, "row 3 .* do not match|do not match.*row 3"),
        ("cifar10_test_test_idx", 40, "not one of CIFAR-10's test images: row 3"),
        ("trial_index", 2, "repeated for its annotator: row 4"),
        ("chosen_label", 10, "not from 0 to 9: row 3"),
    ],
)
def test_a_wrong_row_is_named(folder, column, value, message):
    table = pd.DataFrame(trials())
    table.loc[1, column] = value
    table.to_csv(folder / "cifar10h-raw.csv", index=False)
    with pytest.raises(UserError, match=message):
        import_cifar10h(folder, "all", CifarOptions())


@pytest.mark.full
def test_the_real_first_rows_of_cifar10h(real_data, tmp_path):
    table = (
        pd.read_csv(real_data / "cifar10/simulated-annotators.csv")
        .query("image.str.contains('test-')")
        .sort_values("image")
    )
    pixels = np.stack(
        [np.asarray(Image.open(real_data / "cifar10" / name)).transpose(2, 0, 1) for name in table["image"]]
    )
    labels = table["true_label"].map(CLASSES.index).to_numpy()
    write_cifar(tmp_path, {**PIXELS, "test": pixels.reshape(-1, 3072)}, {**LABELS, "test": labels})
    head = real_data / "cifar10/cifar10h-raw.head.csv"
    rows = train_rows(import_cifar10h(head, "paper", CifarOptions(tmp_path)))
    answers = [row for row in csv.DictReader(io.StringIO(head.read_text())) if row["is_attn_check"] == "0"]
    assert len(answers) < 42
    assert rows["label"].tolist() == [row["chosen_category"] for row in answers]
    assert rows["image"].tolist() == [f"test-{int(row['cifar10_test_test_idx']):05d}.png" for row in answers]


@pytest.fixture
def noisy(folder):
    truth = LABELS["train"]
    sets = {f"random_label{n}": (truth + n) % 10 for n in (1, 2, 3)}
    sets |= {"clean_label": truth, "worse_label": sets["random_label3"], "aggre_label": sets["random_label2"]}
    torch.save(sets, folder / "CIFAR-10_human.pt")
    tasks = [
        {"Image-batch": f"{10 * task}--{10 * task + 9}"}
        | {f"Worker{n}-id": 10 * task + n for n in (1, 2, 3)}
        | {f"Work-time-in-seconds-{n}": 100 * task + n for n in (1, 2, 3)}
        for task in reversed(range(5))
    ]
    pd.DataFrame(tasks).to_csv(folder / "side_info_cifar10N.csv", index=False)
    return folder


@pytest.mark.parametrize(
    ("labels", "rounds"), [("all", [1, 2, 3]), ("random1", [1]), ("worst", [3]), ("aggregate", [2])]
)
def test_cifar10n_joins_each_label_to_its_worker(noisy, labels, rounds):
    source = import_cifar10n(noisy, labels, CifarOptions())
    assert train_rows(source)[["image", "label", "annotator", "work_seconds"]].to_numpy().tolist() == [
        [f"train-{i:05d}.png", CLASSES[(LABELS["train"][i] + n) % 10], str(i // 10 * 10 + n), i // 10 * 100 + n]
        for i in range(50)
        for n in rounds
    ]
    assert source.rows["label"][source.rows["split"] == "test"].tolist() == [CLASSES[c] for c in LABELS["test"]]


def test_cifar10n_packs_and_names_a_missing_task(noisy):
    assert cbm_jobs.pack_cifar10n(noisy, noisy / "out", quiet=True)["splits"]["train"] == {"images": 50, "rows": 150}
    side_info = noisy / "side_info_cifar10N.csv"
    side_info.write_text("".join(side_info.read_text().splitlines(True)[:-1]))
    with pytest.raises(UserError, match="No row has the Image-batch: 0--9"):
        import_cifar10n(noisy, "all", CifarOptions())


SAVERS = {
    **{f"protocol {n}": lambda value, file, n=n: pickle.dump(value, file, n) for n in (2, 4, 5)},
    "torch": torch.save,
    "old torch": lambda value, file: torch.save(value, file, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_pickles_give_their_arrays_and_run_nothing(tmp_path, saver):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    arrays = {"wide": np.arange(6, dtype=">i4").reshape(2, 3), "columns": np.asfortranarray(np.arange(6).reshape(2, 3))}
    for name, value in {"good": arrays, "bad": {"wide": MakesAFolder()}, "objects": {"wide": np.array([{}])}}.items():
        with (tmp_path / name).open("wb") as file:
            SAVERS[saver](value, file)
    assert all(map(np.array_equal, read_arrays(tmp_path / "good", list(arrays)), arrays.values()))
    for name, message in {"bad": "mkdir, which is code", "objects": "does not hold integers"}.items():
        with pytest.raises(UserError, match=message):
            read_arrays(tmp_path / name, ["wide"])
    assert not (tmp_path / "ran").exists()


def test_a_python_2_pickle_as_cifar_ships(tmp_path):
    """Its text and its pixels are both Python 2 strings."""
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01K\x02\x86"
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    content = b"\x80\x02}U\x04data" + array + dtype + b"\x89U\x02\x07\xfftbs."
    (tmp_path / "batch").write_bytes(content)
    assert read_arrays(tmp_path / "batch", ["data"])[0].tolist() == [[7, 255]]
