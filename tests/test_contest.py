"""Which images a run with --score makes, when it stops, and what it says of its time."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DPMSolverMultistepScheduler
from PIL import Image

from train_utils import TrainingError
from train_utils.commands.lora_tool.main import main as lora_tool
from train_utils.evaluation.forecast import Forecast
from train_utils.sampling.subject_prompts import subject_prompts

from .scripted_scores import scripted_scores
from .support import assert_same_bits, load_data, metrics, pipeline, pixels, run_copy, train

PEAK_AT_2 = dict(enumerate([0.2, 0.5, 0.8, 0.6, 0.5, 0.5, 0.5, 0.5, 0.5]))
SCORED = (
    "--score --validation_prompt 'a red circle' 'a square' 'a triangle' --num_validation_images 2 "
    "--validation_inference_steps 5 --score_draft_steps 2 --validation_steps 1 --learning_rate 1e-2"
)


def images_of(out, step):
    return sorted(path.stem[12:] for path in Path(out, "validation").glob(f"step-{step:06d}-*"))


def best(out):
    return json.loads(Path(out, "best.json").read_text())


def scored_run(data, out, flags, scores=PEAK_AT_2):
    with scripted_scores(scores):
        return train("lora", data, out, f"{SCORED} {flags}")


def by_diffusers(snapshot, steps, scheduler=None):
    pipe = pipeline()
    pipe.load_lora_weights(snapshot)
    if scheduler:
        pipe.scheduler = scheduler.from_config(pipe.scheduler.config)
    generator = torch.Generator().manual_seed(0)
    image = pipe("a square", num_inference_steps=steps, guidance_scale=5, generator=generator).images[0]
    return np.array(image, int)


@pytest.mark.parametrize("flags", ["", "--use_ema"])
def test_images_go_to_the_snapshots_in_the_running_and_the_chosen_one_is_sampled_in_full(flags, data, capsys):
    out = scored_run(data, "out", f"--max_train_steps 4 {flags}")
    both_seeds = [f"p{prompt}-{seed}" for prompt in range(3) for seed in range(2)]
    of_class = ["p3-0", "p3-1"]
    assert images_of(out, 0) == both_seeds + of_class
    assert images_of(out, 1) == images_of(out, 4) == both_seeds
    assert images_of(out, 2) == sorted([*both_seeds, *of_class, "p0-0-full", "p1-0-full", "p2-0-full"])
    assert images_of(out, 3) == ["p0-0", "p1-0", "p2-0"]
    assert (best(out)["step"], best(out)["recommended"]) == (2, True)
    assert "It makes up to 37 images." in capsys.readouterr().out  # With the three that step 3 went without.
    assert not list(out.glob(".best*"))
    assert "step-000002-p1-0-full.png" in (out / "report.html").read_text()

    full = pixels(out / "validation" / "step-000002-p1-0-full.png")
    assert np.abs(full - by_diffusers(out / best(out)["file"], 5)).max() <= 1
    assert np.abs(full - by_diffusers(out / "snapshots" / "out-000004.safetensors", 5)).max() > 10
    assert_same_bits(out, train("lora", data, "plain", f"--max_train_steps 4 --learning_rate 1e-2 {flags}"))


def test_a_draft_is_dpm_solvers_image_in_fewer_steps(data):
    out = scored_run(data, "out", "--max_train_steps 1")
    draft = out / "validation" / "step-000001-p1-0.png"
    expected = by_diffusers(out / best(out)["file"], 2, DPMSolverMultistepScheduler)
    assert np.abs(pixels(draft) - expected).max() <= 1
    assert "Steps: 2, Sampler: DPM++ 2M, CFG scale: 5," in Image.open(draft).text["parameters"]


def test_the_best_weights_outlast_an_interruption(data):
    flags = f"{SCORED} --max_train_steps 4 --checkpointing_steps 1"
    failing = [("result)\n", "result)\n            assert step != 3\n")]
    with scripted_scores(PEAK_AT_2):
        with pytest.raises(AssertionError):
            run_copy("lora", failing, data, "out", flags)
        out = run_copy("lora", [], data, "out", f"{flags} --resume_from_checkpoint latest")
    full = pixels(out / "validation" / "step-000002-p1-0-full.png")
    assert np.abs(full - by_diffusers(out / "snapshots" / "out-000002.safetensors", 5)).max() <= 1


def test_without_room_for_the_best_weights_the_run_says_how_to_see_them(data, monkeypatch, capsys):
    monkeypatch.setattr("train_utils.evaluation.best_weights.free_bytes", lambda _: 0)
    out = scored_run(data, "out", "--max_train_steps 3")
    assert "in full: python -m train_utils.sample out --snapshots best" in capsys.readouterr().out
    assert best(out)["step"] == 2 and not list(out.glob("validation/*-full.png"))


def test_stop_when_done_ends_four_validations_after_the_best_and_can_be_resumed(data, capsys):
    out = scored_run(data, "out", "--max_train_steps 8 --stop_when_done --checkpointing_steps 100")
    assert "Training ended at step 6 of 8, because no snapshot since step 2" in capsys.readouterr().out
    assert metrics(out, "step")[-1] == 6 and (out / "checkpoint-6").is_dir() and best(out)["step"] == 2
    assert len(images_of(out, 6)) == 6 and "Step 6 of 8" in (out / "report.html").read_text()
    assert_same_bits(out, train("lora", data, "six", "--max_train_steps 6 --learning_rate 1e-2"))
    scored_run(data, out, "--max_train_steps 8 --stop_when_done false --resume_from_checkpoint latest")
    assert_same_bits(out, train("lora", data, "eight", "--max_train_steps 8 --learning_rate 1e-2"))


def test_a_run_that_has_learnt_nothing_is_not_done_and_says_what_to_try(data, capsys):
    flat = {step: 0.2 - 0.001 * step for step in range(7)}
    out = scored_run(data, "out", "--max_train_steps 6 --stop_when_done", flat)
    verdict = capsys.readouterr().out.splitlines()[-2]
    assert verdict.startswith("Nothing was learnt that the scores can see: likeness is 0.20")
    assert "double the learning rates" in verdict
    assert (best(out)["step"], best(out)["recommended"]) == (6, False)


def test_stop_when_done_needs_scores(data):
    with pytest.raises(TrainingError, match="add --score"):
        train("lora", data, "out", "--stop_when_done")


def test_score_makes_prompts_from_the_trigger_word(data):
    with scripted_scores(PEAK_AT_2):
        out = train("lora", data, "out", "--score --trigger_word 'sks toy' --max_train_steps 1 --score_draft_steps 1")
    prompts = [record["prompt"] for record in json.loads((out / "validation" / "prompts.json").read_text())]
    assert sorted(prompts) == ["a photo of a toy", "sks toy on black", "sks toy on grey", "sks toy on white"]
    assert len(images_of(out, 0)) == 4 * 2


@pytest.mark.quick
@pytest.mark.parametrize(
    ("trigger", "captions", "first"),
    [
        ("a sks dog", ["a sks dog"], "a sks dog in the snow"),
        ("sks", ["a photo of sks dog on a sofa", "sks dog, sitting"], "sks dog in the snow"),
        ("sks", ["sks, 1girl, smile", "sks, 1girl"], "sks in the snow"),
        ("Max", ["Max on a sofa", "Max on grass"], "Max in the snow"),
        ("sks dog", ["sks dog in deep snow"], "sks dog in a library"),
    ],
)
def test_the_made_prompts_name_the_subject_in_a_new_place(trigger, captions, first):
    assert subject_prompts(trigger, captions, is_pocket=False)[0] == first


def test_a_run_states_how_its_time_divides(data, capsys):
    train("lora", data, "out", "--max_train_steps 12 --validation_steps 6 --train_batch_size 2", validate=True)
    said = capsys.readouterr().out
    sampling = 3 * (2 * 2 + 1.55)
    training = 12 * 2 * 2.15
    assert round(100 * sampling / (sampling + training)) == 24
    assert "By arithmetic, the run spends 76% on training, 24% on sample images. It makes up to 3 images." in said
    assert len(re.findall(r"s a step, it needs about .* for training, .* for sample images\.", said)) == 1


@pytest.mark.quick
def test_the_first_images_and_steps_correct_the_forecast(capsys):
    forecast = Forecast(steps=610, step=2.0, images=30, sampling=900.0, held_out=0.0)
    forecast.time_first_images(passes=300.0, seconds=150.0)
    forecast.correct([60.0, *[2.0] * 9])
    expected = "At 2.00 s a step, it needs about 25 minutes more: 20 minutes for training, 5 minutes for sample images."
    assert capsys.readouterr().out.strip() == expected


def test_a_trigger_that_the_captions_were_not_written_for_is_named(data, capsys):
    shutil.copytree(data, "cats")
    Path("cats/p0.txt").write_text("sks cat on a sofa")
    Path("cats/p1.txt").write_text("sks dog on a sofa")
    load_data(Path("cats").resolve(), "--trigger_word 'sks dog'")
    assert "check that it is the one that they were written for: p0.png\n" in capsys.readouterr().err


def test_lora_tool_names_the_chosen_snapshot_of_a_run(data, capsys):
    out = scored_run(data, "out", "--max_train_steps 3")
    assert "Use it in place of the final weights" in capsys.readouterr().out
    assert "Step 3 of 3. Finished." in (out / "report.html").read_text()
    lora_tool(["inspect", "out"])
    assert f"give {out / 'snapshots' / 'out-000002.safetensors'}" in capsys.readouterr().err
