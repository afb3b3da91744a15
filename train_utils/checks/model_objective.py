"""Measuring what a model predicts, since many v-prediction and flow checkpoints do not say, or say epsilon.

The measures hold on any image, even one that the model could not draw:

    objective      error against the noise,    response to the noise
                   at high noise               at high noise    at low noise
    epsilon        about 0                     1                below 1
    flow           the image's own size        1                any
    v_prediction   about 1                     about 0          0.5 to 0.8
    untrained      about 1                     0                0

The response is how much of a change in the noise comes out in the prediction.
"""

from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor

from ..console import warn
from ..diffusion import NoiseSchedule, is_edm
from ..diffusion.scheduler_configs import SDXL_SCHEDULER
from ..errors import TrainingError
from ..loading.batch import Batch
from ..models import BaseModel
from ..sampling.denoising import Denoiser

IMAGES = 3
LOW_NOISE = 250
HIGH_NOISE = 980
MOST_ERROR_OF_EPSILON = 0.05  # Even a model that ignored the image would have 0.006 times the latents' variance.
LEAST_ERROR_OF_FLOW = 0.1


class Pass(NamedTuple):
    noise: Tensor
    prediction: Tensor


def _passes(model: Denoiser, batches: Sequence[Batch], timestep: int, purpose: str) -> list[Pass]:
    """The model's prediction for each batch, with SDXL's noise. Another `purpose` draws other noise."""
    passes = []
    for batch in batches:
        schedule = NoiseSchedule(SDXL_SCHEDULER, batch.latents.device)
        timesteps = torch.full((len(batch),), timestep, device=batch.latents.device)
        noise = batch.normal(purpose, *batch.latents.shape[1:])
        prediction = model(schedule.add_noise(batch.latents, noise, timesteps), timesteps, batch)
        passes.append(Pass(noise, prediction.float()))
    return passes


def _response(first: Sequence[Pass], second: Sequence[Pass]) -> float:
    responses = []
    for one, other in zip(first, second, strict=True):
        change = one.noise - other.noise
        responses.append((((one.prediction - other.prediction) * change).mean() / change.square().mean()).item())
    return mean(responses)


@torch.no_grad()
def measure_objective(model: Denoiser, batches: Sequence[Batch]) -> str | None:
    """The prediction type that clearly fits the model, if one does."""
    at_high_noise = _passes(model, batches, HIGH_NOISE, "first")
    error = mean((prediction - noise).square().mean().item() for noise, prediction in at_high_noise)
    if error < MOST_ERROR_OF_EPSILON:
        return "epsilon"

    high = _response(at_high_noise, _passes(model, batches, HIGH_NOISE, "second"))
    if 0.8 < high < 1.3 and error > LEAST_ERROR_OF_FLOW:
        return "flow"

    low = _response(_passes(model, batches, LOW_NOISE, "first"), _passes(model, batches, LOW_NOISE, "second"))
    return "v_prediction" if high < 0.35 and low > max(high, 0) + 0.25 else None


def check_model_fits(model: Denoiser, batches: Sequence[Batch], base: BaseModel) -> str | None:
    """Stop if the model clearly predicts something else than its files claim. Returns what was measured.

    What a flag or the script says always wins.
    """
    schedule = base.schedule
    if is_edm(schedule.config):  # Its noise levels and times are not SDXL's.
        return None
    measured = measure_objective(model, batches[:IMAGES])
    if measured in (None, schedule.prediction_type):
        return measured
    if base.opts.prediction_type or schedule.scheduler_class:
        warn(
            f"the model predicts {measured} so far, so this run converts it to {schedule.prediction_type}, as the "
            "command, a config or the script asks. That takes a long run"
        )
        return measured

    advice = f"Pass --prediction_type {measured}"
    if measured == "v_prediction":
        advice += ", with --zero_terminal_snr if its page asks for that (ztsnr)"
    elif measured == "flow":
        advice += ", with the --flow_shift that its page gives"
    if is_edm({"_class_name": base.objective.stored_scheduler}):
        advice += ", or --edm_config use if it is an EDM model"
    raise TrainingError(
        f"measured on your images, the model predicts {measured}, and not {schedule.prediction_type} as taken from "
        f"{base.objective.source}. {advice}. To convert it instead, pass --prediction_type {schedule.prediction_type}"
    )
