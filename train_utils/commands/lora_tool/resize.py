"""`lora_tool resize`."""

import argparse
from collections.abc import Mapping
from dataclasses import replace

import torch

from ...adapters.layer import BIAS_DIFF, INPUT_MAGNITUDE, MAGNITUDE, AdapterLayer, Place, lora_layer
from ...adapters.low_rank import Limit, truncated
from ...console import progress
from ...formats.shareable import COMMENT, shareable_settings
from ...models.peft_adapters import warn_of_unused_embeddings
from .account import Account, limit_of
from .base import Base
from .output import write_adapter

OF_THE_NETWORK = ("ss_network_dim", "ss_network_alpha", "ss_network_module", "ss_network_args")


def _resized(place: Place, layer: AdapterLayer, shape: torch.Size, limit: Limit, account: Account) -> AdapterLayer:
    if len(shape) == 1 or not layer.changes_weight:  # A norm's weight and a bias have no rank.
        return layer
    factors = account.truncated(place, truncated(layer.factors(), limit))
    if layer.kind == "lora" and factors.rank == layer.rank:
        return layer
    # Alpha keeps its ratio to the rank, so that training can go on at the same learning rate.
    resized = lora_layer(factors, shape, layer.scale or 1.0)
    beside = {part: layer.tensors[part] for part in (MAGNITUDE, INPUT_MAGNITUDE, BIAS_DIFF) if part in layer.tensors}
    return replace(resized, tensors=resized.tensors | beside, comfyui_scale=layer.comfyui_scale)


def _header(source: Mapping[str, str]) -> dict[str, str]:
    """The writer records the new ranks. The comment keeps the trained one, in the form that kohya's resizing gives."""
    settings = shareable_settings(source)
    trained_rank = settings.get("ss_network_dim", "")
    if trained_rank.isdecimal():
        settings.setdefault(COMMENT, f"resized from {trained_rank}")
    return {key: value for key, value in settings.items() if key not in OF_THE_NETWORK}


def resize(args: argparse.Namespace) -> None:
    """Give each layer the best update of a lower rank. A LoHa or LoKr becomes a LoRA."""
    limit = limit_of(args)
    base = Base(args, args.adapter)
    adapter = base.open_adapter(args.adapter)
    warn_of_unused_embeddings(args.adapter, (), "is not part of the result; load it beside that")

    account = Account()
    layers = (
        (place, _resized(place, layer, base.modules.shape(place), limit, account))
        for place, layer in progress(adapter, "Resizing", unit="layer", delay=2)
    )
    write_adapter(args, base, layers, _header(adapter.metadata), adapter.dtype)
    account.report(args.output, adapter.bytes)
