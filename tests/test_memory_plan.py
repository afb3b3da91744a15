"""Measuring a step, the plan that follows from it, and the refusals."""

import random
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import allocator
from benchmarks import memory as grid
from train_utils import AutocastManager, TrainingError
from train_utils.memory import guard
from train_utils.memory.budget import MemoryBudget, vae_peak
from train_utils.memory.meters import CountingMeter
from train_utils.memory.optimizer_state import state_bytes
from train_utils.models import BaseModel
from train_utils.optimization import Updater
from train_utils.optimization.optimizers import make_optimizer
from train_utils.options import TrainOptions
from train_utils.pocket.architecture import POCKET, Dimensions, build_unet, build_vae
from train_utils.precision import devices

from .support import (
    assert_same_bits,
    encoded,
    metrics,
    need_standin,
    prior,
    run_copy,
    script,
    skip_probes,
    spy_on_updater,
    train,
)

CPU = torch.device("cpu")
MIB = 1 << 20
RESTING = 100 * MIB
ONE_BUCKET = "--no_buckets --resolution 128 --max_train_steps 1"


def copy_named(name):
    return [(start, f"    {line}\n{start}") for start, line in grid.COPIES[name].items()]


def counting():
    return CountingMeter(CPU, room=1 << 40)


@pytest.fixture
def measured(monkeypatch):
    """Gets each run's measurement. The process's own memory is held fixed, so that a limit can be set to the byte."""
    real, seen = guard.MemoryGuard.measure, []
    monkeypatch.setattr(guard.MemoryGuard, "measure", lambda *args: seen.append(real(*args)) or seen[-1])
    monkeypatch.setattr(guard, "devices", SimpleNamespace(**vars(devices) | {"memory_in_use": lambda _: RESTING}))
    monkeypatch.setattr(devices, "memory_in_use", lambda _: 0)
    monkeypatch.setattr(devices, "LIBRARY_BYTES", 0)
    return seen


def test_the_meter_counts_each_storage_until_it_is_freed():
    earlier = torch.ones(1000)
    with counting() as meter:
        first = earlier.add_(1).view(10, 100) * 2
        second = torch.cat([first, first])[:1]
        del first
        assert (meter.held, meter.take_peak(), meter.take_peak()) == (8000, 12000, 8000)
        del second
    assert meter.held == 0
    with pytest.raises(torch.OutOfMemoryError), CountingMeter(CPU, room=3999):
        earlier * 2


@pytest.mark.parametrize(
    ("name", "flags", "copy"),
    [
        ("lora", "", None),
        ("lora", "--no_fusion --use_dora --lora_dropout 0.1 --train_text_encoder", None),
        ("lora", "--adapter_type loha --gradient_accumulation_steps 2", None),
        ("lora", "", "two_passes"),
        ("lora", "", "through_vae"),
        ("controlnet", "--train_batch_size 6 --repeats 6", None),
        ("fine_tune", "--mixed_precision bf16", None),
    ],
)
def test_one_measurement_gives_the_peak_of_a_step_with_other_blocks(name, flags, copy, data, measured, monkeypatch):
    """Step 1 runs without checkpointing, step 2 with every other block, and step 3 with all."""
    skip_probes(monkeypatch)
    peaks = {}

    def metered(updater, step):
        blocks = {1: [], 2: updater.memory.order[::2], 3: updater.memory.order}[step]
        updater.memory.checkpointing.choose(blocks)
        with counting() as meter:
            yield from updater.batches(step)
        peaks[tuple(blocks)] = meter.take_peak()

    edits = [("updater.batches(step)", "metered(updater, step)"), *(copy_named(copy) if copy else [])]
    run_copy(name, edits, data, "out", f"{ONE_BUCKET} --max_train_steps 3 {flags}", metered=metered)
    assert len(peaks) == 3 and list(peaks.values()) == sorted(set(peaks.values()), reverse=True)
    for blocks, peak in peaks.items():
        assert 0.99 * peak <= measured[0].peak(blocks) <= 1.1 * peak


def test_the_plan_recomputes_only_what_it_must_and_flags_win(data, measured, monkeypatch):
    updaters = spy_on_updater(monkeypatch, "lora")

    def plan(limit, flags=""):
        train("lora", data, len(updaters), f"{ONE_BUCKET} --max_memory {limit / MIB:.3f}MiB {flags}")
        return updaters[-1].plan

    most, least = plan(1 << 30), plan(1 << 30, "--gradient_checkpointing")
    assert (len(most.checkpointed), len(least.checkpointed)) == (0, 18)
    limit = (most.estimate + least.estimate) / 2 / 0.95
    between = plan(limit)
    assert 0 < len(between.checkpointed) < 18 and between.estimate <= 0.95 * limit
    needless = measured[-1].peak(between.checkpointed[:-1]) - measured[-1].peak(between.checkpointed)
    assert between.estimate + 1.2 * needless > 0.95 * limit
    assert_same_bits(Path("0"), Path("2"))
    with pytest.raises(TrainingError, match="Training needs at least.*Try: --gradient_checkpointing"):
        plan(least.estimate, "--gradient_checkpointing false")


def test_only_what_was_measured_refuses_a_run(data, measured, monkeypatch, capsys):
    flags = f"{ONE_BUCKET} --train_batch_size 4"
    updaters = spy_on_updater(monkeypatch, "lora")
    train("lora", data, "free", f"{flags} --gradient_checkpointing")
    needed = measured[0].peak(updaters[0].plan.checkpointed) + updaters[0].memory.state_bytes
    train("lora", data, "tight", f"{flags} --max_memory {(RESTING + 1.01 * needed) / MIB:.3f}MiB")
    assert updaters[1].plan.estimate > updaters[1].plan.limit  # By its margin alone.
    assert capsys.readouterr().err.count("memory is tight") == 1 and len(updaters[1].plan.checkpointed) == 18
    with pytest.raises(TrainingError, match="with every block checkpointed.*a lower --train_batch_size"):
        train("lora", data, "refused", f"{flags} --max_memory {(RESTING + 0.6 * needed) / MIB:.3f}MiB")
    assert not Path("refused").exists()


def test_before_loading_only_weights_that_cannot_fit_are_refused(measured):
    budget = MemoryBudget(TrainOptions(max_memory="5GiB"), AutocastManager("bf16", "cpu"))
    budget.check_weights(5 << 30, "The UNet alone", trains_much=False)
    with pytest.raises(TrainingError, match="limit is 5.00 GiB.*--frozen_dtype fp8"):
        budget.check_weights((5 << 30) + 1, "The UNet alone", trains_much=False)


def test_trained_weights_whose_state_cannot_fit_are_refused_before_they_move(measured):
    with torch.device("meta"):
        unet = build_unet(Dimensions())
    budget = MemoryBudget(TrainOptions(max_memory="24GiB"), AutocastManager("bf16", "cpu"))
    with pytest.raises(TrainingError, match="at least 38.26 GiB.*--optimizer adafactor; --fused_backward"):
        guard.MemoryGuard(budget, unet, torch.optim.AdamW(unet.parameters()), has_ema=False)
    for small in (torch.optim.Adafactor, torch.optim.SGD):  # Without momentum, SGD has no state at all.
        guard.MemoryGuard(budget, unet, small(unet.parameters()), has_ema=False)


@pytest.mark.parametrize("decoding", [False, True])
def test_the_vaes_figure_is_a_close_lower_bound(decoding):
    with torch.device("meta"), torch.no_grad():
        vae = build_vae(Dimensions())
        with CountingMeter(torch.device("meta"), room=1 << 40) as meter:
            vae.decode(torch.empty(1, 4, 32, 32)) if decoding else vae.encode(torch.empty(1, 3, 256, 256))
    assert 0.7 < vae_peak(vae.config, 256, torch.float32, decoding=decoding) / meter.take_peak() <= 1


WITH_STATISTICS = [
    ("        self.unet = unet\n", "        self.unet = unet\n        self.norm = nn.BatchNorm2d(4, affine=False)\n"),
    ("self.unet(noisy_latents,", "self.unet(self.norm(noisy_latents),"),
]


@pytest.mark.parametrize(
    ("name", "flags", "edits"),
    [
        (
            "lora",
            "--mixed_precision fp16 --lora_dropout 0.2 --gradient_accumulation_steps 2 --use_ema",
            WITH_STATISTICS,
        ),
        ("fine_tune", "--fused_backward --max_grad_norm 0", []),
    ],
)
def test_measuring_changes_no_weight_and_no_random_number(name, flags, edits, data, monkeypatch, capsys):
    real, unchanged = Updater.plan_memory, []

    def everything(updater):
        tensors = [torch.get_rng_state(), *updater.module.state_dict().values()]
        gradients = [weight.grad for weight in updater.module.parameters()]
        numbers = random.getstate(), np.random.get_state()[1].tolist()
        return [tensor.numpy().tobytes() for tensor in tensors], gradients, numbers, len(updater.optimizer.state)

    def plan_memory(updater, loss_fn):
        before = everything(updater)
        real(updater, lambda *args: loss_fn(*args) * random.random() * np.random.rand())
        unchanged.append(everything(updater) == before and updater.plan.estimate > 0)

    monkeypatch.setattr(Updater, "plan_memory", plan_memory)
    with_measuring = run_copy(name, edits, data, "measured", flags)
    monkeypatch.setattr(Updater, "plan_memory", lambda *_: None)
    without = run_copy(name, edits, data, "unmeasured", flags)
    assert unchanged == [True] and metrics(with_measuring, "loss") == metrics(without, "loss")
    assert_same_bits(with_measuring, without)
    assert "18 of 18 blocks, since updater.plan_memory(loss_fn)" in capsys.readouterr().out


def test_measuring_runs_the_loss_once(data, monkeypatch):
    skip_probes(monkeypatch)
    real, names = script("lora").compute_loss, []
    monkeypatch.setattr(script("lora"), "compute_loss", lambda m, b, **k: names.append(b.names) or real(m, b, **k))
    train("lora", data, "out", "--train_batch_size 1 --max_train_steps 2")
    assert len(names) == 1 + 2


def test_a_loss_that_needs_the_loop_trains_with_every_block_checkpointed(data, reference, capsys):
    edits = [("Outputs(export, loss_fn)", "Outputs(export, lambda *args: loss_fn(*args) * min(step, 1))")]
    assert_same_bits(run_copy("lora", edits, data, "out"), reference("lora"))
    printed = capsys.readouterr()
    assert "could not be run before the first step" in printed.err and "18 of 18 blocks" in printed.out


@pytest.mark.parametrize("flags", ["", "--shuffle_caption", "--train_text_encoder"])
def test_the_largest_batch_has_the_largest_bucket_and_the_longest_text(flags):
    folder = Path("images")
    folder.mkdir()
    for name, size, words in (("long", (64, 32), 100), ("large", (64, 64), 1), ("longer", (32, 64), 200)):
        Image.new("RGB", size, "red").save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text("red " * words)
    data = encoded(folder, f"--train_batch_size 2 --bucket_no_upscale {flags}", trains_text="train" in flags)
    batch = data.largest_batch()
    assert batch.names == ["large.png"] * 2
    assert batch.tokens.shape == (2, 2, 6, 77)  # Captions of two and three chunks meet at six.
    assert batch.text is None or batch.text.states.shape[:2] == (2, 6 * 77)


@pytest.mark.parametrize(
    "flags", ["", "--repeats 2", "--pad_buckets", "--no_buckets", "--gradient_accumulation_steps 2"]
)
def test_room_for_earlier_gradients_is_left_only_if_a_step_has_several_batches(flags, data):
    loaded = encoded(data, f"--train_batch_size 2 {flags}")
    has_several = any(len(list(loaded.batches(step))) > 1 for step in range(1, 20))
    assert loaded.accumulates == has_several == (flags in ("", "--gradient_accumulation_steps 2"))


def test_the_plan_counts_adafactors_state():
    unet = build_unet(POCKET)
    optimizer = make_optimizer(unet.parameters(), TrainOptions(optimizer="adafactor"), torch.device("cpu"))
    for parameter in unet.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    held = sum(value.nbytes for state in optimizer.state.values() for key, value in state.items() if "sq" in key)
    assert state_bytes("adafactor", list(unet.parameters())) == held


def test_resuming_keeps_the_flag_for_checkpointing(data, capsys):
    train("lora", data, "out", "--gradient_checkpointing --checkpointing_steps 3")
    train("lora", data, "out", "--resume_from_checkpoint latest --max_train_steps 4")
    assert re.findall(r"gradient checkpointing in (\d+)", capsys.readouterr().out) == ["18", "18"]


def test_class_images_that_cannot_be_decoded_are_refused_beforehand(data, monkeypatch):
    monkeypatch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.setattr(devices, "memory_in_use", lambda _: 1000 << 20)  # Not even a tile fits beside this.
    with pytest.raises(TrainingError, match="Generating class images needs.*--class_data_dir"):
        train("dreambooth", data, "out", f"{prior(data)} --class_data_dir drawn --resolution 8192 --max_memory 1GiB")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 1 << 20}),
        ("5:cpu:/a\n4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 1 << 20}),
    ],
)
def test_a_containers_limit_is_the_default(membership, files, tmp_path, monkeypatch):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(devices, "cgroup_limits", partial(devices.cgroup_limits, tmp_path))
    assert MemoryBudget(TrainOptions(), AutocastManager("no", "cpu")).limit == 1 << 20


@pytest.mark.parametrize(
    ("case", "step_gib"),
    [
        (grid.Case("lora", "--rank 16 --mixed_precision fp16", 8), None),
        (grid.Case("lora", "--config mac-16gb --mixed_precision fp16"), None),
        (grid.Case("lora", grid.RECIPE), 16.8),
    ],
    ids=["8 GB", "the limit of the Mac's recipe", "a common recipe"],
)
@pytest.mark.slow
def test_the_plan_holds_against_a_trace_at_real_size(case, step_gib):
    need_standin("cuda")
    figures = grid.trace(case)
    assert grid.fault(figures) is None, figures
    assert figures["planned"] <= figures["limit"]
    assert step_gib is None or figures["step"] / 2**30 == pytest.approx(step_gib, rel=0.02)
    assert grid.fault(figures | {"planned": figures["step"]}) == "the plan is too low"


def test_the_allocator_model_fragments_as_torchs_does():
    mib = allocator.MIB
    # The 2 MiB tensor takes the start of the freed 100 MiB segment, which then can neither hold 100 nor be returned.
    pinned = [(0, 100 * mib), (0, 0), (1, 2 * mib), (2, 100 * mib)]
    assert allocator.smallest_limit(pinned, 102 * mib, 2 * mib) == 200 * mib
    emptied = [*pinned[:2], allocator.EMPTY_CACHE, *pinned[2:]]
    assert allocator.smallest_limit(emptied, 102 * mib, 2 * mib) == 120 * mib
    merged = [(0, 8 * mib), (1, 8 * mib), (0, 0), (1, 0), (2, 19 * mib)]
    assert allocator.smallest_limit(merged, 19 * mib, 2 * mib) == 20 * mib
