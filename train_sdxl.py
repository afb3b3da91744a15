"""Fine-tune SDXL's whole UNet.

    accelerate launch train_sdxl.py --train_data_dir photos --mixed_precision fp16

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from train_utils.batches import Batch, TrainingData
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.export import PipelineExport
from train_utils.models import BaseModel
from train_utils.optimization import EMA, make_lr_scheduler, make_optimizer, parameter_groups, prepare
from train_utils.options import TrainOptions, When, option, parse_options, refuse_if
from train_utils.outputs import Outputs
from train_utils.pocket.demos import demo
from train_utils.run import Run

NO_MULTIPLIER = When(
    "while --timestep_bias_multiplier is 1",
    lambda opts: opts.timestep_bias_strategy != "none" and opts.timestep_bias_multiplier == 1,
)
NO_PORTION = When(
    "without --timestep_bias_strategy earlier or later", lambda opts: opts.timestep_bias_strategy in ("none", "range")
)
NO_RANGE = When("without --timestep_bias_strategy range", lambda opts: opts.timestep_bias_strategy != "range")


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """Full fine-tune."""

    timestep_bias_strategy: Literal["none", "earlier", "later", "range"] = option(
        "none", "Which timesteps to sample more often. Earlier ones have less noise.", ignored=[NO_MULTIPLIER]
    )
    timestep_bias_multiplier: float = option(1.0, "How much more often.", above=0, needs="timestep_bias_strategy")
    timestep_bias_portion: float = option(
        0.25, "The share that counts as earlier or later.", at_least=0, at_most=1, ignored=[NO_PORTION]
    )
    timestep_bias_begin: int = option(0, "The first timestep of the range.", at_least=0, ignored=[NO_RANGE])
    timestep_bias_end: int = option(1000, "The first timestep past the range.", at_least=1, ignored=[NO_RANGE])
    output_single_file: bool = option(False, "Also write the model as one .safetensors file.", exact=False)

    output_dir: str = "sdxl-model-finetuned"
    learning_rate: float = 1e-5


class Denoiser(nn.Module):
    """The model with its conditioning. It holds all that is trained, and validation samples through it too."""

    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added).sample


def timestep_weights(length: int, opts: Options) -> Tensor:
    """How often each timestep is drawn, relative to the others."""
    portion = int(opts.timestep_bias_portion * length)
    begin, end = {
        "none": (0, 0),
        "earlier": (0, portion),
        "later": (length - portion, length),
        "range": (opts.timestep_bias_begin, opts.timestep_bias_end),
    }[opts.timestep_bias_strategy]
    refuse_if(
        not begin <= end <= length, f"--timestep_bias_begin and --timestep_bias_end must be in order, up to {length}"
    )
    weights = torch.ones(length)
    weights[begin:end] = opts.timestep_bias_multiplier
    return weights


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """The denoising loss of each sample in the batch."""
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    input_noise = perturbed(noise, batch, opts)  # The same noise, unless --ip_noise_gamma adds more.
    noisy_latents = schedule.add_noise(batch.latents, input_noise, timesteps)

    prediction = model(noisy_latents, schedule.model_time(timesteps), batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    losses = (errors * batch.mask).mean(dim=(1, 2, 3))  # The mask is all ones, by default.
    return losses * snr_weights(schedule, timesteps, opts)  # 1 for every timestep, by default.


def build_model(base: BaseModel) -> Denoiser:
    return Denoiser(base.load_unet(trainable=True))


def main(opts: Options) -> None:
    run = Run(opts)  # Device, precision, seed and output folder.
    base = BaseModel.for_run(run)  # Reads the configs; weights load on request.
    # The objective: epsilon, v or flow, or your own with kind= and scheduler=. Validation and the export follow it.
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    schedule.bias_towards(timestep_weights(schedule.length, opts))

    data = TrainingData(opts, base, transform=None)
    if opts.dry_run:  # Describes the run, and exits.
        data.dry_run(partial(build_model, base), single_file=opts.output_single_file)
    data.encode()  # Caches latents and text embeddings, then frees the encoders.

    model = build_model(base).train()
    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Like accelerator.prepare; also plans memory.

    loss_fn = partial(compute_loss, schedule=schedule, opts=opts)
    export = PipelineExport(run, updater, base, data, unet=model.unet, single_file=opts.output_single_file)

    with Outputs(export, loss_fn) as outputs:  # Resumes now. At the end, or after an error, it saves.
        for step in run.steps(data.total_steps):
            for batch in updater.batches(step):  # The micro-batches of one optimizer step.
                with updater.accumulate(batch):  # Out of memory? The step repeats with more checkpointing.
                    with run.precision.autocast():
                        losses = loss_fn(updater.model, batch)
                    updater.backward(losses, batch)
            result = updater.step()  # Unscale, clip, optimizer.step(), zero_grad() and the EMA.
            lr_scheduler.step()  # Also when the update was skipped, as not finite.
            outputs.after_step(step, result)  # Log; validate and save when due.


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("fine_tune")))


if __name__ == "__main__":
    cli()
