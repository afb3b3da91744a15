"""Before a fast path is used, it must give a stock block's output and gradients on this very device.

Both paths round, and where attention is sharp, rounding grows. So each is compared with the stock block in fp32.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..precision.devices import without_tf32
from ..precision.modules import evaluation_mode
from .quantization import QuantizedConv2d, QuantizedLinear

Path = Callable[..., Tensor]
Autocast = Callable[[], AbstractContextManager[Any]]

# Relative, for each tensor: several times what rounding gives. fp32 leaves room for TF32.
TOLERANCE = defaultdict(lambda: 1e-2, {torch.float16: 3e-2, torch.bfloat16: 0.15})
STOCK_ERRORS = 3  # A fast path may also be off by this many times the stock path's own error,
MOST_ERROR = 0.5  # but never so far that a missing gradient would pass.


@contextmanager
def _in_fp32(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Make the block compute in fp32 inside the context, with the values that its weights have now."""
    halves = {p: p.data for p in block.parameters() if p.dtype in (torch.float16, torch.bfloat16)}
    quantized = [module for module in block.modules() if isinstance(module, QuantizedLinear | QuantizedConv2d)]
    compute_dtypes = {layer: layer.compute_dtype for layer in quantized}
    try:
        for parameter, half in halves.items():
            parameter.data = half.float()
        for layer in quantized:
            layer.compute_dtype = torch.float32
        with torch.autocast(device.type, enabled=False), without_tf32():
            yield
    finally:
        for parameter, half in halves.items():
            parameter.data = half
        for layer, dtype in compute_dtypes.items():
            layer.compute_dtype = dtype


def _errors(results: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    """Return each result's relative error."""
    pairs = zip(results, exact, strict=True)
    return torch.stack([(result - right).norm() / right.norm().clamp(min=1e-30) for result, right in pairs])


class Proof:
    """Compares a fast path with the stock one on random inputs.

    It uses no global random numbers and leaves no gradients, so a run is the same with and without it.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, autocast: Autocast) -> None:
        self.device = device
        self.dtype = dtype
        self.autocast = autocast
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype).requires_grad_()

    @contextmanager
    def _as_if_trained(self, block: nn.Module) -> Iterator[None]:
        """Give the LoRAs random up matrices inside the context. A new LoRA's are zero, which would hide any fault."""
        ups = {p: p.data for name, p in block.named_parameters() if ".lora_B." in name}
        try:
            for up in ups:
                up.data = (self.random(*up.shape).detach() / (4 * math.sqrt(up.shape[1]))).to(up.dtype)
            yield
        finally:
            for up, original in ups.items():
                up.data = original

    def _results(
        self, path: Path, inputs: Sequence[Tensor], weights: Sequence[Tensor], autocast: Autocast
    ) -> list[Tensor]:
        """Return the path's output, and the gradients of the inputs and weights."""
        with autocast():
            output = path(*inputs)
        # Not the output's own square, of which a norm's gradient would be nothing but rounding.
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        wanted = [tensor for tensor in (*inputs, *weights) if tensor.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, wanted, direction, materialize_grads=True)]

    def holds(self, stock: Path, fast: Path, block: nn.Module, inputs: Sequence[Tensor], calls: int = 1) -> bool:
        """Whether `fast` comes about as near to fp32 as `stock` does, in each of `calls` calls."""
        weights = [p for name, p in block.named_parameters() if "lora_" in name]
        dropouts = [module for module in block.modules() if isinstance(module, nn.Dropout)]
        idle_dropouts = {dropout: dropout.training for dropout in dropouts if not dropout.p}
        with torch.enable_grad(), evaluation_mode(block), self._as_if_trained(block):
            for dropout, mode in idle_dropouts.items():  # Or the compiler would make another graph for training.
                dropout.train(mode)
            with _in_fp32(block, self.device):
                wide = torch.promote_types(self.dtype, torch.float32)
                wide_inputs = [x.detach().to(wide).requires_grad_(x.requires_grad) for x in inputs]
                exact = self._results(stock, wide_inputs, weights, nullcontext)
            stock_errors = _errors(self._results(stock, inputs, weights, self.autocast), exact).nan_to_num(0)
            allowed = (STOCK_ERRORS * stock_errors).clamp(TOLERANCE[self.dtype], MOST_ERROR)

            verdicts = []
            for _ in range(calls):
                if calls > 1:
                    torch.compiler.cudagraph_mark_step_begin()
                verdicts.append(_errors(self._results(fast, inputs, weights, self.autocast), exact) <= allowed)
        return bool(torch.stack(verdicts).all())
