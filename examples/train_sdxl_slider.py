"""A Concept Slider (arXiv:2311.12092): a LoRA whose strength turns one attribute up or down. It needs no images.

    python examples/train_sdxl_slider.py --prompt "a person" --positive "an old person" --negative "a young person"

With neither a model nor prompts, it runs a demo on a built-in tiny model.
"""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from peft import LoraConfig
from torch import Tensor, nn

from train_utils.batches import Batch, PromptData, ValidationInput
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, prediction_error, snr_weights
from train_utils.export import LoraExport
from train_utils.models import UNET_TARGETS, BaseModel, InitialLora, adapters_disabled, adapters_scaled, add_adapter
from train_utils.optimization import EMA, make_lr_scheduler, make_optimizer, parameter_groups, prepare
from train_utils.options import AdapterOptions, option, parse_options, refuse_if
from train_utils.outputs import Outputs
from train_utils.pocket.demos import demo
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(AdapterOptions):
    """Concept Slider."""

    prompt: tuple[str, ...] = option((), "What the slider acts on, such as `a person`. Several make it more general.")
    positive: tuple[str, ...] = option((), "For each prompt, the same with more of the attribute.")
    negative: tuple[str, ...] = option((), "For each prompt, the same with less of it.")
    preserve: tuple[str, ...] = option((), "What must not move with it, such as `male female`; put before both.")
    eta: float = option(2.0, "How far strength 1 goes, in differences between the two.", above=0)
    denoising_steps: int = option(8, "Steps from pure noise to each training latent.", at_least=1)
    denoising_guidance: float = option(3.0, "Classifier-free guidance in those steps.", at_least=0)
    validation_strengths: tuple[float, ...] = option((-2, -1, 0, 1, 2), "Each prompt is shown at these.", exact=False)

    output_dir: str = "slider-lora"
    learning_rate: float = 2e-4
    num_validation_images: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_if(
            not 0 < len(self.prompt) == len(self.positive) == len(self.negative),
            "give a --prompt, and one --positive and one --negative for each; put quotes around each text",
        )
        refuse_if(
            any(more == less for more, less in zip(self.positive, self.negative, strict=True)),
            "a --positive and its --negative are the same, so they teach nothing; put quotes around each text",
        )
        refuse_if(
            self.trains_text or self.use_dora or self.adapter_type != "lora",
            "a slider is a plain LoRA: drop --train_text_encoder, --new_tokens, --use_dora and --adapter_type",
        )
        refuse_if(
            self.noise_offset or self.multires_noise_iterations or self.ip_noise_gamma,
            "a slider noises no images: drop --noise_offset, --multires_noise_iterations and --ip_noise_gamma",
        )


class Denoiser(nn.Module):
    """The model with its conditioning. It holds all that is trained, and validation samples through it too."""

    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        strength = batch.columns["strength"][0]  # Only validation has another than 1.
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        with nullcontext() if strength == 1 else adapters_scaled(self.unet, strength):
            return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added).sample


def partly_denoised(model: nn.Module, batch: Batch, schedule: NoiseSchedule, until: Tensor, opts: Options) -> Tensor:
    """DDIM from pure noise to each sample's timestep. These latents take the place of noised images."""
    unprompted = replace(batch, text=batch.encoded_text().kept(torch.zeros_like(until, dtype=torch.bool)))
    steps = opts.denoising_steps
    last = schedule.length - 1
    path = [until + (last - until) * steps_left // steps for steps_left in range(steps, -1, -1)]
    latents = batch.noise()
    for now, then in pairwise(path):
        time = schedule.model_time(now)
        unguided = model(latents, time, unprompted).float()
        prompted = model(latents, time, batch).float()
        guided = unguided + opts.denoising_guidance * (prompted - unguided)
        clean, noise = schedule.estimates(latents, guided, now)
        latents = schedule.add_noise(clean, noise, then)
    return latents


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """One loss for each sample. The target is the base model's prediction, pushed from the negative to the positive."""
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    time = schedule.model_time(timesteps)
    with adapters_disabled(model):
        latents = partly_denoised(model, batch, schedule, timesteps, opts)
        neutral = model(latents, time, batch).float()
        positive = model(latents, time, batch.prompted(batch.columns["positive"])).float()
        negative = model(latents, time, batch.prompted(batch.columns["negative"])).float()
    target = neutral + opts.eta * (positive - negative)
    prediction = model(latents, time, batch)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)
    return errors.mean(dim=(1, 2, 3)) * snr_weights(schedule, timesteps, opts)


def prompt_rows(opts: Options) -> list[dict[str, Any]]:
    """One for each preserved attribute. What differs between them averages out, and the common direction stays."""
    return [
        {"prompt": prompt, "positive": prefix + positive, "negative": prefix + negative, "strength": 1}
        for prompt, positive, negative in zip(opts.prompt, opts.positive, opts.negative, strict=True)
        for prefix in [f"{words}, " for words in opts.preserve] or [""]
    ]


def at_each_strength(opts: Options, inputs: list[ValidationInput]) -> list[ValidationInput]:
    return [replace(each, columns={"strength": strength}) for each in inputs for strength in opts.validation_strengths]


def build_model(opts: Options, base: BaseModel, initial: InitialLora) -> Denoiser:
    """The frozen UNet with a plain LoRA."""
    unet = base.load_unet()
    config = LoraConfig(
        r=opts.rank,
        lora_alpha=opts.lora_alpha or opts.rank,
        lora_dropout=opts.lora_dropout,
        init_lora_weights="gaussian",
        target_modules=list(UNET_TARGETS[opts.lora_targets]),
    )
    add_adapter(unet, config, initial, options=opts)
    return Denoiser(unet)


def main(opts: Options) -> None:
    run = Run(opts)  # Device, precision, seed and output folder.
    base = BaseModel.for_run(run)  # Reads the configs; weights load on request.
    # The objective: epsilon, v or flow, or your own with kind= and scheduler=. Validation and the export follow it.
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    initial = InitialLora(opts.init_lora, base, train_text_encoder=False)

    data = PromptData(opts, base, prompt_rows(opts), validation_inputs=partial(at_each_strength, opts))
    if opts.dry_run:  # Describes the run, and exits.
        data.dry_run(partial(build_model, opts, base, initial))
    data.encode()  # Caches latents and text embeddings, then frees the encoders.

    model = build_model(opts, base, initial).train()
    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Like accelerator.prepare; also plans memory.

    loss_fn = partial(compute_loss, schedule=schedule, opts=opts)
    export = LoraExport(run, updater, base, data, unet=model.unet)
    notes = "A Concept Slider. Strengths above 0 go towards its concept, and those below 0 away from it."
    strength = {"cross_attention_kwargs": {"scale": 1.0}}  # For the card's code.

    with Outputs(export, loss_fn, notes=notes, pipeline_arguments=strength) as outputs:
        for step in run.steps(data.total_steps):
            for batch in updater.batches(step):  # The micro-batches of one optimizer step.
                with updater.accumulate(batch):  # Out of memory? The step repeats with more checkpointing.
                    with run.precision.autocast():
                        losses = loss_fn(updater.model, batch)
                    updater.backward(losses, batch)
            result = updater.step()  # Unscale, clip, optimizer.step(), zero_grad() and the EMA.
            lr_scheduler.step()  # Also when the update was skipped, as not finite.
            outputs.after_step(step, result)  # Log; validate and save when due.


def demo_data(_: Path) -> dict[str, Any]:
    """The ground's brightness."""
    shapes = [f"a {colour} {shape}" for colour in ("red", "blue", "yellow") for shape in ("circle", "square")]
    grounds = {"prompt": "grey", "positive": "white", "negative": "black"}
    prompts = {name: [f"{shape} on {ground}" for shape in shapes] for name, ground in grounds.items()}
    settings = {"lora_targets": "convolutions", "learning_rate": 1e-3, "eta": 0.15, "denoising_steps": 3}
    settings |= {"train_batch_size": 4, "max_train_steps": 100}
    return prompts | settings | {"validation_prompt": ["a green triangle on grey"], "num_validation_images": 1}


def cli() -> None:
    with clear_errors():
        defaults = demo("slider", demo_data, "a slider for the ground's brightness", ["prompt", "positive", "negative"])
        main(parse_options(Options, description=__doc__, defaults=defaults))


if __name__ == "__main__":
    cli()
