"""Runs one of timm's vision transformers so that it gives a vector for each patch, at its own size or a smaller one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cbm_core.config import Precision
from cbm_core.models.cpu_transformer import TOKENS_AT_ONCE, has_fast_pass, packed_blocks
from cbm_core.models.precision import TYPES, autocast


def has_patch_tokens(network: object) -> bool:
    """Return whether `run_transformer` can run this `network`."""
    from timm.models.vision_transformer import VisionTransformer

    return isinstance(network, VisionTransformer) and len(network.blocks) > 1


def shrinking_matrix(size: int, smaller: int) -> Tensor:
    """Return the (smaller, size) matrix M for which M @ image @ M.T is an antialiased, smaller image.

    ONNX has no antialiased resizing that PyTorch can export, but it has matrix products.
    """
    return F.interpolate(torch.eye(size)[None, None], (smaller, size), mode="bicubic", antialias=True)[0, 0]


def run_transformer(
    network: Any, pixels: Tensor, precision: Precision, shrink_grid: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the patches' tokens before the last block, and the network's usual output.

    The last block mixes much of the whole image into each patch, so concepts that are read there follow their part
    less.

    Args:
        network: A transformer for which `has_patch_tokens` is true.
        pixels: (images, 3, size, size) normalised pixels.
        precision: The number format of the blocks.
        shrink_grid: For images with fewer patches than the network was built for: the `shrinking_matrix` of the grid of
            patches. The last block is then left out.

    Returns:
        The tokens as (images, patches, width), each with a mean of 0 and a length of 1. And (images, width) features,
        or None with `shrink_grid`.
    """
    tokens = _embed(network, pixels, shrink_grid)
    if precision != "fp16" and has_fast_pass(network, pixels):
        *blocks, last = packed_blocks(network, TYPES[precision])
        for few in tokens.split(max(1, TOKENS_AT_ONCE // (tokens.shape[1] - network.num_prefix_tokens))):
            for block in blocks:
                block(few, only_class_token=False)  # in place
        final = last(tokens.clone(), only_class_token=True) if shrink_grid is None else None
    else:
        with autocast(pixels.device, precision):
            for block in network.blocks[:-1]:
                tokens = block(tokens)
            final = network.blocks[-1](tokens) if shrink_grid is None else None
    patches = tokens[:, network.num_prefix_tokens :].float()
    patches = F.normalize(patches - patches.mean(2, keepdim=True), dim=2)
    return patches, None if final is None else network.forward_head(network.norm(final.float()))


def _embed(network: Any, pixels: Tensor, shrink_grid: Tensor | None) -> Tensor:
    """Return the tokens that the first block takes."""
    patches = network.patch_embed.norm(network.patch_embed.proj(pixels).flatten(2).mT)
    if shrink_grid is None:
        tokens = _with_positions(network, patches)
    else:
        side = shrink_grid.shape[1]
        without_image = _with_positions(network, patches.new_zeros(1, side * side, patches.shape[2]))
        prefix, positions = without_image.split([network.num_prefix_tokens, side * side], 1)
        positions = (shrink_grid @ positions.mT.reshape(-1, side, side) @ shrink_grid.T).flatten(1).T
        tokens = torch.cat([prefix.expand(pixels.shape[0], -1, -1), patches + positions], 1)
    normalised: Tensor = network.norm_pre(tokens)
    return normalised.contiguous()


def _with_positions(network: Any, patches: Tensor) -> Tensor:
    """Return the class token and any other extra ones, followed by the `patches` with their positions added."""
    grid = network.patch_embed.grid_size
    tokens: Tensor = network._pos_embed(torch.unflatten(patches, 1, grid) if network.dynamic_img_size else patches)
    return tokens
