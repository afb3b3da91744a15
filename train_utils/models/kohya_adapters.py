"""What kohya's and LyCORIS' adapters do and peft's do not: their starting weights, three dropouts and a norm limit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners.loha import LoHaLayer
from peft.tuners.lokr import LoKrLayer
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ..errors import TrainingError
from ..options.adapter import LayerOptions
from ..private import torch_private
from ..speed.dropout import InnerDropout, kept
from .adapter_weights import adapter_layers, adapter_parameters

KAIMING = partial(nn.init.kaiming_uniform_, a=math.sqrt(5))
STARTS: dict[str, Callable[[Tensor], Any]] = {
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


def _layers(model: nn.Module, adapter_name: str, asker: str) -> list[Any]:
    layers = [layer for layer in adapter_layers(model).values() if adapter_parameters(layer, adapter_name)]
    for layer in layers:
        is_known = isinstance(layer, LoraLayer | LoHaLayer | LoKrLayer)
        if not (is_known and isinstance(layer.get_base_layer(), nn.Linear | nn.Conv2d)):
            raise TrainingError(f"{asker} works on LoRA, LoHa and LoKr of linear and convolutional layers only")
    return layers


def _factors(layer: Any, adapter_name: str) -> dict[str, nn.Parameter]:
    """The update is linear in each. DoRA's magnitude is not one of them."""
    parts = {name.partition(".")[0]: value for name, value in adapter_parameters(layer, adapter_name).items()}
    return {name: value for name, value in parts.items() if name.startswith(("lora_A", "lora_B", "hada_", "lokr_"))}


def start_as_kohya(model: nn.Module, adapter_name: str) -> None:
    for layer in _layers(model, adapter_name, "--adapter_init kohya"):
        factors = _factors(layer, adapter_name)
        for name in (name for name in factors if name in STARTS):
            STARTS[name](factors[name])
        if "lokr_w2" in factors:  # A whole factor has no rank to divide by.
            layer.alpha[adapter_name], layer.scaling[adapter_name] = layer.r[adapter_name], 1.0


def _update_with_dropout(opts: LayerOptions, layer: Any, adapter_name: str, **kwargs: Any) -> Tensor:
    update = type(layer).get_delta_weight(layer, adapter_name, **kwargs)
    if not layer.training:
        return update
    rows = kept(opts.rank_dropout, update, len(update), *[1] * (update.ndim - 1))
    return update * (rows * kept(opts.module_dropout, update))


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


class NormLimit:
    """Shrinks each layer's update to a Frobenius norm of at most `limit`, by scaling its factors alike."""

    def __init__(self, model: nn.Module, limit: float) -> None:
        self.limit = limit
        self.alike: dict[Any, list[tuple[Any, str, list[nn.Parameter]]]] = defaultdict(list)
        for name in dict.fromkeys(name for layer in adapter_layers(model).values() for name in layer.active_adapters):
            for layer in _layers(model, name, "--scale_weight_norms"):
                factors = list(_factors(layer, name).values())
                if all(factor.requires_grad for factor in factors):
                    kind = isinstance(layer, LoraLayer), layer.scaling[name], *(factor.shape for factor in factors)
                    self.alike[kind].append((layer, name, factors))

    def _norms(self) -> Iterator[Tensor]:
        for (is_lora, scale, *_), group in self.alike.items():
            if not is_lora:
                updates = (type(layer).get_delta_weight(layer, name) for layer, name, _ in group)
                yield torch.stack([update.float().norm() for update in updates])
                continue
            # |BA|^2 is the sum of (B'B) * (AA'), which are only rank by rank.
            downs, ups = (torch.stack([own[side] for *_, own in group]).flatten(2).float() for side in (0, 1))
            yield scale * ((ups.mT @ ups) * (downs @ downs.mT)).sum(dim=(1, 2)).clamp(min=0).sqrt()

    @torch.no_grad()
    def apply(self) -> dict[str, float]:
        """Returns metrics."""
        if not self.alike:
            return {}
        norms = torch.cat(list(self._norms())).tolist()
        layers = (factors for group in self.alike.values() for *_, factors in group)
        over = [(factors, norm) for factors, norm in zip(layers, norms, strict=True) if norm > self.limit]
        if over:
            ratios = [(self.limit / norm) ** (1 / len(factors)) for factors, norm in over for _ in factors]
            torch_private.multiply_([factor for factors, _ in over for factor in factors], ratios)
        return {"largest_update_norm": max(norms), "layers_shrunk": len(over)}
