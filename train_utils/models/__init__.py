"""Finding and loading SDXL's parts, and adding adapters and new tokens to them."""

from .latents import unscale_latents
from .peft_adapters import (
    TEXT_TARGETS,
    UNET_TARGETS,
    InitialLora,
    adapters_disabled,
    adapters_scaled,
    add_adapter,
    add_text_adapters,
)
from .pretrained import BaseModel
from .text import TextEncoders

__all__ = [
    "TEXT_TARGETS",
    "UNET_TARGETS",
    "BaseModel",
    "InitialLora",
    "TextEncoders",
    "adapters_disabled",
    "adapters_scaled",
    "add_adapter",
    "add_text_adapters",
    "unscale_latents",
]
