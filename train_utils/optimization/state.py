"""All that training changes, to and from a checkpoint. Frozen weights are not part of it."""

import copy
from dataclasses import asdict
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ..console import warn
from ..errors import TrainingError
from ..formats.checkpoint import Checkpoint, Shard
from ..formats.nested_state import is_by_columns, pack, unpack
from ..private import torch_private
from .checks import needs_arguments
from .ema import EMA
from .engine import Engine
from .loss_scale import MIN_LOSS_SCALE, LossScaleHistory

Tensors = dict[str, Tensor | Shard]
# The attributes that torch itself, its schedulers and its gradient scaler set on any optimizer.
TORCH_ATTRIBUTES = {*vars(torch.optim.SGD([torch.zeros(1)])), "_opt_called", "grad_scale", "found_inf"}


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _is_plain(value: Any) -> bool:
    """Whether `value` is data that a checkpoint can hold, with no weight or other object in it."""
    if isinstance(value, dict):
        return all(_is_plain(key) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(_is_plain(item) for item in value)
    if isinstance(value, torch.nn.Parameter):
        return False
    return value is None or isinstance(value, Number | str | Tensor)


def _changed(now: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that training may have changed, such as a scheduled rate or Prodigy's estimates.

    The others are not saved, so that a flag that is changed on resuming takes effect.
    """
    return {
        key: value
        for key, value in now.items()
        if key not in first or isinstance(value, Tensor | list | dict) or value != first[key]
    }


class TrainingState:
    """Saves and loads the trained weights, their average, the optimizer, the scheduler and the loss scale."""

    def __init__(self, engine: Engine, lr_scheduler: Any, ema: EMA | None, steps_done: int) -> None:
        self.engine = engine
        self.optimizer = engine.optimizer
        self.lr_scheduler = lr_scheduler
        self.ema = ema
        self.steps_done = steps_done
        self.bad_steps = 0  # In a row, with a loss or gradient that was not finite.
        self.loss_scale_history = LossScaleHistory()
        # The weights that --fused_backward had already given the next step's update when that step failed.
        self.updated_early: set[str] = set()
        self._first_settings = [copy.deepcopy(_settings(group)) for group in self.optimizer.param_groups]
        self._first_attributes = copy.deepcopy(self._attributes())

    @property
    def scheduler_steps(self) -> int | None:
        return getattr(self.lr_scheduler, "last_epoch", None)

    def step_scheduler(self, times: int) -> None:
        """Step the scheduler `times` times, unless its `step` needs an argument such as a loss."""
        if self.lr_scheduler is not None and not needs_arguments(self.lr_scheduler.step):
            for _ in range(times):
                self.lr_scheduler.step()

    def buffers(self) -> dict[str, Tensor]:
        return torch_private.persistent_buffers(self.engine.module)

    def buffers_with_copies(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer and a copy of it, from which a pass can be undone."""
        return [(buffer, buffer.clone()) for buffer in self.buffers().values()]

    def _pack_changed_settings(self, tensors: Tensors) -> list[dict[str, Any]]:
        """Return each parameter group's changed settings. Their tensors go into `tensors`."""
        packed = []
        for index, (group, first) in enumerate(zip(self.optimizer.param_groups, self._first_settings, strict=True)):
            changed = _changed(_settings(group), first)
            packed.append({key: pack(value, f"group/{index}/{key}", tensors) for key, value in changed.items()})
        return packed

    def _attributes(self) -> dict[str, Any]:
        """Return what the optimizer keeps outside its `state_dict`, such as a step count or a running mean."""
        attributes = vars(self.optimizer)
        return {key: value for key, value in attributes.items() if key not in TORCH_ATTRIBUTES and _is_plain(value)}

    def _extra_entries(self) -> dict[str, Any]:
        """What an optimizer that wraps another, or overrides `state_dict`, adds to torch's two entries."""
        if type(self.optimizer).state_dict is torch.optim.Optimizer.state_dict:
            return {}
        return {key: v for key, v in self.optimizer.state_dict().items() if key not in ("state", "param_groups")}

    def save(self) -> tuple[dict[str, Any], Tensors]:
        """Return the state as values for JSON, and tensors by key."""
        engine = self.engine
        scheduler = self.lr_scheduler
        tensors: Tensors = {f"weight/{name}": engine.to_save(name, part) for name, part in engine.weights().items()}
        tensors |= {f"buffer/{name}": buffer for name, buffer in self.buffers().items()}
        scalars: dict[str, Any] = {}
        for name in engine.parameters:
            if self.ema:
                tensors[f"average/{name}"] = engine.to_save(name, self.ema.averages[name])
            for key, value in engine.optimizer_state(name).items():
                if isinstance(value, Tensor | Shard) and not is_by_columns(value):
                    tensors[f"optimizer/{name}/{key}"] = value
                else:
                    scalars[f"optimizer/{name}/{key}"] = pack(value, f"nested/optimizer/{name}/{key}", tensors)
        shared = {key: value for key, value in self.optimizer.state.items() if isinstance(key, str)}
        values = {
            "optimizer": type(self.optimizer).__name__,
            "scalars": scalars,
            "groups": self._pack_changed_settings(tensors),
            "shared": {key: pack(value, f"shared/{key}", tensors) for key, value in shared.items()},
            "own": {key: pack(value, f"own/{key}", tensors) for key, value in self._extra_entries().items()},
            "attributes": pack(_changed(self._attributes(), self._first_attributes), "attributes", tensors),
            "lr_scheduler": None,
            "scaler": engine.scaler_state(),
            "loss_scale_history": asdict(self.loss_scale_history),
            "bad_steps": self.bad_steps,
            "updated_early": sorted(self.updated_early),
        }
        if scheduler is not None:
            state = pack(scheduler.state_dict(), "lr_scheduler/state", tensors)
            values["lr_scheduler"] = {"class": type(scheduler).__name__, "steps": self.scheduler_steps, "state": state}
        return values, tensors

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint, *, has_same_settings: bool) -> None:
        values = checkpoint.state["updater"]
        keys = set(checkpoint.keys())
        optimizer_name = type(self.optimizer).__name__
        if values["optimizer"] != optimizer_name:
            raise TrainingError(
                f"{checkpoint.folder} was trained with the optimizer {values['optimizer']}, not {optimizer_name}"
            )
        self._load_weights(checkpoint, keys)
        if len(values["groups"]) != len(self.optimizer.param_groups):
            raise TrainingError(f"{checkpoint.folder} was trained with {len(values['groups'])} parameter groups")
        self._load_optimizer(checkpoint, keys)
        self._load_rates(checkpoint, has_same_settings)
        self._load_loss_scale(values)
        self.bad_steps = values["bad_steps"]
        self.updated_early = set(values.get("updated_early", ()))

    def _load_loss_scale(self, values: dict[str, Any]) -> None:
        scale = values["scaler"].get("scale", MIN_LOSS_SCALE)
        if "loss_scale_history" in values:
            self.loss_scale_history = LossScaleHistory(**values["loss_scale_history"])
        else:  # An old checkpoint has no history.
            self.loss_scale_history.record_good_step(scale, [])
        if scale < MIN_LOSS_SCALE:  # Only in an old checkpoint.
            warn(f"the checkpoint's loss scale had fallen to {scale:g}, where fp16 gradients vanish; it starts afresh")
        elif values["scaler"]:
            self.engine.load_scaler_state(values["scaler"])

    def _load_weights(self, checkpoint: Checkpoint, keys: set[str]) -> None:
        engine = self.engine
        mismatch = f"{checkpoint.folder} trained other weights than this run does; pass the options in its state.json"
        saved_names = {key.removeprefix("weight/") for key in keys if key.startswith("weight/")}
        if differing := saved_names ^ engine.parameters.keys():
            raise TrainingError(f"{mismatch} (only one has {min(differing)})")
        for name, part in engine.weights().items():
            whole = checkpoint.tensor(f"weight/{name}")
            if whole.shape != engine.shape(name):
                raise TrainingError(
                    f"{mismatch} ({name} has shape {list(whole.shape)}, not {list(engine.shape(name))})"
                )
            part.copy_(engine.my_part(name, whole))
            if self.ema:
                key = f"average/{name}"
                average = checkpoint.tensor(key) if key in keys else whole
                self.ema.averages[name].copy_(engine.my_part(name, average))
        engine.weights_changed()
        for name, buffer in self.buffers().items():
            key = f"buffer/{name}"
            if key in keys:
                buffer.data = checkpoint.tensor(key).to(buffer.device, buffer.dtype)  # It may have grown.

    def _load_optimizer(self, checkpoint: Checkpoint, keys: set[str]) -> None:
        def read_to_device(key: str) -> Tensor:
            return checkpoint.tensor(key).to(self.engine.device)

        values = checkpoint.state["updater"]
        attributes = unpack(values.get("attributes"), read_to_device) or {}
        vars(self.optimizer).update(attributes)
        if values["own"]:
            extra_entries = {key: unpack(value, checkpoint.tensor) for key, value in values["own"].items()}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | extra_entries)

        # Grouped first, so that only one weight's state is on the host at a time.
        keys_by_weight: dict[str, dict[str, str]] = {}
        for key in [*keys, *values["scalars"]]:
            if key.startswith("optimizer/"):
                _, name, field = key.split("/", 2)
                keys_by_weight.setdefault(name, {})[field] = key
        for name, keys_by_field in keys_by_weight.items():
            state = {}
            for field, key in keys_by_field.items():
                if key in keys:
                    state[field] = checkpoint.tensor(key)
                else:
                    state[field] = unpack(values["scalars"][key], read_to_device)
            self.engine.load_optimizer_state(name, state)

        self.optimizer.state.update({key: unpack(value, checkpoint.tensor) for key, value in values["shared"].items()})

    def _load_rates(self, checkpoint: Checkpoint, has_same_settings: bool) -> None:
        """Restore the parameter groups' settings and the scheduler.

        A scheduler's state would bring back the old rate and length. If those have changed, it is stepped up to the
        checkpoint's step instead.
        """
        values = checkpoint.state["updater"]
        scheduler = self.lr_scheduler
        saved = values["lr_scheduler"] or {}
        has_state = scheduler is not None and saved.get("class") == type(scheduler).__name__
        restores_scheduler = has_state and (has_same_settings or needs_arguments(scheduler.step))
        never_had_scheduler = scheduler is None and not saved
        restores_lr = restores_scheduler or never_had_scheduler

        for group, settings in zip(self.optimizer.param_groups, values["groups"], strict=True):
            for key, value in settings.items():
                if key != "lr" or restores_lr:
                    group[key] = unpack(value, checkpoint.tensor)

        if restores_scheduler:
            scheduler.load_state_dict(unpack(saved["state"], checkpoint.tensor))
        elif has_state and saved["steps"] is not None:
            self.step_scheduler(saved["steps"])
        else:
            self.step_scheduler(checkpoint.step)
