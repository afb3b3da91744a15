"""Scaled dot-product attention that is safe on MPS: one dtype, contiguous inputs and bounded memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .devices import longest_reduction
from .gradient_checkpointing import checkpointed
from .modules import forward_of

MAX_SCORES = 1 << 25  # Attention scores alive at once on MPS: 128 MiB in fp32.


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """`F.scaled_dot_product_attention` in the dtype of `value`."""
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    if attn_mask is not None and attn_mask.is_floating_point() and attn_mask.dtype != value.dtype:
        # A large negative number must not round to -inf: a fully masked row would turn into NaN.
        attn_mask = attn_mask.to(value.dtype).clamp(min=torch.finfo(value.dtype).min)
    if query.is_mps:
        # Several torch releases give silently wrong results for strided inputs.
        query = query.contiguous()
        key = key.contiguous()
        value = value.contiguous()
        if attn_mask is not None:
            attn_mask = attn_mask.contiguous()
        has_many_scores = query.shape[:-1].numel() * key.shape[-2] > MAX_SCORES
        has_many_keys = key.shape[-2] > longest_reduction(key.device)
        if not is_causal and (has_many_scores or has_many_keys):
            return attend_in_chunks(query, key, value, attn_mask, dropout_p=dropout_p, **options)
    return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)


def _attend_in_short_sums(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float = 0, scale: float | None = None
) -> Tensor:
    """Compute softmax(query @ key.T * scale) @ value, a few keys at a time.

    It is for more keys than one product may sum over, as the VAE has from 1456 px on.
    """
    max_keys = longest_reduction(key.device)
    query = query * (scale or query.shape[-1] ** -0.5)
    scores = torch.cat([query @ part.mT for part in key.split(max_keys, dim=-2)], dim=-1).float()
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    weights = F.dropout(scores.softmax(dim=-1), dropout_p).to(value.dtype)
    pairs = zip(weights.split(max_keys, dim=-1), value.split(max_keys, dim=-2), strict=True)
    return torch.stack([part.contiguous() @ values for part, values in pairs]).sum(0)


def attend_in_chunks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """Attend with a few queries at a time, and recompute them in backward, for which MPS would keep all the scores."""
    scores_per_query = query.shape[:-2].numel() * key.shape[-2]
    rows = max(1, MAX_SCORES // scores_per_query)
    has_many_keys = key.shape[-2] > longest_reduction(key.device)
    function = _attend_in_short_sums if has_many_keys else F.scaled_dot_product_attention
    outputs = []
    for start in range(0, query.shape[-2], rows):
        part = query[..., start : start + rows, :].contiguous()
        part_mask = mask
        if mask is not None and mask.shape[-2] != 1:  # Otherwise one row serves every query.
            part_mask = mask[..., start : start + rows, :].contiguous()
        outputs.append(checkpointed(function, part, key, value, part_mask, **options))
    return torch.cat(outputs, dim=-2)


class _OneDtype(TorchFunctionMode):
    """Sends SDPA calls to `attend` and, without autocast, casts a linear layer's input to its weight's dtype."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "scaled_dot_product_attention":
            func = attend
        elif func is F.linear and len(args) > 1 and not torch.is_autocast_enabled(args[0].device.type):
            args = (args[0].to(args[1].dtype), *args[1:])  # diffusers hands the output projection the query's dtype.
        return func(*args, **(kwargs or {}))


def _forward_in_one_dtype(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _OneDtype():
        return forward(*args, **kwargs)


def is_unified(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) is _forward_in_one_dtype


def unify_attention_dtypes(model: nn.Module) -> None:
    """Make query, key, value and mask reach SDPA in one dtype, that of the value, throughout `model`.

    It wraps every module whose class name ends in "Attention", as those of diffusers and transformers do, or `model`
    itself if there is none. The wrapper is on the module, so it also holds when gradient checkpointing runs the module
    again during backward. Calling it twice changes nothing.
    """
    attentions = [module for module in model.modules() if type(module).__name__.endswith("Attention")]
    for module in attentions or [model]:
        if not is_unified(module):
            module.forward = partial(_forward_in_one_dtype, forward_of(module))
