"""Runs the GPU tests on the stand-in mps and cuda devices, each of which needs a process of its own."""

import json
import re
import sys
from pathlib import Path

import pytest

from train_utils.precision.devices import resolve_device

from .support import ROOT, need_standin, succeed

pytestmark = [pytest.mark.slow, pytest.mark.skipif(resolve_device().type != "cpu", reason="those run on the real GPU")]
ALSO_ON_CUDA = "(dropout_is or class_images) and fp16 and not without or original_error or validation_alone"


@pytest.mark.parametrize(
    ("device", "file", "selection"),
    [
        ("mps", "test_accelerator.py", "each_mode"),
        ("mps", "test_accelerator.py", "not each_mode"),
        ("cuda", "test_cuda.py", ""),
        ("cuda", "test_accelerator.py", ALSO_ON_CUDA),
    ],
)
def test_on_the_standin(device, file, selection, tmp_path):
    need_standin(device)
    arguments = [
        "-q",
        "-p",
        "no:cacheprovider",
        "--basetemp",
        tmp_path / "inner",
        "-k",
        selection,
        ROOT / "tests" / file,
    ]
    standin = [sys.executable, "-m", f"tests.{device}_standin"]
    # The usual start-up for new processes hides bitsandbytes.
    result = succeed(*standin, "-m", "pytest", *arguments, env={"PYTHONPATH": str(ROOT)})
    assert re.search(r"\d+ passed", result.stdout) and "skipped" not in result.stdout.splitlines()[-1]


def test_the_gpu_command_records_each_result_and_skips_what_does_not_fit():
    need_standin("cuda")
    flags = ["--tests", "tests/test_cuda.py::test_every_script[t2i_adapter-fp16]", "--seconds", 800]
    flags += ["--step_flags=--size pocket --resolution 64 --steps 1 --warmup 0"]
    succeed(sys.executable, "-m", "tests.cuda_standin", "-m", "benchmarks.gpu", *flags, env={"STANDIN_GIB": "6"})
    rows = {row["name"]: row for row in map(json.loads, Path("gpu-results/results.jsonl").read_text().splitlines())}
    fp8 = "lora: ours --frozen_dtype fp8 --max_memory 4.5GiB"
    assert [name for name, row in rows.items() if row["status"] != "skipped"] == ["machine", "doctor", "tests", fp8]
    assert "1 passed" in rows["tests"]["last_line"] and rows[fp8]["operators"] > 100 and len(rows) == 9
