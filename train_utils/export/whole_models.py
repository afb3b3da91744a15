"""Writing whole models: in diffusers' folders, or as one file."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..diffusion import NoiseSchedule
from ..errors import TrainingError
from ..files import atomic, write_tensors, write_text
from ..formats import single_file
from ..formats.adapter_files import model_spec
from ..models.pretrained import COMPONENTS, BaseModel, read_config
from ..private import torch_private

PATH_KEY = re.compile(r".*name_or_path|.*_file")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's `state_dict` without calling that method, which under FSDP would shard the weights again."""
    parameters = {name: value.detach() for name, value in model.named_parameters()}
    return parameters | torch_private.persistent_buffers(model)


def rounded(weights: Mapping[str, Tensor], dtype: torch.dtype | None, name: str) -> dict[str, Tensor]:
    """Move weights to the CPU, in `dtype` or else as they are. `name` is their owner's, for the error."""
    stored = {}
    for key, weight in weights.items():
        stored_dtype = dtype if dtype and weight.is_floating_point() else weight.dtype
        stored[key] = weight.to(stored_dtype).cpu()
        # Many merges have NaN in CLIP-L's unused last layer. Only what the rounding spoils is a fault.
        if dtype == torch.float16 and not stored[key].isfinite().all() and weight.isfinite().all():
            raise TrainingError(f"the weights of {name} do not fit in fp16, so they are not written")
    return stored


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    """Write a config without the keys in which the libraries note where on this machine a model came from."""
    shared = {key: value for key, value in config.items() if not PATH_KEY.fullmatch(key)}
    write_text(path, json.dumps(shared, indent=2) + "\n")


def write_model(
    folder: Path, model: Any, dtype: torch.dtype | None = None, metadata: Mapping[str, str] | None = None
) -> list[str]:
    """Write what `save_pretrained` would, each file whole or not at all."""
    is_clip = not hasattr(model, "to_json_string")
    name = "model.safetensors" if is_clip else "diffusion_pytorch_model.safetensors"
    weights = rounded(weights_of(model), dtype, type(model).__name__)
    config = json.loads((model.config if is_clip else model).to_json_string())
    if is_clip:  # Every version of transformers reads the names with `text_model.`.
        weights = {key if key.startswith("text_") else f"text_model.{key}": value for key, value in weights.items()}
        config["dtype"] = "float32"
    write_tensors(folder / name, weights, metadata)
    write_config(folder / "config.json", config)
    return ["config.json", name]


def _all_components(base: BaseModel, trained: Mapping[str, nn.Module]) -> Iterator[tuple[str, Any]]:
    """Yield each component. Untrained ones are read again, one at a time: the run has released or rounded them."""
    for name in COMPONENTS:
        if name in trained:
            yield name, trained[name]
        else:
            yield name, base.load(name, torch.float32, torch.device("cpu"))


def _diffusers_scheduler(schedule: NoiseSchedule) -> str:
    """Name the scheduler's class for `from_pretrained`. For a script's own, it is the nearest base in diffusers."""
    if schedule.scheduler_class is None:
        return schedule.config["_class_name"]
    return next(kind.__name__ for kind in schedule.scheduler_class.__mro__ if kind.__module__.startswith("diffusers"))


def write_pipeline(
    folder: Path,
    base: BaseModel,
    trained: Mapping[str, nn.Module],
    pipeline_class: str,
    dtype: torch.dtype | None = None,
) -> list[str]:
    """Write a pipeline's folder and return the names in it. The VAE stays in fp32, whatever `dtype` is."""
    for name, model in _all_components(base, trained):
        write_model(folder / name, model, None if name == "vae" else dtype)
    tokenizers = dict(zip(("tokenizer", "tokenizer_2"), base.tokenizers.pair, strict=True))
    for name, tokenizer in tokenizers.items():
        with atomic(folder / name) as scratch:
            tokenizer.save_pretrained(scratch)
            write_config(scratch / "tokenizer_config.json", read_config(scratch / "tokenizer_config.json"))
    write_config(folder / "scheduler" / "scheduler_config.json", base.scheduler_config)
    parts = [*COMPONENTS, *tokenizers, "scheduler"]
    index = {
        "_class_name": pipeline_class,
        "force_zeros_for_empty_prompt": base.index.get("force_zeros_for_empty_prompt", True),
        **{name: base.index[name] for name in parts},
        "scheduler": ["diffusers", _diffusers_scheduler(base.schedule)],
    }
    write_text(folder / "model_index.json", json.dumps(index, indent=2) + "\n")
    return ["model_index.json", *parts]


def write_single_file(
    path: Path,
    base: BaseModel,
    trained: Mapping[str, nn.Module],
    metadata: Mapping[str, str],
    dtype: torch.dtype | None = None,
) -> None:
    """Write one checkpoint file, by default in fp16 as such files are shared. The VAE would overflow, so it is fp32."""
    tensors = base.schedule.markers(base.vae_config)
    for name, model in _all_components(base, trained):
        component_dtype = torch.float32 if name == "vae" else (dtype or torch.float16)
        weights = rounded(weights_of(model), component_dtype, name)
        tensors |= single_file.component_tensors(name, weights, base.configs[name])
    header = {**model_spec("stable-diffusion-xl-v1-base", path.stem), **base.objective.header(), **metadata}
    write_tensors(path, tensors, header)
