"""What the user sees in the terminal. Only the first process speaks."""

import errno
import os
import platform
import re
import shlex
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from tqdm.auto import tqdm

from . import ranks
from .errors import TrainingError, is_out_of_memory, summary

DISK_FAILURES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "not enough space on the disk")
DISK_ADVICE = (
    "the disk is full. Free some space, or move --output_dir or --encoding_cache_dir, or set "
    "--checkpoints_total_limit. Earlier checkpoints are intact: continue with --resume_from_checkpoint latest"
)
MEMORY_ADVICE = (
    "out of memory. Try --gradient_checkpointing, a lower --train_batch_size with more "
    "--gradient_accumulation_steps, --mixed_precision, --vae_tiling or a lower --resolution"
)


def _write(message: str, stream: TextIO) -> None:
    if ranks.is_main():  # Piped output on Windows has a code page that lacks most of the world's letters.
        encoding = stream.encoding or "utf-8"
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


def say(message: str) -> None:
    _write(message, sys.stdout)


def warn(message: str) -> None:
    _write(f"warning: {message}", sys.stderr)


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


@contextmanager
def clear_errors() -> Iterator[None]:
    """Around a command's `main`: turn failures that the user can put right into a message and an exit code."""
    try:
        yield
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
        raise SystemExit(130) from None
    except Exception as error:
        if (advice := advice_for(error)) is None:
            raise
        on_every_rank = getattr(error, "on_every_rank", False)
        if not ranks.is_main() and not on_every_rank:
            # If the first rank has met the same error, the launcher ends this one before it repeats the message.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(15)
        if ranks.is_main() or not on_every_rank:
            print(f"error: {advice}", file=sys.stderr, flush=True)
        if on_every_rank:
            ranks.gather(None)  # Nobody exits before the message is out.
        raise SystemExit(getattr(error, "exit_code", 1)) from None
