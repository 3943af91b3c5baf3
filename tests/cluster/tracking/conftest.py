import shutil
from contextlib import contextmanager

import pytest

from cbm_distributed.run_folder import RunFolder
from cbm_distributed.tracking.mlflow_sync import MlflowSync


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Creating one takes seconds."""
    from mlflow import MlflowClient  # only once its telemetry is turned off

    path = tmp_path_factory.mktemp("empty") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def store(empty_database, tmp_path, monkeypatch):
    """The folder of a new MLflow store. Jobs deliver to it in this process, which saves starting one each time."""

    @contextmanager
    def tracked_here(run, uri, emit, is_kept=True, removes_private=False):
        try:
            yield []
        finally:
            MlflowSync(RunFolder(run), uri, removes_private).deliver(is_last=True)

    for module in ("runs.run_records", "runs.deliver", "analyses.analysis"):
        monkeypatch.setattr(f"cbm_jobs.{module}.tracked", tracked_here)
    (folder := tmp_path / "store").mkdir()
    shutil.copy(empty_database, folder)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
    monkeypatch.delenv("CBM_MLFLOW_SHARE", raising=False)
    return folder
