"""The hashes in a sample image's record, by which Civitai and A1111 find the model and the LoRA that made it."""

import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from diffusers import UNet2DConditionModel
from torch import nn

from ..models import BaseModel, TextEncoders
from ..models.adapter_weights import adapter_layers
from ..run import Run
from ..run.results import Result, result_of_step
from ..sampling.denoising import parameters
from ..sampling.prompts import Prompt

AUTOV2_DIGITS = 10  # Of the whole file's SHA-256. Both programs know a checkpoint by these.
AUTOV3_DIGITS = 12


def autov3(path: Path) -> str:
    """A LoRA's hash. It leaves out the header, so a run's last snapshot and its final file have the same."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        file.seek(8 + header_bytes)
        return hashlib.file_digest(file, "sha256").hexdigest()[:AUTOV3_DIGITS]


@dataclass(frozen=True)
class Resources:
    """What names the files behind an image."""

    fields: Mapping[str, str] = field(default_factory=dict)
    lora_tag: str = ""  # Both programs read a LoRA's strength only from the prompt.

    def record(
        self,
        base: BaseModel,
        prompt: Prompt,
        number: int,
        image_guidance: Mapping[str, float],
        more: Mapping[str, object],
    ) -> str:
        if self.lora_tag:
            prompt = replace(prompt, text=f"{prompt.text} {self.lora_tag}")
        return parameters(base, prompt, number, image_guidance, {**self.fields, **more})


def resources_of(base: BaseModel, result: Result | None, strength: float = 1.0, *, is_on_base: bool) -> Resources:
    """Name the files that a user would upload. `is_on_base` is false where the base model's own weights were trained.

    A model in diffusers' folders has no hash: nobody uploads the file that it would be of.
    """
    result = result or Result()
    checkpoint = base.file if is_on_base else None
    fields = {}
    lora_tag = ""
    if result.file and result.kind == "checkpoint":
        checkpoint = result.file
        fields["Model"] = checkpoint.stem
    with suppress(OSError):  # A file may have been moved since it was read, which must not cost the images.
        if result.file and result.is_adapter and result.file.suffix.lower() == ".safetensors":
            # Civitai takes no other characters in a tag. A1111 finds the file by its hash, whatever the name.
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", result.file.stem)
            fields["Lora hashes"] = f"{name}: {autov3(result.file)}"
            lora_tag = f"<lora:{name}:{strength:g}>"
        if checkpoint:
            fields = {"Model hash": base.sha256_of(checkpoint)[:AUTOV2_DIGITS], **fields}
    return Resources(fields, lora_tag)


def _trains_base_weights(model: nn.Module) -> bool:
    for part in model.modules():
        if isinstance(part, UNet2DConditionModel | TextEncoders) and not adapter_layers(part):
            trained = (name for name, weight in part.named_parameters() if weight.requires_grad)
            if any(not name.endswith("new_rows") for name in trained):
                return True
    return False


def describer(
    run: Run, base: BaseModel, model: nn.Module, step: int, image_guidance: Mapping[str, float]
) -> Callable[[Prompt, int], str]:
    """Return the function that gives the record of a step's validation image, by its prompt and number."""
    if run.settings and base.file:
        run.settings.wait_for_hash()  # It is then remembered, and the file is not read twice.
    is_on_base = step == 0 or not _trains_base_weights(model)
    resources = resources_of(base, result_of_step(run.files, step), is_on_base=is_on_base)
    return lambda prompt, number: resources.record(base, prompt, number, image_guidance, {"Training step": step})
