"""InstructPix2Pix (arXiv:2211.09800): teach SDXL to edit a picture as an instruction says.

    accelerate launch train_sdxl_instruct_pix2pix.py --train_data_dir edits --mixed_precision fp16

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from train_utils.console import clear_errors
from train_utils.data import Batch, Companion, TrainingData
from train_utils.diffusion import NoiseSchedule, squared_error
from train_utils.models.base import BaseModel
from train_utils.options import TrainOptions, option, parse_options
from train_utils.pocket.demos import demo
from train_utils.run import export
from train_utils.run.checkpoints import Checkpoints
from train_utils.run.session import Run
from train_utils.run.updater import Updater
from train_utils.run.validation import Validation


@dataclass(frozen=True, kw_only=True)
class Options(TrainOptions):
    """InstructPix2Pix."""

    original_image_column: str = option("input_image", "The column of source pictures.", exact=False)
    edited_image_column: str = option(
        "edited_image", "The column of edited pictures.", exact=False, instead_of="image_column"
    )
    edit_prompt_column: str = option(
        "edit_prompt", "The column of instructions.", exact=False, instead_of="caption_column"
    )
    original_image_data_dir: str | None = option(None, "A folder of source pictures, matched by stem.", exact=False)
    conditioning_dropout_prob: float = option(
        0.0,
        "The chance each of dropping the instruction, the source, and both; 0.05 is usual.",
        at_least=0,
        at_most=0.33,
    )
    val_image_url_or_path: tuple[str, ...] = option((), "Sources for validation: one, or one a prompt.", exact=False)
    validation_image_guidance_scale: float = option(1.5, "Guidance towards the source.", at_least=0, exact=False)
    non_ema_revision: str | None = option(None, "The weights come from --revision.", obsolete=True)

    output_dir: str = "instruct-pix2pix-model"
    learning_rate: float = 5e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_column == "image":
            object.__setattr__(self, "image_column", self.edited_image_column)
        object.__setattr__(self, "caption_column", self.caption_column or self.edit_prompt_column)


class Denoiser(nn.Module):
    """What is trained, and what it is conditioned on."""

    def __init__(self, unet: UNet2DConditionModel) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        # The source is the VAE's mode without the scaling factor, because that is what the pipeline passes.
        both = torch.cat([noisy_latents, batch.pictures["source"]], dim=1)
        return self.unet(both, timesteps, text.states, added_cond_kwargs=added).sample


def drop_conditioning(batch: Batch, chance: float) -> Batch:
    """Guidance needs a model that also works without the instruction or the source. The pipeline zeroes each."""
    draw = batch.uniform("conditioning dropout")
    keeps_text, keeps_source = draw >= 2 * chance, (draw < chance) | (draw >= 3 * chance)
    source = batch.pictures["source"] * keeps_source.view(-1, 1, 1, 1)
    return replace(batch, text=batch.encoded_text().kept(keeps_text), pictures={**batch.pictures, "source": source})


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """One loss for each sample."""
    batch = drop_conditioning(batch, opts.conditioning_dropout_prob)
    noise = batch.noise(opts.noise_offset)
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    prediction = model(schedule.add_noise(batch.latents, noise, timesteps), timesteps, batch)
    errors = squared_error(prediction, schedule.target(batch.latents, noise, timesteps), opts.huber_delta)
    return (errors * batch.mask).mean(dim=(1, 2, 3)) * schedule.loss_weights(timesteps, opts.snr_gamma)


def widen_input(unet: UNet2DConditionModel) -> None:
    """Add input channels for the source. Their weights start at zero, so that at first the model is unchanged."""
    if unet.config.in_channels == unet.config.out_channels:  # An editing model has them already.
        weight = unet.conv_in.weight.detach()
        unet.conv_in.weight = nn.Parameter(torch.cat([weight, torch.zeros_like(weight)], dim=1))
        unet.conv_in.in_channels *= 2
        unet.register_to_config(in_channels=unet.conv_in.in_channels)


def main(opts: Options) -> None:
    run = Run(opts)
    base = BaseModel(opts, run.precision, input_latents=2)
    schedule = base.noise_schedule()
    source = Companion(
        "source",
        kind="latents",
        column=opts.original_image_column,
        folder=opts.original_image_data_dir,
        folder_flag="--original_image_data_dir",
        for_validation=opts.val_image_url_or_path,
        validation_flag="--val_image_url_or_path",
    )
    data = TrainingData(base, [source])
    data.encode()  # Fills the cache and releases the encoders.

    unet = base.load_unet(trainable=True)
    widen_input(unet)

    updater = Updater(run, data, Denoiser(unet))
    checkpoints = Checkpoints(updater)  # Resumes, if asked to.
    validation = Validation(
        updater, partial(compute_loss, schedule=schedule, opts=opts), {"source": opts.validation_image_guidance_scale}
    )

    for step in run.steps(data.total_steps):
        for batch in updater.batches(step):  # They come again if memory runs out.
            with updater.accumulate(batch):
                with run.precision.autocast():
                    losses = compute_loss(updater.model, batch, schedule, opts)
                updater.backward(losses, batch)
        result = updater.step()  # Unscale, clip and update.
        run.log(step, result, validation.held_out_loss(step))
        checkpoints.save_if_due(step)
        validation.draw_if_due(step)

    export.save_pipeline(updater, "StableDiffusionXLInstructPix2PixPipeline")
    validation.finish()
    run.finish()


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("instruct_pix2pix")))


if __name__ == "__main__":
    cli()
