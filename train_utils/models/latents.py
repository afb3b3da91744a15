"""Between the VAE's latents and the scaled ones that the UNet works on, and running the VAE in tiles."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..precision.devices import send


def use_tiles(vae: Any, side: int) -> None:
    stride = 2 ** (len(vae.config.block_out_channels) - 1)
    vae.use_tiling = True
    vae.tile_sample_min_size = side
    vae.tile_latent_min_size = side // stride


@contextmanager
def in_tiles(vae: Any, side: int | None) -> Iterator[None]:
    """Run the VAE in tiles of `side` pixels inside the context. With None, it stays as it is set."""
    if side is None:
        yield
        return
    before = vae.use_tiling, vae.tile_sample_min_size, vae.tile_latent_min_size
    use_tiles(vae, side)
    try:
        yield
    finally:
        vae.use_tiling, vae.tile_sample_min_size, vae.tile_latent_min_size = before


def _mean_and_std(config: Mapping[str, Any], device: torch.device) -> tuple[Tensor | float, Tensor | float]:
    if config.get("latents_mean") is None or config.get("latents_std") is None:
        return 0.0, 1.0
    mean = torch.tensor(config["latents_mean"]).view(-1, 1, 1)
    std = torch.tensor(config["latents_std"]).view(-1, 1, 1)
    return send(mean, device), send(std, device)


def scale_latents(latents: Tensor, vae_config: Mapping[str, Any]) -> Tensor:
    mean, std = _mean_and_std(vae_config, latents.device)
    return (latents - mean) * vae_config["scaling_factor"] / std


def unscale_latents(latents: Tensor, vae_config: Mapping[str, Any]) -> Tensor:
    mean, std = _mean_and_std(vae_config, latents.device)
    return latents * std / vae_config["scaling_factor"] + mean
