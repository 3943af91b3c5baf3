"""Computes the weight gradients of bf16 convolutions on a CPU so that a busy core does not stall the training.

In oneDNN's kernel for them, the threads meet after every image, and spin until all have arrived. If another program
takes a core, each meeting lasts a time slice of the scheduler, and training becomes 40 times slower. Here each thread
runs that kernel alone, on its own part of the batch, and the parts are added up.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class IndependentThreads(TorchFunctionMode):
    """A context in which 2D convolutions compute in bf16, and get their weights' gradients in that way."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.conv2d and len(args) == 7 and _suits(*args[:5]):  # as `nn.Conv2d` calls it
            images, weight, bias, *geometry = args
            return _Convolution.apply(images.bfloat16(), weight.bfloat16(), bias, geometry)
        return function(*args, **(kwargs or {}))


def _suits(images: Tensor, weight: Tensor, _bias: Tensor | None, stride: Any, padding: Any) -> bool:
    """Return whether a convolution with these arguments trains in bf16, in a form that `_Convolution` takes."""
    has_numeric_geometry = isinstance(stride, tuple) and isinstance(padding, tuple)
    return weight.requires_grad and images.ndim == 4 and has_numeric_geometry and torch.is_autocast_enabled("cpu")


class _Convolution(torch.autograd.Function):
    """A convolution of bf16 images and weights. `geometry` is its stride, padding, dilation and number of groups."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor | None, geometry: list[Any]) -> Tensor:
        """Return the convolution's output."""
        context.save_for_backward(images, weight)
        context.geometry = geometry
        return torch.conv2d(images, weight, None if bias is None else bias.bfloat16(), *geometry)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the images, the weight and the bias."""
        images, weight = context.saved_tensors
        (gradient,) = gradients
        *shape, groups = context.geometry
        of_images_is_needed, _, of_bias_is_needed, _ = context.needs_input_grad
        keeps_graph = torch.is_grad_enabled()  # for a gradient of the gradient

        def gradient_of(position: int, gradient: Tensor, images: Tensor) -> Tensor:
            wanted = [position == 0, position == 1, False]
            with torch.set_grad_enabled(keeps_graph):  # which another thread does not inherit
                results: list[Tensor] = torch.ops.aten.convolution_backward(
                    gradient, images, weight, None, *shape, False, [0, 0], groups, wanted
                )
            return results[position]

        threads = torch.get_num_threads()
        first, *others = _single_threads(threads).map(
            gradient_of, [1] * threads, gradient.chunk(threads), images.chunk(threads)
        )
        of_weight = first.float()
        for part in others:
            of_weight += part
        of_images = gradient_of(0, gradient, images) if of_images_is_needed else None
        of_bias = gradient.sum((0, 2, 3), dtype=torch.float32) if of_bias_is_needed else None
        return of_images, of_weight, of_bias, None


@cache
def _single_threads(count: int) -> ThreadPoolExecutor:
    """Return a pool of `count` threads, in each of which PyTorch uses no further threads."""
    return ThreadPoolExecutor(count, "convolution", _use_one_thread)


os.register_at_fork(after_in_child=_single_threads.cache_clear)  # a forked process has none of the threads


def _use_one_thread() -> None:
    """Limit OpenMP on the calling thread alone. `torch.set_num_threads` would also set the number for later threads."""
    torch.get_num_threads()  # PyTorch sets a thread's number on first use, so that must come first
    ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
