"""Checking that a model's adapters are what the flags ask for, whichever way the script added them."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ..adapters.layer import AdapterLayer
from ..console import warn
from ..errors import TrainingError
from ..options import TrainOptions
from ..options.adapter import AdapterFlags, LayerOptions
from ..options.pairs import compiled, numbers_by_pattern
from ..options.parser import given_names
from ..options.specs import optional_group
from ..private.peft_private import factorization
from .adapter_weights import trained_adapters
from .layer_patterns import TEXT_TARGETS, UNET_TARGETS, adaptable_layers, pattern_name

T = TypeVar("T")

ORIGINS = "adapter_origins"  # The attribute in which a model keeps one `Origin` for each of its adapters.


class Origin(NamedTuple):
    """How `add_adapter` or `add_text_adapters` made an adapter."""

    component: str
    stored: dict[str, AdapterLayer]  # What it took from --init_lora, without the values. Empty for a new adapter.
    took_options: bool


class StoredLayer(NamedTuple):
    """A layer of --init_lora's file."""

    name: str  # As patterns see it.
    layer: AdapterLayer
    is_conv: bool  # With a kernel above 1x1, which is what --conv_rank is for.


def record_origin(model: nn.Module, component: str, stored: Mapping[str, AdapterLayer], *, took_options: bool) -> None:
    shapes_only = {name: layer.to("meta") for name, layer in stored.items()}
    vars(model).setdefault(ORIGINS, []).append(Origin(component, shapes_only, took_options))


def _adapted_parts(model: nn.Module) -> list[tuple[nn.Module, list[Origin]]]:
    """The UNet and the text encoders in `model` that have a trained adapter."""
    return [(part, vars(part).get(ORIGINS, [])) for part in model.modules() if trained_adapters(part)]


def _continued_parts(model: nn.Module) -> Iterator[tuple[nn.Module, Origin]]:
    for part, origins in _adapted_parts(model):
        for origin in origins:
            if origin.stored:
                yield part, origin


def _stored_layers(model: nn.Module) -> list[StoredLayer]:
    found = []
    for part, origin in _continued_parts(model):
        modules = {pattern_name(name): module for name, module in adaptable_layers(part).items()}
        for name, layer in origin.stored.items():
            is_conv = getattr(modules[name], "kernel_size", (1, 1)) != (1, 1)
            found.append(StoredLayer(f"{origin.component}.{name}", layer, is_conv))
    return found


def _commonest(values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def _smallest_targets(layers: Iterable[StoredLayer]) -> str | None:
    """The first choice of --lora_targets that includes all these layers."""
    for choice in UNET_TARGETS:
        endings = tuple(f".{ending}" for ending in (*UNET_TARGETS[choice], *TEXT_TARGETS[choice]))
        if all(stored.name.endswith(endings) for stored in layers):
            return choice
    return None


def _deciding_flag(stored: StoredLayer, opts: AdapterFlags, quantity: str) -> tuple[str, str] | None:
    """The option that would set the layer's "rank" or "alpha", and its pattern, if that is not the general option."""
    option = f"{quantity}_pattern"
    for pattern, _ in numbers_by_pattern(option, getattr(opts, option)):
        if pattern.search(stored.name):
            return option, pattern.pattern
    if stored.is_conv and getattr(opts, f"conv_{quantity}"):
        return f"conv_{quantity}", ""
    return None


def _ranks_and_alphas(layers: Iterable[StoredLayer], opts: AdapterFlags) -> dict[tuple[str, str], float]:
    """For each option, with its pattern if it has one: the commonest value in the layers that it would decide on."""
    values: dict[tuple[str, str], list[float]] = {}
    for stored in layers:
        if not stored.layer.is_low_rank:  # A LoKr with a whole second factor has neither.
            continue
        rank_flag = _deciding_flag(stored, opts, "rank")
        alpha_flag = _deciding_flag(stored, opts, "alpha")
        values.setdefault(rank_flag or ("rank", ""), []).append(stored.layer.rank)
        if alpha_flag or not rank_flag:  # Otherwise alpha follows the rank, in proportion.
            values.setdefault(alpha_flag or ("lora_alpha", ""), []).append(stored.layer.alpha)
    return {flag: _commonest(numbers) for flag, numbers in values.items()}


def options_from_init_lora(model: nn.Module, options: object) -> dict[str, Any]:
    """The values of --rank, --lora_alpha and the like that describe the adapter which `model` continues.

    Empty without --init_lora, and also if some part of the model gets a new adapter: the options then describe that.
    """
    parts = _adapted_parts(model)
    if not parts:
        return {}
    for _, origins in parts:
        is_continued = origins and all(origin.stored for origin in origins)
        if not is_continued:
            return {}
    layers = _stored_layers(model)
    values = {
        "adapter_type": _commonest(stored.layer.kind for stored in layers),
        "use_dora": any(stored.layer.is_dora for stored in layers),
    }
    if targets := _smallest_targets(layers):
        values["lora_targets"] = targets
    for (option, pattern), value in _ranks_and_alphas(layers, optional_group(AdapterFlags, options)).items():
        if not pattern:
            values[option] = value
    return {option: value for option, value in values.items() if hasattr(options, option)}


def _layer_contradictions(model: nn.Module, opts: AdapterFlags) -> Iterator[str]:
    """Describe where the patterns ask for other layers, ranks or alphas than the file has."""
    targets = compiled("target_pattern", opts.target_pattern)
    exclusions = compiled("exclude_pattern", opts.exclude_pattern)
    for part, origin in _continued_parts(model):
        for module in map(pattern_name, adaptable_layers(part)):
            name = f"{origin.component}.{module}"
            is_stored = module in origin.stored
            is_excluded = any(pattern.search(name) for pattern in exclusions)
            if is_stored and is_excluded:
                yield f"--exclude_pattern leaves out {name}, which it adapts"
                break
            is_targeted = any(pattern.search(name) for pattern in targets)
            if targets and not is_excluded and is_stored != is_targeted:
                verdict = "leaves out {}, which it adapts" if is_stored else "takes in {}, which it does not adapt"
                yield f"--target_pattern {verdict.format(name)}"
                break

    found = _ranks_and_alphas(_stored_layers(model), opts)
    for option in ("rank_pattern", "alpha_pattern"):
        for pattern, asked in numbers_by_pattern(option, getattr(opts, option)):
            value = found.get((option, pattern.pattern), asked)
            if not math.isclose(value, asked, rel_tol=1e-6):
                yield f"--{option} {pattern.pattern}={asked:g}, where it has {value:g}"


def _has_lokr_factor(layer: AdapterLayer, factor: int) -> bool:
    if layer.kind != "lokr":
        return True  # The flag has no effect, as another warning says.
    rows = len(layer.tensors["lokr_w1"])
    outputs = rows * len(layer.tensors["lokr_w2_a" if layer.is_low_rank else "lokr_w2"])
    return factorization(outputs, factor)[0] == rows


def _shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _option_contradictions(model: nn.Module, opts: AdapterFlags, given: frozenset[str]) -> Iterator[str]:
    """Describe where an option that the user gave has another value than the file."""
    if opts.target_pattern:  # It takes the place of --lora_targets.
        given -= {"lora_targets"}
    in_file = options_from_init_lora(model, opts)
    for option, value in in_file.items():
        asked = getattr(opts, option)
        if option not in given or asked is None:
            continue
        # kohya's files hold alpha in fp32.
        is_same = math.isclose(asked, value, rel_tol=1e-6) if isinstance(value, float) else asked == value
        if not is_same:
            yield f"--{option} {_shown(asked)}, where it has {_shown(value)}"
    factor = opts.lokr_factor
    if in_file and factor and not all(_has_lokr_factor(stored.layer, factor) for stored in _stored_layers(model)):
        yield f"--lokr_factor {factor}, where it has another"


def _problems(model: nn.Module, options: TrainOptions) -> Iterator[str]:
    opts = optional_group(AdapterFlags, options)
    if isinstance(options, LayerOptions):  # Otherwise, an option with such a name is the script's own affair.
        asked = dataclasses.asdict(opts)
        flags = [f"--{name}" for name, default in dataclasses.asdict(LayerOptions()).items() if asked[name] != default]
        for part, origins in _adapted_parts(model):
            if flags and not any(origin.took_options for origin in origins):
                yield (
                    f"the adapter of the {type(part).__name__} ignores {', '.join(flags)}: the script must add it "
                    "with train_utils' add_adapter or add_text_adapters, and pass options=opts"
                )
    if opts.init_lora:
        contradictions = [
            *_option_contradictions(model, opts, given_names(options)),
            *_layer_contradictions(model, opts),
        ]
        if contradictions:
            yield (
                f"--init_lora {opts.init_lora} keeps its own kind, ranks and layers, and these options contradict it: "
                f"{'; '.join(contradictions)}. Drop them, or give the file's values"
            )


def check_adapter_flags(model: nn.Module, options: TrainOptions, *, is_resumed: bool) -> None:
    """Stop a run whose adapters ignore a flag. A resumed one goes on, since it must train what it began with."""
    for problem in _problems(model, options):
        if not is_resumed:
            raise TrainingError(problem, on_every_rank=True)
        warn(problem)


def continues_an_adapter(model: nn.Module) -> bool:
    """Whether some adapter in `model` began with the weights of --init_lora."""
    return any(_continued_parts(model))
