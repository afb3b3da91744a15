"""Keeping a run within its memory: the plan, and changing it when it proves wrong."""

import math
from collections import Counter
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from torch import nn

from .. import ranks
from ..console import say
from ..data import Batch
from ..errors import TrainingError
from ..models.memory import MemoryBudget, MemoryPlan, Workload
from ..models.speedups import Speedups
from ..precision.devices import release_memory
from .checkpoint_files import Checkpoint

FIRST_STEP_PASSES = 4  # Until a step has shown how often the loss calls the model, leave room for this many calls.
# Changing one of these on resuming makes a new plan.
PLAN_OPTIONS = ("max_memory", "resolution", "train_batch_size", "frozen_dtype", "full_bf16", "fused_backward")
TRIES = 3  # Each recomputes another third of the blocks.


class MemoryGuard:
    """Creating it plans the run, or says why it cannot fit. Every rank creates it."""

    def __init__(self, budget: MemoryBudget, module: nn.Module, workload: Workload, resumed: Checkpoint | None) -> None:
        self.budget, self.module = budget, module
        self.demand = budget.demand(module, workload, ranks.weight_shards())
        self.passes = 0  # The most calls of the model with gradients that one batch has made.
        self._planned_passes = 0
        self._pixels_seen: Counter[nn.Module] = Counter()
        chosen = None
        if resumed and all(resumed.state["options"].get(name) == getattr(budget.opts, name) for name in PLAN_OPTIONS):
            try:
                chosen = budget.choose(self.demand, resumed.state["recomputed_blocks"])
            except TrainingError:
                say("The checkpoint's memory plan does not fit here, so a new one is made.")
        with ranks.together():
            chosen = chosen or budget.choose(self.demand)
        self.plan = _agreed(chosen)

    def start(self, speedups: Speedups) -> None:
        self.speedups = speedups
        self.budget.prepare_for_training(self.plan)
        speedups.recompute(self._plan_for(FIRST_STEP_PASSES).recomputed)
        for unet in (module for module in self.module.modules() if isinstance(module, UNet2DConditionModel)):
            unet.register_forward_pre_hook(self._note_call, with_kwargs=True)

    def _plan_for(self, passes: int) -> MemoryPlan:
        if self.budget.opts.gradient_checkpointing is not None:
            return self.demand.plan(self.plan.recomputed, passes)
        return _agreed(self.demand.fastest(self.plan.recomputed, passes))

    def _note_call(self, unet: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            self._pixels_seen[unet] += _pixels(args[0] if args else kwargs["sample"])

    def count_passes(self, batch: Batch) -> None:
        """After a batch's forward pass. A call on a doubled batch counts as two."""
        seen = max(self._pixels_seen.values(), default=1)
        self.passes = max(self.passes, math.ceil(seen / _pixels(batch.latents)))
        self._pixels_seen.clear()

    def settle(self, passes: int) -> None:
        """After each step, with the most passes that any rank has counted."""
        if passes <= self._planned_passes:
            return
        if passes > 1:
            self.plan = self._plan_for(passes)
            self.budget.prepare_for_training(self.plan)
            say(f"The loss calls the model {passes} times, so the plan is now {self.plan}")
        self._planned_passes = passes
        self.speedups.recompute(self.plan.recomputed)
        release_memory(self.budget.precision.device)  # The old plan's cached blocks have the wrong sizes.

    def recompute_more(self) -> bool:
        """After running out of memory. False if every block is recomputed already."""
        self._pixels_seen.clear()
        order = self.demand.footprint.cheapest_first
        now = [name for name in order if self.module.get_submodule(name) in self.speedups.recomputed_blocks]
        if len(now) == len(order):
            return False
        self.plan = self.demand.with_more(now, math.ceil(len(order) / TRIES), max(1, self.passes))
        self.speedups.recompute(self.plan.recomputed)
        return True

    def advice(self, *, is_resuming: bool) -> str:
        can_recompute = len(self.speedups.recomputed_blocks) < self.plan.block_count
        return "--gradient_checkpointing; " * can_recompute + self.budget.advice(self.demand, is_resuming=is_resuming)


def _pixels(latents: torch.Tensor) -> int:
    return latents.numel() // latents.shape[1]


def _agreed(plan: MemoryPlan) -> MemoryPlan:
    """Sharded ranks must all recompute the same blocks."""
    return max(ranks.gather(plan), key=lambda each: len(each.recomputed))
