"""Exporting one whole model, or a whole pipeline."""

from collections.abc import Iterator
from pathlib import Path

import torch
from diffusers import ModelMixin
from torch import nn

from ..batches import CONTROL_MAKERS, TrainingData
from ..files import write_tensors
from ..models import BaseModel, TextEncoders
from ..models.adapter_weights import adapter_layers
from ..models.pretrained import COMPONENTS
from ..optimization import Updater
from ..run import Run
from ..run.guide import MODEL_FILE, SINGLE_FILE
from .common import Export, components
from .structure import as_configured, first_difference
from .usage import SIDE_MODELS, Usage
from .whole_models import Part, rounded, weights_of, write_model, write_pipeline, write_single_file


class _WholeExport(Export):
    def _check_parts(self) -> None:
        for part, model in self.parts.items():
            has_new_tokens = part != "unet" and any("new_rows" in key for key in weights_of(model))
            if adapter_layers(model) or has_new_tokens:
                self._refuse(f"the {part} has an adapter or new tokens, which only a LoraExport writes")
            elif isinstance(model, ModelMixin):
                self._check_matches_config(part, model)

    def _check_matches_config(self, part: str, model: nn.Module) -> None:
        if name := first_difference(model, as_configured(model)):
            self._refuse(
                f"the {part}'s {name} is not as its config describes, so from_pretrained could not load the "
                "export. Record a changed size with register_to_config, and keep new layers in the Denoiser"
            )

    def _covered(self) -> Iterator[nn.Parameter]:
        for model in self.parts.values():
            yield from model.parameters()


class ModelExport(_WholeExport):
    """A diffusers model, such as a ControlNet, for its class's `from_pretrained`; any other module's `state_dict`."""

    def __init__(self, run: Run, updater: Updater, base: BaseModel, data: TrainingData, *, model: nn.Module) -> None:
        classes = {kind.__name__ for kind in type(model).__mro__}  # FSDP and scripts make subclasses.
        self.title = next((title for title, (kind, _, _) in SIDE_MODELS.items() if kind in classes), "module")
        self.tag = self.title.lower()
        self._make_control = next((spec.make for spec in data.loader.specs if spec.key == "control"), None)
        super().__init__(run, updater, base, data, {"model": model})

    def _guide(self, files: list[str], folder: Path) -> list[str]:
        lines = super()._guide(files, folder)
        if self._make_control in CONTROL_MAKERS.values():
            lines.append("Make its control images from photos as the code in `README.md` does, after resizing.")
        elif self._make_control:
            lines.append("Make its control images from photos with the training script's own function.")
        return lines

    def _write(self, folder: Path) -> list[str]:
        model = self.parts["model"]
        if isinstance(model, ModelMixin):
            return write_model(folder, Part.of(model), self.dtype, self._header())
        write_tensors(folder / MODEL_FILE, rounded(weights_of(model), self.dtype, "the module"))
        return [MODEL_FILE]

    def _usage(self, usage: Usage) -> str:
        return usage.model(self.title, self._make_control, self.data.image_size)


class PipelineExport(_WholeExport):
    """The base model around `unet` and `text_encoders`, for `from_pretrained`; with `single_file`, one file too."""

    title = "fine-tune"
    tag = "fine-tune"

    def __init__(
        self,
        run: Run,
        updater: Updater,
        base: BaseModel,
        data: TrainingData,
        *,
        unet: nn.Module,
        text_encoders: TextEncoders | None = None,
        pipeline_class: str = "StableDiffusionXLPipeline",
        single_file: bool = False,
    ) -> None:
        self.text_encoders = text_encoders
        self.pipeline_class = pipeline_class
        self.single_file = single_file
        super().__init__(run, updater, base, data, components(unet, text_encoders))

    def _trained_parts(self) -> dict[str, Part]:
        return {name: Part.of(model) for name, model in self.parts.items()}

    def _write(self, folder: Path) -> list[str]:
        files = write_pipeline(folder, self.base, self._trained_parts(), self.pipeline_class, self.dtype)
        if self.single_file:
            files += self._write_snapshot(folder)
        return files

    def _write_snapshot(self, folder: Path) -> list[str]:
        write_single_file(folder / SINGLE_FILE, self.base, self._trained_parts(), self._header(), self.dtype)
        return [SINGLE_FILE]

    def snapshot_bytes(self) -> int:
        dtypes = dict.fromkeys(COMPONENTS, self.dtype or torch.float16) | {"vae": torch.float32}
        return sum(self.base.weight_bytes(name, dtype) for name, dtype in dtypes.items())

    def _usage(self, usage: Usage) -> str:
        return usage.pipeline(self.pipeline_class)
