"""The files in `validation/` beside the images themselves."""

import json
import uuid
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from ..batches.validation_inputs import Prompt
from ..console import say
from ..errors import TrainingError
from ..files import hash_values, read_text, rename, write_png, write_text
from .validation_images import image_path


def set_aside_other_prompts(output_dir: Path, prompts: Sequence[Prompt], seed: int) -> None:
    """Images are named by their prompt's number, which a resumed run may have given to another prompt."""
    folder = output_dir / "validation"
    index, aside = folder / "prompts.json", folder / f"superseded-{uuid.uuid4().hex[:6]}"
    now = [{"prompt": p.text, "given": p.given and hash_values(p.given.tobytes()), "seed": seed} for p in prompts]
    try:
        before = json.loads(read_text(index)) if index.exists() else []
    except json.JSONDecodeError as error:
        raise TrainingError(f"{index} is damaged; rename it, and a new one is written ({error})") from error
    changed = [number for number, old in enumerate(before) if [old] != now[number : number + 1]]
    if paths := [path for number in changed for path in folder.glob(f"step-*-p{number}-*.png")]:
        aside.mkdir()
        for path in paths:
            rename(path, aside / path.name)
        say(f"The validation prompts have changed; the earlier ones' images are kept in {aside}.")
    write_text(index, json.dumps(now, indent=1) + "\n")


def write_before_after(
    output_dir: Path, prompts: Sequence[Prompt], after: list[list[Image.Image]], resolution: int
) -> None:
    """One column for each image. From the top: the given image if any, step 0, and now."""
    columns = []
    for index, (prompt, row) in enumerate(zip(prompts, after, strict=True)):
        for number, image in enumerate(row):
            path = image_path(output_dir, 0, index, number)
            before = Image.open(path).convert("RGB") if path.exists() else None
            columns.append((prompt.given, before, image))
    rows = [row for row in zip(*columns, strict=True) if any(row)]
    side, gap = min(384, max(128, resolution)), 4
    sheet = Image.new("RGB", (len(columns) * (side + gap) + gap, len(rows) * (side + gap) + gap), (200,) * 3)
    for y, cells in enumerate(rows):
        for x, cell in enumerate(cells):
            if cell:  # A prompt that was added on resuming has no image from step 0.
                sheet.paste(ImageOps.contain(cell, (side, side)), (gap + x * (side + gap), gap + y * (side + gap)))
    write_png(output_dir / "validation" / "before_after.png", sheet)
