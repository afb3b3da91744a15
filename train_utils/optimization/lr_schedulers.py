"""The learning-rate scheduler that the flags ask for."""

import torch
from diffusers.optimization import get_scheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..console import warn
from ..options.groups import SchedulerOptions


def make_lr_scheduler(optimizer: Optimizer, opts: SchedulerOptions, total_steps: int) -> LambdaLR:
    """diffusers' curve of that name, over optimizer steps."""
    if opts.lr_scheduler != "constant" and opts.lr_warmup_steps >= total_steps:
        warn(f"all {total_steps} steps are warm-up; lower --lr_warmup_steps, which is {opts.lr_warmup_steps}")
    # The polynomial curve ends at 1e-7, and refuses an optimizer that starts below that.
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=max(optimizer.defaults.get("lr") or 0, 2e-7))
    scheduler = get_scheduler(
        opts.lr_scheduler,
        stand_in,
        num_warmup_steps=opts.lr_warmup_steps,
        num_training_steps=max(total_steps, opts.lr_warmup_steps + 1),  # The decay is divided by its length.
        num_cycles=opts.lr_num_cycles,
        power=opts.lr_power,
    )
    return LambdaLR(optimizer, scheduler.lr_lambdas[0])
