"""A whole recipe, as a config for one of our scripts."""

from dataclasses import dataclass

from ...options.kohya_flags import DEFAULTS
from .checks import check_config
from .datasets import data_options
from .launcher import read_launcher
from .loss import loss_options
from .memory import memory_options
from .optimizer import optimizer_options
from .output import output_options, validation_options
from .rates import lora_and_rates, whole_model_and_rates
from .recipe import FULL_SCRIPT, LORA_SCRIPT, Recipe
from .schedule import schedule_options
from .settings import Config, Report, Settings
from .verdicts import NO_EFFECT, ONLY_FOR_A_LORA, ONLY_FOR_A_WHOLE_MODEL, REFUSED

CHUNK = 75  # Tokens.


@dataclass(frozen=True)
class Translation:
    script: str
    config: Config
    flags: list[str]  # One-off requests, which do not belong in a config.
    launcher: list[str]  # The arguments of `accelerate launch`, if that is needed.


def _base_model(flags: Settings) -> Config:
    return {
        "pretrained_model_name_or_path": flags.text("pretrained_model_name_or_path"),
        "pretrained_vae_model_name_or_path": flags.text("vae"),
    }


def _steps(flags: Settings) -> Config:
    config: Config = {"gradient_accumulation_steps": flags.number("gradient_accumulation_steps", int)}
    if epochs := flags.number("max_train_epochs", int):
        flags.ignore(["max_train_steps"], "max_train_epochs overrides it; in kohya too")
        config["num_train_epochs"] = epochs
    else:
        config["max_train_steps"] = flags.number("max_train_steps", int)
    return config | {"pad_buckets": True, "seed": flags.number("seed", int)}


def _tokens(flags: Settings) -> Config:
    length = flags.number("max_token_length", int) or CHUNK
    return {
        "tokenize_like_comfyui": True,
        "keep_backslashes": True,
        "max_token_length": length,
        "merge_token_chunks": length > CHUNK or None,
    }


def _what_is_trained(flags: Settings, optimizer: Config, *, trains_adapter: bool) -> Config:
    if trains_adapter:
        flags.ignore(ONLY_FOR_A_WHOLE_MODEL.split(), f"only {FULL_SCRIPT} reads it")
        return lora_and_rates(flags, optimizer)
    flags.ignore(ONLY_FOR_A_LORA.split(), f"only {LORA_SCRIPT} reads it")
    return whole_model_and_rates(flags, optimizer)


def _our_script(config: Config, *, trains_adapter: bool) -> str:
    if trains_adapter:
        return "train_sdxl_lora.py"
    return "train_sdxl_dreambooth.py" if config.get("train_full_unet") else "train_sdxl.py"


def translate(recipe: Recipe, report: Report) -> Translation:
    """Every setting ends up in the report. If that has problems, the result is of no use."""
    flags = Settings(recipe.values, report, recipe.label, defaults=DEFAULTS)
    for reason, names in NO_EFFECT.items():
        flags.ignore(names.split(), reason)
    flags.refuse_if_on(REFUSED)
    launch = read_launcher(recipe.launcher, report)
    trains_adapter = recipe.script == LORA_SCRIPT
    if not trains_adapter:
        flags.drop("prior_loss_weight", f"only {LORA_SCRIPT} reads it")

    config = _base_model(flags) | output_options(flags) | data_options(flags, recipe.datasets)
    optimizer = optimizer_options(flags)
    config |= _what_is_trained(flags, optimizer, trains_adapter=trains_adapter) | optimizer
    config |= schedule_options(flags, config, launch.processes)
    config |= loss_options(flags) | _steps(flags) | _tokens(flags)
    config |= memory_options(flags, config, launch.processes, trains_adapter=trains_adapter)
    config |= validation_options(flags, holds_out_images=bool(config.get("validation_split")))
    config = {name: value for name, value in config.items() if value not in (None, [])}
    one_off = ["--dry_run"] if flags.switch("debug_dataset") else []

    check_config(config, report)
    report.close()
    return Translation(_our_script(config, trains_adapter=trains_adapter), config, one_off, launch.arguments)
