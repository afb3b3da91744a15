"""From peft's many small modules to a few large tensors, once for each forward pass."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..precision.devices import release_host_memory
from .projection import Projection
from .stock_layers import AdapterKind, plain_layer


def joint_weight_of(key: str) -> str:
    """The kind of joint weight into which fusing moves the UNet's weight of this name; empty if it stays."""
    match = re.search(r"(attn1)\.to_[qkv]\.weight$|(attn2)\.to_[kv]\.weight$", key)
    return match[1] or match[2] if match else ""


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    """They become views of the result, so no memory is added."""
    if len(parameters) == 1:
        return parameters[0].detach()
    whole = parameters[0].new_empty(len(parameters) * len(parameters[0]), *parameters[0].shape[1:])
    for parameter, rows in zip(parameters, whole.chunk(len(parameters)), strict=True):
        parameter.data = rows.copy_(parameter)
        if rows.is_cpu and rows.nbytes > 1 << 20:
            release_host_memory()
    return whole


def join(layers: Sequence[Any]) -> Projection:
    """Frozen layers of one shape as one."""
    plains = list(map(plain_layer, layers))
    scale = None if getattr(plains[0], "weight_scale", None) is None else torch.cat([p.weight_scale for p in plains])
    bias = None if plains[0].bias is None else _joined([plain.bias for plain in plains])
    return Projection(_joined([plain.weight for plain in plains]), scale, bias, len(plains))


def _weights(layers: Sequence[Any], table: str) -> list[Tensor]:
    return [module.weight for layer in layers for module in getattr(layer, table).values()]


class AdapterStack:
    """The adapters of joined layers that are all alike, which are stacked, scaled and cast at once."""

    def __init__(
        self, frozen: Sequence[Projection], layers: Sequence[Any], kind: AdapterKind, *, on_diagonal: bool
    ) -> None:
        self.frozen, self.kind, self.parts = frozen, kind, frozen[0].parts
        self.downs, self.ups, self.magnitudes = (
            _weights(layers, table) for table in ("lora_A", "lora_B", "lora_magnitude_vector")
        )
        self.on_diagonal, self.first_layer = on_diagonal, layers[0]

    @property
    def scale(self) -> float:
        return next(iter(self.first_layer.scaling.values()))

    def _gains(self, downs: Tensor, ups: Tensor, dtype: torch.dtype) -> Tensor:
        """|W + BA|^2 is |W|^2 + the rows' sums of (2 W A' + B A A') * B, so no whole update is needed."""
        with torch.no_grad():  # As in the DoRA paper and in peft, the norm counts as a constant.
            weights = [each.weight.unflatten(0, (self.parts, -1)) for each in self.frozen]
            own = torch.stack([torch.linalg.vector_norm(weight, dim=-1, dtype=torch.float32) for weight in weights])
            crossed = torch.stack([w.to(dtype) @ down.mT for w, down in zip(weights, downs.to(dtype), strict=True)])
            downs, ups = downs.float(), self.scale * ups.float()
            norms = (own.square() + ((2 * crossed + ups @ (downs @ downs.mT)) * ups).sum(dim=-1)).sqrt()
        return (torch.stack(self.magnitudes).view_as(norms) / norms - 1).flatten(1).to(dtype)

    def __call__(self, dtype: torch.dtype, batch: int, *, is_training: bool) -> list[Projection]:
        kind, count, (outputs, rank) = self.kind, len(self.frozen), self.ups[0].shape
        kind = kind if is_training else kind.without_dropout()
        downs = torch.stack(self.downs).view(count, self.parts, rank, -1)
        # Going through a flat shape makes the gradient contiguous in one copy, not in one for each parameter.
        ups = torch.stack(self.ups).flatten().view(count, self.parts, outputs, rank)
        gains = self._gains(downs, ups, dtype) if kind.is_dora else None
        downs, ups = downs.flatten(1, 2).to(dtype), (ups if self.scale == 1 else ups * self.scale).to(dtype)
        if self.on_diagonal and self.parts > 1:
            diagonal = torch.eye(self.parts, dtype=dtype, device=ups.device).view(-1, 1, self.parts, 1)
            ups = (ups[..., None, :] * diagonal).flatten(3).flatten(1, 2)
        else:
            ups = ups.squeeze(1)
        tensors = {"down": downs, "up": ups, "gain": gains}
        tensors["inner_mask"] = kind.inner_dropout.masks(downs, count, batch, self.parts, rank)
        names, rows = zip(*((name, each.unbind()) for name, each in tensors.items() if each is not None), strict=True)
        chances = {"input_dropout": kind.input_dropout, "inner_dropout": kind.inner_dropout.network}
        return [
            frozen._replace(**dict(zip(names, own, strict=True)), **chances)
            for frozen, *own in zip(self.frozen, *rows, strict=True)
        ]
