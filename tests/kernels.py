"""Real Jupyter kernels, driven cell by cell."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

TIMEOUT = 600


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        """Run one more cell, and return its outputs. An error is one of them."""
        cells = self.client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        return self.client.execute_cell(cells[-1], len(cells) - 1).outputs

    def printed(self, source):
        outputs = self.run(source)
        assert errors_in(outputs) == [], text_of(outputs)[-6000:]
        return text_of(outputs)

    def signal_when(self, condition, number):
        """Signal the kernel and its children, as the stop button or a lost machine does, once `condition` holds."""
        group = self.client.km.provisioner.pgid

        def wait():
            deadline = time.monotonic() + TIMEOUT
            while time.monotonic() < deadline and self.client.km:
                if condition():
                    return os.killpg(group, number)
                time.sleep(0.01)

        threading.Thread(target=wait, daemon=True).start()

    def press_stop_when(self, condition):
        self.signal_when(condition, signal.SIGINT)


def text_of(outputs):
    return "".join(output.get("text", "") + "\n".join(output.get("traceback", ())) for output in outputs)


def errors_in(outputs):
    return [output.ename for output in outputs if output.output_type == "error"]


@contextmanager
def kernel(folder=".", python=sys.executable, **variables):
    """A kernel of this Python, which works in `folder`."""
    folder = Path(folder).absolute()
    spec = folder / ".jupyter" / "test" / "kernel.json"
    spec.parent.mkdir(parents=True, exist_ok=True)
    argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "test", "language": "python"}))
    specs = KernelSpecManager(kernel_dirs=[str(spec.parent.parent)])
    manager = AsyncKernelManager(kernel_name="test", kernel_spec_manager=specs)
    client = NotebookClient(nbformat.v4.new_notebook(), manager, timeout=TIMEOUT, allow_errors=True)
    environment = {**os.environ, "IPYTHONDIR": str(folder / ".ipython"), **variables}
    with client.setup_kernel(cwd=str(folder), env=environment, cleanup_kc=True):
        yield Kernel(client)
