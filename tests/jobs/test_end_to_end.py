"""The documented results, through the installed command."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import cbm_jobs
import toy

pytestmark = pytest.mark.full
CHECKOUT = Path(__file__).parents[2]
FROZEN = ["backbone.name=resnet18.a1_in1k", "backbone.frozen=true", "image_size=224", "augment=none"]


def cbm_json(*arguments):
    done = toy.cbm(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def birds(real_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed") / "birds"
    roles = ["--image", "image", "--label", "species", "--split", "split", "--concepts", "has_*"]
    cbm_json("pack", "table", real_data / "birds/labels.csv", *roles, "--out", out)
    return out


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("stages")


@pytest.mark.long
def test_joint_on_frozen_features_of_the_birds(birds, store, tmp_path):
    arguments = ["--data", birds, "--out", tmp_path, "--stages", store, "--workers", 2, "--gpus-per-worker", 0]
    arguments += [*FROZEN, "method.concept_weight=0.1"]
    test = cbm_json("train", "joint", *arguments)["test"]
    assert test["count"] == 2903
    assert test["accuracy"] >= 0.79
    assert test["concept_error"] <= 0.17


@pytest.mark.long
def test_privileged_information_on_simulated_annotators(real_data, tmp_path):
    table, data = real_data / "cifar10/simulated-annotators.csv", tmp_path / "data"
    roles = ["--image", "image", "--label", "label", "--split", "split", "--privileged", "annotator"]
    cbm_json("pack", "table", table, *roles, "--out", data)
    settings = ["--data", data, "backbone.name=small-cnn", "image_size=32", "precision=fp32", "epochs=10"]
    baseline, tram, dual = (
        cbm_json("train", name, "--out", tmp_path / name, *settings)["test"]["accuracy"]
        for name in ("baseline", "tram", "pi-dual")
    )
    # The documented means are 0.459, 0.514 and 0.547. Half of each gain would give 0.487 and 0.503.
    assert baseline <= 0.48
    assert tram >= 0.50
    assert dual >= 0.53

    annotators = cbm_json("audit", tmp_path / "tram", "--out", tmp_path / "audit.csv")["annotators"]
    rows = pd.read_csv(tmp_path / "audit.csv").merge(pd.read_csv(table))
    is_wrong = rows["label"] != rows["true_label"]
    assert roc_auc_score(is_wrong, rows["score"]) >= 0.93
    assert {row["annotator"] for row in annotators[10:]} == set(rows["annotator"][is_wrong])
    assert rows["score"].sum() == pytest.approx(is_wrong.sum(), rel=0.2)


@pytest.mark.tracked
def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    """The new environment borrows this one's libraries, but not its editable install."""
    venv.create(tmp_path / "env", with_pip=False)
    python = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT], check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    installed = {path.name for path in packages.iterdir() if not path.name.endswith(".dist-info")}
    assert installed == {"cbm_core", "cbm_shards", "cbm_distributed", "cbm_jobs"}  # Dask owns `distributed`
    assert all((packages / "cbm_jobs" / name).is_file() for name in ("grids/cub.yaml", "cluster/raycluster.yaml"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    demo = [tmp_path / "env/bin/cbm", "demo", "--json"]
    results = json.loads(subprocess.check_output(demo, cwd=tmp_path, env=environment, timeout=900))
    accuracy = {name: metrics["test"]["accuracy"] for name, metrics in results.items()}
    assert min(accuracy["joint"], accuracy["tram"]) >= accuracy["baseline"] + 0.05
    assert results["joint"]["after_answers"]["evidence"] >= accuracy["joint"] + 0.02
    assert (tmp_path / "cbm-demo/mlflow.db").is_file()


@pytest.mark.long
def test_interventions_on_the_birds(birds, store, tmp_path):
    def curve(name, policy):
        return [point["accuracy"] for point in cbm_json("intervene", tmp_path / name, "--policy", policy)["curve"]]

    tests = {
        name: cbm_json("train", name, "--data", birds, "--out", tmp_path / name, "--stages", store, *FROZEN, *more)[
            "test"
        ]
        for name, more in {"sequential": [], "independent": [], "joint": ["method.concept_weight=0.01"]}.items()
    }
    assert tests["sequential"]["accuracy"] >= 0.78
    assert tests["sequential"]["concept_error"] <= 0.145
    at_random = curve("sequential", "random")
    assert 0.93 <= at_random[7] < curve("sequential", "uncertain")[7]
    assert min(at_random[28], curve("independent", "uncertain")[28]) >= 0.99
    joint = cbm_json("intervene", tmp_path / "joint")
    assert bool(joint["warning"]) == (min(p["accuracy"] for p in joint["curve"]) < tests["joint"]["accuracy"] - 0.005)


@pytest.mark.long
def test_a_model_of_20_birds_continued_on_25_beats_one_from_the_backbone(real_data, tmp_path):
    frame = pd.read_csv(real_data / "birds/labels.csv")
    species = frame["species"].drop_duplicates().sample(25, random_state=0)
    roles = {"image": "image", "label": "species", "split": "split", "concepts": "has_*"}
    for count in (20, 25):
        table = frame[frame["species"].isin(species[:count])]
        cbm_jobs.pack_table(table, tmp_path / str(count), root=real_data / "birds", **roles, quiet=True)

    def accuracy(count, name, **settings):
        settings |= {"backbone.frozen": True, "augment": "none", "batch_size": 16, "method.concept_weight": 0.01}
        metrics = cbm_jobs.train("joint", tmp_path / str(count), tmp_path / name, settings, stages=tmp_path / "stages")
        print(name, metrics["test"])
        return metrics["test"]["accuracy"]

    accuracy(20, "first", epochs=30)
    assert accuracy(25, "continued", epochs=3, init_from=tmp_path / "first") > accuracy(25, "afresh", epochs=3)


@pytest.mark.full
@pytest.mark.parametrize("share", [0.1, pytest.param(1, marks=pytest.mark.long)])
def test_the_audit_counts_and_finds_real_peoples_wrong_labels(real_data, tmp_path, share):
    table = pd.read_csv(real_data / "cifar100n/labels.csv").query("split == 'train'").sample(frac=share, random_state=0)
    roles = {"image": "image", "label": "label", "split": "split", "privileged": "annotator"}
    cbm_jobs.pack_table(table, tmp_path / "data", root=real_data / "cifar100n", **roles, quiet=True)
    settings = {
        "backbone.name": "resnet18.a1_in1k",
        "backbone.frozen": True,
        "augment": "none",
        "image_size": 112,
        "epochs": 1,
    }
    toy.train_here(toy.config(settings=settings | {"checkpoint_seconds": 60}), tmp_path / "data", tmp_path / "run")
    result = cbm_jobs.audit(tmp_path / "run", tmp_path / "audit.csv", data=tmp_path / "data", quiet=True)
    rows = pd.read_csv(tmp_path / "audit.csv").merge(table)
    is_wrong = rows["label"] != rows["true_label"]
    assert result["wrong"] == pytest.approx(is_wrong.sum(), rel=0.2)
    assert roc_auc_score(is_wrong, rows["score"]) >= (0.9 if share == 1 else 0.84)


@pytest.mark.long
def test_the_birds_from_folders_with_a_class_table_or_few_answers(real_data, store, tmp_path):
    table = pd.read_csv(real_data / "birds/labels.csv")
    names = table["split"] + "/" + table["species"] + "/" + table["image"].str.rpartition("/")[2]
    for name, image in zip(names, table["image"], strict=True):
        (tmp_path / "birds" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "birds" / name).symlink_to(real_data / "birds" / image)
    classes, answers = (
        table.drop(columns=["image", "split"]),
        table.assign(image=names).drop(columns=["species", "split"]),
    )
    is_test = table["split"] == "test"
    tables = {
        "classes": {"class_concepts": classes.drop_duplicates()},
        "few": {"image_concepts": pd.concat([answers[~is_test].sample(frac=0.05, random_state=0), answers[is_test]])},
    }
    for name, concepts in tables.items():
        cbm_jobs.pack_folder(tmp_path / "birds", tmp_path / name, **concepts, quiet=True)

    def trained(data, *more):
        arguments = ["--data", tmp_path / data, "--out", tmp_path / f"{data}{len(more)}", "--stages", store]
        return cbm_json("train", "sequential", *arguments, *FROZEN, *more)["test"]

    assert trained("classes")["accuracy"] >= 0.78
    assert trained("classes", "method.concepts_per_class=5")["accuracy"] >= 0.72
    assert trained("few")["concept_auc"] >= 0.79
