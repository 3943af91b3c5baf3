"""The command line, through its real entry point."""

import csv
import io
import json
import os
import shutil
import socket
import subprocess
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from filelock import FileLock

import toy
from cbm_jobs.runs.recipe_files import load_config, recipe_names


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI")
        patch.delenv("CBM_MLFLOW_SHARE", raising=False)
        done = toy.cbm("train", "joint", "--data", data, "--out", "run", "--json", *toy.assignments(), cwd=folder)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads((folder / "run/metrics.json").read_text())
    return folder / "run"


def test_pack_and_inspect(cbm, tmp_path):
    rows = toy.rich_rows(8, 2, 3)
    table = shutil.move(toy.write_table(tmp_path / "images", rows), tmp_path)
    roles = ["--image", "image", "--label", "label", "--split", "split", "--concepts", "is_*", "--concepts", "tone"]
    packed = cbm(
        "pack",
        "table",
        table,
        *roles,
        "--privileged",
        "annotator",
        "--root",
        tmp_path / "images",
        "--out",
        tmp_path / "d",
    )
    assert packed.returncode == 0
    assert "categorical: cold, fresh, warm" in packed.stdout

    summary = json.loads(cbm("inspect", tmp_path / "d", "--json", "--verify").stdout)
    assert summary["splits"]["train"] == {"images": 8, "rows": 10}
    assert [summary[key] for key in ("classes", "concepts", "privileged")] == [
        ["blue", "green", "red"],
        ["is_red", "tone"],
        ["annotator"],
    ]
    understood = list(csv.DictReader(io.StringIO(cbm("inspect", tmp_path / "d", "--rows").stdout)))
    assert understood == [{k: str(v) for k, v in row.items() if k not in ("level", "seconds")} for row in rows]


def test_a_run_stands_alone_and_its_config_is_a_recipe(cbm, run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved", ignore=shutil.ignore_patterns("stages"))
    assert load_config(moved / "config.yaml") == toy.config("joint")
    expected = json.loads((run / "metrics.json").read_text())["val"]
    assert json.loads(cbm("evaluate", moved, "--split", "val", "--json").stdout) == pytest.approx(expected)


def test_other_data_is_matched_by_name(cbm, run, data, tmp_path):
    shutil.copytree(data.parent / "source", tmp_path / "source")
    rows = [row for row in toy.rich_rows() if row["split"] == "test" or row["label"] != "blue"]
    other = toy.packed(tmp_path, rows, split="split", concepts=["level", "tone", "is_red"])
    expected = json.loads((run / "metrics.json").read_text())["test"]
    assert json.loads(cbm("evaluate", run, "--data", other, "--json").stdout) == pytest.approx(expected)

    shutil.copytree(data.parent / "source", tmp_path / "fewer/source")
    fewer = toy.packed(tmp_path / "fewer", toy.rich_rows(3, 1, 1), split="split", concepts=["tone", "level"])
    assert "only in the model: is_red" in cbm("evaluate", run, "--data", fewer).stderr


def test_the_same_out_with_other_settings_is_refused_naming_them(cbm, run, data, tmp_path):
    before = {path: path.read_bytes() for path in run.glob("*.*") if path.is_file()}
    refused = cbm("train", "joint", "--data", data, "--out", run, *toy.assignments({"optimizer.lr": 0.5}))
    assert refused.returncode == 2
    assert "optimizer.lr: 0.001 there, 0.5 now" in refused.stderr
    refused = cbm("train", "joint", "--data", toy.packed(tmp_path), "--out", run, *toy.assignments())
    assert refused.returncode == 2
    assert "data.fingerprint" in refused.stderr
    assert before == {path: path.read_bytes() for path in before}


def test_a_test_set_alone_can_be_packed_and_scored(cbm, run, data, tmp_path):
    shutil.copytree(data.parent / "source", tmp_path / "source")
    rows = [row for row in toy.rich_rows() if row["split"] == "test"]
    shifted = toy.packed(tmp_path, rows, concepts=toy.ROLES["concepts"], test_only=True)
    scores = json.loads(cbm("evaluate", run, "--data", shifted, "--per-concept", "--json").stdout)
    assert {name: score["count"] for name, score in scores.pop("concepts").items()} == {
        "is_red": 10,
        "tone": 11,
        "level": 6,
    }
    assert scores == pytest.approx(json.loads((run / "metrics.json").read_text())["test"])
    assert len(json.loads(cbm("intervene", run, "--data", shifted, "--policy", "fixed", "--json").stdout)["order"]) == 3


@pytest.mark.full
@pytest.mark.tracked
def test_analyses_give_a_table_a_plot_and_an_mlflow_record(cbm, run, tmp_path):
    from mlflow import MlflowClient

    assert "corrected" in cbm("intervene", run, "--policy", "fixed").stdout
    curve = json.loads(cbm("intervene", run, "--json").stdout)["curve"]
    assert [point["groups"] for point in curve] == [0, 1, 2, 3]
    assert curve[0]["accuracy"] == pytest.approx(json.loads((run / "metrics.json").read_text())["test"]["accuracy"])
    assert "backbone.block2" in cbm("probe", run).stdout
    theory = cbm("reproduce", "cbm-theory", "--out", tmp_path / "theory", "trials=50", "sizes=[[30,14]]")
    assert "closed_form" in theory.stdout

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    for folder, name in ((tmp_path / "theory", "cbm-theory"), (run, "probe"), (run, "intervene-random-test")):
        (tracked,) = client.search_runs(experiments, f"tags.run_folder = '{folder}'")
        artifacts = {file.path for file in client.list_artifacts(tracked.info.run_id, "analyses")}
        assert tracked.info.status == "FINISHED"
        assert {f"analyses/{name}.csv", f"analyses/{name}.png"} <= artifacts
    logged = client.get_metric_history(tracked.info.run_id, "intervene-random-test/accuracy")
    assert sorted((m.step, m.value) for m in logged) == [(point["groups"], point["accuracy"]) for point in curve]


def test_a_run_that_failed_with_nothing_saved_gives_way(cbm, data, tmp_path):
    arguments = ["train", "baseline", "--data", data, "--out", tmp_path, *toy.assignments({"checkpoint_seconds": 99})]
    assert cbm(*arguments, "optimizer.name=sgd", "optimizer.lr=1e20").returncode == 1
    assert cbm(*arguments).returncode == 0


def test_a_run_in_progress_is_not_joined(cbm, data, tmp_path):
    with FileLock(tmp_path / ".lock"):
        refused = cbm("train", "tram", "--data", data, "--out", tmp_path, *toy.assignments())
    assert refused.returncode == 2
    assert "Another process" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train jiont --data {data} --out {out}", "Did you mean 'joint'"),
        ("train mine.yaml --data {data} --out {out}", "no recipe file"),
        ("train tram --data {data} --out {out} epoch=1", "Did you mean 'epochs'"),
        ("train tram --data {out} --out {out}", "cbm pack"),
        ("train tram --data {data} --out {data}", "neither a run nor an empty folder"),
        ("train tram --data {data} --out az://bucket/run", "or an s3:// or gs:// URL"),
        ("train tram --data {data} --out {out} --workers 0", "at least 1"),
        ("train tram --data {data} --out {out} backbone.name=small-cnn select=rmse", "not measured"),
        ("evaluate {out}", "no trained model"),
        ("evaluate {run} --split tset", "Did you mean 'test'"),
        ("pack table {out}.csv --image a --label b --out {out}", "is not a file"),
        ("intervene {run} --policy best", "informative"),
        ("probe {out}", "there is no such folder"),
        ("probe 0123456789abcdef0123456789abcdef", "runs:/0123456789abcdef0123456789abcdef/model"),
        ("probe models:/birds", "models:/NAME/VERSION"),
        ("pack cub {data} --out {out}", "not laid out like CUB"),
        ("pack oai {data} --out {out}", "none of OAI's tables"),
        ("reproduce cbm-theroy --out {out}", "Did you mean 'cbm-theory'"),
        ("reproduce cbm-theory --out {out} trails=3", "Did you mean 'trials'"),
        ("reproduce tram-theory --out {out} n=5", "n must exceed"),
        ("reproduce cub-table --out {out}", "name it with --data"),
        ("reproduce tram-toy --data {data} --out {out}", "is a simulation"),
        ("reproduce oai-table --data {data} --out {out}", "with a real label"),
        ("reproduce cub-data-efficiency --data {data} --out {out} subset.per_class=2", "varies subset.per_class"),
        ("sweep distilation --data {data} --out {out}", "Did you mean 'distillation'"),
        ("sweep concept-weight --data {data} --out {run}", "results of another job"),
        ("sweep concept-weight --data {data} --out {out} --parallel 0", "at least 1"),
        ("sweep concept-weight --data {data} --out {out} backbone.name=small-cnn metric=rmse", "not measured"),
        ("compare {data}", "neither a training run nor a sweep"),
        ("compare {run} --baseline tram", "No run here matches --baseline tram"),
        ("compare {run} --format xlsx", "Unknown --format"),
        ("pack cifar10h {data} --out {out}", "has no cifar10h-raw.csv"),
        ("pack cifar10n {data} --out {out} --labels wrost", "Did you mean 'worst'"),
        ("train tram --data {data} --out {out} backbone.name=small-cnn privileged.columns=second", "mean 'seconds'"),
        ("audit {run} --out {out} --annotator seconds", "no categorical privileged column"),
        ("relabel {data} --out {out} --beta 0.1", "--beta needs --all-annotators"),
        ("relabel {data} --out {out} --random-share 1", "--random-share: Input should be less than 1"),
        ("relabel {data} --out {data} --random-weights", "already holds a data set"),
        ("pack imagenet {data} --out {out}", "no images in class folders"),
        ("pack imagenet-pi {run} --data {data} --out {out}", "1,000 classes in order"),
        ("pack webdataset pipe:cat --out {out}", "none is run"),
        ("ui {out}", "Train a run here first"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_writes_nothing(cbm, run, data, tmp_path, arguments, message):
    done = cbm(*(word.format(data=data, run=run, out=tmp_path / "out") for word in arguments.split()))
    assert done.returncode == 2
    assert done.stdout == ""
    assert list(tmp_path.iterdir()) == []
    assert message in done.stderr


@pytest.mark.parametrize(
    ("name", "settings", "rows"), [("tram-toy", ["noises=[0.1,1]", "epochs=1"], 2), ("tram-theory", [], 20)]
)
def test_the_tram_experiments_write_a_table_and_a_plot(cbm, tmp_path, name, settings, rows):
    assert "standard_error" in cbm("reproduce", name, "--out", tmp_path, "trials=3", *settings).stdout
    assert len((tmp_path / f"analyses/{name}.csv").read_text().splitlines()) == 1 + rows
    assert (tmp_path / f"analyses/{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", recipe_names())
def test_built_in_recipes_are_valid(name):
    assert load_config(name).method.name


@pytest.mark.full
def test_ui_serves_the_runs_on_loopback_and_ends_with_its_processes(run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = toy.command("ui", run.parent, "--port", port, "--no-browser")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as ui:
        try:
            assert any(f"http://127.0.0.1:{port}/cbm#/experiments/1/runs" in line for line in ui.stderr)
            url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=data"
            assert json.load(build_opener(ProxyHandler({})).open(url))["experiment"]["name"] == "data"
            children = psutil.Process(ui.pid).children(recursive=True)
            assert {s.laddr.ip for child in children for s in child.net_connections()} == {"127.0.0.1"}
        finally:
            ui.terminate()
    assert [child for child in psutil.wait_procs(children, timeout=15)[1] if child.status() != "zombie"] == []
