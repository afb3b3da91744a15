"""The translator fails closed, its advice works, and what it writes starts."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tomli_w

from train_utils import TrainingError
from train_utils.commands.from_kohya import lycoris, optimizer, verdicts
from train_utils.commands.from_kohya.recipe import FORK_SWITCHES, Recipe
from train_utils.commands.from_kohya.settings import Report
from train_utils.commands.from_kohya.translation import translate
from train_utils.options import parse_options
from train_utils.options.kohya_flags import SWITCHES

from .support import load_data, run_main, script, split, translated
from .test_from_kohya import LORA, TRIAL, config_of, lora_with, refusal
from .test_recipe_forms import EASY, HEADER
from .test_subsets import folder

LYCORIS = f"{LORA} --network_module lycoris.kohya"
FULL = "sdxl_train.py"


def offered_skip(line):
    return re.search(r"--skip [\w ]+$", refusal(line))[0]


def said_of(line, capsys):
    capsys.readouterr()
    config_of(line)
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "place"),
    [
        (f"{LORA} --later_key 512", "--later_key"),
        (f"{LORA} --config_file k.toml", "later_key"),
        (f"{LORA} --dataset_config d.toml", "later_key in subset 1.1"),
        (f"{LORA} --network_args later_key=1", "later_key in --network_args"),
        (f"{LYCORIS} --network_args later_key=1", "later_key in --network_args"),
        ("a.safetensors", "ss_later_key"),
    ],
)
def test_an_unknown_key_stops_it_wherever_it_is_until_it_is_skipped(line, place, capsys):
    Path("k.toml").write_text("[data]\nlater_key = false")
    Path("d.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'a'\nlater_key = 1")
    lora_with(HEADER | {"ss_later_key": "512"})
    assert f"{place}: not known here" in refusal(line) and offered_skip(line) == "--skip later_key"
    assert "recipe's: later_key" in said_of(f"{line} --skip later_key", capsys)
    assert Path("new.toml").read_text().splitlines()[1] == "# Skipped from the recipe: later_key"


@pytest.mark.quick
def test_even_a_flag_of_kohyas_needs_a_reason_to_have_no_effect(monkeypatch):
    monkeypatch.delitem(verdicts.NO_EFFECT, "kohya ignores it for SDXL")
    translate(Recipe({"clip_skip": 2}, LORA), report := Report())
    assert [problem.key for problem in report.problems] == ["clip_skip"]


@pytest.mark.quick
def test_a_keys_name_stays_text():
    Path("k.toml").write_text(tomli_w.dumps({"network_dim": 4, "a\n$(b)": 1}))
    assert offered_skip("k.toml") == "--skip a___b_"
    assert "a" not in config_of("k.toml --skip a___b_")


def as_flag(name):
    return f"--{name}" if name in SWITCHES | FORK_SWITCHES else f"--{name} 3"


ADVICE = {
    **{f"{LORA} {as_flag(name)}": text for name, text in (verdicts.REFUSED | verdicts.REFUSED_IN_DATASETS).items()},
    **{f"{LORA} --flow_model --{name}": text for name, text in verdicts.REFUSED_FOR_FLOW.items()},
    **{
        f"{LYCORIS} --network_args algo=lokr {name}=True": text
        for name, text in (lycoris.REFUSED | lycoris.REFUSED_FOR_LOKR | lycoris.TUCKER).items()
    },
    f"{LORA} --huggingface_repo_id a/b --huggingface_path_in_repo c": "--huggingface_repo_id NAME",
    f"{LORA} --lr_scheduler inverse_sqrt": "--lr_scheduler cosine",
    f"{LORA} --lr_scheduler_type a.Rex --lr_scheduler_args d=0.9": "--lr_scheduler cosine",
}


@pytest.mark.quick
@pytest.mark.parametrize("line", ADVICE)
def test_each_piece_of_advice_gives_a_config(line):
    assert ADVICE[line] in refusal(line)
    advised = " ".join(re.findall(r"--\w+(?: [A-Z]+\b| [\d.]*\d| cosine)?", ADVICE[line])).replace(" N", " 5")
    assert config_of(f"{line} {offered_skip(line)}")
    if "--lr_scheduler inverse" in line:  # The advised flag replaces the refused one.
        assert config_of(f"{line} {advised}")
    else:
        assert config_of(f"{line} {advised} {offered_skip(line)}")


@pytest.mark.quick
@pytest.mark.parametrize("name", optimizer.NEAREST)
def test_the_nearest_optimizer_is_taken(name):
    line = f"{LORA} --learning_rate 1 --optimizer_type {name}"
    assert config_of(f"{line} {re.search(r'--optimizer_type [A-Z].*', refusal(line))[0]}")["learning_rate"] == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("--network_module lycoris.kohya --network_args algo=loha --fp8_base", "fp8_base"),
        ("--network_module lycoris.kohya --network_args dora_wd=True rank_dropout=0.1", "rank_dropout"),
        ("--network_module networks.oft --network_args block_size=4", "network_module block_size"),
        ("--network_module networks.loha --network_args loraplus_lr_ratio=4", "loraplus_lr_ratio"),
        ("--optimizer_type Prodigy --unet_lr 1e-4 --learning_rate 1e-4", "unet_lr learning_rate"),
        ("--optimizer_type a.Mine --learning_rate 1 --optimizer_args d0=1", "optimizer_type d0 learning_rate"),
        ("--optimizer_args betas=2,2", "optimizer_args"),
        ("--optimizer_type LBFGS", "optimizer_type"),
        ("--zero_terminal_snr", "zero_terminal_snr"),
        ("--v_parameterization --v_pred_like_loss 0.1", "v_pred_like_loss"),
        ("--min_timestep 500 --max_timestep 100", "max_timestep"),
        ("--resolution 650", "resolution"),
        ("--caption_dropout_rate 2 --network_dim 5000", "caption_dropout_rate network_dim"),
        ("--sample_at_first --sample_prompts p.txt", "sample_prompts"),
    ],
)
def test_what_a_run_would_refuse_is_refused_with_a_way_on(flags, keys):
    Path("p.txt").write_text("a dog --w wide")
    assert offered_skip(f"{LORA} {flags}") == f"--skip {keys}"
    translated(f"{flags} --skip {keys}")


@pytest.mark.quick
def test_a_headers_refusals_can_be_skipped():
    name = lora_with(HEADER | {"ss_color_aug": "True", "ss_full_fp16": "True", "ss_mixed_precision": "fp16"})
    assert offered_skip(name) == "--skip color_aug"
    assert config_of(f"{name} --skip color_aug")["mixed_precision"] == "fp16"


@pytest.mark.parametrize(
    ("name", "line", "note"),
    [
        ("lora", f"{LORA} --full_fp16 --mixed_precision fp16", "full_fp16 becomes mixed precision in fp16"),
        ("lora", f"{LORA} --full_bf16 --mixed_precision bf16 --optimizer_type Prodigy", "With prodigy, full_bf16"),
        ("lora", f"{LORA} --full_bf16 --optimizer_type LoraEasyCustomOptimizer.came.CAME", "With CAME, full_bf16"),
        ("lora", f"{LORA} --network_module networks.lokr --fused_backward_pass", "kohya ignores it for a LoRA"),
        ("fine_tune", f"{FULL} --fused_backward_pass --gradient_accumulation_steps 2 --fp8_base", "a plain step"),
    ],
)
def test_a_memory_setting_becomes_our_nearest_and_the_run_starts(name, line, note, data, capsys):
    shutil.copytree(data, "img/1_toy")
    assert note in said_of(f"{line} --train_data_dir img --caption_extension .txt --output_dir o", capsys)
    assert list(run_main(name, split(f"--config new.toml {TRIAL} --max_train_steps 1")).glob("*.safetensors"))


@pytest.mark.quick
def test_a_lora_is_never_fused_and_ranks_by_block_need_block_dims():
    ranks = ",".join(["2"] * 23)
    plain = config_of(LORA)
    assert config_of(f"{LORA} --fused_backward_pass") == plain
    assert config_of(f"{LORA} --network_args conv_block_dims={ranks} block_alphas={ranks}") == plain
    assert config_of(f"{LORA} --network_args block_alphas={ranks} mid_lr_weight=1")["alpha_pattern"]


@pytest.mark.quick
@pytest.mark.parametrize(("name", "decay"), [("AdamWScheduleFree", 0), ("AdamW", 0.01), ("Lion", 0)])
def test_a_whole_models_text_encoders_get_the_optimizers_own_decay(name, decay):
    assert translated(f"--train_text_encoder --optimizer_type {name}", FULL).adam_weight_decay_text_encoder == decay


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["loha", "lokr"])
def test_kohyas_own_loha_and_lokr_lie_where_its_lora_does(kind):
    for arguments in ("", "--network_args conv_dim=2"):
        expected = config_of(f"{LORA} {arguments}") | {"adapter_type": kind}
        assert config_of(f"{LORA} --network_module networks.{kind} {arguments}") == expected


@pytest.mark.quick
def test_the_flag_chooses_between_two_batch_sizes():
    datasets = [{"batch_size": size, "subsets": [{"image_dir": f"a{size}"}]} for size in (2, 4)]
    Path("d.toml").write_text(tomli_w.dumps({"datasets": datasets}))
    assert "choose it with --train_batch_size" in refusal(f"{LORA} --dataset_config d.toml")
    assert config_of(f"{LORA} --dataset_config d.toml --train_batch_size 3")["train_batch_size"] == 3


@pytest.mark.quick
def test_a_metadata_files_buckets_count_without_enable_bucket():
    entries = {
        name: {"caption": "a", "train_resolution": size} for name, size in (("0", [768, 1344]), ("1", [960] * 2))
    }
    Path("m.json").write_text(json.dumps(entries))
    line = "--train_data_dir img --in_json m.json --resolution 1024"
    opts = translated(line)
    assert (opts.no_buckets, opts.min_bucket_reso, opts.max_bucket_reso) == (False, 768, 1344)
    assert translated(f"{line} --skip train_resolution").no_buckets


@pytest.mark.quick
@pytest.mark.parametrize("name", ["m.json", "m.jsonl"])
@pytest.mark.parametrize(
    ("flags", "several"), [("", ("one",)), ("--enable_wildcard", ("one, red", "two, red"))], ids=["first", "random"]
)
def test_a_metadata_files_captions_are_kohyas(name, flags, several):
    folder("img", 3, caption="")
    captions = {"0.png": "a toy", "1.png": None, "2.png": "one\ntwo"}
    entries = {file: {"caption": caption, "tags": "red"} for file, caption in captions.items()}
    lines = [json.dumps({"image_path": file, **entry}) for file, entry in entries.items()]
    Path(name).write_text("\n".join(lines) if name.endswith("l") else json.dumps(entries))
    config_of(f"{LORA} --train_data_dir img --in_json {name} --resolution 64 {flags}")
    examples = load_data("img", "--config new.toml").examples
    assert [example.captions for example in examples] == [("a toy, red",), ("red",), several]


@pytest.mark.quick
def test_a_script_points_easy_training_scripts_file_to_the_translator():
    Path("e.toml").write_text(EASY)
    with pytest.raises(TrainingError, match=f"{LORA} --config_file e.toml"):
        parse_options(script("lora").Options, ["--config", "e.toml"])


@pytest.mark.quick
def test_an_optimizers_required_argument():
    line = f"{LORA} --optimizer_type Ranger21 --optimizer_args weight_decay=0.1"
    assert "num_iterations" in refusal(line)
    assert config_of(f"{line} num_iterations=100")["optimizer_args"] == ["weight_decay=0.1", "num_iterations=100"]


@pytest.mark.quick
def test_only_a_lora_weights_its_regularization_images():
    flags = "--train_data_dir a --reg_data_dir b --prior_loss_weight 0.5"
    assert [translated(flags, name).subsets[1].own.loss_weight for name in (LORA, FULL)] == [0.5, 1]
