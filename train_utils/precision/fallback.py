"""Trying again with less after running out of memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ..console import warn
from ..errors import is_out_of_memory
from .devices import release_memory

Setting = TypeVar("Setting")
Result = TypeVar("Result")


def first_that_fits(
    work: Callable[[Setting], Result], settings: Sequence[Setting], notice: str, device: torch.device
) -> tuple[Result, Setting]:
    """Call `work` with each setting until one fits in memory, and return its result and that setting.

    `notice` is the warning before each new try, with `{}` for its setting.
    """
    for setting, following in zip(settings, settings[1:], strict=False):
        try:
            return work(setting), setting
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        warn(f"out of memory; {notice.format(following)}")
        release_memory(device)  # Out here, since the error holds the failed call's tensors.
    return work(settings[-1]), settings[-1]
