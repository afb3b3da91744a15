"""The optimizer that the flags ask for, and parameter groups for any optimizer."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..console import warn
from ..errors import TrainingError, summary
from ..formats.nested_state import pack
from ..models import TextEncoders
from ..models.layer_patterns import pattern_name
from ..options import TrainOptions
from ..options.adapter import AdapterFlags
from ..options.groups import OptimizerOptions
from ..options.optimizer_classes import OPTIMIZERS_WITH_FLAGS, finds_one_rate, optimizer_class
from ..options.pairs import keyword_arguments, numbers_by_pattern
from ..options.specs import optional_group
from ..precision.devices import has_fused_optimizer
from ..randomness import seeded_at


def _rate_factors(
    model: nn.Module, lr_pattern: Sequence[str], loraplus_ratio: float | None
) -> dict[nn.Parameter, float]:
    """Return the factor on each trainable weight's learning rate, from `--lr_pattern` and LoRA+."""
    trained = {pattern_name(name): parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    pairs = numbers_by_pattern("lr_pattern", lr_pattern)
    for pattern, _ in pairs:
        if not any(pattern.search(name) for name in trained):
            example = next(iter(trained), "")
            warn(f"--lr_pattern {pattern.pattern} matches no trained weight, whose names are like {example}")

    factors = {}
    for name, parameter in trained.items():
        factors[parameter] = math.prod(factor for pattern, factor in pairs if pattern.search(name))
        if loraplus_ratio and ".lora_B." in name:
            factors[parameter] *= loraplus_ratio
    return factors


class Part(IntEnum):
    """The parts of a model that can have a rate of their own, in the order of their parameter groups."""

    DENOISER = auto()
    TEXT_ENCODERS = auto()
    TEXT_ENCODER_2 = auto()
    NEW_TOKENS = auto()


def _group_order(part_and_factor: tuple[Part, float]) -> tuple[Part, bool, float]:
    """Sort by part, then by falling factor. A factor of 1 comes first, because the first group's rate is logged."""
    part, factor = part_and_factor
    return part, factor != 1, -factor


def parameter_groups(
    model: nn.Module, options: TrainOptions, text_encoders: TextEncoders | None = None
) -> list[dict[str, Any]]:
    """Group all that `model` trains. A group has a rate only if a flag gives it one; the rest takes the optimizer's."""
    adapter = optional_group(AdapterFlags, options)
    rate_and_decay = {
        Part.DENOISER: (None, None),
        Part.TEXT_ENCODERS: (adapter.text_encoder_lr, adapter.adam_weight_decay_text_encoder),
        Part.TEXT_ENCODER_2: (adapter.text_encoder_2_lr, adapter.adam_weight_decay_text_encoder),
        Part.NEW_TOKENS: (adapter.new_token_lr, 0.0),
    }
    part_of: dict[nn.Parameter, Part] = {}
    if text_encoders:
        part_of |= dict.fromkeys(text_encoders.parameters(), Part.TEXT_ENCODERS)
        if adapter.text_encoder_2_lr is not None:
            part_of |= dict.fromkeys(text_encoders.text_encoder_2.parameters(), Part.TEXT_ENCODER_2)
        part_of |= dict.fromkeys(text_encoders.new_rows(), Part.NEW_TOKENS)

    members = defaultdict(list)
    for parameter, factor in _rate_factors(model, options.lr_pattern, adapter.loraplus_lr_ratio).items():
        part = part_of.get(parameter, Part.DENOISER)
        members[part, factor].append(parameter)

    groups = []
    for part, factor in sorted(members, key=_group_order):
        rate, decay = rate_and_decay[part]
        if factor != 1:
            base_rate = options.learning_rate if rate is None else rate
            rate = factor * base_rate
        group = {"params": members[part, factor], "lr": rate, "weight_decay": decay}
        groups.append({key: value for key, value in group.items() if value is not None})
    return groups


def _arguments_from_flags(opts: OptimizerOptions, device: torch.device) -> dict[str, Any]:
    """Return the arguments that flags give the optimizer. One without flags of its own keeps its defaults."""
    decay = {"weight_decay": opts.adam_weight_decay}
    adam = {**decay, "betas": (opts.adam_beta1, opts.adam_beta2), "eps": opts.adam_epsilon}
    prodigy = {
        "beta3": opts.prodigy_beta3,
        "decouple": opts.prodigy_decouple,
        "use_bias_correction": opts.prodigy_use_bias_correction,
        "safeguard_warmup": opts.prodigy_safeguard_warmup,
    }
    by_optimizer: dict[str, dict[str, Any]] = {
        "adamw": {**adam, "fused": has_fused_optimizer(device)},
        "adamw8bit": adam,
        "adafactor": {**decay, "scale_parameter": False, "relative_step": False},
        "prodigy": {**adam, **prodigy},
    }
    return by_optimizer.get(opts.optimizer, {})


def _try_out(kind: type[Optimizer], arguments: dict[str, Any], device: torch.device) -> None:
    """Take two steps on toy weights, so that an unusable optimizer fails before training.

    Some need a closure or second derivatives, or keep state that a checkpoint cannot hold.
    """
    weights = [nn.Parameter(torch.ones(shape, device=device)) for shape in ((2, 8), (8, 2))]
    with seeded_at("trying the optimizer"):
        optimizer = kind([{"params": weights}], **arguments)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(device)
            optimizer.step()
    pack(list(optimizer.state.values()), "its state", {})


def make_optimizer(parameters: Iterable[Any], options: TrainOptions, device: torch.device) -> Optimizer:
    """Build the optimizer that `--optimizer` names. `parameters` are weights or groups, as for any torch optimizer."""
    opts = options
    groups = list(parameters)
    if not groups:
        raise TrainingError("the model has no trainable parameters")
    kind = optimizer_class(opts.optimizer)
    arguments = _arguments_from_flags(opts, device) | keyword_arguments("optimizer_args", opts.optimizer_args)
    accepted = inspect.signature(kind).parameters
    if "lr" in accepted or "kwargs" in accepted:
        arguments["lr"] = None if arguments.get("relative_step") else opts.learning_rate  # Adafactor refuses both.
    try:
        optimizer = kind(groups, **arguments)
        if opts.optimizer not in OPTIMIZERS_WITH_FLAGS:
            _try_out(kind, arguments, device)
    except Exception as error:  # Each library has its own kinds.
        raise TrainingError(
            f"{kind.__name__} cannot be used with these weights and --optimizer_args: {summary(error)}"
        ) from error
    images_per_step = opts.train_batch_size * opts.gradient_accumulation_steps * ranks.count()
    lr_scale = images_per_step if opts.scale_lr else 1
    for group in optimizer.param_groups:
        if group.get("relative_step"):
            rate = 1.0  # Adafactor does not read it, so it is only logged.
        elif finds_one_rate(opts.optimizer) or group.get("lr") is None:
            rate = opts.learning_rate
        else:
            rate = group["lr"]
        group["lr"] = rate * lr_scale
    return optimizer
