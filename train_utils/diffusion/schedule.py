"""The objective: how noise is added, what the model is to predict, and how such a model is sampled and recorded."""

import json
from functools import cached_property
from typing import Any, NamedTuple

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from ..errors import TrainingError
from .samplers import make_scheduler
from .scheduler_configs import Config, flow_shift_of, is_edm, prediction_type_of

SCHEDULER_KEY = "scheduler_config"  # In a weights file's header: the scheduler that a script has declared, as JSON.
SHIFT_KEY = "ss_discrete_flow_shift"


class Coefficients(NamedTuple):
    """For each timestep: input = alpha * latents + sigma * noise, and the target is another such mix."""

    alpha: Tensor
    sigma: Tensor
    target_alpha: Tensor
    target_sigma: Tensor

    @property
    def determinant(self) -> Tensor:
        return self.alpha * self.target_sigma - self.sigma * self.target_alpha

    def noise_in(self, noisy_latents: Tensor, latents: Tensor) -> Tensor:
        """The noise that a model's input holds, given the clean latents."""
        return (noisy_latents - self.alpha * latents) / self.sigma

    def target(self, latents: Tensor, noise: Tensor) -> Tensor:
        return self.target_alpha * latents + self.target_sigma * noise


def per_sample(table: Tensor, timesteps: Tensor) -> Tensor:
    """Look up each sample's value, in a shape that multiplies its latents."""
    return table[timesteps].view(-1, 1, 1, 1)


class NoiseSchedule:
    """SDXL's own objective, DDPM. Timesteps are whole numbers, from 0 with the least noise to `length - 1`.

    Another objective overrides `add_noise`, `target` and `model_time`. The first two must be linear in the latents and
    the noise; `estimates` and the SNR then follow. The sampler, `prediction_type` and what exports record come from
    `config`, which is that of the diffusers scheduler that samples the model.
    """

    def __init__(
        self, config: Config, device: torch.device, min_timestep: int = 0, max_timestep: int | None = None
    ) -> None:
        self.config = dict(config)
        self.device = device
        self.prediction_type = prediction_type_of(config)
        self.length: int = config.get("num_train_timesteps", 1000)
        self.first = min_timestep
        self.end = self.length if max_timestep is None else max_timestep
        if not 0 <= self.first < self.end <= self.length:
            raise TrainingError(f"timesteps must satisfy 0 <= --min_timestep < --max_timestep <= {self.length}")
        self.scheduler_class: type | None = None  # Set if a script has declared the scheduler, in place of the model's.
        self._density = torch.ones(self.length, dtype=torch.float64)
        self._cumulative: Tensor | None = None  # None while all timesteps are equally likely.

    # The objective.

    @cached_property
    def _alpha_and_sigma(self) -> tuple[Tensor, Tensor]:
        alphas_cumprod = DDPMScheduler.from_config(self.config).alphas_cumprod
        return alphas_cumprod.sqrt().to(self.device), (1 - alphas_cumprod).sqrt().to(self.device)

    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """The model's input."""
        alpha, sigma = self._alpha_and_sigma
        return per_sample(alpha, timesteps) * latents + per_sample(sigma, timesteps) * noise

    def target(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        """What the model should predict: the noise, the clean latents or the velocity."""
        if self.prediction_type == "epsilon":
            return noise
        if self.prediction_type == "sample":
            return latents
        alpha, sigma = self._alpha_and_sigma
        return per_sample(alpha, timesteps) * noise - per_sample(sigma, timesteps) * latents

    def model_time(self, timesteps: Tensor) -> Tensor:
        """What the UNet is told about the noise level."""
        return timesteps

    # What follows from it.

    @cached_property
    def coefficients(self) -> Coefficients:
        """Both mixes are linear, so their coefficients are their values for latents or noise of 1."""
        timesteps = torch.arange(self.length, device=self.device)
        ones = torch.ones(self.length, 1, 1, 1, device=self.device)
        zeros = torch.zeros_like(ones)
        return Coefficients(
            alpha=self.add_noise(ones, zeros, timesteps).flatten(),
            sigma=self.add_noise(zeros, ones, timesteps).flatten(),
            target_alpha=self.target(ones, zeros, timesteps).flatten(),
            target_sigma=self.target(zeros, ones, timesteps).flatten(),
        )

    def timesteps_at(self, model_times: Tensor) -> Tensor:
        """The nearest timestep to each of the model's times: the inverse of `model_time`."""
        times = self.model_time(torch.arange(self.length, device=self.device))
        return (model_times.reshape(-1, 1).float() - times).abs().argmin(dim=1)

    def coefficients_at(self, model_time: Tensor) -> Coefficients:
        """The coefficients for one of the model's times, as scalars that mix with tensors on any device."""
        timestep = self.timesteps_at(model_time.to(self.device))[0]
        return Coefficients(*(table[timestep].cpu() for table in self.coefficients))

    def estimates(self, noisy_latents: Tensor, prediction: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """The clean latents and the noise that a prediction implies. `add_noise` on them is a DDIM step."""
        mix = Coefficients(*(per_sample(table, timesteps) for table in self.coefficients))
        prediction = prediction.float()
        determinant = mix.determinant
        latents = (mix.target_sigma * noisy_latents - mix.sigma * prediction) / determinant
        noise = (mix.alpha * prediction - mix.target_alpha * noisy_latents) / determinant
        return latents, noise

    def snr(self, timesteps: Tensor) -> Tensor:
        """The signal-to-noise ratio."""
        return (self.coefficients.alpha[timesteps] / self.coefficients.sigma[timesteps]).square()

    def loss_weights(self, timesteps: Tensor, snr_gamma: float | None = None) -> Tensor:
        """Each sample's weight. With `snr_gamma`, Min-SNR (arXiv:2303.09556) keeps low noise from dominating."""
        if snr_gamma is None:
            return torch.ones_like(timesteps, dtype=torch.float32)
        # Min-SNR weights the error of the clean latents, which is the prediction's times sigma / determinant.
        snr = self.snr(timesteps)
        if self.prediction_type == "epsilon":
            return snr.clamp(max=snr_gamma) / snr
        if self.prediction_type == "v_prediction":
            return snr.clamp(max=snr_gamma) / (snr + 1)
        return snr.clamp(max=snr_gamma) * (self.coefficients.sigma / self.coefficients.determinant)[timesteps].square()

    # Drawing timesteps.

    def set_density(self, density: Tensor) -> None:
        """Make each timestep as likely as its density."""
        self._density = density.double()
        self.bias_towards(torch.ones(self.length))

    def bias_towards(self, weights: Tensor) -> None:
        """Multiply each timestep's chance by its weight, in place of any earlier bias."""
        totals = (self._density * weights.cpu())[self.first : self.end].cumsum(0)
        if not totals[-1] > 0:
            raise TrainingError("no timestep between --min_timestep and --max_timestep has a chance of being drawn")
        self._cumulative = (totals / totals[-1]).float().to(self.device)

    def timesteps(self, quantiles: Tensor) -> Tensor:
        """Turn numbers from [0, 1] into timesteps within the trained range."""
        span = self.end - self.first
        if self._cumulative is None:
            offsets = (quantiles * span).long()
        else:
            offsets = (quantiles[:, None] >= self._cumulative).sum(1)
        return self.first + offsets.clamp(max=span - 1)

    # Sampling, and what exports record.

    def scheduler(self, sampler: str | None = None) -> Any:
        """A new diffusers scheduler for this objective: the one that `sampler` names, or else its own."""
        return make_scheduler(sampler, self.config, self.scheduler_class)

    @property
    def flow_shift(self) -> float | None:
        """None unless the objective is rectified flow."""
        return flow_shift_of(self.config)

    @property
    def has_zero_terminal_snr(self) -> bool:
        return bool(self.config.get("rescale_betas_zero_snr"))

    def header(self) -> dict[str, str]:
        """What a weights file records of the objective, under the names that kohya uses where it has any."""
        predicts_v = self.prediction_type == "v_prediction"
        header = {
            "modelspec.prediction_type": "v" if predicts_v else self.prediction_type,
            "ss_v_parameterization": str(predicts_v),
            "ss_zero_terminal_snr": str(self.has_zero_terminal_snr),
        }
        if self.flow_shift:
            header[SHIFT_KEY] = str(self.flow_shift)
        if self.scheduler_class:
            header[SCHEDULER_KEY] = json.dumps(self.config)
        return header

    def markers(self, vae_config: Config) -> dict[str, Tensor]:
        """The tensors in a single file by which ComfyUI and A1111 choose a schedule. Flow has none."""
        if is_edm(self.config):
            statistics = {"edm_mean": vae_config.get("latents_mean"), "edm_std": vae_config.get("latents_std")}
            return {name: torch.tensor(values).view(1, -1, 1, 1) for name, values in statistics.items() if values}
        markers = {}
        if self.prediction_type == "v_prediction":
            markers["v_pred"] = torch.empty(0)
        if self.has_zero_terminal_snr:
            markers["ztsnr"] = torch.empty(0)
        return markers

    def __str__(self) -> str:
        if self.flow_shift:
            return f"flow, shift {self.flow_shift:g}"
        if self.has_zero_terminal_snr:
            return f"{self.prediction_type}, zero terminal SNR"
        return f"{self.prediction_type}, EDM" if is_edm(self.config) else self.prediction_type
