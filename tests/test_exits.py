"""No exit drops healthy weights, the message says what is on disk, and the first advice keeps the user's files."""

import errno
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from train_utils import TrainingError
from train_utils.formats import checkpoint as checkpoint_files
from train_utils.run.metrics import Metrics

from .preloaded import Process
from .support import (
    LORA_FILE,
    assert_same_bits,
    edited,
    flags_for,
    latents_of,
    make_dataset,
    metrics,
    only_posix,
    pipeline,
    python,
    run_copy,
    train,
    weights,
)
from .test_edits import AFTER_STEP, OUTPUTS, STEP_SCHEDULER, after_the_loop, before
from .test_runs import RESUME, checkpoints

FLAGS = "--max_train_steps 4 --gradient_accumulation_steps 2 --lr_scheduler cosine --lr_warmup_steps 1 --use_ema"
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
IN_STEP_3 = "if batch.places[0][-1] == 5: "  # After the step's first batch has left its gradients.


@pytest.fixture
def unbroken(reference):
    return reference("lora", FLAGS)


def failing(edits, data, capsys, extra="", **names):
    """What the user is told, on standard error or at the end of the traceback."""
    with pytest.raises(BaseException) as error:  # noqa: B017
        run_copy("lora", edits, data, "out", f"{FLAGS} {extra}", as_typed=True, **names)
    assert getattr(error.value, "code", 1)
    return capsys.readouterr().err + "".join(getattr(error.value, "__notes__", ()))


@pytest.mark.parametrize(
    ("edit", "saved"),
    [
        (before("    noise = sample_noise", f"{IN_STEP_3}1 / 0"), 2),
        (before(STEP_SCHEDULER, "if step == 2: raise SystemExit(3)"), 2),
        (before(AFTER_STEP, "if step == 3: raise KeyError"), 3),
        (after_the_loop("raise KeyboardInterrupt"), 4),
    ],
    ids=["in the loss", "before the scheduler", "in the log", "after the loop"],
)
def test_a_failure_in_the_users_code_saves_a_checkpoint_that_resumes_exactly(edit, saved, data, unbroken, capsys):
    told = failing([edit], data, capsys)
    assert f"checkpoint-{saved} is saved. It holds the LoRA so far" in told and "Continue with:\n  python" in told
    assert checkpoints("out") == [saved]
    assert_same_bits(train("lora", data, "out", f"{FLAGS} {RESUME}"), unbroken)


def test_a_loss_that_turns_nan_leaves_the_last_good_weights(data, capsys):
    flags = "--max_train_steps 20 --lr_scheduler constant"
    spoil = before("    losses = (errors", "if batch.places[0][-1] >= 6: errors = errors * float('nan')")
    told = failing([spoil], data, capsys, flags)
    assert "stops with the weights of step 3" in told and "checkpoint-8 is saved" in told and "Continue" not in told
    three = train("lora", data, "three", f"{FLAGS} {flags} --max_train_steps 3")
    assert_same_bits("out/checkpoint-8", three)
    assert metrics(train("lora", data, "out", f"{FLAGS} {flags} --max_train_steps 9 {RESUME}"), "skipped")[-1] is None


def test_a_loss_that_was_never_finite_leaves_no_checkpoint(data, capsys):
    told = failing([before("    losses = (errors", "errors = errors * float('nan')")], data, capsys)
    assert "No step has worked" in told and "out holds no checkpoint" in told and checkpoints("out") == []


@pytest.mark.parametrize(
    ("harm", "extra", "cause"),
    [
        (lambda: shutil.rmtree("cache"), "", "removed during the run"),
        (lambda: shutil.rmtree("set"), "--random_crop", "cannot be read"),
        (lambda: [path.write_bytes(b"x") for path in Path("set").glob("*.png")], "--random_crop", "changed during"),
    ],
)
def test_data_that_goes_bad_saves_first(harm, extra, cause, tmp_path, capsys):
    edit, folder = before(AFTER_STEP, "if step == 2: harm()"), make_dataset(tmp_path / "set")
    told = failing([edit], folder, capsys, f"--encoding_cache_dir cache {extra}", harm=harm)
    assert cause in told and "checkpoint-2 is saved" in told and checkpoints("out") == [2]


def test_a_failing_extra_writer_does_not_cost_the_checkpoint(data, capsys):
    told = failing([before(OUTPUTS, "export.write = lambda _: 1 / 0")], data, capsys, "--checkpointing_steps 2")
    assert "checkpoint-2 is saved" in told and checkpoints("out") == [2]


def test_a_full_disk_is_told_truly_and_leaves_what_fits(data, monkeypatch, capsys):
    def write_tensors(*_):
        raise FULL

    monkeypatch.setattr(checkpoint_files, "write_tensors", write_tensors)
    told = failing([], data, capsys, "--checkpointing_steps 2")
    assert "the disk is full" in told and "Step 2 is not in a checkpoint" in told and "out holds no checkpoint" in told
    assert "Continue" not in told and not list(Path("out").glob(".partial*"))
    stop = before(AFTER_STEP, "if step == 2: break")
    assert_same_bits("out/weights-2", run_copy("lora", [stop], data, "two", FLAGS))


def test_a_log_that_cannot_be_written_ends_nothing_and_catches_up(data, unbroken, monkeypatch, capsys):
    real = Metrics._write_from

    def write_from(self, index, path):
        if len(self.rows) in (2, 3):
            with path.open("a") as file:
                file.write('{"step": 2, "lo')
            raise FULL
        real(self, index, path)

    monkeypatch.setattr(Metrics, "_write_from", write_from)
    out = train("lora", data, "out", FLAGS)
    assert metrics(out, "loss") == metrics(unbroken, "loss")
    assert capsys.readouterr().err.count("metrics.jsonl cannot be written") == 1


@only_posix
def test_a_signal_during_the_export_waits_for_it(data, unbroken, capsys):
    edit = before(
        AFTER_STEP, "export._write = lambda folder, real=export._write: signal.raise_signal(15) or real(folder)"
    )
    told = failing([edit], data, capsys, signal=signal)
    assert "Stopped by SIGTERM. The final weights are saved in out." in told
    assert_same_bits("out", unbroken)


@only_posix
def test_a_second_ctrl_c_does_not_wait(data, capsys):
    edit = before(AFTER_STEP, "if step == 3: signal.raise_signal(2), signal.raise_signal(2)")
    told = failing([edit], data, capsys, "--checkpointing_steps 2", signal=signal)
    assert "stopped. Step 3 is not in a checkpoint. The newest checkpoint is checkpoint-2." in told


def wait_for_step(process, step):
    log = Path("out/metrics.jsonl")
    while not (log.exists() and log.read_text().count("\n") >= step):
        assert process.poll() is None
        time.sleep(0.05)


@only_posix
@pytest.mark.parametrize(("output", "number"), [("pipe", "SIGINT"), ("terminal", "SIGHUP")])
def test_with_its_output_closed_a_run_goes_on_and_saves_on_a_signal(output, number, data):
    not_under_nohup = before("    run = Run(opts)", "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)")
    path = edited("lora", [not_under_nohup, before(AFTER_STEP, "print(step, flush=True)")])
    if output == "pipe":
        os.mkfifo(name := "pipe")
        reader = os.open(name, os.O_RDONLY | os.O_NONBLOCK)
    else:
        reader, writer = os.openpty()
        name = os.ttyname(writer)
        os.close(writer)
    process = Process(path, *flags_for("lora", data, "out", "--max_train_steps 100000"), output=name)
    try:
        wait_for_step(process, 1)
        os.close(reader)
        wait_for_step(process, Path("out/metrics.jsonl").read_text().count("\n") + 3)
        process.send_signal(number := getattr(signal, number))
        assert (process.finish().returncode, checkpoints("out")) == (128 + number, metrics("out", "step")[-1:])
    finally:
        process.kill()


def test_a_main_that_is_called_directly_saves_too(data):
    edits = [before(AFTER_STEP, "if step == 2: raise KeyError"), ("    with clear_errors():", "    if True:")]
    told = python(edited("lora", edits), *flags_for("lora", data, "out")).stderr
    assert "KeyError\ncheckpoint-2 is saved" in told and checkpoints("out") == [2]


def test_a_polynomial_schedule_that_is_all_warm_up_finishes(data):
    out = train("lora", data, "out", "--lr_scheduler polynomial --lr_warmup_steps 3")
    assert metrics(out, "lr") == pytest.approx([0, 1e-3 / 3, 2e-3 / 3]) and (out / LORA_FILE).exists()


def test_images_keep_their_side_of_the_split_and_the_best_checkpoint_is_spared(tmp_path, capsys):
    def held_out(step):
        return json.loads(Path(f"out/checkpoint-{step}/state.json").read_text())["held_out"]["images"]

    extra = f"--validation_split 0.2 --validation_steps 1 --checkpointing_steps 1 --checkpoints_total_limit 1 {RESUME}"
    extra += " --learning_rate 0 --debug_loss"
    train("lora", folder := make_dataset(tmp_path / "set"), "out", f"{extra} --max_train_steps 2")
    (name,) = held_out(2)
    make_dataset(tmp_path / "more", [(64, 64)] * 10)
    for path in (tmp_path / "more").iterdir():
        path.rename(folder / f"new-{path.name}")
    train("lora", folder, "out", f"{extra} --max_train_steps 3")
    assert held_out(3) == [name] and len(set(metrics("out", "held_out_loss"))) == 1 and checkpoints("out") == [1, 3]
    assert "changes in: the set of images" in (told := capsys.readouterr().err) and "do not compare" not in told
    (folder / name.split("#")[0]).with_suffix(".txt").write_text("other words")
    train("lora", folder, "out", f"{extra} --max_train_steps 5")
    assert "do not compare; checkpoint-1, the best by those, is never pruned" in capsys.readouterr().err
    assert checkpoints("out") == [1, 4, 5]


@pytest.mark.parametrize(
    ("file", "extra"),
    [
        (f"out/checkpoint-500/{LORA_FILE}", ""),
        (f"out/checkpoint-500/{LORA_FILE}", RESUME),
        (f"out/checkpoint-500/{LORA_FILE}", "--resume_from_checkpoint checkpoint-500"),
        (f"out/{LORA_FILE}", RESUME),
        (f"theirs/checkpoint-500/{LORA_FILE}", "--resume_from_checkpoint theirs"),
        ("mine.safetensors", "--resume_from_checkpoint mine.safetensors"),
    ],
)
def test_weights_that_cannot_be_resumed_are_first_offered_to_init_lora(file, extra, data, unbroken):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(unbroken / LORA_FILE, file)
    with pytest.raises(TrainingError) as error:
        train("lora", data, "out", extra)
    first_advice = str(error.value).split("--overwrite_output_dir")[0]
    assert f"pass --init_lora {Path(file)} " in first_advice and "another --output_dir" in first_advice


def test_a_lora_from_2023_or_with_a_bundled_embedding_is_continued(data, unbroken, capsys):
    old = {}
    for key, tensor in weights(unbroken).items():
        attention, layer, side = key.replace(".0.lora_", ".lora_").rsplit(".", 3)[:3]
        old[f"{attention}.processor.{layer}_lora.{'down' if side == 'lora_A' else 'up'}.weight"] = tensor
    save_file(old, "old.safetensors")
    pipes = [pipeline(), pipeline()]
    for pipe, path in zip(pipes, ("old.safetensors", unbroken / LORA_FILE), strict=True):
        pipe.load_lora_weights(load_file(path))
    assert torch.equal(*map(latents_of, pipes))  # So diffusers reads the made-up file as the same LoRA.
    kohya = load_file(unbroken / "pytorch_lora_weights_kohya.safetensors")
    save_file({**kohya, "bundle_emb.mytoy.clip_l": torch.ones(1, 32)}, "bundled.safetensors")
    for name in ("old", "bundled"):
        assert_same_bits(train("lora", data, name, f"--init_lora {name}.safetensors --learning_rate 0"), unbroken)
    assert "the embedding mytoy, which is bundled in bundled.safetensors" in capsys.readouterr().err


def test_new_tokens_with_like_names_get_a_file_each_and_continue_from_it(data):
    extra = "--new_tokens <toy> [toy] 猫1 犬1 --trigger_word '<toy> [toy] 猫1 犬1'"
    first = train("lora", data, "first", extra)
    again = train("lora", data, "again", f"{extra} --init_lora first --new_token_lr 0")
    vectors = [{p.name: load_file(p)["clip_g"] for p in (out / "embeddings").iterdir()} for out in (first, again)]
    assert len({tuple(rows.flatten().tolist()) for rows in vectors[0].values()}) == 4
    torch.testing.assert_close(*vectors, atol=0, rtol=0)
