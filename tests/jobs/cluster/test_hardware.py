import subprocess
import sys

import pytest
import torch

from cbm_jobs.cluster import hardware_checks as hardware
from servers import IN_A_MOUNT_NAMESPACE


@pytest.mark.parametrize(("cores", "status"), [(10, "warning"), (11, "ok")])
def test_a_gpu_needs_its_decoders_and_a_quarter_of_its_cores_free(cores, status):
    verdict = hardware.compare_cores_with_need(cores, per_core=600, per_gpu=4700)  # 8 decoders, and 11 × 3 // 4 = 8
    assert verdict.status == status
    assert "needs 11." in verdict.detail


def test_speeds_are_measured(data, monkeypatch):
    monkeypatch.setattr(hardware, "SECONDS_TO_MEASURE", 0.1)
    monkeypatch.setattr(hardware, "IMAGE_SIZE", 32)
    assert min(hardware.loading_speed(data), hardware.training_speed(torch.device("cpu"), "test_resnet")) > 1


@pytest.mark.integration
def test_dockers_shared_memory_is_too_small_for_several_gpus():
    script = "from cbm_jobs.cluster.hardware_checks import check_shared_memory as s; print(s(1).status, *s(2))"
    small = [*IN_A_MOUNT_NAMESPACE, "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && "$@"', "sh"]
    said = subprocess.check_output([*small, sys.executable, "-c", script], text=True)
    assert said.startswith("warning failed /dev/shm holds 64 MiB.")
