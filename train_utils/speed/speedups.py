"""Applying fusion, gradient checkpointing and compilation to a script's model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention import BasicTransformerBlock
from torch import Tensor, nn

from ..options.groups import SpeedOptions
from ..precision.gradient_checkpointing import checkpointed
from ..precision.modules import forward_of
from ..private import torch_private
from .frozen_layers import lean_forward, lean_layers
from .fused_text import TextFusion
from .fused_unet import UNetFusion
from .fusion import Fusion
from .proof import Proof


def _first_of_each(modules: Iterable[Any], kind_of: Callable[[Any], object]) -> list[Any]:
    return list({kind_of(module): module for module in reversed(list(modules))}.values())


def _run_fused(fusion: Fusion, function: Callable[..., Tensor], block: Any, hidden: Tensor, context: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        arguments = fusion.arguments(context, has_adapters=True, drops=False)
    return function(hidden, *arguments[fusion.blocks.index(block)])


class Speedups:
    """Create it once `model` is on its device and in its dtypes. `autocast` is the context of its forward passes."""

    def __init__(
        self,
        model: nn.Module,
        opts: SpeedOptions,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        *,
        is_sharded: bool = False,
        batch_size: int = 2,
    ) -> None:
        self.model, self.autocast, self.is_sharded = model, autocast, is_sharded
        self.is_compiled, self.calls = opts.compile, 3 if opts.cuda_graphs else 1
        # So that training reuses the proved graph: the compiler treats a 1 apart, and ties sizes that happen to agree.
        self.compiled_batch = 1 if batch_size == 1 else 7
        self.compile = partial(torch.compile, dynamic=True, mode="reduce-overhead" if opts.cuda_graphs else None)
        self.checkpointed_blocks: set[nn.Module] = set()
        self.fusions: list[Fusion] = []
        self.keeps_more_than_planned = False  # A path that saves memory has failed its proof.
        for module in [] if opts.no_fusion or is_sharded else list(model.modules()):
            for kind in (UNetFusion, TextFusion):
                if blocks := kind.fusable_blocks(module):
                    self._fuse(kind, module, blocks)
            if isinstance(module, UNet2DConditionModel):
                self._make_lean(lean_layers(module))
        self.fused_blocks = {block for fusion in self.fusions for block in fusion.blocks}
        self.transformer_blocks = [module for module in model.modules() if isinstance(module, BasicTransformerBlock)]
        self._can_checkpoint = set(self.fused_blocks)
        if self.is_compiled:
            self._compile_stock([block for block in self.transformer_blocks if block not in self.fused_blocks])

    def _proof(self, weight: Tensor) -> Proof:
        device = weight.device.type
        with self.autocast():
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        return Proof(weight.device, dtype, self.autocast)

    def _holds(self, what: str, fusion: Fusion, function: Any, block: Any, *, calls: int = 1, batch: int = 2) -> bool:
        proof, fast = self._proof(fusion.norms_of(block)[0].weight), partial(_run_fused, fusion, function, block)
        inputs = fusion.trial_inputs(block, proof.random, batch)
        return proof.holds(f"{what} {fusion.title}", partial(fusion.call, block), fast, block, inputs, calls)

    def _fuse(self, kind: type[Fusion], model: nn.Module, blocks: Sequence[Any]) -> None:
        each_width = _first_of_each(blocks, lambda block: kind.norms_of(block)[0].weight.shape)
        if not all(self._holds("fused", kind([block]), kind.function, block) for block in each_width):
            self.keeps_more_than_planned = True
            return
        self.fusions.append(fusion := kind(blocks))
        fusion.checkpointed_blocks = self.checkpointed_blocks
        if compiles := self.is_compiled and kind is UNetFusion:
            compiled = self.compile(kind.function)
            holds = partial(self._holds, "compiled", fusion, compiled, calls=self.calls, batch=self.compiled_batch)
            self.is_compiled = all(map(holds, each_width))
            fusion.function = compiled if self.is_compiled else kind.function
        fusion.install(model)
        for tensor in chain.from_iterable(chain.from_iterable(fusion.frozen)) if compiles else ():
            if isinstance(tensor, Tensor):
                torch_private.mark_static_address(tensor)  # Or CUDA graphs would copy it each step.

    def _make_lean(self, layers: Sequence[Any]) -> None:
        for layer in _first_of_each(
            layers, lambda each: (type(each), getattr(each, "stride", 0), each.weight.shape[2:])
        ):
            proof, width = self._proof(layer.weight), getattr(layer, "in_channels", len(layer.weight))
            stock, inputs = forward_of(layer), [proof.random(2, width, 6, 10)]
            if not proof.holds("lean convolutions and norms", stock, lean_forward(layer), layer, inputs):
                self.keeps_more_than_planned = True
                return
        for layer in layers:
            layer.forward = lean_forward(layer)

    def _compile_stock(self, blocks: Sequence[Any]) -> None:
        """The weights of a model that is about to be sharded are not on the device yet, so it goes unproved."""
        compiled = {block: self.compile(block.forward) for block in blocks}
        for block in [] if self.is_sharded else blocks[:1]:
            proof, paths = self._proof(block.norm1.weight), (block.forward, compiled[block])
            stock, fast = (partial(UNetFusion.call, path) for path in paths)
            inputs = UNetFusion.trial_inputs(block, proof.random, self.compiled_batch)
            self.is_compiled = proof.holds("compiled transformer blocks", stock, fast, block, inputs, self.calls)
        for block in blocks if self.is_compiled else ():
            block.forward = compiled[block]

    def set_checkpointing(self, names: Sequence[str]) -> None:
        """From the next forward pass on, these blocks and no others use gradient checkpointing."""
        self.checkpointed_blocks.clear()
        self.checkpointed_blocks.update(map(self.model.get_submodule, names))
        for block in self.checkpointed_blocks - self._can_checkpoint:
            block.forward = partial(self._forward, block, forward_of(block))
            self._can_checkpoint.add(block)

    def _forward(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return checkpointed(forward, *args, **kwargs) if block in self.checkpointed_blocks else forward(*args, **kwargs)

    def __str__(self) -> str:
        fused = Counter(type(fusion) for fusion in self.fusions for _ in fusion.blocks)
        text = f"{fused[UNetFusion]} of {len(self.transformer_blocks)} transformer blocks fused"
        return (
            text
            + ", all compiled" * self.is_compiled
            + f", and {fused[TextFusion]} {TextFusion.title}" * bool(fused[TextFusion])
        )
