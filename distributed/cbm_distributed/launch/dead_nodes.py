"""Finds and names the nodes that have died, so that a user need not read Ray's own logs."""

import socket
from collections.abc import Collection
from typing import Any

import ray

SECONDS_TO_ANSWER = 5


def describe_dead_nodes(ids: Collection[str]) -> str:
    """Return a sentence that names the dead nodes among those with these `ids`, or "" if they are all alive."""
    dead = [node for node in ray.nodes() if node["NodeID"] in ids and not (node["Alive"] and _answers(node))]
    names = ", ".join(sorted(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node in dead))
    if len(dead) > 1:
        return f"The nodes {names} are dead, or cut off from the network."
    return f"The node {names} is dead, or cut off from the network." if dead else ""


def _answers(node: dict[str, Any]) -> bool:
    """Return whether Ray on `node` accepts a connection. A job may fail some seconds before Ray marks its node dead."""
    try:
        with socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), SECONDS_TO_ANSWER):
            return True
    except OSError:
        return False
