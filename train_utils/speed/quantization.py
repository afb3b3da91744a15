"""Weight-only quantization: frozen layers stored in fp8 or half, and computed in a wider dtype.

The weight is widened for forward and again for backward. Plain autograd would keep the wide copy in between, which is
why diffusers' layerwise casting saves nothing in training.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from .products import backward_product, prefers_onednn, product

FP8 = torch.float8_e4m3fn
CHUNK = 1 << 21  # Elements widened at once on a CPU, so that they stay in its cache.


def narrow(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return the weight in `dtype` and, for fp8, a scale for each output that spreads it over fp8's few values."""
    if dtype != FP8:
        return weight.to(dtype), None
    weight = weight.float()
    input_dims = tuple(range(1, weight.ndim))
    scale = weight.abs().amax(dim=input_dims, keepdim=True).clamp(min=1e-12) / torch.finfo(FP8).max
    return (weight / scale).to(FP8), scale


@cache
def _scratch(dtype: torch.dtype) -> Tensor:
    return torch.empty(CHUNK, dtype=dtype)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert into one reused buffer. Thousands of short-lived ones between activations would fragment the heap."""
    if tensor.numel() > len(_scratch(dtype)):
        return tensor.to(dtype)
    return _scratch(dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)


def widen(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Undo `narrow`. On a CPU the result lies in a reused buffer, so it is valid only until the next call."""
    if weight.dtype == dtype:
        return weight
    if not weight.is_cpu or torch.compiler.is_compiling():
        return weight.to(dtype) if scale is None else weight.to(dtype).mul_(scale)
    if scale is None:
        return _converted(weight, dtype)
    # A CPU converts fp8 one number at a time. Its bits, moved into an fp16's places, are exactly its value / 256.
    bits = _converted(weight.view(torch.int8), torch.int16).mul_(1 << 7).bitwise_and_(~(1 << 14))
    return _converted(bits.view(torch.float16), dtype).mul_(256 * scale)


def _row_chunks(weight: Tensor, scale: Tensor | None) -> list[tuple[slice, Tensor, Tensor | None]]:
    """Cut a weight into pieces that are widened one at a time: each one's rows, weight and scale."""
    if weight.dtype == torch.float32:
        return [(slice(None), weight, None)]
    elements = CHUNK if weight.is_cpu else 16 * CHUNK
    step = max(1, elements // weight.shape[1])
    slices = [slice(start, start + step) for start in range(0, len(weight), step)]
    return [(rows, weight[rows], None if scale is None else scale[rows]) for rows in slices]


def frozen_linear_backward(grad_output: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """Return the input's gradient, grad_output @ weight."""
    if weight.dtype == grad_output.dtype:
        return backward_product(grad_output, weight)
    terms = [
        backward_product(grad_output[..., rows], widen(chunk, chunk_scale, grad_output.dtype))
        for rows, chunk, chunk_scale in _row_chunks(weight, scale)
    ]
    return sum(terms[1:], start=terms[0])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, scale)
        parts = [
            product(x, widen(chunk, chunk_scale, x.dtype), None if bias is None else bias[rows])
            for rows, chunk, chunk_scale in _row_chunks(weight, scale)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        weight, scale = ctx.saved_tensors
        return frozen_linear_backward(grad_output, weight, scale), None, None, None


class _Conv2d(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, *geometry: Any
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.input_shape = x.shape
        ctx.geometry = geometry
        return F.conv2d(x, widen(weight, scale, x.dtype), bias, *geometry)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        weight, scale = ctx.saved_tensors
        wide = widen(weight, scale, grad_output.dtype)
        grad_x = conv2d_input(ctx.input_shape, wide, grad_output, *ctx.geometry)
        return grad_x, None, None, None, None, None


def frozen_linear(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight.dtype == x.dtype and not prefers_onednn(x):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, scale, bias)


def frozen_conv2d(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, *geometry: Any) -> Tensor:
    """Convolve without keeping `x` for backward. `geometry` is the stride and the padding."""
    return _Conv2d.apply(x, weight, scale, bias, *geometry)


class QuantizedLinear(nn.Linear):
    keeps_weight_dtype = True
    weight_scale: Tensor | None
    compute_dtype: torch.dtype

    def forward(self, input: Tensor) -> Tensor:
        return frozen_linear(input.to(self.compute_dtype), self.weight, self.weight_scale, self.bias)


class QuantizedConv2d(nn.Conv2d):
    keeps_weight_dtype = True
    weight_scale: Tensor | None
    compute_dtype: torch.dtype

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Make a plain `nn.Conv2d`, since peft builds an adapter's convolutions from the adapted layer's class."""
        super().__init__(*args, **kwargs)
        self.__class__ = nn.Conv2d  # type: ignore[assignment]

    def forward(self, input: Tensor) -> Tensor:
        x = input.to(self.compute_dtype)
        return frozen_conv2d(x, self.weight, self.weight_scale, self.bias, self.stride, self.padding)


def can_quantize(name: str, module: nn.Module) -> bool:
    """Whether a UNet layer may be quantized: not the embeddings and outer convolutions, small and sensitive."""
    return isinstance(module, nn.Linear | nn.Conv2d) and name.startswith(("down_blocks", "mid_block", "up_blocks"))


def quantize(module: Any, weight: Tensor, stored: torch.dtype, compute: torch.dtype, device: torch.device) -> None:
    module.__class__ = QuantizedLinear if isinstance(module, nn.Linear) else QuantizedConv2d
    weight, scale = narrow(weight, stored)
    module.weight = nn.Parameter(weight.to(device), requires_grad=False)
    module.register_buffer("weight_scale", None if scale is None else scale.to(device), persistent=False)
    module.compute_dtype = compute
