"""What a report tells of using a result in ComfyUI. The wording is in comfyui.html.jinja."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..diffusion import NoiseSchedule, is_edm
from ..models import BaseModel
from ..models.peft_adapters import embedding_files
from ..run.guide import sampling_notes
from ..run.output_folder import run_folder_of
from ..run.results import Result
from ..sampling.prompts import Prompt

SAMPLERS = {  # By diffusers' class.
    "EulerDiscreteScheduler": "euler",
    "EDMEulerScheduler": "euler",
    "EulerAncestralDiscreteScheduler": "euler_ancestral",
    "DDIMScheduler": "ddim",
    "DDPMScheduler": "ddpm",
    "HeunDiscreteScheduler": "heun",
    "LMSDiscreteScheduler": "lms",
    "UniPCMultistepScheduler": "uni_pc_bh2",
    "LCMScheduler": "lcm",
}
DPM_SOLVERS = {  # By algorithm and order.
    ("dpmsolver++", 1): "euler",
    ("dpmsolver++", 2): "dpmpp_2m",
    ("sde-dpmsolver++", 1): "euler_ancestral",
    ("sde-dpmsolver++", 2): "dpmpp_2m_sde",
}
SCHEDULERS_BY_SIGMAS = {
    "use_karras_sigmas": "karras",
    "use_exponential_sigmas": "exponential",
    "use_beta_sigmas": "beta",
    "use_flow_sigmas": "simple",
}
SCHEDULERS_BY_SPACING = {"leading": "ddim_uniform", "trailing": "simple", "linspace": "normal"}
PREDICTIONS = {"v_prediction": "v_prediction", "sample": "x0"}  # As ModelSamplingDiscrete names them.


def sampler_names(schedule: NoiseSchedule, sampler: str | None) -> tuple[str | None, str]:
    """KSampler's `sampler_name`, if ComfyUI has that sampler, and the `scheduler` with the nearest noise levels."""
    scheduler = schedule.scheduler(sampler)
    config = scheduler.config
    class_name = type(scheduler).__name__
    name = SAMPLERS.get(class_name)
    if class_name.endswith("DPMSolverMultistepScheduler"):
        name = DPM_SOLVERS.get((config["algorithm_type"], config["solver_order"]))

    if is_edm(schedule.config):
        return name, config.get("sigma_schedule", "karras")
    if name == "lcm":  # It has timesteps of its own, which start at the last.
        return name, "simple"
    by_sigmas = next((known for key, known in SCHEDULERS_BY_SIGMAS.items() if config.get(key)), None)
    return name, by_sigmas or SCHEDULERS_BY_SPACING.get(config.get("timestep_spacing"), "normal")


def _shareable_name(file: Path) -> str:
    """The file's place in its run's folder, or else its name. A UNet's is told from other files by its folder."""
    file = file.parent.resolve() / file.name
    is_unet = file.parent.name == "unet"
    folder = file.parent.parent if is_unet else file.parent
    return file.relative_to(run_folder_of(folder) or folder).as_posix()


@dataclass(frozen=True, kw_only=True)
class Guide:
    """One result, and how its sample images were made."""

    result: Result
    base: BaseModel  # The model that it is sampled on.
    prompts: Sequence[Prompt]
    trigger: str | None
    label: str  # Which weights these are.
    is_recommended: bool = False
    strengths: Sequence[float] = (1.0,)
    image_guidance: float | None = None

    @property
    def file(self) -> str | None:
        return _shareable_name(self.result.file) if self.result.file else None

    @property
    def embeddings(self) -> dict[str, Path]:
        """Each new token's file, in the result's folder."""
        return {word: Path(file) for word, file in embedding_files(self.base.tokenizers.new_words).items()}

    @property
    def input_channels(self) -> int:
        return self.result.input_channels() or self.base.configs["unet"]["in_channels"]

    @property
    def prediction(self) -> str | None:
        """ModelSamplingDiscrete's `sampling`, if the model needs that node."""
        return None if self.is_edm else PREDICTIONS.get(self.base.schedule.prediction_type)

    @property
    def is_edm(self) -> bool:
        return is_edm(self.base.schedule.config)

    @property
    def notes(self) -> list[str]:
        return sampling_notes(self.base)

    @property
    def settings(self) -> list[dict[str, Any]]:
        """Each distinct set of KSampler's values and image size, with the prompts that have it."""
        prompts_by_values: dict[tuple[Any, ...], list[str]] = {}
        for prompt in self.prompts:
            if not prompt.is_class:
                cfg = max(1.0, prompt.guidance_scale)  # Below 1 there is no guidance here, which is 1 in ComfyUI.
                names = sampler_names(self.base.schedule, prompt.sampler)
                values = (*names, prompt.steps, cfg, prompt.seed, prompt.size)
                prompts_by_values.setdefault(values, []).append(prompt.text)
        keys = ("sampler", "scheduler", "steps", "cfg", "seed", "size")
        return [dict(zip(keys, values, strict=True), prompts=texts) for values, texts in prompts_by_values.items()]

    @property
    def has_zero_negative(self) -> bool:
        """Whether some image was guided away from zeros, where ComfyUI would encode the empty text."""
        is_zeroed = self.base.index.get("force_zeros_for_empty_prompt", True)
        return is_zeroed and any(not prompt.negative and prompt.guidance_scale > 1 for prompt in self.prompts)
