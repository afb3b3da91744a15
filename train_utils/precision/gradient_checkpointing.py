"""Gradient checkpointing of chosen blocks, which replays dropout correctly on every device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from .modules import forward_of

BLOCK_CLASSES = {"BasicTransformerBlock", "ResnetBlock2D"}  # By name, since diffusers may move them.
Forward = Callable[..., Tensor]
Watch = Callable[[nn.Module, Forward, Tensor], Forward]  # Wraps a block's forward pass, knowing its input.


def is_block(module: nn.Module) -> bool:
    """Whether the module is checkpointed, or exchanged between ranks, as one."""
    return any(kind.__name__ in BLOCK_CLASSES for kind in type(module).__mro__)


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


def checkpointed(function: Forward, first: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """`function(first, ...)`, keeping only its inputs for backward."""
    if not torch.is_grad_enabled():
        return function(first, *args, **kwargs)
    replay: dict[str, Any] = {"context_fn": _replay_mps_randomness} if first.is_mps else {}
    return checkpoint(partial(function, **kwargs), first, *args, use_reentrant=False, **replay)


class Checkpointing:
    """Which of a model's blocks use gradient checkpointing."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {block: name for name, block in model.named_modules() if is_block(block)}
        self.chosen: set[nn.Module] = set()
        self.self_served: set[nn.Module] = set()  # The blocks whose forward pass calls `run`.
        self._watch: Watch | None = None

    def choose(self, names: Iterable[str]) -> None:
        """From the next forward pass on, these blocks and no others use it."""
        wanted = set(names)
        self.chosen = {block for block, name in self.names.items() if name in wanted}
        for block in self.chosen - self.self_served:
            block.forward = partial(self.run, block, forward_of(block))
            self.self_served.add(block)

    def run(self, block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        if block not in self.chosen or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if not args:  # The block's input came by name, and checkpointing takes it by position.
            name = next(iter(kwargs))
            hidden = kwargs.pop(name)
            return self.run(block, lambda x: forward(**{name: x}, **kwargs), hidden)
        if self._watch:
            forward = self._watch(block, forward, args[0])
        return checkpointed(forward, *args, **kwargs)

    @contextmanager
    def watching_all(self, watch: Watch) -> Iterator[None]:
        """Checkpoint every block inside the context, and run each to its end in backward, for `watch` to see."""
        before = [self.names[block] for block in self.chosen]
        self.choose(self.names.values())
        self._watch = watch
        try:
            with set_checkpoint_early_stop(False):
                yield
        finally:
            self._watch = None
            self.choose(before)
