"""Keeping a run within its memory: the plan, and changing it when it proves wrong."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from torch import nn

from .. import ranks
from ..console import say
from ..errors import TrainingError
from ..precision.devices import release_memory
from ..speed.speedups import Speedups
from .budget import MemoryBudget, MemoryPlan, Workload

FIRST_STEP_PASSES = 4  # Until a step has shown how often the loss calls the model, leave room for this many calls.
# Changing one of these on resuming makes a new plan.
PLAN_OPTIONS = (
    "max_memory",
    "resolution",
    "resolution_height",
    "train_batch_size",
    "frozen_dtype",
    "full_bf16",
    "fused_backward",
)
TRIES = 3  # Each checkpoints another third of the blocks.


class MemoryGuard:
    """Holds a run's memory plan, and checkpoints more blocks if it proves too small. Every rank makes every call."""

    plan: MemoryPlan
    speedups: Speedups

    def __init__(self, budget: MemoryBudget, module: nn.Module, workload: Workload) -> None:
        self.budget = budget
        self.module = module
        self.device = budget.precision.device
        self.is_free_to_choose = budget.opts.gradient_checkpointing is None
        self.demand = budget.demand(module, workload, ranks.weight_shards())
        self.passes = 0  # The most calls of the model with gradients that one batch has made.
        self._planned_passes = 0
        self._pixels_seen: Counter[nn.Module] = Counter()

    def make_plan(self, resumed: Mapping[str, Any] | None) -> None:
        """Choose the plan, or say why the run cannot fit. `resumed` is the state of the checkpoint it continues."""
        budget = self.budget
        chosen = None
        if resumed and all(resumed["options"].get(name) == getattr(budget.opts, name) for name in PLAN_OPTIONS):
            try:
                chosen = budget.choose(self.demand, resumed["checkpointed_blocks"])
            except TrainingError:
                say("The checkpoint's memory plan does not fit here, so a new one is made.")
        with ranks.together():
            chosen = chosen or budget.choose(self.demand)
        self.plan = _agreed(chosen)

    def start(self, speedups: Speedups) -> None:
        self.speedups = speedups
        self.budget.prepare_for_training(self.plan)
        speedups.set_checkpointing(self._plan_for(FIRST_STEP_PASSES).checkpointed)
        for module in self.module.modules():
            if isinstance(module, UNet2DConditionModel):
                module.register_forward_pre_hook(self._note_call, with_kwargs=True)

    def _plan_for(self, passes: int) -> MemoryPlan:
        if not self.is_free_to_choose:
            return self.demand.plan(self.plan.checkpointed, passes)
        return _agreed(self.demand.fastest(self.plan.checkpointed, passes))

    def _note_call(self, unet: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            self._pixels_seen[unet] += _pixels(args[0] if args else kwargs["sample"])

    def count_passes(self, latents: torch.Tensor) -> None:
        """Note how often a batch's forward pass has called the model. A call on a doubled batch counts as two."""
        seen = max(self._pixels_seen.values(), default=1)
        self.passes = max(self.passes, math.ceil(seen / _pixels(latents)))
        self._pixels_seen.clear()

    def settle(self, passes: int) -> None:
        """Fit the plan to the most passes that any rank has counted. Call it after each step."""
        if passes <= self._planned_passes:
            return
        if passes > 1:
            self.plan = self._plan_for(passes)
            self.budget.prepare_for_training(self.plan)
            say(f"The loss calls the model {passes} times, so the plan is now {self.plan}")
        self._planned_passes = passes
        self.speedups.set_checkpointing(self.plan.checkpointed)
        release_memory(self.device)  # The old plan's cached blocks have the wrong sizes.

    def checkpoint_more(self) -> bool:
        """Checkpoint more blocks, after running out of memory. Return False if every block is checkpointed already."""
        self._pixels_seen.clear()
        order = self.demand.blocks
        now = [name for name in order if self.module.get_submodule(name) in self.speedups.checkpointed_blocks]
        if len(now) == len(order):
            return False
        self.plan = self.demand.with_more(now, math.ceil(len(order) / TRIES), max(1, self.passes))
        self.speedups.set_checkpointing(self.plan.checkpointed)
        return True

    def advice(self, *, is_resuming: bool) -> str:
        can_checkpoint = len(self.speedups.checkpointed_blocks) < self.plan.block_count
        advice = self.budget.advice(self.demand, is_resuming=is_resuming)
        return f"--gradient_checkpointing; {advice}" if can_checkpoint else advice


def _pixels(latents: torch.Tensor) -> int:
    return latents.numel() // latents.shape[1]


def _agreed(plan: MemoryPlan) -> MemoryPlan:
    """Return the plan of the rank that checkpoints most, since sharded ranks must all checkpoint the same blocks."""
    return max(ranks.gather(plan), key=lambda rank_plan: len(rank_plan.checkpointed))
