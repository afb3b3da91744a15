"""Choosing by a short timing which kernel multiplies a gradient by a frozen weight on a CPU.

oneDNN is about twice as fast as MKL on AMD's processors, and slower than it on Intel's. The two round differently, so a
choice is remembered for the next run and kept by a resumed one.
"""

import platform
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import products

SMALLEST_TIMED = 1 << 20  # A product with fewer weights takes too little time to tell, or to matter.
MOST_ROWS = 1024
ROUNDS = 4
Remember = Callable[[object, Callable[[], Any]], Any]  # Gives a question's earlier answer, or else works one out.


def _fastest(rows: int, outputs: int, inputs: int) -> str:
    gradient = torch.ones(rows, outputs)
    weight = torch.ones(outputs, inputs)
    seconds: dict[str, list[float]] = {name: [] for name in products.BACKWARD_KERNELS}
    for _ in range(ROUNDS):  # In turns, so that a busy moment hits both.
        for name, kernel in products.BACKWARD_KERNELS.items():
            started = time.perf_counter()
            kernel(gradient, weight)
            seconds[name].append(time.perf_counter() - started)
    return min(seconds, key=lambda name: min(seconds[name]))


def choose_backward_kernel(model: nn.Module, rows: int, remember: Remember) -> str | None:
    """Time the model's largest frozen layer on `rows` tokens. None if it is too small."""
    frozen = (layer for layer in model.modules() if isinstance(layer, nn.Linear) and not layer.weight.requires_grad)
    shape = max((layer.weight.shape for layer in frozen), key=torch.Size.numel, default=torch.Size())
    if shape.numel() < SMALLEST_TIMED:
        return None
    problem = (min(rows, MOST_ROWS), *shape)
    machine = (platform.node(), torch.__version__, torch.get_num_threads())
    return remember((problem, machine), lambda: _fastest(*problem))
