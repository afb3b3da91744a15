"""Which layers get an adapter, and at which rank, by the options' patterns."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from ..adapters.stored import ADAPTED_COMPONENTS
from ..console import warn
from ..errors import TrainingError
from ..options.adapter import LayerOptions
from ..options.pairs import compiled, numbers_by_pattern
from ..private.peft_private import BaseTunerLayer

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
    """Return a module's or weight's name as patterns see it: from its component on, in any transformers version."""
    return name.removeprefix("text_encoders.").replace("text_model.", "")


def adaptable_layers(model: nn.Module) -> dict[str, Any]:
    """Return the linear and convolutional layers by name, each without its adapter and the layers inside that."""
    found = {}
    inner: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in inner and isinstance(module, BaseTunerLayer | nn.Linear | nn.Conv2d):
            found[name] = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
            inner.update(module.modules())
    return found


def _as_peft_patterns(values: Mapping[str, Any], usual: Any) -> dict[str, Any]:
    """Turn values by layer into peft's patterns: one for each value, since peft tries every one on every layer."""
    names_by_value = defaultdict(list)
    for name, value in values.items():
        names_by_value[value].append(re.escape(name))
    return {"|".join(names): value for value, names in names_by_value.items() if value != usual}


def _first_match(pairs: Iterable[tuple[re.Pattern[str], Any]], name: str, default: Any) -> Any:
    """Return the value of the first pattern that `name` matches."""
    return next((value for pattern, value in pairs if pattern.search(name)), default)


def _targets(component: str, layers: Mapping[str, Any], config: Any, opts: LayerOptions) -> list[str]:
    """Return the names of the layers that get an adapter."""

    def matches(option: str, name: str) -> bool:
        patterns = compiled(option, getattr(opts, option))
        return any(pattern.search(pattern_name(f"{component}.{name}")) for pattern in patterns)

    def is_wanted(name: str) -> bool:
        if opts.target_pattern:
            return matches("target_pattern", name)
        if isinstance(config.target_modules, str):
            return re.fullmatch(config.target_modules, name) is not None
        return any(f".{name}".endswith(f".{ending}") for ending in config.target_modules)

    return [name for name in layers if is_wanted(name) and not matches("exclude_pattern", name)]


def config_for_layers(component: str, model: nn.Module, config: Any, opts: LayerOptions) -> Any:
    """A copy of `config` with the options' targets, ranks and alphas, or None if they leave this component out."""
    config = copy.deepcopy(config)
    layers = adaptable_layers(model)
    has_ranks = opts.conv_rank or opts.conv_alpha or opts.rank_pattern or opts.alpha_pattern
    if not (has_ranks or opts.target_pattern or opts.exclude_pattern):
        return config
    targets = _targets(component, layers, config, opts)
    if not targets:
        return None
    config.target_modules = set(targets)
    if not has_ranks:
        return config

    usual_alpha = getattr(config, "lora_alpha", None) or getattr(config, "alpha", None)
    if usual_alpha is None or getattr(config, "rank_pattern", True) or getattr(config, "alpha_pattern", True):
        raise TrainingError(f"the script's {type(config).__name__} cannot take ranks or alphas by layer from flags")
    rank_pairs = numbers_by_pattern("rank_pattern", opts.rank_pattern, int)
    alpha_pairs = numbers_by_pattern("alpha_pattern", opts.alpha_pattern)
    ranks = {}
    alphas = {}
    for name in targets:
        full_name = pattern_name(f"{component}.{name}")
        is_conv = getattr(layers[name], "kernel_size", (1, 1)) != (1, 1)
        conv_rank = opts.conv_rank if is_conv else None
        conv_alpha = opts.conv_alpha if is_conv else None
        ranks[name] = _first_match(rank_pairs, full_name, default=conv_rank or config.r)
        proportional_alpha = usual_alpha * ranks[name] / config.r
        alphas[name] = _first_match(alpha_pairs, full_name, default=conv_alpha or proportional_alpha)
    config.rank_pattern = _as_peft_patterns(ranks, config.r)
    config.alpha_pattern = _as_peft_patterns(alphas, usual_alpha)
    return config


def check_patterns(opts: LayerOptions, skeleton: Callable[[str], nn.Module], *, is_strict: bool = False) -> None:
    """Report a pattern that matches no layer, and so is probably mistyped, before any weights load.

    Unless `is_strict`, only --target_pattern stops the run. That is for a run that has already begun with the pattern,
    and for a trial on the pocket model, which lacks some of SDXL's layers.
    """
    if not any(getattr(opts, option) for option in PATTERN_OPTIONS):
        return
    names = [pattern_name(f"{part}.{name}") for part in ADAPTED_COMPONENTS for name in adaptable_layers(skeleton(part))]
    for option in PATTERN_OPTIONS:
        has_number = option in ("rank_pattern", "alpha_pattern")
        for value in getattr(opts, option):
            pattern = value.rpartition("=")[0] if has_number else value
            if not any(re.search(pattern, name) for name in names):
                example = next(name for name in names if name.endswith("to_k"))
                message = f"--{option} {pattern} matches no layer of this model, whose names are like {example}"
                if is_strict or option == "target_pattern":
                    raise TrainingError(message, on_every_rank=True)
                warn(message)
