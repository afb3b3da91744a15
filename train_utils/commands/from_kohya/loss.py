"""The objective, the noise and the loss. A setting is read only where kohya reads it."""

from .settings import Config, Settings
from .verdicts import REFUSED_FOR_FLOW

TIMESTEPS = 1000
FLOW_SETTINGS = ["flow_uniform_static_ratio", "flow_timestep_distribution", "flow_logit_mean", "flow_logit_std"]
WEIGHTINGS = {  # And the objectives for which their formulas hold.
    "scale_v_pred_loss_like_noise_pred": ["v_prediction"],
    "v_pred_like_loss": ["epsilon"],
    "debiased_estimation_loss": ["epsilon", "v_prediction"],
}


def _flow(flags: Settings) -> Config:
    flags.refuse_if_on(REFUSED_FOR_FLOW)
    config = {
        "prediction_type": "flow",
        "flow_shift": flags.number("flow_uniform_static_ratio") or 1.0,  # Those forks shift only on request.
        "timestep_distribution": flags.text("flow_timestep_distribution"),
    }
    if config["timestep_distribution"] != "uniform":
        config["logit_mean"] = flags.number("flow_logit_mean")
        config["logit_std"] = flags.number("flow_logit_std")
    flags.ignore(FLOW_SETTINGS, "with uniform timesteps")
    if flags.switch("v_parameterization"):
        flags.refuse("v_parameterization", "it contradicts flow_model")
    return config


def _objective(flags: Settings) -> Config:
    config: Config = {
        "latent_scale": flags.number("vae_custom_scale"),
        "latent_offset": flags.number("vae_custom_shift"),
    }
    if flags.switch("flow_model"):
        return config | _flow(flags)
    flags.ignore([*FLOW_SETTINGS, *REFUSED_FOR_FLOW], "without flow_model")
    return config | {"prediction_type": "v_prediction" if flags.switch("v_parameterization") else None}


def _weights(flags: Settings, prediction_type: str) -> Config:
    config = {
        "snr_gamma": flags.number("min_snr_gamma"),
        "v_pred_like_loss": flags.number("v_pred_like_loss"),
        "debiased_estimation_loss": flags.switch("debiased_estimation_loss"),
        "scale_v_pred_loss_like_noise_pred": flags.switch("scale_v_pred_loss_like_noise_pred"),
        "zero_terminal_snr": flags.switch("zero_terminal_snr"),
    }
    for name, types in (WEIGHTINGS | {"zero_terminal_snr": ["v_prediction"]}).items():
        if config[name] and prediction_type not in types:
            hint = "; for such a model, add --v_parameterization" if types == ["v_prediction"] else ""
            flags.refuse(name, f"it is for {' or '.join(types)}, and this recipe is for {prediction_type}{hint}")
    if config["zero_terminal_snr"] and (config["snr_gamma"] or config["debiased_estimation_loss"]):
        flags.report.note("Loss weights follow the zero-SNR schedule here; kohya's follow the one before it.")
    return config


def _added_noise(flags: Settings) -> Config:
    config = {name: flags.number(name) for name in ("noise_offset", "ip_noise_gamma")}
    if config["noise_offset"]:
        config["noise_offset_random_strength"] = flags.switch("noise_offset_random_strength")
        config["adaptive_noise_scale"] = flags.number("adaptive_noise_scale")
    flags.ignore(["noise_offset_random_strength", "adaptive_noise_scale"], "without noise_offset")
    if config["ip_noise_gamma"]:
        config["ip_noise_gamma_random_strength"] = flags.switch("ip_noise_gamma_random_strength")
    flags.ignore(["ip_noise_gamma_random_strength"], "without ip_noise_gamma")
    return config


def _multires_noise(flags: Settings) -> Config:
    levels = flags.number("multires_noise_iterations", int)
    if not levels:
        flags.ignore(["multires_noise_discount"], "without multires_noise_iterations")
        return {}
    return {"multires_noise_iterations": levels, "multires_noise_discount": flags.number("multires_noise_discount")}


def _error_measure(flags: Settings) -> Config:
    kind = flags.text("loss_type")
    if kind not in ("huber", "smooth_l1"):
        flags.ignore(["huber_schedule", "huber_c", "huber_scale"], "without loss_type huber or smooth_l1")
        return {} if kind == "l2" else {"loss_type": kind}
    config = {"loss_type": kind, "huber_schedule": flags.text("huber_schedule"), "huber_c": flags.number("huber_c")}
    if config["huber_schedule"] != "snr":
        config["huber_scale"] = flags.number("huber_scale")
    flags.ignore(["huber_scale"], "on the snr huber_schedule")
    return config


def _timesteps(flags: Settings) -> Config:
    first = flags.number("min_timestep", int) or 0
    end = flags.number("max_timestep", int) or TIMESTEPS
    if end == first:  # kohya then trains that one timestep.
        end += 1
    if not first < end <= TIMESTEPS:
        name = "max_timestep" if flags.is_given("max_timestep") else "min_timestep"
        flags.refuse(name, f"timesteps must satisfy min_timestep < max_timestep <= {TIMESTEPS}")
    return {"min_timestep": first, "max_timestep": None if end == TIMESTEPS else end}


def loss_options(flags: Settings) -> Config:
    objective = _objective(flags)
    weights = _weights(flags, objective["prediction_type"] or "epsilon")
    others = weights | _added_noise(flags) | _error_measure(flags) | _timesteps(flags)
    switched_on = {name: value for name, value in others.items() if value}
    return objective | switched_on | _multires_noise(flags)
