"""The SDXL flags of kohya's sd-scripts at commit 48d368fa, and pointing those who type them to the translator."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

_SWITCHES = """
    alpha_mask async_upload bucket_no_upscale cache_info cache_latents cache_latents_to_disk cache_text_encoder_outputs
    cache_text_encoder_outputs_to_disk color_aug console_log_simple cpu_offload_checkpointing
    ddp_gradient_as_bucket_view ddp_static_graph debiased_estimation_loss debug_dataset deepspeed diffusers_xformers
    dim_from_weights disable_mmap_load_safetensors enable_bucket enable_wildcard flip_aug
    fp16_master_weights_and_gradients fp8_base fp8_base_unet full_bf16 full_fp16 fused_backward_pass
    gradient_checkpointing highvram ip_noise_gamma_random_strength log_config lowram masked_loss mem_eff_attn
    network_train_text_encoder_only network_train_unet_only no_half_vae no_metadata noise_offset_random_strength
    output_config persistent_data_loader_workers random_crop resume_from_huggingface sample_at_first save_state
    save_state_on_train_end save_state_to_huggingface scale_v_pred_loss_like_noise_pred sdpa shuffle_caption
    skip_cache_check skip_until_initial_step torch_compile train_text_encoder use_8bit_adam use_lion_optimizer
    use_safetensors v2 v_parameterization weighted_captions xformers zero3_init_flag zero3_save_16bit_model
    zero_terminal_snr
    """
_LISTS = """
    base_weights base_weights_multiplier lr_scheduler_args network_args optimizer_args text_encoder_lr
    """
_VALUES = """
    adaptive_noise_scale block_lr bucket_reso_steps=64 caption_dropout_every_n_epochs=0 caption_dropout_rate=0.0
    caption_extension=.caption caption_extention caption_prefix caption_separator=, caption_suffix
    caption_tag_dropout_rate=0.0 clip_skip conditioning_data_dir config_file console_log_file console_log_level
    dataset_class dataset_config dataset_repeats=1 ddp_timeout dynamo_backend=inductor face_crop_aug_range
    fused_optimizer_groups gradient_accumulation_steps=1 huber_c=0.1 huber_scale=1.0 huber_schedule=snr
    huggingface_path_in_repo huggingface_repo_id huggingface_repo_type huggingface_repo_visibility huggingface_token
    in_json initial_epoch initial_step ip_noise_gamma keep_tokens=0 keep_tokens_separator learning_rate=2e-06
    learning_rate_te1 learning_rate_te2 log_prefix log_tracker_config log_tracker_name log_with logging_dir loss_type=l2
    lr_decay_steps=0 lr_scheduler=constant lr_scheduler_min_lr_ratio lr_scheduler_num_cycles=1 lr_scheduler_power=1
    lr_scheduler_timescale lr_scheduler_type lr_warmup_steps=0 max_bucket_reso=1024 max_data_loader_n_workers=8
    max_grad_norm=1.0 max_timestep max_token_length max_train_epochs max_train_steps=1600 max_validation_steps
    metadata_author metadata_description metadata_is_negative_embedding metadata_license metadata_merged_from
    metadata_preprocessor metadata_tags metadata_thumbnail metadata_title metadata_trigger_phrase metadata_usage_hint
    min_bucket_reso=256 min_snr_gamma min_timestep mixed_precision=no multires_noise_discount=0.3
    multires_noise_iterations network_alpha=1 network_dim network_dropout network_module network_weights noise_offset
    offload_optimizer_device offload_optimizer_nvme_path offload_param_device offload_param_nvme_path optimizer_type
    output_dir output_name pretrained_model_name_or_path prior_loss_weight=1.0 reg_data_dir resize_interpolation
    resolution resume sample_every_n_epochs sample_every_n_steps sample_prompts sample_sampler=ddim save_every_n_epochs
    save_every_n_steps save_last_n_epochs save_last_n_epochs_state save_last_n_steps save_last_n_steps_state
    save_model_as=safetensors save_n_epoch_ratio save_precision scale_weight_norms secondary_separator seed
    token_warmup_min=1 token_warmup_step=0 tokenizer_cache_dir train_batch_size=1 train_data_dir training_comment
    unet_lr v_pred_like_loss vae vae_batch_size=1 validate_every_n_epochs validate_every_n_steps validation_seed
    validation_split=0.0 wandb_api_key wandb_run_name zero_stage=2
    """
SWITCHES = set(_SWITCHES.split())
LISTS = set(_LISTS.split())
DEFAULTS = dict(word.split("=") for word in _VALUES.split() if "=" in word)
FLAGS = SWITCHES | LISTS | {word.partition("=")[0] for word in _VALUES.split()}
DATASET_KEYS = {"general", "datasets", "image_dir", "num_repeats", "class_tokens", "is_reg"}
COMMAND = "python -m train_utils.from_kohya mine.toml sdxl_train_network.py"


def translator_hint(arguments: str) -> str:
    return f"kohya's settings have other names and defaults here, so translate them all: {COMMAND} {arguments}"


def _keys(table: Mapping[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        yield key
        if isinstance(value, dict):
            yield from _keys(value)


def pointer_to_translator(
    argv: Sequence[str], config: str | None, table: Mapping[str, Any], ours: Collection[str]
) -> str:
    """Advise translating refused options. Empty unless the flags or the `--config` file's `table` are kohya's."""
    keys = set(_keys(table))
    only_kohyas = FLAGS - set(ours)
    if keys & {"args", "dataset_args"}:  # LoRA Easy Training Scripts' file has its subsets and its settings.
        return translator_hint(f"--config_file {config}")
    if keys & DATASET_KEYS:
        return translator_hint(f"--dataset_config {config} YOUR_KOHYA_FLAGS")
    if keys & only_kohyas or "," in str(table.get("resolution")):
        return translator_hint(f"--config_file {config}")
    names = {word[2:].partition("=")[0] for word in argv if word.startswith("--")}
    return translator_hint("YOUR_KOHYA_FLAGS") if names & only_kohyas else ""
