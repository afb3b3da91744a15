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
    """Add a peft adapter to `model`, in fp32. Weights that the script has made trainable stay so."""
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
    if getattr(config, "use_dora", False):
        for layer in adapter_layers(model).values():
            if isinstance(layer.get_base_layer(), nn.Conv2d) and adapter_name in layer.lora_magnitude_vector:
                layer.lora_magnitude_vector[adapter_name].register_forward_pre_hook(_call_base_layer, with_kwargs=True)
    for name, parameter in model.named_parameters():
        # peft has frozen whatever the script had made trainable. An earlier adapter stays frozen, since it is now off.
        if parameter in trainable and not _is_of_an_adapter(name, model):
            parameter.requires_grad_()
        if parameter.requires_grad:  # peft gives adapters the dtype of the frozen layer.
            parameter.data = parameter.data.float()


def _call_base_layer(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Hand peft's DoRA the frozen convolution's result.

    With dropout, it would convolve an fp32 input with the frozen weight itself, which only autocast allows.
    """
    x = args[0]
    base_layer = kwargs["base_layer"]
    would_mix_dtypes = kwargs["base_result"] is None and x.dtype != base_layer.weight.dtype
    if would_mix_dtypes and not torch.is_autocast_enabled(x.device.type):
        kwargs["base_result"] = base_layer(x)


def _is_of_an_adapter(name: str, model: Any) -> bool:
    return any(f".{adapter_name}." in f"{name}." for adapter_name in model.peft_config)


def adapter_parameters(model: nn.Module, adapter_name: str) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if f".{adapter_name}." in f".{name}."}


def trained_adapters(model: nn.Module) -> list[str]:
    names = getattr(model, "peft_config", ())
    return [name for name in names if any(p.requires_grad for p in adapter_parameters(model, name).values())]


def _parts(layer: nn.Module, adapter_name: str) -> dict[str, nn.Parameter]:
    """Return a layer's adapter weights by their short names, such as "lora_A"."""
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
    is_dora = getattr(config, "use_dora", False)
    weights_in_layers = 0
    for layer in adapter_layers(model).values():
        parts = _parts(layer, adapter_name)
        if not parts:
            continue
        is_other_variant = not is_dora and adapter_name in getattr(layer, "lora_variant", ())
        if is_other_variant or not is_complete(parts) or not isinstance(layer.get_base_layer(), nn.Linear | nn.Conv2d):
            return False
        weights_in_layers += len(parts)
    return weights_in_layers == len(adapter_parameters(model, adapter_name))


def _adopt_lokr_shapes(module: Any, stored: Mapping[str, Tensor], adapter_name: str) -> None:
    """Give a LoKr layer the shapes of the stored factors, if their Kronecker product has the weight's shape.

    A file does not say its `factor`, so peft may have chosen other shapes.
    """
    weight = module.get_base_layer().weight
    first = stored["lokr_w1"]
    second = stored["lokr_w2"] if "lokr_w2" in stored else stored["lokr_w2_a"] @ stored["lokr_w2_b"]
    if len(first) * len(second) == len(weight) and first.numel() * second.numel() == weight.numel():
        for part in ("lokr_w1", "lokr_w2", "lokr_w2_a", "lokr_w2_b"):
            getattr(module, part).clear()
        for part, tensor in stored.items():
            getattr(module, part)[adapter_name] = nn.Parameter(torch.empty_like(tensor, device=weight.device))


def _config_for(layers: Mapping[str, AdapterLayer], dropout: float) -> Any:
    kinds = {layer.kind for layer in layers.values()}
    settings = peft_settings(layers)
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
        model_shapes = {part: parameter.shape for part, parameter in parameters.items()}
        stored_shapes = {part: tensor.shape for part, tensor in layer.tensors.items()}
        if model_shapes != stored_shapes:
            raise TrainingError(f"the adapter's tensors for {name} do not fit this model")
        with torch.no_grad():
            for part, parameter in parameters.items():
                parameter.copy_(layer.tensors[part])


def collect_layers(model: nn.Module, adapter_name: str) -> dict[str, AdapterLayer]:
    """Return an adapter's layers as a file holds them, in fp32."""
    layers = {}
    for name, module in adapter_layers(model).items():
        tensors = {part: value.detach().float() for part, value in _parts(module, adapter_name).items()}
        if not tensors:
            continue
        layer = AdapterLayer(tensors, alpha=0)
        scale = module.scaling[adapter_name]
        if not layer.is_low_rank:  # Readers ignore alpha for a full LoKr factor, so the weights take the scale.
            layer.tensors["lokr_w1"] = layer.tensors["lokr_w1"] * scale
            scale = 1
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
    """Apply `layers` to `model` inside the context. Its own weights are never changed, so nothing rounds."""
    try:
        load_layers(model, layers)
        if strength != 1:
            for name, module in adapter_layers(model).items():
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
