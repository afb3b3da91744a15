"""Readying what a script has built for the device and for several processes."""

import warnings
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import ranks
from ..batches import TrainingData
from ..console import say, warn
from ..errors import TrainingError
from ..memory.guard import MemoryGuard
from ..models.adapter_flags import check_adapter_flags
from ..run import Run
from ..run.settings import Settings
from ..speed.backward_kernel import choose_backward_kernel
from ..speed.products import prefers_onednn, use_backward_kernel
from ..speed.speedups import Speedups
from .checks import check_optimizer, check_scheduler, refuse
from .ema import EMA
from .engine import Engine
from .state import TrainingState
from .updater import Updater


def _engine_class() -> type[Engine]:
    """The sharded ones are imported only on request: not every system has their packages."""
    if ranks.engine_name() == "deepspeed":
        from .deepspeed_engine import DeepSpeedEngine

        return DeepSpeedEngine
    if ranks.engine_name() == "fsdp":
        from .fsdp_engine import FsdpEngine

        return FsdpEngine
    return Engine


def _backward_kernel(run: Run, data: TrainingData, model: nn.Module) -> str | None:
    """The faster one on this CPU, or the one that a resumed run began with. None where there is no choice."""
    if not prefers_onednn(torch.empty(0, dtype=run.precision.compute_dtype, device=run.device)):
        return None
    if run.resumed:
        return run.resumed.state.get("backward_kernel")
    rows = data.batch_size * (data.resolution // data.base.latent_stride // 4) ** 2  # In the widest blocks.
    with data.cache.memo("kernels") as memo:
        return ranks.from_main(partial(choose_backward_kernel, model, rows, memo.answer))


def prepare(
    run: Run,
    data: TrainingData,
    model: nn.Module,
    optimizer: Optimizer,
    lr_scheduler: LRScheduler | None = None,
    ema: EMA | None = None,
) -> Updater:
    """Move `model` to the device in its dtypes, fuse its blocks and wrap it for several processes.

    The script steps `lr_scheduler` itself, and hands it over so that it is checkpointed.
    """
    opts = run.opts
    precision = run.precision
    engine_class = _engine_class()
    is_sharded = engine_class.is_sharded
    if not data.is_encoded:
        raise TrainingError("call data.encode() before prepare")
    check_optimizer(model, optimizer, is_sharded=is_sharded, steps_singly=opts.fused_backward or opts.full_bf16)
    check_scheduler(optimizer, lr_scheduler)
    check_adapter_flags(model, run.opts, is_resumed=run.resumed is not None)
    if ema is not None and not isinstance(ema, EMA):
        raise refuse(f"prepare takes train_utils' EMA; update a {type(ema).__name__} in the loop, as Outputs' state")
    if ema is None and run.opts.use_ema:
        warn("--use_ema is given, but prepare got no EMA, so validation and the export show the plain weights")
    for group in optimizer.param_groups:  # Frozen weights may have been passed too, as `model.parameters()` does.
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    # fp16 may skip the first update, and resuming steps the scheduler without one.
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")

    dtype = torch.bfloat16 if opts.full_bf16 else torch.float32
    precision.set_dtypes(model, dtype)
    memory = MemoryGuard(run.memory, model, optimizer, has_ema=ema is not None)
    precision.prepare(model, dtype, move=not is_sharded)
    use_backward_kernel(_backward_kernel(run, data, model))
    speedups = Speedups(model, run.opts, precision.autocast, is_sharded=is_sharded, batch_size=data.batch_size)
    memory.start(speedups.checkpointing)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    settings = Settings(opts, precision.mixed_precision, data, model, optimizer)
    run.record_settings(settings)
    rate = "" if settings.learning_rate is None else f" at a rate of {settings.learning_rate:g}"
    say(f"Training {trained:,} parameters; {speedups}; {settings.optimizer_name}{rate}")

    engine = engine_class(run.accelerator, precision, model, optimizer, opts.max_grad_norm)
    if ema:
        ema.start(engine.weights())
    state = TrainingState(engine, lr_scheduler, ema, run.first_step)
    return Updater(opts, data, state, memory, speedups, run.stop)
