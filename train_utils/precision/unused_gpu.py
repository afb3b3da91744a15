"""Stopping a run that would fall back on the CPU although the machine has a GPU."""

import os
import shutil
import sys
from pathlib import Path

import torch

from ..console import shell_command, warn
from ..errors import TrainingError
from . import nvidia
from .devices import launcher_wants_cpu

WAY_OUT = "To train on the CPU all the same, pass --device cpu"


def _install_command(card: nvidia.Card) -> str:
    python = sys.executable  # Relative if it can be: PowerShell does not run a path that needs quotes.
    if Path(python).is_relative_to(Path.cwd()):
        python = os.path.join(".", os.path.relpath(python))
    version = card.torch_version(torch.__version__.split("+")[0])
    # Reinstalled, because to pip every build of one version is the same.
    pip = [python, "-m", "pip", "install", "--force-reinstall", f"torch=={version}"]
    return shell_command([*pip, "--index-url", card.torch_index])


def _why_invisible(card: nvidia.Card) -> str:
    cuda = torch.version.cuda
    install = f"Install the build for this card:\n  {_install_command(card)}"
    if cuda is None:
        driver = "" if card.driver else " No NVIDIA driver answers either, so install that too."
        kind = "a build for AMD cards" if torch.version.hip else "a CPU-only build"
        return f"torch {torch.__version__} is {kind}.{driver} {install}"
    if card.driver is None:
        return "no NVIDIA driver answers. Install or repair it and restart; in Docker, pass --gpus all."
    cuda_major = int(cuda.split(".")[0])
    needed = nvidia.FIRST_DRIVER.get(cuda_major, 0)
    if card.driver < needed:
        has_older_build = card.driver >= nvidia.FIRST_DRIVER[12] and card.torch_build != "cu130"
        other = f" Or: {install}" if has_older_build else ""
        return (
            f"its driver is version {card.driver}, and CUDA {cuda} needs {needed} or later. Update the driver.{other}"
        )
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        return f"CUDA_VISIBLE_DEVICES is set to {visible_devices!r}, which hides it. Unset that variable."
    return f"CUDA {cuda} does not start. If restarting the machine does not help: {install}"


def _has_kernels(capability: tuple[int, int]) -> bool:
    """Whether torch has kernels for a card: binary ones run on later cards of their generation, PTX on any later."""
    for name in torch.cuda.get_arch_list():
        kind, _, number = name.partition("_")
        built = divmod(int(number.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _check_has_kernels() -> None:
    major, minor = torch.cuda.get_device_capability()
    if _has_kernels((major, minor)):
        return
    name = torch.cuda.get_device_name()
    capability = major + minor / 10
    found = nvidia.find_card()
    card = nvidia.Card(name, found.driver if found else None, capability)
    raise TrainingError(
        f"torch {torch.__version__} has no kernels for the {name} (compute capability {capability}). Install the "
        f"build for this card:\n  {_install_command(card)}\n{WAY_OUT}"
    )


def _why_amd_is_invisible() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip} does not find it. Check the driver, and that ROCm supports the card."
    return f"torch {torch.__version__} is not a ROCm build. pytorch.org has one, which is untried with these scripts."


def check_gpu_is_used(requested: str) -> None:
    """Stop if the machine has a GPU that torch cannot use. `requested` is the value of `--device`."""
    if requested not in ("auto", "cuda") or (requested == "auto" and launcher_wants_cpu()):
        return
    if torch.cuda.is_available():
        if torch.version.hip:
            warn("this is torch's ROCm build for AMD cards, which is untried; check it: python -m train_utils.doctor")
        elif torch.version.cuda:
            _check_has_kernels()
    elif card := nvidia.find_card():
        raise TrainingError(f"torch cannot use this machine's {card.name}: {_why_invisible(card)}\n{WAY_OUT}")
    elif shutil.which("amd-smi") or shutil.which("rocm-smi"):  # Not by the bus: many processors have AMD's graphics.
        raise TrainingError(f"torch cannot use this machine's AMD GPU: {_why_amd_is_invisible()}\n{WAY_OUT}")
    elif requested == "auto" and (torch.xpu.is_available() or shutil.which("xpu-smi")):
        raise TrainingError(f"this machine has an Intel GPU, and the scripts support only CUDA and MPS. {WAY_OUT}")
