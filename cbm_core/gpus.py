"""Checks whether PyTorch can use this machine's GPUs, and explains why not, or that memory has run out."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cbm_core.errors import OutOfMemory, UserError

OLDEST_DRIVER = {"12": 525, "13": 580}  # the NVIDIA driver that each major version of CUDA needs
OUT_OF_MEMORY = re.compile(r"(?i:cuda).*out of memory|_STATUS_(INTERNAL_ERROR_DEVICE_)?ALLOC|can't allocate memory")


def count_usable_gpus() -> int:
    """Return the number of GPUs. If PyTorch cannot use one of them, warn and return 0."""
    if (present := torch.cuda.device_count()) and (problem := find_gpu_problem()):
        warnings.warn(f"{problem} Until then the work runs on the CPU.", stacklevel=1)
        return 0
    return present


def find_gpu_problem() -> str | None:
    """Return a message that says why PyTorch cannot use one of this machine's GPUs, or None if it can use all.

    A test kernel runs only on a GPU that the PyTorch build does not list as supported, because the process would then
    hold some of that GPU's memory until it exits.
    """
    for index in range(torch.cuda.device_count()):
        if not _build_supports_gpu(index) and (problem := find_kernel_problem(torch.device("cuda", index))):
            return problem
    return None


def check_device(device: torch.device) -> None:
    """Raise UserError if `device` is a GPU that PyTorch cannot use."""
    if device.type == "cuda" and (problem := find_kernel_problem(device)):
        raise UserError(f"{problem} --gpus-per-worker 0 runs on CPUs.")


def find_kernel_problem(device: torch.device) -> str | None:
    """Run a tiny kernel on the GPU `device`. Return None if it works, or else a message with the cause and a fix."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(2, device=device).sum().item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        return f"PyTorch {torch.__version__} cannot use the GPU: {cause}. {_suggest_fix(cause)}"
    return None


def _build_supports_gpu(index: int) -> bool:
    """Return whether this PyTorch build has kernels for the architecture of the GPU with this `index`."""
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return False
        major, minor = torch.cuda.get_device_capability(index)
        return any(f"sm_{major}{earlier}" in torch.cuda.get_arch_list() for earlier in range(minor + 1))


def _suggest_fix(cause: str) -> str:
    """Return advice for the user, given the first sentence of PyTorch's error as `cause`."""
    if (cuda := torch.version.cuda) is None:
        return "Install a build of PyTorch that has CUDA."
    if "out of memory" in cause or "busy" in cause:
        return "Another program is using it. nvidia-smi shows which."
    if "kernel image" in cause:
        return "This build has no kernels for it. Install one that has: a V100 or older needs a build for CUDA 12.6."
    driver = OLDEST_DRIVER.get(cuda.partition(".")[0], "its release")
    return f"It is built for CUDA {cuda}, so install an NVIDIA driver of {driver} or later, or a build for yours."


@contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Within this block, turn PyTorch's out-of-memory errors into OutOfMemory, with the advice `remedy`.

    The job is then not restarted, since it would only run out of memory again.
    """
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        subject = "The machine" if "CPUAllocator" in str(error) else "The GPU"
        raise OutOfMemory(f"{subject} ran out of memory. {remedy}") from None
