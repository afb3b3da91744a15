"""The memory estimate, the plan that follows from it, and its refusals."""

import re
import weakref
from functools import partial

import pytest
import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig, inject_adapter_in_model

from benchmarks import allocator
from benchmarks import memory as grid
from train_utils import AutocastManager, TrainingError
from train_utils.memory.budget import MemoryBudget, Workload, factored_state
from train_utils.memory.footprint import Arithmetic, Footprint
from train_utils.models import BaseModel
from train_utils.models.peft_adapters import UNET_TARGETS
from train_utils.optimization.optimizers import make_optimizer
from train_utils.options import TrainOptions
from train_utils.pocket.architecture import POCKET, Dimensions, build_unet
from train_utils.precision import devices

from .support import both_passes, need_standin, prior, train


def plan(max_memory, **options):
    with torch.device("meta"):
        unet = build_unet(Dimensions()).requires_grad_(options.pop("full", False))
    precision = AutocastManager("bf16", "cpu")
    precision.set_dtypes(unet, torch.bfloat16 if options.get("full_bf16") else torch.float32)
    budget = MemoryBudget(TrainOptions(max_memory=max_memory, **options), precision)
    budget.fixed = 0
    return budget.choose(budget.demand(unet, Workload(128 * 128)))


def test_the_plan_recomputes_only_what_it_must_and_flags_win():
    plans = [plan(limit) for limit in ("24GiB", "10GiB", "8GiB", "6GiB")]
    counts = [len(each.checkpointed) for each in plans]
    assert counts[0] == 0 < counts[1] < counts[2] < counts[3] <= 87
    assert all(each.estimate <= each.limit for each in plans)
    assert len(plan("24GiB", gradient_checkpointing=True).checkpointed) == 87
    with pytest.raises(TrainingError, match="Try: --gradient_checkpointing"):
        plan("8GiB", gradient_checkpointing=False)
    with pytest.raises(TrainingError, match="limit is 4.0 GiB.*--frozen_dtype fp8"):
        plan("4GiB")
    with pytest.raises(TrainingError, match="--optimizer adafactor; --fused_backward"):
        plan("24GiB", full=True)


def test_the_plan_counts_adafactors_state():
    unet = build_unet(POCKET)
    optimizer = make_optimizer(unet.parameters(), TrainOptions(optimizer="adafactor"), torch.device("cpu"))
    for parameter in unet.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    held = sum(value.nbytes for state in optimizer.state.values() for key, value in state.items() if "sq" in key)
    assert factored_state(unet.parameters()) == held
    smallest = {"full_bf16": True, "fused_backward": True, "max_grad_norm": 0, "gradient_checkpointing": True}
    assert 6 * 2**30 < plan("10GiB", full=True, optimizer="adafactor", **smallest).estimate < 8 * 2**30


def test_resuming_reuses_the_plan(data, capsys):
    train("lora", data, "out", "--gradient_checkpointing --checkpointing_steps 3")
    train("lora", data, "out", "--resume_from_checkpoint latest --max_train_steps 4")
    assert re.findall(r"gradient checkpointing in (\d+)", capsys.readouterr().out) == ["18", "18"]


@pytest.mark.parametrize(
    "config",
    [partial(LoraConfig, use_dora=True), partial(LoraConfig, lora_dropout=0.1), LoHaConfig, LoKrConfig],
    ids=["dora", "dropout", "loha", "lokr"],
)
def test_the_estimate_follows_what_other_adapters_keep_for_backward(config):
    def kept_and_estimated(config):
        unet, saved, storages = build_unet(POCKET).requires_grad_(False), weakref.WeakSet(), {}
        inject_adapter_in_model(config(r=2, target_modules=list(UNET_TARGETS["attention"])), unet)

        def keep(tensor):
            saved.add(holder := partial(torch.detach, tensor.detach()))
            return holder

        def note_what_is_still_kept(*_):
            storages.update({holder().untyped_storage().data_ptr(): holder().untyped_storage() for holder in saved})

        unet.register_forward_hook(note_what_is_still_kept)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda holder: holder()):
            both_passes(unet, batch=1, height=16, width=16)
        for parameter in unet.parameters():
            storages.pop(parameter.untyped_storage().data_ptr(), None)
        estimate = sum(stage.kept for stage in Footprint(unet, 16 * 16, 77, Arithmetic(4)).stages)
        return torch.tensor([sum(storage.nbytes() for storage in storages.values()), estimate])

    kept, estimated = (kept_and_estimated(config) - kept_and_estimated(LoraConfig)).tolist()
    assert estimated == pytest.approx(kept, rel=0.15)


def test_class_images_that_cannot_be_decoded_are_refused_beforehand(data, monkeypatch):
    monkeypatch.setattr(BaseModel, "_fill", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.setattr(devices, "memory_in_use", lambda _: 700 << 20)  # Not even a tile fits beside this.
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
    [(grid.Case("lora", "--rank 16 --mixed_precision fp16", 8), None), (grid.Case("lora", grid.RECIPE), 16.8)],
    ids=["8 GB", "a common recipe"],
)
@pytest.mark.slow
def test_the_plan_holds_against_a_trace_at_real_size(case, step_gib):
    need_standin("cuda")
    figures = grid.trace(case)
    assert grid.fault(figures) is None, figures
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
