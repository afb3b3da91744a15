"""Putting peft adapters into models and reading them out again."""

import platform
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ..console import warn
from ..errors import TrainingError
from ..files import is_reserved_on_windows
from ..formats.adapter_files import Adapter, AdapterLayer, peft_settings, read_adapter
from ..formats.single_file import open_tensors
from ..options import AdapterOptions
from .base import BaseModel
from .text import TextEncoders

LORA_FILE = "pytorch_lora_weights.safetensors"
ADAPTED_COMPONENTS = ("unet", "text_encoder", "text_encoder_2")

_UNET_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_UNET_FEEDFORWARD = (*_UNET_ATTENTION, "ff.net.0.proj", "ff.net.2", "proj_in", "proj_out")
UNET_TARGETS = {
    "attention": _UNET_ATTENTION,
    "feedforward": _UNET_FEEDFORWARD,
    "convolutions": (*_UNET_FEEDFORWARD, "conv1", "conv2", "conv_shortcut", "time_emb_proj", "conv"),
}
_TEXT_ATTENTION = ("q_proj", "k_proj", "v_proj", "out_proj")
TEXT_TARGETS = {
    "attention": _TEXT_ATTENTION,
    "feedforward": (*_TEXT_ATTENTION, "fc1", "fc2"),
    "convolutions": (*_TEXT_ATTENTION, "fc1", "fc2"),
}


def _inject(model: nn.Module, kind: str, settings: Mapping[str, Any], dropout: float = 0.0) -> None:
    if kind == "lora":
        config: Any = peft.LoraConfig(**settings, lora_dropout=dropout, init_lora_weights="gaussian")
    else:
        shared = {name: value for name, value in settings.items() if name not in ("lora_alpha", "use_dora")}
        config_class = peft.LoHaConfig if kind == "loha" else peft.LoKrConfig
        config = config_class(**shared, alpha=settings["lora_alpha"], rank_dropout=dropout)
    if (kind != "lora" or settings["use_dora"]) and any(p.element_size() == 1 for p in model.parameters()):
        raise TrainingError("--frozen_dtype fp8 works with plain LoRA only; use --frozen_dtype fp16")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*already found a `peft_config`.*")
        peft.inject_adapter_in_model(config, model)
    for parameter in model.parameters():
        if parameter.requires_grad:  # peft gives adapters the dtype of the frozen layer.
            parameter.data = parameter.data.float()


def _own_parameters(layer: nn.Module) -> dict[str, nn.Parameter]:
    parameters = layer.named_parameters()
    return {re.sub(r"\.default.*", "", name): value for name, value in parameters if not name.startswith("base_layer.")}


def adapter_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name.removeprefix("text_model."): layer for name, layer in modules if isinstance(layer, BaseTunerLayer)}


def _adopt_lokr_shapes(module: Any, stored: Mapping[str, Tensor]) -> None:
    """A file does not say its `factor`. Any two Kronecker factors will do whose product has the weight's shape."""
    weight, first = module.get_base_layer().weight, stored["lokr_w1"]
    second = stored["lokr_w2"] if "lokr_w2" in stored else stored["lokr_w2_a"] @ stored["lokr_w2_b"]
    if len(first) * len(second) == len(weight) and first.numel() * second.numel() == weight.numel():
        for part in ("lokr_w1", "lokr_w2", "lokr_w2_a", "lokr_w2_b"):
            getattr(module, part).clear()
        for part, tensor in stored.items():
            getattr(module, part)["default"] = nn.Parameter(torch.empty_like(tensor, device=weight.device))


def load_layers(model: nn.Module, layers: Mapping[str, AdapterLayer], dropout: float = 0.0) -> None:
    kinds = {layer.kind for layer in layers.values()}
    if len(kinds) > 1:
        raise TrainingError(f"an adapter that mixes {' and '.join(sorted(kinds))} in one model is not supported")
    _inject(model, kinds.pop(), peft_settings(layers), dropout)
    for name, module in adapter_layers(model).items():
        stored = layers[name].tensors
        if layers[name].kind == "lokr":
            _adopt_lokr_shapes(module, stored)
        parameters = _own_parameters(module)
        if {k: p.shape for k, p in parameters.items()} != {k: t.shape for k, t in stored.items()}:
            raise TrainingError(f"the adapter's tensors for {name} do not fit this model")
        with torch.no_grad():
            for part, parameter in parameters.items():
                parameter.copy_(stored[part])


def embedding_file(word: str) -> str:
    """ComfyUI and A1111 take the file's name as the word."""
    name = re.sub(r"[^0-9A-Za-z_-]+", "", word) or word.encode().hex()
    is_reserved = platform.system() == "Windows" and is_reserved_on_windows(name)
    return f"embeddings/{name}{'_' * is_reserved}.safetensors"


def folder_of(location: str) -> Path:
    path = Path(location).expanduser()
    return path if path.is_dir() else path.parent


def warn_of_unused_embeddings(location: str, used_words: Sequence[str], consequence: str) -> None:
    folder = folder_of(location)
    used = {folder / embedding_file(word) for word in used_words}
    for path in sorted(set(folder.glob("embeddings/*.safetensors")) - used):
        warn(f"{path} lies beside the adapter but {consequence}")


def read_for(skeletons: Mapping[str, nn.Module], location: str) -> Adapter:
    path = Path(location).expanduser()
    return read_adapter(path / LORA_FILE if path.is_dir() else path, skeletons)


class Adapters:
    """The adapters that the options ask for. Create it before the data, which must know the new tokens."""

    def __init__(self, opts: AdapterOptions, base: BaseModel) -> None:
        self.opts = opts
        self.initial: Adapter = {}
        if opts.init_lora:
            self.initial = read_for({name: base.skeleton(name) for name in ADAPTED_COMPONENTS}, opts.init_lora)
            warn_of_unused_embeddings(opts.init_lora, opts.new_tokens, "is not used; name its word in --new_tokens")
        if self.initial.keys() - {"unet"} and not opts.train_text_encoder:
            raise TrainingError(f"--init_lora {opts.init_lora} adapts the text encoders too; add --train_text_encoder")
        if opts.new_tokens:
            vectors = min(map(len, base.tokenizers.ids(opts.new_token_init)))
            if not vectors:
                raise TrainingError("--new_token_init must not be empty")
            base.tokenizers.add_words(opts.new_tokens, vectors)

    def _add(self, component: str, model: nn.Module, targets: tuple[str, ...]) -> None:
        opts = self.opts
        if component in self.initial:
            load_layers(model, self.initial.pop(component), opts.lora_dropout)
            return
        settings = {"r": opts.rank, "lora_alpha": opts.lora_alpha or opts.rank, "use_dora": opts.use_dora}
        _inject(model, opts.adapter_type, {**settings, "target_modules": list(targets)}, opts.lora_dropout)

    def add_to_unet(self, unet: nn.Module, targets: tuple[str, ...]) -> None:
        """`targets` are the endings of module names."""
        self._add("unet", unet, targets)

    @torch.no_grad()
    def _continue_embeddings(self, encoders: TextEncoders) -> None:
        for word, vectors in encoders.new_embeddings().items():
            if self.opts.init_lora and (path := folder_of(self.opts.init_lora) / embedding_file(word)).exists():
                for name, rows in vectors.items():
                    stored = open_tensors(path).get_tensor(name)
                    if stored.shape != rows.shape:
                        raise TrainingError(f"{path} has {len(stored)} vectors; give --new_token_init as many tokens")
                    rows.copy_(stored)

    def add_to_text_encoders(self, encoders: TextEncoders, targets: tuple[str, ...]) -> None:
        if self.opts.train_text_encoder:
            for component, encoder in encoders.named_children():
                self._add(component, encoder, targets)
        if self.opts.new_tokens:
            encoders.add_new_rows(self.opts.new_token_init)
            self._continue_embeddings(encoders)
        encoders.freeze_unused()


def collect_adapter(components: Mapping[str, nn.Module]) -> Adapter:
    adapter: Adapter = {}
    for component, model in components.items():
        for name, module in adapter_layers(model).items():
            tensors = {part: parameter.detach().float() for part, parameter in _own_parameters(module).items()}
            layer, scale = AdapterLayer(tensors, 0), module.scaling["default"]
            if (
                not layer.is_low_rank
            ):  # Readers ignore alpha for a full LoKr factor, so the scale goes into the weights.
                tensors["lokr_w1"], scale = tensors["lokr_w1"] * scale, 1
            layer.alpha = round(scale * layer.rank, 10)
            adapter.setdefault(component, {})[name] = layer
    return adapter


def merge_layers(model: nn.Module, layers: Mapping[str, AdapterLayer], strength: float = 1.0) -> None:
    """Add the adapter's update to `model`'s own weights."""
    load_layers(model, layers)
    for name, module in list(model.named_modules()):
        if isinstance(module, BaseTunerLayer):
            plain = module.get_base_layer()
            before = plain.weight.detach().clone()
            module.merge()
            plain.weight.data = before.lerp(plain.weight.data, strength)
            model.set_submodule(name, plain)
