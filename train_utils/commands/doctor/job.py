"""The training job that the report times, and about how long the report will take."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import torch

from ...checks.cpu_time import FORWARDS_IN_A_STEP, SHARE_OF_RATE, forward_flops, product_rate
from ...options import TrainOptions
from .agreement import quiet_manager
from .attention import Shape, ShapeCounter
from .training_step import open_model

RANK = 16
WARM_UP_STEPS = 3  # They compile, and fill the allocator's cache.
# Guesses, for the forecast alone.
GPU_FLOPS = 15e12
START_SECONDS = 15
LOADED_PER_SECOND = 50e6  # Weights.
COMPILE_SECONDS = 120


@dataclass(frozen=True)
class Job:
    """A LoRA on a few generated pictures. Only `model_flags` may hold anything personal."""

    model_flags: list[str]
    storage: str  # What kind of place the model is in.
    weights: int  # The UNet's.
    resolution: int
    batch_size: int
    steps: int  # Those that are timed.
    flops: int  # Of one image's forward pass.
    attention_shapes: Counter[Shape]

    @classmethod
    def for_model(cls, model: str, config: str, resolution: int | None, batch_size: int, steps: int) -> Self:
        """Read the model's configs, or say why it cannot be used. No weights are loaded."""
        opts = TrainOptions(pretrained_model_name_or_path=model, model_config=config)
        base = open_model(opts, quiet_manager("no", torch.device("cpu")))
        flags = [f"--pretrained_model_name_or_path={model}"]
        if base.file:
            flags.append(f"--model_config={config}")

        resolution = resolution or base.configs["unet"]["sample_size"] * base.latent_stride
        unet = base.skeleton("unet")
        with ShapeCounter() as shapes:
            flops = forward_flops(unet, resolution // base.latent_stride)
        storage = "a single file" if base.file else "a folder"
        storage = "the pocket model" if base.is_pocket else storage
        return cls(flags, storage, base.weight_count("unet"), resolution, batch_size, steps, flops, shapes.counts)

    def __str__(self) -> str:
        return f"{self.storage}, {self.weights / 1e6:,.0f}M weights, {self.resolution} px, batch {self.batch_size}"

    def expected_seconds(self, device: torch.device, runs: int, compiled_runs: int, other_processes: int) -> float:
        rate = SHARE_OF_RATE * product_rate(torch.float32) if device.type == "cpu" else GPU_FLOPS
        step = FORWARDS_IN_A_STEP * self.flops * self.batch_size / rate
        measuring_steps = 2  # For the memory plan.
        run = START_SECONDS + self.weights / LOADED_PER_SECOND + (measuring_steps + WARM_UP_STEPS + self.steps) * step
        return runs * run + compiled_runs * COMPILE_SECONDS + other_processes * START_SECONDS
