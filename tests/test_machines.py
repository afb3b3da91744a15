"""No run falls back on the CPU unasked, and one that is meant to be there says how long it will take."""

import importlib.util
import json
import os
import re
from pathlib import Path

import pytest
import torch

from benchmarks.workload import SIZES, write_configs
from train_utils import TrainingError
from train_utils.checks import cpu_time
from train_utils.commands.doctor.main import main as doctor
from train_utils.models.locate import Repository
from train_utils.precision import devices, nvidia
from train_utils.precision.unused_gpu import check_gpu_is_used

from .support import metrics, train

only_cpu = pytest.mark.skipif(devices.resolve_device().type != "cpu" or os.name == "nt", reason="needs sh and no GPU")


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Puts an `nvidia-smi` on the PATH that gives this answer, or fails as it does without a driver."""

    def plug_in(answer):
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{f'echo {answer}' if answer else 'exit 9'}\n")
        program.chmod(0o755)
        (tmp_path / "pci" / "0000").mkdir(parents=True)
        (tmp_path / "pci/0000/vendor").write_text("0x10de\n")
        (tmp_path / "pci/0000/class").write_text("0x030000\n")
        monkeypatch.setattr(nvidia, "PCI_DEVICES", tmp_path / "pci")
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return plug_in


@only_cpu
@pytest.mark.parametrize(
    ("answer", "cuda", "hidden", "cause"),
    [
        ("RTX 4070, 581.29, 8.9", None, None, r"RTX 4070: torch \S+ is a CPU-only build.*pip install .*/cu130"),
        ("GTX 1080 Ti, 581.29, 6.1", None, None, "CPU-only build.*/cu126"),
        ("RTX 3060, 550.54.15, 8.6", "13.0", None, "version 550, and CUDA 13.0 needs 580 or later.*/cu126"),
        ("RTX 5090, 570.26, 12.0", "13.0", None, "Update the driver. Or: .*torch==2.11.0 --index-url .*/cu128"),
        ("RTX 5090, 565.1, 12.0", "13.0", None, "needs 580 or later. Update the driver.\nTo"),
        ("RTX 5090, 580.65, 12.0", None, None, "CPU-only build.*/cu130"),
        ("RTX 4070, 581.29, 8.9", "13.0", "1", "CUDA_VISIBLE_DEVICES is set to '1'"),
        (None, "13.0", None, "no NVIDIA driver answers"),
    ],
)
def test_a_card_that_torch_cannot_use_stops_the_run_before_any_download(
    answer, cuda, hidden, cause, card, data, monkeypatch
):
    card(answer)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(Repository, "configs", lambda _: pytest.fail("the model was looked for"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if hidden:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    for start in (lambda: train("lora", data, "out", "--device auto"), lambda: doctor([])):
        with pytest.raises(TrainingError, match=f"(?s){cause}.*--device cpu"):
            start()


@only_cpu
def test_asking_for_the_cpu_goes_on(card, data, monkeypatch):
    card("RTX 4070, 581.29, 8.9")
    assert len(metrics(train("lora", data, "flag", "--device cpu"))) == 3
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert len(metrics(train("lora", data, "launcher", "--device auto"))) == 3


@only_cpu
def test_an_intel_gpu_is_named(monkeypatch):
    monkeypatch.setattr(nvidia, "find_card", lambda: None)
    check_gpu_is_used("auto")
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    with pytest.raises(TrainingError, match="Intel GPU.*--device cpu"):
        check_gpu_is_used("auto")


@only_cpu
@pytest.mark.parametrize(("hip", "cause"), [(None, "is not a ROCm build"), ("7.2", "ROCm 7.2 does not find it")])
def test_an_amd_gpu_that_torch_cannot_use_is_named(hip, cause, tmp_path, monkeypatch):
    (tmp_path / "rocm-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(nvidia, "find_card", lambda: None)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(TrainingError, match=f"(?s)AMD GPU: .*{cause}.*--device cpu"):
        check_gpu_is_used("auto")


def test_the_rocm_build_goes_on_and_is_called_untried(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    check_gpu_is_used("auto")
    assert "ROCm build for AMD cards, which is untried" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "is_refused"),
    [("2.9.1", True), ("2.11.0", True), ("2.12.1", True), ("2.13.0", False), ("2.14.1", False)],
)
def test_a_torch_with_wrong_causal_attention_is_refused_on_mps(version, is_refused, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert devices.resolve_device("cpu").type == "cpu"
    if is_refused:
        with pytest.raises(TrainingError, match=f'torch {version} gets causal attention wrong.*"torch>=2.13"'):
            devices.resolve_device("mps")
    else:
        assert devices.resolve_device("mps").type == "mps"


@pytest.mark.parametrize(
    ("capability", "built_for", "cure"),
    [
        ((6, 1), "sm_75 sm_86 compute_120", "cu126"),
        ((12, 0), "sm_50 sm_86 sm_90a", "cu130"),
        ((8, 9), "sm_75 sm_86", None),
        ((12, 1), "sm_90 compute_90", None),
        ((11, 0), "gfx1100", None),
    ],
)
def test_a_build_without_kernels_for_the_card_is_named(capability, built_for, cure, monkeypatch):
    answers = {"is_available": True, "get_device_capability": capability, "get_arch_list": built_for.split()}
    for name, answer in (answers | {"get_device_name": "card"}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(nvidia, "find_card", lambda: None)
    monkeypatch.setattr(torch.version, "cuda", None if "gfx" in built_for else "13.0")  # AMD's build has none.
    try:
        refusal = check_gpu_is_used("auto")
    except TrainingError as error:
        refusal = re.search(r"(?s)no kernels for the card.*/(cu\d+)", str(error))[1]
    assert refusal == cure


def test_compiling_without_triton_or_a_compiler_is_refused_early(data, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(TrainingError, match="needs a C.. compiler"):
        train("lora", data, "out", "--compile")
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(devices.platform, "system", lambda: "Windows")
    with pytest.raises(TrainingError, match="pip install triton-windows"):
        devices.check_can_compile(torch.device("cuda"))


def test_a_real_size_model_on_a_cpu_states_its_time_before_it_needs_weights(data, tmp_path, monkeypatch, capsys):
    rates = {torch.float32: 100e9, torch.float16: 2e9}
    monkeypatch.setattr(cpu_time, "product_rate", rates.get)
    flags = f"--pretrained_model_name_or_path {write_configs(SIZES['real'], tmp_path / 'real')} --resolution 1024"
    with pytest.raises(TrainingError, match="has no unet weights"):
        train("lora", data, "out", f"{flags} --mixed_precision fp16 --max_train_steps 800")
    printed = capsys.readouterr()
    # A traced step is 14.6 TFLOP, which at 65% of 2 GFLOP/s is 3.1 hours.
    assert re.search(r"roughly 3 hours a step and 10\d days for 800 steps", printed.out)
    assert "fp16 products take 50 times as long as fp32" in printed.err
    train("lora", data, "pocket", "--mixed_precision fp16")
    assert "Expect" not in capsys.readouterr().out


def test_the_doctor_passes_a_plain_cpu_and_advises_fp32():
    assert doctor(["--device", "cpu", "--json", "report.json"]) == 0
    assert json.loads(Path("report.json").read_text())["recommended"].startswith("--mixed_precision no")


def test_only_a_macs_cache_entries_from_earlier_releases_are_left_unused():
    names = {name: devices.name_in_cache(torch.device(name)) for name in ("cpu", "cuda", "mps")}
    assert [name for name in names if names[name] != name] == ["mps"]
