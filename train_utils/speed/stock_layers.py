"""Whether modules compute just what torch, peft and their own library wrote. Only such modules may run fused."""

import copy
import inspect
from collections.abc import Collection, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from peft.tuners import lora
from peft.tuners.lora.dora import DoraLinearLayer
from peft.tuners.lora.variants import DoraLinearVariant
from torch import Tensor, nn

from ..precision.attention import is_unified
from ..private import torch_private
from .dropout import InnerDropout
from .quantization import QuantizedLinear

Method = tuple[Any, str]

# The code that any fusion replaces.
LAYER_METHODS: list[Method] = [
    *((kind, "forward") for kind in (lora.Linear, DoraLinearLayer, DoraLinearVariant)),
    *((kind, "forward") for kind in (QuantizedLinear, nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity)),
]
CONTAINERS = {nn.ModuleList, nn.ModuleDict, nn.ParameterDict}


class AdapterKind(NamedTuple):
    rank: int
    scale: float
    is_dora: bool
    input_dropout: float
    inner_dropout: InnerDropout

    def without_dropout(self) -> "AdapterKind":
        return self._replace(input_dropout=0.0, inner_dropout=InnerDropout())


def plain_layer(layer: Any) -> Any:
    return layer.base_layer if type(layer) is lora.Linear else layer


def _hooks(module: nn.Module) -> list[Any]:
    """Without those that only record outputs, which transformers adds on first use."""
    hooks = (hook for table in torch_private.hook_tables(module) for hook in table.values())
    return [hook for hook in hooks if getattr(hook, "__module__", "") != "transformers.utils.output_capturing"]


def adapter_kind(layer: Any) -> AdapterKind | None:
    if type(layer) is not lora.Linear:
        return None
    (name,) = layer.lora_A
    chance, inner = getattr(layer.lora_dropout[name], "p", 0.0), next(iter(_hooks(layer.lora_A[name])), InnerDropout())
    return AdapterKind(layer.r[name], layer.scaling[name], bool(layer.lora_variant), chance, inner)


def is_original(kind: type, name: str) -> bool:
    """By where its code was written, so that a patch made before this module was imported counts too."""
    method = getattr(kind, name)
    if getattr(method, "__globals__", {}).get("__name__") == "transformers.modeling_layers":  # Its own checkpointing.
        method = inspect.unwrap(method)
    code = getattr(method, "__code__", None)
    written = inspect.getfile(kind), f"{kind.__name__}.{name}"
    return code is not None and (code.co_filename, code.co_qualname) == written


def _is_stock_lora(layer: Any) -> bool:
    if list(layer.lora_A) != layer.active_adapters or len(layer.lora_A) != 1:
        return False
    if layer.merged or any(layer.lora_bias.values()) or not (kind := adapter_kind(layer)) or kind.input_dropout == 1:
        return False
    # With dropout, peft's DoRA multiplies by the frozen weight a second time.
    is_plain_dora = kind == kind.without_dropout() and getattr(layer.base_layer, "weight_scale", None) is None
    return all(type(variant) is DoraLinearVariant and is_plain_dora for variant in layer.lora_variant.values())


def _is_stock_linear(layer: Any) -> bool:
    plain = plain_layer(layer)
    is_frozen = type(plain) in (nn.Linear, QuantizedLinear) and not any(p.requires_grad for p in plain.parameters())
    return is_frozen and (plain is layer or _is_stock_lora(layer))


def can_join(layers: Sequence[Any]) -> bool:
    if not all(map(_is_stock_linear, layers)):
        return False
    plains = map(plain_layer, layers)
    return len(set(map(adapter_kind, layers))) == 1 == len({(p.weight.shape, p.bias is None) for p in plains})


def is_frozen_norm(norm: nn.Module) -> bool:
    return type(norm) is nn.LayerNorm and [p.requires_grad for p in norm.parameters()] == [False, False]


def has_stock_modules(block: nn.Module, methods: Collection[Method], functions: Collection[str] = ()) -> bool:
    """None is of another class, hooked or patched, and the only dropout is that of adapters."""
    adapters: list[Any] = [module for module in block.modules() if type(module) is lora.Linear]
    downs = {down for layer in adapters for down in layer.lora_A.values()}
    dropouts = {dropout for layer in adapters for dropout in layer.lora_dropout.values()}
    types = {kind for kind, _ in methods} | CONTAINERS

    def is_stock(module: nn.Module) -> bool:
        is_patched = vars(module).keys() & set(functions) or ("forward" in vars(module) and not is_unified(module))
        drops = isinstance(module, nn.Dropout) and module.p and module not in dropouts
        hooks = list(map(type, _hooks(module)))
        is_hooked = hooks and not (module in downs and hooks == [InnerDropout])
        return type(module) in types and not (is_patched or drops or is_hooked)

    return all(map(is_stock, block.modules()))


class Watch:
    """Tells whether the blocks are still as they were fused. `attributes` are those that change a module's result.

    It is asked at each forward pass, about thousands of modules, so its loops run in `map` and in list comparisons.
    """

    def __init__(self, blocks: Sequence[nn.Module], methods: Sequence[Method], attributes: Sequence[str]) -> None:
        modules: list[Any] = [module for block in blocks for module in block.modules()]
        self.methods, self.adapters = methods, [module for module in modules if type(module) is lora.Linear]
        in_adapters = {inner for layer in self.adapters for inner in layer.modules() if inner is not layer.base_layer}
        self.droppers = [
            module
            for layer in self.adapters
            if (kind := adapter_kind(layer)) and kind != kind.without_dropout()
            for module in (*layer.lora_A.values(), *layer.lora_dropout.values())
        ]
        # transformers hooks its own classes, so those are looked at one by one.
        self.recorded = [module for module in modules if type(module).__module__.startswith("transformers.")]
        self.attributes, self.names = zip(
            *((vars(module), name) for module in modules for name in attributes if hasattr(module, name)), strict=True
        )
        self.tables: list[Any] = list(filter(None, map(torch_private.children_of, modules)))
        self.tables += [t for module in set(modules) - set(self.recorded) for t in torch_private.hook_tables(module)]
        self.tables += [t for layer in self.adapters for t in (layer.merged_adapters, layer.lora_variant)]
        self.scales_as_fused = self._scales()
        self.tables_as_fused = list(map(copy.copy, self.tables))
        self.parameter_tables = [table.values() for table in map(torch_private.parameters_of, modules) if table]
        self.parameters = [parameter for block in blocks for parameter in block.parameters()]
        # Switching an adapter off also freezes it, which changes nothing here.
        self.frozen = [p for module in modules if module not in in_adapters for p in module.parameters(recurse=False)]
        self.as_fused = self._snapshot()

    def _scales(self) -> list[float]:
        return list(chain.from_iterable(map(dict.values, map(attrgetter("scaling"), self.adapters))))

    def _scales_are_alike(self) -> bool:
        """A stack reads one scale for all its layers."""
        return len(set(zip(self.scales_as_fused, self._scales(), strict=False))) == len(set(self.scales_as_fused))

    def _snapshot(self) -> list[Any]:
        return [
            [getattr(kind, name) for kind, name in self.methods],
            list(map(dict.get, self.attributes, self.names)),
            list(map(attrgetter("active_adapters"), self.adapters)),
            list(map(id, chain.from_iterable(self.parameter_tables))),
            list(map(Tensor.data_ptr, self.parameters)),
            any(map(attrgetter("requires_grad"), self.frozen)),
            any(map(_hooks, self.recorded)),
        ]

    def is_unchanged(self) -> bool:
        """The adapters may be off or scaled, and their dropout off, if that holds for all of them."""
        switches = map(attrgetter("disable_adapters"), self.adapters), map(attrgetter("training"), self.droppers)
        if any(len(set(each)) > 1 for each in switches) or any(torch_private.global_hook_tables()):
            return False
        return self.tables == self.tables_as_fused and self._snapshot() == self.as_fused and self._scales_are_alike()

    def adapters_are_on(self) -> bool:
        return not any(layer.disable_adapters for layer in self.adapters[:1])

    def drops(self) -> bool:
        return any(module.training for module in self.droppers[:1])
