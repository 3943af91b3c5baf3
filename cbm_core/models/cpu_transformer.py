"""A faster forward pass for timm's plain vision transformers, such as DINOv2, when they are frozen and on a CPU.

It computes the same features within rounding. The gain has four parts:

- The weights are converted once to the layout of oneDNN, PyTorch's library of CPU kernels, and not on every call.
- The activation function and the layer scales are merged into the linear layers.
- Attention is two matrix products. For a few hundred tokens, that is faster than PyTorch's fused kernel.
- The last block computes only the class token, since nothing reads its other tokens.
"""

import sys
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

TOKENS_AT_ONCE = 2048  # eight images of 224 px, whose activations stay in the cache
MOST_TOKENS = 1100  # of one image. Beyond that, the matrix of attention takes too much memory


class _PackedLinear:
    """A linear layer in oneDNN's layout. Each output is multiplied by its `scale`, and then passes `activation`."""

    def __init__(
        self, layer: nn.Linear, dtype: torch.dtype, scale: Tensor | None = None, activation: str = "none"
    ) -> None:
        scale = torch.ones(layer.out_features) if scale is None else scale
        self.weight = torch.ops.mkldnn._reorder_linear_weight((layer.weight * scale[:, None]).to(dtype), TOKENS_AT_ONCE)
        self.bias = None if layer.bias is None else (layer.bias * scale).to(dtype)
        self.activation = activation

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.weight.dtype)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, self.activation, [], "none")
        return output


class _PackedBlock:
    """One of timm's transformer blocks, with packed linear layers."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        attention = block.attn
        self.heads = attention.num_heads
        self.first_norm = block.norm1
        self.second_norm = block.norm2
        query_scale = torch.tensor([attention.scale, 1, 1]).repeat_interleave(attention.qkv.out_features // 3)
        self.queries_keys_values = _PackedLinear(attention.qkv, dtype, query_scale)
        self.projection = _PackedLinear(attention.proj, dtype, getattr(block.ls1, "gamma", None))
        self.expand = _PackedLinear(block.mlp.fc1, dtype, activation="gelu")
        self.contract = _PackedLinear(block.mlp.fc2, dtype, getattr(block.ls2, "gamma", None))

    def __call__(self, tokens: Tensor, only_class_token: bool) -> Tensor:
        """Return the block's output for (images, tokens, width) `tokens`, which may be overwritten."""
        projected = self.queries_keys_values(self.first_norm(tokens))
        queries, keys, values = torch.unflatten(projected, 2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        if only_class_token:
            tokens, queries = tokens[:, :1].contiguous(), queries[:, :, :1]
        attended = (queries @ keys.mT).softmax(3) @ values
        tokens += self.projection(attended.transpose(1, 2).flatten(2))
        tokens += self.contract(self.expand(self.second_norm(tokens)))
        return tokens


class _PackedBlocks(NamedTuple):
    """A network's packed blocks, and the state of the weights that they were made from."""

    made_from: object
    blocks: list[_PackedBlock]


# Not an attribute of the network, because packed weights can be neither copied nor pickled.
_packed: WeakKeyDictionary[nn.Module, _PackedBlocks] = WeakKeyDictionary()


def has_fast_pass(network: Any, pixels: Tensor) -> bool:
    """Return whether `fast_pass` can replace the call `network(pixels)` now."""
    if "timm" not in sys.modules or torch.compiler.is_compiling() or torch.is_grad_enabled() or not pixels.is_cpu:
        return False
    from timm.models.vision_transformer import VisionTransformer

    return (
        type(network) is VisionTransformer
        and torch.backends.mkldnn.is_available()
        and not network.training
        and network.global_pool == "token"
        and network.patch_embed.num_patches <= MOST_TOKENS
        and all(map(_is_plain_block, network.blocks))
        and not any(module._forward_hooks for module in network.blocks.modules())  # a probe reads their outputs
    )


def _is_plain_block(block: Any) -> bool:
    """Return whether `block` has exactly the layers that `_PackedBlock` computes."""
    from timm.layers.attention import Attention
    from timm.layers.mlp import Mlp
    from timm.models.vision_transformer import Block

    if (type(block), type(getattr(block, "attn", None)), type(getattr(block, "mlp", None))) != (Block, Attention, Mlp):
        return False
    with_weights = {name for name, child in block.attn.named_children() if list(child.parameters())}
    unused = (block.attn.q_norm, block.attn.norm, block.mlp.norm)
    return (
        with_weights == {"qkv", "proj"}
        and all(isinstance(layer, nn.Identity) for layer in unused)
        and isinstance(block.mlp.act, nn.GELU)
        and block.mlp.act.approximate == "none"
    )


def packed_blocks(network: Any, dtype: torch.dtype) -> list[_PackedBlock]:
    """Return the blocks of a `network` with their weights packed as `dtype`. They are kept until the weights change."""
    state = (dtype, [(weight.data_ptr(), weight._version) for weight in network.blocks.parameters()])
    if network not in _packed or _packed[network].made_from != state:
        _packed[network] = _PackedBlocks(state, [_PackedBlock(block, dtype) for block in network.blocks])
    return _packed[network].blocks


def fast_pass(network: Any, pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what `network(pixels)` would, with the blocks' matrix products computed in `dtype`.

    Args:
        network: A transformer for which `has_fast_pass` is true.
        pixels: (images, 3, size, size) normalised pixels.
        dtype: float32 or bfloat16. The sums between the blocks stay in float32.
    """
    blocks = packed_blocks(network, dtype)
    outputs = []
    for images in pixels.split(max(1, TOKENS_AT_ONCE // network.patch_embed.num_patches)):
        tokens = network.norm_pre(network._pos_embed(network.patch_embed(images))).contiguous()
        for block in blocks:
            tokens = block(tokens, only_class_token=block is blocks[-1])
        outputs.append(network.forward_head(network.norm(tokens)))
    return torch.cat(outputs)
