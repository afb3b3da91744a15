"""Adding peft adapters and textual-inversion embeddings to a model, new or from a file."""

import platform
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from torch import nn

from ..adapters.layer import Adapter
from ..adapters.names import Modules
from ..adapters.reading import AdapterReader
from ..adapters.stored import ADAPTED_COMPONENTS, PICKLES, StoredTensors, embeddings_beside, files_of
from ..console import listed, say, warn
from ..errors import TrainingError
from ..files import hash_values, is_reserved_on_windows
from ..formats.header import Header
from ..formats.single_file import open_tensors
from ..options.adapter import LayerOptions
from ..options.specs import optional_group
from ..private import peft_private
from ..private.peft_private import AuxiliaryTrainingWrapper, BaseTunerLayer
from .adapter_flags import record_origin
from .adapter_weights import FILE_KINDS, inject, load_layers, what_peft_lacks
from .kohya_adapters import add_dropouts, start_as_kohya
from .layer_patterns import TEXT_TARGETS as TEXT_TARGETS
from .layer_patterns import UNET_TARGETS as UNET_TARGETS
from .layer_patterns import config_for_layers
from .pretrained import BaseModel
from .text import TextEncoders


def _plain_name(word: str) -> str:
    name = re.sub(r"[^0-9A-Za-z_-]+", "", word) or word.encode().hex()
    if platform.system() == "Windows" and is_reserved_on_windows(name):
        name += "_"
    return name


def _plain_file(word: str) -> str:
    return f"embeddings/{_plain_name(word)}.safetensors"


def _hashed_file(word: str) -> str:
    """Name the file of a word whose plain name another word has too."""
    return f"embeddings/{_plain_name(word)}-{hash_values(word)[:6]}.safetensors"


def embedding_files(words: Collection[str]) -> dict[str, str]:
    """Name each word's file after the word, since ComfyUI and A1111 take the file's name as the word."""
    name_counts = Counter(_plain_name(word).lower() for word in words)  # Windows and macOS ignore letter case.
    files = {}
    for word in words:
        is_shared = name_counts[_plain_name(word).lower()] > 1
        files[word] = _hashed_file(word) if is_shared else _plain_file(word)
    return files


def _stored_embedding(folder: Path, word: str, words: Collection[str]) -> Path | None:
    for name in (_hashed_file(word), embedding_files(words)[word]):
        if (folder / name).exists():
            return folder / name
    return None


def folder_of(location: str) -> Path:
    path = Path(location).expanduser()
    return path if path.is_dir() else path.parent


def warn_of_unused_embeddings(location: str, used_words: Sequence[str], consequence: str) -> None:
    folder = folder_of(location)
    used = {_stored_embedding(folder, word, used_words) for word in used_words}
    unused = [str(path) for path in embeddings_beside(folder) if path not in used]
    if len(unused) == 1:
        warn(f"the embedding {unused[0]} lies beside the adapter but {consequence}")
    elif unused:
        warn(f"the embeddings {listed(unused)} lie beside the adapter, but each {consequence}")
    for path in files_of(location):
        for word in StoredTensors(path).bundled_words:
            warn(f"the embedding {word}, which is bundled in {location}, is not read; it still works from that file")


def modules_of(base: BaseModel) -> Modules:
    return Modules({name: base.layout(name) for name in ADAPTED_COMPONENTS})


class InitialLora:
    """The file that `--init_lora` names, if it names one: read and checked before any weights load."""

    def __init__(
        self, location: str | None, base: BaseModel, *, train_text_encoder: bool, new_tokens: Sequence[str] = ()
    ) -> None:
        self.location = location
        self.adapter: Adapter = {}
        if not location:
            return
        reader = AdapterReader(location, modules_of(base))
        self.adapter = reader.read()
        for component, layers in self.adapter.items():
            if feature := what_peft_lacks(base.layout(component), layers):
                raise TrainingError(
                    f"--init_lora {location} has {feature}, which peft cannot train. Build it into the model with "
                    "`python -m train_utils.lora_tool merge`, and train a new adapter on the result"
                )
        if set(self.adapter) != {"unet"} and not train_text_encoder:
            raise TrainingError(f"--init_lora {location} adapts the text encoders too; add --train_text_encoder")
        warn_of_unused_embeddings(location, new_tokens, "is not used; its word would be one of --new_tokens")
        first_file = reader.files[0].path
        if first_file.suffix.lower() not in PICKLES:  # Those have no header.
            base.objective.check_can_continue(Header(first_file))


@torch.no_grad()
def load_embeddings(encoders: TextEncoders, location: str, *, are_needed: bool = False) -> None:
    """Load the new words' embeddings from the files that lie beside the adapter."""
    embeddings = encoders.new_embeddings()
    for word, vectors in embeddings.items():
        if path := _stored_embedding(folder_of(location), word, embeddings):
            for name, rows in vectors.items():
                stored = open_tensors(path).get_tensor(name)
                if stored.shape != rows.shape:
                    raise TrainingError(f"{path} has {len(stored)} vectors; give --new_token_init as many tokens")
                rows.copy_(stored)
        elif are_needed:
            raise TrainingError(
                f"the run trained {word}, but {embedding_files(embeddings)[word]} is not beside {location}"
            )


def _continue_from(initial: InitialLora, component: str, model: nn.Module, config: Any, adapter_name: str) -> None:
    if type(config) not in FILE_KINDS or config.modules_to_save:
        raise TrainingError(f"--init_lora would replace the script's {type(config).__name__}, so it cannot be used")
    say(f"The {component}'s adapter takes its kind, ranks and targets from {initial.location}.")
    dropout = config.lora_dropout if hasattr(config, "lora_dropout") else config.rank_dropout
    load_layers(model, initial.adapter.pop(component), dropout, adapter_name)


def _add(
    component: str, model: nn.Module, config: Any, initial: InitialLora | None, name: str, options: object
) -> bool:
    """Add an adapter to one component. Return False if the patterns leave this component out."""
    opts = optional_group(LayerOptions, options)
    stored = initial.adapter.get(component, {}) if initial else {}
    if initial and stored:
        _continue_from(initial, component, model, config, name)
    elif component_config := config_for_layers(component, model, config, opts):
        inject(model, component_config, name)
        if opts.adapter_init == "kohya":
            start_as_kohya(model, name)
    else:
        say(f"The patterns leave no layer of the {component}, so it gets no adapter.")
        return False
    add_dropouts(model, name, opts)
    record_origin(model, component, stored, took_options=options is not None)
    return True


def add_adapter(
    unet: nn.Module,
    config: PeftConfig,
    initial: InitialLora | None = None,
    adapter_name: str = "default",
    options: object = None,
) -> None:
    """As `unet.add_adapter`, but weights that were trainable stay so. If `initial` adapts the UNet, it is continued.

    `options` bring the flags about single layers: patterns, the convolutions' rank, kohya's start and dropouts.
    If such a flag is given and no adapter of the model got `options`, `prepare` stops the run.
    """
    _add("unet", unet, config, initial, adapter_name, options)


def add_text_adapters(
    encoders: TextEncoders,
    config: PeftConfig | None,
    initial: InitialLora | None = None,
    adapter_name: str = "default",
    options: object = None,
) -> None:
    """Add an adapter to both encoders, unless `config` is None, and trainable embeddings for the base's new tokens."""
    if config:
        was_added = [
            _add(component, encoder, config, initial, adapter_name, options)
            for component, encoder in encoders.named_children()
        ]
        if not any(was_added):
            raise TrainingError("--train_text_encoder: the patterns leave no layer of either text encoder")
    if encoders.tokenizers.new_words and not encoders.new_rows():
        encoders.add_new_rows()
        if initial and initial.location:
            load_embeddings(encoders, initial.location)
    encoders.freeze_unused()


def _switchable_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)]


@contextmanager
def _switches_restored(layers: Sequence[Any]) -> Iterator[None]:
    were_off = [layer.disable_adapters for layer in layers]
    try:
        yield
    finally:
        for layer, was_off in zip(layers, were_off, strict=True):
            peft_private.switch_off(layer, was_off)


@contextmanager
def adapters_disabled(model: nn.Module) -> Iterator[None]:
    """Inside it, `model` computes as its base model does, without gradients: a reference pass."""
    layers = _switchable_layers(model)
    if not layers:
        raise TrainingError("adapters_disabled: the model has no adapter")
    with _switches_restored(layers), torch.no_grad():
        for layer in layers:
            peft_private.switch_off(layer, True)
        yield


@contextmanager
def adapters_restored(model: nn.Module) -> Iterator[None]:
    """Afterwards, the adapters are on or off as they were, and the same weights are trainable."""
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        with _switches_restored(_switchable_layers(model)):
            yield
    finally:
        for parameter, was_trainable in trainable.items():
            parameter.requires_grad_(was_trainable)


@contextmanager
def adapters_scaled(model: nn.Module, strength: float) -> Iterator[None]:
    """Inside it, the adapters of `model` have this strength, as in ComfyUI, and there are no gradients."""
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    can_scale = all(hasattr(layer, "scaling") and not getattr(layer, "lora_variant", None) for layer in layers)
    if not layers or not can_scale:
        raise TrainingError("adapters_scaled needs a model with a LoRA, LoHa or LoKr")
    before = {layer: dict(layer.scaling) for layer in layers}
    try:
        for layer, scales in before.items():
            layer.scaling.update({name: strength * scale for name, scale in scales.items()})
        with torch.no_grad():
            yield
    finally:
        for layer, scales in before.items():
            layer.scaling.update(scales)
