"""Updating one weight at a time, for `--fused_backward` and `--full_bf16`."""

from typing import Any

import torch
from torch import Tensor


def round_stochastically(value: Tensor) -> Tensor:
    """Round fp32 to bf16, up or down with the chance that keeps the mean. Plain rounding would erase small updates."""
    # bf16 is the upper 16 bits of fp32: add a random number below 2**16, then clear the lower 16 bits.
    bits = value.view(torch.int32) + torch.randint_like(value, 1 << 16, dtype=torch.int32)
    return bits.bitwise_and_(-(1 << 16)).view(torch.float32).bfloat16()


@torch.no_grad()
def step_one(optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: Tensor) -> None:
    """Update one parameter and drop its gradient. A bf16 one is updated in fp32 and rounded back."""
    all_groups = optimizer.param_groups
    stored = parameter.data
    gradient = parameter.grad
    assert gradient is not None
    is_bf16 = stored.dtype == torch.bfloat16
    had_state = bool(optimizer.state.get(parameter))
    optimizer.param_groups = [{**group, "params": [parameter]}]
    try:
        if is_bf16:
            parameter.grad = None
            parameter.data = stored.float()
            parameter.grad = gradient.float()
        optimizer.step()
        if is_bf16:
            stored.copy_(round_stochastically(parameter.data))
    except Exception:
        if not had_state:  # If memory ran out while it was being made, a second try would find only a part of it.
            optimizer.state.pop(parameter, None)
        raise
    finally:
        optimizer.param_groups = all_groups
        parameter.grad = None
        parameter.data = stored
