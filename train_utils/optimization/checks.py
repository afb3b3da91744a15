"""Stopping a script whose optimizer, scheduler or weights would not do what it says."""

import gc
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import TrainingError

# Each number's update depends on that number alone, so a shard can be updated as if it were a weight.
ELEMENTWISE = tuple(getattr(torch.optim, n) for n in "SGD Adam AdamW Adamax NAdam RAdam RMSprop Adadelta".split())  # noqa: SIM905
# These keep nothing that spans several weights.
PER_PARAMETER_PACKAGES = ("torch.optim", "transformers.optimization", "bitsandbytes")


def refuse(message: str) -> TrainingError:
    return TrainingError(message, on_every_rank=True)


def needs_arguments(step: Any) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)


def _held_by(optimizer: Optimizer) -> set[Any]:
    return {parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}


def check_optimizer(model: nn.Module, optimizer: Optimizer, *, is_sharded: bool, steps_singly: bool) -> None:
    if not isinstance(optimizer, Optimizer):
        raise refuse(f"prepare takes one torch optimizer, not a {type(optimizer).__name__}; use parameter groups")
    kind, held = type(optimizer), _held_by(optimizer)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not trained:
        raise refuse("the model has no trainable parameters")
    if missing := [name for name, parameter in trained.items() if parameter not in held]:
        raise refuse(
            f"{len(missing)} trainable weights, such as {missing[0]}, are not in the optimizer; build it after the "
            "model is complete, or freeze them"
        )
    if strays := [parameter for parameter in held - set(model.parameters()) if parameter.requires_grad]:
        raise refuse(
            f"the optimizer has {len(strays)} weights that are not in the model, so they would be neither saved nor "
            "shared between processes; make their module an attribute of the Denoiser"
        )
    if needs_arguments(kind.step.__get__(optimizer)):
        raise refuse(f"{kind.__name__} needs a closure that computes the loss again, which this loop does not give")
    if is_sharded and kind not in ELEMENTWISE:
        names = ", ".join(each.__name__ for each in ELEMENTWISE)
        raise refuse(f"{kind.__name__} cannot update sharded weights; use DDP, or one of torch's {names}")
    if steps_singly and not kind.__module__.startswith(PER_PARAMETER_PACKAGES):
        raise refuse(f"--fused_backward and --full_bf16 step one weight at a time, which may mislead {kind.__name__}")


def check_scheduler(optimizer: Optimizer, lr_scheduler: Any) -> None:
    if lr_scheduler is not None and getattr(lr_scheduler, "optimizer", None) is not optimizer:
        raise refuse("the lr_scheduler does not belong to the optimizer that prepare was given")


def _parts_of(owner: Any) -> list[Any]:
    """Itself, and the optimizers or schedulers that it wraps or chains."""
    values = [
        item for value in vars(owner).values() for item in (value if isinstance(value, list | tuple) else [value])
    ]
    inner = (value for value in values if isinstance(value, Optimizer | LRScheduler) and value is not owner)
    return [owner, *(part for value in inner for part in _parts_of(value))]


def _strays(trained: set[Any], optimizer: Optimizer, lr_scheduler: Any) -> list[str]:
    """Nothing links a weight to its optimizers, or those to their schedulers, so look at every live object."""
    handed = {id(part) for owner in (optimizer, lr_scheduler) if owner is not None for part in _parts_of(owner)}
    found = []
    for each in gc.get_objects():
        if issubclass(type(each), Optimizer | LRScheduler) and id(each) not in handed:
            own = each if isinstance(each, Optimizer) else vars(each).get("optimizer")
            is_wrapper = own is each and vars(each).get("optimizer") is optimizer  # As accelerate's is.
            if own is not None and not is_wrapper and _held_by(own) & trained:
                found.append(type(each).__name__)
    return found


def check_nothing_is_left_out(
    model: nn.Module, prepared: Mapping[str, Any], optimizer: Optimizer, lr_scheduler: Any
) -> None:
    """Just before the first step: what the script has changed or built since `prepare`."""
    now = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if changed := now ^ prepared.keys():
        raise refuse(
            f"{min(changed)} was added, frozen or unfrozen after prepare; do that before building the optimizer"
        )
    trained = set(prepared.values()) | _held_by(optimizer)
    if _strays(trained, optimizer, lr_scheduler):
        gc.collect()  # One that the script has replaced may only be waiting for this.
        if strays := _strays(trained, optimizer, lr_scheduler):
            raise refuse(
                f"the script's {strays[0]} was not handed to prepare, so it would be neither obeyed nor checkpointed. "
                "Pass it in place of the usual one; torch's SequentialLR and ChainedScheduler combine schedulers"
            )
