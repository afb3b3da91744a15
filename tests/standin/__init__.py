"""What the stand-in `mps` and `cuda` devices share: compiling and loading them, and running a program on them."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

HEADER = Path(__file__).with_name("host_device.h")


class Unavailable(Exception):
    pass


def build(device):
    """Compile it for the installed torch, once. Takes about 30 s."""
    source = HEADER.parents[1] / f"{device}_standin" / "standin.cpp"
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    if sys.platform != "linux" or (torch_folder / "lib" / "libtorch_cuda.so").exists():
        raise Unavailable(f"the {device} stand-in needs a CPU-only Linux build of torch")
    if not shutil.which("g++"):
        raise Unavailable(f"the {device} stand-in needs g++ with C++20")
    identity = f"{torch_folder} {importlib.metadata.version('torch')} {HEADER.read_text()} {source.read_text()}"
    library = HEADER.parents[2] / "build" / f"{device}-standin-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.so"
    library.parent.mkdir(exist_ok=True)
    from filelock import FileLock

    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            scratch, lib = library.with_suffix(".partial"), torch_folder / "lib"
            command = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", source, f"-I{torch_folder / 'include'}"]
            command += [f"-I{HEADER.parent}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-ltorch_cpu", "-lc10", "-o", scratch]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise Unavailable(f"the {device} stand-in does not compile against this torch: {result.stderr[-900:]}")
            scratch.replace(library)
    return library


def load(device):
    assert "torch" not in sys.modules, "the stand-in must be loaded before torch"
    return ctypes.CDLL(str(build(device)))


def check_attention(query, key, value, mask):
    """Refuses mixed dtypes in torch's own words, and returns the mask as the CPU's kernels take it."""
    import torch

    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"Expected query, key, and value to have the same dtype, but got query.dtype: {query.dtype} "
            f"key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    if mask is not None and mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, float("-inf"))
    return mask


def run_arguments():
    """Run the script or `-m` module that the command line names."""
    if sys.argv[1] == "-m":
        sys.argv = sys.argv[2:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")
