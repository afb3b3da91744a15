"""The NVIDIA card that a machine has, and the torch build for it. `tasks.py` runs this before torch is installed."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

PCI_DEVICES = Path("/sys/bus/pci/devices")
FIRST_DRIVER = {12: 525, 13: 580}  # For each major version of CUDA.


class Card(NamedTuple):
    name: str
    driver: int | None = None  # None if no driver answers.
    capability: float | None = None

    @property
    def torch_index(self) -> str:
        """CUDA 13 dropped the cards before Turing, and CUDA 12.6 lacks Blackwell."""
        capability, driver = self.capability or 7.5, self.driver or FIRST_DRIVER[13]
        is_legacy = capability < 7.5 or (driver < FIRST_DRIVER[13] and capability < 10)
        return f"https://download.pytorch.org/whl/{'cu126' if is_legacy else 'cu130'}"


def _ask_driver(fields: str) -> list[str]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [value.strip() for line in result.stdout.splitlines()[:1] for value in line.split(",")]


def _is_on_the_bus() -> bool:
    def is_nvidia_gpu(device: Path) -> bool:
        return (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")

    return any(map(is_nvidia_gpu, PCI_DEVICES.glob("*")))


def _number(values: list[str], index: int) -> float | None:
    text = ".".join(values[index].split(".")[:2]) if len(values) > index else ""
    return float(text) if text.replace(".", "").isdigit() else None


def find_card() -> Card | None:
    # Old drivers refuse the last field.
    if values := _ask_driver("name,driver_version,compute_cap") or _ask_driver("name,driver_version"):
        driver = _number(values, 1)
        return Card(values[0], int(driver) if driver else None, _number(values, 2))
    return Card("NVIDIA GPU") if _is_on_the_bus() else None
