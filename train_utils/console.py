"""What the user sees in the terminal. Only the first process speaks."""

import errno
import os
import platform
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn, TextIO

from tqdm.auto import tqdm

from . import ranks
from .errors import TrainingError, is_out_of_memory, summary
from .rescuer import rescuer

DISK_FAILURES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "not enough space on the disk")
DISK_ADVICE = (
    "the disk is full. Free some space, or move --output_dir or --encoding_cache_dir to another disk; "
    "--checkpoints_total_limit keeps fewer checkpoints"
)
MEMORY_ADVICE = (
    "out of memory. Try --gradient_checkpointing, a lower --train_batch_size with more "
    "--gradient_accumulation_steps, --mixed_precision, --vae_tiling or a lower --resolution"
)


def _print(message: str, stream: TextIO) -> None:
    """Captions and file names stay text: a terminal would obey the control characters in them."""
    message = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", message)
    encoding = stream.encoding or "utf-8"  # Piped output on Windows has a code page that lacks most letters.
    tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()


def _write(message: str, stream: TextIO) -> None:
    if ranks.is_main():
        _print(message, stream)


def say(message: str) -> None:
    _write(message, sys.stdout)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def as_size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def as_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return counted(round(seconds), "second")


def shell_command(words: Sequence[str]) -> str:
    """To paste into this system's shell. Double quotes are the only ones that both cmd and PowerShell read."""
    if platform.system() != "Windows":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w.:/\\-]+", word) else f'"{word}"' for word in words)


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 10  # Log files need no animation.
    return tqdm(items, desc=title, disable=not ranks.is_main(), dynamic_ncols=True, mininterval=interval, **options)


def advice_for(error: BaseException) -> str | None:
    """One line for a failure that is no bug; None for one that deserves its traceback."""
    text = str(error)
    if any(words in text for words in DISK_FAILURES):
        return DISK_ADVICE
    if isinstance(error, TrainingError):
        return text
    if is_out_of_memory(error):
        return f"{MEMORY_ADVICE} ({summary(error)})"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return None


class _Unfailing:
    """A stream that drops what it cannot write. A closed pipe or terminal, or a full log, must not end a run."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno != errno.ENOSPC:  # It will not come back, and Python's last flush would fail too.
                with suppress(OSError), open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())


def _exit_with(error: BaseException, message: str) -> NoReturn:
    on_every_rank = getattr(error, "on_every_rank", False)
    if not ranks.is_main() and not on_every_rank:
        # If the first rank has met the same error, the launcher ends this one before it repeats the message.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(15)
    if ranks.is_main() or not on_every_rank:
        _print(message, sys.stderr)
    if on_every_rank:
        ranks.gather(None)  # Nobody exits before the message is out.
    raise SystemExit(getattr(error, "exit_code", 1)) from None


@contextmanager
def clear_errors() -> Iterator[None]:
    """Around a command's `main`: turn failures that the user can put right into a message and an exit code.

    Whatever ends a run that is training, its weights are saved first.
    """
    rescuer.forget()
    streams: list[Any] = [_Unfailing(sys.stdout), _Unfailing(sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        try:
            yield
        except KeyboardInterrupt as error:
            _print(f"stopped. {rescuer.rescue(error)}".removesuffix(". "), sys.stderr)
            raise SystemExit(130) from None
        except SystemExit as error:
            if outcome := rescuer.rescue(error):
                _print(outcome, sys.stderr)
            raise
        except Exception as error:
            outcome = rescuer.rescue(error)
            if (advice := advice_for(error)) is None:
                raise
            was_asked_for = getattr(error, "exit_code", 1) > 128  # By a signal.
            message = advice[:1].upper() + advice[1:] if was_asked_for else f"error: {advice}"
            _exit_with(error, f"{message}\n{outcome}".strip())
