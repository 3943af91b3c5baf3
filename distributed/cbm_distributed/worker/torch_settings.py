"""Applies a run's settings to PyTorch while a worker trains or evaluates."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from cbm_core.config import RunConfig
from cbm_core.errors import Diverged
from cbm_core.gpus import check_device, explain_out_of_memory
from cbm_core.models.precision import resolved_precision, without_tf32
from cbm_core.ranks import Worker

NUMBERS_WORTH_THREADS = 2**18
INFERENCE_MEMORY_ADVICE = "Use a GPU with more free memory, or --gpus-per-worker 0."


@contextmanager
def torch_settings(config: RunConfig, worker: Worker, trains: bool = True) -> Iterator[None]:
    """Apply a config's settings to PyTorch during the block, and add advice to memory and fp16 errors.

    Threads, determinism and random states are restored afterwards, because a single worker is the user's own process.

    Args:
        config: The run's config.
        worker: This rank, which gives the device and the number of threads.
        trains: Whether the block trains. That changes only the advice.
    """
    device = worker.ranks.device
    check_device(device)
    benchmark = torch.backends.cudnn.benchmark
    turns_deterministic = config.deterministic and not torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = not config.deterministic
    if turns_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)  # some layers have no such kernel
    try:
        with (
            torch_threads(worker.training_threads),
            without_tf32(),  # in backward passes and compiled code too
            explain_out_of_memory(_memory_advice(config, worker) if trains else INFERENCE_MEMORY_ADVICE),
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        ):
            yield
    except Diverged as error:
        if trains and resolved_precision(config.precision, device) == "fp16":
            raise Diverged(f"{error} It ran in fp16, whose range is small, so precision=fp32 may help.") from None
        raise
    finally:
        torch.backends.cudnn.benchmark = benchmark
        if turns_deterministic:
            torch.use_deterministic_algorithms(False)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Let PyTorch compute on `count` threads during the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def solver_threads(worker: Worker, numbers: int) -> AbstractContextManager[None]:
    """Return a context with the `worker`'s threads, or with one if so few `numbers` would only make them wait."""
    return torch_threads(worker.threads if numbers >= NUMBERS_WORTH_THREADS else 1)


def _memory_advice(config: RunConfig, worker: Worker) -> str:
    """Return advice on which setting to change when training runs out of memory."""
    at_once = min(math.ceil(config.batch_size / worker.ranks.size), config.micro_batch_size or config.batch_size)
    if at_once == 1 or config.backbone.frozen:  # frozen features are computed in batches of a fixed size
        return "Lower image_size, or take a smaller backbone."
    return (
        f"A worker takes {at_once} images at once. Set micro_batch_size={math.ceil(at_once / 2)} or less, "
        "which splits each batch and adds up the gradients."
    )
