"""What a run makes of its shell's variables, and whether what it first says is true."""

import os

import pytest
import torch

from train_utils import AutocastManager, TrainingError, ranks
from train_utils.commands.doctor import main as doctor
from train_utils.commands.doctor import operators

from .support import assert_same_bits, run_copy, spy_on_updater, train

LAUNCHED = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "16"},
        {"RANK": "high", "LOCAL_WORLD_SIZE": "0"},
        {"WORLD_SIZE": "4"},
        {"LOCAL_RANK": "0"},
        LAUNCHED | {"RANK": "16"},
    ],
)
def test_a_shells_own_variables_do_not_make_a_distributed_run(variables, data, reference, monkeypatch):
    expected = reference()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert not ranks.has_launcher()
    assert_same_bits(train("lora", data, "out"), expected)
    assert variables.items() <= os.environ.items()


def test_a_launchers_rank_counts_before_the_processes_connect(monkeypatch):
    for name, value in LAUNCHED.items():
        monkeypatch.setenv(name, value)
    with ranks.without_stray_variables():
        assert ranks.has_launcher() and ranks.index() == 1


def test_the_first_line_gives_the_real_dtypes(data, monkeypatch, capsys):
    updaters = spy_on_updater(monkeypatch, "lora")
    train("lora", data, "out", "--mixed_precision bf16 --full_bf16 --frozen_dtype fp8 --max_train_steps 1")
    assert "device cpu, frozen weights bf16 (fp8 in the UNet), trainable weights bf16," in capsys.readouterr().out
    assert {weight.dtype for weight in updaters[0].engine.parameters.values()} == {torch.bfloat16}

    manager = AutocastManager("bf16", "cpu", trainable_dtype=torch.bfloat16)
    assert manager.prepare(torch.nn.Linear(2, 2)).weight.dtype == torch.bfloat16


def test_a_script_that_stays_at_the_start_of_its_warm_up_is_stopped(data):
    with pytest.raises(TrainingError, match="has never been called, so the learning rate is still 0 and nothing"):
        run_copy(
            "lora",
            [("            lr_scheduler.step()\n", "")],
            data,
            "out",
            "--lr_scheduler cosine --lr_warmup_steps 2",
        )


@pytest.mark.parametrize(
    ("dtype", "exit_code", "sentence"),
    [(torch.bfloat16, 0, "Nothing needs doing about bf16 planted"), (torch.float32, 1, "wrongly: fp32 planted.")],
)
def test_the_doctor_says_wrong_only_where_it_matters(dtype, exit_code, sentence, monkeypatch, capsys):
    calls = []

    def planted(x):
        calls.append(None)
        is_on_device = len(calls) % 2 == 1  # Each check then calls it again, for the reference.
        return x * (2 if is_on_device and x.dtype == dtype else 1)

    monkeypatch.setattr(operators, "OPERATORS", {"planted": planted})
    assert doctor.main(["--device", "cpu"]) == exit_code
    printed = capsys.readouterr().out
    assert sentence in printed and ("WRONG" in printed) == bool(exit_code)
    assert printed.splitlines()[-1].startswith("Train with: --mixed_precision no")
