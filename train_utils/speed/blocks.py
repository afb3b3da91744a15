"""A UNet's transformer blocks, known by their weights' names, which saved models keep the same in every version."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def transformer_blocks(model: nn.Module) -> list[Any]:
    return [block for module in model.modules() for block in getattr(module, "transformer_blocks", ())]


def trial_inputs(block: Any, random: Callable[..., Tensor], batch: int) -> list[Tensor]:
    """Make a small input and text for a block."""
    return [random(batch, 35, block.attn1.to_q.in_features), random(batch, 77, block.attn2.to_k.in_features)]


def call_block(block: Callable[..., Tensor], hidden: Tensor, context: Tensor) -> Tensor:
    return block(hidden, encoder_hidden_states=context)


def joint_weight_of(key: str) -> str:
    """Name the kind of joint weight into which fusing moves the UNet's weight `key`. Empty if it stays."""
    if re.search(r"attn1\.to_[qkv]\.weight$", key):
        return "attn1"
    if re.search(r"attn2\.to_[kv]\.weight$", key):
        return "attn2"
    return ""
