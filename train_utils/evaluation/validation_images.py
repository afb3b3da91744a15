"""Sampling validation images and logging them. Works with any diffusers SDXL pipeline."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from .. import ranks
from ..files import write_png
from ..precision.devices import release_memory
from ..precision.manager import AutocastManager
from ..precision.modules import evaluation_mode
from ..run.metrics import send_images
from ..sampling.images import sample_rows


def image_name(step: int, prompt: int, number: int, *, in_full: bool = False) -> str:
    """A sample image's path in the output folder. `in_full` marks one that has a draft beside it."""
    ending = "-full" if in_full else ""
    return f"validation/step-{step:06d}-p{prompt}-{number}{ending}.png"


def send_to_tracker(tracker: Any, number: int, prompt: str, images: Sequence[Image.Image], step: int) -> None:
    send_images(tracker, f"validation/{number}", images, step, prompt)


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
    if isinstance(prompts, str):
        prompts = [prompts]
    requests = [{"prompt": prompt} if isinstance(prompt, str) else prompt for prompt in prompts]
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
        for index, (request, row) in enumerate(zip(requests, images, strict=True)):
            for number, image in enumerate(row):
                write_png(Path(output_dir, image_name(step, index, number)), image)
            for tracker in trackers:
                send_to_tracker(tracker, index, request.get("prompt") or "", row, step)
    if precision:
        release_memory(precision.device)
    return images
