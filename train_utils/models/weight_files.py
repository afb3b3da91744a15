"""Reading one component's config and weights from a diffusers folder."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor

from ..errors import TrainingError
from ..files import read_text
from ..formats import quantized
from ..formats.header import Header
from ..formats.single_file import open_tensors
from ..private.diffusers_private import no_init_weights

OLD_VAE_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


class LazyWeights(Mapping[str, Tensor]):
    """A `state_dict` that holds nothing: `make` gives a tensor each time that it is asked for."""

    def __init__(self, keys: Iterable[str], make: Callable[[str], Tensor]) -> None:
        self._keys = dict.fromkeys(keys)
        self._make = make

    def __getitem__(self, key: str) -> Tensor:
        return self._make(key)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


@contextmanager
def building_skeleton() -> Iterator[None]:
    """Inside it, a new model gets no weights. The generator is left alone, so initial weights do not depend on it."""
    with init_empty_weights(include_buffers=False), no_init_weights(), torch.random.fork_rng(devices=[]):
        yield


def read_config(path: Path) -> dict[str, Any]:
    try:
        return json.loads(read_text(path))
    except (FileNotFoundError, NotADirectoryError) as error:
        if any(path.parent.glob("state-*.safetensors")):
            raise TrainingError(
                f"{path.parent} is a checkpoint, not a model. Export it by running its config.toml with "
                "--resume_from_checkpoint set to it, --max_train_steps to its step, a new --output_dir, and "
                "--push_to_hub false --report_to none"
            ) from error
        raise TrainingError(f"{path} is missing: this is not a model in diffusers' layout") from error
    except json.JSONDecodeError as error:
        raise TrainingError(f"{path} is not valid JSON: {error}") from error


def _unpickled(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def shapes_in(files: Sequence[Path]) -> dict[str, list[int]]:
    """The shape of each tensor in these files, without reading its values."""
    shapes: dict[str, list[int]] = {}
    for path in files:
        if path.suffix == ".bin":
            shapes |= {name: list(tensor.shape) for name, tensor in _unpickled(path).items()}
        else:
            shapes |= Header(path).shapes
    return shapes


def folder_reader(files: Sequence[Path], *, mapped: bool = False) -> Callable[[str], Tensor]:
    """Return a function that reads a tensor from these files by its key, also under the key's older names."""
    getters: dict[str, Callable[[str], Tensor]] = {}
    for path in files:
        if path.suffix == ".bin":
            tensors = _unpickled(path)
            getters |= dict.fromkeys(tensors, tensors.__getitem__)
        else:
            file = open_tensors(path, mapped=mapped)
            getters |= dict.fromkeys(file.keys(), file.get_tensor)
    quantized.check_scheme(files[0], getters)

    def read(key: str) -> Tensor:
        old_keys = (key.replace(new, old) for new, old in OLD_VAE_NAMES.items())
        for name in (key, f"text_model.{key}", key.removeprefix("text_model."), *old_keys):
            if name in getters:
                return quantized.read_weight(files[0], name, getters, lambda stored: getters[stored](stored))
        raise TrainingError(f"{files[0]} has no tensor {key}")

    return read
