"""Train a ControlNet (arXiv:2302.05543): a copy of the UNet's first half that steers the frozen UNet by a picture.

    accelerate launch train_sdxl_controlnet.py --train_data_dir photos --conditioning_data_dir edges

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial

from diffusers import ControlNetModel, UNet2DConditionModel
from torch import Tensor, nn

from train_utils.console import clear_errors
from train_utils.data import Batch, Companion, TrainingData
from train_utils.diffusion import NoiseSchedule, squared_error
from train_utils.models.base import BaseModel
from train_utils.options import ControlOptions, option, parse_options
from train_utils.pocket.demos import demo
from train_utils.run import export
from train_utils.run.checkpoints import Checkpoints
from train_utils.run.session import Run
from train_utils.run.updater import Updater
from train_utils.run.validation import Validation


@dataclass(frozen=True, kw_only=True)
class Options(ControlOptions):
    """ControlNet."""

    controlnet_model_name_or_path: str | None = option(None, "Continue this ControlNet instead of copying the UNet.")

    output_dir: str = "controlnet-model"
    learning_rate: float = 5e-6
    num_train_epochs: int = 1
    tracker_project_name: str = "sd_xl_train_controlnet"


class Denoiser(nn.Module):
    """What is trained, and what it is conditioned on."""

    def __init__(self, unet: UNet2DConditionModel, controlnet: ControlNetModel) -> None:
        super().__init__()
        self.unet, self.controlnet = unet, controlnet

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text()
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        down, middle = self.controlnet(
            noisy_latents, timesteps, text.states, batch.pictures["control"], added_cond_kwargs=added, return_dict=False
        )
        residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added, **residuals).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """One loss for each sample."""
    noise = batch.noise(opts.noise_offset)
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    prediction = model(schedule.add_noise(batch.latents, noise, timesteps), timesteps, batch)
    errors = squared_error(prediction, schedule.target(batch.latents, noise, timesteps), opts.huber_delta)
    return (errors * batch.mask).mean(dim=(1, 2, 3)) * schedule.loss_weights(timesteps, opts.snr_gamma)


def copy_of_unet(base: BaseModel) -> ControlNetModel:
    """From the unrounded weights. Its outputs start at zero, so that at first it changes nothing."""
    unet = base.load_unet_encoder()
    halvings = base.latent_stride.bit_length() - 1  # The control picture must come down to the latents' size.
    return ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(16, 32, 96, 256)[: halvings + 1])


def main(opts: Options) -> None:
    run = Run(opts)
    base = BaseModel(opts, run.precision, input_latents=1)
    schedule = base.noise_schedule()
    start = base.find_side_model("controlnet_model_name_or_path", ControlNetModel)
    control = Companion(
        "control",
        column=opts.conditioning_image_column,
        folder=opts.conditioning_data_dir,
        folder_flag="--conditioning_data_dir",
        for_validation=opts.validation_image,
    )
    data = TrainingData(base, [control])
    data.encode()  # Fills the cache and releases the encoders.

    controlnet = ControlNetModel.from_pretrained(start) if start else copy_of_unet(base)

    updater = Updater(run, data, Denoiser(base.load_unet(), controlnet))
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

    export.save_side_model(updater, controlnet)
    validation.finish()
    run.finish()


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("controlnet")))


if __name__ == "__main__":
    cli()
