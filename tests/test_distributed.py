"""Two real processes over loopback: DDP, torch's `fully_shard`, and DeepSpeed on its CPU accelerator."""

import importlib.util
import json
import os
import re
import sys
import time
from pathlib import Path
from subprocess import CompletedProcess

import numpy as np
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from PIL import Image
from safetensors.torch import load_file

from .preloaded import TIMEOUT, Process
from .scripted_scores import scripted_scores
from .support import (
    EXAMPLES,
    ROOT,
    SCRIPTS,
    assert_same_bits,
    command,
    edited,
    flags_for,
    free_port,
    make_dataset,
    metrics,
    only_posix,
    prior,
    python,
    recipe,
    run_copy,
    sample_losses,
    succeed,
    train,
    weights,
)

pytestmark = only_posix

ENGINES = {
    "ddp": {},
    "fsdp": {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"},
    "zero2": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2", "DS_ACCELERATOR": "cpu"},
    "zero3": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3", "DS_ACCELERATOR": "cpu"},
}
# A large epsilon keeps Adam from turning rounding noise in near-zero gradients into full-size steps.
COMMON = "--max_train_steps 4 --train_batch_size 2 --lr_scheduler cosine --lr_warmup_steps 1"
COMMON += " --adam_epsilon 1e-4 --random_flip --output_name same"


def torchrun(*arguments):
    address = f"--master_addr 127.0.0.1 --local_addr 127.0.0.1 --master_port {free_port()}"
    return python("-m", "torch.distributed.run", *f"--nnodes 1 --nproc_per_node 2 {address}".split(), *arguments)


def two_ranks(*arguments, env=None):
    """As torchrun does, but preloaded: when one rank fails, the other is told to end."""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [Process(*arguments, env={**shared, **(env or {}), "RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    deadline = time.monotonic() + TIMEOUT
    while (codes := [rank.poll() for rank in ranks]) != [0, 0] and not any(codes) and time.monotonic() < deadline:
        time.sleep(0.05)
    for rank in ranks:
        rank.terminate()
    first, second = (rank.finish() for rank in ranks)
    code = first.returncode or second.returncode
    return CompletedProcess(arguments, code, first.stdout + second.stdout, first.stderr + second.stderr)


def in_two_processes(engine, jobs, *, fails=False):
    if engine.startswith("zero") and not importlib.util.find_spec("deepspeed"):
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)("deepspeed is not installed")
    Path("jobs.json").write_text(json.dumps(jobs))
    result = two_ranks("-m", "tests.distributed_worker", "jobs.json", env=ENGINES[engine])
    assert bool(result.returncode) == fails, result.stderr[-6000:]
    assert result.stdout.count("2 processes, " + ("deepspeed" if engine.startswith("zero") else engine)) == len(jobs)
    return result


def job(name, data, out, extra="", trouble=None, validate=False):
    return [name, flags_for(name, data, out, f"{COMMON} {extra}", validate=validate), trouble]


def assert_same_run(actual, expected):
    actual, expected = Path(actual), Path(expected)
    assert metrics(actual, "lr") == metrics(expected, "lr")
    for key in ("loss", "grad_norm", "held_out_loss"):
        curves = [{row["step"]: row[key] for row in metrics(out) if key in row} for out in (actual, expected)]
        assert curves[0] == pytest.approx(curves[1], rel=1e-3)
    by_draw = [
        {(row["step"], name, quantile): loss for row in sample_losses(out) for name, quantile, loss in row["samples"]}
        for out in (actual, expected)
    ]
    assert by_draw[0] == pytest.approx(by_draw[1], rel=1e-2)
    torch.testing.assert_close(weights(actual), weights(expected), atol=2e-5, rtol=0)
    files = [{p.relative_to(out) for p in out.rglob("*") if "checkpoint" not in str(p)} for out in (actual, expected)]
    assert files[0] == files[1]
    for path in (path for path in files[0] if path.name.startswith("step-")):
        assert np.abs(np.array(Image.open(actual / path), int) - Image.open(expected / path)).max() <= 2


OWN_METHOD = [
    *recipe("Another optimizer and scheduler"),
    *recipe("Another kind of adapter"),
    *recipe("A reference pass, and a metric"),
    *recipe("More trained weights, and state of your own")[2:],  # Not BatchNorm, which depends on the batch.
]
OWN_FLAGS = "--learning_rate 0.1 --checkpointing_steps 3"


def own_method_jobs(data, edits=()):
    name = edited("lora", [*OWN_METHOD, *edits]).stem
    resume = "--resume_from_checkpoint own/checkpoint-3"
    return [job(name, data, "own", OWN_FLAGS), job(name, data, "own-resumed", f"{OWN_FLAGS} {resume}")]


def assert_own_method_ran_as_in_one_process(data):
    one = run_copy("lora", OWN_METHOD, data, "own-alone", f"{COMMON} {OWN_FLAGS} --gradient_accumulation_steps 2")
    assert metrics("own", "lr") == [0.1, 0.1, 0.05, 0.05] and metrics("own", "drift")[-1] > 0
    for key in ("loss", "drift", "mean_loss"):
        assert metrics("own", key) == pytest.approx(metrics(one, key), rel=1e-3, abs=1e-10)
        assert metrics("own-resumed", key) == metrics("own", key)[3:]
    for file in ("peft/unet/adapter_model.safetensors", "extra_weights.safetensors"):
        whole, resumed, alone = (load_file(Path(out, file)) for out in ("own", "own-resumed", one))
        torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
        torch.testing.assert_close(whole, alone, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_the_examples_and_preserve_class_equal_one_process(engine, data, reference):
    extras = dict.fromkeys(EXAMPLES, "") | {"dreambooth": "--preserve_class --class_prompt 'a toy'"}
    in_two_processes(engine, [job(name, data, f"two-{name}", extra, validate=True) for name, extra in extras.items()])
    for name, extra in extras.items():
        alone = reference(name, f"{COMMON} {extra} --gradient_accumulation_steps 2", validate=True)
        assert_same_run(f"two-{name}", alone)


def test_ddp_equals_one_process_with_accumulation_for_all_six(data):
    shown = "--num_validation_images 3 --validation_split 0.2"
    extras = dict.fromkeys(SCRIPTS, "") | {"lora": f"--train_text_encoder {shown}", "fine_tune": "--use_ema"}
    extras["dreambooth"] = f"{prior(data)} --train_text_encoder --class_data_dir drawn"
    jobs = [job(name, data, f"two-{name}", extra, validate=True) for name, extra in extras.items()]
    jobs += [
        job("lora", data, f"cache{i}", f"--encoding_cache_dir {where}")
        for i, where in enumerate(["shared", "node{rank}"])
    ]
    reaches_the_unet = ("    drift = ", "    model.unet.disable_adapters(), model.unet.enable_adapters()\n    drift = ")
    result = in_two_processes("ddp", own_method_jobs(data, [reaches_the_unet]) + jobs)
    assert_own_method_ran_as_in_one_process(data)
    assert re.findall(r"Latents: (\d+) encoded", result.stdout)[-2:] == ["10", "20"]
    assert_same_bits("cache0", "cache1")
    assert len(list(Path("drawn").iterdir())) == 3
    for name, extra in extras.items():
        assert_same_run(
            f"two-{name}",
            train(name, data, f"one-{name}", f"{COMMON} {extra} --gradient_accumulation_steps 2", validate=True),
        )


FINE_TUNE = "--use_ema --checkpointing_steps 2 --validation_steps 2 --validation_split 0.2 --max_grad_norm 0.05"
OTHERS = {"lora": "--train_text_encoder --gradient_checkpointing --checkpointing_steps 2", "controlnet": ""}


@pytest.fixture(scope="module")
def in_one_process(reference):
    return {
        name: reference(name, f"{COMMON} {flags} --gradient_accumulation_steps 2", validate=True)
        for name, flags in {"fine_tune": FINE_TUNE, **OTHERS}.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "zero2", "zero3"])
def test_sharded_training_equals_one_process_and_resumes_across_process_counts(engine, data, in_one_process):
    extra, one = FINE_TUNE, in_one_process["fine_tune"]
    alone = f"{COMMON} {extra} --gradient_accumulation_steps 2"
    unaccumulated = f"{extra} --gradient_accumulation_steps 1"  # The checkpoint has 2, for its one process.
    jobs = [
        job("fine_tune", data, "two", extra, validate=True),
        job("fine_tune", data, "one-then-two", f"{unaccumulated} --resume_from_checkpoint {one}/checkpoint-2"),
        job("fine_tune", data, "two-then-two", f"{extra} --resume_from_checkpoint two/checkpoint-2"),
        job("fine_tune", data, "bf16", f"{extra} --mixed_precision bf16", validate=True),
        job("fine_tune", data, "nan", "--max_train_steps 20", "nan"),
        *(job(name, data, f"two-{name}", flags, validate=True) for name, flags in OTHERS.items()),
        *own_method_jobs(data),
        job(
            edited(
                "lora",
                [
                    (
                        "optimizer = make_optimizer(",
                        "import torch; optimizer = torch.optim.Adafactor(model.parameters()); (",
                    )
                ],
            ).stem,
            data,
            "factored",
        ),
    ]
    assert "failed" not in in_two_processes(engine, jobs).stderr.replace("Failed to load", "")
    assert_same_run("two", one)
    assert_same_bits("two", "two-then-two")
    sizes = [path.stat().st_size for path in Path("two/checkpoint-2").glob("state-*")]
    assert len(sizes) == 2 and max(sizes) < 0.6 * (one / "checkpoint-2" / "state-00000-000.safetensors").stat().st_size
    train("fine_tune", data, "two-then-one", f"{alone} --resume_from_checkpoint two/checkpoint-2")
    for out in ("one-then-two", "two-then-one"):
        torch.testing.assert_close(weights(out), weights(one), atol=2e-5, rtol=0)
    assert metrics("bf16", "loss") == pytest.approx(metrics(one, "loss"), rel=0.1)
    assert_own_method_ran_as_in_one_process(data)
    assert "Adafactor cannot update sharded weights" in Path("factored-error-0.txt").read_text()
    assert "not finite" in Path("nan-error-0.txt").read_text()
    for name in OTHERS:
        assert_same_run(f"two-{name}", in_one_process[name])


@pytest.mark.parametrize("engine", ["ddp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fsdp", "zero3"))])
def test_a_scored_run_is_steered_and_its_choice_sampled_as_in_one_process(engine, data):
    flags = "--score --validation_steps 1 --num_validation_images 6 --score_draft_steps 1 --lr_scheduler constant"
    in_two_processes(engine, [job("lora", data, "two", flags, "steer", validate=True)])
    alone = f"{COMMON} {flags} --gradient_accumulation_steps 2 --max_train_steps 3"
    with scripted_scores({0: 0.2, 1: 0.8, 2: 0.5, 3: 0.5}):
        train("lora", data, "one", alone, validate=True)
    assert_same_run("two", "one")
    assert len(list(Path("two/validation").glob("step-000001-*-full.png"))) == 3


def test_trouble_on_one_rank_stops_both_with_one_message(data):
    causes = {"SIGTERM": "SIGTERM. checkpoint-1 is saved", "nan": "not finite for p", "file": "p9.png cannot be read"}
    jobs = [job("lora", data, trouble, "--max_train_steps 20", trouble) for trouble in causes]
    jobs.append(job(edited("lora", [("loss_fn(updater.model", "loss_fn(model")]).stem, data, "unwrapped"))
    causes["unwrapped"] = "the loss must call updater.model"
    in_two_processes("ddp", jobs)
    for trouble, cause in causes.items():
        messages = [Path(f"{trouble}-error-{rank}.txt").read_text() for rank in (0, 1)]
        assert messages[0] == messages[1] and cause in messages[0]
    assert len(list(Path("SIGTERM").glob("checkpoint-*"))) == 1


@pytest.mark.parametrize("engine", ["ddp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fsdp", "zero2"))])
def test_an_image_with_a_nan_loss_on_one_rank_leaves_the_loss_scale_alone(engine, data):
    loss = "                    updater.backward(losses, batch)"
    spoil = f"                    losses = losses * (float('nan') if batch.names == ['p1.png'] else 1)\n{loss}"
    flags = "--mixed_precision fp16 --train_batch_size 1 --max_train_steps 8 --no_buckets"
    result = in_two_processes(engine, [job(edited("lora", [(loss, spoil)]).stem, data, "two", flags)])
    one = run_copy("lora", [(loss, spoil)], data, "one", f"{COMMON} {flags} --gradient_accumulation_steps 2")
    bad_steps = [int(step) for step in re.findall(r"step (\d): the loss is not finite for p1.png;", result.stderr)]
    assert len(bad_steps) >= 3
    scales = metrics("two", "loss_scale")
    for step, skipped in enumerate(metrics("two", "skipped")[:-1], 1):
        is_overflow = skipped and step not in bad_steps
        assert scales[step] == scales[step - 1] / (2 if is_overflow else 1)
    assert scales == metrics(one, "loss_scale")
    norms = [[row["grad_norm"] for row in metrics(out) if not row.get("skipped")] for out in ("two", one)]
    assert len(norms[0]) >= 3 and norms[0] == pytest.approx(norms[1], rel=0.05)


def test_a_rank_that_fails_alone_saves_a_checkpoint(data):
    log = "            outputs.after_step("
    path = edited("lora", [(log, f"            assert (step, run.accelerator.process_index) != (2, 1)\n{log}")])
    result = two_ranks(path, *flags_for("lora", data, "out", COMMON))
    assert result.returncode != 0 and "AssertionError\n[rank1]: checkpoint-2 is saved" in result.stderr
    alone = f"{COMMON} --gradient_accumulation_steps 2"
    resumed = train("lora", data, "out", f"{alone} --resume_from_checkpoint out/checkpoint-2")
    torch.testing.assert_close(weights(resumed), weights(train("lora", data, "one", alone)), atol=2e-5, rtol=0)


@pytest.mark.parametrize("launch", [two_ranks, pytest.param(torchrun, marks=pytest.mark.slow)])
def test_a_bad_file_is_reported_once(launch, tmp_path):
    folder = make_dataset(tmp_path / "set")
    (folder / "p1.png").write_bytes(b"")
    result = launch(ROOT / "train_sdxl_lora.py", *flags_for("lora", folder, "out"))
    assert result.returncode != 0 and "2 processes" in result.stdout
    assert result.stderr.count("p1.png: not an image") == 1


def test_a_killed_rank_ends_the_job_and_one_process_can_finish_it(data):
    extra = "--checkpointing_steps 1 --train_batch_size 1"
    in_two_processes("fsdp", [job("fine_tune", data, "out", extra, "SIGKILL")], fails=True)
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-1"]
    alone = f"{COMMON} {extra} --gradient_accumulation_steps 2"
    assert_same_run(
        train("fine_tune", data, "out", f"{alone} --resume_from_checkpoint latest"),
        train("fine_tune", data, "one", alone),
    )


@pytest.mark.parametrize(
    ("file", "kind"), [("ddp", "MULTI_GPU"), ("fsdp2", "FSDP"), ("zero2", "DEEPSPEED"), ("zero3", "DEEPSPEED")]
)
def test_accelerate_reads_the_shipped_configs(file, kind):
    config = load_config_from_file(str(ROOT / "configs" / "accelerate" / f"{file}.yaml"))
    assert (config.distributed_type, config.num_processes, config.mixed_precision) == (kind, 8, "bf16")


EXIT_RIGHT_AFTER_AGREEING = """
import os, sys
import torch.distributed as dist
from train_utils import ranks

for attempt in range(5):
    children = []
    for rank in (0, 1):
        children.append(os.fork())
        if children[-1] == 0:
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, {cores[rank % len(cores)]})
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=rank, world_size=2)
            ranks.gather(None)
            for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:  # As on a busy machine.
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
            ranks.gather(None)
            sys.exit(143)
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
"""


def test_a_rank_that_stops_early_keeps_its_exit_code():
    if command(sys.executable, "-c", "import os; os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))").stderr:
        pytest.skip("needs Linux's idle scheduling")
    assert succeed(sys.executable, "-c", EXIT_RIGHT_AFTER_AGREEING).stdout.split() == ["143"] * 10
