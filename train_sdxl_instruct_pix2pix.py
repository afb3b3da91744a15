"""InstructPix2Pix (arXiv:2211.09800): teach SDXL to edit an image as an instruction says.

    accelerate launch train_sdxl_instruct_pix2pix.py --train_data_dir edits --mixed_precision fp16

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from train_utils.batches import Batch, PairedImage, TrainingData
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.export import PipelineExport
from train_utils.models import BaseModel
from train_utils.optimization import EMA, make_lr_scheduler, make_optimizer, parameter_groups, prepare
from train_utils.options import TrainOptions, option, parse_options
from train_utils.outputs import Outputs
from train_utils.pocket.demos import demo
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """InstructPix2Pix."""

    original_image_column: str = option("input_image", "The column of source images.", exact=False)
    edited_image_column: str = option(
        "edited_image", "The column of edited images.", exact=False, instead_of="image_column"
    )
    edit_prompt_column: str = option(
        "edit_prompt", "The column of instructions.", exact=False, instead_of="caption_column"
    )
    original_image_data_dir: str | None = option(
        None,
        "A folder of source images, matched by stem.",
        exact=False,
        overrides=["original_image_column"],
        essential=True,
    )
    conditioning_dropout_prob: float = option(
        0.0,
        "The chance each of dropping the instruction, the source, and both; 0.05 is usual.",
        at_least=0,
        at_most=0.33,
    )
    val_image_url_or_path: tuple[str, ...] = option(
        (), "Sources for validation: one, or one a prompt.", exact=False, essential=True
    )
    validation_image_guidance_scale: float = option(
        1.5, "Guidance towards the source.", at_least=0, exact=False, needs="validation_prompt"
    )
    non_ema_revision: str | None = option(None, "The weights come from --revision.", obsolete=True)

    output_dir: str = "instruct-pix2pix-model"
    learning_rate: float = 5e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_column == "image":
            object.__setattr__(self, "image_column", self.edited_image_column)
        object.__setattr__(self, "caption_column", self.caption_column or self.edit_prompt_column)


class Denoiser(nn.Module):
    """The model with its conditioning. It holds all that is trained, and validation samples through it too."""

    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        # The source is the VAE's mode without the scaling factor, because that is what the pipeline passes.
        both = torch.cat([noisy_latents, batch.vae_modes["source"]], dim=1)
        return self.unet(both, timesteps, text.states, added_cond_kwargs=added).sample


def drop_conditioning(batch: Batch, chance: float) -> Batch:
    """Guidance needs a model that also works without the instruction or the source. The pipeline zeroes each."""
    roll = batch.uniform("conditioning dropout")
    # Three ranges of the roll, each as wide as the chance: no instruction, neither, and no source.
    keeps_text = roll >= 2 * chance
    keeps_source = (roll < chance) | (roll >= 3 * chance)
    source = batch.vae_modes["source"] * keeps_source.view(-1, 1, 1, 1)
    return replace(batch, text=batch.encoded_text().kept(keeps_text), vae_modes={"source": source})


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """The denoising loss of each sample in the batch."""
    batch = drop_conditioning(batch, opts.conditioning_dropout_prob)
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    input_noise = perturbed(noise, batch, opts)  # The same noise, unless --ip_noise_gamma adds more.
    noisy_latents = schedule.add_noise(batch.latents, input_noise, timesteps)

    prediction = model(noisy_latents, schedule.model_time(timesteps), batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    losses = (errors * batch.mask).mean(dim=(1, 2, 3))  # The mask is all ones, by default.
    return losses * snr_weights(schedule, timesteps, opts)  # 1 for every timestep, by default.


def widen_input(unet: UNet2DConditionModel) -> None:
    """Add input channels for the source. Their weights start at zero, so that at first the model is unchanged."""
    if unet.config.in_channels == unet.config.out_channels:  # An editing model has them already.
        weight = unet.conv_in.weight.detach()
        unet.conv_in.weight = nn.Parameter(torch.cat([weight, torch.zeros_like(weight)], dim=1))
        unet.conv_in.in_channels *= 2
        unet.register_to_config(in_channels=unet.conv_in.in_channels)


def build_model(base: BaseModel) -> Denoiser:
    unet = base.load_unet(trainable=True)
    widen_input(unet)
    return Denoiser(unet)


def source_image(opts: Options) -> PairedImage:
    """Where the image that each sample edits comes from."""
    return PairedImage(
        "source",
        forms=("vae_mode",),
        column=opts.original_image_column,
        folder=opts.original_image_data_dir,
        folder_flag="--original_image_data_dir",
        for_validation=opts.val_image_url_or_path,
        validation_flag="--val_image_url_or_path",
    )


def main(opts: Options) -> None:
    run = Run(opts)  # Device, precision, seed and output folder.
    base = BaseModel.for_run(run, input_latents=2)  # Reads the configs; weights load on request.
    # The objective: epsilon, v or flow, or your own with kind= and scheduler=. Validation and the export follow it.
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)

    data = TrainingData(opts, base, [source_image(opts)], transform=None)
    if opts.dry_run:  # Describes the run, and exits.
        data.dry_run(partial(build_model, base))
    data.encode()  # Caches latents and text embeddings, then frees the encoders.

    model = build_model(base).train()
    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Like accelerator.prepare; also plans memory.

    loss_fn = partial(compute_loss, schedule=schedule, opts=opts)
    pipeline_class = "StableDiffusionXLInstructPix2PixPipeline"
    export = PipelineExport(run, updater, base, data, unet=model.unet, pipeline_class=pipeline_class)
    guidance = {"source": opts.validation_image_guidance_scale}

    with Outputs(export, loss_fn, image_guidance=guidance) as outputs:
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
        main(parse_options(Options, description=__doc__, defaults=demo("instruct_pix2pix")))


if __name__ == "__main__":
    cli()
