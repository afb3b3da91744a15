"""Every flag that is given has an effect, or says why not; and limits are refused at once."""

import csv
import os
import re
import sys
from pathlib import Path

import pytest

from train_utils import TrainingError
from train_utils.options import parse_options
from train_utils.options.diffusers_flags import FLAGS
from train_utils.options.effects import check_effects
from train_utils.options.kohya_flags import translator_hint
from train_utils.options.parser import _known_words, to_toml
from train_utils.options.specs import specs_of
from train_utils.options.suggestions import SAME_MEANING, hint_for

from .support import (
    AS_A_REAL_MODEL,
    ROOT,
    SCRIPTS,
    diffusers_flags,
    load_data,
    metrics,
    only_posix,
    script,
    split,
    train,
)

pytestmark = pytest.mark.quick


def parsed(line, name="lora"):
    return parse_options(script(name).Options, split(line))


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_abbreviation_that_diffusers_takes_means_the_same_here(name):
    theirs = {row["flag"] for row in diffusers_flags() if row["script"] == f"{SCRIPTS[name]}.py"}
    assert {flag[2:] for flag in theirs} == FLAGS[f"{SCRIPTS[name]}.py"]
    specs, count = specs_of(script(name).Options), 0
    for flag in theirs:
        for prefix in (flag[:end] for end in range(3, len(flag))):
            if sum(other.startswith(prefix) for other in [*theirs, "--help"]) == 1 and prefix[2:] not in specs:
                count += 1
                assert list(_known_words([prefix, f"{prefix}=1"], specs, [])) == [flag, f"{flag}=1"]
    assert count > 250
    assert parsed("--gradient_accumulation 4", name).gradient_accumulation_steps == 4


def test_all_mistakes_come_in_one_message():
    Path("a.toml").write_text("rnak = 1\nseed = -1\n[network]\nnetwork_dim = 8\n")
    line = "--config a.toml --unet_lr 1 --enable_bucket --rank x –seed 1 --instance_prompt a dog --lr_ 1 --max_t 1"
    with pytest.raises(TrainingError) as error:
        parsed(line)
    heading, *problems, pointer = str(error.value).split("\n  ")
    expected = [  # Each mistake, and then what helps with it.
        "--unet_lr.*--learning_rate",
        "--enable_bucket.*on by default",
        "–seed.*--seed",
        "--lr_.*--learning_rate",
        "--max_t.*--max_train_samples.*--max_train_steps",
        "'dog'.*quotes",
        "--rank.*whole number.*'x'",
        "a.toml.*rnak.*--rank",
        "a.toml.*--seed.*at least 0.*-1",
        r"a.toml.*\[network\].*table",
        "a.toml.*network_dim.*--rank",
    ]
    assert [line for line, pattern in zip(problems, expected, strict=True) if not re.search(pattern, line)] == []
    assert "11" in heading and pointer == translator_hint("--config_file a.toml")


def test_none_of_kohyas_flags_gets_a_guess():
    with (ROOT / "tests" / "data" / "kohya_flags.tsv").open() as file:
        flags = [row["flag"][2:] for row in csv.DictReader(file, delimiter="\t")]
    guesses = {
        (flag, hint)
        for specs in (specs_of(script(name).Options) for name in SCRIPTS)
        for flag in flags
        if flag not in specs and "did you mean" in (hint := hint_for(flag, specs))
    }
    assert guesses == {("resume", "did you mean --resume_from_checkpoint?")}
    options = specs_of(script("dreambooth").Options)
    assert SAME_MEANING.keys() <= options.keys()
    assert hint_for("reg_data_dir", options) == "here it is --class_data_dir"
    assert hint_for("save_every_n_steps", options) == "here it is --checkpointing_steps"
    assert hint_for("reg_data_dir", specs_of(script("lora").Options)) == hint_for("adam_beta3", options) == "see --help"
    assert (
        hint_for("train-data-dir", options) == hint_for("trian_data_dir", options) == "did you mean --train_data_dir?"
    )


def test_a_flag_that_is_given_twice(capsys):
    with pytest.raises(TrainingError, match="--train_data_dir is given as both a and b"):
        parsed("--train_data_dir a --train_data_dir b")
    assert parsed("--rank 2 --rank 8 --hub_token a --hub_token hf_secret --seed 1 --seed 1").rank == 8
    of_rank, of_token = capsys.readouterr().out.splitlines()
    assert re.search("--rank.*more than once.*8", of_rank) and "--hub_token" in of_token and "hf_secret" not in of_token


@pytest.mark.parametrize(
    ("name", "idle", "context", "cure"),
    [
        ("dreambooth", "--class_data_dir a", "", "--with_prior_preservation --class_prompt a"),
        ("dreambooth", "--rank 4", "--train_full_unet", "--train_full_unet false"),
        ("lora", "--use_8bit_adam", "--optimizer prodigy", "--optimizer adamw"),
        ("lora", "--text_encoder_lr 1", "--optimizer prodigy --train_text_encoder", "--optimizer adamw"),
        ("lora", "--new_token_lr 1", "--optimizer prodigy --new_tokens x", "--optimizer adamw"),
        ("lora", "--prodigy_beta3 0.9", "", "--optimizer prodigy"),
        ("lora", "--adam_beta1 0.8", "--optimizer adafactor", "--optimizer adamw"),
        ("lora", "--lr_warmup_steps 500", "", "--lr_scheduler cosine"),
        ("lora", "--lr_num_cycles 2", "--lr_scheduler cosine", "--lr_scheduler cosine_with_restarts"),
        ("lora", "--lr_power 2", "", "--lr_scheduler polynomial"),
        ("lora", "--ema_decay 0.9999", "", "--use_ema"),
        ("lora", "--bucket_step 32", "--no_buckets", "--no_buckets false"),
        ("lora", "--checkpoints_total_limit 1", "--checkpointing_steps 0", "--checkpointing_steps 1"),
        ("lora", "--hub_model_id a/b", "", "--push_to_hub"),
        ("lora", "--logging_dir a", "--report_to wandb", "--report_to all"),
        ("fine_tune", "--timestep_bias_strategy later", "", "--timestep_bias_multiplier 2"),
        ("fine_tune", "--timestep_bias_begin 9", "", "--timestep_bias_strategy range --timestep_bias_multiplier 2"),
        ("controlnet", "--conditioning_image_column a", "--conditioning_data_dir b", "--conditioning_data_dir ''"),
    ],
)
def test_a_flag_without_effect_says_why(name, idle, context, cure, capsys):
    check_effects(parsed(f"{idle} {context}", name))
    assert re.fullmatch(f"warning: {idle.split()[0]} has no effect .+\n", capsys.readouterr().err)
    check_effects(parsed(f"{idle} {context} {cure}", name))
    assert capsys.readouterr().err == ""


def test_flags_that_the_data_or_model_leave_idle_say_why(data, capsys):
    load_data(data, "--validation_steps 5 --revision main --model_config pocket --num_train_epochs 30")
    assert re.findall(r"--(\w+) has no effect", capsys.readouterr().err) == [
        "model_config",
        "revision",
        "validation_steps",
    ]


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_runs_own_config_brings_no_warnings(name, capsys):
    Path("config.toml").write_text(to_toml(parsed("", name)))
    check_effects(opts := parsed("--config config.toml", name))
    assert vars(opts)["_given_names"] <= {"edited_image_column"} and capsys.readouterr().err == ""


def test_prodigy_with_8bit_adam_stays_prodigy():
    assert parsed("--optimizer prodigy --use_8bit_adam").optimizer == "prodigy"


@pytest.mark.parametrize(
    ("extra", "limit"),
    [
        ("--rank 100000", "4,096"),
        ("--repeats 1000000000", "100,000"),
        ("--gradient_accumulation_steps 1000000", "4,096"),
        ("--train_batch_size 1000000", "1,024"),
        ("--train_batch_size 1000 --gradient_accumulation_steps 1000", "65,536"),
        ("--dataloader_num_workers 1000000", "256"),
        ("--num_class_images 1000000", "100,000"),
        ("--num_validation_images 1000000", "256"),
        ("--resolution 100000", "8,192"),
        ("--max_token_length 100000", "900"),
        (f"--max_train_steps {10**400}", "1,000,000,000"),
    ],
    ids=lambda value: value[:40],
)
def test_past_a_limit_the_refusal_states_it(extra, limit, data):
    with pytest.raises(TrainingError, match=f"(at most|the limit is) {limit}"):
        load_data(data, extra, "dreambooth")


def test_a_deep_folder_and_an_endless_epoch_are_refused(data):
    Path("deep", *["d"] * 70).mkdir(parents=True)
    with pytest.raises(TrainingError, match="deep.d is more than 64 folders deep"):
        load_data(Path("deep"))
    Path("set/999_toy").mkdir(parents=True)
    Path("set/999_toy/a.png").write_bytes((data / "p0.png").read_bytes())
    with pytest.raises(TrainingError, match="99,900,000 samples, and the limit is 20,000,000"):
        load_data(Path("set"), "--repeats 100000")


def test_a_huge_seed_and_lokrs_huge_rank_train(data):
    out = train("lora", data, "out", f"--seed {2**64} --adapter_type lokr --rank 100000", validate=True)
    assert metrics(out, "step") == [1, 2, 3] and (out / "validation" / "step-000003-p0-0.png").exists()


@only_posix
@pytest.mark.parametrize(
    "flag", ["--output_dir", "--train_data_dir", "--config", "--init_lora", "--encoding_cache_dir"]
)
def test_a_path_that_cannot_be_followed_is_named(flag, data):
    Path("loop").symlink_to("loop")
    paths = {"loop": "levels of symbolic links", "~nobody-at-all/x": "no such home", "x" * 300: "too long"}
    if sys.platform == "linux" and flag != "--config":
        paths[os.fsdecode(b"caf\xe9")] = "is not UTF-8"
    for path, cause in paths.items():
        with pytest.raises(TrainingError, match=f"{flag} .*{cause}"):
            train("lora", data, "out", f"{flag} {path}")


@pytest.mark.parametrize(
    ("caption", "words", "ending"),
    [("a zorb2 and a zorb", "zorb zorb2", 4), ("Zorb on red", "zorb", 2), ("a <Toy>", "<Toy>", 2)],
)
def test_every_vector_of_a_new_token_is_in_the_captions(caption, words, ending, data):
    tokenizers = load_data(data).tokenizers
    known = len(tokenizers.pair[0])
    tokenizers.add_words(words.split(), "red toy")
    for ids in tokenizers.ids(caption):
        assert sorted(each for each in ids if each >= known) == list(range(known, known + ending))


def test_a_new_token_past_the_cut_or_under_anothers_name_is_named(data):
    Path("set").mkdir()
    Path("set/a.png").write_bytes((data / "p0.png").read_bytes())
    Path("set/a.txt").write_text("toy " * 74 + "zorb")
    found = load_data(Path("set"), f"{AS_A_REAL_MODEL} --max_token_length 75")
    found.base.add_tokens(["zorb"], "red toy")
    with pytest.raises(TrainingError, match="--new_tokens zorb: every caption has it past the cut at 75"):
        found.encode()
    for word in ("Zorb", "zorb_1"):
        with pytest.raises(TrainingError, match=f"'{word}' must be one word that the model does not know yet"):
            found.base.add_tokens([word], "red toy")
