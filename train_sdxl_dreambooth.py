"""DreamBooth (arXiv:2208.12242): teach SDXL a subject from a few images, as a LoRA or in the whole UNet.

    accelerate launch train_sdxl_dreambooth.py --instance_data_dir photos --instance_prompt "a sks dog"

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass
from functools import partial

import torch
from diffusers import UNet2DConditionModel
from peft import LoHaConfig, LoKrConfig, LoraConfig, PeftConfig
from torch import Tensor, nn

from train_utils.batches import Batch, TrainingData
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.evaluation import add_class_images
from train_utils.export import LoraExport, PipelineExport
from train_utils.models import (
    TEXT_TARGETS,
    UNET_TARGETS,
    BaseModel,
    InitialLora,
    TextEncoders,
    adapters_disabled,
    add_adapter,
    add_text_adapters,
)
from train_utils.optimization import EMA, make_lr_scheduler, make_optimizer, parameter_groups, prepare
from train_utils.options import ADAPTER_SHAPE, AdapterOptions, ClassOptions, option, parse_options, refuse_if
from train_utils.outputs import Outputs
from train_utils.pocket.demos import demo
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(ClassOptions, AdapterOptions):
    """DreamBooth."""

    instance_data_dir: str | None = option(
        None,
        "The subject's images; the same as --train_data_dir.",
        exact=False,
        instead_of="train_data_dir",
        essential=True,
    )
    do_edm_style_training: bool = option(False, "Measure the error of the denoised latents, as for EDM models.")
    train_full_unet: bool = option(
        False, "Train all weights instead of an adapter, by default at 5e-6.", overrides=ADAPTER_SHAPE
    )
    output_single_file: bool = option(False, "With --train_full_unet, also write one .safetensors file.", exact=False)

    output_dir: str = "lora-dreambooth-model"
    text_encoder_lr: float | None = 5e-6
    adam_weight_decay: float = 1e-4
    adam_weight_decay_text_encoder: float | None = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.train_full_unet and self.learning_rate == Options.learning_rate:
            self.default_to(learning_rate=5e-6)  # An adapter's rate would wreck the whole UNet.
        if self.instance_data_dir:
            refuse_if(self.train_data_dir not in (None, self.instance_data_dir), "give one data folder, not two")
            object.__setattr__(self, "train_data_dir", self.instance_data_dir)
        refuse_if(
            self.with_prior_preservation and not (self.class_prompt and self.class_data_dir),
            "--with_prior_preservation needs --class_prompt and --class_data_dir",
        )
        refuse_if(self.preserve_class and not self.class_prompt, "--preserve_class needs --class_prompt")
        refuse_if(self.preserve_class and self.train_full_unet, "--preserve_class needs an adapter to switch off")
        refuse_if(
            self.train_full_unet and (self.new_tokens or self.init_lora or self.use_dora or self.output_kohya_format),
            "--train_full_unet has no adapter: drop --new_tokens, --init_lora, --use_dora and --output_kohya_format",
        )
        refuse_if(self.output_single_file and not self.train_full_unet, "--output_single_file needs --train_full_unet")


class Denoiser(nn.Module):
    """The model with its conditioning. It holds all that is trained, and validation samples through it too."""

    def __init__(self, unet: UNet2DConditionModel, text_encoders: TextEncoders | None) -> None:
        super().__init__()
        self.unet = unet
        self.text_encoders = text_encoders

    def forward(self, noisy_latents: Tensor, timesteps: Tensor, batch: Batch) -> Tensor:
        text = batch.encoded_text(self.text_encoders)  # From the cache, unless the encoders are being trained.
        added = {"text_embeds": text.pooled, "time_ids": batch.time_ids}
        return self.unet(noisy_latents, timesteps, text.states, added_cond_kwargs=added).sample


def compute_loss(model: nn.Module, batch: Batch, schedule: NoiseSchedule, opts: Options) -> Tensor:
    """The loss of each sample. With prior preservation, a step has a class image for each instance image."""
    noise = sample_noise(batch, opts)  # Gaussian, with any offset and multires noise.
    timesteps = schedule.timesteps(batch.uniform("timestep"))
    input_noise = perturbed(noise, batch, opts)  # The same noise, unless --ip_noise_gamma adds more.
    noisy_latents = schedule.add_noise(batch.latents, input_noise, timesteps)

    time = schedule.model_time(timesteps)

    drift: Tensor | float = 0.0
    if opts.preserve_class and opts.class_prompt:  # On these same latents, the class prompt should mean what it did.
        as_class = batch.prompted(opts.class_prompt)
        with adapters_disabled(model):
            before = model(noisy_latents, time, as_class).float()
        now = model(noisy_latents, time, as_class)
        drift = prediction_error(now, before, schedule, timesteps, opts).mean(dim=(1, 2, 3))
        batch.log(class_loss=drift)

    prediction = model(noisy_latents, time, batch)
    target = schedule.target(batch.latents, noise, timesteps)
    errors = prediction_error(prediction, target, schedule, timesteps, opts)  # Squared, by default.
    weights = snr_weights(schedule, timesteps, opts)
    losses = (errors * batch.mask).mean(dim=(1, 2, 3)) * weights
    losses = torch.where(batch.is_class, opts.prior_loss_weight * losses, losses)
    return losses + opts.prior_loss_weight * weights * drift


def adapter_config(opts: Options, targets: tuple[str, ...]) -> PeftConfig:
    """The peft config for the layers whose names end in one of `targets`. Any peft config works here."""
    alpha = opts.lora_alpha or opts.rank
    if opts.adapter_type == "loha":
        return LoHaConfig(r=opts.rank, alpha=alpha, rank_dropout=opts.lora_dropout, target_modules=list(targets))
    if opts.adapter_type == "lokr":
        return LoKrConfig(
            r=opts.rank,
            alpha=alpha,
            rank_dropout=opts.lora_dropout,
            decompose_factor=opts.lokr_factor or -1,
            target_modules=list(targets),
        )
    return LoraConfig(
        r=opts.rank,
        lora_alpha=alpha,
        lora_dropout=opts.lora_dropout,
        use_dora=opts.use_dora,
        init_lora_weights="gaussian",
        target_modules=list(targets),
    )


def build_model(opts: Options, base: BaseModel, initial: InitialLora) -> Denoiser:
    """The UNet, whole or frozen with an adapter, and the text encoders if they are trained too."""
    if opts.train_full_unet:
        unet = base.load_unet(trainable=True)
        return Denoiser(unet, base.load_text_encoders(trainable=True) if opts.trains_text else None)

    unet = base.load_unet()
    add_adapter(unet, adapter_config(opts, UNET_TARGETS[opts.lora_targets]), initial, options=opts)
    if not opts.trains_text:
        return Denoiser(unet, None)

    text_encoders = base.load_text_encoders()
    # With --new_tokens alone, they get new embeddings and no adapter: textual inversion.
    config = adapter_config(opts, TEXT_TARGETS[opts.lora_targets]) if opts.train_text_encoder else None
    add_text_adapters(text_encoders, config, initial, options=opts)
    return Denoiser(unet, text_encoders)


def main(opts: Options) -> None:
    run = Run(opts)  # Device, precision, seed and output folder.
    base = BaseModel.for_run(run)  # Reads the configs; weights load on request.
    # The objective: epsilon, v or flow, or your own with kind= and scheduler=. Validation and the export follow it.
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep, edm=opts.do_edm_style_training)
    initial = InitialLora(opts.init_lora, base, train_text_encoder=opts.train_text_encoder, new_tokens=opts.new_tokens)
    base.add_tokens(opts.new_tokens, opts.new_token_init)

    data = TrainingData(
        opts,
        base,
        transform=None,
        trains_text=opts.trains_text,
        prefers_instance_prompt=True,  # As in diffusers, a dataset's captions are read only with --caption_column.
        other_prompts=[opts.class_prompt] if opts.preserve_class and opts.class_prompt else [],
    )
    if opts.with_prior_preservation:
        add_class_images(opts, base, data)  # Generates those that are missing.
    if opts.dry_run:  # Describes the run, and exits.
        data.dry_run(partial(build_model, opts, base, initial), single_file=opts.output_single_file)
    data.encode()  # Caches latents and text embeddings, then frees the encoders.

    model = build_model(opts, base, initial).train()
    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts, model.text_encoders), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Like accelerator.prepare; also plans memory.

    loss_fn = partial(compute_loss, schedule=schedule, opts=opts)
    export_as = partial(PipelineExport, single_file=opts.output_single_file) if opts.train_full_unet else LoraExport
    export = export_as(run, updater, base, data, unet=model.unet, text_encoders=model.text_encoders)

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
        main(parse_options(Options, description=__doc__, defaults=demo("dreambooth")))


if __name__ == "__main__":
    cli()
