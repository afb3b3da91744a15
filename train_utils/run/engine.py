"""Where weights, gradients and optimizer state live: whole in each process (also under DDP), or sharded by FSDP2."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor, nn

from .. import ranks
from ..errors import TrainingError
from ..models.footprint import BLOCK_TYPES
from .checkpoint_files import Shard
from .session import Run


class Engine:
    is_sharded = False

    def __init__(self, run: Run, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.accelerator, self.precision, self.max_grad_norm = run.accelerator, run.precision, run.opts.max_grad_norm
        self.module, self.optimizer, self.scaler = module, optimizer, run.precision.scaler
        self._hook_tables = [table for m in module.modules() for table in (m._forward_pre_hooks, m._forward_hooks)]
        own_hooks = {key for table in self._hook_tables for key in table}
        self.model = self._wrap()
        self._engine_hooks = {key for table in self._hook_tables for key in table} - own_hooks
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._after_wrapping()

    def _after_wrapping(self) -> None:
        pass

    def _wrap(self) -> nn.Module:
        return self.accelerator.prepare_model(self.module)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Around a forward pass. Ranks exchange gradients only in a step's last batch."""
        return nullcontext() if is_last else self.accelerator.no_sync(self.model)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss * ranks.count()).backward()  # The ranks' gradients are averaged, not added.

    def _gradients(self) -> list[Tensor]:
        return [self.local(p.grad) for p in self.parameters.values() if p.grad is not None]

    def gradient_norm(self) -> Tensor:
        """Unscale the gradients, and return the norm of those that this rank holds."""
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer)
        gradients = self._gradients()
        if not gradients:
            raise TrainingError("the loss does not depend on any trainable parameter")
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, dtype=torch.float32)))

    def whole_norm(self, by_rank: Sequence[float]) -> float:
        return math.hypot(*by_rank) if self.is_sharded else by_rank[0]

    def loss_scale(self) -> Tensor:
        return self.scaler.scale(torch.ones((), device=self.precision.device))

    def clip(self, norm: float) -> None:
        if self.max_grad_norm and norm > self.max_grad_norm:
            torch._foreach_mul_(self._gradients(), self.max_grad_norm / (norm + 1e-6))

    def update(self) -> None:
        self.optimizer.step()

    def end_step(self) -> None:
        self.scaler.update()
        self.optimizer.zero_grad()

    def scaler_state(self) -> dict[str, Any]:
        return self.scaler.state_dict()

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(self.scaler.state_dict() | state)

    def local(self, tensor: Tensor) -> Tensor:
        return tensor

    def weights(self) -> dict[str, Tensor]:
        """This rank's part of each trained weight. Changing them in place changes the model."""
        return {name: self.local(parameter.detach()) for name, parameter in self.parameters.items()}

    def weights_changed(self) -> None:
        """Call after changing `weights()` in place."""

    @contextmanager
    def replaced_weights(self, replacements: Mapping[str, Tensor]) -> Iterator[None]:
        def put(parts: Mapping[str, Tensor]) -> None:
            for name, weight in self.weights().items():
                weight.copy_(parts[name])
            self.weights_changed()

        live = {name: weight.to("cpu", copy=True) for name, weight in self.weights().items()}
        put(replacements)
        try:
            yield
        finally:
            put(live)

    def to_save(self, name: str, part: Tensor) -> Tensor | Shard:
        """`part` is this rank's part of something shaped as the weight `name`."""
        return part

    def my_part(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.parameters[name].shape)

    def optimizer_state(self, name: str) -> dict[str, Any]:
        return dict(self.optimizer.state.get(self.parameters[name], {}))

    def load_optimizer_state(self, name: str, state: dict[str, Any]) -> None:
        # Not through load_state_dict, which would round the state of a bf16 weight to bf16.
        parameter, is_fused = self.parameters[name], self.optimizer.defaults.get("fused")
        self.optimizer.state[parameter] = {
            key: self._place(parameter, value) if isinstance(value, Tensor) and (key != "step" or is_fused) else value
            for key, value in state.items()
        }

    def _place(self, parameter: Any, whole: Tensor) -> Tensor:
        return whole.to(parameter.device)

    def gathered(self) -> AbstractContextManager[Any]:
        """Inside it, each rank's `module` has whole weights and can run alone. Every rank must enter it."""
        return nullcontext()

    @contextmanager
    def _without_engine_hooks(self) -> Iterator[None]:
        """They would shard the weights again after each forward pass, and wait for the other ranks before the next."""
        saved = [dict(table) for table in self._hook_tables]
        for table in self._hook_tables:
            for key in self._engine_hooks & table.keys():
                del table[key]
        try:
            yield
        finally:
            for table, hooks in zip(self._hook_tables, saved, strict=True):
                hooks |= table  # transformers adds hooks of its own on first use.
                table.clear()
                table.update(hooks)


class FsdpEngine(Engine):
    is_sharded = True

    def _wrap(self) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if self.accelerator.distributed_type == DistributedType.FSDP:
            if not self.accelerator.is_fsdp2:
                raise TrainingError("only FSDP2 is supported; set fsdp_version: 2 in the accelerate config")
            return self.accelerator.prepare(self.module, self.optimizer)[0]
        if ranks.count() == 1:
            raise TrainingError("the accelerate config asks for FSDP, but only one process was started")
        # On a CPU accelerate would silently use DDP, so shard with the same torch function that it calls on GPUs.
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        mesh = init_device_mesh(self.precision.device.type, (ranks.count(),))
        for block in [m for m in self.module.modules() if isinstance(m, BLOCK_TYPES)]:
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
        state = super().optimizer_state(name).items()
        return {key: self.to_save(name, self.local(v)) if hasattr(v, "to_local") else v for key, v in state}

    def _place(self, parameter: Any, whole: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        if whole.shape != parameter.shape:
            return whole.to(parameter.device)
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        from torch.distributed.fsdp import FSDPModule

        units = [module for module in self.module.modules() if isinstance(module, FSDPModule)]
        self.module._get_fsdp_state()._lazy_init()  # type: ignore[operator]
        for unit in units:
            unit.unshard()
        try:
            with self._without_engine_hooks():
                yield
        finally:
            for unit in units:
                unit.reshard()


def engine_class() -> type[Engine]:
    if ranks.engine_name() == "deepspeed":
        from .deepspeed_engine import DeepSpeedEngine

        return DeepSpeedEngine
    return FsdpEngine if ranks.engine_name() == "fsdp" else Engine
