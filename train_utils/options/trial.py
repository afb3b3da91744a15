"""Trying a real run's config on the pocket model, in seconds and without touching what the real run uses."""

from collections.abc import Mapping
from typing import Any

from ..console import say
from .specs import Spec

POCKET = "pocket"
POCKET_RESOLUTION = 64
MODEL = "pretrained_model_name_or_path"


def is_trial(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> bool:
    """Whether the flags put the pocket model under a config that was written for a real one."""
    is_for_pocket = stored.get(MODEL) == POCKET or stored.get("resolution", 1024) <= 2 * POCKET_RESOLUTION
    return flags.get(MODEL) == POCKET and not is_for_pocket


def names_other_weights(name: str) -> bool:
    """Whether an option names weights besides the base model's. They fit only the model that they were made for."""
    return name != MODEL and name.endswith(("_name_or_path", "init_lora"))


def _for_the_trial(values: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Any]:
    """Without the options that suit only the real model."""
    dropped = {name for name, spec in specs.items() if spec.rules.in_trial is False or names_other_weights(name)}
    return {name: value for name, value in values.items() if name not in dropped}


def shrunk(stored: Mapping[str, Any], flags: Mapping[str, Any], specs: Mapping[str, Spec]) -> dict[str, Any]:
    """What a trial takes in place of the config's values. Flags still override them."""
    values = _for_the_trial(stored, specs)
    for name, spec in specs.items():
        limit = spec.rules.in_trial
        if not isinstance(limit, bool) and (values.get(name, spec.default) or 0) > limit:
            values[name] = limit
    values.setdefault("max_train_steps", specs["max_train_steps"].rules.in_trial)
    values["resolution"] = POCKET_RESOLUTION
    if "output_dir" in stored:
        values["output_dir"] = stored["output_dir"].rstrip("/\\") + "-pocket"

    changes = [f"{name} = {values[name]}" for name in values if values[name] != stored.get(name) and name not in flags]
    say(f"A trial on the pocket model, so in place of the config's values: {', '.join(changes)}.")

    dropped = [name for name in stored if name not in values and name not in flags]
    if subsets := stored.get("subsets"):
        values["subsets"] = tuple(_for_the_trial(subset, specs) for subset in subsets)
        if values["subsets"] != tuple(subsets):
            dropped.append("the subsets' sizes")
    if dropped:
        say(f"Left out of the trial: {', '.join(dropped)}.")
    return values
