"""`networks.lora` and LyCORIS, as our adapter options."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...formats.header import Header
from .blocks import BLOCKS, WITH_ATTENTION, WITH_CONVOLUTIONS, WITH_LINEAR_LAYERS, for_each_block, rate_factors
from .settings import Settings
from .verdicts import OVERRIDDEN

Config = dict[str, Any]

LARGE_CONVOLUTIONS = r"\.conv[12]?$"
WHOLE_FACTOR = 100_000  # A LoKr rank that no factor reaches.
ALGORITHMS = {"lora": "lora", "locon": "lora", "loha": "loha", "lokr": "lokr"}
PRESETS = {  # Of LyCORIS: the targets, whether those include 3x3 convolutions, and the text encoders.
    "full": ("convolutions", True, True),
    "full-lin": ("convolutions", False, True),
    "attn-mlp": ("feedforward", False, True),
    "attn-only": ("attention", False, True),
    "unet-only": ("convolutions", True, False),
    "unet-transformer-only": ("feedforward", False, False),
}
LYCORIS_REFUSED = {
    **dict.fromkeys(("use_tucker", "use_cp", "use_conv_cp"), "drop it: convolutions are adapted whole"),
    **dict.fromkeys(("use_scalar", "unbalanced_factorization", "rank_dropout_scale", "train_norm"), "drop it"),
    "decompose_both": "a lower factor also makes the first factor small",
    "rs_lora": "multiply --network_alpha by the root of --network_dim instead",
}


def _convolutions(rank: int | None, alpha: float | None) -> Config:
    """With a rank of 0, the resnets' other layers are still adapted."""
    own = {"conv_rank": rank, "conv_alpha": alpha or rank} if rank else {"exclude_pattern": [LARGE_CONVOLUTIONS]}
    return {"lora_targets": "convolutions", **own}


def _ranks_by_block(arguments: Settings, prefix: str, rank: int, alpha: float, layers: Mapping[int, str]) -> Config:
    """`layers` has a pattern for each block. Those with a rank of 0 are left out."""
    ranks = for_each_block(arguments, f"{prefix}block_dims", int) or [rank] * len(BLOCKS)
    alphas = for_each_block(arguments, f"{prefix}block_alphas") or [alpha] * len(BLOCKS)
    differing = [index for index in layers if ranks[index] and (ranks[index], alphas[index]) != (rank, alpha)]
    return {
        "exclude_pattern": [layers[index] for index in layers if not ranks[index]],
        "rank_pattern": [f"{layers[index]}={ranks[index]}" for index in differing],
        "alpha_pattern": [f"{layers[index]}={alphas[index] or ranks[index]:g}" for index in differing],
    }


def _by_block(arguments: Settings, config: Config) -> Config:
    """A block with a rate of 0 is left out."""
    factors, has_resnets = rate_factors(arguments), config["lora_targets"] == "convolutions"
    linear = WITH_LINEAR_LAYERS if has_resnets else WITH_ATTENTION
    large = WITH_CONVOLUTIONS if "conv_rank" in config else ()
    blocks, not_large = sorted({*linear, *large}), f"({{}})(?!.*{LARGE_CONVOLUTIONS})" if large else "{}"
    own = {index: not_large.format(BLOCKS[index]) for index in linear if factors[index]}
    parts = [config, _ranks_by_block(arguments, "", config["rank"], config["lora_alpha"], own)]
    if large:
        own = {index: f"({BLOCKS[index]}).*{LARGE_CONVOLUTIONS}" for index in large if factors[index]}
        parts.append(_ranks_by_block(arguments, "conv_", config["conv_rank"], config["conv_alpha"], own))
    parts.append({"exclude_pattern": [BLOCKS[index] for index in blocks if not factors[index]]})
    names = ("exclude_pattern", "rank_pattern", "alpha_pattern")
    rates = [f"{BLOCKS[index]}={factors[index]:.6g}" for index in blocks if factors[index] not in (0, 1)]
    return {name: [each for part in parts for each in part.get(name, [])] for name in names} | {"lr_pattern": rates}


def _kohyas_lora(flags: Settings, arguments: Settings, config: Config) -> Config:
    config = {**config, "lora_targets": "feedforward", "network_dropout": flags.number("network_dropout") or None}
    if arguments.is_given("conv_dim") or arguments.is_given("conv_block_dims"):
        rank = arguments.number("conv_dim", int) or arguments.is_given("conv_block_dims") * config["rank"]
        config |= _convolutions(rank, arguments.number("conv_alpha") if arguments.is_given("conv_alpha") else 1.0)
    return config | _by_block(arguments, config)


def _lycoris(flags: Settings, arguments: Settings, config: Config) -> Config:
    arguments.refuse_if_on(LYCORIS_REFUSED)
    algorithm, preset = (arguments.text("algo") or "lora").lower(), arguments.text("preset") or "full"
    if algorithm not in ALGORITHMS:
        arguments.refuse("algo", f"{algorithm} is not supported; lora, locon, loha and lokr are")
    if preset not in PRESETS:
        arguments.refuse("preset", f"{preset} is not supported; {', '.join(PRESETS)} are, and --target_pattern later")
    kind, (targets, has_large, has_text) = ALGORITHMS.get(algorithm, "lora"), PRESETS.get(preset, PRESETS["full"])
    config = {**config, "adapter_type": kind, "lora_targets": targets, "use_dora": arguments.switch("dora_wd") or None}
    if targets == "convolutions":
        rank = has_large and (arguments.number("conv_dim", int) if arguments.is_given("conv_dim") else config["rank"])
        config |= _convolutions(rank, (arguments.number("conv_alpha") if rank else None) or config["lora_alpha"])
    if kind == "lokr":
        config["lokr_factor"] = max(0, arguments.number("factor", int) or 0) or None
        if arguments.switch("full_matrix"):
            config |= dict.fromkeys(config.keys() & {"rank", "conv_rank"}, WHOLE_FACTOR)
    if config["use_dora"]:
        if kind != "lora" or (arguments.is_given("wd_on_output") and not arguments.switch("wd_on_output")):
            arguments.refuse("dora_wd", "supported only with algo=lora and wd_on_output=True")
            config["use_dora"] = None
        flags.report.notes.append("peft's DoRA takes the weight's norm as a constant; LyCORIS differentiates it.")
    if kind == "lora" and arguments.switch("bypass_mode"):  # Only then does LyCORIS apply it.
        config["lora_dropout"] = arguments.number("dropout") or flags.number("network_dropout") or None
    if kind == "lora" and (arguments.number("rank_dropout") or config.get("lora_dropout")):
        flags.report.notes.append("LyCORIS drops a LoRA's outputs; here it is its ranks, or its inputs.")
    known = "dropout bypass_mode conv_dim conv_alpha factor full_matrix wd_on_output train_t5xxl block_size constraint"
    known += (
        " rescaled disable_conv_cp"
        + " loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio" * (kind != "lora")
    )
    arguments.ignore(known.split(), OVERRIDDEN)
    return config | ({} if has_text else {"train_text_encoder": False})


def _lora_plus(arguments: Settings, config: Config) -> Config:
    shared = arguments.number("loraplus_lr_ratio")
    unet, text = (arguments.number(f"loraplus_{part}_lr_ratio") or shared for part in ("unet", "text_encoder"))
    if unet == text or not config["train_text_encoder"]:
        return {"loraplus_lr_ratio": unet}
    own = [f"^{part}.*lora_B={ratio:g}" for part, ratio in (("unet", unet), ("text_encoder", text)) if ratio]
    return {"lr_pattern": config.get("lr_pattern", []) + own}


SET_BY_THE_FILE = (
    *("rank", "conv_rank", "rank_pattern", "lora_alpha", "conv_alpha", "alpha_pattern"),
    *("lora_targets", "target_pattern", "exclude_pattern", "lokr_factor"),
)


def _continued(flags: Settings, config: Config) -> Config:
    """Here the file decides on ranks, alphas and layers. In kohya the flags do, unless --dim_from_weights is set."""
    follows_file, path = flags.switch("dim_from_weights"), Path(config["init_lora"]).expanduser()
    if not follows_file:
        flags.report.notes.append(
            "A continued LoRA keeps its file's ranks, alphas and layers, as with --dim_from_weights."
        )
    if not (path.is_file() and path.suffix.lower() == ".safetensors"):
        flags.report.notes.append(f"{path} is not here to compare; set train_text_encoder to whether it adapts those.")
        return {}
    header = Header(path)
    has_text = any(name.startswith("lora_te") for name in header.shapes)
    if has_text and not config["train_text_encoder"]:
        flags.refuse("network_weights", "it adapts the text encoders, which cannot be left out here; train them too")
    has_large = any(shape[-1] == 3 and len(shape) == 4 for shape in header.shapes.values() if shape)
    differences = [
        f"--{theirs} {stored}"
        for ours, theirs in (("rank", "network_dim"), ("lora_alpha", "network_alpha"))
        if re.fullmatch(r"\d+(\.\d+)?", stored := header.metadata.get(f"ss_{theirs}", ""))
        and float(stored) != config[ours]
    ]
    if config.get("adapter_type", "lora") == "lora" and not follows_file:
        differences += [f"{'a' if has_large else 'no'} conv_dim"] * (has_large != ("conv_rank" in config))
        if differences:
            flags.refuse("network_weights", f"it has {' and '.join(differences)}; give the same, or --dim_from_weights")
    return {"train_text_encoder": config["train_text_encoder"] and has_text} if follows_file else {}


def adapter_options(flags: Settings, *, trains_unet: bool, trains_text: bool) -> Config:
    arguments = Settings(flags.pairs("network_args"), flags.report, "{} in --network_args")
    rank = flags.number("network_dim", int) or 4
    config: Config = {
        "rank": rank,
        "lora_alpha": flags.number("network_alpha") or rank,
        "adapter_init": "kohya",
        "train_text_encoder": trains_text,
        "init_lora": flags.text("network_weights"),
        "scale_weight_norms": flags.number("scale_weight_norms") or None,
        **{name: arguments.number(name) or None for name in ("rank_dropout", "module_dropout")},
    }
    module = flags.text("network_module") or "networks.lora"
    if module not in ("networks.lora", "lycoris.kohya"):
        flags.refuse("network_module", f"{module} is not supported; networks.lora and lycoris.kohya are")
        return config
    config = (_kohyas_lora if module == "networks.lora" else _lycoris)(flags, arguments, config)
    if config["init_lora"]:
        config |= _continued(flags, config)
        if flags.switch("dim_from_weights"):  # The run would refuse values that the file contradicts.
            config = {name: value for name, value in config.items() if name not in SET_BY_THE_FILE}
    if config.get("adapter_type", "lora") == "lora":
        config |= _lora_plus(arguments, config)
    if not trains_unet:
        config["exclude_pattern"] = [*config.get("exclude_pattern", []), "^unet"]
    if module == "networks.lora":
        arguments.ignore(list(arguments.unread), "networks.lora does not use them either")
    for name in list(arguments.unread):
        arguments.refuse(name, "not known here; drop it")
    return config
