"""Prodigy and 8-bit Adam wait for the device at each tensor, and adapters have thousands. So they get a few flat ones.

Both treat each number, or each block of 256, alone. Each weight keeps its own state, as a view of the flat one's.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..memory.budget import JOINED_BELOW
from ..private import torch_private

MOST_NUMBERS, BLOCK = 1 << 25, 256  # In a flat tensor, whose update takes a few copies of it; in an 8-bit block.
FOR_EACH_NUMBER, FOR_EACH_BLOCK = ("s", "p0", "exp_avg", "exp_avg_sq", "state1", "state2"), ("absmax1", "absmax2")
FLAT = ("s", "p0", *FOR_EACH_BLOCK)  # The others have their weight's shape.


def _rule_for(optimizer: Any) -> Callable[[Tensor], bool] | None:
    """Which weights get the same update when joined."""
    kind = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
    if kind == ("prodigyopt", "Prodigy") and all(group.get("slice_p", 1) == 1 for group in optimizer.param_groups):
        return lambda _: True
    if kind == ("bitsandbytes", "AdamW8bit") and not (optimizer.is_paged or optimizer.mng.pid2config):
        return lambda weight: weight.numel() >= optimizer.args.min_8bit_size and weight.numel() % BLOCK == 0
    return None


def _flat(tensors: Sequence[Any]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


class JoinedSteps:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.can_join = optimizer, _rule_for(optimizer)
        # By their weights' ids: the flat state, and the weights' own as it was left.
        self.known: dict[tuple[int, ...], tuple[dict[str, Any], list[dict[str, Any]]]] = {}

    def _runs(self, weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Of those that have had as many updates. One that cannot be joined is a run of its own."""
        filling: dict[tuple[Any, ...], tuple[list[Tensor], int]] = {}
        for weight in weights:
            if weight.grad is None or weight.numel() >= JOINED_BELOW or not (self.can_join and self.can_join(weight)):
                yield [weight]
                continue
            run, size = filling.pop(key := (self.optimizer.state.get(weight, {}).get("step", 0), weight.dtype), ([], 0))
            run.append(weight)
            if size + weight.numel() < MOST_NUMBERS:
                filling[key] = run, size + weight.numel()
            else:
                yield run
        yield from (run for run, _ in filling.values())

    def _joined_state(self, run: Sequence[Tensor]) -> dict[str, Any]:
        own = [self.optimizer.state[weight] for weight in run]
        joined, as_left = self.known.pop(tuple(map(id, run)), ({}, []))
        if list(map(id, as_left)) == list(map(id, own)) and joined.get("step") == own[0].get("step"):
            return joined
        joined = dict(own[0])  # After resuming, or when other weights have gradients than before.
        for key in joined.keys() & {*FOR_EACH_NUMBER, *FOR_EACH_BLOCK}:
            # Prodigy keeps one zero for a weight that began as zeros.
            pairs = zip((state[key] for state in own), run, strict=True)
            joined[key] = _flat([value if value.ndim else value.expand_as(weight) for value, weight in pairs])
        return joined

    def _share_out(self, joined: dict[str, Any], run: Sequence[Tensor]) -> None:
        own, sizes = [self.optimizer.state[weight] for weight in run], [weight.numel() for weight in run]
        for key, value in joined.items():
            values = [value] * len(run)
            if key in FOR_EACH_NUMBER + FOR_EACH_BLOCK and value.ndim:
                values = value.split([size // BLOCK for size in sizes] if key in FOR_EACH_BLOCK else sizes)
                values = values if key in FLAT else list(map(Tensor.view_as, values, run))
            for state, each in zip(own, values, strict=True):
                state[key] = each
        self.known[tuple(map(id, run))] = joined, own

    @torch.no_grad()
    def step(self) -> None:
        optimizer, flats = self.optimizer, {}
        if self.can_join is None:
            optimizer.step()
            return
        before = [group["params"] for group in optimizer.param_groups]
        try:
            for group in optimizer.param_groups:
                runs, group["params"] = list(self._runs(group["params"])), []
                for run in runs:
                    if len(run) > 1:
                        flats[flat := nn.Parameter(_flat(run))] = run
                        flat.grad, optimizer.state[flat] = _flat([w.grad for w in run]), self._joined_state(run)
                        for weight in run:
                            weight.grad = None  # So that the gradients are never there twice.
                    group["params"].append(flat if len(run) > 1 else run[0])
            self.known.clear()
            optimizer.step()
            for flat, run in flats.items():
                torch_private.copy_(run, list(map(Tensor.view_as, flat.split([w.numel() for w in run]), run)))
                self._share_out(optimizer.state[flat], run)
        finally:
            for group, weights in zip(optimizer.param_groups, before, strict=True):
                group["params"] = weights
            for flat in flats:
                optimizer.state.pop(flat, None)
