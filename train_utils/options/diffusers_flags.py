"""The flags of diffusers' six SDXL examples, by the script that replaces each. Its parsers take abbreviations."""

from collections.abc import Collection

_SHARED = """
    adam_beta1 adam_beta2 adam_epsilon adam_weight_decay allow_tf32 cache_dir checkpointing_steps
    checkpoints_total_limit dataloader_num_workers dataset_config_name dataset_name
    enable_xformers_memory_efficient_attention gradient_accumulation_steps gradient_checkpointing hub_model_id hub_token
    learning_rate logging_dir lr_scheduler lr_warmup_steps max_grad_norm max_train_steps mixed_precision
    num_train_epochs num_validation_images output_dir pretrained_model_name_or_path pretrained_vae_model_name_or_path
    push_to_hub report_to resolution resume_from_checkpoint revision scale_lr seed train_batch_size use_8bit_adam
    validation_prompt variant
    """
_OWN = {
    "train_sdxl_lora.py": """
        caption_column center_crop debug_loss enable_npu_flash_attention image_column image_interpolation_mode
        local_rank max_train_samples noise_offset prediction_type random_flip rank snr_gamma train_data_dir
        train_text_encoder validation_epochs
        """,
    "train_sdxl_dreambooth.py": """
        adam_weight_decay_text_encoder caption_column center_crop class_data_dir class_prompt do_edm_style_training
        image_column image_interpolation_mode instance_data_dir instance_prompt local_rank lora_dropout lr_num_cycles
        lr_power num_class_images optimizer output_kohya_format prior_generation_precision prior_loss_weight
        prodigy_beta3 prodigy_decouple prodigy_safeguard_warmup prodigy_use_bias_correction random_flip rank repeats
        sample_batch_size snr_gamma text_encoder_lr train_text_encoder use_dora validation_epochs
        with_prior_preservation
        """,
    "train_sdxl_controlnet.py": """
        caption_column conditioning_image_column controlnet_model_name_or_path crops_coords_top_left_h
        crops_coords_top_left_w enable_npu_flash_attention image_column image_interpolation_mode lr_num_cycles lr_power
        max_train_samples proportion_empty_prompts set_grads_to_none tokenizer_name tracker_project_name train_data_dir
        validation_image validation_steps
        """,
    "train_sdxl.py": """
        caption_column center_crop enable_npu_flash_attention image_column image_interpolation_mode local_rank
        max_train_samples noise_offset prediction_type proportion_empty_prompts random_flip snr_gamma
        timestep_bias_begin timestep_bias_end timestep_bias_multiplier timestep_bias_portion timestep_bias_strategy
        train_data_dir use_ema validation_epochs
        """,
    "train_sdxl_t2i_adapter.py": """
        adapter_model_name_or_path caption_column conditioning_image_column crops_coords_top_left_h
        crops_coords_top_left_w detection_resolution image_column lr_num_cycles lr_power max_train_samples
        proportion_empty_prompts set_grads_to_none tokenizer_name tracker_project_name train_data_dir validation_image
        validation_steps
        """,
    "train_sdxl_instruct_pix2pix.py": """
        center_crop conditioning_dropout_prob crops_coords_top_left_h crops_coords_top_left_w edit_prompt_column
        edited_image_column local_rank max_train_samples non_ema_revision original_image_column random_flip
        train_data_dir use_ema vae_precision val_image_url_or_path validation_steps
        """,
}
FLAGS = {script: {*_SHARED.split(), *own.split()} for script, own in _OWN.items()}


def abbreviated_by(prefix: str, options: Collection[str]) -> list[str]:
    """The flags that begin so in the example which a script with these options replaces.

    Our own flags are left out, so that a new one never makes a working command ambiguous.
    """
    fitting: list[set[str]] = [flags for flags in FLAGS.values() if flags <= set(options)]
    return sorted(flag for flag in max(fitting, key=len, default=set()) if flag.startswith(prefix))
