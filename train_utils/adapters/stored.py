"""Finding an adapter's files and what lies beside them, and opening them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ..console import listed, say
from ..errors import TrainingError
from ..formats.single_file import open_tensors
from .names import component_called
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
        bundled = [name.removeprefix(BUNDLE) for name in self.shapes if name.startswith(BUNDLE)]
        words = {name.rpartition(".")[0].removesuffix(".string_to_param") for name in bundled}
        return sorted(words | (EMBEDDING_KEYS & self.shapes.keys()))


def _load_pickle(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)  # So it cannot run code.
        except Exception as error:  # A damaged pickle can raise anything, and torch's message advises running it.
            raise TrainingError(
                f"{path} cannot be read safely as a file of tensors: it is cut short, has another format than its "
                "name says, or holds code"
            ) from error
    if not (isinstance(content, dict) and all(isinstance(value, Tensor) for value in content.values())):
        raise TrainingError(f"{path} holds other things than an adapter's tensors")
    return content


def files_of(location: str | Path) -> list[Path]:
    """The files of the one adapter that a file or folder holds: several only where peft has saved each component."""
    path = Path(location).expanduser()
    if not path.is_dir():
        return [path]
    whole = _first_file(path, LORA_FILE, KOHYA_FILE)
    if whole:
        return [whole]
    folders = [path, *(folder for folder in sorted(path.iterdir()) if component_called(folder.name))]
    return [file for folder in folders if (file := _first_file(folder, PEFT_FILE))]


def _first_file(folder: Path, *names: str) -> Path | None:
    """diffusers and peft once wrote the same names with .bin."""
    paths = [(folder / name).with_suffix(suffix) for suffix in (".safetensors", ".bin") for name in names]
    return next((path for path in paths if path.is_file()), None)


def safetensors_in(folder: Path) -> list[Path]:
    """A folder's files to compare or combine. torch's own are named and left out, since few of them are weights."""
    files = [path for path in sorted(folder.glob("[!.]*")) if path.is_file()]
    if others := [path.name for path in files if path.suffix.lower() in PICKLES]:
        say(f"Left out, since only a folder's .safetensors files are taken: {listed(others)}.")
    return [path for path in files if path.suffix.lower() == ".safetensors"]


def is_embedding_file(path: Path) -> bool:
    with suppress(TrainingError, OSError):  # A neighbour that cannot be read is not the adapter's affair.
        return path.stat().st_size <= LARGEST_EMBEDDING and is_embedding(open_tensors(path).keys())
    return False


def embeddings_beside(folder: Path) -> list[Path]:
    """The textual-inversion files in a folder and in its `embeddings/`, whatever their trainer has named them."""
    neighbours = sorted([*folder.glob("*.safetensors"), *folder.glob("*.pti")])
    return [*sorted(folder.glob("embeddings/*.safetensors")), *filter(is_embedding_file, neighbours)]
