"""The sample command."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file

from train_utils import TrainingError, lora_tool
from train_utils.commands.sample.main import main
from train_utils.commands.sample.weights import find_source

from .support import SCRIPTS, pipeline, pixels, python, split, tensor_hash, train, validation_image
from .test_snapshots import image_of

LEARNS = "--learning_rate 1e-2 --validation_steps 2 --snapshot_steps 2"


def sample(line, folder="samples"):
    main(split(f"{line} --device cpu --output_dir {folder}"))
    return Path(folder)


def same(path, expected):
    return abs(pixels(path) - expected).max() <= 1


@pytest.fixture(scope="module")
def lora(data, once):
    extra = f"{LEARNS} --train_text_encoder --lora_targets convolutions"
    return once("toy", lambda folder: train("lora", data, folder / "toy", extra, validate=True)) / "toy"


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        *((name, "--save_precision fp32") for name in SCRIPTS if name not in ("lora", "dreambooth")),
        (
            "lora",
            "--new_tokens circle1 --trigger_word circle1 --new_token_lr 0.1 --validation_prompt 'a circle1' --use_dora",
        ),
        ("lora", "--adapter_type lokr --prediction_type v_prediction --zero_terminal_snr --resolution 48"),
        ("dreambooth", "--adapter_type loha --train_text_encoder --mixed_precision bf16 --no_fusion --seed 5"),
        ("dreambooth", "--train_full_unet --train_text_encoder --save_precision fp32 --learning_rate 1e-3"),
    ],
)
def test_every_result_and_snapshot_gives_its_validation_image(name, extra, data):
    rate = "--learning_rate 1e-3" * (name in ("fine_tune", "instruct_pix2pix"))
    out = train(name, data, "out", f"{LEARNS} {rate} {extra}", validate=True)
    last = int("circle1" in extra)
    folder = sample("out --snapshots 2")
    # A new T2I-Adapter is random, so step 0 is not the base model's image.
    untrained = image_of(pipeline()) if name == "t2i_adapter" else validation_image(out, 0, last)
    assert same(folder / f"base-model-p{last}-0.png", untrained)
    assert ("starting weights" in (out / "report.html").read_text()) == (name in ("controlnet", "t2i_adapter"))
    assert same(folder / f"out-000002-p{last}-0.png", validation_image(out, 2, last))
    assert same(sample("out", "final") / f"out-p{last}-0.png", validation_image(out, 3, last))
    assert abs(validation_image(out, 2, last) - validation_image(out, 3, last)).max() > 2


def test_an_inpainting_model_gives_its_validation_image_and_takes_a_lora(data, lora):
    mask, photo = data.with_name("paired") / "p0.png", data / "p0.png"
    flags = f"--validation_mask {mask} --output_single_file --save_precision fp32 --snapshot_steps 2"
    out = train("inpainting", data, "out", flags, validate=True)
    folder, expected = sample("out --snapshots all"), validation_image(out, 3)
    assert same(folder / "base-model-p0-0.png", validation_image(out, 0))
    assert same(folder / "out-000003-p0-0.png", expected)
    shutil.copy(out / "model.safetensors", "theirs.safetensors")
    ImageOps.invert(Image.open(mask)).save("inverted.png")
    typed = f"--model_config pocket --prompt 'a red circle' --steps 2 --size 64x64 --image {photo}"
    assert same(sample(f"theirs.safetensors {typed} --mask {mask}") / "theirs-p0-0.png", expected)
    assert not same(sample(f"theirs.safetensors {typed} --mask inverted.png") / "theirs-p0-0.png", expected)
    folder = sample(f"{lora} --base theirs.safetensors {typed} --mask {mask} --strength 0 1", "adapted")
    assert same(folder / "toy-at-0-p0-0.png", expected) and not same(folder / "toy-at-1-p0-0.png", expected)
    with pytest.raises(TrainingError, match="give a --mask"):
        sample(f"theirs.safetensors {typed}")
    with pytest.raises(TrainingError, match="give a --mask"):  # The run's is for another photo.
        sample(f"out --image {data / 'p1.png'}")
    with pytest.raises(TrainingError, match="--prompt has 1 values and --image has 2 and --mask has 3"):
        sample(f"out --image {photo} {photo} --mask {mask} {mask} {mask}")


def test_the_flags_of_a_runs_single_file_base_are_not_warned_of(data, capsys):
    train("fine_tune", data, "first", "--output_single_file --max_train_steps 1")
    flags = "--pretrained_model_name_or_path first/model.safetensors --model_config first --max_train_steps 1"
    out = train("fine_tune", data, "out", f"{flags} --save_precision fp32", validate=True)
    capsys.readouterr()
    assert same(sample("out") / "out-p0-0.png", validation_image(out, 1))
    assert "no effect" not in capsys.readouterr().err


def test_a_generators_syntax_in_a_prompt_is_named(lora, capsys):
    sample(f"{lora} --prompt 'a toy (red) <lora:toy:0.8>' 'a square' --negative_prompt '(blue:1.2)'")
    assert re.findall("read as words: (.*)", capsys.readouterr().err) == ["<lora:toy:0.8>, (blue:1.2)"]


@pytest.mark.parametrize("kind", ["--use_dora", "--adapter_type loha", "--train_text_encoder"])
def test_strength_is_that_of_a_merge(kind, data):
    train("lora", data, "out", f"--learning_rate 2e-2 --lora_targets convolutions {kind}")
    folder = sample("out --prompt 'a red circle' --steps 2 --strength 0.6 0 1")
    lora_tool.main(["merge", "out", "merged", "--strength", "0.6"])
    assert same(folder / "out-at-0.6-p0-0.png", image_of(pipeline(source="merged")))
    assert same(folder / "out-at-0-p0-0.png", pixels(folder / "base-model-p0-0.png"))
    assert not same(folder / "out-at-1-p0-0.png", pixels(folder / "out-at-0.6-p0-0.png"))


def test_the_grid_has_the_base_model_first_and_each_image_its_record(lora):
    folder = sample(f"{lora} --snapshots all --strength 0.5 1 --prompt 'a toy, 赤 --n blue' 'a square' --seed 3")
    labels = ["base-model", *(f"toy-00000{step}-at-{strength}" for step in (2, 3) for strength in (0.5, 1))]
    grid = pixels(folder / "grid.png")
    assert grid.shape[1] == 5 * 166 + 6
    for index, label in enumerate(labels):
        with Image.open(folder / f"{label}-p1-0.png") as image:
            enlarged = np.array(image.resize((160, 160), Image.Resampling.BICUBIC))
        assert (grid[-166:-6, 6 + 166 * index :][:, :160] == enlarged).all()
        assert grid[:20, 6 + 166 * index :][:, :160].min() < 100  # Its label.
    digest = tensor_hash(lora / "snapshots" / "toy-000002.safetensors")
    with Image.open(folder / "toy-000002-at-0.5-p0-0.png") as image:
        assert image.info["parameters"] == (
            "a toy, 赤 <lora:toy-000002:0.5>\nNegative prompt: blue\nSteps: 2, Sampler: Euler, CFG scale: 5, Seed: 3, "
            f'Size: 64x64, Model: pocket, Lora hashes: "toy-000002: {digest}", Precision: no, Weights: toy-000002, '
            "Strength: 0.5"
        )


def test_anyones_folder_of_loras_is_scored_as_the_run_was(data, dinov2):
    flags = f"--score --score_model {dinov2} --score_prompt_model none --score_class_prompt 'a square'"
    out = train("lora", data, "out", f"{LEARNS} {flags} --num_validation_images 2", validate=True)
    Path("loras").mkdir()
    for step, name in ((2, "z"), (3, "a")):
        shutil.copy(out / "snapshots" / f"out-00000{step}.safetensors", f"loras/{name}.safetensors")
    folder = sample(
        f"loras --base pocket --prompt 'a red circle' --steps 2 --num_images 2 {flags} --train_data_dir {data}"
    )
    scores = json.loads((folder / "scores.json").read_text())["scores"]
    rows = {row["step"]: row for row in map(json.loads, (out / "metrics.jsonl").read_text().splitlines())}
    assert [own["label"] for own in scores] == ["base model", "z", "a"]
    for name in ("likeness", "copying", "variety"):
        assert [own[name] for own in scores] == pytest.approx([rows[step][name] for step in (0, 2, 3)], abs=0.005)
    assert scores[2]["drift"] == pytest.approx(rows[3]["drift"], abs=0.005)
    assert Path(json.loads((folder / "best.json").read_text())["file"]) == Path("loras/a.safetensors")


@pytest.mark.parametrize(
    "order",
    [
        ["toy_000000250", "toy_000000500", "toy"],
        ["toy_v2-step50", "toy_v2-step100", "toy_v2"],
        ["sd3 toy250", "sd3 toy1000", "sd3 toy"],
        ["toy.25", "toy.250", "toy.1000", "toy.final"],
    ],
)
def test_a_folders_final_lora_comes_last_and_its_embeddings_are_left_out(order, capsys):
    Path("loras").mkdir()
    for name in order:
        save_file({"lora_unet_conv_in.alpha": torch.ones(1)}, f"loras/{name}.safetensors")
    save_file({"clip_l": torch.ones(1), "clip_g": torch.ones(1)}, "loras/toy_emb.safetensors")
    save_file({"text_encoders_0": torch.ones(1), "text_encoders_1": torch.ones(1)}, "loras/words.safetensors")
    assert [weights.name for weights in find_source("loras", ()).weights] == order
    assert "embeddings and no LoRA: toy_emb, words" in capsys.readouterr().out


def test_loras_with_like_names_keep_their_own_images(lora):
    Path("loras").mkdir()
    for name, step in (("my toy", 2), ("My-toy", 3)):
        shutil.copy(lora / "snapshots" / f"toy-00000{step}.safetensors", f"loras/{name}.safetensors")
    out = sample("loras --base pocket --prompt 'a red circle' --steps 2 --seed 0")
    for name, step in (("my-toy", 2), ("My-toy_", 3)):
        assert same(out / f"{name}-p0-0.png", validation_image(lora, step))


def test_a_runs_prompts_outlive_their_file_and_flags_override_them(data):
    Path("prompts.txt").write_text("a red circle --n blue --w 48 --d 7 --s 3")
    run = train("lora", data, "toy", "--validation_prompt prompts.txt --num_validation_images 1")
    Path("prompts.txt").unlink()
    assert same(sample(str(run)) / "toy-p0-0.png", validation_image(run, 3))
    record = Image.open(sample(f"{run} --seed 8") / "toy-p0-0.png").text["parameters"]
    assert "Seed: 8" in record and "48x64" in record


def test_earlier_images_are_kept(lora):
    before = (sample(f"{lora} --seed 1") / "toy-p0-0.png").read_bytes()
    (kept,) = sample(f"{lora} --seed 2").glob("superseded-*/toy-p0-0.png")
    assert kept.read_bytes() == before != Path("samples/toy-p0-0.png").read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere", "no such file or folder"),
        ("mine.safetensors --prompt a", "name its --base"),
        ("mine.safetensors --base pocket", "give a --prompt"),
        ("mine.safetensors --base pocket --prompt a --score", "give --train_data_dir"),
        ("mine.safetensors --base pocket --snapshots 2", "chooses from a run's folder"),
        ("cut.safetensors --base pocket --prompt a", "not a readable .safetensors file"),
        ("{run} --snapshots 7", "choose all, best, or from 2, 3"),
        ("{run} --image a.png", "--image is for a ControlNet"),
        ("{run} --mask a.png", "--mask is for an inpainting model"),
        ("{run} --output_dir {run}", "is a run's folder"),
        ("{run}/validation", "holds no exported weights"),
    ],
)
def test_a_mistake_is_named(line, message, lora):
    content = (lora / "snapshots" / "toy-000002.safetensors").read_bytes()
    Path("mine.safetensors").write_bytes(content)
    Path("cut.safetensors").write_bytes(content[:-9])
    with pytest.raises(TrainingError, match=message):
        main(split(line.format(run=lora)))
    assert not Path("samples").exists()


def test_as_a_command(lora):
    path = lora / "snapshots" / "toy-000002.safetensors"
    result = python("-m", "train_utils.sample", path, "--device", "cpu")
    assert result.returncode == 0, result.stderr
    assert same("samples/toy-000002-p0-0.png", validation_image(lora, 2))
