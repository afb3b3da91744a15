"""Choosing the device, and the small things that differ between cuda, mps and cpu."""

import ctypes
import gc
import importlib.util
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import psutil
import torch
from torch import Tensor

from .. import ranks
from ..console import say
from ..errors import TrainingError, is_out_of_memory, summary
from ..private import torch_private

FIRST_TORCH_FOR_MPS = "2.13"  # torch's version compares with text as a version.
MIB = 1 << 20
LIBRARY_BYTES = 256 * MIB  # What a device's libraries take when they are first used.
# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# By controller: cgroups v2 names none, and v1 has one for memory.
CGROUP_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def launcher_wants_cpu() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")


def resolve_device(requested: str | torch.device | None = None) -> torch.device:
    """The requested device, else the launcher's choice, else the best one present."""
    is_present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [name for name in is_present if is_present[name]]  # The best comes first.
    if requested in (None, "auto"):
        requested = "cpu" if launcher_wants_cpu() else present[0]
    device = torch.device(requested or "cpu")
    if device.type not in present:
        raise TrainingError(f"device {device} is not available; this machine has: {', '.join(present)}")
    if device.type == "mps" and ranks.from_launcher("WORLD_SIZE", 1) > 1:
        raise TrainingError("several processes cannot share the mps device; launch with --num_processes 1")
    if device.type == "mps" and torch.__version__ < FIRST_TORCH_FOR_MPS:
        raise TrainingError(
            f"on mps, torch {torch.__version__} gets causal attention wrong in half precision, and with it every "
            f'caption. Upgrade it: pip install "torch>={FIRST_TORCH_FOR_MPS}"'
        )
    return device


def name_in_cache(device: torch.device) -> str:
    """Keeps apart what each device has encoded, and what an earlier torch may have encoded wrongly on MPS."""
    return f"mps from torch {FIRST_TORCH_FOR_MPS}" if device.type == "mps" else device.type


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. On CUDA this does not wait for the work already queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def has_bf16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def inference_dtype(device: torch.device) -> torch.dtype:
    """The dtype for a large model that is only run: bf16 where it is native, since it cannot overflow as fp16 can."""
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if has_bf16(device) and not refuses_bf16(device) else torch.float16


def check_can_compile(device: torch.device) -> None:
    """Stop if `--compile` cannot work here. torch would complain only in the first step, with a long traceback."""
    if device.type == "cuda":
        if not importlib.util.find_spec("triton"):
            package = "triton-windows" if platform.system() == "Windows" else "triton"
            raise TrainingError(f"--compile needs Triton: pip install {package}, or drop the flag")
        if torch.cuda.get_device_capability(device) < (7, 0):
            raise TrainingError("--compile needs Triton, which does not support cards as old as this; drop the flag")
    elif device.type == "cpu":
        compilers = (os.environ.get("CXX", "g++"), "clang++", "cl")
        if not any(shutil.which(compiler) for compiler in compilers):
            raise TrainingError("--compile on a CPU needs a C++ compiler on the PATH; install one, or drop the flag")


def refuses_bf16(device: torch.device) -> bool:
    """Whether bf16 is refused on this device unless --allow_mps_bf16 is given."""
    return device.type == "mps"


def has_8bit_optimizer(device: torch.device) -> bool:
    return device.type != "mps"


def has_fused_optimizer(device: torch.device) -> bool:
    return device.type != "mps"  # Its fused AdamW has been reported to compute wrong updates.


def writes_to_views(device: torch.device) -> bool:
    """Whether an operator's `out` may be strided. Several MPS kernels have silently dropped such a result."""
    return device.type != "mps"


def longest_reduction(device: torch.device) -> int:
    """The most terms that a matrix product may sum. From 32,767 on, an M1 or M2 can add stray memory to the result."""
    return 32_766 if device.type == "mps" else sys.maxsize


def _has_windows_driver() -> bool:
    return platform.system() == "Windows" or "microsoft" in platform.release().lower()  # The second is WSL.


def _try_expandable_segments(device: torch.device) -> None:
    """Turn them on, since buckets fragment fixed segments, unless the driver refuses the first one, as a vGPU's may."""
    torch_private.set_allocator("expandable_segments:True")
    try:
        torch.empty(2 * MIB, dtype=torch.uint8, device=device)  # Too large for a segment that small tensors have left.
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        torch_private.set_allocator("expandable_segments:False")
        say(f"This GPU has no expandable segments ({summary(error)}), so fixed ones are used.")
    torch.cuda.empty_cache()


def configure_allocator(device: torch.device) -> None:
    """Set up CUDA's allocator. Call it before the first tensor reaches the device."""
    if device.type != "cuda":
        return
    if _has_windows_driver():
        # That driver never refuses memory: it moves tensors to the host, at a fraction of the speed. With a cap,
        # torch frees its cache instead, or raises an error from which a run can recover.
        total = torch.cuda.mem_get_info(device)[1]
        share = max(0, memory_available(device) - LIBRARY_BYTES) / total
        torch.cuda.set_per_process_memory_fraction(min(1.0, share), device.index)
    elif not any(os.environ.get(name) for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        _try_expandable_segments(device)


def reserve(device: torch.device, sizes: Iterable[int]) -> None:
    """Allocate one segment for the tensors of these sizes that come next. torch's small ones would stay 7% empty."""
    if device.type == "cuda":  # Up to a MiB, tensors come from another pool.
        torch.empty(sum(size for size in sizes if size > MIB), dtype=torch.uint8, device=device)


def release_host_memory() -> None:
    """Make glibc give back the freed blocks between live ones, which after loading a model can be gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def return_freed_host_memory(device: torch.device, *, at_once: bool) -> None:
    """Make glibc give each freed tensor of a MiB or more back at once, or keep it for reuse as it usually does.

    At once is slower, but a CPU run's size then follows its plan.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        smallest_returned = MIB if at_once else 32 * MIB
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, smallest_returned)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2 * smallest_returned)
        release_host_memory()


def release_memory(device: torch.device) -> None:
    gc.collect()
    release_host_memory()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    return psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    """The most that `memory_in_use` has been. macOS keeps no such figure, so there it is the present one."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    status = Path("/proc/self/status")
    if device.type == "cpu" and status.exists():  # Linux's getrusage would also count the parent process.
        peak = re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())
        return int(peak[1]) * 1024 if peak else memory_in_use(device)
    if device.type == "cpu" and psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset  # type: ignore[attr-defined]
    return memory_in_use(device)


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits that Docker or Slurm have put on this process, in cgroups of either version."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return []
    limits = []
    for line in membership.read_text("utf-8").splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_LIMIT_FILES:
            continue
        group_path = PurePosixPath(group.lstrip("/"))
        for folder in (group_path, *group_path.parents):
            file = root / "sys/fs/cgroup" / controller / folder / CGROUP_LIMIT_FILES[controller]
            if not os.access(file, os.R_OK):
                continue
            text = file.read_text("ascii").strip()
            if text != "max":
                limits.append(int(text))
    return limits


def memory_available(device: torch.device) -> int:
    """What this process could use in all, counting what it already holds."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + memory_in_use(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    processes = ranks.from_launcher("LOCAL_WORLD_SIZE", 1)
    free = psutil.virtual_memory().available // processes + memory_in_use(device)
    return min([free, *(limit // processes for limit in cgroup_limits())])


def allow_tf32(device: torch.device) -> bool:
    """Turn TF32 matrix products on; False where the device has none."""
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    return device.type == "cuda"


@contextmanager
def without_tf32() -> Iterator[None]:
    """Stop fp32 convolutions and products from rounding to TF32, which is as coarse as fp16."""
    in_convolutions = torch.backends.cudnn.allow_tf32
    in_products = torch.get_float32_matmul_precision()
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = in_convolutions
        torch.set_float32_matmul_precision(in_products)


def has_cuda_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"cuda ({torch.cuda.get_device_name(device)})"
    return f"{device.type} ({platform.machine()})"


def modes_by_preference(device: torch.device) -> list[str]:
    half = ["fp16", "fp16 without autocast"]
    return {"cuda": ["bf16", *half, "fp32"], "mps": [*half, "fp32"], "cpu": ["fp32"]}[device.type]
