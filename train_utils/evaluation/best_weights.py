"""The trained weights of the best snapshot so far, kept so that the end of the run can sample it.

A snapshot's own file would not do, since only the script knows how its export maps back into its model.
"""

from contextlib import suppress

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .. import ranks
from ..errors import TrainingError
from ..files import free_bytes, remove, write_tensors
from ..optimization import Updater
from ..run import Run

ROOM = 5  # Times their size. The rest is for the last checkpoint and the final weights, which matter more.


class BestWeights:
    """Each rank keeps its own part in a file, which outlasts an interruption. Every rank makes every call."""

    def __init__(self, run: Run, updater: Updater) -> None:
        self.run = run
        self.updater = updater
        self.path = run.output_dir / f".best-weights-{ranks.index()}"

    def _label(self, step: int) -> str:
        return f"step {step} of run {self.run.output.run_id}, by {ranks.count()} with {ranks.engine_name()}"

    def keep(self, step: int) -> None:
        """Replace them by the model's present weights, if the disk has room."""
        self.discard()  # After resuming from an earlier checkpoint, the old ones may have this step's label.
        weights = self.updater.evaluated_weights()
        size = sum(weight.nbytes for weight in weights.values())
        with suppress(TrainingError, OSError):  # Without them, the run ends by saying how to make those images.
            if free_bytes(self.path.parent) > ROOM * size:
                write_tensors(self.path, weights, {"of": self._label(step)}, durable=False)

    def of(self, step: int) -> dict[str, Tensor] | None:
        """The weights of that step, if every rank has them."""
        weights = None
        with suppress(OSError, SafetensorError), safe_open(self.path, "pt") as file:
            if file.metadata().get("of") == self._label(step):
                weights = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        return weights if all(ranks.gather(weights is not None)) else None

    def discard(self) -> None:
        with suppress(OSError):
            remove(self.path)
