"""The options that several scripts share. A class's first docstring line is its heading in `--help`."""

from dataclasses import dataclass
from typing import Literal

from ..errors import TrainingError
from .parser import option, specs_of

SDXL = "stabilityai/stable-diffusion-xl-base-1.0"


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Base model."""

    pretrained_model_name_or_path: str = option(
        SDXL, "A Hub name, a diffusers folder, a single .safetensors file, or `pocket` for the built-in tiny model."
    )
    pretrained_vae_model_name_or_path: str | None = option(None, "Another VAE: a Hub name, folder or single file.")
    revision: str | None = option(None, "The base model's Hub branch, tag or commit.")
    variant: str | None = option(None, "The variant of the weight files; fp16 is chosen where it will do.")
    model_config: str = option(SDXL, "The Hub name or folder that has the configs and tokenizers for a single file.")
    tokenizer_name: str | None = option(None, "Take both tokenizers from this Hub name or folder.")
    cache_dir: str | None = option(None, "Where downloaded models and datasets are kept.", exact=False)
    prediction_type: Literal["epsilon", "v_prediction"] | None = option(None, "Override the model's prediction type.")
    zero_terminal_snr: bool = option(False, "Rescale the schedule to end in pure noise. Needs v-prediction.")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Data."""

    train_data_dir: str | None = option(
        None, "A folder of pictures: plain, with caption files, with a metadata file, or kohya's.", exact=False
    )
    dataset_name: str | None = option(None, "A Hub dataset or a local one.", exact=False)
    dataset_config_name: str | None = option(None, "That dataset's configuration.", exact=False)
    image_column: str = option("image", "The column of pictures.", exact=False)
    caption_column: str | None = option(None, "The column of captions; `text` if not given.", exact=False)
    instance_prompt: str | None = option(None, "The caption of every picture that has none.", exact=False)
    max_train_samples: int | None = option(None, "Train on a seeded random subset of this size.", at_least=1)
    repeats: int = option(1, "Visits to each picture in an epoch.", at_least=1)
    skip_bad_images: bool = option(False, "Leave out and count the pictures that have problems.", exact=False)
    dry_run: bool = option(False, "Show what would be trained, load no weights, and stop.", stored=False)
    encoding_cache_dir: str | None = option(
        None, "Where latents and text embeddings are cached; by default beside the downloads.", exact=False
    )
    dataloader_num_workers: int = option(2, "Threads that load ahead; 0 loads in the loop.", at_least=0, exact=False)


@dataclass(frozen=True, kw_only=True)
class CropOptions:
    """Buckets and crops."""

    resolution: int = option(1024, "Buckets have at most this many pixels, squared.", at_least=16, at_most=8192)
    bucket_step: int | None = option(None, "Bucket sides are multiples of this: 64, or 32 below 512 px.", at_least=8)
    no_buckets: bool = option(False, "Crop every picture to a square.")
    center_crop: bool = option(False, "Crop at the centre, not at one seeded place per picture.")
    random_crop: bool = option(
        False, "Draw a new crop at each visit. The VAE then runs at each step.", instead_of="center_crop"
    )
    random_flip: bool = option(False, "Mirror half of the visits.")
    image_interpolation_mode: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = option(
        "lanczos", "The filter for resizing."
    )
    crops_coords_top_left_h: int | None = option(None, "Tell the model this top edge, not the true one.", at_least=0)
    crops_coords_top_left_w: int | None = option(None, "Tell the model this left edge, not the true one.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class CaptionOptions:
    """Captions."""

    max_token_length: int = option(75, "Caption tokens read, rounded up to chunks of 75.", at_least=1, at_most=900)
    trigger_word: str | None = option(None, "Put this in front of every caption that lacks it.")
    shuffle_caption: bool = option(
        False, "Shuffle comma-separated tags at each visit. The text encoders then run live."
    )
    keep_tokens: int = option(
        0, "Leading tags that shuffling leaves in place, after the trigger word.", at_least=0, needs="shuffle_caption"
    )
    tokenize_like_comfyui: bool = option(
        False, "Read `!` as ComfyUI and kohya do. diffusers' second tokenizer takes it for padding."
    )
    proportion_empty_prompts: float = option(0.0, "The share of visits with an empty caption.", at_least=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """Loss."""

    snr_gamma: float | None = option(None, "Min-SNR weighting; 5 is usual.", above=0)
    noise_offset: float = option(0.0, "Add this much noise that is constant over each channel.", at_least=0)
    huber_delta: float | None = option(None, "Huber loss: errors past this size count linearly.", above=0)
    min_timestep: int = option(0, "The first timestep trained.", at_least=0)
    max_timestep: int | None = option(None, "Train only timesteps below this.", at_least=1)
    masked_loss: bool = option(False, "Weight the loss by each picture's alpha channel.")
    mask_data_dir: str | None = option(None, "Weight the loss by these masks, matched by stem; white counts fully.")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """Optimization."""

    seed: int = option(0, "Fixes order, crops, noise, initial weights and validation pictures.", at_least=0)
    train_batch_size: int = option(1, "Pictures in one forward pass of one process.", at_least=1, exact=False)
    gradient_accumulation_steps: int = option(1, "Batches in one optimizer step.", at_least=1, exact=False)
    num_train_epochs: int = option(100, "Passes over the data.", at_least=1, exact=False)
    max_train_steps: int | None = option(
        None, "Optimizer steps; overrides the epochs.", at_least=1, exact=False, instead_of="num_train_epochs"
    )
    learning_rate: float = option(1e-4, "The peak learning rate.", at_least=0)
    scale_lr: bool = option(False, "Multiply the rates by the pictures in an optimizer step.")
    lr_scheduler: Literal[
        "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"
    ] = option("constant", "The shape of the learning-rate curve.")
    lr_warmup_steps: int = option(500, "Optimizer steps of warm-up. The constant schedule has none.", at_least=0)
    lr_num_cycles: int = option(1, "Cycles of cosine_with_restarts.", at_least=1)
    lr_power: float = option(1.0, "The power of the polynomial schedule.", above=0)
    optimizer: Literal["adamw", "adamw8bit", "adafactor", "prodigy"] = option("adamw", "Prodigy wants a rate near 1.")
    use_8bit_adam: bool = option(False, "The same as --optimizer adamw8bit.", instead_of="optimizer")
    adam_beta1: float = option(0.9, "For AdamW and Prodigy.", at_least=0, below=1)
    adam_beta2: float = option(0.999, "For AdamW and Prodigy.", at_least=0, below=1)
    adam_weight_decay: float = option(1e-2, "Decoupled weight decay.", at_least=0)
    adam_epsilon: float = option(1e-8, "For AdamW and Prodigy.", above=0)
    prodigy_beta3: float | None = option(None, "Smooths Prodigy's step size; by default the root of beta2.", above=0)
    prodigy_decouple: bool = option(True, "Decouple Prodigy's weight decay.")
    prodigy_use_bias_correction: bool = option(True, "Use Adam's bias correction in Prodigy.")
    prodigy_safeguard_warmup: bool = option(True, "Keep warm-up out of Prodigy's estimate.")
    max_grad_norm: float = option(1.0, "Clip gradients to this norm; 0 turns clipping off.", at_least=0)
    use_ema: bool = option(False, "Validate and export a moving average of the trained weights.")
    ema_decay: float = option(0.9999, "The average's decay, once warmed up.", at_least=0, below=1, needs="use_ema")


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Device, precision, speed and memory."""

    device: Literal["auto", "cuda", "mps", "cpu"] = option("auto", "An absent device is an error.")
    mixed_precision: Literal["no", "fp16", "bf16"] | None = option(None, "By default the launcher's choice, else no.")
    no_autocast: bool = option(False, "Half frozen weights and fp32 trainable ones, each computing in its own dtype.")
    allow_mps_bf16: bool = option(False, "Allow bf16 on Apple silicon with macOS 14 or later.", exact=False)
    allow_tf32: bool = option(False, "Allow TF32 matrix products on NVIDIA GPUs.")
    vae_precision: Literal["fp32", "fp16", "bf16"] | None = option(None, "By default fp32, unless the VAE allows half.")
    vae_tiling: bool = option(False, "Encode and decode in 512 px tiles. Saves memory, but changes latents.")
    max_memory: str | None = option(None, "Fit in this much, such as 8GiB; by default what is free.", exact=False)
    gradient_checkpointing: bool | None = option(
        None, "Recompute every block in backward, or with `false` none; by default as few as fit.", exact=False
    )
    frozen_dtype: Literal["fp16", "bf16", "fp8"] | None = option(
        None, "Store a frozen UNet in this dtype, whatever the compute dtype. Rounds its weights."
    )
    full_bf16: bool = option(False, "Keep trainable weights in bf16, with stochastic rounding.")
    fused_backward: bool = option(False, "Update each weight during backward, so gradients never pile up.")
    no_fusion: bool = option(False, "Run the stock transformer blocks of diffusers and peft.")
    compile: bool = option(False, "Compile the transformer blocks with torch.compile.")
    cuda_graphs: bool = option(False, "With --compile, replay the blocks as CUDA graphs. Experimental.")
    enable_npu_flash_attention: bool = option(False, "Ascend NPUs are not supported: this stops the run.", stored=False)


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """Validation."""

    validation_prompt: tuple[str, ...] = option((), "Draw these before, during and after training.", exact=False)
    num_validation_images: int = option(4, "Pictures for each prompt.", at_least=0, exact=False)
    validation_steps: int | None = option(
        None, "Validate every this many steps; 500 if unset.", at_least=1, exact=False
    )
    validation_epochs: int | None = option(
        None, "Validate every this many epochs.", at_least=1, exact=False, instead_of="validation_steps"
    )
    validation_inference_steps: int = option(
        25, "Denoising steps for a validation or class picture.", at_least=1, at_most=999, exact=False
    )
    validation_guidance_scale: float = option(5.0, "Classifier-free guidance for the same.", at_least=0, exact=False)
    validation_split: float = option(
        0.0, "Hold out this share of the pictures and track its loss.", at_least=0, below=1
    )


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Output."""

    output_dir: str = option("sdxl-output", "Where weights, checkpoints, pictures and logs go.", exact=False)
    overwrite_output_dir: bool = option(
        False, "Delete another run's checkpoints there, and write over its files.", stored=False
    )
    checkpointing_steps: int = option(
        500, "Save a checkpoint every this many steps and at the end; 0 saves none.", at_least=0, exact=False
    )
    checkpoints_total_limit: int | None = option(None, "Keep this many, besides the best.", at_least=1, exact=False)
    resume_from_checkpoint: str | None = option(None, "A checkpoint folder, or `latest`.", stored=False)
    report_to: Literal["tensorboard", "wandb", "all", "none"] = option("tensorboard", "Trackers.", exact=False)
    logging_dir: str = option("logs", "TensorBoard's folder, inside the output folder.", exact=False)
    tracker_project_name: str = option("sdxl-training", "The project name in the trackers.", exact=False)
    debug_loss: bool = option(False, "Log each picture's loss under its name.", exact=False)
    push_to_hub: bool = option(False, "Upload the weights and the model card at the end.", exact=False)
    hub_model_id: str | None = option(None, "The repository; by default the output folder's name.", exact=False)
    hub_private_repo: bool = option(False, "Create that repository as private.", exact=False, needs="push_to_hub")
    hub_token: str | None = option(None, "The token for the Hub. Never stored.", stored=False)
    local_rank: int = option(-1, "The launcher sets the rank.", obsolete=True)
    enable_xformers_memory_efficient_attention: bool = option(False, "torch's own attention is used.", obsolete=True)
    set_grads_to_none: bool = option(False, "Gradients are always set to None.", obsolete=True)


def refuse_if(condition: object, message: str) -> None:
    if condition:
        raise TrainingError(message, exit_code=2)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(
    OutputOptions, ValidationOptions, DeviceOptions, OptimizerOptions, LossOptions, CaptionOptions, CropOptions,
    DataOptions, ModelOptions,
):  # fmt: skip
    """What every script takes."""

    def __post_init__(self) -> None:
        for name, spec in specs_of(type(self)).items():  # Options built in Python are checked as flags are.
            if getattr(self, name) is not None:
                object.__setattr__(self, name, spec.convert(getattr(self, name)))
        refuse_if(not self.pretrained_model_name_or_path, "--pretrained_model_name_or_path is empty")
        if self.use_8bit_adam:
            refuse_if(
                not self.optimizer.startswith("adamw"), f"--use_8bit_adam contradicts --optimizer {self.optimizer}"
            )
            object.__setattr__(self, "optimizer", "adamw8bit")
        refuse_if(self.enable_npu_flash_attention, "--enable_npu_flash_attention: Ascend NPUs are not supported")
        refuse_if(self.center_crop and self.random_crop, "choose one of --center_crop and --random_crop")
        refuse_if(self.cuda_graphs and not self.compile, "--cuda_graphs needs --compile")
        refuse_if(
            self.validation_steps and self.validation_epochs, "choose one of --validation_steps and --validation_epochs"
        )
        refuse_if(
            self.fused_backward and (self.max_grad_norm or self.gradient_accumulation_steps > 1),
            "--fused_backward can neither clip nor accumulate: pass --max_grad_norm 0 --gradient_accumulation_steps 1",
        )
        refuse_if(
            (self.fused_backward or self.full_bf16) and self.optimizer == "prodigy",
            "Prodigy steps all weights at once, which --fused_backward and --full_bf16 cannot do",
        )


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(TrainOptions):
    """Adapter."""

    rank: int = option(4, "The adapter's rank.", at_least=1)
    lora_alpha: float | None = option(None, "The update is scaled by alpha / rank; by default alpha = rank.", above=0)
    lora_dropout: float = option(
        0.0, "Dropout on the adapter's input; for LoHa and LoKr, rank dropout.", at_least=0, below=1
    )
    adapter_type: Literal["lora", "loha", "lokr"] = option("lora", "The kind of adapter.")
    use_dora: bool = option(False, "Also learn each output's magnitude (DoRA).")
    lora_targets: Literal["attention", "feedforward", "convolutions"] = option(
        "attention", "What gets adapters; each choice includes those before it."
    )
    init_lora: str | None = option(None, "Continue from this file, in either format; it sets kind, rank and targets.")
    train_text_encoder: bool = option(False, "Also train both text encoders.")
    text_encoder_lr: float | None = option(
        None, "Their learning rate; by default the UNet's.", at_least=0, needs="train_text_encoder"
    )
    adam_weight_decay_text_encoder: float | None = option(
        None, "Their weight decay; by default the UNet's.", at_least=0
    )
    new_tokens: tuple[str, ...] = option((), "Learn embeddings for these new words, such as `<toy>` (pivotal tuning).")
    new_token_init: str = option(
        "toy", "New tokens start from this text, with one vector for each of its tokens.", needs="new_tokens"
    )
    new_token_lr: float = option(5e-4, "The new tokens' learning rate.", at_least=0, needs="new_tokens")
    output_kohya_format: bool | None = option(
        None, "The file that ComfyUI and A1111 read is written too, unless this is `false`.", exact=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_if(self.use_dora and self.adapter_type != "lora", "--use_dora needs --adapter_type lora")

    @property
    def trains_text(self) -> bool:
        """Whether gradients flow through the text encoders, so that their output cannot be cached."""
        return self.train_text_encoder or bool(self.new_tokens)


@dataclass(frozen=True, kw_only=True)
class ControlOptions(TrainOptions):
    """Control pictures."""

    conditioning_image_column: str = option("conditioning_image", "The column of control pictures.", exact=False)
    conditioning_data_dir: str | None = option(None, "A folder of control pictures, matched by stem.", exact=False)
    validation_image: tuple[str, ...] = option((), "Controls for validation: one, or one for each prompt.", exact=False)
