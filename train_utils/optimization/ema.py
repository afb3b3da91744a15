"""An exponential moving average of the trained weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..private import torch_private


class EMA:
    """Validation and the export use it. Override `decay_at` for another warm-up.

    It works on whatever part of each weight this process holds, so sharded training shards the average too.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.averages: dict[str, Tensor] = {}

    def decay_at(self, step: int) -> float:
        return min(self.decay, step / (9 + step)) if step > 1 else 0.0  # Or the starting weights would linger.

    def start(self, weights: Mapping[str, Tensor]) -> None:
        self.averages = {name: weight.detach().float().clone() for name, weight in weights.items()}

    @torch.no_grad()
    def update(self, weights: Mapping[str, Tensor], step: int) -> None:
        averages, current, share = list(self.averages.values()), list(weights.values()), 1 - self.decay_at(step)
        if all(weight.dtype == torch.float32 for weight in current):
            torch_private.lerp_(averages, current, share)
        else:
            for average, weight in zip(averages, current, strict=True):
                average.lerp_(weight.float(), share)
