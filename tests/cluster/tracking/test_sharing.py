"""Names and pictures are planted in the data, and then looked for in every byte of a real MLflow store."""

import base64
import io
import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.errors import OutOfMemory
from cbm_core.gpus import explain_out_of_memory
from cbm_core.storage.tensor_files import load_with_metadata, save_tensors
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.tracking.session import tracked
from cbm_distributed.tracking.sharing import Sharing
from cbm_jobs.cluster.remote_command import remote_command
from cbm_jobs.cluster.submit import start_job
from cbm_jobs.runs.run_records import set_status
from tiny_models import save_vision_language_model
from tracked import current_client, mlflow_run

PERSON = "Zebulon"
IMAGE = "xq-private"
PICTURE = "a picture"
MARK_COLOUR = (250, 10, 240)
RELEASED = Path(__file__).parents[2] / "formats/v4"
SMALL = {"backbone.name": "small-cnn", "backbone.frozen": True, "image_size": 16, "epochs": 2}
HERE = {"cpus_per_worker": 1, "gpus_per_worker": 0, "quiet": True}


def planted_in(folder):
    """Return which of the planted things any file in the folder holds, the database included."""
    found = set()
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        found |= {word for word in (PERSON, IMAGE) if word.encode() in content + bytes(path)}
        pictures = [base64.b64decode(text) for text in re.findall(rb"data:image/\w+;base64,([\w+/=]+)", content)]
        if path.suffix in (".png", ".jpg", ".webp"):
            pictures.append(content)
        for picture in pictures:
            pixels = np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"), np.int16)
            if (abs(pixels - MARK_COLOUR).max(axis=2) < 25).any():
                found.add(PICTURE)
    return found


def shared_analyses(store):
    return {path.name for path in store.glob("mlruns/*/artifacts/analyses/*")}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A data set, and people's answers about it. Every image has a square of one colour in its corner."""
    folder = tmp_path_factory.mktemp("planted")
    rows = toy.rich_rows(36, 12, 12)
    for row in rows:
        row["image"] = row["image"].replace("/", f"/{IMAGE}-")
        row["annotator"] = f"{PERSON} {'ABCD'[row['annotator']]}" if row["split"] == "train" else ""
    toy.write_table(folder / "source", rows)
    for number, path in enumerate(sorted(folder.glob("source/*/*"))):
        with Image.open(path) as image:
            marked = image.resize((48, 48))
        marked.paste(MARK_COLOUR, (number % 24, 0, number % 24 + 20, 20))
        marked.save(path)
    tones = pd.DataFrame(rows).drop_duplicates("image").query("tone != ''")[["image", "tone"]]
    answers = pd.concat([tones.assign(annotator=f"{PERSON} E"), tones.assign(annotator=f"{PERSON} F", tone="warm")])
    return toy.packed(folder, rows, **toy.ROLES), answers


@pytest.mark.full
def test_only_aggregates_go_unless_the_user_asks(planted, store, tmp_path, monkeypatch):
    data, answers = planted
    run = tmp_path / "run"
    cbm_jobs.train("joint", data, run, SMALL, **HERE)
    cbm_jobs.intervene(run, answers=answers, orders=1, **HERE)
    cbm_jobs.audit(run, tmp_path / "audit.csv", folds=2, parallel=1, **HERE)
    cbm_jobs.report(run, tmp_path / "report.html", **HERE)
    assert planted_in(run / "analyses") == {PERSON, IMAGE, PICTURE}
    assert planted_in(store) == set()
    assert {"audit-train.png", "summary-test.html"} <= shared_analyses(store)
    assert any(re.fullmatch(r"intervene-.*\.csv", name) for name in shared_analyses(store))
    metrics = mlflow_run(current_client(), run).data.metrics
    assert {"test", "audit-train"} <= {key.partition("/")[0] for key in metrics}

    monkeypatch.setenv("CBM_MLFLOW_SHARE", "all")
    cbm_jobs.deliver(run, quiet=True)
    assert planted_in(store) == {PERSON, IMAGE, PICTURE}

    monkeypatch.delenv("CBM_MLFLOW_SHARE")
    cbm_jobs.deliver(run, quiet=True)
    assert planted_in(store) == set()


@pytest.mark.full
@pytest.mark.long
def test_no_other_job_gives_mlflow_a_name_or_a_picture(planted, store, tmp_path):
    data, answers = planted
    run = tmp_path / "run"
    tram = tmp_path / "tram"
    cbm_jobs.train("joint", data, run, SMALL, **HERE)
    cbm_jobs.train("tram", data, tram, SMALL, **HERE)
    cbm_jobs.report(tram, tmp_path / "report.html", **HERE)  # with an audit in it
    cbm_jobs.consensus(data, tmp_path / "consensus.csv", **HERE)
    cbm_jobs.predict(run, data.parent / "source/test", maps=tmp_path / "maps", quiet=True)
    cbm_jobs.evaluate(run, per_concept=True, per_class=True, **HERE)
    cbm_jobs.leakage(run, split="train", **HERE)
    cbm_jobs.probe(run, **HERE)
    cbm_jobs.compare([run, tram], quiet=True)
    cbm_jobs.relabel(data, tmp_path / "relabelled", [run], **HERE)
    model = save_vision_language_model("siglip", tmp_path / "tiny")
    spots = answers.assign(spots=(answers["tone"] == "warm").astype(int)).drop(columns="tone")
    options = {"keep": "spots", "answers": spots, "backbone": "small-cnn", "stages": tmp_path / "stages"}
    cbm_jobs.label_concepts(data, tmp_path / "phrased", ["spots"], model=model, **options, **HERE)

    assert planted_in(store) == set()
    names = ("evaluate-test", "confusion-test", "leakage-train", "probe", "comparison-test", "annotators", "phrases")
    assert {f"{name}.{suffix}" for name in names for suffix in ("csv", "png")} <= shared_analyses(store)


@pytest.fixture
def released_run(tmp_path):
    """A run of an earlier release, with names wherever that release stored them."""
    run = shutil.copytree(RELEASED / "finished", tmp_path / "released")
    card = json.loads((run / "model.json").read_text())
    card["schema"]["privileged"][0]["categories"] = [f"{PERSON} {letter}" for letter in "ABCD"]
    (run / "model.json").write_text(json.dumps(card))
    trust = {"annotator": {PERSON: 2.0}, "certainty": {"guessing": 0.5}}
    tensors, metadata = load_with_metadata(run / "answers.safetensors")
    settings = json.dumps({**json.loads(metadata["settings"]), "trust": trust})
    save_tensors(run / "answers.safetensors", tensors, {**metadata, "settings": settings})
    (run / "analyses").mkdir()
    for name in ("intervene-random-test-answers", "audit-train"):
        document = {"format_version": 1, "answer_model": {"trust": trust}, "points": []}
        (run / f"analyses/{name}.json").write_text(json.dumps(document))
    (run / "analyses/audit-train.csv").write_text(f"image,annotator\n{IMAGE}.jpg,{PERSON}\n")
    return run


def test_an_earlier_releases_model_is_delivered_without_names_and_predicts_the_same(released_run, store):
    cbm_jobs.deliver(released_run, quiet=True)
    assert planted_in(store) == set()

    (delivered,) = store.glob("mlruns/*/artifacts/model")
    images = sorted(RELEASED.glob("images/*"))
    pd.testing.assert_frame_equal(load_model(delivered)(images)[1], load_model(released_run)(images)[1])
    settings = json.loads(load_with_metadata(delivered / "answers.safetensors")[1]["settings"])
    assert settings["trust"] == {"certainty": {"guessing": 0.5}}


def test_an_unknown_analysis_is_private(released_run, store):
    point = {"step": 0, "time": 0.0, "values": {f"novel/{PERSON}": 0.5}}
    (released_run / "analyses/novel.json").write_text(json.dumps({"format_version": 1, "points": [point]}))
    for name in ("novel.csv", "evaluate-test-my notes.csv"):
        (released_run / "analyses" / name).write_text(f"{IMAGE}.jpg\n")
    Image.new("RGB", (8, 8), MARK_COLOUR).save(released_run / "analyses/novel.png")
    cbm_jobs.deliver(released_run, quiet=True)
    assert planted_in(store) == set()


def test_a_failures_message_stays_in_the_folder(released_run, store):
    set_status(RunFolder(released_run), "FAILED", f"{IMAGE}.jpg cannot be decoded.")
    cbm_jobs.deliver(released_run, quiet=True)
    assert planted_in(store) == set()
    assert "run.json" in mlflow_run(current_client(), released_run).data.tags["error"]


def test_mlflow_is_told_that_a_run_ran_out_of_memory():
    with pytest.raises(OutOfMemory) as failure, explain_out_of_memory(f"Leave out {IMAGE}."):
        raise torch.OutOfMemoryError("CUDA out of memory.")
    assert Sharing().failure_text(str(failure.value)).startswith("It ran out of memory. The whole message")


def test_delivering_removes_no_file_whose_only_copy_is_in_mlflow(released_run, store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CBM_MLFLOW_SHARE", "all")
        cbm_jobs.deliver(released_run, quiet=True)
    (released_run / "analyses/audit-train.csv").unlink()
    cbm_jobs.deliver(released_run, quiet=True)
    assert shared_analyses(store) == {"audit-train.csv"}


def test_a_misspelt_setting_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_MLFLOW_SHARE", "no")
    with pytest.raises(UserError, match="Set it to all or to nothing"), tracked(tmp_path, "sqlite:///unused", print):
        pytest.fail("the work began")


@pytest.mark.parametrize("setting", [None, "all", "nothing"])
def test_a_job_on_a_cluster_gets_the_users_setting(setting, monkeypatch):
    monkeypatch.setenv("CBM_MLFLOW_SHARE", setting or "")
    command = ["inspect", "s3://lab/data"]
    jobs = Mock()
    start_job(jobs, remote_command(command, folder="."))
    assert jobs.submit.call_args.args[2].get("CBM_MLFLOW_SHARE") == setting
    (rendered,) = cbm_jobs.render_ray_job(command, "image")
    assert yaml.safe_load(rendered["spec"]["runtimeEnvYAML"])["env_vars"].get("CBM_MLFLOW_SHARE") == setting
