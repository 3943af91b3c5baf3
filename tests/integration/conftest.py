import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

import cbm_jobs
import toy
from cbm_core.storage.files import to_location
from cbm_jobs import cli
from disturbed import SETTINGS
from ray_cluster import RayCluster
from servers import HOST, Gate, answers, free_ports, mlflow_command, program, running, seaweedfs, skip_or_fail
from tracked import wait_for


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="package")
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
            patch.delenv(name)
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("CBM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NO_PROXY", HOST)
        yield patch


@pytest.fixture(scope="package")
def s3(environment, tmp_path_factory):
    """The gate to a SeaweedFS that has the bucket `lab`."""
    with seaweedfs(tmp_path_factory.mktemp("seaweed"), environment.setenv) as gate:
        yield gate


@pytest.fixture(scope="package")
def gs(environment, tmp_path_factory):
    """The gate to an emulator of Google Cloud Storage."""
    (port,) = free_ports(1)
    gate = Gate(port)
    script = [sys.executable, "-P", Path(__file__).with_name("gcs_server.py"), port]
    environment.setenv("STORAGE_EMULATOR_HOST", gate.url)
    with running(script, tmp_path_factory.mktemp("gcs") / "log", lambda: answers(gate.url)):
        yield gate


@pytest.fixture(scope="package")
def mlflow(environment, tmp_path_factory):
    """The gate to an MLflow server on PostgreSQL, started with the manifest's arguments."""
    folder = tmp_path_factory.mktemp("mlflow")
    password = secrets.token_hex(12)
    database_port, port = free_ports(2)
    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        user = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses root
        Path(home, "password").write_text(password)
        if user:
            shutil.chown(home, "nobody")
        initial = [program("initdb"), f"{home}/data", "--username=mlflow", "--auth=scram-sha-256", "--no-sync"]
        subprocess.run([*initial, f"--pwfile={home}/password"], check=True, capture_output=True, cwd=home, **user)
        server = [program("postgres"), "-D", f"{home}/data", "-h", HOST, "-p", database_port, "-k", home, "-F"]
        create = [program("createdb"), "-h", HOST, "-p", str(database_port), "-U", "mlflow", "mlflow"]

        def is_created():
            return not subprocess.run(
                create, env={**os.environ, "PGPASSWORD": password}, capture_output=True
            ).returncode

        stack.enter_context(running(server, folder / "postgres.log", is_created, cwd=home, **user))
        arguments, variables = mlflow_command(
            LISTEN_ADDRESS=HOST,
            PORT=port,
            DATABASE_ADDRESS=f"{HOST}:{database_port}",
            ARTIFACTS=folder / "artifacts",
            PGPASSWORD=password,
        )
        gate = Gate(port)
        server_variables = {**os.environ, **variables}
        stack.enter_context(
            running(arguments, folder / "log", lambda: answers(f"{gate.url}/health"), env=server_variables, cwd=folder)
        )
        environment.setenv("MLFLOW_TRACKING_URI", gate.url)
        yield gate


@pytest.fixture
def client(mlflow):
    from mlflow import MlflowClient

    return MlflowClient(f"http://{HOST}:{mlflow.port}")


@pytest.fixture(scope="package")
def remote_data(s3, data):
    """A copy of `data`, in its five training shards."""
    for path in (path for path in data.rglob("*") if path.is_file()):
        (to_location("s3://lab/data") / path.relative_to(data).as_posix()).upload(path)
    assert (
        cbm_jobs.inspect("s3://lab/data", verify=True, quiet=True)["fingerprint"]
        == cbm_jobs.inspect(data)["fingerprint"]
    )
    return "s3://lab/data"


@pytest.fixture
def cbm_here(capsys):
    """Runs `cbm` in this process, which saves importing PyTorch each time."""

    def run(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(signal, "signal", lambda *_: None)
            patch.setattr(sys, "argv", ["cbm", *map(str, arguments)])
            with pytest.raises(SystemExit) as end:
                cli.main()
        return subprocess.CompletedProcess(arguments, end.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def out(s3):
    return to_location(f"s3://lab/runs/{uuid.uuid4().hex[:8]}")


@pytest.fixture(scope="package")
def undisturbed(data, tmp_path_factory):
    """The weights of the run in disturbed.py, when nothing goes wrong."""
    run = tmp_path_factory.mktemp("undisturbed")
    toy.train_here(toy.config("tram", {**SETTINGS, "checkpoint_seconds": 60}), data, run)
    return toy.weights(run)


@pytest.fixture(scope="package")
def ray_head(environment, s3, mlflow, tmp_path_factory):
    """A cluster whose head is up, with token authentication and the Jobs API."""
    environment.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
    with ExitStack() as stack:
        yield RayCluster(stack, tmp_path_factory.mktemp("cluster"), s3, mlflow)


@pytest.fixture
def two_nodes(ray_head):
    """The cluster with a second node. That node is replaced if a test has taken it away."""
    if len(ray_head.nodes) == 1:
        ray_head.add_node()
    return ray_head


@pytest.fixture(scope="package")
def kubernetes(environment, tmp_path_factory):
    """A real API server with KubeRay's CRDs. Its `call` runs kubectl."""
    schemas = os.environ.get("CBM_KUBERAY_CRDS") or skip_or_fail("set CBM_KUBERAY_CRDS to the folder of KubeRay's CRDs")
    folder = tmp_path_factory.mktemp("kube")
    token = secrets.token_hex(12)
    key = folder / "key.pem"
    store_port, peer_port, port = free_ports(3)
    store = f"http://{HOST}:{store_port}"
    peer = f"http://{HOST}:{peer_port}"
    subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},tests,tests,system:masters\n")
    cluster = {"server": f"https://{HOST}:{port}", "insecure-skip-tls-verify": True}
    config = {
        "current-context": "tests",
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
    }
    config |= {
        "clusters": [{"name": "tests", "cluster": cluster}],
        "users": [{"name": "tests", "user": {"token": token}}],
    }
    (folder / "config").write_text(json.dumps(config))
    etcd = [program("etcd"), f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--listen-peer-urls={peer}"]
    etcd += [f"--advertise-client-urls={store}", "--unsafe-no-fsync"]
    server = [program("kube-apiserver"), f"--etcd-servers={store}", f"--cert-dir={folder}", f"--secure-port={port}"]
    server += [f"--bind-address={HOST}", f"--advertise-address={HOST}", "--endpoint-reconciler-type=none"]
    server += [f"--token-auth-file={folder}/tokens", "--service-cluster-ip-range=10.0.0.0/24"]
    server += [f"--service-account-{flag}={key}" for flag in ("key-file", "signing-key-file")]
    server += ["--service-account-issuer=tests", "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition"]
    common = [program("kubectl"), f"--kubeconfig={folder}/config", f"--cache-dir={folder}/cache"]

    def call(*arguments, text=None):
        return subprocess.run([*common, *arguments], input=text, capture_output=True, text=True, timeout=120)

    with (
        running(etcd, folder / "etcd.log", lambda: answers(f"{store}/health")),
        running(server, folder / "log", lambda: not call("get", "--raw=/readyz").returncode),
    ):
        assert not call("apply", "--server-side", "-f", str(Path(schemas).resolve())).returncode
        wait_for(lambda: not call("get", "rayjobs,rayclusters").returncode, pause=0.5)
        call("create", "namespace", "cbm")
        call("label", "namespace", "cbm", "pod-security.kubernetes.io/enforce=restricted")
        yield SimpleNamespace(
            call=call, config=folder / "config", port=port, token=token, certificate=folder / "apiserver.crt"
        )


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("CBM_BROWSER") or shutil.which("chromium") or skip_or_fail("chromium is not installed")
    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=offline)


@pytest.fixture
def page(browser):
    """A new tab. The test fails if its script raises, if it makes a request, or if a script in the data is run."""
    page = browser.new_page()
    faults = []
    page.on("pageerror", faults.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or faults.append(request.url)
    )
    yield page
    assert not faults
    assert page.evaluate("window.ran") is None
    page.close()
