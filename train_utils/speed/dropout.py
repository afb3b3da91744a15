"""kohya's three dropouts, which all act between LoRA's two matrices."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def kept(chance_of_dropping: float, like: Tensor, *shape: int) -> Tensor:
    return (torch.rand(shape, device=like.device) >= chance_of_dropping).to(like.dtype)


@dataclass(frozen=True)
class InnerDropout:
    """A forward hook for the down matrix. Fused blocks know it, and draw the same kinds of mask themselves."""

    network: float = 0.0  # Single numbers,
    rank: float = 0.0  # a sample's whole ranks,
    module: float = 0.0  # and the whole adapter.

    def __call__(self, down: nn.Module, _: Any, inner: Tensor) -> Tensor:
        """A dropped module is multiplied by 0, not skipped: every process then has the same gradients to exchange."""
        if not down.training:
            return inner
        if self.network:
            inner = F.dropout(inner, self.network)
        if self.rank:
            shape, rank_axis = [len(inner), *[1] * (inner.ndim - 1)], 1 if isinstance(down, nn.Conv2d) else -1
            shape[rank_axis] = inner.shape[rank_axis]
            inner = inner * (kept(self.rank, inner, *shape) / (1 - self.rank))
        return inner * kept(self.module, inner) if self.module else inner

    def masks(self, like: Tensor, count: int, batch: int, parts: int, rank: int) -> Tensor | None:
        """The last two kinds for `count` runs of `parts` layers at once: [count, batch, 1, parts * rank]."""
        if not (self.rank or self.module):
            return None
        ranks = kept(self.rank, like, count, batch, 1, parts, rank) / (1 - self.rank)
        return (ranks * kept(self.module, like, count, 1, 1, parts, 1)).flatten(3)
