"""The network modules that come with sd-scripts: `networks.lora`, `networks.loha` and `networks.lokr`."""

from collections.abc import Mapping

from .blocks import BLOCKS, SIDES, WITH_ATTENTION, WITH_CONVOLUTIONS, WITH_LINEAR_LAYERS, for_each_block, rate_factors
from .settings import Config, Settings

LARGE_CONVOLUTIONS = r"\.conv[12]?$"
BLOCK_SIZES = ["block_alphas", "conv_block_dims", "conv_block_alphas"]
OF_LYCORIS = ["algo", "preset", "factor", "dora_wd", "use_tucker", "use_cp", "train_norm", "bypass_mode"]


def convolution_options(rank: int | None, alpha: float | None) -> Config:
    """With a rank of 0, the resnets' other layers are still adapted."""
    if not rank:
        return {"lora_targets": "convolutions", "exclude_pattern": [LARGE_CONVOLUTIONS]}
    return {"lora_targets": "convolutions", "conv_rank": rank, "conv_alpha": alpha or rank}


def lokr_factor(arguments: Settings) -> int | None:
    factor = arguments.number("factor", int) or 0
    return factor if factor > 0 else None  # -1 asks for the most even split, as our default does.


def _targets(arguments: Settings, rank_by_block: int = 0) -> Config:
    """`rank_by_block` stands in for `conv_dim` if each block has a rank for its convolutions."""
    if not (arguments.is_given("conv_dim") or rank_by_block):
        arguments.ignore(["conv_alpha"], "without conv_dim")
        return {"lora_targets": "feedforward"}
    rank = arguments.number("conv_dim", int) or rank_by_block
    alpha = arguments.number("conv_alpha") if arguments.is_given("conv_alpha") else 1.0
    return convolution_options(rank, alpha)


def _add_sizes(
    config: Config, layers: Mapping[int, str], ranks: list[float], alphas: list[float], usual: tuple[int, float]
) -> None:
    """Add patterns for the blocks whose rank and alpha are not the usual ones. `layers` has each block's pattern."""
    for index, pattern in layers.items():
        rank = ranks[index] if ranks else usual[0]
        alpha = alphas[index] if alphas else usual[1]
        if rank == 0:
            config["exclude_pattern"].append(pattern)
        elif (rank, alpha) != usual:
            config["rank_pattern"].append(f"{pattern}={rank}")
            config["alpha_pattern"].append(f"{pattern}={alpha or rank:g}")


def _by_block(arguments: Settings, config: Config) -> Config:
    """Ranks, alphas and rates for each block. A block with a rank or a rate of 0 is left out."""
    factors = rate_factors(arguments)
    linear = WITH_LINEAR_LAYERS if config["lora_targets"] == "convolutions" else WITH_ATTENTION
    large = WITH_CONVOLUTIONS if "conv_rank" in config else ()
    patterns: Config = {"rank_pattern": [], "alpha_pattern": [], "lr_pattern": []}
    patterns["exclude_pattern"] = list(config.get("exclude_pattern", []))

    linear_only = f"({{}})(?!.*{LARGE_CONVOLUTIONS})" if large else "{}"
    layers = {index: linear_only.format(BLOCKS[index]) for index in linear if factors[index]}
    ranks = for_each_block(arguments, "block_dims", int)
    alphas = for_each_block(arguments, "block_alphas")
    _add_sizes(patterns, layers, ranks, alphas, (config["rank"], config["lora_alpha"]))

    if arguments.is_given("conv_block_dims"):
        layers = {index: f"({BLOCKS[index]}).*{LARGE_CONVOLUTIONS}" for index in large if factors[index]}
        ranks = for_each_block(arguments, "conv_block_dims", int)
        alphas = for_each_block(arguments, "conv_block_alphas")
        _add_sizes(patterns, layers, ranks, alphas, (config["conv_rank"], config["conv_alpha"]))
    arguments.ignore(["conv_block_alphas"], "without conv_block_dims; in kohya too")

    for index in sorted({*linear, *large}):
        if factors[index] == 0:
            patterns["exclude_pattern"].append(BLOCKS[index])
        elif factors[index] != 1:
            patterns["lr_pattern"].append(f"{BLOCKS[index]}={factors[index]:.6g}")
    return patterns


def lora_options(flags: Settings, arguments: Settings, config: Config) -> Config:
    """`config` has the rank and alpha."""
    arguments.ignore(OF_LYCORIS, "networks.lora does not read LyCORIS' arguments")
    arguments.ignore(["dropout"], "networks.lora reads --network_dropout instead")
    config = config | {"network_dropout": flags.number("network_dropout") or None}
    if not any(arguments.is_given(name) for name in ("block_dims", *SIDES)):
        reason = "kohya reads it only beside block_dims or a down_, mid_ or up_lr_weight"
        arguments.ignore([*BLOCK_SIZES, "block_lr_zero_threshold"], reason)
        return config | _targets(arguments)
    config |= _targets(arguments, config["rank"] if arguments.is_given("conv_block_dims") else 0)
    return config | _by_block(arguments, config)


def loha_or_lokr_options(kind: str, flags: Settings, arguments: Settings, config: Config) -> Config:
    """Their layers start and compute as LyCORIS' do, and lie where those of `networks.lora` would."""
    config = config | {"adapter_type": kind} | _targets(arguments)
    if kind == "lokr":
        config["lokr_factor"] = lokr_factor(arguments)
    arguments.ignore(["factor"], "only for LoKr")
    if "conv_rank" in config:
        arguments.refuse_if_on({"use_tucker": "convolutions are adapted whole here"})
    arguments.ignore(["use_tucker"], "without conv_dim")
    arguments.ignore(["verbose"], "logging")
    for settings, name in ((flags, "network_dropout"), (arguments, "dropout")):
        settings.ignore([name], "kohya's LoHa and LoKr do not apply it")
    if config["rank_dropout"]:
        flags.report.note("kohya's rank dropout scales up the rows that it keeps; here, as in LyCORIS, it does not.")
    return config
