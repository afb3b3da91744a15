"""The maths of diffusion training: noise, timesteps, targets, errors and their weights. All of it runs in fp32."""

from .losses import prediction_error, snr_weights, squared_error
from .noise import perturbed, sample_noise
from .schedule import NoiseSchedule
from .scheduler_configs import is_edm

__all__ = [
    "NoiseSchedule",
    "is_edm",
    "perturbed",
    "prediction_error",
    "sample_noise",
    "squared_error",
    "snr_weights",
]
