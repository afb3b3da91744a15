"""Adapter files in kohya's format and in diffusers', written a layer at a time."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats.header import model_spec
from ..formats.sgm import unet_name
from ..formats.tensor_stream import writing_tensors
from .forms import DORA_SCALE
from .layer import INPUT_MAGNITUDE, MAGNITUDE, Adapter, AdapterLayer, Place, layers_of
from .peft_settings import HEADER, peft_settings

Layers = Iterable[tuple[Place, AdapterLayer]]

DIFFUSERS_PARTS = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", MAGNITUDE: f"{MAGNITUDE}.weight"}
KOHYA_PARTS = {"lora_A": "lora_down.weight", "lora_B": "lora_up.weight", INPUT_MAGNITUDE: DORA_SCALE}
DORA_MARK = {"train_utils.dora_scale": "divided_by_base_norm"}  # In a kohya file that holds `comfyui_scale`.
# ComfyUI knows kohya's flat names only for a text encoder's attention, MLP and projection.
COMFYUI_ENCODERS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
FLAT_TEXT_LAYERS = ("_proj", "fc1", "fc2", "text_projection")


def _with_text_model(place: Place) -> str:
    has_level = place.component != "unet" and place.module != "text_projection"
    return f"text_model.{place.module}" if has_level else place.module


def kohya_name(component: str, module: str, unet_config: Mapping[str, Any]) -> str:
    if component == "unet":
        return f"lora_unet_{unet_name(module, unet_config)}".replace(".", "_")
    name = _with_text_model(Place(component, module))
    if not module.endswith(FLAT_TEXT_LAYERS):
        return f"text_encoders.{COMFYUI_ENCODERS[component]}.transformer.{name}"
    number = 2 if component == "text_encoder_2" else 1
    return f"lora_te{number}_{name}".replace(".", "_")


def kohya_tensors(place: Place, layer: AdapterLayer, unet_config: Mapping[str, Any]) -> dict[str, Tensor]:
    parts = {KOHYA_PARTS.get(part, part): tensor for part, tensor in layer.tensors.items() if part != MAGNITUDE}
    if layer.kind != "full":
        parts["alpha"] = torch.tensor(float(layer.alpha))
    if layer.is_dora_over_outputs:
        scale = layer.tensors[MAGNITUDE] if layer.comfyui_scale is None else layer.comfyui_scale
        is_convolution = scale.ndim == 4
        parts[DORA_SCALE] = scale.reshape(-1, 1, 1, 1) if is_convolution else scale.reshape(-1, 1)  # It broadcasts.
    name = kohya_name(*place, unet_config)
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def _kohya_header(outline: Adapter, title: str) -> dict[str, str]:
    layers = [layer for _, layer in layers_of(outline)]
    first_component = next(iter(outline.values()))
    with_rank = {name: layer for name, layer in first_component.items() if layer.kind != "full"} or first_component
    settings = peft_settings(with_rank)
    kind = next(iter(with_rank.values())).kind
    is_plain = all(set(layer.tensors) == {"lora_A", "lora_B"} and not layer.is_dora for layer in layers)
    header = {
        "ss_base_model_version": "sdxl_base_v1-0",
        "ss_network_module": "networks.lora" if is_plain else "lycoris.kohya",
        "ss_network_args": json.dumps({} if is_plain else {"algo": kind, "dora_wd": settings["use_dora"]}),
        "ss_network_dim": str(settings["r"]),
        "ss_network_alpha": str(settings["lora_alpha"]),
        "ss_output_name": title,
        **model_spec("stable-diffusion-xl-v1-base/lora", title),
    }
    has_comfyui_scales = any(layer.comfyui_scale is not None for layer in layers)
    return header | DORA_MARK if has_comfyui_scales else header


def write_kohya(path: Path, layers: Layers, unet_config: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """A DoRA is written for ComfyUI if its layers have their `comfyui_scale`, and else for LyCORIS."""
    outline: Adapter = {}  # The layers without their values, for the header.
    with writing_tensors(path) as file:
        for place, layer in layers:
            file.add(kohya_tensors(place, layer, unet_config))
            outline.setdefault(place.component, {})[place.module] = layer.to("meta")
        file.metadata |= _kohya_header(outline, path.stem) | dict(metadata)


def write_diffusers(path: Path, layers: Layers, metadata: Mapping[str, str]) -> None:
    outline: Adapter = {}
    with writing_tensors(path) as file:
        for place, layer in layers:
            name = f"{place.component}.{_with_text_model(place)}"
            file.add({f"{name}.{DIFFUSERS_PARTS.get(part, part)}": tensor for part, tensor in layer.tensors.items()})
            outline.setdefault(place.component, {})[place.module] = layer.to("meta")
        settings = {
            f"{component}.{name}": value
            for component, own_layers in outline.items()
            for name, value in peft_settings(own_layers).items()
        }
        file.metadata |= {**metadata, HEADER: json.dumps(settings, sort_keys=True)}
