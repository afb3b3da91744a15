"""From latents to images, and sharing that work among processes."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor

from .. import ranks
from ..console import progress
from ..errors import TrainingError
from ..memory.budget import VAE_TILE
from ..models.latents import in_tiles, unscale_latents
from ..precision.fallback import first_that_fits

Request = TypeVar("Request")


def decode_latents(vae: Any, latents: Tensor, tile: int | None = None) -> Image.Image:
    """Not left to the pipeline, which changes the dtype of the caller's VAE. Out of memory, it takes smaller tiles."""
    if vae.dtype == torch.float16 and vae.config.get("force_upcast", True):
        vae = copy.deepcopy(vae).float()

    def decode(side: int | None) -> Tensor:
        with in_tiles(vae, side), torch.autocast(vae.device.type, enabled=False):
            unscaled = unscale_latents(latents.float(), vae.config).to(vae.device, vae.dtype)
            return vae.decode(unscaled).sample[0].float().cpu()

    largest = tile or max(latents.shape[-2:]) * 2 ** (len(vae.config.block_out_channels) - 1)
    first = min(VAE_TILE, largest // 64 * 32)
    smaller = [side for side in (first, first // 64 * 32) if side]  # Multiples of 32 overlap in whole latents.
    pixels, _ = first_that_fits(decode, [tile, *smaller], "decoding in tiles of {} px", vae.device)
    if not pixels.isfinite().all():
        raise TrainingError("a validation image is not finite: the model has diverged, or overflows in this precision")
    return Image.fromarray(((pixels.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())


@torch.no_grad()
def sample_rows(
    requests: Sequence[Request],
    count: int,
    sample: Callable[[Request, int], Tensor],
    load_vae: Callable[[], Any],
    vae_tile: int | None = None,
    *,
    share_work: bool = False,
) -> list[list[Image.Image]]:
    """`count` images for each request, from the latents that `sample` gives. The VAE is needed only at the end."""
    jobs = [(request, number) for request in requests for number in range(count)]
    mine = ranks.my_share(jobs) if share_work else jobs
    with ranks.together(Exception) if share_work else nullcontext():
        latents = [sample(*job) for job in progress(mine, "Sampling", unit="image", leave=False, delay=1)]
        vae = load_vae() if latents else None
        images = [decode_latents(vae, each, vae_tile) for each in latents]
    images = ranks.gather_shares(images) if share_work else images
    return [images[index * count : (index + 1) * count] for index in range(len(requests))]
