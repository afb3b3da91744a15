"""The model card. It is made to be published, so it holds no caption, photo, file name or path."""

import re
from collections.abc import Sequence

from huggingface_hub import ModelCardData

from ..adapters.stored import LORA_FILE
from ..batches import TrainingData
from ..console import counted
from ..models.pretrained import BaseModel
from ..run import Saved
from ..run.guide import LYCORIS, as_code, fence_for
from ..run.settings import Setting
from .usage import DEVICE_AND_DTYPE, TO_DEVICE

PROSE = r"[(']|(?<=\w)-(?=\w)|(?:[:;?!]|(?<!\d)[.)])(?= |$)"  # Left readable. After a digit, . and ) start a list.
MAY_BE_MARKUP = re.compile(rf"(?!{PROSE})(?:[^\w ,]|_)")


def loading_code(card: str) -> str:
    """Extract the part of a card's Python that loads the result, and make it load on the CPU."""
    usage = re.split(r"^`{3,}(?:python)?\n", card, flags=re.MULTILINE)[1]
    return usage.partition(TO_DEVICE)[0].replace(DEVICE_AND_DTYPE, "dtype = torch.float32\n")


def _character_reference(match: re.Match[str]) -> str:
    character = match[0]
    return f"&#{ord(character)};" if character < "\xa0" else character


def as_markdown_text(text: str) -> str:
    """Escape text with character references, which no Markdown or HTML renderer takes for markup."""
    text = " ".join(text.split())  # Leading spaces would make a code block.
    return MAY_BE_MARKUP.sub(_character_reference, text)


def card_text(
    base: BaseModel,
    data: TrainingData,
    saved: Saved,
    settings: Sequence[Setting],
    *,
    name: str,
    title: str,
    tag: str,
    steps: int,
    notes: str,
) -> str:
    header = ModelCardData(
        base_model=None if base.repository.local_path else base.name,
        library_name="diffusers",
        tags=["stable-diffusion-xl", "text-to-image", tag],
        instance_prompt=data.trigger,
    )
    fence = fence_for(saved.usage, at_least=3)
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {as_markdown_text(name)}",
        f"An SDXL {title} of {as_markdown_text(base.name)}, trained for {steps} steps on "
        f"{counted(len(data.examples), 'image' if data.has_images else 'prompt')} at {data.resolution} px. "
        "The base model's licence applies.",
        *(as_markdown_text(line) for line in notes.splitlines() if line),
        "\n".join(f"- {line}" for line in saved.guide),
        "This code gives folders and files by name alone, so put their paths in front if they lie elsewhere.",
        f"{fence}python\n{saved.usage}{fence}",
    ]
    if title in LYCORIS and LORA_FILE in saved.files:
        parts.append(f"Stock diffusers cannot load a {title}, so the code above merges it into the base model first.")
    if title == "DoRA":
        parts.append("Stock diffusers cannot load a DoRA in kohya's format; use the file that the code names.")
    parts.append("## Settings")
    parts.append("\n".join(f"- {setting.title}: {as_code(setting.value)}" for setting in settings))
    if prompts := [prompt for prompt in data.prompts if not prompt.is_class]:
        texts = (f"{prompt.text} ({prompt.note})" if prompt.note else prompt.text for prompt in prompts)
        parts += [
            "## Before and after",
            "![Validation images before training and, in the last row, after it](validation/before_after.png)",
            "\n".join(f"- {as_markdown_text(text)}" for text in texts),
        ]
    return "\n\n".join(parts) + "\n"
