"""Before a fast path is used, it must give a stock block's output and gradients on this very device."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..console import warn
from ..errors import is_out_of_memory, summary
from ..precision.modules import evaluation_mode

Path = Callable[..., Tensor]

# Relative, for each tensor: several times what rounding gives. fp32 leaves room for TF32.
TOLERANCE = defaultdict(lambda: 1e-2, {torch.float16: 3e-2, torch.bfloat16: 0.15})


class Proof:
    """Compares a fast path with the stock one on random inputs.

    It uses no global random numbers and leaves no gradients, so a run is the same with and without it.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, autocast: Callable[[], AbstractContextManager[Any]]):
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

    def _results(self, path: Path, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the path's output, and the gradients of the inputs and weights."""
        with self.autocast():
            output = path(*inputs)
        # Not the output's own square, of which a norm's gradient would be nothing but rounding.
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        wanted = [tensor for tensor in (*inputs, *weights) if tensor.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, wanted, direction, materialize_grads=True)]

    def _agree(self, stock: Path, fast: Path, block: nn.Module, inputs: Sequence[Tensor], calls: int) -> bool:
        weights = [p for name, p in block.named_parameters() if "lora_" in name]
        dropouts = [module for module in block.modules() if isinstance(module, nn.Dropout)]
        idle_dropouts = {dropout: dropout.training for dropout in dropouts if not dropout.p}
        verdicts = []
        with torch.enable_grad(), evaluation_mode(block), self._as_if_trained(block):
            for dropout, mode in idle_dropouts.items():  # Or the compiler would make another graph for training.
                dropout.train(mode)
            stock_results = self._results(stock, inputs, weights)
            for _ in range(calls):
                if calls > 1:
                    torch.compiler.cudagraph_mark_step_begin()
                for actual, expected in zip(self._results(fast, inputs, weights), stock_results, strict=True):
                    actual = actual.float()
                    expected = expected.float()
                    verdicts.append((actual - expected).norm() <= TOLERANCE[self.dtype] * expected.norm())
        return bool(torch.stack(verdicts).all())

    def holds(
        self, what: str, stock: Path, fast: Path, block: nn.Module, inputs: Sequence[Tensor], calls: int = 1
    ) -> bool:
        """Return whether the paths agree, and warn if not. A CUDA graph is replayed only from the third call on."""
        try:
            if self._agree(stock, fast, block, inputs, calls):
                return True
            problem = "give other results than the stock ones"
        except Exception as error:  # Whatever a kernel or compiler raises here, the stock path may still work.
            if is_out_of_memory(error):
                raise
            problem = f"fail ({summary(error)})"
        warn(f"on this device, {what} {problem}, so they are not used")
        return False
