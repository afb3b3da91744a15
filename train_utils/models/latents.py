"""Between the VAE's latents and the scaled ones that the UNet works on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..precision.devices import send


def _statistics(config: Mapping[str, Any], device: torch.device) -> tuple[Tensor | float, Tensor | float]:
    if config.get("latents_mean") is None or config.get("latents_std") is None:
        return 0.0, 1.0
    mean, deviation = (
        send(torch.tensor(config[key]).view(-1, 1, 1), device) for key in ("latents_mean", "latents_std")
    )
    return mean, deviation


def scale_latents(latents: Tensor, vae_config: Mapping[str, Any]) -> Tensor:
    mean, deviation = _statistics(vae_config, latents.device)
    return (latents - mean) * vae_config["scaling_factor"] / deviation


def unscale_latents(latents: Tensor, vae_config: Mapping[str, Any]) -> Tensor:
    mean, deviation = _statistics(vae_config, latents.device)
    return latents * deviation / vae_config["scaling_factor"] + mean
