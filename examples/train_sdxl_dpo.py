"""Diffusion-DPO (arXiv:2311.12908): a LoRA that learns which of two images people prefer.

    python examples/train_sdxl_dpo.py --train_data_dir preferred --rejected_data_dir rejected --mixed_precision bf16

With neither a model nor data, it runs a demo on a built-in tiny model.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from diffusers import UNet2DConditionModel
from peft import LoHaConfig, LoKrConfig, LoraConfig, PeftConfig
from torch import Tensor, nn

from train_utils.batches import Batch, PairedImage, TrainingData
from train_utils.console import clear_errors
from train_utils.diffusion import NoiseSchedule, perturbed, prediction_error, sample_noise, snr_weights
from train_utils.export import LoraExport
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
from train_utils.options import AdapterOptions, option, parse_options, refuse_if
from train_utils.outputs import Outputs
from train_utils.pocket.demos import demo, scenes, write_image
from train_utils.run import Run


@dataclass(frozen=True, kw_only=True)
class Options(AdapterOptions):
    """Diffusion-DPO."""

    rejected_data_dir: str | None = option(None, "The worse image of each pair, matched by stem.", exact=False)
    rejected_image_column: str = option("rejected_image", "The column of those images.", exact=False)
    label_column: str | None = option(None, "1 where the first image is the better, 0 for the second, 0.5 for a tie.")
    beta_dpo: float = option(5000.0, "The higher, the closer the model stays to the base model.", above=0)

    output_dir: str = "dpo-lora"
    rank: int = 8
    learning_rate: float = 1e-5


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
    """One loss for each pair. Its images share the noise and the timestep, which makes their errors comparable."""
    noise = sample_noise(batch, opts)
    input_noise = perturbed(noise, batch, opts)
    timesteps = schedule.timesteps(batch.uniform("timestep"))

    def error_on(latents: Tensor) -> Tensor:
        noisy_latents = schedule.add_noise(latents, input_noise, timesteps)
        prediction = model(noisy_latents, schedule.model_time(timesteps), batch)
        target = schedule.target(latents, noise, timesteps)
        errors = prediction_error(prediction, target, schedule, timesteps, opts)
        return (errors * batch.mask).mean(dim=(1, 2, 3)) * snr_weights(schedule, timesteps, opts)

    with adapters_disabled(model):
        reference_gap = error_on(batch.paired_latents["rejected"]) - error_on(batch.latents)
    gap = error_on(batch.paired_latents["rejected"]) - error_on(batch.latents)
    margin = gap - reference_gap  # Above 0 if the adapter has favoured the preferred image.
    if opts.label_column:
        margin = margin * (2 * batch.numbers(opts.label_column) - 1)
    batch.log(implicit_accuracy=(margin.sign() + 1) / 2)
    return -F.logsigmoid(opts.beta_dpo / 2 * margin)  # Halved as in the paper's published runs.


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
    """The frozen UNet with a trainable adapter, and the text encoders if they are trained too."""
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
    schedule = base.noise_schedule(opts.min_timestep, opts.max_timestep)
    initial = InitialLora(opts.init_lora, base, train_text_encoder=opts.train_text_encoder, new_tokens=opts.new_tokens)
    base.add_tokens(opts.new_tokens, opts.new_token_init)

    rejected = PairedImage(
        "rejected",
        column=opts.rejected_image_column,
        folder=opts.rejected_data_dir,
        forms=("latents",),
        folder_flag="--rejected_data_dir",
    )
    labels = {opts.label_column: (0, 1)} if opts.label_column else {}
    data = TrainingData(opts, base, [rejected], numeric_columns=labels, trains_text=opts.trains_text)
    refuse_if("label_0" in data.column_names and not labels, "the data says which is better: --label_column label_0")
    if opts.dry_run:  # Describes the run, and exits.
        data.dry_run(partial(build_model, opts, base, initial))
    data.encode()  # Caches latents and text embeddings, then frees the encoders.

    model = build_model(opts, base, initial).train()
    # Any torch optimizer and scheduler work here.
    optimizer = make_optimizer(parameter_groups(model, opts, model.text_encoders), opts, run.device)
    lr_scheduler = make_lr_scheduler(optimizer, opts, data.total_steps)
    ema = EMA(opts.ema_decay) if opts.use_ema else None
    updater = prepare(run, data, model, optimizer, lr_scheduler, ema)  # Like accelerator.prepare; also plans memory.

    loss_fn = partial(compute_loss, schedule=schedule, opts=opts)
    export = LoraExport(run, updater, base, data, unet=model.unet, text_encoders=model.text_encoders)
    notes = f"Trained by Diffusion-DPO with beta {opts.beta_dpo:g}; each image stands for a pair."

    with Outputs(export, loss_fn, notes=notes) as outputs:  # Resumes now. At the end, or after an error, it saves.
        for step in run.steps(data.total_steps):
            for batch in updater.batches(step):  # The micro-batches of one optimizer step.
                with updater.accumulate(batch):  # Out of memory? The step repeats with more checkpointing.
                    with run.precision.autocast():
                        losses = loss_fn(updater.model, batch)
                    updater.backward(losses, batch)
            result = updater.step()  # Unscale, clip, optimizer.step(), zero_grad() and the EMA.
            lr_scheduler.step()  # Also when the update was skipped, as not finite.
            outputs.after_step(step, result)  # Log; validate and save when due.


def demo_data(folder: Path) -> dict[str, Any]:
    """The captions leave the ground open, and white is preferred to black."""
    for index, scene in enumerate(scenes(96, seed=1)):
        name = f"{index:02d}.png"
        caption = f"a {scene.colour} {scene.shape}"
        write_image(folder / "white" / name, replace(scene, background="white").paint(), caption)
        write_image(folder / "black" / name, replace(scene, background="black").paint(), caption)
    pairs = {"train_data_dir": str(folder / "white"), "rejected_data_dir": str(folder / "black")}
    settings = {"learning_rate": 1e-3, "beta_dpo": 100, "train_batch_size": 4, "max_train_steps": 100}
    settings["min_timestep"] = 500  # The ground is decided while the noise is high.
    return pairs | settings | {"validation_prompt": ["a blue circle", "a green square", "a red triangle"]}


def cli() -> None:
    with clear_errors():
        main(parse_options(Options, description=__doc__, defaults=demo("dpo", demo_data, "to prefer a white ground")))


if __name__ == "__main__":
    cli()
