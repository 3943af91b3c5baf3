"""A Ray cluster in which each node is a host of its own. Nothing tells gloo or NCCL which network to use."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import requests

from hosts import WITH_OWN_PROCESSES, Network, entering
from servers import Gate, answers, running
from tracked import wait_for

NODE_SCRIPT = Path(__file__).parent / "integration/ray_node.py"
PORT = 6379
DASHBOARD_PORT = 8265
NOT_INHERITED = ("_SOCKET_IFNAME", "_PROXY", "RAY_TMPDIR")
SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # each node is given its address, so Ray need not look for a route out
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "50",
    "RAY_worker_niceness": "0",
    "HF_HUB_OFFLINE": "1",
    # With these, Ray notices a node's death in about ten seconds, and not in a minute.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "4",
}


class RayCluster:
    """Starts with only its head. Each node has one CPU, and reaches the gates `s3` and `mlflow`.

    Attributes:
        address: The URL of the dashboard, which is forwarded to this machine's loopback.
        nodes: The live nodes, the head first.
    """

    def __init__(self, stack, folder, s3, mlflow):
        self._stack = stack
        self._folder = folder
        self._started = 0
        self.nodes = []
        self.network = Network(stack, ["s3", "mlflow"])
        for gate in (s3, mlflow):
            gate.accept_from(self.network.listen(gate.port))
        self._variables = {
            **{name: value for name, value in os.environ.items() if not name.upper().endswith(NOT_INHERITED)},
            **SETTINGS,
            "AWS_ENDPOINT_URL": f"http://s3:{s3.port}",
            "MLFLOW_TRACKING_URI": f"http://mlflow:{mlflow.port}",
            "TMPDIR": self.network.temporary_folder,
        }
        self._headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        self.head = self.add_node()
        self.address = Gate(DASHBOARD_PORT, self.head.host.new_socket).url
        wait_for(lambda: answers(f"{self.address}/api/jobs/", headers=self._headers), pause=0.3)

    def add_node(self, prefix=(), variables=()):
        """Start a node on a new host, and return it. `prefix` is a command that wraps the node's own."""
        role = "worker" if self.nodes else "head"
        name = f"{role}-{self._started}"
        self._started += 1
        (folder := self._folder / name).mkdir()
        host = self.network.add_host(name, folder)
        self._variables.setdefault("RAY_ADDRESS", f"{host.address}:{PORT}")
        node = SimpleNamespace(host=host, cache=folder / "cache", stack=self._stack.enter_context(ExitStack()))
        in_folder = ["env", f"--chdir={folder}"]
        node.variables = {**self._variables, "CBM_CACHE_DIR": str(node.cache), **dict(variables)}
        ready = folder / "ready"
        script = [sys.executable, "-P", NODE_SCRIPT, role, ready, host.address, PORT, DASHBOARD_PORT]
        # Ray gives a job the address of any Ray whose processes it sees.
        command = [*host.enter, *WITH_OWN_PROCESSES, *in_folder, *prefix, *script]
        unshare = node.stack.enter_context(running(command, folder / "log", ready.exists, env=node.variables))
        (init,) = psutil.Process(unshare.pid).children()
        node.process = next(child for child in init.children() if str(NODE_SCRIPT) in child.cmdline())
        node.enter = [*entering(init.pid), "--pid", *in_folder]
        node.id = wait_for(ready.read_text)
        self.nodes.append(node)
        return node

    def take_away(self, node):
        """Kill what is left of a node, and wait until Ray knows."""
        self.nodes.remove(node)
        node.stack.close()
        url = f"{self.address}/api/v0/nodes?filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
        wait_for(lambda: node.id not in requests.get(url, headers=self._headers).text, pause=0.3)
