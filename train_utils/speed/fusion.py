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
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn

from ..console import say, warn
from ..errors import is_out_of_memory, summary
from ..precision.gradient_checkpointing import Checkpointing
from ..precision.modules import forward_of, is_original
from .projection import Norm, Projection
from .stacks import AdapterStack, join
from .stock_layers import Method, Watch, adapter_kind, can_join, has_stock_modules, is_frozen_norm


def split_qkv(qkv: Tensor, batch: int, tokens: int, heads: int) -> list[Tensor]:
    """Split [batch * tokens, 3 * width] into query, key and value, each [batch, heads, tokens, head width]."""
    return [part.transpose(1, 2) for part in qkv.view(batch, tokens, 3, heads, -1).unbind(2)]


def merge_heads(attended: Tensor, shape: torch.Size) -> Tensor:
    """Turn [batch, heads, tokens, head width] into `shape`, which is [batch * tokens, width]."""
    return attended.transpose(1, 2).reshape(shape)


class Fusion(ABC):
    """Replaces the forward pass of a model's blocks by `function`.

    Once installed, a forward pass still takes the stock path if a block was hooked, moved or replaced, or if it is
    called in another way than `call` does.
    """

    title: ClassVar[str]
    methods: ClassVar[Sequence[Method]]  # The code that it replaces.
    watched: ClassVar[Sequence[str]]  # What a script might set on a module to change its result.
    function: Callable[..., Tensor]  # Takes a block's input and its `arguments`.

    def __init__(self, blocks: Sequence[Any]) -> None:
        self.blocks = blocks
        self.norms = [[Norm(norm.weight, norm.bias, norm.eps) for norm in self.norms_of(block)] for block in blocks]
        self.dtype = self.norms[0][0].weight.dtype

        # Both are indexed as [index of the block][slot of the group in its block].
        groups = [self.layer_groups(block) for block in blocks]
        self.frozen = [[join(group) for group in block_groups] for block_groups in groups]

        # Groups with one shape and one kind of adapter share a stack.
        alike = defaultdict(list)
        for index, block_groups in enumerate(groups):
            for slot, group in enumerate(block_groups):
                if kind := adapter_kind(group[0]):
                    shape = self.frozen[index][slot].weight.shape
                    alike[len(group), shape, kind].append((index, slot))
        self.stacks = []
        for (_, _, kind), places in alike.items():
            layers = [layer for index, slot in places for layer in groups[index][slot]]
            frozen = [self.frozen[index][slot] for index, slot in places]
            self.stacks.append((places, AdapterStack(frozen, layers, kind, on_diagonal=True)))

        self.pending: dict[int, tuple[Any, ...]] = {}  # The arguments of the blocks that this pass has yet to run.
        self.context: Tensor | None = None  # What those arguments were made from.
        self.has_fallen_back = False

    @staticmethod
    @abstractmethod
    def blocks_of(model: Any) -> list[Any]:
        """Return the model's blocks, or none unless it is of this fusion's kind and wired as its library wires it."""

    @staticmethod
    @abstractmethod
    def is_wired_as_known(block: Any) -> bool:
        """Whether the block has the parts and settings that `function` computes."""

    @staticmethod
    @abstractmethod
    def new_block() -> nn.Module:
        """Build a small block with SDXL's settings."""

    @staticmethod
    @abstractmethod
    def layer_groups(block: Any) -> list[list[Any]]:
        """Return the block's linear layers, in groups that read the same input."""

    @staticmethod
    @abstractmethod
    def norms_of(block: Any) -> list[Any]: ...

    @staticmethod
    @abstractmethod
    def trial_inputs(block: Any, random: Callable[..., Tensor], batch: int) -> list[Tensor]:
        """Make small inputs for the proof: the block's input, and the context that `arguments` takes."""

    @staticmethod
    @abstractmethod
    def call(block: Callable[..., Tensor], hidden: Tensor, context: Tensor) -> Tensor:
        """Call a stock block as its model does."""

    @abstractmethod
    def context_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Pick from the model's inputs the tensor that all blocks share. None if only stock blocks can take them."""

    @abstractmethod
    def arguments(self, context: Tensor, *, has_adapters: bool, with_dropout: bool) -> list[tuple[Any, ...]]:
        """Return for each block what `function` takes after the block's input."""

    @classmethod
    def fusable_blocks(cls, model: nn.Module) -> list[Any]:
        """Return all of the model's blocks if every one of them can be fused, and otherwise none."""
        blocks = cls.blocks_of(model)
        if not blocks:  # As for nearly every module that is asked about.
            return []
        if cls.is_patched() or not all(cls.is_fusable(block) for block in blocks):
            return []
        return blocks

    @classmethod
    def is_patched(cls) -> bool:
        return not all(is_original(kind, name) for kind, name in cls.methods)

    @classmethod
    def knows_the_libraries(cls) -> bool:
        """Whether a new block with a LoRA could be fused. If not, the cause is in the libraries and not in a script."""
        with torch.device("meta"):  # So that it draws no random numbers.
            block = cls.new_block().requires_grad_(False)
            layers = [name for name, module in block.named_modules() if isinstance(module, nn.Linear)]
            inject_adapter_in_model(LoraConfig(target_modules=layers), block)
        return not cls.is_patched() and cls.is_wired_as_known(block) and cls.is_fusable(block)

    @classmethod
    def is_fusable(cls, block: Any) -> bool:
        """Whether the block is frozen and unchanged, with at most one LoRA or DoRA on each layer."""
        other_methods = {name for _, name in cls.methods} - {"forward"}
        return (
            has_stock_modules(block, cls.methods, other_methods)
            and all(is_frozen_norm(norm) for norm in cls.norms_of(block))
            and all(can_join(group) for group in cls.all_layer_groups(block))
        )

    @classmethod
    def all_layer_groups(cls, block: Any) -> list[list[Any]]:
        return cls.layer_groups(block)

    def projections(self, batch: int, *, has_adapters: bool, with_dropout: bool) -> list[list[Projection]]:
        """Return each block's projections for one forward pass, with the adapters' current weights."""
        projections = [list(block_projections) for block_projections in self.frozen]
        if not has_adapters:
            return projections
        for places, stack in self.stacks:
            for (index, slot), adapted in zip(places, stack(self.dtype, batch, is_training=with_dropout), strict=True):
                projections[index][slot] = adapted
        return projections

    def install(self, model: nn.Module, checkpointing: Checkpointing) -> None:
        """Until its last lines add the hooks, the blocks still compute the stock path."""
        self.checkpointing = checkpointing
        checkpointing.self_served.update(self.blocks)
        for index, block in enumerate(self.blocks):
            block.forward = partial(self._block, index, forward_of(block))
        self.watch = Watch(self.blocks, self.methods, ("forward", *self.watched))
        self.checkpointable = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        module_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        self.block_lists = [module_list for module_list in module_lists if set(module_list) & set(self.blocks)]
        self.layout = self._layout()
        model.register_forward_pre_hook(self._before, with_kwargs=True)
        model.register_forward_hook(self._after, always_call=True)

    def _layout(self) -> tuple[list[Any], ...]:
        """Return what a script can change around the blocks: the library's checkpointing, and the blocks' order."""
        checkpointing = [module.gradient_checkpointing for module in self.checkpointable]
        order = [tuple(block_list) for block_list in self.block_lists]
        return checkpointing, order

    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Prepare every block's arguments for this forward pass, or none, so that it falls back to the stock blocks."""
        try:
            self._prepare(args, kwargs)
        except Exception as error:  # A newer library may call its model in a way that the proof has not seen.
            if is_out_of_memory(error):
                raise
            self._fall_back(warn, f"fused {self.title} fail ({summary(error)}), so the stock ones run")

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        context = self.context_of(args, kwargs)
        watch = self.watch
        if context is None or not watch.is_unchanged() or self._layout() != self.layout:
            message = f"One of the {self.title} was changed or given extra inputs, so the stock ones run unfused."
            self._fall_back(say, message)
            return
        with torch.autocast(context.device.type, enabled=False):
            arguments = self.arguments(
                context, has_adapters=watch.adapters_are_on(), with_dropout=watch.dropout_is_on()
            )
        self.pending = dict(enumerate(arguments))
        self.context = context

    def _fall_back(self, tell: Callable[[str], None], message: str) -> None:
        """Run the rest of this pass unfused. Only the first time is told."""
        self.pending.clear()
        if not self.has_fallen_back:
            tell(message)
        self.has_fallen_back = True

    def _after(self, *_: Any) -> None:
        self.pending.clear()
        self.context = None

    def _is_known_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether a block gets its input first, and then nothing but the context and switches."""
        others = (*args[1:], *kwargs.values())
        return bool(args) and all(other is None or other is self.context or type(other) is bool for other in others)

    def _block(self, index: int, stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Run one block, fused if this pass has prepared its arguments."""
        if index in self.pending and not self._is_known_call(args, kwargs):
            self._fall_back(warn, f"fused {self.title} do not know the inputs that they get, so the stock ones run")
        function = stock
        if index in self.pending:
            function = self.function
            # Taken now, so that recomputing in backward sees this pass's tensors.
            args = (args[0], *self.pending.pop(index))
            kwargs = {}
        return self.checkpointing.run(self.blocks[index], function, *args, **kwargs)
