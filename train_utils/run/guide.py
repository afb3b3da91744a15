"""Which of a run's files is for which program."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..adapters.stored import KOHYA_FILE, LORA_FILE, PEFT_FOLDER
from ..console import shell_command
from ..models import BaseModel

SINGLE_FILE = "model.safetensors"
MODEL_FILE = "diffusion_pytorch_model.safetensors"
EXTRA_FILE = "extra_weights.safetensors"
LYCORIS = ("LoHa", "LoKr")


def fence_for(text: str, at_least: int = 1) -> str:
    """Return more backticks than `text` has in a row, so that nothing in it ends the code."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(longest + 1, at_least)


def as_code(text: str) -> str:
    """Format the user's text as inline code in Markdown, whatever backticks it has."""
    text = " ".join(text.split())  # An empty line would end it.
    fence = fence_for(text)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _lora_tool(*words: str | Path) -> str:
    command = shell_command(["python", "-m", "train_utils.lora_tool", *map(str, words)])
    return f"`{command}`"


def comfyui_file(title: str, files: Sequence[str]) -> str | None:
    """The usual name of the one file that ComfyUI loads, if the result has one."""
    names = (KOHYA_FILE, SINGLE_FILE) if title == "module" else (KOHYA_FILE, SINGLE_FILE, MODEL_FILE)
    return next((name for name in names if name in files), None)


def _for_adapter(title: str, folder: Path, for_comfyui: str | None) -> list[str]:
    programs = "ComfyUI and Forge" if title == "DoRA" else "ComfyUI, A1111 and Forge"
    if for_comfyui:
        lines = [f"For {programs}: {as_code(for_comfyui)}, in their LoRA folder."]
    else:
        convert = _lora_tool("convert", folder, folder / KOHYA_FILE, "--to", "kohya")
        lines = [f"For {programs}, convert it first: {convert}"]
    if title == "DoRA":
        lines.append(
            "A1111 applies a DoRA in another way than ComfyUI and Forge. For A1111, load the checkpoint that this "
            f"makes: {_lora_tool('merge', folder, 'merged.safetensors')}"
        )
    how = "by the code in `README.md`" if title in LYCORIS else "by `load_lora_weights`"
    return [*lines, f"For diffusers only: `{LORA_FILE}`, {how}. ComfyUI would ignore it without an error."]


def _for_weights(title: str, files: Sequence[str], folder: Path, for_comfyui: str | None) -> list[str]:
    if LORA_FILE in files:
        return _for_adapter(title, folder, for_comfyui)
    if any(name.startswith(PEFT_FOLDER) for name in files):
        return [f"LoRA files cannot hold this adapter, so `{PEFT_FOLDER}/` has it in peft's format; see `README.md`."]
    if title == "module":
        return [f"`{MODEL_FILE}` holds the module's `state_dict`."]
    if "config.json" not in files and "model_index.json" not in files:
        return []
    if for_comfyui and MODEL_FILE in files:
        comfyui = f"For ComfyUI: {as_code(for_comfyui)}, in `models/controlnet`."
    elif for_comfyui:
        comfyui = f"For ComfyUI, A1111 and Forge: {as_code(for_comfyui)}, in their checkpoint folder."
    else:
        comfyui = (
            f"For ComfyUI: `unet/{MODEL_FILE}`, in `models/diffusion_models`. It holds only the UNet and no "
            "v-prediction marker; in a fine-tune, `--output_single_file` writes a whole checkpoint."
        )
    return [comfyui, "For diffusers: the whole folder, by the code in `README.md`."]


def programs_for(title: str, files: Sequence[str], folder: Path, for_comfyui: str | None) -> list[str]:
    """Say which file is for which program, for a terminal or Markdown. `title` is the kind of result."""
    lines = _for_weights(title, files, folder, for_comfyui)
    if any(name.startswith("embeddings/") for name in files):
        lines.append(
            "`embeddings/` has the textual inversion; in ComfyUI's embeddings folder, one is `embedding:NAME`."
        )
    if EXTRA_FILE in files:
        lines.append(
            f"Warning: the result also needs `{EXTRA_FILE}`, the other trained weights, which ComfyUI cannot read."
        )
    return lines


def sampling_notes(base: BaseModel) -> list[str]:
    """What ComfyUI must be told about the objective, since no file can tell it."""
    schedule = base.schedule
    lines = []
    if schedule.flow_shift:
        lines.append(
            f"It is a rectified-flow model: in ComfyUI, add a ModelSamplingSD3 node with shift {schedule.flow_shift:g}."
        )
    elif schedule.scheduler_class:
        lines.append(
            f"Sample it with {schedule.scheduler_class.__name__}, as the code in `README.md` does. Other programs need "
            f"the same sampler, prediction type ({schedule.prediction_type}) and noise levels, and no file says so."
        )
    latent_options = base.objective.latent_options
    if latent_options:
        values = " and ".join(f"{name.replace('_', ' ')} {value:g}" for name, value in latent_options.items())
        lines.append(f"It was trained with {values}. ComfyUI assumes SDXL's scale of 0.13025, and no offset.")
    return lines
