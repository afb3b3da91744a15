"""Between peft's layers and the tensors that adapter files hold."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..errors import TrainingError
from ..formats.adapter_files import AdapterLayer, is_complete, peft_settings
from ..private import peft_private

FILE_KINDS = (peft.LoraConfig, peft.LoHaConfig, peft.LoKrConfig)
# The others, such as PiSSA and OLoRA, also change the base weights.
PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva")


def inject(model: nn.Module, config: Any, adapter_name: str) -> None:
    is_plain = type(config) is peft.LoraConfig and not config.use_dora and config.init_lora_weights in PLAIN_INITS
    if not is_plain and any(p.element_size() == 1 for p in model.parameters()):
        raise TrainingError("--frozen_dtype fp8 works with plain LoRA only; use --frozen_dtype fp16")
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*already found a `peft_config`.*")
        try:
            if getattr(PEFT_TYPE_TO_TUNER_MAPPING.get(config.peft_type), "uses_shared_state", False):
                # As in VeRA. peft's wrapper holds that state, so it is kept for saving, but not as a submodule.
                vars(model)["peft_wrapper"] = peft.get_peft_model(model, config, adapter_name)
            else:
                peft.inject_adapter_in_model(config, model, adapter_name)
        except ValueError as error:
            raise TrainingError(f"peft cannot add this {type(config).__name__}: {error}") from error
    peft_private.mark_as_adapted(model)
    for layer in adapter_layers(model).values() if getattr(config, "use_dora", False) else ():
        if isinstance(layer.get_base_layer(), nn.Conv2d) and adapter_name in layer.lora_magnitude_vector:
            layer.lora_magnitude_vector[adapter_name].register_forward_pre_hook(_call_base_layer, with_kwargs=True)
    for name, parameter in model.named_parameters():
        # peft has frozen whatever the script had made trainable. An earlier adapter stays frozen, since it is now off.
        if parameter in trainable and not _is_of_an_adapter(name, model):
            parameter.requires_grad_()
        if parameter.requires_grad:  # peft gives adapters the dtype of the frozen layer.
            parameter.data = parameter.data.float()


def _call_base_layer(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """With dropout, peft's DoRA convolves an fp32 input with the frozen weight itself, which only autocast allows."""
    x, base_layer = args[0], kwargs["base_layer"]
    if kwargs["base_result"] is None and x.dtype != base_layer.weight.dtype:
        kwargs["base_result"] = None if torch.is_autocast_enabled(x.device.type) else base_layer(x)


def _is_of_an_adapter(name: str, model: Any) -> bool:
    return any(f".{adapter_name}." in f"{name}." for adapter_name in model.peft_config)


def adapter_parameters(model: nn.Module, adapter_name: str) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if f".{adapter_name}." in f".{name}."}


def trained_adapters(model: nn.Module) -> list[str]:
    names = getattr(model, "peft_config", ())
    return [name for name in names if any(p.requires_grad for p in adapter_parameters(model, name).values())]


def _parts(layer: nn.Module, adapter_name: str) -> dict[str, nn.Parameter]:
    ending = rf"\.{re.escape(adapter_name)}(\.weight)?$"
    return {re.sub(ending, "", name): value for name, value in adapter_parameters(layer, adapter_name).items()}


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name.removeprefix("text_model."): layer for name, layer in modules if isinstance(layer, BaseTunerLayer)}


def fits_lora_files(model: Any, adapter_name: str) -> bool:
    """Whether diffusers' and kohya's files can hold all of this adapter."""
    config = model.peft_config[adapter_name]
    if type(config) not in FILE_KINDS or getattr(config, "init_lora_weights", True) not in PLAIN_INITS:
        return False
    layers = {layer: parts for layer in adapter_layers(model).values() if (parts := _parts(layer, adapter_name))}
    is_dora = getattr(config, "use_dora", False)
    return sum(map(len, layers.values())) == len(adapter_parameters(model, adapter_name)) and all(
        is_complete(parts)
        and isinstance(layer.get_base_layer(), nn.Linear | nn.Conv2d)
        and (is_dora or adapter_name not in getattr(layer, "lora_variant", ()))
        for layer, parts in layers.items()
    )


def _adopt_lokr_shapes(module: Any, stored: Mapping[str, Tensor], adapter_name: str) -> None:
    """A file does not say its `factor`. Any two Kronecker factors will do whose product has the weight's shape."""
    weight, first = module.get_base_layer().weight, stored["lokr_w1"]
    second = stored["lokr_w2"] if "lokr_w2" in stored else stored["lokr_w2_a"] @ stored["lokr_w2_b"]
    if len(first) * len(second) == len(weight) and first.numel() * second.numel() == weight.numel():
        for part in ("lokr_w1", "lokr_w2", "lokr_w2_a", "lokr_w2_b"):
            getattr(module, part).clear()
        for part, tensor in stored.items():
            getattr(module, part)[adapter_name] = nn.Parameter(torch.empty_like(tensor, device=weight.device))


def _config_for(layers: Mapping[str, AdapterLayer], dropout: float) -> Any:
    kinds, settings = {layer.kind for layer in layers.values()}, peft_settings(layers)
    if len(kinds) > 1:
        raise TrainingError(f"an adapter that mixes {' and '.join(sorted(kinds))} in one model is not supported")
    if kinds == {"lora"}:
        return peft.LoraConfig(**settings, lora_dropout=dropout, init_lora_weights="gaussian")
    shared = {name: value for name, value in settings.items() if name not in ("lora_alpha", "use_dora")}
    lycoris = peft.LoHaConfig if kinds == {"loha"} else peft.LoKrConfig
    return lycoris(**shared, alpha=settings["lora_alpha"], rank_dropout=dropout)


def load_layers(
    model: nn.Module, layers: Mapping[str, AdapterLayer], dropout: float = 0.0, adapter_name: str = "default"
) -> None:
    inject(model, _config_for(layers, dropout), adapter_name)
    modules = adapter_layers(model)
    for name, stored in layers.items():
        layer = stored.with_both_scales(modules[name].get_base_layer().weight)
        if layer.kind == "lokr":
            _adopt_lokr_shapes(modules[name], layer.tensors, adapter_name)
        parameters = _parts(modules[name], adapter_name)
        if {k: p.shape for k, p in parameters.items()} != {k: t.shape for k, t in layer.tensors.items()}:
            raise TrainingError(f"the adapter's tensors for {name} do not fit this model")
        with torch.no_grad():
            for part, parameter in parameters.items():
                parameter.copy_(layer.tensors[part])


def collect_layers(model: nn.Module, adapter_name: str) -> dict[str, AdapterLayer]:
    layers = {}
    for name, module in adapter_layers(model).items():
        if tensors := {part: value.detach().float() for part, value in _parts(module, adapter_name).items()}:
            layer, scale = AdapterLayer(tensors, 0), module.scaling[adapter_name]
            if not layer.is_low_rank:  # Readers ignore alpha for a full LoKr factor, so the weights take the scale.
                tensors["lokr_w1"], scale = tensors["lokr_w1"] * scale, 1
            layer.alpha = round(scale * layer.rank, 10)
            layers[name] = layer.with_both_scales(module.get_base_layer().weight)
    return layers


def merge_layers(model: nn.Module, layers: Mapping[str, AdapterLayer], strength: float = 1.0) -> None:
    """Add the adapter's update to `model`'s own weights."""
    load_layers(model, layers)
    for name, module in list(model.named_modules()):
        if isinstance(module, BaseTunerLayer):
            plain = module.get_base_layer()
            before = plain.weight.detach().clone()
            module.merge()
            plain.weight.data = before.lerp(plain.weight.data, strength)
            model.set_submodule(name, plain)


def _towards_base(strength: float, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return layer.get_base_layer()(inputs[0]).to(output.dtype).lerp(output, strength)


@contextmanager
def with_layers(model: nn.Module, layers: Mapping[str, AdapterLayer], strength: float = 1.0) -> Iterator[None]:
    """Inside it, `model` computes as if they were merged. Its own weights are never changed, so nothing rounds."""
    try:
        load_layers(model, layers)
        for name, module in adapter_layers(model).items() if strength != 1 else ():
            if layers[name].is_dora:  # A DoRA's update is not proportional to its scale.
                module.register_forward_hook(partial(_towards_base, strength))
            else:
                module.scaling["default"] *= strength
        yield
    finally:
        for name, module in list(model.named_modules()):
            if isinstance(module, BaseTunerLayer):
                model.set_submodule(name, module.get_base_layer())
        vars(model).pop("peft_config", None)
