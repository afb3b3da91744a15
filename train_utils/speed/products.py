"""The fastest kernel for a product with a frozen weight."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor

from ..private import torch_private

HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and torch_private.has_onednn_linear()


def prefers_onednn(x: Tensor) -> bool:
    """Whether to use oneDNN: torch gives fp32 products to MKL, which for few rows is several times slower on AMD."""
    return x.is_cpu and x.dtype == torch.float32 and HAS_ONEDNN


# Inductor takes oneDNN's own operator only with prepacked weights, but it calls a custom one as it is.
_opaque_product = torch.library.custom_op("train_utils::product", torch_private.onednn_linear, mutates_args=())
_opaque_product.register_fake(lambda x, weight, _bias: x.new_empty(*x.shape[:-1], len(weight)))


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, for where no gradient is needed."""
    if not prefers_onednn(x):
        return F.linear(x, weight, bias)
    if torch.compiler.is_compiling():
        return _opaque_product(x, weight, bias)
    return torch_private.onednn_linear(x, weight, bias)


BACKWARD_KERNELS = {"onednn": lambda gradient, weight: product(gradient, weight.T), "torch": torch.matmul}
backward_kernel: str | None = None  # Until one is chosen, oneDNN's.


def use_backward_kernel(name: str | None) -> None:
    """For the whole process, since autograd runs backward outside any context of ours."""
    global backward_kernel
    backward_kernel = name


def backward_product(gradient: Tensor, weight: Tensor) -> Tensor:
    """Compute gradient @ weight."""
    return BACKWARD_KERNELS[backward_kernel or "onednn"](gradient, weight)
