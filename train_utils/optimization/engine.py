"""Where weights, gradients and optimizer state live. Here they are whole in each process, also under DDP."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import ranks
from ..errors import TrainingError
from ..formats.checkpoint import Shard
from ..precision.manager import AutocastManager
from ..private import torch_private
from .joined_steps import JoinedSteps


class _TransparentDDP(DistributedDataParallel):
    """Lets a loss reach `model.unet` as it does in one process, and notes whether the model itself was called."""

    was_called = False

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.was_called:  # Before torch 2.13, sending the buffers again would spoil those saved for backward.
            self.require_forward_param_sync = False
        if torch.is_grad_enabled():
            self.was_called = True
        return super().forward(*args, **kwargs)


class Engine:
    """Runs backward, clips and steps on unsharded weights. The FSDP and DeepSpeed engines override what differs."""

    is_sharded = False

    def __init__(
        self,
        accelerator: Accelerator,
        precision: AutocastManager,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float,
    ) -> None:
        self.accelerator = accelerator
        self.precision = precision
        self.module = module
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self.device = precision.device
        self.scaler = precision.scaler
        self.scales_loss = precision.scaler.is_enabled()

        self._hook_tables = [table for m in module.modules() for table in torch_private.forward_hook_tables(m)]
        hooks_before_wrapping = self._hook_ids()
        self.model = self._wrap()
        self._engine_hooks = self._hook_ids() - hooks_before_wrapping

        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._joined_steps = JoinedSteps(optimizer)
        self._after_wrapping()

    def _hook_ids(self) -> set[int]:
        return {key for table in self._hook_tables for key in table}

    def _after_wrapping(self) -> None:
        for name in self.parameters:  # Adagrad makes its state at once, before the weights have moved.
            if state := self.optimizer_state(name):
                self.load_optimizer_state(name, state)

    def _wrap(self) -> nn.Module:
        model = self.accelerator.prepare_model(self.module)
        if type(model) is DistributedDataParallel:
            model.__class__ = _TransparentDDP
        return model

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Return the context for a forward pass, in which ranks exchange gradients only in a step's last batch."""
        return nullcontext() if is_last else self.accelerator.no_sync(self.model)

    def backward(self, loss: Tensor) -> None:
        if isinstance(self.model, _TransparentDDP):
            if not self.model.was_called:
                raise TrainingError(
                    "the loss must call updater.model, or the processes would not share their gradients",
                    on_every_rank=True,
                )
            self.model.was_called = False
        self.scaler.scale(loss * ranks.count()).backward()  # The ranks' gradients are averaged, not added.

    def make_gradients(self) -> None:
        """Give each trained weight a gradient of zeros, for backward to add to."""
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)

    def _gradients(self) -> list[Tensor]:
        return [self.local(p.grad) for p in self.parameters.values() if p.grad is not None]

    def gradient_norm(self) -> Tensor:
        """Unscale the gradients, and return the norm of those that this rank holds."""
        if self.scaler.is_enabled():
            self.scaler.unscale_(self.optimizer)
        gradients = self._gradients()
        if not gradients:
            raise TrainingError("the loss does not depend on any trainable parameter")
        return torch.linalg.vector_norm(torch.stack(list(torch_private.norms(gradients))))

    def without_gradient(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.grad is None]

    def whole_norm(self, by_rank: Sequence[float]) -> float:
        return math.hypot(*by_rank) if self.is_sharded else by_rank[0]

    def loss_scale(self) -> Tensor:
        return self.scaler.scale(torch.ones((), device=self.device))

    def clip(self, norm: float) -> None:
        if self.max_grad_norm and norm > self.max_grad_norm:
            torch_private.multiply_(self._gradients(), self.max_grad_norm / (norm + 1e-6))

    def update(self) -> None:
        self._joined_steps.step()

    def end_step(self, next_scale: float | None = None) -> None:
        """Set the next loss scale and drop the gradients.

        Without `next_scale`, the scaler halves the loss scale after an overflow, and doubles it now and then.
        """
        self.scaler.update(next_scale)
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
        """Make the model see changes that were made to `weights()` in place."""

    @contextmanager
    def replaced_weights(self, replacements: Mapping[str, Tensor]) -> Iterator[None]:
        """Give the trained weights other values inside the context. The real ones wait on the CPU."""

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
        """Wrap `part`, this rank's part of something shaped as the weight `name`, for a checkpoint."""
        return part

    def my_part(self, name: str, whole: Tensor) -> Tensor:
        """Cut this rank's part out of `whole`, which is shaped as the weight `name`."""
        return whole

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.parameters[name].shape)

    def optimizer_state(self, name: str) -> dict[str, Any]:
        return dict(self.optimizer.state.get(self.parameters[name], {}))

    def load_optimizer_state(self, name: str, state: dict[str, Any]) -> None:
        # Not through load_state_dict, which would round the state of a bf16 weight to bf16.
        parameter = self.parameters[name]
        counts_steps_on_device = self.optimizer.defaults.get("fused") or self.optimizer.defaults.get("capturable")
        placed = dict(state)
        for key, value in state.items():
            if isinstance(value, Tensor) and (key != "step" or counts_steps_on_device):
                placed[key] = self._place(parameter, value)
        self.optimizer.state[parameter] = placed

    def _place(self, parameter: Any, whole: Tensor) -> Tensor:
        return whole.to(parameter.device)

    def gathered(self) -> AbstractContextManager[Any]:
        """Return a context in which each rank's `module` has whole weights and can run alone. Every rank must enter."""
        return nullcontext()

    @contextmanager
    def _without_engine_hooks(self) -> Iterator[None]:
        """Take the engine's forward hooks off the model inside the context.

        They would shard the weights again after each forward pass, and wait for the other ranks before the next.
        """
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
