"""The optimizer, its parameter groups and the learning-rate curve."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.optimization import get_scheduler
from torch import Tensor, nn

from ..errors import TrainingError, require
from ..options import TrainOptions
from ..precision.devices import has_fused_optimizer
from .text import ExtendedEmbedding, TextEncoders

PACKAGES = {"adamw8bit": "bitsandbytes", "prodigy": "prodigyopt"}


def _parameter_groups(model: nn.Module, opts: TrainOptions) -> list[dict[str, Any]]:
    def setting(name: str, default: float) -> float:
        return default if getattr(opts, name, None) is None else getattr(opts, name)

    text = {id(p) for module in model.modules() if isinstance(module, TextEncoders) for p in module.parameters()}
    tokens = {id(module.new_rows) for module in model.modules() if isinstance(module, ExtendedEmbedding)}
    groups: dict[str, dict[str, Any]] = {
        "main": {"lr": opts.learning_rate, "weight_decay": opts.adam_weight_decay},
        "text": {
            "lr": setting("text_encoder_lr", opts.learning_rate),
            "weight_decay": setting("adam_weight_decay_text_encoder", opts.adam_weight_decay),
        },
        "tokens": {"lr": setting("new_token_lr", opts.learning_rate), "weight_decay": 0.0},
    }
    for parameter in model.parameters():
        if parameter.requires_grad:
            name = "tokens" if id(parameter) in tokens else "text" if id(parameter) in text else "main"
            groups[name].setdefault("params", []).append(parameter)
    return [group for group in groups.values() if "params" in group]


def make_optimizer(model: nn.Module, opts: TrainOptions, samples_per_step: int) -> torch.optim.Optimizer:
    groups = _parameter_groups(model, opts)
    if not groups:
        raise TrainingError("the model has no trainable parameters")
    for group in groups:
        rate = (
            opts.learning_rate if opts.optimizer == "prodigy" else group["lr"]
        )  # Prodigy finds one step size for all.
        group["lr"] = rate * (samples_per_step if opts.scale_lr else 1)
    adam: dict[str, Any] = {"betas": (opts.adam_beta1, opts.adam_beta2), "eps": opts.adam_epsilon}
    if opts.optimizer == "adamw":
        return torch.optim.AdamW(groups, **adam, fused=has_fused_optimizer(groups[0]["params"][0].device))
    if opts.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, lr=groups[0]["lr"], scale_parameter=False, relative_step=False)
    package = require(PACKAGES[opts.optimizer], f"--optimizer {opts.optimizer}")
    if opts.optimizer == "adamw8bit":
        return package.optim.AdamW8bit(groups, **adam)
    return package.Prodigy(
        groups,
        lr=groups[0]["lr"],
        **adam,
        beta3=opts.prodigy_beta3,
        decouple=opts.prodigy_decouple,
        use_bias_correction=opts.prodigy_use_bias_correction,
        safeguard_warmup=opts.prodigy_safeguard_warmup,
    )


def rate_curve(opts: TrainOptions, total_steps: int) -> Callable[[int], float]:
    """From the optimizer step, counted from 1, to a factor on the peak rate. It has no state to save or to double."""
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=max(opts.learning_rate, 2e-7))  # Polynomial ends at 1e-7.
    curve = get_scheduler(
        opts.lr_scheduler,
        stand_in,
        num_warmup_steps=opts.lr_warmup_steps,
        num_training_steps=total_steps,
        num_cycles=opts.lr_num_cycles,
        power=opts.lr_power,
    ).lr_lambdas[0]
    return lambda step: curve(step - 1)


def round_stochastically(value: Tensor) -> Tensor:
    """fp32 to bf16, up or down with the chance that keeps the mean. Plain rounding would erase small updates."""
    bits = value.view(torch.int32) + torch.randint_like(value, 1 << 16, dtype=torch.int32)
    return bits.bitwise_and_(-(1 << 16)).view(torch.float32).bfloat16()


@torch.no_grad()
def step_one(optimizer: torch.optim.Optimizer, group: dict[str, Any], parameter: Tensor) -> None:
    """Update one parameter and drop its gradient. A bf16 one is updated in fp32 and rounded back."""
    groups, stored, gradient = optimizer.param_groups, parameter.data, parameter.grad
    assert gradient is not None
    is_half = stored.dtype == torch.bfloat16
    optimizer.param_groups = [{**group, "params": [parameter]}]
    try:
        if is_half:
            parameter.grad = None
            parameter.data = stored.float()
            parameter.grad = gradient.float()
        optimizer.step()
        if is_half:
            stored.copy_(round_stochastically(parameter.data))
    finally:
        optimizer.param_groups, parameter.grad = groups, None
        parameter.data = stored
