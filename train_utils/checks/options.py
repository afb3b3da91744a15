"""What can be known to go wrong from the options, the device and the model's configs."""

import os
from pathlib import Path

import torch

from .. import ranks
from ..console import say
from ..diffusion.timesteps import distribution_of
from ..errors import TrainingError, require
from ..files import check_name, check_path, lies_in
from ..models import BaseModel
from ..models.layer_patterns import check_patterns
from ..options import ClassOptions, TrainOptions, refuse_if
from ..options.adapter import AdapterFlags
from ..options.effects import check_effects, warn_of_no_effect
from ..options.optimizer_classes import check_arguments, finds_one_rate, optimizer_class
from ..options.pairs import keyword_arguments
from ..options.specs import optional_group, specs_of
from ..precision import devices
from ..precision.manager import AutocastManager

LEAST_FACTOR = 0.01  # For Prodigy's rate. Recipes go down to 0.1; a rate for Adam is far below.
PATH_OPTIONS = ("_dir", "_name_or_path", "dataset_name", "metadata_file", "init_lora", "resume_from_checkpoint")


def _started_by_accelerate() -> bool:
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ  # Its launcher always sets this.


def _check_optimizer(opts: TrainOptions, device: torch.device) -> None:
    if "8bit" in opts.optimizer.lower() and not devices.has_8bit_optimizer(device):
        raise TrainingError(
            f"8-bit Adam does not run on {device.type}, nor do its kin; use --optimizer adafactor or adamw"
        )
    check_arguments(optimizer_class(opts.optimizer), keyword_arguments("optimizer_args", opts.optimizer_args))


def check_new_run(opts: TrainOptions) -> None:
    """Options under which a run cannot learn what is meant. One that is resumed goes on as it began."""
    if finds_one_rate(opts.optimizer):
        refuse_if(
            opts.learning_rate < LEAST_FACTOR,
            f"{opts.optimizer} finds the step size itself, and a rate of {opts.learning_rate:g} would keep it from "
            "growing; leave out --learning_rate, which is then 1",
        )
        refuse_if(opts.scale_lr, f"{opts.optimizer} finds the step size itself; drop --scale_lr")
    prior = optional_group(ClassOptions, opts)
    keeps_class = prior.with_prior_preservation or prior.preserve_class
    class_words = str(prior.class_prompt).lower().split()
    refuse_if(
        keeps_class and class_words == (opts.instance_prompt or "").lower().split(),
        "--class_prompt is the same as --instance_prompt, so preserving the class would undo learning the subject; "
        "leave the subject's own word out of it, as in `a dog` beside `a sks dog`",
    )


def check_options(opts: TrainOptions, precision: AutocastManager) -> None:
    check_effects(opts)
    if opts.no_autocast and precision.mixed_precision == "fp32":
        warn_of_no_effect(opts, ["no_autocast"], "without --mixed_precision")
    if opts.allow_mps_bf16 and not devices.refuses_bf16(precision.device):
        warn_of_no_effect(opts, ["allow_mps_bf16"], f"on {precision.device}")
    if opts.allow_tf32 and not devices.allow_tf32(precision.device):
        say(f"--allow_tf32 has no effect on {precision.device}.")
    if opts.cuda_graphs and not devices.has_cuda_graphs(precision.device):
        raise TrainingError(f"--cuda_graphs needs an NVIDIA GPU, and the device is {precision.device}")
    if opts.compile:
        devices.check_can_compile(precision.device)
    _check_optimizer(opts, precision.device)
    if opts.report_to == "wandb":
        require("wandb", "--report_to wandb")
    if opts.full_bf16 and precision.mixed_precision != "bf16":
        raise TrainingError("--full_bf16 needs --mixed_precision bf16")
    if opts.fused_backward and (precision.scaler.is_enabled() or ranks.count() > 1):
        raise TrainingError("--fused_backward works in one process and without fp16's loss scaling; use bf16 or no")
    needs_whole_weights = opts.optimizer != "adamw" or opts.full_bf16 or opts.frozen_dtype or opts.fused_backward
    if ranks.engine_name() != "ddp" and needs_whole_weights:
        raise TrainingError(
            f"{ranks.engine_name()} needs --optimizer adamw, and no --full_bf16, --fused_backward or --frozen_dtype"
        )
    if ranks.engine_name() != "ddp" and optional_group(AdapterFlags, opts).scale_weight_norms:
        raise TrainingError(f"--scale_weight_norms needs whole weights, which {ranks.engine_name()} shards; use DDP")
    if opts.checkpointing_steps and ranks.count() == 1 and _started_by_accelerate():
        say("Note: on Ctrl-C, `accelerate launch` allows only 5 s for saving. Starting with `python` has no limit.")


def check_model_flags(opts: TrainOptions, base: BaseModel) -> None:
    """Name the flags that do not apply to this base model."""
    if base.is_pocket:
        warn_of_no_effect(opts, ["variant"], "on the pocket model")
    if not base.file:
        warn_of_no_effect(opts, ["model_config"], "unless the base model is a single file")
    if base.repository.local_path:
        warn_of_no_effect(opts, ["revision", "variant"] if base.file else ["revision"], "on this local model")
    if not base.schedule.flow_shift:
        warn_of_no_effect(opts, ["flow_shift"], "without --prediction_type flow")
    elif opts.zero_terminal_snr:
        warn_of_no_effect(opts, ["zero_terminal_snr"], "on flow, which ends in pure noise as it is")
    if distribution_of(opts, base.schedule.flow_shift) != "logit_normal":
        warn_of_no_effect(opts, ["logit_mean", "logit_std"], "without --timestep_distribution logit_normal")
    is_strict = not (opts.is_resumed or base.is_pocket)
    check_patterns(optional_group(AdapterFlags, opts), base.layout, is_strict=is_strict)


def check_paths(opts: TrainOptions) -> None:
    for name, spec in specs_of(type(opts)).items():
        if spec.rules.creates:
            check_name(f"--{name}", str(getattr(opts, name) or ""))
    for values in (vars(opts), *opts.subsets):
        for name, value in values.items():
            if value and isinstance(value, str) and name.endswith(PATH_OPTIONS):
                check_path(f"--{name}", value)


def check_output_dir(opts: TrainOptions, folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise TrainingError(f"--output_dir {folder} is a file")
    for name, value in vars(opts).items():
        path = Path(value).expanduser() if value and name.endswith(("_name_or_path", "init_lora")) else None
        if path and path.exists() and lies_in(path, folder):
            raise TrainingError(f"--{name} {value} lies in --output_dir and could be overwritten; choose another")
