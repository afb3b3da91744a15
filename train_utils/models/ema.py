"""An exponential moving average of the trained weights."""

from collections.abc import Mapping

import torch
from torch import Tensor


class MovingAverage:
    """Works on whatever part of each weight this process holds, so sharded training shards the average too."""

    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        self.decay = decay
        self.averages = {name: weight.detach().float().clone() for name, weight in weights.items()}

    @torch.no_grad()
    def update(self, weights: Mapping[str, Tensor], step: int) -> None:
        decay = min(self.decay, step / (9 + step)) if step > 1 else 0.0  # Or the starting weights would linger.
        averages, current = list(self.averages.values()), list(weights.values())
        if all(weight.dtype == torch.float32 for weight in current):
            torch._foreach_lerp_(averages, current, 1 - decay)
        else:
            for average, weight in zip(averages, current, strict=True):
                average.lerp_(weight.float(), 1 - decay)
