"""The type that a device computes a backbone in."""

import torch

from cbm_core.config import Precision
from cbm_core.ranks import Ranks

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FIRST_WITH_TENSOR_CORES = (7, 0)


def resolved_precision(precision: Precision, device: torch.device) -> Precision:
    """`fastest` takes bf16 on any device that has instructions for it, or else a GPU's fp16. `auto` a GPU's bf16."""
    if precision in TYPES:
        return precision
    if device.type != "cuda":
        return "bf16" if precision == "fastest" and cpu_has_bf16() else "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    has_fp16 = torch.cuda.get_device_capability(device) >= FIRST_WITH_TENSOR_CORES
    return "fp16" if precision == "fastest" and has_fp16 else "fp32"


def agreed_precision(precision: Precision, ranks: Ranks) -> Precision:
    """A cluster's nodes may differ, and all ranks must compute alike. A GPU that has bf16 has fp16 too."""
    found = set(ranks.gather(resolved_precision(precision, ranks.device)))
    return "fp32" if "fp32" in found else "fp16" if "fp16" in found else "bf16"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """For a precision that is resolved."""
    is_reduced = precision != "fp32"
    return torch.autocast(device.type, TYPES[precision] if is_reduced else None, enabled=is_reduced)


def cpu_has_bf16() -> bool:
    """Every CPU with AMX has AVX-512 BF16 too. Others emulate bf16, more slowly than they run fp32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
