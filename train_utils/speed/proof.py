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
    """It uses no global random numbers and leaves no gradients, so a run is the same with and without it."""

    def __init__(self, device: torch.device, dtype: torch.dtype, autocast: Callable[[], AbstractContextManager[Any]]):
        self.device, self.dtype, self.autocast = device, dtype, autocast
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype).requires_grad_()

    @contextmanager
    def _as_if_trained(self, block: nn.Module) -> Iterator[None]:
        """A new LoRA's up matrices are zero, which would hide any fault in it."""
        ups = {p: p.data for name, p in block.named_parameters() if ".lora_B." in name}
        try:
            for up in ups:
                up.data = (self.random(*up.shape).detach() / (4 * math.sqrt(up.shape[1]))).to(up.dtype)
            yield
        finally:
            for up, own in ups.items():
                up.data = own

    def _results(self, path: Path, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        with self.autocast():
            output = path(*inputs)
        # Not the output's own square, of which a norm's gradient would be nothing but rounding.
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
        wanted = [tensor for tensor in (*inputs, *weights) if tensor.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, wanted, direction, materialize_grads=True)]

    def _agree(self, stock: Path, fast: Path, block: nn.Module, inputs: Sequence[Tensor], calls: int) -> bool:
        weights = [p for name, p in block.named_parameters() if "lora_" in name]
        idle = {each: each.training for each in block.modules() if isinstance(each, nn.Dropout) and not each.p}
        with torch.enable_grad(), evaluation_mode(block), self._as_if_trained(block):
            for dropout, mode in idle.items():  # Or the compiler would make another graph for training.
                dropout.train(mode)
            expected, verdicts = self._results(stock, inputs, weights), []
            for _ in range(calls):
                torch.compiler.cudagraph_mark_step_begin() if calls > 1 else None
                for mine, theirs in zip(self._results(fast, inputs, weights), expected, strict=True):
                    mine, theirs = mine.float(), theirs.float()
                    verdicts.append((mine - theirs).norm() <= TOLERANCE[self.dtype] * theirs.norm())
        return bool(torch.stack(verdicts).all())

    def holds(
        self, what: str, stock: Path, fast: Path, block: nn.Module, inputs: Sequence[Tensor], calls: int = 1
    ) -> bool:
        """Otherwise it says so. A CUDA graph is replayed only from the third of its `calls` on."""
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
