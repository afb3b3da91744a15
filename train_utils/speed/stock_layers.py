"""Whether modules compute just what torch, peft and their own library wrote. Only such modules may run fused."""

import copy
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
    (lora.Linear, "forward"),
    (DoraLinearLayer, "forward"),
    (DoraLinearVariant, "forward"),
    (QuantizedLinear, "forward"),
    (nn.Linear, "forward"),
    (nn.LayerNorm, "forward"),
    (nn.Dropout, "forward"),
    (nn.Identity, "forward"),
]
CONTAINERS = {nn.ModuleList, nn.ModuleDict, nn.ParameterDict}


class AdapterKind(NamedTuple):
    rank: int
    scale: float
    is_dora: bool
    input_dropout: float
    inner_dropout: InnerDropout

    @property
    def has_dropout(self) -> bool:
        return self != self.without_dropout()

    def without_dropout(self) -> "AdapterKind":
        return self._replace(input_dropout=0.0, inner_dropout=InnerDropout())


def plain_layer(layer: Any) -> Any:
    return layer.base_layer if type(layer) is lora.Linear else layer


def _hooks(module: nn.Module) -> list[Any]:
    """Return the module's hooks, without those that only record outputs, which transformers adds on first use."""
    hooks = (hook for table in torch_private.hook_tables(module) for hook in table.values())
    return [hook for hook in hooks if getattr(hook, "__module__", "") != "transformers.utils.output_capturing"]


def adapter_kind(layer: Any) -> AdapterKind | None:
    if type(layer) is not lora.Linear:
        return None
    (name,) = layer.lora_A
    down_hooks = _hooks(layer.lora_A[name])
    return AdapterKind(
        rank=layer.r[name],
        scale=layer.scaling[name],
        is_dora=bool(layer.lora_variant),
        input_dropout=getattr(layer.lora_dropout[name], "p", 0.0),
        inner_dropout=down_hooks[0] if down_hooks else InnerDropout(),
    )


def _is_stock_lora(layer: Any) -> bool:
    if list(layer.lora_A) != layer.active_adapters or len(layer.lora_A) != 1:
        return False
    if layer.merged or any(layer.lora_bias.values()):
        return False
    kind = adapter_kind(layer)
    if kind is None or kind.input_dropout == 1:
        return False
    # With dropout, peft's DoRA multiplies by the frozen weight a second time.
    is_plain_dora = not kind.has_dropout and getattr(layer.base_layer, "weight_scale", None) is None
    return all(type(variant) is DoraLinearVariant and is_plain_dora for variant in layer.lora_variant.values())


def _is_stock_linear(layer: Any) -> bool:
    plain = plain_layer(layer)
    is_frozen = type(plain) in (nn.Linear, QuantizedLinear) and not any(p.requires_grad for p in plain.parameters())
    return is_frozen and (plain is layer or _is_stock_lora(layer))


def can_join(layers: Sequence[Any]) -> bool:
    """Whether these are frozen stock layers of one shape, with one kind of adapter or none."""
    if not all(_is_stock_linear(layer) for layer in layers):
        return False
    kinds = {adapter_kind(layer) for layer in layers}
    shapes = {(plain.weight.shape, plain.bias is None) for plain in map(plain_layer, layers)}
    return len(kinds) == 1 and len(shapes) == 1


def is_frozen_norm(norm: nn.Module) -> bool:
    """Whether this is a stock LayerNorm with a frozen weight and a frozen bias."""
    return type(norm) is nn.LayerNorm and [p.requires_grad for p in norm.parameters()] == [False, False]


def has_stock_modules(block: nn.Module, methods: Collection[Method], functions: Collection[str] = ()) -> bool:
    """Whether no module of the block is of another class, hooked or patched, and only adapters have dropout."""
    adapters: list[Any] = [module for module in block.modules() if type(module) is lora.Linear]
    downs = {down for layer in adapters for down in layer.lora_A.values()}
    dropouts = {dropout for layer in adapters for dropout in layer.lora_dropout.values()}
    types = {kind for kind, _ in methods} | CONTAINERS

    def is_stock(module: nn.Module) -> bool:
        if type(module) not in types:
            return False
        if any(name in vars(module) for name in functions):
            return False
        if "forward" in vars(module) and not is_unified(module):
            return False
        if isinstance(module, nn.Dropout) and module.p and module not in dropouts:
            return False
        hook_types = [type(hook) for hook in _hooks(module)]
        return not hook_types or (module in downs and hook_types == [InnerDropout])

    return all(is_stock(module) for module in block.modules())


class Watch:
    """Tells whether the blocks are still as they were fused. `attributes` are those that change a module's result.

    It is asked at each forward pass, about thousands of modules, so its loops run in `map` and in list comparisons.
    """

    def __init__(self, blocks: Sequence[nn.Module], methods: Sequence[Method], attributes: Sequence[str]) -> None:
        modules: list[Any] = [module for block in blocks for module in block.modules()]
        self.methods = methods
        self.adapters = [module for module in modules if type(module) is lora.Linear]
        self.scales_as_fused = self._scales()

        # The modules whose training mode turns an adapter's dropout on.
        self.dropout_modules: list[nn.Module] = []
        for layer in self.adapters:
            kind = adapter_kind(layer)
            if kind and kind.has_dropout:
                self.dropout_modules += [*layer.lora_A.values(), *layer.lora_dropout.values()]

        # Two parallel lists: a module's `__dict__`, and the name of an attribute to look up in it.
        self.attribute_dicts: list[dict[str, Any]] = []
        self.attribute_names: list[str] = []
        for module in modules:
            for name in attributes:
                if hasattr(module, name):
                    self.attribute_dicts.append(vars(module))
                    self.attribute_names.append(name)

        # transformers hooks its own classes, so their hooks are looked at one by one and not as whole tables.
        self.transformers_modules = [m for m in modules if type(m).__module__.startswith("transformers.")]

        # Live dicts and lists, to be compared with their copies.
        self.tables: list[Any] = [children for children in map(torch_private.children_of, modules) if children]
        for module in set(modules) - set(self.transformers_modules):
            self.tables += torch_private.hook_tables(module)
        for layer in self.adapters:
            self.tables += [layer.merged_adapters, layer.lora_variant]
        self.tables_as_fused = [copy.copy(table) for table in self.tables]

        self.parameter_tables = [table.values() for table in map(torch_private.parameters_of, modules) if table]
        self.parameters = [parameter for block in blocks for parameter in block.parameters()]
        # Without the adapters' weights: switching an adapter off also freezes it, which changes nothing here.
        in_adapters = {inner for layer in self.adapters for inner in layer.modules() if inner is not layer.base_layer}
        self.frozen = [p for module in modules if module not in in_adapters for p in module.parameters(recurse=False)]
        self.as_fused = self._snapshot()

    def _scales(self) -> list[float]:
        return list(chain.from_iterable(map(dict.values, map(attrgetter("scaling"), self.adapters))))

    def _scales_are_alike(self) -> bool:
        """Whether adapters that had one scale when they were fused still have one, since a stack reads only one."""
        then_and_now = set(zip(self.scales_as_fused, self._scales(), strict=False))
        return len(then_and_now) == len(set(self.scales_as_fused))

    def _snapshot(self) -> list[Any]:
        return [
            [getattr(kind, name) for kind, name in self.methods],
            list(map(dict.get, self.attribute_dicts, self.attribute_names)),
            list(map(attrgetter("active_adapters"), self.adapters)),
            list(map(id, chain.from_iterable(self.parameter_tables))),
            list(map(Tensor.data_ptr, self.parameters)),
            any(map(attrgetter("requires_grad"), self.frozen)),
            any(map(_hooks, self.transformers_modules)),
        ]

    def is_unchanged(self) -> bool:
        """Whether the fused path is still right. Adapters may be off, scaled or without dropout, if all of them are."""
        disabled_states = set(map(attrgetter("disable_adapters"), self.adapters))
        training_states = set(map(attrgetter("training"), self.dropout_modules))
        if len(disabled_states) > 1 or len(training_states) > 1:
            return False
        if any(torch_private.global_hook_tables()):
            return False
        return self.tables == self.tables_as_fused and self._snapshot() == self.as_fused and self._scales_are_alike()

    def adapters_are_on(self) -> bool:
        return not self.adapters or not self.adapters[0].disable_adapters

    def dropout_is_on(self) -> bool:
        return bool(self.dropout_modules) and self.dropout_modules[0].training
