"""Changing how a module runs without losing what the script has set."""

import inspect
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


def is_original(kind: type, name: str) -> bool:
    """Whether a class's method is unpatched.

    It goes by where the code was written, so that a patch made before this module was imported counts too.
    """
    method = getattr(kind, name)
    defined_in = getattr(method, "__globals__", {}).get("__name__")
    if defined_in == "transformers.modeling_layers":  # transformers' wrapper for gradient checkpointing.
        method = inspect.unwrap(method)
    code = getattr(method, "__code__", None)
    if code is None:
        return False
    return code.co_filename == inspect.getfile(kind) and code.co_qualname == f"{kind.__name__}.{name}"
