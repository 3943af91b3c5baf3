"""Whether a device computes in bf16 or in fp32."""

import torch

from cbm_core.config import Precision
from cbm_core.ranks import Ranks


def uses_bf16(precision: Precision, device: torch.device) -> bool:
    """`fastest` takes bf16 on any device that has instructions for it, and `auto` only on such a GPU."""
    if precision in ("bf16", "fp32"):
        return precision == "bf16"
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return precision == "fastest" and cpu_has_bf16()


def agreed_precision(precision: Precision, ranks: Ranks) -> Precision:
    """A cluster's nodes may differ, and all ranks must compute alike."""
    return "bf16" if all(ranks.gather(uses_bf16(precision, ranks.device))) else "fp32"


def cpu_has_bf16() -> bool:
    """Every CPU with AMX has AVX-512 BF16 too. Others emulate bf16, more slowly than they run fp32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
