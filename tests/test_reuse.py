"""Running again from a run's config.toml, or into its folder."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from train_utils import TrainingError
from train_utils.options import parse_options
from train_utils.options.parser import to_toml
from train_utils.pocket.demos import demo

from .support import assert_same_bits, metrics, run_main, script, train

RESUME = "--resume_from_checkpoint latest"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "first", "second", "expected"),
    [
        ("lora", "--max_train_steps 9", "--num_train_epochs 2", {"max_train_steps": None, "num_train_epochs": 2}),
        ("lora", "--validation_epochs 2", "--validation_steps 3", {"validation_epochs": None, "validation_steps": 3}),
        ("lora", "--validation_steps 3", "--validation_epochs 2", {"validation_epochs": 2, "validation_steps": None}),
        ("lora", "--use_8bit_adam", "--optimizer adamw", {"optimizer": "adamw"}),
        ("lora", "--optimizer prodigy", "--use_8bit_adam", {"optimizer": "adamw8bit"}),
        ("lora", "--center_crop", "--random_crop", {"center_crop": False, "random_crop": True}),
        ("lora", "--random_crop", "--center_crop false", {"random_crop": True}),
        ("dreambooth", "--instance_data_dir a", "--instance_data_dir b", {"train_data_dir": "b"}),
        ("dreambooth", "--instance_data_dir a", "--train_data_dir b", {"train_data_dir": "b"}),
        ("instruct_pix2pix", "", "--edit_prompt_column long", {"caption_column": "long"}),
        ("instruct_pix2pix", "", "--edited_image_column after", {"image_column": "after"}),
    ],
)
def test_a_flag_overrides_the_files_other_way_of_saying_it(name, first, second, expected):
    Path("config.toml").write_text(to_toml(parse_options(script(name).Options, first.split())))
    opts = parse_options(script(name).Options, ["--config", "config.toml", *second.split()])
    assert {key: getattr(opts, key) for key in expected} == expected


def test_epochs_override_a_demos_steps():
    assert (
        parse_options(script("lora").Options, ["--num_train_epochs=2"], defaults=demo("lora")).max_train_steps is None
    )


def test_a_copied_run_never_changes_the_original(data):
    shutil.copytree(train("lora", data, "out", "--checkpointing_steps 3"), "copy")
    again = "--config copy/config.toml --max_train_steps 4"
    for extra in (RESUME, "--overwrite_output_dir"):
        with pytest.raises(TrainingError, match="names another, out; say which is meant with --output_dir"):
            run_main("lora", f"{again} {extra}".split())
    run_main("lora", f"{again} {RESUME} --output_dir copy".split())
    run_main("lora", f"{again} {RESUME} --max_train_steps 5".split())
    assert (metrics("out", "step"), metrics("copy", "step")) == ([1, 2, 3], [1, 2, 3, 4, 5])


def test_any_checkpoint_can_be_exported_as_the_docs_say(data):
    train("controlnet", data, "out", "--checkpointing_steps 2")
    with pytest.raises(TrainingError, match="out/checkpoint-2 is a checkpoint, not a model. Export it"):
        train("controlnet", data, "next", "--controlnet_model_name_or_path out/checkpoint-2")
    with pytest.raises(TrainingError, match="is a run's folder; name a checkpoint, such as out/checkpoint-3"):
        train("controlnet", data, "next", "--resume_from_checkpoint out")
    flags = "--config out/config.toml --resume_from_checkpoint out/checkpoint-2 --max_train_steps 2 --output_dir at-2"
    flags += " --push_to_hub false --report_to none"
    assert_same_bits(run_main("controlnet", flags.split()), train("controlnet", data, "two", "--max_train_steps 2"))
    assert metrics("out", "step") == [1, 2, 3] and Path("out/checkpoint-3").exists()


def test_the_advice_for_unreadable_checkpoints_works(data):
    Path("out/checkpoint-500").mkdir(parents=True)
    with pytest.raises(TrainingError, match=r"pass another --output_dir.* Or start afresh with --overwrite_output_dir"):
        train("lora", data, "out", RESUME)
    assert metrics(train("lora", data, "out", "--overwrite_output_dir"), "step") == [1, 2, 3]


def test_an_extended_runs_earlier_weights_under_other_names_are_set_aside(data):
    out = train("lora", data, "out", "--checkpointing_steps 3 --output_name first")
    train("lora", data, "out", f"{RESUME} --max_train_steps 4 --output_name second")
    assert sorted(path.stem for path in out.glob("*.safetensors")) == ["pytorch_lora_weights", "second"]
    assert [path.name for path in out.glob("superseded-*/*")] == ["first.safetensors"]


def test_before_and_after_never_compares_two_prompts(data):
    def draw(extra, *prompts):
        flags = "--num_validation_images 1 --validation_inference_steps 2 --checkpointing_steps 9"
        train("lora", data, "out", f"{flags} {extra} --validation_prompt {shlex.join(prompts)}")

    draw("", "a red circle", "a green square")
    old = Path("out/validation/step-000000-p1-0.png").read_bytes()
    draw(f"{RESUME} --max_train_steps 4", "a red circle", "a blue square")
    shown = sorted(path.stem for path in Path("out/validation").glob("step-*"))
    numbers = {0: (0, 1), 3: (0, 1), 4: (0, 2)}  # The changed prompt has a number of its own.
    assert shown == [f"step-00000{step}-p{prompt}-0" for step, prompts in numbers.items() for prompt in prompts]
    assert Path("out/validation/step-000000-p1-0.png").read_bytes() == old
    sheet = np.array(Image.open("out/validation/before_after.png"))
    is_blank = [[bool((sheet[y : y + 128, x : x + 128] == 200).all()) for x in (4, 136)] for y in (4, 136)]
    assert is_blank == [[False, True], [False, False]]
    draw("--resume_from_checkpoint out/checkpoint-4 --max_train_steps 5 --output_dir new", "a red circle")
    assert Image.open("new/validation/before_after.png").size == (136, 136)  # No step 0, so no row for it.
