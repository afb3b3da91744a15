"""The flags that are never translated: those that cannot change the trained weights, and those that we lack.

A flag that has no effect only beside certain others gets its reason where those are read.
"""

NO_EFFECT = {
    "so here by default, wherever it can be": """
        cache_latents cache_latents_to_disk cache_text_encoder_outputs cache_text_encoder_outputs_to_disk cache_info
        skip_cache_check no_half_vae save_state save_state_on_train_end
        """,
    "speed and memory, which a run plans itself": """
        xformers sdpa mem_eff_attn diffusers_xformers lowram highvram gradient_checkpointing cpu_offload_checkpointing
        vae_batch_size max_data_loader_n_workers persistent_data_loader_workers dynamo_backend tokenizer_cache_dir
        disable_mmap_load_safetensors fused_optimizer_groups ddp_timeout ddp_gradient_as_bucket_view ddp_static_graph
        """,
    "kohya ignores it for SDXL": "clip_skip",
    "logging": """
        console_log_level console_log_file console_log_simple logging_dir log_prefix wandb_run_name log_tracker_config
        log_config output_config
        """,
    "secrets are not written to a config; log in with `hf auth login` or `wandb login`": """
        huggingface_token wandb_api_key
        """,
    "only the final weights are uploaded": "huggingface_repo_type async_upload save_state_to_huggingface",
    "the file's header": """
        training_comment metadata_title metadata_author metadata_description metadata_license metadata_tags
        metadata_usage_hint metadata_thumbnail metadata_merged_from metadata_trigger_phrase metadata_preprocessor
        metadata_is_negative_embedding
        """,
    "every snapshot is kept; --checkpoints_total_limit is for checkpoints": """
        save_last_n_epochs save_last_n_epochs_state save_last_n_steps save_last_n_steps_state
        """,
    "weights are saved as safetensors": "save_model_as use_safetensors",
    "the held-out loss has its own seed and length": "validation_seed max_validation_steps",
    "only for DeepSpeed": """
        zero_stage offload_optimizer_device offload_optimizer_nvme_path offload_param_device offload_param_nvme_path
        zero3_init_flag zero3_save_16bit_model fp16_master_weights_and_gradients
        """,
    # What each of these needs is refused.
    "without token_warmup_step": "token_warmup_min",
    "without base_weights": "base_weights_multiplier",
    "without initial_step or initial_epoch": "skip_until_initial_step",
    "without flow_uniform_shift": "flow_uniform_base_pixels",
}
# kohya's other script does not read these.
ONLY_FOR_A_LORA = """
    network_module network_dim network_alpha network_args network_dropout network_weights dim_from_weights unet_lr
    text_encoder_lr network_train_unet_only network_train_text_encoder_only scale_weight_norms
    """
ONLY_FOR_A_WHOLE_MODEL = "train_text_encoder learning_rate_te1 learning_rate_te2 block_lr"

# The error ends with the `--skip` that leaves these out, so each text says only what can stand in. Flags that it names
# are added to the translator's command.
_KOHYAS_STATE = "kohya's saved state cannot be read here, but --network_weights LORA continues from its weights"
REFUSED_IN_DATASETS = {
    "color_aug": "a copy of the script takes any image transform (docs/customizing.md)",
    "face_crop_aug_range": "crop the faces beforehand, or add --random_crop",
    "token_warmup_step": "the nearest is --caption_tag_dropout_rate 0.1",
    "caption_dropout_every_n_epochs": "the nearest, for every tenth epoch, is --caption_dropout_rate 0.1",
}
REFUSED = {
    "v2": "it is for Stable Diffusion 2",
    "dataset_class": "name the images with --train_data_dir FOLDER, or change TrainingData in a copy of the script",
    "weighted_captions": "remove weights such as (word:1.2) from the captions",
    "deepspeed": "here the launcher sets it up (docs/distributed.md)",
    "base_weights": "merge them first with `python -m train_utils.lora_tool merge`, and train on the result",
    "resume": _KOHYAS_STATE,
    "resume_from_huggingface": _KOHYAS_STATE,
    "initial_epoch": "give the epochs that remain as --max_train_epochs N",
    "initial_step": "give the steps that remain as --max_train_steps N",
    "vae_reflection_padding": "the VAE pads with zeros here",
}
REFUSED_FOR_FLOW = {
    "flow_use_ot": "noise is paired with the images at random here",
    "flow_uniform_shift": "one shift serves all sizes here, such as --flow_uniform_static_ratio 3",
    "contrastive_flow_matching": "a copy of the script takes any loss (docs/customizing.md)",
}
