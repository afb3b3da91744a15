"""Running one of our commands from a cell, with its output as it comes. No shell is involved."""

import codecs
import subprocess
import sys
from typing import Any

SIGKILL = 9
CHUNK = 4096


class CellError(Exception):
    """Stops the cell, and those after it, with a message and no traceback."""

    def _render_traceback_(self) -> list[str]:  # IPython's hook.
        return [str(self)]


def _python(module: str) -> list[str]:
    # -P keeps the notebook's folder, which holds the user's files, off the module path.
    return [sys.executable, "-u", "-P", "-X", "utf8", "-m", module]


def _relay(process: Any) -> None:
    """Print the process's output until it ends. Colab shows only what goes through `sys.stdout`."""
    chunks = iter(lambda: process.stdout.read1(CHUNK), b"")
    for text in codecs.iterdecode(chunks, "utf-8", "replace"):
        print(text, end="", flush=True)
    process.wait()


def run(module: str, *words: str) -> None:
    """Run `python -m module`. The stop button lets it save first, and a second press ends it at once."""
    command = [*_python(module), *words]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        try:
            _relay(child)
        except KeyboardInterrupt:
            # Not SIGINT: some kernels have sent it one already, and a run takes a second as "do not save".
            child.terminate()
            _relay(child)
            raise CellError("Stopped. Run this cell again to go on.") from None
        finally:
            child.kill()
    if child.returncode == -SIGKILL:
        raise CellError("The system ended the command, most likely for want of RAM. Run this cell again to go on.")
    if child.returncode:
        raise CellError("The command stopped, for the reason above. Put that right, and run the cells again.")


def answer_of(module: str, *words: str) -> str:
    """Run `python -m module` quietly, and return the last line that it prints."""
    result = subprocess.run([*_python(module), *words], capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        raise CellError(result.stderr.strip())
    return result.stdout.splitlines()[-1]
