"""The room that a run will take, from the options alone. A copy that trains other weights takes other room."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peft
import torch
from diffusers import ControlNetModel, T2IAdapter
from torch import Tensor

from ..dataset.examples import Example
from ..memory.budget import STATE_BYTES, state_kind
from ..models import TEXT_TARGETS, UNET_TARGETS, BaseModel
from ..models.layer_patterns import ADAPTED_COMPONENTS, config_for_layers
from ..models.peft_adapters import read_for
from ..models.pretrained import COMPONENTS
from ..options.groups import LayerOptions, MemoryOptions, OptimizerOptions, OutputOptions
from ..precision.manager import DTYPES
from .buckets import Size
from .loader import Loader
from .schedules import SnapshotPlan

ABSENT = "absent"


@dataclass(frozen=True, kw_only=True)
class DiskOptions(OutputOptions, OptimizerOptions, MemoryOptions, LayerOptions, SnapshotPlan):
    lokr_factor: int | None = None
    rank: int = 0
    adapter_type: str = "lora"
    lora_targets: str = "attention"
    use_dora: bool = False
    init_lora: str | None = None
    output_kohya_format: bool | None = None
    train_text_encoder: bool = False
    train_full_unet: bool = False
    output_single_file: bool = False
    controlnet_model_name_or_path: str | None = ABSENT
    adapter_model_name_or_path: str | None = ABSENT

    @property
    def trains_adapter(self) -> bool:
        return bool(self.rank and not self.train_full_unet)

    @property
    def trained_components(self) -> Sequence[str]:
        return ADAPTED_COMPONENTS if self.train_text_encoder else ("unet",)


def as_size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free


def cache_bytes(base: BaseModel, loader: Loader, examples: Sequence[Example], buckets: Sequence[Size]) -> int:
    entries = (len(loader.cached_keys_of(e)) * (1 + loader.options_for(e).random_flip) for e in examples)
    pixels = sum(count * math.prod(bucket) for count, bucket in zip(entries, buckets, strict=True))
    numbers = pixels // base.latent_stride**2 * base.vae_config["latent_channels"] * 2  # A mean and a deviation.
    total = 4 * numbers
    if loader.caches_text:
        captions = {caption for example in examples for caption in loader.captions_of(example)}
        chunks = sum(map(loader.lengths.of_settled, captions))
        numbers = 77 * chunks * base.configs["unet"]["cross_attention_dim"]
        total += numbers * base.precision.compute_dtype.itemsize
    return total


def _adapter_weights(opts: DiskOptions, base: BaseModel) -> list[Tensor]:
    skeletons = {name: base.skeleton(name) for name in ADAPTED_COMPONENTS}
    stored = read_for(skeletons, opts.init_lora) if opts.init_lora else {}
    weights = [t for layers in stored.values() for layer in layers.values() for t in layer.tensors.values()]
    lokr = partial(peft.LoKrConfig, decompose_factor=opts.lokr_factor or -1)
    kind = {"lora": peft.LoraConfig, "loha": peft.LoHaConfig, "lokr": lokr}[opts.adapter_type]
    for name in set(opts.trained_components) - stored.keys():
        targets = (UNET_TARGETS if name == "unet" else TEXT_TARGETS)[opts.lora_targets]
        if config := config_for_layers(name, skeletons[name], kind(r=opts.rank, target_modules=list(targets)), opts):
            with torch.device("meta"):
                model = peft.inject_adapter_in_model(config, skeletons[name])
            weights += [parameter for parameter in model.parameters() if parameter.requires_grad]
    return weights


def _side_model_weights(opts: DiskOptions, base: BaseModel) -> list[Tensor]:
    unet, widths = base.skeleton("unet"), base.configs["unet"]["block_out_channels"]
    with torch.device("meta"):
        if opts.adapter_model_name_or_path != ABSENT:
            factor = 2 * base.latent_stride
            model = T2IAdapter(channels=[*widths, widths[-1]], downscale_factor=factor, adapter_type="full_adapter_xl")
        else:
            model = ControlNetModel.from_unet(unet, load_weights_from_unet=False)
    return list(model.parameters())


def _optimizer_bytes(optimizer: str, weights: Sequence[Tensor]) -> int:
    if state_kind(optimizer) == "adafactor":  # A mean for each row and each column of the last two dimensions.
        return 4 * sum(w.numel() // side for w in weights for side in (w.shape[-2:] if w.ndim > 1 else [1]))
    return STATE_BYTES[state_kind(optimizer)] * sum(map(Tensor.numel, weights))


def output_bytes(opts: DiskOptions, base: BaseModel) -> tuple[int, int, int]:
    """The final weights, one checkpoint and one snapshot."""
    width, in_checkpoint = 2 if opts.full_bf16 else 4, 0
    saved = DTYPES[opts.save_precision].itemsize if opts.save_precision else 0
    if opts.trains_adapter:
        trained = sum(map(Tensor.numel, weights := _adapter_weights(opts, base)))
        final = in_checkpoint = (saved or 4) * trained * (1 + (opts.output_kohya_format is not False))
        snapshot = final if opts.use_dora else (saved or 4) * trained
    elif {opts.controlnet_model_name_or_path, opts.adapter_model_name_or_path} != {ABSENT}:
        trained = sum(map(Tensor.numel, weights := _side_model_weights(opts, base)))
        final = snapshot = (saved or width) * trained
    else:
        weights = [weight for name in opts.trained_components for weight in base.skeleton(name).parameters()]
        trained, vae = sum(map(Tensor.numel, weights)), base.weight_count("vae")
        others = sum(map(base.weight_count, COMPONENTS)) - trained - vae
        snapshot = (saved or 2) * (trained + others) + 4 * vae
        final = (saved or width) * trained + (saved or 4) * others + 4 * vae + snapshot * opts.output_single_file
    checkpoint = in_checkpoint + trained * (width + 4 * opts.use_ema) + _optimizer_bytes(opts.optimizer, weights)
    return final, checkpoint, snapshot


def most_checkpoints(opts: DiskOptions, steps: int) -> int:
    """A new one is whole before the oldest goes."""
    count = math.ceil(steps / opts.checkpointing_steps) if opts.checkpointing_steps else 0
    return min(count, (opts.checkpoints_total_limit or count) + 1)
