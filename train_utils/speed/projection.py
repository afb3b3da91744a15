"""Frozen linear layers with their LoRAs, on plain tensors.

A LoRA's gradient needs its layer's input. Where that is a norm's or GEGLU's result, backward computes it again from
what those keep anyway. No matrix product is repeated, and a transformer block keeps 17 tensors of its width, not 28.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..precision.devices import writes_to_views
from .quantization import frozen_linear, frozen_linear_backward

aten = torch.ops.aten
Again = tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]  # The result, and from its gradient the input's.


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def again(self, x: Tensor) -> Again:
        shape, weights = self.weight.shape, (self.weight, self.bias)
        result, *statistics = torch.native_layer_norm(x, shape, *weights, self.eps)

        def backward(gradient: Tensor) -> Tensor:
            return aten.native_layer_norm_backward(gradient, x, shape, *statistics, *weights, [True, False, False])[0]

        return lambda: result, backward


class Geglu:
    def __call__(self, x: Tensor) -> Tensor:
        values, gates = x.chunk(2, dim=-1)
        return values * F.gelu(gates)

    def again(self, x: Tensor) -> Again:
        values, gates = x.chunk(2, dim=-1)
        opened = F.gelu(gates)

        def backward(gradient: Tensor) -> Tensor:
            if not writes_to_views(x.device):
                return torch.cat([gradient * opened, aten.gelu_backward(gradient * values, gates)], dim=-1)
            of_values, of_gates = (whole := torch.empty_like(x)).chunk(2, dim=-1)
            torch.mul(gradient, opened, out=of_values)
            aten.gelu_backward.grad_input(gradient.mul_(values), gates, grad_input=of_gates)
            return whole

        return lambda: values * opened, backward


def _by_part(columns: Tensor, parts: int) -> Tensor:
    """[rows, parts * width] as [parts, rows, width]."""
    return columns.unflatten(1, (parts, -1)).transpose(0, 1)


def _masked(x: Tensor, mask: Tensor | None, factor: float) -> Tensor:
    """Dropout again, with the mask that it had. That is the arithmetic of its backward."""
    return x if mask is None else aten.native_dropout_backward(x.expand_as(mask), mask, factor)


class Projection(NamedTuple):
    """`parts` layers that read one input. Their weights, and their LoRAs' down matrices, lie one below the other."""

    weight: Tensor
    scale: Tensor | None  # Of an fp8 weight.
    bias: Tensor | None
    parts: int
    down: Tensor | None = None
    up: Tensor | None = None  # With the adapter's scale in it.
    gain: Tensor | None = None  # DoRA's factor for each output, less 1: in bf16 it would otherwise round to 1.
    input_dropout: float = 0.0
    inner_dropout: float = 0.0
    inner_mask: Tensor | None = None  # [batch, 1, parts * rank]

    def products(self, x: Tensor, down: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """With the frozen weight and with the down matrices; and the mask of the input's dropout."""
        y = frozen_linear(x, self.weight, self.scale, self.bias if self.gain is None else None)
        if down is None or not self.input_dropout:
            return y, None if down is None else F.linear(x, down), None
        dropped, mask = torch.native_dropout(x.expand(self.parts, *x.shape), self.input_dropout, True)
        inner = torch.bmm(dropped, down.unflatten(0, (self.parts, -1)).mT)
        return y, inner.transpose(0, 1).flatten(1), mask

    def _dropped(self, inner: Tensor) -> Tensor:
        if self.inner_dropout:
            inner = F.dropout(inner, self.inner_dropout)
        if self.inner_mask is not None:
            inner = (inner.unflatten(0, (len(self.inner_mask), -1)) * self.inner_mask).flatten(0, 1)
        return inner

    def __call__(self, x: Tensor, before: Norm | Geglu | None = None) -> Tensor:
        """Of `before(x)`, for `up` matrices on a diagonal. A compiler decides for itself what to compute again."""
        keeps_more = self.down is not None or isinstance(before, Geglu)
        if keeps_more and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            y, inner = _Products.apply(x, self.down, self, before)
        else:
            y, inner, _ = self.products(x if before is None else before(x), self.down)
        if inner is not None and self.up is not None:
            y = y.addmm_(self._dropped(inner), self.up.T)
        if self.gain is None:
            return y
        y = torch.addcmul(y, y, self.gain)
        return y if self.bias is None else y.add_(self.bias)

    def apart(self, x: Tensor) -> Tensor:
        """[parts, rows, outputs], for too many parts to put on a diagonal. They have no bias."""
        y, inner, _ = self.products(x, self.down)
        y = _by_part(y, self.parts)
        if inner is not None and self.up is not None:
            y = torch.baddbmm(y, _by_part(self._dropped(inner), self.parts), self.up.mT)
        return y if self.gain is None else torch.addcmul(y, y, self.gain.view(self.parts, 1, -1))


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor | None, layer: Projection, before: Norm | Geglu | None) -> Any:
        y, inner, mask = layer.products(x if before is None else before(x), down)
        ctx.save_for_backward(x, down, mask)
        ctx.frozen, ctx.before = (layer.weight, layer.scale), before
        ctx.dropout_factor = 1 / (1 - layer.input_dropout)
        return y, inner

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_y: Tensor, of_inner: Tensor) -> Any:
        x, down, mask = ctx.saved_tensors
        result, backward = (lambda: x, lambda gradient: gradient) if ctx.before is None else ctx.before.again(x)
        of_down = of_x = None
        if mask is not None:
            of_inner, down = _by_part(of_inner, len(mask)), down.unflatten(0, (len(mask), -1))
        if ctx.needs_input_grad[1]:
            of_down = (of_inner.mT @ _masked(result(), mask, ctx.dropout_factor)).flatten(0, -2)
        if ctx.needs_input_grad[0]:
            of_x = frozen_linear_backward(of_y, *ctx.frozen)
            if mask is not None:
                for part, kept in zip(torch.bmm(of_inner, down), mask, strict=True):
                    of_x.addcmul_(part, kept, value=ctx.dropout_factor)
            elif down is not None:
                of_x.addmm_(of_inner, down)
            of_x = backward(of_x)
        return of_x, of_down, None, None
