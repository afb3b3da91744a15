"""Writing the adapter that a command makes, in the format and precision that were asked for."""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...adapters.layer import INPUT_MAGNITUDE, MAGNITUDE, AdapterLayer, Place, has_peft_form
from ...adapters.writing import Layers, write_diffusers, write_kohya
from ...errors import TrainingError
from ...export.whole_models import rounded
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
    tensors = {}
    for part, tensor in layer.tensors.items():
        # A magnitude scales the base weight too, so its rounding would be large beside the update.
        may_round = not is_exact and part not in MAGNITUDES
        tensors[part] = (
            rounded(layer.tensors, dtype, str(place))[part] if may_round else _narrowed_if_exact(tensor, dtype)
        )
    return replace(layer, tensors=tensors)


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
            if args.to == "diffusers" and not has_peft_form(layer.tensors):
                raise TrainingError(
                    f"diffusers has no layer for {place} with {', '.join(layer.tensors)}. Write it --to kohya, or "
                    "`merge` it into a model that diffusers loads"
                )
            yield place, _as_stored(place, layer, dtype, is_exact)

    if args.to == "diffusers":
        write_diffusers(args.output, finished(), metadata)
    else:
        write_kohya(args.output, finished(), base.modules.unet_config, metadata)
