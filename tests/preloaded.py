"""New Python processes that start in a moment, as forks of one that has already imported the library.

Each has its own pid, signals, environment and exit code. Whatever is read at import time, such as Python's own flags
or the Hub's address, needs `support.command` instead. Windows cannot fork, so there each process imports afresh.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parent.parent
MODULES = [
    "tests.support",
    *(path.stem for path in ROOT.glob("train_sdxl*.py")),
    "transformers.models.clip.modeling_clip",
    "transformers.models.clip.tokenization_clip",
]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}  # Before any test changes it.
TIMEOUT = 600


@cache
def _context():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(MODULES)
    with patch.dict(os.environ, ENVIRONMENT, clear=True):
        (first := context.Process()).start()
    first.join()
    return context


def _interpret(arguments, environment, outputs):
    """What the interpreter does with its command line, from start to exit."""
    gc.freeze()  # Or the collector would touch, and so copy, all that was imported.
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(file := os.open(path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_NOCTTY", 0)), number)
        os.close(file)
    try:
        if arguments[0] == "-c":
            exec(arguments[1], {"__name__": "__main__"})
        elif arguments[0] == "-m":
            sys.argv, sys.path[:0] = arguments[1:], [os.getcwd()]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[:0] = arguments, [str(Path(arguments[0]).resolve().parent)]
            runpy.run_path(arguments[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        raise SystemExit(1) from None
    finally:
        atexit._run_exitfuncs()


class Process:
    """`python ARGUMENTS` in the working directory. `output` is a pipe's or terminal's path, for both streams."""

    def __init__(self, *arguments, env=None, output=None):
        self.arguments, self._folder = list(map(str, arguments)), tempfile.TemporaryDirectory()
        self._logs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for log in self._logs:
            log.touch()
        details = self.arguments, {**os.environ, **(env or {})}, [output or log for log in self._logs]
        self._process = _context().Process(target=_interpret, args=details)
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()
        self._process.join()

    def finish(self):
        self._process.join(TIMEOUT)
        self.kill()
        printed = (log.read_text(errors="replace") for log in self._logs)
        return subprocess.CompletedProcess(self.arguments, self.poll(), *printed)
