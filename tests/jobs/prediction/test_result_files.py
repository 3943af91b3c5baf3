"""`predict` with `out`: its tables against the results one by one, resuming, and several workers."""

import csv
import io
import json
import os
import shutil
import subprocess
from contextlib import suppress

import pandas as pd
import psutil
import pytest

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.storage.spreadsheets import as_csv
from cbm_jobs import predict
from cbm_jobs.prediction import worker
from cbm_jobs.prediction.display import spreadsheet_row
from cbm_jobs.prediction.result_files import ResultFile


@pytest.fixture(scope="module")
def runs(data, colours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    real_rows = [{**row, "label": toy.CLASSES.index(row["label"]) * 1.5} for row in toy.rich_rows()]
    real = toy.packed(folder / "real-data", real_rows, regression=True, **toy.ROLES)
    for name, method, dataset in [("classes", "joint", data), ("real", "joint", real), ("plain", "baseline", colours)]:
        cbm_jobs.train(
            method, dataset, folder / name, toy.FROZEN | ({"epochs": 3} if method == "joint" else {}), quiet=True
        )
    return folder


def copies(data, folder, count):
    """Fill a folder with this many images."""
    folder.mkdir()
    originals = sorted((data.parent / "source/train").glob("*.png"))
    for number in range(count):
        shutil.copy(originals[number % len(originals)], folder / f"{number}.png")
    return folder


@pytest.fixture
def photos(data, tmp_path, monkeypatch):
    """Three parts of images."""
    monkeypatch.setattr(worker, "PART_IMAGES", 64)
    return copies(data, tmp_path / "photos", 150)


@pytest.fixture
def encoded(monkeypatch):
    """The first image of each part that is stored."""
    firsts = []
    encode = ResultFile.encode
    monkeypatch.setattr(ResultFile, "encode", lambda *given: firsts.append(given[1][0][0].as_py()) or encode(*given))
    return firsts


def interrupt_after_two_parts(*arguments, **options):
    encode, calls = ResultFile.encode, iter(range(3))

    def encode_twice(*given):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return encode(*given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ResultFile, "encode", encode_twice)
        with pytest.raises(KeyboardInterrupt):
            predict(*arguments, **options)


ANSWERS = pd.DataFrame({"image": ["test/1.png"] * 2, "annotator": ["=Ann", 'B, "b"'], "is_red": [1, 0]})


@pytest.mark.parametrize(
    ("run", "options"),
    [
        ("classes", {}),
        ("classes", {"corrections": {"tone": "fresh", "level": 12.5}}),
        ("classes", {"explain": True}),
        ("classes", {"answers": ANSWERS, "explain": True}),
        ("classes", {"answers": ANSWERS, "use": "override"}),
        ("real", {}),
        ("real", {"answers": {"is_red": 1}}),
        ("plain", {"min_accuracy": 0.9}),
    ],
)
def test_every_table_has_the_results_that_are_given_one_by_one(runs, tmp_path, run, options):
    options = {"run": runs / run, "split": "test", "quiet": True, **options}
    concepts = load_model(runs / run).schema.concepts
    rows = [spreadsheet_row(result, concepts) for result in predict(**options)]
    expected = pd.read_csv(io.StringIO(as_csv(sorted(rows, key=len, reverse=True))))
    printed = io.StringIO()
    for out in (printed, tmp_path / "a.csv", tmp_path / "a.parquet"):
        assert predict(**options, out=out) == len(rows)
    printed.seek(0)
    assert [row["image"] for row in csv.DictReader(printed)] == [row["image"] for row in rows]
    printed.seek(0)
    from_parquet = pd.read_parquet(tmp_path / "a.parquet").astype(object)
    as_text = io.StringIO(as_csv(from_parquet.where(from_parquet.notna(), None).to_dict("records")))
    order = [name for name in ("image", "annotator") if name in expected]
    for table in map(pd.read_csv, (printed, tmp_path / "a.csv", as_text)):
        found, wanted = (each.sort_values(order, ignore_index=True) for each in (table, expected))
        pd.testing.assert_frame_equal(found, wanted, check_dtype=False, atol=1e-4)
    assert not list(tmp_path.glob("*.parts"))


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_it_resumes_and_makes_only_missing_and_changed_parts(runs, photos, tmp_path, name, encoded):
    interrupt_after_two_parts(runs / "classes", photos, out=(out := tmp_path / name))
    assert not out.exists()
    shutil.copy(photos / "0.png", photos / "70.png")
    encoded.clear()
    assert predict(runs / "classes", photos, out=out) == 150
    assert encoded == [f"{photos}/64.png", f"{photos}/128.png"]
    predict(runs / "classes", photos, out=tmp_path / f"whole-{name}")
    assert out.read_bytes() == (tmp_path / f"whole-{name}").read_bytes()


def test_parts_of_another_model_or_other_settings_are_refused_and_kept(runs, photos, tmp_path):
    interrupt_after_two_parts(runs / "classes", photos, out=(out := tmp_path / "a.csv"))
    for changes, named in [
        ({"run": runs / "real"}, "the model"),
        ({"images": photos / "1.png"}, "the images"),
        ({"corrections": {"is_red": 1}}, "--set"),
        ({"explain": True}, "--explain"),
        ({"use": "evidence"}, "--use"),
    ]:
        with pytest.raises(UserError, match=f"differ in: .*{named}"):
            predict(**{"run": runs / "classes", "images": photos, **changes}, out=out)
    assert len(list(tmp_path.glob("a.csv.parts/*.part"))) == 2


def test_a_bad_image_costs_no_finished_work(runs, photos, tmp_path, encoded, capsys):
    (photos / "70.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"(?s)1 of 150 images.*70\.png"):
        predict(runs / "classes", photos, out=(out := tmp_path / "a.csv"))
    encoded.clear()
    assert predict(runs / "classes", photos, out=out, skip_bad_images=True) == len(pd.read_csv(out)) == 149
    assert encoded == []
    assert "70.png: the file is empty" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_damaged_part_is_made_again_and_a_persons_file_beside_it_stays(runs, photos, tmp_path, name, encoded):
    interrupt_after_two_parts(runs / "classes", photos, out=(out := tmp_path / name))
    first = min(tmp_path.glob("*.parts/*.part"))
    os.truncate(first, first.stat().st_size - 300)
    (first.parent / "notes.part").write_text("mine")
    (tmp_path / f".{name}.json").write_text("{")
    encoded.clear()
    predict(runs / "classes", photos, out=out)
    assert encoded == [f"{photos}/0.png", f"{photos}/128.png"]
    assert len((pd.read_csv if name == "a.csv" else pd.read_parquet)(out)) == 150
    assert [path.name for path in first.parent.iterdir()] == ["notes.part"]


def test_an_attempt_without_any_result_does_not_block_the_corrected_command(runs, photos, tmp_path):
    (tmp_path / "bad.png").write_bytes(b"")
    with pytest.raises(UserError, match="empty"):
        predict(runs / "classes", tmp_path / "bad.png", out=tmp_path / "a.csv")
    assert predict(runs / "classes", photos, out=tmp_path / "a.csv", corrections={"is_red": 1}) == 150
    assert pd.read_csv(tmp_path / "a.csv")["concept: is_red"].dtype == float  # although each is 1
    assert not list(tmp_path.glob("*.parts"))


def test_only_its_own_unchanged_file_is_replaced(runs, photos, tmp_path):
    for run in ("classes", "real"):
        predict(runs / run, photos / "0.png", out=(out := tmp_path / "a.csv"))
    out.write_text(mine := out.read_text() + "checked by me\n")
    (tmp_path / "b.csv.parts").mkdir()
    (tmp_path / "b.csv.parts/notes.txt").write_text("mine")
    (tmp_path / "b.csv.parts/settings.json").write_text('{"format_version": 1}')
    for options, message in [
        ({"out": out}, "may hold a person's work"),
        ({"out": tmp_path / "b.csv"}, "does not hold parts"),
        ({"out": tmp_path / "a.xlsx"}, "must end in"),
        ({"workers": 2}, "need --out"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(runs / "classes", photos, **options)
    assert out.read_text() == mine
    assert (tmp_path / "b.csv.parts/notes.txt").exists()


def test_what_is_printed_comes_part_by_part_and_ends_at_a_bad_image(runs, photos, cbm):
    assert len(json.loads(cbm("predict", runs / "classes", photos, "--json").stdout)) == 150
    (photos / "70.png").write_bytes(b"")
    (photos / "140.png").write_bytes(b"")
    done = cbm("predict", runs / "classes", photos, "--csv")
    assert done.returncode == 2
    assert "2 of 150 images cannot be read" in done.stderr
    assert len(pd.read_csv(io.StringIO(done.stdout))) == 64
    assert cbm("predict", runs / "classes", photos).stdout.count(".png") == 64


def reader_of(path, command):
    """Return the process of `command` that has the file `path` open."""
    while True:
        for process in psutil.Process(command.pid).children(recursive=True):
            with suppress(OSError):
                if any(os.readlink(link) == str(path) for link in os.scandir(f"/proc/{process.pid}/fd")):  # noqa: PTH115
                    return process


@pytest.mark.full
def test_two_workers_of_which_one_is_killed_write_the_same_file_as_one(runs, data, tmp_path):
    """An image in the second worker's second part is a pipe, at which that worker waits until it is killed."""
    photos = copies(data, tmp_path / "photos", 4 * worker.PART_IMAGES)
    predict(runs / "classes", photos, out=tmp_path / "one.parquet", quiet=True)
    pipe = photos / f"{4 * worker.PART_IMAGES - 1}.png"
    pipe.rename(tmp_path / "image.png")
    os.mkfifo(pipe)
    words = toy.command("predict", runs / "classes", photos, "--out", "two.parquet", "--workers", 2)
    with subprocess.Popen(
        [*words, "--gpus-per-worker", "0"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as command:
        try:
            with pipe.open("wb"):
                victim = reader_of(pipe, command)
                (tmp_path / "image.png").rename(pipe)
                victim.kill()
            messages = command.communicate(timeout=300)[1]
        finally:
            command.terminate()
    assert command.returncode == 0, messages
    assert "Restart 1 of 3" in messages
    assert "of 4,096 images are done already" in messages
    assert (tmp_path / "two.parquet").read_bytes() == (tmp_path / "one.parquet").read_bytes()
