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
from torch import Tensor, nn

from ..console import say
from ..precision.attention import attend
from ..precision.devices import longest_reduction, release_host_memory
from ..precision.gradient_checkpointing import checkpointed
from ..precision.modules import forward_of
from .quantization import frozen_linear
from .stock_blocks import Watch, adapter_shape, can_fuse, layer_groups, plain_layer, transformer_blocks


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


def _adapter_weights(layer: Any) -> tuple[Tensor, Tensor]:
    (down,), (up,) = layer.lora_A.values(), layer.lora_B.values()
    return down.weight, up.weight


def joint_weight_of(key: str) -> str:
    """The kind of joint weight into which fusing moves the weight of this name; empty if it stays."""
    match = re.search(r"(attn1)\.to_[qkv]\.weight$|(attn2)\.to_[kv]\.weight$", key)
    return match[1] or match[2] if match else ""


def _join(layers: Sequence[Any]) -> Projection:
    """Several frozen layers as one. Their weights become views of the joint one, so no memory is added."""
    plains = [plain_layer(layer) for layer in layers]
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
        self.downs, self.ups = zip(*map(_adapter_weights, layers), strict=True)
        self.parts = parts
        diagonal = next(iter(layers[0].scaling.values())) * torch.eye(parts)
        self.diagonal = diagonal.view(parts, 1, parts, 1).to(self.ups[0].device)

    def __call__(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """For each run of `parts` layers with one input: their As stacked, and their scaled Bs on a diagonal."""
        (outputs, rank), count = self.ups[0].shape, len(self.ups) // self.parts
        downs = torch.stack(self.downs).view(count, self.parts * rank, -1)
        # Going through a flat shape makes the gradient contiguous in one copy, not in one for each parameter.
        ups = torch.stack(self.ups).flatten().view(count, self.parts, outputs, 1, rank) * self.diagonal
        return downs.to(dtype), ups.view(count, self.parts * outputs, -1).to(dtype)


class FusedBlocks:
    """Installs itself in `unet`. A forward pass takes the stock path if a block was hooked, moved or replaced."""

    def __init__(self, unet: Any, blocks: Sequence[Any]) -> None:
        self.blocks, self.dtype = blocks, blocks[0].norm1.weight.dtype
        self.function: Callable[..., Tensor] = block_forward
        self.checkpointed_blocks: set[nn.Module] = set()
        self.pending: dict[int, tuple[Any, ...]] = {}
        self.has_stepped_aside = False
        self.norms = [[Norm(n.weight, n.bias, n.eps) for n in (b.norm1, b.norm2, b.norm3)] for b in blocks]
        groups = [layer_groups(block) for block in blocks]
        self.frozen = [[_join(group) for group in own[:-1]] for own in groups]

        alike, text_alike = defaultdict(list), defaultdict(list)
        for index, own in enumerate(groups):
            for slot, group in enumerate(own[:-1]):
                if adapter := adapter_shape(group[0]):
                    alike[len(group), plain_layer(group[0]).weight.shape, adapter].append((index, slot))
            text_alike[plain_layer(own[-1][0]).weight.shape, adapter_shape(own[-1][0])].append(index)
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
            block.forward = partial(self._block, index, forward_of(block))
        self.watch = Watch(unet, blocks)
        unet.register_forward_pre_hook(self._before, with_kwargs=True)
        unet.register_forward_hook(self._after, always_call=True)

    def _before(self, unet: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        text = args[2] if len(args) > 2 else kwargs["encoder_hidden_states"]
        extras = ("attention_mask", "encoder_attention_mask", "cross_attention_kwargs")
        if len(args) > 3 or any(kwargs.get(name) is not None for name in extras) or not self.watch.is_unchanged():
            if not self.has_stepped_aside:
                say("A transformer block was changed or given extra inputs, so the stock blocks run unfused.")
            self.has_stepped_aside = True
            return
        adapters_are_on = self.watch.adapters_are_on()
        with torch.autocast(text.device.type, enabled=False):
            projections = [list(own) for own in self.frozen]
            for places, stack in self.stacks if adapters_are_on else ():
                for (index, slot), down, up in zip(
                    places, *(packed.unbind() for packed in stack(self.dtype)), strict=True
                ):
                    projections[index][slot] = projections[index][slot]._replace(down=down, up=up)
            flat_text = text.flatten(0, 1).to(self.dtype)
            for indices, frozen, text_stack in self.text_groups:
                layers = 2 * len(indices)
                outputs = frozen(flat_text).view(len(flat_text), layers, -1).transpose(0, 1)
                if text_stack and adapters_are_on:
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
        is_checkpointed = self.blocks[index] in self.checkpointed_blocks
        return checkpointed(function, hidden, *args) if is_checkpointed else function(hidden, *args)


def fuse_blocks(unet: Any) -> FusedBlocks | None:
    return FusedBlocks(unet, transformer_blocks(unet)) if can_fuse(unet) else None
