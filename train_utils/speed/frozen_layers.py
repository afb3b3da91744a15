"""A UNet's frozen convolutions and group norms, keeping less for backward. The modules are still called, hooks and all.

torch's convolution keeps its input, which only its weight's gradient needs. On a GPU, autocast runs a norm in fp32, and
that copy is kept, as is the fp32 result for the activation behind it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..precision.modules import is_original
from .quantization import frozen_conv2d

STOCK_CONVOLUTION = nn.Conv2d.forward


def _is_frozen(layer: Any) -> bool:
    return layer.weight is not None and not any(p.requires_grad for p in layer.parameters(recurse=False))


def _is_plain(conv: Any) -> bool:
    is_patched = type(conv).forward is not STOCK_CONVOLUTION or "_conv_forward" in vars(conv)
    return (
        not is_patched
        and conv.padding_mode == "zeros"
        and conv.groups == 1
        and conv.dilation == (1, 1)
        and type(conv.padding) is tuple  # Not "same" or "valid".
    )


def _convolve(conv: Any, x: Tensor) -> Tensor:
    if not (x.requires_grad and _is_frozen(conv) and _is_plain(conv)):
        return type(conv).forward(conv, x)
    return frozen_conv2d(x.to(conv.weight.dtype), conv.weight, None, conv.bias, conv.stride, conv.padding)


def _normalize(norm: Any, x: Tensor) -> Tensor:
    if not _is_frozen(norm):
        return type(norm).forward(norm, x)
    with torch.autocast(x.device.type, enabled=False):
        return type(norm).forward(norm, x.to(norm.weight.dtype))


FORWARDS: dict[type, Callable[[Any, Tensor], Tensor]] = {nn.Conv2d: _convolve, nn.GroupNorm: _normalize}


def lean_layers(model: nn.Module) -> list[Any]:
    """Return the frozen, unpatched convolutions and group norms, which can take `lean_forward`."""
    if not is_original(nn.Conv2d, "forward"):
        return []
    unpatched = [module for module in model.modules() if type(module) in FORWARDS and "forward" not in vars(module)]
    return [layer for layer in unpatched if _is_frozen(layer)]


def lean_forward(layer: nn.Module) -> Callable[[Tensor], Tensor]:
    return partial(FORWARDS[type(layer)], layer)
