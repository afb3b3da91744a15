"""Which of a run's files is for which program."""

from collections.abc import Sequence
from pathlib import Path

from ..console import shell_command
from ..models.peft_adapters import KOHYA_FILE, LORA_FILE, PEFT_FOLDER

SINGLE_FILE = "model.safetensors"
MODEL_FILE = "diffusion_pytorch_model.safetensors"
EXTRA_FILE = "extra_weights.safetensors"
LYCORIS = ("LoHa", "LoKr")


def _lora_tool(*words: str | Path) -> str:
    return f"`{shell_command(['python', '-m', 'train_utils.lora_tool', *map(str, words)])}`"


def _for_adapter(title: str, files: Sequence[str], folder: Path) -> list[str]:
    if KOHYA_FILE in files:
        lines = [f"For ComfyUI, A1111 and Forge: `{KOHYA_FILE}`, in their LoRA folder."]
    else:
        convert = _lora_tool("convert", folder, folder / KOHYA_FILE, "--to", "kohya")
        lines = [f"For ComfyUI, A1111 and Forge, convert it first: {convert}"]
    if title == "DoRA":
        lines.append(
            "Warning: ComfyUI 0.3.64 normalizes a DoRA differently, and shows another result than was trained. For the "
            f"trained one, load the checkpoint that this makes: {_lora_tool('merge', folder, 'merged.safetensors')}"
        )
    how = "by the code in `README.md`" if title in LYCORIS else "by `load_lora_weights`"
    return [*lines, f"For diffusers only: `{LORA_FILE}`, {how}. ComfyUI would ignore it without an error."]


def _for_weights(title: str, files: Sequence[str], folder: Path) -> list[str]:
    if LORA_FILE in files:
        return _for_adapter(title, files, folder)
    if any(name.startswith(PEFT_FOLDER) for name in files):
        return [f"LoRA files cannot hold this adapter, so `{PEFT_FOLDER}/` has it in peft's format; see `README.md`."]
    if title == "module":
        return [f"`{MODEL_FILE}` holds the module's `state_dict`."]
    if "config.json" not in files and "model_index.json" not in files:
        return []
    if MODEL_FILE in files:
        comfyui = f"For ComfyUI: `{MODEL_FILE}`, in `models/controlnet`."
    elif SINGLE_FILE in files:
        comfyui = f"For ComfyUI, A1111 and Forge: `{SINGLE_FILE}`, in their checkpoint folder."
    else:
        comfyui = (
            f"For ComfyUI: `unet/{MODEL_FILE}`, in `models/diffusion_models`. It holds only the UNet and no "
            "v-prediction marker; in a fine-tune, `--output_single_file` writes a whole checkpoint."
        )
    return [comfyui, "For diffusers: the whole folder, by the code in `README.md`."]


def programs_for(title: str, files: Sequence[str], folder: Path) -> list[str]:
    """Lines that read as well in a terminal as in Markdown. `title` is the kind of result."""
    lines = _for_weights(title, files, folder)
    if any(name.startswith("embeddings/") for name in files):
        lines.append(
            "`embeddings/` has the textual inversion; in ComfyUI's embeddings folder, one is `embedding:NAME`."
        )
    if EXTRA_FILE in files:
        lines.append(
            f"Warning: the result also needs `{EXTRA_FILE}`, the other trained weights, which ComfyUI cannot read."
        )
    return lines
