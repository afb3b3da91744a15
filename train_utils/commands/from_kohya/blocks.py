"""The 23 blocks into which kohya divides SDXL's UNet, as patterns of diffusers' names."""

import math
from collections.abc import Callable

from .settings import Settings

BLOCKS = [
    "unet.(time|add)_embedding",
    "unet.conv_in",
    "down_blocks.0.(resnets|attentions).0",
    "down_blocks.0.(resnets|attentions).1",
    "down_blocks.0.downsamplers",
    "down_blocks.1.(resnets|attentions).0",
    "down_blocks.1.(resnets|attentions).1",
    "down_blocks.1.downsamplers",
    "down_blocks.2.(resnets|attentions).0",
    "down_blocks.2.(resnets|attentions).1",
    "mid_block.resnets.0",
    "mid_block.attentions.0",
    "mid_block.resnets.1",
    "up_blocks.0.(resnets|attentions).0",
    "up_blocks.0.(resnets|attentions).1",
    "up_blocks.0.(resnets|attentions).2|up_blocks.0.upsamplers",
    "up_blocks.1.(resnets|attentions).0",
    "up_blocks.1.(resnets|attentions).1",
    "up_blocks.1.(resnets|attentions).2|up_blocks.1.upsamplers",
    "up_blocks.2.(resnets|attentions).0",
    "up_blocks.2.(resnets|attentions).1",
    "up_blocks.2.(resnets|attentions).2",
    "unet.conv_(norm_)?out",
]
WITH_ATTENTION = (5, 6, 8, 9, 11, 13, 14, 15, 16, 17, 18)
WITH_LINEAR_LAYERS = tuple(index for index in range(2, 22) if index not in (4, 7))  # Those two only downsample.
WITH_CONVOLUTIONS = tuple(index for index in range(2, 22) if index != 11)
SIDES = {"down_lr_weight": 9, "mid_lr_weight": 3, "up_lr_weight": 9}  # And the number of blocks in each.
CURVES: dict[str, Callable[[float], float]] = {  # Over a side's blocks, from 0 to 1.
    "sine": lambda x: math.sin(math.pi * x / 2),
    "cosine": lambda x: math.sin(math.pi * (1 - x) / 2),
    "linear": lambda x: x,
    "reverse_linear": lambda x: 1 - x,
    "zeros": lambda x: 0.0,
}


def for_each_block(settings: Settings, name: str, kind: type = float) -> list[float]:
    """Read a number for each block. The list is empty if the setting is not given."""
    values = settings.numbers(name, kind)
    if values and len(values) != len(BLOCKS):
        settings.refuse(name, f"takes {len(BLOCKS)} numbers for SDXL, not {len(values)}")
        return []
    return values


def _factors_of_side(arguments: Settings, name: str, count: int) -> list[float]:
    curve, _, base = (arguments.text(name) or "").partition("+")
    if curve in CURVES:
        offset = arguments.as_number(name, base or 0)
        return [CURVES[curve](index / (count - 1)) + offset for index in range(count)]
    given = arguments.numbers(name)
    if len(given) > count:
        arguments.report.note(f"SDXL has {count} blocks for {name}; as in kohya, the other numbers are cut.")
    padded = given + [1.0] * count
    return padded[:count]


def rate_factors(arguments: Settings) -> list[float]:
    """Each block's factor on the learning rate, from the arguments of `networks.lora`."""
    threshold = arguments.number("block_lr_zero_threshold") or 0
    factors = []
    for name, count in SIDES.items():
        side = _factors_of_side(arguments, name, count)
        if arguments.is_given(name):
            side = [factor if factor > threshold else 0.0 for factor in side]
        factors += side
    return [1.0, *factors, 1.0]
