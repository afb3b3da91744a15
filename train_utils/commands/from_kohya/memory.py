"""Precision, and the settings that only save memory. Where a run would refuse one of those, it gets our nearest."""

from ...optimization.checks import PER_PARAMETER_PACKAGES
from .optimizer import known_class
from .settings import Config, Settings


def _steps_weights_singly(config: Config) -> bool:
    """Whether the optimizer can step one weight at a time, as our `full_bf16` and `fused_backward` need."""
    kind = known_class(config)
    if kind is None:  # Then only the name tells.
        return "8bit" in config["optimizer"].lower()
    return kind.__module__.startswith(PER_PARAMETER_PACKAGES)


def _precision(flags: Settings, config: Config) -> Config:
    precision = flags.text("mixed_precision")
    instead = "the trained weights stay in fp32, which takes more memory and rounds less"
    if flags.switch("full_fp16"):
        precision = "fp16" if precision == "no" else precision
        flags.report.note(f"full_fp16 becomes mixed precision in {precision}: {instead}.")
    if not flags.switch("full_bf16"):
        return {"mixed_precision": precision}

    precision = "bf16" if precision == "no" else precision
    if precision == "bf16" and _steps_weights_singly(config):
        return {"mixed_precision": precision, "full_bf16": True}
    obstacle = config["optimizer"] if precision == "bf16" else precision
    flags.report.note(f"With {obstacle}, full_bf16 becomes mixed precision in {precision}: {instead}.")
    return {"mixed_precision": precision}


def _frozen_weights(flags: Settings, config: Config) -> Config:
    asking = [name for name in ("fp8_base", "fp8_base_unet") if flags.switch(name)]
    if not asking:
        return {}
    if config.get("adapter_type", "lora") != "lora" or config.get("use_dora"):
        for name in asking:
            flags.refuse(name, "fp8 works with a plain LoRA only here; without it, the UNet takes about 2.5 GB more")
    flags.report.note("fp8 weights get a scale for each row here, which rounds less than kohya's plain cast.")
    return {"frozen_dtype": "fp8"}


def _fused_backward(flags: Settings, config: Config, processes: int) -> Config:
    if not flags.switch("fused_backward_pass"):
        return {}
    obstacles = {
        "fp16": config["mixed_precision"] == "fp16",
        "gradient accumulation": config["gradient_accumulation_steps"] != 1,
        "several processes": processes > 1,
        config["optimizer"]: not _steps_weights_singly(config),
    }
    if present := [name for name, is_present in obstacles.items() if is_present]:
        flags.report.note(f"With {present[0]}, fused_backward_pass becomes a plain step, which takes more memory.")
        return {}
    if config["max_grad_norm"]:
        flags.report.note("With a fused backward pass kohya clips each weight's gradient; here none is.")
    return {"fused_backward": True, "max_grad_norm": 0.0}


def memory_options(flags: Settings, config: Config, processes: int, *, trains_adapter: bool) -> Config:
    """`config` has the optimizer, the adapter and the steps."""
    own = _precision(flags, config)
    own["compile"] = flags.switch("torch_compile") or None
    if trains_adapter:
        flags.ignore(["fused_backward_pass"], "kohya ignores it for a LoRA")
        return own | _frozen_weights(flags, config)
    flags.ignore(["fp8_base", "fp8_base_unet"], "kohya ignores it when the whole model is trained")
    return own | _fused_backward(flags, config | own, processes)
