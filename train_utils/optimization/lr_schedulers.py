"""The learning-rate scheduler that the flags ask for."""

import torch
from diffusers.optimization import get_scheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ..console import say, warn
from ..options.groups import SchedulerOptions
from ..options.length import usual_warmup


def _warmup_steps(opts: SchedulerOptions, total_steps: int) -> int:
    if opts.lr_warmup_ratio is not None:
        return int(opts.lr_warmup_ratio * total_steps)
    if opts.lr_warmup_steps is not None:
        return opts.lr_warmup_steps
    warmup = usual_warmup(total_steps)
    if opts.lr_scheduler != "constant":
        say(f"No warm-up is given, so it takes {warmup} of the {total_steps:,} steps; --lr_warmup_steps sets another.")
    return warmup


def make_lr_scheduler(optimizer: Optimizer, opts: SchedulerOptions, total_steps: int) -> LambdaLR:
    """Return a scheduler that follows diffusers' curve for `--lr_scheduler`, counted in optimizer steps."""
    warmup = _warmup_steps(opts, total_steps)
    if opts.lr_scheduler != "constant" and warmup >= total_steps:
        warn(f"all {total_steps} steps are warm-up; lower --lr_warmup_steps, which is {warmup}")
    period = opts.lr_period or max(total_steps - warmup, 1)
    # The polynomial curve ends at 1e-7, and refuses an optimizer that starts below that.
    dummy_lr = max(optimizer.defaults.get("lr") or 0, 2e-7)
    dummy_optimizer = torch.optim.SGD([torch.zeros(1)], lr=dummy_lr)
    (curve,) = get_scheduler(
        opts.lr_scheduler,
        dummy_optimizer,
        num_warmup_steps=warmup,
        num_training_steps=warmup + period,
        num_cycles=opts.lr_num_cycles,
        power=opts.lr_power,
    ).lr_lambdas

    def factor(step: int) -> float:
        if step < warmup:
            return curve(step)
        if opts.lr_period and opts.lr_scheduler == "cosine_with_restarts":
            step = warmup + (step - warmup) % period
        return opts.lr_min_ratio + (1 - opts.lr_min_ratio) * curve(step)

    return LambdaLR(optimizer, factor)
