"""The command's own flags, and the training options that they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ...options import TrainOptions, option, refuse_if
from ...options.groups import PredictionType, SamplerName
from ...options.pairs import width_and_height
from ...options.resuming import is_written_by_a_run, with_former_values
from ...options.specs import specs_of
from ...options.subsets import subset_specs

AS_IN_TRAINING = {  # Where the two names differ.
    "base": "pretrained_model_name_or_path",
    "vae": "pretrained_vae_model_name_or_path",
    "prompt": "validation_prompt",
    "negative_prompt": "validation_negative_prompt",
    "num_images": "num_validation_images",
    "size": "validation_size",
    "steps": "validation_inference_steps",
    "guidance_scale": "validation_guidance_scale",
    "sampler": "validation_sampler",
}
# These describe one machine or one model, not the weights.
NOT_FROM_THE_RUN = ("device", "max_memory", "score", "stop_when_done", "num_validation_images")
OF_THE_BASE_MODEL = ("pretrained_vae_model_name_or_path", "revision", "variant", "tokenizer_name", "vae_precision")
FLAWS_OF_PROMPTS = ("path_as_prompt", "placeholder")
OF_THE_DATASET = ("dataset_name", "metadata_file", "subsets", "mask_data_dir", "masked_loss", "max_train_samples")


@dataclass(frozen=True, kw_only=True)
class WeightOptions:
    """Weights."""

    weights: tuple[str, ...] = option((), "Each RUN_OR_FILE, if they do not come first.")
    snapshots: tuple[str, ...] = option((), "From each run's snapshots: `all`, `best`, or steps.")
    strength: tuple[float, ...] = option((), "Of an adapter, ControlNet or T2I-Adapter; by default 1.")
    base: str | None = option(None, "The base model: a Hub name, folder or .safetensors file; by default the run's.")
    vae: str | None = option(None, "Another VAE.")
    model_config: str | None = option(None, "The configs and tokenizers for a single file; by default SDXL's.")
    variant: str | None = option(None, "The variant of the base's weight files.")
    prediction_type: PredictionType | None = option(None, "Override the model's.")
    zero_terminal_snr: bool | None = option(None, "For a v-prediction model that was trained so.")
    flow_shift: float | None = option(None, "For flow; by default as trained, else 3.", above=0, at_most=100)
    latent_scale: float | None = option(
        None, "Latents are (the VAE's - offset) * scale; by default as trained.", above=0
    )
    latent_offset: float | None = option(None, "That offset.")


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """Images; what is not given is as in the run's validation."""

    prompt: tuple[str, ...] = option((), "Prompts, with any of kohya's switches; or its file of them.")
    negative_prompt: str | None = option(None, "What the images should not show.")
    image: tuple[str, ...] = option(
        (), "The control (a photo, after --control_from) or the image to change: one, or one for each prompt."
    )
    mask: tuple[str, ...] = option(
        (), "For an inpainting model, white where --image is filled in, black or transparent where it is kept."
    )
    output_dir: str = option("samples", "Where the images go.")
    num_images: int | None = option(None, "For each prompt; by default 1, or 4 with --score.", at_least=1, at_most=256)
    seed: int | None = option(None, "The first image's. Each further one takes the next number.", at_least=0)
    size: str | None = option(None, "Width and height, such as 832x1216.")
    steps: int | None = option(None, "Denoising steps.", at_least=1, at_most=999)
    guidance_scale: float | None = option(None, "Classifier-free guidance.", at_least=0)
    image_guidance_scale: float | None = option(None, "InstructPix2Pix's guidance towards --image.", at_least=0)
    sampler: SamplerName | None = option(None, "By default the base model's scheduler.")


@dataclass(frozen=True, kw_only=True)
class JudgingOptions:
    """Scores."""

    score: bool = option(False, "Score the images, and name the best weights in best.json.")
    train_data_dir: str | None = option(None, "The training images; by default the run's.", needs="score")
    score_model: str | None = option(None, "A DINOv2 model: a Hub name or folder.", needs="score")
    score_prompt_model: str | None = option(None, "A SigLIP model, for prompt following.", needs="score")
    score_class_prompt: str | None = option(None, "A prompt that should not change, such as `a dog`.", needs="score")


@dataclass(frozen=True, kw_only=True)
class MachineOptions:
    """Device and memory."""

    device: Literal["auto", "cuda", "mps", "cpu"] = option("auto", "An absent device is an error.")
    mixed_precision: Literal["no", "fp16", "bf16"] | None = option(None, "By default the run's, else fp16 on a GPU.")
    frozen_dtype: Literal["fp16", "bf16", "fp8"] | None = option(None, "Store the UNet in this dtype.")
    vae_tiling: bool | None = option(None, "Decode in tiles.")
    allow_mps_bf16: bool | None = option(None, "Allow bf16 on Apple silicon.")
    max_memory: str | None = option(None, "Fit in this much VRAM (RAM on a CPU); by default what is free.")
    cache_dir: str | None = option(None, "Where downloaded models are kept.")
    hub_token: str | None = option(None, "The token for the Hub.")


def _without_paired_folders(subset: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a subset's folders of paired images, which are options of the run's own script and are not read here."""
    return {name: value for name, value in subset.items() if name in subset_specs()}


@dataclass(frozen=True, kw_only=True)
class SampleOptions(MachineOptions, JudgingOptions, ImageOptions, WeightOptions):
    """All of the sample command's flags."""

    def __post_init__(self) -> None:
        refuse_if(not self.weights, "name a run's folder, a weights file or a folder of LoRA files first; see --help")
        width_and_height("--size", self.size)
        for name, spec in specs_of(type(self)).items():
            needed = spec.rules.needs
            if needed and getattr(self, name):
                refuse_if(not getattr(self, needed), f"--{name} needs --{needed}")

    def over(self, run: Mapping[str, Any]) -> TrainOptions:
        """Merge these flags over the run's options, which are from its config.toml."""
        specs = specs_of(TrainOptions)
        if is_written_by_a_run(run):  # Prompts are read as the run read its captions.
            run = with_former_values(run, specs)
        if self.prompt:  # What the run let pass in its own prompts is a mistake in these.
            run = {**run, "tolerate": [flaw for flaw in run.get("tolerate", ()) if flaw not in FLAWS_OF_PROMPTS]}

        left_out = set(NOT_FROM_THE_RUN)
        if self.base:
            left_out.update(OF_THE_BASE_MODEL)
        if self.train_data_dir:
            left_out.update(OF_THE_DATASET)
        values = {name: value for name, value in run.items() if name in specs and name not in left_out}
        values["subsets"] = [_without_paired_folders(subset) for subset in values.get("subsets", ())]
        values["num_validation_images"] = 4 if self.score else 1
        values["snapshot_steps"] = None
        values.setdefault("score_class_prompt", run.get("class_prompt"))

        for flag, value in vars(self).items():
            name = AS_IN_TRAINING.get(flag, flag)
            if name in specs and value not in (None, ()):
                values[name] = value
        return TrainOptions(**values)
