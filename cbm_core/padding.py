"""Pads batches to a few sizes on a GPU, where cuDNN builds new plans for each size that it has not met."""

import torch
from torch import Tensor

LARGEST_STEP = 64


def padded_size(count: int, most: int | None = None) -> int:
    """Return the size to which a batch of `count` rows is padded: a power of two up to 64, then a multiple of 64.

    `most` is the size of a full batch, if there is one. No batch is padded beyond it.
    """
    if count <= 1:
        return count
    size = min(1 << (count - 1).bit_length(), count + -count % LARGEST_STEP)
    return size if most is None else max(count, min(size, most))


def pad_rows(batch: Tensor, size: int) -> Tensor:
    """Return `batch` with its last row repeated until it has `size` rows. The memory format stays the same."""
    if len(batch) >= size:
        return batch
    is_channels_last = batch.ndim == 4 and not batch.is_contiguous() and batch.stride(1) == 1
    padded = torch.cat([batch, batch[-1:].expand(size - len(batch), *batch.shape[1:])])
    return padded.contiguous(memory_format=torch.channels_last) if is_channels_last else padded


def pad_on_gpu(batch: Tensor, most: int | None = None) -> Tensor:
    """Return `batch` padded to `padded_size` if it is on a GPU, and otherwise as it is.

    The caller keeps only the first `len(batch)` rows of the result. So the model must treat each row by itself, as it
    does in evaluation mode.
    """
    return pad_rows(batch, padded_size(len(batch), most)) if batch.is_cuda else batch
