"""Whether a loader will build the model that was trained. A script may have replaced or reshaped its layers."""

import math
import re
from collections.abc import Iterable
from typing import Any

from accelerate import init_empty_weights
from torch import nn
from torch.random import fork_rng

from ..models.adapter_weights import adapter_parameters
from ..private.diffusers_private import no_init_weights

WRAPPERS = re.compile(r"\.(base_layer|original_module|table)(?=\.)")  # peft's, and that of new tokens.


def as_configured(model: Any) -> nn.Module:
    """Build a diffusers model as its config describes it, without weights."""
    with init_empty_weights(), no_init_weights(), fork_rng(devices=[]):
        return type(model).from_config(model.config)


def _shape(parameter: nn.Parameter) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))  # ZeRO-3 keeps it there.


def weight_count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(math.prod(_shape(parameter)) for parameter in parameters)


def _shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the weights' shapes by name, as they were before any adapter or new token was added."""
    added: set[str] = set()
    for adapter in getattr(model, "peft_config", ()):
        added.update(adapter_parameters(model, adapter))
    return {
        WRAPPERS.sub("", name): _shape(parameter)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name not in added and not name.endswith("new_rows")
    }


def first_difference(model: nn.Module, as_loaded: nn.Module) -> str | None:
    """Name a weight that only one of them has, or that has another shape. Adapters do not count."""
    differing = _shapes(model).items() ^ _shapes(as_loaded).items()
    return min((name for name, _ in differing), default=None)
