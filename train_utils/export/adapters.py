"""Exporting adapters and textual-inversion embeddings."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
from diffusers import UNet2DConditionModel
from torch import nn

from ..adapters.layer import AdapterLayer, layers_of
from ..adapters.peft_settings import PEFT_CONFIG, PEFT_FILE
from ..adapters.stored import KOHYA_FILE, LORA_FILE, PEFT_FOLDER
from ..adapters.writing import write_diffusers, write_kohya
from ..batches import TrainingData
from ..console import say
from ..errors import TrainingError
from ..files import atomic, write_tensors
from ..loading.captions import tags_of
from ..models import BaseModel, TextEncoders
from ..models.adapter_weights import (
    adapter_layers,
    adapter_parameters,
    collect_layers,
    fits_lora_files,
    trained_adapters,
)
from ..models.peft_adapters import embedding_files
from ..models.weight_files import read_config
from ..optimization import Updater
from ..options.adapter import AdapterFlags
from ..options.specs import optional_group
from ..run import Run
from .common import Export, components
from .structure import first_difference
from .usage import Usage
from .whole_models import rounded, weights_of, write_config


def _title_of(config: Any) -> str:
    if getattr(config, "use_dora", False):
        return "DoRA"
    name = type(config).__name__.removesuffix("Config")
    return "LoRA" if name == "Lora" else name


def _active_adapters(model: nn.Module) -> list[str]:
    names = [name for layer in adapter_layers(model).values() for name in layer.active_adapters]
    return list(dict.fromkeys(names))


def write_peft(folder: Path, model: Any, adapter_name: str, header: dict[str, str]) -> None:
    """Write an adapter as `PeftModel.save_pretrained` would."""
    if wrapper := getattr(model, "peft_wrapper", None):
        tensors = peft.get_peft_model_state_dict(wrapper, None, adapter_name, save_embedding_layers=False)
        prefix = ""
    else:
        tensors = peft.get_peft_model_state_dict(model, weights_of(model), adapter_name, save_embedding_layers=False)
        prefix = "base_model.model."
    with atomic(folder) as scratch:
        model.peft_config[adapter_name].save_pretrained(scratch)
        write_config(scratch / PEFT_CONFIG, read_config(scratch / PEFT_CONFIG))
        named = {prefix + key: tensor.clone() for key, tensor in tensors.items()}
        write_tensors(scratch / PEFT_FILE, named, header)


class LoraExport(Export):
    """The trained adapters of `unet` and `text_encoders`, and the new tokens' embeddings.

    LoRA, DoRA, LoHa and LoKr are written in diffusers' format, and in kohya's unless `--output_kohya_format` is false.
    Any other peft adapter is written in peft's own.
    """

    tag = "lora"
    is_small = True

    def __init__(
        self,
        run: Run,
        updater: Updater,
        base: BaseModel,
        data: TrainingData,
        *,
        unet: nn.Module,
        text_encoders: TextEncoders | None = None,
    ) -> None:
        if not isinstance(unet, UNet2DConditionModel):
            raise TrainingError(f"a LoraExport takes SDXL's UNet, not a {type(unet).__name__}", on_every_rank=True)
        parts: dict[str, Any] = components(unet, text_encoders)
        self.text_encoders = text_encoders
        self.writes_kohya = optional_group(AdapterFlags, run.opts).output_kohya_format is not False
        self.adapters = [(part, name) for part, model in parts.items() for name in trained_adapters(model)]
        has_one_each = len(self.adapters) == len(dict(self.adapters))
        titles = dict.fromkeys(_title_of(parts[part].peft_config[name]) for part, name in self.adapters)
        self.title = " and ".join(titles) or "textual inversion"

        # A LoRA file holds one kind of adapter, and one adapter for each part.
        is_simple = has_one_each and len(titles) < 2
        fits = is_simple and all(fits_lora_files(parts[part], name) for part, name in self.adapters)
        self.peft_folders: dict[str, tuple[str, str]] = {}
        if not fits:
            for part, name in self.adapters:
                folder = part if has_one_each else f"{part}-{name}"
                self.peft_folders[f"{PEFT_FOLDER}/{folder}"] = (part, name)
        super().__init__(run, updater, base, data, parts)
        if data.has_images and not data.trigger:
            say("The result will name no trigger, since captions stay private; --trigger_word gives it one.")

    def _check_parts(self) -> None:
        for part, model in self.parts.items():
            if name := first_difference(model, self.base.layout(part)):
                self.caveats.append(
                    f"the script has changed the {part}'s structure at `{name}`; make the same change before loading "
                    "the result, since the model card's code does not"
                )
            frozen = [name for name in _active_adapters(model) if (part, name) not in self.adapters]
            for name in frozen:
                self.caveats.append(f"the {part} is trained on top of the adapter `{name}`, which must be loaded too")

    def _covered(self) -> Iterator[nn.Parameter]:
        for part, name in self.adapters:
            yield from adapter_parameters(self.parts[part], name).values()
        if self.text_encoders:
            yield from self.text_encoders.new_rows()

    def _embeddings(self) -> dict[str, dict[str, Any]]:
        return self.text_encoders.new_embeddings() if self.text_encoders else {}

    def _kohya_metadata(self) -> dict[str, str]:
        """Build the header of kohya's file.

        A1111 and Civitai suggest the words of `ss_tag_frequency`, which by default are only the trigger.
        """
        header = self._header()
        trigger = self.data.trigger
        if rate := header.get("ss_learning_rate"):
            header["ss_unet_lr"] = rate
        if self.opts.publish_tags:
            tags = Counter(tag for caption in self.data.captions() for tag in tags_of(caption))
            header["ss_tag_frequency"] = json.dumps({"dataset": dict(tags.most_common(1000))})
        elif trigger and not self.opts.no_metadata:
            header["ss_tag_frequency"] = json.dumps({"dataset": {trigger: len(self.data.examples)}})
        for key in ("ss_network_dim", "ss_network_alpha"):  # The writer reads them from the tensors themselves.
            header.pop(key, None)
        return header

    def _layers(self, part: str, name: str) -> dict[str, AdapterLayer]:
        layers = collect_layers(self.parts[part], name)
        for layer in layers.values():
            layer.tensors = dict(rounded(layer.tensors, self.dtype, part))
        return layers

    @property
    def _formats(self) -> list[str]:
        return [LORA_FILE, KOHYA_FILE] if self.writes_kohya else [LORA_FILE]

    @property
    def _snapshot_formats(self) -> list[str]:
        """One file where that will do: diffusers reads kohya's too, unless it holds a DoRA."""
        if self.title == "DoRA":
            return self._formats
        return [KOHYA_FILE] if self.writes_kohya else [LORA_FILE]

    def snapshot_bytes(self) -> int:
        return len(self._snapshot_formats) * super().snapshot_bytes()

    def _write(self, folder: Path) -> list[str]:
        return self._write_as(self._formats, folder)

    def _write_snapshot(self, folder: Path) -> list[str]:
        return self._write_as(self._snapshot_formats, folder)

    def _write_as(self, formats: list[str], folder: Path) -> list[str]:
        files = list(self.peft_folders)
        for path, (part, name) in self.peft_folders.items():
            write_peft(folder / path, self.parts[part], name, self.base.objective.header())
        if self.adapters and not self.peft_folders:
            adapter = {part: self._layers(part, name) for part, name in self.adapters}
            if LORA_FILE in formats:
                write_diffusers(folder / LORA_FILE, layers_of(adapter), self.base.objective.header())
            if KOHYA_FILE in formats:
                write_kohya(folder / KOHYA_FILE, layers_of(adapter), self.base.configs["unet"], self._kohya_metadata())
            files += formats
        embeddings = self._embeddings()
        for word, file in embedding_files(embeddings).items():
            vectors = {name: rows.float().clone() for name, rows in embeddings[word].items()}
            write_tensors(folder / file, vectors, self.base.objective.header())
            files.append(file)
        return files

    def _usage(self, usage: Usage) -> str:
        has_embeddings = self.text_encoders and self.text_encoders.new_rows()
        words = self.data.tokenizers.new_words if has_embeddings else ()
        active = {}  # Only for the parts that have several trained adapters.
        for part, model in self.parts.items():
            trained = [name for owner, name in self.adapters if owner == part]
            if len(trained) > 1:
                active[part] = [name for name in _active_adapters(model) if name in trained]
        return usage.adapter(self.title, self.peft_folders, active, embedding_files(words))
