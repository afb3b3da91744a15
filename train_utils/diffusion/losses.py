"""How much an error counts: by its size, and by its timestep."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import TrainingError
from ..options.groups import LossOptions
from .schedule import NoiseSchedule

MAX_SNR = 1000  # The first timestep's is above this, and would stand out in a weight.


def squared_error(prediction: Tensor, target: Tensor, huber_delta: float | None = None) -> Tensor:
    """Each element's squared error. With `huber_delta` it grows only linearly past that distance."""
    if huber_delta is None:
        return (prediction.float() - target).square()
    return 2 * F.huber_loss(prediction.float(), target, reduction="none", delta=huber_delta)


def _huber_threshold(schedule: NoiseSchedule, timesteps: Tensor, opts: LossOptions) -> Tensor:
    """Each sample's c. On a schedule it falls from 1 for a clean image to `huber_c` for noise (arXiv:2403.16728)."""
    if opts.huber_schedule == "snr":
        return (1 - opts.huber_c) / (1 + schedule.snr(timesteps).rsqrt()).square() + opts.huber_c
    exponent = timesteps / schedule.length if opts.huber_schedule == "exponential" else torch.ones_like(timesteps)
    return opts.huber_scale * opts.huber_c**exponent


def prediction_error(
    prediction: Tensor, target: Tensor, schedule: NoiseSchedule, timesteps: Tensor, opts: LossOptions
) -> Tensor:
    """Each element's error, by `--loss_type`. huber and smooth_l1 are quadratic below a threshold c, then linear."""
    if opts.loss_type == "l2":
        return squared_error(prediction, target, opts.huber_delta)
    error = prediction.float() - target
    if opts.loss_type == "l1":
        return error.abs()
    c = _huber_threshold(schedule, timesteps, opts).view(-1, 1, 1, 1)
    smooth = 2 * ((error.square() + c.square()).sqrt() - c)
    return c * smooth if opts.loss_type == "huber" else smooth


def snr_weights(schedule: NoiseSchedule, timesteps: Tensor, opts: LossOptions) -> Tensor:
    """Each sample's weight in the loss: 1, unless flags ask for weightings by the signal-to-noise ratio (SNR)."""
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


def check_weightings(schedule: NoiseSchedule, opts: LossOptions, *, edm_loss: bool) -> None:
    """Refuse a weighting whose formula holds for another objective."""
    for flag, is_given, prediction_types in (
        ("--scale_v_pred_loss_like_noise_pred", opts.scale_v_pred_loss_like_noise_pred, ["v_prediction"]),
        ("--v_pred_like_loss", opts.v_pred_like_loss, ["epsilon"]),
        ("--debiased_estimation_loss", opts.debiased_estimation_loss, ["epsilon", "v_prediction"]),
    ):
        if is_given and schedule.prediction_type not in prediction_types:
            raise TrainingError(
                f"{flag} is for a model that predicts {' or '.join(prediction_types)}, and this one predicts "
                f"{schedule.prediction_type}"
            )
    if edm_loss and opts.snr_gamma:
        raise TrainingError("EDM-style training has its own weighting; drop --snr_gamma", exit_code=2)
