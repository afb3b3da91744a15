"""`doctor --report`: what the page holds, what it never holds, and which flags it names."""

import getpass
import json
import platform
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml

from train_utils import TrainingError
from train_utils.checks.cpu_time import forward_flops
from train_utils.commands.doctor import attention, contest, operators, runs
from train_utils.commands.doctor.agreement import Agreement
from train_utils.commands.doctor.attention import BackendResult, Shape, ShapeCounter, better_backend, measure_backend
from train_utils.commands.doctor.main import main as doctor
from train_utils.commands.doctor.report import RESULT_COLUMNS, Report, table
from train_utils.commands.doctor.runs import RunResult
from train_utils.commands.doctor.timing import Timing
from train_utils.models.locate import POCKET_MODEL
from train_utils.pocket.architecture import sdxl_skeletons

from .support import ROOT, command, metrics, need_standin, only_posix, python, succeeded
from .test_docs import install, source  # noqa: F401
from .test_formats import one_file  # noqa: F401

CPU = torch.device("cpu")
PERSON = "Ada Lovelace"
FLAGS = ["--device", "cpu", "--report", "report.md", "--steps", "4"]


def rows(title):
    """The cells of the table under that heading."""
    section = Path("report.md").read_text("utf-8").split(f"### {title}")[1].split("###")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def assert_impersonal():
    page = Path("report.md").read_text("utf-8").lower()
    for word in ("ada", "lovelace", "niece", "safetensors", "gpu-1234", getpass.getuser(), socket.gethostname()):
        assert not re.search(rf"\b{re.escape(word.lower())}\b", page)
    assert not re.search(r"\\|\S/|/\S", page)


@pytest.fixture
def model():
    return ["--pretrained_model_name_or_path", str(shutil.copytree(POCKET_MODEL, Path(PERSON, "niece").resolve()))]


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("train_utils.precision.devices.memory_available", lambda _: 32 << 30)  # It affects the flags.
    for module in ("main", "contest"):
        path = f"train_utils.commands.doctor.{module}.in_own_process"
        monkeypatch.setattr(path, lambda function, *arguments: function(*arguments))


def test_the_page_has_the_real_runs_figures_and_nothing_personal(model, in_process, monkeypatch, capsys):
    """As on Windows without Triton, on a machine whose kernel and errors carry its owner's name."""
    recorded = []

    def execute(words, log):
        result = python(*words[1:])
        log.write_text(result.stdout + result.stderr, "utf-8")
        recorded.append(metrics(log.with_suffix("")))
        return result.returncode

    def refuse(_):
        raise RuntimeError(f"no kernel in C:\\Users\\{PERSON}\\torch for GPU-1234")

    monkeypatch.setattr(runs, "_execute", execute)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-ada")
    monkeypatch.setitem(operators.OPERATORS, "exp", refuse)
    assert doctor([*FLAGS, *model]) == 0
    assert_impersonal()

    steps = rows("Training steps")
    assert [row[0] for row in steps[:5]] == ["none", "`--no_fusion`", "`--compile`", "`--no_fusion --compile`", "none"]
    assert steps[2][1].startswith("unavailable") and steps[3][1].startswith("unavailable")
    for row, run, fused in zip((steps[0], steps[1], steps[4]), recorded, "707", strict=False):
        _, second, third, _ = sorted(step["seconds"] for step in run[3:])
        assert float(row[1].split()[0].replace(",", "")) == pytest.approx(500 * (second + third), abs=0.06)
        assert row[2:] == [f"{run[-1]['peak_memory_gib']:.2f}", f"{run[-1]['planned_memory_gib']:.2f}", "0", fused]
        assert run[-1]["peak_memory_gib"] >= max(step["memory_gib"] for step in run) - 0.01 > 0.1
    statuses = [(name, status.split()[0]) for name, status, *_ in rows("Attention")]
    assert statuses == [
        ("flash (torch's choice)", "ok"),
        ("efficient", "unavailable"),
        ("math", "ok"),
        ("cudnn", "unavailable"),
    ]
    assert rows("Row for")[0][2:4] == ["a folder, 3M weights, 64 px, batch 1", "fp32"]
    printed = capsys.readouterr().out
    assert printed.index("This will take") < printed.index("fp32 forward") and PERSON in printed
    assert printed.splitlines()[-1].startswith("Fastest: --mixed_precision no")


def scripted_runs(monkeypatch, outcomes):
    """Each run takes the next outcome: its seconds a step, an exit code and its output, or an exception."""
    commands = []

    def execute(words, log):
        commands.append(words)
        outcome = outcomes[len(commands) - 1]
        if isinstance(outcome, BaseException):
            raise outcome
        if isinstance(outcome, tuple):
            log.write_text(outcome[1])
            return outcome[0]
        log.write_text("7 of 7 transformer blocks fused, all compiled")
        log.with_suffix("").mkdir()
        row = {"loss": 1, "seconds": outcome, "peak_memory_gib": 1, "planned_memory_gib": 2, "checkpointed_blocks": 3}
        (log.with_suffix("") / "metrics.jsonl").write_text(f"{json.dumps(row)}\n" * 7)
        return 0

    monkeypatch.setattr(runs, "_execute", execute)
    monkeypatch.setattr(contest, "_can_compile", lambda _: True)
    return commands


def test_a_failure_is_a_row_and_an_interrupt_keeps_the_rest(model, in_process, monkeypatch, capsys):
    def crash_in_math(name, *arguments):
        if name == "math":
            raise torch.OutOfMemoryError(f"{PERSON}'s card is full")
        return measure_backend(name, *arguments)

    monkeypatch.setattr(contest, "measure_backend", crash_in_math)
    out_of_memory = (1, f"error: step 1 ran out of memory (/home/{PERSON}/x.py)")
    crash = (-11, f'File "/home/{PERSON}/niece.safetensors"')
    fell_back = (0, "7 of 7 transformer blocks fused")
    scripted_runs(monkeypatch, [0.25, out_of_memory, fell_back, crash, KeyboardInterrupt()])
    with pytest.raises(KeyboardInterrupt):
        doctor([*FLAGS, *model])
    assert [row[1] for row in rows("Training steps")] == [
        "250.0 ± 0.0",
        "out of memory",
        "the compiled blocks failed their check",
        "failed with exit code -11",
    ]
    assert rows("Attention")[2][:2] == ["math", "out of memory"]
    page = Path("report.md").read_text("utf-8")
    assert "did not finish" in page and "Row for the table" not in page
    assert_impersonal()
    assert "niece.safetensors" in capsys.readouterr().out  # The terminal has the cause.


@pytest.mark.parametrize(("seconds", "ending"), [(0.5, "--compile --attention_backend math"), (0.79, "--compile")])
def test_a_faster_backend_is_named_only_if_whole_steps_gain(seconds, ending, model, in_process, monkeypatch, capsys):
    def measure(name, *_):
        timing = Timing(1 if name == "math" else 2, 0.1)
        return BackendResult(name, "ok", name == "flash", 0, timing, timing, timing)

    monkeypatch.setattr(contest, "measure_backend", measure)
    commands = scripted_runs(monkeypatch, [1.0, 1.5, 0.8, 1.05, 1.02, seconds])
    assert doctor([*FLAGS, *model]) == 0
    assert commands[-1][-3:] == ["--compile", "--attention_backend", "math"]
    assert capsys.readouterr().out.splitlines()[-1] == f"Fastest: --mixed_precision no {ending}"
    assert rows("Row for")[0][4:] == ["1,000", "1.0 / 2.0", "1,500", "800", "1,050", f"`{ending}`"]


@pytest.mark.parametrize(
    ("seconds", "spread", "flags", "verdict"),
    [  # Of the default, --no_fusion, --compile, both, and the default again.
        ((1.0, 1.3, 0.8, 1.09, 1.0), 0.01, " --compile", "comes within"),
        ((1.0, 1.3, 0.8, 1.11, 1.0), 0.3, "", "does not come within"),
        ((1.0, 1.3, 0.8, 1.2, 1.3), 0.01, "", "does not come within"),  # Equal runs differ by more than the gain.
        ((1.0, 1.3, 0.8, 0.795, 1.0), 0.01, " --compile", "comes within"),  # --no_fusion adds nothing to it.
        ((1.0, 1.3, 0.8, 0.7, 1.0), 0.01, " --no_fusion --compile", "comes within"),
        ((None, 1.3, None, None, None), 0.01, " --no_fusion", "could not be compared"),
    ],
)
def test_a_flag_is_named_only_if_its_gain_exceeds_the_spread(seconds, spread, flags, verdict):
    results = [
        RunResult(contender, step=each and Timing(each, spread), fused_blocks=70 * ("--no_fusion" not in contender))
        for contender, each in zip(runs.CONTENDERS, seconds, strict=True)
    ]
    report = Report(None, agreement=Agreement(0, {}, ["bf16"], "bf16", "BASE"), runs=results)
    assert report.speed_conclusion() == ["Not all contenders have run, so no flags are known to be fastest."]
    report.is_complete = True
    lines = report.speed_conclusion()
    assert lines[-1] == f"Fastest: BASE{flags}" and lines[0].startswith(f"Compiling alone {verdict}")
    assert ("differ by 30%" in lines[1]) == (seconds[-1] == 1.3)


def test_the_attention_shapes_are_sdxls():
    with ShapeCounter() as shapes:
        forward_flops(sdxl_skeletons()["unet"], 128)
    assert shapes.counts == {
        Shape(10, 4096, 4096, 64): 10,
        Shape(10, 4096, 77, 64): 10,
        Shape(20, 1024, 1024, 64): 60,
        Shape(20, 1024, 77, 64): 60,
    }


def test_a_backend_with_a_wrong_gradient_gets_no_time_and_is_steered_around(monkeypatch):
    def faulty_flash(query, key, value):
        if torch.backends.cuda.flash_sdp_enabled():
            key = 2 * key - key.detach()  # The same output, and twice the key's gradient.
        return F.scaled_dot_product_attention(query, key, value)

    monkeypatch.setattr(attention, "attend", faulty_flash)
    backends = [measure_backend(name, {Shape(2, 16, 8, 64): 1}, 2, CPU, torch.float32) for name in ("flash", "math")]
    assert [(each.status, each.both is None) for each in backends] == [("WRONG", True), ("ok", False)]
    assert backends[0].error == pytest.approx(1) and better_backend(backends) is None
    report = Report(None, agreement=Agreement(0, {}, ["fp32"], "fp32", "BASE"), backends=backends)
    assert report.has_fault and report.needed_flags() == ["BASE", "--attention_backend math"]


def test_a_causal_mask_that_leaks_in_half_precision_without_gradients_is_found(monkeypatch, capsys):
    """As on a Mac with torch 2.11, where four queries share one row of the mask."""
    real = F.scaled_dot_product_attention

    def leaky(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        if is_causal and query.dtype != torch.float32 and not query.requires_grad:
            places = torch.arange(query.shape[2])
            attn_mask, is_causal = places <= places[:, None] // 4 * 4 + 3, False
        return real(query, key, value, attn_mask, dropout_p, is_causal, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", leaky)
    assert doctor(FLAGS) == 1
    assert [(row[1].split()[0], row[2].split()[0]) for row in rows("Agreement")] == [
        ("ok", "ok"),
        *[("WRONG", "ok")] * 3,
    ]
    assert "Do not train in: fp16, fp16 without autocast, bf16." in capsys.readouterr().out


def test_bad_input_stops_at_once_and_costs_no_file():
    Path("model.safetensors").write_bytes(b"weights")
    with pytest.raises(TrainingError, match="not a doctor's report"):
        doctor(["--report", "model.safetensors"])
    assert Path("model.safetensors").read_bytes() == b"weights"
    with pytest.raises(TrainingError, match="is a folder"):
        doctor(["--report", "."])
    with pytest.raises(TrainingError, match="no such file"):
        doctor([*FLAGS, "--pretrained_model_name_or_path", "missing.safetensors"])
    with pytest.raises(SystemExit, match="2"):
        doctor([*FLAGS, "--pretrained_model_name_or_path", "pocket", "--resolution", "100"])
    assert not Path("report.md").exists()


def test_the_bug_form_and_the_table_of_results_fit_the_report():
    form = yaml.safe_load((ROOT / ".github" / "ISSUE_TEMPLATE" / "bug.yml").read_text())
    (field,) = (field for field in form["body"] if field.get("id") == "report")
    assert "python -m train_utils.doctor --report" in field["attributes"]["description"]
    assert "render" not in field["attributes"]  # It would show the tables as code.
    assert table(RESULT_COLUMNS, []) in (ROOT / "docs" / "devices.md").read_text("utf-8")


@pytest.mark.slow
def test_an_installed_package_times_a_single_file(source, one_file):  # noqa: F811
    env = install(f"git+{source.as_uri()}") | {"PATH": ""}  # No compiler, as Windows has no Triton.
    Path(PERSON).mkdir()
    file = shutil.copy(one_file / "model.safetensors", Path(PERSON, "niece.safetensors"))
    model = ["--pretrained_model_name_or_path", file, "--model_config", POCKET_MODEL]
    succeeded(command(sys.executable, "-m", "train_utils.doctor", *FLAGS, *model, env=env))
    assert ["±" in row[1] for row in rows("Training steps")[:5]] == [True, True, False, False, True]
    assert rows("Row for")[0][2].startswith("a single file")
    assert_impersonal()


@only_posix
@pytest.mark.slow
def test_ctrl_c_on_a_card_keeps_the_rows_and_leaves_no_files():
    need_standin("cuda")
    Path("start").mkdir()
    Path("start/sitecustomize.py").write_text(  # So that every process has the card.
        "import sys\nsys.modules['bitsandbytes'] = None\nfrom tests import cuda_standin\ncuda_standin.install()\n"
    )
    scratch = Path("scratch").resolve()
    scratch.mkdir()
    env = {"PYTHONPATH": f"{Path('start').resolve()}:{ROOT}", "TMPDIR": str(scratch), "STANDIN_GIB": "8"}
    words = [sys.executable, "-m", "train_utils.doctor", *FLAGS[2:], "--pretrained_model_name_or_path", "pocket"]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        process = subprocess.Popen(words)
    while not list(scratch.glob("doctor-*/run-1.log")):
        assert process.poll() is None
        time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130 and not list(scratch.glob("doctor-*"))
    ((flags, step, *_, fused),) = rows("Training steps")
    assert (flags, "±" in step, fused) == ("none", True, "7")
    assert "with `--mixed_precision bf16`" in Path("report.md").read_text("utf-8")
    assert [row[1].split()[0] for row in rows("Attention")] == ["ok", "unavailable", "ok", "unavailable"]


@pytest.mark.parametrize("flag", ["--report", "--json"])
def test_neither_output_replaces_another_file_or_fails_without_naming_its_flag(flag):
    Path("model.safetensors").write_bytes(b"weights")
    with pytest.raises(TrainingError, match=f"{flag} model.safetensors exists"):
        doctor([flag, "model.safetensors"])
    with pytest.raises(TrainingError, match=f"{flag} model.safetensors/page cannot be written"):
        doctor([flag, "model.safetensors/page"])
    assert Path("model.safetensors").read_bytes() == b"weights"
