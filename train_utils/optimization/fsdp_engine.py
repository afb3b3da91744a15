"""FSDP2: weights, gradients and optimizer state are sharded, and gathered one block at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerate import DistributedType
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import distribute_tensor

from .. import ranks
from ..errors import TrainingError
from ..formats.checkpoint import Shard
from ..precision.gradient_checkpointing import is_block
from ..private import torch_private
from .engine import Engine


class FsdpEngine(Engine):
    is_sharded = True

    def _wrap(self) -> nn.Module:
        if self.accelerator.distributed_type == DistributedType.FSDP:
            if not self.accelerator.is_fsdp2:
                raise TrainingError("only FSDP2 is supported; set fsdp_version: 2 in the accelerate config")
            return self.accelerator.prepare(self.module, self.optimizer)[0]
        if ranks.count() == 1:
            raise TrainingError("the accelerate config asks for FSDP, but only one process was started")
        # On a CPU accelerate would silently use DDP, so shard with the same torch function that it calls on GPUs.
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        mesh = init_device_mesh(self.device.type, (ranks.count(),))
        blocks = [module for module in self.module.modules() if is_block(module)]
        for block in blocks:
            fully_shard(block, mesh=mesh)
        fully_shard(self.module, mesh=mesh)
        for group in self.optimizer.param_groups:
            group["params"] = [self.module.get_parameter(names[parameter]) for parameter in group["params"]]
        return self.module

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext()  # Holding gradients back would keep them whole on every rank.

    def local(self, tensor: Any) -> Tensor:
        return tensor.to_local() if hasattr(tensor, "to_local") else tensor

    def to_save(self, name: str, part: Tensor) -> Tensor | Shard:
        return Shard(part, self.shape(name))

    def my_part(self, name: str, whole: Tensor) -> Tensor:
        return self.local(self._place(self.parameters[name], whole))

    def optimizer_state(self, name: str) -> dict[str, Any]:
        state = super().optimizer_state(name)
        for key, value in state.items():
            if hasattr(value, "to_local"):
                state[key] = self.to_save(name, self.local(value))
        return state

    def _place(self, parameter: Any, whole: Tensor) -> Tensor:
        if whole.shape != parameter.shape:
            return whole.to(parameter.device)
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        units = [module for module in self.module.modules() if isinstance(module, FSDPModule)]
        torch_private.start_fsdp(self.module)
        for unit in units:
            unit.unshard()
        try:
            with self._without_engine_hooks():
                yield
        finally:
            for unit in units:
                unit.reshard()
