"""Trace a script's GPU memory and costs at SDXL's size without computing or filling any of it.

    python -m tests.cuda_standin -m benchmarks.trace RESULT.json SCRIPT [flags]

It sees every tensor that the script's CUDA branches create, but no kernel's workspace and no compiled code.
"""

import json
import runpy
import sys
import tempfile
import weakref
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from diffusers.models.modeling_utils import no_init_weights
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from train_utils.console import clear_errors
from train_utils.evaluation import Validation
from train_utils.memory.guard import MemoryGuard
from train_utils.models import BaseModel
from train_utils.optimization import Updater
from train_utils.rescuer import rescuer

from .allocator import EMPTY_CACHE, Event, LiveAllocator, fits, smallest_limit
from .tally import Tally
from .workload import SIZES, write_configs

STEPS = 4


def _signature(value: Any, devices: set[str]) -> Any:
    """All that an operator's result layout can depend on. Notes the devices that it meets."""
    if isinstance(value, Tensor):
        devices.add(value.device.type)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(_signature(item, devices) for item in value)
    if isinstance(value, torch.device):
        devices.add(value.type)
    return type(value), value


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


class Trace(TorchDispatchMode):
    """Operators on the device only allocate their results, whose pages are never touched. What is read back is 1."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.layouts: dict[Any, Any] = {}
        self.numbers = count()
        self.used = self.peak = 0
        self.asked_peak = 0  # The same as `peak`, but the run resets it and not this benchmark.
        self.allocator = LiveAllocator(self.events)
        self.tally: Tally | None = None  # Only while a step is counted, which is slow.

    def _allocate(self, layout: Any) -> Any:
        if isinstance(layout, list | tuple):
            return type(layout)(map(self._allocate, layout))
        if not isinstance(layout, Tensor):
            return layout
        tensor = torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device="cuda")
        if size := tensor.untyped_storage().nbytes():
            self.events.append((number := next(self.numbers), size))
            self.used += size
            self.peak = max(self.peak, self.used)
            self.asked_peak = max(self.asked_peak, self.used)
            weakref.finalize(tensor.untyped_storage(), self._free, number, size)
        return tensor

    def _free(self, number: int, size: int) -> None:
        self.events.append((number, 0))
        self.used -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or name == "_unsafe_view" or func.namespace == "profiler":
            return func(*args, **kwargs)
        devices: set[str] = set()
        key = func, _signature((args, tuple(kwargs.items())), devices)
        if not devices & {"cuda", "meta"}:
            return func(*args, **kwargs)
        result = self._without_computing(func, args, kwargs, key, devices)
        if self.tally and "cuda" in devices:
            self.tally.add(func, args, kwargs, result)
        return result

    def _without_computing(self, func: Any, args: Any, kwargs: Any, key: Any, devices: set[str]) -> Any:
        returns, target, name = func._schema.returns, str(kwargs.get("device")), func.overloadpacket.__name__
        is_copy = name in ("_to_copy", "copy_") and devices >= {"cpu", "cuda"}
        if name == "_local_scalar_dense" or (is_copy and not (kwargs.get("non_blocking") or args[-1] is True)):
            self.wait()
        if not returns or returns[0].alias_info:
            return kwargs.get("out", kwargs.get("grad_input", args[0])) if returns else None
        if name == "_local_scalar_dense" or (target == "cpu" and "cuda" in devices):
            return func(torch.ones(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        if "cuda" not in devices or key not in self.layouts:
            self.layouts[key] = func(*tree_map(_on_meta, args), **tree_map(_on_meta, kwargs))
        return self._allocate(self.layouts[key]) if "cuda" in devices else self.layouts[key]

    def wait(self, *_: Any) -> None:
        if self.tally:
            self.tally.waits += 1

    def answers(self) -> dict[str, Any]:
        """For the functions of `torch.cuda` that ask the allocator or tell it something."""
        return {
            "memory_allocated": lambda *_: self.used,
            "max_memory_allocated": lambda *_: self.asked_peak,
            "reset_peak_memory_stats": lambda *_: setattr(self, "asked_peak", self.used),
            "memory_reserved": lambda *_: self.allocator.reserved(),
            "empty_cache": lambda: self.events.append(EMPTY_CACHE),
            "synchronize": self.wait,
        }

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.used
        return peak


def _weightless_reader(base: BaseModel, component: str, *_: Any, **__: Any) -> Callable[[str], Tensor]:
    shapes = {key: parameter.shape for key, parameter in base.skeleton(component).named_parameters()}
    return lambda key: torch.empty(shapes[key], device="meta")


class Finished(BaseException):
    pass


def main(result: str, script: str, *flags: str) -> None:
    trace, updaters = Trace(), []
    peaks: dict[str, int] = {}
    steps = STEPS if "--validation_prompt" in flags else 2  # With validation, it is there for the fragmentation.

    def ends_phase(phase: str, owner: type, method: str, *, before: bool = False) -> Any:
        original = getattr(owner, method)

        def noting_the_peak(instance: Any, *args: Any, **kwargs: Any) -> Any:
            outcome = None if before else original(instance, *args, **kwargs)
            peaks[phase] = max(peaks.get(phase, 0), trace.take_peak())
            if phase == "step":
                updaters.append(instance)
                if instance.steps_done == steps:
                    rescuer.forget()  # Or the checkpoint that it writes would be traced too.
                    raise Finished
                trace.tally = Tally() if instance.steps_done == steps - 1 else None
            return original(instance, *args, **kwargs) if before else outcome

        return patch.object(owner, method, noting_the_peak)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(BaseModel, "_reader", _weightless_reader),
        patch.multiple(torch.cuda, **trace.answers()),
        ends_phase("encoding", MemoryGuard, "__init__", before=True),
        ends_phase("measuring", Updater, "plan_memory"),
        ends_phase("step", Updater, "step"),
        ends_phase("validation", Validation, "sample_baseline"),
        ends_phase("validation", Validation, "sample_if_due"),
        # They read values, and a trace has none.
        patch("train_utils.evaluation.class_images.check_model_fits", lambda *_: None),
        patch("train_utils.evaluation.validation.check_objective", lambda *_: None),
        no_init_weights(),
    ):
        model = write_configs(SIZES["real"], Path(folder, "model"))
        for component in ("unet", "vae", "text_encoder", "text_encoder_2"):
            (model / component / "model.safetensors").touch()
        sys.argv = [script, *flags, "--pretrained_model_name_or_path", str(model), "--report_to", "none"]
        sys.argv += ["--output_dir", f"{folder}/out", "--encoding_cache_dir", f"{folder}/cache"]
        sys.argv += ["--max_train_steps", str(STEPS + 1), "--validation_steps", "2"]
        sys.argv += ["--num_validation_images", "1", "--validation_inference_steps", "1"]
        try:
            with trace:
                runpy.run_path(script, run_name="__main__")
        except Finished:
            plan, events = updaters[-1].plan, trace.events[:]
    figures = {"planned": plan.estimate, "checkpointed": len(plan.checkpointed), "blocks": plan.block_count, **peaks}
    figures["limit"] = plan.limit
    figures |= {"needed": smallest_limit(events, max(peaks.values())), "fits": fits(events, plan.estimate)}
    Path(result).write_text(json.dumps({**figures, "costs": vars(trace.tally)}))


if __name__ == "__main__":
    with clear_errors():
        main(*sys.argv[1:])
