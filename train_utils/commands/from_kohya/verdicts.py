"""The flags that are never translated: those that do not change the trained weights, and those that we lack."""

OVERRIDDEN = "another setting overrides it, or it needs one that is off; in kohya too"
NO_EFFECT = {
    "so here by default, wherever it can be": "cache_latents cache_latents_to_disk cache_text_encoder_outputs "
    "cache_info skip_cache_check cache_text_encoder_outputs_to_disk no_half_vae save_state save_state_on_train_end",
    "speed and memory, which a run plans itself": "xformers sdpa mem_eff_attn diffusers_xformers lowram highvram "
    "gradient_checkpointing cpu_offload_checkpointing vae_batch_size max_data_loader_n_workers dynamo_backend "
    "persistent_data_loader_workers disable_mmap_load_safetensors tokenizer_cache_dir fused_optimizer_groups "
    "ddp_timeout ddp_gradient_as_bucket_view ddp_static_graph",
    "kohya ignores it for SDXL": "clip_skip",
    "logging": "console_log_level console_log_file console_log_simple logging_dir log_prefix wandb_run_name "
    "log_tracker_config log_config output_config",
    "secrets are not written to a config; log in with `hf auth login` or `wandb login`": "huggingface_token "
    "wandb_api_key",
    "only the final weights are uploaded": "huggingface_repo_type huggingface_path_in_repo async_upload "
    "save_state_to_huggingface",
    "the file's header": "training_comment metadata_title metadata_author metadata_description "
    "metadata_license metadata_tags metadata_usage_hint metadata_thumbnail metadata_merged_from "
    "metadata_trigger_phrase metadata_preprocessor metadata_is_negative_embedding",
    "every snapshot is kept; --checkpoints_total_limit is for checkpoints": "save_last_n_epochs "
    "save_last_n_epochs_state save_last_n_steps save_last_n_steps_state",
    "weights are saved as safetensors": "save_model_as use_safetensors",
    "the held-out loss has its own seed and length": "validation_seed max_validation_steps",
    "only for DeepSpeed": "zero_stage offload_optimizer_device offload_optimizer_nvme_path offload_param_device "
    "offload_param_nvme_path zero3_init_flag zero3_save_16bit_model fp16_master_weights_and_gradients",
}

_KOHYAS_STATE = "kohya's saved state cannot be read here; continue from its last LoRA with --network_weights"
_TRANSFORM = "a copy of the script takes any image transform (docs/customizing.md)"
REFUSED_IN_DATASETS = {
    "color_aug": _TRANSFORM,
    "face_crop_aug_range": "crop the faces beforehand, or use --random_crop",
    "token_warmup_step": "the nearest is --caption_tag_dropout_rate",
    "caption_dropout_every_n_epochs": "the nearest is --caption_dropout_rate, at 1 / n",
}
REFUSED = {
    **REFUSED_IN_DATASETS,
    "v2": "it is for Stable Diffusion 2, so drop it",
    "dataset_class": "give folders with --dataset_config, or change TrainingData in a copy of the script",
    "weighted_captions": "remove weights such as (word:1.2) from the captions",
    "full_fp16": "the nearest is --full_bf16 with --mixed_precision bf16",
    "deepspeed": "drop it, and launch with --config_file configs/accelerate/zero2.yaml (docs/distributed.md)",
    "base_weights": "merge them first with `python -m train_utils.lora_tool merge`, and train on the result",
    "resume": _KOHYAS_STATE,
    "resume_from_huggingface": _KOHYAS_STATE,
    "initial_epoch": "lower --max_train_epochs instead; our own checkpoints resume at their step",
    "initial_step": "lower --max_train_steps instead; our own checkpoints resume at their step",
}
