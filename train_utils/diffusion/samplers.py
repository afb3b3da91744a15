"""The samplers that people ask for by name, as diffusers' schedulers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch

from ..errors import TrainingError
from .schedule import is_edm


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
}
KOHYA_NAMES = {"k_euler": "euler", "k_euler_a": "euler_a", "dpmsolver++": "dpmpp_2m"}


def known_sampler(name: str) -> str | None:
    """Our name for one that is given as here or as in kohya."""
    name = KOHYA_NAMES.get(name.lower(), name.lower())
    return name if name in SAMPLERS else None


def check_sampler(name: str | None, config: Mapping[str, Any]) -> None:
    if name and name not in SAMPLERS:
        raise TrainingError(f"the samplers are {', '.join(SAMPLERS)}; not {name!r}")
    if name and is_edm(config):
        raise TrainingError(f"a model with an EDM schedule takes only its own sampler, not {name}")


def make_scheduler(name: str | None, config: Mapping[str, Any]) -> Any:
    """With the noise schedule and prediction type of the model's `config`. Without a name, the model's own."""
    if name is None:
        return getattr(diffusers, config["_class_name"]).from_config(config)
    sampler = SAMPLERS[name]
    own = {"use_karras_sigmas": False, **sampler.settings}
    return getattr(diffusers, sampler.scheduler).from_config({**config, **own})


def set_steps(scheduler: Any, steps: int) -> None:
    """As `scheduler.set_timesteps`, without two faults that show with zero terminal SNR."""
    scheduler.set_timesteps(steps)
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


def title_of(name: str | None, config: Mapping[str, Any]) -> str:
    own = (each.title for each in SAMPLERS.values() if each.scheduler == config["_class_name"])
    return SAMPLERS[name].title if name else next(own, config["_class_name"])
