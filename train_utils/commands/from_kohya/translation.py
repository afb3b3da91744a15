"""A whole recipe, as a config for one of our scripts."""

from dataclasses import dataclass
from typing import Any

from ...errors import TrainingError
from ...options import AdapterOptions
from ...options.specs import specs_of
from .blocks import BLOCKS, for_each_block
from .command import Recipe
from .datasets import data_options
from .network import adapter_options
from .optimizer import optimizer_options, rate_options, schedule_options
from .output import output_options, sample_options
from .settings import Settings
from .verdicts import NO_EFFECT, OVERRIDDEN, REFUSED

Config = dict[str, Any]


@dataclass(frozen=True)
class Translation:
    script: str
    config: Config
    flags: list[str]  # One-off requests, which do not belong in a config.


def _model(flags: Settings) -> Config:
    is_v, ends_in_noise = flags.switch("v_parameterization"), flags.switch("zero_terminal_snr")
    for name in ("zero_terminal_snr", "scale_v_pred_loss_like_noise_pred") if not is_v else ():
        if flags.switch(name):
            flags.refuse(name, "needs --v_parameterization and a v-prediction model; drop it for any other")
    if ends_in_noise and (flags.number("min_snr_gamma") or flags.switch("debiased_estimation_loss")):
        flags.report.notes.append("Loss weights follow the zero-SNR schedule here; kohya's follow the one before it.")
    is_fp8 = flags.switch("fp8_base") | flags.switch("fp8_base_unet")
    if is_fp8:
        flags.report.notes.append(
            "fp8 weights get a scale for each row here, which rounds less than kohya's plain cast."
        )
    return {
        "pretrained_model_name_or_path": flags.text("pretrained_model_name_or_path"),
        "pretrained_vae_model_name_or_path": flags.text("vae"),
        "prediction_type": "v_prediction" if is_v else None,
        "zero_terminal_snr": ends_in_noise or None,
        "mixed_precision": flags.text("mixed_precision"),
        "full_bf16": flags.switch("full_bf16") or None,
        "frozen_dtype": "fp8" if is_fp8 else None,
        "compile": flags.switch("torch_compile") or None,
    }


def _loss(flags: Settings) -> Config:
    """kohya's names, where the meaning is the same. A setting is read only where kohya reads it."""
    config: Config = {"snr_gamma": flags.number("min_snr_gamma")}
    config |= {name: flags.number(name) for name in ("noise_offset", "ip_noise_gamma", "v_pred_like_loss")}
    config |= {name: flags.switch(name) for name in ("debiased_estimation_loss", "scale_v_pred_loss_like_noise_pred")}
    for name in (name for name in ("noise_offset", "ip_noise_gamma") if config[name]):
        config[f"{name}_random_strength"] = flags.switch(f"{name}_random_strength")
    if config["noise_offset"]:
        config["adaptive_noise_scale"] = flags.number("adaptive_noise_scale")
    if (kind := flags.text("loss_type")) != "l2":
        config["loss_type"] = kind
    if kind in ("huber", "smooth_l1"):
        config |= {"huber_schedule": flags.text("huber_schedule"), "huber_c": flags.number("huber_c")}
        config["huber_scale"] = config["huber_schedule"] != "snr" and flags.number("huber_scale")
    first, end = flags.number("min_timestep", int), flags.number("max_timestep", int)
    config |= {"min_timestep": first, "max_timestep": end + 1 if end and end == first else end != 1000 and end}
    config = {name: value for name, value in config.items() if value}
    if levels := flags.number("multires_noise_iterations", int):
        config |= {
            "multires_noise_iterations": levels,
            "multires_noise_discount": flags.number("multires_noise_discount"),
        }
    return config


def _steps(flags: Settings) -> Config:
    epochs, tokens = flags.number("max_train_epochs", int), flags.number("max_token_length", int) or 75
    config = {
        "gradient_accumulation_steps": flags.number("gradient_accumulation_steps", int),
        **({"num_train_epochs": epochs} if epochs else {"max_train_steps": flags.number("max_train_steps", int)}),
        "pad_buckets": True,
        "seed": flags.number("seed", int),
        "tokenize_like_comfyui": True,
        "keep_backslashes": True,
        "max_token_length": tokens,
        "merge_token_chunks": tokens > 75 or None,
    }
    if flags.switch("fused_backward_pass"):
        config |= {"fused_backward": True, "max_grad_norm": 0.0}
        if flags.number("max_grad_norm"):
            flags.report.notes.append("With a fused backward pass kohya clips each weight's gradient; here none is.")
    return config


def _first_given(flags: Settings, *names: str) -> float:
    """For a list, its first, which is all that networks.lora and LyCORIS read."""
    return next((values[0] for name in names if (values := flags.rates(name))), 0.0)


def _adapter(flags: Settings, optimizer: Config) -> Config:
    unet = 0.0 if flags.switch("network_train_text_encoder_only") else _first_given(flags, "unet_lr", "learning_rate")
    names = [(f"text_encoder_lr{number}", "text_encoder_lr", "learning_rate") for number in (1, 2)]
    texts = [] if flags.switch("network_train_unet_only") else [_first_given(flags, *own) for own in names]
    if texts and len(set(flags.rates("text_encoder_lr"))) > 1:
        flags.report.notes.append(
            "kohya gives both encoders the first --text_encoder_lr; text_encoder_2_lr sets another."
        )
    if not (unet or any(texts)):
        flags.refuse("learning_rate", "every rate is 0 or its model is left out, so nothing would be trained")
    config = adapter_options(flags, trains_unet=bool(unet), trains_text=any(texts))
    return config | rate_options(flags, optimizer | config, unet, texts * config["train_text_encoder"])


def _whole_model(flags: Settings, optimizer: Config) -> Config:
    rate, trains_text = _first_given(flags, "learning_rate"), flags.switch("train_text_encoder")
    texts = [_first_given(flags, f"learning_rate_te{number}", "learning_rate") for number in (1, 2) if trains_text]
    config: Config = {"output_single_file": not (flags.text("save_model_as") or "").startswith("diffusers")}
    if rates := for_each_block(flags, "block_lr"):
        rate = max(rates)
        config["lr_pattern"] = [f"{BLOCKS[i]}={own / rate:.6g}" for i, own in enumerate(rates) if own != rate]
    if any(texts):  # train_sdxl_dreambooth.py trains them, and has defaults of its own.
        stated = dict(word.split("=", 1) for word in optimizer["optimizer_args"]).get("weight_decay")
        decay = Settings({"weight_decay": stated}, flags.report, "{} in --optimizer_args").number("weight_decay")
        decay = 0.01 * optimizer["optimizer"].lower().count("adamw") if decay is None else decay
        config |= {"train_full_unet": True, "train_text_encoder": True, "adam_weight_decay_text_encoder": decay}
        config |= {"adam_weight_decay": decay} if optimizer["optimizer"].startswith("adamw") else {}
    return config | rate_options(flags, optimizer, rate, texts * any(texts))


def _check(config: Config, problems: list[str]) -> None:
    """By the scripts' own rules, so that a config that is written also starts."""
    specs, accepted = specs_of(AdapterOptions), {}
    for name in (name for name in config if name in specs):
        try:
            accepted[name] = specs[name].convert(config[name])
        except TrainingError as error:
            problems.append(f"once translated, {error}")
    try:
        AdapterOptions(**accepted)
    except TrainingError as error:
        problems.append(f"once translated, {error}")


def translate(recipe: Recipe) -> Translation:
    """Every setting ends up in the report. If that has problems, the result is of no use."""
    flags = recipe.settings
    flags.refuse_if_on(REFUSED)
    try:
        data = data_options(flags)
    except TrainingError as error:
        flags.report.problems.append(str(error))
        data = {}
    optimizer = optimizer_options(flags)
    trained = (_adapter if recipe.trains_adapter else _whole_model)(flags, optimizer)
    schedule = schedule_options(flags, optimizer | trained, recipe.processes)
    config = (
        _model(flags) | output_options(flags) | data | trained | optimizer | schedule | _loss(flags) | _steps(flags)
    )
    config = {name: value for name, value in (config | sample_options(flags)).items() if value not in (None, [])}
    if "validation_prompt" not in config and "validation_split" not in config:
        config = {name: value for name, value in config.items() if not name.startswith("validation_")}
    one_off = ["--dry_run"] * flags.switch("debug_dataset")
    for reason, names in NO_EFFECT.items():
        flags.ignore(names.split(), reason)
    flags.ignore(list(flags.unread), OVERRIDDEN)
    _check(config, flags.report.problems)
    whole = "train_sdxl_dreambooth.py" if config.get("train_full_unet") else "train_sdxl.py"
    return Translation("train_sdxl_lora.py" if recipe.trains_adapter else whole, config, one_off)
