"""The outcome of one comparison with the CPU."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# Relative errors that rounding explains. A wrong operator is off by far more.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 0.15}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "WRONG", "avoided", "unavailable"]  # Avoided: wrong, but training here does not use it.
    detail: str  # If it is unavailable, another library's message, which may hold a path.


def relative_error(actual: Tensor, expected: Tensor) -> float:
    difference = (actual.detach().cpu().float() - expected.detach()).norm()
    error = (difference / expected.detach().norm().clamp(min=1e-12)).item()
    return error if math.isfinite(error) else math.inf


def judged(check: str, error: float, dtype: torch.dtype, where: str = "") -> Finding:
    """Judge a relative error by what rounding in `dtype` explains. `where` is added only if it is too large."""
    detail = f"relative error {error:.1e}"
    if error <= TOLERANCE[dtype]:
        return Finding(check, "ok", detail)
    return Finding(check, "WRONG", detail + where)
