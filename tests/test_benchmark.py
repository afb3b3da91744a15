"""The step benchmark's machinery. Nothing here is timed."""

import re
import sys
from argparse import Namespace

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks import plain_loop
from benchmarks import step as benchmark
from benchmarks.table import faults
from benchmarks.workload import square_images
from train_utils.models.locate import POCKET_MODEL
from train_utils.options import TrainOptions, parse_options

from .support import SCRIPTS, flat, script


@pytest.mark.parametrize(
    ("name", "flags"),
    [*(("lora", flags) for flags in benchmark.GPU_VARIANTS), ("fine_tune", benchmark.GPU_FULL_VARIANT)],
)
def test_the_gpu_benchmarks_flags_are_accepted(name, flags):
    opts = parse_options(script(name).Options, flags.split())
    assert all(getattr(opts, flag) != getattr(TrainOptions, flag) for flag in re.findall(r"--(\w+)", flags))


@pytest.mark.slow
def test_the_benchmark_runs(monkeypatch, capsys):
    flags = "--size pocket --resolution 64 --scripts lora --steps 1 --rounds 1 --only ours$|cached"
    monkeypatch.setattr(sys, "argv", ["step", *flags.split()])
    benchmark.main()
    rows = capsys.readouterr().out.splitlines()[-2:]
    ours, cached = (int(row.split("|")[8].replace(",", "")) for row in rows)
    assert 0 < ours < cached


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_encoding_baseline_reaches_an_update(name, tmp_path):
    def stop(optimizer, *_):
        raise StopIteration(flat(dict(enumerate(p.grad for p in optimizer.param_groups[0]["params"]))).norm())

    args = Namespace(method=name, model=POCKET_MODEL, caption="a", device="cpu", mixed_precision="no", cached=False)
    vars(args).update(resolution=64, rank=2, data=square_images(None, 64, tmp_path))
    with register_optimizer_step_post_hook(stop), pytest.raises(StopIteration) as stopped:
        plain_loop.main(args)
    assert stopped.value.value > 0


def test_a_failed_or_differing_path_is_a_fault_and_a_lossy_one_is_not():
    def ran(norm):
        return [{"metrics": [{"loss": 1, "grad_norm": 2}, {"loss": 1, "grad_norm": norm}]}]

    results = {"ours --no_fusion": ran(2), "ours": ran(2.01), "ours --frozen_dtype fp8": ran(3)}
    assert faults(results, 0.1) == []
    results |= {"ours --compile": ran(3), "ours --compile --cuda_graphs": ran(None), "kohya": [{"failed": "gone"}]}
    assert faults(results, 0.1) == [
        "kohya failed: gone",
        "ours --compile differs from eager by 5.0e-01",
        "ours --compile --cuda_graphs differs from eager by inf",
    ]
