"""The objectives besides SDXL's own, and which of them a scheduler config asks for."""

from functools import cached_property

from diffusers import EDMEulerScheduler
from torch import Tensor

from ..errors import TrainingError
from .schedule import NoiseSchedule, per_sample
from .scheduler_configs import Config, is_edm, prediction_type_of

PREDICTION_TYPES = ("epsilon", "v_prediction", "sample", "flow")


class FlowSchedule(NoiseSchedule):
    """Rectified flow (arXiv:2209.03003): a straight line from the latents to the noise, whose slope is predicted."""

    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        sigma = (timesteps + 1).view(-1, 1, 1, 1) / self.length  # The last timestep is pure noise.
        return (1 - sigma) * latents + sigma * noise

    def target(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        return noise - latents

    def model_time(self, timesteps: Tensor) -> Tensor:
        return timesteps + 1  # 1000 times sigma, as in ComfyUI.


class EDMSchedule(NoiseSchedule):
    """EDM (arXiv:2206.00364), as in Playground 2.5: denoised = c_skip * noisy + c_out * model(c_in * noisy).

    Its loss is the error of the denoised latents, which is the error of the model's output times c_out.
    """

    @cached_property
    def _tables(self) -> dict[str, Tensor]:
        scheduler = EDMEulerScheduler.from_config(self.config)
        sigma = scheduler.sigmas[: self.length].flip(0).double()
        sigma_data = scheduler.config.sigma_data
        c_in = (sigma**2 + sigma_data**2).rsqrt()
        c_skip = (sigma_data * c_in) ** 2
        c_out = sigma * sigma_data * c_in * (1 if self.prediction_type == "epsilon" else -1)
        tables = {
            "alpha": c_in,
            "sigma": c_in * sigma,
            "target_alpha": (1 - c_skip) / c_out,
            "target_sigma": -c_skip * sigma / c_out,
            "weight": c_out**2,
            "time": sigma.log() / 4,
        }
        return {name: table.float().to(self.device) for name, table in tables.items()}

    def add_noise(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        alpha = per_sample(self._tables["alpha"], timesteps)
        sigma = per_sample(self._tables["sigma"], timesteps)
        return alpha * latents + sigma * noise

    def target(self, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        alpha = per_sample(self._tables["target_alpha"], timesteps)
        sigma = per_sample(self._tables["target_sigma"], timesteps)
        return alpha * latents + sigma * noise

    def model_time(self, timesteps: Tensor) -> Tensor:
        return self._tables["time"][timesteps]

    def loss_weights(self, timesteps: Tensor, snr_gamma: float | None = None) -> Tensor:
        return self._tables["weight"][timesteps]


class EDMWeightedSchedule(NoiseSchedule):
    """SDXL's objective with EDM's loss: the error of the denoised latents times the SNR.

    For a model that predicts the noise, that is the plain loss again.
    """

    def loss_weights(self, timesteps: Tensor, snr_gamma: float | None = None) -> Tensor:
        if self.prediction_type == "epsilon":
            return super().loss_weights(timesteps)
        return self.coefficients.alpha[timesteps].square()


def schedule_class(config: Config, *, edm_loss: bool = False) -> type[NoiseSchedule]:
    """The objective that a scheduler's config describes."""
    prediction_type = prediction_type_of(config)
    if prediction_type not in PREDICTION_TYPES:
        raise TrainingError(f"the prediction type {prediction_type!r} is unknown; set --prediction_type")
    if is_edm(config):
        return EDMSchedule
    if edm_loss and prediction_type not in ("epsilon", "v_prediction"):
        raise TrainingError(f"EDM-style training is for epsilon or v_prediction, and not for {prediction_type}")
    if edm_loss:
        return EDMWeightedSchedule
    return FlowSchedule if prediction_type == "flow" else NoiseSchedule
