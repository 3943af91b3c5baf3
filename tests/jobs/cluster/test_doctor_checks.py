"""`cbm doctor` on this machine. tests/integration/test_doctor.py has clusters and stores."""

import json
import shutil
from unittest.mock import Mock

import pytest

import cbm_jobs
from cbm_jobs.cluster import doctor_checks
from cbm_jobs.cluster import hardware_checks as hardware
from cbm_jobs.cluster.doctor_findings import CheckResult

pytestmark = pytest.mark.tracked  # otherwise the check of MLflow is skipped


@pytest.fixture(autouse=True)
def _quick_and_offline(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "SECONDS_TO_MEASURE", 0.01)
    monkeypatch.setattr(doctor_checks, "_check_weights", lambda: CheckResult("skipped", ""))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/tracking/mlflow.db")


def failures(**places):
    found = cbm_jobs.doctor(**places, quiet=True)["findings"]
    return {finding["check"]: finding["detail"] for finding in found if finding["status"] == "failed"}


def test_a_sound_machine_passes_and_is_left_as_it_was(cbm, data, tmp_path):
    done = cbm("doctor", "--data", data, "--out", tmp_path / "runs/new")
    assert done.returncode == 0
    assert "locking work" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_what_training_would_refuse_fails(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    (shard,) = (tmp_path / "data").rglob("val-000001.tar")
    shard.write_bytes(bytes(shard.stat().st_size))
    (tmp_path / "tracking").write_text("a file")
    found = failures(data=tmp_path / "data", out=tmp_path / "data")
    causes = {
        "data": "val-000001.tar is damaged",
        "out": "neither a run nor an empty folder",
        "MLflow": "not a writable folder",
    }
    assert {check: causes[check] in detail for check, detail in found.items()} == dict.fromkeys(causes, True)


@pytest.mark.parametrize(
    ("setting", "status", "words"),
    [("", "ok", "aggregates and models only"), ("all", "ok", "people's names"), ("nothing", "skipped", "No run goes")],
)
def test_it_says_what_mlflow_gets(monkeypatch, setting, status, words):
    monkeypatch.setenv("CBM_MLFLOW_SHARE", setting)
    (finding,) = [finding for finding in cbm_jobs.doctor(quiet=True)["findings"] if finding["check"] == "MLflow"]
    assert finding["status"] == status
    assert words in finding["detail"]


def test_the_findings_of_a_job_are_read_from_its_log(monkeypatch, capsys):
    result = {"passed": True, "findings": [CheckResult("ok", "Fine.").as_finding("GPU", "head")]}

    def follow(job, write):
        for line in ["Checking every node.", *json.dumps(result, indent=2).splitlines(), "Goodbye."]:
            write(f"{line}\n")

    monkeypatch.setattr("cbm_jobs.cluster.doctor.RayJobs", lambda address: Mock(follow=follow))
    assert cbm_jobs.doctor("http://127.0.0.1:1") == result
    assert capsys.readouterr().err == "Checking every node.\n"
