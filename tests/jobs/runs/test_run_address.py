"""A model's address in MLflow works wherever a run's folder does."""

import json
import shutil

import pytest

import cbm_jobs
import toy
from cbm_core import UserError, load_model


@pytest.mark.full
def test_a_registered_model_is_its_run_and_outlives_it(client, cbm, data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    metrics = cbm_jobs.train("joint", data, run := tmp_path / "run", toy.SETTINGS, quiet=True)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    (tracked,) = client.search_runs(experiments, f"tags.run_folder = '{run}'")
    client.create_registered_model("tints")
    client.create_model_version("tints", f"{tracked.info.artifact_uri}/model", tracked.info.run_id)
    client.set_registered_model_alias("tints", "champion", "1")
    monkeypatch.setenv("CBM_MLFLOW_SHARE", "nothing")
    image = data.parent / "source/test/0.jpg"
    expected = cbm_jobs.predict(run, image)

    assert json.loads(cbm("evaluate", "models:/tints/1", "--json").stdout) == pytest.approx(metrics["test"])
    assert load_model(f"runs:/{tracked.info.run_id}/model").folder == run
    shutil.rmtree(run)
    with pytest.warns(UserWarning, match="is downloaded to .*tints-champion"):
        assert cbm_jobs.predict("models:/tints@champion", image) == expected
    with pytest.raises(UserError, match="Cannot get models:/tints/2 from MLflow"):
        load_model("models:/tints/2")


def test_an_address_needs_a_store_and_creates_none(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with pytest.raises(UserError, match="Set MLFLOW_TRACKING_URI"):
        load_model("models:/tints/1")
    assert not (tmp_path / "mlflow.db").exists()


def test_a_sweep_without_a_winner_is_refused(tmp_path):
    (tmp_path / "sweep.json").write_text('{"format_version": 1, "keys": [], "metric": "val/accuracy", "trials": []}')
    with pytest.raises(UserError, match="has recorded no winner"):
        load_model(tmp_path)
