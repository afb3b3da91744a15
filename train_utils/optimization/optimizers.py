"""The optimizer that the flags ask for, and parameter groups for any optimizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import ranks
from ..errors import TrainingError, require
from ..models import TextEncoders
from ..options.groups import OptimizerOptions
from ..options.parser import select
from ..precision.devices import has_fused_optimizer


@dataclass(frozen=True, kw_only=True)
class GroupOptions:
    text_encoder_lr: float | None = None
    adam_weight_decay_text_encoder: float | None = None
    new_token_lr: float | None = None


@dataclass(frozen=True, kw_only=True)
class FactoryOptions(OptimizerOptions):
    train_batch_size: int
    gradient_accumulation_steps: int


def parameter_groups(
    model: nn.Module, options: object, text_encoders: TextEncoders | None = None
) -> list[dict[str, Any]]:
    """All that `model` trains. The text encoders and new tokens get their own rates; the rest takes the optimizer's."""
    opts = select(GroupOptions, options)
    text, tokens = (set(text_encoders.parameters()), set(text_encoders.new_rows())) if text_encoders else (set(), set())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p not in text]},
        {
            "params": [p for p in trained if p in text and p not in tokens],
            "lr": opts.text_encoder_lr,
            "weight_decay": opts.adam_weight_decay_text_encoder,
        },
        {"params": [p for p in trained if p in tokens], "lr": opts.new_token_lr, "weight_decay": 0.0},
    ]
    return [{key: value for key, value in group.items() if value is not None} for group in groups if group["params"]]


def _build(groups: list[Any], opts: OptimizerOptions, device: torch.device) -> Optimizer:
    shared: dict[str, Any] = {"lr": opts.learning_rate, "weight_decay": opts.adam_weight_decay}
    adam: dict[str, Any] = {**shared, "betas": (opts.adam_beta1, opts.adam_beta2), "eps": opts.adam_epsilon}
    if opts.optimizer == "adamw":
        return torch.optim.AdamW(groups, **adam, fused=has_fused_optimizer(device))
    if opts.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(groups, **shared, scale_parameter=False, relative_step=False)
    if opts.optimizer == "adamw8bit":
        return require("bitsandbytes", "--optimizer adamw8bit").optim.AdamW8bit(groups, **adam)
    return require("prodigyopt", "--optimizer prodigy").Prodigy(
        groups,
        **adam,
        beta3=opts.prodigy_beta3,
        decouple=opts.prodigy_decouple,
        use_bias_correction=opts.prodigy_use_bias_correction,
        safeguard_warmup=opts.prodigy_safeguard_warmup,
    )


def make_optimizer(parameters: Iterable[Any], options: object, device: torch.device) -> Optimizer:
    """AdamW, 8-bit AdamW, Adafactor or Prodigy. `parameters` are weights or groups, as for any torch optimizer."""
    opts, groups = select(FactoryOptions, options), list(parameters)
    if not groups:
        raise TrainingError("the model has no trainable parameters")
    optimizer = _build(groups, opts, device)
    images_per_step = opts.train_batch_size * opts.gradient_accumulation_steps * ranks.count()
    for group in optimizer.param_groups:
        rate = opts.learning_rate if opts.optimizer == "prodigy" else group["lr"]  # It finds one step size for all.
        group["lr"] = rate * (images_per_step if opts.scale_lr else 1)
    return optimizer
