"""A run replaces, deletes and counts only what it wrote, in today's folders and in those of the last release."""

import json
import os
import shutil
import signal
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from safetensors import safe_open

from train_utils import TrainingError
from train_utils.commands.sample.main import main as sample
from train_utils.commands.sample.weights import find_source
from train_utils.models.locate import POCKET_MODEL
from train_utils.run.output_folder import read_record

from .support import (
    LORA_FILE,
    ROOT,
    assert_same_bits,
    make_dataset,
    make_tagged_dataset,
    metrics,
    only_posix,
    pixels,
    run_copy,
    train,
    validation_image,
)
from .test_runs import RESUME, checkpoints, spoil_loss

OVERWRITE = "--overwrite_output_dir"
KOHYA = "pytorch_lora_weights_kohya.safetensors"


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def aside(out="out"):
    (folder,) = Path(out).glob("superseded-*")
    return folder


def stop_at(step, monkeypatch):
    spoil_loss(monkeypatch, lambda call: call == step, lambda losses: signal.raise_signal(signal.SIGINT) or losses)


@pytest.fixture(params=["today", "0ccda05"])
def finished(request, reference):
    """`out`: a finished v-prediction run without checkpoints, with snapshots of steps 1 and 2."""
    if request.param == "today":
        flags = "--max_train_steps 2 --learning_rate 0.01 --prediction_type v_prediction --validation_steps 1"
        return shutil.copytree(reference("lora", flags, validate=True), Path("out"))
    make_tagged_dataset()
    return shutil.copytree(ROOT / "tests/data/runs/finished-0ccda05", Path("out"))


def again(finished, data, extra=""):
    model = "--pretrained_model_name_or_path model" if Path("model").exists() else ""
    return train("lora", data, finished, f"{model} {extra}")


def test_a_second_run_sets_a_finished_one_aside_whole(finished, data):
    with (finished / "README.md").open("a") as card:
        card.write("My notes.")
    before, expected = contents(finished), validation_image(finished, 1)
    again(finished, data)
    before.pop("run_files.jsonl", None)
    assert before.items() <= contents(aside()).items()
    assert metrics(finished, "step") == [1, 2, 3] and not (finished / "snapshots").exists()

    (snapshot,) = aside().glob("snapshots/*-000001.safetensors")
    sample([str(snapshot)])
    assert abs(pixels(next(Path("samples").glob("*.png"))) - expected).max() <= 1


def test_a_files_own_header_counts_over_the_folders_config(finished, data):
    """The last release set snapshots aside inside the later run's folder."""
    (snapshot,) = finished.glob("snapshots/*-000001.safetensors")
    kept, expected = snapshot.read_bytes(), validation_image(finished, 1)
    again(finished, data, f"{OVERWRITE} --validation_prompt 'a red circle' --validation_inference_steps 2")
    (path := finished / "snapshots" / "superseded-x123456" / snapshot.name).parent.mkdir()
    path.write_bytes(kept)
    sample([str(path)])
    assert abs(pixels(next(Path("samples").glob("*.png"))) - expected).max() <= 1


def test_overwriting_leaves_the_users_files_and_never_counts_them(finished, data):
    first, second = sorted(finished.glob("snapshots/*"))
    shutil.copy(first, finished / "snapshots" / "keeper-20261229.safetensors")
    shutil.copy(first, finished / "snapshots" / "zz-000002.safetensors")
    shutil.copytree(finished / "validation", finished / "snapshots" / "good-ones-20261229")
    shutil.copy(finished / "validation" / "step-000001-p0-0.png", finished / "validation" / "step-900000-p0-0.png")
    mine = {name: text for name, text in contents(finished).items() if any(w in name for w in ("2026", "zz", "9000"))}
    (finished / "README.md").write_text((finished / "README.md").read_text() + "My notes.")
    assert read_record(finished).snapshots() == {1: first, 2: second}

    again(finished, data, f"{OVERWRITE} --snapshot_steps 3")
    assert len(mine) > 4 and mine.items() <= contents(finished).items()
    assert list(read_record(finished).snapshots()) == [3] and not first.exists()
    assert (aside() / "README.md").read_text().endswith("My notes.")


@pytest.mark.parametrize("name", ["metrics.jsonl", "best.json", "report.html", "README.md", "best_checkpoint.json"])
def test_a_users_file_under_a_runs_name_is_refused_or_kept(name, data):
    Path("out").mkdir()
    mine = {name: b'{"step": 1}\n', "config.toml": b"rank = 2\n"} if name == "metrics.jsonl" else {name: b"mine"}
    for each, text in mine.items():
        Path("out", each).write_bytes(text)
    with pytest.raises(TrainingError, match="would be replaced, and no run wrote it"):
        train("lora", data, "out")
    assert contents("out") == mine
    train("lora", data, "out", f"{OVERWRITE} --max_train_steps 1")
    assert contents(aside()) == mine


def test_whatever_else_is_in_the_way_of_a_write_is_kept(data):
    mine = {"toy.safetensors": b"kohya's", "snapshots/toy-000001.safetensors": b"older", "checkpoint-1/a": b"b"}
    edit = [("        for step in run.steps", "        put_in_the_way()\n        for step in run.steps")]

    def put_in_the_way():
        for name, text in mine.items():
            Path("out", name).parent.mkdir(exist_ok=True)
            Path("out", name).write_bytes(text)

    flags = "--output_name toy --snapshot_steps 1 --checkpointing_steps 1 --max_train_steps 1"
    run_copy("lora", edit, data, "out", flags, put_in_the_way=put_in_the_way)
    assert contents(aside()) == mine
    assert safe_open("out/toy.safetensors", "pt").metadata()["ss_steps"] == "1"


def test_extending_a_run_keeps_the_notes_in_its_card(data):
    out = train("lora", data, "out", "--checkpointing_steps 1 --max_train_steps 1")
    train("lora", data, "out", f"{RESUME} --max_train_steps 2 --checkpointing_steps 1")
    assert not list(out.glob("superseded-*"))  # Its own files it simply replaces.
    (out / "README.md").write_text("My notes.")
    train("lora", data, "out", RESUME)
    assert contents(aside()) == {"README.md": b"My notes."} and "for 3 steps" in (out / "README.md").read_text()


def test_a_checkpoint_that_the_user_has_added_to_or_renamed_is_never_deleted(data):
    out = train("lora", data, "out", "--checkpointing_steps 1")
    (out / "checkpoint-1" / "notes.txt").write_text("good")
    (out / "checkpoint-2").rename(out / "checkpoint-20261229")
    train("lora", data, "out", f"{RESUME} --max_train_steps 4 --checkpointing_steps 1 --checkpoints_total_limit 1")
    assert checkpoints(out) == [1, 4, 20261229] and metrics(out, "step") == [1, 2, 3, 4]
    train("lora", data, "out", OVERWRITE)
    assert checkpoints(out) == [20261229] and (aside() / "checkpoint-1" / "notes.txt").exists()


@only_posix
def test_sampling_takes_the_newest_weights_of_the_run_that_is_there(data, monkeypatch):
    out = train("lora", data, "out", "--checkpointing_steps 3")
    for flags, step in ((f"{OVERWRITE} --seed 1", 1), (f"{RESUME} --checkpointing_steps 3", None), (RESUME, 4)):
        with monkeypatch.context() as patch:
            if step:
                stop_at(1, patch)
                with pytest.raises(TrainingError, match="stopped by Ctrl-C"):
                    train("lora", data, out, f"{flags} --max_train_steps 9")
            else:
                train("lora", data, out, flags)
        assert find_source("out", ()).weights[0].path == (out / f"checkpoint-{step}" if step else out)


@pytest.mark.parametrize("is_a_branch", [False, True])
def test_resuming_into_another_runs_folder_sets_that_run_aside(is_a_branch, data):
    flags = "--checkpointing_steps 1 --snapshot_steps 1 --validation_steps 1"
    train("lora", data, "a", flags, validate=True)
    start = "--resume_from_checkpoint a/checkpoint-1" if is_a_branch else ""
    other = train("lora", data, "b", f"{flags} --learning_rate 0.01 {start}", validate=True)
    earlier = {name: text for name, text in contents(other).items() if name.startswith(("snapshots", "validation/s"))}
    train("lora", data, "b", f"{flags} --resume_from_checkpoint a/checkpoint-2 {OVERWRITE}", validate=True)
    assert earlier.items() <= contents(aside("b")).items()
    assert list(read_record(other).snapshots()) == metrics(other, "step") == [3]
    assert [path.name for path in other.glob("validation/step-*")] == ["step-000003-p0-0.png"]


def test_a_record_never_reaches_out_of_its_folder(data):
    out = train("lora", data, "out", "--max_train_steps 1")
    Path("mine.txt").write_text("mine")
    with (out / "run_files.jsonl").open("a") as record:
        for path in ("../mine.txt", str(Path("mine.txt").resolve())):
            record.write(json.dumps({"path": path, "run": "x", "kind": "log", "step": 0, "fingerprint": ""}) + "\n")
        record.write('{"path": "cut sh')
    train("lora", data, "out", f"{OVERWRITE} --max_train_steps 1")
    assert Path("mine.txt").read_text() == "mine" and not list(out.glob("superseded-*"))


def test_a_resumed_run_says_which_snapshots_its_choice_leaves_out(data, dinov2, capsys):
    flags = f"--score --score_model {dinov2} --score_prompt_model none"
    flags += " --validation_steps 1 --checkpointing_steps 1 --max_train_steps 1"
    out = train("lora", data, "out", flags, validate=True)
    resume = f"{RESUME} --checkpointing_steps 1"
    train("lora", data, out, f"{resume} --max_train_steps 2")  # --score comes from the checkpoint.
    assert json.loads((out / "best.json").read_text())["step"] == 2 and "not compared" not in capsys.readouterr().out
    train("lora", data, out, f"{resume} --validation_prompt 'a square'")
    assert "The snapshots of steps 1, 2 were not compared" in capsys.readouterr().out
    choice = (out / "best.json").read_bytes()
    train("lora", data, out, f"{resume} --max_train_steps 4 --score false")
    assert "best.json is out of date" in capsys.readouterr().out
    assert [path.read_bytes() for path in out.rglob("best.json")] == [choice] and not (out / "best.json").exists()


def test_held_out_losses_under_another_value_of_a_scripts_own_flag_do_not_compare(data, capsys):
    flags = "--validation_split 0.2 --validation_steps 1 --checkpointing_steps 9"
    out = train("dpo", data, "out", f"{flags} --max_train_steps 1")
    train("dpo", data, out, f"{flags} {RESUME} --max_train_steps 2 --beta_dpo 5000")
    assert "earlier held-out losses do not compare" in capsys.readouterr().err
    best = json.loads((out / "best_checkpoint.json").read_text())
    assert best == {"checkpoint": "checkpoint-2", "held_out_loss": metrics(out, "held_out_loss")[-1]}


def test_the_clock_asks_for_checkpoints_which_replace_only_each_other(data, reference, monkeypatch):
    now, seen = SimpleNamespace(minutes=0), []

    def after_three_minutes(losses):
        now.minutes += 3
        seen.append(checkpoints("out"))
        return losses

    monkeypatch.setattr("train_utils.checkpoints.manager.time", SimpleNamespace(monotonic=lambda: 60 * now.minutes))
    spoil_loss(monkeypatch, lambda _: True, after_three_minutes)
    out = train("lora", data, "out", "--checkpointing_steps 6 --checkpoints_total_limit 1 --max_train_steps 10")
    assert seen == [[], [], [], [3], [3], [5], [6], [6], [6, 8], [6, 8]] and checkpoints(out) == [10]
    assert_same_bits(out, reference("lora", "--max_train_steps 10"))


def test_slow_saving_makes_the_clocks_checkpoints_rarer(data, monkeypatch):
    ticks, seen = count(0, 300), []  # Each look at the clock, and so each save, takes five minutes.
    monkeypatch.setattr("train_utils.checkpoints.manager.time", SimpleNamespace(monotonic=lambda: next(ticks)))
    spoil_loss(monkeypatch, lambda _: seen.append(checkpoints("out")))
    train("lora", data, "out", "--checkpointing_steps 100 --max_train_steps 4")
    assert seen == [[], [1], [1], [1]]


@only_posix
def test_ctrl_c_says_what_is_there_and_how_to_use_it(data, monkeypatch, capsys):
    edit = [("        lr_scheduler.step()\n", "        lr_scheduler.step()\n            interrupt(step)\n")]
    with pytest.raises(SystemExit):
        run_copy(
            "lora",
            edit,
            data,
            "out",
            "--max_train_steps 9",
            as_typed=True,
            interrupt=lambda step: step == 2 and os.kill(os.getpid(), signal.SIGINT),
        )
    said = capsys.readouterr().err
    assert "Stopped by Ctrl-C. checkpoint-2 is saved." in said and "error" not in said
    assert f"ready for ComfyUI: out/checkpoint-2/{KOHYA}" in said and Path("out/checkpoint-2", KOHYA).exists()
    assert "Step 2 of 9" in Path("out/report.html").read_text() and not Path("out", LORA_FILE).exists()


@pytest.mark.parametrize("kind", ["subsets", "textual inversion", "best", "best of none"])
def test_sample_gives_the_runs_last_validation_image(kind, data):
    words = ["--snapshots", "best"] if kind.startswith("best") else []
    if kind == "subsets":
        subset = f"""'{{train_data_dir="{data}", conditioning_data_dir="{data.with_name("paired")}"}}'"""
        out = train("controlnet", data, "out", f"--subsets {subset} --learning_rate 0.01", validate=True)
    elif kind == "textual inversion":
        edit = [
            (
                "    add_adapter(unet, adapter_config(opts, UNET_TARGETS[opts.lora_targets]), initial, options=opts)\n",
                "",
            )
        ]
        flags = "--new_tokens '<x>' --trigger_word '<x>' --new_token_lr 0.1 --validation_prompt 'a <x>'"
        out = run_copy("lora", edit, data, "out", f"{flags} --num_validation_images 1 --validation_inference_steps 2")
        assert not (out / LORA_FILE).exists()
    else:
        flags = "--learning_rate 0.01" + (" --snapshot_steps 0" if kind == "best of none" else "")
        out = train("lora", data, "out", flags, validate=True)
    sample(["out", *words])
    (made,) = Path("samples").glob("out*.png")
    assert abs(pixels(made) - validation_image(out, 3)).max() <= 1
    assert abs(pixels(made) - validation_image(out, 0)).max() > 1


def test_after_resuming_with_added_images_epochs_and_scores_follow_the_kept_split(tmp_path, dinov2):
    folder = make_dataset(tmp_path / "set", [(64, 64)] * 4)
    flags = f"--validation_split 0.5 --checkpointing_steps 9 --score --score_model {dinov2} --score_prompt_model none"
    flags += " --validation_epochs 1"
    train("lora", folder, "out", f"{flags} --max_train_steps 1", validate=True)
    for index in range(4):
        Image.new("RGB", (64, 64), (60 * index, 9, 9)).save(folder / f"new{index}.png")
        (folder / f"new{index}.txt").write_text("a toy")
    seen, edit = [], [("result)\n", "result)\n        seen.append((outputs.validation.scorer, data))\n")]
    out = run_copy("lora", edit, folder, "out", f"{flags} {RESUME} --max_train_steps 7", validate=True, seen=seen)
    ((scorer, found),) = seen
    assert {each.name for each in scorer.examples} == {each.name for each in found.examples} and len(
        found.examples
    ) == 6
    assert list(read_record(out).snapshots()) == [1, 6, 7]  # A new split would have four images in an epoch.
    assert sorted({entry.step for entry in read_record(out).files("image")}) == [0, 1, 6, 7]


def test_sample_names_a_renamed_snapshot_and_its_own_flag_for_a_moved_base(data, capsys):
    shutil.copytree(POCKET_MODEL, "base")
    out = train("lora", data, "out", "--pretrained_model_name_or_path base --snapshot_steps 2")
    (out / "snapshots" / "out-000002.safetensors").rename(keeper := out / "snapshots" / "keeper.safetensors")
    assert [each.step for each in find_source("out", ["all"]).weights] == [3]
    assert "did not write them under these names: keeper.safetensors" in capsys.readouterr().out
    (out / "snapshots" / "out-000003.safetensors").unlink()
    assert [each.path for each in find_source("out/snapshots", ()).weights] == [keeper]
    Path("base").rename("moved")
    with pytest.raises(TrainingError, match="give --base in place of the run's base: no such file"):
        sample(["out", "--prompt", "a toy"])
