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

# Two functions. The first gives a step's output; the second turns the output's gradient into the input's.
Recomputed = tuple[Callable[[], Tensor], Callable[[Tensor], Tensor]]


class Norm(NamedTuple):
    """A frozen LayerNorm."""

    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)

    def recompute(self, x: Tensor) -> Recomputed:
        shape = self.weight.shape
        output, mean, rstd = torch.native_layer_norm(x, shape, self.weight, self.bias, self.eps)

        def backward(grad_output: Tensor) -> Tensor:
            wanted = [True, False, False]  # The gradient of x, and not those of the weight and bias.
            return aten.native_layer_norm_backward(grad_output, x, shape, mean, rstd, self.weight, self.bias, wanted)[0]

        return lambda: output, backward


class Geglu:
    """values * gelu(gates), where the values and gates are the two halves of the input."""

    def __call__(self, x: Tensor) -> Tensor:
        values, gates = x.chunk(2, dim=-1)
        return values * F.gelu(gates)

    def recompute(self, x: Tensor) -> Recomputed:
        values, gates = x.chunk(2, dim=-1)
        gelu_gates = F.gelu(gates)

        def backward(grad_output: Tensor) -> Tensor:
            # grad_values = grad_output * gelu(gates)
            # grad_gates = grad_output * values * gelu'(gates)
            if not writes_to_views(x.device):
                return torch.cat([grad_output * gelu_gates, aten.gelu_backward(grad_output * values, gates)], dim=-1)
            grad_x = torch.empty_like(x)
            grad_values, grad_gates = grad_x.chunk(2, dim=-1)
            torch.mul(grad_output, gelu_gates, out=grad_values)
            aten.gelu_backward.grad_input(grad_output.mul_(values), gates, grad_input=grad_gates)
            return grad_x

        return lambda: values * gelu_gates, backward


def _recompute(before: Norm | Geglu | None, x: Tensor) -> Recomputed:
    if before is None:
        return lambda: x, lambda grad_output: grad_output
    return before.recompute(x)


def _split_parts(columns: Tensor, parts: int) -> Tensor:
    """View [rows, parts * width] as [parts, rows, width]."""
    return columns.unflatten(1, (parts, -1)).transpose(0, 1)


def _masked(x: Tensor, mask: Tensor | None, factor: float) -> Tensor:
    """Repeat a dropout with the mask that it drew: x * mask * factor, which is what dropout's backward computes."""
    if mask is None:
        return x
    return aten.native_dropout_backward(x.expand_as(mask), mask, factor)


class Projection(NamedTuple):
    """`parts` layers that read one input. Their weights, and their LoRAs' down matrices, lie one below the other.

    y = (x @ weight.T + inner @ up.T) * (1 + gain) + bias, where inner = x @ down.T
    """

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
        """Return x @ weight.T, inner = dropout(x) @ down.T, and the mask of that dropout."""
        bias = self.bias if self.gain is None else None  # DoRA's gain must not scale it, so it is added later.
        y = frozen_linear(x, self.weight, self.scale, bias)
        if down is None:
            return y, None, None
        if not self.input_dropout:
            return y, F.linear(x, down), None
        # Each part draws its own mask, as separate layers would.
        dropped, mask = torch.native_dropout(x.expand(self.parts, *x.shape), self.input_dropout, True)
        inner = torch.bmm(dropped, down.unflatten(0, (self.parts, -1)).mT)
        return y, inner.transpose(0, 1).flatten(1), mask

    def _dropped(self, inner: Tensor) -> Tensor:
        """Apply kohya's dropouts, which act between the down and up matrices."""
        if self.inner_dropout:
            inner = F.dropout(inner, self.inner_dropout)
        if self.inner_mask is not None:
            inner = (inner.unflatten(0, (len(self.inner_mask), -1)) * self.inner_mask).flatten(0, 1)
        return inner

    def __call__(self, x: Tensor, before: Norm | Geglu | None = None) -> Tensor:
        """Project `before(x)` to [rows, parts * outputs]. The parts' `up` matrices must lie on a diagonal."""
        recomputing_saves_memory = self.down is not None or isinstance(before, Geglu)
        # A compiler decides for itself what to recompute.
        if recomputing_saves_memory and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            y, inner = _Products.apply(x, self.down, self, before)
        else:
            y, inner, _ = self.products(x if before is None else before(x), self.down)
        if inner is not None and self.up is not None:
            y = y.addmm_(self._dropped(inner), self.up.T)
        if self.gain is None:
            return y
        y = torch.addcmul(y, y, self.gain)
        return y if self.bias is None else y.add_(self.bias)

    def by_part(self, x: Tensor) -> Tensor:
        """Project `x` to [parts, rows, outputs], for too many parts to put on a diagonal. They have no bias."""
        y, inner, _ = self.products(x, self.down)
        y = _split_parts(y, self.parts)
        if inner is not None and self.up is not None:
            y = torch.baddbmm(y, _split_parts(self._dropped(inner), self.parts), self.up.mT)
        if self.gain is None:
            return y
        return torch.addcmul(y, y, self.gain.view(self.parts, 1, -1))


class _Products(torch.autograd.Function):
    """`Projection.products` of h = before(x), keeping x for backward and recomputing h there.

    Forward:   y = h @ weight.T
               inner = dropout(h) @ down.T
    Backward:  grad_down = grad_inner.T @ dropout(h)
               grad_h = grad_y @ weight + dropout(grad_inner @ down), with the same mask
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor | None, layer: Projection, before: Norm | Geglu | None) -> Any:
        y, inner, mask = layer.products(x if before is None else before(x), down)
        ctx.save_for_backward(x, down, mask)
        ctx.weight = layer.weight
        ctx.scale = layer.scale
        ctx.before = before
        ctx.dropout_factor = 1 / (1 - layer.input_dropout)
        return y, inner

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_y: Tensor, grad_inner: Tensor) -> Any:
        x, down, mask = ctx.saved_tensors
        needs_grad_x, needs_grad_down, _, _ = ctx.needs_input_grad
        compute_h, before_backward = _recompute(ctx.before, x)
        if mask is not None:  # Each part has its own mask, so the products go part by part.
            parts = len(mask)
            grad_inner = _split_parts(grad_inner, parts)
            down = down.unflatten(0, (parts, -1))

        grad_down = None
        if needs_grad_down:
            grad_down = (grad_inner.mT @ _masked(compute_h(), mask, ctx.dropout_factor)).flatten(0, -2)

        grad_x = None
        if needs_grad_x:
            grad_h = frozen_linear_backward(grad_y, ctx.weight, ctx.scale)
            if mask is not None:
                for grad_dropped, part_mask in zip(torch.bmm(grad_inner, down), mask, strict=True):
                    grad_h.addcmul_(grad_dropped, part_mask, value=ctx.dropout_factor)
            elif down is not None:
                grad_h.addmm_(grad_inner, down)
            grad_x = before_backward(grad_h)
        return grad_x, grad_down, None, None
