"""A run that is long enough to be disturbed, and what must hold of it afterwards."""

import subprocess
from contextlib import contextmanager

import torch

import toy
from tracked import MODEL_FILES, mlflow_run, model_files, steps, wait_for

SETTINGS = {"batch_size": 2, "epochs": 4, "log_every": 5, "backbone.norm": "group", "select": "last"}
SETTINGS |= {"optimizer.name": "sgd", "optimizer.lr": 0.002, **toy.RANDOM_VIEWS, **toy.FP32}
STEPS = 100
ONE_CPU = ["--cpus-per-worker", 1, "--gpus-per-worker", 0]


def training(data, out, **settings):
    """Return the words of the `cbm train` command for this run."""
    return ["train", "tram", "--data", data, "--out", out, *ONE_CPU, *toy.assignments({**SETTINGS, **settings})]


def checkpoints(out):
    """Return the files of the run's checkpoints, the oldest first."""
    return sorted(out.glob("stages/*/unfinished/step-*"), key=str)


def newest_step(out):
    """Return the step of the run's newest checkpoint, or 0 if it has none."""
    return max((int(path.name[5:14]) for path in checkpoints(out)), default=0)


@contextmanager
def under_way(arguments, out, log, step=10):
    """Start a command, and yield its process once it has saved `step`. After the block, wait until it ends."""
    with log.open("w") as file, subprocess.Popen(toy.command(*arguments), stdout=file, stderr=file) as process:
        try:
            wait_for(lambda: process.poll() is not None or newest_step(out) >= step, 240, 0.2)
            assert process.poll() is None, log.read_text()
            yield process
            process.wait(400)
        finally:
            process.kill()


def assert_unharmed(out, undisturbed, client, tolerance=0):
    """Assert that the run has the weights `undisturbed`, and one complete MLflow run with no point twice."""
    torch.testing.assert_close(toy.weights(out), undisturbed, atol=tolerance, rtol=tolerance)
    run = mlflow_run(client, out)
    assert run.info.status == "FINISHED"
    assert steps(client, run, "train/loss") == list(range(5, STEPS + 1, 5))
    assert steps(client, run, "val_curve/accuracy") == list(range(25, STEPS + 1, 25))
    assert model_files(client, run) >= MODEL_FILES
