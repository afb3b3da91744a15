"""The fastest kernel for a product with a frozen weight."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def prefers_onednn(x: Tensor) -> bool:
    """torch gives fp32 products to MKL, which is several times slower than oneDNN for few rows on AMD processors."""
    return x.is_cpu and x.dtype == torch.float32 and HAS_ONEDNN and not torch.compiler.is_compiling()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, without a gradient."""
    if prefers_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)
