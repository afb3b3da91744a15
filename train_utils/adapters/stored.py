"""Finding an adapter's files and what lies beside them, and opening them."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..errors import TrainingError, summary
from ..formats.single_file import open_tensors
from .other_files import EMBEDDING_KEYS, is_embedding
from .peft_settings import PEFT_FILE

LORA_FILE = "pytorch_lora_weights.safetensors"
KOHYA_FILE = "pytorch_lora_weights_kohya.safetensors"
PEFT_FOLDER = "peft"
ADAPTED_COMPONENTS = ("unet", "text_encoder", "text_encoder_2")
PICKLES = (".bin", ".ckpt", ".pt", ".pth")
BUNDLE = "bundle_emb."  # A1111's embeddings inside a LoRA file.
LARGEST_EMBEDDING = 2**20  # In bytes. A prompt's 75 tokens take 0.6 MB in fp32.
DTYPES = {"F64": torch.float32, "F32": torch.float32, "BF16": torch.bfloat16}  # fp16 holds any narrower one.


class StoredTensors:
    """A file's tensors, each read on request. It may be a .safetensors file, or one of torch's own."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise TrainingError(f"{path}: no such file")
        self.path = path
        self.metadata: dict[str, str] = {}
        self.read: Callable[[str], Tensor]
        if path.suffix.lower() in PICKLES:
            tensors = _load_pickle(path)
            self.read = tensors.__getitem__
            self.shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
            self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        else:
            file = open_tensors(path)
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            self.read = file.get_tensor
            self.metadata = file.metadata() or {}
            self.shapes = {name: part.get_shape() for name, part in slices.items()}
            self.dtypes = {name: DTYPES.get(part.get_dtype(), torch.float16) for name, part in slices.items()}

    @property
    def bundled_words(self) -> list[str]:
        """The embeddings inside the file, by their words or else their keys."""
        words = {name.split(".")[1] for name in self.shapes if name.startswith(BUNDLE)}
        return sorted(words | (EMBEDDING_KEYS & self.shapes.keys()))


def _load_pickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)  # So it cannot run code.
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise TrainingError(f"{path} cannot be read safely as a file of tensors: {summary(error)}") from error
    if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
        raise TrainingError(f"{path} holds other things than an adapter's tensors")
    return content


def files_of(location: str | Path) -> list[Path]:
    """The files of the one adapter that a file or folder holds: several only where peft has saved each component."""
    path = Path(location).expanduser()
    if not path.is_dir():
        return [path]
    for name in (LORA_FILE, KOHYA_FILE, PEFT_FILE):
        if (path / name).is_file():
            return [path / name]
    by_component = (path / component / PEFT_FILE for component in ADAPTED_COMPONENTS)
    return [file for file in by_component if file.is_file()]


def is_embedding_file(path: Path) -> bool:
    with suppress(TrainingError, OSError):  # A neighbour that cannot be read is not the adapter's affair.
        return path.stat().st_size <= LARGEST_EMBEDDING and is_embedding(open_tensors(path).keys())
    return False


def embeddings_beside(folder: Path) -> list[Path]:
    """The textual-inversion files in a folder and in its `embeddings/`, whatever their trainer has named them."""
    neighbours = sorted([*folder.glob("*.safetensors"), *folder.glob("*.pti")])
    return [*sorted(folder.glob("embeddings/*.safetensors")), *filter(is_embedding_file, neighbours)]
