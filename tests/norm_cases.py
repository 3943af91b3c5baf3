"""One pass through a norm layer, which other processes can import."""

import torch
from torch import nn

from cbm_core.models.norms import use_sync_norm

SHARES = [slice(0, 5), slice(5, 7), slice(7, 7)]


def normalise(network, share, device, dtype):
    """Run a `share` of a fixed batch through `network`, forwards and backwards."""
    random = torch.Generator().manual_seed(0)
    images, targets = (torch.randn(7, 5, 5, 6, generator=random).permute(0, 3, 1, 2).bfloat16() for _ in range(2))
    images = images + torch.arange(7).view(7, 1, 1, 1)  # so that the ranks' means differ
    (norm,) = network.to(device, torch.promote_types(dtype, torch.float32))
    with torch.no_grad():
        norm.weight.copy_(torch.linspace(0.5, 2, 6))
    inputs = images[share].to(device, dtype).requires_grad_()
    output = network(inputs)
    output.backward((targets + images)[share].to(device, dtype))
    results = {"output": output, "of_input": inputs.grad, "of_weight": norm.weight.grad, "of_bias": norm.bias.grad}
    results |= {"running_mean": norm.running_mean, "running_var": norm.running_var}
    return {name: tensor.detach().double().cpu().numpy() for name, tensor in results.items()}


def normalise_on_a_rank(worker):
    """Return this rank's results with sync norm, by the type of the input."""
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        use_sync_norm(network := nn.Sequential(nn.BatchNorm2d(6)))
        results[dtype] = normalise(network, SHARES[worker.ranks.rank], worker.ranks.device, dtype)
    return results
