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
    """Decode one image, in smaller tiles if memory runs out. A pipeline would change the dtype of the caller's VAE."""
    if vae.dtype == torch.float16 and vae.config.get("force_upcast", True):
        vae = copy.deepcopy(vae).float()

    def decode(side: int | None) -> Tensor:
        with in_tiles(vae, side), torch.autocast(vae.device.type, enabled=False):
            unscaled = unscale_latents(latents.float(), vae.config).to(vae.device, vae.dtype)
            return vae.decode(unscaled).sample[0].float().cpu()

    stride = 2 ** (len(vae.config.block_out_channels) - 1)
    largest = tile or max(latents.shape[-2:]) * stride
    # Halve the side twice, to multiples of 32, whose tiles overlap in whole latents.
    half = min(VAE_TILE, largest // 64 * 32)
    quarter = half // 64 * 32
    smaller = [side for side in (half, quarter) if side]
    pixels, _ = first_that_fits(decode, [tile, *smaller], "decoding in tiles of {} px", vae.device)
    if not pixels.isfinite().all():
        raise TrainingError("a validation image is not finite: the model has diverged, or overflows in this precision")
    levels = ((pixels.clamp(-1, 1) + 1) * 127.5).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).numpy())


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
    """Make `count` images for each request, from the latents that `sample` gives. The VAE is loaded only at the end."""
    jobs = [(request, number) for request in requests for number in range(count)]
    my_jobs = ranks.my_share(jobs) if share_work else jobs
    with ranks.together(Exception) if share_work else nullcontext():
        latents = [sample(*job) for job in progress(my_jobs, "Sampling", unit="image", leave=False, delay=1)]
        vae = load_vae() if latents else None
        images = [decode_latents(vae, latent, vae_tile) for latent in latents]
    if share_work:
        images = ranks.gather_shares(images)
    return [images[index * count : (index + 1) * count] for index in range(len(requests))]
