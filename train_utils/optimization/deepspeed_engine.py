"""DeepSpeed ZeRO 2 and 3. It keeps fp32 weights and optimizer state in flat partitions, and clips and steps.

It has no public way to read or write a partition, so this file uses its internals, and pyproject.toml caps it.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import deepspeed
import torch
from accelerate import DeepSpeedPlugin
from deepspeed.utils import safe_get_full_fp32_param, set_z3_leaf_modules
from torch import Tensor, nn

from .. import ranks
from ..errors import TrainingError
from ..formats.checkpoint import Shard
from ..precision.gradient_checkpointing import is_block
from .engine import Engine


class Fragment(NamedTuple):
    """This rank's part of a weight is `flat[offset : offset + size]`. In the flattened weight it begins at `start`."""

    flat: Tensor
    offset: int
    size: int
    start: int

    def of(self, flat: Tensor) -> Tensor:
        return flat.detach().narrow(0, self.offset, self.size)


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the entries that are "auto", at any depth."""
    kept = {}
    for key, value in config.items():
        if isinstance(value, dict):
            kept[key] = _without_auto(value)
        elif value != "auto":
            kept[key] = value
    return kept


def _is_per_element(state: Any) -> bool:
    """Whether this optimizer state has a value for each element of the weights, as a step count does not."""
    return isinstance(state, Tensor) and state.ndim > 0


def _with_gradient_for_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """ZeRO-3 frees a block's weights once its input has its gradient. If that needs none, it frees them too early."""
    hidden_states, *others = args
    if hidden_states.requires_grad or not torch.is_grad_enabled():
        return args
    return hidden_states.detach().requires_grad_(), *others


class DeepSpeedEngine(Engine):
    is_sharded = True
    model: Any

    def _wrap(self) -> nn.Module:
        # Initialised here and not by accelerate, which would skip it on a CPU and step inside backward.
        config = _without_auto(DeepSpeedPlugin().deepspeed_config)
        mixed_precision = self.precision.mixed_precision
        zero = config.get("zero_optimization", {})
        self.stage = zero.get("stage")
        offloads = any(
            zero.get(key, {}).get("device", "none") != "none" for key in ("offload_optimizer", "offload_param")
        )
        if self.stage not in (2, 3) or offloads or "optimizer" in config or "scheduler" in config:
            raise TrainingError(
                "DeepSpeed works with zero_stage 2 or 3, and without its offloading, optimizer or scheduler"
            )
        config.pop("train_batch_size", None)
        config |= {
            "train_micro_batch_size_per_gpu": 1,  # The loss arrives already weighted.
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self.max_grad_norm,
            "zero_allow_untested_optimizer": True,
            "fp16": {"enabled": mixed_precision == "fp16", "hysteresis": 1},
            "bf16": {"enabled": mixed_precision == "bf16", "check_grad_overflow": True},
            "steps_per_print": None,
        }
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=False)
        self._fp32_weights = {name: p.detach() for name, p in self.module.named_parameters() if p.requires_grad}
        self._shapes = {name: tuple(weight.shape) for name, weight in self._fp32_weights.items()}
        block_types = {type(module) for module in self.module.modules() if is_block(module)}
        set_z3_leaf_modules(self.module, list(block_types), raise_if_not_found=False)
        for block in self.module.modules():
            is_trained = is_block(block) and any(weight.requires_grad for weight in block.parameters())
            if is_trained and self.stage == 3:
                block.register_forward_pre_hook(_with_gradient_for_input)
        engine, self.zero, _, _ = deepspeed.initialize(model=self.module, optimizer=self.optimizer, config=config)
        if self.scales_loss:  # The updater decides when to stop, and names the images.
            self.zero.loss_scaler.raise_error_at_min_scale = False
        return engine

    def _after_wrapping(self) -> None:
        self._fragments = {name: self._fragment(name) for name in self.parameters}
        for name, part in self.weights().items():  # DeepSpeed made its fp32 weights from half ones.
            part.copy_(self.my_part(name, self._fp32_weights.pop(name)))
        self.weights_changed()

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        self.model.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.model.backward(loss * ranks.count())

    def make_gradients(self) -> None:
        """Do nothing: DeepSpeed adds up gradients in buffers of its own."""

    def gradient_norm(self) -> Tensor:
        """Take DeepSpeed's step, which is the only way to learn the norm. It skips the update if that is not finite."""
        self._scale_of_step = float(self.zero.loss_scale)
        if self.scales_loss:
            self._last_overflow = self.zero.loss_scaler.last_overflow_iter
        self.model.step()
        norm = self.model.get_global_grad_norm() if self.model.was_step_applied() else float("inf")
        return torch.as_tensor(norm, dtype=torch.float32, device=self.device).reshape(())

    def without_gradient(self) -> list[str]:
        return []  # It takes the gradients away as they arrive.

    def whole_norm(self, by_rank: Sequence[float]) -> float:
        return by_rank[0]

    def loss_scale(self) -> Tensor:
        return torch.tensor(self._scale_of_step, device=self.device)

    def clip(self, norm: float) -> None:
        pass

    def update(self) -> None:
        pass

    def end_step(self, next_scale: float | None = None) -> None:
        if self.scales_loss and next_scale is not None:  # DeepSpeed has already taken the step for an overflow.
            self.zero.loss_scaler.cur_scale = next_scale
            self.zero.loss_scaler.last_overflow_iter = self._last_overflow

    def scaler_state(self) -> dict[str, Any]:
        return {"scale": float(self.zero.loss_scale)} if self.scales_loss else {}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if self.scales_loss:
            self.zero.loss_scaler.cur_scale = state["scale"]

    def _fragment(self, name: str) -> Fragment:
        parameter: Any = self.parameters[name]
        if self.stage == 3:
            group, offset, size = self.zero.grad_position[self.zero.get_param_id(parameter)]
            return Fragment(self.zero.fp32_partitioned_groups_flat[group], offset, size, start=ranks.index() * size)

        group = next(i for i, members in enumerate(self.zero.bit16_groups) if any(p is parameter for p in members))
        flat = self.zero.single_partition_of_fp32_groups[group]
        mapping = parameter._hp_mapping
        if mapping is None:  # Other ranks hold all of this weight.
            return Fragment(flat, offset=0, size=0, start=0)
        address = mapping.hp_fragment_address
        return Fragment(flat, offset=address.start, size=address.numel, start=mapping.lp_fragment_address.start)

    def weights(self) -> dict[str, Tensor]:
        return {name: fragment.of(fragment.flat) for name, fragment in self._fragments.items()}

    def weights_changed(self) -> None:
        if self.stage == 2:
            self.zero.update_lp_params()
            return
        self.zero._partition_all_parameters()
        for group in range(len(self.zero.fp16_groups)):
            self.zero._reassign_or_swap_out_partitioned_parameters(group)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def to_save(self, name: str, part: Tensor) -> Tensor | Shard:
        return Shard(part, self.shape(name))

    def my_part(self, name: str, whole: Tensor) -> Tensor:
        fragment = self._fragments[name]
        part = whole.flatten()[fragment.start : fragment.start + fragment.size]
        return nn.functional.pad(part, (0, fragment.size - len(part))).to(fragment.flat.device)

    def optimizer_state(self, name: str) -> dict[str, Any]:
        fragment = self._fragments[name]
        state = dict(self.optimizer.state.get(fragment.flat, {}))
        for key, value in state.items():
            if _is_per_element(value):
                state[key] = self.to_save(name, fragment.of(value))
        return state

    def load_optimizer_state(self, name: str, state: dict[str, Any]) -> None:
        fragment = self._fragments[name]
        flat_state = self.optimizer.state[fragment.flat]
        for key, whole in state.items():
            if not _is_per_element(whole):
                flat_state[key] = whole.to(fragment.flat.device) if self.optimizer.defaults.get("fused") else whole
                continue
            if flat_state.get(key) is None:
                flat_state[key] = torch.zeros_like(fragment.flat)
            fragment.of(flat_state[key]).copy_(self.my_part(name, whole))

    @contextmanager
    def gathered(self) -> Iterator[None]:
        fp32_weights = {parameter: safe_get_full_fp32_param(parameter) for parameter in self.parameters.values()}
        all_parameters = list(self.module.parameters())
        with deepspeed.zero.GatheredParameters(all_parameters, enabled=self.stage == 3), self._without_engine_hooks():
            live = {parameter: parameter.data for parameter in fp32_weights}
            try:
                for parameter, weight in fp32_weights.items():
                    parameter.data = weight
                yield
            finally:
                for parameter, weight in live.items():
                    parameter.data = weight
