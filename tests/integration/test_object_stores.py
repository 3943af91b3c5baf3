"""Transfers and locks, on an S3 server and on an emulator of Google Cloud Storage."""

import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
import torch
from botocore.exceptions import ConnectionClosedError

import cbm_jobs
import toy
from cbm_core import UserError, load_model
from cbm_core.errors import CbmError
from cbm_core.ranks import Ranks, Worker
from cbm_core.storage import locks, object_path
from cbm_core.storage import s3 as s3_store
from cbm_core.storage.files import sorted_glob, to_location, write_text
from cbm_core.storage.locks import Lease, has_conditional_writes, locked
from cbm_core.storage.object_store import PART_BYTES
from local_ranks import Crash, CrashAt
from stored_features import store_in_small_blocks
from tracked import mlflow_run

HERE = {"cpus_per_worker": 1, "gpus_per_worker": 0, "quiet": True}


@pytest.fixture(params=["s3", "gs"])
def store(request):
    """Return the gate to a server, and a new folder on that server."""
    return request.getfixturevalue(request.param), to_location(f"{request.param}://lab/{uuid.uuid4().hex[:8]}")


def test_files_are_listed_read_and_deleted_as_in_a_folder(store):
    folder = store[1]
    for name, text in {"a": "0123456789", "empty": "", "in/b c": "é"}.items():
        write_text(folder / name, text)
    assert sorted(path.name for path in folder.iterdir()) == ["a", "empty", "in"]
    assert [path.read_text("utf-8") for path in folder.glob("**/b*")] == ["é"]
    assert [(folder / "a").read_bytes(*span) for span in ((2, 3), (8, 5), (7,), (20,))] == [b"234", b"89", b"789", b""]
    assert (folder / "empty").read_bytes(0, 5) == b""
    assert not (folder / "in").is_file()
    assert (folder / "in").is_dir()
    for _ in range(2):  # Google answers 404 to the second
        (folder / "a").unlink()
    assert not (folder / "a").exists()
    with pytest.raises(UserError, match="bucket of"):
        to_location(f"{folder.scheme}://other/data").exists()


def test_an_error_costs_one_part_of_a_transfer(store, tmp_path):
    gate, folder = store
    size = 5 * PART_BYTES
    (tmp_path / "sent").write_bytes(os.urandom(size))
    (folder / "first").upload(tmp_path / "sent")  # a new SeaweedFS refuses some parts while it creates volumes
    for transfer, name in (((folder / "file").upload, "sent"), ((folder / "file").download, "received")):
        gate.carried = 0
        gate.breaks_at = 0.9 * size
        transfer(tmp_path / name)
        assert gate.breaks_at is None  # it did break a connection
        assert gate.carried < size + 1.1 * PART_BYTES
    assert (tmp_path / "received").read_bytes() == (tmp_path / "sent").read_bytes()


def test_a_large_upload_whose_lease_is_lost_leaves_no_object_and_no_parts(s3, out, tmp_path, monkeypatch):
    def check_lease():
        if s3.carried > PART_BYTES:
            raise CbmError("The lease is lost.")

    (tmp_path / "sent").write_bytes(bytes(3 * PART_BYTES))
    s3.carried = 0
    with monkeypatch.context() as patch:
        patch.setattr(object_path, "lease_checks", [check_lease])
        with pytest.raises(CbmError, match="The lease is lost"):
            (out / "file").upload(tmp_path / "sent")
    assert not (out / "file").exists()
    assert not boto3.Session().client("s3").list_multipart_uploads(Bucket="lab", Prefix=out.key).get("Uploads")


def test_a_large_upload_succeeds_when_the_answer_to_its_last_request_is_lost(s3, out, tmp_path, monkeypatch):
    client = s3_store._current_client()
    complete = client.complete_multipart_upload

    def complete_and_lose_the_answer(**arguments):
        complete(**arguments)
        monkeypatch.setattr(client, "complete_multipart_upload", complete)
        raise ConnectionClosedError(endpoint_url=s3.url)

    monkeypatch.setattr(client, "complete_multipart_upload", complete_and_lose_the_answer)
    (tmp_path / "sent").write_bytes(bytes(3 * PART_BYTES))
    (out / "file").upload(tmp_path / "sent")
    assert (out / "file").stat().st_size == 3 * PART_BYTES


def test_a_download_never_mixes_two_versions(store, tmp_path, monkeypatch):
    path = store[1] / "file"
    read = object_path.ObjectPath.read
    write_text(path, "old old old")

    def read_and_replace(*arguments):
        piece = read(*arguments)
        if piece.content.startswith(b"old"):
            write_text(path, "newer newer")
        return piece

    monkeypatch.setattr(object_path, "PART_BYTES", 4)
    monkeypatch.setattr(object_path.ObjectPath, "read", read_and_replace)
    path.download(tmp_path / "file")
    assert (tmp_path / "file").read_text() == "newer newer"


def count_winners(path):
    leases = [Lease(path) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda lease: lease.try_acquire(0), leases))
    for lease in leases:
        lease.release()
    return sum(won)


def test_one_of_several_gets_a_lease_and_a_dead_holders_lapses(store, monkeypatch):
    folder = store[1]
    assert has_conditional_writes(folder)
    assert count_winners(folder / ".lock") == 1
    assert not folder.exists()
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.5)
    write_text(folder / ".lock", "a holder that died")
    lease = Lease(folder / ".lock")
    assert not lease.try_acquire(0)
    assert lease.try_acquire(4)
    lease.release()


def test_a_store_that_ignores_conditions_is_refused_and_left_empty(gs, data):
    refusal = "gs://lax does not keep to conditional writes"
    with pytest.raises(UserError, match=refusal):
        cbm_jobs.train("baseline", data, "gs://lax/run", toy.SETTINGS, **HERE)
    table = data.parent / "source/labels.csv"
    with pytest.raises(UserError, match=refusal):
        cbm_jobs.pack_table(table, "gs://lax/data", image="image", label="label", **toy.ROLES, quiet=True)
    assert not to_location("gs://lax").exists()


def test_a_versioned_bucket_keeps_no_old_leases_or_checkpoints(s3, monkeypatch):
    client = boto3.Session().client("s3")
    folder = to_location("s3://versioned/run")
    client.create_bucket(Bucket="versioned")
    client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.1)
    with locked(folder / ".lock"):
        for name in 2 * ["history.jsonl", "model.json", "stage/unfinished/step-1"]:
            write_text(folder / name, "text")
        (folder / "stage/unfinished/step-1").unlink()
        time.sleep(1)
    kept = [version["Key"] for version in client.list_object_versions(Bucket="versioned")["Versions"]]
    assert sorted(kept) == ["run/history.jsonl", "run/model.json", "run/model.json"]


def test_packing_and_training_on_cloud_storage(gs, data, client, tmp_path):
    table = toy.write_table(tmp_path, toy.rich_rows())
    settings = {**toy.SETTINGS, **toy.RANDOM_VIEWS, "epochs": 1}
    cbm_jobs.pack_table(table, "gs://lab/data", image="image", label="label", **toy.ROLES, quiet=True)
    cbm_jobs.pack_table(table, tmp_path / "data", image="image", label="label", **toy.ROLES, quiet=True)
    cbm_jobs.train("joint", "gs://lab/data", "gs://lab/run", settings, **HERE)
    toy.train_here(load_model("gs://lab/run").config, tmp_path / "data", tmp_path / "run")
    weights = dict(load_model("gs://lab/run").predictor.state_dict())
    torch.testing.assert_close(weights, toy.weights(tmp_path / "run"), atol=0, rtol=0)
    assert mlflow_run(client, "gs://lab/run").info.status == "FINISHED"


def test_features_resume_in_a_bucket_and_only_a_damaged_part_is_computed_again(store, colours, tmp_path):
    folder = store[1]
    worker = Worker(Ranks(), 1)
    wanted, _ = store_in_small_blocks(colours, tmp_path, worker)

    def count_computed(where):
        stored, computed = store_in_small_blocks(colours, where, worker)
        assert (stored == wanted).all()
        return computed

    with pytest.raises(Crash):
        store_in_small_blocks(colours, folder, Worker(Ranks(), 1, CrashAt("train features", 65)))
    assert count_computed(folder) == 150 - 64
    assert count_computed(folder) == 0
    write_text(sorted_glob(folder, "*/parts/*")[1], "damaged")
    assert count_computed(folder) == 32
    for path in tmp_path.glob("*/*"):  # one joined file, as earlier releases stored in a bucket too
        (folder / "copied" / path.parent.name / path.name).upload(path)
    assert count_computed(folder / "copied") == 0
