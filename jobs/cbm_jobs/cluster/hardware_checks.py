"""Checks of one node's GPUs, cores and shared memory, and of the link between workers."""

import math
import shutil
import time
from itertools import chain, repeat

import torch

from cbm_core.gpus import find_kernel_problem
from cbm_core.machine import usable_cores
from cbm_core.models.precision import autocast, resolved_precision
from cbm_core.ranks import Worker, decoder_count
from cbm_core.storage.files import Location
from cbm_jobs.cluster.doctor_findings import CheckResult
from cbm_shards import Loader

IMAGE_SIZE = 224
BATCH_SIZE = 32
SECONDS_TO_MEASURE = 2
IMAGENET_PER_CORE = 600  # images a second that one core loads, as measured on ImageNet
LEAST_FREE_SHARE = 0.8  # of a GPU's memory
LEAST_SHARED_BYTES = 2**30
GRADIENT_BYTES = 10**8  # of a ResNet-50
REDUCTIONS = 3
LEAST_BYTES_PER_SECOND = 10**9  # below it, those gradients take a GPU longer to exchange than to compute


def check_gpus(expected: int, are_in_use: bool = False) -> CheckResult:
    """Check that each of the node's GPUs runs a kernel.

    `expected` is how many GPUs Ray was told that the node has. The check is skipped if they `are_in_use` by another
    job.
    """
    if not (count := max(expected, torch.cuda.device_count())):
        return CheckResult("skipped", "There is no GPU.")
    if are_in_use:  # a second process might cost that job the memory that it needs
        return CheckResult("skipped", "Another job is using GPUs here.")
    for index in range(count):
        if fault := find_kernel_problem(torch.device("cuda", index)):
            cause, _, remedy = fault.partition(". ")
            return CheckResult("failed", f"GPU {index}: {cause}.", remedy)
    precision = resolved_precision("fastest", torch.device("cuda"))
    return CheckResult(
        "ok", f"{count} × {torch.cuda.get_device_name()}, each runs a kernel. Training uses {precision}."
    )


def check_cores(measured: float | None, gpu_count: int) -> CheckResult:
    """Check that the node has enough cores to load images as fast as its `gpu_count` GPUs train on them.

    `measured` is how many of the user's images one core loads in a second, or None if no data was given.
    """
    per_core = measured or IMAGENET_PER_CORE
    loading = f"One loads {measured:,.0f} images a second." if measured else ""
    if not gpu_count:
        return CheckResult("ok", f"{usable_cores()} cores. {loading}".rstrip())
    loading = loading or f"Without data to time, this assumes {per_core} images a second for each core."
    free, total = torch.cuda.mem_get_info()
    if free < LEAST_FREE_SHARE * total:
        return CheckResult("skipped", f"Another program is using the GPU. {loading}")
    return compare_cores_with_need(usable_cores() // gpu_count, per_core, training_speed(torch.device("cuda")), loading)


def compare_cores_with_need(cores_each: int, per_core: float, per_gpu: float, loading: str = "") -> CheckResult:
    """Compare the cores that each GPU has with the cores that it needs.

    Args:
        cores_each: The number of cores for each GPU.
        per_core: The images a second that one core loads.
        per_gpu: The images a second that one GPU trains on.
        loading: A sentence about the loading speed, to add to the result.
    """
    gpu = torch.device("cuda")
    decoders = math.ceil(per_gpu / per_core)
    needed = next(count for count in range(decoders, 2 * decoders + 1) if decoder_count(gpu, count) >= decoders)
    detail = f"{cores_each} cores for each GPU, and a ResNet-50 at {per_gpu:,.0f} images a second needs {needed}."
    if cores_each >= needed:
        return CheckResult("ok", f"{detail} {loading}")
    return CheckResult(
        "warning", f"{detail} {loading}", "Give each GPU more cores, or pack the data with --max-side 400."
    )


def loading_speed(data: Location) -> float:
    """Return how many images of `data` one decoder loads in a second. Remote shards are slower until cached."""
    loader = Loader(data, batch_size=BATCH_SIZE, image_size=IMAGE_SIZE, augment="crop-flip", threads=1)
    batches = chain.from_iterable(repeat(loader))
    next(batches)  # which includes starting the decoder
    images = 0
    started = time.perf_counter()
    while time.perf_counter() - started < SECONDS_TO_MEASURE:
        images += len(next(batches))
    return images / (time.perf_counter() - started)


def training_speed(device: torch.device, backbone: str = "resnet50") -> float:
    """Return how many images a second `device` takes forward and backward through timm's model `backbone`."""
    import timm

    network = timm.create_model(backbone).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.randn(2 * BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, 3, device=device).permute(0, 3, 1, 2)
    ends: list[float] = []
    while len(ends) < 3 or ends[-1] - ends[1] < SECONDS_TO_MEASURE:  # the first steps choose kernels
        with autocast(device, resolved_precision("fastest", device)):
            loss = network(images).mean()
        loss.backward()
        loss.item()
        ends.append(time.perf_counter())
    return len(images) * (len(ends) - 2) / (ends[-1] - ends[1])


def check_shared_memory(gpu_count: int) -> CheckResult:
    """Check that /dev/shm is large enough. With a `gpu_count` above one, too little is a failure."""
    size = shutil.disk_usage("/dev/shm").total
    detail = f"/dev/shm holds {size / 2**20:,.0f} MiB."
    if size >= LEAST_SHARED_BYTES:
        return CheckResult("ok", detail)
    remedy = "NCCL and Ray need 1 GiB. Use docker's --shm-size=8g, or on Kubernetes an emptyDir with medium: Memory."
    return CheckResult("failed" if gpu_count > 1 else "warning", detail, remedy)


def check_all_reduce(worker: Worker) -> CheckResult:
    """Check that a sum over all workers is right, and measure its speed. Every rank must call this."""
    ranks = worker.ranks
    seconds = []
    values = torch.empty(GRADIENT_BYTES // 4, device=ranks.device)
    for _ in range(REDUCTIONS):
        values.fill_(ranks.rank + 1)
        ranks.barrier()
        started = time.perf_counter()
        total = ranks.sum(values)[-1].item()
        seconds.append(time.perf_counter() - started)
        if total != ranks.size * (ranks.size + 1) / 2:
            return CheckResult("failed", f"The sum over {ranks.size} workers is wrong.", "Try NCCL_P2P_DISABLE=1.")
    rate = GRADIENT_BYTES / min(seconds)
    on_gpus = ranks.device.type == "cuda"
    detail = f"{ranks.size} workers add up 100 MB at {rate / 1e9:.2f} GB/s, over {'NCCL' if on_gpus else 'gloo'}."
    if on_gpus and rate < LEAST_BYTES_PER_SECOND:
        return CheckResult(
            "warning", detail, "Put several GPUs in each pod, use a faster network, or raise batch_size."
        )
    return CheckResult("ok", detail)
