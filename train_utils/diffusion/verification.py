"""Whether a scheduler can sample a model that was trained on a schedule. It needs no model, and takes milliseconds."""

import torch

from ..errors import TrainingError, summary
from .samplers import set_steps, step
from .schedule import NoiseSchedule

STEPS = 20
LEAST_SIGMA = 0.3  # With less noise than this, rounding a time to a timestep changes it too much to judge.
TOLERANCE = 0.15


def _mismatch(schedule: NoiseSchedule, sampler: str | None) -> str | None:
    """Sample with a perfect model of a dataset that has one image."""
    generator = torch.Generator().manual_seed(0)
    image, start = torch.randn(2, 1, 4, 32, 32, generator=generator)
    scheduler = schedule.scheduler(sampler)
    set_steps(scheduler, STEPS)
    latents = start * scheduler.init_noise_sigma
    for time in scheduler.timesteps:
        mix = schedule.coefficients_at(time)
        noise = mix.noise_in(scheduler.scale_model_input(latents, time), image)
        if mix.sigma > LEAST_SIGMA and not abs(noise.std() - 1) < TOLERANCE:
            return f"at time {time:g}, the model gets {noise.std():.2f} times the noise that it was trained on"
        latents = step(scheduler, mix.target(image, noise), time, latents, generator)
    error = (latents - image).std()
    return None if error < TOLERANCE else f"a perfect model's image is off by {error:.2f} standard deviations"


def check_scheduler_fits(schedule: NoiseSchedule, sampler: str | None = None) -> None:
    """Stop if the schedule's scheduler, or the named sampler, would get a wrong image from a perfect model."""
    name = sampler or schedule.config["_class_name"]
    try:
        mismatch = _mismatch(schedule, sampler)
    except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
        raise TrainingError(f"SDXL's pipelines cannot run {name}: {summary(error)}", on_every_rank=True) from error
    if not mismatch:
        return
    if schedule.config.get("clip_sample") and sampler is None:
        advice = "It clips the latents as if they were pixels; create it with clip_sample=False"
    else:
        advice = "Give base.noise_schedule a scheduler= with the same noise levels and prediction type"
    raise TrainingError(
        f"{name} does not sample what {type(schedule).__name__} trains: {mismatch}. {advice}", on_every_rank=True
    )
