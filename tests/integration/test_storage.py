"""Data, runs and sweeps on a real S3-compatible server."""

import os
import time

import pytest
import torch

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.errors import CbmError
from cbm_core.storage import locks
from cbm_core.storage.files import to_location, write_text
from cbm_core.storage.locks import Lease, locked
from cbm_jobs.runs.recipe_files import load_config
from cbm_shards import Loader
from cbm_shards.format import shard_cache
from cbm_shards.format.dataset import Dataset
from tiny_models import save_vision_language_model
from tracked import children, wait_for

HERE = {"cpus_per_worker": 1, "gpus_per_worker": 0, "quiet": True}


def pixels(data):
    return torch.cat([batch.image for batch in Loader(data, batch_size=8, image_size=8, augment="crop-flip")])


def test_every_job_gives_what_it_gives_in_a_folder(s3, out, mlflow, tmp_path):
    table = toy.write_table(tmp_path / "source", toy.rich_rows())
    results = []
    for home in (tmp_path, out):
        data = home / "data"
        run = home / "run"
        settings = {**toy.SETTINGS, **toy.RANDOM_VIEWS, "epochs": 1, "checkpoint_seconds": 60}
        packed = cbm_jobs.pack_table(table, data, image="image", label="label", **toy.ROLES, quiet=True)
        if home is tmp_path:
            results.append([packed, toy.train_here(load_config("sequential", settings), data, run)])
        else:
            results.append([packed, cbm_jobs.train("sequential", str(data), str(run), settings, **HERE)])
        results[-1] += [
            cbm_jobs.intervene(run, data=data, **HERE),
            cbm_jobs.audit(run, home / "audit.csv", data=data, **HERE),
        ]
        assert results[-1][-1]["concepts"].pop("file") == str(home / "audit-concepts.csv")
    assert results[0] == results[1]
    assert (out / "audit.csv").read_bytes() == (tmp_path / "audit.csv").read_bytes()
    assert {path.name for path in out.glob("**/.*")} == {".audit-concepts.csv.sha256", ".audit.csv.sha256"}

    for layer in (out / "layer", tmp_path / "layer"):
        cbm_jobs.relabel(out / "data", layer, [str(out / "run")], **HERE)
        assert Dataset(layer).base == out / "data"
        assert torch.equal(pixels(layer), pixels(tmp_path / "data"))
    with pytest.raises(UserError, match="could not reach images"):
        cbm_jobs.relabel(tmp_path / "data", out / "other", [str(out / "run")], **HERE)


def test_phrases_label_data_in_a_bucket_as_on_disk(data, out, tmp_path):
    cbm_jobs.pack_table(data.parent / "source/labels.csv", out / "data", image="image", label="label", **toy.ROLES)
    write_text(out / "phrases.txt", "spots\nstripes")
    options = {
        "model": save_vision_language_model("siglip", tmp_path / "tiny"),
        "backbone": "small-cnn",
        "keep": "*",
        **HERE,
    }
    remote = cbm_jobs.label_concepts(out / "data", out / "layer", str(out / "phrases.txt"), **options)
    assert cbm_jobs.label_concepts(out / "data", tmp_path / "layer", ["spots", "stripes"], **options) == remote
    assert Dataset(out / "layer").manifest.fingerprint == Dataset(tmp_path / "layer").manifest.fingerprint
    assert len(list(out.glob("data/stages/*/parts/*"))) == 3


def test_a_sweep_and_its_comparison(remote_data, out, client):
    settings = {**toy.SETTINGS, "checkpoint_seconds": 60, "backbone.frozen": True, "augment": "none", "asha": True}
    result = cbm_jobs.sweep("concept-weight", remote_data, str(out), settings, parallel=1, **HERE)
    assert load_model(result["best"]["joint"]["runs"][0]).config.backbone.frozen
    assert len(children(client, out)) == 4
    finished = [trial for trial in result["trials"] if trial["status"] == "finished"]
    assert len(cbm_jobs.compare(str(out), quiet=True)["rows"]) == len(finished)


def test_the_cache_fills_stays_within_its_size_and_replaces_damaged_copies(remote_data, data, tmp_path, monkeypatch):
    sizes = sorted(shard.bytes for shard in Dataset(data).split("train").shards)
    monkeypatch.setenv("CBM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CBM_CACHE_GB", f"{(2 * sizes[-1] + 100) / 1e9:.9f}")

    def cached():
        return set(tmp_path.glob("shards/*.tar"))

    assert torch.equal(pixels(remote_data), pixels(data))
    wait_for(lambda: len(cached()) == 2 and not any(tmp_path.glob("shards/*.partial")))
    first = cached()
    for path in first:
        path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(pixels(remote_data), pixels(data))

    wait_for(lambda: pixels(remote_data) is not None and len(cached()) == 2)
    for path in (before := cached()):
        os.utime(path, (0, time.time() - shard_cache.IN_USE_SECONDS - 1))
    list(Loader(remote_data, "test", image_size=8))
    wait_for(lambda: cached() - before)
    assert sum(path.stat().st_size for path in cached()) <= 2 * sizes[-1] + 100


def test_a_damaged_shard_is_named_and_never_cached(s3, data, out, tmp_path, monkeypatch):
    monkeypatch.setenv("CBM_CACHE_DIR", str(tmp_path / "cache"))
    for path in (path for path in data.rglob("*") if path.is_file()):
        (out / path.relative_to(data).as_posix()).upload(path)
    stored = Dataset(data).split("train").shards[2]
    (tmp_path / "cut").write_bytes((data / stored.path).read_bytes()[:5000])
    (out / stored.path).upload(tmp_path / "cut")
    with pytest.raises(UserError, match=r"train-000002.tar is damaged: it has 5,000 bytes"):
        cbm_jobs.train("baseline", out, tmp_path / "run", toy.SETTINGS, **HERE)
    with pytest.raises(UserError, match=r"train-000002.tar is damaged"):
        pixels(out)
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / f"cache/shards/{stored.sha256}.tar").exists()


def test_a_lease_has_one_holder_for_as_long_as_it_lives(out, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 4)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.5)
    first, second = Lease(out / "lock"), Lease(out / "lock")
    assert first.try_acquire(0)
    assert not second.try_acquire(locks.LEASE_SECONDS + 2)
    first.release()
    assert second.try_acquire(0)
    second.release()
    assert not out.exists()


def test_a_holder_that_lost_its_lease_writes_no_more(out):
    with locked(out / "lock"):
        write_text(out / "lock", "the holder that took over")
        time.sleep(locks.RENEWAL_SECONDS + 1)
        with pytest.raises(CbmError, match="another has taken over"):
            write_text(out / "file", "")
    assert [path.name for path in out.iterdir()] == ["lock"]


def test_mistakes_are_named(s3, out, monkeypatch):
    with pytest.raises(UserError, match="is not a folder"):
        cbm_jobs.inspect(out)
    with pytest.raises(UserError, match="bucket of s3://other"):
        cbm_jobs.inspect("s3://other/data")
    with pytest.raises(UserError, match="takes no credentials"):
        to_location("s3://me:secret@lab/data")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match="refuses access"):
        write_text(out / "file", "")
