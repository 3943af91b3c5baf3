"""Measures a training step with `backbone.norm=sync`, against plain batch norm and PyTorch's SyncBatchNorm.

The process group has one rank, so this counts the kernels and the memory, and not the network.

Run: python benchmarks/sync_norm.py
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from unittest.mock import patch

import timm
import torch
import torch.distributed as dist
from timing import format_ratio, seconds_taken, take_turns
from torch import Tensor, nn

from cbm_core.models.norms import use_sync_norm
from cbm_core.models.precision import autocast, resolved_precision

STEPS = 10


def take_steps(network: nn.Module, images: Tensor) -> None:
    """Run some forward and backward passes, and wait for the device."""
    for _ in range(STEPS):
        with autocast(images.device, resolved_precision("auto", images.device)):
            loss = network(images).float().square().mean()
        loss.backward()
    loss.item()


def kept_megabytes(network: nn.Module, images: Tensor) -> float:
    """Return the size of the tensors that a forward pass keeps for the backward pass."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        autocast(images.device, resolved_precision("auto", images.device)),
    ):
        network(images)
    return sum(storage.nbytes() for storage in storages.values()) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--size", type=int, default=224)
    arguments = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    networks = {name: timm.create_model(arguments.model) for name in ("plain batch norm", "ours")}
    use_sync_norm(networks["ours"])
    if device.type == "cuda":
        networks["PyTorch's SyncBatchNorm"] = nn.SyncBatchNorm.convert_sync_batchnorm(
            timm.create_model(arguments.model)
        )
    for network in networks.values():
        network.to(device, memory_format=torch.channels_last)
    images = torch.randn(arguments.batch_size, arguments.size, arguments.size, 3, device=device).permute(0, 3, 1, 2)

    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl" if images.is_cuda else "gloo", f"file://{folder}/ranks", world_size=1, rank=0)
        # With one rank, PyTorch's layer would fall back to plain batch norm.
        with patch("torch.nn.modules.batchnorm.torch.distributed.get_world_size", lambda *_: _LooksLikeSeveral(1)):
            steps = {name: partial(seconds_taken, partial(take_steps, net, images)) for name, net in networks.items()}
            times = take_turns(steps, repeats=3)
            print("| norm | ms for a step | times plain batch norm's | MB kept for the backward pass |")
            print("| --- | --- | --- | --- |")
            for name, network in networks.items():
                ratio = format_ratio(times[name], times["plain batch norm"])
                step = 1000 * statistics.median(times[name]) / STEPS
                print(f"| {name} | {step:.1f} | {ratio} | {kept_megabytes(network, images):,.0f} |")
        dist.destroy_process_group()


class _LooksLikeSeveral(int):
    """A number of ranks that says yes when it is asked whether it is above one."""

    def __gt__(self, other: int) -> bool:
        return True


if __name__ == "__main__":
    main()
