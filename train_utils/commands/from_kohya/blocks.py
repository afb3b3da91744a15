"""The 23 blocks into which kohya divides SDXL's UNet, as patterns of diffusers' names."""

import math
from collections.abc import Callable

from .settings import Settings


def _pair(side: str, level: int, index: int) -> str:
    return f"{side}_blocks.{level}.(resnets|attentions).{index}"


BLOCKS = [
    "unet.(time|add)_embedding",
    "unet.conv_in",
    *(_pair("down", i // 3, i % 3) if i % 3 < 2 else f"down_blocks.{i // 3}.downsamplers" for i in range(8)),
    *("mid_block.resnets.0", "mid_block.attentions.0", "mid_block.resnets.1"),
    *(_pair("up", i // 3, i % 3) + f"|up_blocks.{i // 3}.upsamplers" * (i in (2, 5)) for i in range(9)),
    "unet.conv_(norm_)?out",
]
WITH_ATTENTION = (5, 6, 8, 9, 11, 13, 14, 15, 16, 17, 18)
WITH_LINEAR_LAYERS = tuple(index for index in range(2, 22) if index not in (4, 7))  # Those two only downsample.
WITH_CONVOLUTIONS = tuple(index for index in range(2, 22) if index != 11)
CURVES: dict[str, Callable[[float], float]] = {  # Over a side's blocks, from 0 to 1.
    "sine": lambda x: math.sin(math.pi * x / 2),
    "cosine": lambda x: math.sin(math.pi * (1 - x) / 2),
    "linear": lambda x: x,
    "reverse_linear": lambda x: 1 - x,
    "zeros": lambda x: 0.0,
}


def for_each_block(own: Settings, name: str, kind: type = float) -> list[float]:
    """Empty if it is not given."""
    if (values := own.numbers(name, kind)) and len(values) != len(BLOCKS):
        own.refuse(name, f"takes {len(BLOCKS)} numbers for SDXL, not {len(values)}")
        return []
    return values


def _side(arguments: Settings, name: str, count: int) -> list[float]:
    curve, _, base = (arguments.text(name) or "").partition("+")
    if curve in CURVES:
        offset = Settings({name: base or 0}, arguments.report, "the number in {}").number(name)
        return [CURVES[curve](index / (count - 1)) + offset for index in range(count)]
    if len(given := arguments.numbers(name)) > count:
        arguments.report.notes.append(f"SDXL has {count} blocks for {name}; as in kohya, the other numbers are cut.")
    return [*given, *[1.0] * count][:count]


def rate_factors(arguments: Settings) -> list[float]:
    """Of `networks.lora`'s down_lr_weight, mid_lr_weight and up_lr_weight."""
    sides = {"down_lr_weight": 9, "mid_lr_weight": 3, "up_lr_weight": 9}
    threshold = arguments.number("block_lr_zero_threshold") or 0
    weights = [
        weight if weight > threshold or not arguments.is_given(name) else 0.0
        for name, count in sides.items()
        for weight in _side(arguments, name, count)
    ]
    return [1.0, *weights, 1.0]
