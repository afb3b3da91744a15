"""The translator of kohya's commands. test_kohya_values.py checks the maths of what it writes."""

import csv
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file, save_file

from train_utils import TrainingError
from train_utils.commands.from_kohya.main import main
from train_utils.commands.from_kohya.verdicts import NO_EFFECT, REFUSED, REFUSED_IN_DATASETS
from train_utils.options import kohya_flags, parse_options

from .support import ROOT, SCRIPTS, load_data, metrics, run_main, script, split, train, translated, weights
from .test_subsets import folder

DATA = ROOT / "tests" / "data"
RECIPES = tomllib.loads((DATA / "kohya_recipes.toml").read_text())
FLAGS = {
    row["flag"][2:]: row for row in csv.DictReader((DATA / "kohya_flags.tsv").read_text().splitlines(), delimiter="\t")
}
LORA = "sdxl_train_network.py"
TRIAL = (
    "--pretrained_model_name_or_path pocket --device cpu --max_train_steps 2 --report_to none --checkpointing_steps 0"
)


def config_of(line):
    Path("new.toml").unlink(missing_ok=True)
    main(["new.toml", *split(line)])
    return tomllib.loads(Path("new.toml").read_text())


def refusal(line):
    Path("new.toml").unlink(missing_ok=True)
    with pytest.raises(TrainingError) as error:
        config_of(line)
    assert not Path("new.toml").exists()
    return " ".join(str(error.value).split())


@pytest.mark.quick
def test_kohyas_defaults_are_spelt_out():
    assert config_of(f"{LORA} --resolution 1024") == {
        **{"mixed_precision": "no", "resolution": 1024, "no_buckets": True, "center_crop": True, "pad_buckets": True},
        **{"caption_extension": ".caption", "caption_lines": "first", "tokenize_like_comfyui": True},
        **{
            "max_token_length": 75,
            "keep_backslashes": True,
            "folder_repeats": "subfolders",
            "mask_like_files": "train",
        },
        **{"rank": 4, "lora_alpha": 1, "adapter_init": "kohya", "lora_targets": "feedforward"},
        **{"train_text_encoder": True, "learning_rate": 2e-6, "text_encoder_lr": 2e-6, "max_grad_norm": 1},
        **{"optimizer": "adamw", "lr_scheduler": "constant", "lr_warmup_steps": 0, "max_train_steps": 1600},
        **{"train_batch_size": 1, "gradient_accumulation_steps": 1},
    }


@pytest.mark.parametrize("name", RECIPES)
def test_a_published_recipe_trains_without_an_idle_option(name, data, capsys):
    shutil.copytree(data, "img/2_toy")
    Path("kohya.toml").write_text(tomli_w.dumps(RECIPES[name]))
    config_of(f"{LORA} --config_file kohya.toml --train_data_dir img --output_dir out --output_name toy")
    out = run_main("lora", split(f"--config new.toml {TRIAL} --max_train_steps 3"))
    assert out == Path("out/toy-pocket") and "has no effect" not in capsys.readouterr().err
    tensors = load_file(out / "pytorch_lora_weights_kohya.safetensors")
    assert any("lora_te2" in key for key in tensors) != RECIPES[name].get("network_train_unet_only", False)
    starts_at_zero = [t for key, t in tensors.items() if key.endswith(("lora_up.weight", "hada_w2_a", "lokr_w2"))]
    assert sum(tensor.any().item() for tensor in starts_at_zero) > 0.9 * len(starts_at_zero) > 0
    assert all(0 < loss < 2 for loss in metrics(out, "loss"))


def test_the_flag_table_is_kohyas():
    assert FLAGS.keys() == kohya_flags.FLAGS
    assert {name for name, row in FLAGS.items() if row["takes"] == "nothing"} == kohya_flags.SWITCHES
    assert {name: row["default"] for name, row in FLAGS.items() if row["default"]} == kohya_flags.DEFAULTS


CONTEXTS = {  # What kohya needs beside a flag before it counts.
    "--enable_bucket --resolution 512": "min_bucket_reso max_bucket_reso bucket_reso_steps bucket_no_upscale",
    "--shuffle_caption": "keep_tokens",
    "--train_data_dir img": "reg_data_dir in_json",
    "--train_data_dir img --in_json a.json": "dataset_repeats",
    "--train_data_dir img --reg_data_dir reg": "prior_loss_weight",
    "--train_data_dir img --masked_loss": "conditioning_data_dir",
    "--train_data_dir img --conditioning_data_dir masks": "masked_loss",
    "--huggingface_repo_id a/b": "huggingface_repo_visibility huggingface_path_in_repo",
    "--noise_offset 0.1 --ip_noise_gamma 0.1 --multires_noise_iterations 2": "noise_offset_random_strength "
    "adaptive_noise_scale ip_noise_gamma_random_strength multires_noise_discount",
    "--v_parameterization": "zero_terminal_snr scale_v_pred_loss_like_noise_pred",
    "--loss_type huber --huber_schedule exponential": "huber_c huber_scale",
    "--loss_type huber": "huber_schedule",
    "--sample_prompts p.txt": "sample_at_first sample_every_n_steps sample_every_n_epochs",
    "--sample_at_first": "sample_prompts",
    "--sample_at_first --sample_prompts p.txt": "sample_sampler",
    "--max_train_epochs 9": "save_n_epoch_ratio",
    "--network_weights u.safetensors": "dim_from_weights",
    "--validation_split 0.1": "validate_every_n_steps validate_every_n_epochs",
    "--lr_scheduler cosine_with_restarts": "lr_scheduler_num_cycles",
    "--lr_scheduler polynomial": "lr_scheduler_power",
    "--lr_scheduler cosine_with_min_lr": "lr_scheduler_min_lr_ratio",
    "--lr_scheduler_args T_max=5 --lr_scheduler_type CosineAnnealingLR": "lr_scheduler_args",
    "--train_text_encoder": "learning_rate_te1 learning_rate_te2",
}
VALUES = {
    **{"resolution": "768", "min_bucket_reso": "320", "max_bucket_reso": "640", "bucket_reso_steps": "32"},
    **{"optimizer_type": "Lion", "optimizer_args": "eps=1e-6", "lr_scheduler": "cosine", "network_args": "conv_dim=2"},
    **{"lr_scheduler_args": "T_max=9", "network_module": "lycoris.kohya", "sample_prompts": "p.txt"},
    **{"huggingface_repo_visibility": "public", "block_lr": "1," * 22 + "2", "dataset_config": "d.toml"},
    **{"config_file": "c.toml", "huber_schedule": "constant", "mixed_precision": "bf16"},
    **dict.fromkeys(("caption_dropout_rate", "caption_tag_dropout_rate", "multires_noise_discount"), "0.5"),
    **dict.fromkeys(("validation_split", "network_dropout", "lr_scheduler_min_lr_ratio"), "0.5"),
}
# Each counts only beside one that is refused.
ONLY_BESIDE_A_REFUSED_ONE = {"lr_decay_steps", "lr_scheduler_timescale"}


def test_every_flag_changes_the_config_or_has_no_effect_or_is_refused(capsys):
    Path("p.txt").write_text("a dog")
    Path("c.toml").write_text("network_dim = 9")
    save_file({"lora_unet_x.alpha": torch.ones(())}, "u.safetensors")
    Path("d.toml").write_text("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'a'")
    idle, refused = set(), set()
    for name, row in FLAGS.items():
        context = next((flags for flags, names in CONTEXTS.items() if name in names.split()), "")
        is_for_a_lora = "lora" in row["scripts"] and name != "fused_backward_pass"  # A LoRA's script ignores that.
        line = f"{LORA if is_for_a_lora else 'sdxl_train.py'} {context}"
        value = VALUES.get(
            name, {"nothing": "", "value": "3", "values": "3"}.get(row["takes"], row["takes"].split("|")[-1])
        )
        before = config_of(line)
        capsys.readouterr()
        try:
            is_same = config_of(f"{line} --{name} {value}") == before
        except TrainingError as error:
            assert re.search(rf"--{name}: .*not supported; \w", " ".join(str(error).split()))
            refused.add(name)
            continue
        said = capsys.readouterr().out
        if is_same and "--dry_run" not in said:
            assert f"--{name}" in said.split("No effect on the trained weights")[1], name
            idle.add(name)
    assert idle == (FLAGS.keys() & " ".join(NO_EFFECT.values()).split()) | ONLY_BESIDE_A_REFUSED_ONE
    others = {"caption_separator", "lr_scheduler_type", "huggingface_path_in_repo"}
    assert refused == (FLAGS.keys() & {*REFUSED, *REFUSED_IN_DATASETS}) | others


def test_all_problems_come_in_one_message():
    line = f"{LORA} --netwrok_dim 8 --color_aug --network_alpha x --network_module networks.oft"
    line += " --lr_scheduler inverse_sqrt"
    message = refusal(f"{line} --optimizer_args decay=1 --caption_dropout_rate 2 --output_name my lora")
    assert "these 8 problems" in message
    for part in ("did you mean network_dim", "--color_aug: not supported; a copy", "takes a number, not 'x'"):
        assert part in message
    for part in ("networks.oft is not", "inverse_sqrt is not", "AdamW has no decay", "at most 1", "put quotes"):
        assert part in message


def test_a_command_as_the_gui_prints_it_on_windows(capsys):
    Path("gui.toml").write_bytes(
        b'\xef\xbb\xbfepoch = 10\r\nvae = ""\r\nhuggingface_token = "hf_secret"\r\n[train]\r\nmax_train_steps = 5\r\n'
        b'network_dim = 8\r\ntext_encoder_lr = [1e-5, 1e-5]\r\noutput_dir = "D:/my loras/"\r\noutput_name = "toy"\r\n'
        b"color_aug = false\r\nnetwork_args = []\r\nlr_scheduler_args = []\r\nmax_token_length = 75\r\n"
    )
    line = r"D:\k\accelerate.EXE launch --dynamo_backend no --mixed_precision fp16 --num_processes 1 ^"
    main(["new.toml", line + r' "D:\kohya ss\sdxl_train_network.py" --config_file gui.toml --network_d' + "im=16"])
    config, said = tomllib.loads(Path("new.toml").read_text()), capsys.readouterr().out
    expected = {"rank": 16, "max_train_steps": 5, "text_encoder_lr": 1e-5, "output_dir": "D:/my loras/toy"}
    assert config.items() >= {**expected, "mixed_precision": "no"}.items()
    assert "epoch: kohya's script ignores" in said and "hf_secret" not in said + Path("new.toml").read_text()
    assert "\n  python -m train_sdxl_lora --config new.toml --pretrained_model_name_or_path " in said


def test_several_processes_keep_their_launcher_and_kohyas_warmup(capsys):
    launch = "accelerate launch --multi_gpu --num_processes 2 --config_file acc.yaml"
    config = config_of(f"{launch} --num_cpu_threads_per_process 1 {LORA} --lr_scheduler cosine --lr_warmup_steps 100")
    assert config["lr_warmup_steps"] == 50 and f"  {launch} -m train_sdxl_lora --config" in capsys.readouterr().out


def test_an_existing_file_is_not_replaced():
    Path("kohya.toml").write_text("network_dim = 8")
    with pytest.raises(TrainingError, match="exists already"):
        main(["kohya.toml", LORA, "--config_file", "kohya.toml"])
    assert Path("kohya.toml").read_text() == "network_dim = 8"


DATASETS = """
[general]
shuffle_caption = true
caption_extension = '.txt'
keep_tokens = 1

[[datasets]]
resolution = 1024
batch_size = 4
enable_bucket = true
max_bucket_reso = 2048
  [[datasets.subsets]]
  image_dir = 'a'
  class_tokens = 'sks dog'
  num_repeats = 10
  flip_aug = true
  [[datasets.subsets]]
  image_dir = 'reg'
  is_reg = true
  class_tokens = 'dog'

[[datasets]]
resolution = [768, 512]
batch_size = 4
  [[datasets.subsets]]
  image_dir = 'b'
  shuffle_caption = false
"""


def test_a_dataset_config_inherits_as_in_kohya_and_trains():
    Path("d.toml").write_text(DATASETS)
    opts = translated(
        "--dataset_config d.toml --resolution 512 --caption_prefix p --prior_loss_weight 0.5 --output_dir o"
    )
    names = "train_data_dir repeats instance_prompt image_size no_buckets random_flip shuffle_caption keep_tokens"
    names += " caption_prefix"
    assert [tuple(getattr(own, name) for name in names.split()) for own in opts.by_subset()[1:]] == [
        ("a", 10, "sks dog", (1024, 1024), False, True, True, 1, "p"),
        ("reg", 1, "dog", (1024, 1024), False, False, True, 1, "p"),
        ("b", 1, "", (768, 512), True, False, False, 0, "p"),
    ]
    assert opts.train_batch_size == 4 and [subset.own.loss_weight for subset in opts.subsets] == [1, 0.5, 1]
    folder("a"), folder("a/old"), folder("reg", caption=""), folder("b")
    out = run_main("lora", split(f"--config translated-0.toml {TRIAL} --debug_loss --max_train_steps 11"))
    assert set(re.findall(r"loss_for_(\w+)/\d\.png", (out / "metrics.jsonl").read_text())) == {"a", "reg", "b"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch_size = 4\nenable", "batch_size = 2\nenable", "differ in their train_batch_size"),
        ("flip_aug", "color_aug", "color_aug in subset 1.1: not supported"),
        ("num_repeats", "repeats", "repeats in subset 1.1: not known here"),
        ("image_dir = 'b'", "", "image_dir in subset 2.1: it is needed"),
        ("[general]", "", "keep_tokens: it lies outside [general] and [[datasets]] in d.toml"),
        ("'a'", '"C:\\Users"', "single quotes"),
    ],
)
def test_a_mistake_in_a_dataset_config_is_named(old, new, message):
    Path("d.toml").write_text(DATASETS.replace(old, new))
    assert message in refusal(f"{LORA} --dataset_config d.toml")


def test_folders_that_kohya_reads_differently_are_listed():
    folder("img/10_a dog")
    assert config_of(f"{LORA} --train_data_dir img")["train_data_dir"] == "img"
    folder("img/notes"), folder("img/1000_b"), folder("img/0_c")
    assert config_of(f"{LORA} --train_data_dir img")["subsets"] == [
        {"train_data_dir": str(Path("img", name)), "repeats": repeats, "instance_prompt": caption, "recursive": False}
        for name, repeats, caption in (("1000_b", 1000, "b"), ("10_a dog", 10, "a dog"))
    ]


@pytest.mark.quick
def test_translated_data_is_read_as_kohya_reads_it():
    for name in ("1_front", "2_side", "3_back"):
        folder(f"img/{name}", 1, caption="")
    shutil.copy("img/1_front/0.png", "img/1_front/0_mask.png")
    config_of(f"{LORA} --train_data_dir img --resolution 64")
    seen = [(example.name, example.repeats) for example in load_data("img", "--config new.toml").examples]
    assert sorted(seen) == [("1_front/0.png", 1), ("1_front/0_mask.png", 1), ("2_side/0.png", 2), ("3_back/0.png", 3)]


@pytest.mark.parametrize(
    ("flags", "name"), [("", "fine_tune"), ("--train_text_encoder --learning_rate_te1 0", "dreambooth")]
)
def test_a_full_fine_tune_trains(flags, name, data, capsys):
    shutil.copytree(data, "img/1_toy")
    rates = ",".join(["1e-3"] * 22 + ["0"])
    config_of(f"sdxl_train.py --train_data_dir img --caption_extension txt --output_dir o --block_lr {rates} {flags}")
    assert f"-m {SCRIPTS[name]} " in capsys.readouterr().out
    out, base = run_main(name, split(f"--config new.toml {TRIAL}")), ROOT / "train_utils/pocket/model"
    before, after = weights(base), weights(out)
    unchanged = {key.rpartition(".")[0] for key in after if torch.equal(after[key], before[key].float())}
    assert unchanged == {"conv_norm_out", "conv_out"} and len(list(out.glob("*.safetensors"))) == 1


def lora_with(header):
    save_file({f"lora_{part}_x.alpha": torch.ones(()) for part in ("unet", "te1")}, "a.safetensors", header)
    return "a.safetensors"


def test_a_header_that_kohya_wrote_gives_the_config_of_its_command():
    """The stored header lacks only times, hashes and tag counts, and has a shorter model name."""
    recorded = json.loads((DATA / "kohya_header.json").read_text())
    expected = config_of(f"{LORA} {recorded['flags']}")
    assert config_of(lora_with(recorded["header"])) == expected
    assert config_of("a.safetensors --network_dim 4 --train_data_dir img") == expected | {
        "rank": 4,
        "train_data_dir": "img",
    }


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--save_every_n_epochs 2 --save_precision float", {"snapshot_epochs": 2, "save_precision": "fp32"}),
        ("--save_every_n_steps 50", {"snapshot_steps": 50, "checkpointing_steps": 50}),
        ("--save_n_epoch_ratio 3 --max_train_epochs 10", {"snapshot_epochs": 3}),
        ("--sample_at_first --sample_prompts p.txt --sample_sampler k_euler_a", {"validation_sampler": "euler_a"}),
        ("--sample_at_first --sample_prompts p.txt", {"validation_sampler": "ddim", "validation_guidance_scale": 7.5}),
    ],
)
def test_saving_and_sampling(flags, expected):
    Path("p.txt").write_text("a dog")
    assert config_of(f"{LORA} {flags}").items() >= expected.items()


@pytest.mark.quick
@pytest.mark.parametrize("flag", ["learning_rate", "unet_lr", "text_encoder_lr"])
def test_a_decimal_comma_is_no_list(flag):
    assert f"--{flag}: takes a number, not '1,5e-4'" in refusal(f"{LORA} --{flag} 1,5e-4")


@pytest.mark.quick
def test_a_continued_lora_trains_what_kohya_would_or_is_refused():
    both = f"{LORA} --network_weights {lora_with({'ss_network_dim': '8', 'ss_network_alpha': '4.0'})} --network_dim 8"
    assert config_of(f"{both} --network_alpha 4")["train_text_encoder"]
    assert "it has --network_alpha 4.0 and no conv_dim" in refusal(f"{both} --network_args conv_dim=4")
    assert "adapts the text encoders" in refusal(f"{both} --network_alpha 4 --network_train_unet_only")
    save_file({"lora_unet_x.alpha": torch.ones(())}, "u.safetensors")
    assert not config_of(f"{LORA} --network_weights u.safetensors --dim_from_weights")["train_text_encoder"]
    assert config_of(f"{LORA} --network_weights u.safetensors")["train_text_encoder"]


@pytest.mark.quick
def test_a_folder_counts_once_in_a_dataset():
    subsets = [{"image_dir": "a", "num_repeats": count} for count in (4, 10)]
    Path("d.toml").write_text(tomli_w.dumps({"datasets": [{"subsets": subsets}, {"subsets": subsets[1:]}]}))
    assert [own["repeats"] for own in config_of(f"{LORA} --dataset_config d.toml")["subsets"]] == [4, 10]


@pytest.mark.quick
@pytest.mark.parametrize("launcher", ["accelerate launch --multi_gpu --gpu_ids 0,1", "torchrun --nproc_per_node 2"])
def test_the_processes_are_counted_however_they_are_given(launcher, capsys):
    assert config_of(f"{launcher} {LORA} --lr_scheduler cosine --lr_warmup_steps 100")["lr_warmup_steps"] == 50
    assert "nproc" not in capsys.readouterr().out.split("Train with")[1]


@pytest.mark.quick
def test_a_windows_path_that_reads_as_escapes_is_named():
    Path("k.toml").write_text('[data]\ntrain_data_dir = "D:\\train\\new"')
    assert "put Windows paths in 'single quotes'" in refusal(f"{LORA} --config_file k.toml")


def test_a_header_stays_text(capsys):
    header = json.loads((DATA / "kohya_header.json").read_text())["header"]
    name = 'x"\npush_to_hub = true\n$(boom)'
    config = config_of(
        lora_with(header | {"ss_caption_prefix": name, "ss_output_name": "../../up", "ss_num_epochs": "\x1b[2J"})
    )
    assert config["caption_prefix"] == name and config["output_dir"] == "up"
    said = capsys.readouterr().out
    assert "push_to_hub" not in config and "\x1b" not in said and "boom" not in shlex.split(said.split("with:")[-1])
    assert "has a control character" in refusal(lora_with(header | {"ss_sd_model_name": name}))
    assert "classes come from" in refusal(lora_with(header | {"ss_optimizer": "os.system"}))
    assert "damaged" in refusal(lora_with(header | {"ss_datasets": "[{"}))
    assert "not on SDXL" in refusal(lora_with(header | {"ss_base_model_version": "flux1"}))
    assert "does not record" in refusal(lora_with({"ss_network_dim": "4"}))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "file", "arguments"),
    [
        ("--network_dim 8", "", "YOUR_KOHYA_FLAGS"),
        ("--config_file k.toml", "", "YOUR_KOHYA_FLAGS"),
        ("--config k.toml", "[a]\nunet_lr = 1", "--config_file k.toml"),
        ("--config k.toml", DATASETS, "--dataset_config k.toml"),
        ("--dataset_config k.toml", "", "--dataset_config k.toml"),
    ],
)
def test_a_script_points_to_the_translator(line, file, arguments):
    Path("k.toml").write_text(file)
    with pytest.raises(TrainingError, match=f"python -m train_utils.from_kohya mine.toml {LORA} {arguments}"):
        parse_options(script("lora").Options, line.split())


@pytest.mark.parametrize("name", SCRIPTS)
def test_help_starts_with_the_flags_that_most_runs_need(name, capsys):
    with pytest.raises(SystemExit):
        parse_options(script(name).Options, ["--help"])
    first = capsys.readouterr().out.split("What most runs need:\n")[1].split("\n\n")[0]
    assert "--train_data_dir" in first and "--learning_rate" in first and "--adam_epsilon" not in first


def test_patterns_choose_layers_ranks_and_alphas_in_the_exported_file(data):
    flags = r"--target_pattern 'mid_block.*to_[qk]$' 'mid_block.resnets.0.conv' '^text_encoder_2.*0.mlp.fc1' --rank 4"
    flags += " --exclude_pattern attn2 conv2 --rank_pattern to_k=2 --alpha_pattern fc1=3 --lora_alpha 2 --conv_rank 1"
    tensors = load_file(
        train("lora", data, "out", f"{flags} --train_text_encoder") / "pytorch_lora_weights_kohya.safetensors"
    )
    names = [key.removesuffix(".alpha") for key in tensors if key.endswith(".alpha")]
    assert {name: (len(tensors[f"{name}.lora_down.weight"]), tensors[f"{name}.alpha"].item()) for name in names} == {
        "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_q": (4, 2),
        "lora_unet_middle_block_1_transformer_blocks_0_attn1_to_k": (2, 1),
        "lora_unet_middle_block_0_in_layers_2": (1, 0.5),
        "lora_te2_text_model_encoder_layers_0_mlp_fc1": (4, 3),
    }
    with pytest.raises(TrainingError, match="--target_pattern lora_unet matches no layer"):
        train("lora", data, "other", "--target_pattern lora_unet")


def test_only_the_text_encoders_can_be_trained(data):
    out = train("lora", data, "out", "--train_text_encoder --exclude_pattern ^unet", validate=True)
    assert {key.partition(".")[0] for key in weights(out)} == {"text_encoder", "text_encoder_2"}
    assert all(tensor.any() for key, tensor in weights(out).items() if ".layers.0." in key)


@pytest.mark.parametrize("kind", ["lora --network_dropout 0.2", "loha"])
def test_dropouts_and_the_norm_limit_survive_recomputing_and_resuming(kind, data):
    flags = (
        f"--adapter_type {kind} --rank_dropout 0.2 --module_dropout 0.3 --scale_weight_norms 0.01 --adapter_init kohya"
    )
    whole = train("lora", data, "whole", f"{flags} --checkpointing_steps 2 --lora_targets convolutions")
    flags += " --lora_targets convolutions --gradient_checkpointing --resume_from_checkpoint whole/checkpoint-2"
    again = weights(train("lora", data, "again", flags))
    torch.testing.assert_close(again, weights(whole))
    assert metrics(whole, "layers_shrunk")[-1] > 0
    if "lora" in kind.split():
        ups = (key for key in again if "lora_B" in key)
        norms = [(again[key].flatten(1) @ again[key.replace("_B", "_A")].flatten(1)).norm().item() for key in ups]
        assert max(norms) == pytest.approx(0.01, rel=1e-4)
