"""The options that all scripts share, in groups. A class's first docstring line is its heading in `--help`."""

from dataclasses import dataclass
from typing import Literal

from . import conditions as when
from .specs import option

SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
MAX_STEPS = 1_000_000_000
SCORE_MODEL = "facebook/dinov2-small"
SCORE_PROMPT_MODEL = "google/siglip-base-patch16-224"
SamplerName = Literal["euler", "euler_a", "ddim", "dpmpp_2m", "dpmpp_2m_karras", "dpmpp_2m_sde", "unipc", "lcm"]
PredictionType = Literal["epsilon", "v_prediction", "flow"]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Base model."""

    pretrained_model_name_or_path: str = option(
        SDXL,
        "A Hub name, a diffusers folder, a single .safetensors file, or `pocket` for the built-in tiny model.",
        essential=True,
    )
    pretrained_vae_model_name_or_path: str | None = option(None, "Another VAE: a Hub name, folder or single file.")
    revision: str | None = option(None, "The base model's Hub branch, tag or commit.", in_trial=False)
    variant: str | None = option(
        None, "The variant of the weight files; fp16 is chosen where it will do.", in_trial=False
    )
    model_config: str = option(
        SDXL, "The Hub name or folder that has the configs and tokenizers for a single file.", in_trial=False
    )
    tokenizer_name: str | None = option(None, "Take both tokenizers from this Hub name or folder.", in_trial=False)
    prediction_type: PredictionType | None = option(
        None, "What the model predicts; `flow` is rectified flow. By default its files say, and a run measures it."
    )
    zero_terminal_snr: bool = option(False, "Rescale the schedule to end in pure noise. Needs v-prediction.")
    flow_shift: float | None = option(
        None, "For flow: how far timesteps move towards noise. By default the model's, else 3.", above=0, at_most=100
    )
    latent_scale: float | None = option(
        None, "Latents are (the VAE's - offset) * scale. By default the VAE's.", above=0, in_trial=False
    )
    latent_offset: float | None = option(None, "That offset; by default the VAE's.", in_trial=False)
    edm_config: Literal["auto", "use", "ignore"] = option(
        "auto",
        "If the model's config names an EDM scheduler. `auto` uses it if the VAE has EDM's latent statistics too.",
        formerly="use",
    )


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """Downloads and the cache."""

    cache_dir: str | None = option(None, "Where downloaded models and datasets are kept.", exact=False)
    encoding_cache_dir: str | None = option(
        None,
        "Where latents and text embeddings are cached; by default beside the downloads.",
        exact=False,
        creates=True,
    )
    hub_token: str | None = option(None, "The token for the Hub. Never stored.", stored=False)


@dataclass(frozen=True, kw_only=True)
class NoiseOptions:
    """Noise."""

    noise_offset: float = option(0.0, "Add this much noise that is constant over each channel.", at_least=0)
    noise_offset_random_strength: bool = option(False, "Use a random share of that offset.", needs="noise_offset")
    adaptive_noise_scale: float = option(
        0.0, "Add this times the size of each latent channel's mean to the offset.", needs="noise_offset"
    )
    multires_noise_iterations: int = option(0, "Add this many ever coarser levels of noise.", at_least=0, at_most=64)
    multires_noise_discount: float = option(
        0.3, "Each level's strength against the one before.", at_least=0, at_most=1, needs="multires_noise_iterations"
    )
    ip_noise_gamma: float = option(
        0.0, "Input perturbation: noise that the input has and the target lacks.", at_least=0
    )
    ip_noise_gamma_random_strength: bool = option(False, "Use a random share of that.", needs="ip_noise_gamma")


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """Loss."""

    snr_gamma: float | None = option(None, "Min-SNR weighting; 5 is usual.", above=0)
    debiased_estimation_loss: bool = option(False, "Weight by 1 / sqrt(SNR), or for v-prediction by 1 / (SNR + 1).")
    scale_v_pred_loss_like_noise_pred: bool = option(False, "For v-prediction: weight by SNR / (SNR + 1).")
    v_pred_like_loss: float = option(0.0, "For noise prediction: add this much of the velocity's loss.", at_least=0)
    loss_type: Literal["l2", "l1", "huber", "smooth_l1"] = option(
        "l2", "How an error e counts. huber is 2c(sqrt(e^2 + c^2) - c), and smooth_l1 the same over c."
    )
    huber_c: float = option(0.1, "That c, at the highest noise.", above=0, ignored=[when.WITHOUT_HUBER])
    huber_schedule: Literal["snr", "exponential", "constant"] = option(
        "snr", "How c rises towards 1 with less noise.", ignored=[when.WITHOUT_HUBER]
    )
    huber_scale: float = option(
        1.0, "Multiplies an exponential or constant c.", above=0, ignored=[when.WITHOUT_HUBER, when.ON_THE_SNR_SCHEDULE]
    )
    huber_delta: float | None = option(
        None, "With l2, errors past this size count linearly: torch's Huber.", above=0, ignored=[when.WITHOUT_L2]
    )
    min_timestep: int = option(0, "The first timestep trained.", at_least=0)
    max_timestep: int | None = option(None, "Train only timesteps below this.", at_least=1)
    timestep_distribution: Literal["uniform", "logit_normal"] | None = option(
        None, "How timesteps are drawn; by default logit_normal for flow, and else uniform."
    )
    logit_mean: float = option(0.0, "The normal's mean; a higher one gives more noise.", at_least=-10, at_most=10)
    logit_std: float = option(1.0, "Its standard deviation.", above=0)


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """Steps and batch size."""

    seed: int = option(0, "Fixes order, crops, noise, initial weights and validation images.", at_least=0)
    train_batch_size: int = option(
        1,
        "Images in one forward pass of one process.",
        at_least=1,
        at_most=1024,
        exact=False,
        essential=True,
        in_trial=4,
    )
    gradient_accumulation_steps: int = option(
        1, "Batches in one optimizer step.", at_least=1, at_most=4096, exact=False, in_trial=2
    )
    num_train_epochs: int | None = option(
        None, "Passes over the data.", at_least=1, at_most=MAX_STEPS, exact=False, in_trial=False
    )
    max_train_steps: int | None = option(
        None,
        "Optimizer steps; overrides the epochs. With neither, the length follows from the method and the data.",
        at_least=1,
        at_most=MAX_STEPS,
        exact=False,
        instead_of="num_train_epochs",
        overrides=["num_train_epochs"],
        essential=True,
        in_trial=10,
    )
    repeats: int = option(
        1, "How often each image is trained on in an epoch.", at_least=1, at_most=100_000, per_subset=True
    )
    pad_buckets: bool = option(
        False, "Fill each bucket's last batch from that bucket, so that an epoch has as many steps as in kohya."
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """Optimizer."""

    learning_rate: float = option(
        1e-4,
        "The peak learning rate. For Prodigy and D-Adaptation it is 1.",
        at_least=0,
        ignored=[when.WITH_RELATIVE_STEP],
        essential=True,
    )
    scale_lr: bool = option(False, "Multiply the rates by the images in an optimizer step.")
    lr_pattern: tuple[str, ...] = option(
        (),
        "`PATTERN=FACTOR` multiplies the rate of the weights whose names match, as in `up_blocks.0=0.5`.",
        ignored=[when.WITH_ONE_RATE, when.WITH_RELATIVE_STEP],
    )
    optimizer: str = option(
        "adamw",
        "adamw, adamw8bit, adafactor, prodigy, or any class of torch, bitsandbytes or "
        "pytorch_optimizer, such as Lion, CAME or ScheduleFreeAdamW.",
        essential=True,
    )
    optimizer_args: tuple[str, ...] = option((), "Its arguments, such as `weight_decay=0.1 betas=0.9,0.99`.")
    use_8bit_adam: bool = option(
        False, "The same as --optimizer adamw8bit.", instead_of="optimizer", ignored=[when.WITHOUT_ADAMW]
    )
    adam_beta1: float = option(
        0.9, "For AdamW and Prodigy.", at_least=0, below=1, ignored=[when.ON_ADAFACTOR, when.ON_OTHER_OPTIMIZERS]
    )
    adam_beta2: float = option(
        0.999, "For AdamW and Prodigy.", at_least=0, below=1, ignored=[when.ON_ADAFACTOR, when.ON_OTHER_OPTIMIZERS]
    )
    adam_weight_decay: float = option(1e-2, "Decoupled weight decay.", at_least=0, ignored=[when.ON_OTHER_OPTIMIZERS])
    adam_epsilon: float = option(
        1e-8, "For AdamW and Prodigy.", above=0, ignored=[when.ON_ADAFACTOR, when.ON_OTHER_OPTIMIZERS]
    )
    prodigy_beta3: float | None = option(
        None, "Smooths Prodigy's step size; by default the root of beta2.", above=0, ignored=[when.WITHOUT_PRODIGY]
    )
    prodigy_decouple: bool = option(True, "Decouple Prodigy's weight decay.", ignored=[when.WITHOUT_PRODIGY])
    prodigy_use_bias_correction: bool = option(
        True, "Use Adam's bias correction in Prodigy.", ignored=[when.WITHOUT_PRODIGY]
    )
    prodigy_safeguard_warmup: bool = option(
        True, "Keep warm-up out of Prodigy's estimate.", ignored=[when.WITHOUT_PRODIGY]
    )
    max_grad_norm: float = option(1.0, "Clip gradients to this norm; 0 turns clipping off.", at_least=0)
    use_ema: bool = option(False, "Validate and export an exponential moving average (EMA) of the weights.")
    ema_decay: float = option(0.9999, "The average's decay, once warmed up.", at_least=0, below=1, needs="use_ema")


@dataclass(frozen=True, kw_only=True)
class SchedulerOptions:
    """Learning-rate scheduler."""

    lr_scheduler: Literal[
        "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"
    ] = option("constant", "The shape of the learning-rate curve.", ignored=[when.WITH_RELATIVE_STEP], essential=True)
    lr_warmup_steps: int | None = option(
        None,
        "Optimizer steps of warm-up; by default a tenth of the run, up to 500. The constant schedule has none.",
        at_least=0,
        at_most=MAX_STEPS,
        formerly=500,
        ignored=[when.WITHOUT_WARMUP],
        in_trial=2,
    )
    lr_warmup_ratio: float | None = option(
        None,
        "Warm-up as a share of the run.",
        at_least=0,
        below=1,
        instead_of="lr_warmup_steps",
        ignored=[when.WITHOUT_WARMUP],
        overrides=["lr_warmup_steps"],
    )
    lr_min_ratio: float = option(
        0.0, "The rate falls to this share of its peak, not to 0.", at_least=0, at_most=1, ignored=[when.WITHOUT_DECAY]
    )
    lr_period: int | None = option(
        None,
        "Steps from the peak to the floor; by default the whole run. After them, cosine rises again, "
        "cosine_with_restarts starts again, and the others stay.",
        at_least=1,
        at_most=MAX_STEPS,
        ignored=[when.WITHOUT_DECAY],
    )
    lr_num_cycles: int = option(
        1, "Cycles of cosine_with_restarts.", at_least=1, at_most=MAX_STEPS, ignored=[when.WITHOUT_RESTARTS]
    )
    lr_power: float = option(1.0, "The power of the polynomial schedule.", above=0, ignored=[when.WITHOUT_POLYNOMIAL])


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Device and precision."""

    device: Literal["auto", "cuda", "mps", "cpu"] = option("auto", "An absent device is an error.")
    mixed_precision: Literal["no", "fp16", "bf16"] | None = option(
        None, "By default the launcher's choice, else no.", essential=True
    )
    no_autocast: bool = option(False, "Half frozen weights and fp32 trainable ones, each computing in its own dtype.")
    allow_mps_bf16: bool = option(False, "Allow bf16 on Apple silicon with macOS 14 or later.", exact=False)
    allow_tf32: bool = option(False, "Allow TF32 matrix products on NVIDIA GPUs.")
    enable_npu_flash_attention: bool = option(False, "Ascend NPUs are not supported: this stops the run.", stored=False)


@dataclass(frozen=True, kw_only=True)
class MemoryOptions:
    """Memory (VRAM)."""

    max_memory: str | None = option(
        None,
        "Fit in this much VRAM (RAM on a CPU), such as 8GiB; by default what is free.",
        exact=False,
        essential=True,
    )
    gradient_checkpointing: bool | None = option(
        None,
        "Checkpoint every block, or with `false` none until memory runs out; by default as few as fit.",
        exact=False,
    )
    frozen_dtype: Literal["fp16", "bf16", "fp8"] | None = option(
        None, "Quantize a frozen UNet: store it in this dtype, whatever the compute dtype."
    )
    full_bf16: bool = option(False, "Keep trainable weights in bf16, with stochastic rounding.")
    fused_backward: bool = option(False, "Update each weight during backward, so gradients never pile up.")
    vae_precision: Literal["fp32", "fp16", "bf16"] | None = option(
        None, "By default fp32, unless the VAE allows half.", in_trial=False
    )
    vae_tiling: bool = option(False, "Encode and decode in 512 px tiles. Saves memory, but changes latents.")


@dataclass(frozen=True, kw_only=True)
class SpeedOptions:
    """Speed."""

    no_fusion: bool = option(False, "Run the stock transformer blocks of diffusers and peft.")
    compile: bool = option(False, "Compile the transformer blocks with torch.compile.")
    cuda_graphs: bool = option(False, "With --compile, replay the blocks as CUDA graphs. Experimental.")
    attention_backend: Literal["auto", "flash", "efficient", "cudnn", "math"] = option(
        "auto", "torch's kernel for all attention that it can do. The doctor's report says which is fastest."
    )


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """Validation and sample images."""

    validation_prompt: tuple[str, ...] = option(
        (),
        "Prompts for sample images, made before, during and after training; or kohya's file of them, which is read "
        "again at each validation.",
        exact=False,
        essential=True,
    )
    validation_negative_prompt: str = option("", "What those images should not show.", exact=False)
    validation_size: str | None = option(
        None, "Their width and height, such as 832x1216; by default the resolution.", exact=False, in_trial=False
    )
    validation_sampler: SamplerName | None = option(None, "By default the base model's scheduler.", exact=False)
    num_validation_images: int = option(
        4, "Images for each prompt; 2 for those that --score makes.", at_least=0, at_most=256, exact=False, in_trial=1
    )
    validation_steps: int | None = option(
        None, "Validate every this many steps; 500 if unset.", at_least=1, exact=False
    )
    validation_epochs: int | None = option(
        None, "Validate every this many epochs.", at_least=1, exact=False, instead_of="validation_steps"
    )
    validation_inference_steps: int = option(
        25, "Denoising steps for a validation or class image.", at_least=1, at_most=999, exact=False, in_trial=8
    )
    validation_guidance_scale: float = option(5.0, "Classifier-free guidance for the same.", at_least=0, exact=False)
    validation_split: float = option(0.0, "Hold out this share of the images and track its loss.", at_least=0, below=1)


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """Scores."""

    score: bool = option(False, "Score the sample images, and name the best snapshot in best.json.", exact=False)
    score_model: str = option(SCORE_MODEL, "A DINOv2 model: a Hub name or folder.", exact=False, needs="score")
    score_prompt_model: str = option(
        SCORE_PROMPT_MODEL, "A SigLIP model, for prompt following; `none` does without.", exact=False, needs="score"
    )
    score_draft_steps: int = option(
        8,
        "Score drafts of this many denoising steps, and sample only the chosen snapshot in full; 0 makes no drafts.",
        at_least=0,
        at_most=999,
        exact=False,
        needs="score",
    )
    stop_when_done: bool = option(False, "With --score, end the run once its snapshots no longer improve.", exact=False)
    score_class_prompt: str | None = option(
        None,
        "A prompt that training should leave alone, such as `a dog`; by default --class_prompt, else from the "
        "words after the first of --trigger_word, else `a photo`.",
        exact=False,
        needs="score",
    )


@dataclass(frozen=True, kw_only=True)
class SnapshotOptions:
    """Snapshots and saved weights."""

    snapshot_steps: int | None = option(
        None,
        "Write ready-to-use weights to snapshots/ every this many steps. An adapter also gets one at each "
        "validation, unless this is 0.",
        at_least=0,
        exact=False,
    )
    snapshot_epochs: int | None = option(
        None, "The same, every this many epochs.", at_least=1, exact=False, instead_of="snapshot_steps"
    )
    output_name: str | None = option(
        None,
        "Names the final file for ComfyUI, NAME.safetensors, and the snapshots, which else take the folder's name.",
        exact=False,
        creates=True,
    )
    no_metadata: bool = option(False, "Record in the weights' header only what loading needs.", exact=False)
    publish_tags: bool = option(
        False, "Record every tag of the captions in a LoRA's header, as kohya does. Anyone can read them.", exact=False
    )
    save_precision: Literal["fp32", "fp16", "bf16"] | None = option(
        None, "For snapshots and the final weights; by default as trained, and fp16 in a whole checkpoint.", exact=False
    )


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Output and checkpoints."""

    output_dir: str = option(
        "sdxl-output", "Where weights, checkpoints, images and logs go.", exact=False, essential=True, creates=True
    )
    overwrite_output_dir: bool = option(
        False,
        "Delete what an earlier run wrote there. Other files in the way are set aside.",
        stored=False,
        in_trial=False,
    )
    checkpointing_steps: int = option(
        500, "Save a checkpoint every this many steps and at the end; 0 saves none.", at_least=0, exact=False
    )
    checkpointing_minutes: float = option(
        5.0,
        "Between those, also save one this often, which the next replaces; 0 saves none.",
        at_least=0,
        exact=False,
        needs="checkpointing_steps",
    )
    checkpoints_total_limit: int | None = option(
        None, "Keep this many, besides the best.", at_least=1, exact=False, ignored=[when.WITHOUT_CHECKPOINTS]
    )
    resume_from_checkpoint: str | None = option(
        None,
        "A checkpoint folder, or `latest`. Options that are not given are taken from it.",
        stored=False,
        essential=True,
        in_trial=False,
    )


@dataclass(frozen=True, kw_only=True)
class LoggingOptions:
    """Logging."""

    report_to: Literal["tensorboard", "wandb", "all", "none"] = option("tensorboard", "Trackers.", exact=False)
    logging_dir: str = option(
        "logs",
        "TensorBoard's folder, inside the output folder.",
        exact=False,
        ignored=[when.WITHOUT_TENSORBOARD],
        creates=True,
    )
    tracker_project_name: str = option(
        "sdxl-training", "The project name in the trackers.", exact=False, ignored=[when.WITHOUT_TRACKERS], creates=True
    )
    debug_loss: bool = option(False, "Log each image's loss under its name.", exact=False)


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    """Uploading."""

    push_to_hub: bool = option(False, "Upload the weights and the model card at the end.", exact=False, in_trial=False)
    hub_model_id: str | None = option(
        None, "The repository; by default the output folder's name.", exact=False, needs="push_to_hub", in_trial=False
    )
    hub_private_repo: bool = option(
        False, "Upload in private, as by default.", exact=False, needs="push_to_hub", in_trial=False
    )
    hub_public_repo: bool = option(
        False,
        "Upload where anyone can download it.",
        exact=False,
        needs="push_to_hub",
        instead_of="hub_private_repo",
        in_trial=False,
    )
    overwrite_hub_repo: bool = option(
        False,
        "Replace the card and weights in a repository that this run did not fill.",
        stored=False,
        needs="push_to_hub",
        in_trial=False,
    )


@dataclass(frozen=True, kw_only=True)
class ObsoleteOptions:
    """Obsolete."""

    local_rank: int = option(-1, "The launcher sets the rank.", obsolete=True)
    enable_xformers_memory_efficient_attention: bool = option(False, "torch's own attention is used.", obsolete=True)
    set_grads_to_none: bool = option(False, "Gradients are always set to None.", obsolete=True)
