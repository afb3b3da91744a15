"""How much of an update a command has kept, and the lines that it ends with."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ...adapters.layer import Place
from ...adapters.low_rank import Factors, Limit, Truncation
from ...console import as_size, say
from ...errors import TrainingError
from ...models.pretrained import COMPONENTS, BaseModel


def limit_of(args: argparse.Namespace, *, is_needed: bool = True) -> Limit:
    if is_needed and not (args.rank or args.keep):
        raise TrainingError(f"{args.command} needs a --rank, or a share of the update to --keep, such as 0.95")
    return Limit(args.rank, args.keep)


def squared_norm(tensor: Tensor) -> float:
    return tensor.square().sum().item()  # torch's `norm` adds up less precisely.


def size_of(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def size_of_model(model: BaseModel) -> int:
    files = {path for component in COMPONENTS for path in model.fetch(component)}  # One file may hold them all.
    return sum(map(size_of, files))


@dataclass
class Account:
    """Sums of squared norms over the layers. These add up, so that the shares kept and lost make a whole."""

    energy: float = 0.0
    lost: float = 0.0
    worst: tuple[float, str] = (0.0, "")  # The share that one layer has lost, and its name.

    def add(self, place: Place, energy: float, lost: float = 0.0) -> None:
        self.energy += energy
        self.lost += lost
        if energy:
            self.worst = max(self.worst, (lost / energy, str(place)))

    def truncated(self, place: Place, truncation: Truncation) -> Factors:
        """Note what a truncation has lost, and return what it has kept."""
        self.add(place, truncation.energy, truncation.lost)
        return truncation.factors

    def report(self, output: Path, bytes_before: int) -> None:
        if not self.lost:
            say("Kept 100% of the update.")
        else:
            share = self.lost / self.energy
            say(f"Kept {1 - share:.2%} of the update by squared norm; the error is {math.sqrt(share):.2%} of its norm.")
            worst_share, worst_name = self.worst
            say(f"The layer that kept least is {worst_name}, with {1 - worst_share:.2%}.")
        say(f"Wrote {output}: {as_size(size_of(output))}, from {as_size(bytes_before)}.")
