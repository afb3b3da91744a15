"""Failures that the user can put right."""

import importlib
from types import ModuleType

ALLOCATION_FAILURES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "_STATUS_ALLOC_FAILED",
    "unable to find an engine",  # cuDNN's convolutions, when no algorithm has room for its workspace.
)


class TrainingError(Exception):
    """Its message names the cause and what to change, so it is shown without a traceback."""

    def __init__(self, message: str, *, exit_code: int = 1, on_every_rank: bool = False) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.on_every_rank = on_every_rank


class NotFinite(TrainingError):
    """Steps keep failing, and the same command would fail again, so resuming is not advised."""


class Diverged(NotFinite):
    """The weights cannot be trusted, so they are not saved."""


class Stopped(TrainingError):
    """What could be saved has been, and the message says so."""


class Aborted(KeyboardInterrupt):
    """A second Ctrl-C: the user will not wait for saving."""


def require(package: str, needed_by: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise TrainingError(f"{needed_by} needs the {package} package: pip install {package} ({error})") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Each device, library and system words it differently."""
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and any(words in str(error) for words in ALLOCATION_FAILURES))


def summary(error: BaseException) -> str:
    """Another library's error, cut to one line."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
