"""What kohya's network modules have in common, as our adapter options."""

import re
from collections.abc import Callable
from functools import partial

from ...files import check_path
from ...formats.header import Header
from .kohya_networks import loha_or_lokr_options, lora_options
from .lycoris import lycoris_options
from .recipe import LORA_PLUS
from .settings import Config, Settings

MODULES: dict[str, Callable[[Settings, Settings, Config], Config]] = {
    "networks.lora": lora_options,
    "networks.loha": partial(loha_or_lokr_options, "loha"),
    "networks.lokr": partial(loha_or_lokr_options, "lokr"),
    "lycoris.kohya": lycoris_options,
}
SET_BY_THE_FILE = """
    rank conv_rank rank_pattern lora_alpha conv_alpha alpha_pattern lora_targets target_pattern exclude_pattern
    lokr_factor
    """
WITHOUT_THE_UNET = "^unet"


def _lora_plus(arguments: Settings, config: Config) -> Config:
    if config.get("adapter_type", "lora") != "lora":
        arguments.refuse_if_on(dict.fromkeys(LORA_PLUS, "LoRA+ is only for a plain LoRA here"))
        return {}
    shared, unet, text = (arguments.number(name) for name in LORA_PLUS)
    unet = unet or shared
    text = text or shared
    if unet == text or not config["train_text_encoder"]:
        return {"loraplus_lr_ratio": unet}
    patterns = [f"^{part}.*lora_B={ratio:g}" for part, ratio in (("unet", unet), ("text_encoder", text)) if ratio]
    return {"lr_pattern": config.get("lr_pattern", []) + patterns}


def _differences(header: Header, config: Config) -> list[str]:
    """What a LoRA's file has in place of the recipe's sizes."""
    differences = []
    for ours, theirs in (("rank", "network_dim"), ("lora_alpha", "network_alpha")):
        stored = header.metadata.get(f"ss_{theirs}", "")
        if re.fullmatch(r"\d+(\.\d+)?", stored) and float(stored) != config[ours]:
            differences.append(f"--{theirs} {stored}")
    has_large_convolutions = any(len(shape) == 4 and shape[-1] == 3 for shape in header.shapes.values())
    if has_large_convolutions != ("conv_rank" in config):
        differences.append("a conv_dim" if has_large_convolutions else "no conv_dim")
    return differences


def _continued(flags: Settings, config: Config) -> Config:
    """Here the file decides on ranks, alphas and layers. In kohya the flags do, unless --dim_from_weights is set."""
    follows_file = flags.switch("dim_from_weights")
    if follows_file:  # The run would refuse values that the file contradicts.
        config = {name: value for name, value in config.items() if name not in SET_BY_THE_FILE.split()}
    else:
        flags.report.note("A continued LoRA keeps its file's ranks, alphas and layers, as with --dim_from_weights.")
    path = check_path("network_weights", config["init_lora"])
    if not (path.is_file() and path.suffix.lower() == ".safetensors"):
        flags.report.note(
            f"{path} is not here to compare. Put it there, and set train_text_encoder to whether it adapts those; or "
            "start afresh with --skip network_weights."
        )
        return config

    header = Header(path)
    has_text = any(name.startswith("lora_te") for name in header.shapes)
    if has_text and not config["train_text_encoder"]:
        flags.refuse("network_weights", "it adapts the text encoders, which cannot be left out here; train them too")
    if follows_file:
        return config | {"train_text_encoder": config["train_text_encoder"] and has_text}
    if config.get("adapter_type", "lora") == "lora" and (differences := _differences(header, config)):
        flags.refuse("network_weights", f"it has {' and '.join(differences)}; give the same, or --dim_from_weights")
    return config


def adapter_options(flags: Settings, *, trains_unet: bool, trains_text: bool) -> Config:
    rank = flags.number("network_dim", int) or 4
    config: Config = {
        "rank": rank,
        "lora_alpha": flags.number("network_alpha") or rank,
        "adapter_init": "kohya",
        "train_text_encoder": trains_text,
        "init_lora": flags.text("network_weights"),
        "scale_weight_norms": flags.number("scale_weight_norms") or None,
    }
    module = flags.text("network_module") or "networks.lora"
    if module not in MODULES:
        flags.refuse("network_module", f"{module} is not supported; {', '.join(MODULES)} are, the first by default")
        return config

    arguments = flags.arguments("network_args")
    for name in ("rank_dropout", "module_dropout"):
        config[name] = arguments.number(name) or None
    config = MODULES[module](flags, arguments, config)
    if config["init_lora"]:
        config = _continued(flags, config)
    flags.ignore(["dim_from_weights"], "without network_weights")
    config |= _lora_plus(arguments, config)
    if not trains_unet:
        config["exclude_pattern"] = [*config.get("exclude_pattern", []), WITHOUT_THE_UNET]
    return config
