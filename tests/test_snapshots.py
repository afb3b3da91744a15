"""Weights from during a run, and the sample images that go with them."""

import json
from dataclasses import replace
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from train_utils import TrainingError
from train_utils.batches import ValidationInput
from train_utils.models.locate import POCKET_MODEL
from train_utils.options.due_steps import DueSteps
from train_utils.run.output_folder import read_record
from train_utils.sampling.prompt_files import read_prompts
from train_utils.sampling.prompts import Prompt, fill_columns

from .support import RELEASED, load_data, pipeline, pixels, run_copy, tensor_hash, train, validation_image, weights


def names_in(out):
    return sorted(path.name for path in Path(out, "snapshots").iterdir())


def image_of(pipe, prompt="a red circle", seed=0, **arguments):
    settings = {"num_inference_steps": 2, "guidance_scale": 5, "generator": torch.Generator().manual_seed(seed)}
    return np.array(pipe(prompt, **settings | arguments).images[0], int)


def test_a_snapshot_is_what_a_run_of_that_length_exports(data):
    extra = "--use_ema --snapshot_steps 2 --output_name my.toy --save_precision fp16"
    long, short = (train("lora", data, f"out{n}", f"{extra} --max_train_steps {n}") for n in (5, 2))
    assert names_in(long) == [f"my.toy-00000{step}.safetensors" for step in (2, 4, 5)]
    snapshot, final = load_file(path := long / "snapshots" / names_in(long)[0]), load_file(short / "my.toy.safetensors")
    assert snapshot.keys() == final.keys() and all(torch.equal(snapshot[key], final[key]) for key in final)
    assert {tensor.dtype for tensor in snapshot.values() if tensor.ndim} == {torch.float16}
    assert {tensor.dtype for tensor in weights(long).values()} == {torch.float16}
    header = safe_open(path, "pt").metadata()
    assert (header["ss_output_name"], header["ss_steps"]) == ("my.toy", "2")


def test_diffusers_gives_each_validation_image_from_its_snapshot(data):
    extra = "--validation_steps 2 --learning_rate 1e-2 --lora_targets convolutions --lora_alpha 2 --train_text_encoder"
    out = train("lora", data, "out", extra, validate=True)
    assert names_in(out) == ["out-000002.safetensors", "out-000003.safetensors"]
    for step, name in enumerate(names_in(out), 2):
        (pipe := pipeline()).load_lora_weights(out / "snapshots", weight_name=name)
        assert abs(image_of(pipe) - validation_image(out, step)).max() <= 1
    assert abs(validation_image(out, 2) - validation_image(out, 3)).max() > 10


def test_each_image_of_a_prompt_takes_the_next_seed(data):
    out = train("lora", data, "out", "--seed 7 --num_validation_images 2 --max_train_steps 1", validate=True)
    for number in (0, 1):
        ours = pixels(out / "validation" / f"step-000000-p0-{number}.png")
        assert abs(ours - image_of(pipeline(), seed=7 + number)).max() <= 1


def test_a_whole_model_is_one_checkpoint_file_and_only_on_request(data):
    assert not (train("fine_tune", data, "plain", "--max_train_steps 1", validate=True) / "snapshots").exists()
    extra = "--snapshot_epochs 1 --train_batch_size 3 --validation_steps 2 --save_precision fp32"
    out = train("fine_tune", data, "out", extra, validate=True)
    assert names_in(out) == ["out-000002.safetensors", "out-000003.safetensors"]
    path = out / "snapshots" / names_in(out)[0]
    unet = diffusers.UNet2DConditionModel.from_single_file(path, config=str(POCKET_MODEL), subfolder="unet")
    assert abs(image_of(pipeline(unet=unet)) - validation_image(out, 2)).max() <= 1


@pytest.mark.quick
@pytest.mark.parametrize("intervals", [(), (4,), (4, 6), (3, 3), (50,)])
def test_snapshots_are_counted(intervals):
    due = DueSteps(intervals, 24)
    assert [due.count_after(start) for start in range(25)] == [
        sum(step in due for step in range(start + 1, 25)) for start in range(25)
    ]


def test_the_disk_is_checked_before_training_and_at_each_snapshot(data, monkeypatch, capsys):
    final, each = 8 * 35_840, 4 * 35_840
    monkeypatch.setattr("train_utils.export.snapshots.free_bytes", lambda _: final + 3 * each - 1)
    with pytest.raises(TrainingError, match=r"3 snapshots of 0\.1 MB will not fit"):
        train("lora", data, "out", "--snapshot_steps 1")
    assert not Path("out").exists()
    assert len(names_in(train("lora", data, "out", "--snapshot_steps 1 --save_precision fp16"))) == 3
    monkeypatch.setattr("train_utils.export.snapshots.free_bytes", lambda _: final)
    assert weights(out := train("lora", data, "unasked", validate=True)) and not (out / "snapshots").exists()
    assert "the snapshot of step 3 is not written" in capsys.readouterr().err


def test_no_run_loses_or_adopts_the_snapshots_of_another(data):
    out = train("lora", data, "out", "--snapshot_steps 1 --checkpointing_steps 1")
    third = (out / "snapshots" / "out-000003.safetensors").read_bytes()
    train("lora", data, "out", "--resume_from_checkpoint checkpoint-1 --snapshot_steps 2 --max_train_steps 2")
    assert names_in(out) == ["out-000001.safetensors", "out-000002.safetensors"]
    assert list(read_record(out).snapshots()) == [1, 2]
    train("lora", data, "out", "--overwrite_output_dir --snapshot_steps 9 --output_name new")
    assert names_in(out) == ["new-000003.safetensors"]
    assert [path.read_bytes() for path in out.glob("superseded-*/snapshots/out-000003.safetensors")] == [third]


@pytest.mark.parametrize("extra", ["--resume_from_checkpoint checkpoint-1", "--overwrite_output_dir"])
def test_a_renamed_validation_image_is_left_alone(extra, data):
    out = train("lora", data, "out", "--checkpointing_steps 1", validate=True)
    favourites = [out / "validation" / name for name in ("step-best-p0-0.png", "step-000003-p0-0 - Copy.png")]
    for path in favourites:
        path.write_bytes(b"mine")
    train("lora", data, "out", extra, validate=True)
    assert [path.read_bytes() for path in favourites] == [b"mine", b"mine"]


def test_a_script_without_snapshots_refuses_the_flag(data):
    edits = [("    snapshots = Snapshots(export)\n", ""), ("        snapshots.save_if_due(step)\n", "")]
    with pytest.raises(TrainingError, match="--snapshot_steps needs snapshots"):
        run_copy("lora", edits, data, "out", "--snapshot_steps 1", folder=RELEASED)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--output_name ../up", "plain file name"),
        ("--output_name .hidden", "plain file name"),
        ("--validation_size big", "such as 832x1216"),
        ("--validation_prompt a --validation_size 65x64", "multiples of 8, not 65x64"),
        ("--validation_prompt 'a --w wide'", "in 'a', --w takes a whole number"),
        ("--validation_prompt 'a --s 0'", "--s must be at least 1"),
        ("--validation_prompt 'a --ss lms'", "the samplers are euler, "),
        ("--score", "needs a --validation_prompt"),
        ("--score --snapshot_steps 0", "chooses among snapshots"),
    ],
)
def test_a_bad_setting_is_named(extra, message, data):
    with pytest.raises(TrainingError, match=message):
        load_data(data, extra)


@pytest.mark.quick
def test_kohyas_three_kinds_of_prompt_file_agree():
    first = {"prompt": "a well-fed dog, 1girl", "negative_prompt": "low-res, bad", "width": 832, "height": 1216}
    first |= {"seed": 0, "sample_steps": 28, "scale": 7.5, "sample_sampler": "euler_a"}
    expected = [first, {"prompt": "一匹の犬", "negative_prompt": "low-res, bad"}]
    line = "a well-fed dog, 1girl --n low-res, bad --W 832 --h 1216 --d 0 --s 28 --l 7.5 --ss k_euler_a"
    Path("p.txt").write_bytes(f"\ufeff# note\r\n{line} \r\n\r\n一匹の犬 --d -1 --n low-res, bad".encode())
    Path("p.json").write_text(json.dumps([line, expected[1]]))
    rows = ["".join(f"{k} = {v!r}\n" for k, v in own.items() if k != "negative_prompt") for own in expected]
    toml = "[prompt]\nnegative_prompt = 'low-res, bad'\n" + "".join(f"[[prompt.subset]]\n{row}" for row in rows)
    Path("p.toml").write_text(toml, encoding="utf-8")
    assert [read_prompts(f"p.{kind}", "") for kind in ("txt", "json", "toml")] == [expected] * 3


def test_each_prompt_gives_what_diffusers_gives_with_its_settings(data):
    dpm = diffusers.DPMSolverMultistepScheduler
    samplers = {
        "euler_a": (diffusers.EulerAncestralDiscreteScheduler, {}),
        "ddim": (diffusers.DDIMScheduler, {"clip_sample": False}),
        "dpmpp_2m": (dpm, {}),
        "dpmpp_2m_karras": (dpm, {"use_karras_sigmas": True}),
        "dpmpp_2m_sde": (dpm, {"algorithm_type": "sde-dpmsolver++"}),
        "unipc": (diffusers.UniPCMultistepScheduler, {}),
    }
    lines = ["a toy", *(f"a toy --n a red circle --w 66 --h 96 --d 7 --s 4 --l 2.5 --ss {name}" for name in samplers)]
    Path("p.txt").write_text("\n".join(lines))
    extra = "--validation_prompt p.txt --num_validation_images 1 --validation_inference_steps 2 --max_train_steps 1"
    out = train("lora", data, "out", f"{extra} --validation_negative_prompt blue --validation_size 96x48")
    pipe = pipeline()
    config, own = pipe.scheduler.config, {"num_inference_steps": 4, "guidance_scale": 2.5, "width": 64, "height": 96}
    expected = [image_of(pipe, "a toy", negative_prompt="blue", width=96, height=48)]
    for kind, settings in samplers.values():
        pipe.scheduler = kind.from_config(config, **settings)
        expected.append(image_of(pipe, "a toy", 7, negative_prompt="a red circle", **own))
    assert [abs(image - validation_image(out, 0, index)).max() <= 1 for index, image in enumerate(expected)] == [
        True
    ] * 7
    assert len({image.tobytes() for image in expected}) == 7
    lora = out / "pytorch_lora_weights_kohya.safetensors"
    with Image.open(path := out / "validation" / "step-000001-p1-0.png") as image:
        assert image.info["parameters"] == (
            f"a toy <lora:{lora.stem}:1>\nNegative prompt: a red circle\nSteps: 4, Sampler: Euler a, CFG scale: 2.5, "
            f'Seed: 7, Size: 64x96, Model: pocket, Lora hashes: "{lora.stem}: {tensor_hash(lora)}", Training step: 1'
        )
    assert pixels(path).shape == (96, 64, 3)


@pytest.mark.quick
def test_validation_takes_typical_columns_whichever_image_is_first(data):
    rows = [{"age": 90, "kind": "z"}, {"age": 3, "kind": "b"}, {"age": 5, "kind": "b"}, {"age": None, "kind": "a"}]
    examples = [replace(example, columns=row) for example, row in zip(load_data(data).examples, rows, strict=False)]
    for order in (examples, examples[::-1]):
        prompts = [Prompt(text="", size=(8, 8), seed=0, steps=1, guidance_scale=1, columns=c) for c in ({}, {"age": 1})]
        fill_columns(prompts, order)
        assert [prompt.columns for prompt in prompts] == [{"age": 5, "kind": "b"}, {"age": 1, "kind": "b"}]


@pytest.mark.quick
def test_a_scripts_own_input_overrides_the_flags_even_with_zero(data):
    own = ValidationInput("a", negative_prompt="", seed=0, guidance_scale=0)
    (prompt,) = load_data(data, "--seed 4 --validation_negative_prompt b", validation_inputs=[own]).prompts
    assert (prompt.negative, prompt.seed, prompt.guidance_scale, prompt.steps) == ("", 0, 0, 25)
