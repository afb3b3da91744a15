"""Writing whole models: in diffusers' folders, or as one file."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..diffusion import NoiseSchedule
from ..errors import TrainingError
from ..files import atomic, write_text
from ..formats import single_file
from ..formats.header import model_spec
from ..formats.tensor_stream import writing_tensors
from ..models.pretrained import COMPONENTS, BaseModel
from ..models.weight_files import LazyWeights, read_config
from ..private import torch_private

PATH_KEY = re.compile(r".*name_or_path|.*_file")


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's `state_dict` without calling that method, which under FSDP would shard the weights again."""
    parameters = {name: value.detach() for name, value in model.named_parameters()}
    return parameters | torch_private.persistent_buffers(model)


def rounded(weights: Mapping[str, Tensor], dtype: torch.dtype | None, name: str) -> LazyWeights:
    """The weights on the CPU, in `dtype` or else as they are. `name` is their owner's, for the error."""

    def round_one(key: str) -> Tensor:
        weight = weights[key]
        stored_dtype = dtype if dtype and weight.is_floating_point() else weight.dtype
        stored = weight.to(stored_dtype).cpu()
        # Many merges have NaN in CLIP-L's unused last layer. Only what the rounding spoils is a fault.
        was_narrowed = stored_dtype == torch.float16 and weight.dtype != torch.float16
        if was_narrowed and not stored.isfinite().all() and weight.isfinite().all():
            raise TrainingError(f"the weights of {name} do not fit in fp16, so they are not written")
        return stored

    return LazyWeights(weights, round_one)


def write_config(path: Path, config: Mapping[str, Any]) -> None:
    """Write a config without the keys in which the libraries note where on this machine a model came from."""
    shared = {key: value for key, value in config.items() if not PATH_KEY.fullmatch(key)}
    write_text(path, json.dumps(shared, indent=2) + "\n")


class Part(NamedTuple):
    """A component to be written."""

    model: Any  # For its config. It needs no weights.
    weights: Mapping[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module) -> "Part":
        return cls(model, weights_of(model))


def write_model(
    folder: Path, part: Part, dtype: torch.dtype | None = None, metadata: Mapping[str, str] | None = None
) -> list[str]:
    """Write what `save_pretrained` would, each file whole or not at all."""
    model = part.model
    is_clip = not hasattr(model, "to_json_string")
    name = "model.safetensors" if is_clip else "diffusion_pytorch_model.safetensors"
    with writing_tensors(folder / name) as file:
        file.metadata |= metadata or {}
        for key, weight in rounded(part.weights, dtype, type(model).__name__).items():
            if is_clip and not key.startswith("text_"):  # Every version of transformers reads names with this prefix.
                key = f"text_model.{key}"
            file.add({key: weight})
    config = json.loads((model.config if is_clip else model).to_json_string())
    if is_clip:
        config["dtype"] = "float32"
    write_config(folder / "config.json", config)
    return ["config.json", name]


def _all_components(base: BaseModel, changed: Mapping[str, Part]) -> Iterator[tuple[str, Part]]:
    """Yield each component. The unchanged ones come from their files, since a run has released or rounded them."""
    for name in COMPONENTS:
        if name in changed:
            yield name, changed[name]
        else:
            yield name, Part(base.layout(name), rounded(base.weights(name), torch.float32, name))


def _diffusers_scheduler(schedule: NoiseSchedule) -> str:
    """Name the scheduler's class for `from_pretrained`. For a script's own, it is the nearest base in diffusers."""
    if schedule.scheduler_class is None:
        return schedule.config["_class_name"]
    return next(kind.__name__ for kind in schedule.scheduler_class.__mro__ if kind.__module__.startswith("diffusers"))


def write_pipeline(
    folder: Path,
    base: BaseModel,
    changed: Mapping[str, Part],
    pipeline_class: str,
    dtype: torch.dtype | None = None,
) -> list[str]:
    """Write a pipeline's folder and return the names in it. The VAE stays in fp32, whatever `dtype` is."""
    for name, part in _all_components(base, changed):
        write_model(folder / name, part, None if name == "vae" else dtype)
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
    changed: Mapping[str, Part],
    metadata: Mapping[str, str],
    dtype: torch.dtype | None = None,
) -> None:
    """Write one checkpoint file, by default in fp16 as such files are shared. The VAE would overflow, so it is fp32."""
    with writing_tensors(path) as file:
        file.metadata |= {**model_spec("stable-diffusion-xl-v1-base", path.stem), **base.objective.header(), **metadata}
        file.add(base.schedule.markers(base.vae_config))
        for name, part in _all_components(base, changed):
            component_dtype = torch.float32 if name == "vae" else (dtype or torch.float16)
            weights = rounded(part.weights, component_dtype, name)
            for key, tensor in single_file.component_tensors(name, weights, base.configs[name]):
                file.add({key: tensor})
