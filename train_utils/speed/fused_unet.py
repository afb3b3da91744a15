"""The UNet's 70 transformer blocks, fused. They all read the same text, so their keys and values come together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor, nn

from ..precision.attention import attend
from ..precision.devices import longest_reduction
from .blocks import call_block, transformer_blocks, trial_inputs
from .fusion import Fusion, merge_heads, split_qkv
from .projection import Geglu, Norm, Projection
from .stacks import AdapterStack, join
from .stock_layers import LAYER_METHODS, adapter_kind, plain_layer

# The fused attention does what the stock one does at these settings.
ATTENTION_SETTINGS = {
    "spatial_norm": None,
    "group_norm": None,
    "norm_cross": None,
    "norm_q": None,
    "norm_k": None,
    "residual_connection": False,
    "rescale_output_factor": 1,
}


def block_forward(
    hidden: Tensor, text_key: Tensor, text_value: Tensor, projections: Sequence[Projection], norms: Sequence[Norm]
) -> Tensor:
    """Compute `BasicTransformerBlock.forward`. The text's key and value are [batch, heads, text tokens, head width].

    The calls are nested because a variable would keep its activation alive to the end of the block.
    """
    to_qkv, self_out, to_q, cross_out, ff_in, ff_out = projections
    norm1, norm2, norm3 = norms
    batch, tokens, width = hidden.shape
    heads = text_key.shape[1]
    with torch.autocast(hidden.device.type, enabled=False):  # Everything is in the compute dtype already.
        x = hidden.reshape(batch * tokens, width).to(text_key.dtype)
        # x += self_attention(norm1(x))
        q, k, v = split_qkv(to_qkv(x, before=norm1), batch, tokens, heads)
        x = x + self_out(merge_heads(attend(q, k, v), x.shape))
        # x += cross_attention(norm2(x), text)
        q = to_q(x, before=norm2).view(batch, tokens, heads, -1).transpose(1, 2)
        x = x + cross_out(merge_heads(attend(q, text_key, text_value), x.shape))
        # x += ff_out(geglu(ff_in(norm3(x))))
        x = x + ff_out(ff_in(x, before=norm3), before=Geglu())
        return x.view(batch, tokens, width)


def _is_stock_attention(attention: Any) -> bool:
    qkv_layers = (attention.to_q, attention.to_k, attention.to_v)
    return (
        type(attention.processor) is AttnProcessor2_0
        and all(getattr(attention, name) == value for name, value in ATTENTION_SETTINGS.items())
        and all(getattr(plain_layer(layer), "bias", 0) is None for layer in qkv_layers)
        and type(attention.to_out[1]) in (nn.Dropout, nn.Identity)
    )


def _is_stock_block(block: Any) -> bool:
    if not isinstance(block, BasicTransformerBlock):
        return False
    if block.norm_type != "layer_norm" or block.attn2 is None or block.only_cross_attention or block.pos_embed:
        return False
    if type(block.ff) is not FeedForward or {type(block.attn1), type(block.attn2)} != {Attention}:
        return False
    feedforward = [type(layer) for layer in block.ff.net]
    return (
        feedforward[:2] in ([GEGLU, nn.Dropout], [GEGLU, nn.Identity])
        and len(feedforward) == 3
        and _is_stock_attention(block.attn1)
        and _is_stock_attention(block.attn2)
    )


def _text_layers(block: Any) -> list[Any]:
    return [block.attn2.to_k, block.attn2.to_v]


class UNetFusion(Fusion):
    title = "transformer blocks"
    methods = (
        (BasicTransformerBlock, "forward"),
        (Attention, "forward"),
        (FeedForward, "forward"),
        (GEGLU, "forward"),
        (GEGLU, "gelu"),
        (AttnProcessor2_0, "__call__"),
        *LAYER_METHODS,
    )
    watched = ("gelu", "processor", "p", "eps", "heads", "pos_embed", *ATTENTION_SETTINGS)
    function = staticmethod(block_forward)
    is_wired_as_known = staticmethod(_is_stock_block)
    trial_inputs = staticmethod(trial_inputs)
    call = staticmethod(call_block)

    def __init__(self, blocks: Sequence[Any]) -> None:
        super().__init__(blocks)
        alike = defaultdict(list)
        for index, block in enumerate(blocks):
            to_k = block.attn2.to_k
            alike[plain_layer(to_k).weight.shape, adapter_kind(to_k)].append(index)

        # For each group of blocks: their indices, their key and value layers as one, and those layers' adapters.
        self.text_groups: list[tuple[list[int], Projection, AdapterStack | None]] = []
        device = blocks[0].norm1.weight.device
        for (shape, kind), alike_indices in alike.items():
            # The text's gradient sums over all of a group's outputs, and over all of its adapters' ranks.
            rank = kind.rank if kind else 0
            terms_per_block = 2 * max(shape[0], rank)
            group_size = max(1, longest_reduction(device) // terms_per_block)
            for start in range(0, len(alike_indices), group_size):
                indices = alike_indices[start : start + group_size]
                layers = [layer for index in indices for layer in _text_layers(blocks[index])]
                frozen = join(layers)
                stack = AdapterStack([frozen], layers, kind, on_diagonal=False) if kind else None
                self.text_groups.append((indices, frozen, stack))

    @staticmethod
    def blocks_of(model: Any) -> list[Any]:
        if not isinstance(model, UNet2DConditionModel) or model.encoder_hid_proj or model.is_gradient_checkpointing:
            return []
        blocks = transformer_blocks(model)
        return blocks if all(map(_is_stock_block, blocks)) else []

    @staticmethod
    def new_block() -> nn.Module:
        return BasicTransformerBlock(dim=8, num_attention_heads=1, attention_head_dim=8, cross_attention_dim=8)

    @staticmethod
    def layer_groups(block: Any) -> list[list[Any]]:
        return [
            [block.attn1.to_q, block.attn1.to_k, block.attn1.to_v],
            [block.attn1.to_out[0]],
            [block.attn2.to_q],
            [block.attn2.to_out[0]],
            [block.ff.net[0].proj],
            [block.ff.net[2]],
        ]

    @classmethod
    def all_layer_groups(cls, block: Any) -> list[list[Any]]:
        return [*cls.layer_groups(block), _text_layers(block)]

    @staticmethod
    def norms_of(block: Any) -> list[Any]:
        return [block.norm1, block.norm2, block.norm3]

    def context_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        extras = ("attention_mask", "encoder_attention_mask", "cross_attention_kwargs")
        if len(args) > 3 or any(kwargs.get(name) is not None for name in extras):
            return None
        return args[2] if len(args) > 2 else kwargs["encoder_hidden_states"]  # The UNet's third parameter.

    def arguments(self, context: Tensor, *, has_adapters: bool, with_dropout: bool) -> list[tuple[Any, ...]]:
        text = context.flatten(0, 1).to(self.dtype)
        keys = {}
        values = {}
        for indices, projection, stack in self.text_groups:
            if stack and has_adapters:
                (projection,) = stack(self.dtype, len(context), is_training=with_dropout)
            # Keys and values alternate, each [batch, text tokens, width].
            outputs = projection.by_part(text).unflatten(1, context.shape[:2]).unbind()
            for index, key, value in zip(indices, outputs[0::2], outputs[1::2], strict=True):
                heads = self.blocks[index].attn2.heads
                keys[index] = key.unflatten(2, (heads, -1)).transpose(1, 2)
                values[index] = value.unflatten(2, (heads, -1)).transpose(1, 2)
        projections = self.projections(len(context), has_adapters=has_adapters, with_dropout=with_dropout)
        return [
            (keys[index], values[index], projections[index], self.norms[index]) for index in range(len(self.blocks))
        ]
