"""Defaults follow from the other options and the data, configs merge in order, and a resumed run keeps its own."""

import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from train_utils import TrainingError
from train_utils.options import AdapterOptions, option, parse_options, recipes
from train_utils.options.length import FOR_AN_ADAPTER
from train_utils.options.parser import to_toml
from train_utils.pocket.demos import demo

from .support import (
    ROOT,
    assert_same_bits,
    flags_for,
    make_tagged_dataset,
    metrics,
    only_posix,
    python,
    run_copy,
    run_main,
    script,
    script_path,
    split,
    succeeded,
    train,
)
from .test_ownership import stop_at
from .test_runs import RESUME

POCKET = "--pretrained_model_name_or_path pocket --report_to none --device cpu"


def parsed(flags, name="lora"):
    return parse_options(script(name).Options, split(flags))


def config_of(out):
    return tomllib.loads(Path(out, "config.toml").read_text())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--optimizer prodigy", {"learning_rate": 1}),
        ("--optimizer DAdaptAdam", {"learning_rate": 1}),
        ("--optimizer prodigy --learning_rate 0.5", {"learning_rate": 0.5}),
        ("--config subject --optimizer prodigy", {"learning_rate": 1}),
        ("--config prodigy --use_8bit_adam", {"learning_rate": 1e-4}),
        ("--config style --optimizer Lion", {"learning_rate": 3e-5}),
        ("--train_full_unet", {"learning_rate": 5e-6}),
        ("--train_full_unet --learning_rate 1e-4", {"learning_rate": 1e-4}),
        ("--fused_backward", {"max_grad_norm": 0}),
        ("--config style.toml --config gpu-8gb.toml", {"rank": 32, "frozen_dtype": "fp8", "train_text_encoder": False}),
        ("--config gpu-8gb --config style", {"frozen_dtype": "fp8", "train_text_encoder": True}),
        ("--config style --config subject", {"max_train_steps": 1200, "num_train_epochs": None, "random_flip": True}),
        ("--config subject --snr_gamma none", {"snr_gamma": None}),
    ],
)
def test_a_default_follows_from_the_other_options(flags, expected):
    opts = parsed(flags, "dreambooth")
    assert {name: getattr(opts, name) for name in expected} == expected


@pytest.mark.quick
def test_a_config_of_the_users_own_comes_before_a_recipe_and_a_missing_one_names_the_recipes():
    Path("style.toml").write_text("rank = 3")
    assert (parsed("--config style.toml").rank, parsed("--config style").rank) == (3, 32)
    with pytest.raises(TrainingError, match="no such file or recipe. The recipes are gpu-8gb, .*subject"):
        parsed("--config mine/subject.toml")


@pytest.mark.quick
def test_a_rank_over_a_configs_alpha_is_named(capsys):
    parsed("--config illustrious-pony --rank 32 --lora_alpha 16")
    assert "scale" not in capsys.readouterr().out
    parsed("--config illustrious-pony --rank 32")
    assert "by 0.125. For the config's own scale of 0.5, pass --lora_alpha 16" in capsys.readouterr().out


def test_prodigy_says_what_it_took_and_what_it_left(data, capsys):
    flags = f"{POCKET} --train_data_dir {data} --output_dir out --max_train_steps 1 --train_batch_size 1"
    out = run_main("lora", split(f"--config subject --optimizer prodigy {flags}"))
    said = capsys.readouterr()
    assert "--text_encoder_lr has no effect on Prodigy" in said.err and "Prodigy at a rate of 1" in said.out
    assert metrics(out, "lr") == [1]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer prodigy --learning_rate 1e-4", "leave out --learning_rate"),
        ("--optimizer prodigy --learning_rate 1 --scale_lr", "drop --scale_lr"),
        ("--preserve_class --class_prompt 'A  dog' --instance_prompt 'a dog'", "would undo learning the subject"),
    ],
)
def test_a_new_run_that_cannot_learn_is_refused(flags, message, data):
    with pytest.raises(TrainingError, match=message):
        train("dreambooth", data, "out", flags)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("images", "per_step", "steps"), [(5, 1, 500), (15, 1, 900), (50, 1, 3000), (50, 4, 750), (100_000, 2, 50_000)]
)
def test_an_adapters_usual_length(images, per_step, steps):
    assert FOR_AN_ADAPTER.steps(images, per_step) == steps


@only_posix
def test_length_and_warm_up_are_stated_stored_and_kept(data, monkeypatch, capsys):
    stop_at(2, monkeypatch)
    with pytest.raises(TrainingError, match="stopped"):
        run_main("lora", split(f"{POCKET} --train_data_dir {data} --repeats 40 --lr_scheduler cosine --output_dir out"))
    said = capsys.readouterr().out
    assert "the run takes 500 steps" in said and "it takes 50 of the 500 steps" in said
    assert (config_of("out")["max_train_steps"], config_of("out")["lr_warmup_steps"]) == (500, 50)
    run_main("lora", split(f"--output_dir out {RESUME} --max_train_steps 3"))
    assert metrics("out", "lr") == pytest.approx([0, 1e-4 / 50, 2e-4 / 50])


def test_a_resumed_run_takes_what_is_not_given_from_its_checkpoint(data, reference):
    flags = "--rank 2 --train_text_encoder --snr_gamma 5 --random_flip --seed 3 --checkpointing_steps 1"
    whole = reference("lora", flags)
    for name in ("latest", "named", "python"):
        shutil.copytree(whole, name)
        shutil.rmtree(f"{name}/checkpoint-3")
    run_main("lora", split(f"--output_dir latest {RESUME}"))
    run_main("lora", split("--resume_from_checkpoint named/checkpoint-1"))
    script("lora").main(script("lora").Options(output_dir="python", resume_from_checkpoint="latest"))
    for name in ("latest", "named", "python"):
        assert Path(name, "checkpoint-3").exists() and config_of(name) == config_of(whole) | {"output_dir": name}
        assert_same_bits(name, whole)


def test_a_changed_recipe_leaves_a_run_in_progress_alone(data, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(recipes, "FOLDER", tmp_path / "recipes")
    (recipe := recipes.FOLDER / "mine.toml").parent.mkdir()
    recipe.write_text("resolution = 64\nsnr_gamma = 5.0\nnoise_offset = 0.1\nvalidation_steps = 7")
    train("lora", data, "out", "--config mine --checkpointing_steps 1 --max_train_steps 1")
    recipe.write_text("resolution = 64\nsnr_gamma = 1.0\nnoise_offset = 0.2\nvalidation_steps = 9")
    opts = parsed(f"--config mine --output_dir out {RESUME} --noise_offset 0.3")
    assert (opts.snr_gamma, opts.noise_offset, opts.validation_steps) == (5, 0.3, 9)
    assert "in place of the recipe's values, unless a flag gives them: snr_gamma." in capsys.readouterr().out


def test_a_command_that_may_continue_a_trial_or_start_the_real_run_is_asked_about(data, reference):
    shutil.copytree(reference("lora", "--checkpointing_steps 1"), "out")
    with pytest.raises(TrainingError, match="To continue the trial.*to start the real run"):
        parsed(f"--train_data_dir {data} --output_dir out {RESUME}")
    assert parsed(f"--pretrained_model_name_or_path real --output_dir out {RESUME}").resolution == 1024


@only_posix
@pytest.mark.parametrize("how", ["--output_dir out", "--output_dir out --config out/config.toml", "CONFIG ALONE"])
@pytest.mark.parametrize("release", ["080620e", "0ccda05"])
def test_a_releases_run_on_its_defaults_goes_on_to_the_same_losses(release, how, monkeypatch, capsys):
    """That release stopped at step 6. It cut the captions, read `!` as padding, and warmed up for all 500 steps."""
    make_tagged_dataset()
    stored = ROOT / "tests" / "data" / "runs" / f"unfinished-{release}"
    if how == "CONFIG ALONE":
        flags, steps = f"--config {stored / 'config.toml'} --output_dir out", 6
    else:
        shutil.copytree(stored, "out")
        flags, steps = f"{how} {RESUME}", 4
    stop_at(steps, monkeypatch)
    with pytest.raises(TrainingError, match="stopped by Ctrl-C"):
        run_main("lora", split(flags))
    assert metrics("out", "lr") == metrics(stored, "lr")
    for key in ("loss", "grad_norm"):
        assert metrics("out", key) == pytest.approx(metrics(stored, key), rel=1e-3)
    assert "will differ" not in capsys.readouterr().err and not list(Path("out").glob("superseded-*"))


@dataclass(frozen=True, kw_only=True)
class Typed(AdapterOptions):
    """A copy's own."""

    notes: Path = Path("default.txt")
    maybe: None | int = 3
    weights: list[float] = option([1.0], "A list.")
    files: tuple[Path, ...] | None = None
    order: Literal[1, 2] = 1
    table: dict[str, int] | None = None


@pytest.mark.quick
def test_a_copys_fields_take_their_declared_types_and_survive_the_config():
    opts = parse_options(Typed, split("--notes a --maybe none --weights 1 0.5 --files b c --order 2"))
    values = (opts.notes, opts.maybe, opts.weights, opts.files, opts.order)
    assert values == (Path("a"), None, [1.0, 0.5], (Path("b"), Path("c")), 2)
    Path("a.toml").write_text(to_toml(opts))
    assert parse_options(Typed, ["--config", "a.toml"]) == opts
    assert (parse_options(Typed, ["--maybe", "7"]).maybe, Typed().weights) == (7, [1.0])
    with pytest.raises(TrainingError, match="--table is declared as dict"):
        parse_options(Typed, ["--table", "a"])


@pytest.mark.quick
def test_every_package_is_listed_for_installing():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "train_utils").rglob("__init__.py")}
    assert set(listed) == found | {"train_utils.recipes"}


def test_the_config_records_the_rank_that_init_lora_brings(data, reference):
    first = reference("lora", "--rank 2 --lora_alpha 1 --lora_targets feedforward")
    config = config_of(train("lora", data, "out", f"--init_lora {first} --max_train_steps 1"))
    assert (config["rank"], config["lora_alpha"], config["lora_targets"]) == (2, 1, "feedforward")
    assert "- Rank: `2`\n" in Path("out/README.md").read_text()


def test_resuming_never_starts_the_demo(data, reference):
    def resume(folder):
        return run_main("lora", split(f"--output_dir {folder} {RESUME}"), demo("lora"))

    with pytest.raises(TrainingError, match="typo holds no run to resume"):
        resume("typo")
    Path("killed").mkdir()  # Before its first checkpoint.
    for name in ("config.toml", "metrics.jsonl"):
        shutil.copy(reference("lora", "--rank 2") / name, "killed")
    assert_same_bits(resume("killed"), reference("lora", "--rank 2"))


def test_a_run_is_not_resumed_without_its_scripts_own_options(data):
    own_flag = [("    output_dir: str =", "    mean_weight: float = 0.5\n    output_dir: str =")]
    out = run_copy("lora", own_flag, data, "out", "--checkpointing_steps 3")
    with pytest.raises(TrainingError, match="checkpoint-3 is from a script with options that .* lacks: --mean_weight"):
        run_main("lora", split(f"--output_dir out {RESUME}"))
    shutil.rmtree(out / "checkpoint-3")
    with pytest.raises(TrainingError, match="config.toml is from a script with options that .* lacks: --mean_weight"):
        run_main("lora", split(f"--output_dir out {RESUME}"))


def test_resuming_with_a_script_of_another_name_says_so(data, capsys):
    shutil.copy(script_path("lora"), "mine.py")
    succeeded(python("mine.py", *flags_for("lora", data, "out", "--checkpointing_steps 3")))
    run_main("lora", split(f"--output_dir out {RESUME}"))
    assert "trained by mine.py, and train_sdxl_lora.py goes on with its own loss" in capsys.readouterr().err


def test_the_demo_names_the_scripts_defaults_that_it_replaces(capsys):
    @dataclass(frozen=True, kw_only=True)
    class Options(script("lora").Options):
        validation_inference_steps: int = 4
        validation_guidance_scale: float = 1.0

    parse_options(Options, ["--validation_guidance_scale", "2"], defaults=demo("lora"))
    assert "the script's own defaults, it takes --validation_inference_steps 15.\n" in capsys.readouterr().out


def test_unsetting_an_option_in_the_runs_config_counts_as_an_edit(data):
    config = train("lora", data, "out", "--checkpointing_steps 3 --snr_gamma 5") / "config.toml"
    config.write_text(config.read_text().replace("snr_gamma = 5.0", 'snr_gamma = "none"'))
    with pytest.raises(TrainingError, match="you have changed snr_gamma in"):
        run_main("lora", split(f"--output_dir out {RESUME} --max_train_steps 4"))


def test_an_edit_to_the_runs_config_is_used_or_stops_the_resumed_run(data):
    config = train("lora", data, "out", "--checkpointing_steps 3") / "config.toml"
    config.write_text(config.read_text().replace("max_train_steps = 3", "max_train_steps = 4"))
    with pytest.raises(TrainingError, match="you have changed max_train_steps in .* add --config out/config.toml"):
        run_main("lora", split(f"--output_dir out {RESUME}"))
    run_main("lora", split(f"--output_dir out {RESUME} --config out/config.toml"))
    assert metrics("out", "step") == [1, 2, 3, 4]
