"""From `--optimizer` to a class, and whether it takes `--optimizer_args`."""

import inspect
from collections.abc import Iterator, Mapping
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


def _packages_for(name: str) -> Iterator[str]:
    if own := {"adafactor": "transformers", "prodigy": "prodigyopt"}.get(name):
        yield own
    elif "8bit" in name or "32bit" in name or name.startswith("paged"):
        yield "bitsandbytes"
    else:
        yield from ("torch", "pytorch_optimizer")


def optimizer_class(name: str) -> type[Optimizer]:
    """In any letter case. `package.Class` chooses between namesakes."""
    package, wanted, known = name.partition(".")[0], name.rpartition(".")[2].lower(), []
    if "." in name and package not in MODULES:
        raise TrainingError(
            f"--optimizer {name}: classes come from {', '.join(MODULES)}; build any other in a copy of the script",
            exit_code=2,
        )
    for own in [package] if "." in name else _packages_for(wanted):
        require(own, f"--optimizer {name}")
        for each, kind in inspect.getmembers(require(MODULES[own], f"--optimizer {name}"), inspect.isclass):
            if issubclass(kind, Optimizer) and kind is not Optimizer:
                if each.lower() == wanted:
                    return kind
                known.append(each)
    by_lower_case = {each.lower(): each for each in known}
    close = [by_lower_case[each] for each in get_close_matches(wanted, by_lower_case, 3)]
    hint = f"; did you mean {' or '.join(close)}?" if close else ""
    raise TrainingError(f"--optimizer {name} is not an optimizer that is known here{hint}", exit_code=2)


def check_arguments(kind: type[Optimizer], arguments: Mapping[str, Any]) -> None:
    """pytorch_optimizer's classes accept any keyword, and ignore one that is misspelt."""
    _, *parameters = inspect.signature(kind).parameters.values()
    names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD and each.name != "lr"]
    if unknown := [name for name in arguments if name not in names]:
        takes = "--learning_rate sets that" if unknown == ["lr"] else f"it takes {', '.join(names)}"
        raise TrainingError(f"--optimizer_args: {kind.__name__} has no {', '.join(unknown)}; {takes}", exit_code=2)
    required = (each.name for each in parameters if each.default is each.empty and each.name in names)
    if missing := [name for name in required if name not in arguments]:
        raise TrainingError(f"{kind.__name__} needs --optimizer_args for {', '.join(missing)}", exit_code=2)
