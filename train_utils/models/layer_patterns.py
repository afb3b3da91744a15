"""Which layers get an adapter, and at which rank, by the options' patterns."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from ..console import warn
from ..errors import TrainingError
from ..options.adapter import LayerOptions
from ..options.pairs import compiled, numbers_by_pattern

ADAPTED_COMPONENTS = ("unet", "text_encoder", "text_encoder_2")
PATTERN_OPTIONS = ("target_pattern", "exclude_pattern", "rank_pattern", "alpha_pattern")

_UNET_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_UNET_FEEDFORWARD = (*_UNET_ATTENTION, "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out")
UNET_TARGETS = {
    "attention": _UNET_ATTENTION,
    "feedforward": _UNET_FEEDFORWARD,
    "convolutions": (*_UNET_FEEDFORWARD, "conv1", "conv2", "conv_shortcut", "time_emb_proj", "conv"),
}
_TEXT_ATTENTION = ("q_proj", "k_proj", "v_proj", "out_proj")
TEXT_TARGETS = {
    "attention": _TEXT_ATTENTION,
    "feedforward": (*_TEXT_ATTENTION, "fc1", "fc2"),
    "convolutions": (*_TEXT_ATTENTION, "fc1", "fc2"),
}


def pattern_name(name: str) -> str:
    """What patterns see of a module or weight: from its component on, whatever transformers' version."""
    return name.removeprefix("text_encoders.").replace("text_model.", "")


def adaptable_layers(model: nn.Module) -> dict[str, Any]:
    found = {}
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inner and isinstance(module, BaseTunerLayer | nn.Linear | nn.Conv2d):
            found[name] = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
            inner.update(module.modules())
    return found


def _by_value(values: Mapping[str, Any], usual: Any) -> dict[str, Any]:
    """As peft's patterns. It tries each of them on each layer, so there is only one for each value."""
    names = defaultdict(list)
    for name, value in values.items():
        names[value].append(re.escape(name))
    return {"|".join(own): value for value, own in names.items() if value != usual}


def _targets(component: str, layers: Mapping[str, Any], config: Any, opts: LayerOptions) -> list[str]:
    def matches(option: str, name: str) -> bool:
        return any(each.search(pattern_name(f"{component}.{name}")) for each in compiled(option, getattr(opts, option)))

    def is_in_config(name: str) -> bool:
        if isinstance(own := config.target_modules, str):
            return re.fullmatch(own, name) is not None
        return any(f".{name}".endswith(f".{ending}") for ending in own)

    wanted = (
        name for name in layers if (matches("target_pattern", name) if opts.target_pattern else is_in_config(name))
    )
    return [name for name in wanted if not matches("exclude_pattern", name)]


def config_for_layers(component: str, model: nn.Module, config: Any, opts: LayerOptions) -> Any:
    """A copy of `config` with the options' targets, ranks and alphas, or None if they leave this component out."""
    config, layers = copy.deepcopy(config), adaptable_layers(model)
    has_ranks = opts.conv_rank or opts.conv_alpha or opts.rank_pattern or opts.alpha_pattern
    if not (has_ranks or opts.target_pattern or opts.exclude_pattern):
        return config
    if not (targets := _targets(component, layers, config, opts)):
        return None
    config.target_modules = set(targets)
    if not has_ranks:
        return config
    usual_alpha = getattr(config, "lora_alpha", None) or getattr(config, "alpha", None)
    if usual_alpha is None or getattr(config, "rank_pattern", True) or getattr(config, "alpha_pattern", True):
        raise TrainingError(f"the script's {type(config).__name__} cannot take ranks or alphas by layer from flags")
    rank_pairs = numbers_by_pattern("rank_pattern", opts.rank_pattern, int)
    alpha_pairs = numbers_by_pattern("alpha_pattern", opts.alpha_pattern)
    ranks, alphas = {}, {}
    for name in targets:
        seen, is_conv = pattern_name(f"{component}.{name}"), getattr(layers[name], "kernel_size", (1, 1)) != (1, 1)
        conv_rank, conv_alpha = (opts.conv_rank, opts.conv_alpha) if is_conv else (None, None)
        ranks[name] = next((rank for each, rank in rank_pairs if each.search(seen)), conv_rank or config.r)
        in_proportion = usual_alpha * ranks[name] / config.r
        alphas[name] = next((alpha for each, alpha in alpha_pairs if each.search(seen)), conv_alpha or in_proportion)
    config.rank_pattern, config.alpha_pattern = _by_value(ranks, config.r), _by_value(alphas, usual_alpha)
    return config


def check_patterns(opts: LayerOptions, skeleton: Callable[[str], nn.Module], *, is_strict: bool = False) -> None:
    """Before any weights load: a pattern that matches no layer is mistyped.

    Unless `is_strict`, only --target_pattern stops the run. That is for a run that has already begun with the pattern,
    and for a trial on the pocket model, which lacks some of SDXL's layers.
    """
    if not any(getattr(opts, option) for option in PATTERN_OPTIONS):
        return
    names = [pattern_name(f"{part}.{name}") for part in ADAPTED_COMPONENTS for name in adaptable_layers(skeleton(part))]
    for option in PATTERN_OPTIONS:
        for value in getattr(opts, option):
            pattern = value.rpartition("=")[0] if option in PATTERN_OPTIONS[2:] else value
            if not any(map(re.compile(pattern).search, names)):
                example = next(name for name in names if name.endswith("to_k"))
                message = f"--{option} {pattern} matches no layer of this model, whose names are like {example}"
                if is_strict or option == "target_pattern":
                    raise TrainingError(message, on_every_rank=True)
                warn(message)
