"""Whether PyTorch can use this machine's GPUs, and what to say when it cannot or when memory runs out."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cbm_core.errors import OutOfMemory, UserError

FIRST_DRIVER = {"12": 525, "13": 580}  # for each major version of CUDA
OUT_OF_MEMORY = re.compile(r"(?i:cuda).*out of memory|_STATUS_(INTERNAL_ERROR_DEVICE_)?ALLOC|can't allocate memory")


def usable_gpus() -> int:
    """With a warning about any that the machine has and PyTorch cannot use."""
    if (present := torch.cuda.device_count()) and (fault := machine_fault()):
        warnings.warn(f"{fault} Until then the work runs on the CPU.", stacklevel=1)
        return 0
    return present


def machine_fault() -> str | None:
    """A kernel is tried only in doubt, since the process would then hold some of the GPU's memory for good."""
    for index in range(torch.cuda.device_count()):
        if not _is_built_for(index) and (fault := kernel_fault(torch.device("cuda", index))):
            return fault
    return None


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and (fault := kernel_fault(device)):
        raise UserError(f"{fault} --gpus-per-worker 0 runs on CPUs.")


def kernel_fault(device: torch.device) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(2, device=device).sum().item()
    except (RuntimeError, AssertionError) as error:  # the second is from a build without CUDA
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        return f"PyTorch {torch.__version__} cannot use the GPU: {cause}. {_remedy(cause)}"
    return None


def _is_built_for(index: int) -> bool:
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return False
        major, minor = torch.cuda.get_device_capability(index)
        return any(f"sm_{major}{earlier}" in torch.cuda.get_arch_list() for earlier in range(minor + 1))


def _remedy(cause: str) -> str:
    if (cuda := torch.version.cuda) is None:
        return "Install a build of PyTorch that has CUDA."
    if "out of memory" in cause or "busy" in cause:
        return "Another program holds it, which nvidia-smi names."
    if "kernel image" in cause:
        return "This build has no kernels for it. Install one that has: a V100 or older needs a build for CUDA 12.6."
    driver = FIRST_DRIVER.get(cuda.partition(".")[0], "its release")
    return f"It is built for CUDA {cuda}, so install an NVIDIA driver of {driver} or later, or a build for yours."


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    """A restart would only run out again."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        owner = "The machine" if "CPUAllocator" in str(error) else "The GPU"
        raise OutOfMemory(f"{owner} ran out of memory. {remedy}") from None
