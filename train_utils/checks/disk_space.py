"""The disk space that a run will take, from the model that its script builds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from ..dataset.examples import Example
from ..loading.buckets import Size
from ..loading.loader import Loader
from ..memory.optimizer_state import state_bytes
from ..models import BaseModel
from ..models.adapter_weights import trained_adapters
from ..models.pretrained import COMPONENTS
from ..options import TrainOptions
from ..options.adapter import AdapterFlags
from ..options.specs import optional_group
from ..precision.manager import DTYPES


class OutputBytes(NamedTuple):
    final: int
    checkpoint: int
    snapshot: int


def cache_bytes(base: BaseModel, loader: Loader, examples: Sequence[Example], buckets: Sequence[Size]) -> int:
    pixels = 0
    for example, bucket in zip(examples, buckets, strict=True):
        flips = 2 if loader.options_for(example).random_flip else 1
        pixels += len(loader.cached_keys_of(example)) * flips * math.prod(bucket)
    latent_numbers = pixels // base.latent_stride**2 * base.vae_config["latent_channels"]
    total = 2 * 4 * latent_numbers  # A mean and a standard deviation, in fp32.
    if loader.caches_text:
        captions = {caption for example in examples for caption in loader.captions_of(example)}
        chunks = sum(map(loader.lengths.of_settled, captions))
        text_numbers = 77 * chunks * base.configs["unet"]["cross_attention_dim"]
        total += text_numbers * base.precision.compute_dtype.itemsize
    return total


def has_adapter(model: nn.Module) -> bool:
    return any(trained_adapters(part) for part in model.modules())


def _trains_unet(model: nn.Module) -> bool:
    unets = [part for part in model.modules() if isinstance(part, UNet2DConditionModel)]
    return any(parameter.requires_grad for unet in unets for parameter in unet.parameters())


def output_bytes(opts: TrainOptions, base: BaseModel, model: nn.Module, *, single_file: bool) -> OutputBytes:
    """The sizes of what a run writes for `model`, which need not have values."""
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trained = sum(map(Tensor.numel, weights))
    trained_size = 2 if opts.full_bf16 else 4
    saved_size = DTYPES[opts.save_precision].itemsize if opts.save_precision else None
    checkpoint = trained * trained_size + state_bytes(opts.optimizer, weights)
    if opts.use_ema:
        checkpoint += 4 * trained

    if has_adapter(model):
        adapter = optional_group(AdapterFlags, opts)
        file = (saved_size or 4) * trained
        final = file if adapter.output_kohya_format is False else 2 * file
        return OutputBytes(final, checkpoint + final, final if adapter.use_dora else file)

    final = (saved_size or trained_size) * trained
    if not _trains_unet(model):
        return OutputBytes(final, checkpoint, final)

    # A whole pipeline, whose VAE stays in fp32.
    vae = base.weight_count("vae")
    untrained = sum(map(base.weight_count, COMPONENTS)) - trained - vae
    final += (saved_size or 4) * untrained + 4 * vae
    file = (saved_size or 2) * (trained + untrained) + 4 * vae
    return OutputBytes(final + file if single_file else final, checkpoint, file)


def most_checkpoints(opts: TrainOptions, steps: int) -> int:
    """How many are on disk at once. A new one is whole before the oldest goes."""
    count = math.ceil(steps / opts.checkpointing_steps) if opts.checkpointing_steps else 0
    return min(count, (opts.checkpoints_total_limit or count) + 1)
