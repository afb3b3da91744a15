"""Applying fusion and compilation to a script's model.

The fast paths rely on the internals of diffusers, peft, transformers and torch, which any release may change. So all
of a path's code, from its imports to its proof, runs inside `_attempt`. Whatever fails there, the stock path stays.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn
from transformers import CLIPTextConfig

from ..console import warn
from ..errors import is_out_of_memory, summary
from ..options.groups import SpeedOptions
from ..precision.gradient_checkpointing import Checkpointing
from ..precision.modules import forward_of
from ..private import torch_private
from .blocks import call_block, transformer_blocks, trial_inputs
from .proof import Proof

if TYPE_CHECKING:
    from .fusion import Fusion


class _Unfit(Exception):
    """A fast path must not be used. The message follows its name in the warning."""


def _require(is_proved: bool) -> None:
    if not is_proved:
        raise _Unfit("give other results than the stock ones")


def _first_of_each(modules: Iterable[Any], kind_of: Callable[[Any], object]) -> list[Any]:
    """Return the first module of each kind."""
    return list({kind_of(module): module for module in reversed(list(modules))}.values())


def _run_fused(
    fusion: "Fusion", function: Callable[..., Tensor], block: Any, hidden: Tensor, context: Tensor
) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        arguments = fusion.arguments(context, has_adapters=True, with_dropout=False)
    return function(hidden, *arguments[fusion.blocks.index(block)])


def _mark_weights_static(fusion: "Fusion") -> None:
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
        self.fused_blocks: set[nn.Module] = set()
        self.transformer_blocks = transformer_blocks(model)
        self._failures: dict[str, str] = {}  # What is wrong with each path that is not used.

        if not (opts.no_fusion or is_sharded):
            self._fuse_all()
        unfused = [block for block in self.transformer_blocks if block not in self.fused_blocks]
        if self.is_compiled and unfused:
            with self._compiling():
                self._compile_stock(unfused)
        if self._failures:
            failures = "; ".join(f"{what} {problem}" for what, problem in self._failures.items())
            warn(f"with this device and these library versions, {failures}. They are not used, which costs speed")

    @contextmanager
    def _attempt(self, what: str) -> Iterator[None]:
        """Around setting up a fast path. It must change what the model computes only once nothing more can fail."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._failures[what] = str(error) if isinstance(error, _Unfit) else f"fail ({summary(error)})"

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        self.is_compiled = False
        with self._attempt("compiled transformer blocks"):
            yield
            self.is_compiled = True

    def _fuse_all(self) -> None:
        modules = list(self.model.modules())
        for unet in (module for module in modules if isinstance(module, UNet2DConditionModel)):
            with self._attempt("fused transformer blocks"):
                from .fused_unet import UNetFusion

                self._fuse(UNetFusion, [unet], compiles=self.is_compiled)
            with self._attempt("lean convolutions and norms"):
                self._make_lean(unet)

        text_modules = [module for module in modules if isinstance(getattr(module, "config", None), CLIPTextConfig)]
        if text_modules:
            with self._attempt("fused text encoder layers"):
                from .fused_text import TextFusion

                self._fuse(TextFusion, text_modules, compiles=False)

    def _proof(self, weight: Tensor) -> Proof:
        device = weight.device.type
        with self.autocast():
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        return Proof(weight.device, dtype, self.autocast)

    def _prove_fused(self, fusion: "Fusion", function: Any, block: Any, *, calls: int = 1, batch: int = 2) -> None:
        """Raise unless `function` gives the results of the stock `block`."""
        proof = self._proof(fusion.norms_of(block)[0].weight)
        stock = partial(fusion.call, block)
        fast = partial(_run_fused, fusion, function, block)
        _require(proof.holds(stock, fast, block, fusion.trial_inputs(block, proof.random, batch), calls))

    def _fuse(self, kind: type["Fusion"], models: Sequence[nn.Module], *, compiles: bool) -> None:
        fusable = {model: blocks for model in models if (blocks := kind.fusable_blocks(model))}
        if not fusable and not kind.knows_the_libraries():
            raise _Unfit("were written for other code than the libraries now have")
        for model, blocks in fusable.items():
            one_per_width = _first_of_each(blocks, lambda block: kind.norms_of(block)[0].weight.shape)
            for block in one_per_width:
                self._prove_fused(kind([block]), kind.function, block)
            fusion = kind(blocks)
            if compiles:
                with self._compiling():
                    self._compile_fused(fusion, one_per_width)
            fusion.install(model, self.checkpointing)
            self.fused_blocks.update(blocks)

    def _compile_fused(self, fusion: "Fusion", one_per_width: Sequence[Any]) -> None:
        compiled = self.compile(fusion.function)
        for block in one_per_width:
            self._prove_fused(fusion, compiled, block, calls=self.proof_calls, batch=self.compiled_batch)
        _mark_weights_static(fusion)
        fusion.function = compiled

    def _make_lean(self, unet: nn.Module) -> None:
        from .frozen_layers import lean_forward, lean_layers

        def kind_of(layer: Any) -> object:
            kernel_size = layer.weight.shape[2:]
            return type(layer), getattr(layer, "stride", 0), kernel_size

        layers = lean_layers(unet)
        for layer in _first_of_each(layers, kind_of):
            proof = self._proof(layer.weight)
            channels = getattr(layer, "in_channels", len(layer.weight))
            _require(proof.holds(forward_of(layer), lean_forward(layer), layer, [proof.random(2, channels, 6, 10)]))
        for layer in layers:
            layer.forward = lean_forward(layer)

    def _compile_stock(self, blocks: Sequence[Any]) -> None:
        """Compile the transformer blocks that are not fused."""
        compiled = {block: self.compile(block.forward) for block in blocks}
        # The weights of a model that is about to be sharded are not on the device yet, so it goes unproved.
        if not self.is_sharded:
            block = blocks[0]
            proof = self._proof(block.norm1.weight)
            stock = partial(call_block, block.forward)
            fast = partial(call_block, compiled[block])
            inputs = trial_inputs(block, proof.random, self.compiled_batch)
            _require(proof.holds(stock, fast, block, inputs, self.proof_calls))
        for block in blocks:
            block.forward = compiled[block]

    def __str__(self) -> str:
        fused = len(self.fused_blocks.intersection(self.transformer_blocks))
        text = f"{fused} of {len(self.transformer_blocks)} transformer blocks fused"
        if self.is_compiled:
            text += ", all compiled"
        if text_layers := len(self.fused_blocks) - fused:
            text += f", and {text_layers} text encoder layers"
        return text
