"""Whether transformer blocks compute just what diffusers and peft wrote. Only such blocks may run fused."""

import copy
import inspect
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

from diffusers import UNet2DConditionModel
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from peft.tuners import lora
from torch import Tensor, nn

from ..precision.attention import is_unified
from ..private import torch_private
from .quantization import QuantizedLinear

# The code that fusing replaces.
METHODS: list[tuple[Any, str]] = [
    *((kind, "forward") for kind in (BasicTransformerBlock, Attention, FeedForward, GEGLU, lora.Linear)),
    *((kind, "forward") for kind in (QuantizedLinear, nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity)),
    (GEGLU, "gelu"),
    (AttnProcessor2_0, "__call__"),
]
STOCK_TYPES = {kind for kind, _ in METHODS} | {nn.ModuleList, nn.ModuleDict, nn.ParameterDict}
# The fused attention does what the stock one does at these settings.
ATTENTION_SETTINGS = {
    **dict.fromkeys(("spatial_norm", "group_norm", "norm_cross", "norm_q", "norm_k")),
    "residual_connection": False,
    "rescale_output_factor": 1,
}
# What a script might set on a module to change its result.
WATCHED = ("forward", "gelu", "processor", "p", "eps", "heads", "pos_embed", *ATTENTION_SETTINGS)


def plain_layer(layer: Any) -> Any:
    return layer.base_layer if type(layer) is lora.Linear else layer


def adapter_shape(layer: Any) -> tuple[int, float] | None:
    """Its rank and scale."""
    return (*layer.r.values(), *layer.scaling.values()) if type(layer) is lora.Linear else None


def layer_groups(block: Any) -> list[list[Any]]:
    """The layers of each group read the same input."""
    own, cross, feedforward = block.attn1, block.attn2, block.ff.net
    singles = (own.to_out[0], cross.to_q, cross.to_out[0], feedforward[0].proj, feedforward[2])
    return [[own.to_q, own.to_k, own.to_v], *([layer] for layer in singles), [cross.to_k, cross.to_v]]


def transformer_blocks(unet: nn.Module) -> list[Any]:
    return [module for module in unet.modules() if isinstance(module, BasicTransformerBlock)]


def _is_original(kind: type, name: str) -> bool:
    """By where its code was written, so that a patch made before this module was imported counts too."""
    code = getattr(getattr(kind, name), "__code__", None)
    return code is not None and (code.co_filename, code.co_qualname) == (
        inspect.getfile(kind),
        f"{kind.__name__}.{name}",
    )


def _is_plain_lora(layer: Any) -> bool:
    if list(layer.lora_A) != layer.active_adapters or len(layer.lora_A) != 1:
        return False
    has_dropout = any(type(dropout) is not nn.Identity for dropout in layer.lora_dropout.values())
    return not (layer.lora_variant or layer.merged or any(layer.lora_bias.values()) or has_dropout)


def _is_stock_layer(layer: Any) -> bool:
    plain = plain_layer(layer)
    is_frozen = type(plain) in (nn.Linear, QuantizedLinear) and not any(p.requires_grad for p in plain.parameters())
    return is_frozen and (plain is layer or _is_plain_lora(layer))


def _is_stock_attention(attention: Any) -> bool:
    return (
        type(attention.processor) is AttnProcessor2_0
        and all(getattr(attention, name) == value for name, value in ATTENTION_SETTINGS.items())
        and all(
            getattr(plain_layer(each), "bias", 0) is None for each in (attention.to_q, attention.to_k, attention.to_v)
        )
        and type(attention.to_out[1]) in (nn.Dropout, nn.Identity)
    )


def _is_stock_module(module: nn.Module) -> bool:
    is_patched = "gelu" in vars(module) or ("forward" in vars(module) and not is_unified(module))
    has_dropout = isinstance(module, nn.Dropout) and module.p
    return type(module) in STOCK_TYPES and not (is_patched or has_dropout or any(torch_private.hook_tables(module)))


def _is_stock_block(block: Any) -> bool:
    if not all(map(_is_stock_module, block.modules())):
        return False
    if block.norm_type != "layer_norm" or block.attn2 is None or block.only_cross_attention or block.pos_embed:
        return False
    if type(block.ff) is not FeedForward or {type(block.attn1), type(block.attn2)} != {Attention}:
        return False
    norms, feedforward = (block.norm1, block.norm2, block.norm3), [type(layer) for layer in block.ff.net]
    return (
        feedforward[:2] in ([GEGLU, nn.Dropout], [GEGLU, nn.Identity])
        and len(feedforward) == 3
        and all(map(_is_stock_attention, (block.attn1, block.attn2)))
        and all(type(norm) is nn.LayerNorm and not any(p.requires_grad for p in norm.parameters()) for norm in norms)
        and all(all(map(_is_stock_layer, g)) and len(set(map(adapter_shape, g))) == 1 for g in layer_groups(block))
    )


def can_fuse(unet: Any) -> bool:
    """True for a UNet whose blocks are frozen and unchanged, with or without one plain LoRA."""
    if not isinstance(unet, UNet2DConditionModel) or unet.encoder_hid_proj is not None:
        return False
    blocks, is_original = transformer_blocks(unet), all(_is_original(*method) for method in METHODS)
    return bool(blocks) and is_original and all(map(_is_stock_block, blocks)) and not unet.is_gradient_checkpointing


class Watch:
    """Tells whether the blocks are still as they were fused.

    It is asked at each forward pass, about thousands of modules, so its loops run in `map` and in list comparisons.
    """

    def __init__(self, unet: Any, blocks: Sequence[nn.Module]) -> None:
        modules: list[Any] = [module for block in blocks for module in block.modules()]
        self.adapters = [module for module in modules if type(module) is lora.Linear]
        in_adapters = {side for layer in self.adapters for side in (*layer.lora_A.values(), *layer.lora_B.values())}
        self.hook_tables = [table for module in modules for table in torch_private.hook_tables(module)]
        self.hook_tables += torch_private.global_hook_tables()
        self.attributes, self.names = zip(
            *((vars(module), name) for module in modules for name in WATCHED if hasattr(module, name)), strict=True
        )
        self.tables: list[Any] = list(filter(None, map(torch_private.children_of, modules)))
        self.tables += [table for layer in self.adapters for table in (layer.scaling, layer.merged_adapters)]
        self.tables_as_fused = list(map(copy.copy, self.tables))
        self.parameter_tables = [table.values() for table in map(torch_private.parameters_of, modules) if table]
        self.parameters = [parameter for block in blocks for parameter in block.parameters()]
        # Switching an adapter off also freezes it, which changes nothing here.
        self.frozen = [p for module in modules if module not in in_adapters for p in module.parameters(recurse=False)]
        self.transformers = [module for module in unet.modules() if hasattr(module, "transformer_blocks")]
        self.as_fused = self._snapshot()

    def _snapshot(self) -> list[Any]:
        return [
            [getattr(kind, name) for kind, name in METHODS],
            list(map(dict.get, self.attributes, self.names)),
            list(map(attrgetter("active_adapters"), self.adapters)),
            list(map(id, chain.from_iterable(self.parameter_tables))),
            list(map(Tensor.data_ptr, self.parameters)),
            any(map(attrgetter("requires_grad"), self.frozen)),
            [(each.gradient_checkpointing, tuple(each.transformer_blocks)) for each in self.transformers],
        ]

    def is_unchanged(self) -> bool:
        """The adapters may be off, if all of them are."""
        if len(set(map(attrgetter("disable_adapters"), self.adapters))) > 1 or any(self.hook_tables):
            return False
        return self.tables == self.tables_as_fused and self._snapshot() == self.as_fused

    def adapters_are_on(self) -> bool:
        return not any(layer.disable_adapters for layer in self.adapters[:1])
