"""Windows' rules for files, names and consoles, simulated, and tasks.py, which stands in for `make` everywhere."""

import errno
import io
import mmap
import os
import platform
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import tasks
from train_utils import TrainingError, console, files
from train_utils.options import parse_options
from train_utils.precision import nvidia

from .support import ROOT, SCRIPTS, assert_same_bits, make_dataset, script, succeed, train

rules = SimpleNamespace(apply=False, scanner_holds=0)


def _open_paths():
    mapped = re.findall(r" (/.*)", Path("/proc/self/maps").read_text())  # psutil also sums their pages, which is slow.
    return {*mapped, *(entry.path for entry in psutil.Process().open_files())}


def _enforce(event, arguments):
    if not rules.apply or event not in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "open"):
        return
    if event in ("os.rename", "os.remove", "os.rmdir"):
        paths = [os.path.abspath(path) for path in arguments[: 1 + (event == "os.rename")]]
        is_scanned = event == "os.rename" and "checkpoint-" in paths[1] and rules.scanner_holds > 0
        rules.scanner_holds -= is_scanned
        if is_scanned or any(f"{held}/".startswith(f"{path}/") for held in _open_paths() for path in paths):
            raise PermissionError(errno.EACCES, "The file is being used by another process", paths[0])
    created = arguments[event == "os.rename"]
    if not isinstance(created, int) and re.search(r'[<>:"|?*]|/(con|nul|aux)(\.|$)', os.fsdecode(created)):
        raise OSError(errno.EINVAL, "The filename syntax is incorrect", created)


sys.addaudithook(_enforce)


@pytest.fixture
def windows(monkeypatch):
    """An open or mapped file cannot be renamed, replaced or deleted, nor can its folder; some names are forbidden."""
    for module in (files, console, sys.modules["train_utils.models.peft_adapters"], tasks):
        monkeypatch.setattr(module, "platform", SimpleNamespace(system=lambda: "Windows"))
    monkeypatch.setattr(files, "RETRY_PAUSES", (0, 0))
    monkeypatch.setattr(rules, "apply", platform.system() == "Linux")
    monkeypatch.setattr(rules, "scanner_holds", 0)


@pytest.mark.skipif(platform.system() == "Darwin", reason="the simulation needs Linux")
def test_the_simulation_refuses_what_windows_does(windows):
    Path("folder").mkdir()
    with Path("folder/file").open("w"), pytest.raises(PermissionError):
        Path("folder").rename("other")
    Path("folder/file").write_text("content")
    with Path("folder/file").open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping, pytest.raises(PermissionError):
        Path("folder/file").unlink()
    with pytest.raises(OSError):
        Path("a?b").write_text("")


@pytest.mark.parametrize("name", ["lora", "fine_tune"])
def test_resuming_prunes_the_checkpoint_that_it_read(name, data, reference, windows, capsys):
    flags = (
        "--checkpointing_steps 1 --checkpoints_total_limit 1 --resume_from_checkpoint latest --report_to tensorboard"
    )
    train(name, data, "out", f"{flags} --max_train_steps 1", validate=True)
    out = train(name, data, "out", flags, validate=True)
    assert [path.name for path in out.glob("*checkpoint*")] == ["checkpoint-3"]
    assert not re.search("in use|failed", capsys.readouterr().err)
    assert_same_bits(out, reference(name))


@pytest.mark.skipif(platform.system() != "Linux", reason="the simulation needs Linux")
def test_a_scanner_is_waited_for_and_a_checkpoint_in_use_is_pruned_later(data, windows, capsys):
    flags, rules.scanner_holds = (
        "--checkpointing_steps 1 --checkpoints_total_limit 1 --resume_from_checkpoint latest",
        2,
    )
    out = train("lora", data, "out", f"{flags} --max_train_steps 1")
    with next(out.glob("checkpoint-1/*kohya*")).open("rb"):
        train("lora", data, "out", f"{flags} --max_train_steps 2")
    assert rules.scanner_holds == 0 and "checkpoint-1 is in use" in capsys.readouterr().err
    assert [path.name for path in train("lora", data, "out", flags).glob("checkpoint-*")] == ["checkpoint-3"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output_dir 'runs/12:30'", "does not allow ':'"),
        ("--output_dir 'my lora.'", "does not allow '.'"),
        ("--output_dir runs/aux", "reserves the name aux"),
        ("--tracker_project_name 'which?'", "does not allow '\\?'"),
    ],
)
def test_a_forbidden_name_is_refused_at_the_start(flags, cause, data, windows):
    with pytest.raises(TrainingError, match=cause):
        train("lora", data, "out", flags)
    for allowed in (r"C:\runs\my lora", r"..\runs\v1.2", r"\\server\share\run", "~/run"):
        files.check_name("--output_dir", allowed)


def test_a_users_words_never_become_forbidden_names(data, windows):
    flags = "--new_tokens '<con>' --trigger_word '<con>' --report_to tensorboard --validation_prompt '(a:1.2) | b?'"
    out = train("lora", data, "out", flags, validate=True)
    assert [path.name for path in out.glob("embeddings/*")] == ["con_.safetensors"]


def test_a_cp1252_console_gets_escapes_in_place_of_a_crash(tmp_path, monkeypatch):
    folder = make_dataset(tmp_path / "写真")
    (folder / "p0.txt").write_text("猫のおもちゃ café", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit) as stop:
        train("lora", folder, "出力", "--dry_run")
    train("lora", folder, "出力")
    printed = sys.stdout.buffer.getvalue().decode("cp1252")
    assert stop.value.code == 0 and r"p0.png: \u732b\u306e" in printed and "café" in printed and "Done" in printed
    for name in SCRIPTS:
        with pytest.raises(SystemExit):
            parse_options(script(name).Options, ["--help"])


def test_no_text_file_is_read_or_written_in_the_systems_code_page():
    """Python warns wherever that would happen."""
    flags = "--max_train_steps 2 --checkpointing_steps 1 --validation_inference_steps 1 --num_validation_images 1"
    python = [sys.executable, "-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    warnings = succeed(*python, ROOT / "train_sdxl_lora.py", *flags.split(), "--device", "cpu").stderr
    assert not re.findall(r"train_utils\S*: EncodingWarning", warnings)


def test_a_command_is_quoted_for_cmd_and_powershell(windows):
    words = ["python", r"C:\sdxl\train.py", "--config", r"C:\My Runs\toy (2)\config.toml", "a&b"]
    assert console.shell_command(words) == r'python C:\sdxl\train.py --config "C:\My Runs\toy (2)\config.toml" "a&b"'


def test_windows_own_messages_and_paths_get_advice():
    assert console.advice_for(OSError("[WinError 112] There is not enough space on the disk")) == console.DISK_ADVICE
    assert "out of memory" in console.advice_for(RuntimeError("DefaultCPUAllocator: not enough memory: you tried"))
    for path in (r"C:\Users\me", r"D:\photos"):
        Path("mine.toml").write_text(f'train_data_dir = "{path}"')
        with pytest.raises(TrainingError, match="single quotes"):
            parse_options(script("lora").Options, ["--config", "mine.toml"])


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """What tasks.py would run in its environment."""
    ran = []
    monkeypatch.setattr(tasks, "VENV", tmp_path / ".venv")
    monkeypatch.setattr(tasks, "run", lambda *words: ran.append(" ".join(words)))
    monkeypatch.setattr(tasks.runpy, "run_path", lambda _: {"find_card": lambda: None})
    return ran


@pytest.mark.slow
def test_too_old_a_python_is_named_and_a_broken_environment_is_replaced(commands, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=f"Python {platform.python_version()}; run"):
        patch.setattr(tasks, "OLDEST_PYTHON", (4, 0))
        tasks.main("demo")
    assert not tasks.VENV.exists()
    tasks.venv_python().parent.mkdir(parents=True)
    shutil.copy(ROOT / "requirements.txt", tasks.VENV)
    tasks.main("demo", "--device", "cpu")
    tasks.main("quick")
    assert tasks.venv_version() == sys.version_info[:2]
    assert commands == [
        "pip install -r requirements.txt",
        "train_sdxl_lora --device cpu",
        "pip install -r requirements-dev.txt",
        "pytest -n 2 -m quick",
    ]


def test_on_windows_a_card_gets_the_cuda_build(commands, windows, monkeypatch):
    monkeypatch.setattr(tasks.runpy, "run_path", lambda _: {"find_card": lambda: nvidia.Card("RTX 4070", 581, 8.9)})
    tasks.install_torch()
    assert re.fullmatch(r"pip install torch==\S+ --index-url https://download.pytorch.org/whl/cu130", commands[0])
    assert tasks.venv_python().parts[-2:] == ("Scripts", "python.exe")


def test_an_rtx_5090_with_an_older_driver_gets_torch_2_11_and_keeps_it(commands, monkeypatch):
    monkeypatch.setattr(tasks, "find_card", lambda: nvidia.Card("RTX 5090", 575, 12.0))
    tasks.VENV.mkdir()
    tasks.install("requirements.txt")
    tasks.install("requirements-dev.txt")
    assert commands[0] == "pip install torch==2.11.0 --index-url https://download.pytorch.org/whl/cu128"
    plain, dev = (Path(command.removeprefix("pip install -r ")) for command in commands[1:])
    ours, tested = (set(file.read_text().splitlines()) for file in (plain, ROOT / "requirements.txt"))
    assert ours - tested == {"torch==2.11.0"} and tested - ours == {f"torch=={tasks.tested_torch()}"}
    assert dev.parent == plain.parent and dev.read_text() == (ROOT / "requirements-dev.txt").read_text()


def test_a_python_that_cannot_make_an_environment_is_told_the_other_ways(commands, monkeypatch):
    monkeypatch.setattr(tasks.subprocess, "call", lambda _: 1)
    with pytest.raises(SystemExit, match="python3-venv.*Colab.*pip install"):
        tasks.main("demo")
    assert commands == []
