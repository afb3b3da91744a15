"""The samplers that people ask for by name, as diffusers' schedulers."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch
from torch import Tensor

from ..errors import TrainingError
from .scheduler_configs import Config, is_edm, prediction_type_of


class Sampler(NamedTuple):
    title: str  # As A1111 writes it into an image.
    scheduler: str
    settings: Mapping[str, Any] = {}


_DPM = "DPMSolverMultistepScheduler"
SAMPLERS = {
    "euler": Sampler("Euler", "EulerDiscreteScheduler"),
    "euler_a": Sampler("Euler a", "EulerAncestralDiscreteScheduler"),
    "ddim": Sampler("DDIM", "DDIMScheduler", {"clip_sample": False}),  # Its default clips as if latents were pixels.
    "dpmpp_2m": Sampler("DPM++ 2M", _DPM, {"algorithm_type": "dpmsolver++"}),
    "dpmpp_2m_karras": Sampler("DPM++ 2M Karras", _DPM, {"algorithm_type": "dpmsolver++", "use_karras_sigmas": True}),
    "dpmpp_2m_sde": Sampler("DPM++ 2M SDE", _DPM, {"algorithm_type": "sde-dpmsolver++"}),
    "unipc": Sampler("UniPC", "UniPCMultistepScheduler"),
    "lcm": Sampler("LCM", "LCMScheduler"),
}
# For rectified flow, Euler's methods are DPM-Solver++ of the first order, and DDIM is the same as Euler.
FLOW_SAMPLERS = {
    "euler": Sampler("Euler", _DPM, {"algorithm_type": "dpmsolver++", "solver_order": 1}),
    "euler_a": Sampler("Euler a", _DPM, {"algorithm_type": "sde-dpmsolver++", "solver_order": 1}),
    "ddim": Sampler("DDIM", _DPM, {"algorithm_type": "dpmsolver++", "solver_order": 1}),
    "dpmpp_2m": Sampler("DPM++ 2M", _DPM, {"algorithm_type": "dpmsolver++", "solver_order": 2}),
    "dpmpp_2m_sde": Sampler("DPM++ 2M SDE", _DPM, {"algorithm_type": "sde-dpmsolver++", "solver_order": 2}),
    "unipc": Sampler("UniPC", "UniPCMultistepScheduler", {"solver_order": 2}),
}
KOHYA_NAMES = {"k_euler": "euler", "k_euler_a": "euler_a", "dpmsolver++": "dpmpp_2m"}


def known_sampler(name: str) -> str | None:
    """Our name for one that is given as here or as in kohya."""
    name = KOHYA_NAMES.get(name.lower(), name.lower())
    return name if name in SAMPLERS else None


def _samplers_for(config: Config) -> Mapping[str, Sampler]:
    if is_edm(config):
        return {}
    return FLOW_SAMPLERS if prediction_type_of(config) == "flow" else SAMPLERS


def draft_sampler(name: str | None, config: Config) -> str | None:
    """The sampler for a quick stand-in of an image by the sampler `name`. A distilled or EDM model keeps its own."""
    is_distilled = title_of(name, config) == SAMPLERS["lcm"].title
    return name if is_distilled or not _samplers_for(config) else "dpmpp_2m"


def _sampler(name: str, config: Config) -> Sampler:
    samplers = _samplers_for(config)
    if not samplers:
        raise TrainingError(f"a model with an EDM schedule takes only its own sampler, not {name}")
    if name not in samplers:
        raise TrainingError(f"the samplers are {', '.join(samplers)} for this model; not {name!r}")
    return samplers[name]


def make_scheduler(name: str | None, config: Config, default_class: Any = None) -> Any:
    """The named sampler, on the noise schedule and prediction type of `config`. Without a name, the config's own."""
    if name is not None:
        sampler = _sampler(name, config)
        settings = {**config, "use_karras_sigmas": False, **sampler.settings}
        return getattr(diffusers, sampler.scheduler).from_config(settings)
    kind = default_class or diffusers_class(config)
    # A config keeps the settings of the scheduler that it was made from, of which diffusers would warn each time.
    known = {name for owner in kind.__mro__ for name in inspect.signature(owner.__init__).parameters}
    settings = {key: value for key, value in config.items() if key in known or key.startswith("_")}
    return kind.from_config(settings)


def diffusers_class(config: Config) -> Any:
    """The scheduler class that a config names."""
    name = str(config.get("_class_name"))
    if not (name.endswith("Scheduler") and hasattr(diffusers, name)):
        raise TrainingError(f"{name} is not one of diffusers' schedulers, so only a script that defines it can sample")
    return getattr(diffusers, name)


def set_steps(scheduler: Any, steps: int) -> None:
    """As `scheduler.set_timesteps`, without the faults that show with zero terminal SNR or a high flow shift."""
    try:
        scheduler.set_timesteps(steps)
    except ValueError as error:  # LCM, for one, takes at most 50.
        raise TrainingError(f"{type(scheduler).__name__} cannot sample in {steps} steps: {error}") from error
    if scheduler.config.get("use_flow_sigmas"):
        scheduler.set_begin_index(0)  # If the first two times round to the same, it would start at the second.
    # For some step counts, such as 61, trailing spacing rounds its way to one more step, at timestep -1.
    if len(scheduler.timesteps) == steps + 1 and scheduler.timesteps[-1] == -1:
        scheduler.timesteps = scheduler.timesteps[:-1]
        if hasattr(scheduler, "sigmas"):
            scheduler.sigmas = torch.cat([scheduler.sigmas[:steps], scheduler.sigmas[-1:]])

    # Sigma rises so steeply at the last timesteps that several of Karras' sigmas round to the same one. The scheduler
    # would then start at its second step. The UNet takes fractional timesteps too, so leave them unrounded.
    has_repeats = len(scheduler.timesteps.unique()) < len(scheduler.timesteps)
    if has_repeats and scheduler.config.get("rescale_betas_zero_snr") and len(getattr(scheduler, "sigmas", ())) > steps:
        alphas_cumprod = scheduler.alphas_cumprod.double()
        log_sigmas = ((1 - alphas_cumprod) / alphas_cumprod).log() / 2
        timesteps = np.interp(scheduler.sigmas[:-1].log().numpy(), log_sigmas.numpy(), np.arange(len(log_sigmas)))
        scheduler.timesteps = torch.from_numpy(timesteps).float()


def title_of(name: str | None, config: Config) -> str:
    """The name by which A1111 knows the sampler, or else the scheduler's class."""
    if name:
        return SAMPLERS[name].title
    for sampler in _samplers_for(config).values():
        has_settings = all(config.get(key, value) == value for key, value in sampler.settings.items())
        if sampler.scheduler == config["_class_name"] and has_settings:
            return sampler.title
    return config["_class_name"]


def step(scheduler: Any, prediction: Tensor, time: Tensor, latents: Tensor, generator: Any) -> Tensor:
    """One denoising step. Only the schedulers that add noise take a generator."""
    adds_noise = "generator" in inspect.signature(scheduler.step).parameters
    arguments = {"generator": generator} if adds_noise else {}
    with torch.autocast("cpu", enabled=False):
        return scheduler.step(prediction, time, latents, **arguments).prev_sample
