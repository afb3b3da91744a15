"""SDXL's 70 transformer blocks and their LoRAs in far fewer operators, since launches bound a fast GPU.

The modules and their parameters stay as diffusers and peft made them, each projection with its own A and B. Before each
forward pass, the adapter weights are stacked and cast once, and the cross-attention keys and values of all blocks are
computed together, because they read the same text. Each block then runs `block_forward` on plain tensors.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock, FeedForward
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from peft.tuners import lora
from torch import Tensor, nn

from ..console import say
from ..precision.attention import attend, is_unified
from ..precision.devices import longest_reduction, release_host_memory
from ..precision.recompute import recomputed
from .compact import CompactLinear, frozen_linear

STOCK_TYPES = {
    *(BasicTransformerBlock, Attention, FeedForward, GEGLU, lora.Linear, CompactLinear),
    *(nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity, nn.ModuleList, nn.ModuleDict, nn.ParameterDict),
}


class Projection(NamedTuple):
    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        y = frozen_linear(x, self.weight, self.scale, self.bias)
        return y if self.down is None or self.up is None else y.addmm_(F.linear(x, self.down), self.up.T)


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def block_forward(
    hidden: Tensor, text_key: Tensor, text_value: Tensor, projections: Sequence[Projection], norms: Sequence[Norm]
) -> Tensor:
    """`BasicTransformerBlock.forward`. The text's key and value are [batch, heads, text tokens, head width]."""
    qkv, self_out, query, cross_out, widen, narrow = projections
    (batch, tokens, width), heads = hidden.shape, text_key.shape[1]
    with torch.autocast(hidden.device.type, enabled=False):  # Everything is in the compute dtype already.
        x = hidden.reshape(batch * tokens, width).to(text_key.dtype)
        q, k, v = (part.transpose(1, 2) for part in qkv(norms[0](x)).view(batch, tokens, 3, heads, -1).unbind(2))
        x = x + self_out(attend(q, k, v).transpose(1, 2).reshape(x.shape))
        q = query(norms[1](x)).view(batch, tokens, heads, -1).transpose(1, 2)
        x = x + cross_out(attend(q, text_key, text_value).transpose(1, 2).reshape(x.shape))
        values, gates = widen(norms[2](x)).chunk(2, dim=-1)
        return (x + narrow(values * F.gelu(gates))).view(batch, tokens, width)


def _plain(layer: Any) -> Any:
    return layer.base_layer if type(layer) is lora.Linear else layer


def _adapter_shape(layer: Any) -> tuple[int, float] | None:
    return (layer.r["default"], layer.scaling["default"]) if type(layer) is lora.Linear else None


def _is_fusable(layer: Any) -> bool:
    plain = _plain(layer)
    if type(plain) not in (nn.Linear, CompactLinear) or any(p.requires_grad for p in plain.parameters()):
        return False
    return plain is layer or (
        list(layer.lora_A) == layer.active_adapters == ["default"]
        and not (layer.lora_variant or layer.merged or layer.disable_adapters or layer.lora_bias["default"])
        and isinstance(layer.lora_dropout["default"], nn.Identity)
    )


def joint_weight_of(key: str) -> str:
    """The kind of joint weight into which fusing moves the weight of this name; empty if it stays."""
    match = re.search(r"(attn1)\.to_[qkv]\.weight$|(attn2)\.to_[kv]\.weight$", key)
    return match[1] or match[2] if match else ""


def _join(layers: Sequence[Any]) -> Projection:
    """Several frozen layers as one. Their weights become views of the joint one, so no memory is added."""
    plains = [_plain(layer) for layer in layers]
    if len(plains) == 1:
        return Projection(plains[0].weight.detach(), getattr(plains[0], "weight_scale", None), plains[0].bias)
    weight = plains[0].weight.new_empty(sum(p.out_features for p in plains), plains[0].in_features)
    for plain, rows in zip(plains, weight.chunk(len(plains)), strict=True):
        plain.weight.data = rows.copy_(plain.weight)
        if rows.is_cpu and rows.nbytes > 1 << 20:
            release_host_memory()
    has_scale = getattr(plains[0], "weight_scale", None) is not None
    return Projection(weight, torch.cat([plain.weight_scale for plain in plains]) if has_scale else None, None)


class _Stack:
    """The adapters of many layers with one shape and scale."""

    def __init__(self, layers: Sequence[Any], parts: int) -> None:
        self.downs = [layer.lora_A["default"].weight for layer in layers]
        self.ups = [layer.lora_B["default"].weight for layer in layers]
        self.parts = parts
        diagonal = layers[0].scaling["default"] * torch.eye(parts)
        self.diagonal = diagonal.view(parts, 1, parts, 1).to(self.ups[0].device)

    def __call__(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """For each run of `parts` layers with one input: their As stacked, and their scaled Bs on a diagonal."""
        (outputs, rank), count = self.ups[0].shape, len(self.ups) // self.parts
        downs = torch.stack(self.downs).view(count, self.parts * rank, -1)
        # Going through a flat shape makes the gradient contiguous in one copy, not in one for each parameter.
        ups = torch.stack(self.ups).flatten().view(count, self.parts, outputs, 1, rank) * self.diagonal
        return downs.to(dtype), ups.view(count, self.parts * outputs, -1).to(dtype)


def _layer_groups(block: Any) -> list[list[Any]]:
    own, cross, feedforward = block.attn1, block.attn2, block.ff.net
    singles = (own.to_out[0], cross.to_q, cross.to_out[0], feedforward[0].proj, feedforward[2])
    return [[own.to_q, own.to_k, own.to_v], *([layer] for layer in singles), [cross.to_k, cross.to_v]]


def _is_stock(block: Any) -> bool:
    if block.norm_type != "layer_norm" or block.attn2 is None or block.only_cross_attention:
        return False
    groups, modules = _layer_groups(block), list(block.modules())
    return (
        type(block.ff.net[0]) is GEGLU
        and all(
            type(a.processor) is AttnProcessor2_0 and _plain(a.to_q).bias is None for a in (block.attn1, block.attn2)
        )
        and all(type(n) is nn.LayerNorm and not n.weight.requires_grad for n in (block.norm1, block.norm2, block.norm3))
        and all(type(module) in STOCK_TYPES for module in modules)
        and all(map(_is_fusable, (layer for group in groups for layer in group)))
        and all(len(set(map(_adapter_shape, group))) == 1 for group in groups)
        and not any(isinstance(module, nn.Dropout) and module.p for module in modules)
        and not any("forward" in vars(module) and not is_unified(module) for module in modules)
        and not any(hooks for module in modules for hooks in _hook_tables(module))
    )


def _hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


class _Watch:
    """Tells, cheaply enough to ask at each forward pass, whether the blocks are still as they were fused."""

    def __init__(self, unet: Any, blocks: Sequence[nn.Module]) -> None:
        self.modules: list[Any] = [module for block in blocks for module in block.modules()]
        self.hook_tables = [table for module in self.modules for table in _hook_tables(module)]
        self.attributes = [vars(module) for module in self.modules]
        self.children = [module._modules for module in self.modules if module._modules]
        self.adapters = [module for module in self.modules if type(module) is lora.Linear]
        self.parameters = [module._parameters for module in self.modules if module._parameters]
        self.transformers = [module for module in unet.modules() if hasattr(module, "transformer_blocks")]
        self.as_fused = self._snapshot()

    def _snapshot(self) -> list[Any]:
        return [
            [(values.get("forward"), values.get("processor")) for values in self.attributes],
            [tuple(children.values()) for children in self.children],
            [
                (a.scaling["default"], a._disable_adapters, bool(a.merged_adapters), a._active_adapter)
                for a in self.adapters
            ],
            [(id(p["weight"]), p["weight"].data_ptr(), p["weight"].requires_grad) for p in self.parameters],
            [(t.gradient_checkpointing, tuple(t.transformer_blocks)) for t in self.transformers],
        ]

    def unchanged(self) -> bool:
        return not any(self.hook_tables) and self._snapshot() == self.as_fused


class FusedBlocks:
    """Installs itself in `unet`. A forward pass takes the stock path if a block was hooked, moved or replaced."""

    def __init__(self, unet: Any, blocks: Sequence[Any]) -> None:
        self.blocks, self.dtype = blocks, blocks[0].norm1.weight.dtype
        self.function: Callable[..., Tensor] = block_forward
        self.recomputed_blocks: set[nn.Module] = set()
        self.pending: dict[int, tuple[Any, ...]] = {}
        self.has_stepped_aside = False
        self.norms = [[Norm(n.weight, n.bias, n.eps) for n in (b.norm1, b.norm2, b.norm3)] for b in blocks]
        groups = [_layer_groups(block) for block in blocks]
        self.frozen = [[_join(group) for group in own[:-1]] for own in groups]

        alike, text_alike = defaultdict(list), defaultdict(list)
        for index, own in enumerate(groups):
            for slot, group in enumerate(own[:-1]):
                if adapter := _adapter_shape(group[0]):
                    alike[len(group), _plain(group[0]).weight.shape, adapter].append((index, slot))
            text_alike[_plain(own[-1][0]).weight.shape, _adapter_shape(own[-1][0])].append(index)
        self.stacks = [
            (places, _Stack([layer for index, slot in places for layer in groups[index][slot]], parts))
            for (parts, _, _), places in alike.items()
        ]
        self.text_groups = []
        for (shape, adapter), alike_indices in text_alike.items():
            # The text's gradient sums over all of a group's outputs, and over all of its adapters' ranks.
            terms = 2 * max(shape[0], adapter[0] if adapter else 0)
            most = max(1, longest_reduction(blocks[0].norm1.weight.device) // terms)
            for start in range(0, len(alike_indices), most):
                indices = alike_indices[start : start + most]
                layers = [layer for index in indices for layer in groups[index][-1]]
                self.text_groups.append((indices, _join(layers), _Stack(layers, 1) if adapter else None))

        for index, block in enumerate(blocks):
            block.forward = partial(self._block, index, block.forward)
        self.watch = _Watch(unet, blocks)
        unet.register_forward_pre_hook(self._before, with_kwargs=True)
        unet.register_forward_hook(self._after, always_call=True)

    def _before(self, unet: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        text = args[2] if len(args) > 2 else kwargs["encoder_hidden_states"]
        extras = ("attention_mask", "encoder_attention_mask", "cross_attention_kwargs")
        if len(args) > 3 or any(kwargs.get(name) is not None for name in extras) or not self.watch.unchanged():
            if not self.has_stepped_aside:
                say("A transformer block was changed or given extra inputs, so the stock blocks run unfused.")
            self.has_stepped_aside = True
            return
        with torch.autocast(text.device.type, enabled=False):
            projections = [list(own) for own in self.frozen]
            for places, stack in self.stacks:
                for (index, slot), down, up in zip(
                    places, *(packed.unbind() for packed in stack(self.dtype)), strict=True
                ):
                    projections[index][slot] = projections[index][slot]._replace(down=down, up=up)
            flat_text = text.flatten(0, 1).to(self.dtype)
            for indices, frozen, text_stack in self.text_groups:
                layers = 2 * len(indices)
                outputs = frozen(flat_text).view(len(flat_text), layers, -1).transpose(0, 1)
                if text_stack:
                    downs, ups = text_stack(self.dtype)
                    inner = F.linear(flat_text, downs.flatten(0, 1)).view(len(flat_text), layers, -1).transpose(0, 1)
                    outputs = torch.baddbmm(outputs, inner, ups.transpose(1, 2))
                pairs = iter(outputs.unflatten(1, text.shape[:2]).unbind())
                for index, key, value in zip(indices, pairs, pairs, strict=True):
                    heads = self.blocks[index].attn2.heads
                    key, value = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (key, value))
                    self.pending[index] = (key, value, projections[index], self.norms[index])

    def _after(self, *_: Any) -> None:
        self.pending.clear()

    def _block(self, index: int, stock: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        function: Callable[..., Tensor] = partial(stock, **kwargs)
        if index in self.pending:  # Bound now, so that recomputing in backward sees this pass's tensors.
            key, value, projections, norms = self.pending.pop(index)
            function, args = partial(self.function, projections=projections, norms=norms), (key, value)
        is_recomputed = self.blocks[index] in self.recomputed_blocks
        return recomputed(function, hidden, *args) if is_recomputed else function(hidden, *args)


def _blocks_of(unet: nn.Module) -> list[Any]:
    return [module for module in unet.modules() if isinstance(module, BasicTransformerBlock)]


def can_fuse(unet: Any) -> bool:
    """True for a UNet whose blocks are frozen, with or without plain LoRAs."""
    if not isinstance(unet, UNet2DConditionModel) or unet.encoder_hid_proj is not None:
        return False
    blocks = _blocks_of(unet)
    return bool(blocks) and all(map(_is_stock, blocks)) and not unet.is_gradient_checkpointing


def fuse_blocks(unet: Any) -> FusedBlocks | None:
    return FusedBlocks(unet, _blocks_of(unet)) if can_fuse(unet) else None
