"""Stopping a script whose optimizer, scheduler or weights would not do what it says."""

import gc
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import SGD, Adadelta, Adam, Adamax, AdamW, NAdam, Optimizer, RAdam, RMSprop
from torch.optim.lr_scheduler import LRScheduler

from ..errors import TrainingError

# Each number's update depends on that number alone, so a shard can be updated as if it were a weight.
ELEMENTWISE = (SGD, Adam, AdamW, Adamax, NAdam, RAdam, RMSprop, Adadelta)
# These keep nothing that spans several weights.
PER_PARAMETER_PACKAGES = ("torch.optim", "transformers.optimization", "bitsandbytes")


def refuse(message: str) -> TrainingError:
    return TrainingError(message, on_every_rank=True)


def needs_arguments(step: Any) -> bool:
    """Whether the method `step` has a parameter without a default."""
    return any(
        parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        for parameter in inspect.signature(step).parameters.values()
    )


def _held_by(optimizer: Optimizer) -> set[Any]:
    return {parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]}


def check_optimizer(model: nn.Module, optimizer: Optimizer, *, is_sharded: bool, steps_singly: bool) -> None:
    if not isinstance(optimizer, Optimizer):
        raise refuse(f"prepare takes one torch optimizer, not a {type(optimizer).__name__}; use parameter groups")
    kind = type(optimizer)
    held = _held_by(optimizer)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not trained:
        raise refuse("the model has no trainable parameters")
    missing = [name for name, parameter in trained.items() if parameter not in held]
    if missing:
        raise refuse(
            f"{len(missing)} trainable weights, such as {missing[0]}, are not in the optimizer; build it after the "
            "model is complete, or freeze them"
        )
    outside = [parameter for parameter in held - set(model.parameters()) if parameter.requires_grad]
    if outside:
        raise refuse(
            f"the optimizer has {len(outside)} weights that are not in the model, so they would be neither saved nor "
            "shared between processes; make their module an attribute of the Denoiser"
        )
    if needs_arguments(kind.step.__get__(optimizer)):
        raise refuse(f"{kind.__name__} needs a closure that computes the loss again, which this loop does not give")
    if is_sharded and kind not in ELEMENTWISE:
        names = ", ".join(allowed.__name__ for allowed in ELEMENTWISE)
        raise refuse(f"{kind.__name__} cannot update sharded weights; use DDP, or one of torch's {names}")
    if steps_singly and not kind.__module__.startswith(PER_PARAMETER_PACKAGES):
        raise refuse(f"--fused_backward and --full_bf16 step one weight at a time, which may mislead {kind.__name__}")


def check_scheduler(optimizer: Optimizer, lr_scheduler: Any) -> None:
    if lr_scheduler is not None and getattr(lr_scheduler, "optimizer", None) is not optimizer:
        raise refuse("the lr_scheduler does not belong to the optimizer that prepare was given")


def _parts_of(owner: Any) -> list[Any]:
    """Return an optimizer or scheduler, and all those that it wraps or chains."""
    parts = [owner]
    for attribute in vars(owner).values():
        candidates = attribute if isinstance(attribute, list | tuple) else [attribute]
        for candidate in candidates:
            if isinstance(candidate, Optimizer | LRScheduler) and candidate is not owner:
                parts += _parts_of(candidate)
    return parts


def _left_out(trained: set[Any], optimizer: Optimizer, lr_scheduler: Any) -> list[str]:
    """Return the class names of the optimizers and schedulers that act on `trained` but were not given to `prepare`.

    Nothing links a weight to its optimizers, or those to their schedulers, so this looks at every live object.
    """
    prepared = _parts_of(optimizer)
    if lr_scheduler is not None:
        prepared += _parts_of(lr_scheduler)
    prepared_ids = {id(part) for part in prepared}

    found = []
    for candidate in gc.get_objects():
        if not issubclass(type(candidate), Optimizer | LRScheduler) or id(candidate) in prepared_ids:
            continue
        inner_optimizer = vars(candidate).get("optimizer")
        if isinstance(candidate, Optimizer):
            is_wrapper = inner_optimizer is optimizer  # As accelerate's is.
            acts_on_trained = not is_wrapper and bool(_held_by(candidate) & trained)
        else:
            acts_on_trained = inner_optimizer is not None and bool(_held_by(inner_optimizer) & trained)
        if acts_on_trained:
            found.append(type(candidate).__name__)
    return found


def check_nothing_is_left_out(
    model: nn.Module, prepared: Mapping[str, Any], optimizer: Optimizer, lr_scheduler: Any
) -> None:
    """Stop, just before the first step, if the script has changed or built something since `prepare`."""
    now = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if changed := now ^ prepared.keys():
        raise refuse(
            f"{min(changed)} was added, frozen or unfrozen after prepare; do that before building the optimizer"
        )
    trained = set(prepared.values()) | _held_by(optimizer)
    if _left_out(trained, optimizer, lr_scheduler):
        gc.collect()  # One that the script has replaced may only be waiting for this.
        if left_out := _left_out(trained, optimizer, lr_scheduler):
            raise refuse(
                f"the script's {left_out[0]} was not handed to prepare, so it would be neither obeyed nor "
                "checkpointed. Pass it in place of the usual one; torch's SequentialLR and ChainedScheduler combine "
                "schedulers"
            )
