"""The network module `lycoris.kohya`."""

from typing import NamedTuple

from .kohya_networks import convolution_options, lokr_factor
from .settings import Config, Settings


class Preset(NamedTuple):
    targets: str
    has_large_convolutions: bool
    has_text_encoders: bool


WHOLE_FACTOR = 100_000  # A LoKr rank that no factor reaches.
LARGEST_CONVOLUTION = 2560  # Channels. A LoKr of half that rank leaves every convolution's second factor whole.
ALGORITHMS = {"lora": "lora", "locon": "lora", "loha": "loha", "lokr": "lokr"}
PRESETS = {
    "full": Preset("convolutions", True, True),
    "full-lin": Preset("convolutions", False, True),
    "attn-mlp": Preset("feedforward", False, True),
    "attn-only": Preset("attention", False, True),
    "unet-only": Preset("convolutions", True, False),
    "unet-transformer-only": Preset("feedforward", False, False),
}
TUCKER = dict.fromkeys(("use_tucker", "use_cp", "use_conv_cp"), "convolutions are adapted whole here")
REFUSED = {
    "use_scalar": "one factor starts at 0 here, in place of a learnt scalar",
    "rank_dropout_scale": "the rows that are kept are not scaled up here",
    "train_norm": "norm layers stay frozen here",
    "rs_lora": "multiply the alpha by the root of the rank, and give that as --network_alpha N",
}
REFUSED_FOR_LOKR = {
    "unbalanced_factorization": "inputs and outputs are split in the same way here",
    "decompose_both": "a lower factor also makes the first factor small",
}
OF_OTHER_ALGORITHMS = ["block_size", "constraint", "constrain", "rescaled", "train_on_input"]


def _targets(arguments: Settings, preset: Preset, config: Config) -> Config:
    arguments.ignore(["conv_dim", "conv_alpha"], "no 3x3 convolution is adapted")
    if preset.targets != "convolutions":
        return {"lora_targets": preset.targets}
    if not preset.has_large_convolutions:
        return convolution_options(0, None)
    rank = arguments.number("conv_dim", int) if arguments.is_given("conv_dim") else config["rank"]
    alpha = arguments.number("conv_alpha") if rank else None
    return convolution_options(rank, alpha or config["lora_alpha"])


def _lokr(arguments: Settings, config: Config) -> Config:
    arguments.refuse_if_on(REFUSED_FOR_LOKR)
    own: Config = {"lokr_factor": lokr_factor(arguments)}
    if arguments.switch("full_matrix"):
        own |= {name: WHOLE_FACTOR for name in ("rank", "conv_rank") if name in config}
    return own


def _check_tucker(arguments: Settings, config: Config) -> None:
    rank = config.get("conv_rank", 0)
    are_whole = config["adapter_type"] == "lokr" and rank >= LARGEST_CONVOLUTION / 2
    if rank and not are_whole:
        arguments.refuse_if_on(TUCKER)
        if arguments.is_given("disable_conv_cp") and not arguments.is_on("disable_conv_cp"):
            arguments.refuse("disable_conv_cp", f"when off, it is not supported; {TUCKER['use_tucker']}")
    arguments.ignore([*TUCKER, "disable_conv_cp"], "no convolution gets a Tucker decomposition")


def _uses_dora(arguments: Settings, kind: str) -> bool:
    arguments.ignore(["wd_on_output"], "without dora_wd")
    if not arguments.switch("dora_wd"):
        return False
    if kind != "lora":
        arguments.refuse("dora_wd", "supported only with algo=lora or locon")
        return False
    if arguments.is_given("wd_on_output") and not arguments.switch("wd_on_output"):
        arguments.refuse("wd_on_output", "when off, it is not supported; DoRA learns each output's magnitude here")
    for name in ("rank_dropout", "module_dropout"):
        if arguments.is_on(name):
            arguments.refuse(name, "not supported with DoRA, since it would change the norm that DoRA divides by")
    arguments.report.note("peft's DoRA takes the weight's norm as a constant; LyCORIS differentiates it.")
    return True


def _input_dropout(flags: Settings, arguments: Settings, kind: str) -> float | None:
    reason = "LyCORIS applies it only to a LoRA in bypass_mode"
    arguments.ignore(["dropout"], reason)
    flags.ignore(["network_dropout"], reason)
    arguments.ignore(["bypass_mode"], "another way to compute the same")
    if kind == "lora" and arguments.switch("bypass_mode"):
        return arguments.number("dropout") or flags.number("network_dropout") or None
    return None


def lycoris_options(flags: Settings, arguments: Settings, config: Config) -> Config:
    """`config` has the rank and alpha."""
    arguments.refuse_if_on(REFUSED)
    arguments.ignore(OF_OTHER_ALGORITHMS, "only for another algo")
    arguments.ignore(["factor", "full_matrix", *REFUSED_FOR_LOKR], "only for LoKr")
    algorithm = (arguments.text("algo") or "lora").lower()
    if algorithm not in ALGORITHMS:
        arguments.refuse("algo", f"{algorithm} is not supported; lora, locon, loha and lokr are")
    name = arguments.text("preset") or "full"
    if name not in PRESETS:
        arguments.refuse("preset", f"{name} is not supported; {', '.join(PRESETS)} are, and target_pattern in a config")
    kind = ALGORITHMS.get(algorithm, "lora")
    preset = PRESETS.get(name, PRESETS["full"])

    config = config | {"adapter_type": kind} | _targets(arguments, preset, config)
    if kind == "lokr":
        config |= _lokr(arguments, config)
    _check_tucker(arguments, config)
    if _uses_dora(arguments, kind):
        config |= {"use_dora": True, "rank_dropout": None, "module_dropout": None}  # Any that is on has been refused.
    config["lora_dropout"] = _input_dropout(flags, arguments, kind)
    if kind == "lora" and (config["rank_dropout"] or config["lora_dropout"]):
        flags.report.note("LyCORIS drops a LoRA's outputs; here it is its ranks, or its inputs.")
    if not preset.has_text_encoders:
        config["train_text_encoder"] = False
    return config
