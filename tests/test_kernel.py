"""A script inside a real kernel: its flags, its advice on resuming, and its memory after the stop button."""

import shutil
import textwrap
from pathlib import Path

import pytest

from .kernels import errors_in, kernel, text_of
from .support import ROOT, assert_same_bits, flags_for, only_posix

pytestmark = [pytest.mark.slow, only_posix]

FOLDER = "it's {my} $run"
# The second step presses the stop button, or fails. Models are counted without a collection, which is the run's job.
SET_UP = """
import os, signal, sys, weakref
from diffusers import UNet2DConditionModel
from train_utils.optimization import Updater

unets = weakref.WeakSet()
build = UNet2DConditionModel.__setattr__
UNet2DConditionModel.__setattr__ = lambda self, *args: (unets.add(self), build(self, *args))[1]

def loaded_unets():
    return sum(unet.device.type != "meta" for unet in unets)

def press_stop():
    os.kill(os.getpid(), signal.SIGINT)

def batches(self, step, real=Updater.batches):
    while step == 2 and in_step_2:
        in_step_2.pop()()
    return real(self, step)

Updater.batches = batches
in_step_2 = []
"""


@pytest.fixture
def cells():
    with kernel() as started:
        started.printed(SET_UP)
        yield started


def hint_in(outputs):
    lines = text_of(outputs).split("Continue with:\n")[1].splitlines()
    return textwrap.dedent("\n".join(lines[: 1 if "import" not in lines[0] else 2])).partition("\x1b")[0]


def test_the_kernels_own_flags_are_not_the_scripts(cells):
    cells.printed("import train_sdxl_lora as script; script.main = lambda opts: print(opts.output_dir, opts.rank)")
    assert cells.printed("assert '-f' in sys.argv; script.cli()").splitlines()[-1].startswith("demo-output/lora ")
    assert cells.printed("sys.argv += ['--rank', '5']; script.cli()").endswith(" 5\n")
    assert cells.printed("sys.argv = ['script', '--rank', '6']; script.cli()").endswith(" 6\n")


@pytest.mark.parametrize(
    ("start", "presses"),
    [
        ("import train_sdxl_lora; sys.argv[1:] = flags; train_sdxl_lora.cli()", 1),
        ("import train_sdxl_lora as s; s.main(s.parse_options(s.Options, flags))", 1),
        ("import train_sdxl_lora; sys.argv[1:] = flags; train_sdxl_lora.cli()", 2),
        ("%run train_sdxl_lora.py {' '.join(flags[:-2])}", 1),
    ],
    ids=["cli", "main", "pressed twice", "%run"],
)
def test_a_stopped_run_frees_its_unet_and_its_advice_resumes_it(start, presses, cells, data, reference):
    shutil.copy(ROOT / "train_sdxl_lora.py", ".")
    flags = [*flags_for("lora", data, "out", "--checkpointing_steps 1"), "--output_dir", FOLDER]
    cells.printed(f"flags = {flags!r}; in_step_2 += [press_stop] * {presses}")
    outputs = cells.run(start)
    assert cells.printed("print(loaded_unets())") == "0\n"
    assert "ipykernel_launcher" not in text_of(outputs)
    assert f"checkpoint-{3 - presses}\n" in cells.printed(hint_in(outputs))
    assert_same_bits(Path("out" if "%run" in start else FOLDER), reference())


def test_after_a_bug_the_variables_stay_for_the_debugger_until_the_next_run(cells, data):
    cells.printed(f"from train_sdxl_lora import *; opts = parse_options(Options, {flags_for('lora', data, 'out')!r})")
    assert errors_in(cells.run("in_step_2.append(lambda: 1 / 0); main(opts)")) == ["ZeroDivisionError"]
    assert cells.printed("print(loaded_unets())") == "1\n"
    next_run = flags_for("lora", data, "next")
    assert cells.printed(f"Run(parse_options(Options, {next_run!r})); print(loaded_unets())").endswith("\n0\n")
