"""Estimating a step's peak memory, and choosing the fastest plan that fits."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from .. import ranks
from ..errors import TrainingError
from ..options import TrainOptions
from ..precision.devices import memory_available, memory_in_use, return_freed_host_memory
from ..precision.manager import AutocastManager

GIB = 1 << 30
HEADROOM = 0.92  # A plan aims this far below the limit, because the estimate is not exact.
BLOCK_TYPES = (BasicTransformerBlock, ResnetBlock2D)  # Each is recomputed, or exchanged between ranks, as one.
STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "adafactor": 0, "prodigy": 16}  # For each trained number.


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MG])(I?)B", text.strip().upper())
    if not match:
        raise TrainingError(f"--max_memory takes a size such as 8GiB or 7500MB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** {"M": 2, "G": 3}[match[2]])


@dataclass(frozen=True)
class Block:
    """A block that can be recomputed in backward instead of keeping its activations."""

    name: str
    kept: int  # Bytes that it keeps for backward,
    kept_if_recomputed: int
    work: int  # and the multiplications that recomputing it repeats.


@dataclass(frozen=True)
class MemoryPlan:
    recomputed: list[str]
    block_count: int
    estimate: int
    limit: int

    def __str__(self) -> str:
        return (
            f"about {self.estimate / GIB:.1f} GiB of {self.limit / GIB:.1f} GiB, "
            f"recomputing {len(self.recomputed)} of {self.block_count} blocks in backward"
        )


def _kept_by_adapters(block: nn.Module, pixels: int, text_tokens: int) -> int:
    """The numbers that DoRA, LoHa, LoKr and dropout keep for backward beyond what a plain LoRA does."""
    total = 0
    for name, layer in block.named_modules():
        if isinstance(layer, BaseTunerLayer):
            weight = layer.get_base_layer().weight
            (outputs, inputs), reads_text = weight.shape[:2], name in ("attn2.to_k", "attn2.to_v")
            rows = 1 if name == "time_emb_proj" else text_tokens if reads_text else pixels
            if isinstance(layer, LoraLayer):
                has_dropout = isinstance(layer.lora_dropout["default"], nn.Dropout)
                total += 2 * rows * (outputs * layer.use_dora["default"] + inputs * has_dropout)
            else:
                total += weight.numel()  # They build their whole update, and multiply by that.
    return total


def _blocks(
    model: nn.Module, latent_pixels: int, text_tokens: int, item_size: int, has_fp32_norms: bool
) -> Iterator[Block]:
    """`latent_pixels` is over the whole batch. The factors count the tensors that autograd saves."""
    nets = [
        (name, net) for name, net in model.named_modules() if isinstance(net, UNet2DConditionModel | ControlNetModel)
    ]
    has_controlnet = any(isinstance(net, ControlNetModel) for _, net in nets)
    for prefix, net in nets:
        levels = len(net.down_blocks)
        # A ControlNet's residuals join the UNet on its way up, so backward never visits the way down.
        only_up = has_controlnet and not any(p.requires_grad for p in net.parameters())
        for name, block in net.named_modules():
            if not isinstance(block, BLOCK_TYPES):
                continue
            side, index = name.split(".")[:2]
            if only_up and side != "up_blocks":
                continue
            level = (
                levels - 1 if side == "mid_block" else int(index) if side == "down_blocks" else levels - 1 - int(index)
            )
            pixels, is_trained = latent_pixels // 4**level, block.norm1.weight.requires_grad
            size = sum(p.numel() for p in block.parameters())
            if isinstance(block, BasicTransformerBlock):
                entering, kept = block.dim, block.dim * (28 + 5 * has_fp32_norms if is_trained else 23)
            else:
                entering, kept = (
                    block.in_channels,
                    (5 if has_fp32_norms else 3) * (block.in_channels + block.out_channels),
                )
            half_copy = size * item_size if is_trained and item_size < block.norm1.weight.element_size() else 0
            yield Block(
                f"{prefix}.{name}".lstrip("."),
                (pixels * kept + _kept_by_adapters(block, pixels, text_tokens)) * item_size + half_copy,
                pixels * entering * item_size + half_copy,
                pixels * size,
            )


def factored_state(parameters: Iterable[Tensor]) -> int:
    """Adafactor keeps a mean over each of the last two axes. That is little for a matrix, but not for a 3x3 kernel."""
    return 4 * sum(sum(p.numel() // side for side in p.shape[-2:]) if p.ndim > 1 else p.numel() for p in parameters)


def vae_peak(config: Mapping[str, Any], pixels: int, item_size: int, *, decoding: bool) -> int:
    """The decoder reaches full size at its second width, the encoder starts at its first."""
    return int(pixels * config["block_out_channels"][int(decoding)] * item_size * (4 if decoding else 5))


class MemoryBudget:
    """Create it before any weights load: what the process holds by then is taken as fixed."""

    def __init__(self, opts: TrainOptions, precision: AutocastManager) -> None:
        self.opts, self.precision = opts, precision
        self.limit = parse_size(opts.max_memory) if opts.max_memory else memory_available(precision.device)
        self.fixed = memory_in_use(precision.device) + GIB // 4  # Libraries loaded on first use, and their workspaces.

    def prepare_for_loading(self) -> None:
        if self.opts.frozen_dtype:  # Or the wide tensors leave holes between the narrow ones, which training fills.
            return_freed_host_memory(self.precision.device, at_once=True)

    def prepare_for_training(self, plan: MemoryPlan) -> None:
        """Only a run that is short of memory pays for returning each freed tensor."""
        is_short = bool(plan.recomputed and (self.opts.max_memory or not self.opts.gradient_checkpointing))
        if is_short or self.opts.frozen_dtype:
            return_freed_host_memory(self.precision.device, at_once=is_short)

    def _per_trained_number(self) -> int:
        weight = 2 if self.opts.full_bf16 else 4
        gradient = 0 if self.opts.fused_backward else weight
        return weight + gradient + STATE_BYTES[self.opts.optimizer] + 4 * self.opts.use_ema

    def _refuse(self, needed: int, what: str, advice: Sequence[tuple[object, str]]) -> TrainingError:
        changes = "; ".join(change for applies, change in advice if applies)
        return TrainingError(
            f"{what} needs about {needed / GIB:.1f} GiB and the limit is {self.limit / GIB:.1f} GiB. "
            f"Try: {changes}; or raise --max_memory if you know better"
        )

    def _weight_advice(self, trains_much: bool) -> list[tuple[object, str]]:
        opts, is_fp32 = self.opts, self.precision.weight_dtype == torch.float32
        return [
            (is_fp32 and self.precision.device.type != "cpu", "--mixed_precision fp16"),
            (not trains_much and is_fp32 and not opts.frozen_dtype, "--frozen_dtype fp16"),
            (
                not trains_much and opts.frozen_dtype != "fp8" and self.precision.device.type != "mps",
                "--frozen_dtype fp8",
            ),
            (trains_much and STATE_BYTES[opts.optimizer], "--optimizer adafactor"),
            (trains_much and not opts.fused_backward, "--fused_backward --max_grad_norm 0"),
            (trains_much and not opts.full_bf16, "--full_bf16 --mixed_precision bf16"),
            (opts.use_ema, "no --use_ema"),
            (True, "a device with more memory"),
        ]

    def check_vae(self, config: Mapping[str, Any], pixels: int, dtype: torch.dtype) -> None:
        needed = self.fixed + vae_peak(config, pixels, dtype.itemsize, decoding=False)
        if needed > self.limit:
            advice = [(not self.opts.vae_tiling, "--vae_tiling"), (True, "a lower --resolution")]
            raise self._refuse(needed, "Encoding a picture", advice)

    def check_drawing(self, weight_bytes: int, config: Mapping[str, Any], pixels: int, dtype: torch.dtype) -> None:
        needed = self.fixed + weight_bytes + vae_peak(config, pixels, dtype.itemsize, decoding=True)
        if needed > self.limit:
            advice = [(not self.opts.vae_tiling, "--vae_tiling"), (True, "your own pictures in --class_data_dir")]
            raise self._refuse(needed, "Drawing class pictures", [*advice, *self._weight_advice(trains_much=False)])

    def check_before_loading(self, weight_count: int, stored: torch.dtype, trainable: bool, shards: int) -> None:
        """Stop before the slow load if the weights alone cannot fit."""
        each = self._per_trained_number() if trainable else stored.itemsize
        needed = self.fixed + each * weight_count // shards
        if needed > self.limit:
            raise self._refuse(needed, "The UNet alone", self._weight_advice(trainable))

    def plan(
        self,
        model: nn.Module,
        latent_pixels: int,
        *,
        text_tokens: int = 0,
        resident: int = 0,
        between_steps: int = 0,
        shards: int = 1,
        recomputed: Sequence[str] | None = None,
    ) -> MemoryPlan:
        """Recompute as few blocks as fit, the cheapest first, unless a flag or `recomputed` has settled it.

        `resident` is held beside the model throughout, and `between_steps` only while no activations are.
        """
        opts, item_size = self.opts, self.precision.compute_dtype.itemsize
        trainable = [p for p in model.parameters() if p.requires_grad]
        trained = sum(p.numel() for p in trainable)
        frozen = sum(p.numel() * p.element_size() for p in model.parameters() if not p.requires_grad)
        steady = self.fixed + resident + (frozen + trained * self._per_trained_number()) // shards
        steady += factored_state(trainable) if opts.optimizer == "adafactor" else 0
        layers: list[Any] = [module for module in model.modules() if type(module).__name__ == "CLIPEncoderLayer"]
        steady += sum(16 * text_tokens * layer.embed_dim * item_size for layer in layers)  # Never recomputed.
        if ranks.count() > 1 and shards == 1:
            steady += 4 * trained  # DDP's buckets hold the gradients a second time.
        if ranks.engine_name() == "deepspeed" and os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") != "3":
            steady += frozen + trained * item_size  # ZeRO-2 leaves every rank the whole model.
        has_fp32_norms = self.precision.uses_autocast and self.precision.device.type != "cpu"
        blocks = list(_blocks(model, latent_pixels, text_tokens, item_size, has_fp32_norms))
        blocks.sort(key=lambda block: block.work / (block.kept - block.kept_if_recomputed))
        working = 2 * max((block.kept for block in blocks), default=0)  # One block's activations and their gradients.
        working += 2 * item_size * max(p.numel() for p in model.parameters())  # A kernel's own copies of its weight.
        if opts.full_bf16 or opts.optimizer == "adafactor":  # Updating one weight takes several fp32 copies of it.
            working += 5 * 4 * max((p.numel() for p in trainable), default=0)
        # Stacked copies of the adapters, and their gradients.
        working += 2 * item_size * sum(p.numel() for name, p in model.named_parameters() if ".lora_" in name)

        def estimate(names: Sequence[str]) -> int:
            chosen = set(names)
            kept = sum(block.kept_if_recomputed if block.name in chosen else block.kept for block in blocks)
            return steady + max(kept + working, between_steps)

        names = [block.name for block in blocks]
        if opts.gradient_checkpointing is not None:
            recomputed = names if opts.gradient_checkpointing else []
        elif recomputed is None:
            goal = max(HEADROOM * self.limit, estimate(names))
            recomputed = next(names[:count] for count in range(len(names) + 1) if estimate(names[:count]) <= goal)
        if (needed := estimate(recomputed)) > self.limit:
            advice: list[tuple[object, str]] = [
                (len(recomputed) < len(names), "--gradient_checkpointing"),
                (steady + between_steps > self.limit and not opts.vae_tiling, "--vae_tiling"),
                (opts.train_batch_size > 1, "a lower --train_batch_size with more --gradient_accumulation_steps"),
                (True, "a lower --resolution"),
                *self._weight_advice(trains_much=trained * 4 > frozen),
            ]
            raise self._refuse(needed, "Training", advice)
        return MemoryPlan(list(recomputed), len(blocks), needed, self.limit)
