"""Gradient checkpointing that replays dropout correctly on every device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def _replay_mps_randomness() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Return the contexts for the forward pass and for its recomputation, which replays MPS's generator.

    torch replays only the CPU's and CUDA's, and would differentiate another dropout mask.
    """
    at_forward = torch.mps.get_rng_state()

    @contextmanager
    def replay() -> Iterator[None]:
        now = torch.mps.get_rng_state()
        torch.mps.set_rng_state(at_forward)
        try:
            yield
        finally:
            torch.mps.set_rng_state(now)

    return nullcontext(), replay()


def checkpointed(function: Callable[..., Any], first: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`function(first, ...)`, keeping only its inputs for backward."""
    if not torch.is_grad_enabled():
        return function(first, *args, **kwargs)
    replay: dict[str, Any] = {"context_fn": _replay_mps_randomness} if first.is_mps else {}
    return checkpoint(partial(function, **kwargs), first, *args, use_reentrant=False, **replay)
