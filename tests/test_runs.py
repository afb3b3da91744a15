"""Resuming, checkpoints, and everything that could cost a night's work."""

import errno
import fcntl
import json
import math
import os
import re
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.soak import soak
from train_utils import TrainingError
from train_utils.console import advice_for
from train_utils.formats import checkpoint as checkpoint_files
from train_utils.run import metrics as metrics_module

from .preloaded import Process
from .support import (
    LORA_FILE,
    ROOT,
    assert_same_bits,
    flags_for,
    flat,
    is_probe,
    latents_of,
    make_dataset,
    metrics,
    only_posix,
    pipeline,
    prior,
    run_main,
    script,
    skip_probes,
    spy_on_updater,
    train,
    weights,
)

HALF = "--mixed_precision fp16"
EVERYTHING = (
    f"{HALF} --gradient_accumulation_steps 2 --random_flip --proportion_empty_prompts 0.3 --use_ema "
    "--dataloader_num_workers 2"
)
RESUME = "--resume_from_checkpoint latest"


def checkpoints(out):
    return sorted(int(path.name.split("-")[1]) for path in Path(out).glob("checkpoint-*"))


def spoil_loss(monkeypatch, when, how=lambda losses: losses * math.nan, name="lora"):
    skip_probes(monkeypatch)
    real, calls = script(name).compute_loss, []

    def compute_loss(model, batch, *args, **kwargs):
        losses = real(model, batch, *args, **kwargs)
        if is_probe(batch):
            return losses
        calls.append(None)
        return how(losses) if when(len(calls)) else losses

    monkeypatch.setattr(script(name), "compute_loss", compute_loss)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("lora", f"{EVERYTHING} --train_text_encoder --lora_dropout 0.2 --new_tokens <x> --trigger_word <x>"),
        ("lora", "--optimizer prodigy --learning_rate 1 --random_crop --shuffle_caption --validation_split 0.2"),
        ("lora", "--adapter_type loha --lora_dropout 0.2"),
        ("dreambooth", f"{EVERYTHING} --use_dora PRIOR"),
        ("controlnet", EVERYTHING),
        ("t2i_adapter", EVERYTHING),
        ("fine_tune", EVERYTHING),
        ("instruct_pix2pix", f"{EVERYTHING} --conditioning_dropout_prob 0.1"),
        ("fine_tune", "--use_8bit_adam"),
        ("fine_tune", "--full_bf16 --mixed_precision bf16 --use_ema"),
        (
            "fine_tune",
            "--full_bf16 --mixed_precision bf16 --optimizer adafactor --fused_backward --max_grad_norm 0",
        ),
    ],
)
def test_three_times_two_steps_equal_six(name, extra, data):
    extra = extra.replace("PRIOR", prior(data))
    whole = train(name, data, "whole", f"{extra} --max_train_steps 6")  # It saves no checkpoint.
    for steps in (2, 4, 6):
        parts = train(name, data, "parts", f"{extra} --max_train_steps {steps} --checkpointing_steps 50 {RESUME}")
    assert_same_bits(whole, parts)
    assert metrics(parts, "step") == list(range(1, 7))
    for key in ("loss", "grad_norm", "lr", "loss_scale"):
        assert metrics(parts, key) == metrics(whole, key)


def test_resuming_from_any_step_is_exact_and_keeps_later_checkpoints(data, capsys):
    extra = "--max_train_steps 5 --checkpointing_steps 1 --lr_scheduler cosine --lr_warmup_steps 2 --train_batch_size 2"
    whole = train("lora", data, "whole", extra)
    for step in range(1, 6):
        assert_same_bits(
            whole, train("lora", data, f"from{step}", f"{extra} --resume_from_checkpoint whole/checkpoint-{step}")
        )
    train("lora", data, "whole", f"{extra} --resume_from_checkpoint checkpoint-3")
    assert_same_bits(whole, "from1")
    assert (checkpoints(whole), len(list(whole.glob("superseded-*/checkpoint-*"))), metrics(whole, "step")) == (
        [1, 2, 3, 4, 5],
        2,
        [1, 2, 3, 4, 5],
    )
    assert "warning" not in capsys.readouterr().err


def test_the_batch_split_changes_neither_the_samples_nor_the_rate_curve(data):
    extra = "--max_train_steps 6 --lr_scheduler cosine --lr_warmup_steps 2"
    batched = train("lora", data, "batched", f"{extra} --train_batch_size 4")
    accumulated = train("lora", data, "accumulated", f"{extra} --gradient_accumulation_steps 4")
    curve = [0, 5e-4, *(5e-4 * (1 + math.cos(math.pi * i / 4)) for i in range(4))]
    assert metrics(batched, "lr") == metrics(accumulated, "lr") == pytest.approx(curve)
    assert metrics(batched, "grad_norm") == pytest.approx(metrics(accumulated, "grad_norm"), rel=1e-4)


def test_changes_that_break_exactness_are_named(tmp_path, capsys):
    folder = make_dataset(tmp_path / "set")
    train("lora", folder, "out", "--checkpointing_steps 3")
    (folder / "p0.txt").write_text("new words")
    train("lora", folder, "out", f"{RESUME} --max_train_steps 4 --learning_rate 5e-4 --train_batch_size 2")
    assert "changes in: --learning_rate (was 0.001); the captions; the images in a step" in capsys.readouterr().err
    assert metrics("out", "lr")[-1] == 5e-4
    for extra, cause in (
        ("--rank 8", r"has shape.*Changed since then: --rank \(was 4\)"),
        ("--train_text_encoder", "only one has"),
        ("--max_train_steps 2", "past --max_train_steps"),
    ):
        with pytest.raises(TrainingError, match=cause):
            train("lora", folder, "out", f"{RESUME} {extra}")
    assert metrics("out", "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
@pytest.mark.parametrize("file", ["state.json", "state-00000-000.safetensors"])
def test_latest_passes_over_a_damaged_checkpoint(file, damage, data, reference, capsys):
    expected = weights(shutil.copytree(reference("lora", "--checkpointing_steps 1"), "out"))
    path = Path("out/checkpoint-3", file)
    content = path.read_bytes()
    flipped = (
        content.replace(b'"step": 3', b'"step": 2') if file == "state.json" else content[:-1] + bytes([content[-1] ^ 1])
    )
    path.unlink() if damage == "remove" else path.write_bytes(
        content[: len(content) // 2] if damage == "cut" else flipped
    )
    with pytest.raises(TrainingError, match="damaged"):
        train("lora", data, "out", "--resume_from_checkpoint checkpoint-3")
    assert torch.equal(flat(weights(train("lora", data, "out", f"--checkpointing_steps 1 {RESUME}"))), flat(expected))
    printed = capsys.readouterr()
    assert "passing over it" in printed.err and "Resuming from out/checkpoint-2" in printed.out


def test_another_runs_checkpoints_are_safe(data):
    train("lora", data, "out", "--checkpointing_steps 1 --max_train_steps 4 --checkpoints_total_limit 2")
    train("lora", data, "other", "--checkpointing_steps 3")
    for extra in ("", "--resume_from_checkpoint other/checkpoint-3"):
        with pytest.raises(TrainingError, match="belongs to another run"):
            train("lora", data, "out", extra)
    with pytest.raises(TrainingError, match="no such folder"):
        train("lora", data, "out", "--overwrite_output_dir --train_data_dir nowhere")
    assert checkpoints("out") == [3, 4]
    assert checkpoints(train("lora", data, "out", "--overwrite_output_dir --checkpointing_steps 2")) == [2, 3]


def test_checkpoints_that_another_run_saves_meanwhile_are_safe(data, monkeypatch):
    other = train("lora", data, "other", "--checkpointing_steps 1 --max_train_steps 1") / "checkpoint-1"
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="belongs to another run"):
        spy_on_updater(patch, "lora", lambda _: shutil.copytree(other, "loading/checkpoint-1"))
        train("lora", data, "loading")
    spoil_loss(monkeypatch, lambda call: call == 1, lambda x: shutil.copytree(other, "training/checkpoint-1") and x)
    train("lora", data, "training", "--checkpointing_steps 2 --checkpoints_total_limit 1")
    assert (checkpoints("loading"), checkpoints("training")) == ([1], [1, 3])


def test_a_file_system_without_locks_gets_a_warning(data, monkeypatch, capsys):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    for steps in (1, 2):
        train("lora", data, "out", f"--checkpointing_steps 1 --max_train_steps {steps} {RESUME}")
        assert capsys.readouterr().err.count("out cannot be locked") == 1
    assert checkpoints("out") == [1, 2]


def test_a_lora_checkpoint_is_a_lora_with_no_frozen_weights_and_no_pickles(data):
    out = train("lora", data, "out", "--checkpointing_steps 2")
    folder, pipe = out / "checkpoint-2", pipeline()
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    assert all("lora_" in key for path in folder.glob("*.safetensors") for key in load_file(path))
    assert_same_bits(folder, train("lora", data, "two", "--max_train_steps 2"))
    before = latents_of(pipe)
    pipe.load_lora_weights(folder, weight_name=LORA_FILE)
    assert not torch.equal(latents_of(pipe), before)


def test_a_metrics_file_that_is_moved_away_is_written_again(data, monkeypatch):
    spoil_loss(monkeypatch, lambda call: call == 3, lambda losses: Path("out/metrics.jsonl").unlink() or losses)
    assert metrics(train("lora", data, "out"), "step") == [1, 2, 3]


def test_a_later_checkpoint_format_is_refused(data):
    Path("stored").mkdir()
    Path("stored/state.json").write_text('{"format_version": 99}')
    with pytest.raises(TrainingError, match="format version 99"):
        train("lora", data, "out", "--resume_from_checkpoint stored")


def test_a_full_disk_gives_advice_and_keeps_the_last_checkpoint(data, monkeypatch):
    real = checkpoint_files.write_tensors

    def write_tensors(path, tensors):
        real(path, tensors)
        if checkpoints("out"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoint_files, "write_tensors", write_tensors)
    with pytest.raises(OSError) as error:
        train("lora", data, "out", "--checkpointing_steps 1 --checkpoints_total_limit 1")
    assert "disk is full" in advice_for(error.value)
    assert checkpoints("out") == [1] and not list(Path("out").glob(".partial*"))


def test_no_room_for_the_last_checkpoint_still_leaves_the_weights(data, reference, monkeypatch, capsys):
    def write_tensors(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(checkpoint_files, "write_tensors", write_tensors)
    assert_same_bits(train("lora", data, "out", "--checkpointing_steps 9"), reference())
    assert "no room for the last checkpoint" in capsys.readouterr().err


def test_inputs_and_a_projects_own_files_are_not_overwritten(data):
    train("lora", data, "out", "--checkpointing_steps 3")
    with pytest.raises(TrainingError, match="--init_lora out/checkpoint-3 lies in --output_dir"):
        train("lora", data, "out", "--init_lora out/checkpoint-3 --overwrite_output_dir")
    Path("README.md").write_text("mine")
    with pytest.raises(TrainingError, match="README.md would be replaced"):
        train("lora", data, ".")
    assert (Path("README.md").read_text(), checkpoints("out")) == ("mine", [3])


def test_running_out_of_memory_gives_advice_and_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError) as error:
        torch.empty(1 << 60, dtype=torch.uint8)
    for failure in (
        error.value,
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("MPS backend out of memory"),
    ):
        assert "--gradient_checkpointing" in advice_for(failure)
    assert advice_for(RuntimeError("shapes differ")) is None


@pytest.fixture
def live_run(data):
    """Starts an endless run in another process, and waits for its first step."""
    started = []

    def start(out, extra=""):
        flags = flags_for("lora", data, shlex.quote(out), f"--max_train_steps 100000 {extra}")
        started.append(process := Process(ROOT / "train_sdxl_lora.py", *flags))
        log = Path(out, "metrics.jsonl")
        while process.poll() is None and not (log.exists() and log.read_text()):
            time.sleep(0.05)
        return process

    yield start
    for process in started:
        process.kill()


def test_a_live_run_keeps_others_out_of_its_folder_until_it_dies(data, live_run, monkeypatch):
    started = []
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="another run is still writing to out"):
        spy_on_updater(patch, "lora", lambda _: started.append(live_run("out", "--rank 2")))  # While this one loads.
        train("lora", data, "out")
    with monkeypatch.context() as patch:
        loaded = spy_on_updater(patch, "lora")
        for extra in ("", RESUME, "--overwrite_output_dir"):
            with pytest.raises(TrainingError, match="another run is still writing to out"):
                train("lora", data, "out", extra)
    with pytest.raises(SystemExit):
        train("lora", data, "out", "--dry_run")
    assert not loaded and started[0].poll() is None and "rank = 2" in Path("out/config.toml").read_text()
    started[0].kill()
    assert metrics(train("lora", data, "out", RESUME), "step") == [1, 2, 3]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@only_posix
def test_a_signal_saves_and_prints_a_command_that_resumes(number, data, live_run):
    process = live_run("my out", "--hub_token hf_secret")
    process.send_signal(number)
    printed, step = process.finish().stderr, metrics("my out")[-1]["step"]
    assert (process.poll(), checkpoints("my out")) == (128 + number, [step])
    assert "Traceback" not in printed and "hf_secret" not in printed
    resume = shlex.split(printed.splitlines()[-1])
    assert resume[:2] == ["python", str(ROOT / "train_sdxl_lora.py")]
    out = run_main("lora", [*resume[2:], "--max_train_steps", str(step + 2)])
    assert_same_bits(out, train("lora", data, "whole", f"--max_train_steps {step + 2}"))


@only_posix
@pytest.mark.slow
def test_sigkill_at_random_moments(tmp_path, capsys):
    soak(tmp_path, kills=2, seed=0)
    assert "equal bit for bit" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["lora", "fine_tune"])
def test_divergence_stops_the_run_and_saves_nothing_bad(name, data):
    with pytest.raises(TrainingError, match="diverged.*--learning_rate"):
        train(
            name,
            data,
            "out",
            "--learning_rate 1e4 --max_train_steps 60 --checkpointing_steps 2 --checkpoints_total_limit 1",
        )
    for path in Path("out").rglob("*.safetensors"):
        assert path.parent.name.startswith("checkpoint-")
        assert flat({key: t for key, t in load_file(path).items() if not key.startswith("optimizer/")}).isfinite().all()


@pytest.mark.parametrize("how", [lambda losses: losses * math.nan, lambda losses: losses + (0 * losses).sqrt()])
def test_one_bad_step_is_skipped_and_named_and_five_stop_the_run(how, data, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        spoil_loss(patch, lambda call: call == 2, how)
        out = train("lora", data, "out", "--checkpointing_steps 1")
    assert_same_bits(out / "checkpoint-1", out / "checkpoint-2")
    assert metrics(out, "skipped") == [None, True, None]
    assert re.search(r"step 2: the (loss|gradient) is not finite for p\d.png", capsys.readouterr().err)
    spoil_loss(monkeypatch, lambda call: call > 1, how)
    with pytest.raises(TrainingError, match=r"step 6: .* for p\d.png; that makes 5 in a row"):
        train("lora", data, "stops", "--max_train_steps 20")
    assert not Path("stops", LORA_FILE).exists()


def test_an_fp16_overflow_lowers_the_scale_and_is_no_failure(data, monkeypatch, capsys):
    spoil_loss(monkeypatch, lambda _: True, lambda losses: losses * 1e6)
    out = train("lora", data, "out", "--mixed_precision fp16 --max_train_steps 20")
    assert metrics(out, "loss_scale")[:7] == [65536 / 2**i for i in range(7)]
    assert None in metrics(out, "skipped")
    assert "warning: step" not in capsys.readouterr().err


def test_a_lowered_loss_scale_is_resumed(data, monkeypatch):
    spoil_loss(monkeypatch, lambda call: call == 2, lambda losses: losses * 1e6)
    for steps in (3, 4):
        out = train("lora", data, "out", f"{HALF} --checkpointing_steps 3 --max_train_steps {steps} {RESUME}")
    assert metrics(out, "loss_scale") == [65536, 65536, 32768, 32768]


def test_bad_steps_in_a_row_are_counted_across_a_resume(data, monkeypatch):
    spoil_loss(monkeypatch, lambda call: call > 1)
    flags = "--max_train_steps 20 --checkpointing_steps 4"
    for extra in ("", "--resume_from_checkpoint checkpoint-4"):
        with pytest.raises(TrainingError, match="step 6: .* 5 in a row, so training stops with the weights of step 1"):
            train("lora", data, "out", f"{flags} {extra}")


def test_the_fused_step_stops_without_saving(data, monkeypatch):
    spoil_loss(monkeypatch, lambda call: call == 2, name="fine_tune")
    with pytest.raises(TrainingError, match="nothing more is saved"):
        train("fine_tune", data, "out", "--fused_backward --max_grad_norm 0 --checkpointing_steps 1")
    assert checkpoints("out") == [1] and not Path("out/unet").exists()


def test_a_failed_validation_tracker_or_upload_never_costs_the_weights(data, reference, monkeypatch, capsys):
    from huggingface_hub import HfApi, ModelInfo, RepoUrl

    from train_utils.evaluation.live_sampler import LiveSampler

    real, saved_by_then = LiveSampler._write, {}

    def fail(*_args, **_kwargs):
        raise ConnectionError("gone")

    def write(sampler, step, *others):
        saved_by_then[step] = Path("out", LORA_FILE).exists()
        return fail() if step else real(sampler, step, *others)

    expected = reference()
    monkeypatch.setattr(LiveSampler, "_write", write)
    monkeypatch.setattr(metrics_module.TensorBoardTracker, "log", fail)
    monkeypatch.setattr(HfApi, "create_repo", lambda _api, name, **_: RepoUrl(name))
    monkeypatch.setattr(HfApi, "model_info", lambda *_: ModelInfo(id="a/b", private=True))
    monkeypatch.setattr(HfApi, "upload_folder", fail)
    with pytest.raises(TrainingError, match="upload failed, but the weights are safe"):
        train(
            "lora",
            data,
            "out",
            "--validation_steps 2 --report_to tensorboard --push_to_hub --hub_model_id a/b",
            validate=True,
        )
    assert_same_bits("out", expected)
    assert saved_by_then == {0: False, 2: False, 3: True}
    printed = capsys.readouterr().err
    assert "tensorboard failed" in printed and "validation failed at step 2" in printed


def test_held_out_loss_is_fixed_and_the_best_checkpoint_is_kept(data, monkeypatch):
    extra = "--validation_split 0.2 --validation_steps 1 --debug_loss --max_train_steps 4"
    still = train("lora", data, "still", f"{extra} --learning_rate 0")
    assert len(set(metrics(still, "held_out_loss"))) == 1
    assert len({key for row in metrics(still) for key in row if key.startswith("loss_for_")}) == 4
    out = train(
        "lora", data, "out", f"{extra} --learning_rate 0.1 --checkpointing_steps 100 --checkpoints_total_limit 1"
    )
    curve = metrics(out, "held_out_loss")
    best = 1 + curve.index(min(curve))
    assert best < 4 and checkpoints(out) == [best, 4]
    assert json.loads((out / "best_checkpoint.json").read_text())["checkpoint"] == f"checkpoint-{best}"


def test_the_average_follows_its_formula(data, reference):
    plain = reference("lora", "--checkpointing_steps 1")
    steps = [flat(weights(plain / f"checkpoint-{step}")) for step in (1, 2, 3)]
    expected = steps[0].lerp(steps[1], 1 - 2 / 11).lerp(steps[2], 1 - 0.2)
    torch.testing.assert_close(flat(weights(train("lora", data, "out", "--use_ema --ema_decay 0.2"))), expected)


def test_a_lasting_slowdown_warns_once_and_a_pause_does_not(capsys):
    watch = metrics_module.SlowdownWatch()
    for seconds in [1] * 30 + [9] * 5 + [1] * 30:
        watch.add(seconds)
    assert capsys.readouterr().err == ""
    for seconds in [3] * 60:
        watch.add(seconds)
    assert capsys.readouterr().err.count("swapping") == 1
