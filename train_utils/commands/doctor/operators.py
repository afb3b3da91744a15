"""Single operators that have given wrong results on MPS without raising anything."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import summary
from ...precision.manager import dtype_name
from .finding import Finding, judged, relative_error


def _strided_attention(x: Tensor) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in x.view(2, 64, 3, 4, 24).unbind(2))
    return F.scaled_dot_product_attention(query, key, value)


def _strided_conv2d(x: Tensor) -> Tensor:
    images = x.view(2, 24, 24, 32).permute(0, 3, 1, 2)[:, :16]
    kernel = x[:2304].view(16, 16, 3, 3) / 12
    return F.conv2d(images, kernel, padding=1)


def _strided_addcdiv(x: Tensor) -> Tensor:
    square = x.detach().view(192, 192)
    return square.clone().T.addcdiv_(square, square.abs() + 1, value=0.5)


def _mixed_layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x.view(-1, 64), (64,), x[:64].float(), x[64:128].float())


OPERATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "non-contiguous attention": _strided_attention,
    "non-contiguous conv2d": _strided_conv2d,
    "non-contiguous addcdiv": _strided_addcdiv,
    "where": lambda x: torch.where(x.view(192, 192).T > 0, x.view(192, 192), 2 * x.view(192, 192).T),
    "exp": lambda x: x.view(192, 192).T[::2].exp(),
    "log": lambda x: (x.abs() + 0.5).view(192, 192).T[::2].log(),
    "LayerNorm with fp32 weights": _mixed_layer_norm,
}


def _value_and_gradient(operator: Callable[[Tensor], Tensor], x: Tensor) -> list[Tensor]:
    x = x.detach().requires_grad_()
    y = operator(x)
    if not y.requires_grad:
        return [y]
    (grad_x,) = torch.autograd.grad(y.float().square().sum() / 64, x)
    return [y, grad_x]


def check_operators(device: torch.device, dtype: torch.dtype) -> Iterator[Finding]:
    x = torch.randn(192 * 192, generator=torch.Generator().manual_seed(0)).to(dtype)
    for name, operator in OPERATORS.items():
        check = f"{dtype_name(dtype)} {name}"
        try:
            actual = _value_and_gradient(operator, x.to(device))
        except (RuntimeError, TypeError) as error:  # Refusing is safe; only a silent wrong result is a fault.
            yield Finding(check, "unavailable", summary(error))
            continue
        expected = _value_and_gradient(operator, x.float())
        yield judged(check, max(map(relative_error, actual, expected)), dtype)
