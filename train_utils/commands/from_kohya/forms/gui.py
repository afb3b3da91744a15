"""A preset of bmaltais' GUI, as its LoRA, Dreambooth and Finetune tabs turn it into kohya's settings."""

import math
from pathlib import Path

from ....errors import TrainingError
from ..recipe import FULL_SCRIPT, KNOWN_FLAGS, LORA_SCRIPT, Recipe, Table, take_flags
from ..settings import Report, Settings, is_off
from .command import read_flags, split_words
from .gui_networks import network_settings

RENAMED = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "sdxl_cache_text_encoder_outputs": "cache_text_encoder_outputs",
    "sdxl_no_half_vae": "no_half_vae",
    # The Finetune tab's.
    "sdxl_checkbox": "sdxl",
    "image_folder": "train_data_dir",
    "generate_caption_database": "create_caption",
    "generate_image_buckets": "create_buckets",
    # Earlier releases'.
    "lora_network_weights": "network_weights",
    "stop_text_encoder_training_pct": "stop_text_encoder_training",
}
OTHER_MODELS = ("flux1", "flux", "sd3", "hunyuan", "anima", "lumina")  # Their panels' keys start with these.
NO_EFFECT = {
    "the state of the GUI's window": "model_list save_as save_as_bool file_path headless print_only",
    "speed and memory, which a run plans itself": """
        num_cpu_threads_per_process dynamo_mode dynamo_use_fullgraph dynamo_use_dynamic lowvram mem_eff_save
        """,
    "only for Stable Diffusion 1 and 2": "stop_text_encoder_training no_token_padding learning_rate_te",
    "only for Flux and later models": """
        ae clip_l clip_g clip_g_dropout_rate t5xxl t5xxl_lr t5xxl_device t5xxl_dtype t5xxl_max_token_length train_t5xxl
        apply_t5_attn_mask save_clip save_t5xxl model_type model_prediction_type discrete_flow_shift timestep_sampling
        guidance_scale weighting_scheme logit_mean logit_std mode_scale pos_emb_random_crop_rate show_timesteps
        show_timesteps_resolution split_mode split_qkv train_blocks enable_all_linear blocks_to_swap
        single_blocks_to_swap double_blocks_to_swap blockwise_fused_optimizers img_attn_dim img_mlp_dim img_mod_dim
        single_dim single_mod_dim txt_attn_dim txt_mlp_dim txt_mod_dim in_dims train_double_block_indices
        train_single_block_indices train_lora_ggpo ggpo_sigma ggpo_beta
        """,
    "the Finetune tab's cache of latents; a run keeps its own": """
        train_dir caption_metadata_filename latent_metadata_filename full_path batch_size create_buckets
        use_latent_files
        """,
}
# The Dreambooth and Finetune tabs pass these on even when they are 0. The LoRA tab passes on no 0 at all.
ZERO_COUNTS = {"learning_rate", "learning_rate_te1", "learning_rate_te2", "max_grad_norm", "multires_noise_discount"}
# A preset leaves the fields that it lacks as the window has them. These start at other values than kohya's defaults.
WINDOW_DEFAULTS = {"enable_bucket": True, "max_bucket_reso": 2048, "caption_extension": ".txt"}
OFFSET_NOISE = ["noise_offset", "noise_offset_random_strength", "adaptive_noise_scale"]
MULTIRES_NOISE = ["multires_noise_iterations", "multires_noise_discount"]


def _check_model(preset: Settings) -> None:
    for name in preset.values:
        if not name.startswith(tuple(f"{model}_" for model in OTHER_MODELS)):
            continue
        if name.endswith("_checkbox") and preset.is_on(name):
            preset.refuse(name, "this preset is for another model than SDXL")
        else:
            preset.ignore([name], "only for Flux and later models")
    if not preset.is_given("sdxl"):
        preset.report.note("The preset does not say which model it is for, and is read as for SDXL.")
    elif not preset.switch("sdxl"):
        preset.refuse("sdxl", "it is off, so this preset is for another model than SDXL")
    preset.refuse_if_on({"train_inpainting": "examples/train_sdxl_inpainting.py trains such a model"})


def _length(preset: Settings) -> Table:
    """The GUI's own `epoch` counts only if nothing else gives the length."""
    if preset.is_on("max_train_epochs") or preset.is_on("max_train_steps"):
        preset.ignore(["epoch"], "max_train_epochs or max_train_steps gives the length")
        return {}
    if preset.is_on("dataset_config"):
        preset.ignore(["epoch"], "the GUI does not read it beside a dataset config, and trains for 1,600 steps")
        return {}
    epochs = preset.number("epoch", int) or 1
    if preset.is_given("create_buckets") and preset.is_on("flip_aug"):
        preset.report.note("With flip_aug, the Finetune tab halves the length, so the config does too.")
        epochs = math.ceil(epochs / 2)
    return {"max_train_epochs": epochs}


def _warmup(preset: Settings) -> Table:
    if preset.is_on("lr_warmup_steps"):
        preset.ignore(["lr_warmup"], "lr_warmup_steps overrides it")
        return {}
    percent = preset.number("lr_warmup")
    return {"lr_warmup_steps": f"{percent:g}%"} if percent else {}


def _text_fields(preset: Settings) -> Table:
    values: Table = {}
    for name in ("optimizer_args", "lr_scheduler_args"):
        if preset.is_on(name):
            values[name] = " ".join(preset.words(name)).replace('"', "").split()
    if preset.is_on("sample_prompts"):
        lines = [line.strip() for line in str(preset.take("sample_prompts")).splitlines()]
        values["sample_prompts"] = [line for line in lines if line and not line.startswith("#")]
    if preset.switch("use_wandb"):
        values["log_with"] = "wandb"
    if preset.is_given("optimizer_type"):
        preset.ignore(["use_8bit_adam"], "the GUI's optimizer overrides it")
    return values


def _launcher(preset: Settings) -> list[str]:
    words = ["launch"]
    if preset.switch("multi_gpu"):
        words.append("--multi_gpu")
    for name in ("num_processes", "num_machines", "gpu_ids", "main_process_port"):
        value = preset.take(name)
        if value or value == "0":
            words += [f"--{name}", str(value)]
    return words + split_words(preset.text("extra_accelerate_launch_args") or "")


def _lora_tab(preset: Settings) -> Table:
    is_multires = preset.text("noise_offset_type") == "Multires"
    preset.ignore(OFFSET_NOISE if is_multires else MULTIRES_NOISE, "noise_offset_type chooses the other kind of noise")
    values = network_settings(preset)
    if preset.is_on("unet_lr") and not preset.is_on("text_encoder_lr"):
        values["network_train_unet_only"] = True
    if preset.is_on("text_encoder_lr") and not preset.is_on("unet_lr"):
        values["network_train_text_encoder_only"] = True
    return values


def _finetune_tab(preset: Settings) -> Table:
    """It writes a table of the folder's caption files for kohya. We read those files themselves."""
    if preset.is_on("dataset_config"):
        preset.ignore(["create_caption"], "the dataset config names the images")
        return {"enable_bucket": True}
    if preset.switch("create_caption") or not preset.is_given("create_caption"):
        return {"enable_bucket": True, "num_repeats": preset.take("dataset_repeats")}
    table = f"{preset.text('train_dir') or '.'}/{preset.text('caption_metadata_filename') or 'meta_cap.json'}"
    return {"enable_bucket": True, "in_json": table}


def _dreambooth_tab(preset: Settings) -> Table:
    return {"train_text_encoder": preset.is_on("learning_rate_te1") or preset.is_on("learning_rate_te2")}


def read_preset(table: Table, path: Path, report: Report) -> Recipe:
    if "num_vectors_per_token" in table:
        raise TrainingError(
            f"{path} is a preset for textual inversion, which is not translated; here that is --new_tokens", exit_code=2
        )
    filled = {name: value for name, value in table.items() if value != "" and not report.skips(name)}
    preset = Settings({RENAMED.get(name, name): value for name, value in filled.items()}, report)
    _check_model(preset)
    for reason, names in NO_EFFECT.items():
        preset.ignore(names.split(), reason)

    trains_adapter = "LoRA_type" in table or "network_dim" in table
    if trains_adapter:
        values = _lora_tab(preset)
    else:
        preset.ignore(["noise_offset_type"], "this tab passes both kinds of noise on")
        is_finetune = not {"image_folder", "train_dir", "create_buckets", "full_path"}.isdisjoint(table)
        values = _finetune_tab(preset) if is_finetune else _dreambooth_tab(preset)
    values |= _length(preset) | _warmup(preset) | _text_fields(preset)

    for name, value in preset.values.items():
        zero_counts = name in ZERO_COUNTS and not trains_adapter
        if name in KNOWN_FLAGS and is_off(value) and not zero_counts:
            preset.ignore([name], "0 or off, which the GUI does not pass on")
    launcher = _launcher(preset)
    flags = read_flags(split_words(preset.text("additional_parameters") or ""), report)
    script = LORA_SCRIPT if trains_adapter else FULL_SCRIPT
    defaults = {name: value for name, value in WINDOW_DEFAULTS.items() if name not in table}
    return Recipe(defaults | take_flags(preset) | values | flags, script, launcher=launcher, typed=set(flags))
