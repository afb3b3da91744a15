"""A whole SDXL model in one .safetensors file, read and written one component at a time."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import TrainingError
from .quantized import read_weight
from .sgm import single_file_key


def open_tensors(path: Path, *, mapped: bool = False) -> Any:
    """Open a file. Its tensors are copies unless it is `mapped`, where they are the file's own pages, copied on write.

    Map it only for tensors that are used as they are: its pages would count as memory beside their converted copies.
    """
    try:
        return safe_open(path, "pt", backend="mmap" if mapped else "pread")
    except SafetensorError as error:
        raise TrainingError(
            f"{path} is not a readable .safetensors file: {error}. If it is a download that was cut short or a web "
            "page, download it again; if it is an archive, unpack it"
        ) from error
    except OSError as error:
        raise TrainingError(f"{path} is not a readable .safetensors file: {error}") from error


def _third_of_in_proj(component: str, key: str) -> int | None:
    """Which third of OpenCLIP's one matrix for query, key and value this key is, or None for any other key."""
    match = re.search(r"\.([qkv])_proj\.", key) if component == "text_encoder_2" else None
    return "qkv".index(match[1]) if match else None


def component_reader(
    path: Path, component: str, config: Mapping[str, Any], *, mapped: bool = False
) -> Callable[[str], Tensor]:
    """Return a function that reads a tensor by its diffusers key. A file with only a VAE may use either naming."""
    file = open_tensors(path, mapped=mapped)
    stored = set(file.keys())

    def read(key: str) -> Tensor:
        original = single_file_key(component, key, config)
        spellings = (original, f"{original}.weight", original.removeprefix("first_stage_model."), key)
        name = next((name for name in spellings if name in stored), None)
        if name is None:
            raise TrainingError(f"{path} has no tensor {original}; is it an SDXL model?")
        tensor = read_weight(path, name, stored, file.get_tensor)
        third = _third_of_in_proj(component, key)
        if third is not None:
            return tensor.chunk(3)[third].clone()
        if component == "vae" and "attentions" in key and tensor.ndim == 4:
            return tensor.flatten(1)
        return tensor.T.contiguous() if name.endswith("text_projection") else tensor

    return read


def component_tensors(
    component: str, state: Mapping[str, Tensor], config: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """Yield a component's `state_dict` in a single file's names and shapes: the inverse of `component_reader`."""
    for key in state:
        third = _third_of_in_proj(component, key)
        if third in (1, 2):  # The key and the value are written with the query.
            continue
        tensor = state[key]
        if third == 0:
            tensor = torch.cat([tensor, *(state[key.replace(".q_proj.", f".{letter}_proj.")] for letter in "kv")])
        elif component == "vae" and "attentions" in key and tensor.ndim == 2:
            tensor = tensor[:, :, None, None]
        elif key == "text_projection.weight":
            tensor = tensor.T
        yield single_file_key(component, key, config), tensor
    if component == "text_encoder_2":  # Unused by SDXL, but its original code expects it.
        yield "conditioner.embedders.1.model.logit_scale", torch.tensor(100.0).log()
