"""Set up .venv with the tested versions and run a task in it, on Windows, macOS or Linux.

python tasks.py demo     teach the built-in model a new subject, offline; further flags go to the script
python tasks.py test     the tests
python tasks.py slow     those that are slow by nature: learning, stand-in GPUs, sharding, installs, a browser
python tasks.py quick    the part of `test` that takes about a minute
python tasks.py lint     ruff and mypy
python tasks.py setup    only the set-up
"""

import os
import platform
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
OLDEST_PYTHON = (3, 11)
TASKS = {  # Modules to run, with their arguments.
    "setup": [],
    "demo": ["train_sdxl_lora"],  # In fp32: half precision only adds casts to a model this small.
    "test": ["pytest -n 2 --dist worksteal -m 'not slow'"],
    "slow": ["pytest -n 2 --dist worksteal -m slow"],
    "quick": ["pytest -n 2 -m quick"],
    "lint": ["ruff check .", "ruff format --check .", "mypy"],
}


def venv_python() -> Path:
    return VENV / ("Scripts/python.exe" if platform.system() == "Windows" else "bin/python")


def run(*arguments: str) -> None:
    path = os.pathsep.join([str(venv_python().parent), os.environ.get("PATH", "")])
    environment = {**os.environ, "PATH": path, "PYTHONUTF8": "1"}
    code = subprocess.call([str(venv_python()), "-m", *arguments], cwd=ROOT, env=environment)
    if code:
        raise SystemExit(code)


def venv_version() -> "tuple[int, ...]":  # Quoted, so that an old Python gets as far as the message about its version.
    """Empty if there is no environment, or one that cannot install anything."""
    try:
        answer = subprocess.check_output(
            [str(venv_python()), "-c", "import pip, sys; print(*sys.version_info[:2])"], stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return ()
    return tuple(map(int, answer.split()))


def make_venv() -> None:
    """One whose set-up never finished may have failed for its Python, so another Python replaces it."""
    version, is_finished = venv_version(), (VENV / "requirements.txt").exists()
    if version < OLDEST_PYTHON or not (is_finished or version == sys.version_info[:2]):
        print(f"Creating {VENV} with Python {platform.python_version()}", flush=True)
        code = subprocess.call([sys.executable, "-m", "venv", "--clear", str(VENV)])
        if code:
            raise SystemExit(
                "error: this Python cannot make an environment. On Debian or Ubuntu, install python3-venv. On Colab or "
                "Kaggle, use notebooks/train_lora.ipynb, or `pip install .`, which keeps the installed torch"
            )


def find_card() -> Any:
    return runpy.run_path(str(ROOT / "train_utils" / "precision" / "nvidia.py"))["find_card"]()


def tested_torch() -> str:
    return re.findall(r"^torch==(\S+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE)[0]


def install_torch() -> None:
    """pip's own choice has no CUDA on Windows, and on Linux lacks older cards and drivers."""
    card = find_card()
    if card and (platform.system() == "Windows" or card.torch_build != "cu130"):
        run("pip", "install", f"torch=={card.torch_version(tested_torch())}", "--index-url", card.torch_index)


def requirements_for_card(name: str) -> str:
    """The requirements file, or a copy with another torch if the card needs one. pip would otherwise replace it."""
    card = find_card()
    tested = tested_torch()
    version = card.torch_version(tested) if card else tested
    if version == tested:
        return name
    folder = VENV / "for-this-card"
    folder.mkdir(exist_ok=True)
    for file in ROOT.glob("requirements*.txt"):  # One includes the other.
        (folder / file.name).write_text(file.read_text().replace(f"\ntorch=={tested}", f"\ntorch=={version}"))
    return str(folder / name)


def install(name: str) -> None:
    """A copy of the requirements file in .venv marks that it is installed."""
    wanted, mark = (ROOT / name).read_bytes(), VENV / name
    if not mark.exists() or mark.read_bytes() != wanted:
        if name == "requirements.txt":
            install_torch()
        run("pip", "install", "-r", requirements_for_card(name))
        mark.write_bytes(wanted)


def make_importable() -> None:
    """For scripts outside this folder, such as the examples. A relative path is ASCII, whatever the user's name."""
    for folder in (*VENV.glob("lib/python*/site-packages"), *VENV.glob("Lib/site-packages")):
        (folder / "sdxl_training_scripts.pth").write_text(os.path.relpath(ROOT, folder) + "\n")


def main(task: str = "", *flags: str) -> None:
    if task not in TASKS:
        raise SystemExit(__doc__)
    if sys.version_info[:2] < OLDEST_PYTHON:
        raise SystemExit(f"error: this is Python {platform.python_version()}; run it with Python 3.11 or later")
    make_venv()
    install("requirements.txt")
    make_importable()
    if task not in ("setup", "demo"):
        install("requirements-dev.txt")
    for command in TASKS[task]:
        run(*shlex.split(command), *flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
