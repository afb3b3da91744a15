"""The NVIDIA card that a machine has, and the torch build for it. `tasks.py` runs this before torch is installed."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

PCI_DEVICES = Path("/sys/bus/pci/devices")
FIRST_DRIVER = {12: 525, 13: 580}  # For each major version of CUDA.
FIRST_BLACKWELL_DRIVER = 570
LAST_TORCH_FOR_CU128 = "2.11.0"


class Card(NamedTuple):
    name: str
    driver: int | None = None  # None if no driver answers.
    capability: float | None = None

    @property
    def torch_build(self) -> str:
        """The build of torch for this card. CUDA 13 lacks the cards before Turing, and 12.6 lacks Blackwell."""
        capability = self.capability or 7.5
        driver = self.driver or FIRST_DRIVER[13]
        if capability >= 10:
            return "cu128" if FIRST_BLACKWELL_DRIVER <= driver < FIRST_DRIVER[13] else "cu130"
        return "cu126" if capability < 7.5 or driver < FIRST_DRIVER[13] else "cu130"

    @property
    def torch_index(self) -> str:
        return f"https://download.pytorch.org/whl/{self.torch_build}"

    def torch_version(self, wanted: str) -> str:
        """`wanted`, unless this card's build ended before it."""
        return LAST_TORCH_FOR_CU128 if self.torch_build == "cu128" else wanted


def _ask_driver(fields: str) -> list[str]:
    """Return nvidia-smi's values of these fields for the first card, or nothing if it gives none."""
    program = shutil.which("nvidia-smi")
    if not program:
        return []
    command = [program, f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    lines = result.stdout.splitlines()
    if not lines:
        return []
    return [value.strip() for value in lines[0].split(",")]


def _is_on_the_bus() -> bool:
    def is_nvidia_gpu(device: Path) -> bool:
        return (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")

    return any(map(is_nvidia_gpu, PCI_DEVICES.glob("*")))


def _number(values: list[str], index: int) -> float | None:
    """Read a version such as 550.54.15 as 550.54. None if it is missing or no number."""
    if index >= len(values):
        return None
    text = ".".join(values[index].split(".")[:2])
    return float(text) if text.replace(".", "").isdigit() else None


def find_card() -> Card | None:
    # Old drivers refuse the last field.
    values = _ask_driver("name,driver_version,compute_cap") or _ask_driver("name,driver_version")
    if values:
        driver = _number(values, 1)
        return Card(values[0], int(driver) if driver else None, _number(values, 2))
    return Card("NVIDIA GPU") if _is_on_the_bus() else None
