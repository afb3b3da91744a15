"""How much an error counts: by its size, and by its timestep."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..options.groups import LossOptions
from .schedule import NoiseSchedule

MAX_SNR = 1000  # The first timestep's is above this, and would stand out in a weight.


def squared_error(prediction: Tensor, target: Tensor, huber_delta: float | None = None) -> Tensor:
    """Per element. With `huber_delta` it grows only linearly past that distance, so outliers count for less."""
    if huber_delta is None:
        return (prediction.float() - target).square()
    return 2 * F.huber_loss(prediction.float(), target, reduction="none", delta=huber_delta)


def _huber_threshold(schedule: NoiseSchedule, timesteps: Tensor, opts: LossOptions) -> Tensor:
    """The scheduled ones fall from about 1 for a clean image to `huber_c` for pure noise (arXiv:2403.16728)."""
    if opts.huber_schedule == "snr":
        return (1 - opts.huber_c) / (1 + schedule.snr(timesteps).rsqrt()).square() + opts.huber_c
    exponent = timesteps / schedule.length if opts.huber_schedule == "exponential" else torch.ones_like(timesteps)
    return opts.huber_scale * opts.huber_c**exponent


def prediction_error(
    prediction: Tensor, target: Tensor, schedule: NoiseSchedule, timesteps: Tensor, opts: LossOptions
) -> Tensor:
    """Per element, by `--loss_type`. The smooth ones are quadratic for errors below a threshold c, and then linear."""
    if opts.loss_type == "l2":
        return squared_error(prediction, target, opts.huber_delta)
    error = prediction.float() - target
    if opts.loss_type == "l1":
        return error.abs()
    c = _huber_threshold(schedule, timesteps, opts).view(-1, 1, 1, 1)
    smooth = 2 * ((error.square() + c.square()).sqrt() - c)
    return c * smooth if opts.loss_type == "huber" else smooth


def snr_weights(schedule: NoiseSchedule, timesteps: Tensor, opts: LossOptions) -> Tensor:
    """Per sample: the product of the weightings that are asked for, each a function of the signal-to-noise ratio."""
    weights = schedule.loss_weights(timesteps, opts.snr_gamma)
    if not (opts.debiased_estimation_loss or opts.scale_v_pred_loss_like_noise_pred or opts.v_pred_like_loss):
        return weights
    snr = schedule.snr(timesteps).clamp(max=MAX_SNR)
    noise_share = snr / (snr + 1)  # The squared error in the noise, over that in the velocity.
    if opts.scale_v_pred_loss_like_noise_pred:
        weights = weights * noise_share
    if opts.v_pred_like_loss:
        weights = weights * (1 + opts.v_pred_like_loss / noise_share)
    if opts.debiased_estimation_loss:  # arXiv:2310.08442
        weights = weights * (snr.rsqrt() if schedule.prediction_type == "epsilon" else 1 / (snr + 1))
    return weights
