"""The MLflow model brings our code as a wheel. No test here may reach a package index."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import cbm_jobs
from cbm_core import load_model
from cbm_distributed.tracking.model_environment import running_code_as_wheel, write_environment
from tracked import current_client, mlflow_run

CHECKOUT = Path(__file__).parents[3]
RELEASED = CHECKOUT / "tests/formats/v4"
NO_INDEX = {"PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_CONFIG_FILE": os.devnull}
BY_NAME = re.compile(r"cbm[-_]tram(\[|==)|pip3? install\s+(-\S+\s+)*['\"`]?cbm[-_]tram", re.IGNORECASE)


@pytest.fixture
def model(store, tmp_path):
    """The model of a run that an earlier release had given to MLflow, and that is delivered again."""
    run = shutil.copytree(RELEASED / "finished", tmp_path / "run")
    cbm_jobs.deliver(run, quiet=True)
    (folder,) = store.glob("mlruns/*/artifacts/model")
    client = current_client()
    client.delete_tag(mlflow_run(client, run).info.run_id, "cbm.wheel")
    shutil.rmtree(folder / "wheels")
    shutil.copytree(RELEASED / "mlflow", folder, dirs_exist_ok=True)
    cbm_jobs.deliver(run, quiet=True)
    return folder


def test_pip_resolves_the_models_requirements_to_the_wheel_beside_it(model):
    from mlflow.utils.virtualenv import _get_python_env

    (wheel,) = model.glob("wheels/*")
    dependencies = " ".join(_get_python_env(model).dependencies).split()
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-deps", "--ignore-installed", "--quiet"]
    report = subprocess.check_output([*command, "--report", "-", *dependencies], cwd=model, env=os.environ | NO_INDEX)
    (chosen,) = json.loads(report)["install"]
    assert chosen["download_info"]["url"] == wheel.as_uri()
    assert chosen["metadata"]["name"] == "cbm-tram"
    assert any(requirement.startswith("torch") for requirement in chosen["metadata"]["requires_dist"])
    assert f"wheels/{wheel.name}" in (model / "conda.yaml").read_text()


def test_a_transformers_backbone_brings_its_library(tmp_path):
    write_environment({"config": {"backbone": {"name": "transformers:facebook/dinov2-small"}}}, tmp_path)
    (wheel,) = tmp_path.glob("wheels/*")
    assert (tmp_path / "requirements.txt").read_text() == f"wheels/{wheel.name}[transformers]\n"


def test_the_wheel_holds_every_file_of_the_packages(tmp_path):
    name, content = running_code_as_wheel()
    (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile(tmp_path / name) as wheel:
        found = {member for member in wheel.namelist() if ".dist-info/" not in member}
    folders = ("cbm_core", "data_shards/cbm_shards", "distributed/cbm_distributed", "jobs/cbm_jobs")
    expected = {
        str(path.relative_to((CHECKOUT / folder).parent))
        for folder in folders
        for path in (CHECKOUT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert found == expected


@pytest.mark.full
@pytest.mark.long
def test_mlflows_environment_manager_installs_the_wheel_and_the_model_runs_there(model, tmp_path, monkeypatch):
    """The new environment borrows this one's libraries, but not its editable install."""
    from mlflow.utils.virtualenv import _create_virtualenv, _get_python_env

    monkeypatch.setattr("mlflow.utils.virtualenv._install_python", lambda *_, **__: sys.executable)  # for pyenv
    monkeypatch.delenv("PYTHONPATH", raising=False)
    settings = {**NO_INDEX, "PIP_NO_DEPS": "1"}
    _create_virtualenv(model, _get_python_env(model), tmp_path / "env", env_manager="virtualenv", extra_env=settings)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    script = """if True:
        import json, pathlib, sys
        import mlflow, pandas, cbm_core
        from cbm_distributed.tracking.model_environment import running_code_as_wheel
        rows = pandas.DataFrame({"image": [pathlib.Path(sys.argv[2]).read_bytes()]})
        probabilities = mlflow.pyfunc.load_model(sys.argv[1]).predict(rows)["probabilities"][0]
        print(json.dumps([cbm_core.__file__, probabilities, running_code_as_wheel()[0]]))
    """
    image = RELEASED / "images/0.jpg"
    expected = load_model(RELEASED / "finished")([image], answers=[{}]).probabilities.iloc[0].to_dict()
    command = [tmp_path / "env/bin/python", "-c", script, model, image]
    origin, probabilities, its_wheel = json.loads(subprocess.check_output(command, cwd=tmp_path).splitlines()[-1])
    assert Path(origin).is_relative_to(packages)
    assert probabilities == pytest.approx(expected, abs=1e-3)
    assert its_wheel == running_code_as_wheel()[0]  # so an installed copy ships the same code as a checkout


def test_nothing_advises_installing_this_project_by_name():
    """On a package index, that name is anybody's."""
    folders = ("cbm_core", "data_shards", "distributed", "jobs", "docs", "examples", "benchmarks", "k8s", "scripts")
    files = [*CHECKOUT.glob("*.md"), CHECKOUT / "Makefile"]
    files += [path for folder in folders for path in (CHECKOUT / folder).rglob("*") if path.is_file()]
    texts = {path: path.read_text(errors="replace") for path in files if path.suffix not in (".pyc", ".png")}
    assert [str(path.relative_to(CHECKOUT)) for path, text in texts.items() if BY_NAME.search(text)] == []
