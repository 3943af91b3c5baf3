"""`ray_node.py head|worker READY_FILE ADDRESS PORT DASHBOARD_PORT [AUTOSCALING_CONFIG]`

A node at ADDRESS. `ray start` would load the module that asks clouds' metadata addresses, and refuses loopback.
"""

import os
import socket
import sys
import time
from pathlib import Path

from ray._private import ray_constants, services
from ray._private.node import Node
from ray._private.parameter import RayParams

role = sys.argv[1]
ready = Path(sys.argv[2])
address = sys.argv[3]
port, dashboard_port = map(int, sys.argv[4:6])
start_process = services.start_ray_process


def without_usage_module(command, process_type, *arguments, **keywords):
    if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
        command = [*command, "--modules-to-load=JobHead,NodeHead,StateHead"]
    return start_process(command, process_type, *arguments, **keywords)


services.start_ray_process = without_usage_module
options = (
    {
        "gcs_server_port": port,
        "include_dashboard": True,
        "dashboard_host": "127.0.0.1",
        "dashboard_port": dashboard_port,
    }
    if role == "head"
    else {"gcs_address": os.environ["RAY_ADDRESS"]}
)
with socket.create_server(("127.0.0.1", 0)) as free:
    agent_port = free.getsockname()[1]
ports = {"dashboard_agent_listen_port": agent_port, "min_worker_port": 0, "max_worker_port": 0}
options |= {"num_cpus": 0, "autoscaling_config": sys.argv[6]} if sys.argv[6:] else {"num_cpus": 1}
options["node_ip_address"] = address
node = Node(
    RayParams(num_gpus=int(os.environ.get("NODE_GPUS", 0)), object_store_memory=2**27, **ports, **options),
    head=role == "head",
)
ready.write_text(node.node_id)
while True:
    time.sleep(60)
