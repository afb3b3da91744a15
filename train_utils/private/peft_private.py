"""What we need of peft, and of diffusers' and transformers' ties to it, that they have no public way to do."""

from typing import Any


def switch_off(layer: Any, is_off: bool) -> None:
    """`enable_adapters` also changes `requires_grad`, which DDP and FSDP have already read."""
    layer._disable_adapters = is_off


def mark_as_adapted(model: Any) -> None:
    """Or the model's own `disable_adapters` and `set_adapter` refuse to work."""
    model._hf_peft_config_loaded = True
