"""One worker, with its data and its run on S3 and an MLflow server, each of which can fail."""

import re
import signal
import socket
import subprocess

import cbm_jobs
import toy
from cbm_core.storage.files import atomic_write
from disturbed import assert_unharmed, checkpoints, newest_step, training, under_way
from servers import HOST, IN_A_MOUNT_NAMESPACE, require_mount_namespaces
from tracked import MODEL_FILES, mlflow_run, model_files, runs_of, wait_for


def test_a_run_is_terminated_then_killed_and_its_newest_checkpoint_is_cut_short(
    cbm_here, remote_data, out, undisturbed, client, tmp_path
):
    log = tmp_path / "log"
    with under_way(training(remote_data, out, checkpoint_seconds=0.3), out, log, step=1) as driver:
        driver.send_signal(signal.SIGTERM)
    saved = int(re.search(r"Saved a checkpoint after step (\d+)", log.read_text())[1])
    assert driver.returncode != 0
    assert mlflow_run(client, out).info.status == "KILLED"

    with under_way(training(remote_data, out), out, log, step=saved + 10) as driver:
        driver.send_signal(signal.SIGSTOP)  # else it might finish before its MLflow sync has reached the server
        wait_for(lambda: mlflow_run(client, out).info.status == "RUNNING", pause=0.3)
        driver.kill()
    assert f"Resuming after step {saved}." in log.read_text()
    wait_for(lambda: mlflow_run(client, out).info.status == "KILLED", pause=0.5)

    *_, earlier, newest = checkpoints(out)
    with atomic_write(newest) as scratch:
        scratch.write_bytes(newest.read_bytes()[:-1000])
    said = cbm_here(*training(remote_data, out)).stderr
    assert f"{newest} is missing or damaged" in said
    assert f"Resuming after step {int(earlier.name[5:14])}." in said
    assert_unharmed(out, undisturbed, client)


def test_mlflow_and_then_s3_are_down_for_part_of_the_run(remote_data, out, undisturbed, client, mlflow, s3, tmp_path):
    with under_way(training(remote_data, out), out, tmp_path / "log", step=1) as driver:
        driver.send_signal(signal.SIGSTOP)  # else it might finish before its MLflow sync has reached the server
        wait_for(lambda: runs_of(client, out), pause=0.3)
        with mlflow.shut():
            driver.send_signal(signal.SIGCONT)
            wait_for(lambda: newest_step(out) > 50, pause=0.1)
            driver.send_signal(signal.SIGSTOP)
            wait_for(lambda: mlflow.turned_away)
        with s3.shut():
            driver.send_signal(signal.SIGCONT)
            wait_for(lambda: "S3 is not serving" in (tmp_path / "log").read_text(), pause=0.2)
            assert s3.turned_away
    assert driver.returncode == 0
    warnings = [line for line in (tmp_path / "log").read_text().splitlines() if "Warning" in line]
    assert all("S3 is not serving" in line for line in warnings), warnings
    assert_unharmed(out, undisturbed, client)


def test_mlflow_never_answers_and_one_command_delivers_the_run(
    cbm_here, data, undisturbed, client, tmp_path, monkeypatch
):
    out = tmp_path / "run"
    with socket.create_server((HOST, 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://{HOST}:{silent.getsockname()[1]}")
        done = cbm_here(*training(data, out, checkpoint_seconds=60))
    assert done.returncode == 0
    assert f"`cbm deliver {out}`" in done.stderr
    assert cbm_here("deliver", out).returncode == 0
    assert_unharmed(out, undisturbed, client)

    # Delivering also takes back a private file, such as an earlier release uploaded.
    run_id = mlflow_run(client, out).info.run_id
    page = out / "analyses/report-test.html"
    page.parent.mkdir()
    page.write_text("pictures")
    client.log_artifact(run_id, str(page), "analyses")
    cbm_jobs.deliver(out, quiet=True)
    assert client.list_artifacts(run_id, "analyses") == []


def test_a_full_disk_is_named_and_harms_nothing(data, undisturbed, client, tmp_path):
    """The disk is a small tmpfs that only this script sees. It grows when training has filled it."""
    require_mount_namespaces()
    (disk := tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=4m disk "$0" || exit 9
        "$@"; echo "exit $?"; ls "$0"/run/stages/*/unfinished
        mount -o remount,size=64m "$0" && "$@" && cp -r "$0/run" "$0/../kept"
    """
    arguments = [*IN_A_MOUNT_NAMESPACE, "sh", "-c", script, disk, *toy.command(*training(data, disk / "run"))]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert done.stdout.split()[:4] == ["exit", "1", "step-000000001.safetensors", "step-000000002.safetensors"]
    assert "Error: The disk is full" in done.stderr
    assert "Resuming after step 2." in done.stderr
    assert "Traceback" not in done.stderr
    (tmp_path / "kept").rename(disk / "run")
    assert_unharmed(disk / "run", undisturbed, client)


def test_a_slow_upload_of_the_model_is_waited_for(data, client, mlflow, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
    monkeypatch.setattr(mlflow, "holds", lambda chunk: 3 * bool(re.match(rb"PUT \S+model.safetensors", chunk)))
    cbm_jobs.train("baseline", data, tmp_path, {**toy.SETTINGS, "epochs": 1}, gpus_per_worker=0)
    run = mlflow_run(client, tmp_path)
    assert run.info.status == "FINISHED"
    assert model_files(client, run) >= MODEL_FILES


def test_on_databricks_an_experiments_name_is_a_path(data, client, mlflow, tmp_path, monkeypatch):
    """Its tracking API is MLflow's own, so our server stands in for a workspace."""
    settings = {"MLFLOW_TRACKING_URI": "databricks", "DATABRICKS_HOST": mlflow.url, "DATABRICKS_TOKEN": "any"}
    for name, value in {**settings, "MLFLOW_ENABLE_DB_SDK": "false", "MLFLOW_EXPERIMENT_NAME": "birds"}.items():
        monkeypatch.setenv(name, value)
    cbm_jobs.train("baseline", data, tmp_path, {**toy.SETTINGS, "epochs": 1}, gpus_per_worker=0)
    assert client.get_experiment(mlflow_run(client, tmp_path).info.experiment_id).name == "/Shared/birds"
