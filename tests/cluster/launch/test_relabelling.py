"""The relabelling job, in this process and on real Ray actors."""

import json
import os

import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest
import timm
import torch
from PIL import Image

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.models import precision
from cbm_distributed.launch.cluster import EMBEDDED_MARK
from cbm_shards import Loader
from cbm_shards.format.dataset import Dataset
from cbm_shards.images import image_reader
from cbm_shards.relabel.annotator_models import DEFAULT_MODELS, LabellingModel
from cbm_shards.relabel.parts import RelabellingParts
from local_ranks import Crash

MODELS = ["test_resnet.r160_in1k", "test_efficientnet.r160_in1k", "test_convnext.r160_in1k"]
QUICK = {"random_weights": True, "quiet": True, "cpus_per_worker": 1, "gpus_per_worker": 0, "precision": "fp32"}


def labels(folder):
    return pd.read_parquet(folder / "relabelling/predictions.parquet")


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    """The toy data in 7 training shards, so that a job has several parts."""
    return toy.packed(tmp_path_factory.mktemp("shards"), shard_images=7)


@pytest.fixture(scope="module")
def alone(many_shards, tmp_path_factory):
    """The folder of an undisturbed job with one worker, to compare others with."""
    out = tmp_path_factory.mktemp("alone")
    cbm_jobs.relabel(many_shards, out, MODELS, all_annotators=True, **QUICK)
    return out


def after_commits(monkeypatch, count, action):
    """Call `action` after the `count`-th saved task. Return the list that collects the saved tasks."""
    commit = RelabellingParts.commit
    committed = []

    def counting(parts, task, rows):
        commit(parts, task, rows)
        committed.append(task)
        if len(committed) == count:
            action()

    monkeypatch.setattr(RelabellingParts, "commit", counting)
    return committed


@pytest.mark.full
def test_two_workers_of_which_one_is_killed_give_the_labels_of_one(cluster, many_shards, alone, tmp_path, monkeypatch):
    killed = []

    def kill_a_worker():
        for child in psutil.Process().children(recursive=True):
            if (
                not killed
                and child.status() != psutil.STATUS_ZOMBIE
                and "ray::LabellerActor" in "".join(child.cmdline())
            ):
                killed.append(child.kill())

    after_commits(monkeypatch, 2, kill_a_worker)
    cbm_jobs.relabel(many_shards, tmp_path / "killed", MODELS, all_annotators=True, workers=2, **QUICK)
    assert killed
    assert len(labels(alone)) == len(labels(alone).drop_duplicates(["image", "annotator"])) == 49 * 3
    pd.testing.assert_frame_equal(labels(tmp_path / "killed"), labels(alone), check_exact=True)


def test_after_a_crash_the_same_command_does_only_what_is_left(many_shards, alone, tmp_path, monkeypatch):
    def crash():
        raise Crash

    committed = after_commits(monkeypatch, 9, crash)
    with pytest.raises(Crash):  # each model is a group, so this is within the second
        cbm_jobs.relabel(many_shards, tmp_path, MODELS, all_annotators=True, weights_gb=1e-6, **QUICK)
    with pytest.raises(UserError, match="cbm relabel"):
        Dataset(tmp_path)
    with pytest.raises(UserError, match="seed: 0 there, 1 now"):
        cbm_jobs.relabel(many_shards, tmp_path, MODELS, all_annotators=True, seed=1, **QUICK)
    part = max(tmp_path.glob("relabelling/unfinished/*"))
    column, content = pq.read_metadata(part).row_group(0).column(2), bytearray(part.read_bytes())
    content[(column.dictionary_page_offset or column.data_page_offset) + column.total_compressed_size - 1] ^= 1
    part.write_bytes(content)
    for _ in range(2):
        cbm_jobs.relabel(many_shards, tmp_path, MODELS[::-1], all_annotators=True, **QUICK)
    assert sum(len(task.part) * len(task.models) for task in committed) == 49 * 3 + len(committed[6].part)
    pd.testing.assert_frame_equal(labels(tmp_path), labels(alone), check_exact=True)


@pytest.mark.parametrize("all_annotators", [False, True])
def test_each_image_is_decoded_once_and_passes_only_through_the_models_that_label_it(
    data, tmp_path, monkeypatch, all_annotators
):
    decodes, passes = [], []
    decode = image_reader.decode
    forward = LabellingModel.forward
    monkeypatch.setattr(image_reader, "decode", lambda *arguments: decodes.append(1) or decode(*arguments))
    monkeypatch.setattr(
        LabellingModel, "forward", lambda self, views: passes.append(len(views)) or forward(self, views)
    )
    result = cbm_jobs.relabel(data, tmp_path, MODELS, all_annotators=all_annotators, **QUICK)
    at_random = (labels(tmp_path)["annotator"] == "random").sum()
    assert (at_random == 0) == all_annotators
    assert len(decodes) == 49 - at_random
    assert sum(passes) == result["rows"] - at_random
    assert result["rows"] == 49 * (3 if all_annotators else 1)
    privileged = ["annotator", "probability", *(["model_accuracy", "log_parameters"] if all_annotators else [])]
    assert cbm_jobs.inspect(tmp_path, verify=True, quiet=True)["privileged"] == privileged


@pytest.mark.full
@pytest.mark.tracked
def test_a_run_labels_as_it_predicts_and_mlflow_gets_its_accuracy(data, tmp_path):
    from mlflow import MlflowClient

    toy.train_here(toy.config(settings={"epochs": 2}), data, tmp_path / "teacher")
    result = cbm_jobs.relabel(
        data, tmp_path / "new", tmp_path / "teacher", random_share=0, precision="fp32", quiet=True
    )
    (old,), (new,) = (Loader(d, image_size=16, shuffle=False) for d in (data, tmp_path / "new"))
    p = load_model(tmp_path / "teacher").predictor(old.image).label.softmax(1).detach()
    np.testing.assert_allclose(labels(tmp_path / "new")["probability"], p[range(49), new.label], rtol=1e-4)
    expected = [(guess[old.owner] == old.label).double().mean().item() for guess in (p.argmax(1), new.label)]

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (run,) = client.search_runs(experiments, f"tags.run_folder = '{tmp_path}/new/relabelling'")
    assert run.info.status == "FINISHED"
    assert run.info.run_name == "new"
    for found in (
        result["annotators"][0],
        {k.removeprefix("annotators/teacher/"): v for k, v in run.data.metrics.items()},
    ):
        assert [found["top1_accuracy"], found["agreement"]] == pytest.approx(expected)


@pytest.mark.full
def test_bf16_only_rounds_and_a_job_that_names_no_precision_resumes_in_fp32(many_shards, alone, tmp_path, monkeypatch):
    def crash():
        raise Crash

    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: True)
    options = {**QUICK, "all_annotators": True, "precision": None}
    cbm_jobs.relabel(many_shards, tmp_path / "new", MODELS, **options)
    rounded, exact = labels(tmp_path / "new"), labels(alone)
    same = rounded["label"] == exact["label"]
    assert same.mean() > 0.9
    assert 0 < (rounded["probability"] - exact["probability"])[same].abs().max() < 0.03

    after_commits(monkeypatch, 2, crash)
    with pytest.raises(Crash):
        cbm_jobs.relabel(many_shards, tmp_path / "old", MODELS, **{**options, "precision": "fp32"})
    record = json.loads((path := tmp_path / "old/relabelling/run.json").read_text())
    del record["settings"]["precision"]  # as the first release wrote it
    path.write_text(json.dumps(record | {"format_version": 1}))
    with pytest.raises(UserError, match="precision: 'fp32' there, 'bf16' now"):
        cbm_jobs.relabel(many_shards, tmp_path / "old", MODELS, **{**options, "precision": "bf16"})
    cbm_jobs.relabel(many_shards, tmp_path / "old", MODELS, **options)
    pd.testing.assert_frame_equal(labels(tmp_path / "old"), exact, check_exact=True)


def test_runs_of_one_name_are_told_apart_and_new_weights_are_refused(data, tmp_path):
    runs = [tmp_path / name / "seed0" for name in "ab"]
    for run in runs:
        toy.train_here(toy.config(settings={"epochs": 1}), data, run)
    result = cbm_jobs.relabel(data, tmp_path / "new", runs, all_annotators=True, quiet=True)
    assert [row["annotator"] for row in result["annotators"]] == ["a/seed0", "b/seed0"]
    toy.train_here(toy.config(settings={"epochs": 1, "seed": 1}), data, runs[0])
    with pytest.raises(UserError, match="checksum"):
        cbm_jobs.relabel(data, tmp_path / "new", runs, all_annotators=True, quiet=True)


@pytest.mark.full
def test_a_worker_that_the_cluster_has_no_room_for_holds_nothing_up(cluster, many_shards, alone, tmp_path, monkeypatch):
    monkeypatch.delenv(EMBEDDED_MARK)  # as on a cluster that might yet grow
    cbm_jobs.relabel(many_shards, tmp_path, MODELS, all_annotators=True, workers=2, **{**QUICK, "cpus_per_worker": 2})
    assert labels(tmp_path)["label"].equals(labels(alone)["label"])


def test_every_unusable_model_is_named_before_any_work(data, tmp_path):
    rows = [{"image": f"{n}.png", "label": "ab"[n % 2], "split": "train"} for n in range(4)]
    toy.train_here(toy.config(settings={"epochs": 1}), toy.packed(tmp_path, rows, split="split"), tmp_path / "other")
    weightless = next(name for name in timm.list_models("resnet*") if not timm.list_pretrained(f"{name}.*"))
    with pytest.raises(UserError) as refusal:
        cbm_jobs.relabel(data, tmp_path / "new", [tmp_path / "other", weightless, "resnet81"])
    for fault in ("other: its 2 classes are not the data's 3", f"{weightless}: its weights", "resnet81: it is neither"):
        assert fault in str(refusal.value)
    assert str(refusal.value).endswith("\n--random-weights tries the job with no download.")
    assert not (tmp_path / "new").exists()


@pytest.mark.full
@pytest.mark.long
def test_all_16_default_architectures(tmp_path):
    data = toy.packed(tmp_path, toy.rich_rows(3, 0, 1), split="split")
    result = cbm_jobs.relabel(data, tmp_path / "new", all_annotators=True, random_weights=True, quiet=True)
    assert [(row["annotator"], row["images"]) for row in result["annotators"]] == [
        (n, 3) for n in sorted(DEFAULT_MODELS)
    ]
    assert len(DEFAULT_MODELS) == 16
    assert all(timm.models.get_pretrained_cfg(name).num_classes == 1000 for name in DEFAULT_MODELS)


@pytest.mark.full
@pytest.mark.long
def test_real_models_agree_with_plain_timm_and_tram_trains_on_their_labels(real_data, tmp_path):
    names = ["resnet18.a1_in1k", "resnet50.a1_in1k"]
    classes = cbm_jobs.pack_imagenet(real_data / "imagenet", tmp_path / "data", quiet=True)["classes"]
    assert classes == (real_data / "imagenet/synsets.txt").read_text().split()
    cbm_jobs.relabel(tmp_path / "data", tmp_path / "new", names, all_annotators=True, precision="fp32", quiet=True)
    for name, rows in labels(tmp_path / "new").groupby("annotator", observed=True):
        model = timm.create_model(name, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        with torch.no_grad():
            images = (Image.open(real_data / "imagenet/train" / image).convert("RGB") for image in rows["image"])
            top1 = [classes[model(transform(image)[None]).argmax()] for image in images]
        assert len(rows) == 334
        assert (rows["top1"].astype(str) == top1).mean() >= 0.99
    for recipe in ("tram", "imagenet/tram"):
        cbm_jobs.train(recipe, tmp_path / "new", tmp_path / recipe, {**toy.SETTINGS, "epochs": 1}, quiet=True)
        assert load_model(tmp_path / recipe).schema.privileged[0].categories == tuple(names)
