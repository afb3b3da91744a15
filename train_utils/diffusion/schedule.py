"""How much noise each timestep has, and what the model is to predict there."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers import DDPMScheduler, EDMEulerScheduler
from torch import Tensor

from ..errors import TrainingError


class NoiseSchedule:
    """Tables by timestep. The model sees `signal * latents + spread * noise`, and its target is another such mix."""

    def __init__(
        self, config: Mapping[str, Any], device: torch.device, min_timestep: int = 0, max_timestep: int | None = None
    ) -> None:
        self.length: int = config.get("num_train_timesteps", 1000)
        self.first, self.end = min_timestep, self.length if max_timestep is None else max_timestep
        if not 0 <= self.first < self.end <= self.length:
            raise TrainingError(f"timesteps must satisfy 0 <= --min_timestep < --max_timestep <= {self.length}")
        self.prediction_type: str = config.get("prediction_type", "epsilon")
        if self.prediction_type not in ("epsilon", "v_prediction"):
            raise TrainingError(
                f"prediction type {self.prediction_type!r} is not epsilon or v_prediction; set --prediction_type"
            )
        self.device = device
        self.cumulative: Tensor | None = None
        self.tables = {name: table.float().to(device) for name, table in self._tabulate(config).items()}

    def _tabulate(self, config: Mapping[str, Any]) -> dict[str, Tensor]:
        retained = DDPMScheduler.from_config(dict(config)).alphas_cumprod
        signal, spread, ones = retained.sqrt(), (1 - retained).sqrt(), torch.ones(self.length)
        predicts_noise = self.prediction_type == "epsilon"
        return {
            "signal": signal,
            "spread": spread,
            "target_signal": 0 * ones if predicts_noise else -spread,
            "target_spread": ones if predicts_noise else signal,
            "weight": ones,
            "time": torch.arange(self.length),
        }

    def bias_towards(self, weights: Tensor) -> None:
        """From now on, sample each timestep in proportion to its weight."""
        totals = weights[self.first : self.end].double().cumsum(0)
        self.cumulative = (totals / totals[-1]).float().to(self.device)

    def timesteps(self, quantiles: Tensor) -> Tensor:
        """Turn numbers from [0, 1] into timesteps within the trained range."""
        span = self.end - self.first
        offsets = (
            (quantiles * span).long() if self.cumulative is None else (quantiles[:, None] >= self.cumulative).sum(1)
        )
        return self.first + offsets.clamp(max=span - 1)

    def _at(self, table: str, timesteps: Tensor) -> Tensor:
        return self.tables[table][timesteps].view(-1, 1, 1, 1)

    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return self._at("signal", timesteps) * latents + self._at("spread", timesteps) * noise

    def target(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """The noise, or the velocity for a v-prediction model."""
        return self._at("target_signal", timesteps) * latents + self._at("target_spread", timesteps) * noise

    def estimates(self, noisy_latents: Tensor, prediction: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """The clean latents and the noise that a prediction implies. `add_noise` on them is a DDIM step."""
        a, b, c, d = (self._at(table, timesteps) for table in ("signal", "spread", "target_signal", "target_spread"))
        prediction, determinant = prediction.float(), a * d - b * c
        return (d * noisy_latents - b * prediction) / determinant, (a * prediction - c * noisy_latents) / determinant

    def model_time(self, timesteps: Tensor) -> Tensor:
        """What the UNet is told: the timestep itself, or for an EDM model a function of its noise level."""
        return self.tables["time"][timesteps]

    def snr(self, timesteps: Tensor) -> Tensor:
        """The signal-to-noise ratio."""
        return (self.tables["signal"][timesteps] / self.tables["spread"][timesteps]).square()

    def loss_weights(self, timesteps: Tensor, snr_gamma: float | None = None) -> Tensor:
        """Per sample. With `snr_gamma`, Min-SNR (arXiv:2303.09556) keeps nearly clean timesteps from dominating."""
        weights = self.tables["weight"][timesteps]
        if snr_gamma is None:
            return weights
        snr = self.snr(timesteps)
        return weights * snr.clamp(max=snr_gamma) / (snr if self.prediction_type == "epsilon" else snr + 1)


class EDMSchedule(NoiseSchedule):
    """EDM-style training (arXiv:2206.00364) measures the error of the denoised latents.

    That is the error of the raw output times a factor, so only the tables differ.
    """

    def _tabulate(self, config: Mapping[str, Any]) -> dict[str, Tensor]:
        if not is_edm(config):  # Weighted by 1 / sigma^2, which for an epsilon model is the plain loss again.
            tables = super()._tabulate(config)
            return tables if self.prediction_type == "epsilon" else {**tables, "weight": tables["signal"].square()}
        scheduler = EDMEulerScheduler.from_config(dict(config))
        sigma, sigma_data = scheduler.sigmas[: self.length].flip(0).double(), scheduler.config.sigma_data
        c_in = (sigma**2 + sigma_data**2).rsqrt()
        c_skip = (sigma_data * c_in) ** 2
        c_out = sigma * sigma_data * c_in * (1 if self.prediction_type == "epsilon" else -1)
        return {
            "signal": c_in,
            "spread": c_in * sigma,
            "target_signal": (1 - c_skip) / c_out,
            "target_spread": -c_skip * sigma / c_out,
            "weight": c_out**2,
            "time": sigma.log() / 4,
        }


def is_edm(scheduler_config: Mapping[str, Any]) -> bool:
    return "EDM" in scheduler_config.get("_class_name", "")
