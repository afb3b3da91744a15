"""The UNet's 70 transformer blocks, fused. They all read the same text, so their keys and values come together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor, nn

from ..precision.attention import attend
from ..precision.devices import longest_reduction
from .fusion import Fusion
from .projection import Geglu, Norm, Projection
from .stacks import AdapterStack, join
from .stock_layers import LAYER_METHODS, adapter_kind, plain_layer

# The fused attention does what the stock one does at these settings.
ATTENTION_SETTINGS = {
    **dict.fromkeys(("spatial_norm", "group_norm", "norm_cross", "norm_q", "norm_k")),
    "residual_connection": False,
    "rescale_output_factor": 1,
}


def block_forward(
    hidden: Tensor, text_key: Tensor, text_value: Tensor, projections: Sequence[Projection], norms: Sequence[Norm]
) -> Tensor:
    """`BasicTransformerBlock.forward`. The text's key and value are [batch, heads, text tokens, head width]."""
    qkv, self_out, query, cross_out, widen, narrow = projections
    (batch, tokens, width), heads = hidden.shape, text_key.shape[1]
    with torch.autocast(hidden.device.type, enabled=False):  # Everything is in the compute dtype already.
        x = hidden.reshape(batch * tokens, width).to(text_key.dtype)
        q, k, v = (part.transpose(1, 2) for part in qkv(x, norms[0]).view(batch, tokens, 3, heads, -1).unbind(2))
        x = x + self_out(attend(q, k, v).transpose(1, 2).reshape(x.shape))
        q = query(x, norms[1]).view(batch, tokens, heads, -1).transpose(1, 2)
        x = x + cross_out(attend(q, text_key, text_value).transpose(1, 2).reshape(x.shape))
        return (x + narrow(widen(x, norms[2]), Geglu())).view(batch, tokens, width)


def _is_stock_attention(attention: Any) -> bool:
    inputs = attention.to_q, attention.to_k, attention.to_v
    return (
        type(attention.processor) is AttnProcessor2_0
        and all(getattr(attention, name) == value for name, value in ATTENTION_SETTINGS.items())
        and all(getattr(plain_layer(each), "bias", 0) is None for each in inputs)
        and type(attention.to_out[1]) in (nn.Dropout, nn.Identity)
    )


def _is_stock_block(block: Any) -> bool:
    if block.norm_type != "layer_norm" or block.attn2 is None or block.only_cross_attention or block.pos_embed:
        return False
    if type(block.ff) is not FeedForward or {type(block.attn1), type(block.attn2)} != {Attention}:
        return False
    feedforward = [type(layer) for layer in block.ff.net]
    return (
        feedforward[:2] in ([GEGLU, nn.Dropout], [GEGLU, nn.Identity])
        and len(feedforward) == 3
        and all(map(_is_stock_attention, (block.attn1, block.attn2)))
    )


def _text_layers(block: Any) -> list[Any]:
    return [block.attn2.to_k, block.attn2.to_v]


class UNetFusion(Fusion):
    title = "transformer blocks"
    methods = (
        *((kind, "forward") for kind in (BasicTransformerBlock, Attention, FeedForward, GEGLU)),
        *((GEGLU, "gelu"), (AttnProcessor2_0, "__call__"), *LAYER_METHODS),
    )
    watched = ("gelu", "processor", "p", "eps", "heads", "pos_embed", *ATTENTION_SETTINGS)
    function = staticmethod(block_forward)

    def __init__(self, blocks: Sequence[Any]) -> None:
        super().__init__(blocks)
        alike, self.text_groups = defaultdict(list), []
        for index, block in enumerate(blocks):
            alike[plain_layer(block.attn2.to_k).weight.shape, adapter_kind(block.attn2.to_k)].append(index)
        for (shape, kind), alike_indices in alike.items():
            # The text's gradient sums over all of a group's outputs, and over all of its adapters' ranks.
            terms = 2 * max(shape[0], kind.rank if kind else 0)
            most = max(1, longest_reduction(blocks[0].norm1.weight.device) // terms)
            for start in range(0, len(alike_indices), most):
                indices = alike_indices[start : start + most]
                frozen = join(layers := [layer for index in indices for layer in _text_layers(blocks[index])])
                self.text_groups.append(
                    (indices, frozen, kind and AdapterStack([frozen], layers, kind, on_diagonal=False))
                )

    @staticmethod
    def blocks_of(model: Any) -> list[Any]:
        if not isinstance(model, UNet2DConditionModel) or model.encoder_hid_proj or model.is_gradient_checkpointing:
            return []
        blocks = [module for module in model.modules() if isinstance(module, BasicTransformerBlock)]
        return blocks if all(map(_is_stock_block, blocks)) else []

    @staticmethod
    def layer_groups(block: Any) -> list[list[Any]]:
        own, cross, feedforward = block.attn1, block.attn2, block.ff.net
        singles = (own.to_out[0], cross.to_q, cross.to_out[0], feedforward[0].proj, feedforward[2])
        return [[own.to_q, own.to_k, own.to_v], *([layer] for layer in singles)]

    @classmethod
    def all_layer_groups(cls, block: Any) -> list[list[Any]]:
        return [*cls.layer_groups(block), _text_layers(block)]

    @staticmethod
    def norms_of(block: Any) -> list[Any]:
        return [block.norm1, block.norm2, block.norm3]

    @staticmethod
    def trial_inputs(block: Any, random: Callable[..., Tensor], batch: int) -> list[Tensor]:
        return [random(batch, 35, block.dim), random(batch, 77, block.attn2.cross_attention_dim)]

    @staticmethod
    def call(block: Callable[..., Tensor], hidden: Tensor, context: Tensor) -> Tensor:
        return block(hidden, encoder_hidden_states=context)

    def context_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        extras = ("attention_mask", "encoder_attention_mask", "cross_attention_kwargs")
        if len(args) > 3 or any(kwargs.get(name) is not None for name in extras):
            return None
        return args[2] if len(args) > 2 else kwargs["encoder_hidden_states"]

    def arguments(self, context: Tensor, *, has_adapters: bool, drops: bool) -> list[tuple[Any, ...]]:
        text, pairs = context.flatten(0, 1).to(self.dtype), {}
        for indices, layers, stack in self.text_groups:
            if stack and has_adapters:
                (layers,) = stack(self.dtype, len(context), is_training=drops)
            outputs = iter(layers.apart(text).unflatten(1, context.shape[:2]).unbind())
            for index, *pair in zip(indices, outputs, outputs, strict=True):
                pairs[index] = [
                    part.unflatten(2, (self.blocks[index].attn2.heads, -1)).transpose(1, 2) for part in pair
                ]
        projections = self.projections(len(context), has_adapters=has_adapters, drops=drops)
        return [(*pairs[index], own, self.norms[index]) for index, own in enumerate(projections)]
