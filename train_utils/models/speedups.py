"""Applying fusion, recomputation and compilation to a script's model."""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from torch import nn

from ..options import TrainOptions
from ..precision.recompute import recompute_in_backward
from .fused import fuse_blocks


def speed_up(model: nn.Module, opts: TrainOptions, recomputed: Sequence[str], *, is_sharded: bool) -> str:
    """Returns what was done, for the log. Call it once `model` is on its device and in its dtypes."""
    compile_block = partial(torch.compile, dynamic=True, mode="reduce-overhead" if opts.cuda_graphs else None)
    to_recompute = {model.get_submodule(name) for name in recomputed}
    stock = [module for module in model.modules() if isinstance(module, BasicTransformerBlock)]
    total = len(stock)
    unets = [module for module in model.modules() if isinstance(module, UNet2DConditionModel)]
    for fused in filter(None, map(fuse_blocks, [] if opts.no_fusion or is_sharded else unets)):
        fused.recomputed_blocks = to_recompute & set(fused.blocks)
        to_recompute -= fused.recomputed_blocks
        stock = [block for block in stock if block not in fused.blocks]
        if opts.compile:
            fused.function = compile_block(fused.function)
            for projection in chain.from_iterable(fused.frozen):
                for tensor in (t for t in projection if t is not None):
                    torch._dynamo.mark_static_address(tensor, guard=False)  # Or CUDA graphs would copy it each step.
    for block in stock if opts.compile else ():
        block.forward = compile_block(block.forward)
    for block in to_recompute:
        recompute_in_backward(block)
    return f"{total - len(stock)} of {total} transformer blocks fused" + (", all compiled" if opts.compile else "")
