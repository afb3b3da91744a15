"""`lora_tool resize`."""

import argparse
from collections.abc import Mapping

from ...adapters.layer import BIAS_DIFF, INPUT_MAGNITUDE, MAGNITUDE, AdapterLayer, Place, lora_layer
from ...adapters.low_rank import Limit, truncated
from ...adapters.reading import AdapterReader
from ...console import progress
from ...formats.shareable import COMMENT, resizing_note, shareable_settings
from ...models.peft_adapters import warn_of_unused_embeddings
from .account import Account, limit_of
from .base import Base
from .output import write_adapter

BESIDE_THE_FACTORS = (MAGNITUDE, INPUT_MAGNITUDE, BIAS_DIFF)


def _new_alpha(adapter: AdapterReader, limit: Limit) -> float:
    """Alpha shrinks with the rank, as in kohya's resizing, so that training could go on at the same learning rate."""
    first = next((layer for _, layer in adapter if layer.is_low_rank and layer.alpha > 0), None)
    if first is None:
        return limit.rank or 1
    return first.scale * min(first.rank, limit.rank or first.rank)


def _header(source: Mapping[str, str], limit: Limit) -> dict[str, str]:
    """The writer records the new rank and alpha. The trained ones go to the comment, as in kohya's resizing."""
    header = shareable_settings(source)
    trained_rank = header.pop("ss_network_dim", "")
    trained_alpha = header.pop("ss_network_alpha", "")
    if trained_rank.isdecimal():
        header.setdefault(COMMENT, resizing_note(trained_rank, trained_alpha))
    if limit.keep:  # kohya's word for a rank that differs from layer to layer.
        header |= {"ss_network_dim": "Dynamic", "ss_network_alpha": "Dynamic"}
    return header


def resize(args: argparse.Namespace) -> None:
    """Give each layer the best update of a lower rank. A LoHa or LoKr becomes a LoRA."""
    limit = limit_of(args)
    base = Base(args, args.adapter)
    adapter = base.open_adapter(args.adapter)
    warn_of_unused_embeddings(args.adapter, (), "is not part of the result; load it beside that")

    account = Account()
    alpha = _new_alpha(adapter, limit)

    def resized(place: Place, layer: AdapterLayer) -> AdapterLayer:
        shape = base.modules.shape(place)
        if len(shape) == 1 or not layer.changes_weight:  # A norm's weight and a bias have no rank.
            return layer
        factors = account.truncated(place, truncated(layer.factors(), limit))
        result = lora_layer(factors, shape, alpha)
        result.tensors |= {part: tensor for part, tensor in layer.tensors.items() if part in BESIDE_THE_FACTORS}
        result.comfyui_scale = layer.comfyui_scale
        return result

    layers = ((place, resized(place, layer)) for place, layer in progress(adapter, "Resizing", unit="layer", delay=2))
    write_adapter(args, base, layers, _header(adapter.metadata, limit), adapter.dtype)
    account.report(args.output, adapter.bytes)
