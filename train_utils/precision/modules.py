"""Changing how a module runs without losing what the script has set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def evaluation_mode(*models: nn.Module) -> Iterator[None]:
    """Put the models in evaluation mode inside the context. Each submodule gets its own mode back afterwards."""
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def _forward_of_class(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """Return the module's forward, for wrapping. Unlike `module.forward`, it follows a later patch of its class."""
    return vars(module).get("forward") or partial(_forward_of_class, module)
