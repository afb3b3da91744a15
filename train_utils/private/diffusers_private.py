"""What we need of diffusers that it has no public way to do. No result depends on it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any


def no_init_weights() -> AbstractContextManager[Any]:
    """Inside it, a new model's weights are not initialised, which only saves time."""
    try:
        from diffusers.models import modeling_utils

        return modeling_utils.no_init_weights()
    except (ImportError, AttributeError, TypeError):
        return nullcontext()


def mark_as_adapted(model: Any) -> None:
    """Or the model's own `disable_adapters` and `set_adapter` refuse to work. transformers reads the same flag."""
    model._hf_peft_config_loaded = True
