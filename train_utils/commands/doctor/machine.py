"""Versions and hardware, without anything that names the machine or its owner."""

import platform
import re
import shutil
import subprocess
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from ...precision import devices, nvidia

PACKAGES = ("torch", "diffusers", "transformers", "accelerate", "peft")
DISTRIBUTION = "sdxl-training-scripts"


def _release(text: str) -> str:
    """Keep a version's numbers and torch's kind of build. Whoever builds a kernel or package may add their own name."""
    match = re.match(r"\d+(\.\d+)*((a|b|rc|\.dev|\.post)\d+)?(\+(cpu|cu\d+|rocm[\d.]+))?", text)
    return match[0] if match else "unknown"


def _system() -> str:
    if platform.system() == "Darwin":
        return f"macOS {_release(platform.mac_ver()[0])}"
    on_wsl = " (WSL)" if "microsoft" in platform.release().lower() else ""
    return f"{platform.system()} {_release(platform.release())}{on_wsl}"


def _processor() -> str:
    table = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", table.read_text("utf-8")) if table.exists() else None
    name = match[1] if match else platform.processor() or platform.machine()
    return f"{name}, threads: {torch.get_num_threads()}"


def _own_version() -> str:
    """A clone's commit, or else the installed version."""
    root = Path(__file__).resolve().parents[3]
    if (root / ".git").exists() and shutil.which("git"):
        answer = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=root, capture_output=True, text=True)
        if answer.returncode == 0:
            return f"commit {answer.stdout.strip()}"
    try:
        return _release(version(DISTRIBUTION))
    except PackageNotFoundError:
        return "unknown"


def describe_machine(device: torch.device) -> dict[str, str]:
    machine = {
        "system": _system(),
        "python": platform.python_version(),
        "scripts": _own_version(),
        **{package: _release(version(package)) for package in PACKAGES},
        "processor": _processor(),
        "device": devices.describe(device),
    }
    card = nvidia.find_card()
    if card and card.driver:
        machine["driver"] = str(card.driver)
    return machine
