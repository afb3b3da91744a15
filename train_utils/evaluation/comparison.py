"""Images of the same prompts and seeds from several weights, such as a run's steps."""

from dataclasses import dataclass
from pathlib import Path

from ..run.record import SNAPSHOTS

BASE_LABEL = "base model"


@dataclass(frozen=True, kw_only=True)
class Column:
    """One set of weights. In a list of them, the base model's comes first and the most trained last."""

    label: str
    images: tuple[tuple[Path, ...], ...]  # By prompt and seed. Those that were not sampled have no file.
    full_images: tuple[tuple[Path, ...], ...] = ()  # The same, where `images` are drafts.
    step: int | None = None
    file: str | None = None  # Its weights, if they were kept.
    strength: float | None = None  # If it was chosen.
    is_base: bool = False
    run: str | None = None  # Its run's label, if several are compared. A base model that they all share has none.

    @property
    def file_name(self) -> str | None:
        """The weights' name without the path to the run or to their folder, for a page that may be shared."""
        if self.file is None:
            return None
        path = Path(self.file)
        return f"{SNAPSHOTS}/{path.name}" if path.parent.name == SNAPSHOTS else path.name
