"""What operators would cost a GPU, from their shapes alone."""

import math
from collections import Counter
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

CARDS = {"H100": (989e12, 3.35e12), "RTX 4090": (165e12, 1.008e12)}  # Dense bf16 FLOP/s and bytes/s, as published.
ONLY_ALLOCATE = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
ONLY_WRITE = ("zeros_like", "ones_like", "new_zeros", "new_ones", "fill_", "zero_", "bernoulli_", "copy_")


def _bytes(values: Any) -> int:
    """An expanded tensor is read once."""
    if isinstance(values, Tensor):
        return values.element_size() * math.prod(compress(values.shape, values.stride()))
    return sum(map(_bytes, values)) if isinstance(values, list | tuple) else 0


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    name, aten = func.overloadpacket.__name__, torch.ops.aten
    if name == "_scaled_dot_product_flash_attention_for_cpu":  # The stand-in's.
        return flop_counter.sdpa_flop_count(*(each.shape for each in args[:3]))
    if name == "_scaled_dot_product_flash_attention_for_cpu_backward":
        return flop_counter.sdpa_backward_flop_count(*(each.shape for each in args[:4]))
    formula = flop_counter.flop_registry.get(aten.addmm if name == "addmm_" else func.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


class Tally:
    """Each operator reads its inputs and writes its results once, and takes the longer of that and its arithmetic."""

    def __init__(self) -> None:
        self.operators: Counter[str] = Counter()
        self.moved: Counter[str] = Counter()
        self.seconds = dict.fromkeys(CARDS, 0.0)
        self.flops = self.waits = 0

    def add(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func.overloadpacket.__name__
        inputs = [value for key, value in kwargs.items() if key not in ("out", "grad_input")]
        changed = [value for value, spec in zip(args, func._schema.arguments, strict=False) if spec.is_write]
        moved = _bytes((args[name in ONLY_WRITE :], inputs)) + _bytes(changed if result is None else result)
        moved, flops = moved * (name not in ONLY_ALLOCATE), _flops(func, args, kwargs, result)
        self.operators[name] += 1
        self.moved[name] += moved
        self.flops += flops
        for card, (rate, bandwidth) in CARDS.items():
            self.seconds[card] += max(flops / rate, moved / bandwidth)
