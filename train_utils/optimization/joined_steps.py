"""Stepping Prodigy and 8-bit Adam on a few flat tensors in place of an adapter's thousands of small ones.

These optimizers wait for the device at each tensor. Both treat each element, or each block of 256, alone, so joining
weights leaves the update as it is. Each weight keeps its own state, as a view of the flat tensor's.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..memory.optimizer_state import JOINED_BELOW
from ..private import torch_private

MAX_JOINED_ELEMENTS = 1 << 25  # The update of a flat tensor takes a few copies of it.
BLOCK_SIZE = 256  # The elements that share a scale in 8-bit Adam's state.

# The keys of the two optimizers' state.
PER_ELEMENT_KEYS = ("s", "p0", "exp_avg", "exp_avg_sq", "state1", "state2")
PER_BLOCK_KEYS = ("absmax1", "absmax2")
JOINED_KEYS = PER_ELEMENT_KEYS + PER_BLOCK_KEYS
FLAT_KEYS = ("s", "p0", *PER_BLOCK_KEYS)  # The others have their weight's shape.

State = dict[str, Any]


def _joinable_test(optimizer: Any) -> Callable[[Tensor], bool] | None:
    """Return a test for the weights that get the same update when joined, or None if this optimizer has none."""
    package = type(optimizer).__module__.partition(".")[0]
    name = type(optimizer).__name__
    is_prodigy = package == "prodigyopt" and name == "Prodigy"
    is_8bit_adam = package == "bitsandbytes" and name == "AdamW8bit"
    if is_prodigy and all(group.get("slice_p", 1) == 1 for group in optimizer.param_groups):
        return lambda _: True
    if is_8bit_adam and not (optimizer.is_paged or optimizer.mng.pid2config):
        return lambda weight: weight.numel() >= optimizer.args.min_8bit_size and weight.numel() % BLOCK_SIZE == 0
    return None


def _flat(tensors: Sequence[Any]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _ids(objects: Sequence[Any]) -> tuple[int, ...]:
    return tuple(id(item) for item in objects)


def _shaped_as(parts: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


class JoinedSteps:
    """Steps an optimizer, with small weights joined if it is one that gains from that."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.can_join = _joinable_test(optimizer)
        # By the ids of a bundle's weights: its flat state, and each weight's state, as the last step left them.
        self._last_states: dict[tuple[int, ...], tuple[State, list[State]]] = {}

    def _is_joinable(self, weight: Tensor) -> bool:
        if weight.grad is None or weight.numel() >= JOINED_BELOW:
            return False
        return self.can_join is not None and self.can_join(weight)

    def _bundles(self, weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yield lists of weights with one dtype and step count. A weight that cannot be joined comes alone."""
        unfilled: dict[tuple[Any, ...], tuple[list[Tensor], int]] = {}
        for weight in weights:
            if not self._is_joinable(weight):
                yield [weight]
                continue
            step = self.optimizer.state.get(weight, {}).get("step", 0)
            key = (step, weight.dtype)
            bundle, size = unfilled.pop(key, ([], 0))
            bundle.append(weight)
            size += weight.numel()
            if size < MAX_JOINED_ELEMENTS:
                unfilled[key] = (bundle, size)
            else:
                yield bundle
        for bundle, _ in unfilled.values():
            yield bundle

    def _join_states(self, bundle: Sequence[Tensor]) -> State:
        """Return the optimizer state for the flat tensor of these weights."""
        states = [self.optimizer.state[weight] for weight in bundle]
        joined, last_states = self._last_states.pop(_ids(bundle), ({}, []))
        is_up_to_date = _ids(last_states) == _ids(states) and joined.get("step") == states[0].get("step")
        if is_up_to_date:
            return joined

        joined = dict(states[0])  # After resuming, or when other weights have gradients than before.
        for key in joined.keys() & set(JOINED_KEYS):
            # Prodigy keeps one zero for a weight that began as zeros.
            pairs = zip((state[key] for state in states), bundle, strict=True)
            joined[key] = _flat([value if value.ndim else value.expand_as(weight) for value, weight in pairs])
        return joined

    def _split_state(self, joined: State, bundle: Sequence[Tensor]) -> None:
        """Give each weight its part of the flat tensor's state, as views."""
        states = [self.optimizer.state[weight] for weight in bundle]
        sizes = [weight.numel() for weight in bundle]
        block_counts = [size // BLOCK_SIZE for size in sizes]
        for key, value in joined.items():
            if key in JOINED_KEYS and value.ndim:
                parts = value.split(block_counts if key in PER_BLOCK_KEYS else sizes)
                if key not in FLAT_KEYS:
                    parts = _shaped_as(parts, bundle)
            else:
                parts = [value] * len(bundle)
            for state, part in zip(states, parts, strict=True):
                state[key] = part
        self._last_states[_ids(bundle)] = (joined, states)

    @torch.no_grad()
    def step(self) -> None:
        optimizer = self.optimizer
        if self.can_join is None:
            optimizer.step()
            return

        original_params = [group["params"] for group in optimizer.param_groups]
        bundle_of: dict[Tensor, list[Tensor]] = {}
        try:
            for group in optimizer.param_groups:
                bundles = list(self._bundles(group["params"]))
                group["params"] = []
                for bundle in bundles:
                    if len(bundle) == 1:
                        group["params"].append(bundle[0])
                        continue
                    flat: Tensor = nn.Parameter(_flat(bundle))
                    bundle_of[flat] = bundle
                    flat.grad = _flat([weight.grad for weight in bundle])
                    optimizer.state[flat] = self._join_states(bundle)
                    for weight in bundle:
                        weight.grad = None  # So that the gradients are never there twice.
                    group["params"].append(flat)
            self._last_states.clear()

            optimizer.step()

            for flat, bundle in bundle_of.items():
                parts = flat.split([weight.numel() for weight in bundle])
                torch_private.copy_(bundle, _shaped_as(parts, bundle))
                self._split_state(optimizer.state[flat], bundle)
        finally:
            for group, weights in zip(optimizer.param_groups, original_params, strict=True):
                group["params"] = weights
            for flat in bundle_of:
                optimizer.state.pop(flat, None)
