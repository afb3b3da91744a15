"""Between the VAE's latents and the scaled ones that the UNet works on, and running the VAE in tiles."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..precision.devices import send


def use_tiles(vae: Any, side: int) -> None:
    stride = 2 ** (len(vae.config.block_out_channels) - 1)
    vae.use_tiling, vae.tile_sample_min_size, vae.tile_latent_min_size = True, side, side // stride


@contextmanager
def in_tiles(vae: Any, side: int | None) -> Iterator[None]:
    """Tiles of `side` pixels meanwhile, or with None whatever the VAE is set to."""
    if side is None:
        yield
        return
    before = vae.use_tiling, vae.tile_sample_min_size, vae.tile_latent_min_size
    use_tiles(vae, side)
    try:
        yield
    finally:
        vae.use_tiling, vae.tile_sample_min_size, vae.tile_latent_min_size = before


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
