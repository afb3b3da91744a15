"""Applying fusion, gradient checkpointing and compilation to a script's model."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from torch import nn

from ..options.groups import SpeedOptions
from ..precision.gradient_checkpointing import checkpointed
from ..precision.modules import forward_of
from ..private import torch_private
from .fused import FusedBlocks, fuse_blocks


class Speedups:
    """Create it once `model` is on its device and in its dtypes."""

    def __init__(self, model: nn.Module, opts: SpeedOptions, *, is_sharded: bool = False) -> None:
        self.model, self.is_compiled = model, opts.compile
        self.checkpointed_blocks: set[nn.Module] = set()
        unets = [module for module in model.modules() if isinstance(module, UNet2DConditionModel)]
        fusions: list[FusedBlocks] = list(filter(None, map(fuse_blocks, [] if opts.no_fusion or is_sharded else unets)))
        self.fused_blocks = {block for fusion in fusions for block in fusion.blocks}
        self.transformer_blocks = [module for module in model.modules() if isinstance(module, BasicTransformerBlock)]
        self._can_checkpoint = set(self.fused_blocks)
        for fusion in fusions:
            fusion.checkpointed_blocks = self.checkpointed_blocks
        if opts.compile:
            self._compile(fusions, "reduce-overhead" if opts.cuda_graphs else None)

    def _compile(self, fusions: Sequence[FusedBlocks], mode: str | None) -> None:
        compile_block = partial(torch.compile, dynamic=True, mode=mode)
        for fusion in fusions:
            fusion.function = compile_block(fusion.function)
            for projection in chain.from_iterable(fusion.frozen):
                for tensor in (t for t in projection if t is not None):
                    torch_private.mark_static_address(tensor)  # Or CUDA graphs would copy it each step.
        for block in (block for block in self.transformer_blocks if block not in self.fused_blocks):
            block.forward = compile_block(block.forward)

    def set_checkpointing(self, names: Sequence[str]) -> None:
        """From the next forward pass on, these blocks and no others use gradient checkpointing."""
        self.checkpointed_blocks.clear()
        self.checkpointed_blocks.update(map(self.model.get_submodule, names))
        for block in self.checkpointed_blocks - self._can_checkpoint:
            block.forward = partial(self._forward, block, forward_of(block))
            self._can_checkpoint.add(block)

    def _forward(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return checkpointed(forward, *args, **kwargs) if block in self.checkpointed_blocks else forward(*args, **kwargs)

    def __str__(self) -> str:
        fused = f"{len(self.fused_blocks)} of {len(self.transformer_blocks)} transformer blocks fused"
        return fused + (", all compiled" if self.is_compiled else "")
