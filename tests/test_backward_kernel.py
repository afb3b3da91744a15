"""The CPU's backward kernel: the faster one is taken, remembered, and kept by a resumed run."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from train_utils.speed import backward_kernel, products

from .support import assert_same_bits, train

pytestmark = pytest.mark.skipif(not products.HAS_ONEDNN, reason="only x86 builds have two kernels")


@pytest.fixture
def machine(monkeypatch):
    """Its clock runs only in these kernels, by `seconds`. The pocket model is large enough to be timed on it."""
    machine = SimpleNamespace(seconds={}, now=0, used=[])

    def on_the_clock(name, kernel):
        def run(gradient, weight):
            machine.now += machine.seconds[name]
            machine.used.append(name)
            return kernel(gradient, weight) * (1 + 1e-6 * (name == "torch"))  # Surely other bits.

        return run

    kernels = {name: on_the_clock(name, kernel) for name, kernel in products.BACKWARD_KERNELS.items()}
    monkeypatch.setattr(products, "BACKWARD_KERNELS", kernels)
    monkeypatch.setattr(products, "backward_kernel", None)
    monkeypatch.setattr(backward_kernel, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(backward_kernel, "SMALLEST_TIMED", 0)
    return machine


def test_both_kernels_give_the_gradient():
    gradient, weight = torch.randn(5, 7), torch.randn(7, 3)
    for kernel in products.BACKWARD_KERNELS.values():
        torch.testing.assert_close(kernel(gradient, weight), torch.einsum("ro,oi->ri", gradient, weight))


@pytest.mark.parametrize(("fast", "slow"), [("onednn", "torch"), ("torch", "onednn")])
def test_the_faster_kernel_is_kept_when_the_timing_turns(fast, slow, machine, data):
    machine.seconds = {fast: 1, slow: 2}
    whole = train("lora", data, "whole", "--checkpointing_steps 2 --encoding_cache_dir cache")
    assert machine.used.count(slow) == backward_kernel.ROUNDS < machine.used.count(fast)
    machine.seconds = {fast: 2, slow: 1}
    assert_same_bits(train("lora", data, "again", "--encoding_cache_dir cache"), whole)
    resume = "--checkpointing_steps 2 --resume_from_checkpoint whole/checkpoint-2 --encoding_cache_dir elsewhere"
    assert_same_bits(train("lora", data, "resumed", resume), whole)
    assert machine.used.count(slow) == backward_kernel.ROUNDS
    assert json.loads(Path("resumed/checkpoint-3/state.json").read_text())["backward_kernel"] == fast
