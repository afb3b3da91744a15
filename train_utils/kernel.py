"""What differs when a script runs inside a notebook's kernel, whose process outlives the run."""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from .errors import TrainingError, is_out_of_memory


def _application() -> Any:
    """The running kernel, or None. ipykernel is never imported for this."""
    module = sys.modules.get("ipykernel.kernelapp")
    return module.IPKernelApp.instance() if module and module.IPKernelApp.initialized() else None


def is_running() -> bool:
    return _application() is not None


def command_line() -> list[str]:
    """The program's arguments, without those that started a kernel, such as `-f kernel.json`."""
    words = sys.argv[1:]
    kernels = list(_application().argv) if is_running() else []
    return words[len(kernels) :] if words[: len(kernels)] == kernels else words


def code_to_run(options_class: type, words: Sequence[str]) -> list[str]:
    """The lines of a cell that starts the script of these options with these flags."""
    name = options_class.__name__
    module = options_class.__module__
    call = f"main(parse_options({name}, {list(words)!r}))"
    # A script that was pasted, or started by %run, has left its names in the notebook.
    is_imported = module != "__main__" and hasattr(sys.modules.get(module), "main")
    return [f"from {module} import {name}, main, parse_options", call] if is_imported else [call]


def _last_error() -> BaseException | None:
    return getattr(sys, "last_value", None)


def release_last_error() -> None:
    """Drop the local variables, and so the models, that the kernel keeps with its last error for a debugger."""
    error = _last_error()
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            frame.f_locals  # noqa: B018 (Before Python 3.13, only reading it empties the copy that a traceback made.)
        error = error.__context__


def release_failed_runs(release_memory: Callable[[], None]) -> None:
    """Call at a run's start. It frees an earlier run that failed, and this one when its cell is stopped.

    After a bug, the variables stay until the next run, for %debug.
    """
    if not is_running():
        return
    events = _application().shell.events

    def after_cell(_result: object) -> None:
        events.unregister("post_run_cell", after_cell)
        error = _last_error()
        is_bug = isinstance(error, Exception) and not isinstance(error, TrainingError) and not is_out_of_memory(error)
        if not is_bug:
            release_last_error()
            release_memory()

    release_last_error()
    release_memory()
    events.register("post_run_cell", after_cell)
