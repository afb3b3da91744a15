"""Each sample's loss and the draw of its timestep, kept in a file so that a resumed run has them too."""

import json
import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..files import hash_values, write_text
from ..options.groups import LossOptions, NoiseOptions
from ..options.scripts import LIBRARY_OPTIONS
from ..options.specs import as_stored, specs_of

Sample = tuple[str, float | None, float]  # The image's name, its timestep's quantile if that is known, and its loss.


def loss_key(opts: object) -> str:
    """A hash of the options that may change which loss goes with a draw. Any of a script's own may."""
    of_the_loss = {*specs_of(NoiseOptions), *specs_of(LossOptions)}
    values = []
    for name, spec in sorted(specs_of(type(opts)).items()):
        value = getattr(opts, name)
        matters = name in of_the_loss or name not in LIBRARY_OPTIONS
        if matters and spec.rules.exact and value != spec.default:
            values.append((name, as_stored(value)))
    return hash_values(values)[:8]


class SampleLosses:
    """Columns with an entry for each sample, in 32 bytes, since a fine-tune may see millions."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.key = ""
        self.numbers: dict[str, int] = {}  # By the image's name.
        self.steps = array("q")
        self.images = array("q")
        self.quantiles = array("d")  # NaN where it is not known.
        self.losses = array("d")

    def _stored_rows(self) -> Iterator[dict[str, Any]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                with suppress(ValueError):  # A full disk may have left a line partly written.
                    yield json.loads(line)

    def open(self, first_step: int, key: str) -> None:
        """Start the file. A resumed run keeps the steps up to its checkpoint, and uses those that have its `key`."""
        self.key = key
        lines = []
        for row in self._stored_rows():
            if row["step"] > first_step:
                continue
            lines.append(json.dumps(row) + "\n")
            if row["key"] == key:
                self._remember(row["step"], row["samples"])
        write_text(self.path, "".join(lines))

    def _remember(self, step: int, samples: Sequence[Sample]) -> None:
        for name, quantile, loss in samples:
            self.steps.append(step)
            self.images.append(self.numbers.setdefault(name, len(self.numbers)))
            self.quantiles.append(math.nan if quantile is None else quantile)
            self.losses.append(loss)

    def add(self, step: int, samples: Sequence[Sample]) -> None:
        finite = [(name, quantile, loss) for name, quantile, loss in samples if math.isfinite(loss)]
        self._remember(step, finite)
        # Logging never ends a run, and a full disk is reported for metrics.jsonl.
        with suppress(OSError), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "key": self.key, "samples": finite}) + "\n")
