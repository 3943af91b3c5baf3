"""`cbm doctor` on this machine. tests/integration/test_doctor.py has clusters and stores."""

import shutil

import pytest

import cbm_jobs
from cbm_jobs.cluster import doctor_checks as examination
from cbm_jobs.cluster import hardware_checks as hardware
from cbm_jobs.cluster.doctor_findings import Verdict


@pytest.fixture(autouse=True)
def _quick_and_offline(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "SECONDS_TO_MEASURE", 0.01)
    monkeypatch.setattr(examination, "_weights", lambda: Verdict("skipped", ""))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/tracking/mlflow.db")


def failures(**places):
    found = cbm_jobs.doctor(**places, quiet=True)["findings"]
    return {each["check"]: each["detail"] for each in found if each["status"] == "failed"}


def test_a_sound_machine_passes_and_is_left_as_it_was(cbm, data, tmp_path):
    done = cbm("doctor", "--data", data, "--out", tmp_path / "runs/new")
    assert (done.returncode, "locking work" in done.stdout, list(tmp_path.iterdir())) == (0, True, [])


def test_what_training_would_refuse_fails(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    (shard,) = (tmp_path / "data").rglob("val-000001.tar")
    shard.write_bytes(bytes(shard.stat().st_size))
    (tmp_path / "tracking").write_text("a file")
    found = failures(data=tmp_path / "data", out=tmp_path / "data")
    causes = {"data": "val-000001.tar is damaged", "out": "neither a run nor an empty folder", "MLflow": "is no folder"}
    assert {check: causes[check] in detail for check, detail in found.items()} == dict.fromkeys(causes, True)
