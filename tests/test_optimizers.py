"""Optimizers by name."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks import optimizers as sweep
from train_utils import TrainingError
from train_utils.optimization import make_optimizer
from train_utils.optimization.joined_steps import JoinedSteps
from train_utils.options import TrainOptions

from .support import (
    assert_same_bits,
    flat,
    joined,
    metrics,
    recorded_updates,
    relative,
    spy_on_updater,
    train,
    trained,
    weights,
)

CPU = torch.device("cpu")
TORCHS = [name for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
BY_FLAG = ["adafactor", "prodigy", "adamw8bit", "Lion8bit", "AdEMAMix8bit", "PagedAdamW8bit"]
# Those that recipes name, and those that keep state in unusual places. `benchmarks.optimizers` tries all the others.
OTHERS = [
    "Lion",
    "CAME",
    "DAdaptAdam",
    "ScheduleFreeAdamW",
    "SOAP",
    "Kron",
    "Ranger",
    "AdaShift",
    "pytorch_optimizer.Prodigy",
]
# They need a closure, second derivatives, the model or special groups, or keep objects as their state.
REFUSED = ["LBFGS", "SparseAdam", "AdaHessian", "LOMO", "pytorch_optimizer.Muon", "Ranger21", "ScalableShampoo"]


@pytest.mark.parametrize("name", dict.fromkeys([*TORCHS, *BY_FLAG, *OTHERS, *REFUSED]))
def test_a_class_resumes_to_the_same_bits_or_is_refused(name, tmp_path):
    assert sweep.verdict(name, tmp_path) == (sweep.REFUSED if name in REFUSED else sweep.EXACT)


@pytest.mark.parametrize("name", ["CAME", "DAdaptAdam --learning_rate 1", "ScheduleFreeAdamW"])
def test_a_run_resumes_to_the_same_bits_whether_or_not_it_validates(name, data):
    flags = f"--optimizer {name} --max_train_steps 4 --train_text_encoder"
    whole = train("lora", data, "whole", f"{flags} --checkpointing_steps 2 --validation_steps 1", validate=True)
    assert_same_bits(whole, train("lora", data, "plain", flags))
    assert_same_bits(whole, train("lora", data, "resumed", f"{flags} --resume_from_checkpoint whole/checkpoint-2"))


def test_an_update_draws_the_same_numbers_on_resuming_and_whatever_its_batches_drew(data):
    """As Kron does. Each rank has other batches, and all must make one update."""

    def draws(out, flags):
        seen = []
        with register_optimizer_step_pre_hook(
            lambda *_: seen.append((random.random(), np.random.rand(), torch.rand(()).item()))
        ):
            train("lora", data, out, flags)
        return seen

    whole = draws("whole", "--checkpointing_steps 1")
    assert len({number for step in whole for number in step}) == 9
    other_batches = "--train_batch_size 2 --lora_dropout 0.1"
    assert draws("resumed", f"--resume_from_checkpoint whole/checkpoint-1 {other_batches}") == whole[1:]


def test_a_schedule_free_run_exports_the_averaged_weights(data, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "lora")
    out = train("lora", data, "out", "--optimizer schedulefreeadamw --optimizer_args betas=0.5,0.99")
    training_point = trained(updaters[0])
    updaters[0].optimizer.eval()
    assert torch.equal(flat(weights(out)).sort().values, trained(updaters[0]).sort().values)
    assert (training_point - trained(updaters[0])).abs().max() > 1e-4


def test_rates_by_encoder_pattern_and_matrix(data, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "lora")
    flags = "--optimizer SGD --max_grad_norm 0 --max_train_steps 1 --learning_rate 0.1 --train_text_encoder"
    flags += " --text_encoder_lr 0.2 --text_encoder_2_lr 0.3 --loraplus_lr_ratio 4 --lr_pattern mid_block=0.5 to_v=3"
    with recorded_updates() as updates:
        out = train("lora", data, "out", flags)
    order = [parameter for group in updaters[0].optimizer.param_groups for parameter in group["params"]]
    recorded = dict(zip(order, zip(*updates[-1], strict=True), strict=True))
    for name, parameter in updaters[0].engine.parameters.items():
        rate = 0.3 if "text_encoder_2" in name else 0.2 if "text_encoder" in name else 0.1
        rate *= (4 if "lora_B" in name else 1) * (0.5 if "mid_block" in name else 1) * (3 if "to_v" in name else 1)
        torch.testing.assert_close(parameter, recorded[parameter][0] - rate * recorded[parameter][1], rtol=1e-5, atol=0)
    assert metrics(out, "lr") == [0.1]


@pytest.mark.parametrize(("name", "rate", "error"), [("adamw8bit", 0.01, 0), ("prodigy", 1, 1e-5)])
def test_joined_weights_get_the_librarys_own_update_also_after_its_own_steps(name, rate, error, monkeypatch):
    monkeypatch.setattr("train_utils.optimization.joined_steps.MAX_JOINED_ELEMENTS", 10_000)
    shapes, results, seen = [(64, 64), (8, 512), (128, 64), (3, 5), (64, 64), (65, 65), (16, 256)], [], []
    for joins_from in (0, 3, 99):
        torch.manual_seed(0)
        own = [nn.Parameter(torch.randn(shape) * (index % 2)) for index, shape in enumerate(shapes)]
        optimizer = make_optimizer(own, TrainOptions(optimizer=name, learning_rate=rate), CPU)
        optimizer.register_step_pre_hook(lambda each, *_: seen.append(len(each.param_groups[0]["params"])))
        steps, start = JoinedSteps(optimizer), joined(own)
        for step in range(12):
            for index, weight in enumerate(own):
                weight.grad = None if (step, index) == (6, 1) else weight.detach() - 1 + torch.randn(weight.shape)
            (steps if step >= joins_from else optimizer).step()
        layout = [{key: getattr(v, "shape", v) for key, v in optimizer.state[w].items() if key != "p0"} for w in own]
        results.append((joined(own) - start, layout))
    for moved, layout in results[:2]:
        assert relative(moved, results[2][0]) <= error and layout == results[2][1]
    assert (seen[0], seen[-1]) == (4 if name == "adamw8bit" else 2, 7)


def test_prodigys_step_size_is_logged(data):
    out = train(
        "lora", data, "out", "--optimizer prodigy --learning_rate 0.5 --optimizer_args d0=1e-4 --max_train_steps 1"
    )
    assert metrics(out, "step_size") == [pytest.approx(5e-5)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer Lionn", "did you mean Lion"),
        ("--optimizer antigravity.Fly", "classes come from torch, "),
        ("--optimizer torch.lr_scheduler", "is not an optimizer"),
        (
            "--optimizer CAME --optimizer_args weight_decya=0.1",
            "CAME has no weight_decya; it takes betas, weight_decay",
        ),
        ("--optimizer_args lr=1", "--learning_rate sets that"),
        ("--optimizer_args eps=open('x','w')", "takes name=value"),
        ("--optimizer_args betas=2,3", "AdamW cannot be used .* beta"),
        ("--lr_pattern mid_block", "takes PATTERN=NUMBER"),
        ("--lr_pattern (=1", "is not a regular expression"),
    ],
)
def test_a_mistake_is_named(flags, message, data):
    with pytest.raises(TrainingError, match=message):
        train("lora", data, "out", flags)
