"""What kohya's and LyCORIS' adapters do and peft's do not: their starting weights, three dropouts and a norm limit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import TrainingError
from ..options.adapter import LayerOptions
from ..private import torch_private
from ..private.peft_private import LoHaLayer, LoKrLayer, LoraLayer
from ..speed.dropout import InnerDropout, kept
from .adapter_weights import adapter_layers, adapter_parameters

KAIMING = partial(nn.init.kaiming_uniform_, a=math.sqrt(5))
INITIALIZERS: dict[str, Callable[[Tensor], Any]] = {
    "lora_A": KAIMING,
    "lora_B": nn.init.zeros_,
    "hada_w1_a": partial(nn.init.normal_, std=0.1),
    "hada_w1_b": nn.init.normal_,
    "hada_w2_a": nn.init.zeros_,
    "hada_w2_b": nn.init.normal_,
    "lokr_w1": KAIMING,
    "lokr_w2": nn.init.zeros_,
    "lokr_w2_a": KAIMING,
    "lokr_w2_b": nn.init.zeros_,
}


def _layers(model: nn.Module, adapter_name: str, feature: str) -> list[Any]:
    """Return the adapter's layers, or stop if `feature`, which is named in the message, cannot work on them."""
    layers = [layer for layer in adapter_layers(model).values() if adapter_parameters(layer, adapter_name)]
    for layer in layers:
        is_known = isinstance(layer, LoraLayer | LoHaLayer | LoKrLayer)
        if not (is_known and isinstance(layer.get_base_layer(), nn.Linear | nn.Conv2d)):
            raise TrainingError(f"{feature} works on LoRA, LoHa and LoKr of linear and convolutional layers only")
    return layers


def _factors(layer: Any, adapter_name: str) -> dict[str, nn.Parameter]:
    """Return the matrices whose product is the layer's update. DoRA's magnitude is not one of them."""
    parts = {name.partition(".")[0]: value for name, value in adapter_parameters(layer, adapter_name).items()}
    return {name: value for name, value in parts.items() if name.startswith(("lora_A", "lora_B", "hada_", "lokr_"))}


def start_as_kohya(model: nn.Module, adapter_name: str) -> None:
    for layer in _layers(model, adapter_name, "--adapter_init kohya"):
        factors = _factors(layer, adapter_name)
        for name, factor in factors.items():
            if name in INITIALIZERS:
                INITIALIZERS[name](factor)
        if "lokr_w2" in factors:  # A whole factor has no rank to divide by.
            layer.alpha[adapter_name] = layer.r[adapter_name]
            layer.scaling[adapter_name] = 1.0


def _update_with_dropout(opts: LayerOptions, layer: Any, adapter_name: str, **kwargs: Any) -> Tensor:
    update = type(layer).get_delta_weight(layer, adapter_name, **kwargs)
    if not layer.training:
        return update
    row_shape = [len(update)] + [1] * (update.ndim - 1)
    kept_rows = kept(opts.rank_dropout, update, *row_shape)
    return update * (kept_rows * kept(opts.module_dropout, update))


def add_dropouts(model: nn.Module, adapter_name: str, opts: LayerOptions) -> None:
    if not (opts.network_dropout or opts.rank_dropout or opts.module_dropout):
        return
    for layer in _layers(model, adapter_name, "kohya's dropout"):
        if not isinstance(layer, LoraLayer):
            if opts.network_dropout:
                raise TrainingError("--network_dropout lies between LoRA's two matrices, and this adapter has none")
            layer.get_delta_weight = partial(_update_with_dropout, opts, layer)
        elif adapter_name in layer.lora_variant:
            raise TrainingError("DoRA and LoRA's other variants take only --lora_dropout")
        else:
            layer.lora_A[adapter_name].register_forward_hook(
                InnerDropout(opts.network_dropout, opts.rank_dropout, opts.module_dropout)
            )


class _LimitedLayer(NamedTuple):
    module: Any
    adapter_name: str
    factors: list[nn.Parameter]


class NormLimit:
    """Shrinks each layer's update to a Frobenius norm of at most `limit`, by scaling its factors alike."""

    def __init__(self, model: nn.Module, limit: float) -> None:
        self.limit = limit
        # Layers of one kind, scale and shape, whose norms are computed together.
        self.groups: dict[Any, list[_LimitedLayer]] = defaultdict(list)
        active = dict.fromkeys(name for layer in adapter_layers(model).values() for name in layer.active_adapters)
        for name in active:
            for layer in _layers(model, name, "--scale_weight_norms"):
                factors = list(_factors(layer, name).values())
                if all(factor.requires_grad for factor in factors):
                    is_lora = isinstance(layer, LoraLayer)
                    shapes = tuple(factor.shape for factor in factors)
                    self.groups[is_lora, layer.scaling[name], shapes].append(_LimitedLayer(layer, name, factors))

    def _norms(self) -> Iterator[Tensor]:
        """Yield the norms of each group's updates."""
        for (is_lora, scale, _), group in self.groups.items():
            if not is_lora:
                # From the class, since the layer's own method may have dropout in it.
                updates = (type(module).get_delta_weight(module, name) for module, name, _ in group)
                yield torch.stack([update.float().norm() for update in updates])
                continue
            # |B A|^2 = sum((B.T B) * (A A.T)), and both of those are only rank by rank.
            downs = torch.stack([layer.factors[0] for layer in group]).flatten(2).float()
            ups = torch.stack([layer.factors[1] for layer in group]).flatten(2).float()
            yield scale * ((ups.mT @ ups) * (downs @ downs.mT)).sum(dim=(1, 2)).clamp(min=0).sqrt()

    @torch.no_grad()
    def apply(self) -> dict[str, float]:
        """Shrink the updates that are over the limit, and return metrics to log."""
        if not self.groups:
            return {}
        norms = torch.cat(list(self._norms())).tolist()
        layers = [layer for group in self.groups.values() for layer in group]
        factors = []
        ratios = []
        layers_shrunk = 0
        for layer, norm in zip(layers, norms, strict=True):
            if norm > self.limit:
                count = len(layer.factors)
                factors += layer.factors
                ratios += [(self.limit / norm) ** (1 / count)] * count
                layers_shrunk += 1
        if layers_shrunk:
            torch_private.multiply_(factors, ratios)
        return {"largest_update_norm": max(norms), "layers_shrunk": layers_shrunk}
