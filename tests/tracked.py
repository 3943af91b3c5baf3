"""Looks up what reached MLflow."""

import os
import time

MODEL_FILES = {
    "model.json",
    "model.safetensors",
    "MLmodel",
    "requirements.txt",
    "python_env.yaml",
    "conda.yaml",
    "wheels",
}


def current_client():
    """Return a client of the MLflow store that the environment names at this moment."""
    from mlflow import MlflowClient

    return MlflowClient(os.environ["MLFLOW_TRACKING_URI"])


def runs_of(client, folder):
    """Return the MLflow runs that are copies of the run in `folder`."""
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, f"tags.run_folder = '{folder}'")


def mlflow_run(client, folder):
    """Return the MLflow run of `folder`. There must be exactly one."""
    (run,) = runs_of(client, folder)
    return run


def model_files(client, run):
    """Return the names of the files in the MLflow run's `model/`."""
    return {file.path.removeprefix("model/") for file in client.list_artifacts(run.info.run_id, "model")}


def steps(client, run, name):
    """Return the steps at which the MLflow run has the metric `name`, with any repeats."""
    return sorted(metric.step for metric in client.get_metric_history(run.info.run_id, name))


def wait_for(condition, seconds=120, pause=0.02):
    """Wait until `condition()` is true, and return its value. Fail after so many `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return result


def children(client, folder):
    """Return the MLflow runs of the trials of the sweep in `folder`."""
    parent = mlflow_run(client, folder).info
    return client.search_runs([parent.experiment_id], f"tags.`mlflow.parentRunId` = '{parent.run_id}'")
