"""A trial on the pocket model and the real run may share an output folder. Neither is in the other's way."""

import tomllib
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..console import say
from ..errors import TrainingError
from ..files import read_text, rename
from ..options.trial import POCKET
from .output_folder import CHOICE_FILE, SNAPSHOTS

RESULTS = (
    *("checkpoint-*", "pytorch_lora_weights*.safetensors", "embeddings", "peft", "validation", "logs", "report.html"),
    *("config.json", "diffusion_pytorch_model.safetensors", "model.safetensors", "model_index.json"),
    *("unet", "vae", "text_encoder*", "tokenizer*", "scheduler", "extra_weights.safetensors", "README.md"),
    *(SNAPSHOTS, CHOICE_FILE),
)


def _earlier_model(output_dir: Path) -> str | None:
    with suppress(OSError, ValueError, TrainingError):
        if (output_dir / "metrics.jsonl").exists():
            return tomllib.loads(read_text(output_dir / "config.toml")).get("pretrained_model_name_or_path")
    return None


def files_of_a_trial(output_dir: Path, model: str, *, is_dry_run: bool) -> list[Path]:
    """What a run on another model moves aside. A trial is refused in such a run's folder."""
    earlier = _earlier_model(output_dir)
    if earlier is None or (earlier == POCKET) == (model == POCKET) or is_dry_run:
        return []
    if model == POCKET:
        raise TrainingError(f"{output_dir} holds a run on {earlier}; give the pocket model another --output_dir")
    return [path for pattern in RESULTS for path in output_dir.glob(pattern)]


def move_aside(paths: Sequence[Path]) -> None:
    if paths := [path for path in paths if path.exists()]:
        (aside := paths[0].with_name(f"superseded-pocket-{uuid.uuid4().hex[:6]}")).mkdir()
        for path in paths:
            rename(path, aside / path.name)
        say(f"The files of the trial on the pocket model are moved to {aside}.")
