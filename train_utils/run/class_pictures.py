"""Prior preservation's pictures of the subject's class, drawn by the untrained model."""

from itertools import count, islice
from pathlib import Path

import torch
from torch import Tensor, nn

from .. import ranks
from ..console import progress, say, warn
from ..data import Batch, TrainingData
from ..data.folders import Listing
from ..data.prompts import Prompt
from ..errors import TrainingError
from ..files import lies_in, write_png
from ..models.base import BaseModel
from ..models.text import Text, chunks_for
from ..precision.devices import release_memory
from ..precision.manager import AutocastManager
from ..randomness import generator_at
from .sampler import denoise, guidance_batch
from .validation_images import decode_latents


class _Untrained(nn.Module):
    def __init__(self, unet: nn.Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        assert batch.text is not None
        added = {"text_embeds": batch.text.pooled, "time_ids": batch.time_ids}
        return self.unet(noisy_latents, timesteps, batch.text.states, added_cond_kwargs=added).sample


@torch.no_grad()
def _draw(base: BaseModel, text: str, paths: list[Path], batch_size: int, vae_tile: int | None) -> None:
    precision, side = base.precision, base.opts.resolution
    chunks = chunks_for(base.tokenizers.length(text))
    encoders = precision.prepare(base.load_text_encoders())
    with precision.autocast():
        texts: list[Text] = [encoders(base.tokenizers(t, chunks)[None].to(precision.device)) for t in (text, "")]
    del encoders
    release_memory(precision.device)
    model, vae = precision.prepare(_Untrained(base.load_unet())), base.load_vae()
    with progress(None, "Drawing class pictures", total=len(paths), unit="picture") as bar:
        for start in range(0, len(paths), batch_size):
            group = paths[start : start + batch_size]
            batch = guidance_batch(base, Prompt(text, (side, side)), texts[0], texts[1], copies=len(group))
            generators = [generator_at(base.opts.seed, "class picture", path.name) for path in group]
            with precision.autocast():
                latents = denoise(model, base, batch, generators, [base.opts.validation_guidance_scale])
            for path, each in zip(group, latents.split(1), strict=True):
                write_png(path, decode_latents(vae, each, vae_tile))
            bar.update(len(group))


def add_class_pictures(
    data: TrainingData, folder: str, prompt: str, wanted: int, batch_size: int, precision_name: str | None
) -> None:
    """Draw the pictures that `folder` lacks, and pair each instance picture of `data` with one of them."""
    base, root = data.base, Path(folder).expanduser()
    present = ranks.gather(Listing(root, [data.source]).pictures if root.is_dir() else [])[0]
    unused = (name for number in count() if (name := f"class-{number:05d}.png") not in present)
    missing = [root / name for name in islice(unused, max(0, wanted - len(present)))]
    if lies_in(root, data.source) and lies_in(data.source, root):
        raise TrainingError(f"--class_data_dir {folder} is the subject's own folder; choose another")
    if lies_in(root, data.source) and missing:
        warn(f"{folder} lies in {data.source}, so a run without --class_data_dir would train on the class pictures")
    say(f"Class pictures: {len(present)} found, {len(missing)} to draw")
    if missing and not base.opts.dry_run:
        base.check_unet()
        own = base.precision
        if precision_name:
            chosen = AutocastManager(
                precision_name, own.device, use_autocast=not base.opts.no_autocast, allow_mps_bf16=own.allow_mps_bf16
            )
            base = BaseModel(base.opts, chosen)
        with ranks.together():
            vae_tile = base.plan_drawing()
            if mine := list(ranks.my_share(missing)):
                _draw(base, prompt, mine, batch_size, vae_tile)
        release_memory(own.device)
    if present or not base.opts.dry_run:
        data.add_class_pictures(folder, prompt, wanted)
