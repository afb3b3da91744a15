"""What an optimizer will take. It is counted and not measured, because only an update would show it."""

from collections.abc import Sequence

from torch import Tensor

from ..options import TrainOptions
from ..options.optimizer_classes import finds_one_rate

JOINED_BELOW = 1 << 20  # Smaller weights are copied into flat ones for Prodigy's or 8-bit Adam's update.
STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "adafactor": 0, "prodigy": 16, "sgd": 4}  # For each trained number.


def state_kind(optimizer: str) -> str:
    """The entry of STATE_BYTES for an optimizer of this name. An unknown one counts as AdamW."""
    name = optimizer.rpartition(".")[2].lower()
    if "8bit" in name:
        return "adamw8bit"
    if finds_one_rate(name):
        return "prodigy"
    return name if name in STATE_BYTES else "adamw"


def state_bytes(optimizer: str, weights: Sequence[Tensor]) -> int:
    if state_kind(optimizer) == "adafactor":  # A mean over each of the last two axes.
        return 4 * sum(w.numel() // side for w in weights for side in (w.shape[-2:] if w.ndim > 1 else [1]))
    return STATE_BYTES[state_kind(optimizer)] * sum(weight.numel() for weight in weights)


def update_bytes(opts: TrainOptions, weights: Sequence[Tensor]) -> int:
    """What an update works in, beside the gradients and the state."""
    kind = state_kind(opts.optimizer)
    if opts.full_bf16 or kind == "adafactor":  # One weight at a time, through five fp32 copies of it.
        return 5 * 4 * max(weight.numel() for weight in weights)
    if kind in ("prodigy", "adamw8bit") and not opts.fused_backward:
        joined = sum(weight.numel() for weight in weights if weight.numel() < JOINED_BELOW)
        flat_copies = 6 * joined  # Of the weights, and of some gradients before the small ones' memory is free.
        return flat_copies + min(12 * joined, 1 << 29)  # And a few copies of one flat tensor.
    return 0
