"""The arithmetic of batch norm over all ranks, with PyTorch's fused kernels.

A layer keeps only its input for the backward pass, as plain batch norm does, and never waits for the GPU.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def moments_over_ranks(inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's mean and biased variance over all ranks' `inputs`, and the number of its values."""
    channels = inputs.shape[1]
    moments = inputs.new_zeros(3, channels, dtype=torch.float64)  # float64, because large sums cancel below
    if inputs.numel():
        local_mean, local_variance = _local_moments(inputs)
        moments[0].copy_(local_mean)
        moments[1].copy_(local_variance).addcmul_(moments[0], moments[0])
        moments[2].fill_(1)
        moments *= inputs.numel() // channels
    dist.all_reduce(moments)
    count = moments[2, :1].clamp(min=1)
    mean, mean_square = moments[:2] / count
    return mean.float(), mean_square.addcmul(mean, mean, value=-1).clamp(min=0).float(), count.float()


def _local_moments(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance on this rank, in fp32."""
    if torch.compiler.is_compiling():  # the compiler makes its own kernel, and cannot trace the one below
        variance, mean = torch.var_mean(inputs.float(), [0, *range(2, inputs.ndim)], correction=0)
        return mean, variance
    # The type of the running statistics sets that of the result. Their values are not used.
    unused_mean, unused_variance = inputs.new_zeros(2, inputs.shape[1], dtype=torch.float32)
    return torch.batch_norm_update_stats(inputs, unused_mean, unused_variance, 0)


class NormaliseOverRanks(torch.autograd.Function):
    """Normalises with the result of `moments_over_ranks`. Its gradient includes the inputs' effect on those moments."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        epsilon: float,
    ) -> Tensor:
        """Return the normalised `inputs`, times `weight` and plus `bias`."""
        context.save_for_backward(inputs, weight, mean, (variance + epsilon).rsqrt(), count)
        return F.batch_norm(inputs, mean, variance, weight, bias, eps=epsilon)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the inputs, and this rank's share of those of the weight and the bias."""
        inputs, weight, mean, inverse_std, count = context.saved_tensors
        is_channels_last = inputs.ndim == 4 and inputs.is_contiguous(memory_format=torch.channels_last)
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        inputs, gradient = (tensor.contiguous(memory_format=layout) for tensor in (inputs, gradients[0]))
        if inputs.numel():
            _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, inputs, weight, None, None, mean, inverse_std, True, 0.0, [False, True, True]
            )
        else:
            of_weight, of_bias = torch.zeros_like(weight), torch.zeros_like(weight)
        sums = torch.stack([of_bias, of_weight / inverse_std])  # of the gradient, and of it times the centred inputs
        dist.all_reduce(sums)

        if inputs.is_cuda and inputs.numel() and not torch.compiler.is_compiling():
            of_inputs = torch.batch_norm_backward_elemt(
                gradient, inputs, mean, inverse_std, weight, sums[0], sums[1], count.int()
            )
        else:
            shape = (-1, *[1] * (inputs.ndim - 2))
            shift, slope = sums[0] / count, sums[1] / count * inverse_std.square()
            centred = (inputs - mean.view(shape)).mul_(-slope.view(shape)).sub_(shift.view(shape))
            of_inputs = centred.add_(gradient).mul_((weight * inverse_std).view(shape)).to(inputs.dtype)
        return of_inputs, of_weight, of_bias, None, None, None, None
