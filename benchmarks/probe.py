"""Run any training script and measure it from outside: `python probe.py RESULT.json COUNTED_STEP SCRIPT [flags]`.

A step lasts from one optimizer step to the next. It needs only torch, so it also runs in a peer's environment.
"""

import json
import os
import runpy
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

STARTED = time.perf_counter()

import torch  # noqa: E402 (importing it is part of the time to the first step)
from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import flop_registry  # noqa: E402


class OperatorCount(TorchDispatchMode):
    """Operators that reach a kernel, and their FLOPs. Views launch nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            self.counts[func.overloadpacket.__name__] += 1
        if func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result


def peak_memory() -> int:
    if torch.cuda.is_available() and torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    if torch.backends.mps.is_available():
        return torch.mps.driver_allocated_memory()
    status = Path("/proc/self/status")
    if status.exists():  # ru_maxrss would include the parent's peak, which a child inherits.
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    import resource  # Windows has none.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(result_path: str, counted_step: int, command: list[str]) -> None:
    """Steps before `counted_step` are timed. That one is counted, which slows it, and then the script is ended."""
    ends: list[float] = []
    result: dict[str, Any] = {}
    counter = OperatorCount()

    def step_ended(*_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        elif torch.backends.mps.is_available():
            torch.mps.synchronize()
        ends.append(time.perf_counter())
        if len(ends) == counted_step - 1:
            seconds = [end - start for start, end in zip(ends, ends[1:], strict=False)]
            result.update(first_step=ends[0] - STARTED, seconds=seconds, peak=peak_memory())
            result["allocated"] = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
            Path(result_path).write_text(json.dumps(result))
            if "--compile" in command:  # Counting would bypass the compiled code.
                os._exit(0)
            counter.__enter__()
        elif len(ends) == counted_step:
            Path(result_path).write_text(json.dumps({**result, "operators": counter.counts, "flops": counter.flops}))
            os._exit(0)

    sys.argv, sys.path[0] = command, str(Path(command[0]).parent)
    if "--fused_backward" in command:  # It steps the optimizer once for each weight.
        from train_utils.run import Run

        log = Run.log

        def log_and_measure(*args: Any, **values: Any) -> None:
            log(*args, **values)
            step_ended()

        Run.log = log_and_measure  # type: ignore[assignment]
    else:
        register_optimizer_step_post_hook(step_ended)
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
