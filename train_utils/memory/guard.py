"""Keeping a run within its memory: the plan from a measured step, and changing it when it proves wrong."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from .. import ranks
from ..console import warn
from ..errors import is_out_of_memory
from ..options.specs import with_values
from ..precision import devices
from ..precision.gradient_checkpointing import Checkpointing
from . import advice
from .budget import DECODING_MARGIN, GIB, HEADROOM, MemoryBudget
from .measurement import Measurement
from .meters import meter_for
from .optimizer_state import state_bytes, update_bytes

# What an allocator leaves empty between tensors that come and go. The host's keeps more for reuse.
GAPS = {"cuda": 0.09, "mps": 0.09, "cpu": 0.2}
TRIES = 3  # After running out of memory, each checkpoints another third of the blocks.


@dataclass(frozen=True)
class MemoryPlan:
    checkpointed: list[str]
    block_count: int
    estimate: int  # 0 if no step was measured.
    limit: int
    vae_tile: int | None = None  # Validation decodes in tiles of this side, because a whole image does not fit.

    def __str__(self) -> str:
        size = f"about {self.estimate / GIB:.1f} GiB" if self.estimate else "an unmeasured part"
        return (
            f"{size} of {self.limit / GIB:.1f} GiB, "
            f"gradient checkpointing in {len(self.checkpointed)} of {self.block_count} blocks"
            + (", decoding validation images in tiles" if self.vae_tile else "")
        )


@dataclass(frozen=True)
class Decoder:
    """The VAE that decodes validation images."""

    config: Mapping[str, Any]
    dtype: torch.dtype
    weight_bytes: int  # Those that are loaded only for decoding.


class MemoryGuard:
    """Holds a run's memory plan. Until a step is measured, it checkpoints every block. Every rank makes every call."""

    def __init__(self, budget: MemoryBudget, model: nn.Module, optimizer: torch.optim.Optimizer, has_ema: bool) -> None:
        """Stop if the weights and their state cannot fit. Call it before `model` moves to the device."""
        self.budget = budget
        self.device = budget.device
        self.optimizer = optimizer
        self.opts = with_values(budget.opts, optimizer=type(optimizer).__name__, use_ema=has_ema)  # As built.

        trained = [weight for weight in model.parameters() if weight.requires_grad]
        numbers = sum(weight.numel() for weight in trained)
        frozen = sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad)
        shards = ranks.weight_shards()
        self.trains_much = 4 * numbers > frozen
        self.state_bytes = state_bytes(self.opts.optimizer, trained) // shards
        # Others' state may be smaller than we count, by their settings, so it is no reason to refuse a run.
        self.is_state_certain = self.opts.optimizer.startswith("AdamW")
        self.update_bytes = update_bytes(self.opts, trained)

        weights = sum(weight.nbytes for weight in model.parameters())
        gradients = 0 if self.opts.fused_backward else sum(weight.nbytes for weight in trained)
        averages = 4 * numbers if has_ema else 0
        state = self.state_bytes if self.is_state_certain else 0
        needed = budget.fixed + (weights + gradients + averages) // shards + state
        with ranks.together():
            budget.check(needed, "Training these weights", self._weight_advice())

    def start(self, checkpointing: Checkpointing) -> None:
        self.checkpointing = checkpointing
        self.order = list(checkpointing.names.values())  # In which blocks get checkpointed.
        checkpointed = [] if self.opts.gradient_checkpointing is False else self.order
        self._follow(MemoryPlan(checkpointed, len(self.order), 0, self.budget.limit))

    def _follow(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.checkpointing.choose(plan.checkpointed)

    def _state_to_come(self) -> int:
        """Most optimizers make their state in the first update, but some have it already."""
        values = [value for state in self.optimizer.state.values() for value in state.values()]
        return max(0, self.state_bytes - sum(value.nbytes for value in values if torch.is_tensor(value)))

    def measure(self, rehearse: Callable[[Measurement], None]) -> Measurement:
        """Have `rehearse` run a forward and a backward pass with every block checkpointed."""
        devices.release_memory(self.device)
        room = self.budget.limit - devices.memory_in_use(self.device)
        measurement = Measurement(meter_for(self.device, room), self.checkpointing.names)
        try:
            with self.checkpointing.watching_all(measurement.watch), measurement.meter:
                rehearse(measurement)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            problem = "A step does not fit even with every block checkpointed,"
            raise self.budget.refusal(problem, self._step_advice()) from None
        devices.release_memory(self.device)
        measurement.finish()
        return measurement

    def make_plan(self, measurement: Measurement, decoder: Decoder | None) -> None:
        """Checkpoint as few blocks as fit, the cheapest first, unless a flag has settled it."""
        budget = self.budget
        resting = devices.memory_in_use(self.device)  # Weights, encoders, workspaces: whatever outlasts a step.
        state = self._state_to_come()
        steady = resting + budget.still_to_load + state
        tile = None
        decoding = 0
        if decoder:
            tile, working = budget.vae_tile(steady + decoder.weight_bytes, decoder.config, decoder.dtype)
            decoding = decoder.weight_bytes + int(DECODING_MARGIN * working)

        def plan_with(checkpointed: list[str]) -> MemoryPlan:
            step = measurement.peak(set(checkpointed))
            if self.opts.fused_backward:
                step += self.update_bytes
            else:
                step = max(step, measurement.gradients + self.update_bytes)
            gaps = int(GAPS[self.device.type] * (state + step))
            estimate = steady + max(step + gaps, decoding)
            return MemoryPlan(checkpointed, len(self.order), estimate, budget.limit, tile)

        self.order = measurement.cheapest_first()
        smallest = plan_with(self.order)
        if self.opts.gradient_checkpointing is False:
            plan = plan_with([])
        elif self.opts.gradient_checkpointing or smallest.estimate > budget.limit:
            plan = smallest
        else:
            goal = max(HEADROOM * budget.limit, smallest.estimate)
            plans = (plan_with(self.order[:count]) for count in range(len(self.order) + 1))
            plan = next(plan for plan in plans if plan.estimate <= goal)

        with ranks.together():
            changes = self._step_advice()
            if plan.estimate > smallest.estimate:
                changes.insert(0, "--gradient_checkpointing")
            certain = resting + measurement.peak(set(plan.checkpointed)) + (state if self.is_state_certain else 0)
            budget.check(certain, "Training", changes)
        if plan.estimate > budget.limit:
            warn(f"memory is tight: the plan's margin is over the limit. If the run fails, try: {'; '.join(changes)}")
        # Sharded ranks must all checkpoint the same blocks.
        self._follow(max(ranks.gather(plan), key=lambda rank_plan: len(rank_plan.checkpointed)))
        self._set_up_host_allocator()

    def _set_up_host_allocator(self) -> None:
        """Make the host return freed tensors at once if the run is short of memory. That is slower, so others don't."""
        opts = self.opts
        is_short = bool(self.plan.checkpointed and (opts.max_memory or not opts.gradient_checkpointing))
        if is_short or opts.frozen_dtype:
            devices.return_freed_host_memory(self.device, at_once=is_short)

    def checkpoint_more(self) -> bool:
        """Checkpoint more blocks, after running out of memory. Return False if every block is checkpointed already."""
        others = [name for name in self.order if name not in self.plan.checkpointed]
        more = others[: math.ceil(len(self.order) / TRIES)]
        self._follow(replace(self.plan, checkpointed=self.plan.checkpointed + more))
        return bool(more)

    def _weight_advice(self, is_resuming: bool = False) -> list[str]:
        precision = self.budget.precision
        return advice.for_weights(self.opts, precision, trains_much=self.trains_much, is_resuming=is_resuming)

    def _step_advice(self, is_resuming: bool = False) -> list[str]:
        return advice.for_activations(self.opts) + self._weight_advice(is_resuming)

    def advice(self, *, is_resuming: bool) -> str:
        """What would help after a step has run out of memory."""
        can_checkpoint = len(self.plan.checkpointed) < self.plan.block_count
        checkpointing = ["--gradient_checkpointing"] if can_checkpoint else []
        return "; ".join(checkpointing + self._step_advice(is_resuming))
