"""Between peft's layers and the tensors that adapter files hold."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import peft
import torch
from torch import Tensor, nn

from ..adapters.layer import BIAS_DIFF, INPUT_MAGNITUDE, KIND_TITLES, AdapterLayer, has_peft_form
from ..adapters.peft_settings import PLAIN_INITS, peft_settings
from ..errors import TrainingError
from ..private import diffusers_private
from ..private.peft_private import PEFT_TYPE_TO_TUNER_MAPPING, BaseTunerLayer

FILE_KINDS = (peft.LoraConfig, peft.LoHaConfig, peft.LoKrConfig)


def refuse_fp8(model: nn.Module) -> None:
    if any(parameter.element_size() == 1 for parameter in model.parameters()):
        raise TrainingError("--frozen_dtype fp8 works with plain LoRA only; use --frozen_dtype fp16")


def inject(model: nn.Module, config: Any, adapter_name: str) -> None:
    """Add a peft adapter to `model`, in fp32. Weights that the script has made trainable stay so."""
    is_plain = type(config) is peft.LoraConfig and not config.use_dora and config.init_lora_weights in PLAIN_INITS
    if not is_plain:
        refuse_fp8(model)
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
    diffusers_private.mark_as_adapted(model)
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
        is_plain_layer = isinstance(layer.get_base_layer(), nn.Linear | nn.Conv2d)
        if is_other_variant or not is_plain_layer or not has_peft_form(parts):
            return False
        weights_in_layers += len(parts)
    return weights_in_layers == len(adapter_parameters(model, adapter_name))


def module_named(model: nn.Module, name: str) -> Any:
    """Find a module by its name in an adapter, which lacks the `text_model.` level of some text encoders."""
    is_outer = hasattr(model, name.partition(".")[0])
    return model.get_submodule(name if is_outer else f"text_model.{name}")


def what_peft_lacks(model: nn.Module, layers: Mapping[str, AdapterLayer]) -> str | None:
    """What these layers have that one peft adapter cannot hold, if anything."""
    for name, layer in layers.items():
        if layer.kind == "full" or BIAS_DIFF in layer.tensors:
            return f"whole differences of weights or biases, as LyCORIS' train_norm and algo=full give ({name})"
        if INPUT_MAGNITUDE in layer.tensors:
            return f"a DoRA over inputs ({name})"
        if layer.is_dora and layer.kind != "lora":
            return f"a {KIND_TITLES[layer.kind]} with a DoRA's magnitudes ({name})"
        if not isinstance(module_named(model, name), nn.Linear | nn.Conv2d | BaseTunerLayer):
            return f"a layer that is neither linear nor a convolution ({name})"
    titles = {"DoRA" if layer.is_dora else KIND_TITLES[layer.kind] for layer in layers.values()}
    return f"a mix of {' and '.join(sorted(titles))} layers" if len(titles) > 1 else None


def _adopt_lokr_shapes(module: Any, stored: Mapping[str, Tensor], adapter_name: str) -> None:
    """Give a LoKr layer the shapes of the stored factors. A file does not say its `factor`, so peft's may differ."""
    device = module.get_base_layer().weight.device
    for part in ("lokr_w1", "lokr_w2", "lokr_w2_a", "lokr_w2_b"):
        getattr(module, part).clear()
    for part, tensor in stored.items():
        getattr(module, part)[adapter_name] = nn.Parameter(torch.empty_like(tensor, device=device))


def _config_for(layers: Mapping[str, AdapterLayer], dropout: float) -> Any:
    kind = next(iter(layers.values())).kind
    settings = peft_settings(layers)
    if kind == "lora":
        return peft.LoraConfig(**settings, lora_dropout=dropout, init_lora_weights="gaussian")
    shared = {name: value for name, value in settings.items() if name not in ("lora_alpha", "use_dora")}
    lycoris = peft.LoHaConfig if kind == "loha" else peft.LoKrConfig
    return lycoris(**shared, alpha=settings["lora_alpha"], rank_dropout=dropout)


def load_layers(
    model: nn.Module, layers: Mapping[str, AdapterLayer], dropout: float = 0.0, adapter_name: str = "default"
) -> None:
    """Add the layers as a peft adapter. `what_peft_lacks` must have found nothing in them."""
    inject(model, _config_for(layers, dropout), adapter_name)
    modules = adapter_layers(model)
    for name, stored in layers.items():
        layer = stored.with_both_scales(modules[name].get_base_layer().weight)
        if layer.kind == "lokr":
            _adopt_lokr_shapes(modules[name], layer.tensors, adapter_name)
        parameters = _parts(modules[name], adapter_name)
        model_shapes = {part: parameter.shape for part, parameter in parameters.items()}
        stored_shapes = {part: tensor.shape for part, tensor in layer.tensors.items()}
        if model_shapes != stored_shapes:  # The script may have changed the layer.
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
