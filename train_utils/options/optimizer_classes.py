"""From `--optimizer` to a class, and whether it takes `--optimizer_args`."""

import inspect
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from torch.optim import Optimizer

from ..errors import TrainingError, require

OPTIMIZERS_WITH_FLAGS = ("adamw", "adamw8bit", "adafactor", "prodigy")  # Such as --adam_beta1.

# Only these are imported: a config may come from anyone.
MODULES = {
    "torch": "torch.optim",
    "transformers": "transformers.optimization",
    "bitsandbytes": "bitsandbytes.optim",
    "prodigyopt": "prodigyopt",
    "pytorch_optimizer": "pytorch_optimizer",
}


def finds_one_rate(optimizer: str) -> bool:
    """Whether it finds the step size itself, so that its learning rate is only a factor near 1."""
    return optimizer.rpartition(".")[2].lower().startswith(("prodigy", "dadapt"))


def _packages_for(name: str) -> list[str]:
    """List the packages in which to look for a class that is named without one."""
    if name == "adafactor":
        return ["transformers"]
    if name == "prodigy":
        return ["prodigyopt"]
    if "8bit" in name or "32bit" in name or name.startswith("paged"):
        return ["bitsandbytes"]
    return ["torch", "pytorch_optimizer"]


def optimizer_class(name: str) -> type[Optimizer]:
    """Find an optimizer by its name, in any letter case. `package.Class` chooses between namesakes."""
    wanted = name.rpartition(".")[2].lower()
    packages = [name.partition(".")[0]] if "." in name else _packages_for(wanted)
    if packages[0] not in MODULES:
        raise TrainingError(
            f"--optimizer {name}: classes come from {', '.join(MODULES)}; build any other in a copy of the script",
            exit_code=2,
        )
    known = {}  # The classes' names, by their lower case.
    for package in packages:
        require(package, f"--optimizer {name}")
        module = require(MODULES[package], f"--optimizer {name}")
        for class_name, kind in inspect.getmembers(module, inspect.isclass):
            if issubclass(kind, Optimizer) and kind is not Optimizer:
                if class_name.lower() == wanted:
                    return kind
                known[class_name.lower()] = class_name
    close = [known[match] for match in get_close_matches(wanted, known, 3)]
    hint = f"; did you mean {' or '.join(close)}?" if close else ""
    raise TrainingError(f"--optimizer {name} is not an optimizer that is known here{hint}", exit_code=2)


def check_arguments(kind: type[Optimizer], arguments: Mapping[str, Any]) -> None:
    """Refuse unknown and missing arguments. pytorch_optimizer's classes would ignore one that is misspelt."""
    _, *parameters = inspect.signature(kind).parameters.values()
    settable = [p for p in parameters if p.kind is not p.VAR_KEYWORD and p.name != "lr"]
    names = [parameter.name for parameter in settable]
    if unknown := [name for name in arguments if name not in names]:
        takes = "--learning_rate sets that" if unknown == ["lr"] else f"it takes {', '.join(names)}"
        raise TrainingError(f"--optimizer_args: {kind.__name__} has no {', '.join(unknown)}; {takes}", exit_code=2)
    required = [parameter.name for parameter in settable if parameter.default is parameter.empty]
    if missing := [name for name in required if name not in arguments]:
        raise TrainingError(f"{kind.__name__} needs --optimizer_args for {', '.join(missing)}", exit_code=2)
