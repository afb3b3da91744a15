"""Estimating a step's peak memory, and choosing the fastest plan that fits."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import ranks
from ..errors import TrainingError
from ..options import TrainOptions
from ..options.adapter import AdapterFlags
from ..options.optimizer_classes import finds_one_rate
from ..options.specs import optional_group, with_values
from ..options.subsets import largest_side
from ..precision import devices
from ..precision.manager import AutocastManager
from .footprint import Arithmetic, Footprint

GIB = 1 << 30
VAE_TILE = 512
HEADROOM = 0.95  # A plan aims this far below the limit, for what other programs may take meanwhile.
# What CUDA's allocator leaves empty between frozen weights, which load together, and between trained ones' tensors.
CUDA_GAPS = (0.03, 0.06)
HEAP_GAPS = 0.2  # What the host's allocator leaves empty between activations, when it keeps freed memory for reuse.
JOINED_BELOW = 1 << 20  # Smaller weights are copied into flat ones for Prodigy's or 8-bit Adam's update.
STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "adafactor": 0, "prodigy": 16, "sgd": 4}  # For each trained number.


def state_kind(optimizer: str) -> str:
    """The entry of STATE_BYTES for an optimizer of this name. An unknown one counts as AdamW."""
    name = optimizer.rpartition(".")[2].lower()
    if "8bit" in name:
        return "adamw8bit"
    if finds_one_rate(name):
        return "prodigy"
    return name if name in STATE_BYTES else "adamw"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([MG])(I?)B", text.strip().upper())
    if not match:
        raise TrainingError(f"--max_memory takes a size such as 8GiB or 7500MB, not {text!r}")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    exponent = {"M": 2, "G": 3}[prefix]
    return int(float(number) * base**exponent)


@dataclass(frozen=True)
class MemoryPlan:
    checkpointed: list[str]
    block_count: int
    estimate: int
    limit: int
    vae_tile: int | None = None  # Validation decodes in tiles of this side, because a whole image does not fit.

    def __str__(self) -> str:
        return (
            f"about {self.estimate / GIB:.1f} GiB of {self.limit / GIB:.1f} GiB, "
            f"gradient checkpointing in {len(self.checkpointed)} of {self.block_count} blocks"
            + (", decoding validation images in tiles" if self.vae_tile else "")
        )


@dataclass(frozen=True)
class Decoder:
    config: Mapping[str, Any]
    dtype: torch.dtype
    weight_bytes: int  # Those that are loaded only for decoding.


@dataclass(frozen=True)
class Workload:
    """The data's part of the memory plan. Pixels and tokens are those of the largest batch."""

    latent_pixels: int
    text_tokens: int = 0
    accumulates: bool = False  # A step can have several batches, so gradients are there during forward too.
    resident: int = 0  # The bytes of the encoders that run at each step,
    encoding: int = 0  # and what they work in.
    decodes_with: Decoder | None = None


@dataclass(frozen=True)
class Demand:
    """The memory that one run needs, as a function of the blocks that use gradient checkpointing."""

    footprint: Footprint
    steady: int  # Weights, optimizer state and whatever else never goes.
    working: int  # Beside a step's activations.
    updating: int  # The gradients, and what the optimizer works in.
    between_steps: int  # For encoding and decoding, while neither activations nor gradients are held.
    gradient_size: int
    accumulates: bool
    limit: int
    vae_tile: int | None
    activation_gaps: float
    trains_much: bool  # More goes to trained weights than to frozen ones.

    @property
    def blocks(self) -> list[str]:
        """Those that can use gradient checkpointing, cheapest first."""
        return self.footprint.cheapest_first

    def plan(self, checkpointed: Sequence[str], passes: int = 1) -> MemoryPlan:
        """`passes` is how often the loss calls the model."""
        step = self.footprint.peak(checkpointed, self.gradient_size, passes=passes, accumulates=self.accumulates)
        stepping = int((1 + self.activation_gaps) * step) + self.working
        estimate = self.steady + max(stepping, self.updating, self.between_steps)
        return MemoryPlan(list(checkpointed), len(self.blocks), estimate, self.limit, self.vae_tile)

    def with_more(self, checkpointed: Sequence[str], count: int, passes: int = 1) -> MemoryPlan:
        others = [name for name in self.blocks if name not in checkpointed]
        return self.plan([*checkpointed, *others[:count]], passes)

    def fastest(self, at_least: Sequence[str] = (), passes: int = 1) -> MemoryPlan:
        """Checkpoints as few blocks as fit, the cheapest first. If none fits, the smallest plan."""
        counts = range(len(self.blocks) + 1)
        goal = max(HEADROOM * self.limit, self.with_more(at_least, counts[-1], passes).estimate)
        plans = (self.with_more(at_least, count, passes) for count in counts)
        return next(plan for plan in plans if plan.estimate <= goal)


def factored_state(parameters: Iterable[Tensor]) -> int:
    """Count Adafactor's bytes: a mean over each of the last two axes, which is much only for a 3x3 kernel."""
    numbers = 0
    for parameter in parameters:
        if parameter.ndim > 1:
            numbers += sum(parameter.numel() // side for side in parameter.shape[-2:])
        else:
            numbers += parameter.numel()
    return 4 * numbers


def vae_peak(config: Mapping[str, Any], pixels: int, item_size: int, *, decoding: bool) -> int:
    """Estimate the VAE's peak bytes. At full size, the decoder has its second width and the encoder its first."""
    channels = config["block_out_channels"][1 if decoding else 0]
    copies = 4 if decoding else 5
    return int(pixels * channels * item_size * copies)


def _applicable(advice: Sequence[tuple[object, str]]) -> str:
    return "; ".join(change for applies, change in advice if applies)


class MemoryBudget:
    """Makes plans within a memory limit. Create it before any weights load: what is held by then counts as fixed."""

    def __init__(self, opts: TrainOptions, precision: AutocastManager) -> None:
        self.precision = precision
        self.opts = with_values(opts, optimizer=state_kind(opts.optimizer))
        asked = self.opts.max_memory
        self.limit = parse_size(asked) if asked else devices.memory_available(precision.device)
        # Libraries that load on first use, and their workspaces.
        self.fixed = devices.memory_in_use(precision.device) + devices.LIBRARY_BYTES
        self.frozen_gaps, self.trained_gaps = CUDA_GAPS if precision.device.type == "cuda" else (0.0, 0.0)

    def hold_on_host(self, count: int) -> None:
        """Count bytes that stay in RAM against the limit, unless the device is CUDA, which has memory of its own."""
        if self.precision.device.type != "cuda":
            self.fixed += count

    def expect(self, optimizer: torch.optim.Optimizer, *, has_ema: bool) -> None:
        """Plan for what the script has built, whatever the flags say."""
        self.opts = with_values(self.opts, optimizer=state_kind(type(optimizer).__name__), use_ema=has_ema)

    def expect_stock_blocks(self) -> None:
        self.opts = with_values(self.opts, no_fusion=True)

    def prepare_for_loading(self) -> None:
        if self.opts.frozen_dtype:  # Or the wide tensors leave holes between the narrow ones, which training fills.
            devices.return_freed_host_memory(self.precision.device, at_once=True)

    def prepare_for_training(self, plan: MemoryPlan) -> None:
        """Make the host return freed tensors at once if the run is short of memory. That is slower, so others don't."""
        is_short = bool(plan.checkpointed and (self.opts.max_memory or not self.opts.gradient_checkpointing))
        if is_short or self.opts.frozen_dtype:
            devices.return_freed_host_memory(self.precision.device, at_once=is_short)

    def _gradient_size(self) -> int:
        if self.opts.fused_backward:
            return 0
        return 2 if self.opts.full_bf16 else 4

    def _per_trained_number(self) -> int:
        weight = 2 if self.opts.full_bf16 else 4
        average = 4 if self.opts.use_ema else 0
        return weight + self._gradient_size() + STATE_BYTES[self.opts.optimizer] + average

    def _refuse(self, needed: int, what: str, advice: Sequence[tuple[object, str]]) -> TrainingError:
        return TrainingError(
            f"{what} needs about {needed / GIB:.1f} GiB and the limit is {self.limit / GIB:.1f} GiB. "
            f"Try: {_applicable(advice)}; or raise --max_memory if you know better"
        )

    def _weight_advice(self, trains_much: bool, is_resuming: bool = False) -> list[tuple[object, str]]:
        """List flags that save weight memory, and whether this run would accept each. Resuming fixes the optimizer."""
        opts = self.opts
        device = self.precision.device
        is_fp32 = self.precision.weight_dtype == torch.float32
        adapter = optional_group(AdapterFlags, opts)
        is_plain = adapter.adapter_type == "lora" and not adapter.use_dora
        has_bf16 = device.type != "mps" and devices.has_bf16(device)
        steps_alone = trains_much and opts.optimizer != "prodigy"
        leaves_fp16 = " --mixed_precision bf16" if self.precision.scaler.is_enabled() else ""
        return [
            (is_fp32 and device.type != "cpu", "--mixed_precision fp16"),
            (not trains_much and is_fp32 and not opts.frozen_dtype, "--frozen_dtype fp16"),
            (
                not trains_much and is_plain and opts.frozen_dtype != "fp8" and device.type != "mps",
                "--frozen_dtype fp8",
            ),
            (not is_resuming and STATE_BYTES[opts.optimizer] > 2 and device.type == "cuda", "--optimizer adamw8bit"),
            (not is_resuming and trains_much and STATE_BYTES[opts.optimizer], "--optimizer adafactor"),
            (
                steps_alone and not opts.fused_backward and (has_bf16 or not leaves_fp16),
                f"--fused_backward --max_grad_norm 0{leaves_fp16}",
            ),
            (steps_alone and not opts.full_bf16 and has_bf16, "--full_bf16 --mixed_precision bf16"),
            (opts.use_ema, "--use_ema false"),
            (True, "a device with more memory"),
        ]

    @property
    def _vae_side(self) -> int:
        """The most that the VAE works on at once."""
        return min(largest_side(self.opts), VAE_TILE) if self.opts.vae_tiling else largest_side(self.opts)

    def encoding_peak(self, config: Mapping[str, Any], dtype: torch.dtype) -> int:
        return vae_peak(config, self._vae_side**2, dtype.itemsize, decoding=False)

    def check_vae(self, config: Mapping[str, Any], dtype: torch.dtype) -> None:
        needed = self.fixed + self.encoding_peak(config, dtype)
        if needed > self.limit:
            advice = [(not self.opts.vae_tiling, "--vae_tiling"), (True, "a lower --resolution")]
            raise self._refuse(needed, "Encoding an image", advice)

    def _vae_tile(self, held: int, config: Mapping[str, Any], dtype: torch.dtype) -> tuple[int | None, int]:
        """The tile for decoding beside `held` bytes, if a whole image does not fit, and what decoding then takes."""
        whole = vae_peak(config, self._vae_side**2, dtype.itemsize, decoding=True)
        if self._vae_side <= VAE_TILE or held + whole <= HEADROOM * self.limit:
            return None, whole
        return VAE_TILE, vae_peak(config, VAE_TILE**2, dtype.itemsize, decoding=True)

    def plan_sampling(
        self, weight_bytes: int, config: Mapping[str, Any], dtype: torch.dtype, what: str, way_out: str
    ) -> int | None:
        """The tile to decode in, if one is needed. `what` and `way_out` are for the refusal."""
        held = self.fixed + int((1 + self.frozen_gaps) * weight_bytes)
        tile, decoding = self._vae_tile(held, config, dtype)
        if held + decoding > self.limit:
            advice = [(True, way_out), *self._weight_advice(trains_much=False)]
            raise self._refuse(held + decoding, what, advice)
        return tile

    def check_before_loading(self, weight_count: int, stored: torch.dtype, trainable: bool, shards: int) -> None:
        """Stop before the slow load if the weights alone cannot fit."""
        bytes_per_weight = self._per_trained_number() if trainable else stored.itemsize
        needed = self.fixed + bytes_per_weight * weight_count // shards
        if needed > self.limit:
            raise self._refuse(needed, "The UNet alone", self._weight_advice(trainable))

    def demand(self, model: nn.Module, workload: Workload, shards: int = 1) -> Demand:
        opts = self.opts
        precision = self.precision
        item_size = precision.compute_dtype.itemsize
        trainable = [p for p in model.parameters() if p.requires_grad]
        trained = sum(p.numel() for p in trainable)
        frozen = sum(p.numel() * p.element_size() for p in model.parameters() if not p.requires_grad)
        gradient_size = self._gradient_size() if shards == 1 else 0  # Sharded gradients are counted as always there.
        weights = workload.resident + (frozen + trained * (self._per_trained_number() - gradient_size)) // shards
        if opts.optimizer == "adafactor":
            weights += factored_state(trainable)
        if ranks.count() > 1 and shards == 1:
            weights += 4 * trained  # DDP's buckets hold the gradients a second time.
        if ranks.engine_name() == "deepspeed" and os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") != "3":
            weights += frozen + trained * item_size  # ZeRO-2 leaves every rank the whole model.
        gaps = self.frozen_gaps * frozen + self.trained_gaps * trained * self._per_trained_number()
        steady = self.fixed + weights + int(gaps) // shards

        # These optimizers update one weight at a time, through several fp32 copies of it.
        update_size = 5 * 4 if opts.full_bf16 or opts.optimizer == "adafactor" else 0
        arithmetic = Arithmetic(
            item_size,
            precision.uses_autocast,
            has_fp32_norms=precision.uses_autocast and precision.device.type != "cpu",
            may_fuse=not opts.no_fusion and shards == 1 and (precision.uses_autocast or item_size == 4),
            is_compiled=opts.compile,
            update_size=update_size if opts.fused_backward else 0,
        )
        footprint = Footprint(model, workload.latent_pixels, workload.text_tokens, arithmetic)
        working = footprint.scratch // 2  # The holes that large tensors of changing sizes leave.
        if precision.device.type != "cuda":  # A kernel's own copies of its weight.
            working += 2 * item_size * max(p.numel() for p in model.parameters())

        updating = gradient_size * trained + update_size * footprint.largest_trained
        if opts.optimizer in ("prodigy", "adamw8bit") and not (opts.fused_backward or opts.full_bf16):
            joined = sum(p.numel() for p in trainable if p.numel() < JOINED_BELOW)
            updating += 4 * joined + min(12 * joined, GIB // 2)
        tile = None
        between_steps = workload.encoding
        if vae := workload.decodes_with:
            tile, decoding = self._vae_tile(steady + vae.weight_bytes, vae.config, vae.dtype)
            between_steps = max(between_steps, vae.weight_bytes + decoding)
        return Demand(
            footprint=footprint,
            steady=steady,
            working=working,
            updating=updating,
            between_steps=between_steps,
            gradient_size=gradient_size,
            accumulates=workload.accumulates,
            limit=self.limit,
            vae_tile=tile,
            activation_gaps=HEAP_GAPS if precision.device.type == "cpu" else 0.0,
            trains_much=trained * 4 > frozen,
        )

    def advice(self, demand: Demand, *, is_resuming: bool) -> str:
        """What would help a run that already checkpoints every block."""
        return _applicable(self._step_advice(demand, is_resuming))

    def _step_advice(self, demand: Demand, is_resuming: bool = False) -> list[tuple[object, str]]:
        opts = self.opts
        vae_is_over = demand.steady + demand.between_steps > self.limit
        return [
            ((vae_is_over or opts.random_crop) and not opts.vae_tiling and not demand.vae_tile, "--vae_tiling"),
            (opts.train_batch_size > 1, "a lower --train_batch_size with more --gradient_accumulation_steps"),
            (True, "a lower --resolution"),
            *self._weight_advice(demand.trains_much, is_resuming),
        ]

    def choose(self, demand: Demand, checkpointed: Sequence[str] | None = None) -> MemoryPlan:
        """The fastest plan that fits, unless a flag or `checkpointed` has settled it."""
        if self.opts.gradient_checkpointing is not None:
            checkpointed = demand.blocks if self.opts.gradient_checkpointing else []
        plan = demand.fastest() if checkpointed is None else demand.plan(checkpointed)
        if plan.estimate > self.limit:
            can_checkpoint = demand.fastest().estimate < plan.estimate
            raise self._refuse(
                plan.estimate, "Training", [(can_checkpoint, "--gradient_checkpointing"), *self._step_advice(demand)]
            )
        return plan
