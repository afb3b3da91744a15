"""The files of one set of weights, as other programs see them: which one they load, and as what."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ..adapters.names import split_key
from ..adapters.stored import KOHYA_FILE, LORA_FILE, PEFT_FOLDER, StoredTensors, files_of
from ..formats.header import UNET, Header
from ..formats.side_models import side_kind
from .guide import EXTRA_FILE, MODEL_FILE, SINGLE_FILE
from .output_folder import is_run_folder, read_record
from .record import Record

# Where a result has several files, the kind that comes first is the one to use.
FileKind = Literal["checkpoint", "kohya adapter", "ControlNetModel", "T2IAdapter", "other adapter", "UNet"]

# Without a run's record, only these names are surely a folder's own weights.
EXPORTED = (KOHYA_FILE, LORA_FILE, SINGLE_FILE, MODEL_FILE, f"unet/{MODEL_FILE}", EXTRA_FILE, PEFT_FOLDER)


@dataclass(frozen=True)
class Result:
    file: Path | None = None  # None for embeddings alone, and for what only a script's own code can load.
    kind: FileKind | None = None
    needs_own_code: bool = False  # Some trained weights are in no file that another program reads.

    @property
    def is_adapter(self) -> bool:
        return self.kind in ("kohya adapter", "other adapter")

    def input_channels(self) -> int | None:
        """Those of its UNet, if it has one. A script may have widened the base model's."""
        if self.file and self.kind == "checkpoint":
            return Header(self.file).channels.get("in_channels")
        if self.file and self.kind == "UNet":
            return Header(self.file).shapes["conv_in.weight"][1]
        return None


def is_checkpoint(keys: Collection[str]) -> bool:
    """Whether the tensors are a whole model's. Some trainers give an adapter's the same prefix."""
    return any(key.startswith(UNET) and key.endswith(".weight") and not split_key(key) for key in keys)


def _kind_of(path: Path) -> FileKind | None:
    keys = StoredTensors(path).shapes.keys()
    if is_checkpoint(keys):
        return "checkpoint"
    if kind := side_kind(keys):
        return kind
    if any(key.startswith(("lora_unet_", "lora_te")) for key in keys):
        return "kohya adapter"
    if any(map(split_key, keys)):
        return "other adapter"
    return "UNet" if path.parent.name == "unet" and "conv_in.weight" in keys else None


def _result_among(files: Iterable[Path], folder: Path) -> Result:
    found: dict[FileKind | None, Path] = {}
    needs_own_code = False
    # A ControlNet's file under --output_name comes before the same under diffusers' name.
    for file in sorted(files, key=lambda file: (file.name == MODEL_FILE, file)):
        if file.relative_to(folder).parts[0] in (EXTRA_FILE, PEFT_FOLDER):
            needs_own_code = True
        elif file.suffix.lower() == ".safetensors":
            found.setdefault(_kind_of(file), file)
    kind = next((kind for kind in get_args(FileKind) if kind in found), None)
    return Result(found[kind] if kind else None, kind, needs_own_code)


def _final_result(record: Record, step: int | None = None) -> Result | None:
    files = [record.folder / entry.path for entry in record.files("result") if step in (None, entry.step)]
    return _result_among(files, record.folder) if files else None


def result_at(path: Path) -> Result:
    """The result in a file, in a folder of exported weights, or at the end of a run."""
    if path.is_file():
        kind = _kind_of(path)
        return Result(path if kind else None, kind)
    if is_run_folder(path):
        return _final_result(read_record(path)) or Result()
    result = _result_among([path / name for name in EXPORTED if (path / name).exists()], path)
    if result.kind is None and files_of(path):  # Another trainer's adapter, in files that only make sense together.
        return Result(path, "other adapter")
    return result


def result_of_step(record: Record, step: int) -> Result | None:
    """A run's weights of that step, if it kept them: the final ones, unless the snapshot is easier to load."""
    final = _final_result(record, step)
    snapshot = record.snapshots().get(step)
    if snapshot and (final is None or final.kind == "UNet"):
        return result_at(snapshot)
    return final
