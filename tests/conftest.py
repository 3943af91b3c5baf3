import os
from pathlib import Path

import hypothesis
import pytest
import torch

import cbm_jobs
import drawn_birds
import toy
from cbm_core.plugins import registry
from cbm_distributed.tracking.sharing import SHARE_VARIABLE
from cbm_shards import Loader

os.environ["NO_GCE_CHECK"] = "true"  # Google's client reads it on import, and would ask a metadata address
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _private_machine(tmp_path_factory):
    """Even if the product's own guards broke, no test would reach a cluster, a server or a metadata address."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # with this file, Ray does not probe for its cloud
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")))
        patch.setenv("HOME", str(home))
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
        for name, value in {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(name, value)
        for name in ("RAY_ADDRESS", "MLFLOW_EXPERIMENT_NAME", "KUBERNETES_SERVICE_HOST"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_tracking(request):
    """Only the integration tests, those marked `tracked` and those that use `client` send their runs to MLflow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(SHARE_VARIABLE, raising=False)
        if not any(item.get_closest_marker("integration") for item in request.session.items):
            patch.setenv(SHARE_VARIABLE, "nothing")
        yield


@pytest.fixture(scope="module", autouse=True)
def _tracking_of_a_module(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("tracked"):
            patch.delenv(SHARE_VARIABLE, raising=False)
        yield


@pytest.fixture(autouse=True)
def _tracking_of_a_test(request, monkeypatch):
    if request.node.get_closest_marker("tracked") or "client" in request.fixturenames:
        monkeypatch.delenv(SHARE_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """49 training images in 5 shards, so that batches of 16 leave one over; 11 val and 13 test images."""
    return toy.packed(tmp_path_factory.mktemp("toy"), shard_images=10)


@pytest.fixture(scope="session")
def single_rows(tmp_path_factory):
    """The same with one annotation row for each image."""
    rows = list({row["image"]: row for row in toy.rich_rows()}.values())
    return toy.packed(tmp_path_factory.mktemp("single"), rows, **toy.ROLES)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Enough images to audit, to calibrate and to promise an accuracy: 150 in train, 120 in val and 60 in test."""
    rows = toy.colour_rows(150, 120, 60)
    return toy.packed(tmp_path_factory.mktemp("colours"), rows, split="split", concepts=["is_*"])


@pytest.fixture
def batch(data):
    return next(iter(Loader(data, batch_size=24, image_size=16)))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real images and labels, for the tests marked `full`."""
    folder = os.environ.get("CBM_TEST_DATA")
    if not folder:
        pytest.skip("set CBM_TEST_DATA to the folder that holds birds/, cifar10/ and imagenet/")
    return Path(folder).resolve()


@pytest.fixture
def client():
    from mlflow import MlflowClient

    return MlflowClient(os.environ["MLFLOW_TRACKING_URI"])


@pytest.fixture
def empty_registry(monkeypatch):
    """So that a test's plug-ins end with it."""
    monkeypatch.setattr(registry, "_registered", registered := {})
    return registered


@pytest.fixture(scope="session")
def birds_with_parts(tmp_path_factory):
    """A folder with the `source` of drawn birds, their `data` with ten clicked images, and a `run` on that."""
    folder = tmp_path_factory.mktemp("drawn")
    source = drawn_birds.write(folder / "source", counts=(12, 7, 9))
    drawn_birds.pack(source, folder / "data", drawn_birds.clicks(source), metadata="place")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CBM_MLFLOW_SHARE", "nothing")
        cbm_jobs.train(None, folder / "data", folder / "run", {**drawn_birds.SETTINGS, **toy.FP32}, quiet=True)
    return folder
