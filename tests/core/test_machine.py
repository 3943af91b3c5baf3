"""A container's limits on cores and memory, with folders that imitate control groups, and the choice of precision."""

import os

import psutil
import pytest
import torch

from cbm_core import machine
from cbm_core.models import precision
from cbm_distributed.launch import resources

GB = 10**9
V1 = "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n1:name=systemd:/docker/abc\n"


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """A function that writes the control groups' files for a machine with 64 cores."""

    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if name != "membership" else text)

    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return lay_out


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 64),
        ("0::/\n", {"cpu.max": "350000 100000"}, 3),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1),
        ("0::/\n", {"cpu.max": "9600000 100000"}, 64),
        ("0::/job/step\n", {"job/cpu.max": "400000 50000", "job/step/cpu.max": "max 100000"}, 8),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),  # it sees only its own group
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": -1, "cpu/docker/abc/cpu.cfs_period_us": 100000}, 64),
        ("", {}, 64),
    ],
)
def test_cores(groups, membership, files, cores):
    groups(membership, files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize("version", [1, 2])
def test_memory_is_the_limit_less_what_is_used_and_is_not_cache(groups, version):
    if version == 1:
        stat = f"inactive_file 0\ntotal_inactive_file {GB // 10}\ntotal_active_file {GB // 20}"
        files = {"limit_in_bytes": GB, "usage_in_bytes": 9 * GB // 10, "stat": stat}
        groups(V1, {f"memory/memory.{name}": value for name, value in files.items()})
    else:
        stat = f"anon 5\ninactive_file {GB // 10}\nactive_file {GB // 20}"
        groups("0::/\n", {"memory.max": GB, "memory.current": 9 * GB // 10, "memory.stat": stat})
    assert machine.free_memory() == GB // 4


def test_without_a_limit_memory_is_the_hosts(groups):
    groups("0::/\n", {"memory.max": "max", "memory.current": 5})
    assert machine.free_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.3)


@pytest.mark.parametrize(("asked", "cores"), [("3", 3), ("2,1", 2), ("100", 32), ("", 32), ("0", 32)])
def test_omp_num_threads_limits_a_cpu_worker_unless_cores_are_named(groups, monkeypatch, asked, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert resources.resolve_resources(2, None, 0).cpus_per_worker == cores
    assert resources.resolve_slots(2, None, 1, None, 0).each.cpus_per_worker == cores
    assert resources.resolve_resources(2, 7, 0).cpus_per_worker == 7
    monkeypatch.setattr("cbm_core.gpus._build_supports_gpu", lambda index: True)
    assert resources.resolve_resources(2, None, 1).cpus_per_worker == 32  # a GPU worker's cores are for decoding


def test_openmp_is_told_of_a_quota_and_the_users_own_settings_stay(groups):
    groups("0::/\n", {"cpu.max": "400000 100000"})
    machine.configure_openmp(unset := {})
    assert unset == {"OMP_NUM_THREADS": "4", **machine.BRIEF_SPINNING}
    machine.configure_openmp(users_choice := {"OMP_NUM_THREADS": "9", "OMP_WAIT_POLICY": "ACTIVE"})
    assert users_choice == {"OMP_NUM_THREADS": "9", "OMP_WAIT_POLICY": "ACTIVE"}


@pytest.mark.parametrize("has_bf16", [False, True])
def test_only_fastest_depends_on_the_cpu(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    found = [precision.resolved_precision(name, torch.device("cpu")) for name in ("fastest", "auto", "bf16", "fp32")]
    assert found == ["bf16" if has_bf16 else "fp32", "fp32", "bf16", "fp32"]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 1), ["fp32", "fp32"]), ((7, 5), ["fp16", "fp32"]), ((8, 0), ["bf16", "bf16"])],
    ids=["P4", "T4", "A100"],
)
def test_a_gpu_without_bf16_is_fastest_in_fp16(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: capability >= (8, 0))
    assert [precision.resolved_precision(name, torch.device("cuda")) for name in ("fastest", "auto")] == expected
