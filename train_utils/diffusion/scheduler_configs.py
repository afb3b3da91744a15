"""Reading and writing diffusers' scheduler configs, which is how a model's files state its objective."""

import json
from collections.abc import Mapping
from typing import Any

from ..errors import TrainingError

Config = Mapping[str, Any]

USUAL_FLOW_SHIFT = 3.0  # Stable Diffusion 3's, and the default of ComfyUI's ModelSamplingSD3 node.
SDXL_SCHEDULER = {
    "_class_name": "EulerDiscreteScheduler",
    "num_train_timesteps": 1000,
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "timestep_spacing": "leading",
    "steps_offset": 1,
    "prediction_type": "epsilon",
}


def is_edm(scheduler_config: Config) -> bool:
    return "EDM" in scheduler_config.get("_class_name", "")


def prediction_type_of(config: Config) -> str:
    """What the model predicts: epsilon, v_prediction, sample or flow."""
    if config.get("_class_name", "").startswith("FlowMatch") or config.get("prediction_type") == "flow_prediction":
        return "flow"
    return config.get("prediction_type", "epsilon")


def flow_shift_of(config: Config) -> float | None:
    """The shift of a flow scheduler's config, or None for any other."""
    if prediction_type_of(config) != "flow":
        return None
    if config.get("use_dynamic_shifting"):
        raise TrainingError("the scheduler shifts by the image's size, which SDXL's pipelines cannot; set --flow_shift")
    return config.get("flow_shift", config.get("shift", 1.0))


def flow_scheduler(shift: float) -> dict[str, Any]:
    """Euler's method for rectified flow, which is DPM-Solver++ of the first order.

    diffusers' own FlowMatchEulerDiscreteScheduler lacks methods that SDXL's pipelines call.
    """
    return {
        "_class_name": "DPMSolverMultistepScheduler",
        "num_train_timesteps": 1000,
        "prediction_type": "flow_prediction",
        "use_flow_sigmas": True,
        "flow_shift": shift,
        "solver_order": 1,
    }


def config_of(scheduler: Any) -> dict[str, Any]:
    """A scheduler's config in the types of JSON, with its class and without diffusers' private notes."""
    values = {key: value for key, value in scheduler.config.items() if not key.startswith("_")}
    plain = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in values.items()}
    try:
        return json.loads(json.dumps({"_class_name": type(scheduler).__name__, **plain}))
    except TypeError as error:
        raise TrainingError(f"the exports could not record the scheduler's config: {error}") from error
