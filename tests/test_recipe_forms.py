"""Each form in which recipes are shared gives the config of the command that its tool would have run."""

import json
import shutil
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import save_file

from .support import run_main, split
from .test_from_kohya import DATA, LORA, TRIAL, config_of, lora_with, refusal
from .test_subsets import folder

HEADER = json.loads((DATA / "kohya_header.json").read_text())["header"]
EASY = """
[[subsets]]
name = "toy"
image_dir = "img"
num_repeats = 3
caption_extension = ".txt"
shuffle_caption = true
keep_tokens = 1
color_aug = false

[train_mode]
train_mode = "lora"

[noise_args]

[general_args.args]
sdxl = true
mixed_precision = "fp16"
full_fp16 = true
max_train_epochs = 6
seed = 7

[general_args.dataset_args]
resolution = [768, 768]
batch_size = 2

[network_args.args]
network_dim = 16
network_alpha = 8.0

[network_args.args.network_args]
algo = "loha"
conv_dim = 4
preset = ""

[optimizer_args.args]
optimizer_type = "Came"
lr_scheduler = "cosine"
learning_rate = 2e-4
warmup_ratio = 0.05

[optimizer_args.args.optimizer_args]
weight_decay = "0.04"

[saving_args.args]
output_dir = "out"
output_name = "${replace}_xl"
easy_name = "toy"
save_toml = true

[bucket_args.dataset_args]
enable_bucket = true
max_bucket_reso = 1536
"""
EASY_AS_FLAGS = f"""{LORA} --mixed_precision fp16 --max_train_epochs 6 --seed 7 --resolution 768 --train_batch_size 2
    --network_module lycoris.kohya --network_dim 16 --network_alpha 8 --network_args algo=loha conv_dim=4
    --optimizer_type CAME --optimizer_args weight_decay=0.04 --lr_scheduler cosine --learning_rate 2e-4
    --lr_warmup_steps 0.05 --output_dir out --output_name toy_xl --enable_bucket --max_bucket_reso 1536
    --caption_extension .txt --shuffle_caption --keep_tokens 1"""
PRESET = {
    "LoRA_type": "Standard",
    "sdxl": True,
    "flux1_checkbox": False,
    "discrete_flow_shift": 3,
    "max_resolution": "768,768",
    "epoch": 12,
    "max_train_epochs": "",
    "seed": 0,
    "optimizer": "Adafactor",
    "optimizer_args": '"scale_parameter=False" "relative_step=False"',
    "learning_rate": 3e-4,
    "unet_lr": 3e-4,
    "text_encoder_lr": 0,
    "lr_scheduler": "cosine",
    "lr_warmup": 10,
    "network_dim": 32,
    "network_alpha": 16,
    "conv_dim": 8,
    "conv_alpha": 4,
    "factor": -1,
    "use_tucker": False,
    "noise_offset_type": "Original",
    "noise_offset": "0.03",
    "multires_noise_iterations": 6,
    "max_timestep": 0,
    "min_timestep": False,
    "xformers": "sdpa",
    "huggingface_repo_id": "False",
    "huggingface_token": "hf_secret",
    "num_processes": 1,
    "lora_network_weights": "",
    "additional_parameters": '--min_snr_gamma=5 --caption_prefix "my toy"',
}
PRESET_AS_FLAGS = f"""{LORA} --resolution 768 --max_train_epochs 12 --optimizer_type Adafactor --unet_lr 3e-4
    --optimizer_args scale_parameter=False relative_step=False --network_train_unet_only --lr_scheduler cosine
    --lr_warmup_steps 0.1 --network_dim 32 --network_alpha 16 --noise_offset 0.03 --min_snr_gamma 5
    --caption_prefix 'my toy' --enable_bucket --max_bucket_reso 2048 --caption_extension .txt"""


def saved(content, name="p.json"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


@pytest.mark.quick
@pytest.mark.parametrize("line", ["e.toml", f"{LORA} --config_file e.toml"])
def test_easy_training_scripts(line):
    saved(EASY, "e.toml")
    subsets = [{"train_data_dir": "img", "repeats": 3, "instance_prompt": "", "recursive": False}]
    assert config_of(line) == config_of(EASY_AS_FLAGS) | {"subsets": subsets}
    assert (
        config_of(f"{line} --keep_tokens 2 --resolution 512").items() >= {"keep_tokens": 2, "resolution": 512}.items()
    )


def test_easy_training_scripts_with_ones_own_images_trains(data):
    shutil.copytree(data, "mine")
    config = config_of(f"{saved(EASY, 'e.toml')} --train_data_dir mine --mixed_precision no --skip full_fp16")
    assert config.items() >= {"train_data_dir": "mine", "repeats": 3, "shuffle_caption": True}.items()
    assert (run_main("lora", split(f"--config new.toml {TRIAL}")) / "pytorch_lora_weights.safetensors").exists()


@pytest.mark.quick
def test_easy_training_scripts_own_schedules():
    kind = 'lr_scheduler_type = "LoraEasyCustomOptimizer.CosineAnnealingWarmRestarts.CosineAnnealingWarmRestarts"'
    own = f"{kind}\nlr_scheduler_args = {{min_lr = 2e-5, gamma = 0.9}}\nlr_scheduler_num_cycles = 1\nwarmup_ratio"
    text = EASY.replace("warmup_ratio", own)
    config = config_of(saved(text, "e.toml"))
    assert (config["lr_scheduler"], config["lr_min_ratio"]) == ("cosine", pytest.approx(0.1))
    said = refusal(saved(text.replace("cycles = 1", "cycles = 3"), "e.toml"))
    assert said.endswith("--skip lr_scheduler_type lr_scheduler_args")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("sdxl = true", "", "sdxl"),
        ('train_mode = "lora"', 'train_mode = "textual_inversion"', "train_mode"),
        ("[noise_args]", "[edm_args.args]\nedm2_loss_weighting = true", "edm2_loss_weighting"),
        ("color_aug = false", "random_crop_padding_percent = 0.05", "random_crop_padding_percent"),
        ('"Came"', '"RMSProp"', "optimizer_type"),
    ],
)
def test_what_easy_training_scripts_has_and_we_lack(old, new, key):
    assert refusal(saved(EASY.replace(old, new), "e.toml")).endswith(f"--skip {key}")
    assert config_of(f"e.toml --skip {key}")["rank"] == 16


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "flags"),
    [
        ({}, ""),
        ({"LoRA_type": "Kohya LoCon"}, "--network_args conv_dim=8 conv_alpha=4"),
        ({"LoRA_type": "LoCon"}, "--network_module lycoris.kohya --network_args conv_dim=8 conv_alpha=4"),
        (
            {"LoRA_type": "LyCORIS/LoKr", "factor": 6, "LyCORIS_preset": "attn-mlp", "use_cp": True},
            "--network_module lycoris.kohya --network_args algo=lokr factor=6 preset=attn-mlp",
        ),
        ({"LoRA_type": "Kohya LoHa", "conv_dim": 0}, "--network_module networks.loha"),
        ({"noise_offset_type": "Multires"}, "--noise_offset 0 --multires_noise_iterations 6"),
        ({"max_train_epochs": "3", "max_train_steps": 100}, "--max_train_epochs 3"),
        ({"max_train_steps": "100"}, "--max_train_epochs 0 --max_train_steps 100"),
        ({"lr_warmup_steps": 20}, "--lr_warmup_steps 20"),
        ({"max_grad_norm": 0}, ""),  # The LoRA tab passes on no 0.
        ({"lora_network_weights": "old.safetensors"}, "--network_weights old.safetensors"),
    ],
)
def test_a_preset_of_the_gui(changes, flags, capsys):
    expected = config_of(f"{PRESET_AS_FLAGS} {flags}")
    assert config_of(saved(PRESET | changes)) == config_of(f"{LORA} --config_file p.json") == expected
    assert "hf_secret" not in capsys.readouterr().out


@pytest.mark.quick
def test_a_presets_prompts_launcher_and_overrides(capsys):
    own = {"sample_prompts": "a toy --w 768\n# not this\n\na box", "sample_every_n_epochs": 2}
    config = config_of(f"{saved(PRESET | own | {'multi_gpu': True, 'num_processes': 2})} --max_train_steps 5")
    assert config["validation_prompt"] == ["a toy --w 768", "a box"]
    assert config["max_train_steps"] == 5 and "num_train_epochs" not in config
    assert "accelerate launch --multi_gpu --num_processes 2 -m" in capsys.readouterr().out


@pytest.mark.quick
def test_the_guis_tabs_for_a_whole_model():
    shared = {"max_resolution": "1024,1024", "epoch": 4, "learning_rate": 1e-5, "optimizer": "AdamW"}
    config = config_of(saved(shared | {"sdxl": True, "learning_rate_te1": 3e-6, "learning_rate_te2": 0}))
    assert config.items() >= {"train_full_unet": True, "text_encoder_lr": 3e-6, "text_encoder_2_lr": 0}.items()
    folder("img")
    own = {
        "sdxl_checkbox": True,
        "image_folder": "img",
        "dataset_repeats": "5",
        "create_caption": True,
        "batch_size": 8,
    }
    config = config_of(saved(shared | own))
    assert config.items() >= {"train_data_dir": "img", "repeats": 5, "train_batch_size": 1}.items()
    assert Path("new.toml").read_text().startswith("# For train_sdxl.py")
    assert "give its file alone" in refusal(f"{LORA} --config_file p.json")


@pytest.mark.quick
def test_civitais_parameters():
    shown = {"engine": "kohya", "unetLR": 5e-4, "textEncoderLR": 0, "networkDim": 32, "networkAlpha": 16}
    shown |= {"numRepeats": 9, "targetSteps": 900, "maxTrainEpochs": 10, "optimizerType": "Adafactor"}
    config = config_of(saved(shown | {"resolution": 1024, "flipAugmentation": True}))
    expected = {"rank": 32, "repeats": 9, "learning_rate": 5e-4, "train_text_encoder": False, "random_flip": True}
    assert config.items() >= expected.items() and "relative_step=False" in config["optimizer_args"]
    own = {"optimizerType": "AdamW8Bit", "optimizerArgs": "weight_decay=0.2, betas=0.9,0.99"}
    assert config_of(saved(shown | own))["optimizer_args"] == ["weight_decay=0.2", "betas=0.9,0.99"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"__version": 6, "training_method": "LORA", "model_type": "SDXL", "epochs": 9}, "a config of OneTrainer"),
        ({"colour": "red", "seed": 1, "size": 2}, "is not a recipe in any form that is known here"),
        ([1], "is not a recipe"),
        ("{", "is not valid JSON"),
        (PRESET | {"sdxl": False}, "for another model than SDXL"),
        (PRESET | {"flux1_checkbox": True}, "for another model than SDXL"),
        (PRESET | {"num_vectors_per_token": 8}, "a preset for textual inversion"),
        (PRESET | {"LoRA_type": "LyCORIS/iA3"}, "LyCORIS/iA3 is not supported"),
        (PRESET | {"new_slider": 0.5}, "new_slider: not known here"),
    ],
)
def test_other_json_files_are_named_truly(content, message):
    assert message in refusal(saved(content)) and message in refusal(f"{LORA} --config_file p.json")


@pytest.mark.quick
def test_a_colab_trainers_two_files():
    training = {
        "network_arguments": {"network_dim": 8, "unet_lr": 0.75, "text_encoder_lr": 0.75},
        "optimizer_arguments": {"optimizer_type": "Prodigy", "optimizer_args": ["betas=[0.9,0.999]", "d_coef=2"]},
        "training_arguments": {"mixed_precision": "bf16", "full_bf16": True, "full_fp16": False, "lowram": True},
    }
    datasets = {"general": {"resolution": 896}, "datasets": [{"subsets": [{"image_dir": "a", "num_repeats": 10}]}]}
    saved(tomli_w.dumps(training), "t.toml"), saved(tomli_w.dumps(datasets), "d.toml")
    config = config_of("t.toml --dataset_config d.toml")
    assert config == config_of(f"{LORA} --config_file t.toml --dataset_config {saved(datasets)}")
    assert config == config_of(saved(tomli_w.dumps(training | datasets), "both.toml"))
    assert config.items() >= {"resolution": 896, "learning_rate": 0.75, "mixed_precision": "bf16"}.items()
    assert "give it as --dataset_config" in refusal("d.toml")
    assert "whether it trains a LoRA or the whole model" in refusal(saved("seed = 1", "s.toml"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("comment", "size"),
    [
        ("dimension is resized from 128 to 8; None", "8"),
        ("Dynamic resize with sv_fro: 0.9 from 128; None", "Dynamic"),
        ("Dynamic resize with sv_fro: 0.9 from 32; dimension is resized from 128 to 32; mine", "Dynamic"),
    ],
)
def test_a_resized_lora_gives_the_rank_and_alpha_that_were_trained(comment, size):
    tensors = {"lora_unet_x.lora_down.weight": torch.ones(8, 4), "lora_unet_x.alpha": torch.tensor(2.0)}
    save_file(tensors, "r.safetensors", HEADER | {"ss_training_comment": comment, "ss_network_dim": size})
    assert config_of("r.safetensors").items() >= {"rank": 128, "lora_alpha": 32}.items()


@pytest.mark.quick
def test_a_resized_lora_that_has_lost_its_rank_says_so():
    name = lora_with(HEADER | {"ss_network_dim": "Dynamic", "ss_network_alpha": "Dynamic"})
    assert "was resized, and its header has lost this; give --network_dim" in refusal(name)
    assert config_of(f"{name} --network_dim 64 --network_alpha 32")["rank"] == 64


@pytest.mark.quick
def test_a_forks_header_is_translated_or_stops():
    flow = {"ss_flow_model": "True", "ss_flow_uniform_static_ratio": "2.5", "ss_flow_logit_mean": "-0.2"}
    header = HEADER | flow | {"ss_vae_custom_scale": "0.128", "ss_flow_use_ot": "False"}
    expected = {"prediction_type": "flow", "flow_shift": 2.5, "logit_mean": -0.2, "latent_scale": 0.128}
    assert config_of(lora_with(header)).items() >= expected.items()
    assert refusal(lora_with(header | {"ss_flow_use_ot": "True", "ss_wavelet": "1"})).endswith("flow_use_ot wavelet")
    assert config_of("a.safetensors --skip flow_use_ot ss_wavelet").items() >= expected.items()
    assert "does not record the shift" in refusal(lora_with(HEADER | {"modelspec.prediction_type": "flow"}))


@pytest.mark.quick
def test_a_header_that_was_copied_as_json():
    unpacked = HEADER | {"ss_network_args": json.loads(HEADER["ss_network_args"]), "ss_unet_lr": None}
    assert config_of(saved(unpacked)) == config_of(lora_with(HEADER))


OWN_DATASETS = """
[general]
resolution = 768
enable_bucket = true
caption_extension = ".txt"

[[datasets]]
batch_size = 3

[[datasets.subsets]]
image_dir = "/theirs"
num_repeats = 5
"""


@pytest.mark.quick
@pytest.mark.parametrize("recipe", ["k.toml", "names_it.sh", "through_a_config.sh"])
def test_other_images_keep_the_settings_of_the_recipes_dataset_config(recipe):
    saved(OWN_DATASETS, "d.toml")
    saved('network_dim = 8\nresolution = 512\ndataset_config = "d.toml"\nin_json = "unused.json"', "k.toml")
    saved(f"python {LORA} --resolution 512 --dataset_config d.toml", "names_it.sh")
    saved(f"python {LORA} --config_file k.toml", "through_a_config.sh")
    config = config_of(f"{recipe} --train_data_dir mine --train_batch_size 2")
    expected = {"train_data_dir": "mine", "resolution": 768, "caption_extension": ".txt", "repeats": 5}
    assert config.items() >= (expected | {"train_batch_size": 2}).items()
    assert config.keys().isdisjoint({"no_buckets", "subsets", "metadata_file"})


@pytest.mark.quick
def test_a_dataset_config_that_is_missing_is_named_when_other_images_take_its_place(capsys):
    saved('network_dim = 8\ndataset_config = "gone.toml"', "k.toml")
    assert config_of("k.toml --train_data_dir mine")["train_data_dir"] == "mine"
    assert "gone.toml cannot be read here" in capsys.readouterr().out


@pytest.mark.quick
def test_other_images_do_without_the_authors_metadata_and_regularization_images(capsys):
    Path("mine").mkdir()
    saved('network_dim = 8\nin_json = "gone.json"\ndataset_repeats = 4', "tagged.toml")
    config = config_of("tagged.toml --train_data_dir mine")
    assert "metadata_file" not in config and config["repeats"] == 4
    assert "in_json, gone.json, is not here" in capsys.readouterr().out
    assert config_of("tagged.toml --train_data_dir on_a_server")["metadata_file"] == "gone.json"

    saved('network_dim = 8\nreg_data_dir = "reg"', "k.toml")
    assert "subsets" not in config_of("k.toml --train_data_dir mine")
    assert config_of("k.toml --train_data_dir mine --reg_data_dir elsewhere")["subsets"][1]["regularization"]
    Path("reg").mkdir()
    assert config_of("k.toml --train_data_dir mine")["subsets"][1]["regularization"]


@pytest.mark.quick
@pytest.mark.parametrize("recipe", ["k.toml", "t.sh"])
def test_a_schedule_and_a_length_after_the_file_beat_their_rivals_in_it(recipe):
    rivals = {"max_train_epochs": 9, "lr_scheduler_type": "their.Curve", "lr_scheduler_args": ["floor=0.1"]}
    saved(tomli_w.dumps({"network_dim": 8} | rivals), "k.toml")
    saved(f"python {LORA} --config_file k.toml", "t.sh")
    assert "--lr_scheduler cosine" in " ".join(refusal(recipe).split())
    config = config_of(f"{recipe} --lr_scheduler cosine --max_train_steps 70")
    assert config["lr_scheduler"] == "cosine" and config["max_train_steps"] == 70
    assert "num_train_epochs" not in config


@pytest.mark.quick
def test_keys_of_both_scripts_are_no_sign_of_a_lora_without_a_network_module():
    both = "train_text_encoder = false\ntext_encoder_lr = 1e-6\n"
    assert "whether it trains a LoRA or the whole model" in refusal(saved(both, "k.toml"))
    assert "rank" not in config_of("sdxl_train.py --config_file k.toml")
    assert "rank" in config_of(saved(both + 'network_module = "networks.lora"', "k.toml"))


@pytest.mark.quick
def test_the_cycles_in_lora_scripts_own_toml_never_reach_kohya():
    text = 'network_dim = 8\nlr_scheduler = "cosine_with_restarts"\nlr_restart_cycles = 3'
    assert config_of(saved(text, "k.toml"))["lr_num_cycles"] == 1


@pytest.mark.quick
def test_trying_the_optimizer_prints_nothing(capsys):
    config_of(f"{LORA} --optimizer_type Prodigy --learning_rate 1 --optimizer_args weight_decay=0.1")
    assert capsys.readouterr().out.startswith("Translated:")
