"""Starts real servers on loopback, and cuts them off at will."""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from tracked import wait_for

HOST = "127.0.0.1"
IN_A_MOUNT_NAMESPACE = ["unshare", "--map-root-user", "--mount"]
K8S = Path(__file__).parents[1] / "k8s"


def skip_or_fail(reason):
    """Skip the test for this `reason`, or fail it if CBM_REQUIRE_PROGRAMS is set."""
    (pytest.fail if os.environ.get("CBM_REQUIRE_PROGRAMS") else pytest.skip)(reason)


def require_mount_namespaces():
    """Skip the test unless it can mount a file system that only its own child processes see."""
    if subprocess.run([*IN_A_MOUNT_NAMESPACE, "true"], capture_output=True).returncode:
        skip_or_fail("unshare cannot make a mount namespace")


def program(name):
    """Return the path of the program called `name`. Skip the test if it is not installed."""
    return shutil.which(name) or skip_or_fail(f"{name} is not installed")


def free_ports(count):
    """Return `count` different ports on which nothing listens."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def answers(url, **options):
    """Return whether a GET of `url` succeeds."""
    with suppress(requests.RequestException):
        return requests.get(url, timeout=5, **options).ok


@contextmanager
def running(arguments, log, is_ready, **options):
    """Start a server, and yield its process once `is_ready()`. It and all its children are killed after the block."""
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, arguments)), stdout=file, stderr=file, start_new_session=True, **options
        )
    try:
        wait_for(lambda: process.poll() is not None or is_ready(), 180, pause=0.3)
        assert process.poll() is None, log.read_text()[-3000:]
        yield process
    finally:
        descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for descendant in descendants:  # Ray gives some of them groups of their own
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        process.wait()


@contextmanager
def seaweedfs(folder, set_variable):
    """Start an S3 server with the bucket `lab` in `folder`, and yield its `Gate`. `set_variable` sets AWS_*."""
    import boto3

    key = "tests"
    secret = secrets.token_hex(12)
    identity = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    arguments = [program("weed"), "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}", "-s3"]
    arguments += [f"-s3.config={folder}/s3.json", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
    arguments += [
        "-volume.max=40",
        "-s3.port.iceberg=0",
        *(f"-{n}={port}" for n, port in zip(names, ports, strict=True)),
    ]
    gate = Gate(ports[0])
    settings = {
        "ENDPOINT_URL": gate.url,
        "ACCESS_KEY_ID": key,
        "SECRET_ACCESS_KEY": secret,
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        set_variable(f"AWS_{name}", value)
    with running(arguments, folder / "log", lambda: answers(f"{gate.url}/healthz"), cwd=folder):
        boto3.Session().client("s3").create_bucket(Bucket="lab")
        yield gate


def overlay(name):
    """Return the manifests that kustomize builds from the overlay called `name`."""
    return subprocess.check_output([program("kustomize"), "build", K8S / "overlays" / name], text=True)


def mlflow_command(**replaced):
    """Return the MLflow server's command and environment from the manifest, with some variables `replaced`.

    Variables in the command are expanded as Kubernetes does.
    """
    deployment = next(yaml.safe_load_all((K8S / "base/mlflow.yaml").read_text()))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    variables = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert replaced.keys() <= variables.keys()
    variables |= {name: str(value) for name, value in replaced.items()}
    words = [*container["command"], *container["args"]]
    return [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word) for word in words], variables


class Gate:
    """A port that passes connections on to a server, unless it is shut. It can break one, or hold bytes back.

    `new_socket` makes the sockets that connect to the server, which may be in another network namespace.
    """

    def __init__(self, port, new_socket=socket.socket):
        self.port = port  # the server's
        self._new_socket = new_socket
        listener = socket.create_server((HOST, 0), backlog=128)
        self.url = f"http://{HOST}:{listener.getsockname()[1]}"
        self._open = set()
        self.is_shut = False
        self.turned_away = 0  # connections, since it was last shut
        self.carried = 0  # bytes
        self.breaks_at = None  # one connection is cut when `carried` passes this
        self.holds = lambda chunk: 0  # the seconds by which to delay a chunk
        self.accept_from(listener)

    def accept_from(self, listener):
        """Pass on the connections that arrive at the socket `listener`."""
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    @contextmanager
    def shut(self):
        """Cut all connections, and refuse new ones during the block."""
        self.is_shut = True
        self.turned_away = 0
        for connection in list(self._open):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        try:
            yield
        finally:
            self.is_shut = False

    def _accept(self, listener):
        while True:
            near = listener.accept()[0]
            if self.is_shut:
                self.turned_away += 1
                near.close()
                continue
            far = self._new_socket()
            if far.connect_ex((HOST, self.port)):
                near.close()
                far.close()
                continue
            with suppress(OSError):
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target):
        self._open.add(source)
        with suppress(OSError):
            while chunk := source.recv(2**18):
                self.carried += len(chunk)
                if self.breaks_at and self.carried > self.breaks_at:
                    self.breaks_at = None
                    source.shutdown(socket.SHUT_RDWR)
                    break
                time.sleep(self.holds(chunk))
                target.sendall(chunk)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        self._open.discard(source)
        source.close()
