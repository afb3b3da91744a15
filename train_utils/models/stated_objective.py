"""The objective and the latents' scale that a model's files state, with the flags laid over them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..console import say
from ..diffusion.scheduler_configs import (
    SDXL_SCHEDULER,
    USUAL_FLOW_SHIFT,
    Config,
    flow_scheduler,
    flow_shift_of,
    is_edm,
    prediction_type_of,
)
from ..errors import TrainingError
from ..formats.header import Header
from ..options.groups import ModelOptions


class StatedObjective(NamedTuple):
    scheduler_config: dict[str, Any]
    source: str  # Where the prediction type stands, for messages.


def _without_stray_edm(config: Config, vae_config: Config, opts: ModelOptions) -> Config:
    """Some repositories of plain SDXL models name an EDM scheduler. A real EDM model also has latent statistics."""
    if not is_edm(config) or opts.edm_config == "use":
        return config
    if opts.edm_config == "auto":
        if vae_config.get("latents_mean") or prediction_type_of(config) != "epsilon":
            return config
        say(
            f"The model's config names {config['_class_name']}, but its VAE is not an EDM model's, so it gets SDXL's "
            "schedule. --edm_config use takes the config at its word."
        )
    return SDXL_SCHEDULER | {"prediction_type": prediction_type_of(config)}


def _prediction_type(config: Config, header: Header | None, opts: ModelOptions) -> tuple[str, str]:
    """The prediction type, and where it came from."""
    if opts.prediction_type:
        return opts.prediction_type, "--prediction_type"
    configured = prediction_type_of(config)
    if not header:
        return configured, "the model's scheduler_config.json"
    if stated := header.prediction():
        return stated
    return configured, "the scheduler config, since the file does not say"


def _for_flow(config: Config, header: Header | None, opts: ModelOptions) -> dict[str, Any]:
    recorded = header.numeric_options() if header else {}
    shift = opts.flow_shift or recorded.get("flow_shift") or flow_shift_of(config) or USUAL_FLOW_SHIFT
    if config.get("use_flow_sigmas") and not config.get("use_dynamic_shifting"):  # SDXL's pipelines can run it.
        return {**config, "prediction_type": "flow_prediction", "flow_shift": shift}
    return flow_scheduler(shift)


def stated_objective(config: Config, header: Header | None, vae_config: Config, opts: ModelOptions) -> StatedObjective:
    """`config` is the model's scheduler config, and `header` that of its single file."""
    if header:
        config = header.declared_scheduler() or config
        header.check_edm(is_edm(config))
    config = _without_stray_edm(config, vae_config, opts)
    prediction_type, source = _prediction_type(config, header, opts)

    model_has_zero_snr = config.get("rescale_betas_zero_snr") or (header and header.has_zero_terminal_snr)
    if prediction_type == "flow":  # It ends in pure noise as it is.
        return StatedObjective(_for_flow(config, header, opts), source)
    if prediction_type_of(config) == "flow":  # A flow scheduler's config has no noise schedule.
        config = SDXL_SCHEDULER
    config = {**config, "prediction_type": prediction_type}

    if opts.prediction_type == "epsilon" and model_has_zero_snr:  # The flag wins over all that the files say.
        config["rescale_betas_zero_snr"] = model_has_zero_snr = False
    if opts.zero_terminal_snr or model_has_zero_snr:
        if prediction_type == "epsilon":
            asker = "" if opts.zero_terminal_snr else ", which the model asks for,"
            raise TrainingError(
                f"zero terminal SNR{asker} needs --prediction_type v_prediction: noise cannot be the target"
            )
        config |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}  # Sample from pure noise too.
    return StatedObjective(config, source)


def latent_options(header: Header | None, vae_config: Config, opts: ModelOptions, *, is_flow: bool) -> dict[str, float]:
    """The latents' scale and offset, by option, where they differ from what SDXL's pipelines read from the VAE."""
    values = {}
    if is_flow and vae_config.get("shift_factor"):  # Only flow models are trained with it.
        values["latent_offset"] = vae_config["shift_factor"]
    if header:
        values |= {name: value for name, value in header.numeric_options().items() if name != "flow_shift"}
    given = {"latent_scale": opts.latent_scale, "latent_offset": opts.latent_offset}
    return values | {name: value for name, value in given.items() if value is not None}


def vae_settings(latent_options: Mapping[str, float], channels: int) -> dict[str, Any]:
    """The same, as the entries of a VAE's config that SDXL's pipelines read."""
    settings: dict[str, Any] = {}
    if "latent_scale" in latent_options:
        settings["scaling_factor"] = latent_options["latent_scale"]
    if "latent_offset" in latent_options:
        settings["latents_mean"] = [latent_options["latent_offset"]] * channels
        settings["latents_std"] = [1.0] * channels
    return settings
