"""DreamBooth (arXiv:2208.12242): teach SDXL a subject from a few pictures, as a LoRA or in the whole UNet.

    accelerate launch train_sdxl_dreambooth.py --instance_data_dir photos --instance_prompt "a sks dog"

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from train_utils.console import clear_errors
from train_utils.data import Batch, TrainingData
from train_utils.diffusion import NoiseSchedule, is_edm, squared_error
from train_utils.models.adapters import TEXT_TARGETS, UNET_TARGETS, Adapters
from train_utils.models.base import BaseModel
from train_utils.models.text import TextEncoders
from train_utils.options import AdapterOptions, option, parse_options, refuse_if
from train_utils.pocket.demos import demo
from train_utils.run import export
from train_utils.run.checkpoints import Checkpoints
from train_utils.run.class_pictures import add_class_pictures
from train_utils.run.session import Run
from train_utils.run.updater import Updater
from train_utils.run.validation import Validation


@dataclass(frozen=True, kw_only=True)
class Options(AdapterOptions):
    """DreamBooth."""

    instance_data_dir: str | None = option(
        None, "The subject's pictures; the same as --train_data_dir.", exact=False, instead_of="train_data_dir"
    )
    with_prior_preservation: bool = option(False, "Also train on pictures of the class, so that it does not drift.")
    class_prompt: str | None = option(
        None, "The caption of the class pictures, such as `a dog`.", needs="with_prior_preservation"
    )
    class_data_dir: str | None = option(None, "The class pictures. Missing ones are drawn into it.", exact=False)
    num_class_images: int = option(100, "How many class pictures to use.", at_least=1)
    prior_loss_weight: float = option(1.0, "The weight of their loss.", at_least=0)
    sample_batch_size: int = option(4, "Class pictures drawn at once.", at_least=1, exact=False)
    prior_generation_precision: Literal["no", "fp32", "fp16", "bf16"] | None = option(
        None, "The precision for drawing them; by default that of training.", exact=False
    )
    do_edm_style_training: bool = option(False, "Measure the error of the denoised latents. On for EDM models.")
    train_full_unet: bool = option(False, "Train all weights instead of an adapter. Use a rate near 5e-6.")
    output_single_file: bool = option(False, "With --train_full_unet, also write one .safetensors file.", exact=False)

    output_dir: str = "lora-dreambooth-model"
    text_encoder_lr: float | None = 5e-6
    adam_weight_decay: float = 1e-4
    adam_weight_decay_text_encoder: float | None = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.instance_data_dir:
            refuse_if(self.train_data_dir not in (None, self.instance_data_dir), "give one data folder, not two")
            object.__setattr__(self, "train_data_dir", self.instance_data_dir)
        refuse_if(
            self.with_prior_preservation and not (self.class_prompt and self.class_data_dir),
            "--with_prior_preservation needs --class_prompt and --class_data_dir",
        )
        refuse_if(
            self.train_full_unet and (self.new_tokens or self.init_lora or self.use_dora or self.output_kohya_format),
            "--train_full_unet has no adapter: drop --new_tokens, --init_lora, --use_dora and --output_kohya_format",
        )
        refuse_if(self.output_single_file and not self.train_full_unet, "--output_single_file needs --train_full_unet")


class Denoiser(nn.Module):
    """What is trained, and what it is conditioned on."""

    def __init__(self, unet: UNet2DConditionModel, text_encoders: TextEncoders | None) -> None:
        super().__init__()
        self.unet, self.text_encoders = unet, text_encoders

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text(self.text_encoders)  # From the cache, unless the encoders are being trained.
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """One loss for each sample. A step has a class picture for each instance picture, and adds the two losses."""
    noise = batch.noise(opts.noise_offset)
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    prediction = model(schedule.add_noise(batch.latents, noise, timesteps), schedule.model_time(timesteps), batch)
    errors = squared_error(prediction, schedule.target(batch.latents, noise, timesteps), opts.huber_delta)
    losses = (errors * batch.mask).mean(dim=(1, 2, 3)) * schedule.loss_weights(timesteps, opts.snr_gamma)
    return torch.where(batch.is_class, opts.prior_loss_weight * losses, losses)


def main(opts: Options) -> None:
    run = Run(opts)
    base = BaseModel(opts, run.precision, input_latents=1)
    edm = opts.do_edm_style_training or is_edm(base.scheduler_config)
    refuse_if(edm and opts.snr_gamma, "EDM-style training has its own weighting; drop --snr_gamma")
    schedule = base.noise_schedule(edm=edm)
    adapters = Adapters(opts, base)
    # As in diffusers' script, a dataset's own captions are read only if --caption_column names them.
    data = TrainingData(base, trains_text=opts.trains_text, prefers_instance_prompt=True)
    if opts.with_prior_preservation and opts.class_data_dir and opts.class_prompt:
        add_class_pictures(
            data,
            opts.class_data_dir,
            opts.class_prompt,
            opts.num_class_images,
            opts.sample_batch_size,
            opts.prior_generation_precision,
        )
    data.encode()  # Fills the cache and releases the encoders.

    unet = base.load_unet(trainable=opts.train_full_unet)
    text_encoders = base.load_text_encoders(trainable=opts.train_full_unet) if opts.trains_text else None
    if not opts.train_full_unet:
        adapters.add_to_unet(unet, UNET_TARGETS[opts.lora_targets])
        if text_encoders:
            adapters.add_to_text_encoders(text_encoders, TEXT_TARGETS[opts.lora_targets])

    updater = Updater(run, data, Denoiser(unet, text_encoders))
    checkpoints = Checkpoints(updater)  # Resumes, if asked to.
    validation = Validation(updater, partial(compute_loss, schedule=schedule, opts=opts))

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

    if opts.train_full_unet:
        export.save_pipeline(updater, single_file=opts.output_single_file)
    else:
        export.save_lora(updater)
    validation.finish()
    run.finish()


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("dreambooth")))


if __name__ == "__main__":
    cli()
