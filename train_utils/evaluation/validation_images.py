"""Sampling validation images and logging them. Works with any diffusers SDXL pipeline."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from .. import ranks
from ..console import progress
from ..errors import TrainingError
from ..files import write_png
from ..memory.budget import VAE_TILE
from ..models.latents import in_tiles, unscale_latents
from ..precision.devices import release_memory
from ..precision.fallback import first_that_fits
from ..precision.manager import AutocastManager
from ..precision.modules import evaluation_mode
from ..run.metrics import send_images

Request = TypeVar("Request")


def image_path(output_dir: Path, step: int, prompt: int, number: int) -> Path:
    return output_dir / "validation" / f"step-{step:06d}-p{prompt}-{number}.png"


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


def send_to_tracker(tracker: Any, prompts: Sequence[str], images: Sequence[Sequence[Image.Image]], step: int) -> None:
    for index, (prompt, row) in enumerate(zip(prompts, images, strict=True)):
        send_images(tracker, f"validation/{index}", row, step, prompt)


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


def write_rows(
    output_dir: Path,
    step: int,
    images: Sequence[Sequence[Image.Image]],
    describe: Callable[[int, int], str] = lambda *_: "",
) -> None:
    """`describe` gets the number of the prompt and that of its image."""
    for index, row in enumerate(images):
        for number, image in enumerate(row):
            write_png(image_path(output_dir, step, index, number), image, parameters=describe(index, number))


def log_validation(
    pipeline: Any,
    prompts: str | Sequence[str | Mapping[str, Any]],
    *,
    step: int,
    output_dir: str | os.PathLike[str],
    num_images: int = 4,
    seed: int = 0,
    precision: AutocastManager | None = None,
    trackers: Sequence[Any] = (),
    share_work: bool = False,
    **pipeline_arguments: Any,
) -> list[list[Image.Image]]:
    """Sample `num_images` images for each prompt, save them in `output_dir/validation/` and return them by prompt.

    `pipeline` is a diffusers SDXL pipeline built on the live models, whose dtypes and modes are left as they were.
    Image `i` always starts from the seed `seed + i`. A prompt may be a mapping of pipeline arguments, such as a
    control image or embeddings computed earlier. `trackers` are accelerate's. With `share_work`, every process must
    make the call, and they divide the images among them.
    """
    requests = [
        {"prompt": p} if isinstance(p, str) else p for p in ([prompts] if isinstance(prompts, str) else prompts)
    ]
    models = [model for model in pipeline.components.values() if isinstance(model, nn.Module)]
    scheduler = pipeline.scheduler

    def sample(request: Mapping[str, Any], number: int) -> Tensor:
        with precision.autocast() if precision else nullcontext():
            generator = torch.Generator().manual_seed((seed + number) % 2**64)
            return pipeline(**{**pipeline_arguments, **request}, generator=generator, output_type="latent").images

    try:
        pipeline.scheduler = copy.deepcopy(scheduler)  # Sampling changes it, and it may be the one that training uses.
        with evaluation_mode(*models):
            images = sample_rows(requests, num_images, sample, lambda: pipeline.vae, share_work=share_work)
    finally:
        pipeline.scheduler = scheduler
    if any(images) and (ranks.is_main() or not share_work):
        write_rows(Path(output_dir), step, images)
        for tracker in trackers:
            send_to_tracker(tracker, [request.get("prompt") or "" for request in requests], images, step)
    if precision:
        release_memory(precision.device)
    return images
