"""Applying fusion and compilation to a script's model."""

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
from ..precision.gradient_checkpointing import Checkpointing
from ..precision.modules import forward_of
from ..private import torch_private
from .frozen_layers import lean_forward, lean_layers
from .fused_text import TextFusion
from .fused_unet import UNetFusion
from .fusion import Fusion
from .proof import Proof


def _first_of_each(modules: Iterable[Any], kind_of: Callable[[Any], object]) -> list[Any]:
    """Return the first module of each kind."""
    return list({kind_of(module): module for module in reversed(list(modules))}.values())


def _run_fused(fusion: Fusion, function: Callable[..., Tensor], block: Any, hidden: Tensor, context: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        arguments = fusion.arguments(context, has_adapters=True, with_dropout=False)
    return function(hidden, *arguments[fusion.blocks.index(block)])


def _mark_weights_static(fusion: Fusion) -> None:
    """Tell the compiler that the frozen weights never move, or CUDA graphs would copy them each step."""
    for projection in chain.from_iterable(fusion.frozen):
        for field in projection:
            if isinstance(field, Tensor):
                torch_private.mark_static_address(field)


class Speedups:
    """Fuses and compiles a model's blocks. Create it once `model` is on its device and in its dtypes.

    `autocast` is the context of the model's forward passes.
    """

    def __init__(
        self,
        model: nn.Module,
        opts: SpeedOptions,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        *,
        is_sharded: bool = False,
        batch_size: int = 2,
    ) -> None:
        self.model = model
        self.autocast = autocast
        self.is_sharded = is_sharded
        self.is_compiled = opts.compile
        self.proof_calls = 3 if opts.cuda_graphs else 1  # A CUDA graph is replayed only from the third call on.
        # So that training reuses the proved graph: the compiler treats a 1 apart, and ties sizes that happen to agree.
        self.compiled_batch = 1 if batch_size == 1 else 7
        self.compile = partial(torch.compile, dynamic=True, mode="reduce-overhead" if opts.cuda_graphs else None)
        self.checkpointing = Checkpointing(model)
        self.fusions: list[Fusion] = []

        if not (opts.no_fusion or is_sharded):
            self._fuse_all()
        self.fused_blocks = {block for fusion in self.fusions for block in fusion.blocks}
        self.transformer_blocks = [module for module in model.modules() if isinstance(module, BasicTransformerBlock)]
        if self.is_compiled:
            self._compile_stock([block for block in self.transformer_blocks if block not in self.fused_blocks])

    def _fuse_all(self) -> None:
        for module in list(self.model.modules()):
            for kind in (UNetFusion, TextFusion):
                if blocks := kind.fusable_blocks(module):
                    self._fuse(kind, module, blocks)
            if isinstance(module, UNet2DConditionModel):
                self._make_lean(lean_layers(module))

    def _proof(self, weight: Tensor) -> Proof:
        device = weight.device.type
        with self.autocast():
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        return Proof(weight.device, dtype, self.autocast)

    def _holds(self, what: str, fusion: Fusion, function: Any, block: Any, *, calls: int = 1, batch: int = 2) -> bool:
        """Whether `function` gives the results of the stock `block`."""
        proof = self._proof(fusion.norms_of(block)[0].weight)
        stock = partial(fusion.call, block)
        fast = partial(_run_fused, fusion, function, block)
        inputs = fusion.trial_inputs(block, proof.random, batch)
        return proof.holds(f"{what} {fusion.title}", stock, fast, block, inputs, calls)

    def _fuse(self, kind: type[Fusion], model: nn.Module, blocks: Sequence[Any]) -> None:
        one_per_width = _first_of_each(blocks, lambda block: kind.norms_of(block)[0].weight.shape)
        if not all(self._holds("fused", kind([block]), kind.function, block) for block in one_per_width):
            return
        fusion = kind(blocks)
        self.fusions.append(fusion)

        compiles = self.is_compiled and kind is UNetFusion
        if compiles:
            compiled = self.compile(kind.function)
            self.is_compiled = all(
                self._holds("compiled", fusion, compiled, block, calls=self.proof_calls, batch=self.compiled_batch)
                for block in one_per_width
            )
            fusion.function = compiled if self.is_compiled else kind.function
        fusion.install(model, self.checkpointing)
        if compiles:
            _mark_weights_static(fusion)

    def _make_lean(self, layers: Sequence[Any]) -> None:
        def kind_of(layer: Any) -> object:
            kernel_size = layer.weight.shape[2:]
            return type(layer), getattr(layer, "stride", 0), kernel_size

        for layer in _first_of_each(layers, kind_of):
            proof = self._proof(layer.weight)
            channels = getattr(layer, "in_channels", len(layer.weight))
            inputs = [proof.random(2, channels, 6, 10)]
            if not proof.holds("lean convolutions and norms", forward_of(layer), lean_forward(layer), layer, inputs):
                return
        for layer in layers:
            layer.forward = lean_forward(layer)

    def _compile_stock(self, blocks: Sequence[Any]) -> None:
        """Compile the transformer blocks that are not fused."""
        compiled = {block: self.compile(block.forward) for block in blocks}
        # The weights of a model that is about to be sharded are not on the device yet, so it goes unproved.
        if blocks and not self.is_sharded:
            block = blocks[0]
            proof = self._proof(block.norm1.weight)
            stock = partial(UNetFusion.call, block.forward)
            fast = partial(UNetFusion.call, compiled[block])
            inputs = UNetFusion.trial_inputs(block, proof.random, self.compiled_batch)
            self.is_compiled = proof.holds("compiled transformer blocks", stock, fast, block, inputs, self.proof_calls)
        if self.is_compiled:
            for block in blocks:
                block.forward = compiled[block]

    def __str__(self) -> str:
        fused = Counter(type(fusion) for fusion in self.fusions for _ in fusion.blocks)
        text = f"{fused[UNetFusion]} of {len(self.transformer_blocks)} transformer blocks fused"
        if self.is_compiled:
            text += ", all compiled"
        if fused[TextFusion]:
            text += f", and {fused[TextFusion]} {TextFusion.title}"
        return text
