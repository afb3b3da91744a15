"""From peft's many small modules to a few large tensors, once for each forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..precision.devices import release_host_memory
from .projection import Projection
from .stock_layers import AdapterKind, plain_layer


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    """Concatenate parameters by rows. They become views of the result, so no memory is added."""
    if len(parameters) == 1:
        return parameters[0].detach()
    first = parameters[0]
    whole = first.new_empty(len(parameters) * len(first), *first.shape[1:])
    for parameter, rows in zip(parameters, whole.chunk(len(parameters)), strict=True):
        parameter.data = rows.copy_(parameter)
        if rows.is_cpu and rows.nbytes > 1 << 20:
            release_host_memory()
    return whole


def join(layers: Sequence[Any]) -> Projection:
    """Join frozen layers of one shape into one projection, without their adapters."""
    plains = [plain_layer(layer) for layer in layers]
    scale = None
    if getattr(plains[0], "weight_scale", None) is not None:
        scale = torch.cat([plain.weight_scale for plain in plains])
    bias = None
    if plains[0].bias is not None:
        bias = _joined([plain.bias for plain in plains])
    weight = _joined([plain.weight for plain in plains])
    return Projection(weight, scale, bias, parts=len(plains))


def _weights(layers: Sequence[Any], table: str) -> list[Tensor]:
    return [module.weight for layer in layers for module in getattr(layer, table).values()]


class AdapterStack:
    """The adapters of joined layers that are all alike, which are stacked, scaled and cast at once."""

    def __init__(
        self, frozen: Sequence[Projection], layers: Sequence[Any], kind: AdapterKind, *, on_diagonal: bool
    ) -> None:
        self.frozen = frozen
        self.kind = kind
        self.on_diagonal = on_diagonal
        self.parts = frozen[0].parts
        self.first_layer = layers[0]
        self.downs = _weights(layers, "lora_A")
        self.ups = _weights(layers, "lora_B")
        self.magnitudes = _weights(layers, "lora_magnitude_vector")

    @property
    def scale(self) -> float:
        return next(iter(self.first_layer.scaling.values()))

    def _gains(self, downs: Tensor, ups: Tensor, dtype: torch.dtype) -> Tensor:
        """Return DoRA's magnitude / |W + B A| - 1 for each output, where A is `downs` and B the scaled `ups`.

        Row by row, |W + B A|^2 = |W|^2 + sum((2 W A.T + B A A.T) * B), so the whole of B A is never needed.
        """
        with torch.no_grad():  # As in the DoRA paper and in peft, the norm counts as a constant.
            weights = [projection.weight.unflatten(0, (self.parts, -1)) for projection in self.frozen]
            w_norms = torch.stack([torch.linalg.vector_norm(w, dim=-1, dtype=torch.float32) for w in weights])
            w_at = torch.stack([w.to(dtype) @ down.mT for w, down in zip(weights, downs.to(dtype), strict=True)])
            a = downs.float()
            b = self.scale * ups.float()
            norms = (w_norms.square() + ((2 * w_at + b @ (a @ a.mT)) * b).sum(dim=-1)).sqrt()
        return (torch.stack(self.magnitudes).view_as(norms) / norms - 1).flatten(1).to(dtype)

    def __call__(self, dtype: torch.dtype, batch: int, *, is_training: bool) -> list[Projection]:
        """Return the frozen projections with their adapters' current weights, for one forward pass."""
        kind = self.kind if is_training else self.kind.without_dropout()
        count = len(self.frozen)
        outputs, rank = self.ups[0].shape

        downs = torch.stack(self.downs).view(count, self.parts, rank, -1)
        # Going through a flat shape makes the gradient contiguous in one copy, not in one for each parameter.
        ups = torch.stack(self.ups).flatten().view(count, self.parts, outputs, rank)
        gains = self._gains(downs, ups, dtype) if kind.is_dora else None

        downs = downs.flatten(1, 2).to(dtype)
        if self.scale != 1:
            ups = ups * self.scale
        ups = ups.to(dtype)
        if self.on_diagonal and self.parts > 1:
            # Block-diagonal, [count, parts * outputs, parts * rank], so that one product serves all parts.
            diagonal = torch.eye(self.parts, dtype=dtype, device=ups.device).view(-1, 1, self.parts, 1)
            ups = (ups[..., None, :] * diagonal).flatten(3).flatten(1, 2)
        else:
            ups = ups.squeeze(1)
        inner_masks = kind.inner_dropout.masks(downs, count, batch, self.parts, rank)

        def unstack(stacked: Tensor | None) -> Sequence[Tensor | None]:
            return [None] * count if stacked is None else stacked.unbind()

        rows = zip(self.frozen, unstack(downs), unstack(ups), unstack(gains), unstack(inner_masks), strict=True)
        return [
            frozen._replace(
                down=down,
                up=up,
                gain=gain,
                inner_mask=inner_mask,
                input_dropout=kind.input_dropout,
                inner_dropout=kind.inner_dropout.network,
            )
            for frozen, down, up, gain, inner_mask in rows
        ]
