"""Checking a translation by the rules of the run, so that a config that is written also starts."""

import io
import re
from contextlib import redirect_stdout

import torch

from ...errors import TrainingError
from ...optimization.checks import check_optimizer
from ...optimization.optimizers import make_optimizer
from ...options import AdapterOptions
from ...options.parser import PATH_KEYS
from ...options.specs import specs_of
from .optimizer import known_class
from .settings import Config, Report

SOURCES = {  # kohya's setting for each option that it calls otherwise.
    "pretrained_vae_model_name_or_path": "vae",
    "init_lora": "network_weights",
    "rank": "network_dim",
    "lora_alpha": "network_alpha",
    "conv_rank": "conv_dim",
    "rank_pattern": "block_dims",
    "alpha_pattern": "block_alphas",
    "lora_dropout": "dropout",
    "lokr_factor": "factor",
    "snr_gamma": "min_snr_gamma",
    "proportion_empty_prompts": "caption_dropout_rate",
    "repeats": "num_repeats",
    "loss_weight": "prior_loss_weight",
    "resolution_height": "resolution",
    "bucket_step": "bucket_reso_steps",
    "image_interpolation_mode": "resize_interpolation",
    "num_train_epochs": "max_train_epochs",
    "lr_warmup_ratio": "lr_warmup_steps",
    "lr_num_cycles": "lr_scheduler_num_cycles",
    "lr_power": "lr_scheduler_power",
    "lr_min_ratio": "lr_scheduler_min_lr_ratio",
    "checkpointing_steps": "save_every_n_steps",
    "report_to": "log_with",
    "flow_shift": "flow_uniform_static_ratio",
    "timestep_distribution": "flow_timestep_distribution",
    "logit_mean": "flow_logit_mean",
    "logit_std": "flow_logit_std",
    "latent_scale": "vae_custom_scale",
}


def _refuse(error: TrainingError, report: Report) -> None:
    """Put the error down to the setting behind the first option that it names, if the recipe has that."""
    given = {name for group in report.groups for name in group.values}
    options = re.findall(r"(?:--|: |; )(\w+)", str(error))
    sources = [SOURCES.get(option, option) for option in options]
    source = next((name for name in sources if name in given), None)
    report.refuse(f"{source or 'the recipe'}: once translated, {error}", source)


def _try_optimizer(opts: AdapterOptions, config: Config, report: Report) -> None:
    """Build it on toy weights, as only its class knows which values it takes. bitsandbytes' would need a GPU."""
    kind = known_class(config)
    if kind is None or kind.__module__.startswith("bitsandbytes"):
        return
    model = torch.nn.Linear(8, 2)
    try:
        with redirect_stdout(io.StringIO()):  # Prodigy prints its settings.
            optimizer = make_optimizer(model.parameters(), opts, torch.device("cpu"))
        check_optimizer(model, optimizer, is_sharded=False, steps_singly=opts.full_bf16 or opts.fused_backward)
    except TrainingError as error:
        has_arguments = any("optimizer_args" in group.values for group in report.groups)
        name = "optimizer_args" if has_arguments else "optimizer_type"
        report.refuse(f"{name}: {error}", name)


def _check_paths(config: Config, report: Report) -> None:
    """The run takes a control character in a path for a Windows path in the wrong quotes."""
    for table in (config, *config.get("subsets", ())):
        for name, value in table.items():
            if name.endswith(PATH_KEYS) and re.search(r"[\x00-\x1f]", str(value)):
                _refuse(TrainingError(f"--{name} {value!r} has a control character"), report)


def check_config(config: Config, report: Report) -> None:
    """The scripts for a whole model share these options and their rules, and add only switches."""
    _check_paths(config, report)
    specs = specs_of(AdapterOptions)
    accepted = {}
    for name, value in config.items():
        try:
            if name in specs:
                accepted[name] = specs[name].convert(value)
        except TrainingError as error:
            _refuse(error, report)
    try:
        opts = AdapterOptions(**accepted)
    except TrainingError as error:
        _refuse(error, report)
        return
    if not report.problems:
        _try_optimizer(opts, config, report)
