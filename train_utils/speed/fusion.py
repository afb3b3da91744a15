"""Running a model's blocks and their LoRAs in far fewer operators, since launches bound a fast GPU.

The modules and their parameters stay as their libraries made them, each projection with its own A and B. Before each
forward pass, the adapter weights are stacked and cast once. Each block then runs one function on plain tensors.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..console import say
from ..precision.gradient_checkpointing import checkpointed
from ..precision.modules import forward_of
from .projection import Norm, Projection
from .stacks import AdapterStack, join
from .stock_layers import Method, Watch, adapter_kind, can_join, has_stock_modules, is_frozen_norm, is_original


class Fusion(ABC):
    """Once installed, a forward pass still takes the stock path if a block was hooked, moved or replaced."""

    title: ClassVar[str]
    methods: ClassVar[Sequence[Method]]  # The code that it replaces.
    watched: ClassVar[Sequence[str]]  # What a script might set on a module to change its result.
    function: Callable[..., Tensor]  # Takes a block's input and its `arguments`.

    def __init__(self, blocks: Sequence[Any]) -> None:
        self.blocks, self.checkpointed_blocks = blocks, set[nn.Module]()
        self.norms = [[Norm(norm.weight, norm.bias, norm.eps) for norm in self.norms_of(block)] for block in blocks]
        self.dtype = self.norms[0][0].weight.dtype
        groups = list(map(self.layer_groups, blocks))
        self.frozen = [list(map(join, own)) for own in groups]
        alike = defaultdict(list)
        for index, own in enumerate(groups):
            for slot, group in enumerate(own):
                if kind := adapter_kind(group[0]):
                    alike[len(group), self.frozen[index][slot].weight.shape, kind].append((index, slot))
        self.stacks = []
        for (_, _, kind), places in alike.items():
            layers = [layer for index, slot in places for layer in groups[index][slot]]
            frozen = [self.frozen[index][slot] for index, slot in places]
            self.stacks.append((places, AdapterStack(frozen, layers, kind, on_diagonal=True)))
        self.pending: dict[int, tuple[Any, ...]] = {}
        self.has_stepped_aside = False

    @staticmethod
    @abstractmethod
    def blocks_of(model: Any) -> list[Any]:
        """Empty unless the model is of this fusion's kind, and its blocks are wired as their library wires them."""

    @staticmethod
    @abstractmethod
    def layer_groups(block: Any) -> list[list[Any]]:
        """The layers of each group read the same input."""

    @staticmethod
    @abstractmethod
    def norms_of(block: Any) -> list[Any]: ...

    @staticmethod
    @abstractmethod
    def trial_inputs(block: Any, random: Callable[..., Tensor], batch: int) -> list[Tensor]:
        """Small ones: the block's input, and then what `arguments` takes."""

    @staticmethod
    @abstractmethod
    def call(block: Callable[..., Tensor], hidden: Tensor, context: Tensor) -> Tensor:
        """As its model calls it."""

    @abstractmethod
    def context_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """From the model's inputs, what all blocks share. None if only the stock blocks can take them."""

    @abstractmethod
    def arguments(self, context: Tensor, *, has_adapters: bool, drops: bool) -> list[tuple[Any, ...]]:
        """For each block."""

    @classmethod
    def fusable_blocks(cls, model: nn.Module) -> list[Any]:
        """All, if they are frozen and unchanged, each layer with or without one LoRA or DoRA. Otherwise none."""
        if not (blocks := cls.blocks_of(model)):  # As for nearly every module that is asked about.
            return []
        functions = {name for _, name in cls.methods} - {"forward"}
        is_stock = all(is_original(*method) for method in cls.methods) and all(
            has_stock_modules(block, cls.methods, functions)
            and all(map(is_frozen_norm, cls.norms_of(block)))
            and all(map(can_join, cls.all_layer_groups(block)))
            for block in blocks
        )
        return blocks if is_stock else []

    @classmethod
    def all_layer_groups(cls, block: Any) -> list[list[Any]]:
        return cls.layer_groups(block)

    def projections(self, batch: int, *, has_adapters: bool, drops: bool) -> list[list[Projection]]:
        projections = [list(own) for own in self.frozen]
        for places, stack in self.stacks if has_adapters else ():
            for (index, slot), adapted in zip(places, stack(self.dtype, batch, is_training=drops), strict=True):
                projections[index][slot] = adapted
        return projections

    def install(self, model: nn.Module) -> None:
        for index, block in enumerate(self.blocks):
            block.forward = partial(self._block, index, forward_of(block))
        self.watch = Watch(self.blocks, self.methods, ("forward", *self.watched))
        self.owners = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        self.lists = [
            each for each in model.modules() if isinstance(each, nn.ModuleList) and set(each) & set(self.blocks)
        ]
        self.layout = self._layout()
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after, always_call=True)

    def _layout(self) -> tuple[list[Any], ...]:
        return [owner.gradient_checkpointing for owner in self.owners], list(map(tuple, self.lists))

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        context, watch = self.context_of(args, kwargs), self.watch
        if context is None or not watch.is_unchanged() or self._layout() != self.layout:
            if not self.has_stepped_aside:
                say(f"One of the {self.title} was changed or given extra inputs, so the stock ones run unfused.")
            self.has_stepped_aside = True
            return
        with torch.autocast(context.device.type, enabled=False):
            arguments = self.arguments(context, has_adapters=watch.adapters_are_on(), drops=watch.drops())
        self.pending = dict(enumerate(arguments))

    def _after(self, *_: Any) -> None:
        self.pending.clear()

    def _block(self, index: int, stock: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        function: Callable[..., Tensor] = partial(stock, **kwargs)
        if index in self.pending:  # Taken now, so that recomputing in backward sees this pass's tensors.
            function, args = self.function, self.pending.pop(index)
        is_checkpointed = self.blocks[index] in self.checkpointed_blocks
        return checkpointed(function, hidden, *args) if is_checkpointed else function(hidden, *args)
