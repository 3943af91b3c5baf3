"""Ray's own autoscaler, whose nodes are processes on this machine. The head has no CPU, as on Kubernetes."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

from servers import HOST, free_ports, running

HEAD_ID = "f" * 51 + "00000"
CONFIG = {
    "cluster_name": "tests",
    "max_workers": 2,
    "idle_timeout_minutes": 10,
    "provider": {
        "type": "external",  # its own type needs a file that the wheel lacks
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
        "disable_node_updaters": True,
    },
    "head_node_type": "ray.head.default",
    "cluster_synced_files": [],
    "initialization_commands": [],
    "docker": {},
    **{key: {} for key in ("auth", "file_mounts")},
    **{f"{key}_commands": [] for key in ("setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")},
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 3, "GPU": 1, "object_store_memory": 2**27}, "node_config": {}, "max_workers": 2},
    },
}
SCRIPT = """
import threading
from cbm_core import UserError
from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.resources import Resources, resolve_resources

with ray_session(Resources(1, 1, 1)):
    from cbm_distributed.launch.capacity import await_workers, with_share_of_cpus
    from cbm_distributed.launch import capacity
    import ray

    capacity.SECONDS_FOR_THE_AUTOSCALER = 6  # this one checks every second
    try:
        await_workers(Resources(3, 1, 1), print)
    except UserError as error:
        print(error)
    print(with_share_of_cpus(resolve_resources(2, None, 1), 1, print))

    other_job = ray.util.placement_group([{"GPU": 1}])
    ray.get(other_job.ready())
    threading.Timer(9, ray.util.remove_placement_group, [other_job]).start()  # longer than those 6 seconds
    print("after the other job", await_workers(Resources(2, 1, 1), print))
    print("starts", await_workers(Resources(3, 1, 1, min_workers=1), print))
"""


def test_a_cluster_scales_from_zero_waits_for_other_jobs_and_refuses_what_is_beyond_it(tmp_path):
    port, dashboard_port = free_ports(2)
    (tmp_path / "autoscaling.json").write_text(
        json.dumps({**CONFIG, "provider": {**CONFIG["provider"], "gcs_address": f"{HOST}:{port}"}})
    )
    shared = {**os.environ, "RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_AUTH_MODE": "token"}
    shared |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_enable_autoscaler_v2": "1"}
    shared |= {"AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    of_head = {"RAY_FAKE_CLUSTER": "1", "RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
    script = Path(__file__).with_name("ray_node.py")
    head = [sys.executable, "-P", script, "head", tmp_path / "ready", HOST, port, dashboard_port]
    with running(
        [*head, tmp_path / "autoscaling.json"], tmp_path / "log", (tmp_path / "ready").exists, env=shared | of_head
    ):
        client = {**shared, "RAY_ADDRESS": f"{HOST}:{port}"}
        done = subprocess.run([sys.executable, "-c", SCRIPT], env=client, capture_output=True, text=True, timeout=200)
    said = done.stdout + done.stderr
    assert (
        "cannot supply 3 workers, each with 1 CPU and 1 GPU. It has 0 CPUs and 0 GPUs on 1 node, and is adding none.\n"
        in said
    )
    assert "2 workers, each with 3 CPUs and 1 GPU" in said, said
    assert "after the other job 2" in said, said
    assert "room for 2 of the 3 workers" in said, said
    assert "starts 2" in said, said
