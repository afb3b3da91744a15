"""Ctrl-C and SIGTERM during the loop only ask for a stop, so that the step can finish and be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import ranks


class StopRequest:
    def __init__(self) -> None:
        self._received: int | None = None
        self._agreed: tuple[int, int | None] = (-1, None)

    def signal_by(self, step: int) -> int | None:
        """The signal that any rank has had. Within a step, every rank and every caller gets the same answer."""
        if self._agreed[0] != step:
            self._agreed = step, next(filter(None, ranks.gather(self._received)), None)
        return self._agreed[1]

    def _handle(self, number: int, _frame: Any) -> None:
        # A launcher repeats the signal that a terminal has already sent to every process.
        if self._received == number == signal.SIGINT and ranks.count() == 1:
            raise KeyboardInterrupt
        self._received = number
        if ranks.is_main():
            os.write(2, b"\nFinishing this step and saving a checkpoint.\n")

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
