"""Each kind of stored file is damaged in turn. The result is the undamaged one, or a refusal that names the file."""

import os
import random
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

import cbm_jobs
import toy
from cbm_core import UserError
from cbm_distributed.worker import features
from cbm_distributed.worker.training import train_run
from local_ranks import Crash, CrashAt

SETTINGS = {**toy.SETTINGS, "backbone.frozen": True, "batch_size": 4, "epochs": 2, "select": "last"}
train = partial(cbm_jobs.train, "joint", "data", overrides=SETTINGS, quiet=True)


def interrupted(out, task, done):
    def crashing(*arguments):
        return train_run(*arguments[:-1], replace(arguments[-1], emit=CrashAt(task, done)))

    with patch("cbm_jobs.runs.train.train_run", crashing), suppress(Crash):
        train(out)


def trained(run):
    metrics = train(run)
    return metrics, Path(run, "model.safetensors").read_bytes(), cbm_jobs.predict(run, "source/test", quiet=True)


def predicted(run):
    return cbm_jobs.predict(run, "source/test", quiet=True)


@pytest.fixture(scope="module")
def undamaged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undamaged")
    with pytest.MonkeyPatch.context() as moved:
        moved.chdir(folder)
        toy.packed(folder, toy.rich_rows(9, 3, 3), shard_images=5, **toy.ROLES)
        results = {trained: trained("finished"), predicted: predicted("finished")}
        interrupted("training", "joint", 5)
        with patch.object(features, "checksum_of_numbers", side_effect=Crash), suppress(Crash):
            train("features")
        (shutil.copytree("finished", folder / "staged") / "metrics.json").unlink()
    return folder, results


def zeroed(content, chance):
    start = chance.randrange(len(content) // 4, len(content) * 3 // 4)
    end = min(start + 32 * 1024, len(content))
    return content[:start] + bytes(end - start) + content[end:]


def cut_short(content, chance):
    return content[: chance.randrange(len(content) * 3 // 4)]


def with_a_bit_flipped(content, chance):
    flipped = bytearray(content)
    flipped[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
    return flipped


HEALED = [
    ("finished", "model.safetensors"),
    ("finished", "model.json"),
    ("finished", "metrics.json"),
    ("training", "config.yaml"),
    ("staged", "history.jsonl"),
    ("training", "stages/joint-*/unfinished/step-*"),
    ("training", "stages/features-train-*/features.npy"),
    ("training", "stages/features-train-*/stage.json"),
    ("features", "stages/features-train-*/unfinished/*"),
    ("staged", "stages/joint-*/weights.safetensors"),
    ("staged", "stages/joint-*/stage.json"),
]
REFUSED = [
    (predicted, "finished", "finished/model.safetensors"),
    (predicted, "finished", "finished/model.json"),
    (trained, "training", "training/run.json"),
    *[
        (trained, "new", f"data/{name}")
        for name in ("manifest.json", "shards/train*", "index/val*", "annotations/test*")
    ],
]


def after_each_damage(undamaged, tmp_path, monkeypatch, pattern):
    chance = random.Random(pattern)
    is_text = pattern.endswith(("json", "jsonl", "yaml"))  # people edit those, so they have no checksum
    for damage in [zeroed, cut_short] + [with_a_bit_flipped] * (not is_text):
        monkeypatch.chdir(shutil.copytree(undamaged[0], tmp_path / damage.__name__))
        path = max(Path().glob(pattern))
        path.write_bytes(damage(path.read_bytes(), chance))
        yield path


@pytest.mark.parametrize(("run", "pattern"), HEALED)
def test_training_again_repairs_it(undamaged, tmp_path, monkeypatch, capsys, run, pattern):
    for path in after_each_damage(undamaged, tmp_path, monkeypatch, f"{run}/{pattern}"):
        assert trained(run) == undamaged[1][trained]
        is_mere_scratch = run == "features" or path.suffix in (".yaml", ".jsonl")
        assert is_mere_scratch or str(path) in capsys.readouterr().err


@pytest.mark.parametrize(("command", "run", "pattern"), REFUSED)
def test_or_else_it_is_refused_by_name(undamaged, tmp_path, monkeypatch, command, run, pattern):
    refusals = 0
    for path in after_each_damage(undamaged, tmp_path, monkeypatch, pattern):
        try:
            assert command(run) == undamaged[1][command]  # as after a flip in a shard's padding
        except UserError as error:
            refusals += 1
            message = str(error)
            assert str(path) in message
    assert refusals


def test_a_damaged_model_is_trained_again_if_its_stages_are_gone_and_is_not_delivered(undamaged, tmp_path, monkeypatch):
    for _ in after_each_damage(undamaged, tmp_path, monkeypatch, "finished/model.safetensors"):
        shutil.rmtree("finished/stages")
        with patch.dict(os.environ, CBM_MLFLOW_SHARE=""), pytest.raises(UserError, match=r"model\.safetensors"):
            cbm_jobs.deliver("finished")
        assert trained("finished") == undamaged[1][trained]


def test_intact_weights_are_never_trained_again(undamaged, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(undamaged[0], tmp_path / "copy"))

    def misspell(path, key):
        path.write_text(path.read_text().replace(f'"{key}"', '"other"'))

    misspell(card := Path("finished/model.json"), "schema")
    misspell(max(Path().glob("finished/stages/joint-*/stage.json")), "cursor")
    assert trained("finished") == undamaged[1][trained]
    misspell(card, "schema")
    shutil.rmtree("finished/stages")
    with pytest.raises(UserError, match=r"(?s)model\.json is damaged.*The weights are intact"):
        train("finished")
