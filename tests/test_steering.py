"""Files in the output folder steer a run, and its file of prompts may change. Neither changes what is trained."""

import json
from pathlib import Path

import pytest

from train_utils.run.requests import Requests

from .scripted_scores import scripted_scores
from .support import assert_same_bits, metrics, pixels, run_copy, train

FLAGS = "--max_train_steps 4 --lora_dropout 0.2 --learning_rate 1e-2"
SAMPLES = "--num_validation_images 1 --validation_inference_steps 2"
BEFORE_THE_OUTPUTS = [("            outputs.after_step(", "            meddle(step)\n            outputs.after_step(")]


def steered(data, flags, files, *, validate=False):
    """Train, and write `files[step]`, a mapping from path to text, during that step."""

    def meddle(step):
        for name, text in files.get(step, {}).items():
            Path(name).write_text(text)

    return run_copy("lora", BEFORE_THE_OUTPUTS, data, "out", f"{FLAGS} {flags}", validate=validate, meddle=meddle)


def names(folder, pattern):
    return sorted(path.name for path in folder.glob(pattern))


def test_sample_now_and_snapshot_now(data, capsys):
    out = steered(data, "", {1: {"out/snapshot-now": ""}, 3: {"out/Sample-Now.txt": ""}}, validate=True)
    assert names(out, "snapshots/*") == [f"out-00000{step}.safetensors" for step in (1, 3, 4)]
    assert names(out, "validation/step-*") == [f"step-00000{step}-p0-0.png" for step in (0, 3, 4)]
    assert not names(out, "*-[nN]ow*")
    assert_same_bits(out, train("lora", data, "plain", FLAGS))
    three = train("lora", data, "three", f"{FLAGS} --max_train_steps 3", validate=True)
    assert (pixels(out / "validation/step-000003-p0-0.png") == pixels(three / "validation/step-000003-p0-0.png")).all()
    said = capsys.readouterr().out
    assert said.index(f"Follow the run in {out.resolve() / 'report.html'}") < said.index("Found snapshot-now")


def test_finish_now_ends_as_a_shorter_run_would_and_can_be_resumed(data, capsys):
    flags = "--checkpointing_steps 100 --validation_split 0.2"
    out = steered(data, flags, {2: {"out/finish-now": ""}}, validate=True)
    assert "Training ended at step 2 of 4, because finish-now asked for that." in capsys.readouterr().out
    short = train("lora", data, "short", f"{FLAGS} {flags} --max_train_steps 2 --output_name out", validate=True)
    assert_same_bits(out, short)
    assert metrics(out, "held_out_loss") == metrics(short, "held_out_loss")
    for pattern in ("checkpoint-*", "snapshots/*", "validation/*"):
        assert names(out, pattern) == names(short, pattern) != []
    steered(data, f"{flags} --resume_from_checkpoint latest", {}, validate=True)
    assert_same_bits(out, train("lora", data, "whole", f"{FLAGS} {flags}"))


def test_a_request_from_before_the_run_is_ignored(data, capsys):
    Path("out").mkdir()
    Path("out/finish-now").touch()
    out = train("lora", data, "out")
    assert metrics(out, "step") == [1, 2, 3] and not (out / "finish-now").exists()
    assert "finish-now is older than this run" in capsys.readouterr().out


@pytest.mark.quick
def test_a_request_that_cannot_be_deleted_counts_once_and_other_files_stay():
    requests = Requests(Path())
    Path("sample-now").mkdir()
    Path("finish-now.png").touch()
    Path("snapshot now.txt.txt").touch()
    assert [requests.by(step) for step in (1, 1, 2)] == [{"sample-now", "snapshot-now"}] * 2 + [set()]
    assert names(Path(), "*-now*") == ["finish-now.png", "sample-now"]


@pytest.mark.parametrize("flags", ["", "--train_text_encoder"])
def test_the_prompts_file_is_read_again_at_each_validation(flags, data, capsys):
    Path("prompts.txt").write_text("a red circle\na square\n")
    edits = {2: {"prompts.txt": "a blue triangle --d 7\na red circle\n"}, 3: {"prompts.txt": "a cat --s many\n"}}
    out = steered(data, f"{flags} {SAMPLES} --validation_prompt prompts.txt --validation_steps 1", edits)
    assert capsys.readouterr().err.count("the earlier prompts stay") == 1
    shown = {0: (0, 1), 1: (0, 1), 2: (0, 2), 3: (0, 2), 4: (0, 2)}
    assert names(out, "validation/step-*") == [f"step-00000{s}-p{p}-0.png" for s, own in shown.items() for p in own]
    from_the_start = f"{FLAGS} {flags} {SAMPLES} --validation_prompt 'a red circle' 'a blue triangle --d 7'"
    plain = train("lora", data, "plain", from_the_start)
    assert_same_bits(out, plain)
    for here, there in (("p0", "p0"), ("p2", "p1")):
        expected = pixels(plain / f"validation/step-000004-{there}-0.png")
        assert (pixels(out / f"validation/step-000004-{here}-0.png") == expected).all()
    report = (out / "report.html").read_text()
    assert "a blue triangle" in report and "a square" not in report


def test_an_added_prompt_leaves_no_snapshot_out_of_the_choice(data, capsys):
    Path("prompts.txt").write_text("a red circle\na square\n")
    flags = f"{SAMPLES} --num_validation_images 2 --validation_prompt prompts.txt --validation_steps 1 --score"
    with scripted_scores({0: 0.2, 1: 0.8, 2: 0.5, 3: 0.5, 4: 0.5}):
        out = steered(data, flags, {2: {"prompts.txt": "a triangle\na red circle\na square\n"}})
    assert json.loads((out / "best.json").read_text())["step"] == 1
    assert "not compared" not in capsys.readouterr().out
