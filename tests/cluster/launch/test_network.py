"""Which interface the workers use, and what is said of dead nodes. tests/integration has real hosts."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest

from cbm_distributed.launch.environment import temporary_environment
from servers import HOST, free_ports

VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@pytest.mark.parametrize(
    ("variables", "nccl_file", "expected"),
    [
        ({}, "#NCCL_SOCKET_IFNAME=ib0\n", ("eth1", "=eth1")),
        ({"GLOO_SOCKET_IFNAME": "ib1", "NCCL_SOCKET_IFNAME": "ib"}, "", ("ib1", "ib")),
        ({}, "NCCL_DEBUG=INFO\nNCCL_SOCKET_IFNAME=ib0\n", ("eth1", None)),
    ],
)
def test_the_nodes_interface_is_used_unless_the_user_chose_one(monkeypatch, tmp_path, variables, nccl_file, expected):
    from cbm_distributed.launch.process_groups import use_network_of

    addresses = {"lo": HOST, "cni0": "198.51.100.1", "eth1": "192.0.2.2", "eth10": "192.0.2.22"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    (tmp_path / "nccl.conf").write_text(nccl_file)
    with temporary_environment({**dict.fromkeys(VARIABLES), **variables, "NCCL_CONF_FILE": f"{tmp_path}/nccl.conf"}):
        use_network_of("192.0.2.2")
        assert tuple(map(os.environ.get, VARIABLES)) == expected


def test_a_node_is_dead_if_ray_says_so_or_it_does_not_answer(monkeypatch):
    import ray

    from cbm_distributed.launch.dead_nodes import describe_dead_nodes

    with socket.create_server((HOST, 0)) as listener:
        (closed_port,) = free_ports(1)
        port = listener.getsockname()[1]
        states = {"sound": (True, port), "marked": (False, port), "silent": (True, closed_port)}
        nodes = [
            {"NodeID": name, "NodeManagerHostname": name, "Alive": is_alive}
            | {"NodeManagerAddress": HOST, "NodeManagerPort": port}
            for name, (is_alive, port) in states.items()
        ]
        monkeypatch.setattr(ray, "nodes", lambda: nodes)
        assert describe_dead_nodes(["sound"]) == ""
        assert describe_dead_nodes(["sound", "silent"]).startswith("The node silent (127.0.0.1) is dead")
        assert describe_dead_nodes(states).startswith("The nodes marked (127.0.0.1), silent (127.0.0.1) are dead")
