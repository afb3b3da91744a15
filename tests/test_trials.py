"""What people do before the real run: `--dry_run`, and a trial on the pocket model."""

import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from train_utils import TrainingError
from train_utils.batches import training_data
from train_utils.checks.disk_space import most_checkpoints
from train_utils.models.locate import POCKET_MODEL
from train_utils.options import parse_options
from train_utils.pocket.demos import demo

from .support import (
    AS_A_REAL_MODEL,
    ROOT,
    encoded,
    flags_for,
    load_data,
    metrics,
    run_main,
    script,
    split,
    train,
)
from .test_runs import RESUME, checkpoints

POCKET = "--pretrained_model_name_or_path pocket"


def texture(seed):
    """Smooth, as a photo is."""
    cells = np.random.RandomState(seed).randint(40, 200, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((200, 200), Image.Resampling.BICUBIC)


@pytest.mark.quick
def test_a_dry_run_names_what_is_wrong_with_a_dataset(capsys):
    (folder := Path("set")).mkdir()
    images = {f"{n}.png": texture(n) for n in range(4)} | {
        "copy.png": texture(0),
        "half.jpg": texture(1).resize((100, 100)),
        "mirrored.png": ImageEnhance.Brightness(ImageOps.mirror(texture(2))).enhance(1.2),
        "small.png": texture(5).resize((40, 40)),
        "strip.png": texture(6).resize((600, 60)),
    }
    for name, image in images.items():
        image.save(folder / name)
        (folder / name).with_suffix(".txt").write_text("toy, red" if name[0].isdigit() else "toy")
    (folder / "3.txt").write_text("toy, " + "red " * 80)
    (folder / "notes.md").touch()
    with pytest.raises(SystemExit):
        encoded(folder, f"{AS_A_REAL_MODEL} --dry_run --max_token_length 75")
    facts = dict(re.findall(r"^  ([a-z -]+): (.*)", capsys.readouterr().out, re.MULTILINE))
    expected = {
        "captions": "9 from caption files",
        "duplicates": "1 0.png = copy.png",
        "near-duplicates": "2 1.png ~ half.jpg, 2.png ~ mirrored.png",
        "upscaled": "1 small.png",
        "heavily cropped": "1 strip.png",
        "alone in a bucket": "1 strip.png (128x32)",
        "cut captions": "1 3.png",
        "unused files": "1 set/notes.md",
    }
    assert {name: facts[name] for name in expected} == expected
    assert facts["commonest tags"].startswith("toy (9), red (3), ")
    assert all(value in Path("out/dry_run.html").read_text() for value in expected.values())


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("lora", "--rank 32 --lora_targets feedforward --train_text_encoder --use_ema"),
        ("controlnet", "--checkpoints_total_limit 5"),
        ("t2i_adapter", "--optimizer prodigy --learning_rate 1"),
        ("fine_tune", "--save_precision bf16"),
        ("fine_tune", "--output_single_file --optimizer adafactor"),
    ],
)
def test_the_disk_space_is_what_the_run_takes(name, extra, data, monkeypatch):
    forecasts = []
    extra += " --checkpointing_steps 2 --snapshot_steps 2"
    monkeypatch.setattr(training_data, "forecast_disk_space", lambda *arguments: forecasts.extend(arguments))
    with pytest.raises(SystemExit):
        train(name, data, "dry", f"{extra} --dry_run")
    opts, (final, checkpoint, snapshot), _ = forecasts
    sizes = {path: path.stat().st_size for path in train(name, data, "out", extra).rglob("*.safetensors")}
    others = [sum(size for path, size in sizes.items() if word in str(path)) for word in ("checkpoint", "snapshots")]
    assert (final, most_checkpoints(opts, 3) * checkpoint, 2 * snapshot) == pytest.approx(
        (sum(sizes.values()) - sum(others), *others), rel=0.08
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "extra", "warning"),
    [
        ("controlnet", "", None),
        ("controlnet", "--num_train_epochs 1", "1 epoch of this dataset is 5 steps, too few to learn from"),
        (
            "lora",
            "--repeats 10 --num_train_epochs 100",
            "are 5,000 steps, which .* show each image 1,000 times",
        ),
        ("lora", "", None),
    ],
)
def test_a_length_that_makes_no_sense_is_named(name, extra, warning, data, capsys):
    flags = flags_for(name, data, "out", f"--dry_run {extra}")
    del flags[flags.index("--max_train_steps") : flags.index("--max_train_steps") + 2]
    with pytest.raises(SystemExit):
        run_main(name, flags)
    assert bool(re.search(warning or "epoch", capsys.readouterr().err)) == bool(warning)


@pytest.mark.quick
@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_config_is_shrunk_for_the_pocket_model_only(config):
    options = script("dreambooth").Options
    real, trial = (parse_options(options, ["--config", str(config), *split(more)]) for more in ("", POCKET))
    assert (trial.resolution, trial.max_train_steps, trial.num_validation_images) == (64, 10, 1)
    assert real.max_train_steps == tomllib.loads(config.read_text()).get("max_train_steps") != 10
    assert (trial.rank, trial.learning_rate) == (real.rank, real.learning_rate)


def test_a_trial_leaves_the_real_runs_folders_and_repository_alone(data):
    real = shutil.copytree(POCKET_MODEL, "real")
    Path("a.toml").write_text(
        f"pretrained_model_name_or_path = 'real'\noutput_dir = 'out'\nresolution = 1024\ntrain_data_dir = '{data}'\n"
        "with_prior_preservation = true\nclass_prompt = 'a toy'\nclass_data_dir = 'class'\nreport_to = 'none'\n"
        "pretrained_vae_model_name_or_path = 'real'\npush_to_hub = true\ndevice = 'cpu'\n"
    )
    assert run_main("dreambooth", split(f"--config a.toml {POCKET} --max_train_steps 2")) == Path("out-pocket")
    made = Path("class/class-00000.png").read_bytes()
    assert not Path("out").exists() and len(list(Path("class").glob("*.png"))) == 2

    small = (
        "--resolution 96 --max_train_steps 1 --num_class_images 1 --validation_inference_steps 1 --push_to_hub false"
    )
    out = run_main("dreambooth", split(f"--config a.toml {small} --output_dir out-pocket {RESUME}"))
    assert (metrics(out, "step"), checkpoints(out)) == ([1], [1]) and list(out.glob("superseded-*/checkpoint-2"))
    assert [path.name for path in Path("class").iterdir()] == ["class-00000.png"]
    assert Path("class/class-00000.png").read_bytes() != made
    with pytest.raises(TrainingError, match=f"holds a run on {real}; give the pocket model another --output_dir"):
        train("lora", data, out, "--overwrite_output_dir")


@pytest.mark.quick
def test_a_dry_run_on_the_pocket_model_says_what_differs_from_sdxl(data, capsys):
    flags = split(f"{POCKET} --variant fp16 --train_data_dir {data} --validation_split 0.2 --output_dir out --dry_run")
    with pytest.raises(SystemExit) as stop:
        run_main("lora", flags, demo("lora"))
    said = capsys.readouterr()
    assert stop.value.code == 0 and "--variant has no effect on the pocket model" in said.err
    assert "for the pocket model at 64 px" in said.out and "and 1 held out." in said.out


@pytest.mark.quick
def test_a_dry_run_on_the_pocket_model_counts_no_tokens(capsys):
    """SDXL reads each of these words as one token, and the pocket model spells them out."""
    (folder := Path("set")).mkdir()
    texture(0).save(folder / "a.png")
    (folder / "a.txt").write_text("beautiful mountain landscape " * 5 + "zorb")
    found = load_data(folder, "--dry_run")
    found.base.add_tokens(["zorb"], "toy")
    assert found.tokenizers.length((folder / "a.txt").read_text()) > 75
    with pytest.raises(SystemExit):
        found.encode()
    said = capsys.readouterr()
    assert "cut captions: not counted" in said.out and "tokens" not in said.err


@pytest.mark.quick
def test_the_pocket_model_without_data_is_the_demo():
    named, unnamed = (
        parse_options(script("lora").Options, split(flag), defaults=demo("lora")) for flag in (POCKET, "")
    )
    assert named == unnamed and (named.resolution, named.mixed_precision) == (64, None)
