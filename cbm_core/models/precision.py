"""Chooses the floating-point format that a backbone computes in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cbm_core.config import Precision
from cbm_core.ranks import Ranks

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FIRST_WITH_TENSOR_CORES = (7, 0)


def resolved_precision(precision: Precision, device: torch.device) -> Precision:
    """Return "bf16", "fp16" or "fp32": what the config key `precision` means on `device`.

    `fastest` is bf16 on any device that has instructions for it, or else fp16 on a GPU with tensor cores. `auto` is
    bf16 only on such a GPU. Otherwise both are fp32.
    """
    if precision in TYPES:
        return precision
    if device.type != "cuda":
        return "bf16" if precision == "fastest" and cpu_has_bf16() else "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    has_fp16 = torch.cuda.get_device_capability(device) >= FIRST_WITH_TENSOR_CORES
    return "fp16" if precision == "fastest" and has_fp16 else "fp32"


def agreed_precision(precision: Precision, ranks: Ranks) -> Precision:
    """Resolve `precision` on each of the `ranks`, and return the fastest format that all of them support.

    A cluster's nodes may differ, and all ranks must compute alike. Every rank must call this.
    """
    found = set(ranks.gather(resolved_precision(precision, ranks.device)))
    if "fp32" in found:
        return "fp32"
    return "fp16" if "fp16" in found else "bf16"  # a GPU that has bf16 has fp16 too


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    """Return a context in which `device` computes in `precision`, which must be "bf16", "fp16" or "fp32"."""
    if precision != "fp32":
        return torch.autocast(device.type, TYPES[precision])
    if device.type == "cuda" and not torch.compiler.is_compiling():
        return _fp32_on_a_gpu()
    return torch.autocast(device.type, enabled=False)


@contextmanager
def _fp32_on_a_gpu() -> Iterator[None]:
    with torch.autocast("cuda", enabled=False), without_tf32():
        yield


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make a GPU's fp32 convolutions use all of fp32 during the block. By default, they round their inputs to TF32."""
    was_allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed


def cpu_has_bf16() -> bool:
    """Return whether this CPU has instructions for bf16. Other CPUs emulate bf16, more slowly than they run fp32.

    Checking for AVX-512 BF16 is enough, since every CPU with AMX has that too.
    """
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def guard_single_pixel_convolutions(network: nn.Module) -> None:
    """Make the strided convolutions of `network` train in fp32 where their input is one pixel, in bf16 on a CPU.

    In that case PyTorch 2.14 returns uninitialised memory as the weights' gradient. A ResNet meets it at 16 px or less.
    """
    for module in network.modules():
        is_strided = isinstance(module, nn.Conv2d) and max(module.stride) > 1
        if is_strided and _repeat_in_fp32 not in module._forward_hooks.values():
            module.register_forward_hook(_repeat_in_fp32)


def _repeat_in_fp32(convolution: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Return a convolution's `output`, computed again in fp32 if its gradient would be wrong."""
    is_affected = output.requires_grad and output.is_cpu and output.dtype == torch.bfloat16
    if not is_affected or inputs[0].shape[-2:] != (1, 1):
        return output
    with torch.autocast("cpu", enabled=False):
        exact: Tensor = convolution.forward(inputs[0].float())
    return exact.to(output.dtype)
