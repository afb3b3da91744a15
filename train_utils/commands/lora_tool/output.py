"""Writing the adapter that a command makes, in the format and precision that were asked for."""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...adapters.layer import INPUT_MAGNITUDE, MAGNITUDE, Adapter, AdapterLayer, Place
from ...adapters.writing import Layers, write_diffusers, write_kohya
from ...errors import TrainingError
from ...export.whole_models import rounded
from ...models.adapter_weights import what_peft_lacks
from ...precision.manager import DTYPES
from .base import Base

MAGNITUDES = (MAGNITUDE, INPUT_MAGNITUDE)


def _with_scale_for(target: str, place: Place, layer: AdapterLayer, base: Base) -> AdapterLayer:
    """ComfyUI needs another scale of a DoRA than other programs do. Working it out takes the base weight."""
    if not layer.is_dora_over_outputs:
        return layer
    is_for_comfyui = target == "kohya"
    has_comfyui_scale = layer.comfyui_scale is not None
    if is_for_comfyui != has_comfyui_scale:
        layer = layer.with_both_scales(base.weight_for_dora(place))
    return layer if is_for_comfyui else replace(layer, comfyui_scale=None)


def _narrowed_if_exact(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = tensor.to(dtype)
    return narrow if torch.equal(narrow.float(), tensor) else tensor


def _as_stored(place: Place, layer: AdapterLayer, dtype: torch.dtype, is_exact: bool) -> AdapterLayer:
    in_dtype = rounded(layer.tensors, dtype, str(place))
    tensors = {}
    for part, tensor in layer.tensors.items():
        # A magnitude scales the base weight too, so its rounding would be large beside the update.
        if is_exact or part in MAGNITUDES:
            tensors[part] = _narrowed_if_exact(tensor, dtype)
        else:
            tensors[part] = in_dtype[part]
    return replace(layer, tensors=tensors)


def _checked_for_diffusers(layers: Layers, base: Base) -> Iterator[tuple[Place, AdapterLayer]]:
    """diffusers loads each component's layers as one peft adapter, so each must go with the component's first."""
    firsts: Adapter = {}
    for place, layer in layers:
        own = {place.module: layer}
        first = firsts.setdefault(place.component, own)
        if feature := what_peft_lacks(base.modules.models[place.component], first | own):
            raise TrainingError(
                f"diffusers has no layer for {feature}. Write it --to kohya, or `merge` it into a model that "
                "diffusers loads"
            )
        yield place, layer


def write_adapter(
    args: argparse.Namespace,
    base: Base,
    layers: Layers,
    metadata: Mapping[str, str],
    dtype: torch.dtype,
    *,
    is_exact: bool = False,
) -> None:
    """Write in `dtype`, unless --save_precision is given. With `is_exact`, what that would round stays in fp32."""
    if args.save_precision:
        dtype = DTYPES[args.save_precision]
        is_exact = False

    def finished() -> Iterator[tuple[Place, AdapterLayer]]:
        for place, layer in layers:
            layer = _with_scale_for(args.to, place, layer, base)
            yield place, _as_stored(place, layer, dtype, is_exact)

    if args.to == "diffusers":
        write_diffusers(args.output, _checked_for_diffusers(finished(), base), metadata)
    else:
        write_kohya(args.output, finished(), base.modules.unet_config, metadata)
