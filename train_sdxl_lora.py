"""Train a LoRA for SDXL's UNet, and optionally for its text encoders.

    accelerate launch train_sdxl_lora.py --train_data_dir photos --instance_prompt "a sks dog" --mixed_precision fp16

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial

from diffusers import UNet2DConditionModel
from torch import Tensor, nn

from train_utils.console import clear_errors
from train_utils.data import Batch, TrainingData
from train_utils.diffusion import NoiseSchedule, squared_error
from train_utils.models.adapters import TEXT_TARGETS, UNET_TARGETS, Adapters
from train_utils.models.base import BaseModel
from train_utils.models.text import TextEncoders
from train_utils.options import AdapterOptions, parse_options
from train_utils.pocket.demos import demo
from train_utils.run import export
from train_utils.run.checkpoints import Checkpoints
from train_utils.run.session import Run
from train_utils.run.updater import Updater
from train_utils.run.validation import Validation


@dataclass(frozen=True, kw_only=True)
class Options(AdapterOptions):
    """LoRA. A field added here becomes a flag and a TOML key."""

    output_dir: str = "sd-model-finetuned-lora"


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
    """One loss for each sample."""
    noise = batch.noise(opts.noise_offset)
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    prediction = model(schedule.add_noise(batch.latents, noise, timesteps), timesteps, batch)
    errors = squared_error(prediction, schedule.target(batch.latents, noise, timesteps), opts.huber_delta)
    return (errors * batch.mask).mean(dim=(1, 2, 3)) * schedule.loss_weights(timesteps, opts.snr_gamma)


def main(opts: Options) -> None:
    run = Run(opts)
    base = BaseModel(opts, run.precision, input_latents=1)
    schedule = base.noise_schedule()
    adapters = Adapters(opts, base)
    data = TrainingData(base, trains_text=opts.trains_text)
    data.encode()  # Fills the cache and releases the encoders.

    unet = base.load_unet()
    adapters.add_to_unet(unet, UNET_TARGETS[opts.lora_targets])
    text_encoders = base.load_text_encoders() if opts.trains_text else None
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

    export.save_lora(updater)
    validation.finish()
    run.finish()


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("lora")))


if __name__ == "__main__":
    cli()
